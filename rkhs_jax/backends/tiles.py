"""Maps and sums over rows, one tile at a time, and the memory budgets of the device."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from rkhs_jax._runtime.arrays import index_leaves, pad_rows
from rkhs_jax._runtime.types import PyTree
from rkhs_jax.backends.config import GIB, get_device_config

#: With more features, a CPU reads an entry of K sooner than it computes it.
MAX_RECOMPUTED_FEATURES = 64


def should_store_matrix(
    row_count: int, column_count: int, dtype: DTypeLike, feature_count: int = 1
) -> bool:
    """Whether to keep a matrix that is used many times, instead of recomputing its tiles."""
    config = get_device_config()
    worthwhile_bytes = config.max_stored_bytes * max(feature_count / MAX_RECOMPUTED_FEATURES, 1)
    budget = min(worthwhile_bytes, config.memory_bytes // 8)
    return row_count * column_count * jnp.dtype(dtype).itemsize <= budget


def require_memory(byte_count: float, subject: str, remedy: str) -> None:
    """Raise a `ValueError` for an allocation that the device cannot hold."""
    if byte_count > GIB / 4 and byte_count > (available := 0.8 * get_device_config().memory_bytes):
        raise ValueError(
            f"{subject} needs {byte_count / GIB:,.1f} GiB, but the device has about "
            f"{available / GIB:,.1f} GiB. {remedy}"
        )


def choose_tile_size(n: int, limit: int) -> int:
    """A tile of at most about `limit` rows that leaves little padding."""
    if n <= limit:
        return max(n, 1)
    min_count = -(-n // limit)
    for count in range(min_count, min_count * 3 // 2 + 1):  # Without padding, nothing is copied.
        if n % (16 * count) == 0:
            return n // count
    size = -(-n // min_count)
    return size if size < 16 else -(-size // 16) * 16


def get_tile_area(values_per_pair: int = 1) -> int:
    """The number of pairs in a tile."""
    return max(get_device_config().tile_area // max(values_per_pair // 8, 1), 256)


def choose_tile_shape(n: int, m: int, values_per_pair: int = 1) -> tuple[int, int]:
    """The shape of the tiles of an n × m matrix."""
    area = 2 * get_tile_area(values_per_pair)
    tile_width = choose_tile_size(m, max(int((area / 4) ** 0.5), area // max(n, 1)))
    return choose_tile_size(n, max(area // tile_width, 1)), tile_width


def choose_band_height(n: int, m: int, values_per_pair: int = 1) -> int:
    """The number of rows in a tile that spans all m columns."""
    return choose_tile_size(n, max(get_tile_area(values_per_pair) // m, 64))


def split_rows[T](tree: T, tile_size: int, *, zeros: bool = False) -> T:
    """Each leaf in the shape (tile_count, tile_size, ...), with the last tile padded."""

    def split_leaf(leaf: jax.Array) -> jax.Array:
        count = -(-len(leaf) // tile_size)
        padded = pad_rows(leaf, count * tile_size, zeros=zeros)
        return jnp.reshape(padded, (count, tile_size, *leaf.shape[1:]))

    return jax.tree.map(split_leaf, tree)


def count_rows(tree: object) -> int:
    return len(jax.tree.leaves(tree)[0])


def map_rows[T, R](fn: Callable[[T], R], rows: T, tile_size: int) -> R:
    """fn(rows), for a function that treats each row alone. Derivatives recompute the tiles."""
    n = count_rows(rows)
    if n <= tile_size:
        return fn(rows)
    results = jax.lax.map(jax.checkpoint(fn), split_rows(rows, tile_size))
    return jax.tree.map(lambda result: result.reshape(-1, *result.shape[2:])[:n], results)


def fill_rows[T](fn: Callable[[T], jax.Array], rows: T, tile_size: int) -> jax.Array:
    """`map_rows` for a result too large to copy. The last tile overlaps the one before it."""
    n = count_rows(rows)
    if n <= tile_size:
        return fn(rows)
    offsets = np.minimum(np.arange(0, n, tile_size, dtype=np.int32), n - tile_size)
    row_tiles = index_leaves(rows, offsets[:, None] + np.arange(tile_size))
    compute_tile = jax.checkpoint(fn)

    def write_tile(result: jax.Array, inputs: tuple[T, jax.Array]) -> tuple[jax.Array, None]:
        tile, offset = inputs
        return jax.lax.dynamic_update_slice_in_dim(result, compute_tile(tile), offset, 0), None

    output = jax.eval_shape(compute_tile, index_leaves(row_tiles, 0))
    empty = jnp.empty((n, *output.shape[1:]), output.dtype)
    return jax.lax.scan(write_tile, empty, (row_tiles, jnp.asarray(offsets)))[0]


def sum_rows[T, W, R](fn: Callable[[T, W], R], rows: T, weights: W, tile_size: int) -> R:
    """fn(rows, weights), for a sum over rows to which a row of zero weight adds nothing."""
    if count_rows(rows) <= tile_size:
        return fn(rows, weights)
    return sum_tiles(fn, split_rows(rows, tile_size), split_rows(weights, tile_size, zeros=True))


def sum_tiles[R](fn: Callable[..., R], *tiles: PyTree) -> R:
    """The sum of fn over the leading axis of its arguments. Derivatives recompute the terms."""
    compute_term = jax.checkpoint(fn, prevent_cse=False)
    structs = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), tiles)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(compute_term, *structs))

    def add_term(total: R, args: tuple[PyTree, ...]) -> tuple[R, None]:
        return jax.tree.map(jnp.add, total, compute_term(*args)), None

    return jax.lax.scan(add_term, zeros, tiles)[0]
