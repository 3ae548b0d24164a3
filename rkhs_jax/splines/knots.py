"""Splines by the general solver: thin plates, and the losses that `cubic.py` does not support.

For small n, every point is a knot. For large n, the knot count doubles until it far exceeds the
degrees of freedom and the fit has converged. That test needs concrete values, so under `jit` every
point is a knot.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.arrays import dot, get_concrete_value, index_leaves, is_eager
from rkhs_jax._runtime.derivatives import detach
from rkhs_jax._runtime.precision import CPU_AND_GPU, round_to_float32, run_compiled
from rkhs_jax._runtime.status import ConvergenceError
from rkhs_jax.data.samples import Samples
from rkhs_jax.data.sampling import sample_strata
from rkhs_jax.gp.criteria import LEAVE_ONE_OUT, prepare_problem
from rkhs_jax.gp.smoothers import build_smoother
from rkhs_jax.linalg import products
from rkhs_jax.losses.regression import Squared
from rkhs_jax.solvers.config import MAX_DENSE_ROWS, SolverConfig
from rkhs_jax.solvers.curvature import compute_hessian_diagonal
from rkhs_jax.solvers.implicit_differentiation import compute_fitted_values
from rkhs_jax.solvers.options import SolverOptions, read_solver_options
from rkhs_jax.solvers.problem import Problem
from rkhs_jax.solvers.selection import get_result_dtype
from rkhs_jax.solvers.solution import Solution
from rkhs_jax.splines.lam_search import attach_implicit_gradient, compute_gcv_score, minimize_score

MAX_KNOTS = 4096


class _LamSelection(NamedTuple):
    lam: jax.Array
    dof: jax.Array  # The degrees of freedom tr S at `lam`.


class _KnotFit(NamedTuple):
    solution: Solution
    values: np.ndarray  # The fitted values at all points.


def select_lam(problem: Problem) -> jax.Array:
    """Select λ by cross-validation, with at least twice as many knots as degrees of freedom."""
    n = len(problem.samples.X)
    is_concrete = is_eager(detach(problem))
    if type(problem.samples.loss) is Squared:
        select = _select_lam_by_gcv
        knot_count = 512 if is_concrete else 1024
    else:
        select = _select_lam_by_leave_one_out
        knot_count = 128 if _is_cubic(problem) else 256
    while True:
        uses_all_points = n <= min(4 * knot_count, MAX_KNOTS)
        lam, dof = _run_in_float64(
            select, problem.replace(center_count=None if uses_all_points else knot_count)
        )
        if is_concrete and np.isnan(get_concrete_value(lam)):  # type: ignore[arg-type]
            raise ConvergenceError(
                "Cross-validation failed at every lam for this loss. Pass lam explicitly."
            )
        if uses_all_points:
            return lam
        if not is_concrete:
            return lam * jnp.where(dof <= knot_count / 2, 1, jnp.nan)
        if not get_concrete_value(dof) > knot_count / 2:  # type: ignore[operator]
            return lam
        if (knot_count := 2 * knot_count) > MAX_KNOTS:
            raise ConvergenceError(
                f"Cross-validation selects more than {MAX_KNOTS // 2:,} degrees of freedom, which "
                "is the limit of the search for lam. Pass lam explicitly."
            )


def fit_with_adaptive_knots(fit: Callable[..., Solution], problem: Problem) -> Solution:
    """Call `fit(centers=...)` with enough knots to match the fit on all points within tolerance."""
    detached = detach(problem)
    samples = detached.samples
    n = len(samples.X)
    knot_count = 128 if _is_cubic(problem) else 512
    max_knot_count = min(n // 16, MAX_KNOTS)  # With more, a fit on all points is about as fast.
    if n <= MAX_DENSE_ROWS or 2 * knot_count > max_knot_count or not is_eager(detached):
        return fit(centers=None)
    tolerance = 1e-6 if get_result_dtype(problem, "auto") == np.float64 else 2e-3
    active = np.asarray(samples.weight) > 0

    def fit_on_knots(knot_count: int) -> _KnotFit:
        solution = fit(centers=knot_count, tol=tolerance / 4)
        return _KnotFit(solution, np.asarray(detach(solution).predict(samples.X)))

    previous_values = fit_on_knots(knot_count).values
    while (knot_count := 2 * knot_count) <= max_knot_count:
        solution, values = fit_on_knots(knot_count)
        spread = max(values[active].std(), 0.01 * _compute_rms(values[active])) or 1
        # Once the knots resolve the smoother, doubling them more than halves the error, and the
        # change is orthogonal to the remaining error.
        error = _compute_rms((values - previous_values)[active]) / spread / 3**0.5
        if (
            error <= 0.85 * tolerance
            and 5 * _estimate_dof(detached, values, knot_count // 2) <= knot_count
        ):
            return solution.replace(error=solution.error + np.asarray(error, values.dtype))
        best_convergence_order = 3.5 if _is_cubic(problem) else 1.5
        if error * (knot_count / max_knot_count) ** best_convergence_order > tolerance:
            break  # Not even `max_knot_count` knots can reach the tolerance.
        previous_values = values
    return fit(centers=None)


def _is_cubic(problem: Problem) -> bool:
    return math.prod(problem.samples.X.shape[1:]) == 1


def _estimate_dof(problem: Problem, values: np.ndarray, knot_count: int) -> jax.Array:
    """Estimate tr S on `knot_count` knots, from a reweighted stratified sample of the rows."""
    samples = problem.samples
    sample_size = min(8 * knot_count, len(values))
    indices, multiplicities = sample_strata(np.asarray(samples.weight) > 0, sample_size)
    X, y, weight, values = index_leaves((samples.X, samples.y, samples.weight, values), indices)
    subsample = samples.replace(X=X, y=y, weight=weight * multiplicities)
    subproblem = problem.replace(samples=subsample, center_count=knot_count)
    return _run_in_float64(_compute_dof, subproblem, values)


def _compute_rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=float))))


def _run_in_float64[T](fn: Callable[..., T], problem: Problem, *args: np.ndarray) -> T:
    """Run `fn(problem, config, options, *args)` in float64. Results have the problem's dtype."""
    dtype = get_result_dtype(problem, "auto")
    problem, config = prepare_problem(problem)
    options = read_solver_options(problem, config, dtype, max_steps=50)
    return round_to_float32(
        run_compiled(fn, problem, config, options, *args, dtype=dtype, platforms=CPU_AND_GPU)
    )


