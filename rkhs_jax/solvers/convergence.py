"""Estimates of the error of an iterate, and tests of convergence."""

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.arrays import dot
from rkhs_jax.solvers.curvature import QuadraticModel, build_quadratic_model
from rkhs_jax.solvers.initialization import RoundingProbe
from rkhs_jax.solvers.parameterization import Iterate, NystromParameterization, Parameterization


def estimate_evaluation_error(
    parameterization: Parameterization, probe: RoundingProbe, iterate: Iterate
) -> jax.Array:
    """The root mean square of the rounding error in predictions at the data."""
    weights = parameterization.compute_weights(iterate.coefficients)
    beta = dot(probe.to_user_basis, iterate.null_coefficients)
    predictions = dot(probe.kernel_rows, weights) + dot(probe.null_basis, beta)
    drift = predictions - parameterization.compute_values(iterate)[probe.row_indices]
    entry_variance = dot(jnp.square(probe.entry_error * probe.kernel_rows), jnp.square(weights))
    entry_variance += dot(
        jnp.square(jnp.finfo(beta.dtype).eps * probe.null_basis), jnp.square(beta)
    )
    # Float64 weights are returned as a `SplitFloat64`, which has 48 significant bits.
    storage_variance = dot(jnp.square(2.0**-48 * probe.kernel_rows), jnp.square(weights))
    return jnp.sqrt(probe.estimate_mean(drift**2 + entry_variance + storage_variance))


def estimate_objective_rounding(
    parameterization: Parameterization, iterate: Iterate, loss_gradient: jax.Array
) -> jax.Array:
    """The largest change in the objective that may be rounding error."""
    values = parameterization.compute_values(iterate)
    terms = parameterization.samples.compute_losses(values)
    magnitude = jnp.abs(terms).sum() + jnp.abs(loss_gradient * values).sum()
    return 4 * jnp.finfo(values.dtype).eps * magnitude


def is_float32_insufficient(
    parameterization: Parameterization, probe: RoundingProbe, differentiated: bool
) -> jax.Array:
    """Whether a float32 solve is so unlikely to converge that it should be skipped."""
    zero_values = parameterization.build_zero_iterate().rkhs_values
    curvature = build_quadratic_model(parameterization, zero_values).diagonal.max(1)
    insufficient = jnp.any(jnp.all(probe.to_user_basis == 0, 0))
    if parameterization.pivots is not None and (
        differentiated or isinstance(parameterization, NystromParameterization)
    ):
        insufficient |= ~parameterization.pivots.is_valid.all()
    if isinstance(parameterization, NystromParameterization):
        if not differentiated:
            return insufficient
        whitener = parameterization.features.whitener
        condition_number = jnp.abs(whitener).max() ** 2 * parameterization.kernel_diagonal.mean()
        insufficient |= probe.entry_error * condition_number > 1e-3
    hessian_norm = probe.estimate_mean(jnp.abs(probe.kernel_rows)) * curvature.sum()  # Estimated.
    # A failed derivative has no float64 fallback, so it needs a wide margin.
    min_relative_penalty = 2e-5 if differentiated else 3e-8
    return insufficient | (2 * parameterization.lam < min_relative_penalty * hessian_norm)


def is_near_minimum(
    parameterization: Parameterization,
    iterate: Iterate,
    model: QuadraticModel,
    decrement: jax.Array,
    evaluation_error: jax.Array,
) -> jax.Array:
    """Whether the objective, rounding error included, is within a small fraction of its minimum.

    The fraction is 0.1% in float32, of the objective with each term measured from its own minimum.
    """
    samples = parameterization.samples
    values = parameterization.compute_values(iterate)
    terms = samples.compute_losses(values)
    trial_terms = jax.vmap(
        lambda t: samples.compute_losses(values - t * model.gradient / model.diagonal)
    )(jnp.array([1, 0.25, 0.02], values.dtype))
    excess = jnp.sum(terms - jnp.fmin(terms, jnp.nanmin(trial_terms, 0)))
    excess += parameterization.lam * parameterization.compute_inner_product(iterate, iterate)
    curvature = jnp.sum(jnp.broadcast_to(model.diagonal, values.shape))
    gap = (
        jnp.abs(decrement)
        + 2 * evaluation_error * jnp.sqrt(jnp.sum(model.gradient**2))
        + evaluation_error**2 * curvature
    )
    return gap <= (1e-3 if values.dtype == jnp.float32 else 1e-13) * excess


def is_unbounded_below(
    parameterization: Parameterization, iterate: Iterate, direction: Iterate
) -> jax.Array:
    """Whether the objective diverges to −∞, at `iterate` or along `direction`."""
    objective = parameterization.compute_objective(iterate)
    extrapolated = parameterization.compute_objective(
        jax.tree.map(lambda start, step: start + 1e10 * step, iterate, direction)
    )
    return (objective < -1e25) | ((objective < 0) & (extrapolated < 1e4 * objective))
