"""The Gaussian process posterior, whose mean is the ridge fit."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Unpack, override

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from rkhs_jax._runtime.arrays import (
    copy_host_arrays,
    divide_or_zero,
    dot,
    get_float_dtype,
    get_padded_size,
    is_eager,
    pad_rows,
)
from rkhs_jax._runtime.device import follow_device
from rkhs_jax._runtime.precision import SplitFloat64, run_compiled
from rkhs_jax._runtime.pytree import Pytree, format_fields
from rkhs_jax._runtime.status import StatusCode, select_first_error
from rkhs_jax._runtime.types import ArrayInput, HostOrDeviceArray, Scalar
from rkhs_jax.api.fit import fit
from rkhs_jax.backends import tiles
from rkhs_jax.data.batching import map_batches, trim_padding
from rkhs_jax.gp.criteria import prepare_problem
from rkhs_jax.gp.sufficient_statistics import build_ridge_system
from rkhs_jax.gp.types import CheckedResult, ProblemOptions
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.linalg import products
from rkhs_jax.linalg.inverse import compute_outer_product, whiten_rows
from rkhs_jax.solvers.config import SolverConfig
from rkhs_jax.solvers.options import SolverOptions, read_solver_options
from rkhs_jax.solvers.problem import Problem, read_problem
from rkhs_jax.solvers.result import SolverResult
from rkhs_jax.solvers.selection import get_result_dtype, run_with_precision_fallback
from rkhs_jax.solvers.solution import Solution
from rkhs_jax.space.evaluation import has_symbolic_rows, map_fixed_tiles
from rkhs_jax.space.function import format_summary
from rkhs_jax.space.geometry import compute_squared_norm
from rkhs_jax.space.null_space import NullSpace
from rkhs_jax.space.objective import SQUARED

# An eager covariance is padded to few sizes, because compilation takes far longer than a call.
_PADDED_COVARIANCE_SIZES = 32, 128, 256, 512


class _CovarianceFactors(NamedTuple):
    u_panels: list[jax.Array]  # u in column panels, which exploit the triangular factor.
    v: jax.Array


class PosteriorCovariance(Pytree):
    """The posterior covariance k(x, x′) − u(x)·u(x′) + v(x)·v(x′).

    Attributes:
        Z: The centers.
        null_space: The unpenalized basis b.
        learnt: The lower triangular factor of the covariance that the data explain:
            u(x) = `learnt` K(Z, x).
        unsure: The factor of the covariance due to the coefficients of the null space and of any
            Nyström centers: v(x) = `unsure` [K(Z, x), b(x)].
    """

    Z: jax.Array
    null_space: NullSpace
    learnt: jax.Array
    unsure: jax.Array

    def compute_factors(self, kernel: Kernel, X: jax.Array) -> _CovarianceFactors:
        """Compute u and v at the points `X`."""
        K = products.compute_kernel_matrix(kernel, X, self.Z)
        m = len(self.Z)
        null_term = dot(self.null_space.compute_basis(X, K.dtype), self.unsure[:, m:].T)
        return _CovarianceFactors(
            whiten_rows(K, self.learnt), dot(K, self.unsure[:, :m].T) + null_term
        )

    def compute_variance(self, kernel: Kernel, X: jax.Array) -> Float[Array, " n"]:
        def compute_tile_variance(points: jax.Array) -> jax.Array:
            u_panels, v = self.compute_factors(kernel, points)
            prior_variance = products.compute_kernel_diagonal(kernel, points)
            residual_variance = prior_variance - sum(jnp.sum(u * u, 1) for u in u_panels)
            return jnp.maximum(residual_variance, 0) + jnp.sum(v * v, 1)

        tile_size = tiles.choose_tile_size(len(X), max(len(self.Z) // 2, 512))
        return tiles.map_rows(compute_tile_variance, X, tile_size)

    def compute_covariance(self, kernel: Kernel, X: jax.Array) -> Float[Array, "n n"]:
        u_panels, v = self.compute_factors(kernel, X)
        return (
            products.compute_kernel_matrix(kernel, X, X)
            - compute_outer_product(jnp.hstack(u_panels))
            + compute_outer_product(v)
        )


class _Query(NamedTuple):
    points: HostOrDeviceArray | SplitFloat64  # Always a batch.
    batch_shape: tuple[int, ...]  # (n,), or () for a single point.
    evaluate: Callable[..., jax.Array]  # The compiled function of a batch of points.


class Posterior(Pytree):
    """The result of `posterior`: the posterior distribution of f.

    Add λ to a variance of f to obtain the variance of a new observation.

    Attributes:
        solution: The ridge fit, which is the posterior mean.
        uncertainty: The factors of the posterior covariance.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> p = rk.posterior(rk.kernels.Gaussian(), X, X[:, 0], lam=0.1)
        >>> p.mean(X[:5]).shape, p.covariance(X[:5]).shape
        ((5,), (5, 5))
    """

    solution: Solution
    uncertainty: PosteriorCovariance

    def mean(self, X: ArrayInput) -> jax.Array:
        """Compute the posterior mean, which is the ridge fit, at one point or a batch."""
        return self.solution.predict(X)

    @follow_device
    def variance(self, X: ArrayInput) -> jax.Array:
        """Compute the variance of every output: of shape (n,), or a scalar for one point."""
        if isinstance(X, jax.Array) and has_symbolic_rows(X):
            return map_fixed_tiles(self.variance, X)
        points, shape, evaluate = self._read_query(PosteriorCovariance.compute_variance, X)
        if not (len(points) and is_eager((self, points))):
            return trim_padding(evaluate(points), shape=shape)
        cost_per_row = len(self.uncertainty.Z) ** 2 // 32 + 1
        return trim_padding(map_batches(evaluate, points, cost_per_row), shape=shape)

    @follow_device
    def covariance(self, X: ArrayInput) -> jax.Array:
        """Compute the covariance matrix of f at the n points `X`, of shape (n, n)."""
        points, shape, evaluate = self._read_query(PosteriorCovariance.compute_covariance, X)
        n = len(points)
        tiles.require_memory(24 * n**2, f"The covariance of {n:,} points", "Use variance instead.")
        if not n:
            return jnp.zeros((0, 0), self.solution.objective.dtype)
        if is_eager((self, points)):
            padded_size = next((m for m in _PADDED_COVARIANCE_SIZES if m >= n), get_padded_size(n))
            points = pad_rows(copy_host_arrays(points), padded_size)
        return trim_padding(evaluate(points), n, n, shape=2 * shape)

    @override
    def __repr__(self) -> str:
        summary = format_summary(self.solution.function)
        return f"Posterior({summary}, {format_fields(self.solution, 'lam')})"

    def _read_query(
        self, method: Callable[[PosteriorCovariance, Kernel, jax.Array], jax.Array], X: ArrayInput
    ) -> _Query:
        """Convert `X` to a batch, and bind `method` to this posterior as a compiled function."""
        f = self.solution.function
        points, shape = f.read_query(X)
        evaluate = functools.partial(
            run_compiled,
            method,
            self.uncertainty,
            f.capture_kernel(points),
            dtype=get_float_dtype(points, f.weights),
        )
        return _Query(points, shape[: len(shape) - f.weights.ndim + 1], evaluate)


@follow_device
def posterior(
    kernel: Kernel | Callable[..., ArrayLike],
    X: ArrayInput,
    y: ArrayInput,
    *,
    lam: Scalar,
    precision: str = "auto",
    key: int | jax.Array | None = None,
    **options: Unpack[ProblemOptions],
) -> Posterior:
    """Compute the posterior of a Gaussian process with Gaussian noise.

    The mean is K(x, X)(K + λI)⁻¹y, and the covariance is k(x, x′) − K(x, X)(K + λI)⁻¹K(X, x′). The
    factorization is computed once, in O(n³) time and O(n²) memory, or with m centers in O(nm²) time
    and O(m²) memory.

    Args:
        kernel: The prior covariance: a kernel, or any function of two points.
        X: The points, of shape (n, d) or (n,).
        y: The targets, of shape (n,) or (n, c).
        lam: The noise variance λ.
        precision, key: As in `fit`.
        options: `fit`'s `centers`, `sample_weight`, `intercept` and `null_space`.

    Returns:
        A `Posterior`, with the methods `mean`, `variance` and `covariance`.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> y = np.sin(6 * X[:, 0])
        >>> posterior = rk.posterior(rk.kernels.Gaussian(0.3), X, y, lam=0.1)
        >>> posterior.mean(X).shape, posterior.variance(X).shape
        ((20,), (20,))
    """
    if isinstance(centers := options.get("centers"), str) and centers == "auto":
        choice = fit(kernel, X, y, lam=lam, precision=precision, key=key, **options).choice
        options["centers"] = None if choice is None else choice.centers
    full_problem = read_problem(kernel, X, y, lam=lam, loss=SQUARED, **options)
    center_count = full_problem.center_count or len(full_problem.samples.X)
    tiles.require_memory(
        40 * center_count**2,
        f"A posterior on {center_count:,} centers",
        "Pass a smaller number as centers=.",
    )
    problem, config = prepare_problem(full_problem)
    dtype = get_result_dtype(full_problem, precision)
    solver_options = read_solver_options(problem, config, dtype, key=key)
    uncertainty, result = run_with_precision_fallback(
        "The posterior", _compute_posterior, problem, config, solver_options, precision=precision
    )
    solution = result.build_solution(
        full_problem.replace(centers=uncertainty.Z), 0, is_eager(result)
    )
    return Posterior(solution, uncertainty)


class _PosteriorResult(NamedTuple):
    uncertainty: PosteriorCovariance
    solver_result: SolverResult


def _compute_posterior(
    problem: Problem, config: SolverConfig, options: SolverOptions
) -> CheckedResult[_PosteriorResult]:
    samples = problem.samples
    smoother, p, y, input_status = build_ridge_system(problem, config, options.key)
    weights, explained_factor, coefficient_factor = smoother.compute_posterior(p, y)
    null_coefficients, residuals = smoother.fit_null_part(p, y, weights)
    values = y - residuals
    squared_norm = compute_squared_norm(problem.kernel, smoother.Z, weights)
    objective = samples.compute_losses(values).sum() + problem.lam * squared_norm
    # Each entry of K is rounded, and float64 weights are returned as two float32 parts, which have
    # 48 significant bits in total.
    eps = max(float(jnp.finfo(y.dtype).eps), 2.0**-48)
    term_sizes = products.compute_kernel_diagonal(problem.kernel, smoother.Z)[:, None] * weights
    rounding_error = eps * jnp.sqrt(jnp.sum(term_sizes**2, 0).mean())
    error = jax.lax.stop_gradient(
        divide_or_zero(
            rounding_error,
            samples.compute_error_scale(values) + 1e-4 * samples.compute_error_scale(y),
        )
    )
    status_code = select_first_error(
        (input_status > 0, input_status), (~(error <= options.tol), StatusCode.ROUNDING_ERROR)
    )
    result = SolverResult(
        weights,
        null_coefficients,
        objective,
        status_code,
        jnp.int32(1),
        error,
        None,
        center_mask=smoother.center_mask,
    )
    explained_factor *= jnp.where(status_code > 0, jnp.nan, 1)
    uncertainty = PosteriorCovariance(
        smoother.Z, problem.null_space, explained_factor, coefficient_factor
    )
    return CheckedResult(
        _PosteriorResult(uncertainty, result.finalize(problem, throw=True)), status_code
    )
