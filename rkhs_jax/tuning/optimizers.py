"""Host-side minimization of an expensive function of a few unconstrained parameters."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import optax

MAX_STEP_SIZE = 1.5  # In any one coordinate. Most coordinates are logarithms.

_LBFGS = optax.scale_by_lbfgs(memory_size=20)
_init_lbfgs = jax.jit(_LBFGS.init)
_update_lbfgs = jax.jit(_LBFGS.update)


@dataclasses.dataclass(frozen=True)
class Trial:
    """One evaluation of the objective. Trials are ordered by `value`."""

    parameter_vector: np.ndarray  # The unconstrained parameter vector.
    value: float  # Infinite if the evaluation failed.
    gradient: np.ndarray
    evaluation: Any = None  # The objective's auxiliary output, or None if the evaluation raised.

    def __lt__(self, other: "Trial") -> bool:
        return self.value < other.value


def iterate_lbfgs(
    evaluate: Callable[[np.ndarray], Trial], current: Trial, get_tolerance: Callable[[float], float]
) -> Iterator[Trial]:
    """Yield L-BFGS iterates, until two consecutive decreases are below `get_tolerance(value)`.

    The line search runs on the host, so that a failed evaluation only shortens the step, and the
    criterion is not compiled a second time.
    """
    state = _init_lbfgs(current.parameter_vector)
    stalled_steps = 0
    while stalled_steps < 2 and np.any(current.gradient):
        tolerance = get_tolerance(current.value)
        update, state = _update_lbfgs(current.gradient, state, current.parameter_vector)
        direction = -np.asarray(update)
        if int(state.count) == 1 or not direction @ current.gradient < 0:
            direction = -0.5 * current.gradient / np.linalg.norm(current.gradient)
        step = direction * min(1, MAX_STEP_SIZE / np.abs(direction).max())
        trial = _search_line(evaluate, current, step, tolerance)
        if trial is None:
            if int(state.count) == 1:
                return
            state = _init_lbfgs(current.parameter_vector)
            stalled_steps += 1
            continue
        stalled_steps = stalled_steps + 1 if current.value - trial.value < tolerance else 0
        current = trial
        yield current


def _search_line(
    evaluate: Callable[[np.ndarray], Trial], current: Trial, step: np.ndarray, tolerance: float
) -> Trial | None:
    """Backtrack along `step` to a trial that meets the Armijo condition, or return None."""
    for backtrack_count in range(12):
        slope = float(step @ current.gradient)
        trial = evaluate(current.parameter_vector + step)
        if trial.value <= current.value + 1e-4 * slope:
            # Extend a full step that fails the curvature condition, so that the L-BFGS update has
            # positive curvature.
            while (
                not backtrack_count
                and step @ trial.gradient < 0.9 * slope
                and np.abs(step).max() < 1
            ):
                step = 3 * step
                slope = 3 * slope
                if not (extended := evaluate(current.parameter_vector + step)).value < trial.value:
                    break
                trial = extended
            return trial
        if -slope < tolerance:
            break
        step = step * float(np.clip(-slope / (2 * (trial.value - current.value - slope)), 0.1, 0.5))
    return None


def iterate_optimizer(
    optimizer: optax.GradientTransformation,
    evaluate: Callable[[np.ndarray], Trial],
    value_fn: Callable[[jax.Array], jax.Array],
    current: Trial,
    get_tolerance: Callable[[float], float],
) -> Iterator[Trial]:
    """Yield iterates of `optimizer`, until the gradient is within tolerance or a trial fails."""
    optimizer = optax.with_extra_args_support(optimizer)
    state = optimizer.init(current.parameter_vector)
    update = jax.jit(functools.partial(optimizer.update, value_fn=value_fn))
    while np.isfinite(current.value) and (
        np.abs(current.gradient).max() > get_tolerance(current.value)
    ):
        value = np.asarray(current.value, current.parameter_vector.dtype)
        step, state = update(
            current.gradient, state, current.parameter_vector, value=value, grad=current.gradient
        )
        current = evaluate(current.parameter_vector + np.asarray(step))
        yield current
