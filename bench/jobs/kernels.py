"""More kernels beside scikit-learn, SciPy or NumPy: a small Gram matrix, and a large product."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bench import tiles
from bench.datasets import Data, Source
from bench.harness import Job, Trial

SMALL_ROW_COUNT = 500
LARGE_ROW_COUNT = 8192
MIXTURE = np.array([[1, 0.5, 0.25, 0.1], [4, 2, 1, 0.5], [0, 0.25, 1, 2]], np.float32)


@dataclass(frozen=True)
class KernelCase:
    title: str
    sample_points: Callable[[np.random.Generator, int], np.ndarray]
    build_kernel: Callable[[Any, int], Any]  # From `rk.kernels` and n to the kernel.
    peer_label: str
    build_peer_block: Callable[[int], tiles.Block]  # From n to the peer's Gram function.
    row_count: int = LARGE_ROW_COUNT


def build_normal_sampler(d: int) -> Any:
    return lambda rng, n: rng.standard_normal((n, d), np.float32)


def build_histogram_sampler(d: int) -> Any:
    return lambda rng, n: rng.dirichlet(np.ones(d), n).astype(np.float32)


def sample_coordinates(rng: np.random.Generator, n: int) -> np.ndarray:
    return rng.uniform([-90, -180], [90, 180], (n, 2)).astype(np.float32)


def build_brownian_gram(n: int) -> np.ndarray:
    times = np.linspace(0, 1, n, dtype=np.float32)
    return np.minimum.outer(times, times)


def get_sklearn_kernel(name: str, **settings: Any) -> tiles.Block:
    import sklearn.metrics.pairwise

    sklearn.set_config(assume_finite=True, skip_parameter_validation=True)
    return partial(getattr(sklearn.metrics.pairwise, name), **settings)


def build_sklearn_matern(nu: float) -> tiles.Block:
    from sklearn.gaussian_process.kernels import Matern

    return Matern(2.0, nu=nu)


def compute_spectral_mixture(X: np.ndarray, Z: np.ndarray) -> np.ndarray:
    tau = X - Z.T
    return sum(
        a * np.exp(-0.5 * (tau / s) ** 2) * np.cos(2 * np.pi * f * tau) for a, s, f in MIXTURE.T
    )


def build_chordal_gaussian(n: int) -> tiles.Block:
    """Several times faster than `haversine_distances`."""
    gaussian = get_sklearn_kernel("rbf_kernel", gamma=0.5 * (6371 / 1000) ** 2)

    def to_unit_sphere(coordinates: np.ndarray) -> np.ndarray:
        lat, lon = np.radians(coordinates).T
        return np.c_[np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)]

    return lambda X, Z: gaussian(to_unit_sphere(X), to_unit_sphere(Z))


def build_precomputed_lookup(n: int) -> tiles.Block:
    K = build_brownian_gram(n)
    return lambda rows, columns: K.take(rows, 0).take(columns, 1)


def build_combined_kernel(n: int) -> tiles.Block:
    gaussian = get_sklearn_kernel("rbf_kernel", gamma=0.5)
    cosine = get_sklearn_kernel("cosine_similarity")
    return lambda X, Z: gaussian(X[:, :3], Z[:, :3]) + cosine(X, Z) ** 2 + 2


def build_block_polynomial(kernels: Any, n: int) -> Any:
    return kernels.Custom(lambda offset, X, Z: (X @ Z.T + offset) ** 2, 1.0, blocks=True)


CASES = {
    **{
        f"matern{nu}": KernelCase(
            f"Matérn of ν = {nu}, d = 3",
            build_normal_sampler(3),
            lambda k, n, nu=nu: k.Matern(2.0, nu=nu),
            "scikit-learn",
            lambda n, nu=nu: build_sklearn_matern(nu),
            row_count=LARGE_ROW_COUNT // 2,
        )
        for nu in (1.2, 3.5)
    },
    **{
        f"laplacian{d}": KernelCase(
            f"Laplacian, d = {d}",
            build_normal_sampler(d),
            lambda k, n, d=d: k.Laplacian(d),
            "scikit-learn",
            lambda n, d=d: get_sklearn_kernel("laplacian_kernel", gamma=1 / d),
        )
        for d in (10, 100)
    },
    "chi2": KernelCase(
        "χ², d = 32",
        build_histogram_sampler(32),
        lambda k, n: k.ChiSquared(),
        "scikit-learn",
        lambda n: get_sklearn_kernel("chi2_kernel"),
        row_count=LARGE_ROW_COUNT // 2,
    ),
    "cosine": KernelCase(
        "Cosine, d = 100",
        build_normal_sampler(100),
        lambda k, n: k.Cosine(),
        "scikit-learn",
        lambda n: get_sklearn_kernel("cosine_similarity"),
    ),
    "spectral": KernelCase(
        "Spectral mixture of 4 components, d = 1",
        build_normal_sampler(1),
        lambda k, n: k.SpectralMixture(*MIXTURE),
        "NumPy",
        lambda n: compute_spectral_mixture,
    ),
    "geographic": KernelCase(
        "Geographic",
        sample_coordinates,
        lambda k, n: k.Geographic(1000.0),
        "scikit-learn",
        build_chordal_gaussian,
    ),
    "categorical": KernelCase(
        "Categorical of 20 codes",
        lambda rng, n: rng.integers(0, 20, n, np.int32),
        lambda k, n: k.Categorical(),
        "NumPy",
        lambda n: lambda x, z: (x[:, None] == z).astype(np.float32),
    ),
    "precomputed": KernelCase(
        "Precomputed, on shuffled indices",
        lambda rng, n: rng.permutation(n),
        lambda k, n: k.Precomputed(build_brownian_gram(n)),
        "NumPy",
        build_precomputed_lookup,
    ),
    "combined": KernelCase(
        "OnColumns(Gaussian) + Normalized(Linear)² + 2, d = 10",
        build_normal_sampler(10),
        lambda k, n: k.OnColumns(k.Gaussian(), range(3)) + k.Normalized(k.Linear()) ** 2 + 2.0,
        "scikit-learn",
        build_combined_kernel,
    ),
    "blocks": KernelCase(
        "Custom on blocks, (x·z + 1)², d = 100",
        build_normal_sampler(100),
        build_block_polynomial,
        "scikit-learn",
        lambda n: get_sklearn_kernel("polynomial_kernel", degree=2, gamma=1),
    ),
}


def generate_data(source: Source, name: str, n: int) -> Data:
    n = source.limit_rows(n)
    rng = np.random.default_rng(0)
    X, Z = (CASES[name].sample_points(rng, n) for _ in range(2))
    v = rng.standard_normal(n, np.float32)
    return Data(source, f"two sets of {n:,} generated points", X, v, Z, v)


def compute_relative_error(data: Data, name: str, result: Any) -> float:
    """The 2-norm error of the first 64 rows, against the peer on float64 points."""
    X, Z = (A.astype(float) if A.dtype.kind == "f" else A for A in (data.X_test[:64], data.X))
    expected = CASES[name].build_peer_block(len(Z))(X, Z)
    result = tiles.to_host_float64(result[:64])
    expected = expected if result.ndim == 2 else expected @ data.y.astype(float)
    return float(np.linalg.norm(result - expected) / np.linalg.norm(expected))


def setup_ours(data: Data, name: str, is_product: bool) -> Trial:
    import rkhs_jax as rk

    arguments = CASES[name].build_kernel(rk.kernels, len(data.X)), data.X_test, data.X
    call = partial(rk.matvec, *arguments, data.y) if is_product else partial(rk.gram, *arguments)
    return Trial(call, partial(compute_relative_error, data, name))


def setup_peer(data: Data, name: str, is_product: bool) -> Trial:
    block = CASES[name].build_peer_block(len(data.X))
    score = partial(compute_relative_error, data, name)
    if not is_product:
        return Trial(partial(block, data.X_test, data.X), score)
    multiply = tiles.autotune_tile(
        partial(tiles.multiply_tiled, block), data.X_test[:512], data.X, data.y
    )
    return Trial(partial(multiply, data.X_test, data.X, data.y), score)


for name, case in CASES.items():
    for is_product, size, n in ((False, "small", SMALL_ROW_COUNT), (True, "large", case.row_count)):
        job = Job(
            f"kernel-{name}-{size}",
            f"{case.title}: {'K(X, Z)·v' if is_product else 'K(X, Z)'}",
            "Relative error",
            partial(generate_data, name=name, n=n),
            reports_pair_rate=True,
        )
        job.register_ours(
            "rk.matvec" if is_product else "rk.gram", name=name, is_product=is_product
        )(setup_ours)
        job.register_peer(case.peer_label, name=name, is_product=is_product)(setup_peer)
