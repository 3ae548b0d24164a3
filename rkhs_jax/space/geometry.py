"""Inner products, norms and orthogonal projections."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.arrays import (
    copy_host_arrays,
    dot,
    get_concrete_value,
    get_float_dtype,
    get_padded_size,
    index_leaves,
    is_eager,
    pad_rows,
    require_finite,
)
from rkhs_jax._runtime.derivatives import detach
from rkhs_jax._runtime.device import follow_device
from rkhs_jax._runtime.precision import CPU, round_to_float32, run_compiled
from rkhs_jax.backends import tiles
from rkhs_jax.data.points import InputOrSplit, match_point_shape, read_rows
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.linalg import products
from rkhs_jax.linalg.cholesky import Cholesky
from rkhs_jax.linalg.pivoting import get_rank_tolerance
from rkhs_jax.linalg.products import evaluate_expansion
from rkhs_jax.space.function import (
    Function,
    check_same_space,
    require_function,
    select_more_precise,
)


@follow_device
def inner(f: Function, g: Function) -> jax.Array:
    """Compute the inner product ⟨f, g⟩ = Σₖ Σⱼ aₖ bⱼ K(xⱼ, zₖ), summed over the outputs.

    A CPU computes it in float64, because the terms cancel for a difference of similar functions.

    Args:
        f: The function Σₖ aₖ K(·, zₖ).
        g: The function Σⱼ bⱼ K(·, xⱼ), with the same kernel and number of outputs.

    Returns:
        A scalar. It is NaN if traced parameters of the two kernels differ.

    Raises:
        ValueError: If the kernels or the numbers of outputs differ.

    Example:
        >>> kernel = rk.kernels.Gaussian()
        >>> round(float(rk.inner(rk.section(kernel, 0.0), rk.section(kernel, 1.0))), 3)
        0.607
    """
    validity_factor = check_same_space(f, g)
    if f is g:
        return _reduce_expansion(compute_squared_norm, f)
    Z, a = f.get_padded_expansion(g)
    X, b = g.get_padded_expansion(f)
    X = match_point_shape(X, Z, "centers")
    dtype = get_float_dtype(X, b, Z, a)
    kernel = select_more_precise(f, g).capture_kernel(X, Z)
    value = round_to_float32(
        run_compiled(_compute_inner_product, kernel, X, b, Z, a, dtype=dtype, platforms=CPU)
    )
    return value if validity_factor is None else value * validity_factor


def _compute_inner_product(
    kernel: Kernel, X: jax.Array, b: jax.Array, Z: jax.Array, a: jax.Array
) -> jax.Array:
    return jnp.sum(b * evaluate_expansion(kernel, X, Z, a))


@follow_device
def norm(f: Function) -> jax.Array:
    """Compute the norm ‖f‖ = √⟨f, f⟩. Its derivative at f = 0 is defined as 0.

    Args:
        f: A `Function`, such as `solution.function`.

    Returns:
        A scalar. It is NaN if ⟨f, f⟩ is negative beyond rounding error, which requires an
        indefinite kernel.

    Example:
        >>> round(float(rk.norm(3 * rk.section(rk.kernels.Gaussian(), 0.0))), 3)
        3.0
    """
    require_function(f)
    return _reduce_expansion(_compute_norm, f)


def _reduce_expansion(
    reduce: Callable[[Kernel, jax.Array, jax.Array], jax.Array], f: Function
) -> jax.Array:
    """Run `reduce(kernel, centers, weights)` compiled, in float64 on a CPU."""
    Z, w = f.get_padded_expansion()
    return round_to_float32(
        run_compiled(reduce, f.capture_kernel(), Z, w, dtype=get_float_dtype(Z, w), platforms=CPU)
    )


def compute_squared_norm(kernel: Kernel, Z: jax.Array, w: jax.Array) -> jax.Array:
    """Compute wᵀ K(Z, Z) w, summed over the outputs."""
    W = w.reshape(len(Z), -1)
    return jnp.sum(W * products.multiply_gram(kernel, Z, W))


def _compute_norm(kernel: Kernel, Z: jax.Array, w: jax.Array) -> jax.Array:
    squared_norm = compute_squared_norm(kernel, Z, w)
    diagonal = jnp.abs(products.compute_kernel_diagonal(kernel, Z))
    is_indefinite = squared_norm < -1e-3 * jnp.sum(diagonal * w.T**2)  # Far beyond rounding error.
    return safe_sqrt(squared_norm) * jnp.where(is_indefinite, jnp.nan, 1)


def safe_sqrt(x: jax.Array) -> jax.Array:
    """Compute √x, with value and derivative 0 for x ≤ 0, to which a squared norm may round."""
    is_nonpositive = x <= 0
    return jnp.where(is_nonpositive, 0, jnp.sqrt(jnp.where(is_nonpositive, 1, x)))


@follow_device
def project(f: Function, X: InputOrSplit) -> Function:
    """Project f orthogonally on the span of the K(·, xᵢ).

    The result is the function of minimum norm that equals f at X. It takes O(n³) time and O(n²)
    memory. A CPU computes it in float64.

    Args:
        f: A `Function`, such as `solution.function`.
        X: Points of shape (n, d), or (n,) for scalar points. They may contain duplicates.

    Returns:
        A `Function` whose centers are X.

    Raises:
        ValueError: If X is empty or not finite, f is NaN at X, the kernel is not positive
            semidefinite, or K(X, X) does not fit in memory.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> f = rk.Function(rk.kernels.Gaussian(), X, np.ones(20))
        >>> rk.project(f, X[::5]).centers.shape
        (4, 1)
    """
    points = read_projection_centers(f, X, "X")
    n = len(points)
    Z, w = f.get_padded_expansion(points)
    padded = pad_rows(points, get_padded_size(n)) if is_eager((f, points)) else points
    dtype = get_float_dtype(points, Z, w)
    row_mask = (np.arange(len(padded)) < n).astype(dtype)
    kernel = f.capture_kernel(points)
    weights = run_compiled(
        compute_projection_weights, kernel, row_mask, padded, Z, w, dtype=dtype, platforms=CPU
    )
    concrete_weights = get_concrete_value(round_to_float32(weights))
    if concrete_weights is not None and np.isnan(concrete_weights).any():
        raise ValueError("f is NaN at X, or its kernel is not positive semidefinite.")
    return f.replace_expansion(copy_host_arrays(points), index_leaves(weights, slice(n)))


def read_projection_centers(f: Function, X: InputOrSplit, name: str) -> Any:
    """Convert and validate the centers of a projection of f. `name` is their parameter name."""
    require_function(f)
    points = match_point_shape(read_rows(f.kernel, X, name, f.expansion.centers), f.centers, name)
    if not (n := len(points)):
        raise ValueError(f"{name} has no rows to project on.")
    require_finite(round_to_float32(points), name)
    tiles.require_memory(32 * n * n, f"Projecting on {n:,} points", "Use fewer points.")
    return points


def compute_projection_weights(
    kernel: Kernel, row_mask: jax.Array, X: jax.Array, Z: jax.Array, w: jax.Array
) -> jax.Array:
    """Compute the weights a on X of the projection of f = Σ wᵢ K(·, zᵢ).

    They solve K(X, X) a = f(X), which is consistent even if K(X, X) is singular. Diagonal jitter of
    the size of the rounding error selects one solution. The weights are 0 where `row_mask` is 0,
    and NaN if K is far from positive semidefinite.
    """
    pairs = kernel.prepare(X, X)
    diagonal = products.compute_kernel_diagonal(kernel, X)
    is_active = (row_mask > 0) & (diagonal != 0)
    scale = jnp.where(is_active, jax.lax.rsqrt(jnp.abs(diagonal)), 0).astype(w.dtype)
    scale = detach(scale)[:, None]
    jitter = detach(get_rank_tolerance(w.dtype) * pairs.rounding_error)
    K = scale * products.compute_kernel_matrix(kernel, X, X) * scale.T
    diagonal_shift = jnp.where(is_active, jitter, 1).astype(K.dtype)
    K += jnp.where(jnp.eye(len(K), dtype=bool), diagonal_shift, 0)
    # A user kernel may contain constants of lower precision, and then needs more jitter.
    factor = Cholesky.factorize_with_jitter(detach(K))
    values = scale * products.multiply_kernel(kernel, X, Z, w.reshape(len(Z), -1))
    solution = jax.lax.custom_linear_solve(
        lambda a: dot(K, a), values, lambda _, b: factor.solve(b), symmetric=True
    )
    is_semidefinite = factor.upper[0, 0] ** 2 < 1.01 * K[0, 0]  # The extra jitter was below 1%.
    weights = scale * solution * jnp.where(is_semidefinite, 1, jnp.nan)
    return weights.reshape(len(X), *w.shape[1:])
