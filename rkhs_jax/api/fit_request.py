"""The steps from the arguments of `fit` to a solution: validation, solver selection, fallbacks."""

import copy
import dataclasses
from typing import NamedTuple, TypedDict

import jax
import numpy as np
import optax

from rkhs_jax._runtime.arrays import as_array, get_concrete_value, has_tracer, is_eager
from rkhs_jax._runtime.derivatives import detach
from rkhs_jax._runtime.precision import SplitFloat64, round_to_float32
from rkhs_jax._runtime.status import Status, StatusCode
from rkhs_jax._runtime.types import ArrayInput, DeviceMesh, Scalar
from rkhs_jax.data.out_of_core import OutOfCoreData
from rkhs_jax.data.points import InputOrSplit
from rkhs_jax.data.samples import TargetsInput
from rkhs_jax.kernels.base import KernelLike
from rkhs_jax.losses.base import Loss
from rkhs_jax.solvers.center_selection import CandidateFit, search_center_count
from rkhs_jax.solvers.config import (
    MAX_DENSE_ROWS,
    SolverConfig,
    build_solver_config,
    get_sample_size,
)
from rkhs_jax.solvers.cost_model import ProblemSize, warn_if_slow
from rkhs_jax.solvers.dispatch import run_solver
from rkhs_jax.solvers.optax_solver import closes_over_tracers
from rkhs_jax.solvers.options import KeyOrSeed, SolverOptions, read_solver_options
from rkhs_jax.solvers.problem import (
    BasisFunction,
    CentersInput,
    Problem,
    count_centers,
    read_problem,
)
from rkhs_jax.solvers.result import SolverResult
from rkhs_jax.solvers.selection import get_result_dtype, select_solvers
from rkhs_jax.solvers.smooth_surrogate import build_smooth_surrogate
from rkhs_jax.solvers.solution import Solution
from rkhs_jax.space.null_space import is_built_in_null_space

_NON_RETRYABLE_CODES = (
    StatusCode.CONVERGED,
    StatusCode.INVALID_DATA,
    StatusCode.INVALID_PARAMETER,
    StatusCode.INVALID_LABELS,
)


class TrainingData(NamedTuple):
    X: InputOrSplit
    y: TargetsInput
    sample_weight: ArrayInput | None


class ProblemArguments(TypedDict):
    """Keyword arguments of `read_problem`."""

    lam: ArrayInput
    loss: Loss
    outputs: int | None
    intercept: bool
    null_space: BasisFunction | None


class SolverArguments(TypedDict):
    """Keyword arguments of `read_solver_options`."""

    init: Solution | None
    tol: Scalar | None
    max_steps: int | jax.Array | None
    key: KeyOrSeed


