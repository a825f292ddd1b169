"""What `open_section` makes of a notebook's parameters, and what it notes of its settings."""

import pandas as pd
import pytest

from flatsharp._compute.store import Store
from flatsharp.locations import RECORDS
from flatsharp.sections import open_section


def save(out, notebook, profile, read, **parameters):
    study, paper = open_section(notebook, profile, None, out, **parameters)
    paper.table(notebook, pd.DataFrame({"value": [str(read(study.profile))]}), "")
    paper.save()
    return paper.folder


def test_the_parameters_of_training_reach_every_model():
    given = {"epochs": 5, "rho": "0.5", "conditions": "baseline,sam"}
    study, paper = open_section("training", "laptop", None, None, **given)
    specs = [spec for pair in study.pairs() for spec in study.conditions([0], *pair)]
    assert {(spec.epochs, spec.rho) for spec in specs} == {(5, 0), (5, 0.5)}
    assert not paper.is_shipped_study()
    with pytest.raises(ValueError, match="learning_rate"):
        open_section("training", "laptop", None, None, learning_rate=-3)


def test_a_notebook_is_out_of_date_when_another_sections_setting_that_it_read_changes(tmp_path):
    save(tmp_path, "curvature", "smoke", lambda profile: profile.rho_sweep.radii)
    save(tmp_path, "controls", "smoke", lambda profile: profile.controls.common_loss)
    changed = {"extends": "smoke", "rho_sweep": {"radii": [0, 1]}}
    folder = save(tmp_path, "rho_sweep", changed, lambda profile: profile.rho_sweep.radii)
    assert folder.outdated() == {"setting rho_sweep.radii": ["curvature"]}


def test_a_setting_that_a_notebook_never_reads_leaves_it_up_to_date(tmp_path):
    save(tmp_path, "minima", "smoke", lambda profile: profile.minima.long_epochs, long_epochs=5)
    assert save(tmp_path, "minima_push", "smoke", lambda p: p.minima.push).outdated() == {}


def test_nothing_is_written_among_the_shipped_records():
    for write in (Store, lambda folder: open_section("training", "smoke", None, folder / "out")):
        with pytest.raises(ValueError, match="only read"):
            write(RECORDS)
