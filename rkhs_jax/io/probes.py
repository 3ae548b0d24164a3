"""Recorded outputs of user-defined code, which verify that a template has the same code.

A probe holds some points, the values of a kernel or null space at them, and the arrays that its
functions closed over. The distances between the points span several orders of magnitude, so that
any lengthscale affects the values.
"""

import itertools
import math
import re
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from rkhs_jax._runtime.arrays import canonicalize_array, get_concrete_value, index_leaves, is_float
from rkhs_jax._runtime.precision import CPU_AND_GPU, round_to_float32, run_compiled
from rkhs_jax._runtime.pytree import is_array, iterate_nodes
from rkhs_jax._runtime.types import HostOrDeviceArray
from rkhs_jax._runtime.user_functions import FLOAT64_INDEX, TracedFunction, get_row_struct
from rkhs_jax.kernels.base import Kernel
from rkhs_jax.kernels.combinators import OnColumns
from rkhs_jax.space.function import Function
from rkhs_jax.space.null_space import NullSpace

type Component = Kernel | NullSpace

_PROBE_TOLERANCE = 1e-5  # Other hardware may round the user's float32 constants differently.
_FUNCTION_TOLERANCE = 1e-3  # Half of the error that a converged fit may have.
_MAX_POINT_ELEMENTS = 2**16  # The total size of a probe's points.
_MAX_BATCH_MEMBERS = 8
_MAX_CANDIDATE_SHAPES = 24  # Tried for a kernel without centers.
_INTERPOLATED_POINT_COUNT = 24


class Probe(TypedDict):
    """The keys are part of the file format."""

    points: np.ndarray
    members: list[list[int]]  # The index of each probed member of a batch.
    values: np.ndarray  # Shape (members, points, values per point).
    constants: list[np.ndarray]  # The closed-over arrays.
    batch: int  # The number of batch axes.
    frozen: bool  # Whether the functions had been traced, as they are after a fit.


class FunctionCheck(TypedDict):
    """The values of a function at the centers with indices `rows`. Also part of the file format."""

    rows: np.ndarray
    values: np.ndarray


class ProbeInputs(NamedTuple):
    points: np.ndarray
    batch_ndim: int


class _ProbeOutputs(NamedTuple):
    values: np.ndarray
    constants: list[np.ndarray]


def record_probe(component: Component, inputs: ProbeInputs) -> Probe:
    """Evaluate a kernel or null space at and between `inputs.points`."""
    points = _select_probe_points(inputs.points)
    arrays = filter(is_array, jax.tree.leaves(component))
    batch_shape = next((array.shape[: inputs.batch_ndim] for array in arrays), ())
    indices = _get_spaced_indices(math.prod(batch_shape), _MAX_BATCH_MEMBERS if batch_shape else 0)
    members = [[int(i) for i in np.unravel_index(index, batch_shape)] for index in indices] or [[]]
    outputs = _evaluate_members(component, points, members)
    return Probe(
        points=points,
        members=members,
        values=outputs.values,
        constants=outputs.constants,
        batch=inputs.batch_ndim,
        frozen=next(iterate_nodes(component, TracedFunction), None) is not None,
    )


def find_mismatch(component: Component, probe: Probe) -> str | None:
    """A description of how `component` differs from the probed one, or None if it matches."""
    expected = probe["values"]
    outputs = _evaluate_members(component, probe["points"], probe["members"])
    actual = outputs.values
    if actual.shape != expected.shape:
        return f"it returns {actual.shape[-1]} values per point instead of {expected.shape[-1]}"
    scale = np.abs(np.nan_to_num(expected, posinf=0, neginf=0), dtype=float)
    if isinstance(component, Kernel):  # |k(x, z)| ≤ √(k(x, x) k(z, z)).
        scale[..., 1] += np.sqrt(scale[..., 0] * np.roll(scale[..., 0], 1, -1))
    else:
        scale += scale.mean(1, keepdims=True)
    if (differs := ~_is_close(actual, expected, scale)).any():
        return f"it returns {actual[differs][0]:.7g} instead of {expected[differs][0]:.7g}"
    for saved in probe["constants"]:
        # JAX releases differ in which arrays they list as constants, so one may have no candidate.
        candidates = [c for c in outputs.constants if c.shape == saved.shape and c.ndim]
        if candidates and not any(_are_arrays_close(c, saved) for c in candidates):
            return f"it closes over other values in an array of shape {saved.shape}"
    return None


def restore_constants(component: Component, probe: Probe) -> Component:
    """Trace the functions of `component`, as a fit does, and give them the saved constants."""

    def restore_constant(constant: HostOrDeviceArray) -> HostOrDeviceArray:
        if not is_float(constant):
            return constant
        values = np.asarray(constant)
        candidates = [c for c in probe["constants"] if is_float(c) and _are_arrays_close(values, c)]
        nearest = min(candidates, key=lambda c: np.nansum(np.abs(values - c)), default=constant)
        return nearest if isinstance(component, Kernel) else canonicalize_array(nearest)

    def restore_node(node: object) -> object:
        return jax.tree.map(restore_constant, node) if isinstance(node, TracedFunction) else node

    traced = _trace_component(component, probe["points"])
    return jax.tree.map(restore_node, traced, is_leaf=lambda node: isinstance(node, TracedFunction))


