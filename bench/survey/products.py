"""`gram`, `diag` and `matvec`, by kernel and by shape. A size is the number of columns of K."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise

import rkhs_jax as rk
from bench.survey.cases import MODES, Trial, generate_points, generate_targets, register_case

kernels = rk.kernels


def compute_rbf_gram(X, Z):
    return pairwise.rbf_kernel(X, Z, 0.5 / X.shape[1])


def evaluate_cauchy(scale, x, z):
    return 1 / (1 + jnp.sum((x - z) ** 2) / scale)


def compute_gaussian_block(scale, X, Z):
    return jnp.exp((X @ Z.T - (X * X).sum(1)[:, None] / 2 - (Z * Z).sum(1) / 2) / scale)


def generate_layer_weights(d):
    return generate_points(d, 8) / np.float32(np.sqrt(d))


def to_coordinates(X):
    return np.tanh(X) * np.float32([90, 180])


# From d to the kernel, its FLOPs for each pair, and a peer's Gram function.
KERNELS = {
    "gaussian": lambda d: (kernels.Gaussian(d**0.5), 2 * d + 20, compute_rbf_gram),
    "narrow gaussian": lambda d: (kernels.Gaussian(0.1 * d**0.5), 2 * d + 20, compute_rbf_gram),
    "lengthscales": lambda d: (kernels.Gaussian(np.full(d, 0.1 * d**0.5)), 2 * d + 20, None),
    "matern 1/2": lambda d: (
        kernels.Matern(d**0.5, nu=0.5),
        3 * d + 30,
        lambda X, Z: np.exp(-pairwise.euclidean_distances(X, Z)),
    ),
    "matern 3/2": lambda d: (kernels.Matern(d**0.5), 2 * d + 33, None),
    "matern 3.2": lambda d: (kernels.Matern(d**0.5, nu=3.2), 2 * d + 80, None),
    "rational": lambda d: (kernels.RationalQuadratic(d**0.5), 2 * d + 42, None),
    "laplacian": lambda d: (kernels.Laplacian(d), 3 * d + 20, pairwise.laplacian_kernel),
    "periodic": lambda d: (kernels.Periodic(d**0.5, 3.0), 4 * d + 20, None),
    "spectral": lambda d: (kernels.SpectralMixture(1, d**0.5, [0.1, 0.2]), 2 * (7 * d + 20), None),
    "polynomial": lambda d: (kernels.Polynomial(3), 2 * d + 3, pairwise.polynomial_kernel),
    "linear": lambda d: (kernels.Linear(), 2 * d, pairwise.linear_kernel),
    "cosine": lambda d: (kernels.Cosine(), 2 * d, pairwise.cosine_similarity),
    "chi squared": lambda d: (kernels.ChiSquared(1 / d), 8 * d + 20, pairwise.chi2_kernel),
    "categorical": lambda d: (kernels.Categorical(), d, lambda X, Z: (X == Z.T).astype("f4")),
    "precomputed": lambda d: (
        kernels.Precomputed(PRECOMPUTED_GRAM),
        1,
        lambda i, j: PRECOMPUTED_GRAM[i[:, 0]][:, j[:, 0]],
    ),
    "geographic": lambda d: (kernels.Geographic(), 60, None),
    "cubic": lambda d: (kernels.CubicSpline(), 14, None),
    "thin plate": lambda d: (kernels.ThinPlate(), 40, None),
    "sum": lambda d: (
        kernels.Gaussian(d**0.5) + 0.1 * kernels.Linear() + 1.0,
        2 * d + 24,
        compute_rbf_gram,
    ),
    "product": lambda d: (
        kernels.Gaussian(d**0.5) * kernels.Periodic(d**0.5, 3.0),
        6 * d + 40,
        None,
    ),
    "normalized": lambda d: (kernels.Normalized(kernels.Polynomial(3)), 2 * d + 5, None),
    "function": lambda d: (
        partial(evaluate_cauchy, d),
        3 * d + 6,
        lambda X, Z: 1 / (1 + cdist(X, Z, "sqeuclidean")),
    ),
    "custom": lambda d: (kernels.Custom(evaluate_cauchy, float(d)), 3 * d + 6, None),
    "blocks": lambda d: (
        kernels.Custom(compute_gaussian_block, float(d), blocks=True),
        2 * d + 24,
        compute_rbf_gram,
    ),
    "warped": lambda d: (
        kernels.Warped(kernels.Gaussian(), lambda W, x: jnp.tanh(x @ W), generate_layer_weights(d)),
        36,
        None,
    ),
}
PRECOMPUTED_GRAM = np.minimum.outer(*[np.arange(2000, dtype=np.float32)] * 2)
INPUT_TRANSFORMS = {
    "chi squared": np.abs,
    "categorical": lambda X: (4 * X).astype(np.int32),
    "precomputed": lambda X: (1e5 * X).astype(np.int32) % len(PRECOMPUTED_GRAM),
    "geographic": to_coordinates,
}
FEATURE_MAPS = {"linear": lambda X: X, "cosine": lambda X: X / np.linalg.norm(X, axis=1)[:, None]}


class Problem(NamedTuple):
    kernel: rk.kernels.Kernel
    X: np.ndarray
    Z: np.ndarray
    flops_per_pair: int
    peer: Callable[[np.ndarray, np.ndarray], np.ndarray] | None


def build_problem(name, d, n, m):
    kernel, flops, peer = KERNELS[name](d)
    X, Z = map(
        INPUT_TRANSFORMS.get(name, np.asarray), (generate_points(n, d), generate_points(m, d, 1))
    )
    return Problem(rk.kernels.base.as_kernel(kernel), X, Z, flops, peer)


def register_gram(name, d, sizes=(100, 1000, 3000)):
    @register_case(f"gram {name} d={d}", *sizes)
    def build_gram_trial(n):
        kernel, X, Z, flops, peer = build_problem(name, d, n, n)
        # Without a peer, use a lower bound: filling a new matrix.
        peer = partial(peer, X, Z) if peer else partial(np.ones, (n, n), np.float32)
        return Trial(rk.gram, (kernel, X, Z), peer, n * n * flops, ("eager",))


def build_tiled_peer(peer, X, Z, V):
    """Where scikit-learn lacks the kernel, its Gaussian is the peer."""
    tile_rows = max(2**19 // len(Z), 256)
    return lambda: [
        (peer or compute_rbf_gram)(X[i : i + tile_rows], Z) @ V for i in range(0, len(X), tile_rows)
    ]


def register_matvec(
    name, d, columns=1, rows=None, sizes=(200, 2000, 6000), label="", modes=MODES[:1]
):
    @register_case(f"matvec {name} d={d} c={columns}{label}", *sizes)
    def build_matvec_trial(m):
        n = rows or m
        kernel, X, Z, flops, peer = build_problem(name, d, n, m)
        V = generate_targets(generate_points(m, 2), columns)
        if feature_map := FEATURE_MAPS.get(name):
            arguments = kernel, X, Z, V
            return Trial(
                rk.matvec, arguments, lambda: feature_map(X) @ (feature_map(Z).T @ V), 0, modes
            )

        flops = n * m * (flops + 2 * columns)
        if label == " symmetric":
            return Trial(
                lambda k, Z, V: rk.matvec(k, Z, Z, V),
                (kernel, Z, V),
                build_tiled_peer(peer, Z, Z, V),
                flops / 2,
                modes,
            )
        return Trial(rk.matvec, (kernel, X, Z, V), build_tiled_peer(peer, X, Z, V), flops, modes)


def register_matvec_gradient(name, d, columns=1):
    """`grad` is in the kernel, both sets of points and the weights."""

    @register_case(f"matvec in everything {name} d={d} c={columns}", 200, 2000, 6000)
    def build_gradient_trial(n):
        kernel, X, Z, flops, peer = build_problem(name, d, n, n)
        arguments = kernel, X, Z, generate_targets(generate_points(n, 2), columns)
        flops = n * n * (flops + 2 * columns)
        peer = build_tiled_peer(peer, *arguments[1:])
        return Trial(lambda operands: rk.matvec(*operands), (arguments,), peer, flops, ("grad",))


def register_diag(name, d):
    @register_case(f"diag {name} d={d}", 100, 10_000, 100_000)
    def build_diag_trial(n):
        problem = build_problem(name, d, n, 1)
        X = problem.X
        return Trial(
            rk.diag, (problem.kernel, X), partial(np.einsum, "ij,ij->i", X, X), 0, ("eager",)
        )


FIXED_DIMENSIONS = {
    "categorical": 1,
    "precomputed": 1,
    "cubic": 1,
    "geographic": 2,
    "thin plate": 2,
}
for name in KERNELS:
    uses_all_modes = name in ("gaussian", "lengthscales", "product", "custom", "warped")
    register_matvec(
        name, FIXED_DIMENSIONS.get(name, 10), modes=MODES if uses_all_modes else MODES[:1]
    )
for name in ("gaussian", "narrow gaussian", "matern 1/2", "laplacian", "function", "linear"):
    register_matvec(name, 1000, sizes=(100, 600, 2000))
for name in ("gaussian", "narrow gaussian", "matern 1/2", "blocks"):
    register_matvec(name, 100)
register_matvec("gaussian", 1)
register_matvec("function", 3)
register_matvec("gaussian", 10, 10, modes=MODES)
register_matvec("gaussian", 10, 100)
register_matvec("gaussian", 100, label=" symmetric")
register_matvec("gaussian", 10, rows=10, sizes=(10_000, 100_000, 1_000_000), label=" 10 rows")
register_matvec("gaussian", 100, rows=10, sizes=(1000, 10_000, 100_000), label=" 10 rows")
register_matvec("gaussian", 10, rows=1_000_000, sizes=(1, 10, 100), label=" 1e6 rows")
for name in ("gaussian", "narrow gaussian", "laplacian", "function"):
    register_matvec_gradient(name, 10)
register_matvec_gradient("gaussian", 10, 10)
register_matvec_gradient("matern 1/2", 40)
for name in ("gaussian", "linear", "sum", "function", "blocks", "categorical", "precomputed"):
    register_gram(name, FIXED_DIMENSIONS.get(name, 10))
register_gram("gaussian", 1000, (100, 600, 2000))
for name in ("gaussian", "polynomial", "function"):
    register_diag(name, 100)
