"""Non-smooth losses: support vector machines and quantiles, each with an intercept."""

from functools import partial
from importlib import import_module
from itertools import product
from typing import Any

import numpy as np

from bench import datasets
from bench.datasets import Data
from bench.harness import Job, Trial
from bench.jobs.fits import build_nystroem_pipeline, compute_gamma, setup_fit


def compute_objective(
    data: Data, lengthscale: float, lam: float, Z: Any, w: Any, intercept: Any
) -> float:
    """The SVM objective in float64, from the centers Z and the weights w."""
    from sklearn.metrics.pairwise import rbf_kernel

    w = np.asarray(w, float)
    Z = np.asarray(Z, float)[w != 0]
    w = w[w != 0]

    def evaluate_function(X: np.ndarray) -> np.ndarray:
        parts = np.array_split(X.astype(float), len(X) // 500 + 1)
        return np.concatenate(
            [rbf_kernel(part, Z, gamma=compute_gamma(lengthscale)) @ w for part in parts]
        )

    f = evaluate_function(data.X) + float(intercept)
    is_classification = data.y.dtype.kind == "i"
    excess = 1 - (2 * data.y - 1) * f if is_classification else np.abs(f - data.y) - 0.1
    return np.maximum(excess, 0).sum() + lam * w @ evaluate_function(Z)


def setup_our_svm(data: Data, lengthscale: float, C: float) -> Trial:
    loss = "Hinge" if data.y.dtype.kind == "i" else "EpsilonInsensitive"
    call = setup_fit(data, lengthscale, loss, lam=0.5 / C, intercept=True).call
    score = partial(compute_objective, data, lengthscale, 0.5 / C)
    return Trial(
        call,
        lambda solution: score(
            solution.function.centers, solution.function.weights, solution.intercept
        ),
    )


def setup_peer_svm(data: Data, lengthscale: float, C: float, module: str) -> Trial:
    estimator_class = getattr(import_module(module), "SVC" if data.y.dtype.kind == "i" else "SVR")
    model = estimator_class(C=C, gamma=compute_gamma(lengthscale), cache_size=2000)
    score = partial(compute_objective, data, lengthscale, 0.5 / C)
    call = partial(model.fit, data.X, data.y)
    return Trial(
        call,
        lambda fitted: score(fitted.support_vectors_, fitted.dual_coef_[0], fitted.intercept_[0]),
    )


def compute_pinball_loss(data: Data, quantile: float, predictions: Any) -> float:
    from sklearn.metrics import mean_pinball_loss

    return mean_pinball_loss(data.y_test, np.asarray(predictions), alpha=quantile)


def setup_our_quantile(data: Data, quantile: float) -> Trial:
    import rkhs_jax as rk

    loss, lam = (
        (rk.losses.Absolute(), 0.2) if quantile == 0.5 else (rk.losses.Pinball(quantile), 0.1)
    )
    kernel = rk.kernels.Gaussian(2.0)
    call = partial(rk.fit, kernel, data.X, data.y, loss=loss, lam=lam, intercept=True)
    return Trial(
        call, lambda solution: compute_pinball_loss(data, quantile, solution.predict(data.X_test))
    )


def setup_peer_quantile(data: Data, quantile: float) -> Trial:
    """scikit-learn fits only the median with a kernel, so other quantiles use Nyström features."""
    from sklearn.linear_model import QuantileRegressor
    from sklearn.svm import SVR

    model = SVR(epsilon=0, C=2.5, gamma=compute_gamma(2.0), cache_size=2000)
    if quantile != 0.5:
        model = build_nystroem_pipeline(
            2.0, 100, QuantileRegressor(quantile=quantile, alpha=1e-5, solver="highs-ipm")
        )
    call = partial(model.fit, data.X, data.y)
    return Trial(
        call, lambda fitted: compute_pinball_loss(data, quantile, fitted.predict(data.X_test))
    )


for rows, quantile in product((1000, 15_000), (0.5, 0.9)):
    job = Job(
        f"quantile-{quantile}-{rows}",
        f"The quantile {quantile}, lengthscale 2",
        "Held-out pinball loss",
        partial(datasets.load_split, name="california_housing", train=rows),
    )
    job.register_ours("rk.fit", quantile=quantile)(setup_our_quantile)
    peer_label = "SVR" if quantile == 0.5 else "Nystroem(100) + QuantileRegressor"
    job.register_peer(peer_label, quantile=quantile)(setup_peer_quantile)

for name, rows, lengthscale, C in [
    ("magic", 1000, 2.5, 10),
    ("magic", 15_000, 2.5, 10),
    ("california_housing", 1000, 2.0, 3),
    ("california_housing", 15_000, 2.0, 3),
    ("elevators", 15_000, 6.0, 10),
    ("kin40k", 15_000, 1.7, 10),
]:
    job = Job(
        f"kinks-{name}-{rows}",
        f"Hinge, or ε-insensitive with ε = 0.1; lengthscale {lengthscale:g}, C = {C}",
        "Objective",
        partial(datasets.load_split, name=name, train=rows),
    )
    settings = {"lengthscale": lengthscale, "C": C}
    job.register_ours("rk.fit", **settings)(setup_our_svm)
    job.register_peer("scikit-learn", module="sklearn.svm", group="LIBSVM", **settings)(
        setup_peer_svm
    )
    job.register_peer("intelex", module="sklearnex.svm", group="Intel's", **settings)(
        setup_peer_svm
    )
