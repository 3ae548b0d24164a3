"""Storage of a function's 64-bit arrays as high and low float32 parts.

Arrays created under `jax_enable_x64` may be used, unpickled or loaded with that option disabled.
They are then stored like the arrays of a float64 fit: as two float32 parts, which each call joins.
"""

from typing import TYPE_CHECKING

import jax
import numpy as np

from rkhs_jax._runtime.arrays import canonicalize_array, get_float_dtype, put_on_device
from rkhs_jax._runtime.precision import (
    CPU_AND_GPU,
    SplitFloat64,
    is_split_float64,
    round_to_float32,
    split_float64,
)
from rkhs_jax._runtime.pytree import Pytree, is_concrete_array, static
from rkhs_jax._runtime.types import PyTree
from rkhs_jax.backends.config import get_device_config
from rkhs_jax.data.points import ArrayOrSplit
from rkhs_jax.kernels import Kernel, Precomputed

if TYPE_CHECKING:
    from rkhs_jax.space.function import Function


class Remainder(Pytree):
    """The low parts of a function's arrays."""

    centers: jax.Array | None
    weights: jax.Array | None
    platforms: tuple[str, ...] = static()
    #: The low parts of the kernel's parameters by key path, if it was created under x64.
    parameters: dict[str, jax.Array] | None = None

    def join_parts(self, high: jax.Array, low: jax.Array | None) -> ArrayOrSplit:
        """Return high + low as a `SplitFloat64`, or `high` if `low` is None or shapes differ."""
        if low is None or low.shape != high.shape:
            return high
        # A function that a CPU fitted in float64 needs it on a GPU too.
        is_on_gpu = get_device_config().platform == "gpu"
        return SplitFloat64(high, low, CPU_AND_GPU if is_on_gpu else self.platforms)

    def join_parameters(self, kernel: Kernel) -> Kernel:
        """Return the kernel with each parameter joined to its low part."""
        if not (low_parts := self.parameters):
            return kernel
        return jax.tree.map_with_path(
            lambda path, high: self.join_parts(high, low_parts.get(jax.tree_util.keystr(path))),
            kernel,
        )


def narrow_to_float32(f: "Function") -> "Function":
    """Round the 64-bit arrays of f to float32, and store their low parts in `remainder`."""
    kernel, centers, weights = split_into_parts((f.kernel, f.centers, f.weights))
    remainder = f.remainder
    for name, array in {"centers": centers, "weights": weights}.items():
        if isinstance(array, SplitFloat64):
            remainder = remainder or Remainder(None, None, array.platforms)
            remainder = remainder.replace(**{name: array.low})
    parameters = {
        jax.tree_util.keystr(path): leaf.low
        for path, leaf in jax.tree.leaves_with_path(kernel, is_split_float64)
        if is_split_float64(leaf) and np.any(np.asarray(leaf.low))
    }
    if remainder is not None and parameters:
        remainder = remainder.replace(parameters=parameters)
    kernel, centers, weights = round_to_float32((kernel, centers, weights))
    return f.replace(kernel=kernel, centers=centers, weights=weights, remainder=remainder)


def is_unsupported_64_bit(value: PyTree) -> bool:
    """Return whether `value` is a concrete 64-bit array while `jax_enable_x64` is disabled."""
    return (
        is_concrete_array(value)
        and value.dtype.itemsize == 8
        and not isinstance(value, np.generic)
        and getattr(value.dtype, "kind", "O") in "iuf"
        and get_float_dtype() == np.float32
    )


def split_into_parts[T](tree: T) -> T:
    """Convert each leaf that `is_unsupported_64_bit` to a `SplitFloat64`, or to int32 if it fits.

    Raises:
        ValueError: If two float32 parts cannot represent the values of a leaf.
    """
    return jax.tree.map(_split_node, tree, is_leaf=lambda node: isinstance(node, Precomputed))


def _split_node(node: object) -> object:
    if not isinstance(node, Precomputed):
        return _split_array(np.asarray(node)) if is_unsupported_64_bit(node) else node
    K = _split_node(node.K)
    return node.replace(K=K.high, remainder=K.low) if isinstance(K, SplitFloat64) else node


def _split_array(array: np.ndarray) -> ArrayOrSplit:
    values = array.astype(float)
    magnitude = np.abs(values[np.isfinite(values)]).max(initial=0)
    if array.dtype.kind != "f" and magnitude < 2**31:
        return canonicalize_array(array)
    max_magnitude = float(np.finfo(np.float32).max) if array.dtype.kind == "f" else 2**48
    # Below 1e-30, the low part would underflow.
    if magnitude >= max_magnitude or 0 < magnitude < 1e-30:
        raise ValueError(
            f"The model was created under x64 and contains values of magnitude {magnitude:.3g}, "
            "which two float32 parts cannot represent. Call "
            'jax.config.update("jax_enable_x64", True) first.'
        )
    return put_on_device(split_float64(values))
