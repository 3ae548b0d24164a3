"""The public interface of smoothing splines."""

import functools
import math
from collections.abc import Callable
from typing import Any, override

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from rkhs_jax._runtime.arrays import (
    as_array,
    get_array_namespace,
    get_concrete_value,
    get_float_dtype,
    get_padded_size,
    index_leaves,
    is_eager,
    reshape_leaves,
    to_float,
)
from rkhs_jax._runtime.derivatives import detach
from rkhs_jax._runtime.device import follow_device
from rkhs_jax._runtime.jax_internals import Tracer
from rkhs_jax._runtime.precision import (
    CPU_AND_GPU,
    SplitFloat64,
    get_concrete_float64,
    round_to_float32,
    run_compiled,
    split_float64,
)
from rkhs_jax._runtime.pytree import format_fields
from rkhs_jax._runtime.status import ConvergenceError, Status, StatusCode
from rkhs_jax._runtime.types import ArrayInput, DeviceMesh, HostOrDeviceArray, PyTree, Scalar
from rkhs_jax.api.fit import fit
from rkhs_jax.data.batching import map_batches, trim_padding
from rkhs_jax.data.samples import Samples, read_lam, read_samples
from rkhs_jax.kernels.base import Scaled
from rkhs_jax.kernels.splines import CubicSpline, SplineKernel, ThinPlate
from rkhs_jax.losses.base import Loss
from rkhs_jax.solvers.config import MAX_DENSE_ROWS
from rkhs_jax.solvers.problem import Problem
from rkhs_jax.solvers.smooth_surrogate import build_smooth_surrogate, search_with_surrogate
from rkhs_jax.solvers.solution import Solution
from rkhs_jax.space.evaluation import has_symbolic_rows, map_fixed_tiles
from rkhs_jax.space.function import Function, format_summary
from rkhs_jax.space.null_space import NullPart, NullSpace
from rkhs_jax.space.objective import SQUARED
from rkhs_jax.splines import cubic
from rkhs_jax.splines.knots import fit_with_adaptive_knots, select_lam
from rkhs_jax.splines.sweeps import PiecewiseCubic

# The kernel's values stay within this factor of 1, so that the weights are in float32's range.
_MAX_KERNEL_SCALE = 2.0**64


class Spline(Solution):
    """The result of `smoothing_spline`: a `Solution` that evaluates float64 queries in float64.

    Attributes:
        function, null, objective, status, steps, error, choice, history: As in `Solution`.
        lam: The weight of the roughness penalty, as given or as selected.
        pieces: The piecewise polynomial form of a cubic spline, or None. With it, a prediction
            takes O(log n) for each point.

    Example:
        >>> x = np.linspace(0, 1, 20)
        >>> round(float(rk.smoothing_spline(x, 2 * x, lam=1.0).predict(0.25)), 3)
        0.5
    """

    pieces: PiecewiseCubic | None = None

    @override
    @follow_device
    def predict(self, X: ArrayInput | SplitFloat64, *, mesh: DeviceMesh | None = None) -> jax.Array:
        """Evaluate the spline at one point or a batch."""
        query = _read_full_precision(X, "X")
        if self.pieces is None:
            return super().predict(query, mesh=mesh)
        if has_symbolic_rows(query):
            return map_fixed_tiles(self.predict, query)
        points, shape = self.function.read_query(query)
        dtype = get_float_dtype(points, self.pieces.derivatives)
        evaluate = functools.partial(
            run_compiled, PiecewiseCubic.__call__, self.pieces, dtype=dtype
        )
        if len(points) and is_eager((points, self.pieces)):
            return trim_padding(map_batches(evaluate, points, 64), shape=shape)
        return trim_padding(evaluate(points), shape=shape)

    @override
    def __repr__(self) -> str:
        f = self.function
        is_cubic = isinstance(getattr(f.kernel, "kernel", None), CubicSpline)
        summary = format_summary(f, kernel="cubic" if is_cubic else "thin plate", center="knot")
        return (
            f"Spline({summary}, {format_fields(self, 'lam', 'objective')}, {self._format_status()})"
        )


