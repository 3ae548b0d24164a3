"""The JAX primitive of the fused product.

One primitive stands for the product, its tangent and its cotangents, so that each transformation
maps a fused pass to a fused pass. The back end is chosen at lowering, when the platform is known.
"""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from rkhs_jax._runtime import jax_internals as internals
from rkhs_jax._runtime.derivatives import restrict_arguments
from rkhs_jax.backends.config import DeviceConfig
from rkhs_jax.backends.formula import Formula
from rkhs_jax.backends.gpu.derivatives import (
    Operands,
    Subset,
    compute_cotangents,
    compute_product,
    compute_tangent,
)
from rkhs_jax.backends.gpu.reduction import Profile, Reducer, trace_profile
from rkhs_jax.backends.gpu.selection import select_reducer
from rkhs_jax.backends.gpu.xla_reduction import reduce_with_xla

_logger = logging.getLogger(__name__)

type _Tangent = jax.Array | internals.ZeroTangent


@dataclasses.dataclass(frozen=True)
class _Operation:
    """What the primitive computes from the leaves of `Operands`, followed by its linear inputs.

    Attributes:
        mode: The "tangent" takes the tangents of the `selected` leaves. The "cotangent" takes the
            product's cotangent, and returns those of the `selected` leaves.
    """

    mode: Literal["product", "tangent", "cotangent"]
    treedef: PyTreeDef
    config: DeviceConfig
    profile: Profile
    selected: tuple[bool, ...] = ()

    def evaluate(self, reduce: Reducer, *inputs: jax.Array) -> list[jax.Array]:
        leaves, linear_inputs = self.split_inputs(inputs)
        common = reduce, self.profile, self.treedef.unflatten(leaves)
        match self.mode:
            case "product":
                return [compute_product(*common)]
            case "tangent":
                tangents = Subset(*self.treedef.unflatten(_scatter(linear_inputs, self.selected)))
                return [compute_tangent(*common, tangents)]
            case "cotangent":
                selected = _scatter(list(itertools.compress(leaves, self.selected)), self.selected)
                selection = Subset(*self.treedef.unflatten(selected))
                return jax.tree.leaves(compute_cotangents(*common, selection, *linear_inputs))

    def evaluate_differentiably(self, *inputs: jax.Array) -> list[jax.Array]:
        """On tiles in the inputs' own precision, from which JAX derives any other derivative."""
        reduce = functools.partial(reduce_with_xla, tile_area=self.config.tile_area, split=False)
        return self.evaluate(reduce, *inputs)

    def split_inputs[T](self, inputs: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
        return inputs[: self.treedef.num_leaves], inputs[self.treedef.num_leaves :]

    def bind(self, *inputs: jax.Array) -> list[jax.Array]:
        return _fused_product_p.bind(*inputs, operation=self)


def multiply_formula(formula: Formula, V: jax.Array, config: DeviceConfig) -> jax.Array:
    """K @ V for the kernel matrix that `formula` defines, whatever its conditions."""
    profile, parameters = trace_profile(formula)
    leaves, treedef = jax.tree.flatten(Operands(parameters, list(formula.terms), V))
    return _Operation("product", treedef, config, profile).bind(*leaves)[0]


def _scatter[T](values: Sequence[T], mask: Sequence[bool]) -> list[T | None]:
    remaining = iter(values)
    return [next(remaining) if is_set else None for is_set in mask]


@functools.partial(jax.jit, static_argnames="operation")
def _evaluate(*inputs: jax.Array, operation: _Operation) -> list[jax.Array]:
    return operation.bind(*inputs)


def _compute_avals(
    *inputs: internals.ShapedArray, operation: _Operation
) -> list[internals.ShapedArray]:
    if any(aval.manual_axis_type.varying for aval in inputs):
        raise ValueError("A fused kernel product does not track varying manual axes.")
    leaves, _ = operation.split_inputs(inputs)
    if operation.mode == "cotangent":
        selected = itertools.compress(leaves, operation.selected)
        return [internals.ShapedArray(leaf.shape, leaf.dtype) for leaf in selected]
    _, terms, V = operation.treedef.unflatten(leaves)
    return [internals.ShapedArray((terms[0].rows.shape[0], V.shape[1]), V.dtype)]


def _lower(
    platform: str,
    context: internals.LoweringRuleContext,
    *inputs: internals.MlirValue,
    operation: _Operation,
) -> Sequence[internals.MlirValue]:
    def lower(allow_pallas: bool) -> Sequence[internals.MlirValue]:
        reduce = select_reducer(operation.config, allow_pallas)
        evaluate = functools.partial(operation.evaluate, reduce)
        return internals.lower_function(evaluate)(context, *inputs)

    is_float32 = getattr(context.avals_out[0], "dtype", None) == jnp.float32
    if platform == "gpu" and is_float32 and internals.allows_device_kernels(context):
        try:
            with jax.enable_x64(False):  # Pallas needs 32-bit indices.
                return lower(allow_pallas=True)
        except Exception as failure:  # Mosaic GPU's interface is unstable.
            _logger.warning("A kernel product uses XLA, as Pallas failed to lower it: %s", failure)
    return lower(allow_pallas=False)


def _batch(
    inputs: Sequence[jax.Array], axes: Sequence[int | None], *, operation: _Operation
) -> tuple[list[jax.Array], list[int]]:
    is_mapped = [axis is not None for axis in axes]
    if operation.mode == "product" and not any(is_mapped[:-1]) and inputs[-1].size:
        # More columns of one product.
        V = jnp.moveaxis(inputs[-1], axes[-1] or 0, 1)
        (product,) = operation.bind(*inputs[:-1], V.reshape(len(V), -1))
        return [product.reshape(len(product), *V.shape[1:])], [1]
    # Each member of the batch fills the device.
    batch = [
        jnp.moveaxis(x, axis, 0) for x, axis in zip(inputs, axes, strict=True) if axis is not None
    ]
    bind_member = restrict_arguments(operation.bind, inputs, is_mapped)
    results = jax.lax.map(lambda member: bind_member(*member), batch)
    return results, [0] * len(results)


def _differentiate(
    inputs: Sequence[jax.Array], tangents: Sequence[_Tangent], *, operation: _Operation
) -> tuple[list[jax.Array], list[jax.Array]]:
    is_nonzero = tuple(not isinstance(tangent, internals.ZeroTangent) for tangent in tangents)
    directions = tuple(t for t in tangents if not isinstance(t, internals.ZeroTangent))
    results = operation.bind(*inputs)
    if operation.mode == "product":
        tangent = dataclasses.replace(operation, mode="tangent", selected=is_nonzero)
        return results, tangent.bind(*inputs, *directions)
    evaluate = restrict_arguments(operation.evaluate_differentiably, inputs, is_nonzero)
    return results, jax.jvp(evaluate, tuple(itertools.compress(inputs, is_nonzero)), directions)[1]


def _transpose(
    cotangents: Sequence[_Tangent],
    *inputs: jax.Array | internals.UndefinedPrimal,
    operation: _Operation,
) -> list[jax.Array | None]:
    is_linear = list(map(internals.is_undefined_primal, inputs))
    values = [
        jnp.zeros(x.aval.shape, x.aval.dtype) if isinstance(x, internals.UndefinedPrimal) else x
        for x in inputs
    ]
    leaves, _ = operation.split_inputs(values)
    linear_leaves, linear_tangents = operation.split_inputs(is_linear)
    arrays = list(map(internals.instantiate_zeros, cotangents))
    if operation.mode == "product":  # It is linear in V.
        transposed = dataclasses.replace(operation, mode="cotangent", selected=tuple(is_linear))
    elif any(linear_leaves):  # A derivative is linear in V too.
        evaluate = restrict_arguments(operation.evaluate_differentiably, values, is_linear)
        pull = jax.vjp(evaluate, *itertools.compress(values, is_linear))[1]
        return _scatter(pull(arrays), is_linear)
    elif operation.mode == "tangent":
        selected = tuple(map(bool, _scatter(linear_tangents, operation.selected)))
        transposed = dataclasses.replace(operation, mode="cotangent", selected=selected)
    else:
        transposed = dataclasses.replace(operation, mode="tangent")
    return _scatter(transposed.bind(*leaves, *arrays), is_linear)


_fused_product_p = internals.define_primitive(
    "fused_kernel_product",
    implementation=_evaluate,
    abstract_eval_rule=_compute_avals,
    lowering_rule=_lower,
    batching_rule=_batch,
    jvp_rule=_differentiate,
    transpose_rule=_transpose,
)
