"""A kernel as a scalar function of a few terms, the form that a fused product evaluates."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rkhs_jax._runtime.arrays import is_float
from rkhs_jax._runtime.pytree import Pytree
from rkhs_jax._runtime.types import PyTree

#: From this many features on, a matrix product on tensor cores beats a sum over the features.
MIN_MATMUL_FEATURES = 4
#: The features of a point that a thread can hold in registers.
MAX_COORDINATES = 32
#: The largest ‖z‖², in lengthscales, at which ‖x‖² + ‖z‖² − 2x·z keeps enough digits, by item size.
MAX_SQUARED_NORM = {4: 128.0, 8: 1e5}
#: Up to this many features, tensor cores compute that sum without cancellation, at a greater width.
MAX_COMPENSATED_FEATURES = 16
_MAX_COMPENSATED_SQUARED_NORM = 1024.0


class Term(Pytree):
    """A quantity for each pair of a row and a column."""

    rows: Float[Array, "n p"]
    columns: Float[Array, "m q"]

    def transpose(self) -> "Term":
        return type(self)(self.columns, self.rows)


class SquaredDistance(Term):
    """‖rows[i] − columns[j]‖², computed by a matrix product. Both are centered on one origin."""


class InnerProduct(Term):
    """rows[i] · columns[j], computed by a matrix product."""


class Coordinates(Term):
    """The entries of rows[i] and of columns[j], for a profile that reads them one at a time."""


class CoordinateValues(NamedTuple):
    """The value of `Coordinates` for one pair: p and q scalars."""

    row: list[jax.Array]
    column: list[jax.Array]


type TermValue = jax.Array | CoordinateValues


@dataclasses.dataclass(frozen=True)
class Formula:
    """K[i, j] = profile(the value of each term for the pair i, j).

    Attributes:
        terms: The quantities that the kernel depends on.
        profile: A function of scalars, which may close over the kernel's parameters.
        conditions: Boolean scalars. If one is false, a matrix product would lose too many digits.
    """

    terms: tuple[Term, ...]
    profile: Callable[..., PyTree]
    conditions: tuple[jax.Array, ...] = ()


def combine_formulas(fn: Callable[..., jax.Array], parts: Sequence[Formula]) -> Formula:
    """The formula of an element-wise function of several kernels."""

    def profile(*values: TermValue) -> jax.Array:
        remaining = iter(values)
        return fn(*(part.profile(*itertools.islice(remaining, len(part.terms))) for part in parts))

    terms = tuple(term for part in parts for term in part.terms)
    return Formula(terms, profile, tuple(test for part in parts for test in part.conditions))


def build_feature_sum(
    term: Callable[[jax.Array, jax.Array], jax.Array],
    X: Float[Array, "n d"],
    Z: Float[Array, "m d"],
    weights: Float[Array, " d"] | None = None,
) -> Formula | None:
    """Σₖ weights[k] · term(xₖ, zₖ), or None for more features than a thread can hold."""
    if X.shape[1] > MAX_COORDINATES or not is_float(X):
        return None
    scalars = [] if weights is None else list(weights)

    def profile(value: CoordinateValues) -> jax.Array:
        terms = map(term, value.row, value.column)
        return functools.reduce(
            operator.add, map(operator.mul, scalars, terms) if scalars else terms
        )

    return Formula((Coordinates(X, Z),), profile)


def build_squared_distance(
    A: Float[Array, "n d"], B: Float[Array, "m d"], unit: jax.Array | float
) -> Formula:
    """‖a − b‖² by a matrix product, where unit · ‖a − b‖² is in squared lengthscales."""
    is_compensated = A.shape[1] <= MAX_COMPENSATED_FEATURES
    limit = _MAX_COMPENSATED_SQUARED_NORM if is_compensated else MAX_SQUARED_NORM[4]
    conditions = tuple(unit * jnp.sum(P * P, 1).max() <= limit for P in (A, B))
    return Formula((SquaredDistance(A, B),), lambda r2: r2, conditions)


def build_inner_product(
    X: Float[Array, "n d"], Z: Float[Array, "m d"], allow_matmul: bool
) -> Formula | None:
    """x·z."""
    if not allow_matmul or X.shape[1] < MIN_MATMUL_FEATURES:
        return build_feature_sum(operator.mul, X, Z)

    def fits_float16(points: jax.Array) -> jax.Array:
        """Whether each point keeps 22 bits when the largest is scaled to the top of the range."""
        sizes = jnp.abs(points).max(1)
        return jnp.all((sizes == 0) | (sizes > 2.0**-16 * sizes.max()))

    return Formula((InnerProduct(X, Z),), lambda value: value, (fits_float16(X), fits_float16(Z)))
