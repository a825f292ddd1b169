"""The whole smoke study, run from a built wheel in an empty folder whose path has spaces."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest

from flatsharp.measures import MEASURES
from flatsharp.report import CLAIMS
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


def test_every_notebook_ran_drew_and_ended_in_words(smoke):
    for source in notebooks().values():
        path = smoke.out / "notebooks" / f"{source.stem}.ipynb"
        cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
        outputs = [output for cell in cells for output in cell.outputs]
        assert all(cell.execution_count for cell in cells)
        assert [output for output in outputs if output.get("name") == "stderr"] == []
        assert any("image/png" in output.get("data", {}) for output in outputs), source.name
        last = outputs[-1].get("text") or outputs[-1].data["text/plain"]
        assert last.strip().endswith("."), source.name
        assert "nan" not in last.lower().split(), source.name
        assert path.stat().st_size < 2e6
        assert not any(str(p) in path.read_text() for p in (smoke.out.parents[1], sys.prefix))


def test_progress_counts_what_was_announced(smoke):
    announced = smoke.output.split("smoke: ")[1].split()[0]
    assert f"{announced}.0/{announced} runs" in smoke.output


def test_runs_csv(smoke):
    runs = read_csv(smoke.out / "runs.csv")
    assert runs.run_id.is_unique
    assert list(runs.columns[:5]) == ["run_id", "dataset", "model", "condition", "seed"]
    assert set(runs.dataset) == {"digits", "circles"}
    main = runs[runs.notebooks.str.contains("training") & (runs.model == "resnet18")]
    reliability = ["train_accuracy", "test_accuracy", "generalisation_gap", "ece", "disagreement"]
    others = ["corruption_accuracy", "adversarial_accuracy_8", "relative_flatness_summed"]
    assert len(main) == 12
    measures = sorted(set(MEASURES) - {"uncertainty", "gauss_newton_trace"})  # ladders take those
    assert main[[*measures, *reliability, *others]].notna().all(axis=None)


def test_the_minima_are_at_their_rungs_and_the_findings_are_of_them(smoke):
    minima, findings = read_csv(smoke.out / "minima.csv"), read_csv(smoke.out / "findings.csv")
    assert set(minima.arm) == {"conditions", "push", "long", "radius", "noise", "grid"}
    reached = minima[minima.reached]
    assert len(reached) > 0.8 * len(minima)
    assert list(reached.loss) == pytest.approx(list(reached.rung), rel=1e-4)
    assert (reached.loss_unscaled <= reached.rung * 1.0001).all()
    assert list(findings.claim.unique()) == list(CLAIMS)
    assert set(findings.claim[~findings.planned]) == {f"C{number}" for number in range(1, 14)}
    assert not set(findings.claim[~findings.planned]) & set(findings.claim[findings.planned])
    last = reached[(reached.rung == 1.5) & (reached.arm == "conditions")]
    by_seed = last.pivot(index="seed", columns="condition", values="relative_flatness")
    (effect,) = findings.query("claim == 'C17' and condition == 'sam'").effect
    assert effect == pytest.approx((by_seed.sam / by_seed.baseline).prod() ** (1 / 2))


def test_full_scale_runs_at_toy_size(smoke):
    runs = read_csv(smoke.out / "full_scale.csv").query("reached")
    assert runs.condition.nunique() == 6
    assert not (runs.loss > runs.rung).any()
    ends = runs[runs.rung.isna()].set_index("condition")
    split = read_csv(smoke.out / "tables" / "full_scale_split.csv")
    (sam,) = split.query("condition == 'sam' and measure == 'relative_flatness'").itertuples()
    for factor, column in {sam.ratio: "relative_flatness", sam.confidence: "uncertainty"}.items():
        assert factor == pytest.approx(ends[column]["sam"] / ends[column]["baseline"])
    expectations = read_csv(smoke.out / "tables" / "full_scale_expectations.csv")
    assert set(expectations.id.str[:2]) == {f"F{number}" for number in range(1, 9)}


def test_full_scale_sets_each_condition_against_its_own_control(command, tmp_path):
    arguments = ["reproduce", "--profile", "smoke", "--only", "full_scale", "--out", "out"]
    run = command(tmp_path, [*arguments, "-p", "conditions", "augment_flatter"])
    assert run.finish() == 0, run.output
    runs = read_csv(tmp_path / "out" / "full_scale.csv")
    flatness = runs[runs.rung.isna()].set_index("condition").relative_flatness
    by_seed = read_csv(tmp_path / "out" / "tables" / "full_scale_seeds.csv").set_index("condition")
    expected = flatness["augment_flatter"] / flatness["augment"]
    assert by_seed.ratio["augment_flatter"] == pytest.approx(expected)


def test_tables_have_a_csv_a_scale_and_no_nan(smoke):
    tables = list((smoke.out / "tables").glob("*.tex"))
    assert len(tables) > 25
    for path in tables:
        assert path.with_suffix(".csv").exists()
        assert "smoke profile" in path.read_text()
        assert "nan" not in path.read_text().lower().split()


@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and pdftotext"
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
    assert "results report" in first
    assert "too small to mean anything" in " ".join(first.split("\f")[0].split())
    assert "older version" not in first
    assert "??" not in first
    assert "(U+" not in first


def test_a_store_without_weights_lacks_nothing_and_one_notebook_keeps_the_others(smoke, tmp_path):
    weightless = shutil.ignore_patterns("*.safetensors")
    store = shutil.copytree(smoke.store, tmp_path / "records", ignore=weightless)
    before = contents(store), contents(smoke.out, "*.csv"), contents(smoke.out, "*.png")
    assert "Nothing to train or measure" in smoke.run("--store", store, "--dry-run")
    smoke.run("--store", store, "--only", "decision_boundaries")
    assert (contents(store), contents(smoke.out, "*.csv"), contents(smoke.out, "*.png")) == before


def test_the_wheel_gives_the_committed_findings_with_no_data(smoke, command, tmp_path):
    arguments = ["reproduce", "--profile", "laptop", "--only", "minima_push"]
    started = command(tmp_path, arguments, smoke.environment)
    assert started.finish() == 0, started.output
    assert "--fresh leaves them out" in started.output.splitlines()[0]
    found = read_csv(tmp_path / "paper" / "laptop" / "findings.csv")
    committed = read_csv(PROJECT / "paper" / "laptop" / "findings.csv").query("claim == 'C19'")
    assert list(found.effect) == pytest.approx(list(committed.effect))
    assert not (tmp_path / "runs").exists()


def test_shipped_runs_under_other_parameters_are_no_replication(smoke, command, tmp_path):
    arguments = ["reproduce", "--profile", "laptop", "--only", "rho_sweep", "-p", "radii", "0,0.5"]
    started = command(tmp_path, arguments, smoke.environment)
    assert started.finish() == 0, started.output
    (out,) = tmp_path.glob("paper/laptop-radii-*")
    assert list(read_csv(out / "findings.csv").condition) == ["rho=0.5"]
    assert (out / "tables" / "findings.csv").exists()
    assert not list(out.rglob("replication.*"))
    assert "older version" not in started.output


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
    if shutil.which("pdflatex") and shutil.which("pdftotext"):
        text = " ".join(
            subprocess.check_output(["pdftotext", out / "paper.pdf", "-"], text=True).split()
        )
        said = [
            "Two moons",
            "Label smoothing",
            "The margin in each condition",
            "M1",
            "needs 8-bit images",
        ]
        assert [words for words in said if words not in text] == []
