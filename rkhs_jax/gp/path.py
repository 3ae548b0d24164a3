"""Ridge fits and criteria for many values of λ, from one eigendecomposition."""

from collections.abc import Callable
from typing import NamedTuple, Unpack, override

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from rkhs_jax._runtime.arrays import (
    as_array,
    copy_host_arrays,
    divide_or_zero,
    index_leaves,
    put_on_device,
    to_float,
)
from rkhs_jax._runtime.derivatives import Pushforward, call_with_jvp_rule
from rkhs_jax._runtime.device import follow_device
from rkhs_jax._runtime.precision import round_to_float32
from rkhs_jax._runtime.pytree import Pytree, format_fields
from rkhs_jax._runtime.types import ArrayInput, HostOrDeviceArray
from rkhs_jax.backends import tiles
from rkhs_jax.data.samples import read_lam
from rkhs_jax.gp.criteria import GCV, LIKELIHOOD, prepare_problem
from rkhs_jax.gp.smoothers import Smoother
from rkhs_jax.gp.sufficient_statistics import (
    build_ridge_system,
    compute_likelihood_normalizer,
    compute_residual_dof,
)
from rkhs_jax.gp.types import CheckedResult, ProblemOptions
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.solvers.config import SolverConfig
from rkhs_jax.solvers.options import read_key_data
from rkhs_jax.solvers.problem import Problem, read_problem
from rkhs_jax.solvers.selection import run_with_precision_fallback
from rkhs_jax.space.evaluation import evaluate_function
from rkhs_jax.space.function import Function, format_summary
from rkhs_jax.space.null_space import NullPart
from rkhs_jax.space.objective import SQUARED


class Path(Pytree):
    """The result of `ridge_path`: a ridge fit and three criteria for each of k values of λ.

    Attributes:
        lams: The values of λ, of shape (k,).
        function: The penalized part of the fits, with one output for each λ.
        null: The unpenalized part of the fits, or None.
        marginal_likelihood: The negative log marginal likelihoods, of shape (k,).
        leave_one_out: The mean squared leave-one-out residuals, of shape (k,).
        gcv: The generalized cross-validation scores, of shape (k,).

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> path = rk.ridge_path(rk.kernels.Gaussian(), X, X[:, 0], lams=[0.1, 1.0, 10.0])
        >>> path.predict(X[:5]).shape
        (5, 3)
    """

    lams: HostOrDeviceArray
    function: Function
    null: NullPart | None
    marginal_likelihood: jax.Array
    leave_one_out: jax.Array
    gcv: jax.Array

    @follow_device
    def predict(self, X: ArrayInput) -> jax.Array:
        """Evaluate every fit at the n points `X`. The result has shape (n, len(lams))."""
        return evaluate_function(self.function, self.null, X)

    @override
    def __repr__(self) -> str:
        return f"Path({format_summary(self.function, output='fit')}, {format_fields(self, 'lams')})"


@follow_device
def ridge_path(
    kernel: Kernel | Callable[..., ArrayLike],
    X: ArrayInput,
    y: ArrayInput,
    *,
    lams: ArrayInput,
    precision: str = "auto",
    key: int | jax.Array | None = None,
    **options: Unpack[ProblemOptions],
) -> Path:
    """Minimize Σ (f(xᵢ) − yᵢ)² + λ ‖f‖² and evaluate three criteria for each λ in `lams`.

    The cost is one eigendecomposition of size n, and then O(n²) for each λ. With m centers, it is
    one of size m, and then O(nm) for each λ.

    Args:
        kernel: A kernel, or any function of two points.
        X: The points, of shape (n, d) or (n,).
        y: The targets, of shape (n,).
        lams: The positive regularization weights, of shape (k,).
        precision, key: As in `fit`.
        options: `fit`'s `centers`, `sample_weight`, `intercept` and `null_space`.

    Returns:
        A `Path` with the k fits and their criteria.

    Raises:
        ValueError: If `lams` is empty or not 1-D, or `y` is not 1-D.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> y = np.sin(6 * X[:, 0])
        >>> path = rk.ridge_path(rk.kernels.Gaussian(0.3), X, y, lams=[0.01, 0.1, 1.0])
        >>> path.predict(X).shape
        (20, 3)
        >>> int(path.gcv.argmin())
        0
    """
    lam_values = to_float(as_array(lams, "lams"))
    if lam_values.ndim != 1 or not len(lam_values):
        raise ValueError(f"lams must be a non-empty 1-D array, but has shape {lam_values.shape}.")
    read_lam(lam_values.max())
    full_problem = read_problem(kernel, X, y, lam=lam_values.min(), loss=SQUARED, **options)
    if full_problem.samples.shape:
        raise ValueError(
            f"ridge_path requires y of shape (n,), but y has shape {full_problem.samples.y.shape}."
        )
    center_count = full_problem.center_count or len(full_problem.samples.X)
    tiles.require_memory(
        48 * center_count**2,
        f"A path on {center_count:,} centers",
        "Pass a smaller number as centers=.",
    )
    problem, config = prepare_problem(full_problem)
    key_data = read_key_data(key)
    result: _PathResult = run_with_precision_fallback(
        "The path", _compute_path, problem, config, key_data, lam_values, precision=precision
    )
    centers, weights = index_leaves((result.centers, result.weights), slice(center_count))
    function = Function.from_validated(full_problem.kernel, centers, weights)
    coefficients = result.null_coefficients
    null = NullPart(full_problem.null_space, coefficients) if len(coefficients) else None
    lam_values = put_on_device(copy_host_arrays(lam_values))
    return Path(lam_values, function, null, *round_to_float32(result.scores))


