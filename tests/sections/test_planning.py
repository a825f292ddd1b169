"""Planning executes a notebook's first cells in a kernel, and trains and saves nothing."""

import pytest

from flatsharp.sections.execution import Call, NotebookError
from flatsharp.sections.opening import in_family
from flatsharp.sections.planning import plan
from flatsharp.study.profile_files import load_profile, notebooks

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
}


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder, calls = tmp_path_factory.mktemp("planning"), []
    for name, cells in NOTEBOOKS.items():
        (path := folder / f"{name}.py").write_text(HEAD + cells)
        calls.append(Call(name, path, {"seeds": "3,4", "out": str(folder / "out")}))
    load_profile("smoke")
    shipped = {"profile": "smoke", "seeds": "10,11"}
    calls += [Call(name, path, shipped) for name, path in notebooks().items()]
    return folder, {call.name: jobs for call, jobs in plan(calls).items()}


def test_every_request_counts_and_nothing_is_saved(planned):
    folder, plans = planned
    found = [(job.spec.seed, job.spec.rho, len(job.probes)) for job in plans["several"]]
    assert found == [(3, 0, 3), (4, 0, 3), (4, 0.1, 0), (4, 0.2, 0)]
    assert not (folder / "out").exists()


def test_a_request_in_a_function_is_planned_where_it_is_called(planned):
    (job,) = planned[1]["in_a_function"]
    assert job.probes[-1].measure == "fisher_rao"
    assert planned[1]["idle"] == []


@pytest.mark.parametrize("name", notebooks())
def test_new_seeds_reach_every_run(planned, name):
    none = {name: set() for name in ["methods", "other_tasks", "confidence", "findings"]}
    expected = (none | {"landscapes": {10}}).get(name, {10, 11})
    assert {job.spec.seed for job in planned[1][name]} == expected


def test_every_setting_is_a_parameter_of_its_notebooks():
    calls = [Call(name, path, {}) for name, path in notebooks().items()]
    for section, settings in load_profile("smoke").sections.items():
        valid = {name for call in calls if in_family(call.name, section) for name in call.valid}
        assert set(vars(settings)) <= valid, section


def test_every_parameter_is_a_setting():
    profile = load_profile("smoke")
    sections = {"training": profile.training, **profile.sections}
    for name, path in notebooks().items():
        settings = {key for s in sections if in_family(name, s) for key in vars(sections[s])}
        others = {"profile", "seeds", "out", *["dataset", "model"] * (name == "training")}
        assert set(Call(name, path, {}).valid) <= settings | others, name


@pytest.mark.parametrize(
    ("line", "cause"), [("1 / 0", "ZeroDivisionError"), ("import os; os._exit(0)", ".*died")]
)
def test_a_fault_names_the_notebook(tmp_path, line, cause):
    (tmp_path / "broken.py").write_text(f"# %%\n{line}\nstudy.results([], [])\n")
    with pytest.raises(NotebookError, match=f"^broken: {cause}[^\n]*$"):
        plan([Call("broken", tmp_path / "broken.py", {})])
