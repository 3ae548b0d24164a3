import re

import pytest

from rkhs_jax.__main__ import main


def test_demo_forecasts_and_plots(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    main([])
    output = capsys.readouterr().out
    errors = dict(re.findall(r"^(\w+) +([\d.]+) ppm +converged", output, re.MULTILINE))
    assert errors.keys() == {"Squared", "Huber"}
    assert all(float(error) < 2 for error in errors.values())
    assert "Device" in output
    assert (tmp_path / "rkhs_jax_demo.png").read_bytes().startswith(b"\x89PNG")
