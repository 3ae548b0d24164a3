"""The arguments that control a solver without changing the problem."""

from typing import cast

import jax
import numpy as np
from jax.typing import DTypeLike

from rkhs_jax._runtime.arrays import (
    get_concrete_value,
    get_padded_size,
    index_leaves,
    is_eager,
    pad_rows,
)
from rkhs_jax._runtime.pytree import Pytree
from rkhs_jax._runtime.types import HostOrDeviceArray, Scalar
from rkhs_jax.data.points import match_point_shape
from rkhs_jax.solvers.config import SolverConfig
from rkhs_jax.solvers.initialization import WarmStart
from rkhs_jax.solvers.problem import Problem
from rkhs_jax.solvers.solution import Solution

#: A JAX random key, an integer seed, or None for the seed 0.
type KeyOrSeed = jax.Array | int | np.integer | None


class SolverOptions(Pytree):
    """The settings that are arrays, so that changing one does not recompile.

    The types are those inside compiled code. Outside it, the fields may be NumPy arrays.
    """

    target_error: jax.Array  # The solver stops at this estimated error.
    tol: jax.Array  # A solver that stops for another reason has converged up to this error.
    accept_near_minimum: jax.Array  # Whether `is_near_minimum` also counts as convergence.
    max_steps: jax.Array
    key: jax.Array
    warm_start: WarmStart | None
    progress_handle: jax.Array | None


def read_solver_options(
    problem: Problem,
    config: SolverConfig,
    dtype: DTypeLike,
    *,
    init: Solution | None = None,
    tol: Scalar | None = None,
    max_steps: int | jax.Array | None = None,
    key: KeyOrSeed = None,
) -> SolverOptions:
    """Validate these arguments of `fit`, and fill in their defaults."""
    for name, value in (("tol", tol), ("max_steps", max_steps)):
        concrete = None if value is None else get_concrete_value(value)
        if concrete is not None and not concrete >= 0:
            raise ValueError(f"{name} must be at least 0, but is {value}.")
    loss = problem.samples.loss
    if max_steps is None:
        max_steps = 300 if config.optimizer is None and not loss.is_piecewise_linear else 20_000
    if (
        loss.is_piecewise_linear
    ):  # The duality gap is an upper bound, so it needs only a small safety margin.
        default_tol = 1e-3
        target_factor = 0.2
        safety_factor = 0.9
    else:  # The error estimate for the squared loss is also an upper bound.
        default_tol = 1e-6 if dtype == np.float64 else 2e-3
        target_factor = 0.35 if loss.is_quadratic else 0.15
        safety_factor = 0.6
    tolerance = default_tol if tol is None else tol
    return SolverOptions(
        target_error=_to_array(target_factor * tolerance, dtype),
        tol=_to_array(safety_factor * tolerance, dtype),
        accept_near_minimum=cast(jax.Array, np.asarray(tol is None)),
        max_steps=_to_array(max_steps, np.int32),
        key=cast(jax.Array, read_key_data(key)),
        warm_start=None if init is None else _read_warm_start(problem, init),
        progress_handle=None,
    )


def _to_array(value: Scalar, dtype: DTypeLike) -> jax.Array:
    """Convert to `dtype`. Host values stay on the host until the compiled call transfers them."""
    if isinstance(value, jax.Array):
        return value.astype(dtype)
    return cast(jax.Array, np.asarray(value, dtype))


def read_key_data(key: KeyOrSeed) -> HostOrDeviceArray:
    """The `uint32` data of a random key or a seed."""
    if key is None or isinstance(key, int | np.integer):
        return np.array([0, int(key or 0) % 2**32], np.uint32)
    return jax.random.key_data(key)


def _read_warm_start(problem: Problem, init: object) -> WarmStart:
    if not isinstance(init, Solution):
        raise ValueError(f"init must be a Solution from an earlier fit, not {type(init).__name__}.")
    samples = problem.samples
    centers, weights = init.function.expansion
    if np.prod(weights.shape[1:]) != samples.output_count:
        raise ValueError(
            f"init has weights of shape {weights.shape}, but f has {samples.output_count} outputs."
        )
    centers = match_point_shape(centers, samples.X, "init")
    weights = jax.tree.map(
        lambda w: index_leaves(w, (slice(None), None)) if w.ndim == 1 else w, weights
    )
    if is_eager((problem, init)):
        padded_size = get_padded_size(len(centers))
        centers = pad_rows(centers, padded_size)
        weights = pad_rows(weights, padded_size, zeros=True)
    return WarmStart(init.function.capture_kernel(), cast(jax.Array, centers), weights, init.null)
