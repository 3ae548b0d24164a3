"""Types shared by the criteria, posteriors and paths, and by the packages that use them."""

from collections.abc import Callable
from typing import NamedTuple, TypedDict

import jax

from rkhs_jax._runtime.types import ArrayInput


class ProblemOptions(TypedDict, total=False):
    """The keyword arguments of `fit` that define the problem."""

    centers: ArrayInput | str | None
    sample_weight: ArrayInput | None
    outputs: int | None
    intercept: bool
    null_space: Callable[..., ArrayInput] | None


class CriterionOptions(ProblemOptions, total=False):
    """`ProblemOptions`, and the keyword arguments of `fit` that control the computation."""

    precision: str
    key: int | jax.Array | None


class CheckedResult[T](NamedTuple):
    """A value, and the `StatusCode` of its computation, which is positive on failure."""

    value: T
    status_code: jax.Array
