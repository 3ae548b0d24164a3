"""Conversion and validation of the points that users pass to a kernel."""

import math
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.arrays import (
    as_array,
    canonicalize_array,
    get_concrete_value,
    get_float_dtype,
    has_tracer,
    is_float,
    promote_preserving_integers,
    reshape_leaves,
    to_float,
)
from rkhs_jax._runtime.parameters import check_parameters
from rkhs_jax._runtime.precision import (
    SplitFloat64,
    get_concrete_float64,
    round_to_float32,
    split_float64,
)
from rkhs_jax._runtime.pytree import iterate_nodes
from rkhs_jax._runtime.types import ArrayInput, HostOrDeviceArray
from rkhs_jax._runtime.user_functions import get_row_struct
from rkhs_jax.backends.config import get_device_config
from rkhs_jax.kernels.base import Combinator, Constant, Kernel, KernelLike, as_kernel
from rkhs_jax.kernels.domain import RestrictedDomainKernel
from rkhs_jax.kernels.vectors import flatten_points

#: An array, or a float64 array that is stored as two float32 parts.
type ArrayOrSplit = HostOrDeviceArray | SplitFloat64
#: An array as users pass it, or as an earlier conversion has returned it.
type InputOrSplit = ArrayInput | SplitFloat64


class KernelColumns(NamedTuple):
    """A subkernel, and the indices of the columns of X that it receives untransformed."""

    kernel: Kernel
    columns: np.ndarray


class _ColumnScale(NamedTuple):
    """A concrete or traced lengthscale or period, and the columns to which it applies."""

    columns: np.ndarray
    scale: HostOrDeviceArray


def is_standard(kernel: Kernel) -> bool:
    """Return whether every subkernel is `is_standard`."""
    return all(subkernel.is_standard for subkernel in iterate_nodes(kernel, Kernel))


def is_factored(kernel: Kernel) -> bool:
    """Return whether every subkernel can multiply by K without computing the entries of K."""
    return all(
        subkernel.has_factored_product or isinstance(subkernel, Combinator | Constant)
        for subkernel in iterate_nodes(kernel, Kernel)
    )


def iterate_kernel_columns(kernel: Kernel, X: ArrayOrSplit) -> Iterator[KernelColumns]:
    """Yield each subkernel that receives untransformed columns of X, with their indices."""
    return _traverse_combinators(kernel, np.arange(math.prod(X.shape[1:])))


def _traverse_combinators(kernel: Kernel, columns: np.ndarray) -> Iterator[KernelColumns]:
    if not isinstance(kernel, Combinator):
        yield KernelColumns(kernel, columns)
        return
    for child in vars(kernel).values():
        if isinstance(child, Kernel):
            yield from _traverse_combinators(child, kernel.select_features(columns))


def read_points(kernel: Kernel, points: InputOrSplit, name: str) -> Any:
    """Convert `points` to the kernel's input dtype. User and discrete kernels keep integers."""
    if isinstance(points, SplitFloat64):
        return points
    array = as_array(points, name)
    leaves = [node for node in iterate_nodes(kernel, Kernel) if not isinstance(node, Combinator)]
    is_discrete = [leaf.is_discrete for leaf in leaves]
    if any(is_discrete) and array.dtype.kind in "iu" and array.dtype.itemsize >= 4:
        concrete = get_concrete_value(array)
        if concrete is None:  # A cast could silently map two category codes to one value.
            return array
        if all(is_discrete) and get_float_dtype() == np.float64:
            return concrete.astype(np.int64)
        array = concrete
    needs_float = all(leaf.is_standard or leaf.is_discrete for leaf in leaves) and not all(
        is_discrete
    )
    return to_float(array) if needs_float else promote_preserving_integers(array)


def read_rows(
    kernel: Kernel, X: InputOrSplit, name: str, paired_points: ArrayOrSplit | None = None
) -> Any:
    """Convert and validate an array with one point per row.

    Args:
        kernel: The kernel that will receive the points.
        X: The points.
        name: The parameter name for error messages.
        paired_points: The converted points in the kernel's other argument, if they are known.

    Returns:
        An array, or a `SplitFloat64` if rounding to float32 would change the kernel's values.
    """
    points = read_points(kernel, X, name)
    if not points.shape:
        raise ValueError(f"{name} must have one point per row, but is a scalar.")
    if 0 in points.shape[1:]:
        raise ValueError(f"{name} has no features: its shape is {points.shape}.")
    if (column := find_lossy_column(kernel, points, paired_points)) is None:
        # Round before the fit, so that the weights match the centers that the model stores.
        return canonicalize_array(points)
    if not get_device_config().supports_float64:
        raise build_precision_loss_error(name, column)
    return split_float64(points)


