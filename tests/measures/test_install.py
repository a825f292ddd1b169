"""The install for the measures alone, and the examples, as docs/measures.md gives them."""

import re
import subprocess
import sys
import venv
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = Path(__file__).parents[2]
PAGE = (PROJECT / "docs" / "measures.md").read_text()
USE = """
import importlib.util, sys, torch, flatsharp
from flatsharp.measures import MEASURES

assert flatsharp.__file__.startswith(sys.prefix)
assert not any(map(importlib.util.find_spec, ["pandas", "matplotlib", "torchvision"]))
model, data = torch.nn.Linear(8, 3), (torch.rand(6, 8), torch.arange(6) % 3)
optimizer = flatsharp.SAM(torch.optim.SGD(model.parameters(), lr=0.1))
optimizer.step(lambda: torch.nn.functional.cross_entropy(model(data[0]), data[1]).backward())
report = flatsharp.measure(model, data, MEASURES, progress=True)
h = flatsharp.hessian(model, data)
print(report["hessian_top_eigenvalue"].value, h.eigenpairs(2)[0][0], h.density(1)[0][-1])
try:
    flatsharp.compare({"a": model}, data)
except ModuleNotFoundError as error:
    print(error.name)
"""


def link(names, site):
    """Put these installed distributions, and all that they require, into `site`."""
    pending, seen = [Requirement(name) for name in names], set()
    while pending:
        wanted = pending.pop()
        if (key := (wanted.name, *wanted.extras)) in seen:
            continue
        seen.add(key)
        found = distribution(wanted.name)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(found.locate_file(top))
        for each in map(Requirement, found.requires or ()):
            extras = ({"extra": extra} for extra in wanted.extras or [""])
            if not each.marker or any(map(each.marker.evaluate, extras)):
                pending.append(each)


def test_the_measures_need_only_torch_numpy_scipy_and_tqdm(tmp_path):
    needed, own = (line.split() for line in re.findall(r"^pip install ([^#\n]*)", PAGE, re.M))
    venv.create(tmp_path, symlinks=True)
    (site,) = tmp_path.glob("lib/*/site-packages")
    offline = ["--no-index", "--no-build-isolation", "--no-compile", "--target", site]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, *own], cwd=PROJECT, check=True
    )
    link(needed, site)
    command = [tmp_path / "bin" / "python", "-I", "-c", USE]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *tops, missing = done.stdout.split()
    assert [*map(float, tops)] == pytest.approx(3 * [float(tops[0])], rel=1e-3)
    assert missing == "pandas"


@pytest.mark.filterwarnings("error")
def test_the_pages_examples_run(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), scope)
    scope["ax"].figure.clear()
    assert scope["head"].shape == (51,) and scope["line"][2] < scope["line"][4]
    assert scope["lowest"][0] < 0 < scope["values"][0]
    assert scope["table"].loss.iloc[0] == pytest.approx(scope["table"].loss.iloc[1], rel=1e-4)
