"""The `Loss` base class, and the sets of targets that losses accept."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax
import numpy as np

from rkhs_jax._runtime.parameters import Parameterized
from rkhs_jax._runtime.types import HostOrDeviceArray, PyTree, Scalar


@dataclasses.dataclass(frozen=True)
class TargetDomain:
    """The targets for which a loss is defined.

    Attributes:
        description: A description of the valid targets, for error messages.
        accepts: `accepts(y, output_count)` is a boolean scalar: whether all targets in y are valid.
            y may be a NumPy array or a tracer.
    """

    description: str
    contains_targets: Callable[..., HostOrDeviceArray | np.bool]


BINARY_LABELS = TargetDomain(
    "labels 0/1 or -1/+1", lambda y, _: ((y == 0) | (y == 1)).all() | (abs(y) == 1).all()
)
SIGNED_LABELS = TargetDomain("labels -1/+1", lambda y, _: (abs(y) == 1).all())
BINARY_DOMAINS = BINARY_LABELS, SIGNED_LABELS
PROBABILITIES = TargetDomain(
    "labels 0/1 or probabilities", lambda y, _: ((y >= 0) & (y <= 1)).all()
)
COUNTS = TargetDomain("non-negative counts", lambda y, _: (y >= 0).all())
CLASS_INDICES = TargetDomain(
    "integer labels from 0 to outputs - 1",
    lambda y, output_count: ((y >= 0) & (y < output_count) & (y % 1 == 0)).all(),
)
DISTRIBUTIONS = TargetDomain(
    "one-hot labels, or rows of probabilities",
    lambda y, output_count: (y >= 0).all() & (y.shape[1:] == (output_count,)) & (output_count > 1),
)


class Loss(Parameterized):
    """A loss L(prediction, target) of one sample. If it returns an array, the entries are summed.

    A subclass declares its parameters as dataclass fields and defines `__call__`. It may also set
    the class variables and override the properties, which let a fit validate the targets and
    select faster solvers.

    Example:
        >>> class Cauchy(rk.losses.Loss):
        ...     scale: float = rk.kernels.positive(default=1.0)
        ...
        ...     def __call__(self, prediction, target):
        ...         return jnp.log1p(((prediction - target) / self.scale) ** 2)
        >>> round(float(Cauchy(2.0)(3.0, 1.0)), 3)
        0.693
    """

    #: Whether the loss is convex in the prediction.
    is_convex: ClassVar[bool] = False
    #: Whether the loss is a sum of one term per output.
    is_separable: ClassVar[bool] = False
    #: Whether the second derivative is a constant, and the same for every output.
    is_quadratic: ClassVar[bool] = False
    #: Whether the loss is piecewise linear: a subclass of `Kinked`.
    is_piecewise_linear: ClassVar[bool] = False

    def __call__(self, prediction: Scalar, target: PyTree) -> jax.Array:
        """Evaluate the loss of one sample. `target` is an array, or a tuple or dict of arrays."""
        raise NotImplementedError

    @property
    def target_domain(self) -> TargetDomain | None:
        """The valid targets, or None if all targets are valid."""
        return None

    @property
    def prediction_shape(self) -> tuple[int, ...]:
        """The shape of one prediction if the parameters imply several outputs, and otherwise ()."""
        return ()

    @property
    def typical_scale(self) -> Scalar:
        """The typical size of a loss term and of a change in the prediction, if in y's units."""
        return 1.0

    def capture(self, prediction: jax.ShapeDtypeStruct, target: PyTree) -> "Loss":
        """Return the loss with any user function traced for these argument shapes and dtypes."""
        return self
