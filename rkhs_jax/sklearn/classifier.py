"""The scikit-learn classifier."""

from collections.abc import Hashable, Mapping
from typing import Any, Literal, NamedTuple, override

import numpy as np
from scipy.special import softmax
from sklearn.base import ClassifierMixin, MultiOutputMixin, clone
from sklearn.utils import Tags
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from rkhs_jax import losses
from rkhs_jax._runtime.types import ArrayInput
from rkhs_jax.gp import criteria
from rkhs_jax.losses.base import CLASS_INDICES, COUNTS, DISTRIBUTIONS, PROBABILITIES
from rkhs_jax.sklearn.base import CentersSpec, KernelEstimator, LamSpec
from rkhs_jax.sklearn.calibration import TemperatureScaling, to_class_scores
from rkhs_jax.sklearn.dataset import Dataset
from rkhs_jax.sklearn.inputs import (
    KernelSpec,
    LossSpec,
    RandomState,
    read_loss,
    read_training_arrays,
)

_LOSSES_BY_NAME: dict[str, type[losses.Loss]] = {
    "squared": losses.Squared,
    "squared_error": losses.Squared,
    "logistic": losses.Logistic,
    "log_loss": losses.Logistic,
    "softmax": losses.Softmax,
    "hinge": losses.Hinge,
    "squared_hinge": losses.SquaredHinge,
}
_ABSENT_CLASS_SCORE = -1e30  # The score of a class that has no row of positive weight.


class _EncodedLabels(NamedTuple):
    """The sorted distinct labels, and the index of each row's label in them."""

    classes: np.ndarray
    class_index: np.ndarray


