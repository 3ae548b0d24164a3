"""Ridge regression as a linear smoother, in differentiable dense linear algebra.

Row i has the precision pᵢ = (second derivative of its loss)/2λ, which is weight/λ for the squared
loss. S is the smoother matrix, which maps targets to fitted values, and Sᵢᵢ is the leverage of row
i. B is the basis of the null space. `ExactSmoother` factorizes an n × n matrix, and
`NystromSmoother` an m × m matrix.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple, override

import jax
import jax.numpy as jnp
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float

from rkhs_jax._runtime.arrays import divide_or_zero, dot, dot_transposed
from rkhs_jax.linalg import products
from rkhs_jax.linalg.cholesky import Cholesky
from rkhs_jax.linalg.constrained_inverse import (
    ConstrainedInverse,
    FormAndLogdet,
    compute_constrained_eigenpairs,
    compute_constrained_form,
    compute_constrained_inverse,
    compute_constrained_resolvent,
)
from rkhs_jax.linalg.factorizations import WeightedFactorization
from rkhs_jax.linalg.inverse import RefinedInverse, compute_forms_and_logdet, whiten_rows
from rkhs_jax.linalg.least_squares import LeastSquaresBasis
from rkhs_jax.linalg.nystrom import NystromMatrix
from rkhs_jax.linalg.operators import KernelMatrix
from rkhs_jax.linalg.saddle_point import solve_saddle_point
from rkhs_jax.solvers.config import SolverConfig
from rkhs_jax.solvers.initialization import compute_null_basis, find_centers
from rkhs_jax.solvers.problem import Problem
from rkhs_jax.space.geometry import safe_sqrt

# The rounding error that a faster accumulation may add to a Hessian whose penalty term is 1.
_GRAM_TOLERANCE = 1e-5


class NullPartFit(NamedTuple):
    coefficients: Float[Array, "q c"]  # In the user's basis of the null space.
    residuals: Float[Array, "n c"]


class Influence(NamedTuple):
    variances: Float[Array, " n"]  # The posterior variance vᵢ of each row.
    leverage_complements: Float[Array, " n"]  # 1 − Sᵢᵢ = 1 − pᵢvᵢ.
    residuals: Float[Array, "n c"]  # y − Sy.


class PosteriorFactors(NamedTuple):
    weights: Float[Array, "m c"]  # The weights of the posterior mean on the centers Z.
    explained_factor: Float[Array, "m m"]  # `Uncertainty.learnt`.
    coefficient_factor: jax.Array  # `Uncertainty.unsure`.


class Spectrum(NamedTuple):
    """The spectrum of the weighted kernel matrix, with the null space projected out."""

    eigenvalues: Float[Array, " m"]
    squared_projections: Float[Array, " m"]  # Of y on each eigenvector, summed over outputs.
    squared_remainder: jax.Array  # The squared norm of y outside the span of the eigenvectors.


class SpectralPath(NamedTuple):
    """The eigenvalues of `Spectrum`, and the solutions for k values of λ."""

    eigenvalues: Float[Array, " m"]
    weights: Float[Array, "m k"]
    residuals: Float[Array, "n k"]
    leverage_complements: Float[Array, "n k"]


class DenseFeatures(NamedTuple):
    features: Float[Array, "n r"]  # [Φ, B].
    penalty: Float[Array, "r r"]  # The matrix of ‖f‖² in the coefficients of `features`.


class _WeightedKernel(NamedTuple):
    sqrt_p: Float[Array, "n 1"]
    matrix: Float[Array, "n n"]  # diag(√p) K diag(√p).


class _Eigendecomposition(NamedTuple):
    eigenvalues: Float[Array, " m"]
    eigenvectors: jax.Array
    projections: Float[Array, "m c"]  # Of y on each eigenvector.


class _NormalEquations(NamedTuple):
    gram: Float[Array, "r r"]  # [Φ, B]ᵀ diag(p) [Φ, B].
    rhs: Float[Array, "r c"]  # [Φ, B]ᵀ diag(p) y.


class _WhitenedPosterior(NamedTuple):
    """The posterior f = [K, B] Wᵀ(θ + ε), where ε is standard normal."""

    W: Float[Array, "r r"]  # Lower triangular.
    theta: Float[Array, "r c"]


class Smoother(abc.ABC):
    """The interface of both smoothers.

    In every method, `p` and `weight` have shape (n,), and `y` has shape (n, c). The smoother
    reproduces the null space exactly, so `null_basis.remove_fit` does not change the residuals.
    """

    Z: jax.Array  # The centers.
    center_mask: jax.Array | None = None  # Which Nyström centers are numerically independent.

    def __init__(self, problem: Problem) -> None:
        self.kernel = problem.kernel
        self.X = problem.samples.X
        user_basis, self.basis_transform = compute_null_basis(problem)
        self.null_basis = LeastSquaresBasis.build(
            dot(user_basis, self.basis_transform), problem.samples.active
        )

    def fit_null_part(self, p: jax.Array, y: jax.Array, weights: jax.Array) -> NullPartFit:
        """Fit the null space to the residuals of the expansion with `weights` on Z."""
        residuals = y - products.multiply_kernel(self.kernel, self.X, self.Z, weights)
        coefficients = self.null_basis.fit_coefficients(p, residuals)
        return NullPartFit(
            dot(self.basis_transform, coefficients),
            residuals - dot(self.null_basis.values, coefficients),
        )

    def is_ill_conditioned(self, p: jax.Array) -> jax.Array:
        """Return whether the estimated relative rounding error exceeds 1e-2."""
        return self.estimate_condition(p) * jnp.finfo(p.dtype).eps > 1e-2

    @abc.abstractmethod
    def estimate_condition(self, p: jax.Array) -> jax.Array:
        """Estimate the factor by which rounding errors are amplified."""

    @abc.abstractmethod
    def compute_evidence(self, p: jax.Array, y: jax.Array) -> FormAndLogdet:
        """Compute the minimum and the log determinant of the quadratic Σ p (f − y)² + ‖f‖²."""

    @abc.abstractmethod
    def compute_influence(self, p: jax.Array, y: jax.Array) -> Influence:
        """Compute each row's posterior variance, leverage complement and residual."""

    @abc.abstractmethod
    def compute_posterior(self, p: jax.Array, y: jax.Array) -> PosteriorFactors:
        """Compute the weights of the fit and the two factors of `PosteriorCovariance`."""

    @abc.abstractmethod
    def compute_spectrum(self, weight: jax.Array, y: jax.Array) -> Spectrum:
        """Decompose `y`, whose trend must be removed, along the kernel's eigenvectors."""

    @abc.abstractmethod
    def compute_path(self, weight: jax.Array, y: jax.Array, lams: jax.Array) -> SpectralPath:
        """Smooth `y`, whose trend must be removed, for each of `lams`."""

    @abc.abstractmethod
    def compute_features(self) -> DenseFeatures:
        """Compute the dense feature matrix and its penalty matrix."""