def match_point_shape[Points: ArrayOrSplit](X: Points, Z: ArrayOrSplit, name: str) -> Points:
    """Give the points of X the shape of those of Z. The shapes () and (1,) are interchangeable."""
    if X.shape[1:] == Z.shape[1:]:
        return X
    if {X.shape[1:], Z.shape[1:]} != {(), (1,)}:
        raise ValueError(
            f"{name} has points of shape {X.shape[1:]}, but they are paired with points of shape "
            f"{Z.shape[1:]}: the number of features must agree."
        )
    return reshape_leaves(X, (len(X), *Z.shape[1:]))


def capture_kernel(kernel: KernelLike, *point_sets: ArrayOrSplit) -> Kernel:
    """Validate the kernel against `point_sets`, and trace its user functions for such points."""
    kernel = as_kernel(kernel)
    check_parameters(kernel)
    if is_restricted(kernel):
        for X in {id(X): X for X in point_sets}.values():
            require_domain(kernel, X)
    return kernel.capture(get_row_struct(max(round_to_float32(point_sets), key=is_float)))


def is_restricted(kernel: Kernel) -> bool:
    """Return whether any subkernel has a restricted domain."""
    return next(iterate_nodes(kernel, RestrictedDomainKernel), None) is not None


def require_domain(kernel: Kernel, X: ArrayOrSplit, row_indices: np.ndarray | None = None) -> None:
    """Raise `ValueError` at the first concrete point outside the kernel's domain.

    If X is a subset of the user's array, `row_indices` are its rows there, for the error message.
    """
    for subkernel, columns in iterate_kernel_columns(kernel, X):
        if (
            isinstance(subkernel, RestrictedDomainKernel)
            and (concrete := get_concrete_float64(X)) is not None
        ):
            try:
                subkernel.require_domain(flatten_points(concrete), columns)
            except ValueError as error:
                if row_indices is None:
                    raise
                message = re.sub(
                    r"(?<=at row )\d+", lambda match: str(row_indices[int(match[0])]), str(error)
                )
                raise ValueError(message) from None


def find_lossy_column(
    kernel: Kernel, X: ArrayOrSplit, paired_points: ArrayOrSplit | None = None
) -> int | None:
    """Return the first column whose float32 rounding error would change the kernel's values."""
    if isinstance(X, SplitFloat64):
        low = get_concrete_value(X.low)
        return 0 if low is None else int(flatten_points(np.abs(low)).max(0, initial=0).argmax())
    if not isinstance(X, np.ndarray) or X.dtype != np.float64 or get_float_dtype(X) == np.float64:
        return None
    if (
        isinstance(paired_points, SplitFloat64)
        and get_device_config().platform in paired_points.platforms
    ):
        return 0  # A point that equals one of `paired_points` must stay equal to it.
    subkernels = list(iterate_kernel_columns(kernel, X))
    matrix = flatten_points(X)
    for subkernel, columns in subkernels:
        if subkernel.is_discrete:
            for column in columns:
                if (np.abs(matrix[:, column]) >= 2**24).any():
                    return int(column)
    with np.errstate(all="ignore"):  # `fmax` and `fmin` skip NaN, such as the error of an infinity.
        sample = _sample_transposed(matrix, 512)
        error = np.fmax.reduce(np.abs(sample - sample.astype(np.float32)), 1, initial=0)
        concrete = None if paired_points is None else get_concrete_value(paired_points)
        if concrete is not None:
            paired_sample = _sample_transposed(flatten_points(concrete), 64)
            if len(paired_sample) == len(sample):
                sample = np.hstack([sample, paired_sample])
        sample = sample + 0 * sample  # Infinities become NaN.
        column_range = np.fmax.reduce(sample, 1, initial=-np.inf)
        column_range -= np.fmin.reduce(sample, 1, initial=np.inf)
    # A single point has no range and a user kernel has no known scale: use an absolute tolerance.
    default_tolerance = np.inf if sample.shape[1] > 1 or is_standard(kernel) else 1e-4
    tolerance = np.minimum(
        np.where(column_range > 0, 1e-6 * column_range, default_tolerance),
        2e-5 * _compute_min_scales(subkernels, X),
    )
    # Paired points that passed this test were rounded. The margin lets equal points pass it too.
    is_lossy = error > (tolerance if paired_points is None else 4 * tolerance)
    return int(is_lossy.argmax()) if is_lossy.any() else None


