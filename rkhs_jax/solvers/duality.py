"""The duality gap, which bounds how far a non-smooth objective is above its minimum.

A kink is the maximum of s · (f − at) over the slopes s in [left, right]. So any such slopes that
are orthogonal to the null space give a lower bound on the objective. The gap to that bound is
Σ (kink(f) − s · (f − at)) + ‖s + 2λw‖²/4λ, in the norm of the RKHS.
"""

from typing import Self, cast

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.arrays import divide_or_zero
from rkhs_jax._runtime.pytree import Pytree
from rkhs_jax._runtime.types import PyTree
from rkhs_jax.data.samples import Samples
from rkhs_jax.losses.base import Loss
from rkhs_jax.losses.kinked import Kink, Kinked


def stack_kinks(loss: Loss, target: PyTree, prediction: jax.Array) -> Kink:
    """One sample's kinks, as arrays of shape (kinks, outputs) in the dtype of `prediction`."""
    kinks = cast(Kinked, loss).kinks(target)

    def stack_field(values: tuple[jax.Array, ...]) -> jax.Array:
        rows = [jnp.broadcast_to(jnp.ravel(value), prediction.size) for value in values]
        return jnp.stack(rows).astype(prediction.dtype)

    return Kink(*map(stack_field, zip(*kinks, strict=True)))


def compute_weighted_kinks(samples: Samples) -> Kink:
    """All kinks, as arrays of shape (kinks, n, outputs), with slopes scaled by the weights."""
    prediction = jnp.zeros(samples.output_count, samples.weight.dtype)
    kinks = jax.vmap(lambda y: stack_kinks(samples.loss, y, prediction), 0, 1)(samples.y)
    return Kink(
        kinks.at, samples.weight[:, None] * kinks.left, samples.weight[:, None] * kinks.right
    )


def compute_median_magnitude(
    residuals: jax.Array, axis: tuple[int, ...] | None = None
) -> jax.Array:
    """The median absolute value of the `residuals` that are neither 0 nor NaN, or else 1."""
    median = jnp.nanmedian(jnp.where(residuals == 0, jnp.nan, jnp.abs(residuals)), axis)
    return jnp.where(median > 0, median, 1)


def compute_target_scale(kinks: Kink) -> jax.Array:
    """For each output, the median absolute deviation of the kinks' positions."""
    positions = jnp.where(kinks.right > kinks.left, kinks.at, jnp.nan)
    return compute_median_magnitude(positions - jnp.nanmedian(positions, (0, 1)), (0, 1))


class DualityGap(Pytree):
    """The duality gap and the objective, for each output."""

    absolute: jax.Array
    loss: jax.Array
    penalty: jax.Array
    scale: jax.Array  # The objective with each outlier's term clipped.
    rounding_error: jax.Array

    @classmethod
    def compute(
        cls,
        kinks: Kink,
        target_scale: jax.Array,
        values: jax.Array,
        slopes: jax.Array,
        penalty: jax.Array,
        stationarity_gap: float | jax.Array = 0,
    ) -> Self:
        """`stationarity_gap` is the part of the gap due to s + 2λw and to the null space."""
        terms = kinks(values)
        slope_jump = kinks.right - kinks.left
        residual = values - kinks.at
        gap = (jnp.where(residual > 0, kinks.right, kinks.left) - slopes) * residual
        eps = 3e-8 if values.dtype == jnp.float32 else 1e-13
        rounding_error = eps * slope_jump * jnp.minimum(jnp.abs(values), jnp.abs(kinks.at))
        clipped_terms = jnp.minimum(terms, 30 * target_scale * slope_jump)
        gap, loss, clipped_loss, rounding_error = (
            array.sum((0, 1)) for array in (gap, terms, clipped_terms, rounding_error)
        )
        return cls(
            gap + stationarity_gap, loss, penalty, clipped_loss + jnp.abs(penalty), rounding_error
        )

    @property
    def objective(self) -> jax.Array:
        return self.loss + self.penalty

    @property
    def relative(self) -> jax.Array:
        """The gap over `scale`, or 0 where the objective is 0 up to rounding error."""
        is_zero = (self.scale <= self.rounding_error) & (self.absolute <= 8 * self.rounding_error)
        return jnp.where(is_zero, 0, divide_or_zero(self.absolute, self.scale))

    def is_converged(self, rtol: float | jax.Array) -> jax.Array:
        """Whether the gap is small relative to both the objective and the penalty.

        As λ‖f − f*‖² ≤ gap, this bounds the error in f even where the penalty is a small fraction
        of the objective.
        """
        bounds_f = self.absolute <= jnp.maximum(30 * rtol * self.penalty, self.rounding_error)
        return (self.relative == 0) | ((self.relative <= rtol) & bounds_f)
