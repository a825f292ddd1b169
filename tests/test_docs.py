"""The manual's examples run, and its lists are the code's."""

import re
import runpy
import tarfile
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
    assert "| Baseline |" in readme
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


def test_every_profile_key_is_described():
    text = "".join(
        (PROJECT / "docs" / f"{n}.md").read_text() for n in ("profiles", "clusters", "measures")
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
