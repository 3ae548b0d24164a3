"""The reproducing kernels of the spaces whose norms smoothing splines penalize.

A spline's penalty is 0 for linear functions. Each kernel therefore spans the functions that are
constrained to 0 at or near an origin, and provides the linear functions as its `null_space`.
Together they give a fit that does not depend on `origin` or `span`. Those two parameters only limit
rounding error, and their derivatives are 0.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self, override

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rkhs_jax._runtime.arrays import (
    as_array,
    canonicalize_array,
    get_array_namespace,
    get_concrete_value,
    require_finite,
    to_float,
)
from rkhs_jax._runtime.derivatives import detach
from rkhs_jax._runtime.pytree import Pytree, untuned
from rkhs_jax._runtime.types import ArrayInput
from rkhs_jax.backends.elementwise import log1p
from rkhs_jax.backends.pairs import Pairs, build_elementwise_pairs
from rkhs_jax.kernels.base import ArrayField, Kernel
from rkhs_jax.kernels.vectors import as_matrices, as_per_feature_parameter, as_vectors


class AffineBasis(Pytree):
    """The basis 1, (x − origin)/span of the linear functions, for `fit`'s `null_space`."""

    origin: jax.Array
    span: jax.Array

    def normalize_points(self, X: Float[Array, "... d"]) -> Float[Array, "... d"]:
        """Compute the normalized coordinates (X − origin)/span."""
        origin, span = jax.lax.stop_gradient((self.origin, self.span))
        return (X - as_per_feature_parameter(origin, "origin coordinate", X)) / span.astype(X.dtype)

    def __call__(self, x: ArrayInput) -> jax.Array:
        """Evaluate the d + 1 basis functions at the single point `x`."""
        u = self.normalize_points(as_vectors(x, x)[0])
        return jnp.concatenate([jnp.ones(1, u.dtype), u])


class _PointTerms(NamedTuple):
    """The per-point terms of a spline kernel. `CubicSpline` has only `coordinates`.

    For `ThinPlate`, k(u, v) = φ(u − v) − l(u)·q(v) − q(u)·l(v).
    """

    coordinates: Sequence[jax.Array]  # u: one array per feature.
    lagrange_basis: Sequence[jax.Array] = ()  # l(u): one array per anchor point.
    anchor_terms: Sequence[jax.Array] = ()  # q(u): one array per anchor point.


class SplineKernel(Kernel):
    """span^power · k(u, v), in the normalized coordinates u = (x − origin)/span."""

    origin: ArrayField = untuned(default=0.0)
    span: ArrayField = untuned(default=1.0)
    span_exponent: ClassVar[int]
    is_standard = True

    @override
    def __post_init__(self) -> None:
        origin = to_float(as_array(self.origin, "origin"))
        span = to_float(as_array(self.span, "span"))
        require_finite(origin.reshape(-1), "origin")
        if span.shape or (
            (concrete_span := get_concrete_value(span)) is not None
            and not 0 < concrete_span < np.inf
        ):
            raise ValueError(f"span must be a positive, finite scalar, but is {span}.")
        self.__dict__.update(origin=canonicalize_array(origin), span=canonicalize_array(span))

    @classmethod
    def around(cls, X: ArrayInput) -> Self:
        """Build the kernel whose `origin` and `span` match the bounding box of X.

        Args:
            X: The points, of shape (n,) or (n, d).

        Returns:
            A kernel with `origin` at the center of the box, and `span` half its longest side (or 1
                if all points are equal).
        """
        points = detach(to_float(as_array(X, "X")))
        if not points.shape or not points.size:
            raise ValueError(
                f"X must be non-empty, with one point per row, but has shape {points.shape}."
            )
        require_finite(points, "X")
        xp = get_array_namespace(points)
        points = xp.asarray(points).reshape(len(points), -1)
        lower = points.min(0)
        upper = points.max(0)
        span = (upper - lower).max() / 2
        return cls((lower + upper) / 2, xp.where(span > 0, span, 1))

    @property
    def null_space(self) -> AffineBasis:
        """The basis of the linear functions, to pass as `fit`'s `null_space`."""
        return AffineBasis(self.origin, self.span)

    def _compute_point_terms(self, U: Float[Array, "... d"]) -> _PointTerms:
        """Compute the per-point terms from the normalized coordinates U."""
        raise NotImplementedError

    def _evaluate_normalized(self, left: _PointTerms, right: _PointTerms) -> jax.Array:
        """Evaluate k(u, v) element-wise, without the factor span^power."""
        raise NotImplementedError

    def _evaluate_entries(self, left: _PointTerms, right: _PointTerms) -> jax.Array:
        values = self._evaluate_normalized(left, right)
        return jax.lax.stop_gradient(self.span).astype(values.dtype) ** self.span_exponent * values

    def _prepare_points(self, points: Float[Array, "... d"]) -> _PointTerms:
        return self._compute_point_terms(self.null_space.normalize_points(points))

    @override
    def __call__(self, x: ArrayInput, z: ArrayInput) -> jax.Array:
        x, z = as_vectors(x, z)
        return self._evaluate_entries(self._prepare_points(x), self._prepare_points(z))

    @override
    def prepare(self, X: jax.Array, Z: jax.Array) -> Pairs:
        X, Z = as_matrices(X, Z)
        rows = self._prepare_points(X)
        columns = self._prepare_points(Z)
        pairs = build_elementwise_pairs(self._evaluate_entries, rows, columns)
        return dataclasses.replace(pairs, rounding_error=4.0)


