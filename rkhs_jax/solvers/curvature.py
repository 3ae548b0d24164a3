"""The second-order expansion of the loss in the fitted values."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.arrays import divide_or_zero
from rkhs_jax.data.samples import Samples
from rkhs_jax.solvers.parameterization import Parameterization


@dataclasses.dataclass(frozen=True)
class QuadraticModel:
    """The gradient and Hessian of the weighted loss at some fitted values."""

    gradient: jax.Array
    apply_hessian: Callable[[jax.Array], jax.Array]  # To a change in the values.
    # A positive diagonal approximation of the Hessian, with one column if all outputs share it.
    diagonal: jax.Array
    is_diagonal: bool | jax.Array  # Whether that approximation is exact.


def build_quadratic_model(
    parameterization: Parameterization, values: jax.Array, damping: jax.Array | None = None
) -> QuadraticModel:
    """Expand the loss around `values`, with `damping` added to each entry's curvature."""
    samples = parameterization.samples
    gradient, apply_hessian = jax.linearize(samples.compute_loss_gradient, values)
    diagonal = compute_hessian_diagonal(samples, values)
    is_diagonal = has_diagonal_hessian(samples) or jnp.all(
        (diagonal == apply_hessian(jnp.ones_like(values))) & (diagonal >= 0)
    )

    if samples.loss.is_quadratic:
        nonnegative = diagonal[:, :1]
    else:
        nonnegative = jnp.maximum(diagonal, 0) + (0 if damping is None else damping)
    # The floor is negligible relative to the penalty, and for the null-space coefficients.
    floor = 1e-3 * parameterization.min_penalty_curvature
    mean_curvature = samples.compute_mean(nonnegative)
    floor = jnp.where(
        mean_curvature > 0, jnp.clip(1e-6 * mean_curvature, 1e-6 * floor, floor), floor
    )
    jitter = jnp.maximum(jnp.where(samples.active, floor, 1e-6 * floor) - nonnegative, 0)
    shift = 0 if damping is None else damping + jitter  # Derivatives need the unmodified Hessian.
    return QuadraticModel(
        gradient, lambda step: apply_hessian(step) + shift * step, nonnegative + jitter, is_diagonal
    )


def compute_hessian_diagonal(samples: Samples, values: jax.Array) -> jax.Array:
    """The second derivative of the weighted loss in each entry of `values`."""
    _, apply_hessian = jax.linearize(samples.compute_loss_gradient, values)
    if samples.loss.is_separable or samples.output_count == 1:
        return apply_hessian(jnp.ones_like(values))

    def compute_column(unit_vector: jax.Array) -> jax.Array:
        return (apply_hessian(jnp.broadcast_to(unit_vector, values.shape)) * unit_vector).sum(1)

    return jax.lax.map(compute_column, jnp.eye(samples.output_count, dtype=values.dtype)).T


def estimate_extra_distance(
    parameterization: Parameterization,
    model: QuadraticModel,
    values: jax.Array,
    next_values: jax.Array,
) -> jax.Array:
    """How far beyond `next_values` the minimizer may lie, because the curvature decreases.

    Rows whose curvature decreases along the step make the Newton step too short. Only the
    penalty's curvature then opposes their remaining gradient.
    """
    samples = parameterization.samples
    penalty = parameterization.row_penalty_curvature
    next_curvature = compute_hessian_diagonal(samples, next_values) + penalty
    has_decreased = next_curvature < 0.6 * (model.diagonal + penalty)
    remainder = (
        samples.compute_loss_gradient(next_values)
        - model.gradient
        - model.apply_hessian(next_values - values)
    )
    return samples.compute_rms(jnp.where(has_decreased, remainder / penalty, 0))


def update_damping(
    samples: Samples,
    values: jax.Array,
    model: QuadraticModel,
    damping: jax.Array,
    step: jax.Array,
    step_size: float | jax.Array,
) -> jax.Array:
    """The damping for the next step, from the secant curvature that shortened the line search.

    Without it, a loss with linear pieces, such as Huber's, finds its active pieces only a few rows
    at a time.
    """
    rejected_step = jnp.minimum(2 * step_size, 1) * step
    secant = jnp.nan_to_num(
        divide_or_zero(
            samples.compute_loss_gradient(values + rejected_step) - model.gradient, rejected_step
        )
    )
    max_damping = divide_or_zero(
        10 * samples.compute_mean(jnp.abs(model.gradient)), step_size * samples.compute_rms(step)
    )
    excess_curvature = jnp.clip(secant - (model.diagonal - damping), 0, max_damping)
    return jnp.where(step_size < 0.6, jnp.maximum(damping / 2, excess_curvature), damping / 4)


def has_diagonal_hessian(samples: Samples) -> bool:
    """Whether the loss's Hessian is diagonal and nonnegative at all values."""
    return samples.loss.is_convex and (samples.loss.is_separable or samples.output_count == 1)


def is_shift_invariant(samples: Samples) -> Any:
    """1 if adding a constant to all outputs leaves the loss unchanged, else 0.

    The result is None for a separable loss or a single output, where the test does not apply.
    """
    if samples.loss.is_separable or samples.output_count == 1:
        return None
    dtype = samples.weight.dtype
    test_values = jnp.sin(jnp.arange(len(samples.weight) * samples.output_count, dtype=dtype))
    gradient = samples.compute_loss_gradient(test_values.reshape(-1, samples.output_count))
    tolerance = 100 * jnp.finfo(dtype).eps * jnp.abs(gradient).sum()
    return (jnp.abs(gradient.sum(1)).sum() <= tolerance).astype(dtype)
