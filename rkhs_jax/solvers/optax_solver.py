"""A user's optax optimizer, run with restarts in coordinates that whiten the Hessian."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from rkhs_jax._runtime.arrays import divide_or_zero, has_tracer
from rkhs_jax._runtime.pytree import add_scaled, select_leaves
from rkhs_jax.linalg.cholesky import Whitener, apply_per_column
from rkhs_jax.solvers.parameterization import Iterate, Parameterization

GRADIENT_RTOL = 0.03  # A run ends when the gradient's norm has decreased by this factor.


class OptimizerResult(NamedTuple):
    iterate: Iterate
    step_count: jax.Array


class _Displacement(NamedTuple):
    theta: jax.Array  # In the coordinates of the whitened features.
    step: Iterate


class _LoopState(NamedTuple):
    u: jax.Array
    optimizer_state: optax.OptState
    value: jax.Array
    gradient: jax.Array
    best_u: jax.Array
    best_value: jax.Array
    step_count: jax.Array


@functools.lru_cache(maxsize=16)
def closes_over_tracers(optimizer: optax.GradientTransformation) -> bool:
    """Whether `optimizer` closes over a traced value, such as a learning rate under `vmap`."""
    wrapped = optax.with_extra_args_support(optimizer)

    def take_step(u: jax.Array) -> tuple[optax.Updates, optax.OptState]:
        return wrapped.update(u, wrapped.init(u), u, value=u.sum(), grad=u, value_fn=jnp.sum)

    return has_tracer(jax.make_jaxpr(take_step)(jax.ShapeDtypeStruct((2, 1), jnp.float32)).consts)


def run_optimizer(
    optimizer: optax.GradientTransformation,
    parameterization: Parameterization,
    initial: Iterate,
    curvature: jax.Array,
    step_scale: jax.Array,
    objective_rounding: jax.Array,
    max_steps: jax.Array,
) -> OptimizerResult:
    """Run `optimizer` from a new state for up to `max_steps` steps, and return the best iterate.

    The optimizer gets exact gradients in coordinates u where the Hessian is near the identity, and
    where `step_scale` times the Newton step has length 1. Any usual learning rate then works.
    """
    samples = parameterization.samples
    factors = parameterization.factorize_hessian(curvature)
    initial_theta = parameterization.to_features(initial)
    values = parameterization.compute_values(initial)
    initial_terms = samples.compute_losses(values)

    def compute_displacement(u: jax.Array) -> _Displacement:
        stacked = parameterization.center_outputs(apply_per_column(Whitener.unwhiten, factors, u))
        theta, null_coefficients = jnp.split(stacked, [len(initial_theta)])
        return _Displacement(theta, parameterization.from_features(theta, null_coefficients))

    def compute_objective_change(u: jax.Array) -> jax.Array:
        theta, step = compute_displacement(u)
        term_changes = (
            samples.compute_losses(values + parameterization.compute_values(step)) - initial_terms
        )
        loss_change = term_changes.sum()
        return loss_change + parameterization.lam * jnp.sum(theta * (2 * initial_theta + theta))

    dimension = len(initial_theta) + len(initial.null_coefficients)
    origin = jnp.zeros((dimension, values.shape[1]), values.dtype)
    initial_gradient = jax.grad(compute_objective_change)(origin)
    length_scale = step_scale * jnp.sqrt(jnp.sum(initial_gradient**2))
    value_scale = divide_or_zero(step_scale, length_scale**2)

    def compute_scaled_objective(u: jax.Array) -> jax.Array:
        return value_scale * compute_objective_change(length_scale * u)

    def take_step(state: _LoopState) -> _LoopState:
        update, optimizer_state = wrapped.update(
            state.gradient,
            state.optimizer_state,
            state.u,
            value=state.value,
            grad=state.gradient,
            value_fn=compute_scaled_objective,
        )
        u = optax.apply_updates(state.u, update)
        assert isinstance(u, jax.Array)
        value, gradient = jax.value_and_grad(compute_scaled_objective)(u)
        improved = value <= state.best_value + value_scale * objective_rounding
        best_u, best_value = select_leaves(improved, (u, value), (state.best_u, state.best_value))
        return _LoopState(
            u, optimizer_state, value, gradient, best_u, best_value, state.step_count + 1
        )

    def should_continue(state: _LoopState) -> jax.Array:
        above_tolerance = jnp.sum(state.gradient**2) > GRADIENT_RTOL**2
        return (state.step_count < max_steps) & (
            (state.step_count == 0) | (above_tolerance & jnp.isfinite(state.value))
        )

    wrapped = optax.with_extra_args_support(optimizer)
    zero = jnp.zeros_like(length_scale)
    initial_state = _LoopState(
        u=origin,
        optimizer_state=wrapped.init(origin),
        value=zero,
        gradient=value_scale * length_scale * initial_gradient,
        best_u=origin,
        best_value=zero,
        step_count=jnp.int32(0),
    )
    final = jax.lax.while_loop(should_continue, take_step, initial_state)
    step = compute_displacement(length_scale * final.best_u).step
    return OptimizerResult(add_scaled(initial, 1, step), final.step_count)
