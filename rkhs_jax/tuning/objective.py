"""A criterion as a function of one unconstrained parameter vector."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from tqdm import tqdm

from rkhs_jax._runtime.arrays import dot, get_padded_size
from rkhs_jax._runtime.derivatives import Pushforward, call_with_jvp_rule
from rkhs_jax._runtime.precision import (
    get_concrete_float64,
    is_split_float64,
    round_to_float32,
    run_compiled,
)
from rkhs_jax._runtime.pytree import Pytree
from rkhs_jax._runtime.status import ConvergenceError, Status
from rkhs_jax._runtime.types import ArrayInput, HostOrDeviceArray, PyTree, Scalar
from rkhs_jax.gp import criteria
from rkhs_jax.gp.partitions import index_samples, sum_over_partitions
from rkhs_jax.gp.types import CheckedResult
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.linalg import products
from rkhs_jax.solvers.config import MAX_DENSE_ROWS, SolverConfig, build_solver_config
from rkhs_jax.solvers.options import SolverOptions, read_solver_options
from rkhs_jax.solvers.problem import Problem
from rkhs_jax.solvers.selection import get_result_dtype, select_precisions
from rkhs_jax.tuning import optimizers
from rkhs_jax.tuning.optimizers import Trial
from rkhs_jax.tuning.parameters import Hyperparameters, ParameterLayout


class Evaluation(Pytree):
    """The objective and its auxiliary outputs at one parameter vector."""

    value: Scalar  # The minimized value. For a built-in criterion, it is per row and dimensionless.
    gradient: HostOrDeviceArray
    criterion: Scalar
    lam: Scalar
    scale: Scalar  # The optimal common factor of the kernel and λ, if it is profiled out.
    status_code: int | HostOrDeviceArray


class MinimizationResult(NamedTuple):
    best: Trial
    history: np.ndarray  # The criterion at the initial trial and after each step.


class TuningObjective:
    """A function from a parameter vector to a `Trial`, which records the last error."""

    progress_bar: tqdm | None = None

    def __init__(self, layout: ParameterLayout, dtype: np.dtype) -> None:
        self.layout = layout
        self.dtype = dtype
        self.last_error: Exception = ConvergenceError(
            "The criterion or its gradient is not finite."
        )

    def get_tolerance(self, value: float) -> float:
        """Return the decrease from `value` below which a step counts as stalled."""
        raise NotImplementedError

    def evaluate(self, vector: np.ndarray) -> Evaluation:
        """Compute the value and the gradient eagerly, or raise `ConvergenceError`."""
        raise NotImplementedError

    def compute_value(self, vector: jax.Array) -> jax.Array:
        """Compute the value as a traceable function, for an optimizer's own line search."""
        raise NotImplementedError

    def __call__(self, vector: np.ndarray, /) -> Trial:
        vector = vector.astype(self.dtype)
        try:
            evaluation = self.evaluate(vector)
        except ConvergenceError as error:
            self.last_error = error
            return Trial(vector, np.inf, np.zeros_like(vector))
        if self.progress_bar is not None:
            postfix = f"criterion {evaluation.criterion:.6g}"
            self.progress_bar.set_postfix_str(postfix, refresh=False)
            self.progress_bar.update()
        gradient = np.asarray(evaluation.gradient, self.dtype)
        value = float(evaluation.value)
        is_finite = np.isfinite(value) and np.isfinite(gradient).all()
        return Trial(vector, value if is_finite else np.inf, gradient, evaluation)

    def minimize(
        self, initial: Trial, max_steps: int, optimizer: optax.GradientTransformation | None = None
    ) -> MinimizationResult:
        """Minimize from `initial` with `optimizer`, or with L-BFGS if that is None."""
        if not np.isfinite(initial.value):
            raise self.last_error
        if optimizer is None:
            trials = optimizers.iterate_lbfgs(self, initial, self.get_tolerance)
        else:
            trials = optimizers.iterate_optimizer(
                optimizer, self, self.compute_value, initial, self.get_tolerance
            )
        best = initial
        history = [float(initial.evaluation.criterion)]
        for trial in itertools.islice(trials, max_steps):
            if np.isfinite(trial.value):
                best = min(best, trial)
                history.append(float(trial.evaluation.criterion))
        return MinimizationResult(best, np.array(history))


