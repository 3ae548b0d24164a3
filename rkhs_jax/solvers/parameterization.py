"""Coordinates in which the objective is minimized: values, penalty, gradient and Newton system.

`DualParameterization` has a weight for every point, and takes gradients in the metric of the RKHS.
`NystromParameterization` has one coordinate for each of m orthonormal functions. The Euclidean
metric on the weights would put an extra factor K in the Hessian.
"""

from collections.abc import Callable
from typing import NamedTuple, override

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.arrays import dot, index_leaves
from rkhs_jax._runtime.pytree import Pytree, static
from rkhs_jax.data.samples import Samples
from rkhs_jax.linalg.cholesky import Cholesky, Whitener, map_columns, solve_per_column
from rkhs_jax.linalg.factorizations import (
    CholeskyFactorization,
    Factorization,
    WoodburyFactorization,
)
from rkhs_jax.linalg.nystrom import NystromMatrix
from rkhs_jax.linalg.operators import LinearOperator
from rkhs_jax.linalg.pivoting import Pivots
from rkhs_jax.linalg.saddle_point import (
    IterativeSolution,
    SaddlePointPreconditioner,
    solve_saddle_point_iteratively,
)
from rkhs_jax.solvers.shared_hessian import SharedHessian, split_curvature

MAX_CG_STEPS = 500  # In one linear solve. Each step takes one kernel product.


class Gradient(NamedTuple):
    """A gradient of the objective, or the right-hand side of a Newton system."""

    rkhs: jax.Array  # For the RKHS component.
    null: jax.Array  # For the null-space component.


class Iterate(Pytree):
    """A function, as its coordinates and the values of its RKHS component at the data.

    The values are linear in the coordinates, so iterates add and scale without a kernel product.
    """

    coefficients: jax.Array  # Of the RKHS component, with shape (dimension, c).
    null_coefficients: jax.Array  # Shape (p, c).
    rkhs_values: jax.Array  # Shape (n, c).


class LinearSolution(NamedTuple):
    step: Iterate
    residual: jax.Array  # In the units of the fitted values. It is 0 for a direct solve.


type Preconditioner = SaddlePointPreconditioner | Whitener | SharedHessian
#: `should_stop(step, residual, cg_steps)`, for an iterative solve.
type StoppingRule = Callable[[Iterate, jax.Array, jax.Array], jax.Array]


class Parameterization(Pytree):
    """The objective as a function of an `Iterate`."""

    samples: Samples
    lam: jax.Array
    null_basis: jax.Array  # B: the basis of the null space at the data.
    kernel_diagonal: jax.Array
    shift_invariant: jax.Array | None  # The result of `is_shift_invariant`: 1 for a softmax.
    features: NystromMatrix | None  # This and `pivots` are None if `SolverConfig.rank` is 0.
    pivots: Pivots | None

    def compute_values(self, iterate: Iterate) -> jax.Array:
        """The fitted values at the data."""
        return iterate.rkhs_values + dot(self.null_basis, iterate.null_coefficients)

    def compute_objective(self, iterate: Iterate) -> jax.Array:
        loss = self.samples.compute_losses(self.compute_values(iterate)).sum()
        return loss + self.lam * self.compute_inner_product(iterate, iterate)

    def build_zero_iterate(self) -> Iterate:
        sizes = self.dimension, self.null_basis.shape[1], len(self.null_basis)
        return Iterate(
            *(jnp.zeros((size, self.samples.output_count), self.lam.dtype) for size in sizes)
        )

    def center_outputs[T](self, tree: T) -> T:
        """Subtract the mean over outputs, if only the penalty depends on it."""
        if (invariant := self.shift_invariant) is None:
            return tree
        return jax.tree.map(lambda leaf: leaf - invariant * leaf.mean(1, keepdims=True), tree)

    @property
    def min_penalty_curvature(self) -> jax.Array:
        """A lower bound on the penalty's curvature in the fitted values, from ‖K‖ ≤ trace K."""
        trace = jnp.sum(self.kernel_diagonal, where=self.samples.weight > 0)
        return 2 * self.lam / jnp.maximum(trace, 1e-12 * self.lam)

    @property
    def row_penalty_curvature(self) -> jax.Array:
        """The penalty's curvature in each row's value, with the other values unconstrained."""
        return 2 * self.lam / jnp.maximum(self.kernel_diagonal[:, None], 1e-12 * self.lam)

    def compute_curvature_change(self, old: jax.Array, new: jax.Array) -> jax.Array:
        """The mean relative difference between two curvatures, from 0 to 1."""
        return self.samples.compute_mean(
            jnp.abs(new - old) / (new + old + self.min_penalty_curvature)
        )

    def factorize_hessian(self, curvature: jax.Array) -> Whitener:
        """Factors of [Φ, B]ᵀ diag(curvature) [Φ, B] + 2λ [I, 0], for each column of `curvature`."""
        features = self.features
        assert features is not None and self.pivots is not None
        is_zero_column = jnp.all(self.null_basis == 0, 0)
        ridge = jnp.full(len(self.pivots.is_valid), 2 * self.lam)
        penalty = jnp.diag(jnp.concatenate([ridge, is_zero_column]))

        def factorize(column: jax.Array) -> Whitener:
            gram = features.compute_feature_gram(column, self.null_basis, 0.2 * self.lam)
            return Whitener.from_cholesky(Cholesky.factorize_with_jitter(gram + penalty))

        return map_columns(factorize, curvature)

    @property
    def dimension(self) -> int:
        """The number of coordinates of the RKHS component, for each output."""
        raise NotImplementedError

    def compute_rkhs_values(self, coefficients: jax.Array) -> jax.Array:
        """The values of the RKHS component at the data."""
        raise NotImplementedError

    def compute_weights(self, coefficients: jax.Array) -> jax.Array:
        """The weights on the centers."""
        raise NotImplementedError

    def compute_inner_product(self, f: Iterate, g: Iterate) -> jax.Array:
        """⟨f, g⟩ in the RKHS."""
        raise NotImplementedError

    def compute_gradient(self, loss_gradient: jax.Array, iterate: Iterate) -> Gradient:
        """The objective's gradient. It is linear in both arguments, so it also applies Hessians."""
        raise NotImplementedError

    def compute_slope(self, gradient: Gradient, direction: Iterate) -> jax.Array:
        """The directional derivative along `direction`."""
        raise NotImplementedError

    def build_preconditioner(self, curvature: jax.Array) -> Preconditioner:
        raise NotImplementedError

    def can_reuse_preconditioner(self, old: jax.Array, new: jax.Array) -> jax.Array:
        """Whether a preconditioner built for the `old` curvature is adequate for the `new`."""
        raise NotImplementedError

    def solve_newton_system(
        self,
        preconditioner: Preconditioner,
        curvature: jax.Array,
        rhs: Gradient,
        should_stop: StoppingRule | None,
    ) -> LinearSolution:
        """Apply the approximate inverse Hessian of an objective whose loss has this `curvature`.

        `should_stop` may be None for a parameterization that solves directly.
        """
        raise NotImplementedError

    def from_features(self, theta: jax.Array, null_coefficients: jax.Array) -> Iterate:
        """The function Φθ + Bβ."""
        raise NotImplementedError

    def to_features(self, iterate: Iterate) -> jax.Array:
        """The inner products of a function with the whitened features."""
        raise NotImplementedError


