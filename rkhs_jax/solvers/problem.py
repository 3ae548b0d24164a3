"""The optimization problem, and the static configuration of its solver."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from rkhs_jax._runtime.arrays import (
    as_array,
    get_concrete_value,
    require_finite,
)
from rkhs_jax._runtime.precision import round_to_float32
from rkhs_jax._runtime.pytree import Pytree, static
from rkhs_jax._runtime.types import ArrayInput, DeviceMesh, PyTree
from rkhs_jax._runtime.user_functions import as_user_function
from rkhs_jax.data.points import (
    ArrayOrSplit,
    InputOrSplit,
    capture_kernel,
    match_point_shape,
    read_rows,
)
from rkhs_jax.data.samples import LossLike, Samples, TargetsInput, read_lam, read_samples
from rkhs_jax.data.streaming import Stream
from rkhs_jax.kernels.base import Kernel, KernelLike, as_kernel
from rkhs_jax.losses.base import BINARY_DOMAINS, CLASS_INDICES
from rkhs_jax.space.null_space import NullSpace, is_built_in_null_space

#: A number of centers, the points themselves, or None for all data points.
type CentersInput = int | InputOrSplit | None
#: Maps a point to its vector of unpenalized basis values.
type BasisFunction = Callable[[jax.Array], ArrayInput]


class Problem(Pytree):
    """Everything that the minimizer depends on, and is differentiable in.

    Inside compiled code, `lam` and `centers` are JAX arrays. Outside it, they may be NumPy arrays,
    and `centers` may be a `SplitFloat64`.
    """

    kernel: Kernel
    samples: Samples
    lam: Any
    null_space: NullSpace
    centers: Any  # The points that the user passed, or None.
    center_count: int | None = static()  # The number of centers, or None for an exact fit.
    mesh: DeviceMesh | None = static(default=None)
    stream: Stream | None = None  # All rows, if `samples` is only a weighted sample of them.

    def restore_stream_dtypes(self) -> Self:
        """Undo the promotion of `stream` by a float64 call."""
        return self if self.stream is None else self.replace(stream=self.stream.restore_dtypes())


def read_problem(
    kernel: KernelLike,
    X: InputOrSplit,
    y: TargetsInput,
    *,
    lam: ArrayInput,
    loss: LossLike,
    centers: CentersInput = None,
    sample_weight: ArrayInput | None = None,
    outputs: int | None = None,
    intercept: bool = False,
    null_space: BasisFunction | None = None,
) -> Problem:
    """Validate and convert the arguments that `fit` and the criteria share."""
    kernel = as_kernel(kernel)
    samples = read_samples(kernel, X, y, loss, sample_weight, outputs)
    if intercept:
        _require_all_classes(samples)
    points, count = _read_centers(kernel, centers, samples.X)
    fn = (
        null_space
        if is_built_in_null_space(null_space)
        else as_user_function(null_space, "null_space")
    )
    return Problem(
        capture_kernel(kernel, samples.X, samples.X if points is None else points),
        samples,
        read_lam(lam),
        NullSpace(fn, bool(intercept)).capture(samples.X),
        points,
        count,
    )


def _require_all_classes(samples: Samples) -> None:
    labels = samples.loss.target_domain
    if (
        labels not in (*BINARY_DOMAINS, CLASS_INDICES)
        or (y := get_concrete_value(jax.tree.leaves(samples.y)[0])) is None
    ):
        return
    has_single_class = labels in BINARY_DOMAINS and np.any((y > 0).all(0) | (y <= 0).all(0))
    if has_single_class or (labels is CLASS_INDICES and len(np.unique(y)) < samples.output_count):
        raise ValueError(
            "A class has no rows in y, so its intercept is unbounded. Fit only the classes that "
            "are present, or pass intercept=False."
        )


def count_centers(centers: PyTree) -> int | None:
    """Validate the argument `centers`, and return the number of centers, or None for all points."""
    if centers is None:
        return None
    if not isinstance(centers, str) and (
        shape := as_array(round_to_float32(centers), "centers").shape
    ):
        return shape[0]
    if np.asarray(centers).dtype.kind not in "iu" or centers < 1:
        raise ValueError(
            'centers must be None, a positive integer, points or, in fit and posterior, "auto", '
            f"not {centers!r}."
        )
    return int(centers)


class _CenterSpecification(NamedTuple):
    points: ArrayOrSplit | None  # None if the solver selects them.
    center_count: int | None


def _read_centers(kernel: Kernel, centers: CentersInput, X: ArrayOrSplit) -> _CenterSpecification:
    if centers is None or (count := count_centers(centers)) is None:
        return _CenterSpecification(None, None)
    if isinstance(centers, int | np.integer) or getattr(centers, "shape", None) == ():
        return _CenterSpecification(None, min(count, len(X)))
    points = match_point_shape(read_rows(kernel, centers, "centers"), X, "centers")
    if not len(points):
        raise ValueError("centers has no rows.")
    require_finite(round_to_float32(points), "centers")
    return _CenterSpecification(points, len(points))
