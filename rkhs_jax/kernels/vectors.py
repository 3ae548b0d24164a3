"""Conversion of points to flat real vectors, and of parameters to one value per feature."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from rkhs_jax._runtime.arrays import get_float_dtype
from rkhs_jax._runtime.types import ArrayInput


def as_vectors(x: ArrayInput, z: ArrayInput) -> tuple[jax.Array, jax.Array]:
    """Convert two single points to floating-point vectors of shape (d,)."""
    X, Z = as_matrices(jnp.asarray(x)[None], jnp.asarray(z)[None])
    return X[0], Z[0]


def flatten_points(X: Any) -> Any:
    """Flatten each point: reshape (n, ...) to (n, d), and keep the dtype."""
    return X.reshape(len(X), math.prod(X.shape[1:]))


def flatten_point_sets[A: (jax.Array, np.ndarray)](X: A, Z: A) -> tuple[A, A]:
    """Reshape X to (n, d) and Z to (m, d), or raise if their feature counts differ."""
    X = flatten_points(X)
    Z = flatten_points(Z)
    if X.shape[1] != Z.shape[1]:
        raise ValueError(
            "Both arguments of a kernel must have the same number of features, but have "
            f"{X.shape[1]} and {Z.shape[1]}."
        )
    return X, Z


def as_matrices(
    X: Shaped[Array, "n ..."], Z: Shaped[Array, "m ..."], *parameters: object
) -> tuple[Float[Array, "n d"], Float[Array, "m d"]]:
    """Flatten X and Z, and cast them to the float dtype that they and `parameters` promote to."""
    dtype = get_float_dtype(X, Z, parameters)
    X, Z = flatten_point_sets(X, Z)
    return X.astype(dtype), Z.astype(dtype)


def as_per_feature_parameter(
    parameter: jax.Array, name: str, points: Float[Array, "... d"]
) -> jax.Array:
    """Reshape the parameter `name` to () or (d,), and cast it to the dtype of `points`."""
    d = points.shape[-1]
    size = jnp.size(parameter)
    if size not in (1, d):
        raise ValueError(f"The kernel has {size} {name}s, but the points have {d} features.")
    return jnp.reshape(parameter, () if size == 1 else d).astype(points.dtype)