class ExactSmoother(Smoother):
    """The smoother whose centers are all n points."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.Z = self.X
        self.operator = KernelMatrix(self.kernel, self.X).store_entries()

    def _compute_weighted_kernel(self, p: jax.Array) -> _WeightedKernel:
        sqrt_p = safe_sqrt(p)[:, None]
        return _WeightedKernel(sqrt_p, sqrt_p * self.operator.to_dense() * sqrt_p.T)

    @override
    def estimate_condition(self, p: jax.Array) -> jax.Array:
        return dot(jnp.abs(self.operator.compute_rows(_get_sample_slice(len(p)))), p).mean()

    @override
    def compute_evidence(self, p: jax.Array, y: jax.Array) -> FormAndLogdet:
        sqrt_p, M = self._compute_weighted_kernel(p)
        basis = self.null_basis
        return compute_constrained_form(
            jnp.eye(len(M), dtype=M.dtype) + M,
            sqrt_p * basis.remove_fit(p, y),
            sqrt_p * basis.values,
            basis.factorize_form,
        )

    @override
    def compute_influence(self, p: jax.Array, y: jax.Array) -> Influence:
        sqrt_p, M = self._compute_weighted_kernel(p)
        basis = self.null_basis
        resolvent = compute_constrained_resolvent(
            M, sqrt_p * basis.remove_fit(p, y), sqrt_p * basis.values, basis.factorize_form
        )
        return Influence(
            variances=divide_or_zero(resolvent.leverage, p),
            leverage_complements=resolvent.diagonal,
            residuals=divide_or_zero(resolvent.solution, sqrt_p),
        )

    def compute_residual_matrix(self, p: jax.Array) -> ConstrainedInverse:
        """Compute I − S in its symmetric form, and the leverages."""
        sqrt_p, M = self._compute_weighted_kernel(p)
        basis = self.null_basis
        return compute_constrained_inverse(M, sqrt_p * basis.values, basis.factorize_form)

    @override
    def compute_posterior(self, p: jax.Array, y: jax.Array) -> PosteriorFactors:
        sqrt_p = safe_sqrt(p)[:, None]
        basis = self.null_basis
        factorization = WeightedFactorization.build_by_inversion(self.operator, sqrt_p, 1.0)
        assert isinstance(factorization.factor, RefinedInverse)
        solution = solve_saddle_point(
            factorization, basis.values, basis.remove_fit(p, y), basis.factorize_form
        )
        schur_complement = solution.schur_complement
        coefficient_factor = schur_complement.factor.whiten(
            jnp.hstack([-schur_complement.solved_basis[:, :, 0], self.basis_transform.T])
        )
        explained_factor = factorization.factor.whitener * sqrt_p.T
        return PosteriorFactors(solution.weights, explained_factor, coefficient_factor)

    def _diagonalize_kernel(self, weight: jax.Array, y: jax.Array) -> _Eigendecomposition:
        sqrt_weight, M = self._compute_weighted_kernel(weight)
        Q = sqrt_weight * self.null_basis.orthonormalize_columns(weight)
        eigenpairs = compute_constrained_eigenpairs(M, Q)
        projections = dot(eigenpairs.vectors.T, sqrt_weight * y)
        return _Eigendecomposition(
            eigenpairs.values, eigenpairs.vectors, eigenpairs.is_feasible[:, None] * projections
        )

    @override
    def compute_spectrum(self, weight: jax.Array, y: jax.Array) -> Spectrum:
        eigenvalues, _, projections = self._diagonalize_kernel(weight, y)
        return Spectrum(eigenvalues, jnp.sum(projections**2, 1), jnp.zeros((), y.dtype))

    @override
    def compute_path(self, weight: jax.Array, y: jax.Array, lams: jax.Array) -> SpectralPath:
        eigenvalues, eigenvectors, projections = self._diagonalize_kernel(weight, y)
        sqrt_weight = safe_sqrt(weight)[:, None]
        shrinkage = 1 / (eigenvalues[:, None] + lams)
        dual_weights = dot(eigenvectors, shrinkage * projections)
        return SpectralPath(
            eigenvalues,
            sqrt_weight * dual_weights,
            divide_or_zero(lams * dual_weights, sqrt_weight),
            lams * dot(eigenvectors**2, shrinkage),
        )

    @override
    def compute_features(self) -> DenseFeatures:
        K = self.operator.to_dense()
        identity = jnp.eye(len(K), dtype=K.dtype)
        jitter = 10 * jnp.finfo(K.dtype).eps * jnp.trace(K) * identity
        L = jnp.linalg.cholesky(K + jax.lax.stop_gradient(jitter))
        return DenseFeatures(
            jnp.hstack([L, self.null_basis.values]),
            block_diag(identity, self.null_basis.redundancy_matrix),
        )


class NystromSmoother(Smoother):
    """The smoother on m centers Z, with the features Φ = K(X, Z) Tᵀ.

    The whitener T is a constant under differentiation, so the derivative of K(Z, Z) enters through
    `center_gram` = T K(Z, Z) Tᵀ.
    """

    def __init__(self, problem: Problem, config: SolverConfig, key: jax.Array) -> None:
        super().__init__(problem)
        pivots, self.Z = find_centers(problem, config, key)
        self.operator = NystromMatrix(self.kernel, self.X, self.Z, pivots.whitener)
        self.center_mask = pivots.is_valid
        self.center_gram = self.operator.compute_center_gram() + jnp.diag(~pivots.is_valid)
        self.penalty = block_diag(self.center_gram, self.null_basis.redundancy_matrix)
        null_identity = jnp.eye(self.null_basis.column_count, dtype=pivots.whitener.dtype)
        self.feature_transform = block_diag(pivots.whitener, null_identity)

    def _map_rows(self, fn: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """Apply `fn` to [K(X, Z), B] in tiles of rows, and concatenate the results."""
        return self.operator.map_kernel_rows(fn, self.null_basis.values)

    def _build_normal_equations(
        self, p: jax.Array, y: jax.Array, tolerance: float | None = None
    ) -> _NormalEquations:
        rank = len(self.penalty)
        p = jnp.where(p > 0, p, jnp.finfo(p.dtype).tiny)  # √p is not differentiable at 0.
        extra_columns = jnp.hstack([self.null_basis.values, y])
        augmented_gram = self.operator.compute_feature_gram(p, extra_columns, tolerance)
        return _NormalEquations(augmented_gram[:rank, :rank], augmented_gram[:rank, rank:])

    @override
    def estimate_condition(self, p: jax.Array) -> jax.Array:
        K = self.operator.compute_kernel_rows(_get_sample_slice(len(p)))
        T = self.operator.whitener
        return jnp.maximum(jnp.abs(K).mean() * p.sum(), jnp.abs(T).max() ** 2 * K.max())

    @override
    def compute_evidence(self, p: jax.Array, y: jax.Array) -> FormAndLogdet:
        y = self.null_basis.remove_fit(p, y)
        gram, rhs = self._build_normal_equations(p, y, _GRAM_TOLERANCE)
        forms, logdet = compute_forms_and_logdet(gram + self.penalty, rhs)
        prior_logdet = Cholesky.factorize_symmetrized(self.center_gram).compute_logdet()
        return FormAndLogdet(jnp.sum(p[:, None] * y * y) - jnp.trace(forms), logdet - prior_logdet)

    def _solve_normal_equations(
        self, p: jax.Array, y: jax.Array, tolerance: float | None = None
    ) -> _WhitenedPosterior:
        gram, rhs = self._build_normal_equations(p, y, tolerance)
        factor = Cholesky.factorize_symmetrized(gram + self.penalty)
        return _WhitenedPosterior(factor.whiten(self.feature_transform), factor.whiten(rhs))

    @override
    def compute_influence(self, p: jax.Array, y: jax.Array) -> Influence:
        y = self.null_basis.remove_fit(p, y)
        W, theta = self._solve_normal_equations(p, y, _GRAM_TOLERANCE)
        weights = dot_transposed(W, theta)

        def compute_moments(K: jax.Array) -> jax.Array:
            """Return the variance in column 0, and the means in the other columns."""
            variance = sum(jnp.sum(u * u, 1, keepdims=True) for u in whiten_rows(K, W))
            return jnp.hstack([variance, dot(K, weights)])

        moments = self._map_rows(compute_moments)
        return Influence(moments[:, 0], 1 - p * moments[:, 0], y - moments[:, 1:])

    @override
    def compute_posterior(self, p: jax.Array, y: jax.Array) -> PosteriorFactors:
        W, theta = self._solve_normal_equations(p, self.null_basis.remove_fit(p, y))
        m = len(self.Z)
        coefficient_factor = jnp.hstack([W[:, :m], dot(W[:, m:], self.basis_transform.T)])
        prior_factor = Cholesky.factorize_symmetrized(self.center_gram)
        explained_factor = prior_factor.whiten(self.operator.whitener)
        return PosteriorFactors(dot_transposed(W, theta)[:m], explained_factor, coefficient_factor)

    def _diagonalize_kernel(self, weight: jax.Array, y: jax.Array) -> _Eigendecomposition:
        """Return eigenfunctions orthogonal to the null space, as coefficients of [K(X, Z), B]."""
        m = len(self.Z)
        null_factor = self.null_basis.factorize_gram(weight)
        gram, rhs = self._build_normal_equations(weight, y)
        cross_gram = null_factor.whiten(gram[m:, :m])
        prior_factor = Cholesky.factorize_symmetrized(self.center_gram)
        schur_complement = gram[:m, :m] - dot(cross_gram.T, cross_gram)
        eigenvalues, V = jnp.linalg.eigh(
            prior_factor.whiten(prior_factor.whiten(schur_complement).T)
        )
        V = prior_factor.unwhiten(V)
        coefficients = jnp.vstack(
            [dot(self.operator.whitener.T, V), -null_factor.unwhiten(dot(cross_gram, V))]
        )
        return _Eigendecomposition(
            jnp.maximum(eigenvalues, 0), coefficients, dot_transposed(V, rhs[:m])
        )

    @override
    def compute_spectrum(self, weight: jax.Array, y: jax.Array) -> Spectrum:
        eigenvalues, _, projections = self._diagonalize_kernel(weight, y)
        squared_projections = divide_or_zero(
            jnp.sum(projections**2, 1),
            jnp.where(eigenvalues > 1e-15 * eigenvalues[-1], eigenvalues, 0),
        )
        squared_remainder = jnp.maximum(dot(weight, y * y).sum() - squared_projections.sum(), 0)
        return Spectrum(eigenvalues, squared_projections, squared_remainder)

    @override
    def compute_path(self, weight: jax.Array, y: jax.Array, lams: jax.Array) -> SpectralPath:
        eigenvalues, eigenvectors, projections = self._diagonalize_kernel(weight, y)
        shrinkage = 1 / (eigenvalues[:, None] + lams)
        weights = dot(eigenvectors, shrinkage * projections)

        def compute_moments(K: jax.Array) -> jax.Array:
            """Return the means and the variances, stacked along axis 1."""
            return jnp.stack([dot(K, weights), dot(dot(K, eigenvectors) ** 2, shrinkage)], 1)

        moments = self._map_rows(compute_moments)
        Q = self.null_basis.orthonormalize_columns(weight)
        variances = moments[:, 1] + jnp.sum(Q**2, 1, keepdims=True)
        return SpectralPath(
            eigenvalues, weights[: len(self.Z)], y - moments[:, 0], 1 - weight[:, None] * variances
        )

    @override
    def compute_features(self) -> DenseFeatures:
        features = self._map_rows(lambda K: dot(K, self.feature_transform.T))
        return DenseFeatures(features, self.penalty)


def _get_sample_slice(row_count: int) -> slice:
    """Select about 64 evenly spaced rows."""
    return slice(None, None, max(row_count // 64, 1))


def build_smoother(problem: Problem, config: SolverConfig, key: jax.Array) -> Smoother:
    """Build a `NystromSmoother` if `problem` has centers, and otherwise an `ExactSmoother`."""
    if problem.center_count is None:
        return ExactSmoother(problem)
    return NystromSmoother(problem, config, key)