@follow_device
def smoothing_spline(
    x: ArrayInput,
    y: PyTree,
    lam: Scalar | None = None,
    *,
    sample_weight: ArrayInput | None = None,
    loss: Loss | Callable[..., ArrayLike] = SQUARED,
    outputs: int | None = None,
) -> Spline:
    """Minimize Σ sample_weight[i] · loss(f(x[i]), y[i]) + lam · (the roughness of f).

    Args:
        x: The points. Shape (n,) or (n, 1) selects the natural cubic spline, whose roughness is
            ∫ f″². Shape (n, 2) or (n, 3) selects the thin-plate spline. They may have any order and
            units, and may contain ties.
        y: The targets, as in `fit`. All columns share one λ.
        lam: The weight of the roughness, as in SciPy's `make_smoothing_spline`, or
            `RBFInterpolator`'s `smoothing`. If None, it is selected by generalized cross-validation
            for the squared loss, and otherwise by approximate leave-one-out.
        sample_weight: The factor of each loss term, of shape (n,). A row of weight 0 is ignored,
            whatever its values.
        loss: As in `fit`.
        outputs: As in `fit`.

    Returns:
        A `Spline`, whose `lam` is the given or the selected λ.

    Raises:
        ValueError: If an argument is invalid, or `x` does not determine a linear function.
        ConvergenceError: If the target accuracy was not reached. Under `jit`, both errors give NaN
            instead.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> spline = rk.smoothing_spline(X, X[:, 0] ** 2, lam=1e-6)
        >>> round(float(spline.predict(X)[-1]), 2)
        1.0
    """
    points = _read_full_precision(x, "x")
    if not points.shape or points.shape[1:] not in ((), (1,), (2,), (3,)):
        raise ValueError(f"x must have shape (n,), (n, 1), (n, 2) or (n, 3), not {points.shape}.")
    if not len(points):
        raise ValueError(f"x has no rows: its shape is {points.shape}.")
    kernel_class = CubicSpline if math.prod(points.shape[1:]) == 1 else ThinPlate
    samples = read_samples(kernel_class(), points, y, loss, sample_weight, outputs)
    active_points = _join_if_concrete(detach(samples.X))
    is_unisolvent = _check_unisolvent(active_points)
    kernel = _limit_kernel_scale(kernel_class.around(active_points))
    lam_array = None if lam is None else read_lam(lam)

    if kernel_class is CubicSpline and type(samples.loss) in cubic.SUPPORTED_LOSSES:
        return _fit_with_sweeps(kernel, samples, lam_array, is_unisolvent)
    fit_data = functools.partial(
        fit, kernel, points, y, loss=loss, sample_weight=sample_weight, outputs=outputs
    )
    return _fit_with_general_solver(kernel, samples, lam_array, is_unisolvent, fit_data)


def _read_full_precision(x: ArrayInput | SplitFloat64, name: str) -> Any:
    """Convert `x` to a floating-point array, or in a float32 program to a `SplitFloat64`.

    A spline has no lengthscale that could show that rounding `x` to float32 is harmless.
    """
    points = x if isinstance(x, SplitFloat64) else to_float(as_array(x, name))
    if get_float_dtype(points) == np.float32 and 0 not in points.shape:
        return split_float64(points)
    return points


def _join_if_concrete(x: HostOrDeviceArray | SplitFloat64) -> HostOrDeviceArray:
    """Return `x` on the host in full precision if it is concrete, and otherwise its high part."""
    return round_to_float32(x) if (concrete := get_concrete_float64(x)) is None else concrete


def _check_unisolvent(points: HostOrDeviceArray) -> np.bool_ | jax.Array:
    """Return whether `points` determine a linear function. Raise if host points do not."""
    xp = get_array_namespace(points)
    table = points.reshape(len(points), -1)
    offsets = table - table[0]
    n, d = table.shape
    extent = xp.abs(offsets).max(0)
    is_unisolvent = extent.min() > 0
    if d > 1:
        singular_values = xp.linalg.svd(offsets / xp.where(extent > 0, extent, 1), compute_uv=False)
        is_unisolvent &= (n > d) & (singular_values[-1] > 1e-6 * singular_values[0])
    if xp is np and not is_unisolvent:
        requirement = ["two distinct values", "non-collinear points", "non-coplanar points"][d - 1]
        raise ValueError(f"x must contain {requirement} among the rows of positive sample_weight.")
    return is_unisolvent


def _limit_kernel_scale(kernel: SplineKernel) -> Scaled:
    """Multiply `kernel` by an amplitude, which is 1 unless the units of x are extreme."""
    xp = get_array_namespace(kernel.span)
    span = xp.asarray(kernel.span)
    max_span = _MAX_KERNEL_SCALE ** (1 / kernel.span_exponent)
    return Scaled((xp.clip(span, 1 / max_span, max_span) / span) ** kernel.span_exponent, kernel)