def _compute_dof(
    problem: Problem, config: SolverConfig, options: SolverOptions, values: jax.Array
) -> jax.Array:
    """Compute tr S for the loss's curvature at `values`, with each row's maximum over outputs."""
    samples = problem.samples
    smoother = build_smoother(problem, config, options.key)
    values = values.reshape(len(values), -1)
    values = jnp.pad(values, ((0, len(samples.X) - len(values)), (0, 0)))
    p = jnp.maximum(compute_hessian_diagonal(samples, values), 0).max(1) / (2 * problem.lam)
    return jnp.sum(p * smoother.compute_influence(p, values[:, :0]).variances)


def _compute_max_lam(problem: Problem) -> jax.Array:
    """Return a λ far above the weighted kernel's trace, at which the fit lies in the null space."""
    samples = problem.samples
    return 1e3 * dot(samples.weight, products.compute_kernel_diagonal(problem.kernel, samples.X))


def _get_target_matrix(samples: Samples) -> jax.Array:
    return samples.y.reshape(len(samples.X), -1)


def _select_lam_by_gcv(
    problem: Problem, config: SolverConfig, options: SolverOptions
) -> _LamSelection:
    """Minimize GCV. After one eigendecomposition, each λ costs only a sum over the eigenvalues."""
    detached = jax.lax.stop_gradient(problem)
    smoother = build_smoother(detached, config, options.key)
    weight = detached.samples.weight
    y = smoother.null_basis.remove_fit(weight, _get_target_matrix(detached.samples))
    eigenvalues, squared_projections, squared_remainder = smoother.compute_spectrum(weight, y)
    eigenvalues = jnp.where(eigenvalues > 1e-15 * eigenvalues.max(), eigenvalues, 0)
    active_count = jnp.sum(weight > 0)

    def compute_dof(lam: jax.Array) -> jax.Array:
        return smoother.null_basis.rank + jnp.sum(eigenvalues / (eigenvalues + lam))

    def compute_spectral_score(lam: jax.Array) -> jax.Array:
        rss = squared_remainder + jnp.sum(squared_projections * (lam / (eigenvalues + lam)) ** 2)
        return rss / (active_count - compute_dof(lam)) ** 2

    def compute_differentiable_score(problem: Problem, lam: jax.Array) -> jax.Array:
        samples = problem.samples
        smoother = build_smoother(problem, config, options.key)
        influence = smoother.compute_influence(samples.weight / lam, _get_target_matrix(samples))
        return compute_gcv_score(
            samples.weight, influence.residuals, influence.leverage_complements
        )

    max_lam = _compute_max_lam(detached)
    min_eigenvalue = jnp.min(jnp.where(eigenvalues > 1e-16 * max_lam, eigenvalues, max_lam))
    min_lam = jnp.maximum(1e-3 * min_eigenvalue, 1e-15 * max_lam)
    lam = minimize_score(
        compute_spectral_score, min_lam, max_lam, grid_size=128, refinement_count=3
    )
    return _LamSelection(
        attach_implicit_gradient(lam, compute_differentiable_score, problem), compute_dof(lam)
    )


def _select_lam_by_leave_one_out(
    problem: Problem, config: SolverConfig, options: SolverOptions
) -> _LamSelection:
    """Minimize the approximate leave-one-out loss. `dof` is 0 if every point is a knot."""

    def compute_score(problem: Problem, lam: jax.Array) -> jax.Array:
        return LEAVE_ONE_OUT(problem.replace(lam=lam), config, options).value

    detached = jax.lax.stop_gradient(problem)
    samples = detached.samples
    # The range of λ scales with the loss's curvature, which is measured at the linear fit.
    linear_problem = detached.replace(lam=_compute_max_lam(detached))
    linear_values = jnp.nan_to_num(compute_fitted_values(linear_problem, config, options)[0])
    hessian_diagonal = compute_hessian_diagonal(samples, linear_values)
    curvature = jnp.abs(hessian_diagonal).mean(1).sum() / samples.weight.sum()
    max_lam = linear_problem.lam * jnp.where(curvature > 0, curvature, 1) / 1e2
    knot_count = problem.center_count or len(linear_values)
    min_lam = max_lam * (1e-2 / knot_count**4 if _is_cubic(problem) else 1e-4 / knot_count**2)
    lam = minimize_score(
        functools.partial(compute_score, detached),
        min_lam,
        max_lam,
        grid_size=14,
        refinement_count=2,
        nan_on_failure=True,
    )
    dof = jnp.zeros_like(lam)
    if problem.center_count:
        selected_problem = detached.replace(lam=lam)
        values, _ = compute_fitted_values(selected_problem, config, options)
        dof = _compute_dof(selected_problem, config, options, values)
    return _LamSelection(attach_implicit_gradient(lam, compute_score, problem), dof)
