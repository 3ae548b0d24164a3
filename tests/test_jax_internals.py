"""The assumptions that `rkhs_jax._runtime` makes about JAX APIs without a stability guarantee.

After a JAX upgrade, a failure here identifies what to adapt in `jax_internals.py`.
"""

import ast
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rkhs_jax._runtime import jax_internals
from rkhs_jax._runtime.arrays import is_staging
from rkhs_jax._runtime.jax_internals import (
    Literal,
    ShapedArray,
    compute_jaxpr_key,
    eval_jaxpr,
    get_constant_avals,
    get_output_aval,
    is_untransformed,
    iterate_compared_literals,
    promote_float32_literals,
    trace_to_jaxpr,
    unwrap_tracer,
)
from rkhs_jax._runtime.precision import CPU_AND_GPU, round_to_float32, run_compiled

PACKAGE_DIRECTORY = Path(jax_internals.__file__).parents[1]
INTERNAL_MODULES = ("jax._src", "jax.core", "jax.extend", "jax.interpreters")
VECTOR = np.array([1, 2, 3], np.float32)


def iterate_dotted_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield f"{node.value.id}.{node.attr}"


def test_only_one_module_imports_jax_internals():
    file_names = {
        path.name
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if any(name.startswith(INTERNAL_MODULES) for name in iterate_dotted_names(path))
    }
    assert file_names == {"jax_internals.py"}


@pytest.mark.parametrize(
    "call, expected_untransformed, expected_staging, expected_value",
    [
        pytest.param(lambda fn: fn(2.0), True, False, 2.0, id="eager"),
        pytest.param(lambda fn: jax.grad(fn)(2.0), False, False, 2.0, id="grad"),
        pytest.param(lambda fn: jax.grad(jax.grad(fn))(2.0), False, False, 2.0, id="nested_grad"),
        pytest.param(lambda fn: jax.vmap(fn)(VECTOR), False, False, None, id="vmap"),
        pytest.param(lambda fn: jax.jit(fn).trace(2.0), False, True, None, id="jit"),
        pytest.param(lambda fn: jax.jit(jax.grad(fn)).trace(2.0), False, True, None, id="jit_grad"),
    ],
)
def test_trace_state_is_detected(call, expected_untransformed, expected_staging, expected_value):
    states = []

    def record_state(x):
        states.append((is_untransformed(), is_staging(), unwrap_tracer(x)))
        return x

    call(record_state)
    assert states == [(expected_untransformed, expected_staging, expected_value)]


def test_closed_over_arrays_are_separated_from_the_jaxpr():
    trace = trace_to_jaxpr(lambda x: {"product": VECTOR * x}, np.float32(1))
    assert_allclose(trace.constants, [VECTOR])
    assert list(trace.jaxpr.consts) == [None]
    assert [aval.shape for aval in get_constant_avals(trace.jaxpr)] == [(3,)]
    assert get_output_aval(trace.jaxpr).shape == (3,)
    outputs = eval_jaxpr(trace.jaxpr, [-VECTOR], np.float32(2))
    assert_allclose(trace.output_treedef.unflatten(outputs)["product"], -2 * VECTOR)


def build_scaling(scale):
    return lambda x: scale * x


def build_nested_jit(scale):
    factors = scale * VECTOR
    return lambda x: jax.jit(lambda y: factors * y)(x)


def build_custom_jvp(scale):
    fn = jax.custom_jvp(build_scaling(scale))
    fn.defjvp(lambda primals, tangents: (scale * primals[0], scale * tangents[0]))
    return fn


def build_custom_vjp(scale):
    fn = jax.custom_vjp(build_scaling(scale))
    fn.defvjp(lambda x: (scale * x, None), lambda _, cotangent: (scale * cotangent,))
    return fn


@pytest.mark.parametrize(
    "build_function", [build_scaling, build_nested_jit, build_custom_jvp, build_custom_vjp]
)
def test_jaxpr_key_and_constants_identify_the_computation(build_function):
    def compute_identity(scale):
        trace = trace_to_jaxpr(build_function(scale), VECTOR)
        return compute_jaxpr_key(trace.jaxpr), *(np.asarray(c).tobytes() for c in trace.constants)

    assert len({compute_identity(2.0), compute_identity(2.0)}) == 1
    assert compute_identity(2.0) != compute_identity(3.0)


def test_compared_literals_are_found_in_sub_jaxprs(x64):
    def compare(x):
        nested = jax.jit(lambda y: y > 0.7)(x)
        return x == 0.1, x != 0.2, x < 0.3, x <= 0.4, x > 0.5, x >= 0.6, nested, x + 0.8

    jaxpr = trace_to_jaxpr(compare, np.float64(1)).jaxpr
    assert set(iterate_compared_literals(jaxpr)) == {0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7}


def test_float32_literals_are_promoted_and_ill_typed_jaxprs_raise(x64):
    jaxpr = trace_to_jaxpr(lambda x: x * 0.5, np.float64(1)).jaxpr
    (equation,) = jaxpr.eqns
    float32_literal = Literal(np.float32(0.5), ShapedArray((), np.dtype(np.float32)))
    ill_typed = equation.replace(invars=[equation.invars[0], float32_literal])
    promoted = promote_float32_literals(jaxpr.replace(eqns=[ill_typed]), [VECTOR])
    assert compute_jaxpr_key(promoted) != compute_jaxpr_key(jaxpr.replace(eqns=[ill_typed]))
    assert [atom.aval.dtype for atom in promoted.eqns[0].invars] == [np.float64] * 2

    trace = trace_to_jaxpr(lambda x: (VECTOR, x * x), np.ones(3))
    (equation,) = trace.jaxpr.eqns
    ill_typed = equation.replace(invars=[equation.invars[0], trace.jaxpr.constvars[0]])
    with pytest.raises(TypeError):
        promote_float32_literals(trace.jaxpr.replace(eqns=[ill_typed]), trace.constants)


def square_with_cancellation(x):
    """Approximately x², from terms that cancel completely in float32."""
    return (jnp.exp(1e-9 * x**2) - 1) * 1e9


def square_in_float64(x):
    result = run_compiled(square_with_cancellation, x, dtype=np.float32, platforms=CPU_AND_GPU)
    return round_to_float32(result)


def test_float64_primitive_supports_jit_vmap_and_grad():
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(square_in_float64)))(VECTOR)
    assert values.dtype == gradients.dtype == np.float32
    assert_allclose(values, VECTOR**2, rtol=1e-5)
    assert_allclose(gradients, 2 * VECTOR, rtol=1e-5)


def test_float64_primitive_exports_with_symbolic_shapes():
    struct = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    platforms = ["cpu", "cuda", "tpu"]
    exported = jax.export.export(jax.jit(square_in_float64), platforms=platforms)(struct)
    assert_allclose(exported.call(VECTOR), VECTOR**2, rtol=1e-5)
