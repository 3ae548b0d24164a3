"""Kernel matrices and their products, on validated arrays of one dtype."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.arrays import dot_transposed, index_leaves
from rkhs_jax._runtime.derivatives import Pushforward, call_with_jvp_rule
from rkhs_jax._runtime.types import DeviceMesh
from rkhs_jax.backends import tiles
from rkhs_jax.backends.blocked_product import multiply_block
from rkhs_jax.backends.product import has_fused_product, multiply_tiled
from rkhs_jax.backends.sharding import map_shards, pad_for_mesh, sum_shards
from rkhs_jax.kernels.base import Kernel


def compute_kernel_matrix(kernel: Kernel, X: jax.Array, Z: jax.Array) -> jax.Array:
    """K(X, Z)."""
    pairs = kernel.prepare(X, Z)
    if len(X) * len(Z) <= 8 * (area := tiles.get_tile_area(pairs.values_per_pair)):
        return pairs.compute_block(pairs.rows, pairs.columns)
    tile_size = tiles.choose_tile_size(len(X), max(2 * area // len(Z), 16))
    return tiles.fill_rows(
        lambda rows: pairs.compute_block(rows, pairs.columns), pairs.rows, tile_size
    )


def compute_kernel_diagonal(kernel: Kernel, X: jax.Array) -> jax.Array:
    """k(x, x) for each row of X."""
    return jax.vmap(lambda x: kernel(x, x))(X)


def multiply_kernel(
    kernel: Kernel, X: jax.Array, Z: jax.Array, V: jax.Array, mesh: DeviceMesh | None = None
) -> jax.Array:
    """K(X, Z) @ V for V of shape (m, c), in memory linear in n and m, derivatives included."""
    if mesh is None:
        return kernel.times(X, Z, V, multiply_tiled)
    shards = pad_for_mesh(X, mesh)
    return map_shards(lambda rows: multiply_kernel(kernel, rows, Z, V), mesh, shards)[: len(X)]


def evaluate_expansion(
    kernel: Kernel, X: jax.Array, Z: jax.Array, v: jax.Array, mesh: DeviceMesh | None = None
) -> jax.Array:
    """`multiply_kernel` for weights of any shape (m, ...)."""
    values = multiply_kernel(kernel, X, Z, v.reshape(len(Z), -1), mesh)
    return values.reshape(len(X), *v.shape[1:])


def multiply_kernel_transposed(
    kernel: Kernel, X: jax.Array, Z: jax.Array, V: jax.Array, mesh: DeviceMesh | None = None
) -> jax.Array:
    """K(X, Z)ᵀ @ V for V of shape (n, c), from the same entries as `multiply_kernel`."""
    if mesh is None:
        return kernel.times(Z, X, V, _multiply_transposed_tiles)
    shards = pad_for_mesh(X, mesh), pad_for_mesh(V, mesh, zeros=True)
    return sum_shards(lambda x, v: multiply_kernel_transposed(kernel, x, Z, v), mesh, *shards)


def _multiply_transposed_tiles(
    kernel: Kernel, Z: jax.Array, X: jax.Array, V: jax.Array
) -> jax.Array:
    pairs = kernel.prepare(X, Z)
    if has_fused_product(pairs, V):
        return multiply_kernel(kernel, Z, X, V)
    tile_size = tiles.choose_band_height(len(X), len(Z), pairs.values_per_pair)
    return tiles.sum_rows(
        lambda x, v: dot_transposed(pairs.compute_block(x, pairs.columns), v),
        pairs.rows,
        V,
        tile_size,
    )


def multiply_symmetric(
    kernel: Kernel, X: jax.Array, V: jax.Array, mesh: DeviceMesh | None = None
) -> jax.Array:
    """K(X, X) @ V from the tiles on and above the diagonal. For solvers, not for derivatives."""
    return kernel.times(X, X, V, lambda kernel, X, _, V: _multiply_upper_tiles(kernel, X, V, mesh))


class _TileSchedule(NamedTuple):
    indices: jax.Array | np.ndarray  # The row and the column of each tile.
    is_active: jax.Array | np.ndarray  # False for the padding of a mesh.


def _multiply_upper_tiles(
    kernel: Kernel, X: jax.Array, V: jax.Array, mesh: DeviceMesh | None
) -> jax.Array:
    pairs = kernel.prepare(X, X)
    if has_fused_product(pairs, V):
        return multiply_kernel(kernel, X, X, V, mesh)
    limit = int((2 * tiles.get_tile_area(pairs.values_per_pair)) ** 0.5)
    if mesh is not None:
        limit = min(limit, len(X) // mesh.size + 1)
    tile_size = tiles.choose_tile_size(len(X), limit)
    rows, columns = tiles.split_rows((pairs.rows, pairs.columns), tile_size)
    weights = tiles.split_rows(V, tile_size, zeros=True)

    def add_tile(total: jax.Array, tile: _TileSchedule) -> tuple[jax.Array, None]:
        i, j = tile.indices
        K = pairs.compute_block(index_leaves(rows, i), index_leaves(columns, j))
        mirrored = dot_transposed(K, jnp.where(tile.is_active & (i != j), weights[i], 0))
        product = multiply_block(K, tile.is_active * weights[j])
        return total.at[i].add(product).at[j].add(mirrored), None

    def add_tiles(schedule: _TileSchedule) -> jax.Array:
        return jax.lax.scan(add_tile, jnp.zeros_like(weights), schedule)[0]

    indices = _list_upper_tiles(len(weights))
    schedule = _TileSchedule(indices, np.ones(len(indices), bool))
    if mesh is None:
        total = add_tiles(schedule)
    else:
        total = sum_shards(add_tiles, mesh, pad_for_mesh(schedule, mesh, zeros=True))
    return total.reshape(-1, V.shape[1])[: len(X)]


def _list_upper_tiles(tile_count: int) -> np.ndarray:
    return np.transpose(np.triu_indices(tile_count)).astype(np.int32)


def multiply_gram(kernel: Kernel, X: jax.Array, V: jax.Array) -> jax.Array:
    """K(X, X) @ V by `multiply_symmetric`, with the derivatives of `multiply_kernel`."""

    def multiply_all_tiles(kernel: Kernel, X: jax.Array, V: jax.Array) -> jax.Array:
        return multiply_kernel(kernel, X, X, V)

    def differentiate(
        pushforward: Pushforward, kernel: Kernel, X: jax.Array, V: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return multiply_gram(kernel, X, V), pushforward(multiply_all_tiles)[1]

    if len(X) ** 2 <= 2 * tiles.get_tile_area():
        return multiply_all_tiles(kernel, X, V)
    return call_with_jvp_rule(multiply_symmetric, differentiate, kernel, X, V)


def sum_pairs[R, W](
    sum_tile: Callable[[tuple[R, W], tuple[R, W], jax.Array], jax.Array],
    rows: R,
    weights: W,
    values_per_pair: int,
) -> jax.Array:
    """A sum over all pairs of rows that is symmetric in the pair, from half of its tiles.

    In `sum_tile((rows, weights), (rows, weights), is_diagonal)`, `is_diagonal` marks a row paired
    with itself. A row of zero weight must add nothing. Derivatives recompute the tiles.
    """
    n = tiles.count_rows(rows)
    tile_size = tiles.choose_tile_size(n, int((tiles.get_tile_area(values_per_pair) / 2) ** 0.5))
    if n <= tile_size:
        return sum_tile((rows, weights), (rows, weights), jnp.eye(n, dtype=bool))
    parts = tiles.split_rows(rows, tile_size), tiles.split_rows(weights, tile_size, zeros=True)

    def sum_mirrored_tiles(indices: jax.Array) -> jax.Array:
        i, j = indices
        is_diagonal = jnp.eye(tile_size, dtype=bool) & (i == j)
        value = sum_tile(index_leaves(parts, i), index_leaves(parts, j), is_diagonal)
        return jnp.where(i == j, value, 2 * value)

    return tiles.sum_tiles(sum_mirrored_tiles, _list_upper_tiles(tiles.count_rows(parts)))
