"""Model selection criteria: functions `(kernel, X, y, *, lam, ...)` to minimize.

Each accepts `fit`'s `centers`, `sample_weight`, `intercept`, `null_space`, `precision` and `key`,
and selects its precision and reports failure as `fit` does. Each is exact with `centers`, and on up
to 8,192 rows. More rows are split into partitions of at most 2,048 neighboring rows, which are
treated as independent.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from rkhs_jax._runtime.arrays import get_padded_size, has_tracer, is_eager
from rkhs_jax._runtime.derivatives import (
    Pushforward,
    call_with_jvp_rule,
    detach,
    restrict_arguments,
)
from rkhs_jax._runtime.device import follow_device
from rkhs_jax._runtime.precision import is_split_float64, round_to_float32
from rkhs_jax._runtime.status import StatusCode, select_first_error
from rkhs_jax._runtime.types import ArrayInput, PyTree, Scalar
from rkhs_jax.gp import sufficient_statistics
from rkhs_jax.gp.partitions import has_discrete_targets, partition_samples, sum_over_partitions
from rkhs_jax.gp.types import CheckedResult, CriterionOptions, ProblemOptions
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.losses.base import Loss
from rkhs_jax.solvers.config import MAX_DENSE_ROWS, SolverConfig, build_solver_config
from rkhs_jax.solvers.options import SolverOptions, read_solver_options
from rkhs_jax.solvers.problem import Problem, read_problem
from rkhs_jax.solvers.selection import get_result_dtype, run_with_precision_fallback
from rkhs_jax.solvers.smooth_surrogate import build_smooth_surrogate
from rkhs_jax.space.objective import SQUARED

__all__ = ["gcv", "leave_one_out", "marginal_likelihood"]

MAX_EXACT_ROWS = 8192  # The maximum row count of a problem without centers that is not partitioned.

type _CompiledFunction[T] = Callable[[Problem, SolverConfig, SolverOptions], CheckedResult[T]]


@dataclasses.dataclass(frozen=True)
class Criterion:
    """A criterion, as a function of sufficient statistics that add over partitions.

    Attributes:
        compute_statistics: Returns the vector of statistics of one partition. Its last entry is a
            count, which depends on neither the kernel nor λ.
        combine_statistics: Returns the criterion, given each summed statistic as an argument.
    """

    compute_statistics: _CompiledFunction[jax.Array]
    combine_statistics: Callable[..., jax.Array]

    def __call__(
        self, problem: Problem, config: SolverConfig, options: SolverOptions
    ) -> CheckedResult[jax.Array]:
        statistics, status_code = sum_over_partitions(
            lambda partition: self.compute_statistics(partition, config, options), problem
        )
        value = self.combine_statistics(*statistics)
        status_code = select_first_error(
            (status_code > 0, status_code), (jnp.isnan(value), StatusCode.ROUNDING_ERROR)
        )
        return CheckedResult(value * jnp.where(status_code > 0, jnp.nan, 1), status_code)


LIKELIHOOD = Criterion(
    sufficient_statistics.compute_likelihood_statistics,
    lambda quadratic_form, log_normalizer, _: (quadratic_form + log_normalizer) / 2,
)
LEAVE_ONE_OUT = Criterion(
    sufficient_statistics.compute_leave_one_out_statistics,
    lambda total_loss, total_weight: total_loss / total_weight,
)
GCV = Criterion(
    sufficient_statistics.compute_gcv_statistics,
    lambda rss, residual_dof, n: n * rss / jnp.maximum(residual_dof, 0) ** 2,
)


@follow_device
def marginal_likelihood(
    kernel: Kernel | Callable[..., ArrayLike],
    X: ArrayInput,
    y: ArrayInput,
    *,
    lam: Scalar,
    **options: Unpack[CriterionOptions],
) -> jax.Array:
    """Compute the negative log marginal likelihood of a Gaussian process.

    −log p(y) = ½ yᵀ(K + λI)⁻¹y + ½ log det(K + λI) + ½ n log 2π, summed over outputs. An intercept
    or null space is integrated out under a flat prior. With `centers`, K is replaced by its Nyström
    approximation.

    Args:
        kernel: The prior covariance: a kernel, or any function of two points.
        X: The points, of shape (n, d) or (n,).
        y: The targets, of shape (n,) or (n, c).
        lam: The noise variance λ.
        options: `fit`'s `centers`, `sample_weight`, `intercept`, `null_space`, `precision` and
            `key`.

    Returns:
        A scalar, differentiable with respect to the kernel, `lam` and the data.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> y = np.sin(6 * X[:, 0])
        >>> value = rk.criteria.marginal_likelihood(rk.kernels.Gaussian(0.3), X, y, lam=0.1)
        >>> round(float(value), 1)
        4.9
    """
    return _evaluate_criterion(LIKELIHOOD, kernel, X, y, lam, SQUARED, **options)


@follow_device
def leave_one_out(
    kernel: Kernel | Callable[..., ArrayLike],
    X: ArrayInput,
    y: PyTree,
    *,
    lam: Scalar,
    loss: Loss | Callable[..., ArrayLike] = SQUARED,
    **options: Unpack[CriterionOptions],
) -> jax.Array:
    """Compute the leave-one-out loss Σ wᵢ loss(f₋ᵢ(xᵢ), yᵢ) / Σ wᵢ.

    f₋ᵢ is the fit without row i, and w is `sample_weight`. The result is exact for the squared
    loss. For other losses, f₋ᵢ is approximated by one Newton step from the fit on all rows.

    Args:
        kernel: A kernel, or any function of two points.
        X: The points, of shape (n, d) or (n,).
        y: The targets, of shape (n,) or (n, c), or a tuple or dict of arrays.
        lam: The regularization weight λ.
        loss: As in `fit`. A non-smooth loss is replaced by a smooth surrogate.
        options: `fit`'s `centers`, `sample_weight`, `outputs`, `intercept`, `null_space`,
            `precision` and `key`.

    Returns:
        A scalar, differentiable with respect to the kernel, `lam` and the data.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> y = np.sin(6 * X[:, 0])
        >>> value = rk.criteria.leave_one_out(rk.kernels.Gaussian(0.3), X, y, lam=0.1)
        >>> round(float(value), 2)
        0.01
    """
    return _evaluate_criterion(LEAVE_ONE_OUT, kernel, X, y, lam, loss, **options)


@follow_device
def gcv(
    kernel: Kernel | Callable[..., ArrayLike],
    X: ArrayInput,
    y: ArrayInput,
    *,
    lam: Scalar,
    **options: Unpack[CriterionOptions],
) -> jax.Array:
    """Compute the generalized cross-validation score n · RSS / (n − tr S)² of the ridge fit.

    RSS is the residual sum of squares, and S is the smoother matrix.

    Args:
        kernel: A kernel, or any function of two points.
        X: The points, of shape (n, d) or (n,).
        y: The targets, of shape (n,) or (n, c).
        lam: The regularization weight λ.
        options: `fit`'s `centers`, `sample_weight`, `intercept`, `null_space`, `precision` and
            `key`.

    Returns:
        A scalar, differentiable with respect to the kernel, `lam` and the data.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> y = np.sin(6 * X[:, 0])
        >>> round(float(rk.criteria.gcv(rk.kernels.Gaussian(0.3), X, y, lam=0.1)), 2)
        0.01
    """
    return _evaluate_criterion(GCV, kernel, X, y, lam, SQUARED, **options)


class PreparedProblem(NamedTuple):
    problem: Problem
    config: SolverConfig  # For one partition, if the problem is partitioned.


def prepare_problem(problem: Problem, max_partition_size: int | None = None) -> PreparedProblem:
    """Partition the rows, or if `max_partition_size` is None, pad them for an eager call."""
    samples = problem.samples
    if max_partition_size is None:
        if is_eager(detach(problem)):
            samples = samples.pad_rows(get_padded_size(len(samples.X)))
        return PreparedProblem(problem.replace(samples=samples), build_solver_config(problem))
    problem = problem.replace(samples=partition_samples(samples, max_partition_size))
    config = build_solver_config(problem, rows=problem.samples.X.shape[1])
    soft_intercept = problem.null_space.intercept and has_discrete_targets(samples)
    return PreparedProblem(
        problem, dataclasses.replace(config, regularize_intercept=soft_intercept)
    )


def _evaluate_criterion(
    criterion: Criterion,
    kernel: Kernel | Callable[..., ArrayLike],
    X: ArrayInput,
    y: PyTree,
    lam: Scalar,
    loss: Loss | Callable[..., ArrayLike],
    *,
    precision: str = "auto",
    key: int | jax.Array | None = None,
    **problem_options: Unpack[ProblemOptions],
) -> jax.Array:
    full_problem = read_problem(kernel, X, y, lam=lam, loss=loss, **problem_options)
    samples = full_problem.samples.replace(loss=build_smooth_surrogate(full_problem.samples))
    full_problem = full_problem.replace(samples=samples)
    n = len(samples.X)
    is_partitioned = full_problem.center_count is None and n > MAX_EXACT_ROWS
    problem, config = prepare_problem(full_problem, MAX_DENSE_ROWS if is_partitioned else None)
    dtype = get_result_dtype(full_problem, precision)
    options = read_solver_options(problem, config, dtype, key=key)
    is_small = is_partitioned or full_problem.center_count is not None or n <= MAX_DENSE_ROWS

    def evaluate[T](fn: _CompiledFunction[T], problem: Problem, options: SolverOptions) -> T:
        return round_to_float32(
            run_with_precision_fallback(
                "The criterion",
                fn,
                problem,
                config,
                options,
                precision=precision,
                is_small=is_small,
            )
        )

    def jvp_rule(
        pushforward: Pushforward, problem: Problem, options: SolverOptions
    ) -> tuple[jax.Array, jax.Array]:
        """Compute the value and the gradient in one compiled call, where JAX would make two."""

        def linearize(perturbed_problem: Problem, _: SolverOptions) -> tuple[jax.Array, jax.Array]:
            """Return the value, and a linear function of the leaves with the same gradient."""
            leaves = jax.tree.leaves(problem, is_split_float64)
            perturbed_leaves = jax.tree.leaves(perturbed_problem, is_split_float64)
            leaf_mask = tuple(
                round_to_float32(leaf) is not round_to_float32(perturbed_leaf)
                for leaf, perturbed_leaf in zip(leaves, perturbed_leaves, strict=True)
            )
            value, gradients = evaluate(
                _CriterionWithGradient(criterion, leaf_mask), problem, options
            )
            variables = round_to_float32(list(itertools.compress(perturbed_leaves, leaf_mask)))
            products = (jnp.sum(g * x) for g, x in zip(gradients, variables, strict=True))
            return value, sum(products)  # type: ignore[return-value]

        (value, _), (_, tangent) = pushforward(linearize)
        return value, tangent.astype(value.dtype)

    if not has_tracer(problem):
        return evaluate(criterion, problem, options)
    return call_with_jvp_rule(functools.partial(evaluate, criterion), jvp_rule, problem, options)


class _ValueAndGradients(NamedTuple):
    value: jax.Array
    gradients: list[jax.Array]


@dataclasses.dataclass(frozen=True)
class _CriterionWithGradient:
    """A criterion and its gradient with respect to the problem's leaves in `leaf_mask`."""

    criterion: Criterion
    leaf_mask: tuple[bool, ...]

    def __call__(
        self, problem: Problem, config: SolverConfig, options: SolverOptions
    ) -> CheckedResult[_ValueAndGradients]:
        leaves, treedef = jax.tree.flatten(problem)
        evaluate = restrict_arguments(
            lambda *values: self.criterion(jax.tree.unflatten(treedef, values), config, options),
            leaves,
            self.leaf_mask,
        )
        variables = list(itertools.compress(leaves, self.leaf_mask))
        differentiate = jax.value_and_grad(lambda values: evaluate(*values), has_aux=True)
        (value, status_code), gradients = differentiate(variables)
        return CheckedResult(_ValueAndGradients(value, gradients), status_code)
