"""Compiled calls in a given precision, and float64 inside a float32 program.

With `jax_enable_x64` off, a float64 value is stored as a `SplitFloat64`: two float32 parts. A call
with a `SplitFloat64` argument computes in float64, through the primitive in `float64_primitive.py`.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from rkhs_jax._runtime.arrays import cast_float, get_concrete_value, map_leaves
from rkhs_jax._runtime.float64_primitive import (
    JitWithCompilerOptions,
    bind_float64,
    group_parts,
    join_parts,
)
from rkhs_jax._runtime.pytree import Pytree, is_array, iterate_nodes, static
from rkhs_jax._runtime.types import ArrayLeaf, PyTree

CPU = ("cpu",)
CPU_AND_GPU = ("cpu", "gpu")  # TPUs have no float64.

_ARRAY_PLACEHOLDER = np.zeros(())
# Substrings of the errors that `jax.shard_map` causes with `check_vma=True`.
_VARYING_AXES_ERROR_PATTERNS = ("varying manual axes", "{V:")


class SplitFloat64(Pytree):
    """The value high + low. Calls that receive it compute in float64 on `platforms`."""

    high: Any
    low: Any
    platforms: tuple[str, ...] = static(default=CPU_AND_GPU)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.high.shape

    def __len__(self) -> int:
        return len(self.high)


def is_split_float64(node: object) -> bool:
    return isinstance(node, SplitFloat64)


def split_float64[T](tree: T, platforms: tuple[str, ...] = CPU_AND_GPU) -> T:
    """Convert each float64 host array to a `SplitFloat64`, which JAX does not round to float32."""

    def split_leaf(leaf: ArrayLeaf) -> object:
        return _wrap_parts(_split_host_array(leaf), platforms)

    return map_leaves(split_leaf, tree)


def _wrap_parts(parts: Sequence[ArrayLeaf], platforms: tuple[str, ...]) -> ArrayLeaf | SplitFloat64:
    return parts[0] if len(parts) == 1 else SplitFloat64(parts[0], parts[1], platforms)


def _split_host_array(leaf: ArrayLeaf) -> tuple[ArrayLeaf, ...]:
    """(high, low) for a float64 NumPy array. Any other leaf has one part."""
    if not isinstance(leaf, np.ndarray) or leaf.dtype != np.float64:
        return (leaf,)
    high = leaf.astype(np.float32)
    if not leaf.ndim:  # Python floats are several times faster.
        return high, np.array(float(leaf) - float(high), np.float32)
    with np.errstate(invalid="ignore"):
        return high, (leaf - high).astype(np.float32)


def round_to_float32(tree: PyTree) -> PyTree:
    """Replace each `SplitFloat64` by its high part."""
    if is_split_float64(tree):
        return tree.high
    if type(tree) is tuple:  # The common cases need no flattening.
        return tuple(map(round_to_float32, tree))
    return tree if is_array(tree) else jax.tree.map(_get_high_part, tree, is_leaf=is_split_float64)


def _get_high_part(leaf: object) -> object:
    return leaf.high if isinstance(leaf, SplitFloat64) else leaf


def get_concrete_float64(value: object) -> np.ndarray | None:
    """Like `get_concrete_value`, but joins a `SplitFloat64` in float64."""
    if not isinstance(value, SplitFloat64):
        return get_concrete_value(value)
    high = get_concrete_value(value.high)
    low = get_concrete_value(value.low)
    return None if high is None or low is None else high.astype(float) + np.nan_to_num(low)


def get_float64_platforms(tree: PyTree) -> tuple[str, ...]:
    """The platforms on which a call with the arguments `tree` computes in float64."""
    return max((node.platforms for node in iterate_nodes(tree, SplitFloat64)), key=len, default=())


def run_compiled(
    fn: Callable[..., PyTree], *args: PyTree, dtype: DTypeLike, platforms: tuple[str, ...] = ()
) -> PyTree:
    """fn(*args), compiled once per pytree structure, with every floating-point leaf in `dtype`.

    If `dtype` is float32 and `platforms` or a `SplitFloat64` requests float64, the leaves are
    float64 instead, and each floating-point result is a `SplitFloat64`.

    Leaves that are not arrays are static.
    """
    try:
        return _dispatch_call(fn, args, dtype, platforms)
    except (TypeError, ValueError) as error:
        if not any(pattern in str(error) for pattern in _VARYING_AXES_ERROR_PATTERNS):
            raise
        raise ValueError(
            "Pass check_vma=False to the enclosing jax.shard_map. With check_vma=True, JAX rejects "
            "the loops in rkhs_jax and the user functions that it has traced."
        ) from error


def _dispatch_call(
    fn: Callable[..., PyTree],
    args: tuple[PyTree, ...],
    dtype: DTypeLike,
    platforms: tuple[str, ...],
) -> PyTree:
    leaves, treedef = jax.tree_util.tree_flatten(args)
    call = _get_flat_call(fn, treedef, tuple([None if is_array(leaf) else leaf for leaf in leaves]))
    arrays = filter(is_array, leaves)
    platforms = max(platforms, call.platforms, key=len)
    if not platforms or dtype != np.float32:
        # JAX caches its own conversion of a host array, even after `jax_enable_x64` changes.
        values = [cast_float(x, dtype) if isinstance(x, np.ndarray) else x for x in arrays]
        return _run_in_dtype(call, np.dtype(dtype), *values)
    argument_parts = [
        _split_host_array(next(arrays)) if part_count == 1 else (next(arrays), next(arrays))
        for part_count in call.part_counts
    ]
    result_parts = bind_float64(call, platforms, argument_parts)
    results = [_wrap_parts(parts, platforms) for parts in result_parts]
    argument_shapes = tuple([parts[0].shape for parts in argument_parts])
    return call.result_treedefs[argument_shapes].unflatten(results)


@dataclasses.dataclass(frozen=True, eq=False)
class _FlatCall:
    """A function of pytrees as a function of their arrays. A `SplitFloat64` is one array."""

    fn: Callable[..., PyTree]
    treedef: PyTreeDef
    static_leaves: list[object]  # All leaves, with None for each array.
    part_counts: list[int]  # For each array.
    platforms: tuple[str, ...]
    result_treedefs: dict[tuple[tuple[int, ...], ...], PyTreeDef]  # By the traced argument shapes.

    def call_unflattened(self, arrays: Sequence[jax.Array]) -> PyTree:
        remaining = iter(arrays)
        leaves = [next(remaining) if leaf is None else leaf for leaf in self.static_leaves]
        return self.fn(*self.treedef.unflatten(leaves))

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        leaves, treedef = jax.tree.flatten(self.call_unflattened(arrays))
        self.result_treedefs[tuple(array.shape for array in arrays)] = treedef
        return leaves


@functools.lru_cache(maxsize=4096)
def _get_flat_call(
    fn: Callable[..., PyTree], treedef: PyTreeDef, static_leaves: tuple[Hashable, ...]
) -> _FlatCall:
    """One interned object for all equal calls, which JAX's caches then compare by identity."""

    def is_dynamic(leaf: object) -> bool:
        return leaf is _ARRAY_PLACEHOLDER or is_split_float64(leaf)

    args = treedef.unflatten([_ARRAY_PLACEHOLDER if x is None else x for x in static_leaves])
    leaves, joined_treedef = jax.tree.flatten(args, is_split_float64)
    return _FlatCall(
        fn=fn,
        treedef=joined_treedef,
        static_leaves=[None if is_dynamic(leaf) else leaf for leaf in leaves],
        part_counts=[1 + is_split_float64(leaf) for leaf in leaves if is_dynamic(leaf)],
        platforms=get_float64_platforms(leaves),
        result_treedefs={},
    )


@JitWithCompilerOptions
def _run_in_dtype(call: _FlatCall, dtype: np.dtype, *arrays: jax.Array) -> PyTree:
    argument_parts = group_parts(arrays, call.part_counts)
    return call.call_unflattened([join_parts(parts, dtype) for parts in argument_parts])
