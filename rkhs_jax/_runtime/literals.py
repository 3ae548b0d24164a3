"""Comparisons with literals in user functions, when float32 data are promoted to float64.

A literal then has float64 precision, and the data have only that of one or two float32 parts. To
keep `y == 0.6` true, a value that equals a compared literal after rounding is snapped to it.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.jax_internals import Jaxpr, Tracer, iterate_compared_literals
from rkhs_jax._runtime.types import PyTree


def _is_float64_tracer(value: object) -> bool:
    return isinstance(value, Tracer) and value.dtype == np.float64


def snap_to_literals[T](jaxpr: Jaxpr, args: T) -> T:
    """Replace each float64 value in `args` that is a rounded literal of `jaxpr` by that literal."""
    inexact_literals = sorted(
        literal
        for literal in set(iterate_compared_literals(jaxpr))
        if abs(literal) < 2**24 and float(np.float32(literal)) != literal
    )

    def snap_leaf(value: jax.Array) -> jax.Array:
        for literal in inexact_literals if _is_float64_tracer(value) else ():
            matches_one_part = value == float(np.float32(literal))
            matches_two_parts = abs(value - literal) <= 2**-46 * abs(literal)
            matches = matches_one_part | matches_two_parts
            value += jax.lax.stop_gradient(jnp.where(matches, literal - value, 0))
        return value

    return jax.tree.map(snap_leaf, args)


def with_literal_snapping[T](method: Callable[..., T]) -> Callable[..., T]:
    """Decorate a method of a user's class to apply `snap_to_literals` to its arguments."""

    @functools.wraps(method)
    def call_with_snapping(self: object, *args: PyTree, **kwargs: object) -> T:
        if any(map(_is_float64_tracer, jax.tree.leaves(args))):
            jaxpr = jax.make_jaxpr(lambda: method(self, *args, **kwargs))()
            args = snap_to_literals(jaxpr, args)
        return method(self, *args, **kwargs)

    return call_with_snapping
