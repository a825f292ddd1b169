"""The command that trains the ladder at the paper's scale, tried at toy size."""

import os
import subprocess
import sys
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pytest
from PIL import Image

from benchmarks import full_scale
from flatsharp._compute.jobs import merge, shipped_runs
from flatsharp._compute.shipped import Shipped
from flatsharp._compute.store import LAYER, Store
from flatsharp.locations import SHIPPED
from flatsharp.sections import opening
from flatsharp.training import Circles, RunSpec, identity

ABSENT = "IPython ipykernel jupytext nbclient nbformat papermill pooch pydantic submitit"
CIRCLES = RunSpec(Circles(0.3), "mlp", 8, 60, 10, 0.05)


def test_it_runs_without_the_notebook_tools_and_leaves_records_that_can_be_shipped(tmp_path):
    code = f"import sys, runpy; sys.modules.update(dict.fromkeys({ABSENT.split()})); "
    code += "runpy.run_module('benchmarks.full_scale', run_name='__main__')"
    options = ["--toy", "--conditions", "baseline", "--precision", "float32", "--store", tmp_path]
    environment = {key: value for key, value in os.environ.items() if key != "FLATSHARP_CACHE"}
    done = subprocess.run(
        [sys.executable, "-c", code, *options],
        cwd=Path(__file__).parents[2],
        env=environment | {"FLATSHARP_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.index("rung 0.3:") < done.stdout.rindex(", epoch ")
    assert {path.suffix for path in (tmp_path / "records").rglob("*.*")} == {".json"}
    store = Store(tmp_path / "empty")
    store.shipped = Shipped(tmp_path / "records")
    store.shipped.archive = LAYER.archive
    job = full_scale.job_of(full_scale.TOY, "baseline", "float32", False)
    assert len(shipped_runs(job.each, store)) == 4


@pytest.mark.parametrize("lost", [False, True])
def test_a_kill_loses_no_rung_and_a_new_start_replaces_them_all(tmp_path, monkeypatch, lost):
    job = full_scale.job_of(CIRCLES, "sam", "float32", False)
    store, out, export = Store(tmp_path / "store"), Store(tmp_path / "out"), full_scale.export
    first, last = (each.spec.run_id for each in (job.each[0], job.each[-1]))

    def export_and_die(*given):
        export(*given)
        if out.entry(first).record():
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(full_scale, "export", export_and_die)
        full_scale.run(job, store, out, 0)
    before = out.entry(first).record()
    assert job.each[0].missing(out) is None and out.entry(last).record() is None
    if lost:
        store.entry(last).checkpoint_path.unlink()
    full_scale.run(job, store, out, 60)
    assert job.missing(out) is None
    assert (out.entry(first).record() != before) == lost
    assert (out.entry(last).record()["resumed_at_step"] is None) == lost


def test_a_sample_is_refused_and_does_not_hide_the_shipped_runs(tmp_path, monkeypatch, capsys):
    for split, label in np.ndindex(2, 10):
        folder = tmp_path / "cifar10" / ("train", "test")[split] / str(label)
        folder.mkdir(parents=True)
        pixels = np.random.default_rng([split, label]).integers(256, size=(32, 32, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / "0.png")
    monkeypatch.setenv("FLATSHARP_DATA", str(tmp_path))
    monkeypatch.setenv("FLATSHARP_THREADS", "1")
    assert full_scale.main(["--store", str(tmp_path / "store")]) == 1
    assert "is a sample of CIFAR-10" in capsys.readouterr().err
    identity.absent.cache_clear()
    assert identity.facts(full_scale.FULL.data).examples["train"] == 50_000


def test_the_rungs_keep_their_ids():
    job = full_scale.job_of(full_scale.FULL, "baseline", "bfloat16", False)
    ids = {"24cfea0f320d776a", "aba757c4c159513e", "0a04b3206d801c44", "49f85375e27ba93d"}
    assert {spec.run_id for spec in job.specs} == ids


@pytest.mark.parametrize(("profile", "precision"), [("laptop", "bfloat16"), ("paper", "float32")])
def test_it_asks_for_what_the_notebook_asks_for(profile, precision, monkeypatch):
    def keys(jobs):
        runs = (each for job in merge(jobs) for each in job.each)
        return {each.spec.run_id: {p.key(each.spec) for p in each.probes} for each in runs}

    wanted, scope = [], {}
    monkeypatch.setattr(opening, "planning", wanted.extend)
    (path,) = SHIPPED.glob("notebooks/*_full_scale.py")
    with mpl.rc_context():
        for cell in path.read_text().split("\n# %%")[1:]:
            if not wanted:
                exec(f"#{cell}", scope)
                scope.update(profile=profile, train=True)
    jobs = [full_scale.job_of(full_scale.FULL, c, precision, True) for c in full_scale.CONDITIONS]
    ours = [each for job in jobs for each in job.each]
    assert keys(ours) == keys(wanted)
    assert len(keys(ours)) == 20
    assert len(merge(wanted)) == 4
