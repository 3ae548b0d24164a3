"""The one operation of the GPU back ends: sums over the columns of implicit matrices."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rkhs_jax._runtime.jax_internals import Jaxpr, compute_jaxpr_key, eval_jaxpr, trace_to_jaxpr
from rkhs_jax._runtime.types import PyTree
from rkhs_jax.backends.formula import Coordinates, CoordinateValues, Formula, Term, TermValue


class Outputs(NamedTuple):
    """One value for each matrix of a `Reduction`: its entry for one pair, or its result."""

    summed: list[jax.Array]  # Each row is summed. A result has shape (n,).
    multiplied: list[jax.Array]  # Multiplied by its weights. A result has shape (n, c).


@dataclasses.dataclass(frozen=True)
class Reduction:
    """Row sums and products of n × m matrices whose entries depend on the same terms.

    Attributes:
        compute_entries: From the parameters and the terms' values for one pair to the matrices'
            entries. It closes over no tracer. For `pad_columns`, each `summed` entry must have as a
            factor a coordinate of a term whose rows have no coordinates.
        parameters: The kernel's parameters.
        terms: At least one term.
        weights: The right operand of each `multiplied` matrix.
    """

    compute_entries: Callable[[list[jax.Array], list[TermValue]], Outputs]
    parameters: list[jax.Array]
    terms: list[Term]
    weights: list[Float[Array, "m c"]]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.terms[0].rows), len(self.terms[0].columns)

    def pad_columns(self, multiple: int) -> "Reduction":
        """With copies of the last column, of weight 0. A column of zeros could set a scale."""
        padding = (0, -self.shape[1] % multiple), (0, 0)

        def pad_term(term: Term) -> Term:
            mode = "edge" if term.rows.shape[1] else "constant"
            return term.replace(columns=jnp.pad(term.columns, padding, mode))

        weights = [jnp.pad(V, padding) for V in self.weights]
        return dataclasses.replace(self, terms=list(map(pad_term, self.terms)), weights=weights)

    def trace_entries(self) -> Jaxpr:
        """`compute_entries` as a program whose inputs are the parameters and the terms' scalars."""
        return jax.make_jaxpr(self.compute_entries)(self.parameters, _get_value_structs(self.terms))


type Reducer = Callable[[Reduction], Outputs]


@dataclasses.dataclass(frozen=True)
class Profile:
    """A formula's profile as a function of its parameters too. Equal programs compare equal."""

    key: Hashable = dataclasses.field(repr=False)
    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)

    def __call__(self, parameters: list[jax.Array], values: Sequence[TermValue]) -> jax.Array:
        return eval_jaxpr(self.jaxpr, parameters, *jax.tree.leaves(values))[0]


def trace_profile(formula: Formula) -> tuple[Profile, list[jax.Array]]:
    """The profile, and the parameters that it closed over."""
    traced = trace_to_jaxpr(formula.profile, *_get_value_structs(formula.terms))
    parameters = list(map(jnp.asarray, traced.constants))
    # The key omits derivative rules, which differ wherever the lookup tables do.
    tables = tuple(
        c.tobytes() for c in traced.constants if isinstance(c, np.ndarray) and c.size > 1
    )
    return Profile((compute_jaxpr_key(traced.jaxpr), tables), traced.jaxpr), parameters


def _get_value_structs(terms: Sequence[Term]) -> list[PyTree]:
    """The shape and dtype of each term's value for one pair, to trace a function of them."""

    def get_struct(term: Term) -> PyTree:
        scalar: PyTree = jax.ShapeDtypeStruct((), term.rows.dtype)
        if isinstance(term, Coordinates):
            return CoordinateValues([scalar] * term.rows.shape[1], [scalar] * term.columns.shape[1])
        return scalar

    return list(map(get_struct, terms))
