"""The base class of the estimators: standardization, hyperparameter selection and fitting."""

import copy
import numbers
from typing import ClassVar, Literal, Self

import numpy as np
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from rkhs_jax._runtime.status import ConvergenceError, IllPosedError
from rkhs_jax._runtime.types import ArrayInput
from rkhs_jax.api.products import diag
from rkhs_jax.data.samples import read_lam
from rkhs_jax.gp.criteria import Criterion
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.losses import Loss, Squared
from rkhs_jax.sklearn.dataset import Dataset
from rkhs_jax.sklearn.fit_config import Centers, FitConfig, tune_by_cross_validation
from rkhs_jax.sklearn.hyperparameters import (
    Hyperparameters,
    SearchConfig,
    tune_kernel_family,
    tune_user_kernel,
)
from rkhs_jax.sklearn.inputs import (
    KernelSpec,
    RandomState,
    read_features,
    read_kernel,
    require_finite_features,
)
from rkhs_jax.sklearn.nested_parameters import (
    NestedParametersEstimator,
    get_lengthscale,
    replace_lengthscale,
)
from rkhs_jax.sklearn.scaling import (
    fit_feature_scaler,
    fit_target_scaler,
    get_lam_factor,
    rescale_loss,
)
from rkhs_jax.solvers.problem import count_centers
from rkhs_jax.tuning.parameters import iterate_tunable_parameters

type LamSpec = float | Literal["auto"] | None
type CentersSpec = int | ArrayInput | Literal["auto"] | None

_CONSTANT_FEATURE_LENGTHSCALE = 1e15  # What `kernel_` reports for a constant feature.


