"""Large training sets: deduplication, weighted subsampling and streaming."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.arrays import (
    get_concrete_value,
    get_padded_size,
    get_row_slices,
    index_leaves,
    is_eager,
    mask_rows,
    pad_rows,
    require_finite,
    to_float,
)
from rkhs_jax._runtime.precision import is_split_float64, round_to_float32
from rkhs_jax._runtime.types import ArrayInput, DeviceMesh, HostOrDeviceArray, PyTree
from rkhs_jax.data import streaming
from rkhs_jax.data.points import is_restricted, require_domain
from rkhs_jax.data.samples import Samples, TargetsInput, read_sample_weight, read_target_arrays
from rkhs_jax.data.sampling import sample_strata
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.losses.base import BINARY_LABELS, CLASS_INDICES, Loss
from rkhs_jax.losses.regression import Squared

MAX_DEDUPLICATION_ROWS = 2**21  # Deduplication stores a few numbers per row.


class WeightedSample(NamedTuple):
    """Rows whose weighted sums estimate the weighted sums over the whole dataset."""

    X: HostOrDeviceArray
    y: PyTree
    weight: HostOrDeviceArray


class _RowBlock(NamedTuple):
    indices: np.ndarray  # Into the whole array.
    values: np.ndarray  # Those rows, each flattened.


class OutOfCoreData:
    """References to the user's X, y and sample weights, without a copy of them on the host."""

    def __init__(
        self,
        X: HostOrDeviceArray,
        y: TargetsInput,
        sample_weight: ArrayInput | None,
        kernel: Kernel | None = None,
    ) -> None:
        self.X = X
        self.y = read_target_arrays(y, len(X))
        self.kernel = kernel
        self.weight = None if sample_weight is None else read_sample_weight(sample_weight, len(X))
        self._concrete_weight = None if self.weight is None else get_concrete_value(self.weight)
        self._needs_validation = self.weight is None or self._concrete_weight is not None

    def _validate_rows(self) -> None:
        """Validate all rows once, before dropping any. If none is dropped, `read_samples` does."""
        if not self._needs_validation:
            return
        self._needs_validation = False
        require_finite(self.X, "X", self._concrete_weight)
        for leaf in jax.tree.leaves(self.y):
            require_finite(leaf, "y", self._concrete_weight)
        if self.kernel is None or not is_restricted(self.kernel):
            return
        if (X := get_concrete_value(self.X)) is not None:
            for block in self._iterate_active_blocks(X):
                require_domain(self.kernel, block.values, block.indices)

    def merge_duplicates(self, loss: Loss) -> float:
        """Merge duplicate rows and sum their weights, if that removes at least 25% of the rows.

        For the squared loss, rows with equal X are duplicates, and y becomes their weighted mean.

        Returns:
            The constant that this removes from the loss: the weighted sum of squared deviations
            from those means.
        """
        average_targets = type(loss) is Squared
        if len(self.X) > MAX_DEDUPLICATION_ROWS or not is_eager((self.X, self.y, self.weight)):
            return 0.0
        leaves = jax.tree.leaves(self.X if average_targets else (self.X, self.y))
        keys = [key for key in map(get_concrete_value, leaves) if key is not None]
        if len(keys) < len(leaves) or (first_duplicates := _find_duplicate_rows(keys)) is None:
            return 0.0
        self._validate_rows()
        weight = np.ones(len(self.X)) if self._concrete_weight is None else self._concrete_weight
        active_rows = np.flatnonzero(weight > 0)
        _, first_rows, groups = np.unique(
            first_duplicates[active_rows], return_index=True, return_inverse=True
        )
        y = index_leaves(self.y, active_rows)
        weight = weight[active_rows]
        self.X, self.y = index_leaves((self.X, self.y), active_rows[first_rows])
        self.weight = self._concrete_weight = np.bincount(groups, weight)
        if not average_targets or isinstance(y, tuple | dict):
            return 0.0
        columns = y.reshape(len(y), -1).T
        means = np.array([np.bincount(groups, weight * column) for column in columns]) / self.weight
        self.y = means.T.reshape(self.y.shape).astype(to_float(self.y).dtype)
        return float(np.sum(weight * (columns - means[:, groups]) ** 2))

    def sample_rows(self, size: int, loss: Loss) -> WeightedSample:
        """Draw a stratified sample of `size` rows, with weights scaled by the stratum sizes."""
        self._validate_rows()
        concrete_weight = self._concrete_weight
        weight = self.weight if concrete_weight is None else concrete_weight
        if weight is None or (concrete_weight is not None and concrete_weight.all()):
            indices, multiplicity = sample_strata(len(self.X), size)
        else:
            indices, multiplicity = sample_strata(weight > 0, size)
        if isinstance(indices, np.ndarray) and isinstance(multiplicity, np.ndarray):
            # Dtypes and label encodings are inferred from the sample, so it needs the rare values.
            leaves = jax.tree.leaves((self.X, self.y))
            rare_rows = [row for leaf in leaves for row in self._find_int32_overflow(leaf)]
            if loss.target_domain in (BINARY_LABELS, CLASS_INDICES):
                rare_rows += self._find_missing_labels(indices)[: size // 2]
            indices[: len(rare_rows)] = rare_rows
            multiplicity[: len(rare_rows)] = 1
        X, y, weight = index_leaves((self.X, self.y, weight), indices)
        return WeightedSample(X, y, multiplicity if weight is None else multiplicity * weight)

    def _iterate_active_blocks(self, array: np.ndarray) -> Iterator[_RowBlock]:
        """Yield the rows of `array` that have positive weight, in blocks."""
        for rows in get_row_slices(array, 2**18):
            indices = rows.start + np.arange(len(array[rows]))
            if self._concrete_weight is not None:
                indices = indices[self._concrete_weight[rows] > 0]
            if len(indices):
                yield _RowBlock(indices, array[indices].reshape(len(indices), -1))

    def _find_int32_overflow(self, array: HostOrDeviceArray) -> list[int]:
        """Return the index of the first row with an integer that overflows int32, if any."""
        if (
            isinstance(array, np.ndarray)
            and array.dtype.kind in "iu"
            and not np.can_cast(array.dtype, "i4")
        ):
            for block in self._iterate_active_blocks(array):
                overflows = (np.abs(block.values, dtype=float) >= 2**31).any(1)
                if overflows.any():
                    return [block.indices[overflows][0]]
        return []

    def _find_missing_labels(self, sample_indices: np.ndarray) -> list[int]:
        """Return one row index for each label, in each column of y, that the sample lacks."""
        if (y := get_concrete_value(jax.tree.leaves(self.y)[0])) is None:
            return []
        sampled_columns = y[sample_indices].reshape(len(sample_indices), -1).T
        seen_labels = [np.unique(column) for column in sampled_columns]
        row_indices: list[int] = []
        for block in self._iterate_active_blocks(y):
            for j, column in enumerate(block.values.T):
                is_new = ~np.isin(column, seen_labels[j])
                labels, first_rows = np.unique(column[is_new], return_index=True)
                row_indices += list(block.indices[is_new][first_rows])
                seen_labels[j] = np.append(seen_labels[j], labels[:1000])
        return row_indices

    @contextlib.contextmanager
    def open_stream(
        self, template: Samples, mesh: DeviceMesh | None, *, eager: bool, fixed: bool
    ) -> Iterator[streaming.Stream]:
        """Yield a stream of all rows.

        Args:
            template: A converted sample of the data. The stream has the same dtypes.
            mesh: The devices over which the rows are sharded, or None.
            eager: Whether the fit runs eagerly.
            fixed: Whether no input of the fit is being differentiated.
        """
        n = len(self.X)
        arrays = jax.tree.leaves((self.X, self.y, self.weight))
        template_leaves = jax.tree.leaves(
            (template.X, template.y, template.weight), is_leaf=is_split_float64
        )
        dtypes = tuple(
            np.dtype(np.float64) if is_split_float64(leaf) else leaf.dtype
            for leaf in template_leaves[: len(arrays)]
        )
        dtypes = tuple(np.dtype(np.int32) if dtype.itemsize < 4 else dtype for dtype in dtypes)
        if eager and fixed and streaming.should_stay_on_host(arrays, dtypes):
            with streaming.open_host_stream(arrays, dtypes, mesh) as stream:
                yield stream
            return
        arrays = [
            array.astype(dtype, copy=False) if isinstance(array, np.ndarray) else array
            for array, dtype in zip(arrays, dtypes, strict=True)
        ]
        # Padding makes a copy, so it is limited to 256 MiB.
        if eager and mesh is None and sum(array.nbytes for array in arrays) < 2**28:
            arrays = pad_rows(arrays, get_padded_size(n))
        yield streaming.DeviceStream(np.int32(n), dtypes, mesh, arrays)


def _find_duplicate_rows(arrays: list[np.ndarray]) -> np.ndarray | None:
    """Map each row to the first row that equals it in all arrays. None if over 75% are unique."""
    n = len(arrays[0])
    matrices = [array.reshape(n, -1) for array in arrays]
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):  # Unlike `@`, `einsum` leaves no BLAS threads busy-waiting.
        hashes = sum(np.einsum("ij,j->i", A, rng.random(A.shape[1])) for A in matrices)
        if np.count_nonzero(np.diff(np.sort(hashes))) > 0.75 * n:
            return None
    _, first_rows, groups = np.unique(hashes, return_index=True, return_inverse=True)
    is_equal = np.all([(rows == rows[first_rows[groups]]).all(1) for rows in matrices], 0)
    return np.where(is_equal, first_rows[groups], np.arange(n))


def convert_chunk_to_samples(
    template: Samples, arrays: list[jax.Array], is_valid: jax.Array
) -> Samples:
    """Convert a chunk of `OutOfCoreData.stream` to the structure and dtypes of `template`.

    Padding rows and rows of weight 0 are replaced by the first row of `template`.
    """
    template_leaves, structure = jax.tree.flatten(round_to_float32((template.X, template.y)))
    weight = is_valid.astype(template.weight.dtype)
    if len(arrays) > len(template_leaves):
        weight = jnp.where(is_valid, arrays[-1].astype(weight.dtype), 0)

    def convert_array(array: jax.Array, template_leaf: jax.Array) -> jax.Array:
        array = array.astype(template_leaf.dtype).reshape(len(array), *template_leaf.shape[1:])
        return mask_rows(weight > 0, array, template_leaf[0])

    X, y = jax.tree.unflatten(structure, map(convert_array, arrays, template_leaves))
    return template.replace(X=X, y=y, weight=weight)
