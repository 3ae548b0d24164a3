"""Run one solver configuration in one precision, with implicit differentiation if it is traced."""

import contextlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime import progress
from rkhs_jax._runtime.arrays import dot, get_concrete_value, has_tracer, is_eager
from rkhs_jax._runtime.derivatives import call_with_jvp_rule, detach
from rkhs_jax._runtime.precision import round_to_float32, run_compiled
from rkhs_jax._runtime.pytree import unwrap_static_leaves, wrap_static_leaves
from rkhs_jax._runtime.status import StatusCode
from rkhs_jax.solvers import cholesky, smo
from rkhs_jax.solvers.center_selection import estimate_center_gains
from rkhs_jax.solvers.config import SolverConfig
from rkhs_jax.solvers.implicit_differentiation import (
    attach_implicit_derivative,
    minimize_for_derivatives,
)
from rkhs_jax.solvers.loop import Minimum, minimize_objective
from rkhs_jax.solvers.options import SolverOptions
from rkhs_jax.solvers.parameterization import NystromParameterization
from rkhs_jax.solvers.problem import Problem
from rkhs_jax.solvers.result import SolverResult

type Solver = Callable[[Problem, SolverConfig, SolverOptions], SolverResult]


def run_solver(
    problem: Problem,
    config: SolverConfig,
    options: SolverOptions,
    throw: bool,
    *,
    dtype: np.dtype,
    platforms: tuple[str, ...],
) -> SolverResult:
    """Solve `problem`, with the `dtype` and float64 `platforms` of `run_compiled`."""

    def run_with_progress[T](
        fn: Callable[..., T], problem: Problem, options: SolverOptions, *args: object
    ) -> T:
        show_progress = (
            len(problem.samples.X) > 1024
            and problem.mesh is None
            and progress.is_visible()
            and is_eager((problem, options))
        )
        context = progress.track_progress("fit") if show_progress else contextlib.nullcontext()
        with context as handle:
            options = options.replace(progress_handle=handle) if show_progress else options
            result = run_compiled(
                fn, problem, config, options, *args, dtype=dtype, platforms=platforms
            )
            return jax.block_until_ready(result) if show_progress else result

    def solve_primal(problem: Problem, options: SolverOptions) -> SolverResult:
        def solve_with(solver: Solver, options: SolverOptions) -> SolverResult:
            return run_with_progress(_solve_and_finalize, problem, options, solver, throw)

        if (fast_solver := _select_fast_solver(problem, config, options)) is None:
            return solve_with(_solve_iteratively, options)
        result = solve_with(fast_solver, options)
        if (status_code := get_concrete_value(result.code)) is not None:
            # A stall indicates a small λ, for which a float64 fallback is the better remedy.
            retry = int(status_code) == StatusCode.STALLED and not config.has_float64_fallback
            return solve_with(_solve_iteratively, options) if retry else result
        stalled = result.code == int(StatusCode.STALLED)
        # `vmap` runs both branches, so the fallback takes no steps where it is not needed.
        fallback_options = options.replace(max_steps=stalled * options.max_steps)
        return jax.lax.cond(
            stalled, lambda: solve_with(_solve_iteratively, fallback_options), lambda: result
        )

    def solve_differentiably(problem: Problem, options: SolverOptions) -> SolverResult:
        # Two compiled calls, so that differentiating the second does not repeat the first.
        minimum = unwrap_static_leaves(
            run_with_progress(_compute_minimum, detach(problem), detach(options))
        )
        return run_compiled(
            _build_final_result, problem, minimum, throw, dtype=dtype, platforms=platforms
        )

    if not platforms:
        options = round_to_float32(options)
    if not has_tracer((problem, options)):
        return solve_primal(problem, options)
    if is_eager(detach((problem, options))):
        return solve_differentiably(problem, options)
    return call_with_jvp_rule(
        solve_primal, lambda pushforward, *_: pushforward(solve_differentiably), problem, options
    )


def _select_fast_solver(
    problem: Problem, config: SolverConfig, options: SolverOptions
) -> Solver | None:
    """A faster solver for a special case. It returns `STALLED` to request the iterative solver."""
    if smo.supports_problem(problem, config):
        return smo.solve_problem
    is_cold_start = options.warm_start is None
    if is_cold_start and cholesky.supports_problem(problem, config) and is_eager(problem):
        return cholesky.solve_problem
    return None


def _solve_and_finalize(
    problem: Problem, config: SolverConfig, options: SolverOptions, solver: Solver, throw: bool
) -> SolverResult:
    return solver(problem, config, options).finalize(problem, throw)


def _solve_iteratively(
    problem: Problem, config: SolverConfig, options: SolverOptions
) -> SolverResult:
    minimum = minimize_objective(problem, config, options)
    result = _build_result(problem, minimum)
    if not config.estimate_center_gains:
        return result
    return result.replace(center_gains=estimate_center_gains(minimum))


def _compute_minimum(problem: Problem, config: SolverConfig, options: SolverOptions) -> Minimum:
    return wrap_static_leaves(minimize_for_derivatives(problem, config, options))


def _build_final_result(problem: Problem, minimum: Minimum, throw: bool) -> SolverResult:
    return _build_result(problem, minimum).finalize(problem, throw)


def _build_result(problem: Problem, minimum: Minimum) -> SolverResult:
    u, objective = attach_implicit_derivative(problem, minimum)
    parameterization = minimum.parameterization
    state = minimum.state
    weights = parameterization.compute_weights(u.coefficients)
    null_coefficients = dot(minimum.probe.to_user_basis, u.null_coefficients)
    center_indices = kept = None
    if isinstance(parameterization, NystromParameterization):
        center_indices = parameterization.pivots.index
        kept = parameterization.pivots.is_valid
        if problem.centers is not None:  # Restore the order of the user's centers.
            weights = jnp.zeros_like(weights).at[center_indices].add(weights)
            kept = jnp.zeros(len(weights), bool).at[center_indices].max(kept)
    return SolverResult(
        weights=weights,
        null_coefficients=null_coefficients,
        objective=objective,
        code=state.status_code,
        step_count=state.step_count,
        error=state.error,
        history=state.history,
        center_indices=center_indices,
        center_mask=kept,
    )
