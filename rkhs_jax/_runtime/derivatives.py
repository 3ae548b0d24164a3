"""Custom derivatives for functions of arbitrary pytrees."""

import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from rkhs_jax._runtime.jax_internals import Tracer, is_untransformed, unwrap_tracer
from rkhs_jax._runtime.types import PyTree


class Pushforward(Protocol):
    """The first argument of a JVP rule: it returns the primal and tangent outputs of `fn`."""

    def __call__[T](self, fn: Callable[..., T], /) -> tuple[T, T]: ...


def restrict_arguments[T](
    fn: Callable[..., T], values: Sequence[object], mask: Sequence[bool]
) -> Callable[..., T]:
    """`fn` as a function of the arguments where `mask` is true, with the rest fixed at `values`."""

    def call_restricted(*free_values: object) -> T:
        remaining = iter(free_values)
        pairs = zip(values, mask, strict=True)
        return fn(*(next(remaining) if is_free else value for value, is_free in pairs))

    return call_restricted


def call_with_jvp_rule[T](
    fn: Callable[..., T], rule: Callable[..., tuple[T, T]], *args: PyTree
) -> T:
    """fn(*args), whose (primal, tangent) under differentiation is `rule(pushforward, *args)`.

    `pushforward(g)` is `jax.jvp` of g at `args`, with respect to only the differentiated leaves.
    """
    leaves, treedef = jax.tree.flatten(args)
    is_traced = [isinstance(leaf, Tracer) for leaf in leaves]
    constants = [None if traced else leaf for leaf, traced in zip(leaves, is_traced, strict=True)]
    unflatten_args = restrict_arguments(
        lambda *values: jax.tree.unflatten(treedef, values), constants, is_traced
    )

    @jax.custom_jvp
    def call_flat(*values: jax.Array) -> T:
        return fn(*unflatten_args(*values))

    def apply_flat_rule(
        primals: Sequence[jax.Array], tangents: Sequence[jax.Array | SymbolicZero]
    ) -> tuple[T, T]:
        is_perturbed = [not isinstance(tangent, SymbolicZero) for tangent in tangents]

        def pushforward(g: Callable[..., PyTree]) -> tuple[PyTree, PyTree]:
            restricted = restrict_arguments(
                lambda *values: g(*unflatten_args(*values)), primals, is_perturbed
            )
            return jax.jvp(
                restricted,
                tuple(itertools.compress(primals, is_perturbed)),
                tuple(itertools.compress(tangents, is_perturbed)),
            )

        return rule(pushforward, *unflatten_args(*primals))

    call_flat.defjvp(apply_flat_rule, symbolic_zeros=True)
    return call_flat(*itertools.compress(leaves, is_traced))


def detach[T](tree: T) -> T:
    """`jax.lax.stop_gradient` on each leaf. Under an eager `grad`, the leaves become concrete."""
    if is_untransformed():
        return tree
    return jax.tree.map(_detach_leaf, tree)


def _detach_leaf(leaf: object) -> object:
    value = unwrap_tracer(leaf)
    # A Python float would be a static argument, and recompile for each value.
    if isinstance(value, float) and hasattr(leaf, "dtype"):
        value = np.asarray(value, leaf.dtype)
    return jax.lax.stop_gradient(leaf) if value is None else value
