"""The serialized name of each class.

Saved files depend on these names and on the classes' field names, so neither may change. A class
may be moved or renamed. It may gain a field whose default value preserves its previous behavior.
"""

from rkhs_jax import kernels, losses
from rkhs_jax._runtime.precision import SplitFloat64
from rkhs_jax._runtime.pytree import Pytree
from rkhs_jax._runtime.status import Status
from rkhs_jax.gp.path import Path
from rkhs_jax.gp.posterior import Posterior, PosteriorCovariance
from rkhs_jax.kernels.base import FunctionKernel
from rkhs_jax.kernels.splines import AffineBasis
from rkhs_jax.solvers.solution import Choice, Solution
from rkhs_jax.space.function import Function
from rkhs_jax.space.null_space import NullPart, NullSpace
from rkhs_jax.space.split_storage import Remainder
from rkhs_jax.splines.api import Spline
from rkhs_jax.splines.sweeps import PiecewiseCubic
from rkhs_jax.statistics.compression import Compressed
from rkhs_jax.statistics.pca import Centering, KernelPCA
from rkhs_jax.statistics.permutations import PermutationTest
from rkhs_jax.tuning.tune import Tuned

CLASSES_BY_NAME: dict[str, type[Pytree]] = {
    "Categorical": kernels.Categorical,
    "ChiSquared": kernels.ChiSquared,
    "Constant": kernels.Constant,
    "Cosine": kernels.Cosine,
    "CubicSpline": kernels.CubicSpline,
    "Custom": kernels.Custom,
    "Gaussian": kernels.Gaussian,
    "Geographic": kernels.Geographic,
    "Laplacian": kernels.Laplacian,
    "Linear": kernels.Linear,
    "Matern": kernels.Matern,
    "Normalized": kernels.Normalized,
    "OnColumns": kernels.OnColumns,
    "Periodic": kernels.Periodic,
    "Plain": FunctionKernel,
    "Polynomial": kernels.Polynomial,
    "Power": kernels.Power,
    "Precomputed": kernels.Precomputed,
    "Product": kernels.Product,
    "RationalQuadratic": kernels.RationalQuadratic,
    "Scaled": kernels.Scaled,
    "SpectralMixture": kernels.SpectralMixture,
    "Sum": kernels.Sum,
    "ThinPlate": kernels.ThinPlate,
    "Warped": kernels.Warped,
    "Absolute": losses.Absolute,
    "EpsilonInsensitive": losses.EpsilonInsensitive,
    "Hinge": losses.Hinge,
    "Huber": losses.Huber,
    "Logistic": losses.Logistic,
    "Pinball": losses.Pinball,
    "Poisson": losses.Poisson,
    "Softmax": losses.Softmax,
    "Squared": losses.Squared,
    "SquaredHinge": losses.SquaredHinge,
    "Affine": AffineBasis,
    "Centring": Centering,
    "Choice": Choice,
    "Compressed": Compressed,
    "Double": SplitFloat64,
    "Function": Function,
    "KernelPCA": KernelPCA,
    "NullPart": NullPart,
    "NullSpace": NullSpace,
    "Path": Path,
    "PermutationTest": PermutationTest,
    "Pieces": PiecewiseCubic,
    "Posterior": Posterior,
    "Remainder": Remainder,
    "Solution": Solution,
    "Spline": Spline,
    "Status": Status,
    "Tuned": Tuned,
    "Uncertainty": PosteriorCovariance,
}
NAMES_BY_CLASS = {cls: name for name, cls in CLASSES_BY_NAME.items()}
