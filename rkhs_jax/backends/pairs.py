"""Two sets of points, prepared for the evaluation of a kernel on blocks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rkhs_jax._runtime.types import PyTree
from rkhs_jax.backends.elementwise import run_fused_loop
from rkhs_jax.backends.formula import Coordinates, Formula, combine_formulas

type Elementwise = Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Expansion:
    """K = profile(rows @ columnsᵀ), which keeps enough digits for a derivative if `accurate`."""

    rows: Float[Array, "n p"]
    columns: Float[Array, "m p"]
    accurate: jax.Array
    profile: Elementwise


def _build_no_formula(allow_matmul: bool) -> None:
    return None


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Prepared points, for which `compute_block(rows[i], columns[j])` is K(X[i], Z[j]).

    Attributes:
        rows: Arrays with one row for each point of X.
        columns: Arrays with one row for each point of Z.
        compute_intermediates: From some rows and columns to values such as a matrix product.
        values_per_pair: The numbers held for each pair while a block is computed.
        rounding_error: The relative error of an entry, in machine epsilons.
        finalize: The element-wise function from the intermediate values to the block.
        is_fused: Whether `compute_intermediates` holds nothing for each pair.
        expansion: The form from which a blocked product takes its derivatives.
        build_formula: Builds the form that an accelerator fuses, if the kernel has one. Its
            argument says whether terms may be computed by matrix products.
    """

    rows: PyTree
    columns: PyTree
    compute_intermediates: Callable[[PyTree, PyTree], PyTree]
    values_per_pair: int = 1
    rounding_error: float | jax.Array = 1.0
    finalize: Callable[[PyTree], jax.Array] | None = None
    is_fused: bool = False
    expansion: Expansion | None = None
    build_formula: Callable[[bool], Formula | None] = _build_no_formula

    def compute_block(self, rows: PyTree, columns: PyTree) -> jax.Array:
        """The block of K for these rows and columns."""
        intermediates = self.compute_intermediates(rows, columns)
        return (
            intermediates if self.finalize is None else run_fused_loop(self.finalize, intermediates)
        )

    def compute_entries(self, intermediates: PyTree) -> jax.Array:
        """The block of K from its intermediate values, to be fused with more element-wise work."""
        return intermediates if self.finalize is None else self.finalize(intermediates)

    def map_entries(self, fn: Elementwise) -> "Pairs":
        """With `fn` applied to each entry."""
        expansion = inner = self.expansion
        if inner is not None:
            expansion = dataclasses.replace(inner, profile=lambda value: fn(inner.profile(value)))
        return dataclasses.replace(
            self,
            finalize=lambda intermediates: fn(self.compute_entries(intermediates)),
            expansion=expansion,
            build_formula=functools.partial(_build_combined_formula, fn, [self]),
        )

    def scale_entries(self, row_factors: jax.Array, column_factors: jax.Array) -> "Pairs":
        """With each entry multiplied by a factor of its row and one of its column."""
        factors = build_elementwise_pairs(
            lambda a, b: (a, b), row_factors.ravel(), column_factors.ravel()
        )

        def build_formula(allow_matmul: bool) -> Formula:
            term = Coordinates(factors.rows[:, None], factors.columns[:, None])
            return Formula((term,), lambda value: (*value.row, *value.column))

        factors = dataclasses.replace(factors, build_formula=build_formula)
        return combine_pairs(
            lambda K, f: K * f[0].astype(K.dtype) * f[1].astype(K.dtype), self, factors
        )


class PairwiseKernel(Protocol):
    """What a back end needs of a kernel."""

    def prepare(self, X: jax.Array, Z: jax.Array) -> Pairs: ...


def build_elementwise_pairs(
    fn: Callable[[PyTree, PyTree], PyTree], rows: PyTree, columns: PyTree
) -> Pairs:
    """The entries fn(rows, columns), for an element-wise function of `broadcast_points`."""
    return Pairs(rows, columns, broadcast_points, finalize=lambda both: fn(*both), is_fused=True)


def broadcast_points[R, C](rows: R, columns: C) -> tuple[R, C]:
    """With the points along the last two axes, where they broadcast to a block."""
    return (
        jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1)[..., :, None], rows),
        jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1)[..., None, :], columns),
    )


def combine_pairs(fn: Callable[..., jax.Array], *parts: Pairs) -> Pairs:
    """An element-wise function of the entries of several blocks."""
    return Pairs(
        [part.rows for part in parts],
        [part.columns for part in parts],
        lambda rows, columns: [
            p.compute_intermediates(x, z) for p, x, z in zip(parts, rows, columns, strict=True)
        ],
        values_per_pair=max(part.values_per_pair for part in parts),
        rounding_error=functools.reduce(jnp.maximum, [part.rounding_error for part in parts]),
        finalize=lambda intermediates: fn(*map(Pairs.compute_entries, parts, intermediates)),
        is_fused=all(part.is_fused for part in parts),
        build_formula=functools.partial(_build_combined_formula, fn, list(parts)),
    )


def _build_combined_formula(
    fn: Callable[..., jax.Array], parts: list[Pairs], allow_matmul: bool
) -> Formula | None:
    formulas = [formula for part in parts if (formula := part.build_formula(allow_matmul))]
    return combine_formulas(fn, formulas) if len(formulas) == len(parts) else None