class _RidgeSolutions(NamedTuple):
    """The solutions for all k values of λ, which index the last axis."""

    weights: Float[Array, "m k"]
    residuals: Float[Array, "n k"]
    leverage_complements: Float[Array, "n k"]  # 1 − Sᵢᵢ.
    logdet: Float[Array, " k"]  # As in `Smoother.compute_evidence`.


class _Scores(NamedTuple):
    marginal_likelihood: Float[Array, " k"]
    leave_one_out: Float[Array, " k"]
    gcv: Float[Array, " k"]


class _PathResult(NamedTuple):
    centers: jax.Array
    weights: Float[Array, "m k"]
    null_coefficients: Float[Array, "q k"]
    scores: _Scores


type _PathSolver = Callable[[Smoother, jax.Array, jax.Array, jax.Array], _RidgeSolutions]


def _compute_path(
    problem: Problem, config: SolverConfig, key: jax.Array, lams: jax.Array
) -> CheckedResult[_PathResult]:
    """Compute the path by eigendecomposition, and its derivative by a factorization for each λ.

    Eigenvectors are not differentiable at repeated eigenvalues.
    """

    def bind_solver(solve: _PathSolver) -> Callable[..., CheckedResult[_PathResult]]:
        return lambda problem, key, lams: _compute_fits(solve, problem, config, key, lams)

    def jvp_rule(
        pushforward: Pushforward, problem: Problem, key: jax.Array, lams: jax.Array
    ) -> tuple[CheckedResult[_PathResult], CheckedResult[_PathResult]]:
        primal = bind_solver(_solve_by_eigendecomposition)(problem, key, lams)
        _, tangent = pushforward(bind_solver(_solve_by_cholesky))
        return primal, tangent

    return call_with_jvp_rule(
        bind_solver(_solve_by_eigendecomposition), jvp_rule, problem, key, lams
    )


def _solve_by_eigendecomposition(
    smoother: Smoother, weight: jax.Array, y: jax.Array, lams: jax.Array
) -> _RidgeSolutions:
    path = smoother.compute_path(weight, y, lams)
    null_logdet = smoother.null_basis.factorize_gram(weight).compute_logdet()
    logdet = null_logdet - smoother.null_basis.rank * jnp.log(lams)
    logdet += jnp.log1p(path.eigenvalues[:, None] / lams).sum(0)
    return _RidgeSolutions(path.weights, path.residuals, path.leverage_complements, logdet)


def _solve_by_cholesky(
    smoother: Smoother, weight: jax.Array, y: jax.Array, lams: jax.Array
) -> _RidgeSolutions:
    @jax.checkpoint
    def solve_for_lam(lam: jax.Array) -> _RidgeSolutions:
        p = jnp.where(weight > 0, weight, 0) / lam
        influence = smoother.compute_influence(p, y)
        weights = smoother.compute_posterior(p, y).weights
        logdet = smoother.compute_evidence(p, y).logdet
        return _RidgeSolutions(
            weights[:, 0], influence.residuals[:, 0], influence.leverage_complements, logdet
        )

    return _RidgeSolutions(*(field.T for field in jax.lax.map(solve_for_lam, lams)))


def _compute_fits(
    solve: _PathSolver, problem: Problem, config: SolverConfig, key: jax.Array, lams: jax.Array
) -> CheckedResult[_PathResult]:
    """Compute the fit and the criteria for each of `lams`. All are NaN on failure."""
    smoother, _, targets, status_code = build_ridge_system(problem, config, key)
    weight = problem.samples.weight
    y = smoother.null_basis.remove_fit(weight, targets)
    weights, residuals, leverage_complements, logdet = solve(smoother, weight, y, lams)
    null_coefficients = smoother.fit_null_part(weight, targets, weights).coefficients
    total_weight = weight.sum()
    weight = weight[:, None]
    normalizer = compute_likelihood_normalizer(smoother, logdet, total_weight, lams)
    residual_dof = compute_residual_dof(weight, leverage_complements)
    scores = _Scores(
        LIKELIHOOD.combine_statistics(jnp.sum(weight * y * residuals, 0) / lams, *normalizer),
        jnp.sum(weight * divide_or_zero(residuals, leverage_complements) ** 2, 0) / total_weight,
        GCV.combine_statistics(jnp.sum(weight * residuals**2, 0), residual_dof, total_weight),
    )
    nan_if_failed = jnp.where(status_code > 0, jnp.nan, 1)
    result = _PathResult(
        smoother.Z,
        nan_if_failed * weights,
        nan_if_failed * null_coefficients,
        _Scores(*(nan_if_failed * score for score in scores)),
    )
    return CheckedResult(result, status_code)
