"""The estimators with no arguments, on raw data, beside a scaled and grid-searched SVR or SVC."""

from functools import partial
from typing import Any

import numpy as np

from bench import datasets
from bench.datasets import SHAPES, Data, Source
from bench.harness import Job, Trial

MAX_TRAINING_ROWS = 3000  # The grid search takes more than quadratic time in the rows.
MAX_HELD_OUT_ROWS = 10_000


def build_estimator_trial(data: Data, model: Any) -> Trial:
    def compute_error(predictions: np.ndarray) -> float:
        if data.y.dtype.kind == "i":
            return float(np.mean(predictions != data.y_test))
        return float(np.sqrt(np.mean((predictions - data.y_test) ** 2)) / data.y.std())

    return Trial(lambda: model.fit(data.X, data.y).predict(data.X_test), compute_error)


def setup_default_estimator(data: Data) -> Trial:
    from rkhs_jax.sklearn import KernelClassifier, KernelRegressor

    return build_estimator_trial(
        data, KernelClassifier() if data.y.dtype.kind == "i" else KernelRegressor()
    )


def setup_grid_search(data: Data) -> Trial:
    """Five-fold cross-validation on a 4 × 4 grid, using every core."""
    from sklearn.compose import TransformedTargetRegressor
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC, SVR

    is_classification = data.y.dtype.kind == "i"
    parameter_grid = {
        "C": [0.1, 1, 10, 100],
        "gamma": np.array([0.03, 0.2, 1, 5]) / data.X.shape[1],
    }
    model = make_pipeline(
        StandardScaler(),
        GridSearchCV(SVC() if is_classification else SVR(), parameter_grid, cv=5, n_jobs=-1),
    )
    scaled_model = TransformedTargetRegressor(model, transformer=StandardScaler())
    return build_estimator_trial(data, model if is_classification else scaled_model)


def load_raw_split(source: Source, name: str) -> Data:
    row_count = SHAPES[name].row_count
    train_count = min(MAX_TRAINING_ROWS, int(0.75 * row_count))
    sizes = (
        (0.75, None)
        if source.quick
        else (train_count, min(MAX_HELD_OUT_ROWS, row_count - train_count))
    )
    return datasets.load_split(source, name, *sizes, raw=True)


for name, shape in SHAPES.items():
    job = Job(
        f"estimator-{name}",
        "Select all hyperparameters, fit and predict",
        "Held-out error rate" if shape.class_count else "Held-out RMSE over y's standard deviation",
        partial(load_raw_split, name=name),
    )
    job.register_ours("KernelClassifier()" if shape.class_count else "KernelRegressor()")(
        setup_default_estimator
    )
    job.register_peer(f"GridSearchCV({'SVC' if shape.class_count else 'SVR'})")(setup_grid_search)
