"""`centers="auto"`: add centers until more would not predict better, or an exact fit is cheaper."""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.arrays import divide_or_zero, dot
from rkhs_jax._runtime.status import PACKAGE_DIRECTORY
from rkhs_jax.linalg.cholesky import Cholesky, Whitener, apply_per_column
from rkhs_jax.solvers.cost_model import (
    ProblemSize,
    estimate_exact_seconds,
    estimate_nystrom_seconds,
    get_max_center_count,
)
from rkhs_jax.solvers.curvature import build_quadratic_model
from rkhs_jax.solvers.loop import Minimum
from rkhs_jax.solvers.solution import Choice, Solution

INITIAL_CENTER_COUNT = 512
GAIN_TOLERANCE = (
    0.003  # The fraction of the loss that all further centers may be expected to remove.
)


class CandidateFit(NamedTuple):
    solution: Solution
    center_gains: jax.Array | None  # The result of `estimate_center_gains`, if it was requested.


def estimate_center_gains(minimum: Minimum) -> jax.Array:
    """The fraction of the loss removed by each of the last two doublings of the center count.

    The features are nested, so the Hessian's factors give the increase in the objective without the
    later ones. Their expected gain from fitting noise does not generalize, and is subtracted.
    """
    parameterization = minimum.parameterization
    samples = parameterization.samples
    lam = parameterization.lam
    m = parameterization.dimension
    iterate = minimum.state.iterate
    factors = minimum.preconditioner
    assert isinstance(factors, Whitener)
    model = build_quadratic_model(parameterization, parameterization.compute_values(iterate))
    weight = jnp.where(samples.active, samples.weight[:, None], 1)
    curvature = jnp.broadcast_to(model.diagonal, model.gradient.shape)
    dispersion = divide_or_zero(jnp.sum(model.gradient**2 / weight), curvature.sum())

    def estimate_truncation_loss(start: int) -> jax.Array:
        """The increase in the objective if the features from index `start` on are removed."""

        def compute_terms(factor: Whitener, theta: jax.Array) -> jax.Array:
            tail = factor.lower[start:, start:m]
            covariance = dot(tail.T, tail)
            degrees_of_freedom = 1 - 2 * lam * jnp.diagonal(covariance)[:, None]
            whitened = Cholesky.factorize_with_jitter(covariance).whiten(theta)
            return (whitened**2 - dispersion * degrees_of_freedom) / 2

        theta = iterate.coefficients[start:]
        return apply_per_column(compute_terms, factors, theta).sum()

    last_gain = estimate_truncation_loss(m // 2)
    last_two_gains = estimate_truncation_loss(m // 4)
    # A loss may be negative, as Poisson's is, so its scale is also estimated from its gradient.
    loss = minimum.objective - lam * parameterization.compute_inner_product(iterate, iterate)
    loss_from_gradient = dispersion * samples.weight.sum() * samples.output_count / 2
    loss = jnp.where(loss > 0, jnp.minimum(loss, loss_from_gradient), loss_from_gradient)
    return divide_or_zero(jnp.stack([last_two_gains - last_gain, last_gain]), loss)


def search_center_count(
    fit_candidate: Callable[[int | None], CandidateFit], size: ProblemSize
) -> Solution:
    """Call `fit_candidate` with increasing center counts, or with None for the exact fit."""
    tried: list[int] = []
    count = INITIAL_CENTER_COUNT
    max_count = get_max_center_count(size)
    exact_seconds = estimate_exact_seconds(size)

    def estimate_relative_cost(count: int) -> float:
        """The time of a fit on `count` centers, as a fraction of that of the exact fit."""
        if 2 * count >= size.row_count:
            return 1
        return estimate_nystrom_seconds(size, count) / exact_seconds

    while estimate_relative_cost(count) < 0.5:
        solution, gains = fit_candidate(count)
        tried.append(count)
        rank = len(solution.function.centers)
        doublings = 0 if rank < count else _estimate_doublings(*np.asarray(gains, float))
        at_memory_limit = 2 * count > max_count
        memory_limited = doublings and at_memory_limit and estimate_relative_cost(count) < 0.03
        if memory_limited:
            warnings.warn(
                f'centers="auto" stopped at {count:,} centers. More would predict better, but '
                "would exceed the device's memory.",
                skip_file_prefixes=(PACKAGE_DIRECTORY,),
            )
        if memory_limited or not doublings:
            return solution.replace(choice=Choice(rank, tuple(tried)))
        if at_memory_limit:
            break
        if estimate_relative_cost(count << doublings) < 0.5:
            count = min(count << min(doublings, 2), max_count)
        elif estimate_relative_cost(2 * count) < 0.08:  # Gains often decay faster than predicted.
            count *= 2
        else:
            break
    return fit_candidate(None).solution.replace(choice=Choice(None, tuple(tried)))


def _estimate_doublings(previous_gain: float, last_gain: float) -> int:
    """The doublings needed to reach `GAIN_TOLERANCE`, if the gains decay geometrically."""
    if not math.isfinite(last_gain):
        return 1
    decay = min(max(last_gain / previous_gain, 0.3), 0.7) if previous_gain > 0 else 0.7
    remaining_gain = last_gain * decay / (1 - decay)
    if remaining_gain > GAIN_TOLERANCE:
        return min(math.ceil(math.log(remaining_gain / GAIN_TOLERANCE, 1 / decay)), 3)
    return 0
