"""K @ V, its tangent and its cotangents, each as one or two `Reduction`s.

For K = φ(θ, S), with terms S = a·b, and the cotangent W of K @ V:

    tangent     (φ_θ θ̇ + φ_S (ȧ·b + a·ḃ)) @ V + K @ V̇
    row pass    ā = (φ_S ∘ WVᵀ) @ b, and θ̄ = Σ φ_θ ∘ WVᵀ
    column pass b̄ = (φ_S ∘ WVᵀ)ᵀ @ a, and V̄ = Kᵀ @ W
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rkhs_jax._runtime.derivatives import restrict_arguments
from rkhs_jax.backends.formula import (
    Coordinates,
    CoordinateValues,
    InnerProduct,
    SquaredDistance,
    Term,
    TermValue,
)
from rkhs_jax.backends.gpu.reduction import Outputs, Reducer, Reduction

#: Up to this many columns, multiplying each entry by each weight beats a matrix product.
MAX_SUMMED_COLUMNS = 4

type _Profile = Callable[[list[jax.Array], Sequence[TermValue]], jax.Array]
type _Entries = Callable[[list[jax.Array], list[TermValue]], list[jax.Array]]


class Operands(NamedTuple):
    """The arrays of a product."""

    parameters: list[jax.Array]
    terms: list[Term]
    weights: jax.Array


class Subset(NamedTuple):
    """Some of the `Operands`, or their tangents or cotangents, with None for each of the others."""

    parameters: Sequence[jax.Array | None]
    terms: list[Term]
    weights: jax.Array | None


def compute_product(reduce: Reducer, profile: _Profile, operands: Operands) -> jax.Array:
    """K @ V."""
    parameters, terms, V = operands
    return _multiply(reduce, lambda *args: [profile(*args)], parameters, terms, [V])[0]


def compute_tangent(
    reduce: Reducer, profile: _Profile, operands: Operands, tangents: Subset
) -> jax.Array:
    """The tangent of K @ V."""
    parameters, terms, V = operands
    parameter_tangents = jax.tree.leaves(tangents.parameters)
    tangent_terms = list(map(_build_tangent_terms, terms, tangents.terms))
    mask = _get_mask(terms, tangents)

    def compute_entries(scalars: list[jax.Array], values: list[TermValue]) -> list[jax.Array]:
        primals = scalars[: len(parameters)], values[: len(terms)]
        remaining = iter(values[len(terms) :])
        directions = scalars[len(parameters) :]
        for term, group in zip(terms, tangent_terms, strict=True):
            parts = jax.tree.leaves([next(remaining) for _ in group])
            is_summed = parts and not isinstance(term, Coordinates)
            directions += [functools.reduce(operator.add, parts)] if is_summed else parts
        K, K_dot = jax.jvp(*_restrict_profile(profile, primals, mask), directions)
        return [K_dot] * any(mask) + [K] * (tangents.weights is not None)

    weights = [V] * any(mask) + jax.tree.leaves(tangents.weights)
    all_terms = [*terms, *itertools.chain(*tangent_terms)]
    products = _multiply(
        reduce, compute_entries, parameters + parameter_tangents, all_terms, weights
    )
    return functools.reduce(operator.add, products)


def compute_cotangents(
    reduce: Reducer, profile: _Profile, operands: Operands, selected: Subset, W: jax.Array
) -> Subset:
    """The cotangents of the operands that are not None in `selected`."""
    parameters, terms, V = operands

    def transposed_profile(parameters: list[jax.Array], values: Sequence[TermValue]) -> jax.Array:
        return profile(
            parameters,
            [CoordinateValues(*v[::-1]) if isinstance(v, CoordinateValues) else v for v in values],
        )

    def transpose_all(terms: list[Term]) -> list[Term]:
        return [term.transpose() for term in terms]

    # The parameters' cotangents come with the pass that is needed in any case.
    no_parameters = jax.tree.map(lambda _: None, selected.parameters)
    has_row_pass = any(term.rows is not None for term in selected.terms)
    row_selection = Subset(
        selected.parameters if has_row_pass else no_parameters, selected.terms, None
    )
    column_selection = Subset(
        no_parameters if has_row_pass else selected.parameters,
        transpose_all(selected.terms),
        selected.weights,
    )
    by_rows = _pull_back(reduce, profile, operands, row_selection, W)
    transposed = Operands(parameters, transpose_all(terms), W)
    by_columns = _pull_back(reduce, transposed_profile, transposed, column_selection, V)
    return Subset(
        (by_rows if has_row_pass else by_columns).parameters,
        [a.replace(columns=b.rows) for a, b in zip(by_rows.terms, by_columns.terms, strict=True)],
        by_columns.weights,
    )


def _pull_back(
    reduce: Reducer, profile: _Profile, operands: Operands, selected: Subset, W: jax.Array
) -> Subset:
    """The gradient of Σ K ∘ WVᵀ in the selected parameters, in the terms' rows, and in W."""
    parameters, terms, V = operands
    selected = selected._replace(terms=[term.replace(columns=None) for term in selected.terms])
    mask = _get_mask(terms, selected)
    # With one column, WVᵀ is a factor for each row and one for each column.
    is_rank_one = V.shape[1] == 1
    row_factor, column_factor = (W, V) if is_rank_one else (1, jnp.ones_like(V[:, :1]))
    pairing_type = Coordinates if V.shape[1] <= MAX_SUMMED_COLUMNS else InnerProduct
    pairing = [pairing_type(W, V)] if any(mask) and not is_rank_one else []

    def compute_entries(parameters: list[jax.Array], values: list[TermValue]) -> list[jax.Array]:
        restricted, primals = _restrict_profile(profile, (parameters, values[: len(terms)]), mask)
        K, pull = jax.vjp(restricted, *primals)
        cotangent = values[-1] if pairing else jnp.ones_like(K)
        if isinstance(cotangent, CoordinateValues):
            cotangent = functools.reduce(operator.add, map(operator.mul, *cotangent))
        entries = [x for g in pull(cotangent) for x in (g.ravel() if g.size > 1 else [g])]
        return [*entries, *[K] * (selected.weights is not None)]

    weights = [column_factor] * sum(p.size for p in jax.tree.leaves(selected.parameters))
    for term, selection in zip(terms, selected.terms, strict=True):
        if selection.rows is not None and isinstance(term, Coordinates):
            weights += [column_factor] * term.rows.shape[1]
        elif selection.rows is not None:
            weights.append(column_factor * _get_column_factors(term))
    weights += [V] * (selected.weights is not None)
    if not weights:
        return selected
    results = iter(_multiply(reduce, compute_entries, parameters, terms + pairing, weights))

    def read_parameter(parameter: jax.Array) -> jax.Array:
        sums = [jnp.sum(row_factor * next(results)) for _ in range(parameter.size)]
        return jnp.stack(sums).reshape(parameter.shape)

    def read_rows(term: Term) -> jax.Array:
        if isinstance(term, Coordinates):
            return row_factor * jnp.hstack(list(itertools.islice(results, term.rows.shape[1])))
        pull = jax.vjp(functools.partial(_get_row_factors, term), term.rows)[1]
        return pull(row_factor * next(results))[0]

    return Subset(
        jax.tree.map(read_parameter, selected.parameters),
        [
            selection if selection.rows is None else selection.replace(rows=read_rows(term))
            for term, selection in zip(terms, selected.terms, strict=True)
        ],
        next(results, None),
    )


