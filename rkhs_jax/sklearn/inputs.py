"""Validation of an estimator's data and parameters."""

from collections.abc import Callable
from datetime import date
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike
from sklearn.base import BaseEstimator
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from rkhs_jax._runtime.arrays import require_finite
from rkhs_jax._runtime.types import ArrayInput
from rkhs_jax.data.samples import read_sample_weight
from rkhs_jax.kernels.base import Kernel, as_kernel
from rkhs_jax.kernels.dot_product import Linear
from rkhs_jax.kernels.stationary import Gaussian, Laplacian, Matern
from rkhs_jax.losses.base import Loss
from rkhs_jax.losses.user import as_loss

#: A kernel, a function of two points, the name of a kernel family, or None for the default.
type KernelSpec = Kernel | Callable[[jax.Array, jax.Array], jax.Array] | str | None
#: A loss, a function of a prediction and a target, the name of a loss, or None for the default.
type LossSpec = Loss | Callable[[jax.Array, jax.Array], jax.Array] | str | None
type RandomState = int | np.random.RandomState | None

_KERNEL_FAMILIES = {"matern": Matern, "gaussian": Gaussian, "rbf": Gaussian, "laplacian": Laplacian}


class TrainingArrays(NamedTuple):
    """X of shape (n, d), y of shape (n,) or (n, c), and the sample weights, of shape (n,)."""

    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray


class ParsedKernel(NamedTuple):
    """A kernel. If `is_family`, its lengthscales are placeholders that must be tuned."""

    kernel: Kernel
    is_family: bool


def read_features(estimator: BaseEstimator, X: Any, *, reset: bool) -> np.ndarray:
    """Convert an array or a data frame to a float64 matrix.

    Integers keep their dtype, because a kernel may treat them as category codes.
    """
    expected_columns = [] if reset else list(getattr(estimator, "feature_names_in_", []))
    columns = list(getattr(X, "columns", []))
    try:
        features = validate_data(estimator, X, reset=reset, ensure_all_finite=False)
    except (TypeError, ValueError) as error:
        if non_numeric_columns := [name for name in columns if _is_non_numeric(X[name])]:
            raise ValueError(
                f"The columns {non_numeric_columns} of X are not numeric. Encode text and "
                "categories, for example with OneHotEncoder, and convert dates to seconds."
            ) from None
        if columns != expected_columns and sorted(map(str, columns)) == sorted(expected_columns):
            raise ValueError(
                f"{error}The columns were {expected_columns}, but are now {columns}."
            ) from None
        raise
    if features.dtype.kind in "Mm":
        raise ValueError(f"X has dtype {features.dtype}. Convert dates and durations to seconds.")
    return features if features.dtype.kind in "iu" else features.astype(np.float64, copy=False)


def _is_non_numeric(column: ArrayInput) -> bool:
    values = np.asarray(column)
    return values.dtype.kind in "MmSU" or (
        values.dtype == object and any(isinstance(value, str | date) for value in values.flat)
    )


def require_finite_features(
    estimator: BaseEstimator, X: np.ndarray, weight: np.ndarray | None = None
) -> None:
    """Raise at a non-finite value in a row of positive weight, with its column's name if known."""
    try:
        require_finite(X, "X", weight)
    except ValueError as error:
        if not hasattr(estimator, "feature_names_in_"):
            raise
        column_index = np.argwhere(~np.isfinite(X if weight is None else X[weight > 0]))[0, 1]
        column_name = estimator.feature_names_in_[column_index]
        raise ValueError(f"{error} That column is {column_name!r}.") from None


def read_training_arrays(
    estimator: BaseEstimator,
    X: ArrayInput,
    y: ArrayInput | None,
    sample_weight: ArrayInput | None,
    y_dtype: DTypeLike | None,
) -> TrainingArrays:
    """Validate the arguments of `fit`. If `y_dtype` is None, y keeps its dtype."""
    if y is None:
        estimator_name = type(estimator).__name__
        raise ValueError(f"{estimator_name} requires y to be passed, but the target y is None.")
    features = read_features(estimator, X, reset=True)
    if y_dtype is None and hasattr(y, "to_numpy"):  # scikit-learn casts nullable labels to float.
        y = y.to_numpy()
    targets = check_array(
        y, ensure_2d=False, dtype=y_dtype, ensure_all_finite=False, input_name="y"
    )
    if len(targets) != len(features):
        raise ValueError(
            f"X has {len(features)} rows, but y has {len(targets)}: lengths must agree."
        )
    weight = _read_weight(sample_weight, len(features))
    require_finite_features(estimator, features, weight)
    require_finite(targets, "y", weight)
    return TrainingArrays(features, targets, weight)


def _read_weight(sample_weight: ArrayInput | None, row_count: int) -> np.ndarray:
    weight = np.asarray(1 if sample_weight is None else sample_weight, float)
    if not weight.any():
        raise ValueError("Every sample weight is zero, so there are no rows to fit.")
    return read_sample_weight(weight if weight.ndim else np.full(row_count, weight), row_count)


def read_kernel(kernel: KernelSpec) -> ParsedKernel:
    if not (kernel is None or isinstance(kernel, str)):
        return ParsedKernel(as_kernel(kernel), is_family=False)
    if kernel == "linear":
        return ParsedKernel(Linear(), is_family=False)
    if (family := _KERNEL_FAMILIES.get(kernel or "matern")) is None:
        names = ", ".join([*_KERNEL_FAMILIES, "linear"])
        raise ValueError(f"kernel must be a kernel, a function or one of {names}, not {kernel!r}.")
    return ParsedKernel(family(), is_family=True)


def read_loss(loss: LossSpec, losses_by_name: dict[str, type[Loss]]) -> Loss:
    if not (loss is None or isinstance(loss, str)):
        return as_loss(loss)
    if (loss_class := losses_by_name.get(loss or "squared")) is None:
        names = ", ".join(losses_by_name)
        raise ValueError(f"loss must be a loss, a function or one of {names}, not {loss!r}.")
    return loss_class()
