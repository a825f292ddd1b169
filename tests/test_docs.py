"""The manual's examples run, and its lists are the code's."""

import ast
import re
from importlib import import_module
from pathlib import Path

import pytest

from flatsharp.locations import BASE
from flatsharp.report.text import read_csv
from flatsharp.study import profile
from flatsharp.study.profile_files import load_profile

PROJECT = Path(__file__).parents[1]
LAPTOP = PROJECT / "paper" / "laptop"
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def test_the_readmes_results_are_the_saved_ones():
    def table(name, *keys):
        rows = read_csv(LAPTOP / "tables" / f"{name}.csv")
        return rows.set_index(["measure", *keys]).sort_index()

    split = table("full_scale_split", "condition").loc["relative_flatness"]
    final = table("full_scale_final", "condition").effect["relative_flatness"]
    effects = table("full_scale_effects", "condition", "at", "level").effect
    small = table("curves_effects", "condition", "at", "level").effect
    matched = table("confidence_matched", "condition", "scale", "which").effect
    assert re.findall(r"\*\*(\d[\d.]*)", PAGES[0].read_text()) == [
        f"{split.ratio['augment']:.0f}",
        f"{split.confidence['augment']:.0f}",
        f"{final['augment']:.1f}",
        f"{matched['relative_flatness', 'augment', 'curves', 'final']:.1f}",
    ]
    assert round(small["relative_flatness", "augment", "uncertainty", 0.05], 1) == 2.4
    assert round(effects["relative_flatness", "augment", "uncertainty", 0.1], 1) == 1.2
    assert effects["gauss_newton_trace", "sam"].dropna().between(0.15, 0.25).all()
    for scale in (effects, small):
        assert scale["gauss_newton_trace", "sam"].max() < 0.5
        for condition in ("sam", "weight_decay", "weight_decay_sam"):
            assert scale["relative_flatness", condition, "uncertainty"].max() < 1
    assert max(effects["relative_flatness", "augment", "loss"].max(), final["augment_sam"]) < 1.25
    assert small["relative_flatness", "augment", "loss"].min() > 1.5
    assert small["relative_flatness", "augment_sam", "uncertainty"].min() > 1.5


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
    names = [name for module, name in listed if module != "flatsharp.register"]
    assert len(set(names)) == len(names)
    for path in [*PROJECT.glob("notebooks/*.py"), *PROJECT.glob("notebooks/parts/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("flatsharp."):
                assert {(node.module, alias.name) for alias in node.names} <= listed, path.name
    exec(blocks(page, "python")[0], {})
    assert len(capsys.readouterr().out.splitlines()) >= 3


def test_the_extending_page_shows_the_project_that_the_tests_run():
    page = PROJECT / "docs" / "extending.md"
    files = (PROJECT / "tests" / "fixtures" / "stranger").glob("*.*")
    assert {path.read_text() for path in files} == {*blocks(page, "python"), *blocks(page, "yaml")}


def test_every_shared_profile_key_is_described():
    text = "".join(page.read_text() for page in PAGES)
    kinds = [kind for kind in vars(profile).values() if isinstance(kind, type)]
    keys = {key for kind in kinds if issubclass(kind, profile.Keys) for key in kind.model_fields}
    assert set(BASE["training"]) <= keys
    assert {key for key in keys if not re.search(rf"[`.]{key}[`.=]", text)} <= {"sections"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
