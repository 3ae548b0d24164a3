"""Approximate leave-one-out predictions, by one Newton step from the fit on all rows.

Let g and D be the gradient and the Hessian of the loss divided by 2λ, and Σ the inverse Hessian of
the objective with respect to the fitted values. Removing row i changes its fitted value by
(I − ΣᵢᵢDᵢ)⁻¹Σᵢᵢgᵢ.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rkhs_jax._runtime.arrays import divide_or_zero, dot
from rkhs_jax.data.samples import Samples
from rkhs_jax.gp.smoothers import ExactSmoother, Smoother
from rkhs_jax.linalg.inverse import compute_whitener
from rkhs_jax.losses import Softmax
from rkhs_jax.solvers.curvature import compute_hessian_diagonal, is_shift_invariant
from rkhs_jax.space.geometry import safe_sqrt

# The maximum number of array elements in the exact step for a loss that couples the outputs.
MAX_COUPLED_ELEMENTS = 5e7


class LeaveOneOutStep(NamedTuple):
    step: Float[Array, "n c"]
    is_ill_conditioned: jax.Array  # Whether rounding error invalidates `step`.


def compute_leave_one_out_step(
    smoother: Smoother, samples: Samples, values: Float[Array, "n c"], scale: jax.Array
) -> LeaveOneOutStep:
    """Compute the change in each row of `values` when that row is removed. `scale` is 2λ."""
    n, c = values.shape
    rank = len(smoother.Z)
    p = compute_hessian_diagonal(samples, values) / scale
    gradient = samples.compute_loss_gradient(values) / scale
    condition = smoother.estimate_condition(jnp.ones_like(samples.weight))
    min_precision = 1e-10 / jax.lax.stop_gradient(condition)

    def clip_precisions(p: jax.Array) -> jax.Array:
        return jnp.where(samples.active, jnp.maximum(p, min_precision), 0)

    is_small_softmax = isinstance(samples.loss, Softmax) and c * n * n <= MAX_COUPLED_ELEMENTS
    if is_small_softmax and isinstance(smoother, ExactSmoother):
        class_precisions = samples.weight[:, None] * jax.nn.softmax(values) / scale
        step = _compute_softmax_step(smoother, clip_precisions(class_precisions), gradient)
    elif (
        c > 1
        and not samples.loss.is_separable
        and (n + rank) * rank * c * c <= MAX_COUPLED_ELEMENTS
    ):
        step = _compute_coupled_step(smoother, samples, values, scale)
    else:
        step = _compute_separable_step(smoother, clip_precisions(p), gradient)
    return LeaveOneOutStep(step, smoother.is_ill_conditioned(jnp.abs(p).max(1)))


def _compute_separable_step(
    smoother: Smoother, p: Float[Array, "n c"], gradient: Float[Array, "n c"]
) -> Float[Array, "n c"]:
    """Compute the step for each output independently."""

    def compute_held_out_variances(p: jax.Array) -> jax.Array:
        influence = smoother.compute_influence(p, gradient[:, :0])
        return influence.variances / influence.leverage_complements

    if p.shape[1] == 1:
        return gradient * compute_held_out_variances(p[:, 0])[:, None]
    return gradient * jax.lax.map(jax.checkpoint(compute_held_out_variances), p.T).T


def _compute_softmax_step(
    smoother: ExactSmoother, p: Float[Array, "n c"], gradient: Float[Array, "n c"]
) -> Float[Array, "n c"]:
    """Compute the step for the softmax loss in O(cn³), where the general step takes O(c³n³).

    The softmax Hessian equals that of independent outputs with the precisions `p`, after minimizing
    over a shift of all outputs of each row. So each class is smoothed independently, and the shifts
    are eliminated through their n × n Hessian.
    """
    sqrt_p = safe_sqrt(p)
    active = p[:, 0] > 0
    residual_matrices, leverages = jax.lax.map(
        jax.checkpoint(smoother.compute_residual_matrix), p.T
    )
    shift_responses = residual_matrices * sqrt_p.T[:, None]  # Axes: class, row, shifted row.
    shift_hessian = jnp.sum(sqrt_p.T[..., None] * shift_responses, 0)
    # It is singular along the null space, which absorbs such shifts, and in rows of weight 0.
    null_basis = active[:, None] * smoother.null_basis.orthonormalize_columns(
        active.astype(p.dtype)
    )
    shift_hessian += jnp.diagonal(shift_hessian).mean() * (
        dot(null_basis, null_basis.T) + jnp.diag(~active)
    )
    G = dot(shift_responses, compute_whitener(shift_hessian).T)
    identity = jnp.eye(p.shape[1], dtype=p.dtype)
    shift_direction = safe_sqrt(divide_or_zero(p, p.sum(1, keepdims=True)))
    leverage_blocks = (
        jnp.einsum("kij,lij->ikl", G, G, precision="highest") + leverages.T[:, None] * identity
    )
    complement_blocks = (
        identity - leverage_blocks + shift_direction[:, None] * shift_direction[..., None]
    )
    rhs = dot(leverage_blocks, divide_or_zero(gradient, sqrt_p)[..., None])
    return divide_or_zero(jnp.linalg.solve(complement_blocks, rhs)[..., 0], sqrt_p)


def _compute_coupled_step(
    smoother: Smoother, samples: Samples, values: Float[Array, "n c"], scale: jax.Array
) -> Float[Array, "n c"]:
    """Compute the step for any loss, from the dense Hessian over all features and outputs."""
    features, penalty = smoother.compute_features()
    n, rank = features.shape
    c = samples.output_count
    identity = jnp.eye(c, dtype=values.dtype)
    gradient, hvp = jax.linearize(samples.compute_loss_gradient, values)
    D = jax.vmap(lambda unit_vector: hvp(unit_vector + 0 * values), out_axes=2)(identity) / scale
    hessian = jnp.einsum("ia,ikl,ib->kalb", features, D, features, precision="highest")
    hessian = hessian.reshape(c * rank, -1) + jnp.kron(identity, penalty)
    # A shift-invariant loss, such as the softmax, does not determine a shift of all outputs within
    # the null space. Penalize that shift so that the Hessian is invertible.
    undetermined = (jnp.arange(rank) >= len(smoother.Z)) * is_shift_invariant(samples)
    mean_diagonal = jax.lax.stop_gradient(jnp.diagonal(hessian).reshape(c, rank).mean(0))
    hessian += jnp.kron(jnp.ones_like(identity), jnp.diag(undetermined * mean_diagonal))
    covariance = jnp.linalg.inv(hessian).reshape(c, rank, c, rank)
    blocks = jnp.einsum("ia,kalb,ib->ikl", features, covariance, features, precision="highest")
    step = jnp.linalg.solve(identity - dot(blocks, D), dot(blocks, gradient[..., None] / scale))
    return step.reshape(n, c)
