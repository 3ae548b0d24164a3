"""Reductions over large datasets, one chunk of rows at a time, from device or host memory."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.arrays import index_leaves
from rkhs_jax._runtime.precision import SplitFloat64
from rkhs_jax._runtime.pytree import Pytree, static
from rkhs_jax._runtime.types import DeviceMesh, HostOrDeviceArray, PyTree
from rkhs_jax.backends import tiles
from rkhs_jax.backends.config import get_device_config
from rkhs_jax.backends.sharding import pad_for_mesh, stack_shards

#: (one chunk of each array, a mask that is false for padding rows) -> the result of the chunk.
type ChunkFunction[T] = Callable[[list[jax.Array], jax.Array], T]
#: (accumulated result, next result, an integer that differs between calls) -> their combination.
type MergeFunction[T] = Callable[[T, T, jax.Array], T]

_arrays_by_handle: dict[int, list[np.ndarray]] = {}
_handle_counter = itertools.count()


class Stream(Pytree):
    """Arrays of `rows` rows each, and the dtype in which to read each of them."""

    rows: np.int32 | jax.Array
    dtypes: tuple[np.dtype, ...] = static()
    mesh: DeviceMesh | None = static()

    def fold[T](self, process_chunk: ChunkFunction[T], merge: MergeFunction[T], initial: T) -> T:
        """Apply `process_chunk` to every chunk, and `merge` the results into `initial`."""
        raise NotImplementedError

    def restore_dtypes(self) -> "Stream":
        """Undo the upcast of a float64 call. Outside any loop, the compiler cancels both casts."""
        return self

    def _reduce_over_devices[T](
        self, fold_shard: Callable[..., T], merge: MergeFunction[T], *sharded_arguments: object
    ) -> T:
        """Run `fold_shard(device_index, *shards)` on each device, and merge the results."""
        if self.mesh is None:
            return fold_shard(0, *sharded_arguments)
        device_indices = np.arange(self.mesh.size, dtype=np.int32)
        results = stack_shards(
            lambda index, *shards: fold_shard(index[0], *shards),
            self.mesh,
            device_indices,
            *sharded_arguments,
        )

        def merge_next(total: T, item: tuple[T, jax.Array]) -> tuple[T, None]:
            return merge(total, *item), None

        remaining: PyTree = index_leaves(results, slice(1, None)), -device_indices[1:]
        total, _ = jax.lax.scan(merge_next, index_leaves(results, 0), remaining)
        return total


class DeviceStream(Stream):
    """A stream of device arrays or tracers. Rows after the first `rows` are padding."""

    arrays: list[HostOrDeviceArray]

    @override
    def restore_dtypes(self) -> "Stream":
        arrays = [
            array.astype(dtype) if dtype == np.float32 and array.dtype == np.float64 else array
            for array, dtype in zip(self.arrays, self.dtypes, strict=True)
        ]
        return self.replace(arrays=arrays)

    @override
    def fold[T](self, process_chunk: ChunkFunction[T], merge: MergeFunction[T], initial: T) -> T:
        def fold_shard(device_index: int | jax.Array, arrays: list[jax.Array]) -> T:
            n = len(arrays[0])
            chunk_size = tiles.choose_tile_size(n, get_chunk_row_count(arrays))

            def add_chunk(total: T, i: jax.Array) -> tuple[T, None]:
                # The last chunk overlaps the previous one, which avoids a padded copy.
                start = jnp.minimum(i * chunk_size, n - chunk_size)
                indices = start + jnp.arange(chunk_size, dtype=jnp.int32)
                chunk = [jax.lax.dynamic_slice_in_dim(array, start, chunk_size) for array in arrays]
                is_valid = (indices >= i * chunk_size) & (device_index * n + indices < self.rows)
                return merge(total, process_chunk(chunk, is_valid), i), None

            chunk_indices = np.arange(-(-n // chunk_size), dtype=np.int32)
            step = jax.checkpoint(add_chunk, prevent_cse=False)
            total, _ = jax.lax.scan(step, initial, chunk_indices)
            return total

        arrays = self.arrays if self.mesh is None else pad_for_mesh(self.arrays, self.mesh)
        return self._reduce_over_devices(fold_shard, merge, arrays)


class _HostChunk[T](NamedTuple):
    """The result of the callback that reads a chunk."""

    words: list[T]  # Each array as uint32, with a last axis for the words of one value.
    row_count: T  # Without padding.


class HostStream(Stream):
    """A stream of NumPy arrays or memory maps. One compiled loop handles any number of rows."""

    handle: np.int32 | jax.Array  # A key of `_arrays_by_handle`.
    chunk_shapes: tuple[tuple[int, ...], ...] = static()

    @override
    def fold[T](self, process_chunk: ChunkFunction[T], merge: MergeFunction[T], initial: T) -> T:
        device_count = 1 if self.mesh is None else self.mesh.size
        chunk_size = self.chunk_shapes[0][0]
        dtypes = list(map(jax.dtypes.canonicalize_dtype, self.dtypes))
        # Callbacks run outside the float64 context, so all values are transferred as uint32 words.
        chunk_struct = _HostChunk(
            words=[
                jax.ShapeDtypeStruct((*shape, dtype.itemsize // 4), np.uint32)
                for shape, dtype in zip(self.chunk_shapes, dtypes, strict=True)
            ],
            row_count=jax.ShapeDtypeStruct((), np.int32),
        )

        def read_chunk(handle: jax.Array, i: jax.Array) -> _HostChunk[np.ndarray | np.int32]:
            start = int(i) * chunk_size
            sources = [array[start:][:chunk_size] for array in _arrays_by_handle[int(handle)]]
            buffers = list(map(np.zeros, self.chunk_shapes, dtypes))
            for buffer, source in zip(buffers, sources, strict=True):
                buffer[: len(source)] = source
            return _HostChunk(
                words=[buffer[..., None].view(np.uint32) for buffer in buffers],
                row_count=np.int32(len(sources[0])),
            )

        def fold_shard(device_index: int | jax.Array) -> T:
            def add_chunk(i: jax.Array, total: T) -> T:
                chunk_index = i * device_count + device_index
                chunk = jax.pure_callback(read_chunk, chunk_struct, self.handle, chunk_index)
                arrays = [
                    jax.lax.bitcast_convert_type(words, dtype).reshape(words.shape[:-1])
                    for words, dtype in zip(chunk.words, dtypes, strict=True)
                ]
                is_valid = jnp.arange(chunk_size) < chunk.row_count
                return merge(total, process_chunk(arrays, is_valid), i)

            chunks_per_device = -(-self.rows // (device_count * chunk_size))
            return jax.lax.fori_loop(np.int32(0), chunks_per_device, add_chunk, initial)

        return self._reduce_over_devices(fold_shard, merge)


def get_chunk_row_count(arrays: Sequence[HostOrDeviceArray]) -> int:
    """Return a number of rows per chunk that amortizes the latency of reading a chunk."""
    width = sum(math.prod(array.shape[1:]) for array in arrays)
    return max(get_device_config().stream_chunk_size // 2 ** (max(width, 8) - 1).bit_length(), 1024)


def should_stay_on_host(arrays: Sequence[HostOrDeviceArray], dtypes: tuple[np.dtype, ...]) -> bool:
    """Return whether to stream concrete arrays from the host, not copy them to a device."""
    if get_device_config().is_cpu:
        return all(isinstance(array, np.ndarray) or len(array.devices()) == 1 for array in arrays)
    host_bytes = sum(
        array.size * dtype.itemsize
        for array, dtype in zip(arrays, dtypes, strict=True)
        if isinstance(array, np.ndarray)
    )
    return not tiles.should_store_matrix(host_bytes, 1, np.uint8)


@contextlib.contextmanager
def open_host_stream(
    arrays: Sequence[HostOrDeviceArray], dtypes: tuple[np.dtype, ...], mesh: DeviceMesh | None
) -> Iterator[HostStream]:
    """Yield a stream of `arrays` that is valid until the context exits."""
    handle = next(_handle_counter)
    chunk_size = get_chunk_row_count(arrays)
    _arrays_by_handle[handle] = [np.asarray(array) for array in arrays]
    chunk_shapes = tuple((chunk_size, *array.shape[1:]) for array in arrays)
    try:
        yield HostStream(np.int32(len(arrays[0])), dtypes, mesh, np.int32(handle), chunk_shapes)
    finally:
        del _arrays_by_handle[handle]


def add_compensated(total: SplitFloat64, term: SplitFloat64) -> SplitFloat64:
    """Add by Knuth's two-sum. `low` accumulates the rounding errors of any number of additions."""
    high = total.high + term.high
    rounded_term = high - total.high
    error = (total.high - (high - rounded_term)) + (term.high - rounded_term)
    return SplitFloat64(high, total.low + term.low + error)
