"""The posterior variance of a ridge fit, without O(n²) memory."""

import functools
from typing import NamedTuple, override

import numpy as np
from sklearn.cluster import KMeans

from rkhs_jax.gp.posterior import Posterior, posterior
from rkhs_jax.kernels.base import Scaled
from rkhs_jax.kernels.stationary import RadialKernel
from rkhs_jax.sklearn.fit_config import FitConfig
from rkhs_jax.sklearn.nested_parameters import get_lengthscale
from rkhs_jax.sklearn.scaling import Scaler, fit_feature_scaler

MAX_EXACT_ROWS = 4096  # The row count up to which the variance is exact.
MAX_CENTERS = 2048  # The maximum number of centers of the global approximation.
NEIGHBOR_COUNT = 1024  # The row count of each local approximation.
MEAN_CLUSTER_SIZE = (
    384  # The mean row count of a cluster. The queries in a cluster share their neighbors.
)


class _Clustering(NamedTuple):
    """A k-means clustering of the training rows, fitted after `scaler`."""

    scaler: Scaler
    kmeans: KMeans


class VarianceEstimator:
    """The exact variance on a small dataset, and otherwise the minimum of two overestimates.

    The global one, on centers, misses the detail of a rough kernel. The local one, on nearest
    neighbors, misses the distant rows that inform a smooth kernel. Both are computed on first use,
    and neither is pickled.
    """

    def __init__(self, config: FitConfig) -> None:
        self.config = config

    @override
    def __getstate__(self) -> dict[str, FitConfig]:
        return {"config": self.config}

    def __call__(self, X: np.ndarray) -> np.ndarray:
        dataset = self.config.dataset
        variance = np.array(self._global_posterior.variance(X), float)
        is_low_rank = len(self._global_posterior.solution.function.centers) < MAX_CENTERS
        if is_low_rank or self.config.centers is not None or len(dataset) <= MAX_EXACT_ROWS:
            return variance
        scaler, kmeans = self._clustering
        training_points = scaler.transform(dataset.X)
        query_clusters = kmeans.predict(scaler.transform(X))
        for cluster in np.unique(query_clusters):
            centroid = kmeans.cluster_centers_[cluster]
            in_cluster = query_clusters == cluster
            neighbors = np.argsort(np.square(training_points - centroid).sum(1))[:NEIGHBOR_COUNT]
            local_posterior = _fit_posterior(self.config.replace(dataset=dataset[neighbors]))
            local_variance = local_posterior.variance(X[in_cluster])
            variance[in_cluster] = np.minimum(variance[in_cluster], local_variance)
        return variance

    @functools.cached_property
    def _global_posterior(self) -> Posterior:
        centers = self.config.centers
        if len(self.config.dataset) > MAX_EXACT_ROWS and not isinstance(centers, np.ndarray):
            centers = min(int(centers or MAX_CENTERS), MAX_CENTERS)
        return _fit_posterior(self.config.replace(centers=centers))

    @functools.cached_property
    def _clustering(self) -> _Clustering:
        dataset = self.config.dataset
        kernel = self.config.kernel
        scaler = fit_feature_scaler(dataset.X, dataset.sample_weight, per_feature=True)
        kernel = kernel.kernel if isinstance(kernel, Scaled) else kernel
        if isinstance(kernel, RadialKernel):
            scaler = Scaler(scaler.offset, get_lengthscale(kernel))
        kmeans = KMeans(
            len(dataset) // MEAN_CLUSTER_SIZE, max_iter=10, random_state=self.config.seed
        )
        return _Clustering(scaler, kmeans.fit(scaler.transform(dataset.X)))


def _fit_posterior(config: FitConfig) -> Posterior:
    return posterior(config.kernel, config.dataset.X, config.dataset.y, **config.build_options())