def _fit_with_general_solver(
    kernel: Scaled,
    samples: Samples,
    lam: HostOrDeviceArray | None,
    is_unisolvent: np.bool_ | jax.Array,
    fit_data: Callable[..., Solution],
) -> Spline:
    """Fit with `fit_data`, which is `fit` with the kernel and the data bound."""
    null_space = cubic.get_spline_kernel(kernel).null_space
    problem = Problem(kernel, samples, np.ones(()), NullSpace(null_space, False), None, None)
    fit_data = functools.partial(fit_data, null_space=null_space, precision="float64")
    amplitude = _to_host_float64(kernel.amplitude)

    def search_lam(smooth_loss: Loss, _: Problem | None) -> Problem:
        smooth_problem = problem.replace(samples=samples.replace(loss=smooth_loss))
        return smooth_problem.replace(lam=select_lam(smooth_problem))

    def fit_pilot(smooth_problem: Problem, sample_weight: np.ndarray) -> Solution:
        knot_count = None if len(sample_weight) <= MAX_DENSE_ROWS else 256
        return fit_data(
            lam=smooth_problem.lam, sample_weight=sample_weight, centers=knot_count, throw=False
        )

    if lam is None:
        problem = search_with_surrogate(samples, search_lam, fit_pilot)
    else:
        problem = problem.replace(
            samples=samples.replace(loss=build_smooth_surrogate(samples)), lam=lam * amplitude
        )
    scaled_lam = problem.lam
    if get_concrete_value(is_unisolvent) is None:
        scaled_lam = scaled_lam * jnp.where(is_unisolvent, 1, jnp.nan)
    solution = fit_with_adaptive_knots(
        functools.partial(fit_data, lam=scaled_lam), problem.replace(lam=scaled_lam)
    )
    if lam is None:
        lam = _to_host_float64(scaled_lam) / amplitude
    return Spline(**vars(solution.replace(lam=lam)))


def _to_host_float64(value: Scalar) -> HostOrDeviceArray:
    """Convert `value` unless it is a tracer, because λ may lie outside float32's range."""
    return value if isinstance(value, Tracer) else np.asarray(value, float)


def _fit_with_sweeps(
    kernel: Scaled,
    samples: Samples,
    lam: HostOrDeviceArray | None,
    is_unisolvent: np.bool_ | jax.Array,
) -> Spline:
    """Fit a cubic spline with the linear-time solver of `cubic.py`."""
    n = len(samples.X)
    dtype = get_float_dtype(samples.X, samples.y)
    padded = samples.pad_rows(get_padded_size(n)) if is_eager((samples, lam)) else samples
    # λ^⅓ is a length, so it is in float32's range whenever x is.
    bandwidth = None if lam is None else _to_host_float64(lam ** (1 / 3))
    order = _argsort_if_concrete(padded.X)
    arguments = kernel, padded, order, bandwidth, is_unisolvent
    result: cubic.CubicSplineResult = run_compiled(
        cubic.fit_cubic_spline, *arguments, dtype=dtype, platforms=CPU_AND_GPU
    )
    summary = round_to_float32(result.summary)
    if (status_code := get_concrete_value(summary.status_code)) == StatusCode.STALLED:
        raise ConvergenceError(
            "Newton's method did not converge for the spline. Either a linear function separates "
            "the classes or the zero counts in y, which no lam can prevent, or lam is too small."
        )
    if status_code is not None:
        Status(status_code).raise_on_failure("The spline")
    weights = reshape_leaves(index_leaves(result.weights, slice(n)), (n, *samples.shape))
    null = NullPart(
        NullSpace(cubic.get_spline_kernel(kernel).null_space, False),
        reshape_leaves(result.null_coefficients, (2, *samples.shape)),
    )
    return Spline(
        Function.from_validated(kernel, samples.X, weights),
        null,
        summary.objective,
        Status(summary.status_code),
        summary.steps,
        summary.error,
        lam=_to_host_float64(summary.bandwidth) ** 3 if lam is None else lam,
        pieces=result.pieces,
    )


def _argsort_if_concrete(x: HostOrDeviceArray | SplitFloat64) -> np.ndarray | None:
    """Sort on the host where possible, because NumPy is many times faster than XLA on a CPU."""
    points = _join_if_concrete(x)
    return np.argsort(points.ravel()).astype(np.int32) if isinstance(points, np.ndarray) else None
