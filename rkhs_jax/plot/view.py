"""The data of a plot: a model's values on a grid, and the rows of X within the plotted range."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax
import numpy as np

from rkhs_jax._runtime.arrays import as_array, has_tracer
from rkhs_jax._runtime.precision import get_concrete_float64
from rkhs_jax._runtime.types import ArrayInput
from rkhs_jax.backends.config import get_device_config
from rkhs_jax.gp.posterior import Posterior
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.plot.axes import get_column_names, prepare_axes
from rkhs_jax.solvers.solution import Solution
from rkhs_jax.space.function import Function
from rkhs_jax.tuning.tune import Tuned

if TYPE_CHECKING:
    from matplotlib.axes import Axes


GRID_SIZES = {1: 1000, 2: 200}  # The number of grid points along each axis, by feature count.
_MAX_SCATTER_POINTS = 10_000  # More would obscure the model, and take seconds to draw.


class Predictor(Protocol):
    """A fitted model, such as a `Solution` or a scikit-learn estimator."""

    def predict(self, X: np.ndarray, /) -> ArrayInput: ...


#: A function of a batch of points or values, with one result row per input row.
type BatchFunction = Callable[[np.ndarray], ArrayInput]
type Model = Posterior | Tuned | Predictor | BatchFunction


class GridValues(NamedTuple):
    """The grid's coordinates, of shape (features, size), and the values, one row per grid point."""

    coordinates: np.ndarray
    values: np.ndarray


