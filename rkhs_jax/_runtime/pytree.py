"""Frozen dataclasses that are pytrees."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, Self, TypeGuard, dataclass_transform, override

import jax
import numpy as np
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from rkhs_jax._runtime.jax_internals import Tracer
from rkhs_jax._runtime.types import ArrayLeaf, PyTree

type _FieldValues = tuple[object, ...]
type _FieldGetter = Callable[[Mapping[str, object]], _FieldValues]

_ARRAY_TYPES = np.ndarray, jax.Array, np.generic
_CHILD_GETTERS: dict[type, _FieldGetter] = {}


def static(**options: Any) -> Any:
    """Declare a field that is part of the pytree structure instead of a leaf.

    Its value must be hashable. It is never traced or differentiated, and each new value recompiles.

    Args:
        **options: Passed to `dataclasses.field`, such as `default`.

    Returns:
        A dataclass field.

    Example:
        >>> class Monomial(rk.kernels.Kernel):
        ...     degree: int = rk.kernels.static(default=2)
        ...
        ...     def __call__(self, x, z):
        ...         return jnp.vdot(x, z) ** self.degree
        >>> jax.tree.leaves(Monomial(3))
        []
    """
    return dataclasses.field(metadata={"static": True}, **options)


def positive(**options: Any) -> Any:
    """Declare a parameter that must be finite and greater than 0.

    The constructor converts it to a floating-point array, and raises `ValueError` for a concrete
    value out of bounds. `tune` optimizes its logarithm.

    Args:
        **options: Passed to `dataclasses.field`, such as `default`.

    Returns:
        A dataclass field.

    Example:
        >>> class Cauchy(rk.kernels.Kernel):
        ...     scale: float = rk.kernels.positive(default=1.0)
        ...
        ...     def __call__(self, x, z):
        ...         return 1 / (1 + jnp.sum((x - z) ** 2) / self.scale)
        >>> Cauchy(0.0)
        Traceback (most recent call last):
        ValueError: Cauchy's scale must be positive and finite, but is 0.0.
    """
    return dataclasses.field(metadata={"bound": "positive"}, **options)


def nonnegative(**options: Any) -> Any:
    """Declare a parameter that must be finite and at least 0.

    The constructor converts it to a floating-point array, and raises `ValueError` for a concrete
    value out of bounds.

    Args:
        **options: Passed to `dataclasses.field`, such as `default`.

    Returns:
        A dataclass field.

    Example:
        >>> class Shifted(rk.kernels.Kernel):
        ...     offset: float = rk.kernels.nonnegative(default=0.0)
        ...
        ...     def __call__(self, x, z):
        ...         return jnp.vdot(x, z) + self.offset
        >>> Shifted()
        Shifted(offset=0)
    """
    return dataclasses.field(metadata={"bound": "non-negative"}, **options)


def untuned(**options: Any) -> Any:
    """Declare a data field that is differentiable, but that `tune` does not optimize."""
    return dataclasses.field(metadata={"untuned": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static, positive, nonnegative, untuned))
class Pytree:
    """Each subclass is a frozen dataclass and a pytree. Unflattening skips `__post_init__`."""

    __slots__ = ("__dict__", "__weakref__", "_instance_cache")

    @override
    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        fields = get_fields(cls)
        static_names = tuple(field.name for field in fields if field.metadata.get("static"))
        child_names = tuple(field.name for field in fields if field.name not in static_names)
        names = static_names + child_names
        keys = tuple(map(GetAttrKey, child_names))

        get_static_values = _build_field_getter(static_names)
        get_children = _build_field_getter(child_names)
        _CHILD_GETTERS[cls] = get_children

        def flatten(node: Pytree) -> tuple[_FieldValues, _FieldValues]:
            return get_children(node.__dict__), get_static_values(node.__dict__)

        def flatten_with_keys(node: Pytree) -> tuple[list[tuple[GetAttrKey, object]], _FieldValues]:
            children, static_values = flatten(node)
            return list(zip(keys, children, strict=True)), static_values

        def unflatten(static_values: _FieldValues, children: Iterable[object]) -> Pytree:
            node = object.__new__(cls)
            node.__dict__.update(zip(names, (*static_values, *children), strict=True))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def replace(self, **changes: object) -> Self:
        """A copy with some fields changed, without validation."""
        node = object.__new__(type(self))
        node.__dict__.update(self.__dict__, **changes)
        return node

    @override
    def __getstate__(self) -> dict[str, object]:
        """Pickle float64 JAX arrays as NumPy arrays, which load exactly without x64."""
        return {
            name: np.asarray(value)
            if isinstance(value, jax.Array) and value.dtype == "f8"
            else value
            for name, value in self.__dict__.items()
        }

    @override
    def __repr__(self) -> str:
        names = (field.name for field in get_fields(type(self)))
        return f"{type(self).__name__}({format_fields(self, *names)})"


def get_fields(cls: type) -> tuple[dataclasses.Field[object], ...]:
    """`dataclasses.fields` for a subclass of `Pytree`, which type checkers do not accept."""
    return dataclasses.fields(cls)


def get_instance_cache(node: Pytree) -> dict[Hashable, Any]:
    """A cache for results that depend only on `node`. Copies and pickles do not include it."""
    if not hasattr(node, "_instance_cache"):
        object.__setattr__(node, "_instance_cache", {})
    return node._instance_cache  # type: ignore[attr-defined]


def _build_field_getter(names: tuple[str, ...]) -> _FieldGetter:
    """A function from a `__dict__` to the tuple of these fields. It runs in every flattening."""
    if len(names) > 1:
        return operator.itemgetter(*names)
    return (lambda state: (state[names[0]],)) if names else (lambda _: ())


def format_fields(node: object, *names: str) -> str:
    """The attributes `names` of `node`, as "name=value, ..."."""
    return ", ".join(f"{name}={format_value(getattr(node, name))}" for name in names)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_value(value: object) -> str:
    """A short representation: the values if there are few, otherwise the shape or size."""
    if isinstance(value, Pytree):
        return repr(value)
    if is_array(value) or isinstance(value, jax.ShapeDtypeStruct):
        return _format_array(value)
    if isinstance(value, dict):
        text = "{" + ", ".join(f"{k!r}: {format_value(v)}" for k, v in value.items()) + "}"
    elif isinstance(value, list | tuple):
        text = "[" + ", ".join(map(format_value, value)) + "]"
    elif isinstance(value, float):
        text = f"{value:.4g}"
    else:
        text = getattr(value, "__name__", None) or repr(value)
    if len(text) <= 60 and "\n" not in text:
        return text
    size = sum(leaf.size for leaf in jax.tree.leaves(value) if is_array(leaf))
    return f"<{type(value).__name__}{' of ' + format_count(size, 'number') if size else ''}>"


def _format_array(array: ArrayLeaf | jax.ShapeDtypeStruct) -> str:
    is_numeric = jax.dtypes.issubdtype(array.dtype, np.number) or array.dtype == bool
    if not (is_concrete_array(array) and is_numeric) or array.size > 8 or array.ndim > 1:
        return f"{array.dtype}{list(array.shape)}"
    elements = ", ".join(map(format_value, np.asarray(array).ravel().tolist()))
    return f"[{elements}]" if array.ndim else elements


def is_concrete_array(value: object) -> bool:
    """Whether `value` is an array with values, as opposed to a tracer or a placeholder."""
    return is_array(value) and not isinstance(value, Tracer)


def is_array(value: object) -> TypeGuard[ArrayLeaf]:
    return isinstance(value, _ARRAY_TYPES)


def iterate_nodes[T](tree: PyTree, node_type: type[T]) -> Iterator[T]:
    """Every instance of `node_type` in `tree`, nested ones included, in preorder."""
    if isinstance(tree, node_type):
        yield tree
    children: Iterable[object]
    if isinstance(tree, Pytree):
        children = _CHILD_GETTERS[type(tree)](tree.__dict__)
    elif type(tree) in (tuple, list):
        children = tree
    else:
        children = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Pytree))
    for child in children:
        if not (child is tree or child is None or isinstance(child, _ARRAY_TYPES)):
            yield from iterate_nodes(child, node_type)


class _StaticLeaf(Pytree):
    value: object = static()


def wrap_static_leaves[T](tree: T) -> T:
    """Make the non-array leaves static, so that a compiled function can return `tree`."""
    return jax.tree.map(lambda leaf: leaf if is_array(leaf) else _StaticLeaf(leaf), tree)


def unwrap_static_leaves[T](tree: T) -> T:
    """The inverse of `wrap_static_leaves`."""

    def is_wrapped(node: object) -> bool:
        return isinstance(node, _StaticLeaf)

    return jax.tree.map(lambda x: x.value if is_wrapped(x) else x, tree, is_leaf=is_wrapped)


def add_scaled[T](tree: T, scale: ArrayLike, other: T) -> T:
    """tree + scale · other."""
    return jax.tree.map(lambda a, b: a + scale * b, tree, other)


def select_leaves[T](condition: ArrayLike, on_true: T, on_false: T) -> T:
    """`jnp.where` on each pair of leaves."""
    return jax.tree.map(lambda a, b: jax.numpy.where(condition, a, b), on_true, on_false)
