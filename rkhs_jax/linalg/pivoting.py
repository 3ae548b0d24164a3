"""Center selection by blocked, randomly pivoted Cholesky factorization, K ≈ FᵀF.

Each iteration samples candidates with probability proportional to the diagonal of K − FᵀF, and
pivots greedily among them (Chen, Epperly, Tropp and Webber, "Randomly pivoted Cholesky").
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from rkhs_jax._runtime.arrays import divide_or_zero, dot
from rkhs_jax._runtime.pytree import Pytree
from rkhs_jax.data.sampling import sample_indices, sample_uniform
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.linalg import products
from rkhs_jax.linalg.cholesky import Cholesky, Whitener

_MAX_BLOCK_SIZE = 96
#: A pivot below this fraction of the mean of its candidates would amplify rounding errors.
_MIN_RELATIVE_PIVOT = 0.02


class Pivots(Pytree):
    """Points Z = X[index], and the lower triangular `whitener` T with T K(Z, Z) Tᵀ = I.

    Beyond the numerical rank, `kept` is false, `index` repeats its first entry and T's rows are 0.
    """

    index: Int[Array, " rank"]
    is_valid: Bool[Array, " rank"]
    whitener: Float[Array, "rank rank"]


class BlockPivots(NamedTuple):
    """The pivots that greedy elimination selects from one block of candidates."""

    indices: Int[Array, " count"]  # Into the candidates.
    is_accepted: Bool[Array, " count"]  # Whether each step found a pivot.
    whitener: Float[Array, "count count"]  # R⁻ᵀ, where RᵀR is the submatrix of the pivots.


class PivotChoice(NamedTuple):
    """The best candidate of one elimination step, and whether it is a valid pivot."""

    pivot: jax.Array
    is_accepted: jax.Array


class EliminationStep(NamedTuple):
    """The result of one step of Cholesky elimination on the augmented matrix [A, I]."""

    factor: jax.Array
    residual_diagonal: jax.Array  # The diagonal of the Schur complement.
    new_row: jax.Array  # The columns of the factor's new row that belong to A.
    scale: jax.Array  # 1/√pivot, or 0 if the pivot was rejected.


class _FactorizationState(NamedTuple):
    F: jax.Array
    indices: jax.Array
    residual_diagonal: jax.Array
    pivot_count: jax.Array
    iteration: jax.Array


class _EliminationState(NamedTuple):
    factor: jax.Array
    residual_diagonal: jax.Array


def choose_pivots(
    kernel: Kernel, X: jax.Array, weight: jax.Array, rank: int, pool_size: int, key: jax.Array
) -> Pivots:
    """Select up to `rank` rows of positive weight from a random sample of `pool_size` of them."""
    offsets = sample_uniform(key, max(pool_size, 2 * _MAX_BLOCK_SIZE))
    if len(X) <= pool_size:
        return _run_pivoted_cholesky(kernel, X, weight, rank, offsets)
    pool = sample_indices(weight > 0, pool_size, offsets)
    pivots = _run_pivoted_cholesky(kernel, X[pool], weight[pool], rank, offsets)
    return pivots.replace(index=pool[pivots.index])


def _run_pivoted_cholesky(
    kernel: Kernel, X: jax.Array, weight: jax.Array, rank: int, offsets: jax.Array
) -> Pivots:
    block_size = min(_MAX_BLOCK_SIZE, rank)
    max_iterations = 64 + 16 * rank // block_size
    pairs = kernel.prepare(X, X)
    diagonal = products.compute_kernel_diagonal(kernel, X).astype(weight.dtype)
    rank_threshold = get_rank_tolerance(weight.dtype) * pairs.rounding_error * diagonal

    def compute_sampling_weights(residual_diagonal: jax.Array) -> jax.Array:
        scores = jnp.where(residual_diagonal > rank_threshold, weight * residual_diagonal, 0)
        return divide_or_zero(scores, scores.max())

    def should_continue(state: _FactorizationState) -> jax.Array:
        return (
            (state.pivot_count < rank)
            & (compute_sampling_weights(state.residual_diagonal).max() > 0)
            & (state.iteration < max_iterations)
        )

    def add_block(state: _FactorizationState) -> _FactorizationState:
        residual = state.residual_diagonal
        candidates = sample_indices(
            compute_sampling_weights(residual),
            2 * block_size,
            jnp.roll(offsets, 37 * state.iteration),
        )
        rows, columns = jax.tree.map(lambda leaf: leaf[candidates], (pairs.rows, pairs.columns))
        F_candidates = state.F[:, candidates]
        schur_complement = pairs.compute_block(rows, columns) - dot(F_candidates.T, F_candidates)
        threshold = jnp.maximum(
            rank_threshold[candidates], _MIN_RELATIVE_PIVOT * residual[candidates].mean()
        )
        block = _select_largest_pivots(schur_complement, threshold, block_size)
        is_accepted = block.is_accepted & (state.pivot_count + jnp.arange(block_size) < rank)
        K_rows = pairs.compute_block(
            jax.tree.map(lambda leaf: leaf[block.indices], rows), pairs.columns
        )
        new_rows = dot(
            is_accepted[:, None] * block.whitener,
            K_rows - dot(F_candidates[:, block.indices].T, state.F),
        )
        residual = residual - jnp.sum(new_rows * new_rows, 0)
        # Exclude accepted and linearly dependent candidates, or they could be resampled forever.
        is_excluded = jnp.diagonal(schur_complement) <= rank_threshold[candidates]
        is_excluded = is_excluded.at[block.indices].max(is_accepted)
        residual = residual.at[candidates].min(jnp.where(is_excluded, 0, jnp.inf))
        return _FactorizationState(
            F=jax.lax.dynamic_update_slice_in_dim(state.F, new_rows, state.pivot_count, 0),
            indices=jax.lax.dynamic_update_slice_in_dim(
                state.indices, candidates[block.indices], state.pivot_count, 0
            ),
            residual_diagonal=residual,
            pivot_count=state.pivot_count + is_accepted.sum(dtype=jnp.int32),
            iteration=state.iteration + 1,
        )

    zero = jnp.int32(0)
    initial_state = _FactorizationState(
        F=jnp.zeros((rank + block_size, len(X)), diagonal.dtype),
        indices=jnp.full(rank + block_size, jnp.argmax(weight), jnp.int32),
        residual_diagonal=diagonal,
        pivot_count=zero,
        iteration=zero,
    )
    state = jax.lax.while_loop(should_continue, add_block, initial_state)
    is_valid = jnp.arange(rank) < state.pivot_count
    indices = jnp.where(is_valid, state.indices[:rank], state.indices[0])
    entry_mask = is_valid[:, None] & is_valid
    R = jnp.where(entry_mask, state.F[:rank, indices], jnp.eye(rank, dtype=state.F.dtype))
    return Pivots(
        indices, is_valid, jnp.where(entry_mask, Whitener.from_cholesky(Cholesky(R)).lower, 0)
    )


def eliminate_pivot(
    A: jax.Array,
    factor: jax.Array,
    residual_diagonal: jax.Array,
    pivot: jax.Array,
    is_accepted: jax.Array,
    one_hot: jax.Array,
) -> EliminationStep:
    """Take a Cholesky step on [A, I], which fills the row of `factor` that `one_hot` marks."""
    scale = jnp.where(is_accepted, jax.lax.rsqrt(residual_diagonal[pivot]), 0)
    augmented_row = scale * (jnp.concatenate([A[pivot], one_hot]) - dot(factor[:, pivot], factor))
    new_row = augmented_row[: len(A)]
    return EliminationStep(
        factor=factor + one_hot[:, None] * augmented_row,
        residual_diagonal=(residual_diagonal - new_row**2).at[pivot].set(0),
        new_row=new_row,
        scale=scale,
    )


def _select_largest_pivots(A: jax.Array, threshold: jax.Array, count: int) -> BlockPivots:
    """Take `count` Cholesky steps, each on the largest diagonal entry above `threshold`, if any.

    Eliminating [A, I] instead of A also yields R⁻ᵀ.
    """

    def take_step(
        state: _EliminationState, one_hot: jax.Array
    ) -> tuple[_EliminationState, PivotChoice]:
        residual = state.residual_diagonal
        pivot = jnp.argmax(jnp.where(residual > threshold, residual, 0))
        is_accepted = residual[pivot] > threshold[pivot]
        step = eliminate_pivot(A, state.factor, residual, pivot, is_accepted, one_hot)
        return _EliminationState(step.factor, step.residual_diagonal), PivotChoice(
            pivot, is_accepted
        )

    initial_state = _EliminationState(jnp.zeros((count, len(A) + count), A.dtype), jnp.diagonal(A))
    identity = jnp.eye(count, dtype=A.dtype)
    state, choices = jax.lax.scan(take_step, initial_state, identity)
    return BlockPivots(choices.pivot, choices.is_accepted, state.factor[:, len(A) :])


def get_rank_tolerance(dtype: DTypeLike) -> float:
    """Return the fraction of k(x, x) below which a pivot is dominated by rounding error."""
    return 1e-5 if dtype == jnp.float32 else 1e-13
