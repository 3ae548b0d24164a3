"""The default optimizer: inexact Newton steps and a line search, as optax transformations."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from rkhs_jax._runtime.arrays import divide_or_zero
from rkhs_jax._runtime.pytree import add_scaled
from rkhs_jax.linalg.krylov import CGState, solve_conjugate_gradients
from rkhs_jax.solvers.curvature import QuadraticModel, build_quadratic_model, has_diagonal_hessian
from rkhs_jax.solvers.line_search import scale_by_line_search
from rkhs_jax.solvers.parameterization import (
    DualParameterization,
    Gradient,
    Iterate,
    Parameterization,
    Preconditioner,
)

FORCING_TERM = 0.1  # The relative error allowed in a Newton step, in the Hessian's norm.
MAX_OUTER_CG_STEPS = 150

#: `compute_target_distance(iterate, evaluation_error)`: the distance from the minimizer to stop at.
type TargetDistanceFunction = Callable[[Iterate, jax.Array], jax.Array]
#: `should_interrupt(error, cg_steps)`: whether to end a linear solve before it has converged.
type InterruptFunction = Callable[[float | jax.Array, jax.Array], bool | jax.Array]


class NewtonState(NamedTuple):
    preconditioner: Preconditioner
    curvature: jax.Array  # For which the preconditioner was built.
    direction: Iterate
    distance: jax.Array  # To the minimizer, as a root mean square of the fitted values.
    decrement: jax.Array  # Twice the predicted decrease of the objective.
    solve_error: jax.Array  # The part of `distance` that is due to the inexact linear solve.


class NewtonStep(NamedTuple):
    step: Iterate
    error: jax.Array  # An estimate of the step's error, as a root mean square of the values.


def scale_by_newton(
    parameterization: Parameterization,
    compute_target_distance: TargetDistanceFunction,
    should_interrupt: InterruptFunction,
) -> optax.GradientTransformationExtraArgs:
    """Transform the gradient into a Newton step.

    `update` takes the expansion of the loss as `model`, and the rounding error of the fitted values
    as `evaluation_error`.
    """
    samples = parameterization.samples

    def init(iterate: Iterate) -> NewtonState:
        values = parameterization.compute_values(iterate)
        curvature = build_quadratic_model(parameterization, values).diagonal
        if samples.loss.is_quadratic:
            preconditioner = parameterization.build_preconditioner(curvature)
        else:  # The first update builds it, so that its construction is compiled only once.
            shapes = jax.eval_shape(parameterization.build_preconditioner, curvature)
            preconditioner = jax.tree.map(jnp.zeros_like, shapes)
            curvature = jnp.full_like(curvature, jnp.nan)
        infinity = jnp.full_like(parameterization.lam, jnp.inf)
        direction = parameterization.build_zero_iterate()
        return NewtonState(preconditioner, curvature, direction, infinity, infinity, infinity)

    def update(
        gradient: Gradient,
        state: NewtonState,
        iterate: Iterate,
        *,
        model: QuadraticModel,
        evaluation_error: jax.Array,
        **_extra_args: object,
    ) -> tuple[Iterate, NewtonState]:
        preconditioner = state.preconditioner
        curvature = state.curvature
        if not samples.loss.is_quadratic:
            preconditioner, curvature = jax.lax.cond(
                parameterization.can_reuse_preconditioner(curvature, model.diagonal),
                lambda: (state.preconditioner, state.curvature),
                lambda: (parameterization.build_preconditioner(model.diagonal), model.diagonal),
            )
        rhs = jax.tree.map(jnp.negative, gradient)
        step, solve_error = compute_step(rhs, preconditioner, model, iterate, evaluation_error)
        distance = samples.compute_rms(parameterization.compute_values(step)) + solve_error
        decrement = parameterization.compute_slope(rhs, step)
        return step, NewtonState(preconditioner, curvature, step, distance, decrement, solve_error)

    def compute_step(
        rhs: Gradient,
        preconditioner: Preconditioner,
        model: QuadraticModel,
        iterate: Iterate,
        evaluation_error: jax.Array,
    ) -> NewtonStep:
        if not samples.loss.is_quadratic:
            return solve_hessian_system(
                parameterization, preconditioner, model, rhs, FORCING_TERM, should_interrupt
            )

        def should_stop(step: Iterate, residual: jax.Array, cg_steps: jax.Array) -> jax.Array:
            error = samples.compute_rms(residual)
            candidate = add_scaled(iterate, 1, step)
            # A solve that has started overshoots the target, so that the next one takes no step.
            margin = jnp.where(cg_steps > 0, 0.75, 1)
            solved = error <= margin * compute_target_distance(candidate, evaluation_error)
            relative_error = error / samples.compute_error_scale(
                parameterization.compute_values(candidate)
            )
            return solved | should_interrupt(relative_error, cg_steps)

        is_dual = isinstance(parameterization, DualParameterization)
        if is_dual or parameterization.lam.dtype == jnp.float64:
            step, residual = parameterization.solve_newton_system(
                preconditioner, model.diagonal, rhs, should_stop
            )
            return NewtonStep(
                step, samples.compute_rms(residual)
            )  # It bounds the error in the values.
        return solve_hessian_system(parameterization, preconditioner, model, rhs, FORCING_TERM / 10)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def solve_hessian_system(
    parameterization: Parameterization,
    preconditioner: Preconditioner,
    model: QuadraticModel,
    rhs: Gradient,
    rtol: float | jax.Array,
    should_interrupt: InterruptFunction = lambda *_: False,
    apply_hessian: Callable[[Iterate], Gradient] | None = None,
) -> NewtonStep:
    """Solve with the objective's Hessian, to the relative error `rtol` in the Hessian's norm.

    `parameterization` solves with `model.diagonal`, and conjugate gradients correct for the rest.
    Pass `apply_hessian` if the Hessian is a sum over more rows than `parameterization` holds.
    """
    samples = parameterization.samples
    curvature = model.diagonal
    is_dual = isinstance(parameterization, DualParameterization)

    def bound_relative_error(step: Iterate, residual: jax.Array) -> jax.Array:
        energy = jnp.sum(curvature * parameterization.compute_values(step) ** 2)
        energy += 2 * parameterization.lam * parameterization.compute_inner_product(step, step)
        bound = jnp.sum(
            (curvature * residual) ** 2 / (curvature + parameterization.min_penalty_curvature)
        )
        return jnp.where(bound == 0, 0, jnp.sqrt(bound / jnp.abs(energy)))

    def should_stop_inner(step: Iterate, residual: jax.Array, cg_steps: jax.Array) -> jax.Array:
        inner_rtol = jnp.where(model.is_diagonal, rtol, FORCING_TERM)
        solved = bound_relative_error(step, residual) <= inner_rtol
        return solved | should_interrupt(jnp.inf, cg_steps)

    def apply_model_hessian(step: Iterate) -> Gradient:
        gradient_change = model.apply_hessian(parameterization.compute_values(step))
        return parameterization.compute_gradient(gradient_change, step)

    def precondition(gradient: Gradient) -> Iterate:
        solution = parameterization.solve_newton_system(
            preconditioner, curvature, parameterization.center_outputs(gradient), should_stop_inner
        )
        return parameterization.center_outputs(solution.step)

    def estimate_relative_error(state: CGState) -> jax.Array:
        """From the energy that the last CG step added."""
        return jnp.sqrt(jnp.abs(divide_or_zero(state.steps * state.energy_increment, state.energy)))

    def should_stop_outer(state: CGState) -> jax.Array:
        solved = (state.steps > 0) & (estimate_relative_error(state) <= rtol)
        return solved | (state.steps >= MAX_OUTER_CG_STEPS)

    if is_dual and has_diagonal_hessian(samples):
        step, residual = parameterization.solve_newton_system(
            preconditioner, curvature, rhs, should_stop_inner
        )
        error = bound_relative_error(step, residual)
    else:
        final = solve_conjugate_gradients(
            apply_hessian or apply_model_hessian,
            precondition,
            parameterization.compute_slope,
            rhs,
            parameterization.build_zero_iterate(),
            should_stop_outer,
            is_preconditioner_exact=is_dual and model.is_diagonal,
        )
        step = final.x
        error = estimate_relative_error(final)
        if is_dual:
            bound = bound_relative_error(step, final.residual.rkhs / curvature)
            error = jnp.where(model.is_diagonal, bound, error)
    return NewtonStep(step, error * samples.compute_rms(parameterization.compute_values(step)))


def build_default_optimizer(
    parameterization: Parameterization,
    compute_target_distance: TargetDistanceFunction,
    should_interrupt: InterruptFunction,
) -> optax.GradientTransformationExtraArgs:
    """Newton steps, followed by a line search unless the loss is quadratic."""
    newton = scale_by_newton(parameterization, compute_target_distance, should_interrupt)
    if parameterization.samples.loss.is_quadratic:
        return optax.chain(newton)
    return optax.chain(newton, scale_by_line_search(parameterization))
