"""Exact fits of non-smooth losses by sequential minimal optimization (SMO) of the dual.

The weights minimize ½ wᵀKw − Σ at · w subject to −right/2λ ≤ w ≤ −left/2λ. An intercept adds
Σw = 0. Pairs are selected as in LIBSVM (Fan, Chen and Lin), from a working set whose kernel matrix
fits in the CPU's cache. Few entries of K are needed, but small λ takes many steps, so the number of
steps is limited.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rkhs_jax._runtime import progress
from rkhs_jax._runtime.arrays import divide_or_zero
from rkhs_jax._runtime.status import StatusCode, select_first_error
from rkhs_jax.backends.config import get_device_config
from rkhs_jax.linalg import products
from rkhs_jax.losses.kinked import Kink
from rkhs_jax.solvers import validation
from rkhs_jax.solvers.config import SolverConfig
from rkhs_jax.solvers.duality import DualityGap, compute_target_scale, compute_weighted_kinks
from rkhs_jax.solvers.options import SolverOptions
from rkhs_jax.solvers.problem import Problem
from rkhs_jax.solvers.result import SolverResult
from rkhs_jax.solvers.termination import append_to_history, create_history

MAX_WORKING_SET_SIZE = 1024
UPDATES_PER_CHECK = 32  # Pair updates between two convergence checks within a working set.


class DualSolution(NamedTuple):
    """The result for one output. `solve_outputs` adds a leading axis of outputs."""

    weights: jax.Array  # One for each kink, with shape (kinks, n).
    intercept: jax.Array
    gap: DualityGap
    rounding_error: jax.Array  # Of the objective, due to that of the predictions.
    step_count: jax.Array
    history: jax.Array


def supports_problem(problem: Problem, config: SolverConfig) -> bool:
    """SMO runs only on a CPU, because its steps are too small to occupy an accelerator."""
    return (
        problem.center_count is None
        and problem.null_space.fn is None
        and config.optimizer is None
        and get_device_config().is_cpu
        and problem.samples.loss.is_piecewise_linear
    )


def solve_problem(problem: Problem, config: SolverConfig, options: SolverOptions) -> SolverResult:
    """Solve by SMO. The status is `STALLED` if the interior-point method would be faster."""
    input_status = validation.check_inputs(
        problem, products.compute_kernel_diagonal(problem.kernel, problem.samples.X)
    )
    dual = solve_outputs(problem, config, options, input_status)
    gap = dual.gap
    error = jnp.max(gap.replace(absolute=gap.absolute + dual.rounding_error).relative)
    status_code = select_first_error(
        (input_status > 0, input_status),
        (error <= options.tol, StatusCode.CONVERGED),
        (dual.step_count.max() >= options.max_steps, StatusCode.MAX_STEPS),
        (
            jnp.max(gap.replace(absolute=dual.rounding_error).relative) > options.target_error,
            StatusCode.ROUNDING_ERROR,
        ),
        (True, StatusCode.STALLED),
    )
    null_coefficients = dual.intercept[None][: int(problem.null_space.intercept)]
    return SolverResult(
        weights=dual.weights.sum(1).T,
        null_coefficients=null_coefficients,
        objective=gap.objective.sum(),
        code=status_code,
        step_count=dual.step_count.max(),
        error=error,
        history=jnp.nanmax(dual.history, 0),
    )


def solve_outputs(
    problem: Problem, config: SolverConfig, options: SolverOptions, input_status: jax.Array
) -> DualSolution:
    """Solve each output's dual problem independently."""
    kernel_diagonal = products.compute_kernel_diagonal(problem.kernel, problem.samples.X)
    # The number of working sets that take as long as an interior-point fit.
    break_even_steps = 64 + (config.padded_row_count // 350) ** 2
    max_steps = jnp.where(input_status > 0, 0, options.max_steps)

    def solve_output(arguments: tuple[Kink, jax.Array]) -> DualSolution:
        kinks, initial_weights = arguments
        solver = _SingleOutputSolver(problem, options, kernel_diagonal, kinks)
        return solver.solve(initial_weights, break_even_steps, max_steps)

    arguments = compute_weighted_kinks(problem.samples), _get_initial_weights(problem, options)
    by_output = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), arguments)
    return jax.lax.map(solve_output, by_output)


def _get_initial_weights(problem: Problem, options: SolverOptions) -> jax.Array:
    samples = problem.samples
    if options.warm_start is None:
        return jnp.zeros((len(samples.X), samples.output_count), problem.lam.dtype)
    return options.warm_start.get_matching_weights(samples.X)


