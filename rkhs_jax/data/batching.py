"""Row-wise functions applied in batches, whose sizes are chosen to reuse compilations."""

from collections.abc import Callable, Iterable

import jax
import numpy as np

from rkhs_jax._runtime.arrays import (
    allocate_aligned,
    copy_host_arrays,
    get_array_namespace,
    get_padded_size,
    index_leaves,
    is_untransformed,
    pad_rows,
    put_on_device,
    reshape_leaves,
)
from rkhs_jax._runtime.precision import SplitFloat64, round_to_float32
from rkhs_jax.backends import tiles
from rkhs_jax.data.points import ArrayOrSplit
from rkhs_jax.data.streaming import get_chunk_row_count


def map_chunks(fn: Callable[[ArrayOrSplit], jax.Array], X: ArrayOrSplit) -> jax.Array:
    """Compute fn(X) for a row-wise `fn`, one chunk at a time if X is a large concrete array."""
    if not X.shape or isinstance(X, SplitFloat64):
        return fn(X)
    n = len(X)
    chunk_size = 8 * get_chunk_row_count([X])
    if n <= chunk_size:
        return fn(X)
    if not is_untransformed() or get_array_namespace(X) is not np or jax.process_count() > 1:
        return fn(X)
    host_array = np.asarray(X)
    chunks = (host_array[start : start + chunk_size] for start in range(0, n, chunk_size))
    return concatenate_on_host(map(fn, chunks), n)


def map_batches[Rows: ArrayOrSplit](
    fn: Callable[[Rows], ArrayOrSplit], X: Rows, pairs_per_row: int | None
) -> jax.Array:
    """Compute fn(X) for a row-wise `fn` that calls `run_compiled` eagerly.

    The batch size is one of 32, 128, 512, ..., so a few compilations cover every row count.

    Args:
        fn: The function of one batch.
        X: The rows.
        pairs_per_row: The approximate cost of a row, in kernel evaluations. None means that each
            call has a high fixed cost, so X is padded to a single batch of 32, 64, 128, ... rows.
    """
    if get_array_namespace(X) is not np:
        return map_single_batch(fn, X)
    n = len(X)
    if pairs_per_row is None:
        batch_size = max(32, 1 << (n - 1).bit_length())
    else:
        overhead = 48 + tiles.get_tile_area() // 4 // pairs_per_row  # Per call, in rows.
        batch_size = min(
            (32 * 4**k for k in range(8)), key=lambda size: -(-n // size) * (size + overhead)
        )
    # Always copy: the calls are asynchronous, and may still be running when the user mutates X.
    X = pad_rows(X, -(-n // batch_size) * batch_size) if n % batch_size else copy_host_arrays(X)
    if n <= batch_size:
        return trim_padding(fn(X), n)
    starts = range(0, n, batch_size)
    results = [fn(index_leaves(X, slice(start, start + batch_size))) for start in starts]
    return concatenate_on_host(results, n)


def map_single_batch[Rows: ArrayOrSplit](fn: Callable[[Rows], ArrayOrSplit], X: Rows) -> jax.Array:
    """Compute fn(X) for a row-wise `fn` in one call, with X padded to `get_padded_size`."""
    return trim_padding(fn(pad_rows(X, get_padded_size(len(X)))), len(X))


def concatenate_on_host(batches: Iterable[ArrayOrSplit], row_count: int) -> jax.Array:
    """Concatenate `batches` in host memory, and return the first `row_count` rows on the device."""
    result = None
    start = 0
    for batch in batches:
        rows = np.asarray(round_to_float32(batch))
        if result is None:
            result = allocate_aligned((row_count, *rows.shape[1:]), rows.dtype)
        result[start : start + len(rows)] = rows[: row_count - start]
        start += len(rows)
    return jax.device_put(result)


def trim_padding(
    result: ArrayOrSplit, *sizes: int, shape: tuple[int, ...] | None = None
) -> jax.Array:
    """Truncate the leading axes of a `run_compiled` result to `sizes`, and reshape it to `shape`.

    A `SplitFloat64` is rounded to float32, the dtype of the inputs.
    """
    array = round_to_float32(result)
    if array.shape[: len(sizes)] != sizes:
        array = index_leaves(array, tuple(map(slice, sizes)))
    return put_on_device(array if shape is None else reshape_leaves(array, shape))
