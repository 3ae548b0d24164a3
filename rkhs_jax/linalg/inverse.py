"""Functions of the inverse of a positive definite matrix, with derivatives, for the criteria.

The JVP rules are explicit: differentiating a Cholesky factorization is several times slower.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rkhs_jax._runtime.arrays import dot, dot_transposed
from rkhs_jax._runtime.derivatives import Pushforward, call_with_jvp_rule
from rkhs_jax.linalg.cholesky import Cholesky, Whitener, assemble_symmetric, get_panel_slices


class FormsAndLogdet(NamedTuple):
    """The terms of a Gaussian log-likelihood with covariance A."""

    quadratic_forms: Float[Array, "c c"]  # YᵀA⁻¹Y.
    logdet: Float[Array, ""]  # log det A.


class Resolvent(NamedTuple):
    """The terms of a leave-one-out residual."""

    solution: Float[Array, "n c"]  # (I + M)⁻¹Y.
    diagonal: Float[Array, " n"]  # The diagonal of (I + M)⁻¹.
    leverage: Float[Array, " n"]  # 1 − diagonal, computed without cancellation.


def whiten_rows(B: Float[Array, "m n"], T: Float[Array, "n n"]) -> list[jax.Array]:
    """Compute the column panels of BTᵀ, for a lower triangular T."""
    return [dot(B[:, : panel.stop], T[panel, : panel.stop].T) for panel in get_panel_slices(len(T))]


def compute_whitener(A: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Compute the lower triangular T with A⁻¹ = TᵀT, from matrix products of row panels."""
    T = A[:0, :0]
    for rows in get_panel_slices(len(A)):
        L = jnp.hstack(whiten_rows(A[rows, : rows.start], T))  # Left of the diagonal of T⁻¹.
        diagonal_block = Whitener.from_cholesky(
            Cholesky.factorize_symmetrized(A[rows, rows] - dot(L, L.T))
        ).lower
        multipliers = -dot(diagonal_block, L)
        left_blocks = [
            dot(multipliers[:, columns.start :], T[columns.start :, columns])
            for columns in get_panel_slices(len(T))
        ]
        T = jnp.block([[T, jnp.zeros_like(L.T)], [*left_blocks, diagonal_block]])
    return T


def compute_outer_product(U: Float[Array, "n m"], *, upper: bool = False) -> Float[Array, "n n"]:
    """Compute UUᵀ from its lower blocks. If U is `upper` triangular, skip its zero blocks."""
    panels = get_panel_slices(len(U))
    U = jax.lax.optimization_barrier(U)  # A transpose that is fused into the product is slow.
    return assemble_symmetric(
        [
            [dot(U[a, upper * a.start :], U[b, upper * a.start :].T) for b in panels[: i + 1]]
            for i, a in enumerate(panels)
        ]
    )


class RefinedInverse(NamedTuple):
    """A positive definite A, and the lower triangular `whitener` T with A⁻¹ = TᵀT."""

    matrix: Float[Array, "n n"]
    whitener: Float[Array, "n n"]

    @classmethod
    def invert(cls, A: Float[Array, "n n"]) -> Self:
        return cls(A, compute_whitener(A))

    def compute_logdet(self) -> jax.Array:
        """Compute log det A."""
        return Whitener(self.whitener).compute_logdet()

    def solve(self, Y: Float[Array, "n c"]) -> Float[Array, "n c"]:
        """Compute A⁻¹Y, with one step of iterative refinement.

        Without that step, the explicit inverse would leave a large residual.
        """
        solve_once = Whitener(self.whitener).solve
        solution = solve_once(Y)
        return solution + solve_once(Y - dot(self.matrix, solution))


def compute_forms_and_logdet(A: Float[Array, "n n"], Y: Float[Array, "n c"]) -> FormsAndLogdet:
    """Compute YᵀA⁻¹Y and log det A. Only the derivative forms the inverse."""

    def compute_primal(A: jax.Array, Y: jax.Array) -> FormsAndLogdet:
        factor = Cholesky.factorize(A)
        whitened = factor.whiten(Y)
        return FormsAndLogdet(dot(whitened.T, whitened), factor.compute_logdet())

    def compute_jvp(
        pushforward: Pushforward, A: jax.Array, Y: jax.Array
    ) -> tuple[FormsAndLogdet, FormsAndLogdet]:
        factor = RefinedInverse.invert(A)
        inverse = compute_outer_product(factor.whitener.T, upper=True)
        solution = factor.solve(Y)

        def apply_jacobian(A: jax.Array, Y: jax.Array) -> FormsAndLogdet:
            cross_term = dot(solution.T, Y)
            forms = cross_term + cross_term.T - dot(solution.T, dot(A, solution))
            return FormsAndLogdet(forms, jnp.sum(inverse * A))

        primal = FormsAndLogdet(dot(Y.T, solution), factor.compute_logdet())
        _, tangent = pushforward(apply_jacobian)
        return primal, tangent

    return call_with_jvp_rule(compute_primal, compute_jvp, A, Y)


def compute_resolvent(M: Float[Array, "n n"], Y: Float[Array, "n c"]) -> Resolvent:
    """Compute (I + M)⁻¹Y, the diagonal of (I + M)⁻¹, and 1 minus that diagonal."""

    def factorize(M: jax.Array) -> jax.Array:
        return compute_whitener(M + jnp.eye(len(M), dtype=M.dtype))

    def compute_from_whitener(T: jax.Array, M: jax.Array, Y: jax.Array) -> Resolvent:
        pivots = jnp.diagonal(T)
        subdiagonal_squares = jnp.sum(jnp.tril(T, -1) ** 2, 0)
        diagonal = pivots**2 + subdiagonal_squares
        # Since T(I + M) = T⁻ᵀ, pivots · Σⱼ TᵢⱼMᵢⱼ equals 1 − pivots².
        leverage = jnp.where(
            diagonal < 0.5, 1 - diagonal, pivots * jnp.sum(T * M, 1) - subdiagonal_squares
        )
        return Resolvent(dot_transposed(T, dot(T, Y)), diagonal, leverage)

    def compute_primal(M: jax.Array, Y: jax.Array) -> Resolvent:
        return compute_from_whitener(factorize(M), M, Y)

    def compute_jvp(
        pushforward: Pushforward, M: jax.Array, Y: jax.Array
    ) -> tuple[Resolvent, Resolvent]:
        T = factorize(M)
        primal = compute_from_whitener(T, M, Y)
        inverse = compute_outer_product(T.T, upper=True)

        def apply_jacobian(M: jax.Array, Y: jax.Array) -> Resolvent:
            leverage = jnp.sum(dot(M, inverse) * inverse, 0)
            return Resolvent(dot(inverse, Y - dot(M, primal.solution)), -leverage, leverage)

        _, tangent = pushforward(apply_jacobian)
        return primal, tangent

    return call_with_jvp_rule(compute_primal, compute_jvp, M, Y)
