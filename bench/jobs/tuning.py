"""Tuning a kernel and λ from default starting values, the final fit and prediction included."""

from functools import partial
from typing import Any

import numpy as np

from bench import datasets
from bench.datasets import Data
from bench.harness import Job, Trial
from bench.jobs.fits import compute_held_out_error
from bench.jobs.gradients import build_gpytorch_model
from bench.tiles import to_tensors


def setup_tune(data: Data, kernel: str) -> Trial:
    import rkhs_jax as rk

    loss = rk.losses.Logistic() if data.y.dtype.kind == "i" else rk.losses.Squared()

    def tune_and_predict() -> Any:
        tuned = rk.tune(getattr(rk.kernels, kernel)(), data.X, data.y, loss=loss, intercept=True)
        return tuned.solution.predict(data.X_test)

    return Trial(tune_and_predict, partial(compute_held_out_error, data))


def setup_gpytorch_adam(data: Data) -> Trial:
    """With its default conjugate gradients, which are six times faster here than its Cholesky."""
    import gpytorch
    import torch

    def tune_and_predict() -> Any:
        model, compute_loss = build_gpytorch_model(data, gpytorch.kernels.MaternKernel(1.5))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        for _ in range(50):
            optimizer.zero_grad()
            compute_loss().backward()
            optimizer.step()
        with torch.no_grad(), gpytorch.settings.skip_posterior_variances():
            return model.eval()(*to_tensors(data, data.X_test)).mean

    return Trial(tune_and_predict, partial(compute_held_out_error, data))


def setup_grid_search(data: Data) -> Trial:
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    grid = {"C": np.logspace(-1, 3, 5), "gamma": np.logspace(-2, 1, 5) / data.X.shape[1]}
    search = GridSearchCV(SVC(cache_size=1000), grid, cv=5, n_jobs=-1)
    return Trial(
        lambda: search.fit(data.X, data.y).predict(data.X_test),
        partial(compute_held_out_error, data),
    )


job = Job(
    "tune-squared",
    "Tune Matérn 3/2 and λ for the squared loss, fit and predict",
    "Held-out RMSE",
    partial(datasets.load_split, name="kin40k", train=5000, test=5000),
)
job.register_ours("rk.tune", kernel="Matern")(setup_tune)
job.register_peer("GPyTorch, 50 Adam steps")(setup_gpytorch_adam)

job = Job(
    "tune-logistic",
    "Tune a Gaussian kernel and λ for classification, fit and predict",
    "Held-out error rate",
    partial(datasets.load_split, name="magic", train=5000),
)
job.register_ours("rk.tune", kernel="Gaussian")(setup_tune)
job.register_peer("SVC, 5 folds on a 5 × 5 grid")(setup_grid_search)

# The RMSE of exact Gaussian processes in G. Pleiss's thesis, on other random splits.
for name, published_rmse in {
    "kin40k": 0.099,
    "protein": 0.536,
    "pol": 0.151,
    "elevators": 0.394,
}.items():
    job = Job(
        f"published-{name}",
        f"Tune Matérn 3/2 and λ, fit and predict; the published RMSE is {published_rmse}",
        "Held-out RMSE",
        partial(datasets.load_split, name=name, train=0.64, test=0.2),
    )
    job.register_ours("rk.tune", kernel="Matern")(setup_tune)


def setup_ridge_path(data: Data, method: str, **options: Any) -> Trial:
    import rkhs_jax as rk

    problem = (rk.kernels.Gaussian(2.0), data.X, data.y)
    lams = np.logspace(1, -4, 50)

    def run_single_fit() -> Any:
        return rk.fit(*problem, lam=lams[-1], **options).predict(data.X_test)

    def run_ridge_path() -> Any:
        return rk.ridge_path(*problem, lams=lams, **options).predict(data.X_test)[:, -1]

    return Trial(
        {"fit": run_single_fit, "path": run_ridge_path}[method],
        partial(compute_held_out_error, data),
    )


for name, rows, options in [("dense", 2000, {}), ("centers", 30_000, {"centers": 500})]:
    job = Job(
        f"path-{name}",
        "Ridge fits and three criteria for 50 values of λ, beside one fit; Gaussian, lengthscale 2",
        "Held-out RMSE at λ = 0.0001",
        partial(datasets.load_split, name="kin40k", train=rows, test=1000),
    )
    job.register_ours("rk.fit", method="fit", **options)(setup_ridge_path)
    job.register_ours("rk.ridge_path", method="path", **options)(setup_ridge_path)
