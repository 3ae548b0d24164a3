"""Approximation of a function by one with fewer centers."""

from typing import NamedTuple, override

import jax.numpy as jnp
import numpy as np
from jax import Array

from rkhs_jax._runtime.arrays import copy_host_arrays, get_float_dtype, index_leaves, require_finite
from rkhs_jax._runtime.derivatives import detach
from rkhs_jax._runtime.device import follow_device
from rkhs_jax._runtime.pytree import Pytree, format_fields
from rkhs_jax._runtime.types import ArrayInput
from rkhs_jax.backends import tiles
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.linalg import products
from rkhs_jax.linalg.matching_pursuit import run_matching_pursuit
from rkhs_jax.space.function import Function, format_summary, require_function
from rkhs_jax.space.geometry import compute_projection_weights, read_projection_centers, safe_sqrt
from rkhs_jax.statistics.samples import (
    mask_if_invalid,
    pad_sample,
    read_count,
    round_and_check_finite,
    run_in_float64,
)


class Compressed(Pytree):
    """The result of `compress`.

    Attributes:
        function: The approximation g of the original function f.
        error: The RKHS norm ‖f − g‖. At any x, |f(x) − g(x)| ≤ error · √k(x, x).

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> compressed = rk.compress(rk.mean_embedding(rk.kernels.Gaussian(), X), centers=4)
        >>> compressed.function.centers.shape
        (4, 1)
    """

    function: Function
    error: Array

    @override
    def __repr__(self) -> str:
        return f"Compressed({format_summary(self.function)}, {format_fields(self, 'error')})"


class _Projection(NamedTuple):
    """The weights of the projection g on the new centers, and ‖f − g‖."""

    weights: Array
    error: Array


class _SubsetProjection(NamedTuple):
    """A projection on the centers of f at `indices`."""

    indices: Array
    projection: _Projection


@follow_device
def compress(f: Function, *, centers: int | ArrayInput) -> Compressed:
    """Approximate f by the function g on other centers that minimizes the RKHS norm ‖f − g‖.

    From m centers to r, time is O(m² + m r²) and memory is O(m r).

    Args:
        f: The function to approximate.
        centers: The new centers, of shape (r, ...), or the number r of f's centers to keep. Those
            are selected greedily, by how much each reduces the error. Redundant centers have
            weight 0.

    Returns:
        The approximation and its error.

    Raises:
        ValueError: If f has a non-finite center or weight, or `centers` is invalid.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> f = rk.mean_embedding(rk.kernels.Gaussian(), X)
        >>> compressed = rk.compress(f, centers=4)
        >>> len(compressed.function.centers), bool(compressed.error < 0.01)
        (4, True)
    """
    require_function(f)
    require_finite(f.centers, "The function's centers")
    require_finite(f.weights, "The function's weights")
    if np.isscalar(centers) or centers is None or getattr(centers, "shape", None) == ():
        return _compress_to_count(f, read_count(centers, "centers"))
    X = read_projection_centers(f, centers, "centers")
    Z, w = f.get_padded_expansion(X)
    projection = run_in_float64(
        _project, f.capture_kernel(X), Z, w, *pad_sample(X, f), dtype=get_float_dtype(X, Z, w)
    )
    return Compressed(
        f.replace_expansion(copy_host_arrays(X), index_leaves(projection.weights, slice(len(X)))),
        round_and_check_finite(projection.error),
    )


def _compress_to_count(f: Function, center_count: int) -> Compressed:
    Z, w = f.get_padded_expansion()
    m = len(f.centers)
    kernel = f.capture_kernel()
    dtype = get_float_dtype(Z, w)
    if center_count >= m:
        return Compressed(f, jnp.zeros((), dtype))
    tiles.require_memory(
        8 * center_count * (m + 4 * center_count),
        f"Selecting {center_count:,} of {m:,} centers",
        "Use fewer centers.",
    )
    subset = run_in_float64(_project_on_subset, kernel, Z, w, center_count, dtype=dtype)
    return Compressed(
        f.replace_expansion(index_leaves(Z, subset.indices), subset.projection.weights),
        round_and_check_finite(subset.projection.error),
    )


def _project_on_subset(kernel: Kernel, Z: Array, w: Array, center_count: int) -> _SubsetProjection:
    """Select `center_count` rows of Z by matching pursuit, and project f on their span."""
    W = w.reshape(len(Z), -1)
    f_at_Z = products.multiply_gram(kernel, Z, W)
    indices, is_selected = run_matching_pursuit(
        *detach((kernel, Z, f_at_Z, W.any(1))), center_count
    )
    mask = (is_selected | (jnp.arange(center_count) == 0)).astype(w.dtype)
    return _SubsetProjection(indices, _project(kernel, Z, w, Z[indices], mask, f_at_Z))


def _project(
    kernel: Kernel, Z: Array, w: Array, X: Array, mask: Array, f_at_Z: Array | None = None
) -> _Projection:
    """Project f = Σ wᵢ K(·, zᵢ) on the rows of X in `mask`. `f_at_Z` is f(Z), if already known."""
    weights = mask_if_invalid(compute_projection_weights(kernel, mask, X, Z, w), kernel)
    W = w.reshape(len(Z), -1)
    A = weights.reshape(len(X), -1)
    if f_at_Z is None:
        f_at_Z = products.multiply_gram(kernel, Z, W)
    # ⟨f − g, f − g⟩ from the values of f − g. Unlike ‖f‖² − ‖g‖², it is correct for any weights.
    residual_at_Z = f_at_Z - products.multiply_kernel(kernel, Z, X, A)
    f_at_X = products.multiply_kernel(kernel, X, Z, W)
    residual_at_X = f_at_X - products.multiply_kernel(kernel, X, X, A)
    return _Projection(weights, safe_sqrt(jnp.sum(W * residual_at_Z) - jnp.sum(A * residual_at_X)))
