"""The registry of survey cases, and their shared data generators."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

MODES = ("eager", "jit", "grad")


@dataclass
class Trial:
    """One call at one size. `grad` differentiates the sum of its results in its first argument."""

    call: Callable[..., Any]
    arguments: tuple[Any, ...]
    peer: Callable[[], Any] | None = None  # The same computation in the fastest library or NumPy.
    flops: float = 0  # For an efficient algorithm. An exponential counts as 20.
    modes: tuple[str, ...] = MODES


class Case(NamedTuple):
    name: str
    sizes: tuple[int, ...]
    build_trial: Callable[[int], Trial]


CASES: list[Case] = []


def register_case(name: str, *sizes: int) -> Callable[[Callable[[int], Trial]], None]:
    """Register a function from a size to a trial. `sizes` are small, typical and large."""
    return lambda build_trial: CASES.append(Case(name, sizes, build_trial))


def generate_points(n: int, d: int, seed: int = 0) -> np.ndarray:
    """Correlated, long-tailed clusters of unit variance, unlike the jobs' data."""
    cluster_rng = np.random.default_rng(d)
    rng = np.random.default_rng([seed, n])
    latent_dimension = min(d, 12)
    means = cluster_rng.normal(size=(5, latent_dimension))
    mixing = cluster_rng.normal(size=(latent_dimension, d))
    X = (means[rng.integers(5, size=n)] + rng.standard_t(6, (n, latent_dimension))) @ mixing
    X = X / np.sqrt(2.5 * np.sum(mixing**2, 0)) + 0.1 * rng.normal(size=(n, d))
    return X.astype(np.float32)


def generate_targets(X: np.ndarray, outputs: int | None = None, noise: float = 0.2) -> np.ndarray:
    """Smooth targets with noise, of shape (n,) or (n, outputs)."""
    rng = np.random.default_rng(1)
    n, d = X.shape
    Y = np.sin(X @ rng.normal(size=(d, outputs or 1)) * 2 / np.sqrt(d))
    Y = (Y + noise * rng.normal(size=Y.shape)).astype(np.float32)
    return Y if outputs else Y.reshape(n)