class _DualIterate(NamedTuple):
    w: jax.Array
    rkhs_values: jax.Array


class _OuterState(NamedTuple):
    iterate: _DualIterate
    working_set: jax.Array  # Indices into the flattened weights, with −1 for an unused entry.
    best_relative_gap: jax.Array
    history: jax.Array
    step_count: jax.Array
    max_steps: jax.Array


class _SingleOutputSolver:
    """SMO for one output. Each kink has its own weight, so arrays have the shape (kinks, n)."""

    def __init__(
        self, problem: Problem, options: SolverOptions, kernel_diagonal: jax.Array, kinks: Kink
    ) -> None:
        self.problem = problem
        self.options = options
        self.kernel_diagonal = kernel_diagonal
        self.kinks = kinks
        self.X = problem.samples.X
        self.has_intercept = problem.null_space.intercept
        self.lower = -kinks.right / (2 * problem.lam)
        self.upper = -kinks.left / (2 * problem.lam)
        self.target_scale = compute_target_scale(kinks)
        self.working_set_size = min(
            MAX_WORKING_SET_SIZE, 1 << max(len(self.X) // 8, 100).bit_length()
        )

    def solve(
        self, initial_weights: jax.Array, break_even_steps: int, max_steps: jax.Array
    ) -> DualSolution:
        """Stop early if the gap decreases too slowly to converge within `break_even_steps`."""
        target = self.options.target_error
        warmup_steps = 12 + 8 * len(self.X) // self.working_set_size
        w = jnp.clip(initial_weights, self.lower, self.upper)
        if self.has_intercept:  # Scale the positive or the negative weights to make Σw = 0.
            positive_sum = jnp.maximum(w, 0).sum()
            negative_sum = jnp.maximum(-w, 0).sum()
            w *= divide_or_zero(
                jnp.minimum(positive_sum, negative_sum),
                jnp.where(w > 0, positive_sum, negative_sum),
            )
        if self.options.warm_start is None:
            rkhs_values = jnp.zeros_like(initial_weights)
        else:
            rkhs_values = self._multiply_kernel(self.X, w.sum(0))

        def take_step(state: _OuterState) -> _OuterState:
            working_set = self._select_working_set(state.iterate, state.working_set)
            iterate = self._optimize_working_set(state.iterate, working_set)
            gap = self._compute_gap(iterate)
            step_count = state.step_count + 1
            best_gap = jnp.minimum(state.best_relative_gap, gap.relative)
            history = append_to_history(state.history, gap.relative)
            # Once the relative gap meets the target, allow as many steps again to refine f.
            max_steps = jnp.where(
                best_gap <= target,
                jnp.minimum(state.max_steps, 2 * step_count + 4),
                state.max_steps,
            )
            too_slow = best_gap > target ** ((step_count - warmup_steps) / break_even_steps)
            stop = gap.is_converged(target) | too_slow
            stop |= ~(gap.absolute > self._estimate_rounding_error(iterate))
            stop |= progress.report_progress(self.options.progress_handle, gap.relative, target)
            max_steps = jnp.where(stop, 0, max_steps)
            return _OuterState(iterate, working_set, best_gap, history, step_count, max_steps)

        initial = _OuterState(
            iterate=_DualIterate(w, rkhs_values),
            working_set=jnp.full(self.working_set_size - 1, -1, jnp.int32),
            best_relative_gap=jnp.ones((), w.dtype),
            history=create_history(w.dtype),
            step_count=jnp.int32(0),
            max_steps=max_steps,
        )
        final = jax.lax.while_loop(
            lambda state: state.step_count < state.max_steps, take_step, initial
        )
        w = final.iterate.w
        # Recompute the values, so that the gap includes their accumulated rounding error.
        recomputed = products.multiply_symmetric(
            self.problem.kernel, self.X, w.sum(0)[:, None], self.problem.mesh
        )
        return DualSolution(
            weights=w,
            intercept=self._compute_intercept(_DualIterate(w, recomputed[:, 0])),
            gap=self._compute_gap(_DualIterate(w, recomputed[:, 0])),
            rounding_error=self._estimate_rounding_error(_DualIterate(w, recomputed[:, 0])),
            step_count=final.step_count,
            history=final.history,
        )

    def _multiply_kernel(self, Z: jax.Array, w: jax.Array) -> jax.Array:
        """K(X, Z) w."""
        problem = self.problem
        return products.multiply_kernel(problem.kernel, self.X, Z, w[:, None], problem.mesh)[:, 0]

    def _compute_intercept(self, iterate: _DualIterate) -> jax.Array:
        """The intercept that puts the rows whose weights are not at a bound on their kinks."""
        w = iterate.w
        if not self.has_intercept:
            return jnp.zeros((), w.dtype)
        negative_gradient = self.kinks.at - iterate.rkhs_values
        can_increase = w < self.upper
        can_decrease = w > self.lower
        bounds = jnp.stack(_compute_kkt_bounds(negative_gradient, w, self.lower, self.upper))
        midpoint = jnp.mean(bounds, where=jnp.isfinite(bounds))
        return midpoint + divide_or_zero(
            jnp.sum(negative_gradient - midpoint, where=can_increase & can_decrease),
            jnp.sum(can_increase & can_decrease),
        )

    def _compute_gap(self, iterate: _DualIterate) -> DualityGap:
        w, rkhs_values = iterate
        lam = self.problem.lam
        kinks = self.kinks
        values = rkhs_values + self._compute_intercept(iterate)
        # The slopes must be exact at the bounds, where an outlier magnifies any error.
        slopes = jnp.where(
            w == self.lower, kinks.right, jnp.where(w == self.upper, kinks.left, -2 * lam * w)
        )
        penalty = lam * jnp.sum(w * rkhs_values)
        return DualityGap.compute(kinks, self.target_scale, values, slopes, penalty)

    def _estimate_rounding_error(self, iterate: _DualIterate) -> jax.Array:
        """The increase in the objective due to rounding error in the predictions."""
        w = iterate.w
        eps = jnp.maximum(jnp.finfo(w.dtype).eps, 2.0**-48)
        evaluation_error = eps * (
            jnp.linalg.norm(self.kernel_diagonal * w.sum(0))
            + jnp.abs(self._compute_intercept(iterate)) / 4
        )
        free_range = jnp.sum(self.upper - self.lower, where=(w > self.lower) & (w < self.upper))
        return 2 * self.problem.lam * evaluation_error * (free_range / 2 + jnp.linalg.norm(w))

    def _select_working_set(self, iterate: _DualIterate, previous: jax.Array) -> jax.Array:
        """The largest KKT violators in each direction, then the newest entries of `previous`."""
        w = iterate.w
        negative_gradient = (self.kinks.at - iterate.rkhs_values).astype(jnp.float32)
        count = self.working_set_size // 4  # Of new entries, in each direction.
        retained = previous[: self.working_set_size - 1 - 2 * count]

        def mark_selected(mask: jax.Array, indices: jax.Array) -> jax.Array:
            return mask.at[indices].set(True, mode="drop", wrap_negative_indices=False)

        is_selected = mark_selected(jnp.zeros(w.size, bool), retained)
        violators = []
        for sign, can_move in (1, w < self.upper), (-1, w > self.lower):
            is_candidate = can_move.ravel() & ~is_selected
            scores = jnp.where(is_candidate, sign * negative_gradient.ravel(), -jnp.inf)
            scores = jnp.pad(scores, (0, count), constant_values=-jnp.inf)
            top_scores, indices = jax.lax.top_k(scores, count)
            violators.append(jnp.where(top_scores > -jnp.inf, indices, -1).astype(jnp.int32))
            is_selected = mark_selected(is_selected, violators[-1])
        return jnp.concatenate([jnp.stack(violators, 1).ravel(), retained])

    def _optimize_working_set(self, iterate: _DualIterate, working_set: jax.Array) -> _DualIterate:
        """Without an intercept, an appended slack variable absorbs any change in Σw."""
        w, rkhs_values = iterate
        indices = jnp.append(working_set, -1)
        is_used = indices >= 0
        Z = self.X[indices % len(self.X)]
        K = products.compute_kernel_matrix(self.problem.kernel, Z, Z) * (is_used[:, None] & is_used)
        old_weights, negative_gradient, lower, upper = (
            jnp.where(is_used, array.ravel()[indices], 0)
            for array in (w, self.kinks.at - rkhs_values, self.lower, self.upper)
        )
        if not self.has_intercept:
            lower = lower.at[-1].set(-jnp.inf)
            upper = upper.at[-1].set(jnp.inf)
        new_weights = _solve_subproblem(K, old_weights, negative_gradient, lower, upper)
        flat = w.ravel().at[indices].set(new_weights, mode="drop", wrap_negative_indices=False)
        w = flat.reshape(w.shape)
        weight_change = jnp.where(is_used, new_weights - old_weights, 0)
        return _DualIterate(w, rkhs_values + self._multiply_kernel(Z, weight_change))


class _KKTBounds(NamedTuple):
    """Extremes of the negative gradient. The weights are optimal if `maximum` ≤ `minimum`."""

    maximum: jax.Array  # Over the weights that may increase.
    minimum: jax.Array  # Over the weights that may decrease.


def _compute_kkt_bounds(
    negative_gradient: jax.Array, w: jax.Array, lower: jax.Array, upper: jax.Array
) -> _KKTBounds:
    return _KKTBounds(
        jnp.max(negative_gradient, where=w < upper, initial=-jnp.inf),
        jnp.min(negative_gradient, where=w > lower, initial=jnp.inf),
    )


class _PairState(NamedTuple):
    w: jax.Array
    negative_gradient: jax.Array
    baseline: jax.Array  # `_KKTBounds.minimum` at the last check.


class _SubproblemState(NamedTuple):
    pair_state: _PairState
    update_count: jax.Array
    violation: jax.Array  # `_KKTBounds.maximum` − `_KKTBounds.minimum`.


def _solve_subproblem(
    K: jax.Array, w: jax.Array, negative_gradient: jax.Array, lower: jax.Array, upper: jax.Array
) -> jax.Array:
    """Update pairs of weights until the largest KKT violation has decreased tenfold."""
    size = len(w)
    diagonal = jnp.diagonal(K)
    indices = jnp.arange(size, dtype=jnp.int32)
    min_curvature = jnp.finfo(K.dtype).eps * diagonal.max() + jnp.finfo(K.dtype).tiny
    initial_bounds = _compute_kkt_bounds(negative_gradient, w, lower, upper)
    initial_violation = initial_bounds.maximum - initial_bounds.minimum

    def take(array: jax.Array, index: jax.Array) -> jax.Array:
        return jax.lax.dynamic_index_in_dim(array, index, 0, False, allow_negative_indices=False)

    def approximate_argmax(scores: jax.Array) -> jax.Array:
        """For `scores` ≥ 0. Packing the index into the low bits is far faster than `argmax`."""
        bits = jax.lax.bitcast_convert_type(scores.astype(jnp.float32), jnp.int32)
        return jnp.max(bits & -size | indices) & (size - 1)

    def update_pair(state: _PairState) -> _PairState:
        """Increase w[i] and decrease w[j] by the same amount."""
        w, negative_gradient, baseline = state
        can_increase = w < upper
        violations = jnp.maximum((negative_gradient - baseline) / initial_violation, 1e-30)
        i = approximate_argmax(jnp.where(can_increase, violations, 0))
        difference = take(negative_gradient, i) - negative_gradient
        curvature = jnp.maximum(take(diagonal, i) + diagonal - 2 * take(K, i), min_curvature)
        gain = (difference / initial_violation) ** 2 * (min_curvature / curvature)
        j = approximate_argmax(jnp.where((w > lower) & (difference > 0), gain + 1e-30, 0))
        max_increase = take(upper, i) - take(w, i)
        max_decrease = take(w, j) - take(lower, j)
        step = jnp.clip(
            take(difference, j) / take(curvature, j), 0, jnp.minimum(max_increase, max_decrease)
        )
        w = jnp.where(indices == i, jnp.where(step == max_increase, upper, w + step), w)
        w = jnp.where(indices == j, jnp.where(step == max_decrease, lower, w - step), w)
        return _PairState(w, negative_gradient - step * (take(K, i) - take(K, j)), baseline)

    def run_updates(state: _SubproblemState) -> _SubproblemState:
        updated = jax.lax.fori_loop(
            0, UPDATES_PER_CHECK, lambda _, pair_state: update_pair(pair_state), state.pair_state
        )
        bounds = _compute_kkt_bounds(updated.negative_gradient, updated.w, lower, upper)
        return _SubproblemState(
            updated._replace(baseline=bounds.minimum),
            state.update_count + UPDATES_PER_CHECK,
            bounds.maximum - bounds.minimum,
        )

    def should_continue(state: _SubproblemState) -> jax.Array:
        return (
            (state.update_count < 4 * size)
            & (state.violation > 0.1 * initial_violation)
            & (initial_violation > 0)
        )

    initial = _SubproblemState(
        _PairState(w, negative_gradient, initial_bounds.minimum), jnp.int32(0), initial_violation
    )
    return jax.lax.while_loop(should_continue, run_updates, initial).pair_state.w
