"""Newton's method on centers for out-of-core data: one pass a step, and no storage per row.

It starts from the minimizer on a sample. The objective and its gradient are exact sums. The Hessian
is estimated from rows sampled by leverage score, with a BFGS update from the last step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.arrays import divide_or_zero, dot
from rkhs_jax._runtime.pytree import Pytree, add_scaled, select_leaves
from rkhs_jax._runtime.status import StatusCode, select_first_error
from rkhs_jax.data.sampling import sample_uniform
from rkhs_jax.linalg import products
from rkhs_jax.linalg.cholesky import Whitener, count_factors
from rkhs_jax.solvers import validation
from rkhs_jax.solvers.convergence import estimate_evaluation_error
from rkhs_jax.solvers.curvature import QuadraticModel, build_quadratic_model, has_diagonal_hessian
from rkhs_jax.solvers.newton import FORCING_TERM, solve_hessian_system
from rkhs_jax.solvers.parameterization import Gradient, Iterate, NystromParameterization
from rkhs_jax.solvers.streaming_pass import (
    KernelExpansion,
    LeverageSketch,
    LossSums,
    WeightedRows,
    create_placeholder_rows,
    sum_over_rows,
)
from rkhs_jax.solvers.termination import RUNNING, LoopResult, SolverState, TerminationCriterion

HESSIAN_ROWS_PER_CENTER = 48  # Each step then divides the error by about its square root.
SKETCH_SIZE = 8  # The number of random functions that estimate the leverage scores.


class _StreamingState(Pytree):
    solver_state: SolverState
    objective: jax.Array
    gradient: Gradient
    step_size: jax.Array  # Of the next trial step.
    hessian_rows: WeightedRows
    is_hessian_stale: jax.Array  # Whether the last step converged slowly.


class _Evaluation(NamedTuple):
    sums: LossSums
    data_status: jax.Array
    hessian_rows: WeightedRows
    factors: Whitener  # Of the Hessian on `hessian_rows`.


class _SampledModel(NamedTuple):
    parameterization: NystromParameterization
    model: QuadraticModel


class _SecantPair(NamedTuple):
    step: Iterate
    gradient_change: Gradient
    curvature: jax.Array  # Their inner product, or 0 to skip the BFGS update.


class StreamingNewtonSolver(TerminationCriterion):
    """`parameterization` holds the sample, on which distances and rounding errors are measured."""

    parameterization: NystromParameterization

    def solve(self, sample_state: SolverState) -> LoopResult:
        """Continue from `sample_state`, the final state of the fit to the sample."""
        parameterization = self.parameterization
        samples = parameterization.samples
        infinity = jnp.full_like(parameterization.lam, jnp.inf)
        is_finite = validation.is_all_finite(
            (sample_state.iterate, parameterization.compute_objective(sample_state.iterate))
        )
        iterate = select_leaves(
            is_finite, sample_state.iterate, parameterization.build_zero_iterate()
        )
        newton = sample_state.newton_state._replace(
            direction=parameterization.build_zero_iterate(), decrement=0 * parameterization.lam
        )
        sample_status = sample_state.status_code
        input_status = jnp.where(sample_status >= StatusCode.INVALID_DATA, sample_status, 0)
        solver_state = self.init_state(iterate, (newton,), input_status)
        # A pass is expensive with many outputs, which justifies more rows for the Hessian.
        pass_cost = max(count_factors(newton.preconditioner), samples.output_count / 5)
        self.hessian_row_count = int(
            HESSIAN_ROWS_PER_CENTER * parameterization.dimension * pass_cost**0.5
        )
        hessian_rows = create_placeholder_rows(samples, self.hessian_row_count)
        initial = _StreamingState(
            solver_state=solver_state,
            objective=infinity,
            gradient=Gradient(0 * iterate.coefficients, 0 * iterate.null_coefficients),
            step_size=jnp.ones_like(infinity),
            hessian_rows=hessian_rows,
            is_hessian_stale=jnp.array(True),
        )
        final = jax.lax.while_loop(
            lambda current: current.solver_state.is_running(), self._run_iteration, initial
        )
        return LoopResult(final.solver_state, final.objective)

    def _run_iteration(self, current: _StreamingState) -> _StreamingState:
        """Evaluate the trial step. Compute the next step if it is accepted, or else backtrack."""
        parameterization = self.parameterization
        lam = parameterization.lam
        state = current.solver_state
        newton = state.newton_state
        old_factors = newton.preconditioner
        assert isinstance(old_factors, Whitener)
        trial = add_scaled(state.iterate, current.step_size, newton.direction)
        model = build_quadratic_model(parameterization, parameterization.compute_values(trial))
        curvature_change = parameterization.compute_curvature_change(
            newton.curvature, model.diagonal
        )
        rebuild = current.is_hessian_stale | (curvature_change > 0.1)
        rebuild &= current.step_size > 0.2  # After repeated backtracking, a trial is uninformative.

        def evaluate_with_old_hessian() -> _Evaluation:
            function = self._to_expansion(trial.coefficients, trial.null_coefficients)
            result = sum_over_rows(self.problem, function)
            return _Evaluation(result.sums, result.data_status, current.hessian_rows, old_factors)

        evaluation = jax.lax.cond(
            rebuild,
            lambda: self._evaluate_with_new_hessian(trial, old_factors),
            evaluate_with_old_hessian,
        )
        sums = evaluation.sums
        objective = sums.loss + lam * parameterization.compute_inner_product(trial, trial)
        gradient = self._compute_gradient(sums, trial)
        objective_rounding = 4 * jnp.finfo(objective.dtype).eps * sums.magnitude
        slope = parameterization.compute_slope(gradient, newton.direction)
        sufficient_decrease = objective <= (
            current.objective - 1e-4 * current.step_size * newton.decrement + objective_rounding
        )
        is_first_pass = current.objective == jnp.inf
        accept = is_first_pass | (sufficient_decrease & (slope <= 0.9 * newton.decrement))

        secant = _SecantPair(
            gradient_change=add_scaled(gradient, -1, current.gradient),
            # After a rebuild, the secant pair would describe the old Hessian.
            curvature=jnp.where(rebuild, 0, current.step_size * (slope + newton.decrement)),
            step=add_scaled(trial, -1, state.iterate),
        )
        step = self._compute_step(gradient, trial, evaluation, secant)
        decrement = -parameterization.compute_slope(gradient, step)
        # The sample may lack the few rows on which the step is large. The decrement includes them.
        loss_decrement = decrement - 2 * lam * parameterization.compute_inner_product(step, step)
        mean_square = (
            jnp.maximum(loss_decrement, 0)
            / jnp.broadcast_to(model.diagonal, step.rkhs_values.shape).sum()
        )
        sample_distance = parameterization.samples.compute_rms(
            parameterization.compute_values(step)
        )
        distance = jnp.maximum(sample_distance, jnp.sqrt(mean_square))

        next_newton = newton._replace(
            preconditioner=evaluation.factors,
            curvature=jnp.where(rebuild, model.diagonal, newton.curvature),
            direction=step,
            distance=distance,
            decrement=decrement,
        )
        evaluation_error = estimate_evaluation_error(parameterization, self.probe, trial)
        trial_state = state.replace(iterate=trial, optimizer_state=(next_newton,))
        next_iterate = trial_state.apply_full_step()
        trial_state = self.check_termination(
            trial_state,
            model,
            objective,
            objective_rounding,
            next_iterate,
            distance,
            evaluation_error,
        ).state
        is_hessian_stale = ~rebuild & (decrement > 0.4 * newton.decrement)
        accepted = _StreamingState(
            solver_state=trial_state,
            objective=objective,
            gradient=gradient,
            step_size=jnp.ones_like(current.step_size),
            hessian_rows=evaluation.hessian_rows,
            is_hessian_stale=is_hessian_stale,
        )
        rejected = self._backtrack(current, slope, evaluation_error)

        selected = select_leaves(accept, accepted, rejected)
        data_status = evaluation.data_status
        status_code = jnp.where(data_status > 0, data_status, selected.solver_state.status_code)
        apply_last_step = accept & (data_status == 0) & self.should_apply_last_step(trial_state)
        state = selected.solver_state.replace(
            status_code=status_code,
            step_count=state.step_count + (status_code == RUNNING),
            iterate=select_leaves(apply_last_step, next_iterate, selected.solver_state.iterate),
        )
        return selected.replace(
            solver_state=state, objective=selected.objective - apply_last_step * decrement / 2
        )

    def _backtrack(
        self, current: _StreamingState, slope: jax.Array, evaluation_error: jax.Array
    ) -> _StreamingState:
        """Shorten the step by interpolating its `slope`, or terminate if it is negligible."""
        state = current.solver_state
        newton = state.newton_state
        factor = jnp.clip(
            jnp.nan_to_num(divide_or_zero(newton.decrement, newton.decrement + slope)), 0.1, 0.5
        )
        out_of_steps = state.step_count >= self.options.max_steps
        out_of_steps |= self.should_interrupt(state.error)
        final_status = jnp.where(
            state.error <= self.options.tol, StatusCode.CONVERGED, StatusCode.ROUNDING_ERROR
        )
        step_length = current.step_size * newton.distance
        min_step_length = 0.1 * self.compute_target_distance(state.iterate, evaluation_error)
        status_code = select_first_error(
            (out_of_steps, StatusCode.MAX_STEPS),
            (step_length <= min_step_length, final_status),
            (True, RUNNING),
        )
        return current.replace(
            solver_state=state.replace(status_code=status_code),
            step_size=factor * current.step_size,
        )

    def _evaluate_with_new_hessian(self, iterate: Iterate, old_factors: Whitener) -> _Evaluation:
        """A pass that also samples rows, by their leverage scores under `old_factors`."""
        parameterization = self.parameterization
        factor_count = count_factors(old_factors)
        dimension = old_factors.lower.shape[1]
        draws_per_factor = -(-SKETCH_SIZE // factor_count)
        uniform = sample_uniform(self.options.key, factor_count * dimension * draws_per_factor)
        signs = jnp.sign(uniform - 0.5).reshape(factor_count, dimension, draws_per_factor)
        draws = jax.vmap(Whitener.unwhiten)(old_factors, signs.astype(parameterization.lam.dtype))
        draws = jnp.moveaxis(draws, 0, -1).reshape(dimension, -1)
        floor = 0.1 * parameterization.pivots.is_valid.sum() / parameterization.samples.weight.sum()
        random_functions = self._to_expansion(*jnp.split(draws, [parameterization.dimension]))
        sketch = LeverageSketch(random_functions.weights, random_functions.null_coefficients, floor)
        function = self._to_expansion(iterate.coefficients, iterate.null_coefficients)
        result = sum_over_rows(self.problem, function, sketch, self.hessian_row_count)
        assert result.sample is not None
        sampled = self._build_sampled_model(result.sample, iterate)
        factors = sampled.parameterization.factorize_hessian(sampled.model.diagonal)
        return _Evaluation(result.sums, result.data_status, result.sample, factors)

    def _to_expansion(self, theta: jax.Array, null_coefficients: jax.Array) -> KernelExpansion:
        return KernelExpansion(
            self.parameterization.features.Z,
            self.parameterization.compute_weights(theta),
            dot(self.probe.to_user_basis, null_coefficients),
        )

    def _compute_gradient(self, sums: LossSums, iterate: Iterate) -> Gradient:
        """The gradient of the objective on all rows."""
        parameterization = self.parameterization
        loss_gradient = dot(parameterization.features.whitener, sums.weight_gradient)
        return Gradient(
            loss_gradient + 2 * parameterization.lam * iterate.coefficients,
            dot(self.probe.to_user_basis.T, sums.null_gradient),
        )

    def _build_sampled_model(self, rows: WeightedRows, iterate: Iterate) -> _SampledModel:
        """The same coordinates on other `rows`, and the expansion of the loss on them."""
        problem = self.problem
        dtype = self.parameterization.lam.dtype
        samples = problem.samples.replace(X=rows.X, y=rows.y, weight=rows.weight)
        sampled = self.parameterization.replace(
            samples=samples,
            null_basis=dot(
                problem.null_space.compute_basis(rows.X, dtype), self.probe.to_user_basis
            ),
            kernel_diagonal=products.compute_kernel_diagonal(problem.kernel, rows.X).astype(dtype),
            features=self.parameterization.features.replace_points(rows.X),
        )
        if samples.loss.is_quadratic:  # Its curvature does not depend on the values.
            values = sampled.build_zero_iterate().rkhs_values
        else:
            values = sampled.compute_values(
                sampled.from_features(iterate.coefficients, iterate.null_coefficients)
            )
        return _SampledModel(sampled, build_quadratic_model(sampled, values))

    def _compute_step(
        self, gradient: Gradient, iterate: Iterate, evaluation: _Evaluation, secant: _SecantPair
    ) -> Iterate:
        """−H⁻¹ `gradient`, where H is the sampled Hessian after a BFGS update with `secant`."""
        parameterization = self.parameterization
        factors = evaluation.factors
        rho = jnp.where(secant.curvature > 0, divide_or_zero(1, secant.curvature), 0)
        alpha = rho * parameterization.compute_slope(gradient, secant.step)
        rhs = add_scaled(jax.tree.map(jnp.negative, gradient), alpha, secant.gradient_change)
        if has_diagonal_hessian(parameterization.samples):
            # The solve is direct, and reads neither the curvature nor a stopping rule.
            step = parameterization.solve_newton_system(
                factors, iterate.rkhs_values, rhs, None
            ).step
        else:
            sampled, model = self._build_sampled_model(evaluation.hessian_rows, iterate)
            step = solve_hessian_system(sampled, factors, model, rhs, FORCING_TERM).step
            step = parameterization.from_features(step.coefficients, step.null_coefficients)
        correction = -alpha - rho * parameterization.compute_slope(secant.gradient_change, step)
        return add_scaled(step, correction, secant.step)
