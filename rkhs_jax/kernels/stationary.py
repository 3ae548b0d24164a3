"""Stationary kernels, which depend only on x − z."""

from typing import override

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.pytree import positive, static
from rkhs_jax._runtime.types import ArrayInput
from rkhs_jax.backends.elementwise import exp_negative, log1p
from rkhs_jax.backends.pairs import Pairs
from rkhs_jax.kernels.base import ArrayField, IsotropicForm, Kernel, as_scalar
from rkhs_jax.kernels.distances import prepare_feature_sum, prepare_squared_distances
from rkhs_jax.kernels.matern import evaluate_matern, validate_nu
from rkhs_jax.kernels.vectors import as_matrices, as_per_feature_parameter, as_vectors


class RadialKernel(Kernel):
    """A function of r = ‖(x − z)/lengthscale‖. `lengthscale` is a scalar or has shape (d,)."""

    lengthscale: ArrayField = positive(default=1.0)
    is_standard = True

    def evaluate_profile(self, r2: jax.Array) -> jax.Array:
        """Evaluate the kernel at squared distances `r2`, which rounding can make just below 0."""
        raise NotImplementedError

    @property
    def is_smooth(self) -> bool:
        """Whether `profile` has a finite derivative at 0."""
        return True

    @override
    def __call__(self, x: ArrayInput, z: ArrayInput) -> jax.Array:
        x, z = as_vectors(x, z)
        scaled_difference = (x - z) / as_per_feature_parameter(self.lengthscale, "lengthscale", x)
        return self.evaluate_profile(jnp.sum(scaled_difference * scaled_difference))

    @override
    def prepare(self, X: jax.Array, Z: jax.Array) -> Pairs:
        X, Z = as_matrices(X, Z, self)
        return prepare_squared_distances(X, Z, self.lengthscale, self.is_smooth).map_entries(
            self.evaluate_profile
        )

    @override
    def get_isotropic_form(self) -> IsotropicForm | None:
        if jnp.size(self.lengthscale) > 1:
            return None
        return IsotropicForm(
            jnp.reshape(self.lengthscale, ()), self.is_smooth, self.evaluate_profile
        )


class Gaussian(RadialKernel):
    """k(x, z) = exp(−r²/2), with r = ‖(x − z)/lengthscale‖.

    Args:
        lengthscale: Positive. A scalar, or shape (d,) for one per feature.

    Example:
        >>> round(float(rk.kernels.Gaussian(lengthscale=2.0)(0.0, 1.0)), 3)
        0.882
    """

    @override
    def evaluate_profile(self, r2: jax.Array) -> jax.Array:
        return exp_negative(0.5 * r2)


class RationalQuadratic(RadialKernel):
    """k(x, z) = (1 + r²/(2 alpha))^−alpha, with r = ‖(x − z)/lengthscale‖.

    Args:
        lengthscale: Positive. A scalar, or shape (d,) for one per feature.
        alpha: A positive scalar. The kernel tends to the Gaussian as `alpha` grows.

    Example:
        >>> round(float(rk.kernels.RationalQuadratic(alpha=2.0)(0.0, 1.0)), 3)
        0.64
    """

    alpha: ArrayField = positive(default=1.0)

    @override
    def evaluate_profile(self, r2: jax.Array) -> jax.Array:
        alpha = as_scalar(self.alpha, "alpha").astype(r2.dtype)
        return exp_negative(alpha * log1p(r2 * (0.5 / alpha)))


class Matern(RadialKernel):
    """k(x, z) = 2^(1−nu) a^nu K_nu(a)/Γ(nu), with a = √(2 nu) ‖(x − z)/lengthscale‖.

    K_nu is the modified Bessel function of the second kind. The kernel is exp(−a) for nu = 0.5,
    (1 + a) exp(−a) for nu = 1.5, and the Gaussian for nu = inf.

    Args:
        lengthscale: Positive. A scalar, or shape (d,) for one per feature.
        nu: The smoothness: any positive number, or inf. It is static.

    Example:
        >>> round(float(rk.kernels.Matern(nu=0.5)(0.0, 1.0)), 3)
        0.368
    """

    nu: float = static(default=1.5, kw_only=True)

    @override
    def __post_init__(self) -> None:
        super().__post_init__()
        self.__dict__["nu"] = validate_nu(self.nu)

    @property
    @override
    def is_smooth(self) -> bool:
        # For 1 < nu < 1.5, the derivative at 0 is finite but varies too rapidly near 0.
        return self.nu >= 1.5

    @override
    def evaluate_profile(self, r2: jax.Array) -> jax.Array:
        return evaluate_matern(self.nu, r2)


