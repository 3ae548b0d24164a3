"""K(X, Z) @ V from one block of K after another, for any kernel and device."""

import functools
from collections.abc import Callable

import jax

from rkhs_jax._runtime.arrays import dot
from rkhs_jax.backends import tiles
from rkhs_jax.backends.pairs import PairwiseKernel


def multiply_block(K: jax.Array, V: jax.Array) -> jax.Array:
    """K @ V. For one column, XLA runs a sum faster than a product, and fuses it with K.

    Never apply it directly to its own result: fused, the first sum is recomputed for every row.
    """
    return (K * V[:, 0]).sum(1, keepdims=True) if V.shape[1] == 1 else dot(K, V)


def multiply_by_blocks(
    kernel: PairwiseKernel, X: jax.Array, Z: jax.Array, V: jax.Array
) -> jax.Array:
    """K(X, Z) @ V, with the derivatives that JAX derives."""
    pairs = kernel.prepare(X, Z)
    return reduce_tiles(
        lambda x, z, v: multiply_block(pairs.compute_block(x, z), v),
        pairs.rows,
        pairs.columns,
        V,
        tiles.choose_tile_shape(len(X), len(Z), pairs.values_per_pair),
    )


def reduce_tiles[R, C, W, T](
    reduce_tile: Callable[[R, C, W], T],
    rows: R,
    columns: C,
    weights: W,
    tile_shape: tuple[int, int],
) -> T:
    """reduce_tile(rows, columns, weights), for a function that sums over the columns."""
    tile_height, tile_width = tile_shape

    def reduce_band(rows: R) -> T:
        return tiles.sum_rows(functools.partial(reduce_tile, rows), columns, weights, tile_width)

    return tiles.map_rows(reduce_band, rows, tile_height)
