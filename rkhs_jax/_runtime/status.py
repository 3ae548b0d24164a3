"""The termination status of a computation, which is valid under `jit`, and its exceptions."""

import enum
import os
from pathlib import Path
from types import EllipsisType
from typing import Any, override

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from rkhs_jax._runtime.jax_internals import Tracer
from rkhs_jax._runtime.pytree import Pytree

#: Warnings point to the first caller outside this directory.
PACKAGE_DIRECTORY = f"{Path(__file__).parents[1]}{os.sep}"

type _AxisIndex = ArrayLike | slice | list[int] | EllipsisType | None


class ConvergenceError(RuntimeError):
    """A fit did not reach its tolerance. The message gives the cause and a remedy.

    Only eager calls raise it. Under `jit`, a failed fit returns NaN and a failed `Status`.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> try:
        ...     rk.fit(lambda x, z: -x @ z, X, X[:, 0], lam=0.1)
        ... except rk.ConvergenceError as error:
        ...     print(error)
        The fit failed: the kernel is indefinite: its Gram matrix is not positive semidefinite.
    """


class IllPosedError(ConvergenceError, ValueError):
    """The inputs are invalid, or the objective has no minimizer."""


class StatusCode(enum.IntEnum):
    """Saved files store these values. Those from `INVALID_DATA` up mean an ill-posed problem."""

    CONVERGED = 0
    MAX_STEPS = 1
    ROUNDING_ERROR = 2
    STALLED = 3
    INVALID_DATA = 4
    INVALID_PARAMETER = 5
    INVALID_LABELS = 6
    NONFINITE_KERNEL_VALUE = 7
    ASYMMETRIC = 8
    INDEFINITE = 9
    NONFINITE_LOSS_VALUE = 10
    UNBOUNDED = 11


# The text before the first colon is the summary that the `repr` of a solution shows.
_MESSAGES = {
    StatusCode.CONVERGED: "converged",
    StatusCode.MAX_STEPS: (
        "not converged within max_steps: increase `max_steps` or `lam`, or pass `throw=False` to "
        "accept the last iterate"
    ),
    StatusCode.ROUNDING_ERROR: (
        'rounding error exceeds the tolerance: pass `precision="float64"` if the fit ran in '
        "float32, or increase `lam`"
    ),
    StatusCode.STALLED: (
        "the objective stopped decreasing before the error reached tol: check that `loss` is "
        "smooth and has a minimum (for a non-smooth loss, use Hinge, Absolute, Pinball, "
        'EpsilonInsensitive or a subclass of Kinked), increase `lam`, pass `precision="float64"`, '
        "or change `optimizer`"
    ),
    StatusCode.INVALID_DATA: (
        "the data are invalid: `X`, `y`, `centers` or `sample_weight` contains NaN or an infinite "
        "value, or `sample_weight` has a negative entry or no positive entry"
    ),
    StatusCode.INVALID_PARAMETER: (
        "a parameter is out of bounds: `lam`, a `lengthscale` or another parameter of `kernel` or "
        "`loss` is not positive and finite, or the slopes of a Kink violate left <= 0 <= right"
    ),
    StatusCode.INVALID_LABELS: (
        "the labels are invalid for the loss: `loss` is constant or unbounded below for some "
        "values of `y`, so check whether it expects 0/1, -1/+1, class indices or counts"
    ),
    StatusCode.NONFINITE_KERNEL_VALUE: (
        "the kernel or the null space returned NaN or an infinite value: check that `kernel` and "
        "`null_space` are finite on `X`"
    ),
    StatusCode.ASYMMETRIC: "the kernel is not symmetric: kernel(x, z) differs from kernel(z, x)",
    StatusCode.INDEFINITE: "the kernel is indefinite: its Gram matrix is not positive semidefinite",
    StatusCode.NONFINITE_LOSS_VALUE: (
        "the loss or its derivative returned NaN or an infinite value: `loss` must be finite at "
        "the initial prediction, which is 0 unless `init` is given"
    ),
    StatusCode.UNBOUNDED: (
        "the loss is unbounded below, so the objective has no minimum: check the sign of `loss`"
    ),
}


class Status(Pytree):
    """The reason that a fit terminated. `str(status)` gives the cause and a remedy.

    A status compares with `==` to another status or to a code, and a batch can be indexed.

    Attributes:
        code: An integer array, 0 for success. It is a scalar, or has the batch shape under `vmap`.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> status = rk.fit(rk.kernels.Gaussian(), X, X[:, 0], lam=0.1).status
        >>> status, int(status)
        (converged, 0)
    """

    code: Any

    def __int__(self) -> int:
        return int(self.code)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.code, dtype)

    def __getitem__(self, index: _AxisIndex | tuple[_AxisIndex, ...]) -> "Status":
        return Status(self.code[index])

    @override
    def __eq__(self, other: object) -> Any:
        return self.code == getattr(other, "code", other)

    @override
    def __ne__(self, other: object) -> Any:
        return self.code != getattr(other, "code", other)

    @override
    def __repr__(self) -> str:
        if isinstance(self.code, Tracer):
            return "traced"
        return "; ".join(_MESSAGES[StatusCode(code)] for code in np.unique(self.code))

    def build_error(self, subject: str) -> ConvergenceError:
        error_type = IllPosedError if int(self) >= StatusCode.INVALID_DATA else ConvergenceError
        return error_type(f"{subject} failed: {self}.")

    def raise_on_failure(self, subject: str) -> None:
        if int(self) != StatusCode.CONVERGED:
            raise self.build_error(subject)


def select_first_error(*checks: tuple[ArrayLike, ArrayLike]) -> jax.Array:
    """The code of the first (condition, code) pair whose condition is true, or `CONVERGED`."""
    result = jnp.int32(StatusCode.CONVERGED)
    for condition, code in reversed(checks):
        result = jnp.where(condition, jnp.int32(code), result)
    return result
