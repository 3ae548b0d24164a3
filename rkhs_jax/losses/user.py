"""User functions as losses, with checks for swapped arguments and invalid labels."""

import functools
import inspect
from collections.abc import Callable
from typing import override

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from rkhs_jax._runtime.pytree import static
from rkhs_jax._runtime.types import PyTree, Scalar
from rkhs_jax._runtime.user_functions import TracedFunction, UserFunction, as_user_function
from rkhs_jax.losses.base import (
    CLASS_INDICES,
    DISTRIBUTIONS,
    PROBABILITIES,
    SIGNED_LABELS,
    Loss,
    TargetDomain,
)
from rkhs_jax.losses.kinked import Hinge

# A first parameter with one of these names suggests the order (target, prediction).
_TARGET_PARAMETER_NAMES = {
    "y",
    "y_true",
    "ytrue",
    "y_obs",
    "label",
    "labels",
    "observed",
    "target",
    "targets",
}

_OPTAX_TARGET_DOMAINS = {
    "hinge_loss": SIGNED_LABELS,
    "perceptron_loss": SIGNED_LABELS,
    "sigmoid_binary_cross_entropy": PROBABILITIES,
    "sigmoid_focal_loss": PROBABILITIES,
    "safe_softmax_cross_entropy": DISTRIBUTIONS,
    "softmax_cross_entropy": DISTRIBUTIONS,
    "poly_loss_cross_entropy": DISTRIBUTIONS,
    "softmax_cross_entropy_with_integer_labels": CLASS_INDICES,
    "multiclass_hinge_loss": CLASS_INDICES,
    "multiclass_perceptron_loss": CLASS_INDICES,
    "multiclass_sparsemax_loss": CLASS_INDICES,
}


class UserLoss(Loss):
    """The loss that wraps a user function `fn(prediction, target)`."""

    fn: UserFunction | TracedFunction
    known_labels: TargetDomain | None = static(default=None)

    @override
    def __call__(self, prediction: Scalar, target: PyTree) -> jax.Array:
        # User-defined losses often have a wrong derivative at exactly 0, the initial prediction.
        return self.fn(prediction + jnp.where(prediction == 0, 1e-18, 0), target)

    @property
    @override
    def target_domain(self) -> TargetDomain | None:
        return self.known_labels

    @override
    def capture(self, prediction: jax.ShapeDtypeStruct, target: PyTree) -> Loss:
        return self.replace(fn=self.fn.capture(prediction, target))

    @override
    def __repr__(self) -> str:
        return repr(self.fn)


class SignedHinge(Hinge):
    """`optax.losses.hinge_loss` as a `Kinked` loss. As in optax, only labels ±1 are valid."""

    target_domain = SIGNED_LABELS


def as_loss(loss: Loss | Callable[..., ArrayLike]) -> Loss:
    """Return a `Loss` unchanged, and wrap any other function `loss(prediction, target)` in one."""
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, type):
        name = loss.__name__
        raise ValueError(f"loss must be an instance, but is the class {name}. Pass {name}().")
    fn = as_user_function(loss, "loss")
    first_parameter = next(iter(inspect.signature(loss).parameters), "")
    if first_parameter.lower() in _TARGET_PARAMETER_NAMES:
        raise ValueError(
            "loss is called as loss(prediction, target), but its first parameter is named "
            f"{first_parameter!r}, which suggests a target. Swap or rename its parameters."
        )
    if loss is optax.losses.hinge_loss:
        return SignedHinge()
    while isinstance(loss, functools.partial):
        loss = loss.func
    name = getattr(loss, "__name__", "")
    # The default `as_loss` is a sentinel: a function that is never the user's.
    is_from_optax = inspect.unwrap(loss) is inspect.unwrap(getattr(optax.losses, name, as_loss))
    return UserLoss(fn, _OPTAX_TARGET_DOMAINS.get(name) if is_from_optax else None)
