"""The examples in the README and the manual run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def read_examples(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL)


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("path", list(filter(read_examples, PAGES)), ids=lambda path: path.name)
def test_examples_run(path, monkeypatch):
    if re.search(r"\b(matplotlib|rk\.plot)\b", "".join(read_examples(path))):
        pytest.importorskip("matplotlib")
    monkeypatch.setenv("MPLBACKEND", "Agg")
    namespace = {"__name__": __name__}
    exec("\n".join(read_examples(path)), namespace)
    assert "rk" in namespace
