"""User functions as pytrees, so that their closed-over values are current and differentiable.

JAX caches by a function's identity: it would miss a changed global, and recompile for each new
lambda. So every call traces the function again, passes its constants as leaves, and uses the jaxpr
as the cache key. Tracing is skipped only for a function whose `compute_fingerprint` is cached.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, override

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from rkhs_jax._runtime.arrays import (
    canonicalize_array,
    copy_host_arrays,
    get_float_dtype,
    is_float,
    is_staging,
    map_leaves,
)
from rkhs_jax._runtime.fingerprint import compute_fingerprint
from rkhs_jax._runtime.jax_internals import (
    Jaxpr,
    ShapedArray,
    compute_jaxpr_key,
    eval_jaxpr,
    get_constant_avals,
    get_output_aval,
    promote_float32_literals,
    trace_to_jaxpr,
)
from rkhs_jax._runtime.literals import snap_to_literals
from rkhs_jax._runtime.precision import round_to_float32
from rkhs_jax._runtime.pytree import Pytree, is_array, static
from rkhs_jax._runtime.types import HostOrDeviceArray, PyTree

# Indices into `TracedFunction.constants` and `_Programs.by_dtype`.
FLOAT32_INDEX = 0
FLOAT64_INDEX = 1


class UserFunction(Pytree):
    """A user function that has not been traced."""

    fn: Callable[..., PyTree] = static()

    def __call__(self, *args: PyTree) -> PyTree:
        return self.fn(*args)

    def capture(self, *example_args: PyTree) -> "TracedFunction":
        """Trace in float32 and in float64, on arguments with the shapes of `example_args`."""
        structs = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if _is_array_or_struct(x) else x,
            round_to_float32(example_args),
        )
        if not is_staging() and (key := compute_fingerprint((self.fn, structs))) is not None:
            traces = _trace_with_cache(_TraceRequest((key, get_float_dtype()), self.fn, structs))
        else:
            traces = _trace_in_both_dtypes(self.fn, structs)
        programs = _Programs(traces.programs, self.fn, structs)
        return TracedFunction(programs, list(map(list, traces.constants)))

    @override
    def __repr__(self) -> str:
        return getattr(self.fn, "__name__", type(self.fn).__name__)


@dataclasses.dataclass(frozen=True)
class _Program:
    """A function traced in one dtype. Equal programs share a compilation."""

    jaxpr_key: Hashable
    output_treedef: PyTreeDef
    jaxpr: Jaxpr = dataclasses.field(compare=False)
    input_structs: list[jax.ShapeDtypeStruct] = dataclasses.field(compare=False)
    constant_dtypes: list[np.dtype] = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class _Programs:
    by_dtype: tuple[_Program, ...]
    source_fn: Callable[..., PyTree] = dataclasses.field(compare=False)
    example_args: tuple[PyTree, ...] = dataclasses.field(compare=False)


class TracedFunction(Pytree):
    """A traced function, and the values that it closed over when it was traced."""

    programs: _Programs = static()
    constants: list[list[HostOrDeviceArray]]  # For the float32 program and the float64 program.

    def __call__(self, *args: PyTree) -> PyTree:
        if not self._matches_signature(args):
            return self.programs.source_fn(*args)
        arrays = _get_array_leaves(args)
        float_arrays = [x for x in (*arrays, *self.constants[FLOAT32_INDEX]) if is_float(x)]
        index = FLOAT64_INDEX if get_float_dtype(float_arrays) == np.float64 else FLOAT32_INDEX
        program = self.programs.by_dtype[index]
        constants = list(map(_cast_array, self.constants[index], program.constant_dtypes))
        inputs = [
            _cast_array(array, struct.dtype)
            for array, struct in zip(arrays, program.input_structs, strict=True)
        ]
        outputs = eval_jaxpr(program.jaxpr, constants, *snap_to_literals(program.jaxpr, inputs))
        return program.output_treedef.unflatten(outputs)

    def capture(self, *example_args: PyTree) -> "TracedFunction":
        """This function, traced again only if `example_args` do not match its signature."""
        if self._matches_signature(round_to_float32(example_args)):
            return self
        return UserFunction(self.programs.source_fn).capture(*example_args)

    def get_result_struct(self) -> ShapedArray:
        """The shape and dtype of the result, which must be a single array."""
        return get_output_aval(self.programs.by_dtype[FLOAT32_INDEX].jaxpr)

    def get_input_structs(self) -> list[jax.ShapeDtypeStruct]:
        """The shape and dtype of each array argument of the float32 program."""
        return self.programs.by_dtype[FLOAT32_INDEX].input_structs

    @property
    def batch_ndim(self) -> int:
        """The number of leading axes that `vmap` or stacking has added to the constants."""
        avals = get_constant_avals(self.programs.by_dtype[FLOAT32_INDEX].jaxpr)
        pairs = zip(self.constants[FLOAT32_INDEX], avals, strict=True)
        return max((constant.ndim - aval.ndim for constant, aval in pairs), default=0)

    def _matches_signature(self, args: tuple[PyTree, ...]) -> bool:
        arrays = _get_array_leaves(args)
        structs = self.programs.by_dtype[FLOAT32_INDEX].input_structs
        return len(arrays) == len(structs) and all(
            array.shape == struct.shape and (is_float(struct) or not is_float(array))
            for array, struct in zip(arrays, structs, strict=True)
        )

    @override
    def __reduce__(self) -> tuple[Callable[..., "TracedFunction"], tuple[object, ...]]:
        programs = self.programs
        return _unpickle_function, (programs.source_fn, programs.example_args, self.constants)

    @override
    def __repr__(self) -> str:
        return repr(UserFunction(self.programs.source_fn))


def _unpickle_function(
    fn: Callable[..., PyTree],
    example_args: tuple[PyTree, ...],
    constants: list[list[HostOrDeviceArray]],
) -> TracedFunction:
    """Trace the current code of `fn`, and restore the pickled `constants`."""
    traced = UserFunction(fn).capture(*example_args)
    if jax.tree.structure(traced.constants) != jax.tree.structure(constants):  # type: ignore[operator]
        raise ValueError(
            f"{traced} closes over a different number of arrays than when it was pickled."
        )
    return traced.replace(constants=constants)


def as_user_function(fn: object, name: str) -> UserFunction | TracedFunction:
    """Wrap a callable as a pytree. `name` is the parameter that the error message refers to."""
    if not callable(fn):
        raise ValueError(f"{name} must be a function, not {fn!r}.")
    return fn if isinstance(fn, UserFunction | TracedFunction) else UserFunction(fn)


def get_row_struct(tree: PyTree) -> PyTree:
    """The shape and dtype of one row of each leaf."""
    return map_leaves(
        lambda x: jax.ShapeDtypeStruct(x.shape[1:], jax.dtypes.canonicalize_dtype(x.dtype)),
        round_to_float32(tree),
    )


def _is_array_or_struct(leaf: object) -> bool:
    return is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def _get_array_leaves(tree: PyTree) -> list[Any]:
    return list(filter(_is_array_or_struct, jax.tree.leaves(tree)))


def _cast_array(array: HostOrDeviceArray, dtype: DTypeLike) -> HostOrDeviceArray:
    return array if array.dtype == dtype else jax.numpy.asarray(array).astype(dtype)


class _Trace(NamedTuple):
    program: _Program
    constants: list[HostOrDeviceArray]


class _TracesByDtype(NamedTuple):
    programs: tuple[_Program, ...]
    constants: tuple[list[HostOrDeviceArray], ...]


@dataclasses.dataclass(frozen=True)
class _TraceRequest:
    """The arguments of `_trace_in_both_dtypes`, hashed and compared by `cache_key` alone."""

    cache_key: Hashable
    fn: Callable[..., PyTree] = dataclasses.field(compare=False)
    example_args: tuple[PyTree, ...] = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=128)
def _trace_with_cache(request: _TraceRequest) -> _TracesByDtype:
    return _trace_in_both_dtypes(request.fn, request.example_args)


def _trace_in_both_dtypes(
    fn: Callable[..., PyTree], example_args: tuple[PyTree, ...]
) -> _TracesByDtype:
    def trace_with_fallback(dtype: DTypeLike) -> _Trace:
        try:
            return _trace_in_dtype(fn, example_args, dtype)
        except TypeError:  # `fn` may combine its arguments with constants of one fixed dtype.
            fallback_dtype = get_float_dtype(_get_array_leaves(example_args))
            return _trace_in_dtype(fn, example_args, fallback_dtype)

    float32_trace = trace_with_fallback(np.float32)
    float64_trace = trace_with_fallback(np.float64)
    return _TracesByDtype(
        programs=(float32_trace.program, float64_trace.program),
        constants=(float32_trace.constants, float64_trace.constants),
    )


def _trace_in_dtype(
    fn: Callable[..., PyTree], example_args: tuple[PyTree, ...], dtype: DTypeLike
) -> _Trace:
    leaves, treedef = jax.tree.flatten(example_args)
    input_structs = [
        jax.ShapeDtypeStruct(x.shape, dtype if is_float(x) else x.dtype)
        for x in _get_array_leaves(leaves)
    ]

    def call_flat(*arrays: jax.Array) -> PyTree:  # A new function object bypasses JAX's cache.
        remaining = iter(arrays)
        arguments = [next(remaining) if _is_array_or_struct(leaf) else leaf for leaf in leaves]
        return fn(*jax.tree.unflatten(treedef, arguments))

    x64_context = jax.enable_x64(True) if dtype == np.float64 else contextlib.nullcontext()
    # The program may run on the individual devices of a mesh, so it must not depend on that mesh.
    empty_mesh_context = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    with x64_context, empty_mesh_context, jax.default_matmul_precision("highest"):
        trace = trace_to_jaxpr(call_flat, *input_structs)
    jaxpr = trace.jaxpr
    if dtype == np.float64:
        jaxpr = promote_float32_literals(jaxpr, trace.constants)
    program = _Program(
        jaxpr_key=compute_jaxpr_key(jaxpr),
        output_treedef=trace.output_treedef,
        jaxpr=jaxpr,
        input_structs=input_structs,
        constant_dtypes=[constant.dtype for constant in trace.constants],
    )
    return _Trace(program, copy_host_arrays(list(map(canonicalize_array, trace.constants))))
