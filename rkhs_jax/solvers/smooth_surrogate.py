"""A smooth surrogate of a non-smooth loss, for model selection that needs a second derivative."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.arrays import get_float_dtype, is_eager
from rkhs_jax._runtime.precision import round_to_float32, run_compiled
from rkhs_jax.data.samples import Samples
from rkhs_jax.losses.base import BINARY_DOMAINS, Loss
from rkhs_jax.losses.kinked import SmoothedLoss
from rkhs_jax.solvers.duality import (
    compute_median_magnitude,
    compute_target_scale,
    compute_weighted_kinks,
)
from rkhs_jax.solvers.solution import Solution


def build_smooth_surrogate(samples: Samples, values: jax.Array | None = None) -> Loss:
    """The loss, with any kinks smoothed over the median absolute residual of `values`."""
    if not samples.loss.is_piecewise_linear:
        return samples.loss
    if samples.loss.target_domain in BINARY_DOMAINS:  # The margin sets the scale.
        return SmoothedLoss(samples.loss, jnp.asarray(0.5))
    width = run_compiled(
        _compute_smoothing_width, samples.replace(X=None), values, dtype=get_float_dtype(samples.y)
    )
    return SmoothedLoss(samples.loss, round_to_float32(width))


def _compute_smoothing_width(samples: Samples, values: jax.Array | None) -> jax.Array:
    kinks = compute_weighted_kinks(samples)
    if values is None:  # A fit will explain much of the targets' variation.
        return compute_target_scale(kinks).mean() * 0.4
    residuals = kinks.at.mean(0) - values.reshape(kinks.at.shape[1:])
    return compute_median_magnitude(jnp.where(samples.active, residuals, jnp.nan))


def search_with_surrogate[T](
    samples: Samples,
    search: Callable[[Loss, T | None], T],
    fit: Callable[[T, np.ndarray], Solution],
) -> T:
    """Run `search(loss, previous_result)` on a surrogate whose width matches the noise level.

    The noise level is estimated on a held-out fifth of the rows, from `fit(result, sample_weight)`.
    """
    surrogate = build_smooth_surrogate(samples)
    result = search(surrogate, None)
    has_fixed_width = surrogate is samples.loss or surrogate.target_domain in BINARY_DOMAINS
    if has_fixed_width or not is_eager((samples, result)):
        return result
    weight = np.asarray(samples.weight)
    held_out = np.zeros_like(weight)
    held_out[np.random.default_rng(0).permutation(np.flatnonzero(weight))[3::5]] = 1
    for _ in range(3 if held_out.any() else 0):
        values = fit(result, weight * (1 - held_out)).predict(samples.X)
        previous = surrogate
        surrogate = build_smooth_surrogate(samples.replace(weight=held_out), values)
        if 0.5 < surrogate.typical_scale / previous.typical_scale < 2:
            break
        result = search(surrogate, result)
    return result
