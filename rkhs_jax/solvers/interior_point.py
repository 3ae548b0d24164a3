"""A primal-dual interior-point method (Mehrotra's predictor-corrector) for non-smooth losses.

Each step is a Newton step on a quadratic loss, so it supports every parameterization and null
space. It takes one or two dozen steps for any λ.
"""

from typing import NamedTuple, override

import jax
import jax.numpy as jnp
import optax

from rkhs_jax._runtime.arrays import divide_or_zero, dot
from rkhs_jax._runtime.pytree import add_scaled, select_leaves
from rkhs_jax._runtime.status import StatusCode, select_first_error
from rkhs_jax._runtime.types import PyTree, Scalar
from rkhs_jax.data.samples import Samples
from rkhs_jax.losses.base import Loss
from rkhs_jax.solvers import smo
from rkhs_jax.solvers.convergence import estimate_evaluation_error, estimate_objective_rounding
from rkhs_jax.solvers.curvature import QuadraticModel, build_quadratic_model
from rkhs_jax.solvers.duality import (
    DualityGap,
    compute_target_scale,
    compute_weighted_kinks,
    stack_kinks,
)
from rkhs_jax.solvers.initialization import initialize_from_warm_start
from rkhs_jax.solvers.newton import NewtonState, solve_hessian_system
from rkhs_jax.solvers.optax_solver import OptimizerResult, run_optimizer
from rkhs_jax.solvers.parameterization import (
    DualParameterization,
    Iterate,
    Parameterization,
    Preconditioner,
)
from rkhs_jax.solvers.termination import (
    MAX_STALLED_STEPS,
    RUNNING,
    SolverState,
    TerminationCriterion,
    append_to_history,
)

FRACTION_TO_BOUNDARY = 0.99
ACTIVE_SET_RTOL = 1e-9  # The relative gap below which the rows on a kink can be identified.


class BarrierVariables(NamedTuple):
    """Positive variables for both sides of each kink, with shape (2, kinks, n, outputs).

    The slope is left · multipliers[0] + right · multipliers[1], and the two multipliers sum to 1.
    The residual f − at is slacks[0] − slacks[1]. At the minimizer, multipliers · slacks = 0.
    """

    multipliers: jax.Array
    slacks: jax.Array


class PrimalDual(NamedTuple):
    iterate: Iterate
    barrier: BarrierVariables


class KinkExpansion(NamedTuple):
    """The first-order expansion of each kink's right multiplier in its residual."""

    multiplier: jax.Array
    derivative: jax.Array
    residual: jax.Array  # At which the expansion is taken.


class ExpandedTarget(NamedTuple):
    y: PyTree
    expansion: KinkExpansion


class QuadraticKinkLoss(Loss):
    """The second-order model of a non-smooth loss. Its targets are `ExpandedTarget`s."""

    loss: Loss  # The non-smooth loss.
    is_convex = is_separable = True

    @override
    def __call__(self, prediction: Scalar, target: ExpandedTarget) -> jax.Array:
        expansion = target.expansion
        kinks = stack_kinks(self.loss, target.y, jnp.asarray(prediction))
        residual = jnp.ravel(prediction) - kinks.at
        positive_part = (
            expansion.multiplier * residual
            + expansion.derivative / 2 * (residual - expansion.residual) ** 2
        )
        return kinks.left * residual + (kinks.right - kinks.left) * positive_part


def build_quadratic_samples(samples: Samples, expansion: KinkExpansion) -> Samples:
    """`samples` with a `QuadraticKinkLoss`. The arrays of `expansion` have a leading row axis."""
    return samples.replace(
        loss=QuadraticKinkLoss(samples.loss), y=ExpandedTarget(samples.y, expansion)
    )


class InteriorPointResult(NamedTuple):
    parameterization: Parameterization  # In which to differentiate.
    state: SolverState
    objective: jax.Array


class _StepResult(NamedTuple):
    point: PrimalDual
    step_count: jax.Array


