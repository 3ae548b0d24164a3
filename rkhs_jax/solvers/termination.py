"""The state of an iterative solver, and the criterion that ends its loop with a status code."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from rkhs_jax._runtime import progress
from rkhs_jax._runtime.pytree import Pytree, add_scaled
from rkhs_jax._runtime.status import StatusCode, select_first_error
from rkhs_jax._runtime.types import PyTree
from rkhs_jax.solvers import validation
from rkhs_jax.solvers.config import SolverConfig
from rkhs_jax.solvers.convergence import (
    estimate_evaluation_error,
    is_near_minimum,
    is_unbounded_below,
)
from rkhs_jax.solvers.curvature import QuadraticModel, estimate_extra_distance
from rkhs_jax.solvers.initialization import RoundingProbe
from rkhs_jax.solvers.line_search import LineSearchState
from rkhs_jax.solvers.newton import FORCING_TERM, NewtonState
from rkhs_jax.solvers.options import SolverOptions
from rkhs_jax.solvers.parameterization import DualParameterization, Iterate, Parameterization
from rkhs_jax.solvers.problem import Problem

RUNNING = -1  # The status code of a loop that has not terminated.
MAX_STALLED_STEPS = 5  # Consecutive iterations without progress.
HISTORY_LENGTH = 64


def create_history(dtype: DTypeLike) -> jax.Array:
    return jnp.full(HISTORY_LENGTH, jnp.nan, dtype)


def append_to_history(history: jax.Array, error: jax.Array) -> jax.Array:
    """Write `error` at the first unused index of `history`, or at the last index if it is full."""
    return history.at[jnp.sum(~jnp.isnan(history[:-1]))].set(error)


class SolverState(Pytree):
    iterate: Iterate
    optimizer_state: PyTree  # Of the default optimizer's chain, or of the interior-point method.
    status_code: jax.Array
    step_count: jax.Array
    error: jax.Array
    best_objective: jax.Array
    best_error: jax.Array
    stalled_steps: jax.Array
    step_scale: jax.Array  # Decreases while a user's optimizer overshoots.
    history: jax.Array
    # The values around which to expand the loss, or None for those of `iterate`.
    linearization_point: jax.Array | None = None
    damping: jax.Array | None = None

    @property
    def newton_state(self) -> NewtonState:
        return self.optimizer_state[0]

    @property
    def line_search_state(self) -> LineSearchState:
        return self.optimizer_state[1]

    def is_running(self) -> jax.Array:
        return self.status_code == RUNNING

    def apply_full_step(self) -> Iterate:
        """The iterate after the last Newton step, with step size 1."""
        return add_scaled(self.iterate, 1, self.newton_state.direction)


class LoopResult(NamedTuple):
    state: SolverState
    objective: jax.Array


class TerminationCheck(NamedTuple):
    state: SolverState  # With its error and status code updated.
    reached_target: jax.Array  # Whether the Newton step is within the target distance.


class TerminationCriterion:
    """Estimates the error of an iterate by the change in the values that a Newton step makes."""

    def __init__(
        self,
        problem: Problem,
        parameterization: Parameterization,
        probe: RoundingProbe,
        config: SolverConfig,
        options: SolverOptions,
    ) -> None:
        self.problem = problem
        self.parameterization = parameterization
        self.probe = probe
        self.config = config
        self.options = options
        self.is_quadratic = parameterization.samples.loss.is_quadratic

    def init_state(
        self, iterate: Iterate, optimizer_state: PyTree, input_status: jax.Array
    ) -> SolverState:
        """A running state, unless `input_status` is an error code."""
        one = jnp.ones_like(self.parameterization.lam)
        zero = jnp.int32(0)
        status_code = jnp.where(input_status > 0, input_status, RUNNING)
        infinity = jnp.inf * one
        return SolverState(
            iterate=iterate,
            optimizer_state=optimizer_state,
            status_code=status_code,
            step_count=zero,
            error=infinity,
            best_objective=infinity,
            best_error=infinity,
            stalled_steps=zero,
            step_scale=one,
            history=create_history(one.dtype),
        )

    def should_interrupt(
        self, error: float | jax.Array, cg_steps: int | jax.Array = 0
    ) -> bool | jax.Array:
        """Report `error` as progress, and test for cancellation and for `config.max_cg_steps`."""
        options = self.options
        canceled = progress.report_progress(options.progress_handle, error, options.target_error)
        if self.config.max_cg_steps is None:
            return canceled
        return canceled | (cg_steps >= self.config.max_cg_steps)

    def compute_target_distance(self, iterate: Iterate, evaluation_error: jax.Array) -> jax.Array:
        """The distance at which to stop: the scaled `target_error`, or the rounding limit."""
        samples = self.parameterization.samples
        values = self.parameterization.compute_values(iterate)
        scale = samples.compute_error_scale(values)
        if self.config.differentiated and self.is_quadratic:  # Derivatives need accurate residuals.
            residuals = values - samples.y.reshape(len(values), -1)
            scale = jnp.minimum(scale, 10 * samples.compute_rms(residuals))
        return jnp.maximum(self.options.target_error * scale, 2 * evaluation_error)

    def check_termination(
        self,
        state: SolverState,
        model: QuadraticModel,
        objective: jax.Array,
        min_decrease: jax.Array,
        next_iterate: Iterate,
        distance: jax.Array,
        evaluation_error: jax.Array,
    ) -> TerminationCheck:
        """Update the error and the status code of `state`.

        Args:
            state: The current state, with the Newton step from its iterate.
            model: The expansion of the loss that gave the step.
            objective: The objective at `state.iterate`.
            min_decrease: The smallest decrease of the objective that counts as progress.
            next_iterate: The iterate after the step.
            distance: The estimated distance from the minimizer, in the fitted values.
            evaluation_error: The rounding error in the fitted values.
        """
        parameterization = self.parameterization
        samples = parameterization.samples
        compute_values = parameterization.compute_values
        scale = jnp.maximum(
            samples.compute_error_scale(compute_values(state.iterate)),
            samples.compute_error_scale(compute_values(next_iterate)),
        )
        target_distance = self.compute_target_distance(next_iterate, evaluation_error)
        extra_distance = jnp.zeros_like(distance)
        if not self.is_quadratic:
            extra_distance = estimate_extra_distance(
                parameterization, model, compute_values(state.iterate), compute_values(next_iterate)
            )
        # The worst case measures progress and prevents termination, but overestimates the error.
        worst_distance = distance + extra_distance
        distance = distance + jnp.minimum(extra_distance, 10 * target_distance)
        reached_target = distance <= target_distance
        if isinstance(parameterization, DualParameterization):
            # The last step is applied to the result, and may increase the weights greatly.
            final_error = estimate_evaluation_error(
                parameterization, self.probe, state.apply_full_step()
            )
            evaluation_error = jnp.maximum(
                evaluation_error, (distance <= self.options.tol * scale) * final_error
            )

        def to_relative_error(absolute: jax.Array) -> jax.Array:
            is_exact = absolute + evaluation_error == 0
            return jnp.where(is_exact, 0, jnp.hypot(absolute, evaluation_error) / scale)

        error = to_relative_error(distance)
        worst_error = to_relative_error(worst_distance)
        decreased = objective < state.best_objective - min_decrease
        state = state.replace(
            error=error,
            history=append_to_history(state.history, error),
            best_objective=jnp.minimum(objective, state.best_objective),
            best_error=jnp.minimum(worst_error, state.best_error),
            stalled_steps=jnp.where(
                decreased | (worst_error < 0.7 * state.best_error), 0, state.stalled_steps + 1
            ),
        )
        status_code = self._select_status_code(
            state, model, objective, distance, evaluation_error, reached_target, scale
        )
        return TerminationCheck(state.replace(status_code=status_code), reached_target)

    def should_apply_last_step(self, state: SolverState) -> jax.Array:
        """Whether to apply the step that confirmed convergence, which is already computed.

        With step size 1 it gives w = −L′/2λ on every row. Derivatives need that, and accurate
        fitted values do not imply it.
        """
        return (state.status_code == StatusCode.CONVERGED) & (state.error <= self.options.tol)

    def _select_status_code(
        self,
        state: SolverState,
        model: QuadraticModel,
        objective: jax.Array,
        distance: jax.Array,
        evaluation_error: jax.Array,
        reached_target: jax.Array,
        scale: jax.Array,
    ) -> jax.Array:
        options = self.options
        newton = state.newton_state
        # A damped step underestimates the distance.
        undamped = True if state.damping is None else jnp.all(state.damping == 0)
        stalled = state.stalled_steps >= MAX_STALLED_STEPS
        at_accuracy_limit = undamped & (
            reached_target | (stalled & (distance <= 30 * evaluation_error))
        )
        converged = undamped & (state.error <= options.tol)
        if not self.config.has_float64_fallback:
            near_minimum = is_near_minimum(
                self.parameterization, state.iterate, model, newton.decrement, evaluation_error
            )
            converged |= at_accuracy_limit & options.accept_near_minimum & near_minimum
        unbounded = is_unbounded_below(self.parameterization, state.iterate, newton.direction)
        diverged = ~jnp.isfinite(distance + evaluation_error) | unbounded
        out_of_steps = (state.step_count >= options.max_steps) | self.should_interrupt(state.error)
        if self.config.max_cg_steps is not None:
            allowed_error = 0 if self.is_quadratic else FORCING_TERM * newton.distance
            out_of_steps |= newton.solve_error > jnp.maximum(allowed_error, options.tol * scale)
        return select_first_error(
            (~(at_accuracy_limit | stalled | diverged | out_of_steps), RUNNING),
            (converged, StatusCode.CONVERGED),
            (unbounded, StatusCode.UNBOUNDED),
            (
                ~validation.is_all_finite((objective, model.gradient, model.diagonal)),
                StatusCode.NONFINITE_LOSS_VALUE,
            ),
            (at_accuracy_limit | diverged, StatusCode.ROUNDING_ERROR),
            (stalled, StatusCode.STALLED),
            (True, StatusCode.MAX_STEPS),
        )
