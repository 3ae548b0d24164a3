"""Fits with a Gaussian kernel that several jobs share. They start from NumPy arrays."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from bench import memory
from bench.datasets import Data
from bench.harness import Trial
from bench.tiles import to_host_float64


def compute_held_out_error(data: Data, predictions: Any) -> float:
    """The RMSE, or the error rate where `predictions` holds labels, logits or class scores."""
    predictions = to_host_float64(predictions)
    if data.y.dtype.kind != "i":
        return float(np.sqrt(np.mean((predictions.ravel() - data.y_test) ** 2)))
    if predictions.ndim == 2:
        predictions = predictions.argmax(1)
    elif data.y_test.max() == 1:
        predictions = predictions > 0
    return float(np.mean(predictions != data.y_test))


def compute_model_error(data: Data, model: Any) -> float:
    return compute_held_out_error(data, model.predict(data.X_test))


def compute_gamma(lengthscale: float) -> float:
    return 1 / (2 * lengthscale**2)


def setup_fit(data: Data, lengthscale: float, loss: str = "Squared", **options: Any) -> Trial:
    import rkhs_jax as rk

    kernel = rk.kernels.Gaussian(lengthscale=lengthscale)
    call = partial(rk.fit, kernel, data.X, data.y, loss=getattr(rk.losses, loss)(), **options)
    return Trial(call, partial(compute_model_error, data))


def setup_estimator(data: Data, model: Any, dtype: str = "float32") -> Trial:
    X, y = (array.astype(dtype, copy=False) for array in (data.X, data.y))
    return Trial(partial(model.fit, X, y), partial(compute_model_error, data))


def setup_kernel_ridge(data: Data, lengthscale: float, lam: float, dtype: str = "float32") -> Trial:
    from sklearn.kernel_ridge import KernelRidge

    memory.require_host_memory(3.3 * np.dtype(dtype).itemsize * len(data.X) ** 2)
    return setup_estimator(
        data, KernelRidge(alpha=lam, kernel="rbf", gamma=compute_gamma(lengthscale)), dtype
    )


def import_linear_model(name: str, intelex: bool) -> Callable[..., Any]:
    return getattr(import_module(f"{'sklearnex' if intelex else 'sklearn'}.linear_model"), name)


def build_nystroem_pipeline(lengthscale: float, center_count: int, model: Any) -> Any:
    from sklearn.kernel_approximation import Nystroem
    from sklearn.pipeline import make_pipeline

    features = Nystroem(gamma=compute_gamma(lengthscale), n_components=center_count, random_state=0)
    return make_pipeline(features, model)


def setup_nystroem_ridge(
    data: Data, lengthscale: float, lam: float, center_count: int, dtype: str, intelex: bool = False
) -> Trial:
    ridge = import_linear_model("Ridge", intelex)(alpha=lam, copy_X=False)
    return setup_estimator(data, build_nystroem_pipeline(lengthscale, center_count, ridge), dtype)
