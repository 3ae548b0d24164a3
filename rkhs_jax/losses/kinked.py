"""Convex piecewise linear losses, and their smooth surrogate."""

from typing import Any, NamedTuple, override

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.arrays import get_concrete_value
from rkhs_jax._runtime.pytree import nonnegative, positive
from rkhs_jax._runtime.types import PyTree, Scalar
from rkhs_jax.losses.base import BINARY_LABELS, Loss, TargetDomain


class Kink(NamedTuple):
    """One term of a piecewise linear loss: right (f − at) if f > at, and otherwise left (f − at).

    Attributes:
        at: The breakpoint: the prediction f at which the term is 0.
        left: The slope below `at`. It must be at most 0.
        right: The slope above `at`. It must be at least 0.

    Example:
        >>> float(rk.losses.Kink(at=1.0, left=-1.0, right=2.0)(3.0))
        4.0
    """

    at: Any
    left: Any
    right: Any

    def __call__(self, prediction: Scalar) -> jax.Array:
        residual = prediction - self.at
        return jnp.where(residual > 0, self.right, self.left) * residual


class Kinked(Loss):
    """A convex piecewise linear loss: a sum of `Kink` terms.

    A subclass defines `kinks(self, target)`, which returns the list of terms. A fit minimizes this
    loss itself, without smoothing.

    Raises:
        ValueError: If a subclass defines `__call__`, which a fit would ignore.

    Example:
        >>> class Asymmetric(rk.losses.Kinked):
        ...     def kinks(self, target):
        ...         return [rk.losses.Kink(target, -3.0, 1.0)]
        >>> float(Asymmetric()(0.0, 2.0))
        6.0
    """

    is_convex = is_separable = is_piecewise_linear = True

    @override
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "__call__" in vars(cls):
            raise ValueError(f"A fit would ignore {cls.__name__}.__call__. Override kinks instead.")

    def kinks(self, target: PyTree) -> list[Kink]:
        """Return the terms whose sum is the loss for `target`."""
        raise NotImplementedError

    @override
    def __call__(self, prediction: Scalar, target: PyTree) -> jax.Array:
        if not isinstance(target, tuple | dict):
            target = jnp.asarray(target)
            if self.prediction_shape and target.ndim < jnp.ndim(
                prediction
            ):  # A batch with several outputs.
                target = target[..., None]
        first_term, *other_terms = (kink(jnp.asarray(prediction)) for kink in self.kinks(target))
        return sum(other_terms, first_term)


class Hinge(Kinked):
    """L(f, y) = max(0, 1 − y f) for labels 0/1 or ±1.

    The label 0 is treated as −1. The fit is a support vector machine with C = 1/(2 lam).

    Example:
        >>> float(rk.losses.Hinge()(0.25, 1))
        0.75
    """

    target_domain = BINARY_LABELS

    @override
    def kinks(self, target: Scalar) -> list[Kink]:
        label = jnp.where(target > 0, 1.0, 0.0)
        return [Kink(at=2 * label - 1, left=-label, right=1 - label)]


class Absolute(Kinked):
    """L(f, y) = |f − y|. The fitted f is the conditional median.

    Example:
        >>> float(rk.losses.Absolute()(1.0, 3.0))
        2.0
    """

    @override
    def kinks(self, target: Scalar) -> list[Kink]:
        return [Kink(at=target, left=-1.0, right=1.0)]


class Pinball(Kinked):
    """L(f, y) = max(q (y − f), (1 − q)(f − y)). The fitted f is the conditional quantile q.

    Args:
        quantile: q, strictly between 0 and 1. A scalar, or shape (c,), in which case f has one
            output per quantile.

    Example:
        >>> rk.losses.Pinball([0.25, 0.75])(jnp.zeros(2), 2.0).tolist()
        [0.5, 1.5]
    """

    quantile: Any = positive(default=0.5)

    @override
    def validate_parameters(self) -> None:
        quantile = get_concrete_value(self.quantile)
        if quantile is None:
            return
        if not (quantile.ndim < 2 and ((quantile > 0) & (quantile < 1)).all()):
            raise ValueError(
                "Pinball's quantile must be a scalar or a vector with values strictly between 0 "
                f"and 1, but is {quantile}."
            )

    @property
    @override
    def prediction_shape(self) -> tuple[int, ...]:
        return jnp.shape(self.quantile)

    @override
    def kinks(self, target: Scalar) -> list[Kink]:
        return [Kink(at=target, left=-self.quantile, right=1 - self.quantile)]


class EpsilonInsensitive(Kinked):
    """L(f, y) = max(0, |f − y| − epsilon).

    The fit is a support vector regression with C = 1/(2 lam).

    Args:
        epsilon: Non-negative. The size of the largest residual that has zero loss.

    Example:
        >>> float(rk.losses.EpsilonInsensitive(epsilon=0.5)(3.0, 1.0))
        1.5
    """

    epsilon: Scalar = nonnegative(default=0.1)

    @override
    def kinks(self, target: Scalar) -> list[Kink]:
        return [
            Kink(at=target - self.epsilon, left=-1.0, right=0.0),
            Kink(at=target + self.epsilon, left=0.0, right=1.0),
        ]


class SmoothedLoss(Loss):
    """A smooth surrogate of `loss`, in which a softplus of scale `width` replaces each kink."""

    loss: Any  # A `Kinked`.
    width: Scalar
    is_convex = is_separable = True

    @property
    @override
    def target_domain(self) -> TargetDomain | None:
        return self.loss.target_domain

    @property
    @override
    def prediction_shape(self) -> tuple[int, ...]:
        return self.loss.prediction_shape

    @property
    @override
    def typical_scale(self) -> Scalar:
        return 2 * self.width

    @override
    def __call__(self, prediction: Scalar, target: PyTree) -> jax.Array:
        def evaluate_term(kink: Kink) -> Any:
            residual = prediction - kink.at
            above, below = (jax.nn.softplus(sign * residual / self.width) for sign in (1, -1))
            return self.width * (kink.right * above - kink.left * below)

        return sum(map(evaluate_term, self.loss.kinks(target)))
