"""Mean embeddings, and the statistics that are distances between them: MMD and HSIC."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from rkhs_jax._runtime.arrays import get_float_dtype
from rkhs_jax._runtime.derivatives import call_with_jvp_rule
from rkhs_jax._runtime.device import follow_device
from rkhs_jax._runtime.precision import split_float64
from rkhs_jax._runtime.pytree import Pytree
from rkhs_jax._runtime.types import ArrayInput, PyTree
from rkhs_jax.backends.elementwise import run_fused_loop
from rkhs_jax.backends.pairs import Pairs
from rkhs_jax.data.points import ArrayOrSplit, capture_kernel, match_point_shape
from rkhs_jax.kernels.base import Kernel, KernelLike, as_kernel
from rkhs_jax.linalg import products
from rkhs_jax.space.function import Function
from rkhs_jax.statistics.samples import (
    mask_if_invalid,
    pad_sample,
    read_sample,
    round_and_check_finite,
    run_in_float64,
)


class TwoSamples(NamedTuple):
    """The validated arguments of `mmd`."""

    kernel: Kernel
    X: ArrayOrSplit
    Y: ArrayOrSplit


class PairedSamples(NamedTuple):
    """The validated and padded arguments of `hsic`, in the order of `compute_hsic`'s parameters."""

    x_kernel: Kernel
    y_kernel: Kernel
    X: ArrayOrSplit
    Y: ArrayOrSplit
    mask: np.ndarray


class CenteredPoints(Pytree):
    """Points prepared as the rows and as the columns of K, with their centering offsets."""

    rows: PyTree
    columns: PyTree
    offsets: Array


class _PairedPoints(NamedTuple):
    x: CenteredPoints
    y: CenteredPoints


def mean_embedding(kernel: KernelLike, X: ArrayInput) -> Function:
    """Build the mean embedding μ = Σ K(·, xᵢ)/n, for which ⟨f, μ⟩ is the mean of f over X.

    It is evaluated in float64, so that the difference of two embeddings remains accurate.

    Args:
        kernel: A kernel, or a function of two points.
        X: The sample, of shape (n, ...), with n ≥ 1.

    Returns:
        The function with centers X and weights 1/n.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> mu = rk.mean_embedding(rk.kernels.Linear(), X)
        >>> round(float(mu(X)[-1]), 3)
        0.5
    """
    kernel = as_kernel(kernel)
    points = read_sample(kernel, X, "X", 1)
    weights = np.full(len(points), 1 / len(points))
    is_float32 = get_float_dtype(points) == np.float32
    return Function(kernel, points, split_float64(weights) if is_float32 else weights)


@follow_device
def mmd(kernel: KernelLike, X: ArrayInput, Y: ArrayInput) -> Float[Array, ""]:
    """Estimate the squared maximum mean discrepancy ‖μ_X − μ_Y‖² without bias.

    The estimate is the mean of k(x, x′) + k(y, y′) − 2 k(x, y) over distinct rows. Time is
    O((n + m)²) and memory is O(n + m), also for derivatives.

    Args:
        kernel: A kernel, or a function of two points.
        X: The first sample, of shape (n, ...), with n ≥ 2.
        Y: The second sample, of shape (m, ...), with m ≥ 2.

    Returns:
        A scalar, which can be negative.

    Raises:
        ValueError: If a sample or a kernel value is not finite, or the point shapes differ.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> round(float(rk.mmd(rk.kernels.Linear(), X, X + 2)), 2)
        3.99
    """
    samples = read_two_samples(kernel, X, Y)
    value = run_in_float64(
        _compute_mmd,
        samples.kernel,
        *pad_sample(samples.X, (samples.kernel, samples.Y)),
        *pad_sample(samples.Y, (samples.kernel, samples.X)),
        dtype=get_float_dtype(samples.X, samples.Y),
    )
    return round_and_check_finite(value)


def read_two_samples(kernel: KernelLike, X: ArrayInput, Y: ArrayInput) -> TwoSamples:
    """Validate two samples whose points have the same shape, and trace the kernel for them."""
    kernel = as_kernel(kernel)
    x_points = read_sample(kernel, X, "X", 2)
    y_points = match_point_shape(read_sample(kernel, Y, "Y", 2), x_points, "Y")
    return TwoSamples(capture_kernel(kernel, x_points, y_points), x_points, y_points)


def _compute_mmd(kernel: Kernel, X: Array, x_mask: Array, Y: Array, y_mask: Array) -> Array:
    def compute_within_mean(Z: Array, mask: Array) -> Array:
        n = mask.sum()
        return jnp.sum(mask * multiply_off_diagonal(kernel, Z, mask[:, None])[:, 0]) / (n * (n - 1))

    cross_sum = jnp.sum(x_mask * products.multiply_kernel(kernel, X, Y, y_mask[:, None])[:, 0])
    within_means = compute_within_mean(X, x_mask) + compute_within_mean(Y, y_mask)
    return mask_if_invalid(within_means - 2 * cross_sum / (x_mask.sum() * y_mask.sum()), kernel)


def multiply_off_diagonal(kernel: Kernel, X: Array, V: Float[Array, "n c"]) -> Float[Array, "n c"]:
    """Compute K(X, X) @ V with the diagonal of K set to 0."""
    product = products.multiply_gram(kernel, X, V)
    return product - products.compute_kernel_diagonal(kernel, X)[:, None] * V