class Laplacian(Kernel):
    """k(x, z) = exp(−‖(x − z)/lengthscale‖₁).

    Args:
        lengthscale: Positive. A scalar, or shape (d,) for one per feature.

    Example:
        >>> round(float(rk.kernels.Laplacian()([0.0, 0.0], [1.0, 1.0])), 3)
        0.135
    """

    lengthscale: ArrayField = positive(default=1.0)
    is_standard = True

    @override
    def __call__(self, x: ArrayInput, z: ArrayInput) -> jax.Array:
        x, z = as_vectors(x, z)
        differences = _compute_absolute_difference(x, z)
        return jnp.exp(
            -jnp.sum(differences / as_per_feature_parameter(self.lengthscale, "lengthscale", x))
        )

    @override
    def prepare(self, X: jax.Array, Z: jax.Array) -> Pairs:
        X, Z = as_matrices(X, Z, self)
        weight = 1 / as_per_feature_parameter(self.lengthscale, "lengthscale", X)
        return prepare_feature_sum(_compute_absolute_difference, X, Z, weight).map_entries(
            exp_negative
        )


@jax.custom_jvp
def _compute_absolute_difference(x: jax.Array, z: jax.Array) -> jax.Array:
    """Compute |x − z|, with derivative 0 at x = z, where that of `jnp.abs` is 1."""
    return jnp.abs(x - z)


@_compute_absolute_difference.defjvp
def _compute_absolute_difference_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    x, z = primals
    dx, dz = tangents
    return _compute_absolute_difference(x, z), jnp.sign(x - z) * (dx - dz)


class Periodic(Kernel):
    """k(x, z) = exp(−2 Σ sin²(π (x − z)/period) / lengthscale²), with the sum over features.

    Args:
        lengthscale: Positive. A scalar, or shape (d,) for one per feature.
        period: Positive. A scalar, or shape (d,) for one per feature.

    Example:
        >>> k = rk.kernels.Periodic(period=2.0)
        >>> [round(float(k(0.0, z)), 3) for z in (1.0, 2.0)]
        [0.135, 1.0]
    """

    lengthscale: ArrayField = positive(default=1.0)
    period: ArrayField = positive(default=1.0)
    is_standard = True

    @override
    def __call__(self, x: ArrayInput, z: ArrayInput) -> jax.Array:
        x, z = as_vectors(x, z)
        sines = jnp.sin(jnp.pi * (x - z) / as_per_feature_parameter(self.period, "period", x))
        lengthscale = as_per_feature_parameter(self.lengthscale, "lengthscale", x)
        return jnp.exp(-2 * jnp.sum((sines / lengthscale) ** 2))

    @override
    def prepare(self, X: jax.Array, Z: jax.Array) -> Pairs:
        """Map each feature to the unit circle, and apply the Gaussian kernel to the result."""
        X, Z = as_matrices(X, Z, self)
        period = as_per_feature_parameter(self.period, "period", X)
        lengthscale = as_per_feature_parameter(self.lengthscale, "lengthscale", X)
        if lengthscale.ndim:
            lengthscale = jnp.tile(lengthscale, 2)

        def embed_on_circles(points: jax.Array) -> jax.Array:
            angle = 2 * jnp.pi * jnp.fmod(points, period) / period  # `fmod` is exact.
            return jnp.hstack([jnp.cos(angle), jnp.sin(angle)])

        squared_chords = prepare_squared_distances(
            embed_on_circles(X), embed_on_circles(Z), lengthscale, smooth=True
        )
        return squared_chords.map_entries(lambda r2: exp_negative(0.5 * r2))
