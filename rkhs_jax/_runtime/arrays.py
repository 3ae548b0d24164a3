"""Array utilities: conversion of user input, concreteness, and padding to reusable sizes."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from rkhs_jax._runtime.device import get_platform
from rkhs_jax._runtime.jax_internals import Tracer, is_untransformed, unwrap_tracer
from rkhs_jax._runtime.pytree import is_array
from rkhs_jax._runtime.types import ArrayLeaf, HostOrDeviceArray, PyTree, SupportsShape

_BFLOAT16 = np.dtype(jnp.bfloat16)
_return_jitted_constant = jax.jit(lambda: 0)


def is_staging() -> bool:
    """Whether operations are staged into a jaxpr, as under `jit` or `scan`, instead of executed."""
    return not is_untransformed() and isinstance(_return_jitted_constant(), Tracer)


def has_tracer(tree: PyTree) -> bool:
    leaves = () if is_untransformed() else jax.tree.leaves(tree)
    return any(isinstance(leaf, Tracer) for leaf in leaves)


def is_eager(tree: PyTree) -> bool:
    """Whether a computation on `tree` executes immediately and returns concrete arrays."""
    return is_untransformed() or not (has_tracer(tree) or is_staging())


def map_leaves(fn: Callable[..., object], tree: PyTree) -> PyTree:
    """`jax.tree.map`, with a fast path for a single array."""
    return fn(tree) if is_array(tree) else jax.tree.map(fn, tree)


def get_concrete_value(value: object) -> np.ndarray | None:
    """`value` as a host array, or None if it is abstract or has shards on other hosts.

    Tracers are concrete under an eager `grad`, and abstract under `jit`.
    """
    if type(value) is np.ndarray:
        return value
    value = unwrap_tracer(value)
    return None if value is None or _has_remote_shards(value) else np.asarray(value)


def concretize_if_possible(value: object) -> Any:
    """`get_concrete_value(value)`, or `value` itself if that is None."""
    return value if (concrete := get_concrete_value(value)) is None else concrete


def _has_remote_shards(value: object) -> bool:
    return isinstance(value, jax.Array) and not (
        value.is_fully_addressable or value.is_fully_replicated
    )


def get_array_namespace(*trees: PyTree) -> ModuleType:
    """`numpy` if possible, else `jax.numpy`, whose eager operations compile once per shape."""
    return jnp if any(map(_requires_jax, jax.tree_util.tree_leaves(trees))) else np


def _requires_jax(leaf: object) -> bool:
    """Whether `leaf` is a tracer, or too expensive to transfer to the host."""
    if not isinstance(leaf, jax.Array):
        return False
    if isinstance(leaf, Tracer):
        return True
    if leaf.is_fully_replicated:
        return leaf.size > 2**20 and get_platform() != "cpu"
    return not jax.typeof(leaf).sharding.mesh.explicit_axes


def as_array(value: object, name: str) -> Any:
    """Convert an array, a list or a data frame to a real NumPy or JAX array.

    `name` is the parameter that error messages refer to. Masked entries become NaN.
    """
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    if isinstance(value, list | tuple) and has_tracer(value):
        value = jnp.asarray(value)
    array = value if isinstance(value, jax.Array) else _convert_to_numpy(value, name)
    if not (array.dtype.kind in "biu" or is_float(array)):
        raise ValueError(
            f"{name} must contain real numbers, but has dtype {array.dtype}. Encode text labels "
            "and categories with numpy.unique(return_inverse=True), and dates as "
            '(t - t.min()) / numpy.timedelta64(1, "D").'
        )
    return array


def _convert_to_numpy(value: Any, name: str) -> np.ndarray:
    if np.ma.is_masked(value):
        value = value.astype(float).filled(np.nan)
    try:
        array = np.asarray(value)
        if array.dtype == object and not any(isinstance(item, str) for item in array.flat):
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    return array


def is_float(value: object) -> bool:
    """Whether `value` has a floating-point dtype. A Python float has no dtype."""
    dtype = getattr(value, "dtype", None)
    return dtype is not None and (dtype.kind == "f" or dtype == _BFLOAT16)


def get_float_dtype(*trees: PyTree) -> np.dtype:
    """The result dtype: the widest enabled dtype among the float inputs, and at least float32."""
    widest_dtype = jax.dtypes.canonicalize_dtype(np.float64)
    if widest_dtype.itemsize == 4:
        return widest_dtype
    itemsizes = [leaf.dtype.itemsize for leaf in jax.tree.leaves(trees) if is_float(leaf)]
    return widest_dtype if max(itemsizes, default=8) >= 8 else np.dtype(np.float32)


def cast_float(value: ArrayLeaf, dtype: DTypeLike) -> Any:
    """Cast a floating-point array to `dtype`. Other arrays are unchanged."""
    return value.astype(dtype) if value.dtype != dtype and is_float(value) else value


def canonicalize_array(array: object) -> Any:
    """Cast a NumPy array to the dtype that JAX would give it. Other values are unchanged."""
    if not isinstance(array, np.ndarray):
        return array
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def to_float(array: ArrayLeaf) -> Any:
    """Cast to a floating-point dtype of at least 32 bits. Concrete integers become float64."""
    if is_float(array):
        return array if array.dtype.itemsize >= 4 else array.astype(np.float32)
    if has_tracer(array) or _has_remote_shards(array):
        return array.astype(float)
    return np.asarray(array, np.float64)


def promote_preserving_integers(array: HostOrDeviceArray) -> Any:
    """Like `to_float`, but integers become int32, because user functions may index with them.

    Booleans are unchanged. Host integers that would overflow int32 become float64.
    """
    if array.dtype == bool:
        return array
    if is_float(array):
        return to_float(array)
    if not isinstance(array, jax.Array) and np.abs(array, dtype=np.float64).max(initial=0) >= 2**31:
        return to_float(array)
    return array.astype(np.int32)


def require_finite(array: object, name: str, weight: np.ndarray | None = None) -> None:
    """Raise `ValueError` at the first NaN or infinity in a row of non-zero `weight`.

    An abstract `array` is not checked.
    """
    if not is_float(array) or (values := get_concrete_value(array)) is None:
        return
    for rows in get_row_slices(values):
        if (finite := np.isfinite(values[rows])).all():
            continue
        if weight is not None:
            finite[weight[rows] == 0] = True
        for index in np.argwhere(~finite)[:1]:
            index[0] += rows.start
            axes = zip(("row", "column"), index, strict=False)
            location = ", ".join(f"{axis} {i}" for axis, i in axes)
            description = "NaN" if np.isnan(values[tuple(index)]) else "an infinite value"
            raise ValueError(f"{name} must be finite, but contains {description} at {location}.")


def get_row_slices(array: SupportsShape, elements_per_slice: int = 2**20) -> list[slice]:
    """Partition the rows into slices of about `elements_per_slice` elements, and at least 1 row."""
    row_count = max(elements_per_slice // max(math.prod(array.shape[1:]), 1), 1)
    return [slice(start, start + row_count) for start in range(0, len(array), row_count)]


def get_padded_size(n: int) -> int:
    """The size that eager calls pad n rows to, so that nearby sizes share one compilation."""
    step = max(32, 1 << max(n.bit_length() - (4 if n < 4096 else 5), 0))
    return n if n <= 1 else -(-n // step) * step


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`np.empty`, aligned to 64 bytes from 64 KiB up, so that a CPU device needs no copy."""
    if (byte_count := math.prod(shape) * dtype.itemsize) < 2**16:
        return np.empty(shape, dtype)
    buffer = np.empty(byte_count + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:byte_count].view(dtype).reshape(shape)