def _sample_transposed(matrix: np.ndarray, row_count: int) -> np.ndarray:
    """Take about `row_count` rows, transposed because NumPy reduces a narrow matrix slowly."""
    return np.ascontiguousarray(matrix[:: max(len(matrix) // row_count, 1)].T)


def _compute_min_scales(subkernels: list[KernelColumns], X: ArrayOrSplit) -> np.ndarray:
    """Return the minimum concrete lengthscale or period of each column, or infinity if none."""
    min_scales = np.full(math.prod(X.shape[1:]), np.inf)
    for columns, scale in _iterate_scales(subkernels):
        if not isinstance(scale, jax.Array):
            np.minimum.at(min_scales, columns, scale)
    return min_scales


def _iterate_scales(subkernels: list[KernelColumns]) -> Iterator[_ColumnScale]:
    for subkernel, columns in subkernels:
        for node in iterate_nodes(subkernel, Kernel):
            for scale in node.get_lengthscales():
                is_broadcastable = scale.size in (1, len(columns))
                yield _ColumnScale(columns, scale.ravel() if is_broadcastable else scale.min())


def check_query_resolution(kernel: Kernel, X: ArrayOrSplit, centers: ArrayOrSplit) -> ArrayOrSplit:
    """Return the query points X, unless tracing has rounded them too coarsely for `centers`.

    That occurs if the centers have a large offset. It raises `ValueError`, or returns NaN if the
    model is traced too.
    """
    if not isinstance(centers, SplitFloat64) or isinstance(X, SplitFloat64):
        return X
    if not (has_tracer(X) and is_float(X) and X.dtype != np.float64):
        return X
    subkernels = list(iterate_kernel_columns(kernel, centers))
    high = get_concrete_value(centers.high)
    low = get_concrete_value(centers.low)
    scales: HostOrDeviceArray = _compute_min_scales(subkernels, centers)
    traced_scales = [
        entry for entry in _iterate_scales(subkernels) if isinstance(entry.scale, jax.Array)
    ]
    xp: ModuleType = jnp if traced_scales or high is None or low is None else np
    for columns, scale in traced_scales:
        scales = jnp.asarray(scales).at[columns].min(jax.lax.stop_gradient(scale))
    high_matrix = flatten_points(high if xp is np else centers.high)
    low_matrix = flatten_points(low if xp is np else centers.low)
    magnitude = xp.abs(high_matrix).max(0)
    column_range = xp.ptp(high_matrix - high_matrix[0] + low_matrix, axis=0)
    tolerance = xp.where(
        scales < np.inf, 1e-3 * scales, xp.where(column_range > 0, 1e-4 * column_range, np.inf)
    )
    is_lossy = (2**-24 * magnitude > tolerance) & (magnitude > 8 * column_range)
    if xp is jnp:
        return X * jnp.where(is_lossy.any(), np.nan, 1).astype(X.dtype)
    if is_lossy.any():
        raise ValueError(
            f"Column {np.argmax(is_lossy)} of X lost digits when jit, vmap or grad rounded "
            "it to float32. Subtract its offset in float64 before the fit, or set jax_enable_x64."
        )
    return X


def build_precision_loss_error(name: str, column: int | None) -> ValueError:
    return ValueError(
        f"Column {column} of {name} loses digits in float32 that change the kernel's values. "
        'Subtract its offset (such as its mean) in float64 first, or use precision="float64".'
    )


def read_weights(weights: InputOrSplit, m: int, name: str) -> ArrayOrSplit:
    """Convert the weights of m centers to floating point, and validate their shape."""
    array = weights if isinstance(weights, SplitFloat64) else to_float(as_array(weights, name))
    if len(array.shape) not in (1, 2) or len(array) != m:
        raise ValueError(f"{name} must have shape ({m},) or ({m}, c), but has shape {array.shape}.")
    return array