class View:
    """A model, the range in which to plot it, and the rows of X to plot with it.

    Attributes:
        limits: The range (low, high) of each feature, of shape (features, 2).
        row_indices, points: The rows to plot, and their coordinates.
        marker_size: The area of their markers.
    """

    def __init__(
        self,
        model: Model,
        X: ArrayInput | None,
        y: object,
        span: ArrayInput | None,
        feature_count: int,
    ) -> None:
        self.model = model.solution if isinstance(model, Posterior | Tuned) else model
        self.X: Any = X  # Any array or data frame class.
        self.feature_count = feature_count
        self.span = span
        require_single_concrete_model(self.model)
        f = self.model.function if isinstance(self.model, Solution) else self.model
        points = None
        if isinstance(f, Function):
            centers = read_float64(get_concrete_float64(f.expansion[0]), "centers")
            points = self._read_points(centers, "the model's centers have")
        if X is not None:
            points = self._read_points(read_float64(X, "X"), "X has")
        if y is not None and X is None:
            raise ValueError("y was passed without X.")
        if y is not None and get_shape(y)[:1] != get_shape(X)[:1]:
            raise ValueError(f"X has {get_shape(X)[0]} rows, but y has shape {get_shape(y)}.")
        self.limits = self._compute_limits(points)

        points = np.empty((0, feature_count)) if points is None else points
        low, high = self.limits.T
        row_indices = np.flatnonzero(((low <= points) & (points <= high)).all(1))
        if len(row_indices) > _MAX_SCATTER_POINTS:
            rng = np.random.default_rng(0)
            row_indices = rng.choice(row_indices, _MAX_SCATTER_POINTS, replace=False)
        self.row_indices = row_indices
        self.points = points[row_indices]
        self.marker_size = float(np.clip(250 / np.sqrt(len(row_indices) + 1), 2, 24))

    def _read_points(self, points: np.ndarray, error_subject: str) -> np.ndarray:
        """Convert points to a matrix, and check that it has `feature_count` columns."""
        if not points.ndim or (points.shape[1:] or (1,)) != (self.feature_count,):
            if self.feature_count == 1:
                expected = "one feature"
                hint = "For two, use surface or boundary."
            else:
                expected = "two features"
                hint = "For one, use curve."
            raise ValueError(
                f"This plot requires points with {expected}, but {error_subject} shape "
                f"{points.shape}. {hint} To plot a slice through more features, pass a function "
                "that fixes the others."
            )
        return to_matrix(points)

    def _compute_limits(self, points: np.ndarray | None) -> np.ndarray:
        if self.span is not None:
            limits = np.atleast_2d(read_float64(self.span, "span"))
            is_valid = limits.shape == (self.feature_count, 2) and np.isfinite(limits).all()
            if not (is_valid and (np.diff(limits) > 0).all()):
                form = (
                    "(low, high)" if self.feature_count == 1 else "((left, right), (bottom, top))"
                )
                raise ValueError(f"span must be {form}, finite and increasing, but is {self.span}.")
            return limits
        if points is None or not len(points := points[np.isfinite(points).all(1)]):
            raise ValueError("The plot range is unknown. Pass span=, or X with a finite row.")
        limits = np.stack([points.min(0), points.max(0)], 1)
        return limits + (np.diff(limits) == 0) * np.array([-1, 1])

    def evaluate_model(self) -> GridValues:
        """Evaluate the model on a grid. In two dimensions, the default range gets a 4% margin."""
        if self.feature_count == 2 and self.span is None:
            try:
                return self._evaluate_on_grid(self.limits + np.diff(self.limits) * [-0.04, 0.04])
            except ValueError:  # The margin may lie outside the kernel's domain.
                pass
        return self._evaluate_on_grid(self.limits)

    def _evaluate_on_grid(self, limits: np.ndarray) -> GridValues:
        coordinates = np.linspace(
            limits[:, 0], limits[:, 1], GRID_SIZES[self.feature_count], axis=1
        )
        points = np.stack([feature.ravel() for feature in np.meshgrid(*coordinates)], 1)
        f = read_float64(self._predict_values(points), "The model's result")
        if f.ndim not in (1, 2) or len(f) != len(points):
            raise ValueError(f"The model returned shape {f.shape} for {len(points)} points.")
        if not np.isfinite(f).any():
            status = f" Its status: {self.model.status}" if hasattr(self.model, "status") else ""
            raise ValueError(f"The model has no finite value to plot.{status}")
        # With a large intercept, float32 quantizes the values visibly. TPUs have no float64.
        needs_float64 = np.ptp(f) < 1e-4 * np.abs(f).max() and get_device_config().supports_float64
        if needs_float64 and isinstance(self.model, Solution):
            with jax.enable_x64(True):
                f = np.asarray(self._predict_values(points))
        return GridValues(coordinates, f)

    def _predict_values(self, points: np.ndarray) -> ArrayInput:
        model = self.model
        X = self.X
        if hasattr(model, "feature_names_in_") and hasattr(X, "columns"):
            points = type(X)(dict(zip(X.columns, points.T, strict=True)))
        for method_name in ("decision_function", "predict_proba", "predict"):
            if hasattr(model, method_name):
                return getattr(model, method_name)(points)
        if isinstance(model, Kernel):
            raise ValueError(
                "model is a kernel, which takes two points. Plot rk.section(kernel, x)."
            )
        if not callable(model):
            raise ValueError(
                f"model must be a fitted model or a function of points, "
                f"not a {type(model).__name__}."
            )
        return model(points[:, 0] if self.feature_count == 1 and np.ndim(X) < 2 else points)

    def prepare_axes(self, ax: "Axes | None", y: ArrayInput | None = None) -> "Axes":
        """Return `ax` or new axes, labeled with the column names of X and y."""
        labels = [*get_column_names(self.X, self.feature_count), *get_column_names(y, 1)]
        return prepare_axes(ax, xlabel=labels[0], ylabel=labels[1])


def require_single_concrete_model(model: object) -> None:
    """Raise if `model` is traced, or is a batch of solutions."""
    if has_tracer(model):
        raise ValueError("A plot requires concrete values. Plot outside jit, grad and vmap.")
    if isinstance(model, Solution) and model.objective.ndim:
        raise ValueError(
            f"The model is a batch of solutions, of shape {model.objective.shape}. Select one with "
            "jax.tree.map(lambda leaf: leaf[0], solutions)."
        )


def read_float64(values: ArrayInput | None, name: str) -> np.ndarray:
    return np.asarray(as_array(values, name), np.float64)


def get_shape(values: Any) -> tuple[int, ...]:
    """`np.shape`, whose annotation rejects some of the array inputs that it accepts."""
    return np.shape(values)


def to_matrix(values: ArrayInput) -> np.ndarray:
    """Convert to a float64 matrix, with all axes after the first flattened."""
    array = np.asarray(values, np.float64)
    return array.reshape(len(array), int(np.prod(array.shape[1:])))