class KernelEstimator(NestedParametersEstimator):
    """The logic that `KernelRegressor` and `KernelClassifier` share."""

    kernel: KernelSpec
    lam: LamSpec
    centers: CentersSpec
    scale: bool
    fit_intercept: bool
    tune_kernel: bool
    random_state: RandomState
    _config: FitConfig
    _hyperparameters: Hyperparameters | None
    _criterion: ClassVar[Criterion]

    def fit(self, X: ArrayInput, y: ArrayInput, sample_weight: ArrayInput | None = None) -> Self:
        """Select the unspecified hyperparameters, and fit the model.

        A fit that fails or is interrupted leaves the estimator unchanged.

        Args:
            X: The features, of shape (n, d).
            y: The targets, of shape (n,) or (n, targets).
            sample_weight: The weight of each row, of shape (n,). A weight of 2 is equivalent to
                repeating the row, and a weight of 0 to dropping it.

        Returns:
            The fitted estimator, `self`.
        """
        fitted = copy.copy(self)
        fitted._fit_in_place(X, y, sample_weight)
        self.__dict__ = fitted.__dict__
        return self

    def _fit_in_place(self, X: ArrayInput, y: ArrayInput, sample_weight: ArrayInput | None) -> None:
        raise NotImplementedError

    def _fit_dataset(
        self, dataset: Dataset, loss: Loss, ridge_targets: np.ndarray, outputs: int | None = None
    ) -> None:
        """Standardize, select hyperparameters and fit. `ridge_targets` replace y in the search."""
        kernel, is_family = read_kernel(self.kernel)
        for name in ("scale", "fit_intercept", "tune_kernel"):
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        self._feature_scaler = (
            fit_feature_scaler(dataset.X, dataset.sample_weight, self.scale) if is_family else None
        )
        tune_lam = _is_auto(self.lam)
        self._target_scaler = fit_target_scaler(
            dataset.y, dataset.sample_weight, loss, self.fit_intercept, per_target=tune_lam
        )
        lam_factor = get_lam_factor(self._target_scaler, loss)
        # A λ that the user gave has one factor for all targets.
        lam = None if tune_lam else float(read_lam(self.lam)) * float(lam_factor)
        y = dataset.y if dataset.y.dtype.kind == "i" else self._target_scaler.transform(dataset.y)
        dataset = dataset.replace(X=self._scale_features(dataset.X), y=y)
        centers = self._read_centers()
        loss = rescale_loss(self._target_scaler, loss)
        seed = _read_seed(self.random_state)

        intercept = bool(self.fit_intercept)
        config = FitConfig(kernel, dataset, lam or 1.0, loss, outputs, intercept, seed)
        tune_kernel = is_family or (self.tune_kernel and any(iterate_tunable_parameters(kernel)))
        needs_search = tune_kernel or tune_lam
        if isinstance(centers, str):
            centers = config.choose_center_count()
            # A fully specified model is fitted to `fit`'s accuracy, whatever the time budget.
            if centers and not needs_search:
                centers = "auto"
        config = config.replace(centers=centers)
        self._hyperparameters = None
        if needs_search:
            config = self._select_hyperparameters(
                config, ridge_targets, lam, is_family, tune_kernel
            )
        self._fit_with_retries(config, max_retries=3 if tune_lam else 0)
        self.lam_ = self._config.lam / lam_factor
        self.kernel_ = self._unscale_kernel(self._config.kernel)
        # Later fits, for variances and probabilities, must use the closures' current values.
        self._config = self._config.replace(kernel=self.solution_.function.kernel)

    def _select_hyperparameters(
        self,
        config: FitConfig,
        ridge_targets: np.ndarray,
        lam: float | None,
        is_family: bool,
        tune_kernel: bool,
    ) -> FitConfig:
        """Tune a ridge fit. For another loss, then cross-validate λ or else the lengthscales."""
        dataset = config.dataset
        is_ridge = type(config.loss) is Squared
        if not is_ridge:
            scaler = fit_target_scaler(ridge_targets, dataset.sample_weight, Squared(), True)
            dataset = dataset.replace(y=scaler.transform(ridge_targets))
        dataset = dataset.expand_duplicates(config.seed)
        if config.centers is not None:
            # More rows would select a shorter lengthscale than the centers can resolve.
            max_rows = max(8 * (count_centers(config.centers) or 0), 2048)
            dataset = dataset.sample_rows(max_rows, config.seed)
        if not (dataset.y.any() and np.any(np.not_equal(dataset.X, dataset.X[0]))):
            # With y = 0 or constant X, the data do not determine the hyperparameters.
            variance = float(np.mean(dataset.y**2))
            self._hyperparameters = Hyperparameters(config.kernel, config.lam, variance, variance)
            return config
        search_config = SearchConfig(
            dataset,
            lam if is_ridge else None,
            self._criterion,
            config.seed,
            tune_amplitudes=is_ridge or lam is None,
        )
        if is_family:
            tuned = tune_kernel_family(config.kernel, search_config, per_feature=self.scale)
        else:
            tuned = tune_user_kernel(
                config.kernel, search_config, tune_kernel=tune_kernel, intercept=config.intercept
            )
        self._hyperparameters = tuned
        kernel = tuned.kernel if tune_kernel else config.kernel
        config = config.replace(kernel=kernel, lam=lam or tuned.lam)
        if is_ridge:
            return config
        if lam is None:
            subsample = dataset.X[np.arange(64) * len(dataset) // 64]
            mean_diagonal = np.mean(np.asarray(diag(tuned.kernel, subsample)))
            max_lam = float(mean_diagonal * dataset.loss_weight.mean()) or 1.0
            config = config.replace(lam=min(max(config.lam, 1e-3 * max_lam), max_lam))
        return tune_by_cross_validation(config, tune_lam=lam is None, tune_lengthscale=is_family)

    def _fit_with_retries(self, config: FitConfig, max_retries: int) -> None:
        """Fit, and multiply λ by 30 after each failure to converge.

        A λ that was selected on a subsample may be too small to resolve on the full dataset.
        """
        try:
            self.solution_ = config.run_fit()
        except ConvergenceError as error:
            if not max_retries or isinstance(error, IllPosedError):
                raise
            return self._fit_with_retries(config.replace(lam=30 * config.lam), max_retries - 1)
        choice = self.solution_.choice
        self._config = config.replace(centers=choice.centers) if choice else config

    def _read_centers(self) -> Centers:
        if self.centers is None:
            return None
        if _is_auto(self.centers):
            return "auto"
        center_count = count_centers(self.centers)
        points = np.asarray(self.centers)
        if not points.ndim:
            return center_count
        if points.shape[1:] != (self.n_features_in_,):
            raise ValueError(
                f"centers has shape {points.shape}, but X has {self.n_features_in_} features."
            )
        return self._scale_features(points)

    def _check_center_columns(self) -> None:
        """Raise if `centers` is a data frame whose columns differ from those of X."""
        if hasattr(self.centers, "columns") and hasattr(self, "feature_names_in_"):
            read_features(self, self.centers, reset=False)

    def _scale_features(self, X: np.ndarray) -> np.ndarray:
        return X if self._feature_scaler is None else self._feature_scaler.transform(X)

    def _unscale_kernel(self, kernel: Kernel) -> Kernel:
        """Convert a kernel on standardized features to one on the user's features."""
        if self._feature_scaler is None:
            return kernel
        lengthscale = get_lengthscale(kernel) * self._feature_scaler.scale
        lengthscale = np.where(np.isfinite(lengthscale), lengthscale, _CONSTANT_FEATURE_LENGTHSCALE)
        return replace_lengthscale(kernel, lengthscale)

    def _read_queries(self, X: ArrayInput) -> np.ndarray:
        check_is_fitted(self)
        features = read_features(self, X, reset=False)
        require_finite_features(self, features)
        return features

    def _evaluate_solution(self, X: np.ndarray) -> np.ndarray:
        """Compute f(X), with X and the result in the user's units."""
        values = self.solution_.predict(self._scale_features(X))
        return self._target_scaler.inverse_transform(values)


def _is_auto(value: object) -> bool:
    return value is None or (isinstance(value, str) and value == "auto")


def _read_seed(random_state: RandomState) -> int:
    """Convert `random_state` to a seed. As in `fit`, None is deterministic: it is the seed 0."""
    if random_state is None or isinstance(random_state, int | numbers.Integral):
        return int(random_state or 0) % 2**32
    return int(check_random_state(random_state).randint(2**31))
