"""Permutation tests of equal distributions (MMD) and of independence (HSIC)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from rkhs_jax._runtime.arrays import dot, get_float_dtype, index_leaves
from rkhs_jax._runtime.device import follow_device
from rkhs_jax._runtime.precision import round_to_float32
from rkhs_jax._runtime.pytree import Pytree
from rkhs_jax._runtime.types import ArrayInput
from rkhs_jax.backends import tiles
from rkhs_jax.data.sampling import sample_uniform
from rkhs_jax.kernels.base import Kernel, KernelLike
from rkhs_jax.linalg import products
from rkhs_jax.solvers.options import read_key_data
from rkhs_jax.space.function import concatenate_rows
from rkhs_jax.statistics.embeddings import (
    CenteredPoints,
    compute_centering_offsets,
    compute_hsic,
    map_centered_block,
    multiply_off_diagonal,
    read_paired_samples,
    read_two_samples,
    scale_block,
)
from rkhs_jax.statistics.samples import (
    mask_if_invalid,
    pad_sample,
    read_count,
    round_and_check_finite,
    run_in_float64,
)

# The rounding error of a mean of kernel values, in machine epsilons times their magnitude.
_ROUNDING_EPSILONS = 16


class PermutationTest(Pytree):
    """The result of `mmd_test` or `hsic_test`.

    Attributes:
        statistic: The statistic of the unpermuted data.
        p_value: (1 + b) / (1 + permutations), where b counts the permutations whose statistic is
            at least `statistic`.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> bool(rk.mmd_test(rk.kernels.Gaussian(), X, X + 2).p_value < 0.05)
        True
    """

    statistic: Array
    p_value: Array


class _PermutedPairs(NamedTuple):
    """The points of X, and for each permutation the index of the row of Y paired with each."""

    x: CenteredPoints
    y_indices: Int[Array, "n permutations"]


@follow_device
def mmd_test(
    kernel: KernelLike,
    X: ArrayInput,
    Y: ArrayInput,
    *,
    permutations: int = 999,
    key: Array | int | None = None,
) -> PermutationTest:
    """Test whether X and Y have the same distribution, by `mmd` on random splits of their rows.

    All permutations share one pass over the Gram matrix.

    Args:
        kernel: A kernel, or a function of two points.
        X: The first sample, of shape (n, ...), with n ≥ 2.
        Y: The second sample, of shape (m, ...), with m ≥ 2.
        permutations: The number of random splits. It must be static under `jit`.
        key: A JAX random key or an integer seed. None is the seed 0.

    Returns:
        The value of `mmd` and its p-value.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> result = rk.mmd_test(rk.kernels.Gaussian(), X, X + 2, permutations=99)
        >>> round(float(result.p_value), 2)
        0.01
    """
    samples = read_two_samples(kernel, X, Y)
    Z, mask = pad_sample(concatenate_rows(samples.X, samples.Y), samples.kernel)
    x_mask = (np.arange(len(Z)) < len(samples.X)).astype(np.float32)
    permutation_count = _read_permutation_count(permutations, len(Z))
    dtype = get_float_dtype(samples.X, samples.Y)
    arguments = samples.kernel, Z, mask, x_mask, read_key_data(key), permutation_count, dtype.name
    return _round_result(run_in_float64(_run_mmd_test, *arguments, dtype=dtype))


@follow_device
def hsic_test(
    x_kernel: KernelLike,
    y_kernel: KernelLike,
    X: ArrayInput,
    Y: ArrayInput,
    *,
    permutations: int = 999,
    key: Array | int | None = None,
) -> PermutationTest:
    """Test whether the paired rows of X and Y are independent, by `hsic` on random pairings.

    Each permutation takes one pass over the Gram matrix of Y.

    Args:
        x_kernel: The kernel on X, or a function of two points.
        y_kernel: The kernel on Y, or a function of two points.
        X: The first sample, of shape (n, ...), with n ≥ 2.
        Y: The second sample, of shape (n, ...). Its row i is paired with row i of X.
        permutations: The number of random pairings. It must be static under `jit`.
        key: A JAX random key or an integer seed. None is the seed 0.

    Returns:
        The value of `hsic` and its p-value.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> kernel = rk.kernels.Gaussian()
        >>> round(float(rk.hsic_test(kernel, kernel, X, X**2, permutations=99).p_value), 2)
        0.01
    """
    samples = read_paired_samples(x_kernel, y_kernel, X, Y)
    dtype = get_float_dtype(samples.X, samples.Y)
    permutation_count = _read_permutation_count(permutations, len(samples.mask))
    return _round_result(
        run_in_float64(_run_hsic_test, *samples, read_key_data(key), permutation_count, dtype=dtype)
    )


def _read_permutation_count(permutations: object, row_count: int) -> int:
    permutation_count = read_count(permutations, "permutations")
    tiles.require_memory(
        16 * row_count * permutation_count,
        f"Sampling {permutation_count:,} permutations of {row_count:,} rows",
        "Use fewer permutations.",
    )
    return permutation_count


def _round_result(result: PermutationTest) -> PermutationTest:
    return PermutationTest(
        round_and_check_finite(result.statistic), round_to_float32(result.p_value)
    )


def _build_result(observed: Array, permuted: Array, rounding_error: Array) -> PermutationTest:
    """Compute the p-value of the `observed` statistic among the `permuted` ones.

    Values within `rounding_error` of `observed` count as ties, which are common in discrete data.
    """
    extreme_count = jnp.sum(permuted >= observed - rounding_error, dtype=observed.dtype)
    is_valid = jnp.isfinite(observed) & jnp.isfinite(permuted).all()
    p_value = jnp.where(is_valid, (1 + extreme_count) / (1 + len(permuted)), jnp.nan)
    return PermutationTest(observed, p_value)


def _run_mmd_test(
    kernel: Kernel,
    Z: Array,
    mask: Array,
    x_mask: Array,
    key_data: Array,
    permutation_count: int,
    product_dtype: str,
) -> PermutationTest:
    """Run the MMD test on the pooled sample Z, in which `x_mask` marks the rows of X.

    MMD² is invariant to the diagonal of K, and to adding any rᵢ + rⱼ to Kᵢⱼ. Let C be K with a zero
    diagonal and with r chosen so that its rows sum to 0. The three sums in MMD² are then all ±aᵀCa,
    where a is the indicator of the rows of X, so there is no cancellation.
    """
    y_mask = mask - x_mask
    n = x_mask.sum()
    m = y_mask.sum()
    row_count = mask.sum()
    x_sums, y_sums = multiply_off_diagonal(kernel, Z, jnp.stack([x_mask, y_mask], 1)).T
    xx_weight = 1 / (n * (n - 1))
    yy_weight = 1 / (m * (m - 1))
    xy_weight = 2 / (n * m)
    terms = xx_weight * x_mask * x_sums + yy_weight * y_mask * y_sums - xy_weight * x_mask * y_sums
    observed = mask_if_invalid(jnp.sum(terms), kernel)

    kernel, Z, row_sums = jax.lax.stop_gradient((kernel, Z, x_sums + y_sums))
    offsets = (row_sums - jnp.sum(mask * row_sums) / (2 * (row_count - 1))) / (row_count - 2)
    trace = jnp.sum(mask * jnp.abs(products.compute_kernel_diagonal(kernel, Z)))
    magnitude = trace / jnp.minimum(n, m)
    scale = jnp.where(magnitude > 0, magnitude, 1)  # Keeps C within the range of `product_dtype`.
    pairs = kernel.prepare(Z, Z)

    def scale_and_cast(block: Array, is_diagonal: Array, scale: Array) -> Array:
        return jnp.where(is_diagonal, 0, block * (1 / scale)).astype(product_dtype)

    def sum_tile(
        rows: tuple[CenteredPoints, Array],
        columns: tuple[CenteredPoints, Array],
        is_diagonal: Array,
    ) -> Array:
        left, row_splits = rows
        right, column_splits = columns
        C = map_centered_block(pairs, left, right, scale_and_cast, is_diagonal, scale)
        return jnp.sum(row_splits * dot(C, column_splits), 0).astype(mask.dtype)

    splits = _sample_centered_splits(key_data, n, mask, permutation_count, product_dtype)
    points = CenteredPoints(pairs.rows, pairs.columns, offsets)
    quadratic_forms = products.sum_pairs(sum_tile, points, splits, pairs.values_per_pair)
    permuted = quadratic_forms * scale * (xx_weight + yy_weight + xy_weight)
    product_error = jnp.finfo(product_dtype).eps ** 0.5 * jnp.abs(permuted).mean()
    kernel_error = _ROUNDING_EPSILONS * jnp.finfo(mask.dtype).eps * magnitude
    return _build_result(observed, permuted, product_error + kernel_error)


def _sample_centered_splits(
    key_data: Array, n: Array, mask: Array, split_count: int, dtype: str
) -> Float[Array, "rows splits"]:
    """Sample columns that are each the indicator of n random rows, minus its mean.

    The rows in `mask` must precede the padding.
    """
    row_count = mask.sum()

    def select_row(required_count: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        uniform, remaining_count = inputs
        is_selected = (uniform * remaining_count < required_count) & (remaining_count > 0)
        return (
            required_count - is_selected,
            jnp.where(remaining_count > 0, is_selected - n / row_count, 0).astype(dtype),
        )

    uniforms = sample_uniform(key_data, len(mask) * split_count).reshape(-1, split_count)
    remaining_counts = row_count - jnp.arange(len(mask), dtype=mask.dtype)
    _, splits = jax.lax.scan(select_row, jnp.full(split_count, n), (uniforms, remaining_counts))
    return splits


def _sample_permutations(
    key_data: Array, mask: Array, permutation_count: int
) -> Int[Array, "n permutations"]:
    """Sample columns that each permute the rows in `mask`, by the Fisher–Yates shuffle."""
    rows = jnp.arange(len(mask), dtype=jnp.int32)
    columns = jnp.arange(permutation_count, dtype=jnp.int32)
    uniforms = sample_uniform(key_data, len(mask) * permutation_count)
    uniforms = uniforms.reshape(-1, permutation_count)
    swap_indices = (uniforms * (rows[:, None] + 1).astype(mask.dtype)).astype(jnp.int32)
    swap_indices = jnp.where(mask[:, None] > 0, swap_indices, rows[:, None])

    def swap_rows(indices: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        i, j = inputs
        return indices.at[i].set(indices[j, columns]).at[j, columns].set(i), None

    indices, _ = jax.lax.scan(swap_rows, jnp.zeros_like(swap_indices), (rows, swap_indices))
    return indices


def _run_hsic_test(
    x_kernel: Kernel,
    y_kernel: Kernel,
    X: Array,
    Y: Array,
    mask: Array,
    key_data: Array,
    permutation_count: int,
) -> PermutationTest:
    """Run the HSIC test on the rows in `mask`.

    Permuting Y commutes with centering, and each tile of HKH is reused for every permutation.
    """
    observed = compute_hsic(x_kernel, y_kernel, X, Y, mask)
    x_kernel, y_kernel, X, Y = jax.lax.stop_gradient((x_kernel, y_kernel, X, Y))
    K = x_kernel.prepare(X, X)
    L = y_kernel.prepare(Y, Y)
    x_points = CenteredPoints(K.rows, K.columns, compute_centering_offsets(x_kernel, X, mask))
    y_points = CenteredPoints(L.rows, L.columns, compute_centering_offsets(y_kernel, Y, mask))

    def sum_tile(
        rows: tuple[_PermutedPairs, Array], columns: tuple[_PermutedPairs, Array], _: Array
    ) -> Array:
        left, row_mask = rows
        right, column_mask = columns
        x_block = map_centered_block(K, left.x, right.x, scale_block, row_mask, column_mask)

        def sum_permuted_tile(indices: tuple[Array, Array]) -> Array:
            row_indices, column_indices = indices
            y_left = index_leaves(y_points, row_indices)
            y_right = index_leaves(y_points, column_indices)
            return map_centered_block(L, y_left, y_right, jnp.multiply, x_block).sum(1).sum()

        return jax.lax.map(sum_permuted_tile, (left.y_indices.T, right.y_indices.T))

    def compute_mean_diagonals(kernel: Kernel, Z: Array, offsets: Array) -> Float[Array, "2"]:
        """Compute the mean absolute diagonal of K(Z, Z), before and after centering."""
        diagonal = products.compute_kernel_diagonal(kernel, Z)
        return jnp.sum(mask * jnp.abs(jnp.stack([diagonal, diagonal - 2 * offsets])), 1) / n

    n = mask.sum()
    pairings = _PermutedPairs(x_points, _sample_permutations(key_data, mask, permutation_count))
    permuted = (
        products.sum_pairs(sum_tile, pairings, mask, max(K.values_per_pair, L.values_per_pair))
        / n**2
    )
    x_diagonals = compute_mean_diagonals(x_kernel, X, x_points.offsets)
    y_diagonals = compute_mean_diagonals(y_kernel, Y, y_points.offsets)
    magnitude = jnp.sum(x_diagonals * y_diagonals[::-1])
    rounding_error = _ROUNDING_EPSILONS * jnp.finfo(mask.dtype).eps * magnitude
    return _build_result(observed, permuted, rounding_error)
