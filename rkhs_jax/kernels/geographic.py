"""A kernel on the surface of the Earth."""

import math
from typing import NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.pytree import positive, static
from rkhs_jax._runtime.types import HostOrDeviceArray
from rkhs_jax.backends.elementwise import evaluate_polynomial
from rkhs_jax.backends.pairs import Pairs, build_elementwise_pairs
from rkhs_jax.kernels.base import ArrayField, as_scalar
from rkhs_jax.kernels.domain import RestrictedDomainKernel
from rkhs_jax.kernels.matern import evaluate_matern, validate_nu
from rkhs_jax.kernels.vectors import as_matrices

EARTH_RADIUS_KM = 6371.0  # The mean radius.
KM_PER_DEGREE = EARTH_RADIUS_KM * math.pi / 180


class _Locations(NamedTuple):
    """The per-point terms of the haversine formula. Angles are in degrees."""

    latitude: jax.Array
    longitude: jax.Array
    cos_latitude: jax.Array


class Geographic(RestrictedDomainKernel):
    """A Matérn kernel, by default the Gaussian, of the chordal distance between points on Earth.

    A point is (latitude, longitude) in degrees, from −90 to 90 and from −180 to 360. With the
    great-circle distance instead of the chord, a smooth kernel would be indefinite.

    Args:
        lengthscale: A positive scalar, in kilometers.
        nu: The smoothness, as for `Matern`. It is static.

    Example:
        >>> london, paris = [51.5, -0.1], [48.9, 2.4]
        >>> round(float(rk.kernels.Geographic(lengthscale=500.0)(london, paris)), 2)
        0.79
    """

    lengthscale: ArrayField = positive(default=1000.0)
    nu: float = static(default=math.inf, kw_only=True)
    is_standard = True

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        lengthscale = as_scalar(self.lengthscale, "Geographic's lengthscale")
        self.__dict__.update(lengthscale=lengthscale, nu=validate_nu(self.nu))

    @property
    @override
    def domain_description(self) -> str:
        return "a latitude from -90 to 90 and then a longitude from -180 to 360, in degrees"

    @override
    def is_in_domain[A: (jax.Array, np.ndarray)](self, X: A) -> A:
        if X.shape[1] != 2:
            raise ValueError(
                f"Geographic takes a latitude and a longitude, but the points have {X.shape[1]} "
                "features. Use OnColumns to select two."
            )
        return (X >= np.array([-90, -180])) & (X <= np.array([90, 360]))  # noqa: SIM300

    @override
    def get_lengthscales(self) -> list[HostOrDeviceArray]:
        return [kilometers / KM_PER_DEGREE for kilometers in super().get_lengthscales()]

    @override
    def prepare(self, X: jax.Array, Z: jax.Array) -> Pairs:
        X, Z = as_matrices(X, Z, self)
        scaled_diameter = 2 * EARTH_RADIUS_KM / self.lengthscale.astype(X.dtype)

        def prepare_locations(points: jax.Array) -> _Locations:
            latitude, longitude = (points * self.compute_validity_factor(points, X.dtype)).T
            return _Locations(latitude, longitude, _compute_sine(90 - jnp.abs(latitude)))

        pairs = build_elementwise_pairs(
            _compute_haversine, prepare_locations(X), prepare_locations(Z)
        )
        return pairs.map_entries(lambda h: evaluate_matern(self.nu, scaled_diameter**2 * h))


def _compute_haversine(x: _Locations, z: _Locations) -> jax.Array:
    """Compute (chord/diameter)² from angle differences, which is accurate at a few meters."""
    turns = jax.lax.round((x.longitude - z.longitude) / 360, jax.lax.RoundingMethod.TO_NEAREST_EVEN)
    longitude_difference = (x.longitude - 180 * turns) - (z.longitude + 180 * turns)
    return (
        _compute_sine((x.latitude - z.latitude) / 2) ** 2
        + x.cos_latitude * z.cos_latitude * _compute_sine(longitude_difference / 2) ** 2
    )


def _compute_sine(degrees: jax.Array) -> jax.Array:
    """Compute the sine for |degrees| ≤ 90 by its Taylor series, which vectorizes on a CPU."""
    radians = degrees * (math.pi / 180)
    term_count = 6 if degrees.dtype == np.float32 else 11
    coefficients = [(-1) ** i / math.factorial(2 * i + 1) for i in range(term_count)]
    return radians * evaluate_polynomial(coefficients, radians * radians)