def record_function_check(f: Function) -> FunctionCheck | None:
    """Some values of a float64 function, whose weights may amplify errors that a probe accepts."""
    if f.batch_shape or (f.remainder is None and f.weights.dtype != np.float64):
        return None
    rows = _get_spaced_indices(len(f.centers), 16).astype(np.int32)
    return FunctionCheck(rows=rows, values=_evaluate_at_centers(f, rows))


def matches_function_check(f: Function, rows: np.ndarray, expected: np.ndarray) -> bool:
    actual = _evaluate_at_centers(f, rows)
    atol = _FUNCTION_TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(actual, expected, rtol=0, atol=atol, equal_nan=True)


def _evaluate_at_centers(f: Function, rows: np.ndarray) -> np.ndarray:
    centers, _ = f.expansion
    return np.asarray(f(index_leaves(centers, rows)))


def generate_probe_inputs(kernel: Kernel) -> ProbeInputs | None:
    """Random points of a shape and dtype that `kernel` accepts, or None if none is found."""
    shapes = [fn.get_input_structs()[-1].shape for fn in iterate_nodes(kernel, TracedFunction)]
    shapes += [
        (max(max(k.columns) + 1, -min(k.columns)),) for k in iterate_nodes(kernel, OnColumns)
    ]
    shapes += [(3,), (), (2,), (1,)]
    shapes += [(size,) for leaf in jax.tree.leaves(kernel) for size in np.shape(leaf)]
    shapes = list(dict.fromkeys(shapes))
    for shape in itertools.islice(shapes, _MAX_CANDIDATE_SHAPES):
        for batch_ndim, dtype in itertools.product((0, 1), (np.float32, np.int32)):
            try:
                member = index_leaves(kernel, 0) if batch_ndim else kernel
                jax.eval_shape(lambda x, k=member: k(x, x).reshape(()), np.zeros(shape, dtype))
            except Exception as error:  # A shape error often contains the expected feature count.
                sizes = re.findall(r"\b[1-9]\d{0,5}\b", str(error))
                shapes += sorted({(int(size),) for size in sizes} - set(shapes))
            else:
                upper_bound = 2 if dtype == np.float32 else 4
                points = np.random.default_rng(0).uniform(0.1, upper_bound, (16, *shape))
                return ProbeInputs(points.astype(dtype), batch_ndim)
    return None


def _trace_component(component: Component, points: np.ndarray) -> Component:
    if isinstance(component, Kernel):
        return component.capture(get_row_struct(points))
    return component.capture(points)


def _get_spaced_indices(n: int, max_count: int) -> np.ndarray:
    """At most `max_count` evenly spaced indices in range(n)."""
    return np.linspace(0, n - 1, min(n, max_count)).astype(int)


def _select_probe_points(points: np.ndarray) -> np.ndarray:
    """A subset of `points`, followed by interpolated points if they are floating point.

    Those lie between the first point and the others, at geometrically increasing fractions.
    """
    points = points[_get_spaced_indices(len(points), max(_MAX_POINT_ELEMENTS // points[0].size, 8))]
    if not is_float(points):
        return points
    endpoints = points[np.arange(1, _INTERPOLATED_POINT_COUNT + 1) % len(points)].astype(float)
    if len(points) == 1:
        endpoints += np.random.default_rng(0).uniform(size=endpoints.shape)
    fractions = np.geomspace(1e-5, 1, len(endpoints)).reshape(-1, *[1] * (points.ndim - 1))
    interpolated = points[0] + fractions * (endpoints - points[0])
    return np.concatenate([points, interpolated.astype(points.dtype)])


def _evaluate_members(
    component: Component, points: np.ndarray, members: list[list[int]]
) -> _ProbeOutputs:
    """The values of each of these members of a batch, and the constants of the last one."""
    values = []
    for index in members:
        member = index_leaves(component, tuple(index)) if index else component
        member = _trace_component(member, points)
        result = run_compiled(
            _evaluate_component, member, points, dtype=np.float32, platforms=CPU_AND_GPU
        )
        values.append(get_concrete_value(round_to_float32(result)))
    constants = [
        np.asarray(constant)
        for fn in iterate_nodes(member, TracedFunction)
        for constant in fn.constants[FLOAT64_INDEX]
        if jax.dtypes.issubdtype(constant.dtype, np.number) or constant.dtype == bool
    ]
    return _ProbeOutputs(np.array(values), constants)


def _evaluate_component(component: Component, points: jax.Array) -> jax.Array:
    """Row i is the basis of a null space at xᵢ, or (k(xᵢ, xᵢ), k(xᵢ, xᵢ₋₁)) for a kernel."""
    dtype = jax.dtypes.canonicalize_dtype(np.float64)
    if not isinstance(component, Kernel):
        return component.compute_basis(points, dtype)
    evaluate_pairs = jax.vmap(jax.vmap(component, (None, 0)))
    with jax.default_matmul_precision("highest"):
        return evaluate_pairs(points, jnp.stack([points, jnp.roll(points, 1, 0)], 1)).astype(dtype)


def _are_arrays_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape or not is_float(expected):
        return np.array_equal(actual, expected)
    actual = actual.astype(float)
    expected = expected.astype(float)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool(_is_close(actual, expected, scale).all())


def _is_close(actual: np.ndarray, expected: np.ndarray, scale: np.ndarray | float) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        within_tolerance = np.abs(actual - expected) <= _PROBE_TOLERANCE * scale
    return within_tolerance | (actual == expected) | (np.isnan(actual) & np.isnan(expected))
