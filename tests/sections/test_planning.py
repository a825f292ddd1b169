"""Planning executes a notebook's first cells in a kernel, and trains and saves nothing."""

import tempfile

import pytest

from flatsharp._compute.store import Store
from flatsharp.sections.execution import NotebookCall, NotebookError, execute
from flatsharp.sections.opening import in_family
from flatsharp.sections.planning import plan
from flatsharp.study.profile_files import load_profile, notebooks
from flatsharp.study.study import Study

HEAD = """
# %% tags=["parameters"]
seeds = None
out = None
# %%
from flatsharp.sections import open_section
study, paper = open_section("mine", "smoke", seeds, out)
base = study.baseline()
"""
NOTEBOOKS = {
    "several": """
# %%
# %time first = study.results([base.replace(seed=s) for s in study.seeds()], study.probes())
paper.runs(first)
paper.save()
# %%
for rho in (0.1, 0.2):
    study.results([base.replace(rho=rho, seed=int(first.seed.max()))], [])
# %%
raise RuntimeError("past the last request")
""",
    "in_a_function": """
# %%
assert "first" not in globals()
def ask():
    return study.results([base], study.probes("fisher_rao"))
# %%
ask()
# %%
raise RuntimeError("past the request")
""",
    "idle": "",
    "failing_on_empty_rows": """
# %%
runs = study.results([base], study.probes())
# %%
assert runs.loss.notna().all()
# %%
study.results([base.replace(seed=1)], [])
""",
    "only_mentions": """
# %%
results = "study.results(…) and paper.saved(…)"
# %%
raise RuntimeError(f"this cell asks for nothing: {results}")
""",
    "reads": """
# %%
read = paper.saved
# %%
read("runs")
raise RuntimeError("past the reading")
""",
    "reads_and_asks": """
# %%
paper.saved("runs")
study.results([base], [])
""",
}
HELPERS = """
def one_more(some_study):
    return _ask(some_study, [some_study.baseline().replace(seed=1)])

def _ask(some_study, specs):
    return some_study.results(specs, [])
"""
# Each notebook first asks for seed 0 as `s.results`. A later cell asks for seed 1 in this way.
OTHER_WAYS = {
    "alias": ("ask = s.results", "ask([second], [])"),
    "partial": ("from functools import partial; ask = partial(s.gather, ([second], []))", "ask()"),
    "function": ("def inner(): s.results([second], [])\ndef outer(): inner()", "outer()"),
    "cached": ("import functools\n@functools.cache\ndef ask(): s.results([second], [])", "ask()"),
    "method": ("class A:\n    def go(self): s.results([second], [])\na = A()", "a.go()"),
    "table": ("ways = {'ask': s.results}", "ways['ask']([second], [])"),
    "magic": ("", "# %time s.results([second], [])"),
    "module": ("import own_helpers", "own_helpers.one_more(s)"),
    "late_import": ("", "from own_helpers import one_more as more\nmore(s)"),
}
RENAMED = """
# %%
import sys
sys.path.append({folder!r})
# %%
from flatsharp.sections import open_section as start
s, p = start("mine", "smoke")
second = s.baseline().replace(seed=1)
{prepare}
# %%
s.results([s.baseline()], [])
# %%
a_cell_between = 1
# %%
{ask}
# %%
open({folder!r} + "/went too far", "w").close()
"""


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder, calls = tmp_path_factory.mktemp("planning"), []
    for name, cells in NOTEBOOKS.items():
        (path := folder / f"{name}.py").write_text(HEAD + cells)
        calls.append(NotebookCall(name, path, {"seeds": "3,4", "out": str(folder / "out")}))
    (folder / "own_helpers.py").write_text(HELPERS)
    for name, (prepare, ask) in OTHER_WAYS.items():
        text = RENAMED.format(folder=str(folder), prepare=prepare, ask=ask)
        (path := folder / f"{name}.py").write_text(text)
        calls.append(NotebookCall(name, path, {}))
    load_profile("smoke")
    shipped = {"profile": "smoke", "seeds": "10,11"}
    calls += [NotebookCall(name, path, shipped) for name, path in notebooks().items()]
    changed = {"extends": "laptop", "training": {"weight_decay": 0.05, "epochs": 7}}
    for name in ("equal_loss", "curves"):
        given = {"profile": changed, "seeds": 10}
        calls.append(NotebookCall(f"changed {name}", notebooks()[name], given))
    plans = {call.name: jobs for call, jobs in plan(calls).items()}
    return folder, plans, {call.name for call in calls if call.reads_saved_results}


