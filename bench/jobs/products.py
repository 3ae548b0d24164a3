"""Products of a kernel matrix with a vector, K(X_test, X) @ y. The lengthscale is √d."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from bench import datasets, tiles
from bench.datasets import Data
from bench.harness import Job, Trial

# Each kernel as a function of r² = ‖x − z‖² / d, for NumPy or jax.numpy.
PROFILES: dict[str, Callable[[Any, Any], Any]] = {
    "gaussian": lambda xp, r2: xp.exp(-r2 / 2),
    "matern": lambda xp, r2: (1 + xp.sqrt(3 * r2)) * xp.exp(-xp.sqrt(3 * r2)),
    "quadratic": lambda xp, r2: 1 / (1 + r2 / 2),
}
TITLES = {"gaussian": "Gaussian", "matern": "Matérn 3/2"}
COMPOSITE_SCALES = {
    "gaussian": 1.0,
    "matern": 1.5,
    "quadratic": 2.0,
}  # Lengthscales, in units of √d.


def compute_lengthscale(data: Data) -> float:
    return math.sqrt(data.X.shape[1])


class Operands(NamedTuple):
    X: np.ndarray
    Z: np.ndarray
    V: np.ndarray


def get_operands(data: Data) -> Operands:
    return Operands(data.X_test, data.X, data.y)


def compute_relative_error(
    data: Data, scales: dict[str, float], product: Any, combine: Any = operator.add
) -> float:
    """The relative 2-norm error against float64, on a sample of rows."""
    rows = np.random.default_rng(0).permutation(len(data.X_test))[:64]
    X = data.X_test[rows].astype(np.float64)
    Z = data.X.astype(np.float64)
    r2 = ((X**2).sum(1)[:, None] + (Z**2).sum(1) - 2 * X @ Z.T) / X.shape[1]
    expected = reduce(combine, (PROFILES[k](np, r2 / s**2) for k, s in scales.items())) @ data.y
    difference = tiles.to_host_float64(product).ravel()[rows] - expected
    return float(np.linalg.norm(difference) / np.linalg.norm(expected))


def build_trial(data: Data, name: str, product: Callable[..., Any], *arguments: Any) -> Trial:
    return Trial(partial(product, *arguments), partial(compute_relative_error, data, {name: 1.0}))


def build_tiled_trial(data: Data, name: str, block: tiles.Block, *arrays: Any) -> Trial:
    """Tile the product for a library that only forms dense matrices, which would be slower."""
    return build_trial(
        data, name, tiles.autotune_tile(partial(tiles.multiply_tiled, block), *arrays), *arrays
    )


def build_our_kernel(data: Data, name: str, scale: float = 1.0) -> Any:
    from rkhs_jax.kernels import Gaussian, Matern, RationalQuadratic

    kernel_class = {"gaussian": Gaussian, "matern": Matern, "quadratic": RationalQuadratic}[name]
    return kernel_class(lengthscale=scale * compute_lengthscale(data))


def setup_matvec(data: Data, name: str, jit: bool) -> Trial:
    import jax

    import rkhs_jax as rk

    product = jax.jit(rk.matvec) if jit else rk.matvec
    operands = jax.block_until_ready(jax.device_put(get_operands(data)))
    return build_trial(data, name, product, build_our_kernel(data, name), *operands)


def setup_composite_matvec(data: Data, combine: Any) -> Trial:
    import jax

    import rkhs_jax as rk

    kernel = reduce(combine, (build_our_kernel(data, *part) for part in COMPOSITE_SCALES.items()))
    call = partial(jax.jit(rk.matvec), kernel, *jax.device_put(get_operands(data)))
    return Trial(call, partial(compute_relative_error, data, COMPOSITE_SCALES, combine=combine))


def setup_gradient(data: Data, argnums: tuple[int, ...]) -> Trial:
    import jax

    import rkhs_jax as rk

    def compute_weighted_sum(kernel: Any, X: Any, Z: Any, v: Any, weights: Any) -> Any:
        product = rk.matvec(kernel, X, Z, v)
        return (weights * product).sum(), product

    arrays = jax.device_put((*get_operands(data), data.y_test))
    value_and_gradient = jax.jit(jax.value_and_grad(compute_weighted_sum, argnums, has_aux=True))
    call, score = build_trial(
        data, "gaussian", value_and_gradient, build_our_kernel(data, "gaussian"), *arrays
    )
    return Trial(call, lambda output: score(output[0][1]))


def setup_sklearn(data: Data, name: str) -> Trial:
    import sklearn
    from sklearn.gaussian_process.kernels import Matern
    from sklearn.metrics.pairwise import rbf_kernel

    sklearn.set_config(assume_finite=True, skip_parameter_validation=True)
    gaussian = partial(rbf_kernel, gamma=0.5 / data.X.shape[1])
    block = gaussian if name == "gaussian" else Matern(compute_lengthscale(data), nu=1.5)
    return build_tiled_trial(data, name, block, *get_operands(data))


def setup_intelex(data: Data, name: str) -> Trial:
    from onedal.primitives import rbf_kernel

    block = partial(rbf_kernel, gamma=0.5 / data.X.shape[1])
    return build_tiled_trial(data, name, block, *get_operands(data))


def setup_himalaya(data: Data, name: str) -> Trial:
    from himalaya.backend import set_backend
    from himalaya.kernel_ridge import rbf_kernel

    set_backend("torch_cuda" if data.source.gpu else "torch")
    block = partial(rbf_kernel, gamma=0.5 / data.X.shape[1])
    return build_tiled_trial(data, name, block, *tiles.to_tensors(data, *get_operands(data)))


def setup_gpytorch(data: Data, name: str) -> Trial:
    kernel = tiles.build_gpytorch_kernel(data, name, compute_lengthscale(data))
    return build_tiled_trial(
        data, name, kernel.forward, *tiles.to_tensors(data, *get_operands(data))
    )


def setup_keops(data: Data, name: str) -> Trial:
    product = partial(tiles.multiply_keops, name, compute_lengthscale(data))
    X, Z, v = tiles.to_tensors(data, *get_operands(data))
    return build_trial(data, name, product, X, Z, v[:, None])


def setup_falkon(data: Data, name: str) -> Trial:
    from falkon import FalkonOptions, kernels

    kernel_class = (
        kernels.GaussianKernel if name == "gaussian" else partial(kernels.MaternKernel, nu=1.5)
    )
    kernel = kernel_class(
        sigma=compute_lengthscale(data), opt=FalkonOptions(use_cpu=not data.source.gpu)
    )
    X, Z, v = tiles.to_tensors(data, *get_operands(data))
    return build_trial(data, name, kernel.mmv, X, Z, v[:, None])


def setup_dense_vmap(data: Data, name: str) -> Trial:
    """Slow on a CPU, where it stores K. On a GPU it fits only if XLA fuses it into one pass."""
    import jax
    import jax.numpy as jnp

    def evaluate_kernel(x: jax.Array, z: jax.Array) -> jax.Array:
        return PROFILES[name](jnp, jnp.mean((x - z) ** 2))

    @jax.jit
    def multiply(X: jax.Array, Z: jax.Array, v: jax.Array) -> jax.Array:
        return jax.vmap(jax.vmap(evaluate_kernel, (None, 0)), (0, None))(X, Z) @ v

    return build_trial(data, name, multiply, *jax.device_put(get_operands(data)))


def setup_blocked_torch(data: Data, name: str) -> Trial:
    arrays = tiles.to_tensors(data, *get_operands(data))
    product = tiles.autotune_tile(
        partial(tiles.multiply_torch, name, compute_lengthscale(data)), *arrays
    )
    return build_trial(data, name, product, *arrays)


def create_product_job(name: str, title: str, d: int) -> Job:
    data = partial(datasets.generate_normal_points, d=d)
    return Job(
        f"matvec-{name}-d{d}", title, "Product's relative error", data, reports_pair_rate=True
    )


for name, title in TITLES.items():
    for d in (3, 10, 100):
        job = create_product_job(name, f"{title} K(X, Z)·v, lengthscale √d", d)
        job.register_ours("rk.matvec", name=name, jit=False)(setup_matvec)
        job.register_ours("rk.matvec under jit", name=name, jit=True)(setup_matvec)
        register_library = partial(job.register_peer, name=name, group="library")
        register_library("scikit-learn")(setup_sklearn)
        if name == "gaussian":
            register_library("scikit-learn-intelex")(setup_intelex)
            register_library("himalaya")(setup_himalaya)
        register_library("GPyTorch")(setup_gpytorch)
        register_library("KeOps")(setup_keops)
        register_library("Falkon")(setup_falkon)
        register_library("Whole-matrix vmap under jit")(setup_dense_vmap)
        job.register_peer("Hand-blocked PyTorch", name=name, group="hand-written loop")(
            setup_blocked_torch
        )

for d in (3, 10, 100):
    title = "Gradients of a weighted sum of K(X, Z)·v, and composite kernels, all under jit"
    job = create_product_job("costs", title, d)
    job.register_ours("Gaussian product", name="gaussian", jit=True)(setup_matvec)
    job.register_ours("Value and gradient in the lengthscale", argnums=(0,))(setup_gradient)
    job.register_ours("Value and gradient in the kernel, X, Z and v", argnums=(0, 1, 2, 3))(
        setup_gradient
    )
    job.register_ours("Gaussian + Matérn 3/2 + rational quadratic", combine=operator.add)(
        setup_composite_matvec
    )
    job.register_ours("Gaussian × Matérn 3/2 × rational quadratic", combine=operator.mul)(
        setup_composite_matvec
    )
