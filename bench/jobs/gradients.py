"""Gradients through a fit and of the marginal likelihood, and many small fits under `vmap`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bench import datasets
from bench.datasets import Data, Samples
from bench.harness import Job, Trial
from bench.jobs.fits import compute_gamma
from bench.tiles import to_tensors


def setup_validation_loss(
    data: Data, gradient: bool, lengthscale: float, lam: float, **options: Any
) -> Trial:
    import jax

    import rkhs_jax as rk

    def compute_validation_loss(
        log_parameters: Any, X: Any, y: Any, X_test: Any, y_test: Any
    ) -> Any:
        scale, penalty = jax.numpy.exp(log_parameters)
        solution = rk.fit(rk.kernels.Matern(scale), X, y, lam=penalty, loss=loss, **options)
        return loss(solution.predict(X_test), y_test).mean()

    loss = rk.losses.Logistic() if data.y.dtype.kind == "i" else rk.losses.Squared()
    call = jax.jit(
        jax.value_and_grad(compute_validation_loss) if gradient else compute_validation_loss
    )
    arguments = np.log([lengthscale, lam]), data.X, data.y, data.X_test, data.y_test
    return Trial(
        partial(call, *arguments),
        lambda output: output[0] + 0 * output[1].sum() if gradient else output,
    )


for method, name, rows, fit_options in [
    ("dense", "kin40k", 2000, {}),
    ("matrix-free", "kin40k", 12_000, {}),
    ("centers", "magic", 15_000, {"centers": 500}),
]:
    job = Job(
        f"gradient-{method}",
        "A jitted fit and validation loss, Matérn 3/2, lengthscale 3, λ = 0.1",
        "Validation loss",
        partial(datasets.load_split, name=name, train=rows, test=rows // 4),
    )
    settings = {"lengthscale": 3.0, "lam": 0.1, **fit_options}
    job.register_ours("value", gradient=False, **settings)(setup_validation_loss)
    job.register_ours("value and gradient", gradient=True, **settings)(setup_validation_loss)


job = Job(
    "likelihood",
    "Exact marginal likelihood and gradient, Gaussian with amplitude and 8 lengthscales, λ = 0.05",
    "Gradient's relative error",
    partial(datasets.load_split, name="kin40k", train=4096, test=100),
)
# The amplitude, the lengthscales and λ.
LOG_PARAMETERS = np.log([1.0, *np.linspace(1.5, 3, 8), 0.05])


def compute_gradient_error(data: Data, gradient: Any) -> float:
    """The relative error against ½ tr((A⁻¹ − aaᵀ) Ȧ) in float64."""
    X = data.X / np.exp(LOG_PARAMETERS[1:-1])
    squared_differences = [(column[:, None] - column) ** 2 for column in X.T]
    K = np.exp(LOG_PARAMETERS[0] - sum(squared_differences) / 2)
    noise = np.exp(LOG_PARAMETERS[-1])
    inverse = np.linalg.inv(K + noise * np.eye(len(K)))
    G = inverse - np.outer(inverse @ data.y, inverse @ data.y)
    expected = (
        np.array(
            [
                np.sum(G * K),
                *(np.sum(G * K * solution) for solution in squared_differences),
                noise * np.trace(G),
            ]
        )
        / 2
    )
    return float(np.linalg.norm(np.asarray(gradient) - expected) / np.linalg.norm(expected))


def build_jax_likelihood_trial(data: Data, compute_likelihood: Any, jit: bool = True) -> Trial:
    import jax

    call = jax.value_and_grad(
        lambda log_parameters, X, y: compute_likelihood(jax.numpy.exp(log_parameters), X, y)
    )
    call_likelihood = partial(jax.jit(call) if jit else call, LOG_PARAMETERS, data.X, data.y)
    return Trial(call_likelihood, lambda output: compute_gradient_error(data, output[1]))


@job.register_ours("rk.criteria.marginal_likelihood, eager", jit=False)
@job.register_ours("rk.criteria.marginal_likelihood", jit=True)
def setup_our_likelihood(data: Data, jit: bool) -> Trial:
    import rkhs_jax as rk

    def compute_likelihood(parameters: Any, X: Any, y: Any) -> Any:
        return rk.criteria.marginal_likelihood(
            parameters[0] * rk.kernels.Gaussian(parameters[1:-1]), X, y, lam=parameters[-1]
        )

    return build_jax_likelihood_trial(data, compute_likelihood, jit)


@job.register_peer("tinygp")
def setup_tinygp_likelihood(data: Data) -> Trial:
    import tinygp

    def compute_likelihood(parameters: Any, X: Any, y: Any) -> Any:
        kernel = parameters[0] * tinygp.kernels.ExpSquared()
        return -tinygp.GaussianProcess(
            kernel, X / parameters[1:-1], diag=parameters[-1]
        ).log_probability(y)

    return build_jax_likelihood_trial(data, compute_likelihood)


class GPyTorchModel(NamedTuple):
    model: Any
    compute_loss: Callable[[], Any]


def build_gpytorch_model(data: Data, kernel: Any) -> GPyTorchModel:
    """An exact GP with an amplitude, and its loss: the negative log likelihood per row."""
    import gpytorch

    X, y = to_tensors(data, data.X, data.y)

    class ExactProcess(gpytorch.models.ExactGP):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__(X, y, gpytorch.likelihoods.GaussianLikelihood())
            self.kernel = gpytorch.kernels.ScaleKernel(kernel)

        def forward(self, x: Any) -> Any:
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))

    model = ExactProcess().to(X.device)
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    return GPyTorchModel(model, lambda: -objective(model(X), y))


@job.register_peer("GPyTorch, Cholesky")
def setup_gpytorch_likelihood(data: Data) -> Trial:
    import gpytorch
    import torch

    model, compute_loss = build_gpytorch_model(data, gpytorch.kernels.RBFKernel(ard_num_dims=8))
    (parameters,) = to_tensors(data, np.exp(LOG_PARAMETERS).astype(np.float32))
    model.kernel.outputscale = parameters[0]
    model.likelihood.noise = parameters[-1]
    model.kernel.base_kernel.lengthscale = parameters[1:-1]
    raw_parameters = (
        model.kernel.raw_outputscale,
        model.kernel.base_kernel.raw_lengthscale,
        model.likelihood.raw_noise,
    )

    def call_likelihood() -> Any:
        with gpytorch.settings.max_cholesky_size(10**9):
            return torch.autograd.grad(len(data.X) * compute_loss(), raw_parameters)

    def score(gradients: Any) -> float:  # From softplus coordinates to logarithms.
        parts = [
            (g / r.sigmoid()).detach().ravel()
            for g, r in zip(gradients, raw_parameters, strict=True)
        ]
        return compute_gradient_error(data, (torch.cat(parts) * parameters).cpu().numpy())

    return Trial(call_likelihood, score)


@job.register_peer("scikit-learn")
def setup_sklearn_likelihood(data: Data) -> Trial:
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    kernel = 1.0 * kernels.RBF(np.ones(8)) + kernels.WhiteKernel()
    model = GaussianProcessRegressor(kernel, optimizer=None).fit(data.X, data.y)
    call_likelihood = partial(
        model.log_marginal_likelihood, LOG_PARAMETERS, eval_gradient=True, clone_kernel=False
    )
    return Trial(call_likelihood, lambda output: compute_gradient_error(data, -output[1]))


job = Job(
    "many-small",
    "Ridge fits of 64 rows each, Gaussian, lengthscale 2, λ = 0.1",
    "Training RMSE of the first fit",
    partial(datasets.load_split, name="nyc_flights", train=64_000, test=1000),
)


def split_into_tasks(data: Data) -> Samples:
    task_count = len(data.X) // 64
    X = data.X[: 64 * task_count].reshape(task_count, 64, -1)
    return Samples(X, data.y[: 64 * task_count].reshape(task_count, 64))


@job.register_ours("jit(vmap(rk.fit))")
def setup_vmapped_fits(data: Data) -> Trial:
    import jax

    import rkhs_jax as rk

    X, y = split_into_tasks(data)
    call = jax.jit(jax.vmap(partial(rk.fit, rk.kernels.Gaussian(2.0), lam=0.1)))
    return Trial(
        partial(call, X, y),
        lambda solution: np.std(jax.tree.map(lambda a: a[0], solution).predict(X[0]) - y[0]),
    )


@job.register_peer("A loop of KernelRidge")
def setup_sklearn_loop(data: Data) -> Trial:
    from sklearn.kernel_ridge import KernelRidge

    X, y = split_into_tasks(data)

    def fit_tasks() -> Any:
        return [
            KernelRidge(0.1, kernel="rbf", gamma=compute_gamma(2)).fit(*task)
            for task in zip(X, y, strict=True)
        ]

    return Trial(fit_tasks, lambda models: np.std(models[0].predict(X[0]) - y[0]))
