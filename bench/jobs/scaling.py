"""Gaussian fits to generated data, from a hundred rows to ten million. Only the fit is timed."""

from collections.abc import Callable
from functools import partial
from typing import Any

from bench import datasets
from bench.datasets import Data
from bench.harness import Job, Trial
from bench.jobs.exact import setup_torch_cholesky
from bench.jobs.fits import setup_fit, setup_kernel_ridge, setup_nystroem_ridge

SETTINGS = {"lengthscale": 1.7, "lam": 0.1}
TITLE = "lengthscale 1.7, λ = 0.1"
MIXED_METRIC = "Held-out RMSE or error rate"


def setup_logistic(data: Data) -> Trial:
    return setup_fit(datasets.binarize_targets(data), loss="Logistic", **SETTINGS)


def setup_memmap_fit(data: Data, n: int, loss: str) -> Trial:
    memmap_data = datasets.generate_memmap_data(data, n, classes=loss == "Logistic")
    return setup_fit(memmap_data, loss=loss, centers=500, **SETTINGS)


def setup_with_row_count(data: Data, n: int, setup: Callable[..., Trial], **options: Any) -> Trial:
    return setup(datasets.resize_training_set(data, n), **SETTINGS, **options)


for n in (100, 1000):
    metric = MIXED_METRIC if n == 1000 else "Held-out RMSE"
    job = Job(
        f"small-{n}",
        f"Eager ridge fit, {TITLE}",
        metric,
        partial(datasets.generate_smooth_data, n=n),
    )
    job.register_ours("rk.fit", **SETTINGS)(setup_fit)
    if n == 1000:
        job.register_ours("rk.fit, logistic", group="classifier")(setup_logistic)
    for dtype in ("float32", "float64"):
        job.register_peer(f"KernelRidge, {dtype}", dtype=dtype, **SETTINGS)(setup_kernel_ridge)

title = f"Fits on 500 centers from a float32 `np.memmap`, {TITLE}"
job = Job("stream", title, MIXED_METRIC, datasets.generate_smooth_data, memory_mapped=True)
for name, loss in {"ridge": "Squared", "logistic": "Logistic"}.items():
    for n in (1_000_000, 3_000_000, 10_000_000):
        job.register_ours(f"rk.fit, {name}, n = {n:,}", n=n, loss=loss)(setup_memmap_fit)

job = Job(
    "scaling",
    f"Ridge fits of growing size, {TITLE}",
    "Held-out RMSE",
    datasets.generate_smooth_data,
)
EXACT_ROW_COUNTS = (1000, 2000, 4000, 8000, 16_000)
CENTERS_ROW_COUNTS = (10_000, 30_000, 100_000, 300_000, 1_000_000)
for register, name, method, sizes, setup in [
    (job.register_ours, "rk.fit", "exact", (*EXACT_ROW_COUNTS, 32_000, 64_000), setup_fit),
    (job.register_peer, "KernelRidge", "exact", EXACT_ROW_COUNTS, setup_kernel_ridge),
    (job.register_peer, "PyTorch Cholesky", "exact", EXACT_ROW_COUNTS, setup_torch_cholesky),
    (
        job.register_ours,
        "rk.fit",
        "500 centers",
        CENTERS_ROW_COUNTS,
        partial(setup_fit, centers=500, intercept=True),
    ),
    (
        job.register_peer,
        "Nystroem + Ridge",
        "500 centers",
        CENTERS_ROW_COUNTS,
        partial(setup_nystroem_ridge, center_count=500, dtype="float32"),
    ),
]:
    for n in sizes:  # `plot.draw_scaling_plot` reads these labels.
        register(f"{name}, {method}, n = {n:,}", group=f"peer at {n:,}", n=n, setup=setup)(
            setup_with_row_count
        )
