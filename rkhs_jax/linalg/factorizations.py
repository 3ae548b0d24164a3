"""Factorizations of K + diag(noise), where K is a `LinearOperator`."""

import abc
from typing import Self, override

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rkhs_jax._runtime.arrays import index_leaves
from rkhs_jax._runtime.pytree import Pytree
from rkhs_jax._runtime.types import PyTree, Scalar
from rkhs_jax.backends.elementwise import run_fused_loop
from rkhs_jax.backends.pairs import Pairs
from rkhs_jax.linalg.cholesky import (
    Cholesky,
    PanelCholesky,
    Whitener,
    count_factors,
    factorize_by_panels,
    map_columns,
    solve_per_column,
)
from rkhs_jax.linalg.inverse import RefinedInverse
from rkhs_jax.linalg.nystrom import NystromMatrix
from rkhs_jax.linalg.operators import LinearOperator


class Factorization(Pytree, abc.ABC):
    """The k matrices Aⱼ = K + diag(noise[:, j]), factorized, for a `noise` of shape (n, k)."""

    @property
    @abc.abstractmethod
    def factor_count(self) -> int:
        """The number k of matrices."""

    @abc.abstractmethod
    def solve(self, R: Float[Array, "n c"]) -> Float[Array, "n c"]:
        """Apply Aⱼ⁻¹ to column j of R. If k is 1, apply the one inverse to every column."""

    @abc.abstractmethod
    def estimate_logdet(self) -> Float[Array, " k"]:
        """Estimate each log det Aⱼ. A direct factorization is exact, up to rounding error."""

    def replace_operator(self, operator: LinearOperator | None) -> Self:
        """Return a copy whose reference to K, if it has one, is removed (None) or restored.

        XLA copies each array in a loop carry or in the result of a conditional, and a stored K is
        large. So a factorization must pass through those without its operator.
        """
        return self


class CholeskyFactorization(Factorization):
    """One dense Cholesky factor for each column of the noise."""

    factors: Cholesky

    @classmethod
    def build(cls, operator: LinearOperator, noise: Float[Array, "n k"]) -> Self:
        """Factorize with `noise` increased by eps · trace K, without which Cholesky may fail."""
        K = operator.to_dense()
        jitter = jnp.finfo(K.dtype).eps * jnp.trace(K)

        def add_noise(K: jax.Array, column: jax.Array) -> jax.Array:
            return K + jnp.where(jnp.eye(len(K), dtype=bool), column + jitter, 0)

        def factorize(column: jax.Array) -> Cholesky:
            return Cholesky.factorize(run_fused_loop(add_noise, K, column))

        return cls(map_columns(factorize, noise))

    @property
    @override
    def factor_count(self) -> int:
        return count_factors(self.factors)

    @override
    def solve(self, R: Float[Array, "n c"]) -> Float[Array, "n c"]:
        # One batched solve, since indexing the stack of factors would copy a factor.
        batched_rhs = R.reshape(len(R), self.factor_count, -1).swapaxes(0, 1)
        return self.factors.solve(batched_rhs).swapaxes(0, 1).reshape(R.shape)

    @override
    def estimate_logdet(self) -> Float[Array, " k"]:
        return jax.vmap(Cholesky.compute_logdet)(self.factors)


class WoodburyFactorization(Factorization):
    """ΦΦᵀ + diag(noise), inverted by the Woodbury identity in O(nm²).

    Attributes:
        operator: ΦΦᵀ.
        precision: 1/noise.
        factors: For each column p of `precision`, the factor of I + Φᵀ diag(p) Φ.
    """

    operator: NystromMatrix
    precision: Float[Array, "n k"]
    factors: Whitener

    @classmethod
    def build(cls, operator: NystromMatrix, noise: Float[Array, "n k"]) -> Self:
        def factorize(precision: jax.Array) -> Whitener:
            no_columns = jnp.zeros((len(precision), 0), precision.dtype)
            gram = operator.compute_feature_gram(precision, no_columns)
            capacitance = gram + jnp.eye(len(gram), dtype=gram.dtype)
            return Whitener.from_cholesky(Cholesky.factorize_with_jitter(capacitance))

        precision = 1 / noise
        return cls(operator, precision, map_columns(factorize, precision))

    @property
    @override
    def factor_count(self) -> int:
        return count_factors(self.factors)

    @override
    def solve(self, R: Float[Array, "n c"]) -> Float[Array, "n c"]:
        projection = self.operator.multiply_features_transposed(self.precision * R)
        fitted = self.operator.multiply_features(solve_per_column(self.factors, projection))
        return self.precision * (R - fitted)

    @override
    def estimate_logdet(self) -> Float[Array, " k"]:
        return jax.vmap(Whitener.compute_logdet)(self.factors) - jnp.log(self.precision).sum(0)

    @override
    def replace_operator(self, operator: LinearOperator | None) -> Self:
        return self.replace(operator=operator)


class WeightedFactorization(Factorization):
    """K + diag(λ/weight), from a factor of S K S + λI, where S = diag(√weight).

    This form allows a weight of 0, which is infinite noise: the solution is 0 in that row, and the
    log determinant is infinite.
    """

    sqrt_weight: Float[Array, "n 1"]
    factor: Cholesky | PanelCholesky | RefinedInverse

    @classmethod
    def build_by_panels(cls, pairs: Pairs, sqrt_weight: Float[Array, "n 1"], lam: Scalar) -> Self:
        """Factorize from `pairs` = `kernel.prepare(X, X)`, by `factorize_by_panels`."""

        def compute_entries(intermediates: PyTree, left: jax.Array, right: jax.Array) -> jax.Array:
            ridge = jnp.where(jnp.eye(len(left), len(right), dtype=bool), lam, 0)
            return left * pairs.compute_entries(intermediates) * right.T + ridge

        def compute_block(rows: slice, columns: slice) -> jax.Array:
            intermediates = pairs.compute_intermediates(
                index_leaves(pairs.rows, rows), index_leaves(pairs.columns, columns)
            )
            return run_fused_loop(
                compute_entries, intermediates, sqrt_weight[rows], sqrt_weight[columns]
            )

        factor = factorize_by_panels(compute_block, len(sqrt_weight), sqrt_weight.dtype)
        return cls(sqrt_weight, factor)

    @classmethod
    def build_by_inversion(
        cls, operator: LinearOperator, sqrt_weight: Float[Array, "n 1"], lam: Scalar
    ) -> Self:
        """Factorize differentiably, with an explicit inverse factor. See `RefinedInverse`."""
        M = sqrt_weight * operator.to_dense() * sqrt_weight.T
        return cls(sqrt_weight, RefinedInverse.invert(lam * jnp.eye(len(M), dtype=M.dtype) + M))

    @property
    @override
    def factor_count(self) -> int:
        return 1

    @override
    def solve(self, R: Float[Array, "n c"]) -> Float[Array, "n c"]:
        return self.sqrt_weight * self.factor.solve(self.sqrt_weight * R)

    @override
    def estimate_logdet(self) -> Float[Array, " k"]:
        return self.factor.compute_logdet() - 2 * jnp.log(self.sqrt_weight).sum(0)
