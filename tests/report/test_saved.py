"""Output folders that people have touched, and the plots of learning curves."""

import json
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from flatsharp.report import plot_curves
from flatsharp.report.claims import exact_cell
from flatsharp.report.names import CONDITION_STYLES
from flatsharp.report.outputs import Origin, Paper
from flatsharp.report.pdf import build_pdf
from flatsharp.report.saved import (
    digest_of_results,
    from_old_sources,
    manifests,
    saved_cells,
    saved_runs,
)
from flatsharp.report.text import read_csv


def save(folder, notebook, sources=None):
    paper = Paper(folder, notebook, Origin("scale", sources=sources or {}))
    paper.runs(pd.DataFrame({"run_id": [f"{notebook}1", f"{notebook}2"], "train_accuracy": 0.5}))
    paper.claim("C1", [exact_cell("all", "loss", "exact", True, 1)] * 2)
    paper.save()


DAMAGE = {
    "a row short": lambda path: path.write_text("".join(path.read_text().splitlines(True)[:-1])),
    "torn": lambda path: path.write_bytes(path.read_bytes()[:-3]),
    "edited": lambda path: path.write_text(path.read_text().replace("1", "7")),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["a.csv", "a.cells.csv"])
def test_a_damaged_csv_is_named_and_never_used(tmp_path, name, damage, capsys):
    save(tmp_path, "a")
    DAMAGE[damage](tmp_path / "results" / name)
    for read in (saved_runs, saved_cells, digest_of_results):
        with pytest.raises(ValueError, match=f"results/{name}. Run a again"):
            read(tmp_path, "findings")
    save(tmp_path, "b")  # or a whole run could not get as far as mending it
    assert f"results/{name} is not as it was saved" in capsys.readouterr().out
    assert len(read_csv(tmp_path / "runs.csv")) == (2 if name == "a.csv" else 4)
    save(tmp_path, "a")
    assert len(saved_runs(tmp_path)) == len(saved_cells(tmp_path, "findings")) == 4


def test_other_line_endings_are_no_damage(tmp_path):
    save(tmp_path, "a")
    before, path = digest_of_results(tmp_path, ""), tmp_path / "results/a.csv"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert digest_of_results(tmp_path, "") == before


def test_a_users_json_is_left_alone(tmp_path):
    save(tmp_path, "a")
    copy = (tmp_path / "results/a.json").read_bytes()
    own = [b'{"notebook": "a"}', b"[1]", b"3", b"", b'{"a": 1}\n{"a": 2}\n', b"\xff\x00", copy]
    for index, content in enumerate(own):
        (tmp_path / f"results/a_{index}.json").write_bytes(content)
    save(tmp_path, "a")
    assert (list(manifests(tmp_path)), len(saved_runs(tmp_path))) == (["a"], 2)
    assert [path.read_bytes() for path in sorted(tmp_path.glob("results/a_*"))] == own


@pytest.mark.parametrize("length", [0, 40])
def test_a_damaged_list_of_files_is_named(tmp_path, length):
    save(tmp_path, "a")
    (path := tmp_path / "results/a.json").write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"a\.json is damaged"):
        saved_runs(tmp_path)


def test_a_change_in_one_subset_makes_the_others_old(tmp_path):
    save(tmp_path, "a", {"birds": {"few": "1"}})
    save(tmp_path, "b", {"birds": {"all": "2"}, "bees": {"all": "3"}})
    assert from_old_sources(tmp_path, {}) == {}
    save(tmp_path, "a", {"birds": {"few": "4"}})
    assert from_old_sources(tmp_path, {}) == {"birds": ["b"]}
    save(tmp_path, "b", {"birds": {"all": "5"}, "bees": {"all": "3"}})
    assert from_old_sources(tmp_path, {}) == {}


def test_a_folder_without_checksums_is_read_as_it_was(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[2] / "paper/laptop", tmp_path / "laptop")
    for path in folder.glob("results/*.json"):
        part = json.loads(path.read_bytes())
        kept = part.keys() - {"name", "checksums", "sources"}
        path.write_text(json.dumps({key: part[key] for key in kept}))
    assert digest_of_results(folder, "findings") == manifests(folder)["findings"]["read"]
    assert from_old_sources(folder, {}) == {}
    DAMAGE["torn"](folder / "results/rho_sweep.csv")
    with pytest.raises(ValueError, match=r"results/rho_sweep\.csv"):
        build_pdf(folder)


def test_a_curve_for_each_run_that_has_one():
    curves = [[[1, 2.0, 0.1], [2, None, None]], None, [[1, 3.0, 0.2], [2, 0.5, 0.9]], [], np.nan]
    runs = pd.DataFrame({"condition": ["sam", *["baseline"] * 4], "curve_detail": curves})
    loss, accuracy = plot_curves(runs).axes
    np.testing.assert_equal([line.get_ydata() for line in loss.lines], [[2, np.nan], [3, 0.5]])
    assert list(accuracy.lines[1].get_xydata()[1]) == [2, 0.9]
    colours = [CONDITION_STYLES[name][0] for name in ("sam", "baseline")]
    assert [line.get_color() for line in loss.lines] == colours
    assert len(plot_curves(runs[:1].assign(curve_detail=[[[1, 2.0, None]]])).axes) == 1
    assert plot_curves(runs[1:2]) is plot_curves(runs[["condition"]]) is None
    plt.close("all")
