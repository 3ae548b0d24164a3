"""Training data in a canonical form, and its cross-validation folds."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_FOLD_COUNT = 5
# The expected number of rows that `expand_duplicates` adds is at most this.
_MAX_EXPANDED_DUPLICATES = 2048
# No further fold is generated once this many observations have been held out.
_SUFFICIENT_HELD_OUT_COUNT = 1000


class _Shuffle(NamedTuple):
    """A permutation of the rows whose first `class_count` indices are one row of each class."""

    indices: np.ndarray
    class_count: int


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Distinct rows in sorted order, so that results do not depend on row order or duplication.

    Attributes:
        X, y: The points, and their targets in the encoding that the loss expects.
        sample_weight: The total sample weight of each row.
        class_weight: The weight of each row's class. It changes the objective, but carries no
            information about the noise.
        class_index: The class of each row, or 0 for a regression.
        multiplicity: The number of observations that each row represents. Exact duplicates would
            imply zero noise, so they count only at a point that also has a different y.
    """

    X: np.ndarray
    y: np.ndarray
    sample_weight: np.ndarray
    class_weight: np.ndarray
    class_index: np.ndarray
    multiplicity: np.ndarray

    @classmethod
    def from_arrays(cls, X: np.ndarray, y: np.ndarray, weight: np.ndarray) -> "Dataset":
        """Drop the rows of zero weight, sort the rest and merge the duplicates."""
        is_active = weight > 0
        X = X[is_active]
        y = y[is_active]
        weight = weight[is_active]
        targets = y.reshape(len(y), -1)
        order = np.lexsort([*targets.T[::-1], *X.T[::-1]])
        X = X[order]
        y = y[order]
        targets = targets[order]
        is_new_point = np.append(True, (X[1:] != X[:-1]).any(1))
        is_new_target = np.append(True, (targets[1:] != targets[:-1]).any(1))
        starts = np.flatnonzero(is_new_point | is_new_target)
        total_weight = np.add.reduceat(weight[order], starts)
        point_index = np.cumsum(is_new_point)[starts] - 1
        has_integer_weights = not (weight % 1).any() and weight.sum() < 2**53
        counts = total_weight if has_integer_weights else np.diff(starts, append=len(X))
        has_several_targets = np.bincount(point_index)[point_index] > 1
        return cls(
            X[starts],
            y[starts],
            total_weight,
            class_weight=np.ones(len(starts)),
            class_index=np.zeros(len(starts), int),
            multiplicity=np.where(has_several_targets, counts // counts.min(), 1).astype(int),
        )

    def __len__(self) -> int:
        return len(self.X)

    def __getitem__(self, indices: np.ndarray) -> "Dataset":
        return Dataset(*(field[indices] for field in vars(self).values()))

    def replace(self, **changes: np.ndarray) -> "Dataset":
        return dataclasses.replace(self, **changes)

    @property
    def loss_weight(self) -> np.ndarray:
        return self.sample_weight * self.class_weight

    def expand_duplicates(self, seed: int) -> "Dataset":
        """Give each duplicate its own row. Beyond `_MAX_EXPANDED_DUPLICATES`, subsample them."""
        fraction = min(_MAX_EXPANDED_DUPLICATES / max(np.sum(self.multiplicity - 1), 1), 1)
        repeats = 1 + np.random.default_rng(seed).binomial(self.multiplicity - 1, fraction)
        observations = self.replace(
            sample_weight=self.sample_weight / self.multiplicity,
            multiplicity=np.ones(len(self), int),
        )
        return observations[np.repeat(np.arange(len(self)), repeats)]

    def sample_rows(self, max_rows: int, seed: int) -> "Dataset":
        """Sample at most `max_rows` rows, but at least one of each class."""
        if len(self) <= max_rows:
            return self
        shuffle = self._shuffle_rows(seed)
        return self[shuffle.indices[: max(max_rows, shuffle.class_count)]]

    def _shuffle_rows(self, seed: int) -> _Shuffle:
        order = np.random.default_rng(seed).permutation(len(self))
        _, first_of_class = np.unique(self.class_index[order], return_index=True)
        indices = np.append(order[first_of_class], np.delete(order, first_of_class))
        return _Shuffle(indices, len(first_of_class))

    def iterate_folds(self, seed: int) -> Iterator[np.ndarray]:
        """Yield, for each stratified fold, the held-out fraction of each row's observations.

        One observation of each class is never held out.
        """
        shuffle = self._shuffle_rows(seed)
        probabilities = [1 / _FOLD_COUNT] * _FOLD_COUNT
        counts = np.random.default_rng(seed).multinomial(self.multiplicity - 1, probabilities)
        eligible = shuffle.indices[shuffle.class_count :]
        eligible = eligible[np.argsort(self.class_index[eligible], kind="stable")]
        counts[eligible, np.arange(len(eligible)) % _FOLD_COUNT] += 1
        held_out_count = 0
        for fold_counts in counts.T:
            if held_out_count < _SUFFICIENT_HELD_OUT_COUNT and fold_counts.any():
                held_out_count += fold_counts.sum()
                yield fold_counts / self.multiplicity