class DualParameterization(Parameterization):
    """f = Σ wᵢ K(·, xᵢ) + Bβ. The minimizer has L′ + 2λw = 0 and Bᵀw = 0."""

    kernel_matrix: LinearOperator
    diagonal_correction: jax.Array | None  # For K − ΦΦᵀ in the low-rank preconditioner, if any.
    dense: bool = static()

    @property
    @override
    def dimension(self) -> int:
        return len(self.null_basis)

    @override
    def compute_rkhs_values(self, coefficients: jax.Array) -> jax.Array:
        return self.kernel_matrix.multiply(coefficients)

    @override
    def compute_weights(self, coefficients: jax.Array) -> jax.Array:
        return jnp.where(self.samples.active, coefficients, 0)

    @override
    def compute_inner_product(self, f: Iterate, g: Iterate) -> jax.Array:
        return jnp.sum(f.coefficients * g.rkhs_values)

    @override
    def compute_gradient(self, loss_gradient: jax.Array, iterate: Iterate) -> Gradient:
        w = iterate.coefficients
        return Gradient(loss_gradient + 2 * self.lam * w, dot(self.null_basis.T, w))

    @override
    def compute_slope(self, gradient: Gradient, direction: Iterate) -> jax.Array:
        null_term = 2 * self.lam * jnp.sum(gradient.null * direction.null_coefficients)
        return jnp.sum(gradient.rkhs * self.compute_values(direction)) - null_term

    @override
    def build_preconditioner(self, curvature: jax.Array) -> SaddlePointPreconditioner:
        noise = 2 * self.lam / curvature
        factorization: Factorization
        if self.dense:
            factorization = CholeskyFactorization.build(self.kernel_matrix, noise)
        else:
            assert self.features is not None and self.diagonal_correction is not None
            noise += self.diagonal_correction
            factorization = WoodburyFactorization.build(self.features, noise)
        # The solvers carry it through loops and conditionals, which would copy the features.
        return SaddlePointPreconditioner.build(factorization, self.null_basis).remove_operands()

    @override
    def can_reuse_preconditioner(self, old: jax.Array, new: jax.Array) -> jax.Array:
        # Each row with a large change costs about one CG step, however small a fraction they are.
        ratio = (old + self.row_penalty_curvature) / (new + self.row_penalty_curvature)
        changed_count = jnp.sum(jnp.maximum(ratio, 1 / ratio) > (1.5 if self.dense else 4))
        is_similar = self.compute_curvature_change(old, new) < 0.05
        return is_similar & (changed_count <= max(8, self.dimension // 256))

    def solve_scaled_system(
        self,
        preconditioner: Preconditioner,
        curvature: jax.Array,
        rhs: Gradient,
        should_stop: StoppingRule,
    ) -> LinearSolution:
        """`solve_newton_system`, for an `rhs.rkhs` that is already divided by `curvature`."""
        assert isinstance(preconditioner, SaddlePointPreconditioner)

        def to_iterate(state: IterativeSolution) -> Iterate:
            return Iterate(state.weights, state.null_coefficients, state.kernel_product)

        def is_finished(state: IterativeSolution) -> jax.Array:
            stop = should_stop(to_iterate(state), state.residual, state.steps)
            return stop | (state.steps >= MAX_CG_STEPS)

        noise = 2 * self.lam / curvature
        final = solve_saddle_point_iteratively(
            self.kernel_matrix,
            noise,
            preconditioner.restore_operands(self.features, self.null_basis),
            rhs.rkhs,
            rhs.null,
            is_finished,
        )
        return LinearSolution(to_iterate(final), final.residual)

    @override
    def solve_newton_system(
        self,
        preconditioner: Preconditioner,
        curvature: jax.Array,
        rhs: Gradient,
        should_stop: StoppingRule | None,
    ) -> LinearSolution:
        assert should_stop is not None
        scaled_rhs = Gradient(rhs.rkhs / curvature, rhs.null)
        return self.solve_scaled_system(preconditioner, curvature, scaled_rhs, should_stop)

    @override
    def from_features(self, theta: jax.Array, null_coefficients: jax.Array) -> Iterate:
        assert self.features is not None and self.pivots is not None
        zeros = self.build_zero_iterate().coefficients
        weights = zeros.at[self.pivots.index].add(self.features.compute_weights(theta))
        return Iterate(weights, null_coefficients, self.features.multiply_features(theta))

    @override
    def to_features(self, iterate: Iterate) -> jax.Array:
        assert self.features is not None
        return self.features.multiply_features_transposed(iterate.coefficients)


class NystromParameterization(Parameterization):
    """f = Φθ + Bβ on m centers, with ‖f‖ = ‖θ‖."""

    features: NystromMatrix
    pivots: Pivots
    # The rank of each output's update to a `SharedHessian`, or 0 for one factor per output.
    correction_rank: int = static(default=0)

    @property
    @override
    def dimension(self) -> int:
        return len(self.pivots.is_valid)

    @override
    def compute_rkhs_values(self, coefficients: jax.Array) -> jax.Array:
        return self.features.multiply_features(coefficients)

    @override
    def compute_weights(self, coefficients: jax.Array) -> jax.Array:
        return self.features.compute_weights(coefficients)

    @override
    def compute_inner_product(self, f: Iterate, g: Iterate) -> jax.Array:
        return jnp.sum(f.coefficients * g.coefficients)

    @override
    def compute_gradient(self, loss_gradient: jax.Array, iterate: Iterate) -> Gradient:
        return Gradient(
            self.features.multiply_features_transposed(loss_gradient)
            + 2 * self.lam * iterate.coefficients,
            dot(self.null_basis.T, loss_gradient),
        )

    @override
    def compute_slope(self, gradient: Gradient, direction: Iterate) -> jax.Array:
        rkhs_term = jnp.sum(gradient.rkhs * direction.coefficients)
        return rkhs_term + jnp.sum(gradient.null * direction.null_coefficients)

    @override
    def build_preconditioner(self, curvature: jax.Array) -> Whitener | SharedHessian:
        if not self.correction_rank:
            return self.factorize_hessian(curvature)
        split = split_curvature(curvature, self.correction_rank)
        shared_factor = index_leaves(self.factorize_hessian(split.shared), 0)
        return SharedHessian.build(shared_factor, self.features, self.null_basis, split)

    @override
    def can_reuse_preconditioner(self, old: jax.Array, new: jax.Array) -> jax.Array:
        # Stale curvature on a few rows would suppress the step in a direction that is now flat.
        is_overestimated = old + self.row_penalty_curvature > 30 * (
            new + self.row_penalty_curvature
        )
        return (self.compute_curvature_change(old, new) < 0.25) & ~is_overestimated.any()

    @override
    def solve_newton_system(
        self,
        preconditioner: Preconditioner,
        curvature: jax.Array,
        rhs: Gradient,
        should_stop: StoppingRule | None,
    ) -> LinearSolution:
        if isinstance(preconditioner, SharedHessian):
            stacked = preconditioner.solve(jnp.concatenate(rhs))
        else:
            assert isinstance(preconditioner, Whitener)
            stacked = solve_per_column(preconditioner, jnp.concatenate(rhs))
        step = self.from_features(*jnp.split(stacked, [self.dimension]))
        return LinearSolution(step, jnp.zeros_like(step.rkhs_values))

    @override
    def from_features(self, theta: jax.Array, null_coefficients: jax.Array) -> Iterate:
        return Iterate(theta, null_coefficients, self.compute_rkhs_values(theta))

    @override
    def to_features(self, iterate: Iterate) -> jax.Array:
        return iterate.coefficients
