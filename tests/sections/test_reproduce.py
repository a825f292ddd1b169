"""The whole smoke study, run from a built wheel in an empty folder whose path has spaces."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest

from flatsharp.measures import MEASURES
from flatsharp.report.claims import CLAIMS
from flatsharp.report.prose import declared, names_in
from flatsharp.report.saved import saved_values
from flatsharp.report.text import read_csv
from flatsharp.study.profile_files import notebooks

PROJECT = Path(__file__).parents[2]
SMOKE = ["reproduce", "--profile", "smoke", "--out", "my out"]


def contents(folder, pattern="*"):
    return {path: path.read_bytes() for path in folder.rglob(pattern) if path.is_file()}


@pytest.fixture(scope="module")
def smoke(command, tmp_path_factory):
    install, folder = tmp_path_factory.mktemp("site packages"), tmp_path_factory.mktemp("my work")
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", "--directory", install]
    subprocess.run(build, cwd=PROJECT, check=True, capture_output=True)
    zipfile.ZipFile(next(install.glob("*.whl"))).extractall(install)

    impostor = tmp_path_factory.mktemp("jupyter") / "kernels" / "python3" / "kernel.json"
    impostor.parent.mkdir(parents=True)
    impostor.write_text(json.dumps({"argv": ["false"], "display_name": "x", "language": "python"}))
    environment = {
        "PYTHONPATH": str(install),
        "JUPYTER_PATH": str(impostor.parents[2]),
        "FLATSHARP_STORE": "",
    }

    def run(*arguments):
        started = command(folder, [*SMOKE, *arguments], environment)
        assert started.finish() == 0, started.output
        return started.output

    installed = contents(install)
    return SimpleNamespace(
        output=run(),
        run=run,
        out=folder / "my out",
        store=folder / "runs",
        install=install,
        installed=installed,
        environment=environment,
    )


def test_the_wheel_ran_and_wrote_nothing_inside_itself(smoke):
    after = contents(smoke.install)
    assert any(path.suffix == ".pyc" for path in after) or sys.dont_write_bytecode
    assert {p: c for p, c in after.items() if p.suffix != ".pyc"} == smoke.installed


def test_each_setting_of_c8_is_counted(smoke):
    counts = read_csv(smoke.out / "tables" / "across_settings.csv").set_index("model").loc["vit"]
    runs = read_csv(smoke.out / "runs.csv").query("model == 'vit'").set_index("condition")
    baseline, others = runs.loc["baseline"], runs.drop("baseline")
    assert counts.pairs == len(others) == 5
    assert counts.fisher_rao == sum(value > baseline.fisher_rao for value in others.fisher_rao)
    assert counts.ece == sum(value < baseline.ece for value in others.ece)


def test_sams_effects_are_told_for_each_column_of_their_table(smoke):
    conditions = read_csv(smoke.out / "tables" / "sam_effects.csv").columns.drop("measure")
    sentences = (smoke.out / "text" / "sam_effects.tex").read_text().split(". ")
    assert len(conditions) == 3
    assert [sentence.split(",")[0] for sentence in sentences] == list(conditions)


def test_every_notebook_ran_with_its_plots_inline(smoke):
    assert len(notebooks()) == 13
    for source in notebooks().values():
        copies = sorted((smoke.out / "notebooks").glob(f"{source.stem}*.ipynb"))
        cells = [c for c in nbformat.read(copies[0], 4).cells if c.cell_type == "code"]
        outputs = [output for cell in cells for output in cell.outputs]
        assert all(cell.execution_count for cell in cells)
        assert [output for output in outputs if output.get("name") == "stderr"] == []
        drawn = any("image/png" in output.get("data", {}) for output in outputs)
        assert drawn == ("paper.figure(" in source.read_text())
        for path in copies:
            assert path.stat().st_size < 2e6
            assert not any(str(p) in path.read_text() for p in (smoke.out.parents[1], sys.prefix))


def test_progress_reaches_the_terminal(smoke):
    assert "runs 100%" in smoke.output
    assert "left" in smoke.output


def test_runs_csv(smoke):
    runs = read_csv(smoke.out / "runs.csv")
    assert runs.run_id.is_unique
    assert list(runs.columns[:5]) == ["run_id", "dataset", "model", "condition", "seed"]
    assert set(runs.dataset) == {"digits", "circles"}
    main = runs[runs.notebooks.str.contains("training") & (runs.model == "resnet18")]
    reliability = ["train_accuracy", "test_accuracy", "generalisation_gap", "ece", "disagreement"]
    others = ["corruption_accuracy", "adversarial_accuracy_8", "relative_flatness_summed"]
    assert len(main) == 12
    assert main[[*MEASURES, *reliability, *others]].notna().all(axis=None)


def test_every_claim_has_cells_and_a_verdict(smoke):
    claims = read_csv(smoke.out / "claims.csv")
    assert list(claims.id) == list(CLAIMS)
    assert set(claims.verdict) <= {"supported", "contradicted", "mixed", "inconclusive"}
    assert (claims.cells > 0).all()
    assert claims.cells.sum() == len(read_csv(smoke.out / "tables" / "claim_cells.csv"))


def test_the_minima_are_at_their_rungs_and_the_findings_are_of_them(smoke):
    minima, findings = read_csv(smoke.out / "minima.csv"), read_csv(smoke.out / "findings.csv")
    assert set(minima.arm) == {"conditions", "push", "long", "radius", "noise", "grid"}
    reached = minima[minima.reached]
    assert len(reached) > 0.8 * len(minima)
    assert list(reached.loss) == pytest.approx(list(reached.rung), rel=1e-4)
    assert (reached.loss_unscaled <= reached.rung * 1.0001).all()
    assert list(findings.claim.unique()) == [f"C{number}" for number in range(1, 23)]
    assert set(findings.claim[~findings.planned]) == {f"C{number}" for number in range(1, 14)}
    assert not set(findings.claim[~findings.planned]) & set(findings.claim[findings.planned])
    last = reached[(reached.rung == 1.5) & (reached.arm == "conditions")]
    by_seed = last.pivot(index="seed", columns="condition", values="relative_flatness")
    (effect,) = findings.query("claim == 'C17' and condition == 'sam'").effect
    assert effect == pytest.approx((by_seed.sam / by_seed.baseline).prod() ** (1 / 2))


def test_every_value_is_saved_and_used_and_every_notebook_ends_on_its_findings(smoke):
    sources = [PROJECT / "paper" / "manuscript.tex", PROJECT / "docs" / "fill_readme.py"]
    used = set().union(*(names_in(path.read_text()) for path in sources))
    assert set(saved_values(smoke.out)) == declared() == used
    for source in notebooks().values():
        assert re.findall(r"^# ## (.*)", source.read_text(), re.M)[-1] == "What we found"


def test_tables_have_a_csv_a_scale_and_no_nan(smoke):
    tables = list((smoke.out / "tables").glob("*.tex"))
    assert len(tables) > 25
    for path in tables:
        assert path.with_suffix(".csv").exists()
        assert "smoke profile" in path.read_text()
        assert "nan" not in path.read_text().lower().split()


@pytest.mark.skipif(
    not (shutil.which("latexmk") and shutil.which("pdftotext")), reason="needs LaTeX and pdftotext"
)
def test_the_pdf_rebuilds_from_the_saved_results_alone(smoke, command, tmp_path):
    copy = shutil.copytree(smoke.out, tmp_path / "paper" / "smoke")
    (copy / "paper.pdf").unlink()
    assert command(tmp_path, ["paper", "--profile", "smoke"]).finish() == 0
    first, second = (
        subprocess.check_output(["pdftotext", folder / "paper.pdf", "-"], text=True)
        for folder in (smoke.out, copy)
    )
    assert first == second
    assert first.count("Verdict.") == len(CLAIMS)
    assert "Not run for this report" not in first
    assert "??" not in first
    main = first[: first.index("\fAppendix")]
    assert main.count("\f") < 10
    assert len(re.findall(r"^Figure \d:", main, re.M)) == 6
    assert not re.search(r"replicate\.|replicates\.|thus sharper", main)  # two seeds decide nothing
    assert "(U+" not in first


def test_a_second_call_trains_nothing_and_keeps_the_other_outputs(smoke):
    plan = smoke.run("--dry-run")
    assert "0 to train; 0 to measure" in plan
    store, tables = contents(smoke.store), contents(smoke.out, "*.csv")
    output = smoke.run("--only", "training", "-p", "dataset", "digits", "-p", "model", "ViT")
    assert "0 runs to train, 0 to measure" in output
    assert contents(smoke.store) == store
    assert contents(smoke.out, "*.csv") == tables


def test_a_store_without_weights_gives_the_whole_study(smoke, tmp_path):
    weightless = shutil.ignore_patterns("*.safetensors")
    store = shutil.copytree(smoke.store, tmp_path / "records", ignore=weightless)
    before = contents(smoke.out, "*.csv"), contents(smoke.out, "*.png")
    assert "0 runs to train, 0 to measure" in smoke.run("--store", store)
    assert (contents(smoke.out, "*.csv"), contents(smoke.out, "*.png")) == before
    assert not contents(store, "*.safetensors")


def test_a_strangers_project_runs_against_the_wheel(smoke, command, tmp_path):
    folder = shutil.copytree(PROJECT / "tests" / "fixtures" / "stranger", tmp_path / "my work")
    for only in ("training", "mine", "findings"):
        arguments = ["reproduce", "--profile", "mine.yaml", "--jobs", "2", "--only", only]
        started = command(folder, arguments, smoke.environment)
        assert started.finish() == 0, started.output
    out = folder / "paper" / "mine"
    runs = read_csv(out / "runs.csv")
    assert list(runs.condition[:5]) == ["baseline", "augment", "smoothed", "rmsprop", "rmsprop_sam"]
    assert runs.margin.nunique() == len(runs) == 10
    assert "margin" in read_csv(out / "tables" / "training_moons_tiny.csv")
    if shutil.which("latexmk") and shutil.which("pdftotext"):
        text = " ".join(
            subprocess.check_output(["pdftotext", out / "paper.pdf", "-"], text=True).split()
        )
        said = [
            "Two moons",
            "Label smoothing",
            "The margin in each condition",
            "M1 (Regularisers",
            "needs 8-bit images",
        ]
        assert [words for words in said if words not in text] == []
