"""Benchmark data: public data sets from a directory, or synthetic ones of the same shapes.

These functions run in the parent process, so loading adds no time or memory to a measurement.
Where a job's implementations differ in size, each generates its own rows before it is timed.
"""

import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

QUICK_ROWS = 400
CHUNK_ROWS = 100_000


class DatasetShape(NamedTuple):
    row_count: int
    feature_count: int
    class_count: int  # 0 for regression.


SHAPES = {
    "kin40k": DatasetShape(40_000, 8, 0),
    "protein": DatasetShape(45_730, 9, 0),
    "pol": DatasetShape(15_000, 26, 0),
    "elevators": DatasetShape(16_599, 18, 0),
    "california_housing": DatasetShape(20_640, 8, 0),
    "magic": DatasetShape(19_020, 10, 2),
    "spam": DatasetShape(4601, 57, 2),
    "letter": DatasetShape(20_000, 16, 26),
    "nyc_flights": DatasetShape(327_346, 8, 0),
    "skin": DatasetShape(245_057, 3, 2),
    "bike_hourly": DatasetShape(17_379, 8, 0),
    "concrete": DatasetShape(1030, 8, 0),
    "co2_1959_1997": DatasetShape(468, 1, 0),
    "mcycle": DatasetShape(133, 1, 0),
    "esl_mixture": DatasetShape(200, 2, 2),
}


class Samples(NamedTuple):
    X: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class Source:
    """The data directory, whether to truncate the data for a smoke test, and their device."""

    directory: Path | None = None
    quick: bool = False
    gpu: bool = False

    def limit_rows(self, n: int) -> int:
        return min(n, QUICK_ROWS) if self.quick else n


@dataclass(frozen=True)
class Data:
    """The input of every implementation of a job. Standardized features and targets are float32.

    `expected` holds float64 reference values that are too slow to recompute for each one.
    """

    source: Source
    description: str
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    expected: dict[str, np.ndarray] = field(default_factory=dict)


def load_split(
    source: Source, name: str, train: float, test: float | None = None, raw: bool = False
) -> Data:
    """Load and shuffle a data set, and standardize it by its training rows unless `raw`.

    `train` and `test` are fractions or row counts. By default all other rows are held out.
    Labels are encoded as 0, 1, ...
    """
    if source.directory is None:
        X, y = _generate_synthetic_dataset(name, source.quick)
        generator = "make_classification" if SHAPES[name].class_count else "make_friedman1"
        origin = f"**a synthetic substitute** for `{name}` from scikit-learn's `{generator}`"
    else:
        with np.load(source.directory / f"{name}.npz") as file:
            X = file["X"]
            y = file["y"]
        origin = f"`{name}`"
    rows = np.random.default_rng(0).permutation(len(X))[: QUICK_ROWS if source.quick else None]
    n, held_out_count = (
        int(size * len(rows)) if size <= 1 else int(size) * len(rows) // SHAPES[name].row_count
        for size in (train, test or 1)
    )
    rows = rows[: n + held_out_count]
    preprocess = (lambda values, _: values.astype(np.float64)) if raw else _standardize
    X = preprocess(X[rows], n)
    if SHAPES[name].class_count:
        y = np.unique_inverse(y).inverse_indices[rows]
    else:
        y = preprocess(y[rows], n)
    description = f"{origin}, {n:,} rows to train and {len(X) - n:,} held out, d = {X.shape[1]}"
    return Data(source, description, X[:n], y[:n], X[n:], y[n:])


def generate_normal_points(source: Source, d: int, n: int = 16_384, column_count: int = 1) -> Data:
    """Two sets of standard normal points, each with a standard normal vector or matrix."""
    n = source.limit_rows(n)
    rng = np.random.default_rng(0)
    shapes = [(n, d), (n,) if column_count == 1 else (n, column_count)] * 2
    arrays = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return Data(source, f"two sets of {n:,} standard normal points, d = {d}", *arrays)


def generate_smooth_data(source: Source, n: int = 0) -> Data:
    """Noisy values of a smooth function of standard normal points.

    With n = 0, each implementation sets its own size through `resize_training_set`.
    """
    n = source.limit_rows(n)
    held_out_count = source.limit_rows(2000)
    rows = f"{n:,} rows to train and {held_out_count:,}" if n else f"{held_out_count:,} rows"
    description = f"a generated smooth function with noise of 0.1, {rows} held out, d = 8"
    training = _generate_smooth_rows(n, seed=1)
    return Data(source, description, *training, *_generate_smooth_rows(held_out_count, seed=0))


def resize_training_set(data: Data, n: int) -> Data:
    """Regenerate the result of `generate_smooth_data` with n training rows."""
    return generate_smooth_data(data.source, n)


def binarize_targets(data: Data) -> Data:
    """Convert regression targets to the labels y > 0."""
    return replace(data, y=(data.y > 0).astype(np.int32), y_test=(data.y_test > 0).astype(np.int32))


def generate_memmap_data(data: Data, n: int, classes: bool) -> Data:
    """Like `resize_training_set`, but written in chunks to temporary files and memory-mapped."""
    n = data.source.limit_rows(n)
    with tempfile.TemporaryFile() as points, tempfile.TemporaryFile() as targets:
        for start in range(0, n, CHUNK_ROWS):
            X, y = _generate_smooth_rows(min(CHUNK_ROWS, n - start), seed=1 + start)
            chunk = replace(data, X=X, y=y)
            chunk = binarize_targets(chunk) if classes else chunk
            chunk.X.tofile(points)
            chunk.y.tofile(targets)
        return replace(
            chunk,
            X=np.memmap(points, chunk.X.dtype, "r", shape=(n, chunk.X.shape[1])),
            y=np.memmap(targets, chunk.y.dtype, "r", shape=(n,)),
        )


def _generate_smooth_rows(n: int, seed: int) -> Samples:
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, 8), np.float32)
    a, b, c, d, e, f, g, h = X.T
    y = np.sin(a + b) + np.tanh(c) * np.cos(d) + np.sin(e * f / 2) + np.tanh(g - h) / 2
    return Samples(X, y + 0.1 * rng.standard_normal(n, np.float32))


def _standardize(values: np.ndarray, n: int) -> np.ndarray:
    values = values.astype(np.float64)
    mean = values[:n].mean(0)
    std = values[:n].std(0)
    return ((values - mean) / np.where(std > 0, std, 1)).astype(np.float32)


def _generate_synthetic_dataset(name: str, quick: bool) -> Samples:
    from sklearn.datasets import make_classification, make_friedman1

    n, d, class_count = SHAPES[name]
    n = QUICK_ROWS if quick else n
    if class_count:
        redundant_count = 2 if d > 3 else 0
        X, y = make_classification(
            n,
            d,
            n_informative=d - redundant_count,
            n_redundant=redundant_count,
            n_classes=class_count,
            flip_y=0.1,
            random_state=0,
        )
        return Samples(X, y)
    X, y = make_friedman1(n, max(d, 5), noise=1.0, random_state=0)
    return Samples(X[:, :d], y)