class BuiltInObjective(TuningObjective):
    """A built-in criterion and its gradient as one compiled program, in float64 if possible.

    A large problem is approximated by a subset of its partitions. If `partition_count` is given,
    the rows are already ordered as that many consecutive partitions of equal size. With
    `profile_scale`, the likelihood is minimized over a common factor of the kernel and λ in closed
    form.
    """

    def __init__(
        self,
        criterion: criteria.Criterion,
        full_problem: Problem,
        layout: ParameterLayout,
        profile_scale: bool,
        precision: str,
        key: int | jax.Array | None,
        partition_count: int | None = None,
    ) -> None:
        super().__init__(layout, get_result_dtype(full_problem, precision))
        n = len(full_problem.samples.X)
        max_exact_rows = (
            MAX_DENSE_ROWS if full_problem.samples.loss.is_quadratic else MAX_DENSE_ROWS // 2
        )
        self.is_approximate = (
            full_problem.center_count is None and get_padded_size(n) > max_exact_rows
        )
        if partition_count is None:
            max_partition_size = max_exact_rows // 2 if self.is_approximate else None
            problem, config = criteria.prepare_problem(full_problem, max_partition_size)
        else:
            problem = _index_problem(full_problem, np.arange(n).reshape(partition_count, -1))
            config = build_solver_config(full_problem, rows=n // partition_count)
        if self.is_approximate and partition_count is None:
            partition_count, partition_size = problem.samples.weight.shape
            order = np.random.default_rng(0).permutation(partition_count)
            problem = _index_problem(problem, order[: criteria.MAX_EXACT_ROWS // partition_size])
        self._platforms = select_precisions(full_problem, precision, is_small=True, eager=True)[-1]
        self._config = _ObjectiveConfig(criterion, config, profile_scale)
        self._problem = problem
        self._options = read_solver_options(problem, config, self.dtype, key=key)

    @override
    def get_tolerance(self, value: float) -> float:
        return 3e-4 if self.is_approximate else 1e-6

    @override
    def evaluate(self, vector: np.ndarray) -> Evaluation:
        evaluation = self._evaluate_compiled(vector)
        Status(evaluation.status_code).raise_on_failure("The criterion")
        return jax.tree.map(get_concrete_float64, evaluation, is_leaf=is_split_float64)

    @override
    def compute_value(self, vector: jax.Array) -> jax.Array:
        def compute_primal(vector: jax.Array) -> jax.Array:
            return round_to_float32(self._evaluate_compiled(vector).value)

        def jvp_rule(pushforward: Pushforward, vector: jax.Array) -> tuple[jax.Array, jax.Array]:
            evaluation = round_to_float32(self._evaluate_compiled(vector))
            _, tangent = pushforward(lambda vector: dot(evaluation.gradient, vector))
            return evaluation.value, tangent

        return call_with_jvp_rule(compute_primal, jvp_rule, vector)

    def _evaluate_compiled(self, vector: HostOrDeviceArray) -> Evaluation:
        return run_compiled(
            _evaluate_objective,
            vector,
            self._config,
            self.layout,
            self._problem,
            self._options,
            dtype=self.dtype,
            platforms=self._platforms,
        )


def _index_problem(problem: Problem, indices: np.ndarray) -> Problem:
    return problem.replace(samples=index_samples(problem.samples, indices))


@dataclasses.dataclass(frozen=True)
class _ObjectiveConfig:
    """The static arguments of `_evaluate_objective`."""

    criterion: criteria.Criterion
    solver_config: SolverConfig
    profile_scale: bool


class _StatisticsWithJacobian(NamedTuple):
    statistics: jax.Array
    jacobian: jax.Array  # Of all statistics but the last, which is constant.


class _ProfiledCriterion(NamedTuple):
    criterion: jax.Array
    scale: jax.Array


def _evaluate_objective(
    vector: jax.Array,
    config: _ObjectiveConfig,
    layout: ParameterLayout,
    problem: Problem,
    options: SolverOptions,
) -> Evaluation:
    samples = problem.samples

    def unpack_vector(vector: jax.Array) -> Hyperparameters:
        kernel, lam = layout.unpack(vector, problem.kernel, problem.lam)
        if layout.tunes_lam:  # Noise-free data would drive λ below what a fit can resolve.
            points = samples.X.reshape(samples.weight.size, *samples.X.shape[samples.weight.ndim :])
            trace = jnp.sum(
                products.compute_kernel_diagonal(kernel, points) * samples.weight.ravel()
            )
            lam += (1e-11 if lam.dtype == jnp.float64 else 2e-5) * trace
        return Hyperparameters(kernel, lam)

    def differentiate_partition(partition: Problem) -> CheckedResult[_StatisticsWithJacobian]:
        """Differentiate within the loop, which frees a partition's matrices before the next."""

        def compute_statistics(vector: jax.Array) -> tuple[jax.Array, CheckedResult[jax.Array]]:
            kernel, lam = unpack_vector(vector)
            result = config.criterion.compute_statistics(
                partition.replace(kernel=kernel, lam=lam), config.solver_config, options
            )
            return result.value[:-1], result

        jacobian, (statistics, status_code) = jax.jacrev(compute_statistics, has_aux=True)(vector)
        return CheckedResult(_StatisticsWithJacobian(statistics, jacobian), status_code)

    def normalize_criterion(statistics: jax.Array) -> tuple[jax.Array, _ProfiledCriterion]:
        scale = jnp.ones_like(statistics[0])
        criterion = config.criterion.combine_statistics(*statistics)
        if config.criterion is not criteria.LIKELIHOOD:
            loss = samples.loss
            value = (
                jnp.log(criterion + 1e-30) / 2
                if loss.is_quadratic
                else criterion / loss.typical_scale
            )
            return value, _ProfiledCriterion(criterion, scale)
        quadratic_form, log_normalizer, degrees_of_freedom = statistics
        if config.profile_scale:
            scale = jnp.maximum(quadratic_form / degrees_of_freedom, 1e-30)
            criterion = (degrees_of_freedom * (1 + jnp.log(scale)) + log_normalizer) / 2
        return criterion / degrees_of_freedom, _ProfiledCriterion(criterion, scale)

    (statistics, jacobian), status_code = sum_over_partitions(differentiate_partition, problem)
    (value, profiled), cotangent = jax.value_and_grad(normalize_criterion, has_aux=True)(statistics)
    return Evaluation(
        value=value,
        gradient=dot(cotangent[:-1], jacobian),
        criterion=profiled.criterion,
        lam=unpack_vector(vector).lam,
        scale=profiled.scale,
        status_code=status_code,
    )


class CustomObjective(TuningObjective):
    """A user's criterion. It is evaluated eagerly, so that fits in it select their precision."""

    def __init__(
        self,
        criterion: Callable[..., ArrayLike],
        kernel: Kernel,
        X: ArrayInput,
        y: PyTree,
        problem: Problem,
        layout: ParameterLayout,
        options: Mapping[str, object],
    ) -> None:
        super().__init__(layout, get_result_dtype(problem, "auto"))
        parameters = inspect.signature(criterion).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            options = {name: value for name, value in options.items() if name in parameters}
        elif problem.samples.loss.is_quadratic and "loss" not in parameters:
            # The squared loss is the default of every function that could receive the options.
            options = {name: value for name, value in options.items() if name != "loss"}
        self._evaluate_criterion = lambda kernel, lam: jnp.reshape(
            criterion(kernel, X, y, lam=lam, **options), ()
        )
        self._unpack_vector = lambda vector: layout.unpack(vector, kernel, problem.lam)

    @override
    def get_tolerance(self, value: float) -> float:
        return 1e-5 * abs(value)

    @override
    def compute_value(self, vector: jax.Array) -> jax.Array:
        return self._evaluate_criterion(*self._unpack_vector(vector))

    @override
    def evaluate(self, vector: np.ndarray) -> Evaluation:
        value, gradient = jax.value_and_grad(self.compute_value)(vector)
        return Evaluation(
            value=float(value),
            gradient=gradient,
            criterion=float(value),
            lam=self._unpack_vector(vector).lam,
            scale=1.0,
            status_code=0,
        )
