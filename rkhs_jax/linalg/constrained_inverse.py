"""Functions of C = A⁻¹ − A⁻¹B (BᵀA⁻¹B)⁻¹ BᵀA⁻¹, the inverse of A under the constraint Bᵀw = 0.

Ca is the w of `solve_saddle_point`. These functions compute what a solve does not, with the
derivative rules of `inverse`. In each, `factorize_schur` factorizes BᵀA⁻¹B.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from rkhs_jax._runtime.arrays import dot
from rkhs_jax.linalg.cholesky import Cholesky
from rkhs_jax.linalg.inverse import (
    Resolvent,
    compute_forms_and_logdet,
    compute_outer_product,
    compute_resolvent,
    compute_whitener,
)

type SchurFactorizer = Callable[[jax.Array], Cholesky]


class FormAndLogdet(NamedTuple):
    quadratic_form: Float[Array, ""]  # trace YᵀCY.
    logdet: Float[Array, ""]  # log det A + log det BᵀA⁻¹B.


class ConstrainedInverse(NamedTuple):
    matrix: Float[Array, "n n"]  # C.
    leverages: Float[Array, " n"]  # 1 minus its diagonal, computed without cancellation.


class ConstrainedEigenpairs(NamedTuple):
    values: Float[Array, " n"]
    vectors: Float[Array, "n n"]
    is_feasible: Bool[Array, " n"]  # False for the pairs that span the constraint, which are 0.


def compute_constrained_form(
    A: Float[Array, "n n"],
    Y: Float[Array, "n c"],
    B: Float[Array, "n p"],
    factorize_schur: SchurFactorizer,
) -> FormAndLogdet:
    """Compute the terms of a Gaussian log-likelihood with covariance A and a flat prior along B."""
    c = Y.shape[1]
    forms, logdet = compute_forms_and_logdet(A, jnp.hstack([Y, B]))
    schur_factor = factorize_schur(forms[c:, c:])
    quadratic_form = jnp.trace(forms[:c, :c]) - jnp.sum(schur_factor.whiten(forms[c:, :c]) ** 2)
    return FormAndLogdet(quadratic_form, logdet + schur_factor.compute_logdet())


def compute_constrained_resolvent(
    M: Float[Array, "n n"],
    Y: Float[Array, "n c"],
    B: Float[Array, "n p"],
    factorize_schur: SchurFactorizer,
) -> Resolvent:
    """Compute CY, the diagonal of C, and 1 minus that diagonal, for A = I + M."""
    c = Y.shape[1]
    solution, diagonal, leverages = compute_resolvent(M, jnp.hstack([Y, B]))
    N = _compute_correction_factor(B, solution[:, c:], factorize_schur)
    correction = jnp.sum(N * N, 0)
    return Resolvent(
        solution[:, :c] - dot(N.T, dot(N, Y)), diagonal - correction, leverages + correction
    )


def compute_constrained_inverse(
    M: Float[Array, "n n"], B: Float[Array, "n p"], factorize_schur: SchurFactorizer
) -> ConstrainedInverse:
    """Compute all of C, for A = I + M."""
    T = compute_whitener(jnp.eye(len(M), dtype=M.dtype) + M)
    inverse = compute_outer_product(T.T, upper=True)
    N = _compute_correction_factor(B, dot(inverse, B), factorize_schur)
    return ConstrainedInverse(inverse - dot(N.T, N), jnp.sum(inverse * M, 1) + jnp.sum(N * N, 0))


def _compute_correction_factor(
    B: Float[Array, "n p"], solved_basis: Float[Array, "n p"], factorize_schur: SchurFactorizer
) -> Float[Array, "p n"]:
    """Compute the N with C = A⁻¹ − NᵀN, from `solved_basis` = A⁻¹B."""
    rows = solved_basis.T
    return factorize_schur(dot(rows, B)).whiten(rows)


def compute_constrained_eigenpairs(
    M: Float[Array, "n n"], Q: Float[Array, "n p"]
) -> ConstrainedEigenpairs:
    """Diagonalize a positive semidefinite M on the complement of the orthonormal columns of Q.

    With B = Q and A = M + λI, C has the same eigenvectors, and the eigenvalues 1/(values + λ).
    """
    eigenvalue_bound = jnp.trace(M) + jnp.finfo(M.dtype).tiny ** 0.5
    # Project out Q, and assign it the eigenvalue 2 · `eigenvalue_bound`, which separates it from
    # the rest of the spectrum.
    update = dot(M, Q)
    update -= dot(Q, dot(Q.T, update)) / 2 + eigenvalue_bound * Q
    M -= dot(jnp.hstack([Q, update]), jnp.hstack([update, Q]).T)
    # The transpose avoids a copy.
    vectors, values = jax.lax.linalg.eigh(M.T, symmetrize_input=False)
    is_feasible = values < 1.5 * eigenvalue_bound
    return ConstrainedEigenpairs(
        is_feasible * jnp.maximum(values, 0), is_feasible * vectors, is_feasible
    )
