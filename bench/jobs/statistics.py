"""MMD, HSIC, their permutation tests, kernel PCA and compression, with a Gaussian kernel.

The peers hold dense float32 matrices, as their users would. References are in float64.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bench import datasets
from bench.datasets import Data
from bench.harness import Job, Trial

LENGTHSCALE = 2.0
GAMMA = 0.5 / LENGTHSCALE**2
VALUE_METRIC = "Relative error"
STATISTIC_METRIC = "Relative error of the statistic"


def build_kernel() -> Any:
    import rkhs_jax as rk

    return rk.kernels.Gaussian(LENGTHSCALE)


def compute_sklearn_gram(X: Any, Z: Any, dtype: Any = None) -> np.ndarray:
    from sklearn.metrics.pairwise import rbf_kernel

    return rbf_kernel(np.asarray(X, dtype), np.asarray(Z, dtype), gamma=GAMMA)


def compute_torch_gram(X: Any, Z: Any) -> Any:
    import torch

    squares = (X * X).sum(1, keepdim=True) + (Z * Z).sum(1)
    return torch.addmm(-GAMMA * squares, X, Z.T, alpha=2 * GAMMA).exp_()


def center_gram(K: Any) -> Any:
    means = K.mean(0)
    return K - means - (means - means.mean())[:, None]


def compute_dense_mmd(gram: Callable[..., Any], X: Any, Y: Any) -> Any:
    within = ((gram(Z, Z).sum() - len(Z)) / (len(Z) * (len(Z) - 1)) for Z in (X, Y))
    return sum(within) - 2 * gram(X, Y).mean()


def compute_dense_hsic(gram: Callable[..., Any], X: Any, Y: Any) -> Any:
    return (center_gram(gram(X, X)) * gram(Y, Y)).mean()


DENSE_STATISTICS = {"mmd": compute_dense_mmd, "hsic": compute_dense_hsic}


def compute_statistic_error(name: str, data: Data, value: Any) -> float:
    expected = DENSE_STATISTICS[name](
        partial(compute_sklearn_gram, dtype=float), data.X, data.X_test
    )
    return abs(float(value) / expected - 1)


def setup_our_statistic(data: Data, name: str, gradient: bool = False) -> Trial:
    import jax

    import rkhs_jax as rk

    statistic = (
        partial(rk.mmd, build_kernel())
        if name == "mmd"
        else partial(rk.hsic, build_kernel(), build_kernel())
    )
    if gradient:
        step = jax.jit(jax.value_and_grad(statistic))
        return Trial(
            partial(step, data.X, data.X_test),
            lambda output: compute_statistic_error(name, data, output[0]),
        )
    return Trial(
        partial(statistic, data.X, data.X_test), partial(compute_statistic_error, name, data)
    )


def setup_sklearn_statistic(data: Data, name: str) -> Trial:
    return Trial(
        partial(DENSE_STATISTICS[name], compute_sklearn_gram, data.X, data.X_test),
        partial(compute_statistic_error, name, data),
    )


def setup_torch_statistic(data: Data, name: str, gradient: bool = False) -> Trial:
    import torch

    X = torch.tensor(data.X, requires_grad=gradient)
    Y = torch.tensor(data.X_test)

    def call() -> Any:
        value = DENSE_STATISTICS[name](compute_torch_gram, X, Y)
        if gradient:
            torch.autograd.grad(value, X)
        return value.detach()

    return Trial(call, partial(compute_statistic_error, name, data))


def setup_our_test(data: Data, name: str, permutation_count: int) -> Trial:
    import rkhs_jax as rk

    test = rk.mmd_test if name == "mmd" else partial(rk.hsic_test, build_kernel())
    call = partial(test, build_kernel(), data.X, data.X_test, permutations=permutation_count)
    return Trial(call, lambda result: compute_statistic_error(name, data, result.statistic))


def setup_torch_test(data: Data, name: str, permutation_count: int) -> Trial:
    """The statistic on the unpermuted data, and then on each permutation."""
    import torch

    X = torch.tensor(data.X)
    Y = torch.tensor(data.X_test)
    n = len(data.X)

    def sample_permutations(size: int) -> list[Any]:
        return [torch.arange(size), *(torch.randperm(size) for _ in range(permutation_count))]

    def compute_mmd_statistics() -> Any:
        Z = torch.cat([X, Y])
        K = compute_torch_gram(Z, Z).fill_diagonal_(0)
        A = (torch.stack(sample_permutations(len(Z))) < n).float()
        m = len(Y)
        sums = K.sum(1)
        xx = (A @ K * A).sum(1)
        xy = A @ sums - xx
        yy = sums.sum() - xx - 2 * xy
        return xx / (n * (n - 1)) + yy / (m * (m - 1)) - 2 * xy / (n * m)

    def compute_hsic_statistics() -> Any:
        K = center_gram(compute_torch_gram(X, X))
        L = compute_torch_gram(Y, Y)
        # tr(K P L Pᵀ), with two gathers of whole rows, which are faster than one of entries.
        return torch.stack([(K[p.argsort()] * L[p].T).mean() for p in sample_permutations(n)])

    return Trial(
        {"mmd": compute_mmd_statistics, "hsic": compute_hsic_statistics}[name],
        lambda values: compute_statistic_error(name, data, values[0]),
    )


def compute_component_error(data: Data, scores: Any) -> float:
    """The largest error of a column of scores, up to sign, against ARPACK in float64."""
    from sklearn.decomposition import KernelPCA

    scores = np.asarray(scores)
    model = KernelPCA(scores.shape[1], kernel="rbf", gamma=GAMMA, eigen_solver="arpack")
    expected = model.fit_transform(data.X.astype(float))
    errors = scores * np.sign(np.sum(scores * expected, 0)) - expected
    return np.max(np.linalg.norm(errors, axis=0) / np.linalg.norm(expected, axis=0))


def setup_our_pca(data: Data, component_count: int) -> Trial:
    import rkhs_jax as rk

    call = partial(rk.kernel_pca, build_kernel(), data.X, components=component_count)
    return Trial(call, lambda pca: compute_component_error(data, pca.transform(data.X)))


def setup_sklearn_pca(data: Data, component_count: int, solver: str) -> Trial:
    from sklearn.decomposition import KernelPCA

    model = KernelPCA(
        component_count, kernel="rbf", gamma=GAMMA, eigen_solver=solver, random_state=0
    )
    return Trial(
        partial(model.fit, data.X),
        lambda model: compute_component_error(data, model.transform(data.X)),
    )


def compute_relative_distance(data: Data, centers: Any, weights: Any) -> float:
    """The RKHS distance from the function with weights y on X, relative to that function's norm."""
    Z = np.vstack([data.X, centers])
    w = np.concatenate([data.y, -np.asarray(weights, float)])
    K = compute_sklearn_gram(Z, Z, float)
    n = len(data.X)
    return np.sqrt(w @ K @ w / (w[:n] @ K[:n, :n] @ w[:n]))


