"""The notebooks run in a Jupyter kernel and plot, and their first cell installs the package."""

import base64
import importlib.metadata
import importlib.util
import io
import json
import os
import subprocess
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def read_notebook(path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_code_cells(path):
    return [cell for cell in read_notebook(path)["cells"] if cell["cell_type"] == "code"]


def read_first_cell(path=NOTEBOOKS[0]):
    return "".join(read_code_cells(path)[0]["source"])


def test_notebooks_have_no_outputs_and_request_gpu():
    assert len(NOTEBOOKS) == 4
    for path in NOTEBOOKS:
        assert read_notebook(path)["metadata"]["accelerator"] == "GPU"
        assert not any(cell["outputs"] or cell["execution_count"] for cell in read_code_cells(path))
        assert read_first_cell(path) == read_first_cell()


def test_first_cell_installs_only_missing_packages(monkeypatch, capsys):
    pip = mock.Mock(return_value=subprocess.CompletedProcess([], 0, ""))
    monkeypatch.setattr(subprocess, "run", pip)
    cell_with_location = read_first_cell().replace(
        'LOCATION = ""', 'LOCATION = "package directory"'
    )
    exec(cell_with_location, {})
    assert not pip.called
    assert "JAX" in capsys.readouterr().out

    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "rkhs_jax" else find_spec(name)
    )
    with pytest.raises(RuntimeError, match="Set LOCATION"):
        exec(read_first_cell(), {})
    exec(cell_with_location, {})
    pins = {f"{name}=={importlib.metadata.version(name)}" for name in ("jax", "jaxlib")}
    assert {"package directory", *pins} <= set(pip.call_args.args[0])

    pip.return_value = subprocess.CompletedProcess([], 1, "pip error output")
    with pytest.raises(RuntimeError, match="pip error output"):
        exec(cell_with_location, {})


@pytest.mark.parametrize(
    "plugin, requirement", [(None, "jax>=0.11.2"), ("jax_cuda12_plugin", "jax[cuda12]>=0.11.2")]
)
def test_first_cell_upgrades_old_jax_with_its_cuda_plugin(plugin, requirement, monkeypatch):
    pip = mock.Mock(return_value=subprocess.CompletedProcess([], 0, ""))
    monkeypatch.setattr(subprocess, "run", pip)
    installed = {name: mock.Mock() for name in ("jax", "jaxlib", plugin)}
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", installed.get)
        patch.setattr(importlib.metadata, "version", lambda name: "0.7.2")
        exec(read_first_cell().replace('LOCATION = ""', 'LOCATION = "package directory"'), {})
    assert [word for word in pip.call_args.args[0] if word.startswith("jax")] == [requirement]
    assert '"jax>=0.11.2"' in (ROOT / "pyproject.toml").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_runs_and_plots(path, tmp_path, monkeypatch):
    pytest.importorskip("ipykernel")
    nbclient = pytest.importorskip("nbclient")
    nbformat = pytest.importorskip("nbformat")
    imread = pytest.importorskip("matplotlib.image").imread

    # A user's environment: this checkout, inline figures and XLA's default optimization level.
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    for name in ("MPLBACKEND", "XLA_FLAGS"):
        monkeypatch.delenv(name, raising=False)
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    client = nbclient.NotebookClient(
        notebook, timeout=300, resources={"metadata": {"path": tmp_path}}
    )
    client.km = client.create_kernel_manager()
    client.km.kernel_spec_manager.kernel_dirs = []  # Use this interpreter, not a registered one.
    client.execute()

    plot_cells = [cell for cell in notebook.cells if "plt.subplot" in cell.source]
    assert len(plot_cells) >= 2
    for cell in plot_cells:
        (png,) = (
            out.data["image/png"] for out in cell.outputs if "image/png" in out.get("data", ())
        )
        pixels = imread(io.BytesIO(base64.b64decode(png)))[..., :3]
        is_colored = pixels.max(-1) - pixels.min(-1) > 0.2  # Empty axes are black and white.
        assert is_colored.mean() > 0.002, cell.source
    text_output = "".join(
        o.get("text", "") for cell in notebook.cells for o in cell.get("outputs", ())
    )
    assert "Warning" not in text_output
    assert "nan" not in text_output.split()
