"""Cubic splines in linear time, for losses whose second derivative is positive everywhere.

Each Newton step is a weighted smoothing problem, which `sweeps.py` solves. Internally, x is in
units of the kernel's `span`, and the mean weight is 1.
"""

import functools
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rkhs_jax._runtime.arrays import divide_or_zero, index_leaves
from rkhs_jax._runtime.status import StatusCode, select_first_error
from rkhs_jax.data.samples import Samples
from rkhs_jax.kernels.base import Scaled
from rkhs_jax.kernels.splines import SplineKernel
from rkhs_jax.losses import Logistic, Poisson, Squared
from rkhs_jax.solvers.curvature import compute_hessian_diagonal
from rkhs_jax.solvers.validation import check_data, is_all_finite
from rkhs_jax.splines.lam_search import attach_implicit_gradient, compute_gcv_score, minimize_score
from rkhs_jax.splines.sweeps import (
    PiecewiseCubic,
    SmoothingResult,
    compute_roughness,
    solve_smoothing,
)

SUPPORTED_LOSSES = Squared, Logistic, Poisson
_MAX_STEPS = 200


class FitSummary(NamedTuple):
    """The scalar results of a fit, which do not need float64."""

    bandwidth: jax.Array  # λ^⅓, in the units of x.
    objective: jax.Array
    status_code: jax.Array
    steps: jax.Array
    error: jax.Array


class CubicSplineResult(NamedTuple):
    pieces: PiecewiseCubic
    weights: Float[Array, "n c"]  # Of the kernel expansion, in the original order of the rows.
    null_coefficients: Float[Array, "2 c"]
    summary: FitSummary


class _NewtonResult(NamedTuple):
    fit: SmoothingResult
    steps: jax.Array
    error: jax.Array  # The size of the last step, relative to the spread of the values.


class _NewtonState(NamedTuple):
    derivatives: Float[Array, "n 3 c"]
    objective: jax.Array
    is_done: bool | jax.Array  # A Python bool only before the loop.
    steps: jax.Array


class _LineSearchState(NamedTuple):
    step_size: jax.Array
    objective: jax.Array


def get_spline_kernel(kernel: Scaled) -> SplineKernel:
    """Return the kernel of a spline without its amplitude."""
    return cast(SplineKernel, kernel.kernel)


