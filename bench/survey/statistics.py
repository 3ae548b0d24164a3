"""Embeddings, tests, kernel PCA and compression, beside dense float32 NumPy and scikit-learn."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn.decomposition import KernelPCA
from sklearn.metrics.pairwise import rbf_kernel

import rkhs_jax as rk
from bench.survey.cases import Trial, generate_points, generate_targets, register_case

PERMUTATIONS = 199


class Problem(NamedTuple):
    kernel: rk.kernels.Kernel
    X: np.ndarray
    Y: np.ndarray
    compute_peer_gram: Callable[..., np.ndarray]


def build_problem(n, d):
    compute_gram = partial(rbf_kernel, gamma=1 / d)
    return Problem(
        rk.kernels.Gaussian(np.sqrt(d / 2)),
        generate_points(n, d),
        generate_points(n, d, 1),
        compute_gram,
    )


def center_gram(K):
    means = K.mean(0)
    return K - means - (means - means.mean())[:, None]


def register_statistics(d):
    @register_case(f"mmd d={d}", 200, 1000, 5000)
    def build_mmd_trial(n):
        k, X, Y, compute_gram = build_problem(n, d)
        return Trial(
            rk.mmd,
            (k, X, Y),
            lambda: compute_gram(X).sum() + compute_gram(Y).sum() - compute_gram(X, Y).sum(),
        )

    @register_case(f"hsic d={d}", 200, 1000, 5000)
    def build_hsic_trial(n):
        k, X, Y, compute_gram = build_problem(n, d)
        return Trial(
            rk.hsic, (k, k, X, Y), lambda: np.vdot(center_gram(compute_gram(X)), compute_gram(Y))
        )


register_statistics(5)
register_statistics(300)


@register_case("mean_embedding and its values", 200, 1000, 5000)
def build_embedding_trial(n):
    k, X, Y, compute_gram = build_problem(n, 5)
    return Trial(
        lambda k, X, Y: rk.mean_embedding(k, X)(Y), (k, X, Y), lambda: compute_gram(Y, X).mean(1)
    )


@register_case("mmd_test", 100, 500, 3000)
def build_mmd_test_trial(n):
    k, X, Y, compute_gram = build_problem(n, 5)
    rng = np.random.default_rng(0)

    def run_peer():
        signs = rng.permuted(np.tile(np.float32([1, -1]), (PERMUTATIONS, n)), axis=1)
        return np.einsum("ij,ij->i", signs @ compute_gram(np.vstack([X, Y])), signs)

    return Trial(
        partial(rk.mmd_test, permutations=PERMUTATIONS), (k, X, Y), run_peer, 0, ("eager",)
    )


@register_case("hsic_test", 100, 300, 1000)
def build_hsic_test_trial(n):
    k, X, Y, compute_gram = build_problem(n, 5)
    rng = np.random.default_rng(0)

    def run_peer():
        K = center_gram(compute_gram(X))
        L = compute_gram(Y)
        return [np.vdot(K, L[p][:, p]) for p in map(rng.permutation, [n] * PERMUTATIONS)]

    test = partial(rk.hsic_test, permutations=PERMUTATIONS)
    return Trial(test, (k, k, X, Y), run_peer, 0, ("eager",))


def register_pca(d, component_count, modes=("eager",)):
    @register_case(f"kernel_pca d={d} c={component_count}", 200, 1000, 5000)
    def build_pca_trial(n):
        k, X, _, _ = build_problem(n, d)
        solver = (
            "dense" if n < 10 * component_count else "arpack"
        )  # "randomized" is far less accurate.
        peer = KernelPCA(component_count, kernel="rbf", gamma=1 / d, eigen_solver=solver)

        def compute_squared_weights(k, X):
            return (
                rk.kernel_pca(k, X, components=component_count).function.weights ** 2
            )  # Their sum is 0.

        return Trial(compute_squared_weights, (k, X), lambda: peer.fit(X), 0, modes)


register_pca(10, 2, ("eager", "jit", "grad"))
register_pca(10, 10)
register_pca(10, 50)
register_pca(300, 10)


@register_case("KernelPCA.transform", 1, 1000, 10_000)
def build_transform_trial(n):
    k, X, _, _ = build_problem(2000, 10)
    X_test = generate_points(n, 10, 1)
    peer = KernelPCA(10, kernel="rbf", gamma=0.1, eigen_solver="arpack")
    fitted = rk.kernel_pca(k, X, components=10)
    return Trial(
        lambda X, pca: pca.transform(X), (X_test, fitted), partial(peer.fit(X).transform, X_test)
    )


def register_compression(outputs):
    @register_case(f"compress to a tenth c={outputs}", 200, 1000, 5000)
    def build_compression_trial(n):
        k, X, _, compute_gram = build_problem(n, 5)
        peer_center_count = n // 5
        W = generate_targets(X, outputs)

        def run_peer():
            """Least squares on uniform centers, where twice as many still give a larger error."""
            K = compute_gram(X.astype(float))
            values = K @ W
            return np.vdot(W, values) - np.vdot(
                np.linalg.solve(
                    K[:peer_center_count, :peer_center_count], values[:peer_center_count]
                ),
                values[:peer_center_count],
            )

        def compute_error(k, X, W):
            return rk.compress(rk.Function(k, X, W), centers=n // 10).error

        return Trial(compute_error, (k, X, W), run_peer)


register_compression(1)
register_compression(20)