def test_every_request_counts_and_nothing_is_saved(planned):
    folder, plans, _ = planned
    found = [(job.spec.seed, job.spec.rho, len(job.probes)) for job in plans["several"]]
    assert found == [(3, 0, 3), (4, 0, 3), (4, 0.1, 0), (4, 0.2, 0)]
    assert not (folder / "out").exists()


def test_a_request_in_a_function_is_planned_where_it_is_called(planned):
    (job,) = planned[1]["in_a_function"]
    assert job.probes[-1].measure == "fisher_rao"
    assert planned[1]["idle"] == []


@pytest.mark.parametrize("name", OTHER_WAYS)
def test_a_request_is_found_under_any_name_and_no_later_cell_runs(planned, name):
    folder, plans, _ = planned
    assert [job.spec.seed for job in plans[name]] == [0, 1]
    assert not (folder / "went too far").exists()


def test_a_cell_that_needs_the_measures_does_not_hide_a_later_request(planned):
    assert [job.spec.seed for job in planned[1]["failing_on_empty_rows"]] == [0, 1]


def test_a_notebook_reads_the_others_if_it_calls_saved(planned):
    _, plans, readers = planned
    assert readers == {"reads", "reads_and_asks", "other_tasks", "confidence", "findings"}
    assert (len(plans["reads_and_asks"]), plans["only_mentions"]) == (1, [])


@pytest.mark.parametrize("name", ["equal_loss", "curves"])
def test_a_profiles_training_reaches_the_ladders_runs(planned, name):
    specs = [job.spec for job in planned[1][f"changed {name}"]]
    assert {(spec.weight_decay, spec.epochs) for spec in specs} == {(0, 7), (0.05, 7)}


@pytest.mark.parametrize("name", notebooks())
def test_new_seeds_reach_every_run(planned, name):
    none = {name: set() for name in ["methods", "other_tasks", "confidence", "findings"]}
    expected = (none | {"landscapes": {10}}).get(name, {10, 11})
    assert {job.spec.seed for job in planned[1][name]} == expected


def test_every_setting_is_a_parameter_of_its_notebooks():
    calls = [NotebookCall(name, path, {}) for name, path in notebooks().items()]
    for section, settings in load_profile("smoke").sections.items():
        valid = {
            name for call in calls if in_family(call.name, section) for name in call.parameter_names
        }
        assert set(vars(settings)) <= valid, section


def test_every_parameter_is_a_setting():
    profile = load_profile("smoke")
    sections = {"training": profile.training, **profile.sections}
    for name, path in notebooks().items():
        settings = {key for s in sections if in_family(name, s) for key in vars(sections[s])}
        others = {"profile", "seeds", "out", *["dataset", "model"] * (name == "training")}
        assert set(NotebookCall(name, path, {}).parameter_names) <= settings | others, name


@pytest.mark.parametrize(
    ("line", "cause"), [("1 / 0", "ZeroDivisionError"), ("import os; os._exit(0)", ".*died")]
)
def test_a_fault_names_the_notebook(tmp_path, line, cause):
    (tmp_path / "broken.py").write_text(f"# %%\n{line}\nstudy.results([], [])\n")
    with pytest.raises(NotebookError, match=f"^broken: {cause}[^\n]*$"):
        plan([NotebookCall("broken", tmp_path / "broken.py", {})])


def test_under_slurm_a_request_that_planning_missed_is_not_trained_here(tmp_path, monkeypatch):
    monkeypatch.setenv("FLATSHARP_SLURM", "1")
    monkeypatch.setenv("PATH", "")
    study = Study(load_profile("smoke"), store=Store(tmp_path / "runs"))
    with pytest.raises(ValueError, match="sbatch not found"):
        study.results([study.baseline()], [])
    assert not list(tmp_path.rglob("run.json"))


def test_a_kernel_starts_under_a_long_tmpdir(tmp_path, monkeypatch):
    (long := tmp_path / ("é" * 50)).mkdir()
    monkeypatch.setenv("TMPDIR", str(long))
    monkeypatch.setattr(tempfile, "tempdir", None)
    (tmp_path / "short.py").write_text("# %%\nprint(6 * 7)\n")
    execute(NotebookCall("short", tmp_path / "short.py", {}), tmp_path)
    assert "42" in (tmp_path / "short.ipynb").read_text()
