"""Center selection for one function f: pivoted Cholesky that minimizes the projection error.

Adding the center z reduces the squared distance between f and its projection by the score
r(z)²/p(z), where r is f minus its current projection, and p is the diagonal of K − FFᵀ. Each
iteration samples candidates by that score, and pivots greedily among them (orthogonal least
squares).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rkhs_jax._runtime.arrays import divide_or_zero, dot, index_leaves
from rkhs_jax.data.sampling import sample_indices
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.linalg import products
from rkhs_jax.linalg.pivoting import BlockPivots, PivotChoice, eliminate_pivot, get_rank_tolerance

_MAX_BLOCK_SIZE = 24
_MAX_CANDIDATES = 256
#: A pivot below this fraction of the largest would cause cancellation among the weights.
_MIN_RELATIVE_PIVOT = 1e-3


class SelectedCenters(NamedTuple):
    """Row indices of centers. Where `is_valid` is false, `indices` repeats its first entry."""

    indices: Int[Array, " rank"]
    is_valid: Bool[Array, " rank"]


class _Candidates(NamedTuple):
    """The quantities that determine the score of each point."""

    residual: Float[Array, "m c"]  # r.
    residual_diagonal: Float[Array, " m"]  # p.
    rank_threshold: Float[Array, " m"]  # A pivot must exceed it.
    diagonal: Float[Array, " m"]  # k(z, z).


class _PursuitState(NamedTuple):
    F: jax.Array
    indices: jax.Array
    residual_diagonal: jax.Array
    residual: jax.Array
    pivot_count: jax.Array
    made_progress: jax.Array  # Whether the last block accepted a pivot.


class _EliminationState(NamedTuple):
    factor: jax.Array
    residual: jax.Array
    residual_diagonal: jax.Array


def run_matching_pursuit(
    kernel: Kernel,
    Z: jax.Array,
    values: Float[Array, "m c"],
    is_eligible: Bool[Array, " m"],
    rank: int,
) -> SelectedCenters:
    """Select up to `rank` eligible rows of Z as centers for the function with f(Z) = `values`.

    It takes O(m rank²) time and O(m rank) memory.
    """
    m = len(Z)
    block_size = min(_MAX_BLOCK_SIZE, -(-rank // 8))
    pairs = kernel.prepare(Z, Z)
    diagonal = products.compute_kernel_diagonal(kernel, Z).astype(values.dtype)
    rank_threshold = jnp.where(
        is_eligible, get_rank_tolerance(values.dtype) * pairs.rounding_error * diagonal, jnp.inf
    )

    def sample_candidates(scores: jax.Array) -> jax.Array:
        if m <= _MAX_CANDIDATES:
            return jnp.arange(m, dtype=jnp.int32)
        # The points with the top scores are clustered, so sample most candidates from all rows.
        _, top_indices = jax.lax.top_k(scores.astype(jnp.float32), _MAX_CANDIDATES // 4)
        sampled_indices = sample_indices(scores, _MAX_CANDIDATES - len(top_indices))
        return jnp.concatenate([top_indices, sampled_indices])

    def add_block(state: _PursuitState) -> _PursuitState:
        all_points = _Candidates(state.residual, state.residual_diagonal, rank_threshold, diagonal)
        scores = _compute_scores(all_points)
        candidates = sample_candidates(divide_or_zero(scores, scores.max()))
        columns = index_leaves(pairs.columns, candidates)
        F_candidates = state.F[candidates]
        K_candidates = pairs.compute_block(index_leaves(pairs.rows, candidates), columns)
        schur_complement = K_candidates - dot(F_candidates, F_candidates.T)
        block = _select_best_pivots(
            schur_complement, index_leaves(all_points, candidates), block_size
        )
        is_accepted = block.is_accepted & (state.pivot_count + jnp.arange(block_size) < rank)
        whitener = is_accepted[:, None] * block.whitener
        pivots = candidates[block.indices]
        K_columns = pairs.compute_block(pairs.rows, index_leaves(columns, block.indices))
        new_columns = dot(K_columns - dot(state.F, F_candidates[block.indices].T), whitener.T)
        residual_diagonal = state.residual_diagonal - jnp.sum(new_columns * new_columns, 1)
        residual_diagonal = residual_diagonal.at[pivots].multiply(~is_accepted)
        residual = state.residual - dot(new_columns, dot(whitener, state.residual[pivots]))
        return _PursuitState(
            F=jax.lax.dynamic_update_slice_in_dim(state.F, new_columns, state.pivot_count, 1),
            indices=jax.lax.dynamic_update_slice_in_dim(
                state.indices, pivots, state.pivot_count, 0
            ),
            residual_diagonal=residual_diagonal,
            residual=residual,
            pivot_count=state.pivot_count + is_accepted.sum(dtype=jnp.int32),
            made_progress=is_accepted[0],
        )

    def should_continue(state: _PursuitState) -> jax.Array:
        return (state.pivot_count < rank) & state.made_progress

    initial_state = _PursuitState(
        F=jnp.zeros((m, rank + block_size), values.dtype),
        indices=jnp.zeros(rank + block_size, jnp.int32),
        residual_diagonal=diagonal,
        residual=values,
        pivot_count=jnp.int32(0),
        made_progress=jnp.array(True),
    )
    state = jax.lax.while_loop(should_continue, add_block, initial_state)
    is_valid = jnp.arange(rank) < state.pivot_count
    return SelectedCenters(jnp.where(is_valid, state.indices[:rank], state.indices[0]), is_valid)


def _compute_scores(candidates: _Candidates) -> jax.Array:
    """Compute ‖r‖²/p for each candidate, or 0 where p is too small to be a stable pivot."""
    p = candidates.residual_diagonal
    relative_pivot = jnp.where(
        p > candidates.rank_threshold, divide_or_zero(p, candidates.diagonal), 0
    )
    is_stable = relative_pivot > _MIN_RELATIVE_PIVOT * relative_pivot.max()
    return jnp.where(is_stable, divide_or_zero(jnp.sum(candidates.residual**2, 1), p), 0)


def _select_best_pivots(A: jax.Array, candidates: _Candidates, count: int) -> BlockPivots:
    """Take `count` Cholesky steps, each on the largest positive score, if any."""

    def take_step(
        state: _EliminationState, one_hot: jax.Array
    ) -> tuple[_EliminationState, PivotChoice]:
        scores = _compute_scores(
            candidates._replace(residual=state.residual, residual_diagonal=state.residual_diagonal)
        )
        pivot = jnp.argmax(scores)
        is_accepted = scores[pivot] > 0
        step = eliminate_pivot(
            A, state.factor, state.residual_diagonal, pivot, is_accepted, one_hot
        )
        residual = state.residual - step.new_row[:, None] * (step.scale * state.residual[pivot])
        next_state = _EliminationState(step.factor, residual, step.residual_diagonal)
        return next_state, PivotChoice(pivot, is_accepted)

    initial_state = _EliminationState(
        factor=jnp.zeros((count, len(A) + count), A.dtype),
        residual=candidates.residual,
        residual_diagonal=candidates.residual_diagonal,
    )
    identity = jnp.eye(count, dtype=A.dtype)
    state, choices = jax.lax.scan(take_step, initial_state, identity)
    return BlockPivots(choices.pivot, choices.is_accepted, state.factor[:, len(A) :])
