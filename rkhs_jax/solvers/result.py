"""The result that every solver returns, and its conversion to a `Solution`."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.arrays import index_leaves
from rkhs_jax._runtime.precision import round_to_float32
from rkhs_jax._runtime.pytree import Pytree
from rkhs_jax._runtime.status import Status, StatusCode
from rkhs_jax.backends.sharding import replicate_arrays
from rkhs_jax.solvers.problem import Problem
from rkhs_jax.solvers.solution import Solution
from rkhs_jax.space.function import Function
from rkhs_jax.space.null_space import NullPart


class SolverResult(Pytree):
    """The output of a solver. After a float64 call, floating-point fields are `SplitFloat64`."""

    weights: jax.Array  # On all points, on the selected centers, or on the user's centers.
    null_coefficients: jax.Array | None  # The null-space coefficients, in the user's basis.
    objective: jax.Array
    code: jax.Array  # A `StatusCode`.
    step_count: jax.Array
    error: jax.Array
    history: jax.Array | None
    center_indices: jax.Array | None = None
    center_mask: jax.Array | None = None  # Which centers are within the numerical rank.
    center_gains: jax.Array | None = None  # For `centers="auto"`.

    def finalize(self, problem: Problem, throw: bool) -> Self:
        """Reshape the coefficients to the output shape of f, and set them to NaN on failure."""
        failed = (
            self.code != StatusCode.CONVERGED if throw else self.code >= StatusCode.INVALID_DATA
        )
        nan_mask = jnp.where(failed, jnp.nan, 1)  # A factor, so that derivatives are NaN too.
        assert self.null_coefficients is not None
        weights, null = (
            nan_mask * array.reshape(len(array), *problem.samples.shape)
            for array in (self.weights, self.null_coefficients)
        )
        result = self.replace(
            weights=weights,
            null_coefficients=null if len(null) else None,
            objective=nan_mask * self.objective,
        )
        return replicate_arrays(result, problem.mesh)

    def build_solution(self, problem: Problem, objective_offset: float, eager: bool) -> Solution:
        """Build the `Solution`, without padding.

        `objective_offset` is the constant that merging duplicate rows removed from the objective.
        """
        X = problem.samples.X
        weights = self.weights
        if problem.center_count is None:
            centers = X
            if len(weights) != len(X):
                weights = index_leaves(weights, slice(len(X)))
        else:
            centers = problem.centers
            if centers is None:
                centers = index_leaves(X, self.center_indices)
            if eager and not (kept := np.array(self.center_mask)).all():
                kept[0] |= not kept.any()
                centers, weights = index_leaves((centers, weights), kept)
        function = Function.from_validated(
            problem.kernel, replicate_arrays(centers, problem.mesh), weights
        )
        null = (
            None
            if self.null_coefficients is None
            else NullPart(problem.null_space, self.null_coefficients)
        )
        objective, error, history = round_to_float32((self.objective, self.error, self.history))
        if objective_offset:
            objective = objective + np.asarray(objective_offset, objective.dtype)
        status = Status(self.code)
        lam = problem.lam.astype(objective.dtype)
        return Solution(
            function, null, objective, status, self.step_count, error, None, lam, history
        )