@follow_device
def hsic(
    x_kernel: KernelLike, y_kernel: KernelLike, X: ArrayInput, Y: ArrayInput
) -> Float[Array, ""]:
    """Compute the Hilbert–Schmidt independence criterion tr(KHLH)/n² of paired samples.

    K and L are the Gram matrices of X and Y, and H = I − 11ᵀ/n. Time is O(n²) and memory is O(n),
    also for derivatives.

    Args:
        x_kernel: The kernel on X, or a function of two points.
        y_kernel: The kernel on Y, or a function of two points.
        X: The first sample, of shape (n, ...), with n ≥ 2.
        Y: The second sample, of shape (n, ...). Its row i is paired with row i of X.

    Returns:
        A scalar.

    Raises:
        ValueError: If a sample or a kernel value is not finite, or the row counts differ.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> kernel = rk.kernels.Linear()
        >>> round(float(rk.hsic(kernel, kernel, X, 10 * X)), 2)  # The squared covariance.
        0.85
    """
    samples = read_paired_samples(x_kernel, y_kernel, X, Y)
    dtype = get_float_dtype(samples.X, samples.Y)
    return round_and_check_finite(run_in_float64(compute_hsic, *samples, dtype=dtype))


def read_paired_samples(
    x_kernel: KernelLike, y_kernel: KernelLike, X: ArrayInput, Y: ArrayInput
) -> PairedSamples:
    """Validate and pad two samples with equal row counts, and trace the kernels for them."""
    x_kernel = as_kernel(x_kernel)
    y_kernel = as_kernel(y_kernel)
    x_points = read_sample(x_kernel, X, "X", 2)
    y_points = read_sample(y_kernel, Y, "Y", 2)
    if len(x_points) != len(y_points):
        raise ValueError(
            f"X and Y must have paired rows, but have {len(x_points)} and {len(y_points)} rows."
        )
    x_kernel = capture_kernel(x_kernel, x_points)
    y_kernel = capture_kernel(y_kernel, y_points)
    padded_x = pad_sample(x_points, (x_kernel, y_kernel, y_points))
    padded_y = pad_sample(y_points, (x_kernel, y_kernel, x_points))
    return PairedSamples(x_kernel, y_kernel, padded_x.points, padded_y.points, padded_x.mask)


def map_centered_block(
    pairs: Pairs,
    left: CenteredPoints,
    right: CenteredPoints,
    fn: Callable[..., Array],
    *operands: Array,
) -> Array:
    """Compute fn(K − left.offsets − right.offsetsᵀ, *operands) on one tile, in one fused loop."""

    def compute_entries(
        intermediates: PyTree, row_offsets: Array, column_offsets: Array, *operands: Array
    ) -> Array:
        return fn(
            pairs.compute_entries(intermediates) - row_offsets[:, None] - column_offsets, *operands
        )

    intermediates = pairs.compute_intermediates(left.rows, right.columns)
    return run_fused_loop(compute_entries, intermediates, left.offsets, right.offsets, *operands)


def compute_centering_offsets(kernel: Kernel, X: Array, mask: Array) -> Array:
    """Compute the vector r for which (HKH)ᵢⱼ = Kᵢⱼ − rᵢ − rⱼ."""
    weights = mask / mask.sum()
    row_means = products.multiply_gram(kernel, X, weights[:, None])[:, 0]
    return row_means - jnp.sum(weights * row_means) / 2


def scale_block(block: Array, row_weights: Array, column_weights: Array) -> Array:
    """Compute diag(row_weights) @ block @ diag(column_weights)."""
    return block * row_weights[:, None] * column_weights


def compute_hsic(x_kernel: Kernel, y_kernel: Kernel, X: Array, Y: Array, mask: Array) -> Array:
    """Compute `hsic` of the rows in `mask`, for validated arguments."""

    def bind_offsets(
        x_kernel: Kernel, y_kernel: Kernel, X: Array, Y: Array, mask: Array
    ) -> Callable[..., Array]:
        x_offsets = compute_centering_offsets(x_kernel, X, mask)
        y_offsets = compute_centering_offsets(y_kernel, Y, mask)
        return functools.partial(_compute_alignment, x_offsets, y_offsets)

    # The sum is stationary in the offsets, so its tangent does not depend on their tangents.
    alignment = call_with_jvp_rule(
        lambda *args: bind_offsets(*args)(*args),
        lambda pushforward, *args: pushforward(bind_offsets(*args)),
        *(x_kernel, y_kernel, X, Y, mask),
    )
    return mask_if_invalid(alignment / mask.sum() ** 2, x_kernel, y_kernel)


def _compute_alignment(
    x_offsets: Array,
    y_offsets: Array,
    x_kernel: Kernel,
    y_kernel: Kernel,
    X: Array,
    Y: Array,
    mask: Array,
) -> Array:
    """Compute Σ (HKH)ᵢⱼ (HLH)ᵢⱼ. Centering both factors before the product avoids cancellation."""
    K = x_kernel.prepare(X, X)
    L = y_kernel.prepare(Y, Y)

    def sum_tile(
        rows: tuple[_PairedPoints, Array], columns: tuple[_PairedPoints, Array], _: Array
    ) -> Array:
        left, row_mask = rows
        right, column_mask = columns
        x_block = map_centered_block(K, left.x, right.x, scale_block, row_mask, column_mask)
        return map_centered_block(L, left.y, right.y, jnp.multiply, x_block).sum(1).sum()

    points = _PairedPoints(
        CenteredPoints(K.rows, K.columns, x_offsets), CenteredPoints(L.rows, L.columns, y_offsets)
    )
    return products.sum_pairs(sum_tile, points, mask, max(K.values_per_pair, L.values_per_pair))
