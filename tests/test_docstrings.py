"""Every public function and class has a docstring with an example, and the examples run."""

import ast
import doctest
import importlib
import inspect
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rkhs_jax as rk

PACKAGE_DIRECTORY = Path(rk.__file__).parent
PUBLIC_MODULES = ["rkhs_jax", "rkhs_jax.kernels", "rkhs_jax.losses", rk.criteria.__name__]
PUBLIC_MODULES += ["rkhs_jax.sklearn", "rkhs_jax.plot"]
OPTION_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def find_modules_with_examples():
    """Search the source text, so that collecting the tests imports no optional package."""
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        if ">>> " in path.read_text(encoding="utf-8"):
            parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
            yield ".".join(parts).removesuffix(".__init__")


def parse_doctests(module):
    """Parse the source, because `DocTestFinder` can miss decorated and nested definitions."""
    parser = doctest.DocTestParser()
    for node in ast.walk(ast.parse(Path(module.__file__).read_text(encoding="utf-8"))):
        documentable = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if documentable and (docstring := ast.get_docstring(node)):
            name = getattr(node, "name", module.__name__)
            namespace = {"__name__": "__main__", "rk": rk, "np": np, "jax": jax, "jnp": jnp}
            line_index = node.body[0].lineno - 1
            test = parser.get_doctest(docstring, namespace, name, module.__file__, line_index)
            if test.examples:
                yield test


def has_example(obj):
    docstring = obj.__doc__ or ""  # Unlike `inspect.getdoc`, this is not inherited.
    return "Example:" in docstring and bool(doctest.DocTestParser().get_examples(docstring))


@pytest.mark.slow
@pytest.mark.parametrize("module_name", list(find_modules_with_examples()))
def test_docstring_examples_run(module_name, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    if module_name.startswith("rkhs_jax.plot"):
        pyplot = pytest.importorskip("matplotlib.pyplot")
        pyplot.switch_backend("Agg")  # MPLBACKEND has no effect once matplotlib is imported.
        request.addfinalizer(lambda: pyplot.close("all"))
    runner = doctest.DocTestRunner(verbose=False, optionflags=OPTION_FLAGS)
    report = []
    for test in parse_doctests(importlib.import_module(module_name)):
        runner.run(test, out=report.append)
    assert runner.tries, "The module contains '>>> ' outside its docstrings only."
    if runner.failures:
        pytest.fail("".join(report), pytrace=False)


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_public_functions_and_classes_have_examples(module_name):
    module = importlib.import_module(module_name)
    objects = {name: getattr(module, name) for name in module.__all__}
    missing = [
        name for name, obj in objects.items() if not inspect.ismodule(obj) and not has_example(obj)
    ]
    assert not missing, f"{module_name} has no docstring with an `Example:` for {missing}."
