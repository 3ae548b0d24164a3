"""Derivatives of the minimizer, from its optimality condition.

The unknowns u = (coordinates, null-space coefficients) satisfy G(problem, u) = 0, so
u̇ = −(∂G/∂u)⁻¹ Ġ: one more solve with the fit's preconditioner, for any number of solver steps.
Pivots, whiteners and preconditioners only select coordinates, and carry no derivative.
"""

import dataclasses
from typing import NamedTuple, override

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.arrays import divide_or_zero, dot
from rkhs_jax._runtime.derivatives import Pushforward, call_with_jvp_rule, detach
from rkhs_jax._runtime.pytree import add_scaled
from rkhs_jax.linalg import products
from rkhs_jax.solvers.config import SolverConfig
from rkhs_jax.solvers.convergence import estimate_evaluation_error
from rkhs_jax.solvers.curvature import QuadraticModel, build_quadratic_model, has_diagonal_hessian
from rkhs_jax.solvers.interior_point import QuadraticKinkLoss, build_quadratic_samples
from rkhs_jax.solvers.loop import Minimum, minimize_objective
from rkhs_jax.solvers.newton import NewtonStep, solve_hessian_system
from rkhs_jax.solvers.options import SolverOptions
from rkhs_jax.solvers.parameterization import (
    DualParameterization,
    Gradient,
    Iterate,
    NystromParameterization,
)
from rkhs_jax.solvers.problem import Problem
from rkhs_jax.solvers.streaming_pass import KernelExpansion, sum_over_rows


class Unknowns(NamedTuple):
    coefficients: jax.Array
    null_coefficients: jax.Array


class ImplicitSolution(NamedTuple):
    unknowns: Unknowns
    objective: jax.Array


class FittedValues(NamedTuple):
    values: jax.Array
    status_code: jax.Array


class _Evaluation(NamedTuple):
    """A function at the data."""

    values: jax.Array
    rkhs_values: jax.Array
    null_basis: jax.Array  # The user's.


class _Optimality(NamedTuple):
    residual: Gradient  # G(problem, u).
    objective: jax.Array


def minimize_for_derivatives(
    problem: Problem, config: SolverConfig, options: SolverOptions
) -> Minimum:
    """Minimize to a smaller error, which derivatives magnify. With direct solves this is cheap."""
    is_direct = (config.dense or problem.center_count) and not config.optimizer
    max_error = 1e-7 if is_direct and problem.lam.dtype == jnp.float64 else 1
    options = options.replace(target_error=jnp.minimum(options.target_error / 4, max_error))
    return minimize_objective(problem, dataclasses.replace(config, differentiated=True), options)


def compute_fitted_values(
    problem: Problem, config: SolverConfig, options: SolverOptions
) -> FittedValues:
    """The minimizer's values at the data, differentiable in `problem`."""
    minimum = minimize_for_derivatives(detach(problem), config, options)
    u = attach_implicit_derivative(problem, minimum).unknowns
    evaluation = _evaluate_at_data(problem, _to_expansion(problem, minimum, u))
    return FittedValues(evaluation.values, minimum.state.status_code)


