"""The iterative solvers' entry point, and the Newton loop, which compiles to one program."""

import jax
import jax.numpy as jnp
import optax

from rkhs_jax._runtime.arrays import dot
from rkhs_jax._runtime.pytree import Pytree, add_scaled, select_leaves
from rkhs_jax._runtime.status import StatusCode, select_first_error
from rkhs_jax.solvers import validation
from rkhs_jax.solvers.config import SolverConfig
from rkhs_jax.solvers.convergence import (
    estimate_evaluation_error,
    estimate_objective_rounding,
    is_float32_insufficient,
)
from rkhs_jax.solvers.curvature import QuadraticModel, build_quadratic_model, update_damping
from rkhs_jax.solvers.initialization import (
    RoundingProbe,
    build_parameterization,
    initialize_from_warm_start,
)
from rkhs_jax.solvers.interior_point import InteriorPointSolver
from rkhs_jax.solvers.newton import build_default_optimizer
from rkhs_jax.solvers.optax_solver import run_optimizer
from rkhs_jax.solvers.options import SolverOptions
from rkhs_jax.solvers.parameterization import (
    DualParameterization,
    Gradient,
    Iterate,
    Parameterization,
    Preconditioner,
)
from rkhs_jax.solvers.problem import Problem
from rkhs_jax.solvers.streaming_newton import StreamingNewtonSolver
from rkhs_jax.solvers.termination import LoopResult, SolverState, TerminationCriterion


class Minimum(Pytree):
    """The final state of a solver, with the factors that implicit differentiation reuses."""

    parameterization: Parameterization
    probe: RoundingProbe
    state: SolverState
    objective: jax.Array
    target_error: jax.Array

    @property
    def preconditioner(self) -> Preconditioner:
        return self.state.newton_state.preconditioner


def minimize_objective(problem: Problem, config: SolverConfig, options: SolverOptions) -> Minimum:
    """Validate the inputs, then run the interior-point, Newton or streaming Newton solver."""
    # Under `jit` the weights are often constants, and XLA takes seconds to fold sums over them.
    weight = jax.lax.optimization_barrier(problem.samples.weight)
    problem = problem.restore_stream_dtypes()
    problem = problem.replace(samples=problem.samples.replace(weight=weight))
    parameterization, probe = build_parameterization(problem, config, options.key)
    input_status = validation.check_inputs(
        problem, (parameterization.kernel_diagonal, parameterization.null_basis, probe.kernel_rows)
    )
    if problem.samples.loss.is_piecewise_linear:
        if config.differentiated and problem.lam.dtype != jnp.float64:
            input_status = select_first_error(
                (input_status > 0, input_status), (True, StatusCode.ROUNDING_ERROR)
            )
        solver = InteriorPointSolver(problem, parameterization, probe, config, options)
        result = solver.solve(input_status)
        return Minimum(
            result.parameterization, probe, result.state, result.objective, options.target_error
        )
    if config.has_float64_fallback:
        needs_float64 = is_float32_insufficient(parameterization, probe, config.differentiated)
        input_status = select_first_error(
            (input_status > 0, input_status), (needs_float64, StatusCode.ROUNDING_ERROR)
        )

    def run_newton(options: SolverOptions) -> SolverState:
        return _NewtonSolver(problem, parameterization, probe, config, options).solve(input_status)

    def solve() -> LoopResult:
        if problem.stream is None:
            state = run_newton(options)
            return LoopResult(state, parameterization.compute_objective(state.iterate))
        # The minimizer on the sample is only an initial iterate, and a warm start is a better one.
        max_steps = jnp.int32(15 if options.warm_start is None else 0)
        sample_options = options.replace(
            target_error=jnp.full_like(options.target_error, 0.05),
            max_steps=max_steps,
            progress_handle=None,
        )
        sample_state = run_newton(sample_options)
        solver = StreamingNewtonSolver(problem, parameterization, probe, config, options)
        return solver.solve(sample_state)

    def skip_solve() -> LoopResult:
        state, objective = jax.tree.map(jnp.zeros_like, jax.eval_shape(solve))
        return LoopResult(state.replace(status_code=input_status), objective)

    if config.has_float64_fallback:
        state, objective = jax.lax.cond(input_status > 0, skip_solve, solve)
    else:
        state, objective = solve()
    return Minimum(parameterization, probe, state, objective, options.target_error)