def _get_row_factors(term: Term, row_tangents: jax.Array) -> jax.Array:
    """The tangent of a term in its rows is `_get_row_factors` @ `_get_column_factors`ᵀ."""
    if not isinstance(term, SquaredDistance):
        return row_tangents
    return 2 * jnp.hstack([-row_tangents, jnp.sum(row_tangents * term.rows, 1, keepdims=True)])


def _get_column_factors(term: Term) -> jax.Array:
    if not isinstance(term, SquaredDistance):
        return term.columns
    return jnp.hstack([term.columns, jnp.ones_like(term.columns[:, :1])])


def _build_tangent_terms(term: Term, tangent: Term) -> list[Term]:
    """Terms whose values are the tangents of coordinates, or add up to the tangent of `term`."""
    sides = [
        (side, direction.rows, is_transposed)
        for side, direction, is_transposed in (
            (term, tangent, False),
            (term.transpose(), tangent.transpose(), True),
        )
        if direction.rows is not None
    ]
    results = []
    for side, rows, is_transposed in sides:
        part: Term
        if isinstance(term, Coordinates):
            part = Coordinates(rows, side.columns[:, :0])
        else:
            part = InnerProduct(_get_row_factors(side, rows), _get_column_factors(side))
        results.append(part.transpose() if is_transposed else part)
    return results


def _get_mask(terms: list[Term], selected: Subset) -> list[bool]:
    """For each scalar argument of the profile, whether it depends on a selected operand."""
    mask = [parameter is not None for parameter in selected.parameters]
    for term, selection in zip(terms, selected.terms, strict=True):
        in_rows, in_columns = selection.rows is not None, selection.columns is not None
        if isinstance(term, Coordinates):
            mask += [in_rows] * term.rows.shape[1] + [in_columns] * term.columns.shape[1]
        else:
            mask.append(in_rows or in_columns)
    return mask


def _restrict_profile(
    profile: _Profile, arguments: tuple[list[jax.Array], list[TermValue]], mask: list[bool]
) -> tuple[Callable[..., jax.Array], list[jax.Array]]:
    """The profile as a function of the masked scalars alone, and their values."""
    leaves, treedef = jax.tree.flatten(arguments)
    restricted = restrict_arguments(
        lambda *scalars: profile(*jax.tree.unflatten(treedef, scalars)), leaves, mask
    )
    return restricted, list(itertools.compress(leaves, mask))


def _multiply(
    reduce: Reducer,
    compute_entries: _Entries,
    parameters: list[jax.Array],
    terms: list[Term],
    weights: list[jax.Array],
) -> list[jax.Array]:
    """Each matrix of `compute_entries` times its weights. A few columns become row sums."""
    is_summed = [V.shape[1] <= MAX_SUMMED_COLUMNS for V in weights]
    narrow = {id(V): V for V in itertools.compress(weights, is_summed)}  # Each is read once.
    no_rows = terms[0].rows[:, :0]

    def compute_outputs(parameters: list[jax.Array], values: list[TermValue]) -> Outputs:
        weight_values = dict(zip(narrow, map(jax.tree.leaves, values[len(terms) :]), strict=True))
        outputs = Outputs([], [])
        for entry, V in zip(
            compute_entries(parameters, values[: len(terms)]), weights, strict=True
        ):
            if id(V) in narrow:
                outputs.summed.extend(entry.reshape(()) * v for v in weight_values[id(V)])
            else:
                outputs.multiplied.append(entry)
        return outputs

    all_terms = terms + [Coordinates(no_rows, V) for V in narrow.values()]
    wide = [V for V in weights if id(V) not in narrow]
    sums, products = map(iter, reduce(Reduction(compute_outputs, parameters, all_terms, wide)))
    return [
        jnp.stack(list(itertools.islice(sums, V.shape[1])), 1)
        if id(V) in narrow
        else next(products)
        for V in weights
    ]