class _PredictorCorrectorState(NamedTuple):
    target: jax.Array  # For multipliers · slacks.
    result: _StepResult
    is_corrector: jax.Array


class _NewtonDirection(NamedTuple):
    step: Iterate
    value_change: jax.Array  # To which the multipliers respond.


class InteriorPointSolver(TerminationCriterion):
    """The outputs are independent problems, and each keeps its own best iterate.

    In the `SolverState`, `iterate` is the best iterate, `best_objective` and `best_error` are its
    absolute and relative duality gaps, and `optimizer_state` is the current `PrimalDual`.
    """

    def solve(self, input_status: jax.Array) -> InteriorPointResult:
        parameterization = self.parameterization
        warm_start = self.options.warm_start
        self.kinks = compute_weighted_kinks(parameterization.samples)
        self.slope_jump = self.kinks.right - self.kinks.left
        self.target_scale = compute_target_scale(self.kinks)

        iterate = parameterization.build_zero_iterate()
        if warm_start is not None:
            iterate, _ = initialize_from_warm_start(parameterization, warm_start, self.problem.mesh)
        residual = self._compute_residual(iterate)
        mu = self._average_over_kinks(jnp.abs(residual))  # The barrier parameter.
        mu = jnp.where(mu > 0, mu, 1) * (0.5 if warm_start is None else 0.05)
        larger = mu + jnp.abs(residual) / 2 + jnp.hypot(mu, residual / 2)
        smaller = mu * larger / (larger - mu)
        slacks = jnp.where(residual > 0, jnp.stack([larger, smaller]), jnp.stack([smaller, larger]))
        point = PrimalDual(iterate, BarrierVariables(mu / slacks, slacks))
        if self.config.differentiated and smo.supports_problem(self.problem, self.config):
            point = self._initialize_by_smo(input_status, fallback=point)

        initial = self.init_state(iterate, point, input_status)
        infinity = jnp.full(
            parameterization.samples.output_count, jnp.inf, parameterization.lam.dtype
        )
        initial = initial.replace(best_error=infinity, best_objective=infinity)
        final = jax.lax.while_loop(lambda state: state.is_running(), self._run_iteration, initial)
        if self.config.differentiated:
            return self._restrict_to_active_set(final)
        objective = parameterization.compute_objective(final.iterate)
        return InteriorPointResult(parameterization, final.replace(optimizer_state=None), objective)

    def _initialize_by_smo(self, input_status: jax.Array, fallback: PrimalDual) -> PrimalDual:
        """The solution of SMO, if it is so accurate that no step is needed, or else `fallback`."""
        parameterization = self.parameterization
        kinks = self.kinks
        target_error = jnp.full_like(self.options.target_error, ACTIVE_SET_RTOL / 1000)
        options = self.options.replace(target_error=target_error)
        dual = smo.solve_outputs(self.problem, self.config, options, input_status)
        w = jnp.moveaxis(dual.weights, 0, -1)
        beta = dual.intercept[None][: parameterization.null_basis.shape[1]]
        iterate = Iterate(w.sum(0), beta, parameterization.compute_rkhs_values(w.sum(0)))
        slope = -2 * parameterization.lam * w
        multipliers = jnp.where(
            self.slope_jump > 0,
            divide_or_zero(jnp.stack([kinks.right - slope, slope - kinks.left]), self.slope_jump),
            0.5,
        )
        mu = 1e-3 * ACTIVE_SET_RTOL * dual.gap.scale / self.slope_jump.sum((0, 1))
        max_slack = jnp.abs(self._compute_residual(iterate)) + jnp.sqrt(mu * self.target_scale)
        multipliers = jnp.maximum(multipliers, mu / max_slack)
        converged = jnp.all(dual.gap.relative <= ACTIVE_SET_RTOL / 200)
        point = PrimalDual(iterate, BarrierVariables(multipliers, mu / multipliers))
        return select_leaves(converged, point, fallback)

    def _compute_residual(self, iterate: Iterate) -> jax.Array:
        return self.parameterization.compute_values(iterate) - self.kinks.at

    def _average_over_kinks(self, values: jax.Array) -> jax.Array:
        """The mean for each output, weighted by the jump in slope at each kink."""
        return jnp.sum(self.slope_jump * values, (0, 1)) / self.slope_jump.sum((0, 1))

    def _compute_slopes(self, multipliers: jax.Array) -> jax.Array:
        return self.kinks.left * multipliers[0] + self.kinks.right * multipliers[1]

    def _compute_gap(self, point: PrimalDual) -> DualityGap:
        parameterization = self.parameterization
        samples = parameterization.samples
        iterate = point.iterate
        slopes = self._compute_slopes(point.barrier.multipliers)
        gradient = parameterization.compute_gradient(slopes.sum(0), iterate).rkhs
        loss_gradient = slopes.sum(0)
        if isinstance(parameterization, DualParameterization):
            gradient_squares = gradient * parameterization.compute_rkhs_values(gradient)
            iterate_squares = iterate.coefficients * iterate.rkhs_values
        else:
            gradient_squares = gradient**2
            iterate_squares = iterate.coefficients**2
        # If the slopes are not orthogonal to the null space, a move along it lowers the bound.
        B = jnp.where(samples.active, parameterization.null_basis, 0)  # With orthogonal columns.
        squared_projection = divide_or_zero(
            dot(B.T, loss_gradient) ** 2, jnp.sum(B**2, 0)[:, None]
        ).sum(0)
        max_distance = self._average_over_kinks(
            jnp.minimum(jnp.abs(self._compute_residual(iterate)), 30 * self.target_scale)
        )
        max_distance *= jnp.sqrt(samples.active.sum())
        stationarity_gap = (
            jnp.abs(gradient_squares.sum(0)) / (4 * parameterization.lam)
            + jnp.sqrt(squared_projection) * max_distance
        )
        penalty = parameterization.lam * iterate_squares.sum(0)
        values = parameterization.compute_values(iterate)
        return DualityGap.compute(
            self.kinks, self.target_scale, values, slopes, penalty, stationarity_gap
        )

    def _run_iteration(self, state: SolverState) -> SolverState:
        parameterization = self.parameterization
        options = self.options
        differentiated = self.config.differentiated
        iterate, barrier = state.optimizer_state
        rkhs_values = parameterization.compute_rkhs_values(iterate.coefficients)
        point = PrimalDual(iterate.replace(rkhs_values=rkhs_values), barrier)
        gap = self._compute_gap(point)
        improved = gap.absolute < state.best_objective
        made_progress = jnp.any(gap.absolute < 0.9 * state.best_objective)
        state = state.replace(
            iterate=select_leaves(improved, point.iterate, state.iterate),
            best_objective=jnp.where(improved, gap.absolute, state.best_objective),
            best_error=jnp.where(improved, gap.relative, state.best_error),
            stalled_steps=jnp.where(made_progress, 0, state.stalled_steps + 1),
        )
        # Rounding error in the predictions changes the objective, mostly through rows on a kink.
        evaluation_error = estimate_evaluation_error(parameterization, self.probe, state.iterate)
        on_kink = jnp.abs(self._compute_residual(state.iterate)) < 2 * evaluation_error
        sensitivity = jnp.sum(self.slope_jump * on_kink, (0, 1)) / 2
        sensitivity += jnp.sqrt(jnp.sum(self._compute_slopes(barrier.multipliers) ** 2, (0, 1)))
        rounding_error = evaluation_error * sensitivity
        error = jnp.max(state.best_error + gap.replace(absolute=rounding_error).relative)
        reached_target = gap.is_converged(
            ACTIVE_SET_RTOL / 100 if differentiated else options.target_error
        )
        converged = error <= options.tol
        if differentiated:  # The result is then the current iterate, not the best one.
            converged &= gap.relative.max() <= ACTIVE_SET_RTOL
        stalled = state.stalled_steps >= 2 * MAX_STALLED_STEPS
        stalled |= converged & (state.stalled_steps >= 2)
        stalled |= ~jnp.isfinite(gap.absolute).all()
        out_of_steps = (state.step_count >= options.max_steps) | self.should_interrupt(error)
        status_code = select_first_error(
            (~(reached_target.all() | stalled | out_of_steps), RUNNING),
            (converged, StatusCode.CONVERGED),
            (out_of_steps, StatusCode.MAX_STEPS),
            (True, StatusCode.ROUNDING_ERROR),
        )

        def step_unconverged_outputs() -> _StepResult:
            result = self._take_step(point, options.max_steps - state.step_count)
            return result._replace(point=select_leaves(reached_target, point, result.point))

        result = jax.lax.cond(
            status_code == RUNNING,
            step_unconverged_outputs,
            lambda: _StepResult(point, jnp.int32(0)),
        )
        return state.replace(
            error=error,
            history=append_to_history(state.history, error),
            optimizer_state=result.point,
            status_code=status_code,
            step_count=state.step_count + result.step_count,
        )

    def _take_step(self, point: PrimalDual, max_steps: jax.Array) -> _StepResult:
        """A predictor step and a corrector step, which share one preconditioner."""
        parameterization = self.parameterization
        optimizer = self.config.optimizer
        iterate, barrier = point
        multipliers, slacks = barrier
        residual = self._compute_residual(iterate)
        mu = self._average_over_kinks((multipliers * slacks).mean(0))
        # The derivative of multipliers[1] in f, at constant multipliers · slacks.
        derivative = 1 / (slacks / multipliers).sum(0)
        curvature = jnp.sum(self.slope_jump * derivative, 0)
        floor = jnp.where(curvature > 0, 1e-12, 1e-9) * parameterization.min_penalty_curvature
        curvature = jnp.maximum(curvature, floor)
        preconditioner = parameterization.build_preconditioner(curvature)

        def step_toward_target(state: _PredictorCorrectorState) -> _PredictorCorrectorState:
            """Take the Newton step to multipliers · slacks = `target`, and update the target."""
            target = state.target
            offset = derivative * (
                residual + target[1] / multipliers[1] - target[0] / multipliers[0]
            )
            loss_gradient = jnp.sum(self._compute_slopes(multipliers) + self.slope_jump * offset, 0)
            model = QuadraticModel(
                loss_gradient, lambda change: curvature * change, curvature, is_diagonal=True
            )
            step, value_change = self._compute_newton_direction(
                iterate, preconditioner, model, multipliers.min(0) / mu
            )
            step_count = jnp.int32(1)
            if optimizer is not None:  # The Newton step then updates only the barrier variables.
                subproblem = self._build_quadratic_subproblem(
                    KinkExpansion(multipliers[1] + offset, derivative, residual)
                )
                step, step_count = jax.lax.cond(
                    state.is_corrector,
                    lambda: _compute_optimizer_step(
                        optimizer, subproblem, iterate, curvature, max_steps
                    ),
                    lambda: OptimizerResult(step, step_count),
                )
            right_change = offset + derivative * value_change
            multiplier_change = jnp.stack([-right_change, right_change])
            slack_change = (target - slacks * multiplier_change) / multipliers - slacks
            decrease_rate = jnp.maximum(-multiplier_change / multipliers, -slack_change / slacks)
            step_size = FRACTION_TO_BOUNDARY / jnp.max(
                jnp.where(self.slope_jump > 0, decrease_rate, 0),
                (0, 1, 2),
                initial=FRACTION_TO_BOUNDARY,
            )
            next_barrier = add_scaled(
                barrier,
                jnp.where(self.slope_jump > 0, step_size, 0),
                BarrierVariables(multiplier_change, slack_change),
            )
            complementarity = (next_barrier.multipliers * next_barrier.slacks).mean(0)
            mu_ratio = self._average_over_kinks(complementarity) / mu
            target = mu_ratio**3 * mu - step_size * multiplier_change * slack_change
            next_point = PrimalDual(add_scaled(iterate, step_size, step), next_barrier)
            return _PredictorCorrectorState(
                target, _StepResult(next_point, step_count), jnp.array(True)
            )

        initial = _PredictorCorrectorState(
            jnp.zeros_like(multipliers), _StepResult(point, jnp.int32(0)), jnp.array(False)
        )
        return jax.lax.fori_loop(0, 2, lambda _, state: step_toward_target(state), initial).result

    def _compute_newton_direction(
        self,
        iterate: Iterate,
        preconditioner: Preconditioner,
        model: QuadraticModel,
        residual_scale: jax.Array,
    ) -> _NewtonDirection:
        parameterization = self.parameterization
        rhs = jax.tree.map(jnp.negative, parameterization.compute_gradient(model.gradient, iterate))
        if not isinstance(parameterization, DualParameterization):
            step = solve_hessian_system(parameterization, preconditioner, model, rhs, 1e-4).step
            return _NewtonDirection(step, parameterization.compute_values(step))

        def should_stop(_step: Iterate, residual: jax.Array, _cg_steps: jax.Array) -> jax.Array:
            return jnp.all(self._average_over_kinks(residual_scale * jnp.abs(residual)) <= 0.05)

        step = parameterization.solve_newton_system(
            preconditioner, model.diagonal, rhs, should_stop
        ).step
        # Including the solve's residual preserves s + 2λw = 0, to which the gap is sensitive.
        value_change = (rhs.rkhs - 2 * parameterization.lam * step.coefficients) / model.diagonal
        return _NewtonDirection(step, value_change)

    def _build_quadratic_subproblem(self, expansion: KinkExpansion) -> Parameterization:
        by_row = KinkExpansion(*(jnp.moveaxis(array, 1, 0) for array in expansion))
        samples = build_quadratic_samples(self.parameterization.samples, by_row)
        return self.parameterization.replace(samples=samples)

    def _restrict_to_active_set(self, final: SolverState) -> InteriorPointResult:
        """The quadratic problem in which each row stays on its kink or on its linear piece."""
        iterate, barrier = final.optimizer_state
        residual = self._compute_residual(iterate)
        on_kink = (barrier.slacks / barrier.multipliers).sum(0) < self.target_scale
        expansion = KinkExpansion(
            barrier.multipliers[1], jnp.where(on_kink, 1e7 / self.target_scale, 0), residual
        )
        subproblem = self._build_quadratic_subproblem(expansion)
        curvature = build_quadratic_model(subproblem, subproblem.compute_values(iterate)).diagonal
        # Implicit differentiation reads only the preconditioner.
        newton_state = NewtonState(subproblem.build_preconditioner(curvature), *[None] * 5)  # type: ignore[arg-type]
        return InteriorPointResult(
            subproblem,
            final.replace(iterate=iterate, optimizer_state=(newton_state,)),
            self.parameterization.compute_objective(final.iterate),
        )


def _compute_optimizer_step(
    optimizer: optax.GradientTransformation,
    subproblem: Parameterization,
    initial: Iterate,
    curvature: jax.Array,
    max_steps: jax.Array,
) -> OptimizerResult:
    """The displacement from `initial` after four runs of a user's `optimizer` on `subproblem`."""

    def restart_optimizer(_: jax.Array, previous: OptimizerResult) -> OptimizerResult:
        iterate = previous.iterate
        loss_gradient = subproblem.samples.compute_loss_gradient(subproblem.compute_values(iterate))
        objective_rounding = estimate_objective_rounding(subproblem, iterate, loss_gradient)
        step_scale = jnp.ones_like(subproblem.lam)
        step_limit = jnp.minimum(max_steps - previous.step_count, 200)
        result = run_optimizer(
            optimizer, subproblem, iterate, curvature, step_scale, objective_rounding, step_limit
        )
        return OptimizerResult(result.iterate, previous.step_count + result.step_count)

    final = jax.lax.fori_loop(0, 4, restart_optimizer, OptimizerResult(initial, jnp.int32(0)))
    return OptimizerResult(add_scaled(final.iterate, -1, initial), final.step_count)
