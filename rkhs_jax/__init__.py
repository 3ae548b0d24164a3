"""Kernels, their Hilbert spaces, and fast regularized fits for any loss, in JAX."""

from importlib import import_module
from types import ModuleType

from rkhs_jax import kernels, losses
from rkhs_jax._runtime.status import ConvergenceError, Status
from rkhs_jax.api.fit import fit
from rkhs_jax.api.products import diag, gram, matvec
from rkhs_jax.gp import criteria
from rkhs_jax.gp.path import Path, ridge_path
from rkhs_jax.gp.posterior import Posterior, posterior
from rkhs_jax.io import load, save
from rkhs_jax.solvers.solution import Solution
from rkhs_jax.space.function import Function, section
from rkhs_jax.space.geometry import inner, norm, project
from rkhs_jax.space.objective import objective
from rkhs_jax.splines.api import Spline, smoothing_spline
from rkhs_jax.statistics.compression import Compressed, compress
from rkhs_jax.statistics.embeddings import hsic, mean_embedding, mmd
from rkhs_jax.statistics.pca import KernelPCA, kernel_pca
from rkhs_jax.statistics.permutations import PermutationTest, hsic_test, mmd_test
from rkhs_jax.tuning.median import median_lengthscale
from rkhs_jax.tuning.parameters import constrain, unconstrain
from rkhs_jax.tuning.tune import Tuned, tune

__version__ = "0.2.0"

__all__ = [
    "Compressed",
    "ConvergenceError",
    "Function",
    "KernelPCA",
    "Path",
    "PermutationTest",
    "Posterior",
    "Solution",
    "Spline",
    "Status",
    "Tuned",
    "compress",
    "constrain",
    "criteria",
    "diag",
    "fit",
    "gram",
    "hsic",
    "hsic_test",
    "inner",
    "kernel_pca",
    "kernels",
    "load",
    "losses",
    "matvec",
    "mean_embedding",
    "median_lengthscale",
    "mmd",
    "mmd_test",
    "norm",
    "objective",
    "posterior",
    "project",
    "ridge_path",
    "save",
    "section",
    "smoothing_spline",
    "tune",
    "unconstrain",
]


def __getattr__(name: str) -> ModuleType:
    """`plot` and `sklearn` need extras, so they load on first use."""
    if name in ("plot", "sklearn"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
