"""The base class of kernels and losses, which validates their bounded parameters."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.arrays import (
    as_array,
    canonicalize_array,
    get_concrete_value,
    has_tracer,
    is_float,
    map_leaves,
    to_float,
)
from rkhs_jax._runtime.derivatives import detach
from rkhs_jax._runtime.literals import with_literal_snapping
from rkhs_jax._runtime.pytree import Pytree, get_fields, iterate_nodes
from rkhs_jax._runtime.types import PyTree


class BoundedField(NamedTuple):
    name: str
    bound: str  # "positive" or "non-negative".
    value: jax.Array


class Parameterized(Pytree):
    """Converts each field declared `positive` or `nonnegative` to an array, and validates it."""

    @override
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not cls.__module__.startswith("rkhs_jax."):
            for name in {"__call__", "kinks"} & vars(cls).keys():
                setattr(cls, name, with_literal_snapping(vars(cls)[name]))

    def __post_init__(self) -> None:
        bounds = _get_bounds(type(self))
        for name in bounds:
            self.__dict__[name] = to_float(as_array(getattr(self, name), name))
        self.validate_parameters()
        for name in bounds:
            self.__dict__[name] = jnp.asarray(getattr(self, name))

    def iterate_bounded_fields(self) -> Iterator[BoundedField]:
        for name, bound in _get_bounds(type(self)).items():
            yield BoundedField(name, bound, getattr(self, name))

    def validate_parameters(self) -> None:
        for name, bound in _get_bounds(type(self)).items():
            value = get_concrete_value(getattr(self, name))
            if value is not None and not _satisfies_bound(value, bound):
                raise ValueError(
                    f"{type(self).__name__}'s {name} must be {bound} and finite, but is {value}."
                )


def _find_bounds(cls: type) -> dict[str, str]:
    """The bound of each bounded field, by the field's name."""
    fields = get_fields(cls)
    return {field.name: field.metadata["bound"] for field in fields if "bound" in field.metadata}


_get_bounds: Callable[[type], dict[str, str]] = functools.cache(_find_bounds)


def _satisfies_bound(value: Any, bound: str) -> bool | jax.Array:
    # Comparing a Python float is ten times faster.
    is_host_scalar = isinstance(value, np.ndarray) and value.size == 1
    value = value.item() if is_host_scalar else value
    is_valid = ((value > 0) if bound == "positive" else (value >= 0)) & (value < np.inf)
    return is_valid if is_host_scalar else is_valid.all()


def check_parameters(tree: PyTree) -> None:
    """Raise `ValueError` for a concrete parameter out of bounds, as after an optimizer update."""
    for node in iterate_nodes(tree, Parameterized):
        node.validate_parameters()


def are_parameters_valid(tree: PyTree) -> jax.Array:
    """Whether every parameter is within its bound: `check_parameters` for traced values."""
    fields = (
        field
        for node in iterate_nodes(tree, Parameterized)
        for field in node.iterate_bounded_fields()
    )
    is_valid = [_satisfies_bound(field.value, field.bound) for field in fields]
    return jnp.all(jnp.array(is_valid, bool))


def mask_invalid_parameters[T](result: T, tree: PyTree) -> T:
    """`result`, or NaN if `tree` is abstract and has a parameter out of bounds.

    `check_parameters` cannot validate abstract values.
    """
    if not has_tracer(tree) or not has_tracer(detach(tree)):
        return result
    factor = jnp.where(
        are_parameters_valid(tree), 1, jnp.nan
    )  # A factor makes derivatives NaN too.
    return map_leaves(
        lambda x: x * factor.astype(canonicalize_array(x).dtype) if is_float(x) else x, result
    )
