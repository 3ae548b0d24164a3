"""Conversion and validation of training data, shared by fits, objectives and criteria."""

import math
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from rkhs_jax._runtime.arrays import (
    as_array,
    canonicalize_array,
    get_array_namespace,
    get_concrete_value,
    get_float_dtype,
    index_leaves,
    is_float,
    pad_rows,
    promote_preserving_integers,
    require_finite,
    reshape_leaves,
    to_float,
)
from rkhs_jax._runtime.parameters import check_parameters
from rkhs_jax._runtime.precision import round_to_float32
from rkhs_jax._runtime.pytree import Pytree, static
from rkhs_jax._runtime.types import ArrayInput, HostOrDeviceArray, PyTree
from rkhs_jax._runtime.user_functions import get_row_struct
from rkhs_jax.data.points import InputOrSplit, read_rows
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.losses.base import CLASS_INDICES, Loss
from rkhs_jax.losses.kinked import SmoothedLoss
from rkhs_jax.losses.user import UserLoss, as_loss

#: Targets as users pass them: an array, or a tuple or dict of arrays.
type TargetsInput = ArrayInput | Mapping[str, ArrayInput]
type Targets = HostOrDeviceArray | tuple[HostOrDeviceArray, ...] | dict[str, HostOrDeviceArray]
#: A loss, or a function of one prediction and one target.
type LossLike = Loss | Callable[..., ArrayLike]
#: The number of outputs of f, or the shape of its value at one point.
type Outputs = int | tuple[int, ...]


class Samples(Pytree):
    """Points, targets, sample weights and their loss. Predictions always have shape (n, c) here.

    A row of weight 0 is a copy of a row of positive weight, so it contains no invalid values.
    """

    X: Any  # An array or a `SplitFloat64`. Always an array inside `run_compiled`.
    y: PyTree
    weight: Any  # Shape (n,), on the host or on a device.
    loss: Loss
    shape: tuple[int, ...] = static()  # The shape of f at one point.

    @property
    def output_count(self) -> int:
        """The number of outputs, c."""
        return math.prod(self.shape)

    @property
    def active(self) -> Bool[Array, "n 1"]:
        """The mask of the rows of positive weight."""
        return self.weight[:, None] > 0

    def compute_losses(self, predictions: Float[Array, "n c"]) -> Float[Array, " n"]:
        """Compute the weighted loss of each row."""

        def compute_row_loss(prediction: jax.Array, y: Targets) -> jax.Array:
            return jnp.sum(self.loss(prediction.reshape(self.shape), y)).astype(predictions.dtype)

        losses = jax.vmap(compute_row_loss)(jnp.where(self.active, predictions, 0), self.y)
        return jnp.where(self.weight > 0, self.weight * losses, 0)

    def compute_loss_gradient(self, predictions: Float[Array, "n c"]) -> Float[Array, "n c"]:
        """Compute the gradient of the total weighted loss with respect to the predictions."""
        return jax.grad(lambda f: self.compute_losses(f).sum())(predictions)

    def compute_mean(self, values: Float[Array, "n c"]) -> jax.Array:
        """Compute the unweighted mean of all entries in the active rows."""
        return jnp.sum(jnp.where(self.active, values, 0)) / (self.active.sum() * values.shape[1])

    def compute_rms(self, values: Float[Array, "n c"]) -> jax.Array:
        """Compute the root mean square of all entries in the active rows."""
        return jnp.sqrt(self.compute_mean(values * values))

    def compute_error_scale(self, values: Float[Array, "n c"]) -> jax.Array:
        """Compute the scale for relative errors: the standard deviation, at least 1% of the RMS."""
        return jnp.maximum(
            self.compute_rms(values - self.compute_mean(values)), 0.01 * self.compute_rms(values)
        )

    def pad_rows(self, row_count: int) -> "Samples":
        """Pad to `row_count` rows with rows of weight 0."""
        X, y = pad_rows((self.X, self.y), row_count)
        return self.replace(X=X, y=y, weight=pad_rows(self.weight, row_count, zeros=True))


class _ClassLabels(NamedTuple):
    y: HostOrDeviceArray  # One integer value per row.
    outputs: Outputs  # The number of classes.