def attach_implicit_derivative(problem: Problem, minimum: Minimum) -> ImplicitSolution:
    """The minimizer and its objective, differentiable in `problem` to any order."""

    def get_primal(_: Problem, minimum: Minimum) -> ImplicitSolution:
        iterate = minimum.state.iterate
        u = Unknowns(iterate.coefficients, iterate.null_coefficients)
        return ImplicitSolution(u, minimum.objective)

    def jvp_rule(
        pushforward: Pushforward, problem: Problem, minimum: Minimum
    ) -> tuple[ImplicitSolution, ImplicitSolution]:
        primal = attach_implicit_derivative(problem, minimum)
        u = primal.unknowns
        inert_weights: float | jax.Array = 0
        if isinstance(minimum.parameterization, DualParameterization):
            # Higher derivatives may change the null space of K, so they omit this component.
            inert_weights = call_with_jvp_rule(
                lambda _, weights: weights, _zero_jvp_rule, problem, _compute_inert_weights(minimum)
            )
        _, tangent = pushforward(
            lambda problem, _: _compute_optimality(problem, minimum, u, inert_weights)
        )
        # One array, as `custom_linear_solve` cannot differentiate a tree of which part is constant.
        dimension = len(u.coefficients)
        detached = detach(problem)

        def unstack(stacked: jax.Array) -> Unknowns:
            return Unknowns(stacked[:dimension], stacked[dimension:])

        def apply_jacobian(du: jax.Array) -> jax.Array:
            _, product = jax.jvp(
                lambda u: _compute_optimality(problem, minimum, u).residual, (u,), (unstack(du),)
            )
            return jnp.concatenate(product)

        def solve(rhs: jax.Array, *, transposed: bool) -> jax.Array:
            return jnp.concatenate(
                _solve_jacobian_system(detached, minimum, Gradient(*unstack(rhs)), transposed)
            )

        du = jax.lax.custom_linear_solve(
            apply_jacobian,
            -jnp.concatenate(tangent.residual),
            solve=lambda _, rhs: solve(rhs, transposed=False),
            transpose_solve=lambda _, rhs: solve(rhs, transposed=True),
        )
        return primal, ImplicitSolution(unstack(du), tangent.objective)

    solved = minimum.parameterization.samples
    needs_model = isinstance(solved.loss, QuadraticKinkLoss)
    if needs_model and not isinstance(problem.samples.loss, QuadraticKinkLoss):
        samples = build_quadratic_samples(problem.samples, solved.y.expansion)
        problem = problem.replace(samples=samples)
    return call_with_jvp_rule(get_primal, jvp_rule, problem.restore_stream_dtypes(), minimum)


def _to_expansion(problem: Problem, minimum: Minimum, u: Unknowns) -> KernelExpansion:
    X = problem.samples.X
    parameterization = minimum.parameterization
    beta = dot(minimum.probe.to_user_basis, u.null_coefficients)
    if not isinstance(parameterization, NystromParameterization):
        return KernelExpansion(X, u.coefficients, beta)
    candidates = X if problem.centers is None else problem.centers
    Z = candidates[parameterization.pivots.index]
    return KernelExpansion(Z, parameterization.compute_weights(u.coefficients), beta)


def _evaluate_at_data(problem: Problem, function: KernelExpansion) -> _Evaluation:
    X = problem.samples.X
    B = problem.null_space.compute_basis(X, problem.lam.dtype)
    rkhs_values = products.multiply_kernel(
        problem.kernel, X, function.centers, function.weights, problem.mesh
    )
    return _Evaluation(rkhs_values + dot(B, function.null_coefficients), rkhs_values, B)


