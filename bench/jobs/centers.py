"""Ridge fits on centers. The fit is timed; prediction is not."""

from functools import partial

from bench import datasets
from bench.datasets import Data
from bench.harness import Job, Trial
from bench.jobs.fits import compute_held_out_error, setup_fit, setup_nystroem_ridge


def setup_falkon_ridge(data: Data, lengthscale: float, lam: float, center_count: int) -> Trial:
    """Falkon has no intercept, but the targets are centered. Its `penalty` is for the mean loss."""
    import falkon
    import torch

    kernel = falkon.kernels.GaussianKernel(lengthscale)
    options = falkon.FalkonOptions(use_cpu=not data.source.gpu)
    model = falkon.Falkon(
        kernel, penalty=lam / len(data.X), M=center_count, seed=0, options=options
    )
    X, y, X_test = map(torch.from_numpy, (data.X, data.y[:, None], data.X_test))
    return Trial(
        partial(model.fit, X, y), lambda _: compute_held_out_error(data, model.predict(X_test))
    )


job = Job(
    "centers-nyc_flights",
    "Ridge fit on centers with an intercept, lengthscale 4, λ = 0.03",
    "Held-out RMSE",
    partial(datasets.load_split, name="nyc_flights", train=0.9),
    compare_at_equal_error=True,
)
settings = {"lengthscale": 4.0, "lam": 0.03}
for center_count in (500, 800):
    job.register_ours(
        f"rk.fit, {center_count} centers", centers=center_count, intercept=True, **settings
    )(setup_fit)
job.register_ours('rk.fit, centers="auto"', centers="auto", intercept=True, **settings)(setup_fit)
for center_count in (500, 750, 1000, 1250):
    for dtype in ("float32", "float64"):  # These peers lose accuracy in float32.
        for ridge, intelex in {"Ridge": False, "intelex Ridge": True}.items():
            label = f"Nystroem({center_count}) + {ridge}, {dtype}"
            job.register_peer(
                label, center_count=center_count, dtype=dtype, intelex=intelex, **settings
            )(setup_nystroem_ridge)
for center_count in (500, 1000, 2000):
    job.register_peer(f"Falkon, {center_count} centers", center_count=center_count, **settings)(
        setup_falkon_ridge
    )
