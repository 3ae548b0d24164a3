"""Cache keys for user functions: an equal fingerprint implies an equal trace.

A fingerprint holds the function's code and every value that the code can read. A function that
reads anything else, such as an attribute of an object or a large array, has no fingerprint.
"""

import dis
import functools
import sys
from collections.abc import Hashable, Iterable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from rkhs_jax._runtime.pytree import is_concrete_array
from rkhs_jax._runtime.types import ArrayLeaf

_PURE_PACKAGES = {"jax", "math", "numpy", "optax"}
_PURE_BUILTINS: set[object] = {
    *(abs, all, any, enumerate, isinstance, len, map, max, min, pow, range),
    *(bool, dict, float, int, list, reversed, round, slice, sum, tuple, zip),
    ValueError,
}
# The members of those packages that read external state.
_IMPURE_NAMES = {"config", "fromfile", "genfromtxt", "load", "loadtxt", "memmap", "random"}
_SIDE_EFFECT_OPCODES = {
    *("IMPORT_NAME", "LOAD_BUILD_CLASS"),
    *("STORE_ATTR", "STORE_GLOBAL", "STORE_SLICE", "STORE_SUBSCR"),
}
_MAX_ARRAY_BYTES = 2**16  # For a larger array, tracing is faster than comparing.
_MAX_TOKEN_COUNT = 256  # This also terminates the traversal of a recursive function.


class _NoFingerprintError(Exception):
    """The value could change without a change in its fingerprint."""


def compute_fingerprint(value: object) -> Hashable | None:
    """A key that is equal for values, functions included, that pure code cannot distinguish."""
    tokens: list[Hashable] = []
    try:
        _append_tokens(value, tokens)
    except _NoFingerprintError:
        return None
    return tuple(tokens)


def _append_tokens(value: Any, tokens: list[Hashable]) -> None:
    value_type: object = type(value)
    token: Hashable
    children: Iterable[object] = ()
    if value is None or value_type in (bool, int, str, jax.ShapeDtypeStruct):
        token = value
    elif value_type is float:
        token = value.hex()  # This distinguishes 0.0 from -0.0.
    elif value_type in (tuple, list, dict):
        token = len(value)
        children = (*value, *value.values()) if value_type is dict else value
    elif _is_pure(value):
        token = value
    elif value_type is FunctionType and not vars(value):
        token = value.__code__
        children = _get_referenced_values(value)
    elif value_type is functools.partial and not vars(value):
        token = None
        children = (value.func, value.args, value.keywords)
    elif is_concrete_array(value) and _is_small_numeric_array(value):
        # A cached trace references the JAX arrays that it read, which the caller may later donate.
        identity = (id(value), value.weak_type) if isinstance(value, jax.Array) else None
        token = identity, value.dtype, value.shape, np.asarray(value).tobytes()
    else:
        raise _NoFingerprintError
    tokens.append((value_type, token))
    if len(tokens) > _MAX_TOKEN_COUNT:
        raise _NoFingerprintError
    for child in children:
        _append_tokens(child, tokens)


def _is_small_numeric_array(array: ArrayLeaf) -> bool:
    """Subclasses of `np.ndarray` and sharded arrays are excluded."""
    is_numpy = isinstance(array, np.generic) or type(array) is np.ndarray
    return (
        (is_numpy or (isinstance(array, jax.Array) and len(array.devices()) == 1))
        and getattr(array.dtype, "kind", "O") in "biuf"
        and array.nbytes <= _MAX_ARRAY_BYTES
    )


def _is_pure(value: object) -> bool:
    """Whether `value` is a pure package or builtin, or a named member of a pure package."""
    if isinstance(value, ModuleType):
        path = value.__name__.split(".")
        return path[0] in _PURE_PACKAGES and _IMPURE_NAMES.isdisjoint(path)
    if isinstance(value, type | BuiltinFunctionType) and value in _PURE_BUILTINS:
        return True
    module_name = getattr(value, "__module__", None)
    name = getattr(value, "__name__", None)
    if not (isinstance(module_name, str) and isinstance(name, str)) or name in _IMPURE_NAMES:
        return False
    module = sys.modules.get(module_name)
    return module is not None and _is_pure(module) and vars(module).get(name) is value


def _get_referenced_values(fn: FunctionType) -> list[object]:
    """The closure variables, globals, builtins and default arguments that `fn` reads."""
    if (names := _find_global_names(fn.__code__)) is None:
        raise _NoFingerprintError
    builtins = fn.__builtins__  # type: ignore[attr-defined]
    try:
        closure_values = [cell.cell_contents for cell in fn.__closure__ or ()]
        global_values = [
            (fn.__globals__ if name in fn.__globals__ else builtins)[name] for name in names
        ]
    except (ValueError, KeyError):  # A name is unbound.
        raise _NoFingerprintError from None
    return [*closure_values, *global_values, fn.__defaults__, fn.__kwdefaults__]


@functools.lru_cache(maxsize=1024)
def _find_global_names(code: CodeType) -> set[str] | None:
    """The global names that `code` reads, or None if it may access other state."""
    names: set[str] = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname in _SIDE_EFFECT_OPCODES:
            return None
        if instruction.opname == "LOAD_GLOBAL":
            names.add(instruction.argval)
        elif instruction.opname == "LOAD_ATTR" and (
            instruction.argval in _IMPURE_NAMES or instruction.argval.startswith("_")
        ):
            return None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            if (nested_names := _find_global_names(constant)) is None:
                return None
            names |= nested_names
    return names
