"""Sums over features on blocks of points, such as squared distances."""

import dataclasses
import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.arrays import dot, index_leaves
from rkhs_jax._runtime.derivatives import Pushforward, call_with_jvp_rule
from rkhs_jax._runtime.types import PyTree
from rkhs_jax.backends import formula
from rkhs_jax.backends.config import get_device_config
from rkhs_jax.backends.elementwise import SMALL_BLOCK_SIZE, floor_to_power_of_two, run_fused_loop
from rkhs_jax.backends.pairs import Expansion, Pairs, broadcast_points, build_elementwise_pairs
from rkhs_jax.kernels.vectors import as_matrices, as_per_feature_parameter

_UNROLLED_FEATURES = 16  # In one fused loop.
_TANGENT_MARGIN = 2  # The factor on `MAX_SQUARED_NORM` for derivatives, which need fewer digits.


def prepare_squared_distances(
    X: jax.Array, Z: jax.Array, lengthscale: jax.Array, smooth: bool
) -> Pairs:
    """‖(x − z)/lengthscale‖² on blocks.

    A matrix product is used where its cancellation is harmless: the kernel is `smooth` in the
    squared distance, and all of Z is near its own mean.
    """
    X, Z = as_matrices(X, Z, lengthscale)
    lengthscale = as_per_feature_parameter(lengthscale, "lengthscale", X)
    # Division by a power of two rounds nothing, and keeps the squares within range.
    unit = floor_to_power_of_two(jax.lax.stop_gradient(lengthscale))
    X = X / unit
    Z = Z / unit
    scale = unit / lengthscale
    d = X.shape[1]
    limit = formula.MAX_SQUARED_NORM[X.dtype.itemsize]
    # A single lengthscale is applied last, so that its derivative needs no pass over the features.
    feature_scales = scale if scale.ndim else None
    factor = 1 if scale.ndim else scale**2
    weights = None if feature_scales is None else feature_scales**2
    direct = prepare_feature_sum(lambda x, z: jnp.square(x - z), X, Z, weights)
    if d == 1 or not smooth:
        return direct.map_entries(lambda r2: factor * r2)

    origin = jax.lax.stop_gradient(Z.mean(0))
    A, B = ((P - origin) * (1 if feature_scales is None else feature_scales) for P in (X, Z))
    a2, b2 = ((P * P).sum(1, keepdims=True) for P in (A, B))
    rows = jnp.hstack([-2 * A, a2, jnp.ones_like(a2)])
    columns = jnp.hstack([B, jnp.ones_like(b2), b2])
    squared_radius = factor * b2.max()

    def compute_distances(
        x: tuple[jax.Array, jax.Array], z: tuple[jax.Array, jax.Array]
    ) -> jax.Array:
        return jax.lax.cond(
            squared_radius <= limit,
            lambda: dot(x[1], z[1].T),
            lambda: direct.compute_block(x[0], z[0]),
        )

    def build_formula(allow_matmul: bool) -> formula.Formula | None:
        if allow_matmul and d >= formula.MIN_MATMUL_FEATURES:
            return formula.build_squared_distance(A, B, factor)
        return direct.build_formula(allow_matmul)

    pairs = direct
    if d > get_device_config().max_direct_features:
        rounding = 1 + jnp.where(squared_radius <= limit, factor * b2.mean(), 0)
        pairs = Pairs((X, rows), (Z, columns), compute_distances, rounding_error=rounding)
    pairs = dataclasses.replace(pairs, build_formula=build_formula).map_entries(
        lambda r2: factor * r2
    )
    accurate = squared_radius <= _TANGENT_MARGIN * limit
    expansion = Expansion(factor * rows, columns, accurate, lambda r2: r2)
    return dataclasses.replace(pairs, expansion=expansion)


def prepare_feature_sum[T](
    term: Callable[[T, T], jax.Array], X: T, Z: T, weights: jax.Array | None = None
) -> Pairs:
    """Σₖ weights[k] · term(xₖ, zₖ) on blocks. X and Z are matrices, or lists of them."""
    if weights is not None and not weights.ndim:
        return prepare_feature_sum(term, X, Z).map_entries(lambda total: weights * total)

    def sum_unrolled(x: T, z: T, weights: jax.Array | None) -> jax.Array:
        feature_count = len(jax.tree.leaves(x)[0])
        terms = [term(index_leaves(x, k), index_leaves(z, k)) for k in range(feature_count)]
        return functools.reduce(
            operator.add, terms if weights is None else map(jnp.multiply, weights, terms)
        )

    fused = jax.tree.leaves(X)[0].shape[1] <= _UNROLLED_FEATURES
    compute_value = (
        jax.checkpoint(sum_unrolled)
        if fused
        else functools.partial(reduce_features, jnp.add, sum_unrolled, _UNROLLED_FEATURES)
    )

    def differentiate(
        pushforward: Pushforward, x: T, z: T, weights: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        def sum_for_tangent(*args: PyTree) -> jax.Array:
            # The transpose of unrolled terms has sums for each point that a CPU does not vectorize.
            leaves = jax.tree.leaves(args[:2]), jax.tree.leaves((x, z))
            if all(map(operator.is_, *leaves)):  # Only the weights have tangents.
                return compute_value(*args)
            return reduce_features(jnp.add, sum_unrolled, 1, *args)

        return sum_features(x, z, weights), pushforward(sum_for_tangent)[1]

    def sum_features(x: T, z: T, weights: jax.Array | None) -> jax.Array:
        (d, n, _), (_, _, m) = (jax.tree.leaves(side)[0].shape for side in (x, z))
        if d > 1 and n * m > SMALL_BLOCK_SIZE and get_device_config().is_cpu:
            return call_with_jvp_rule(compute_value, differentiate, x, z, weights)
        return compute_value(x, z, weights)

    def build_formula(allow_matmul: bool) -> formula.Formula | None:
        if isinstance(X, jax.Array) and isinstance(Z, jax.Array):
            return formula.build_feature_sum(term, X, Z, weights)  # type: ignore[arg-type]
        return None

    if fused:
        pairs = build_elementwise_pairs(lambda x, z: sum_features(x, z, weights), X, Z)
    else:
        pairs = Pairs(X, Z, lambda x, z: sum_features(*broadcast_points(x, z), weights))
    return dataclasses.replace(pairs, build_formula=build_formula)


def reduce_features(
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    compute_block: Callable[..., jax.Array],
    chunk_size: int,
    *by_feature: PyTree,
) -> jax.Array:
    """`combine` the blocks for `chunk_size` features at a time. Features lie along axis 0."""
    d = len(jax.tree.leaves(by_feature)[0])
    first_size = (d - 1) % chunk_size + 1
    compute_chunk = jax.checkpoint(
        functools.partial(run_fused_loop, compute_block) if chunk_size > 1 else compute_block
    )
    chunks = jax.tree.map(
        lambda a: a[first_size:].reshape(-1, chunk_size, *a.shape[1:]), by_feature
    )
    first = compute_chunk(*jax.tree.map(lambda a: a[:first_size], by_feature))
    if d == first_size:
        return first

    def add_chunk(total: jax.Array, chunk: PyTree) -> tuple[jax.Array, None]:
        # Fused with `combine`, the loop would write in place, and then not vectorize.
        return combine(total, compute_chunk(*chunk)), None

    return jax.lax.scan(add_chunk, first, chunks)[0]