def read_samples(
    kernel: Kernel,
    X: InputOrSplit,
    y: TargetsInput,
    loss: LossLike,
    sample_weight: ArrayInput | None,
    outputs: Outputs | None,
) -> Samples:
    """Convert and validate training data. Traced values are not validated.

    If `outputs` is None, it is inferred from `loss` and `y`.
    """
    points = read_rows(kernel, X, "X")
    loss = as_loss(loss)
    check_parameters(loss)
    if not (n := len(points)):
        raise ValueError("X has no rows.")
    targets = _read_targets(y, loss, n)
    weight = (
        np.ones(n, np.float32) if sample_weight is None else read_sample_weight(sample_weight, n)
    )
    concrete_weight = get_concrete_value(weight)
    if concrete_weight is not None:
        require_finite(round_to_float32(points), "X", concrete_weight)
        for leaf in jax.tree.leaves(targets):
            require_finite(leaf, "y", concrete_weight)
    if concrete_weight is None or not concrete_weight.all():
        xp: ModuleType = jnp if concrete_weight is None else np
        is_active = weight > 0 if concrete_weight is None else concrete_weight > 0
        source_rows = xp.where(is_active, xp.arange(n), xp.argmax(is_active))
        points, targets = index_leaves((points, targets), source_rows)
    if loss.target_domain is CLASS_INDICES and not isinstance(targets, tuple | dict):
        targets, outputs = _read_class_labels(targets, outputs, loss)
    shape = _infer_output_shape(
        targets, (loss.prediction_shape or None) if outputs is None else outputs
    )
    if math.prod(loss.prediction_shape) not in (1, math.prod(shape)):
        raise ValueError(
            f"{loss} needs {loss.prediction_shape[0]} outputs, but f has the shape {shape}."
        )
    _validate_targets(loss, targets, math.prod(shape))
    prediction_struct = jax.ShapeDtypeStruct(shape, get_float_dtype(points, targets))
    loss = loss.capture(prediction_struct, get_row_struct(targets))
    return Samples(points, targets, weight, loss, shape)


def read_lam(lam: object, *, allow_zero: bool = False) -> Any:
    """Convert `lam` to a floating-point scalar array, and validate it if it is concrete."""
    array = to_float(as_array(lam, "lam"))
    if array.size != 1:
        raise ValueError(
            f"lam must be one number, but has shape {array.shape}. Use vmap for several values."
        )
    value = get_concrete_value(array)
    if value is not None and not (0 < value < np.inf or (allow_zero and value == 0)):
        raise ValueError(f"lam must be positive and finite, but is {value}.")
    return reshape_leaves(array, ())


def read_target_arrays(y: TargetsInput, n: int) -> PyTree:
    """Convert y to an array of n rows, or to a tuple or dict of such arrays, keeping the dtypes."""
    if isinstance(y, dict):
        return {name: _read_target_array(value, n) for name, value in y.items()}
    if isinstance(y, tuple) and y and np.ndim(y[0]) > 0:
        return getattr(y, "_make", tuple)(_read_target_array(value, n) for value in y)
    return _read_target_array(y, n)


def _read_target_array(y: TargetsInput, n: int) -> HostOrDeviceArray:
    array = as_array(y, "y")
    if array.shape[:1] != (n,):
        raise ValueError(f"X has {n} rows, but y has shape {array.shape}: lengths must agree.")
    if 0 in array.shape:
        raise ValueError(f"y has no columns: its shape is {array.shape}.")
    return array


def _read_targets(y: TargetsInput, loss: Loss, n: int) -> Targets:
    """Convert y to the structure and dtypes that `loss` accepts."""
    targets = read_target_arrays(y, n)
    is_container = isinstance(targets, tuple | dict)
    if not _is_user_defined(loss):
        if is_container:
            raise ValueError(
                f"{loss} takes one array of targets, but y is a {type(targets).__name__}."
            )
        return to_float(targets)
    # Round like the arrays inside the loss, so that comparisons with them stay exact.
    targets = jax.tree.map(
        lambda leaf: canonicalize_array(promote_preserving_integers(leaf)), targets
    )
    return targets.astype(np.int32) if not is_container and targets.dtype == bool else targets


