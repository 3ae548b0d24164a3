"""The products and fits of `--gpu`. Its training steps are in `training.py`.

A product is K(X, Z) @ V with X = `data.X_test`, Z = `data.X`, V = `data.y` and lengthscale √d.
A gradient is that of sum(W * K V), with W = `data.y_test`. No peer uses TF32.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bench import datasets, tiles
from bench.datasets import Data, Source
from bench.harness import NOTES, Job, Trial
from bench.jobs import exact, fits, products

POINT_COUNT = 131_072
SAMPLE_ROWS = 64  # Errors are measured on this many rows, spread evenly over the output.
PRODUCT_TIMEOUT_SECONDS = 30.0
JAX_BLOCK_ROWS = 4096
JAX_MAX_FUSED_FEATURES = 32  # Above this d, XLA stores K even if the features are unrolled.


class Gradient(NamedTuple):
    lengthscale: Any
    X: Any
    Z: Any
    V: Any


def get_sample_rows(data: Data) -> np.ndarray:
    return np.linspace(0, len(data.X) - 1, SAMPLE_ROWS).astype(int)


def compute_reference_gram(name: str, X: np.ndarray, Z: np.ndarray) -> np.ndarray:
    X = X.astype(np.float64)
    Z = Z.astype(np.float64)
    r2 = np.einsum("ij,ij->i", X, X)[:, None] + np.einsum("ij,ij->i", Z, Z) - 2 * X @ Z.T
    return products.PROFILES[name](np, r2 / X.shape[1])


def load_product_data(source: Source, name: str, d: int, column_count: int) -> Data:
    data = datasets.generate_normal_points(source, d, POINT_COUNT, column_count)
    K = compute_reference_gram(name, data.X_test[get_sample_rows(data)], data.X)
    return replace(data, expected={"product": K @ data.y})


def load_gradient_data(source: Source, d: int, column_count: int) -> Data:
    data = datasets.generate_normal_points(source, d, POINT_COUNT, column_count)
    rows = get_sample_rows(data)
    X, Z, V, W = (A.reshape(len(A), -1).astype(np.float64) for A in get_gradient_operands(data))
    K_rows = compute_reference_gram("gaussian", X[rows], Z)
    K_columns = compute_reference_gram("gaussian", Z[rows], X)
    row_terms = K_rows * (W[rows] @ V.T) / d
    column_terms = K_columns * (V[rows] @ W.T) / d
    expected = {
        "X": row_terms @ Z - row_terms.sum(1)[:, None] * X[rows],
        "Z": column_terms @ X - column_terms.sum(1)[:, None] * Z[rows],
        "V": K_columns @ W,
    }
    return replace(data, expected=expected)


def get_gradient_operands(data: Data) -> list[np.ndarray]:
    return [*products.get_operands(data), data.y_test]


def compute_sample_error(data: Data, key: str, output: Any) -> float:
    """The relative 2-norm error of the sampled rows of `output` against `data.expected[key]`."""
    expected = data.expected[key].ravel()
    actual = tiles.to_host_float64(output)[get_sample_rows(data)].ravel()
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def compute_gradient_error(data: Data, gradient: Gradient) -> float:
    """The largest relative error of the four parts.

    A reference for the lengthscale would take every pair. But K is invariant under a common
    scaling of the lengthscale, X and Z, which determines that part from the other two.
    """
    errors = [compute_sample_error(data, key, getattr(gradient, key)) for key in data.expected]
    along_X = np.sum(data.X_test * tiles.to_host_float64(gradient.X))
    along_Z = np.sum(data.X * tiles.to_host_float64(gradient.Z))
    expected = -(along_X + along_Z) / products.compute_lengthscale(data)
    return float(np.max([*errors, abs(float(gradient.lengthscale) / expected - 1)]))


def setup_our_product(data: Data, name: str) -> Trial:
    call = products.setup_matvec(data, name, jit=True).call
    return Trial(call, partial(compute_sample_error, data, "product"))


def setup_torch_product(data: Data, name: str) -> Trial:
    call = products.setup_blocked_torch(data, name).call
    return Trial(call, partial(compute_sample_error, data, "product"))


def setup_keops_product(data: Data, name: str) -> Trial:
    X, Z, V = tiles.to_tensors(data, *products.get_operands(data))
    lengthscale = products.compute_lengthscale(data)
    call = partial(tiles.multiply_keops, name, lengthscale, X, Z, V.reshape(len(V), -1))
    return Trial(call, partial(compute_sample_error, data, "product"))


def compute_unrolled_distances(X: Any, Z: Any) -> Any:
    """Squared distances by elementwise operations only, which XLA fuses with their consumer."""
    return sum((x[:, None] - z) ** 2 for x, z in zip(X.T, Z.T, strict=True))


def setup_jax_product(data: Data, name: str, precision: str | None) -> Trial:
    """Blocks of rows, with distances from a matrix product at `precision`, or unrolled if None."""
    import jax
    import jax.numpy as jnp

    @jax.jit
    def multiply(X: jax.Array, Z: jax.Array, V: jax.Array) -> jax.Array:
        d = X.shape[1]
        Z_norms = jnp.sum(Z * Z, 1)

        def multiply_block(block: jax.Array) -> jax.Array:
            if precision is None:
                r2 = compute_unrolled_distances(block, Z)
            else:
                inner = jnp.matmul(block, Z.T, precision=precision)
                r2 = jnp.maximum(jnp.sum(block * block, 1)[:, None] + Z_norms - 2 * inner, 0)
            K = products.PROFILES[name](jnp, r2 / d)
            # XLA fuses the sum with K, whereas `K @ V` stores K.
            return jnp.sum(K * V, 1) if V.ndim == 1 else jnp.matmul(K, V, precision=precision)

        blocks = X.reshape(-1, math.gcd(len(X), JAX_BLOCK_ROWS), d)
        return jax.lax.map(multiply_block, blocks).reshape(len(X), *V.shape[1:])

    operands = jax.block_until_ready(jax.device_put(products.get_operands(data)))
    return Trial(partial(multiply, *operands), partial(compute_sample_error, data, "product"))


def setup_our_gradient(data: Data) -> Trial:
    import jax

    import rkhs_jax as rk

    def compute_weighted_sum(lengthscale: Any, X: Any, Z: Any, V: Any, W: Any) -> jax.Array:
        return (W * rk.matvec(rk.kernels.Gaussian(lengthscale), X, Z, V)).sum()

    lengthscale = np.float32(products.compute_lengthscale(data))
    operands = jax.block_until_ready(jax.device_put([lengthscale, *get_gradient_operands(data)]))
    call = partial(jax.jit(jax.value_and_grad(compute_weighted_sum, (0, 1, 2, 3))), *operands)
    return Trial(call, lambda output: compute_gradient_error(data, Gradient(*output[1])))


def setup_keops_gradient(data: Data) -> Trial:
    import torch

    lengthscale = np.array(products.compute_lengthscale(data), np.float32)
    matrices = (A.reshape(len(A), -1) for A in get_gradient_operands(data))
    *inputs, W = tiles.to_tensors(data, lengthscale, *matrices)
    inputs = [tensor.requires_grad_() for tensor in inputs]

    def compute_gradient() -> Gradient:
        weighted_sum = (W * tiles.multiply_keops("gaussian", *inputs)).sum()
        return Gradient(*torch.autograd.grad(weighted_sum, inputs))

    return Trial(compute_gradient, partial(compute_gradient_error, data))


def setup_our_fit(data: Data, **options: Any) -> Trial:
    trial = fits.setup_fit(data, **options)

    def score(solution: Any) -> float:
        NOTES.append(f"steps: {int(solution.steps)}")
        return trial.score(solution)

    return Trial(trial.call, score)


def setup_jax_cholesky(data: Data, lengthscale: float, lam: float) -> Trial:
    import jax
    import jax.numpy as jnp

    @jax.jit
    def solve(X: jax.Array, y: jax.Array) -> jax.Array:
        K = jnp.exp(-fits.compute_gamma(lengthscale) * compute_unrolled_distances(X, X))
        L = jax.lax.linalg.cholesky(K + lam * jnp.eye(len(X)), symmetrize_input=False)
        return jax.scipy.linalg.cho_solve((L, True), y)

    @jax.jit
    def predict(X_test: jax.Array, X: jax.Array, weights: jax.Array) -> jax.Array:
        K = jnp.exp(-fits.compute_gamma(lengthscale) * compute_unrolled_distances(X_test, X))
        return jnp.sum(K * weights, 1)

    def score(weights: jax.Array) -> float:
        return fits.compute_held_out_error(data, predict(data.X_test, data.X, weights))

    return Trial(partial(solve, data.X, data.y), score)


def load_binary_data(source: Source, n: int) -> Data:
    data = datasets.binarize_targets(datasets.generate_smooth_data(source, n))
    return replace(data, description=f"the signs of {data.description}")


def format_shape(d: int, column_count: int) -> str:
    return f"d{d}" if column_count == 1 else f"d{d}-c{column_count}"


create_job = partial(Job, suites=("gpu",))
create_product_job = partial(
    create_job, reports_pair_rate=True, timeout_seconds=PRODUCT_TIMEOUT_SECONDS
)

for name, d, column_count in [
    *(("gaussian", d, 1) for d in (3, 8, 16, 32, 100, 784)),
    ("gaussian", 8, 16),
    ("gaussian", 100, 16),
    ("gaussian", 8, 64),
    ("matern", 8, 1),
]:
    job = create_product_job(
        f"product-{name}-{format_shape(d, column_count)}",
        f"{products.TITLES[name]} K(X, Z)·V, lengthscale √d, columns of V: {column_count}",
        "Product's relative error",
        partial(load_product_data, name=name, d=d, column_count=column_count),
    )
    job.register_ours("rk.matvec under jit", name=name)(setup_our_product)
    job.register_peer("KeOps", library="keops", name=name)(setup_keops_product)
    job.register_peer("Blocked PyTorch", library="torch", name=name)(setup_torch_product)
    register_jax = partial(job.register_peer, library="jax", name=name)
    if column_count == 1 and d <= JAX_MAX_FUSED_FEATURES:
        register_jax("Hand-written JAX, fused", precision=None)(setup_jax_product)
    if column_count > 1 or d >= JAX_MAX_FUSED_FEATURES:
        register_jax("Hand-written JAX, blocked", precision="highest")(setup_jax_product)
    if column_count == 1 and d >= 100:  # Six products on tensor cores give float32 accuracy.
        label = "Hand-written JAX, blocked, 6 × bfloat16"
        register_jax(label, precision="BF16_BF16_F32_X6")(setup_jax_product)

for d, column_count in [(8, 1), (100, 1), (8, 16)]:
    job = create_product_job(
        f"product-gradient-{format_shape(d, column_count)}",
        "Value and gradient of sum(W * K(X, Z)·V) in the lengthscale, X, Z and V; "
        f"Gaussian, columns of V: {column_count}",
        "Gradient's largest relative error",
        partial(load_gradient_data, d=d, column_count=column_count),
        forward_job=f"product-gaussian-{format_shape(d, column_count)}",
    )
    job.register_ours("rk.matvec under jit and grad")(setup_our_gradient)
    if d == 8:
        job.register_peer("KeOps autograd", library="keops")(setup_keops_gradient)

job = create_job(
    "fit-exact-kin40k",
    "Exact Gaussian ridge fit, lengthscale 1.7, λ = 0.004",
    "Held-out RMSE",
    partial(datasets.load_split, name="kin40k", train=36_000),
)
settings = {"lengthscale": 1.7, "lam": 4e-3}
job.register_ours("rk.fit", **settings)(setup_our_fit)
job.register_peer("Hand-written JAX, Cholesky", library="jax", **settings)(setup_jax_cholesky)
job.register_peer("GPyTorch, conjugate gradients", library="torch", rank=500, tol=3e-3, **settings)(
    exact.setup_gpytorch_cg
)

settings = {"lengthscale": 1.7, "lam": 0.1}
SETTINGS_TITLE = "lengthscale 1.7, λ = 0.1"
for n in (200_000, 1_000_000):
    job = create_job(
        f"fit-exact-{n}",
        f"Exact Gaussian ridge fit, {SETTINGS_TITLE}",
        "Held-out RMSE",
        partial(datasets.generate_smooth_data, n=n),
        single_call=n == 1_000_000,
    )
    job.register_ours("rk.fit", **settings)(setup_our_fit)
    if not job.single_call:
        job.register_peer(
            "GPyTorch with KeOps", library="keops", rank=2000, tol=5e-3, keops=True, **settings
        )(exact.setup_gpytorch_cg)

job = create_job(
    "fit-logistic",
    f"Exact Gaussian logistic fit, {SETTINGS_TITLE}",
    "Held-out error rate",
    partial(load_binary_data, n=50_000),
)
job.register_ours("rk.fit", loss="Logistic", **settings)(setup_our_fit)

job = create_job(
    "fit-centers",
    f"Gaussian ridge fit on 2,000 centers, {SETTINGS_TITLE}",
    "Held-out RMSE",
    partial(datasets.generate_smooth_data, n=1_000_000),
)


@job.register_ours("rk.fit", **settings)
def setup_fit_on_centers(data: Data, **options: Any) -> Trial:
    return setup_our_fit(data, centers=min(2000, len(data.X) // 4), **options)
