"""A blocked K(X, Z) @ V in the forms that run fastest when it is large, but compile more slowly.

It is the product of a CPU, and of an accelerator for a kernel that has no `Formula`.
"""

import functools
from itertools import compress
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from rkhs_jax._runtime.arrays import dot, index_leaves, pad_rows
from rkhs_jax._runtime.derivatives import Pushforward, call_with_jvp_rule, restrict_arguments
from rkhs_jax._runtime.types import PyTree
from rkhs_jax.backends import tiles
from rkhs_jax.backends.blocked_product import multiply_block, multiply_by_blocks, reduce_tiles
from rkhs_jax.backends.config import get_device_config
from rkhs_jax.backends.elementwise import run_fused_loop
from rkhs_jax.backends.pairs import Expansion, PairwiseKernel

#: Up to this many scalars, a forward pass for each is quicker than one reverse pass.
_MAX_FORWARD_PARAMETERS = 3


class _Arguments(NamedTuple):
    kernel: PairwiseKernel
    X: jax.Array
    Z: jax.Array
    V: jax.Array


class _Linearized(NamedTuple):
    """An array at the linearization point, and the same array with its tangent."""

    constant: jax.Array
    variable: jax.Array


def multiply_large(kernel: PairwiseKernel, X: jax.Array, Z: jax.Array, V: jax.Array) -> jax.Array:
    """K(X, Z) @ V."""

    def differentiate(pushforward: Pushforward, primals: _Arguments) -> tuple[jax.Array, jax.Array]:
        return multiply_large(*primals), pushforward(
            functools.partial(_multiply_for_tangent, primals)
        )[1]

    return call_with_jvp_rule(_multiply, differentiate, _Arguments(kernel, X, Z, V))


def _multiply(args: _Arguments) -> jax.Array:
    if args.V.shape[1] == 1 and get_device_config().is_cpu:
        return _multiply_column_on_cpu(*args)
    return multiply_by_blocks(*args)


