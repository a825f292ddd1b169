"""Planning executes a notebook's first cells in a kernel, and trains and saves nothing."""

import pytest

from flatsharp.sections.catalogue import Call, parameters
from flatsharp.sections.execution import NotebookError
from flatsharp.sections.planning import plan
from flatsharp.study.profile_files import load_profile, notebooks

HEAD = """
# %% tags=["parameters"]
seeds = None
out = None
# %%
from flatsharp.sections import open_section
study, paper = open_section("mine", "smoke", seeds, out)
base, ask = study.baseline(), study.results
"""
NOTEBOOKS = {
    "tagged": """
# %% tags=["plan"]
# %time first = ask([base.replace(seed=seed) for seed in study.seeds()], study.probes())
paper.runs(first)
paper.save()
# %% tags=["plan"]
for rho in (0.1, 0.2):
    ask([base.replace(rho=rho, seed=int(first.seed.max()))], [])
# %%
raise RuntimeError("past the last plan cell")
""",
    "untagged": """
# %%
assert "first" not in globals()
ask([base], study.probes("fisher_rao"))
raise RuntimeError("past the first call")
""",
    "idle": "",
}


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder, calls = tmp_path_factory.mktemp("planning"), []
    for name, cells in NOTEBOOKS.items():
        (path := folder / f"{name}.py").write_text(HEAD + cells)
        calls.append(Call(path, name, {"seeds": "3,4", "out": str(folder / "out")}))
    load_profile("smoke")
    shipped = {"profile": "smoke", "seeds": "10,11"}
    return folder, plan(
        [*calls, *(Call(path, name, shipped) for name, path in notebooks().items())]
    )


def test_every_call_in_the_plan_cells_counts_whatever_it_is_named(planned):
    folder, plans = planned
    found = [(job.spec.seed, job.spec.rho, len(job.probes)) for job in plans["tagged"]]
    assert found == [(3, 0, 3), (4, 0, 3), (4, 0.1, 0), (4, 0.2, 0)]
    assert not (folder / "out").exists()


def test_a_notebook_without_the_tag_is_planned_to_its_first_call(planned):
    (job,) = planned[1]["untagged"]
    assert job.probes[-1].measure == "fisher_rao"
    assert planned[1]["idle"] == []


@pytest.mark.parametrize("name", notebooks())
def test_parameters_are_plain_values_and_reach_every_run(planned, name):
    own = ["dataset", "model"] * (name == "training")
    assert parameters(notebooks()[name]) == ["profile", "seeds", "out", *own]
    expected = {"landscapes": {10}, "findings": set()}.get(name, {10, 11})
    assert {job.spec.seed for job in planned[1][name]} == expected


@pytest.mark.parametrize(
    ("line", "cause"), [("1 / 0", "ZeroDivisionError"), ("import os; os._exit(0)", ".*died")]
)
def test_a_fault_names_the_notebook(tmp_path, line, cause):
    (tmp_path / "broken.py").write_text(f"# %%\n{line}\n")
    with pytest.raises(NotebookError, match=f"^broken: {cause}[^\n]*$"):
        plan([Call(tmp_path / "broken.py", "broken")])