@dataclasses.dataclass
class FitRequest:
    """The arguments of `fit` except `centers`, for which `centers="auto"` tries several values."""

    kernel: KernelLike
    data: TrainingData
    problem_arguments: ProblemArguments
    solver_arguments: SolverArguments
    optimizer: optax.GradientTransformation | None
    precision: str
    throw: bool
    mesh: DeviceMesh | None

    def __post_init__(self) -> None:
        points, y, weight = self.data
        X = points if isinstance(points, SplitFloat64) else as_array(points, "X")
        self.out_of_core: OutOfCoreData | None = None
        self.objective_offset = 0.0  # The constant that merging duplicate rows removes.
        if X.shape and len(X) > MAX_DENSE_ROWS and not isinstance(X, SplitFloat64):
            self.out_of_core = OutOfCoreData(X, y, weight, self.kernel)  # type: ignore[arg-type]
            self.objective_offset = self.out_of_core.merge_duplicates(
                self.problem_arguments["loss"]
            )
            X = self.out_of_core.X
            y = self.out_of_core.y
            weight = self.out_of_core.weight
        self.data = TrainingData(X, y, weight)
        self.row_count = len(X) if X.shape else 0

    def solve_with_auto_centers(self) -> Solution:
        """Select the center count on a smooth loss, and refit if the requested loss is not."""
        problem = self._read_problem(None, get_sample_size(self.row_count, 1))
        if not is_eager((problem, self.solver_arguments)):
            raise ValueError(
                'centers="auto" needs concrete arrays. Under jit, vmap or grad, pass the '
                ".choice.centers of an eager fit."
            )
        smooth_request = copy.copy(self)
        if is_nonsmooth := problem.samples.loss.is_piecewise_linear:
            surrogate = build_smooth_surrogate(problem.samples)
            smooth_request.problem_arguments = {**self.problem_arguments, "loss": surrogate}
        solution = search_center_count(
            lambda count: (smooth_request if count else self).solve(count, auto_centers=True),
            ProblemSize.from_problem(problem, self.row_count),
        )
        if is_nonsmooth and (choice := solution.choice) and choice.centers:
            return self.solve(choice.centers).solution.replace(choice=choice)
        return solution

    def solve(self, centers: CentersInput, *, auto_centers: bool = False) -> CandidateFit:
        """Fit on `centers`. With `auto_centers`, also estimate the gains from the last centers."""
        sample_size = self._get_sample_size(centers)
        problem = self._read_problem(centers, sample_size)
        if self.row_count > MAX_DENSE_ROWS and centers is None:
            warn_if_slow(ProblemSize.from_problem(problem, self.row_count), auto_centers)
        config = build_solver_config(problem, self.optimizer)
        if auto_centers and centers is not None:
            config = dataclasses.replace(config, estimate_center_gains=True)
        options = read_solver_options(
            problem, config, get_result_dtype(problem, self.precision), **self.solver_arguments
        )
        untraced = not has_tracer((problem, options))
        eager = (
            is_eager(() if untraced else detach((problem, options)))
            and not self._has_traced_optimizer
        )
        padded = problem
        if eager:
            padded = problem.replace(samples=problem.samples.pad_rows(config.padded_row_count))
        if self.out_of_core and sample_size:
            with self.out_of_core.open_stream(
                problem.samples, self.mesh, eager=eager, fixed=untraced
            ) as stream:
                streamed = padded.replace(stream=stream)
                result = self._solve_with_fallbacks(streamed, config, options, eager)
                jax.block_until_ready(result)  # A host stream is readable only in this context.
        else:
            result = self._solve_with_fallbacks(padded, config, options, eager)
        solution = result.build_solution(problem, self.objective_offset, eager)
        return CandidateFit(solution, round_to_float32(result.center_gains))

    def _read_problem(self, centers: CentersInput, sample_size: int) -> Problem:
        """The problem on a sample of `sample_size` rows, or on all rows if that is 0."""
        X, y, weight = self.data
        if self.out_of_core and sample_size:
            X, y, weight = self.out_of_core.sample_rows(sample_size, self.problem_arguments["loss"])
        problem = read_problem(
            self.kernel, X, y, centers=centers, sample_weight=weight, **self.problem_arguments
        )
        return problem.replace(mesh=self.mesh)

    def _get_sample_size(self, centers: CentersInput) -> int:
        """The size of the in-memory sample if the rows are streamed, or else 0."""
        can_stream = (
            self.out_of_core
            and self.optimizer is None
            # A sample might miss the few rows on which a column of a user's null space is nonzero.
            and is_built_in_null_space(self.problem_arguments["null_space"])
            and not self.problem_arguments["loss"].is_piecewise_linear
        )
        center_count = count_centers(centers) if can_stream else None
        return get_sample_size(self.row_count, center_count) if center_count else 0

    @property
    def _has_traced_optimizer(self) -> bool:
        return self.optimizer is not None and closes_over_tracers(self.optimizer)

    def _solve_with_fallbacks(
        self, problem: Problem, config: SolverConfig, options: SolverOptions, eager: bool
    ) -> SolverResult:
        """Run the selected solvers in order. Stop at `CONVERGED` or a non-retryable status."""
        precision = self.precision
        dtype = get_result_dtype(problem, precision)
        if self._has_traced_optimizer:  # Its closure cannot enter the float64 primitive.
            if precision == "float64" and dtype != np.float64:
                raise ValueError(
                    'precision="float64" needs jax_enable_x64 if optimizer closes over a traced '
                    "value."
                )
            precision = "float32"
        dense_fallback = eager and self.solver_arguments["max_steps"] is None
        attempts = select_solvers(
            problem, config, precision, eager=eager, dense_fallback=dense_fallback
        )
        while True:
            platforms, config = attempts.pop(0)
            result = run_solver(
                problem, config, options, self.throw, dtype=dtype, platforms=platforms
            )
            if not (attempts and self._is_retryable(int(result.code))):
                break
            if int(result.code) == StatusCode.MAX_STEPS:  # Float64 would not converge faster.
                attempts = attempts[-1:]
        if self.throw and (status_code := get_concrete_value(result.code)) is not None:
            Status(status_code).raise_on_failure("The fit")
        return result

    def _is_retryable(self, status_code: int) -> bool:
        if status_code == StatusCode.MAX_STEPS:
            return self.solver_arguments["max_steps"] is None
        return status_code not in _NON_RETRYABLE_CODES
