"""A preconditioner for many outputs: one shared Hessian, plus a low-rank update for each output.

It applies where each output's curvature is concentrated on a few rows.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.arrays import dot
from rkhs_jax._runtime.pytree import Pytree
from rkhs_jax.linalg.cholesky import Cholesky, Whitener
from rkhs_jax.linalg.nystrom import NystromMatrix


class CurvatureSplit(NamedTuple):
    row_indices: jax.Array  # Each output's rows of largest curvature, with shape (c, rank).
    excess: jax.Array  # Their curvature above the smallest of them, with shape (c, rank).
    shared: jax.Array  # The mean over outputs of the remaining curvature, with shape (n, 1).


def split_curvature(curvature: jax.Array, rank: int) -> CurvatureSplit:
    largest, row_indices = jax.lax.top_k(curvature.T.astype(jnp.float32), rank)
    threshold = largest[:, -1:].astype(curvature.dtype)
    return CurvatureSplit(
        row_indices, largest - threshold, jnp.minimum(curvature, threshold.T).mean(1, keepdims=True)
    )


class SharedHessian(Pytree):
    """For each output, (S + AᵀA)⁻¹ = Tᵀ(I − UᵀU)T by Woodbury's identity, where S⁻¹ = TᵀT."""

    shared_factor: Whitener  # T.
    corrections: jax.Array  # U, with shape (outputs, rank, coordinates).

    @classmethod
    def build(
        cls,
        shared_factor: Whitener,
        features: NystromMatrix,
        null_basis: jax.Array,
        split: CurvatureSplit,
    ) -> Self:
        """A is [Φ, null_basis] on each output's `split.row_indices`, scaled by √`split.excess`."""
        m = len(features.Z)
        T = shared_factor.lower
        whitener = jnp.hstack([dot(T[:, :m], features.whitener), T[:, m:]])

        def compute_correction(row_indices: jax.Array, excess: jax.Array) -> jax.Array:
            K = features.compute_kernel_rows(row_indices)
            A = jnp.sqrt(excess)[:, None] * dot(
                jnp.hstack([K, null_basis[row_indices]]), whitener.T
            )
            capacitance = dot(A, A.T)
            # The margin over the rounding error keeps I − UᵀU positive definite.
            shift = 1 + 16 * jnp.finfo(A.dtype).eps * jnp.trace(capacitance)
            capacitance += shift * jnp.eye(len(A), dtype=A.dtype)
            return dot(Whitener.from_cholesky(Cholesky.factorize(capacitance)).lower, A)

        corrections = jax.lax.map(
            lambda arguments: compute_correction(*arguments), (split.row_indices, split.excess)
        )
        return cls(shared_factor, corrections)

    def solve(self, B: jax.Array) -> jax.Array:
        """Apply output j's inverse Hessian to column j of `B`."""
        T = self.shared_factor.lower
        whitened = dot(B.T, T.T)
        projected = dot(self.corrections, whitened[:, :, None])
        return dot(whitened - dot(projected.mT, self.corrections)[:, 0], T).T