class CubicSpline(SplineKernel):
    """The kernel of ‖f‖² = ∫ f″² on functions of one variable with f = f′ = 0 at `origin`.

    k(x, z) = a²(3b − a)/6 for points on the same side of `origin` at distances a ≤ b from it, and 0
    for points on opposite sides. `CubicSpline.around(x)` centers `origin` in the data.

    Args:
        origin: A scalar. `tune` does not change it.
        span: A positive scalar, the scale of x − origin. It only affects rounding error.

    Example:
        >>> round(float(rk.kernels.CubicSpline()(1.0, 2.0)), 3)
        0.833
    """

    span_exponent = 3

    @override
    def _compute_point_terms(self, U: jax.Array) -> _PointTerms:
        if U.shape[-1] != 1:
            raise ValueError(
                f"CubicSpline takes one feature, but the points have {U.shape[-1]}. Use ThinPlate."
            )
        return _PointTerms([U[..., 0]])

    @override
    def _evaluate_normalized(self, left: _PointTerms, right: _PointTerms) -> jax.Array:
        (u,) = left.coordinates
        (v,) = right.coordinates
        # Unlike `abs` and `minimum`, `where` differentiates a single branch at a tie, so f″ is
        # correct at the knots.
        abs_u = jnp.where(u < 0, -u, u)
        abs_v = jnp.where(v < 0, -v, v)
        a = jnp.where(abs_u < abs_v, abs_u, abs_v)
        b = jnp.where(abs_u < abs_v, abs_v, abs_u)
        is_same_side = jnp.where(u < 0, v < 0, v >= 0)
        return is_same_side * a * a * (b / 2 - a / 6)


class ThinPlate(SplineKernel):
    """r² log r with r = ‖x − z‖, minus its linear interpolant in each argument at d + 1 points.

    These anchor points are `origin`, and `origin` shifted by `span` along each axis.
    `ThinPlate.around(X)` centers them in the data. In two dimensions, ‖f‖² is the bending energy
    ∫ ‖∇²f‖² divided by 8π.

    Args:
        origin: A scalar, or shape (d,). `tune` does not change it.
        span: A positive scalar. `tune` does not change it.

    Example:
        >>> rk.kernels.ThinPlate.around([[0.0, 0.0], [4.0, 2.0]])
        ThinPlate(origin=[2, 1], span=2)
    """

    span_exponent = 2

    @override
    def _compute_point_terms(self, U: jax.Array) -> _PointTerms:
        d = U.shape[-1]
        coordinates = [U[..., i] for i in range(d)]
        coordinate_sum = U.sum(-1)
        lagrange_basis = [1 - coordinate_sum, *coordinates]
        anchors = np.eye(d + 1, d, -1, U.dtype)
        phi_to_anchors = _compute_phi(jnp.square(U[..., None, :] - anchors).sum(-1))
        # φ is log 2 between any two shifted anchors, and 0 between all other pairs of anchors.
        interpolated_phi: list[jax.Array | int] = [
            0,
            *(math.log(2) * (coordinate_sum - coordinate) for coordinate in coordinates),
        ]
        anchor_terms = [phi_to_anchors[..., i] - interpolated_phi[i] / 2 for i in range(d + 1)]
        return _PointTerms(coordinates, lagrange_basis, anchor_terms)

    @override
    def _evaluate_normalized(self, left: _PointTerms, right: _PointTerms) -> jax.Array:
        d = len(left.coordinates)
        squares = (jnp.square(left.coordinates[i] - right.coordinates[i]) for i in range(d))

        def interpolate(u: _PointTerms, v: _PointTerms) -> jax.Array:
            return functools.reduce(jnp.add, map(jnp.multiply, u.lagrange_basis, v.anchor_terms))

        # Two separate sums are rounded alike for (x, z) and (z, x), also by fused multiply-adds.
        phi = _compute_phi(functools.reduce(jnp.add, squares))
        return phi - (interpolate(left, right) + interpolate(right, left))


def _compute_phi(r2: jax.Array) -> jax.Array:
    """Compute the radial basis function φ = r² log r, using the fast `log1p`."""
    eps = jnp.finfo(r2.dtype).eps
    return r2 / 2 * log1p(jnp.where(r2 < eps, eps, r2) - 1)
