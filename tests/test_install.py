"""The package installs into a clean environment, and its demo runs outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_demo_runs_from_installed_package(source, tmp_path):
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "XLA_FLAGS")}

    def run_command(*command):
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    run_command(sys.executable, "-m", "venv", "env")
    python = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin") / "python"
    url = "git+" + ROOT.as_uri().replace("file://", "file://localhost")
    if source == "wheel":  # Without extras, to check that the core package needs none.
        run_command(python, "-m", "pip", "wheel", "--no-deps", url)
        run_command(python, "-m", "pip", "install", "--no-compile", *tmp_path.glob("*.whl"))
    else:
        run_command(python, "-m", "pip", "install", "--no-compile", f"rkhs-jax[plot] @ {url}")
    assert run_command(python, "-m", "rkhs_jax").count("converged") == 2
    assert (tmp_path / "rkhs_jax_demo.png").exists() == (source == "git")
