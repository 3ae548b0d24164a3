"""Preconditioned conjugate gradients on pytrees."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.arrays import divide_or_zero
from rkhs_jax._runtime.pytree import Pytree, add_scaled
from rkhs_jax._runtime.types import PyTree


class CGState(Pytree):
    """An iterate of conjugate gradients for Ax = b."""

    x: PyTree
    residual: PyTree  # b − Ax.
    energy_increment: jax.Array  # The increase of `energy` in the last step.
    energy: jax.Array  # xᵀAx.
    steps: jax.Array
    is_indefinite: jax.Array  # Whether the last direction had negative curvature.


class _LoopState(NamedTuple):
    iterate: CGState
    direction: PyTree  # p, the last search direction.
    product: PyTree  # Ap.
    curvature: jax.Array  # pᵀAp.


def solve_conjugate_gradients[Primal, Dual](
    multiply: Callable[[Primal], Dual],
    precondition: Callable[[Dual], Primal],
    inner_product: Callable[[Dual, Primal], jax.Array],
    rhs: Dual,
    zero_solution: Primal,
    should_stop: Callable[[CGState], bool | jax.Array],
    is_preconditioner_exact: bool | jax.Array = False,
) -> CGState:
    """Solve Ax = `rhs` by flexible preconditioned conjugate gradients.

    The iteration also stops at a direction of negative curvature, and at a non-finite step.

    Args:
        multiply: The product x -> Ax.
        precondition: Approximates r -> A⁻¹r. It may vary between steps.
        inner_product: The inner product of a residual and a solution: a scalar, or one value per
            independent column.
        rhs: The right-hand side.
        zero_solution: The initial iterate, which must be zero.
        should_stop: The termination criterion.
        is_preconditioner_exact: Whether `precondition` is the exact inverse. Then one step of
            length 1 is taken.
    """
    is_exact = jnp.asarray(is_preconditioner_exact)

    def take_step(state: _LoopState) -> _LoopState:
        iterate = state.iterate
        z = precondition(iterate.residual)
        beta = -divide_or_zero(inner_product(state.product, z), state.curvature)
        direction = add_scaled(z, beta, state.direction)
        product = multiply(direction)
        curvature = inner_product(product, direction)
        slope = inner_product(iterate.residual, direction)
        has_negative_curvature = (curvature < 0) & ~is_exact
        # Without positive curvature, the preconditioned gradient is still a descent direction.
        step_size = jnp.where(curvature > 0, divide_or_zero(slope, curvature), iterate.steps == 0)
        step_size = jnp.where(is_exact, 1, step_size)
        next_iterate = CGState(
            add_scaled(iterate.x, step_size, direction),
            add_scaled(iterate.residual, -step_size, product),
            step_size * slope,
            iterate.energy + step_size * slope,
            iterate.steps + 1,
            jnp.any(has_negative_curvature),
        )
        return _LoopState(next_iterate, direction, product, curvature)

    def should_continue(state: _LoopState) -> jax.Array:
        iterate = state.iterate
        has_broken_down = iterate.is_indefinite | ~jnp.isfinite(iterate.energy_increment).all()
        must_stop = has_broken_down | (is_exact & (iterate.steps > 0))
        return ~(should_stop(iterate) | must_stop)

    zero_energy = jnp.zeros_like(inner_product(rhs, zero_solution))
    initial_state = _LoopState(
        iterate=CGState(
            zero_solution, rhs, zero_energy, zero_energy, jnp.int32(0), jnp.array(False)
        ),
        direction=zero_solution,
        product=jax.tree.map(jnp.zeros_like, rhs),
        curvature=zero_energy,
    )
    return jax.lax.while_loop(should_continue, take_step, initial_state).iterate
