"""Smoothing splines beside SciPy's: the fit, and its values at held-out points."""

from functools import partial
from typing import Any

import numpy as np

from bench.datasets import Data, Samples, Source
from bench.harness import Job, Trial
from bench.jobs.fits import compute_held_out_error


def generate_sinusoid_data(source: Source, n: int, d: int) -> Data:
    """In one dimension, x is sorted and has no close pairs, as SciPy needs."""
    rng = np.random.default_rng(0)

    def generate_rows(n: int) -> Samples:
        X = rng.uniform(0, 1, (n, d))
        X = 10 * ((np.arange(n) + X[:, 0] / 2) / n if d == 1 else X)
        columns = X.reshape(n, d)
        signal = np.sin(columns[:, 0]) * np.cos(columns[:, 1:].sum(1) / 2)
        return Samples(X, signal + 0.3 * rng.standard_normal(n))

    n = source.limit_rows(n)
    held_out_count = min(n, 1000)
    description = (
        f"a sinusoid with noise of 0.3, {n:,} rows and {held_out_count:,} held out, d = {d}"
    )
    return Data(source, description, *generate_rows(n), *generate_rows(held_out_count))


def setup_our_spline(data: Data, lam: float | None) -> Trial:
    import rkhs_jax as rk

    def fit_and_predict() -> Any:
        return rk.smoothing_spline(data.X, data.y, lam).predict(data.X_test)

    return Trial(fit_and_predict, partial(compute_held_out_error, data))


def setup_scipy_cubic(data: Data, lam: float | None) -> Trial:
    from scipy.interpolate import make_smoothing_spline

    def fit_and_predict() -> Any:
        return make_smoothing_spline(data.X, data.y, lam=lam)(data.X_test)

    return Trial(fit_and_predict, partial(compute_held_out_error, data))


def setup_scipy_thin_plate(data: Data, lam: float) -> Trial:
    from scipy.interpolate import RBFInterpolator

    def fit_and_predict() -> Any:
        return RBFInterpolator(data.X, data.y, smoothing=lam)(data.X_test)

    return Trial(fit_and_predict, partial(compute_held_out_error, data))


for name, d, lam, sizes in [
    ("cubic", 1, 0.1, (100, 1000, 100_000)),
    ("gcv", 1, None, (100, 1000, 10_000)),
    ("thin-plate", 2, 10.0, (100, 2000, 10_000)),
]:
    for n in sizes:
        kind = "Cubic" if d == 1 else "Thin-plate"
        title = f"{kind} spline, {f'λ = {lam:g}' if lam else 'λ by GCV'}, fit and predict"
        job = Job(
            f"spline-{name}-{n}", title, "Held-out RMSE", partial(generate_sinusoid_data, n=n, d=d)
        )
        job.register_ours("rk.smoothing_spline", lam=lam)(setup_our_spline)
        if d == 1:
            job.register_peer("make_smoothing_spline", lam=lam)(setup_scipy_cubic)
        else:
            job.register_peer("RBFInterpolator", lam=lam)(setup_scipy_thin_plate)

title = "Cubic spline, λ by GCV, fit and predict"
job = Job(
    "spline-gcv-100000", title, "Held-out RMSE", partial(generate_sinusoid_data, n=100_000, d=1)
)
job.register_ours("rk.smoothing_spline", lam=None)(setup_our_spline)
