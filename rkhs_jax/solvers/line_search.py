"""A nearly exact line search, which is cheap because it needs no kernel product."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from rkhs_jax.solvers.parameterization import Iterate, Parameterization

SLOPE_TOLERANCE = 0.1  # Relative to the initial slope, as in the strong Wolfe condition.
MAX_STEP_SIZE = 64  # In Newton steps. A unit step is too short where the curvature decreases.
MAX_TRIALS = 100


class LineSearchState(NamedTuple):
    step_size: jax.Array
    at_kink: jax.Array  # Whether the minimum was at a kink, from which further steps are tiny.


class _Bracket(NamedTuple):
    low: jax.Array
    high: jax.Array
    trial: jax.Array
    trial_count: jax.Array


def scale_by_line_search(
    parameterization: Parameterization,
) -> optax.GradientTransformationExtraArgs:
    """Bisect on the slope of the objective, which stays accurate after its value has cancelled.

    `update` takes the rounding error of the objective as `objective_rounding`.
    """
    samples = parameterization.samples
    zero = jnp.zeros_like(parameterization.lam)

    def update(
        step: Iterate,
        _state: LineSearchState,
        iterate: Iterate,
        *,
        objective_rounding: jax.Array,
        **_extra_args: object,
    ) -> tuple[Iterate, LineSearchState]:
        values = parameterization.compute_values(iterate)
        step_values = parameterization.compute_values(step)
        cross_term = parameterization.compute_inner_product(iterate, step)
        squared_norm = parameterization.compute_inner_product(step, step)
        initial_terms = samples.compute_losses(values)

        def compute_objective_change(t: jax.Array) -> jax.Array:
            term_changes = samples.compute_losses(values + t * step_values) - initial_terms
            loss_change = term_changes.sum()
            return loss_change + parameterization.lam * t * (2 * cross_term + t * squared_norm)

        def update_bracket(bracket: _Bracket) -> _Bracket:
            t = bracket.trial
            change, slope = jax.jvp(compute_objective_change, (t,), (zero + 1,))
            decreased = change <= objective_rounding
            accepted = decreased & (
                (jnp.abs(slope) <= -SLOPE_TOLERANCE * initial_slope)
                | ((slope < 0) & (t >= MAX_STEP_SIZE))
            )
            too_short = decreased & (slope < 0)
            low = jnp.where(accepted | too_short, t, bracket.low)
            high = jnp.where(too_short & ~accepted, bracket.high, t)
            interior = jnp.where(low > 0, (low + high) / 2, high / 4)
            trial = jnp.where(high < jnp.inf, interior, 2 * low)
            return _Bracket(low, high, trial, bracket.trial_count + 1)

        def should_continue(bracket: _Bracket) -> jax.Array:
            return (
                (initial_slope < 0)
                & (bracket.low < bracket.trial)
                & (bracket.trial < bracket.high)
                & (bracket.trial_count < MAX_TRIALS)
            )

        _, initial_slope = jax.jvp(compute_objective_change, (zero,), (zero + 1,))
        initial = _Bracket(zero, zero + jnp.inf, zero + 1, jnp.int32(0))
        final = jax.lax.while_loop(should_continue, update_bracket, initial)
        scaled_step = jax.tree.map(lambda leaf: final.low * leaf, step)
        return scaled_step, LineSearchState(final.low, final.low < final.high)

    initial_state = LineSearchState(zero, jnp.array(False))
    return optax.GradientTransformationExtraArgs(lambda _: initial_state, update)  # type: ignore[arg-type]
