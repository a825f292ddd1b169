"""The manual's examples run, and its lists are the code's."""

import ast
import re
import runpy
import tarfile
from importlib import import_module
from pathlib import Path

import pytest

from flatsharp import register
from flatsharp._compute.store import Store
from flatsharp.report.text import read_csv
from flatsharp.study import profile
from flatsharp.study.profile_files import load_profile
from flatsharp.study.schema import Section

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_readmes_example(capsys):
    (example,) = blocks(PAGES[0], "python")
    exec(example, {})
    assert "relative_flatness" in capsys.readouterr().out


def test_the_readmes_results_are_the_saved_ones():
    filled = runpy.run_path(str(PROJECT / "docs" / "fill_readme.py"))["filled"]
    readme = PAGES[0].read_text()
    assert "training loss" in filled(
        "<!-- make readme -->\n<!-- end -->", PROJECT / "paper" / "laptop"
    )
    assert filled(readme, PROJECT / "paper" / "laptop") == readme, "run `make readme`"


def test_the_packed_records_are_those_of_the_saved_results(tmp_path):
    folder = PROJECT / "paper" / "laptop"
    with tarfile.open(folder / "records.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        archive.extractall(tmp_path)
    assert not list(tmp_path.rglob("*.safetensors"))
    store, compared = Store(tmp_path), 0
    for run in read_csv(folder / "runs.csv").dropna(subset="loss").itertuples():
        entry = store.entry(run.run_id)
        if entry.record() is not None:
            paths = (tmp_path / "runs" / run.run_id / "measures").glob("loss-*.json")
            losses = [entry.measure(path.stem)["value"] for path in paths]
            assert pytest.approx(run.loss) in losses
            compared += 1
    assert compared


@pytest.mark.parametrize(
    "example",
    [b for p in PAGES for b in blocks(p, "yaml") if "extends" in b and "plugins" not in b],
)
def test_example_profiles_load(example, tmp_path):
    (tmp_path / "example.yaml").write_text(example)
    assert load_profile(tmp_path / "example.yaml").pairs


def test_the_api_page_lists_what_is_public_and_its_example_runs(capsys):
    page, listed = PROJECT / "docs" / "api.md", set()
    for module, names in re.findall(r"^\| `(flatsharp[\w.]*)` \|(.*?)\|", page.read_text(), re.M):
        listed |= {(module, name) for name in re.findall(r"`(\w+)`", names)}
    assert all(hasattr(import_module(module), name) for module, name in listed)
    for module in {module for module, _ in listed}:
        assert {(module, name) for name in getattr(import_module(module), "__all__", ())} <= listed
    for path in [*PROJECT.glob("notebooks/*.py"), *PROJECT.glob("notebooks/parts/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("flatsharp."):
                assert {(node.module, alias.name) for alias in node.names} <= listed, path.name
    exec(blocks(page, "python")[0], {})
    assert len(capsys.readouterr().out.splitlines()) >= 3


def test_the_extending_page_shows_the_project_that_the_tests_run(tmp_path):
    page = PROJECT / "docs" / "extending.md"
    *shown, section = blocks(page, "python")
    files = (PROJECT / "tests" / "fixtures" / "stranger").glob("*.*")
    assert {path.read_text() for path in files} == {*shown, *blocks(page, "yaml")}
    (tmp_path / "more.py").write_text(section)
    (tmp_path / "p.yaml").write_text("extends: smoke\nplugins: more.py\ndepths: {layers: 3}")
    assert load_profile(tmp_path / "p.yaml").depths.layers == (3,)
    del register.section.parts["depths"]


def test_every_profile_key_is_described():
    text = "".join(
        (PROJECT / "docs" / f"{n}.md").read_text()
        for n in ("profiles", "clusters", "extending", "minima")
    )
    load_profile("smoke")
    kinds = [*vars(profile).values(), *(part.function for part in register.section.values())]
    sections = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)]
    keys = {key for section in sections for key in section.model_fields}
    assert {key for key in keys if not re.search(rf"[`.]{key}[`.=]", text)} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