def _is_user_defined(loss: Loss) -> bool:
    loss = loss.loss if isinstance(loss, SmoothedLoss) else loss
    return isinstance(loss, UserLoss) or not type(loss).__module__.startswith("rkhs_jax.")


def read_sample_weight(sample_weight: ArrayInput, n: int) -> Any:
    """Convert `sample_weight` to a floating-point array of shape (n,), and validate it."""
    weight = to_float(as_array(sample_weight, "sample_weight"))
    if weight.shape not in ((n,), (n, 1)):
        raise ValueError(f"X has {n} rows, but sample_weight has shape {weight.shape}.")
    weight = reshape_leaves(weight, (n,))
    require_finite(weight, "sample_weight")
    if (concrete := get_concrete_value(weight)) is not None:
        if concrete.min() < 0:
            raise ValueError(
                f"sample_weight is negative at row {np.argmin(concrete)}: {concrete.min():g}."
            )
        if not concrete.any():
            raise ValueError("sample_weight is 0 everywhere, so there are no rows to fit.")
    return weight


def _read_class_labels(y: HostOrDeviceArray, outputs: Outputs | None, loss: Loss) -> _ClassLabels:
    """Reshape y to one label per row, and infer the number of classes if `outputs` is None."""
    if y.shape[1:] not in ((), (1,)):
        raise ValueError(f"{loss} takes one integer label per row, but y has shape {y.shape}.")
    concrete = get_concrete_value(y)
    y = reshape_leaves(y, (len(y),))
    if outputs is None:
        if concrete is None:
            raise ValueError(f"Under jit or vmap, {loss} needs outputs=, the number of classes.")
        classes = np.unique(concrete)
        if (outputs := len(classes)) < 2 or (classes != np.arange(outputs)).any():
            raise ValueError(
                f"{loss} takes the labels 0, 1, ..., classes - 1, but y contains "
                f"{_format_labels(classes)}. Encode them with numpy.unique(return_inverse=True), "
                "or pass outputs= if some classes are absent."
            )
    elif math.prod(np.atleast_1d(outputs)) < 2:
        raise ValueError(f"{loss} needs an output for each class, but outputs is {outputs}.")
    if isinstance(loss, UserLoss) and is_float(y):  # optax losses use labels as indices.
        y = get_array_namespace(y).where(y % 1 == 0, y, -1).astype(np.int32)
    return _ClassLabels(y, outputs)


def _infer_output_shape(y: Targets, outputs: Outputs | None) -> tuple[int, ...]:
    if outputs is None:
        if isinstance(y, tuple | dict):
            return ()
        if len(y.shape) > 2:
            raise ValueError(f"y must have shape (n,) or (n, c), but has shape {y.shape}.")
        return y.shape[1:]
    if isinstance(outputs, tuple):
        return outputs
    if not isinstance(outputs, int | np.integer) or outputs < 1:
        raise ValueError(f"outputs must be a positive integer, but is {outputs!r}.")
    return (int(outputs),)


def _validate_targets(loss: Loss, y: Targets, output_count: int) -> None:
    if isinstance(y, tuple | dict):
        return
    if loss.is_separable and math.prod(y.shape[1:]) not in (1, output_count):
        raise ValueError(f"f has {output_count} outputs, but y has shape {y.shape}.")
    labels = loss.target_domain
    concrete = get_concrete_value(y)
    if (
        labels is not None
        and concrete is not None
        and not labels.contains_targets(concrete, output_count)
    ):
        raise ValueError(
            f"{loss} takes {labels.description}, and would misread y, which has shape {y.shape} "
            f"and contains {_format_labels(np.unique(concrete))}."
        )


def _format_labels(labels: np.ndarray) -> str:
    """Format up to 6 labels in full, and more as the first three and the last."""
    if len(labels) <= 6:
        return ", ".join(f"{label:g}" for label in labels)
    return f"{labels[0]:g}, {labels[1]:g}, {labels[2]:g}, ..., {labels[-1]:g}"