def pad_rows[T](tree: T, size: int, *, zeros: bool = False) -> T:
    """Extend each leaf to `size` rows, with zeros or with copies of its first row."""

    def pad_leaf(leaf: HostOrDeviceArray) -> HostOrDeviceArray:
        n = len(leaf)
        if n == size:
            return leaf
        if type(leaf) is not np.ndarray and _requires_jax(leaf):
            padding = jnp.full((size - n, *leaf.shape[1:]), 0 if zeros else leaf[:1], leaf.dtype)
            return jnp.concatenate([leaf, padding])
        leaf = np.asarray(leaf)
        padded = allocate_aligned((size, *leaf.shape[1:]), leaf.dtype)
        padded[:n] = leaf
        padded[n:] = 0 if zeros else leaf[:1]
        return padded

    return map_leaves(pad_leaf, tree)


def index_leaves[T](tree: T, index: object) -> T:
    """`leaf[index]` for each leaf. Concrete leaves are indexed in NumPy, without compiling."""
    return map_leaves(lambda leaf: get_array_namespace(leaf, index).asarray(leaf)[index], tree)


def mask_rows(mask: jax.Array, array: HostOrDeviceArray, fill_value: ArrayLike) -> jax.Array:
    """`array`, of any rank, with `fill_value` in the rows where `mask` is false."""
    return jnp.where(mask.reshape(-1, *[1] * (array.ndim - 1)), array, fill_value)


def reshape_leaves[T](tree: T, shape: tuple[int, ...]) -> T:
    def reshape_leaf(leaf: ArrayLeaf) -> ArrayLeaf:
        if leaf.shape == shape:
            return leaf
        return (leaf if _requires_jax(leaf) else np.asarray(leaf)).reshape(shape)

    return map_leaves(reshape_leaf, tree)


def put_on_device[T](tree: T) -> T:
    """Convert host arrays to JAX arrays. On a CPU they may share memory: see `copy_host_arrays`."""

    def put_leaf(leaf: object) -> object:
        return jax.device_put(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf

    return map_leaves(put_leaf, tree)


def copy_host_arrays[T](tree: T) -> T:
    """Copy the NumPy arrays in `tree`, which the caller could otherwise mutate later."""
    return map_leaves(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree)


def dot(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """a @ b at full precision; the default is TF32 on GPUs and bfloat16 on TPUs."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def dot_transposed(A: Float[Array, "n m"], V: Float[Array, "n c"]) -> Float[Array, "m c"]:
    """AᵀV for a large A and a V with few columns."""
    if V.shape[1] == 1 or A.size < 2**14:
        return dot(V.T, A).T
    # Padding materializes Vᵀ. With the transpose fused into the product, a CPU is 10 times slower.
    return dot(jnp.pad(V.T, ((0, 1), (0, 0))), A)[:-1].T


def divide_or_zero(numerator: ArrayLike, denominator: ArrayLike) -> jax.Array:
    """numerator / denominator, and 0 where the denominator is 0."""
    is_zero = denominator == 0
    return jnp.where(is_zero, 0, numerator / jnp.where(is_zero, 1, denominator))
