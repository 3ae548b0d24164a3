"""`repr` of kernels and results, and the reference page."""

import importlib
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from saved.models import PREDICTIONS, TEMPLATES, X, Y, cauchy, squash

import rkhs_jax as rk
from rkhs_jax._runtime.status import StatusCode
from rkhs_jax.kernels import Gaussian, Linear, Matern, Warped

ROOT = Path(__file__).parents[1]
REFERENCE = runpy.run_path(str(ROOT / "docs" / "build_reference.py"))


@pytest.fixture(scope="module")
def models():
    return rk.load(ROOT / "tests" / "saved" / "version_1.npz", TEMPLATES)


def stack_copies(tree, count):
    return jax.tree.map(lambda leaf: np.stack([leaf] * count), tree)


def test_kernel_repr_round_trips_through_eval():
    kernel = 2.5 * (Gaussian([1, 2]) + Linear() ** 2) * Matern(0.5, nu=2.5) + cauchy
    copy = eval(repr(kernel), vars(rk.kernels) | {"cauchy": cauchy})
    np.testing.assert_array_equal(copy(X[0], X[1]), kernel(X[0], X[1]))
    assert repr(jax.tree.map(jnp.asarray, kernel)) == repr(kernel)


def test_large_parameters_are_summarized():
    layers = [{"weight": np.ones((10, 10)), "bias": np.ones(10)}] * 9
    assert "params=<list of 990 numbers>" in repr(Warped(Gaussian(), squash, layers))
    assert repr(Gaussian(np.ones(50, np.float32))) == "Gaussian(lengthscale=float32[50])"
    assert len(repr(rk.Function(sum(Gaussian() for _ in range(30)), X, Y))) < 200


def test_repr_distinguishes_batch_from_multiple_outputs():
    assert repr(rk.Function(Linear(), X, X)) == "Function(Linear(), 12 centers, 2 outputs)"
    batch = stack_copies(rk.Function(Linear(), X[0], X[0]), 12)  # Its arrays have the same shapes.
    assert repr(batch) == "Function(batch of 12, Linear(), 2 centers)"


def test_solution_repr_includes_status(models):
    s = models["posterior"].solution
    assert repr(s).startswith("Solution(Gaussian(lengthscale=0.8), 12 centers, intercept, lam=0.1")
    assert repr(s).endswith("converged in 1 step)")
    failed = s.replace(status=rk.Status(np.int32(StatusCode.MAX_STEPS)))
    assert repr(failed).endswith("not converged within max_steps)")
    mixed = jax.tree.map(lambda *leaves: np.stack(leaves), s, failed, s)
    assert "batch of 3" in repr(mixed) and repr(mixed).endswith("2 of 3 converged)")
    assert repr(models["cubic"]).startswith("Spline(cubic, 12 knots, lam=0.001")


@pytest.mark.parametrize("name", sorted(set(PREDICTIONS) - {"kernel", "losses", "discrete"}))
def test_repr_is_one_line_for_concrete_traced_and_batched_results(name, models, compilations):
    model = models[name]
    lines = []

    def record_repr(traced):
        lines.append(repr(traced))
        return traced

    for state in (model, stack_copies(model, 100)):
        shapes = jax.eval_shape(record_repr, state)
        lines += [repr(state), repr(shapes)]
    jax.eval_shape(lambda: lines.append(repr(model)))
    assert lines[-1] == repr(model)
    lines += [repr(jax.tree.map(lambda _, a=axis: a, model)) for axis in (0, None)]
    for line in lines:
        assert line.startswith(f"{type(model).__name__}(") and line.endswith(")")
        assert len(line) < 320 and not any(word in line for word in ("\n", "Array", "Tracer"))
    assert not compilations


def test_reference_page_is_up_to_date():
    committed = REFERENCE["OUTPUT_PATH"].read_text(encoding="utf-8")
    assert committed == REFERENCE["build_page"](), "Run python docs/build_reference.py"


@pytest.mark.parametrize("module", REFERENCE["MODULES"])
def test_every_public_name_is_documented(module):
    module = importlib.import_module(module)
    page = REFERENCE["OUTPUT_PATH"].read_text(encoding="utf-8")
    prefix = REFERENCE["collect_public_api"](module).prefix
    for name in module.__all__:
        assert REFERENCE["get_own_docstring"](getattr(module, name)), name
        assert f"## `{prefix}.{name}`\n" in page
