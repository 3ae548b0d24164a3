"""The regularized objective of a given function."""

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.arrays import get_float_dtype, get_padded_size, is_eager
from rkhs_jax._runtime.device import follow_device
from rkhs_jax._runtime.parameters import are_parameters_valid
from rkhs_jax._runtime.precision import round_to_float32, run_compiled
from rkhs_jax._runtime.types import ArrayInput, Scalar
from rkhs_jax.data.points import InputOrSplit, match_point_shape, read_rows
from rkhs_jax.data.samples import LossLike, Samples, TargetsInput, read_lam, read_samples
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.linalg import products
from rkhs_jax.losses.regression import Squared
from rkhs_jax.space.function import Function, require_function
from rkhs_jax.space.geometry import compute_squared_norm

SQUARED = Squared()


@follow_device
def objective(
    f: Function,
    X: InputOrSplit,
    y: TargetsInput,
    *,
    lam: Scalar,
    loss: LossLike = SQUARED,
    sample_weight: ArrayInput | None = None,
) -> jax.Array:
    """Compute Σᵢ sample_weight[i] · loss(f(X[i]), y[i]) + lam ‖f‖².

    It is differentiable with respect to all arguments.

    Args:
        f: A `Function`, such as `solution.function`.
        X: Points of shape (n, d), or (n,) for scalar points.
        y: Targets of shape (n,) or (n, c), or a tuple or dict of arrays with n rows.
        lam: The regularization strength λ ≥ 0.
        loss: A loss, or a function of one prediction and one target.
        sample_weight: Non-negative weights of shape (n,). The default is 1 for every row.

    Returns:
        A scalar. It is NaN if a traced `lam`, sample weight, label or parameter is invalid.

    Raises:
        ValueError: If shapes do not match, or a concrete argument is invalid.

    Example:
        >>> X = np.linspace(0, 1, 20)[:, None]
        >>> f = rk.Function(rk.kernels.Gaussian(), X, np.zeros(20))
        >>> float(rk.objective(f, X, np.ones(20), lam=0.1))
        20.0
    """
    require_function(f)
    points = read_rows(f.kernel, X, "X", f.expansion.centers)
    samples = read_samples(f.kernel, points, y, loss, sample_weight, f.weights.shape[1:])
    samples = samples.replace(X=match_point_shape(samples.X, f.centers, "X"))
    kernel = f.capture_kernel(samples.X)
    lam = read_lam(lam, allow_zero=True)
    Z, weights = f.get_padded_expansion(samples, lam)
    if is_eager((f, samples, lam)):
        samples = samples.pad_rows(get_padded_size(len(points)))
    dtype = get_float_dtype(points, Z, weights)
    value = run_compiled(_compute_objective, kernel, Z, weights, samples, lam, dtype=dtype)
    return round_to_float32(value)


def _compute_objective(
    kernel: Kernel, Z: jax.Array, w: jax.Array, samples: Samples, lam: jax.Array
) -> jax.Array:
    predictions = products.multiply_kernel(kernel, samples.X, Z, w.reshape(len(Z), -1))
    value = samples.compute_losses(predictions).sum() + lam * compute_squared_norm(kernel, Z, w)
    is_valid = (lam >= 0) & (samples.weight >= 0).all() & are_parameters_valid(samples.loss)
    return value * jnp.where(is_valid & are_labels_valid(samples), 1, jnp.nan)


def are_labels_valid(samples: Samples) -> jax.Array:
    """Return whether the loss accepts the targets, as a boolean array that may be traced."""
    labels = samples.loss.target_domain
    if labels is None or isinstance(samples.y, tuple | dict):
        return jnp.array(True)
    return jnp.asarray(labels.contains_targets(samples.y, samples.output_count))
