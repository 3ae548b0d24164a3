"""The global minimizer of a criterion over λ, as a differentiable function of the data."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rkhs_jax._runtime.arrays import divide_or_zero
from rkhs_jax._runtime.derivatives import Pushforward, call_with_jvp_rule

_FINITE_DIFFERENCE_STEP = 0.03  # In log λ.


class _SearchState(NamedTuple):
    log_lams: jax.Array
    scores: jax.Array  # Infinite where the evaluation failed or is still to come.


def compute_gcv_score(
    weight: Float[Array, " n"],
    residuals: Float[Array, "n c"],
    leverage_complements: Float[Array, " n"],
) -> jax.Array:
    """Compute RSS/(n − tr S)². n counts rows, so that the scale of `weight` does not matter."""
    residual_dof = jnp.sum(jnp.where(weight > 0, leverage_complements, 0))
    return jnp.sum(weight[:, None] * residuals**2) / residual_dof**2


def minimize_score(
    compute_score: Callable[[jax.Array], jax.Array],
    min_lam: jax.Array,
    max_lam: jax.Array,
    grid_size: int,
    *,
    refinement_count: int,
    nan_on_failure: bool = False,
) -> jax.Array:
    """Minimize over a logarithmic grid from `max_lam` down to `min_lam`, then refine by parabolas.

    `compute_score(lam)` returns NaN where it fails. It is called in one loop, so that it is
    compiled once. If no score is finite, as when there are no residual degrees of freedom, the
    result is `max_lam`, or NaN with `nan_on_failure`.
    """
    log_max = jnp.log(max_lam)
    log_min = jnp.log(min_lam)
    spacing = (log_max - log_min) / (grid_size - 1)

    def evaluate_candidate(i: jax.Array, state: _SearchState) -> _SearchState:
        log_lams, scores = state
        best_index = jnp.argmin(scores)
        # A refinement has three phases: both sides of the best point, then the parabola's vertex.
        refinement, phase = jnp.divmod(i - grid_size, 3)
        center_index = jnp.argmin(jnp.where(jnp.arange(len(scores)) < i - phase, scores, jnp.inf))
        width = spacing / 2 / 4.0**refinement
        vertex = _find_parabola_vertex(
            jnp.stack([scores[i - 2], scores[center_index], scores[i - 1]])
        )
        offset = jnp.where(phase < 2, 2 * phase - 1, jnp.clip(vertex, -2, 2))
        log_lam = jnp.where(
            i < grid_size, log_max - i * spacing, log_lams[center_index] + width * offset
        )
        log_lam = jnp.clip(log_lam, log_min, log_max)
        score = compute_score(jnp.exp(log_lam))
        # Break ties within rounding error in favor of the larger λ, which was evaluated first.
        is_tie = (i < grid_size) & (jnp.abs(score - scores[best_index]) <= 1e-12 * jnp.abs(score))
        score = jnp.where(jnp.isnan(score), jnp.inf, jnp.where(is_tie, scores[best_index], score))
        return _SearchState(log_lams.at[i].set(log_lam), scores.at[i].set(score))

    evaluation_count = grid_size + 3 * refinement_count
    initial = _SearchState(
        jnp.full(evaluation_count, log_max), jnp.full(evaluation_count, jnp.inf, log_max.dtype)
    )
    log_lams, scores = jax.lax.fori_loop(0, evaluation_count, evaluate_candidate, initial)
    has_failed = nan_on_failure & ~jnp.isfinite(scores).any()
    return jnp.where(has_failed, jnp.nan, jnp.exp(log_lams[jnp.argmin(scores)]))


def _find_parabola_vertex(scores: Float[Array, "3"]) -> jax.Array:
    """Return the minimizer of the parabola through `scores` at −1, 0 and 1, or 0 if it has none."""
    left, center, right = scores
    curvature = left - 2 * center + right
    is_convex = jnp.isfinite(curvature) & (curvature > 0)
    return divide_or_zero(
        jnp.where(is_convex, left - right, 0), jnp.where(is_convex, 2 * curvature, 0)
    )


def attach_implicit_gradient[Data](
    lam: jax.Array, compute_score: Callable[[Data, jax.Array], jax.Array], data: Data
) -> jax.Array:
    """Return `lam`, the minimizer of `compute_score(data, ·)`, with its derivative in `data`.

    The derivative is that of a Newton step from `lam`. It is 0 at an end of the search range.
    """

    def compute_newton_step(lam: jax.Array, data: Data) -> jax.Array:
        """Compute the step in log λ, by finite differences."""
        stencil = jax.lax.stop_gradient(lam) * jnp.exp(
            _FINITE_DIFFERENCE_STEP * jnp.arange(-1, 2, dtype=lam.dtype)
        )
        vertex = _find_parabola_vertex(jax.lax.map(lambda lam: compute_score(data, lam), stencil))
        return jnp.where(jnp.abs(vertex) < 3, _FINITE_DIFFERENCE_STEP * vertex, 0)

    def jvp_rule(pushforward: Pushforward, lam: jax.Array, _: Data) -> tuple[jax.Array, jax.Array]:
        log_tangent = pushforward(compute_newton_step)[1]
        return lam, lam * log_tangent

    return call_with_jvp_rule(lambda lam, _: lam, jvp_rule, lam, data)
