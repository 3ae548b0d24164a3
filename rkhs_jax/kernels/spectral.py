"""The spectral mixture kernel of Wilson and Adams (2013)."""

import functools
import operator
from typing import NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rkhs_jax._runtime.arrays import concretize_if_possible
from rkhs_jax._runtime.pytree import nonnegative, positive
from rkhs_jax._runtime.types import ArrayInput, HostOrDeviceArray
from rkhs_jax.backends.elementwise import exp_negative
from rkhs_jax.backends.pairs import Pairs, broadcast_points, build_elementwise_pairs
from rkhs_jax.kernels.base import ArrayField, Kernel
from rkhs_jax.kernels.distances import reduce_features
from rkhs_jax.kernels.vectors import as_matrices, as_vectors

_MAX_UNROLLED_TERMS = 16  # Up to this many components × features, all are in one fused loop.
_FEATURE_CHUNK_SIZE = 8  # Above that, each loop iteration takes this many features of a component.


class _Components(NamedTuple):
    """The parameters, broadcast to all components and features."""

    amplitude: Float[Array, " components"]
    lengthscale: Float[Array, "components d"]
    frequency: Float[Array, "components d"]


class _PointTerms(NamedTuple):
    """Features x, with the cosine and sine of 2π frequency x for one component or for all."""

    features: jax.Array
    cos: jax.Array
    sin: jax.Array

    def select_component(self, index: int) -> "_PointTerms":
        return _PointTerms(self.features, self.cos[index], self.sin[index])


class _ScanInputs(NamedTuple):
    """The arrays that the loop over components slices along their leading axis."""

    amplitude: jax.Array
    weight: jax.Array
    row_cos: jax.Array
    row_sin: jax.Array
    column_cos: jax.Array
    column_sin: jax.Array