def _zero_jvp_rule(
    _pushforward: Pushforward, _problem: Problem, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    return jnp.zeros_like(weights), jnp.zeros_like(weights)


class _ProjectionState(NamedTuple):
    range_component: Iterate  # The part of the weights in the range of K.
    residual_norm: jax.Array
    previous_norm: jax.Array


def _compute_inert_weights(minimum: Minimum) -> jax.Array:
    """The weights' component in the null space of K, if K has low rank and λ is negligible.

    It grows as 1/λ, and its rounding error would exceed the small derivative in λ. In all other
    cases the result is 0.
    """
    parameterization = minimum.parameterization
    assert isinstance(parameterization, DualParameterization)
    iterate = minimum.state.iterate
    rms = parameterization.samples.compute_rms
    values = parameterization.compute_values(iterate)
    curvature = build_quadratic_model(parameterization, values).diagonal
    tolerance = 3 * estimate_evaluation_error(parameterization, minimum.probe, iterate)

    def refine_projection(state: _ProjectionState) -> _ProjectionState:
        def should_stop(_step: Iterate, residual: jax.Array, cg_steps: jax.Array) -> jax.Array:
            return (rms(residual) <= 1e-3 * state.residual_norm) | (cg_steps >= 8)

        rhs = Gradient(
            iterate.rkhs_values - state.range_component.rkhs_values,
            jnp.zeros_like(iterate.null_coefficients),
        )
        solution = parameterization.solve_scaled_system(
            minimum.preconditioner, curvature, rhs, should_stop
        )
        component = add_scaled(state.range_component, 1, solution.step)
        residual_norm = rms(iterate.rkhs_values - component.rkhs_values)
        return _ProjectionState(component, residual_norm, state.residual_norm)

    # Iterative solves are expensive, so test only if the preconditioner found K rank-deficient.
    should_test: bool | jax.Array = True
    if not parameterization.dense:
        assert parameterization.pivots is not None
        should_test = ~parameterization.pivots.is_valid.all()

    def should_continue(state: _ProjectionState) -> jax.Array:
        return (
            should_test
            & (tolerance < state.residual_norm)
            & (state.residual_norm < 0.1 * state.previous_norm)
        )

    initial = _ProjectionState(
        parameterization.build_zero_iterate(),
        rms(iterate.rkhs_values),
        jnp.full_like(tolerance, jnp.inf),
    )
    final = jax.lax.while_loop(should_continue, refine_projection, initial)
    is_low_rank = final.residual_norm <= tolerance
    return jnp.where(is_low_rank, iterate.coefficients - final.range_component.coefficients, 0)


def _compute_optimality(
    problem: Problem, minimum: Minimum, u: Unknowns, inert_weights: float | jax.Array = 0
) -> _Optimality:
    """G(problem, u) as in `Parameterization.compute_gradient`, and the objective, from `problem`.

    A change in λ does not act on `inert_weights`.
    """
    samples = problem.samples
    lam = problem.lam
    parameterization = minimum.parameterization
    to_user_basis = minimum.probe.to_user_basis
    function = _to_expansion(problem, minimum, u)
    Z = function.centers
    w = function.weights
    if problem.stream is None:
        values, rkhs_values, B = _evaluate_at_data(problem, function)
        loss = samples.compute_losses(values).sum()
        loss_gradient = samples.compute_loss_gradient(values)
        if isinstance(parameterization, DualParameterization):
            fixed_lam = parameterization.lam
            penalty_gradient = 2 * (fixed_lam * w + (lam - fixed_lam) * (w - inert_weights))
            constraint = dot(to_user_basis.T, dot(B.T, penalty_gradient)) / (2 * fixed_lam)
            residual = Gradient(loss_gradient + penalty_gradient, constraint)
            return _Optimality(residual, loss + lam * jnp.sum(w * rkhs_values))
        weight_gradient = products.multiply_kernel_transposed(
            problem.kernel, samples.X, Z, loss_gradient, problem.mesh
        )
        null_gradient = dot(B.T, loss_gradient)
    else:
        sums = sum_over_rows(problem, function).sums
        loss = sums.loss
        weight_gradient = sums.weight_gradient
        null_gradient = sums.null_gradient
    assert isinstance(parameterization, NystromParameterization)
    center_values = products.multiply_kernel(problem.kernel, Z, Z, w)
    residual = Gradient(
        dot(parameterization.features.whitener, weight_gradient + 2 * lam * center_values),
        dot(to_user_basis.T, null_gradient),
    )
    return _Optimality(residual, loss + lam * jnp.sum(w * center_values))


class _RefinementState(NamedTuple):
    x: Iterate
    error: jax.Array
    previous_error: jax.Array
    step_count: jax.Array


def _solve_jacobian_system(
    problem: Problem, minimum: Minimum, rhs: Gradient, transposed: bool
) -> Unknowns:
    """Solve with ∂G/∂u or its transpose. The result is NaN if it may be inaccurate.

    Iterative refinement recomputes each residual, so the next correction measures rounding error.
    """
    parameterization = minimum.parameterization
    jacobian: _Jacobian
    if problem.stream is not None:
        jacobian = _StreamingJacobian(problem, minimum)
    elif transposed and isinstance(parameterization, DualParameterization):
        jacobian = _TransposedDualJacobian(problem, minimum)
    else:  # In the Nyström parameterization the Jacobian is a Hessian, and so is symmetric.
        jacobian = _Jacobian(problem, minimum)

    def refine_solution(state: _RefinementState) -> _RefinementState:
        residual = jax.lax.cond(
            state.step_count == 0, lambda: rhs, lambda: add_scaled(rhs, -1, jacobian.apply(state.x))
        )
        centered = parameterization.center_outputs(residual)
        correction = jacobian.compute_correction(centered, state.x)
        x = add_scaled(state.x, 1, correction.step)
        # Only the penalty has curvature along a common shift of all outputs.
        shift = (residual.rkhs - centered.rkhs) / (2 * parameterization.lam)
        x = x.replace(coefficients=x.coefficients + shift)
        absolute_error = jacobian.compute_norm(correction.step) + correction.error
        error = jnp.where(absolute_error == 0, 0, absolute_error / jacobian.compute_norm(x))
        return _RefinementState(x, error, state.error, state.step_count + 1)

    def should_continue(state: _RefinementState) -> jax.Array:
        return (state.step_count == 0) | (
            (state.error > jacobian.rtol) & (state.error < 0.7 * state.previous_error)
        )

    infinity = jnp.full_like(parameterization.lam, jnp.inf)
    zero = parameterization.build_zero_iterate()
    initial = _RefinementState(zero, infinity, infinity, jnp.int32(0))
    final = jax.lax.while_loop(should_continue, refine_solution, initial)
    is_accurate = final.error * jacobian.cancellation <= 5e-3
    is_accurate &= _is_rounding_error_small(problem, minimum, jacobian.model)
    nan_mask = jnp.where(is_accurate, 1, jnp.nan)
    return Unknowns(nan_mask * final.x.coefficients, nan_mask * final.x.null_coefficients)


class _Jacobian:
    """∂G/∂u at the minimizer, as an operator from an `Iterate` to a `Gradient`."""

    def __init__(self, problem: Problem, minimum: Minimum) -> None:
        parameterization = minimum.parameterization
        samples = parameterization.samples
        iterate = minimum.state.iterate
        self.problem = problem
        self.minimum = minimum
        self.parameterization = parameterization
        self.preconditioner = minimum.preconditioner
        values = parameterization.compute_values(iterate)
        self.model = build_quadratic_model(parameterization, values)
        # At fixed weights, a change of kernel changes f by about ‖f‖. The solve cancels most of it.
        squared_change = jnp.abs(parameterization.compute_inner_product(iterate, iterate))
        squared_change *= samples.compute_mean(parameterization.kernel_diagonal[:, None])
        scale = 30 * jnp.sqrt(samples.output_count) * samples.compute_error_scale(values)
        self.cancellation = jnp.maximum(divide_or_zero(jnp.sqrt(squared_change), scale), 1)
        # A small derivative magnifies the solve's error. With a dense factor, accuracy is cheap.
        max_rtol = 1e-3
        if isinstance(parameterization, DualParameterization) and parameterization.dense:
            max_rtol = 1e-6 if parameterization.lam.dtype == jnp.float64 else 1e-4
        self.rtol = jnp.minimum(10 * minimum.target_error, max_rtol) / self.cancellation**2

    def apply(self, x: Iterate) -> Gradient:
        parameterization = self.parameterization
        x = x.replace(rkhs_values=parameterization.compute_rkhs_values(x.coefficients))
        gradient_change = self.model.apply_hessian(parameterization.compute_values(x))
        return parameterization.compute_gradient(gradient_change, x)

    def compute_norm(self, x: Iterate) -> jax.Array:
        return self.parameterization.samples.compute_rms(self.parameterization.compute_values(x))

    def compute_correction(self, residual: Gradient, x: Iterate) -> NewtonStep:
        """A correction to `x`, with an estimate of its error in the norm `compute_norm`."""
        # Corrections after the first mainly measure the error.
        rtol = jnp.where(self.compute_norm(x) == 0, 1e-4, 0.03)
        return solve_hessian_system(
            self.parameterization,
            self.preconditioner,
            self.model,
            residual,
            rtol,
            # With a stream, `parameterization` holds only a sample of the rows.
            apply_hessian=None if self.problem.stream is None else self.apply,
        )


class _StreamingJacobian(_Jacobian):
    """Each product is a pass over the stream."""

    @override
    def apply(self, x: Iterate) -> Gradient:
        iterate = self.minimum.state.iterate
        _, product = jax.jvp(
            lambda u: _compute_optimality(self.problem, self.minimum, u).residual,
            (Unknowns(iterate.coefficients, iterate.null_coefficients),),
            (Unknowns(x.coefficients, x.null_coefficients),),
        )
        return product


class _TransposedDualJacobian(_Jacobian):
    """The transpose of ∂G/∂u = [[DK + 2λ, DB], [Bᵀ, 0]], where D is the Hessian of the loss."""

    parameterization: DualParameterization

    @override
    def apply(self, x: Iterate) -> Gradient:
        parameterization = self.parameterization
        B = parameterization.null_basis
        Dx = self.model.apply_hessian(x.coefficients)
        return Gradient(
            parameterization.compute_rkhs_values(Dx)
            + 2 * parameterization.lam * x.coefficients
            + dot(B, x.null_coefficients),
            dot(B.T, Dx),
        )

    @override
    def compute_norm(self, x: Iterate) -> jax.Array:
        """The null-space component has a small weight, as few derivatives depend on it."""
        parameterization = self.parameterization
        rms = parameterization.samples.compute_rms
        scaled = 2 * parameterization.lam * x.coefficients
        combined = scaled + dot(parameterization.null_basis, x.null_coefficients)
        return jnp.hypot(rms(combined), 0.01 * rms(scaled))

    @override
    def compute_correction(self, residual: Gradient, x: Iterate) -> NewtonStep:
        parameterization = self.parameterization
        model = self.model
        rms = parameterization.samples.compute_rms

        def unscale(v: Iterate) -> Iterate:  # For a diagonal D, the system is symmetric in v = Dx.
            return v.replace(coefficients=v.coefficients / model.diagonal)

        def should_stop(v: Iterate, cg_residual: jax.Array, cg_steps: jax.Array) -> jax.Array:
            rtol = jnp.where(cg_steps > 0, 0.5, 1) * self.rtol
            tolerance = rtol * self.compute_norm(add_scaled(x, 1, unscale(v)))
            refinement_tolerance = jnp.where(
                self.compute_norm(x) == 0, 0, 0.3 * self.compute_norm(unscale(v))
            )
            return rms(cg_residual) <= jnp.maximum(tolerance, refinement_tolerance)

        v, cg_residual = parameterization.solve_scaled_system(
            self.preconditioner, model.diagonal, residual, should_stop
        )
        z = unscale(v)
        if not has_diagonal_hessian(parameterization.samples):
            # A Hessian solve removes the residual (K s, Bᵀs) of the diagonal approximation.
            s = parameterization.center_outputs(
                v.coefficients - model.apply_hessian(z.coefficients)
            )
            rhs = Gradient(jnp.where(model.is_diagonal, 0, s), 0 * z.null_coefficients)
            p = solve_hessian_system(parameterization, self.preconditioner, model, rhs, 1e-4).step
            correction = Iterate(
                parameterization.compute_values(p),
                -2 * parameterization.lam * p.null_coefficients,
                p.rkhs_values,
            )
            z = add_scaled(z, 1, correction)
        return NewtonStep(parameterization.center_outputs(z), rms(cg_residual))


def _is_rounding_error_small(
    problem: Problem, minimum: Minimum, model: QuadraticModel
) -> jax.Array:
    """Test the rounding error of the minimizer and the right-hand side, which no residual shows."""
    parameterization = minimum.parameterization
    samples = parameterization.samples
    probe = minimum.probe
    iterate = minimum.state.iterate
    evaluation_error = estimate_evaluation_error(parameterization, probe, iterate)
    is_small = evaluation_error <= 5e-4 * samples.compute_error_scale(
        parameterization.compute_values(iterate)
    )
    if not isinstance(parameterization, NystromParameterization):
        return is_small
    # Propagate noise of the size of K's rounding error through the whitener and inverse Hessian.
    indices = jnp.arange(1, parameterization.dimension + 1, dtype=parameterization.lam.dtype)
    signs = jnp.sign(jnp.sin(indices**2))
    noise = dot(parameterization.features.whitener, signs[:, None] + 0 * iterate.coefficients)
    response = parameterization.solve_newton_system(
        minimum.preconditioner, model.diagonal, Gradient(noise, 0 * iterate.null_coefficients), None
    ).step
    scale = probe.entry_error * samples.compute_mean(model.diagonal)
    scale *= jnp.sqrt(probe.estimate_mean(probe.kernel_rows**2))
    if problem.stream is not None:  # Rounding errors add in quadrature, unlike the sample weights.
        scale *= jnp.sqrt(len(samples.X) / problem.stream.rows)
    return is_small & (scale * jnp.linalg.norm(response.rkhs_values) <= 1e-4)