class _NewtonSolver(TerminationCriterion):
    """Each iteration computes a Newton step, tests its length, and then terminates or steps."""

    def solve(self, input_status: jax.Array) -> SolverState:
        parameterization = self.parameterization
        config = self.config
        self.default_optimizer = build_default_optimizer(
            parameterization, self.compute_target_distance, self.should_interrupt
        )
        iterate = parameterization.build_zero_iterate()
        linearization_point = None
        if self.options.warm_start is not None:
            iterate, linearization_point = initialize_from_warm_start(
                parameterization, self.options.warm_start, self.problem.mesh
            )
        if self.is_quadratic or config.optimizer:
            linearization_point = None
        optimizer_state = self.default_optimizer.init(iterate)  # type: ignore[arg-type]
        initial = self.init_state(iterate, optimizer_state, input_status).replace(
            linearization_point=linearization_point,
            damping=None if self.is_quadratic else jnp.zeros_like(iterate.rkhs_values),
        )
        final = jax.lax.while_loop(lambda state: state.is_running(), self._run_iteration, initial)
        is_dual = isinstance(parameterization, DualParameterization)
        if config.optimizer and config.differentiated and is_dual:
            code = final.status_code
            stopped_early = (code == StatusCode.MAX_STEPS) | (code == StatusCode.STALLED)
            corrected = self._correct_ill_conditioned_weights(final)
            return final.replace(iterate=select_leaves(stopped_early, corrected, final.iterate))
        return final

    def _correct_ill_conditioned_weights(self, state: SolverState) -> Iterate:
        """The last iterate, plus the component of the Newton step that barely changes the values.

        A user's optimizer leaves arbitrary weights in the directions where K is nearly singular,
        and derivatives in the points depend on them.
        """
        parameterization = self.parameterization
        values = parameterization.compute_values(state.iterate)
        curvature = 100 * build_quadratic_model(parameterization, values).diagonal
        step = state.newton_state.direction.coefficients
        rhs = Gradient(2 * parameterization.lam * step, dot(parameterization.null_basis.T, step))
        correction = parameterization.solve_newton_system(
            parameterization.build_preconditioner(curvature),
            curvature,
            rhs,
            lambda _step, _residual, cg_steps: cg_steps >= 2,
        )
        return add_scaled(state.iterate, 1, correction.step)

    def _run_iteration(self, state: SolverState) -> SolverState:
        parameterization = self.parameterization
        samples = parameterization.samples
        iterate = state.iterate
        values = parameterization.compute_values(iterate)
        uses_own_values = state.linearization_point is None
        linearization_point = (
            values if state.linearization_point is None else state.linearization_point
        )
        model = build_quadratic_model(parameterization, linearization_point, state.damping)
        loss_gradient = model.gradient + (
            0 if uses_own_values else model.apply_hessian(values - linearization_point)
        )
        objective_rounding = estimate_objective_rounding(parameterization, iterate, model.gradient)
        evaluation_error = estimate_evaluation_error(parameterization, self.probe, iterate)
        step, optimizer_state = self.default_optimizer.update(
            parameterization.compute_gradient(loss_gradient, iterate),
            state.optimizer_state,
            iterate,  # type: ignore[arg-type]
            model=model,
            evaluation_error=evaluation_error,
            objective_rounding=objective_rounding,
        )
        state = state.replace(optimizer_state=optimizer_state)
        next_iterate: Iterate = optax.apply_updates(iterate, step)  # type: ignore[arg-type, assignment]
        step_size = 1.0 if self.is_quadratic else state.line_search_state.step_size

        distance = state.newton_state.distance + samples.compute_rms(values - linearization_point)
        objective = parameterization.compute_objective(iterate)
        min_decrease = objective_rounding
        if not self.is_quadratic:
            min_decrease = jnp.where(state.line_search_state.at_kink, jnp.inf, objective_rounding)
        state, reached_target = self.check_termination(
            state, model, objective, min_decrease, next_iterate, distance, evaluation_error
        )
        running = state.is_running()
        state = state.replace(
            step_count=state.step_count + (running & (self.config.optimizer is None))
        )
        if self.config.optimizer is not None:
            user_state = self._run_user_optimizer(
                self.config.optimizer, state, model, step_size, objective_rounding
            )
            next_iterate = user_state.iterate
            state = user_state.replace(iterate=iterate)
        if isinstance(parameterization, DualParameterization):
            # Recompute the values, so that the next step includes their rounding error.
            rkhs_values = jax.lax.cond(
                running,
                lambda: parameterization.compute_rkhs_values(next_iterate.coefficients),
                lambda: next_iterate.rkhs_values,
            )
            next_iterate = next_iterate.replace(rkhs_values=rkhs_values)
        final_iterate = select_leaves(
            self.should_apply_last_step(state), state.apply_full_step(), iterate
        )
        iterate = select_leaves(running, next_iterate, final_iterate)
        if state.damping is not None:
            step_values = parameterization.compute_values(state.newton_state.direction)
            damping = update_damping(samples, values, model, state.damping, step_values, step_size)
            reset_damping = reached_target | (state.stalled_steps >= 2)
            state = state.replace(damping=jnp.where(reset_damping, 0, damping))
        if uses_own_values:
            return state.replace(iterate=iterate)
        return state.replace(
            iterate=iterate, linearization_point=parameterization.compute_values(iterate)
        )

    def _run_user_optimizer(
        self,
        optimizer: optax.GradientTransformation,
        state: SolverState,
        model: QuadraticModel,
        step_size: float | jax.Array,
        objective_rounding: jax.Array,
    ) -> SolverState:
        """Update the iterate with `optimizer`. The Newton step only scales its coordinates."""
        max_steps = jnp.minimum(
            32 + state.step_count // 8, self.options.max_steps - state.step_count
        )
        step_scale = jnp.where(
            state.stalled_steps == 0, jnp.minimum(2 * state.step_scale, 1), state.step_scale / 4
        )
        result = run_optimizer(
            optimizer,
            self.parameterization,
            state.iterate,
            model.diagonal,
            step_scale * jnp.clip(step_size, 1e-12, 1),
            objective_rounding,
            jnp.where(state.is_running(), max_steps, 0),
        )
        return state.replace(
            iterate=result.iterate,
            step_scale=step_scale,
            step_count=state.step_count + result.step_count,
        )
