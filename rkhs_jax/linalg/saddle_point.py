"""The saddle-point system of every exact fit: A w + Bβ = a and Bᵀw = b, with A = K + diag(noise).

B is the basis of the null space, of shape (n, p). `SchurComplement` eliminates the constraint, both
for the direct solve and in the preconditioner of the iterative one.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rkhs_jax._runtime.arrays import dot
from rkhs_jax._runtime.pytree import Pytree
from rkhs_jax.linalg.cholesky import Cholesky, Whitener, solve_per_column
from rkhs_jax.linalg.factorizations import Factorization
from rkhs_jax.linalg.krylov import CGState, solve_conjugate_gradients
from rkhs_jax.linalg.operators import LinearOperator


class SupportsSolve(Protocol):
    def solve(self, B: jax.Array, /) -> jax.Array: ...


class SaddlePointSolution(NamedTuple):
    weights: Float[Array, "n c"]  # w.
    null_coefficients: Float[Array, "p c"]  # β.


class SchurComplement[Factor: SupportsSolve](NamedTuple):
    """S = BᵀA⁻¹B, for each of the k matrices A of a `Factorization`."""

    basis: Float[Array, "n p"]  # B.
    solved_basis: Float[Array, "p n k"]  # The columns of A⁻¹B.
    factor: Factor  # Of S.

    def solve_constraint(self, b: Float[Array, "p c"]) -> Float[Array, "n c"]:
        """Compute the w that minimizes wᵀAw subject to Bᵀw = b."""
        return self._multiply_solved_basis(self.factor.solve(b))

    def enforce_constraint(self, unconstrained: Float[Array, "n c"]) -> SaddlePointSolution:
        """Compute the solution for b = 0 from `unconstrained` = A⁻¹a."""
        violation = dot(self.basis.T, unconstrained)
        if not len(violation):
            return SaddlePointSolution(unconstrained, violation)
        beta = self.factor.solve(violation)
        return SaddlePointSolution(unconstrained - self._multiply_solved_basis(beta), beta)

    def _multiply_solved_basis(self, beta: jax.Array) -> jax.Array:
        return jnp.sum(self.solved_basis * beta[:, None], 0)


class DirectSolution[Factor: SupportsSolve](NamedTuple):
    weights: Float[Array, "n c"]
    null_coefficients: Float[Array, "p c"]
    schur_complement: SchurComplement[Factor]


class _ScalarFactor(NamedTuple):
    value: Float[Array, "1 1"]

    def solve(self, B: jax.Array) -> jax.Array:
        return B / self.value


def factorize_schur_complement(S: Float[Array, "p p"]) -> SupportsSolve:
    """Factorize S. An intercept alone takes a division instead of three calls of LAPACK."""
    return _ScalarFactor(S) if len(S) <= 1 else Cholesky.factorize(S)


def solve_saddle_point[Factor: SupportsSolve](
    factorization: Factorization,
    basis: Float[Array, "n p"],
    a: Float[Array, "n c"],
    factorize_schur: Callable[[jax.Array], Factor],
) -> DirectSolution[Factor]:
    """Solve the system for b = 0, with one solve by a `factorization` of one matrix.

    `factorize_schur` factorizes BᵀA⁻¹B, and so decides how to treat dependent columns of `basis`.
    """
    solved = factorization.solve(jnp.hstack([a, basis]))
    unconstrained, solved_basis = jnp.split(solved, [a.shape[1]], 1)
    factor = factorize_schur(dot(basis.T, solved_basis))
    schur_complement = SchurComplement(basis, solved_basis.T[:, :, None], factor)
    return DirectSolution(*schur_complement.enforce_constraint(unconstrained), schur_complement)


class _JitteredFactors(NamedTuple):
    """Factors of BᵀA⁻¹B for each of k matrices A, with unit pivots for the zero columns of B."""

    whiteners: Whitener

    @classmethod
    def build(cls, basis: jax.Array, solved_basis: Float[Array, "p n k"]) -> Self:
        unit_pivots = jnp.diag(jnp.all(basis == 0, 0).astype(basis.dtype))

        def factorize(solved_basis: jax.Array) -> Whitener:
            S = dot(basis.T, solved_basis) + unit_pivots
            return Whitener.from_cholesky(Cholesky.factorize_with_jitter(S))

        return cls(jax.lax.map(factorize, solved_basis.T))

    def solve(self, B: jax.Array) -> jax.Array:
        return solve_per_column(self.whiteners, B)


class SaddlePointPreconditioner(Pytree):
    """The solution for b = 0 as a function of a, with A replaced by a factorized approximation."""

    factorization: Factorization
    schur_complement: SchurComplement[_JitteredFactors] | None  # None if p is 0.

    @classmethod
    def build(cls, factorization: Factorization, basis: Float[Array, "n p"]) -> Self:
        if not basis.shape[1]:
            return cls(factorization, None)
        shape = len(basis), factorization.factor_count
        solved_basis = jax.lax.map(
            lambda column: factorization.solve(jnp.broadcast_to(column[:, None], shape)), basis.T
        )
        factors = _JitteredFactors.build(basis, solved_basis)
        return cls(factorization, SchurComplement(basis, solved_basis, factors))

    def solve(self, a: Float[Array, "n c"]) -> Float[Array, "n c"]:
        """Compute w."""
        w = self.factorization.solve(a)
        if self.schur_complement is None:
            return w
        return self.schur_complement.enforce_constraint(w).weights

    def remove_operands(self) -> Self:
        """Return a copy for a loop carry, without the arrays that do not depend on the noise."""
        return self._replace_operands(None, None)

    def restore_operands(self, operator: LinearOperator | None, basis: jax.Array) -> Self:
        """Undo `remove_operands`. `operator` may be None if the factorization refers to none."""
        return self._replace_operands(operator, basis)

    def _replace_operands(self, operator: LinearOperator | None, basis: jax.Array | None) -> Self:
        schur_complement = self.schur_complement
        if schur_complement is not None:
            schur_complement = schur_complement._replace(basis=basis)  # type: ignore[arg-type]
        return type(self)(self.factorization.replace_operator(operator), schur_complement)


class IterativeSolution(NamedTuple):
    weights: Float[Array, "n c"]  # w.
    null_coefficients: Float[Array, "p c"]  # β.
    kernel_product: Float[Array, "n c"]  # Kw.
    residual: Float[Array, "n c"]  # Of the first equation.
    steps: jax.Array


class _WeightsAndProduct(NamedTuple):
    weights: jax.Array
    kernel_product: jax.Array


def solve_saddle_point_iteratively(
    operator: LinearOperator,
    noise: Float[Array, "n k"],
    preconditioner: SaddlePointPreconditioner,
    a: Float[Array, "n c"],
    b: Float[Array, "p c"],
    should_stop: Callable[[IterativeSolution], jax.Array],
) -> IterativeSolution:
    """Solve the system for each column by conjugate gradients, whose iterates satisfy Bᵀw = b.

    B is the basis of `preconditioner`. Each step takes one product with `operator`.
    """
    schur_complement = preconditioner.schur_complement
    basis = None if schur_complement is None else schur_complement.basis
    gram = None if basis is None else _JitteredFactors.build(basis, basis.T[:, :, None] / noise)

    def fit_null_part(R: jax.Array) -> jax.Array:
        """Compute the β that minimizes Σ (R − Bβ)²/noise."""
        return b if basis is None or gram is None else gram.solve(dot(basis.T, R / noise))

    def remove_null_part(R: jax.Array) -> jax.Array:
        return R if basis is None else R - dot(basis, fit_null_part(R))

    def attach_product(w: jax.Array) -> _WeightsAndProduct:
        return _WeightsAndProduct(w, operator.multiply(w))

    def build_solution(state: CGState) -> IterativeSolution:
        w = start.weights + state.x.weights
        product = start.kernel_product + state.x.kernel_product
        beta = fit_null_part(a - product - noise * w)
        return IterativeSolution(w, beta, product, state.residual, state.steps)

    start = zero = _WeightsAndProduct(jnp.zeros_like(a), jnp.zeros_like(a))
    if schur_complement is not None:
        start = attach_product(schur_complement.solve_constraint(b))
    final_state = solve_conjugate_gradients(
        multiply=lambda x: remove_null_part(x.kernel_product + noise * x.weights),
        precondition=lambda R: attach_product(preconditioner.solve(R)),
        inner_product=lambda R, x: jnp.sum(R * x.weights, 0),
        rhs=remove_null_part(a - start.kernel_product - noise * start.weights),
        zero_solution=zero,
        should_stop=lambda state: should_stop(build_solution(state)),
    )
    return build_solution(final_state)