class SpectralMixture(Kernel):
    """k(x, z) = Σ amplitude Π exp(−τ²/(2 lengthscale²)) cos(2π frequency τ), with τ = x − z.

    The sum is over components, and the product is over the d features.

    Args:
        amplitude: Non-negative. A scalar, or shape (components,).
        lengthscale: Positive. A scalar, or shape (components,) or (components, d).
        frequency: Non-negative, in cycles per unit of x. A scalar, or shape (components,) or
            (components, d).

    Raises:
        ValueError: If the parameters differ in their number of components.

    Example:
        >>> k = rk.kernels.SpectralMixture(amplitude=[1.0, 0.5], frequency=[0.0, 0.5])
        >>> round(float(k(0.0, 1.0)), 3)
        0.303
    """

    amplitude: ArrayField = nonnegative(default=1.0)
    lengthscale: ArrayField = positive(default=1.0)
    frequency: ArrayField = nonnegative(default=1.0)
    is_standard = True

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        shapes = [jnp.shape(value) for value in (self.amplitude, self.lengthscale, self.frequency)]
        component_counts = {shape[0] for shape in shapes if shape} - {1}
        has_extra_axes = jnp.ndim(self.amplitude) > 1 or max(map(len, shapes)) > 2
        if len(component_counts) > 1 or 0 in component_counts or has_extra_axes:
            raise ValueError(
                "SpectralMixture's amplitude, lengthscale and frequency must have a row for each "
                f"component, but have shapes {shapes[0]}, {shapes[1]} and {shapes[2]}."
            )

    def _broadcast_parameters(self, points: Float[Array, "... d"]) -> _Components:
        """Broadcast the parameters to the features of `points`, and cast them to its dtype."""
        d = points.shape[-1]
        parameters = self.amplitude, self.lengthscale, self.frequency
        arrays = [jnp.atleast_1d(value).astype(points.dtype) for value in parameters]
        matrices = [array.reshape(len(array), -1) for array in arrays]
        if mismatched_counts := {matrix.shape[1] for matrix in matrices} - {1, d}:
            raise ValueError(
                f"SpectralMixture has parameters for {max(mismatched_counts)} features, but the "
                f"points have {d}."
            )
        shape = max(map(len, matrices)), d
        amplitude, lengthscale, frequency = (jnp.broadcast_to(matrix, shape) for matrix in matrices)
        return _Components(amplitude[:, 0], lengthscale, frequency)

    @override
    def get_lengthscales(self) -> list[HostOrDeviceArray]:
        lengthscale = concretize_if_possible(self.lengthscale)
        with np.errstate(divide="ignore"):
            period = 1 / concretize_if_possible(self.frequency)
        return [scale.min(0) if scale.ndim else scale for scale in (lengthscale, period)]

    @override
    def __call__(self, x: ArrayInput, z: ArrayInput) -> jax.Array:
        tau = jnp.subtract(*as_vectors(x, z))
        components = self._broadcast_parameters(tau)
        envelopes = jnp.exp(-0.5 * (tau / components.lengthscale) ** 2)
        factors = envelopes * jnp.cos(2 * jnp.pi * components.frequency * tau)
        return jnp.sum(components.amplitude * factors.prod(1))

    @override
    def prepare(self, X: jax.Array, Z: jax.Array) -> Pairs:
        """Use cos(a − b) = cos a cos b + sin a sin b to compute sinusoids once per point."""
        X, Z = as_matrices(X, Z, self)
        components = self._broadcast_parameters(X)
        amplitude = components.amplitude
        frequency = components.frequency
        weight = 0.5 / components.lengthscale**2
        origin = jax.lax.stop_gradient(Z.mean(0))

        def prepare_points(points: jax.Array) -> _PointTerms:
            # The value comes from `fmod`, which is exact, and the derivatives from the product.
            reduced = jnp.fmod(points[:, None], 1 / frequency) * frequency
            unreduced = (points - origin)[:, None] * frequency
            cycles = jax.lax.stop_gradient(reduced) + (unreduced - jax.lax.stop_gradient(unreduced))
            return _PointTerms(points, jnp.cos(2 * jnp.pi * cycles), jnp.sin(2 * jnp.pi * cycles))

        def sum_components_unrolled(x: _PointTerms, z: _PointTerms) -> jax.Array:
            terms = [
                amplitude[q]
                * _evaluate_component(weight[q], x.select_component(q), z.select_component(q))
                for q in range(len(amplitude))
            ]
            return functools.reduce(operator.add, terms)

        def sum_components_by_scan(rows: _PointTerms, columns: _PointTerms) -> jax.Array:
            x, z = broadcast_points(rows, columns)

            @jax.checkpoint
            def add_component(total: jax.Array, component: _ScanInputs) -> tuple[jax.Array, None]:
                term = reduce_features(
                    jnp.multiply,
                    _evaluate_component,
                    _FEATURE_CHUNK_SIZE,
                    component.weight,
                    _PointTerms(x.features, component.row_cos, component.row_sin),
                    _PointTerms(z.features, component.column_cos, component.column_sin),
                )
                return total + component.amplitude * term, None

            zeros = jnp.zeros((x.features.shape[1], z.features.shape[2]), x.features.dtype)
            inputs = _ScanInputs(amplitude, weight, x.cos, x.sin, z.cos, z.sin)
            total, _ = jax.lax.scan(add_component, zeros, inputs)
            return total

        rows = prepare_points(X)
        columns = prepare_points(Z)
        if frequency.size > _MAX_UNROLLED_TERMS:
            width = 8 + X.shape[1] // _FEATURE_CHUNK_SIZE
            return Pairs(rows, columns, sum_components_by_scan, values_per_pair=width)
        return build_elementwise_pairs(sum_components_unrolled, rows, columns)


def _evaluate_component(weight: jax.Array, x: _PointTerms, z: _PointTerms) -> jax.Array:
    """Compute Π exp(−weight τ²) cos(2π frequency τ) over the features on the leading axis."""
    indices = range(len(weight))
    exponent = sum(weight[i] * jnp.square(x.features[i] - z.features[i]) for i in indices)
    envelope = exp_negative(exponent)  # type: ignore[arg-type]
    cosines = (x.cos[i] * z.cos[i] + x.sin[i] * z.sin[i] for i in indices)
    return functools.reduce(operator.mul, cosines, envelope)