def fit_cubic_spline(
    kernel: Scaled,
    samples: Samples,
    order: jax.Array | None,
    bandwidth: jax.Array | None,
    is_unisolvent: jax.Array,
) -> CubicSplineResult:
    """Fit the spline with λ = `bandwidth`³, or select λ if `bandwidth` is None.

    `order` is the permutation that sorts x, or None to compute it. The fit fails unless
    `is_unisolvent`, which states that x has two distinct values.
    """
    spline_kernel = get_spline_kernel(kernel)
    origin, span = jax.lax.stop_gradient((spline_kernel.origin, spline_kernel.span))
    x = samples.X.reshape(-1)
    active_count = jnp.sum(samples.weight > 0)
    order = jnp.argsort(x) if order is None else order
    x, y, weight = index_leaves((x, samples.y, samples.weight), order)
    mean_weight = jax.lax.stop_gradient(weight.sum() / active_count)
    # Center at the median, so that an outlier does not round away the gaps among the other points.
    median = jax.lax.stop_gradient(x[len(x) // 2])
    normalized = samples.replace(X=(x - median) / span, y=y, weight=weight / mean_weight)

    lam = _select_lam(normalized) if bandwidth is None else (bandwidth / span) ** 3 / mean_weight
    fit, steps, error = _minimize_objective(normalized, jnp.clip(lam, 1e-100, 1e100))
    data_status = check_data(samples)
    status_code = select_first_error(
        (data_status > 0, data_status),
        (~is_unisolvent, StatusCode.INVALID_DATA),
        (~((lam > 0) & (lam < jnp.inf)), StatusCode.INVALID_PARAMETER),
        (~(error <= 1e-6), StatusCode.STALLED),
        (~is_all_finite(fit.derivatives), StatusCode.ROUNDING_ERROR),
    )
    nan_if_failed = jnp.where(status_code > 0, jnp.nan, 1)
    pieces = PiecewiseCubic(x, nan_if_failed * fit.derivatives, span)

    # The representer theorem's form: the weights −L′/2λ, and the tangent at the origin.
    weights = nan_if_failed * fit.weighted_residuals / (lam * span**3 * kernel.amplitude)
    weights = jnp.zeros_like(weights).at[order].set(weights)
    null_coefficients = jnp.vstack(jax.jvp(pieces, (origin,), (span.reshape(1),)))
    objective = mean_weight * _compute_objective(normalized, lam, pieces.derivatives)
    error += jnp.finfo(x.dtype).eps * active_count
    summary = FitSummary(
        span * (lam * mean_weight) ** (1 / 3), objective, status_code, steps, error
    )
    return CubicSplineResult(pieces, weights, null_coefficients, summary)


def _compute_objective(
    samples: Samples, lam: jax.Array, derivatives: Float[Array, "n 3 c"]
) -> jax.Array:
    return samples.compute_losses(derivatives[:, 0]).sum() + lam * compute_roughness(
        samples.X, derivatives
    )


def _take_newton_step(
    samples: Samples, lam: jax.Array, values: Float[Array, "n c"]
) -> SmoothingResult:
    """Minimize the objective with the loss replaced by its quadratic expansion at `values`."""
    curvature = jnp.maximum(
        compute_hessian_diagonal(samples, values), 1e-100 * samples.weight[:, None]
    )
    return solve_smoothing(
        samples.X,
        curvature / 2,
        (curvature * values - samples.compute_loss_gradient(values)) / 2,
        lam,
    )


def _minimize_objective(samples: Samples, lam: jax.Array) -> _NewtonResult:
    """Minimize the objective by Newton's method. The result is differentiable."""
    zeros = jnp.zeros((len(samples.X), samples.output_count), lam.dtype)
    if samples.loss.is_quadratic:
        fit = _take_newton_step(samples, lam, zeros)
        return _NewtonResult(fit, jnp.int32(1), jnp.zeros_like(lam))
    state = _run_damped_newton(*jax.lax.stop_gradient((samples, lam)))

    def take_full_step(values: jax.Array, _: None) -> tuple[jax.Array, SmoothingResult]:
        fit = _take_newton_step(samples, lam, values)
        return fit.derivatives[:, 0], fit

    # From the minimum, two full steps match the minimizer's first three derivatives in the data.
    values, fits = jax.lax.scan(take_full_step, state.derivatives[:, 0], length=2)
    last_step_size = samples.compute_rms(values - fits.derivatives[0, :, 0])
    error = divide_or_zero(last_step_size, jnp.maximum(samples.compute_error_scale(values), 1e-6))
    return _NewtonResult(index_leaves(fits, 1), state.steps + 2, jax.lax.stop_gradient(error))


def _run_damped_newton(samples: Samples, lam: jax.Array) -> _NewtonState:
    """Approximate the minimizer by Newton steps, each halved until the objective decreases."""

    def should_continue(state: _NewtonState) -> jax.Array:
        return ~cast(jax.Array, state.is_done) & (state.steps < _MAX_STEPS)

    def take_damped_step(state: _NewtonState) -> _NewtonState:
        current = state.derivatives
        direction = _take_newton_step(samples, lam, current[:, 0]).derivatives - current
        is_small = jnp.all(jnp.abs(direction[:, 0]) <= 1e-4 * (1 + jnp.abs(current[:, 0])))

        def should_backtrack(trial: _LineSearchState) -> jax.Array:
            is_accepted = trial.objective <= state.objective + 1e-12 * jnp.abs(state.objective)
            return ~is_accepted & (trial.step_size > 1e-30)

        def halve_step(trial: _LineSearchState) -> _LineSearchState:
            return _LineSearchState(
                trial.step_size / 2,
                _compute_objective(samples, lam, current + trial.step_size / 2 * direction),
            )

        initial_trial = _LineSearchState(2 + 0 * lam, jnp.inf + 0 * lam)
        trial = jax.lax.while_loop(should_backtrack, halve_step, initial_trial)
        return _NewtonState(
            derivatives=current + trial.step_size * direction,
            objective=trial.objective,
            is_done=is_small | (trial.step_size <= 1e-30),
            steps=state.steps + 1,
        )

    zeros = jnp.zeros((len(samples.X), 3, samples.output_count), lam.dtype)
    initial = _NewtonState(zeros, _compute_objective(samples, lam, zeros), False, jnp.int32(0))
    return jax.lax.while_loop(should_continue, take_damped_step, initial)


def _compute_score(samples: Samples, lam: jax.Array) -> jax.Array:
    """Compute generalized cross-validation for the squared loss, and otherwise leave-one-out."""
    fit, _, error = _minimize_objective(samples, lam)
    if samples.loss.is_quadratic:
        residuals = divide_or_zero(fit.weighted_residuals, samples.weight[:, None])
        return compute_gcv_score(samples.weight, residuals, fit.leverage_complements[:, 0])
    return jnp.where(error <= 1e-6, samples.compute_losses(fit.held_out_values).sum(), jnp.nan)


def _select_lam(samples: Samples) -> jax.Array:
    """Select λ, between a linear fit and interpolation of all but unusually close points."""
    detached = jax.lax.stop_gradient(samples)
    n = len(detached.X)
    typical_gap = _compute_geometric_mean(jnp.diff(detached.X))
    typical_weight = _compute_geometric_mean(detached.weight)
    # The range of λ scales with the loss's curvature, which for counts is their mean.
    is_poisson = isinstance(samples.loss, Poisson)
    curvature = detached.compute_mean(detached.y.reshape(n, -1)) + 1 / n if is_poisson else 1
    min_relative_lam = (
        (1e-5 if samples.loss.is_quadratic else 1e-3) * typical_weight * typical_gap**3
    )
    lam = minimize_score(
        functools.partial(_compute_score, detached),
        min_lam=curvature * min_relative_lam,
        max_lam=curvature * 1e2 * detached.weight.sum(),
        grid_size=24 + n.bit_length(),
        refinement_count=3,
    )
    return attach_implicit_gradient(lam, _compute_score, samples)


def _compute_geometric_mean(values: jax.Array) -> jax.Array:
    """Compute the geometric mean of the positive entries of `values`."""
    return jnp.exp(jnp.mean(jnp.log(values), where=values > 0))