def _multiply_column_on_cpu(
    kernel: PairwiseKernel, X: jax.Array, Z: jax.Array, V: jax.Array
) -> jax.Array:
    """Each loop adds up several blocks, so that less is written and read back."""
    pairs = kernel.prepare(X, Z)
    block_count = 4 if pairs.is_fused else 1
    height, width = tiles.choose_tile_shape(
        len(X), -(-len(Z) // block_count), pairs.values_per_pair
    )

    def add_blocks(intermediates: list[PyTree], weights: list[jax.Array]) -> jax.Array:
        terms = (pairs.compute_entries(s) * v for s, v in zip(intermediates, weights, strict=True))
        return functools.reduce(jnp.add, terms)

    def reduce_tile(rows: PyTree, columns: PyTree, v: jax.Array) -> jax.Array:
        blocks = [slice(i, i + width) for i in range(0, len(v), width)]
        intermediates = [
            pairs.compute_intermediates(rows, index_leaves(columns, block)) for block in blocks
        ]
        total = run_fused_loop(add_blocks, intermediates, [v[block, 0] for block in blocks])
        return total.sum(1, keepdims=True)

    tile_width = block_count * width
    size = -(-len(Z) // tile_width) * tile_width
    columns = pad_rows(pairs.columns, size)
    V = pad_rows(V, size, zeros=True)
    return reduce_tiles(reduce_tile, pairs.rows, columns, V, (height, tile_width))


def _multiply_for_tangent(primals: _Arguments, args: _Arguments) -> jax.Array:
    """A function with the product's tangent at `primals`.

    A leaf of `args` that has no tangent is the identical leaf of `primals`.
    """
    leaves = zip(*(jax.tree.leaves((a.kernel, a.X, a.Z)) for a in (primals, args)), strict=True)
    variable_count = sum(primal.size for primal, leaf in leaves if primal is not leaf)

    def multiply_without_expansion() -> jax.Array:
        if variable_count <= _MAX_FORWARD_PARAMETERS:
            return _linearize_in_parameters(primals, args)
        return multiply_by_blocks(*args)

    expansion = primals.kernel.prepare(primals.X, primals.Z).expansion
    if expansion is None or (variable_count <= 1 and primals.V is args.V):
        return multiply_without_expansion()
    return jax.lax.cond(
        expansion.accurate,
        lambda: _linearize_expansion(expansion, primals.V, args),
        multiply_without_expansion,
    )


def _linearize_in_parameters(primals: _Arguments, args: _Arguments) -> jax.Array:
    """Σ θ ∂(KV)/∂θ + KV, with one forward pass for each scalar θ that has a tangent."""
    primal_leaves, treedef = jax.tree.flatten(primals)
    leaves = jax.tree.leaves(args._replace(V=primals.V))
    has_tangent = [a is not b for a, b in zip(primal_leaves, leaves, strict=True)]
    if not any(has_tangent):
        return multiply_by_blocks(*args)
    point, unravel = ravel_pytree([*compress(primal_leaves, has_tangent)])
    theta, _ = ravel_pytree([*compress(leaves, has_tangent)])
    multiply = restrict_arguments(
        lambda *leaves: _multiply(jax.tree.unflatten(treedef, leaves)), primal_leaves, has_tangent
    )

    def differentiate(direction: jax.Array) -> jax.Array:
        return jax.jvp(lambda theta: multiply(*unravel(theta)), (point,), (direction,))[1]

    jacobian = jax.lax.map(differentiate, jnp.eye(len(point), dtype=point.dtype))
    total = jnp.sum(theta[:, None, None] * jacobian, 0)
    if args.V is primals.V:
        return total
    return total + multiply_by_blocks(*primals._replace(V=args.V))


def _linearize_expansion(constant: Expansion, V0: jax.Array, args: _Arguments) -> jax.Array:
    """A function with the product's tangent at the expansion `constant` and the weights `V0`.

    For K = φ(a·b), that is Σⱼ φ′ᵢⱼ vⱼ (ȧᵢ·bⱼ + aᵢ·ḃⱼ) + Kv̇: products of φ′ with thin matrices.
    """
    variable = args.kernel.prepare(args.X, args.Z).expansion
    assert variable is not None
    barrier = jax.lax.optimization_barrier

    def differentiate_profile(inner: jax.Array) -> jax.Array:
        return jax.jvp(constant.profile, (inner,), (jnp.ones_like(inner),))[1]

    def reduce_tile(rows: _Linearized, columns: _Linearized, weights: _Linearized) -> jax.Array:
        (a0, a), (b0, b), (v0, v) = rows, columns, weights
        inner = dot(a0, b0.T)
        slopes = run_fused_loop(differentiate_profile, inner)
        product = multiply_block(run_fused_loop(variable.profile, inner), v)
        if v.shape[1] > 2:
            return dot(slopes * (dot(a, b0.T) + dot(a0, barrier(b.T))), v0) + product

        def scale_by_weights(b: jax.Array) -> jax.Array:
            return (v0[:, :, None] * b[:, None]).reshape(len(b), -1)

        def contract_features(a: jax.Array, sums: jax.Array) -> jax.Array:
            return jnp.sum(sums.reshape(len(a), -1, a.shape[1]) * a[:, None], 2)

        # Transposed, so that the reverse pass also reads the tile in the order it is stored in.
        transposed = barrier(scale_by_weights(b).T)
        column_sums = jnp.einsum("kj,ij->ki", transposed, slopes, precision="highest")
        from_rows = contract_features(a, dot(slopes, scale_by_weights(b0)))
        return from_rows + contract_features(a0, barrier(column_sums).T) + product

    return reduce_tiles(
        reduce_tile,
        _Linearized(constant.rows, variable.rows),
        _Linearized(constant.columns, variable.columns),
        _Linearized(V0, args.V),
        tiles.choose_tile_shape(len(args.X), len(args.Z)),
    )
