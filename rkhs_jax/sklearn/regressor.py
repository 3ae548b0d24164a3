"""The scikit-learn regressor."""

from typing import Literal, overload, override

import numpy as np
from scipy.stats import rankdata
from sklearn.base import MultiOutputMixin, RegressorMixin

from rkhs_jax import losses
from rkhs_jax._runtime.types import ArrayInput
from rkhs_jax.gp import criteria
from rkhs_jax.losses.base import BINARY_DOMAINS, CLASS_INDICES, COUNTS
from rkhs_jax.sklearn.base import CentersSpec, KernelEstimator, LamSpec
from rkhs_jax.sklearn.dataset import Dataset
from rkhs_jax.sklearn.inputs import (
    KernelSpec,
    LossSpec,
    RandomState,
    read_loss,
    read_training_arrays,
)
from rkhs_jax.sklearn.variance import VarianceEstimator

_LOSSES_BY_NAME: dict[str, type[losses.Loss]] = {
    "squared": losses.Squared,
    "squared_error": losses.Squared,
    "huber": losses.Huber,
    "absolute": losses.Absolute,
    "absolute_error": losses.Absolute,
    "pinball": losses.Pinball,
    "epsilon_insensitive": losses.EpsilonInsensitive,
    "poisson": losses.Poisson,
}


class KernelRegressor(MultiOutputMixin, RegressorMixin, KernelEstimator):
    """A regressor that minimizes Σ weight · loss(f(x), y) + lam ‖f‖².

    It selects the hyperparameters that are not specified. Those that are specified are in the
    units of the user's X and y.

    Args:
        kernel: A kernel or a function of two points, which is used unchanged, or the name of a
            family whose lengthscales are tuned: "matern" (ν = 3/2; also None), "gaussian" or
            "laplacian".
        loss: A loss, a function `loss(prediction, target)`, or a name: "squared", "huber",
            "absolute", "pinball", "epsilon_insensitive" or "poisson".
        lam: The regularization weight λ, or None to tune it.
        centers: As in `fit`. "auto" is the exact fit, unless that would take over 30 seconds.
        scale: Whether a kernel family has one lengthscale per feature, instead of a shared one.
        fit_intercept: Whether to add an unpenalized constant.
        tune_kernel: Whether to tune a given kernel, starting from its current parameters.
        random_state: The seed for centers, neighborhoods and folds. None is the seed 0.

    Attributes:
        kernel_, lam_: The kernel and λ of the fit, in the user's units.
        solution_: The `Solution`, on the standardized data.
        noise_std_: For the squared loss, the standard deviation of an observation around f.

    Example:
        >>> from rkhs_jax.sklearn import KernelRegressor
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> model = KernelRegressor(rk.kernels.Gaussian(), lam=0.01).fit(X, X[:, 0] ** 2)
        >>> model.predict(X).shape
        (20,)
    """

    _criterion = criteria.LIKELIHOOD

    def __init__(
        self,
        kernel: KernelSpec = None,
        *,
        loss: LossSpec = "squared",
        lam: LamSpec = None,
        centers: CentersSpec = "auto",
        scale: bool = True,
        fit_intercept: bool = True,
        tune_kernel: bool = False,
        random_state: RandomState = None,
    ) -> None:
        self.kernel = kernel
        self.loss = loss
        self.lam = lam
        self.centers = centers
        self.scale = scale
        self.fit_intercept = fit_intercept
        self.tune_kernel = tune_kernel
        self.random_state = random_state

    @override
    def _fit_in_place(self, X: ArrayInput, y: ArrayInput, sample_weight: ArrayInput | None) -> None:
        loss = read_loss(self.loss, _LOSSES_BY_NAME)
        if loss.target_domain in (*BINARY_DOMAINS, CLASS_INDICES):
            raise ValueError(f"loss={loss} is a classification loss. Use KernelClassifier.")
        dataset = Dataset.from_arrays(*read_training_arrays(self, X, y, sample_weight, np.float64))
        self._check_center_columns()
        # Ranks preserve where y varies, and are independent of outliers and of the link function.
        ridge_targets = dataset.y if type(loss) is losses.Squared else rankdata(dataset.y, axis=0)
        self._fit_dataset(dataset, loss, ridge_targets)
        self._variance_estimator = VarianceEstimator(self._config)

    @overload
    def predict(self, X: ArrayInput, return_std: Literal[False] = False) -> np.ndarray: ...

    @overload
    def predict(
        self, X: ArrayInput, return_std: Literal[True]
    ) -> tuple[np.ndarray, np.ndarray]: ...

    def predict(
        self, X: ArrayInput, return_std: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Predict f(X), or for the Poisson loss the expected count exp f(X).

        Args:
            X: The features, of shape (n, d).
            return_std: Whether to also return the posterior standard deviation of f, which
                excludes `noise_std_`.

        Returns:
            The predictions, of shape (n,) or (n, targets). With `return_std`, the pair of the
            predictions and their standard deviations.

        Raises:
            ValueError: If `return_std` is set and the loss is not the squared loss.
        """
        features = self._read_queries(X)
        values = self._evaluate_solution(features)
        if not return_std:
            return np.exp(values) if self._config.loss.target_domain is COUNTS else values
        amplitude = self._hyperparameters.amplitude if self._hyperparameters else None
        std_factor = self._compute_std(amplitude, 1.0, ValueError)
        variance = self._variance_estimator(self._scale_features(features))
        return values, np.multiply.outer(np.sqrt(variance), std_factor)

    @property
    def noise_std_(self) -> float | np.ndarray:
        """For the squared loss, the standard deviation of an observation around f, per target."""
        lam = self.lam_
        noise_variance = self._hyperparameters.noise_variance if self._hyperparameters else None
        return self._compute_std(noise_variance, lam, AttributeError)[()]

    def _compute_std(
        self,
        estimated_variance: float | None,
        default_variance: float | np.ndarray,
        error_type: type[Exception],
    ) -> np.ndarray:
        """Convert a variance to a standard deviation for each target, in the user's units.

        `estimated_variance` is in standardized units. If it is None, because no search ran,
        `default_variance` applies, which is in the user's units.
        """
        if type(self._config.loss) is not losses.Squared:
            raise error_type(f"Standard deviations require the squared loss, not {self.loss!r}.")
        scale = self._target_scaler.scale
        if estimated_variance is None:
            return np.full(np.shape(scale), np.sqrt(default_variance))
        return np.asarray(np.sqrt(estimated_variance) * scale)
