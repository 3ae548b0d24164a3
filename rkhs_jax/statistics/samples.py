"""Validation and padding of samples, and evaluation of statistics in float64.

Every statistic in this package is a small difference of large sums of kernel values. At large
lengthscales, float32 loses that difference in the kernel values themselves, so no summation
algorithm can recover it.
"""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from rkhs_jax._runtime.arrays import (
    get_concrete_value,
    get_padded_size,
    is_eager,
    pad_rows,
    require_finite,
)
from rkhs_jax._runtime.parameters import are_parameters_valid
from rkhs_jax._runtime.precision import CPU_AND_GPU, SplitFloat64, round_to_float32, run_compiled
from rkhs_jax._runtime.types import ArrayInput
from rkhs_jax.data.points import ArrayOrSplit, read_rows
from rkhs_jax.kernels.base import Kernel


class PaddedSample(NamedTuple):
    """Points with padding rows appended. `mask` is 1 for an original row and 0 for padding."""

    points: ArrayOrSplit
    mask: np.ndarray


def read_sample(kernel: Kernel, X: ArrayInput, name: str, min_rows: int) -> ArrayOrSplit:
    """Convert the argument `name` to finite points for `kernel`, with at least `min_rows` rows."""
    points = read_rows(kernel, X, name)
    if len(points) < min_rows:
        raise ValueError(
            f"{name} has too few rows: {len(points)}, but at least {min_rows} are required."
        )
    require_finite(round_to_float32(points), name)
    return points


def read_count(value: object, name: str) -> int:
    """Convert the argument `name` to a positive Python integer."""
    is_numeric = isinstance(value, numbers.Real | np.ndarray | Array)
    count = get_concrete_value(value) if is_numeric else 0
    if count is None:
        raise ValueError(f"{name} sets a shape, so under jit it must be a static argument.")
    if np.ndim(count) or np.asarray(count).dtype == bool or not (count >= 1 and count % 1 == 0):
        raise ValueError(f"{name} must be an integer of at least 1, but is {value!r}.")
    return int(count)


def pad_sample(X: ArrayOrSplit, other_arguments: object) -> PaddedSample:
    """Pad X to a size that shares compilations, unless X or `other_arguments` is traced."""
    size = get_padded_size(len(X)) if is_eager((X, other_arguments)) else len(X)
    return PaddedSample(pad_rows(X, size), (np.arange(size) < len(X)).astype(np.float32))


def run_in_float64(fn: Callable[..., object], *args: object, dtype: np.dtype) -> Any:
    """Compute fn(*args) for inputs of `dtype`, in float64 on every platform that supports it.

    The result has the structure of fn's, but its floating-point leaves may be `SplitFloat64`.
    """
    return run_compiled(fn, *args, dtype=dtype, platforms=CPU_AND_GPU)


def mask_if_invalid(value: Array, *kernels: Kernel) -> Array:
    """Return `value`, or NaN with NaN derivatives if a traced kernel parameter is out of bounds."""
    return value * jnp.where(are_parameters_valid(kernels), 1, jnp.nan).astype(value.dtype)


def round_and_check_finite(result: Array | SplitFloat64) -> Array:
    """Round a result of `run_in_float64` to the input dtype, and raise if it is not finite.

    The inputs are already validated, so a non-finite result comes from the kernel.
    """
    rounded = round_to_float32(result)
    if (concrete := get_concrete_value(rounded)) is not None and not np.isfinite(concrete).all():
        raise ValueError("The kernel returned NaN or an infinite value, or its sums overflowed.")
    return rounded