class KernelClassifier(MultiOutputMixin, ClassifierMixin, KernelEstimator):
    """A classifier for labels of any type, which selects the unspecified hyperparameters.

    Args:
        loss: A loss, a function `loss(prediction, target)`, or a name: "squared", "logistic",
            "softmax", "hinge" or "squared_hinge". With more than two classes, the logistic loss
            becomes the softmax loss, and any other binary loss is one-vs-rest, with targets ±1.
        class_weight: A dict from labels to factors on their rows' weights, or "balanced".
        kernel, lam, centers, scale, fit_intercept, tune_kernel, random_state: As in
            `KernelRegressor`. With the hinge loss, `lam` is 1/(2C).

    Attributes:
        classes_: The sorted labels. For several targets, a list of those, or if every target is
            0 or 1, the column indices of y, as in `OneVsRestClassifier`.
        kernel_, lam_, solution_: As in `KernelRegressor`.
        estimators_: For several targets, one classifier per target, with the attributes above.

    Example:
        >>> from rkhs_jax.sklearn import KernelClassifier
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> labels = np.where(X[:, 0] < 0.5, "low", "high")
        >>> model = KernelClassifier(rk.kernels.Gaussian(), lam=0.01).fit(X, labels)
        >>> model.predict([[0.1], [0.9]]).tolist()
        ['low', 'high']
    """

    # Labels are far from Gaussian, so the Gaussian likelihood would select an interpolant.
    _criterion = criteria.LEAVE_ONE_OUT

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
        class_weight: Mapping[Hashable, float] | Literal["balanced"] | None = None,
        random_state: RandomState = None,
    ) -> None:
        self.kernel = kernel
        self.loss = loss
        self.lam = lam
        self.centers = centers
        self.scale = scale
        self.fit_intercept = fit_intercept
        self.tune_kernel = tune_kernel
        self.class_weight = class_weight
        self.random_state = random_state

    @override
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @override
    def _fit_in_place(self, X: ArrayInput, y: ArrayInput, sample_weight: ArrayInput | None) -> None:
        loss = read_loss(self.loss, _LOSSES_BY_NAME)
        if loss.target_domain is COUNTS:
            raise ValueError(f"loss={loss} is a loss for counts. Use KernelRegressor.")
        features, labels, weight = read_training_arrays(self, X, y, sample_weight, None)
        self._check_center_columns()
        for stale_attribute in ("estimators_", "kernel_", "lam_", "solution_"):
            self.__dict__.pop(stale_attribute, None)
        if labels[0:1].size > 1:
            self.estimators_: list[KernelClassifier] = [
                clone(self).fit(features, column, weight) for column in labels.T
            ]
            target_classes = [estimator.classes_ for estimator in self.estimators_]
            self._is_multilabel = all(set(classes) <= {0, 1} for classes in target_classes)
            self.classes_: Any = (
                np.arange(len(target_classes)) if self._is_multilabel else target_classes
            )
            return

        self.classes_, class_index = _encode_labels(labels.ravel(), weight)
        class_weights = self._compute_class_weights(class_index, weight)
        dataset = Dataset.from_arrays(
            features, class_index, weight * (class_weights[class_index] > 0)
        )
        self._present_classes, class_index = np.unique(dataset.y, return_inverse=True)
        dataset = dataset.replace(class_index=class_index, class_weight=class_weights[dataset.y])
        if (class_count := len(self._present_classes)) == 1:
            loss = losses.Squared()
        elif class_count > 2 and type(loss) is losses.Logistic:
            loss = losses.Softmax()

        one_hot = np.eye(class_count)[class_index]
        binary = one_hot if class_count > 2 else one_hot[:, -1]
        signs = 2 * binary - 1
        encodings: dict[object, np.ndarray] = {
            CLASS_INDICES: class_index,
            DISTRIBUTIONS: one_hot,
            PROBABILITIES: binary,
        }
        dataset = dataset.replace(y=encodings.get(loss.target_domain, signs))
        self._fit_dataset(
            dataset, loss, signs, class_count if loss.target_domain is CLASS_INDICES else None
        )
        scores_are_log_odds = type(loss) in (losses.Logistic, losses.Softmax) or class_count == 1
        self._calibration = (
            None if scores_are_log_odds else TemperatureScaling(self._config, self._target_scaler)
        )

    def _compute_class_weights(self, class_index: np.ndarray, weight: np.ndarray) -> np.ndarray:
        totals = np.bincount(class_index, weight, len(self.classes_))
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            return totals[totals > 0].mean() / np.where(totals > 0, totals, np.inf)
        factors = compute_class_weight(self.class_weight, classes=self.classes_, y=self.classes_)
        if not (np.isfinite(factors).all() and factors.min() >= 0 and factors @ totals > 0):
            raise ValueError(
                "class_weight must be finite and not negative, and leave at least one row with "
                f"positive weight, but is {self.class_weight}."
            )
        return factors

    def _compute_class_scores(self, X: np.ndarray) -> np.ndarray:
        scores = np.full((len(X), len(self.classes_)), _ABSENT_CLASS_SCORE)
        present_scores = to_class_scores(self._evaluate_solution(X))
        scores[:, self._present_classes] = present_scores[:, -len(self._present_classes) :]
        return scores

    def decision_function(self, X: ArrayInput) -> Any:
        """Compute the classification scores.

        Args:
            X: The features, of shape (n, d).

        Returns:
            The scores, of shape (n, classes). For two classes, they have shape (n,) and are
            positive for the second class. For several targets, a list with one array per target,
            or an array of shape (n, targets) if no target has more than two classes.
        """
        features = self._read_queries(X)
        if hasattr(self, "estimators_"):
            per_target = [estimator.decision_function(features) for estimator in self.estimators_]
            is_binary = all(scores.ndim == 1 for scores in per_target)
            return np.stack(per_target, 1) if is_binary else per_target
        scores = self._compute_class_scores(features)
        if len(self.classes_) == 1:  # A column of a multilabel y may be constant.
            return np.full(len(features), 1.0 if self.classes_[0] == 1 else -1.0)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: ArrayInput) -> np.ndarray:
        """Predict the label with the highest score.

        Args:
            X: The features, of shape (n, d).

        Returns:
            The labels, of shape (n,) or (n, targets).
        """
        features = self._read_queries(X)
        if hasattr(self, "estimators_"):
            return np.stack([estimator.predict(features) for estimator in self.estimators_], 1)
        return self.classes_[self._compute_class_scores(features).argmax(1)]

    def predict_proba(self, X: ArrayInput) -> Any:
        """Predict the class probabilities.

        Unless the loss is the logistic or the softmax loss, the first call calibrates the scores by
        cross-validation.

        Args:
            X: The features, of shape (n, d).

        Returns:
            The probabilities, of shape (n, classes), or a list of those for several targets. If
            every target is 0 or 1, the probabilities of 1, of shape (n, targets).
        """
        features = self._read_queries(X)
        if hasattr(self, "estimators_"):
            per_target = [estimator.predict_proba(features) for estimator in self.estimators_]
            if not self._is_multilabel:
                return per_target
            pairs = zip(per_target, self.estimators_, strict=True)
            return np.stack([p @ estimator.classes_ for p, estimator in pairs], 1)
        factor = 1.0 if self._calibration is None else self._calibration.inverse_temperature
        return softmax(factor * self._compute_class_scores(features), 1)


def _is_missing(label: object) -> bool:
    """Check for None, NaN, or pandas' NA, for which a comparison returns NA."""
    equals_itself = label == label
    return label is None or not (isinstance(equals_itself, bool | np.bool_) and equals_itself)


def _encode_labels(y: np.ndarray, weight: np.ndarray) -> _EncodedLabels:
    """Encode labels as class indices. The label of a row of weight 0 is ignored."""
    is_missing = np.array(list(map(_is_missing, y))) if y.dtype == object else y != y
    if (is_invalid := is_missing & (weight > 0)).any():
        raise ValueError(f"y has a missing label at row {np.argmax(is_invalid)}.")
    y = y[np.where(weight > 0, np.arange(len(y)), weight.argmax())]
    if y.dtype.kind == "f":  # Rejects a continuous target.
        check_classification_targets(y)
    try:
        return _EncodedLabels(*np.unique(y, return_inverse=True))
    except TypeError as error:
        raise ValueError(f"The labels in y must have one sortable type: {error}") from None