def setup_our_compression(data: Data, center_count: int) -> Trial:
    import rkhs_jax as rk

    call = partial(rk.compress, rk.Function(build_kernel(), data.X, data.y), centers=center_count)
    return Trial(
        call,
        lambda compressed: compute_relative_distance(
            data, compressed.function.centers, compressed.function.weights
        ),
    )


class Projection(NamedTuple):
    centers: np.ndarray
    weights: np.ndarray
    squared_error: float


def setup_uniform_compression(data: Data, center_count: int) -> Trial:
    """The projection on the first centers, which are in random order, and its error."""
    from scipy import linalg

    def call() -> Any:
        Z = data.X[:center_count]
        values = compute_sklearn_gram(Z, data.X, float) @ data.y
        weights = linalg.solve(compute_sklearn_gram(Z, Z, float), values, assume_a="pos")
        return Projection(
            Z, weights, data.y @ compute_sklearn_gram(data.X, data.X) @ data.y - weights @ values
        )

    return Trial(
        call,
        lambda projection: compute_relative_distance(data, projection.centers, projection.weights),
    )


def create_job(n: int, name: str, title: str, metric: str, **options: Any) -> Job:
    load_data = partial(datasets.load_split, name="kin40k", train=n, test=n)
    return Job(f"{name}-{n}", f"{title}, lengthscale {LENGTHSCALE:g}", metric, load_data, **options)


for name in DENSE_STATISTICS:
    for n in (200, 10_000):
        job = create_job(
            n, name, f"{name.upper()} of the training and the held-out rows", VALUE_METRIC
        )
        job.register_ours(f"rk.{name}", name=name, group="value")(setup_our_statistic)
        job.register_peer("scikit-learn and NumPy", name=name, group="value")(
            setup_sklearn_statistic
        )
        job.register_peer("PyTorch", name=name, group="value")(setup_torch_statistic)
        gradient_settings = {"name": name, "gradient": True, "group": "gradient"}
        job.register_ours(f"rk.{name}, with its gradient, under jit", **gradient_settings)(
            setup_our_statistic
        )
        job.register_peer("PyTorch, with its gradient", **gradient_settings)(setup_torch_statistic)

for name, n, count in [
    ("mmd", 200, 999),
    ("mmd", 5000, 999),
    ("hsic", 200, 999),
    ("hsic", 3000, 99),
]:
    job = create_job(n, f"permutations-{name}", f"A test on {count} permutations", STATISTIC_METRIC)
    job.register_ours(f"rk.{name}_test", name=name, permutation_count=count)(setup_our_test)
    job.register_peer("PyTorch", name=name, permutation_count=count)(setup_torch_test)

for n, counts in {200: (2,), 1000: (2, 10), 10_000: (2, 10, 50)}.items():
    job = create_job(n, "pca", "Kernel PCA", "Largest relative error of a component")
    for count in counts:
        settings = {"component_count": count, "group": f"solver for {count} components"}
        job.register_ours(f"rk.kernel_pca, {count} components", **settings)(setup_our_pca)
        # On the largest input the dense solver takes many seconds whatever the count, so runs once.
        for solver in ("arpack", "randomized", "dense")[: 3 if n <= 1000 or count == 50 else 2]:
            job.register_peer(f"KernelPCA({count}), {solver}", solver=solver, **settings)(
                setup_sklearn_pca
            )

for n, count in {500: 50, 10_000: 300}.items():
    title = "Compressing the function whose weights are the targets"
    job = create_job(n, "compress", title, "Relative distance in norm", compare_at_equal_error=True)
    job.register_ours(f"rk.compress, {count} centers", center_count=count)(setup_our_compression)
    for size in (count, 2 * count, 4 * count):
        job.register_peer(f"scikit-learn and SciPy, {size} uniform centers", center_count=size)(
            setup_uniform_compression
        )
