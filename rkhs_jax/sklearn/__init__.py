"""scikit-learn estimators. This package requires scikit-learn; the rest of `rkhs_jax` does not."""

from rkhs_jax.sklearn.classifier import KernelClassifier
from rkhs_jax.sklearn.regressor import KernelRegressor

__all__ = ["KernelClassifier", "KernelRegressor"]
