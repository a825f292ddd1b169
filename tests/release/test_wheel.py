"""A wheel carries the notebooks and the shipped study, and nothing that a user's work left."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

PROJECT = Path(__file__).parents[2]
CARRIED = [
    "notebooks/one.py",
    "notebooks/parts/names.py",
    "notebooks/.lab/config.py",
    "params/laptop.yaml",
    "paper/manuscript.tex",
    "paper/words.yaml",
    "paper/published.csv",
    "paper/laptop/records/findings.csv",
    "paper/laptop/records.tar.xz",
    "paper/laptop/records/data.json",
    "paper/laptop/records/runs/0123/measures/loss-4567.json",
]
LEFT_OUT = [
    "notebooks/one.ipynb",
    "notebooks/.ipynb_checkpoints/one-checkpoint.py",
    "notebooks/.virtual_documents/one.py",
    "notebooks/.lab/__pycache__/config.pyc",
    "notebooks/parts/one.ipynb",
    "notebooks/mine/runs.csv",
    "params/.ipynb_checkpoints/laptop-checkpoint.yaml",
    "paper/quick/findings.csv",
    "paper/laptop/paper.pdf",
    "paper/laptop/records/runs/0123/weights.safetensors",
    "flatsharp/.ipynb_checkpoints/sam-checkpoint.py",
]


def test_what_a_wheel_carries(tmp_path):
    for name in [*CARRIED, *LEFT_OUT]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for name in ("pyproject.toml", ".gitignore", "README.md", "flatsharp/__init__.py"):
        shutil.copy(PROJECT / name, tmp_path / name)
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel"]
    subprocess.run(build, cwd=tmp_path, check=True, capture_output=True)
    names = zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).namelist()
    expected = {"flatsharp/__init__.py", *(f"flatsharp/bundled/{name}" for name in CARRIED)}
    assert {name for name in names if "dist-info" not in name} == expected
