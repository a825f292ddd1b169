"""The release's twelve notebooks and its `smoke` profile, unchanged, over the store it wrote."""

import os
import subprocess
import sys

import pandas as pd

from flatsharp.report.text import read_csv


def test_they_train_nothing_and_give_the_same_numbers(release, tmp_path):
    copies = sorted(release.glob("notebooks/[01]*.py"))
    assert len(copies) == 12
    profile = (release / "params" / "smoke.yaml").read_text()
    (tmp_path / "smoke.yaml").write_text(f"{profile}notebooks: {[*map(str, copies)]}\n")
    store = {path: path.read_bytes() for path in (release / "runs").rglob("*.json")}
    command = [sys.executable, "-P", "-m", "flatsharp", "reproduce", "--profile", "./smoke.yaml"]
    environment = os.environ | {"FLATSHARP_STORE": str(release / "runs")}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "0 runs to train, 0 to measure" in done.stdout
    assert {path: path.read_bytes() for path in (release / "runs").rglob("*.json")} == store

    before, after = release / "paper" / "smoke", tmp_path / "paper" / "smoke"
    assert '"plan"' not in (after / "notebooks" / "04_rho_sweep.ipynb").read_text()
    paths = sorted(before.rglob("*.csv"))
    assert len(paths) > 35
    for path in paths:
        old, new = read_csv(path), read_csv(after / path.relative_to(before))
        if path.stem == "measure_settings":  # lists the measures in the order they are declared
            old, new = (frame.sort_values("name", ignore_index=True) for frame in (old, new))
        pd.testing.assert_frame_equal(new[old.columns], old, rtol=1e-9, obj=path.name)
