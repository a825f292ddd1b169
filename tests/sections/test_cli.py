import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from flatsharp.cli import main
from flatsharp.report.text import read_csv


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ, FLATSHARP_STORE=""):
        yield


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("reproduce --profile quik", "did you mean 'quick'"),
        ("reproduce --only rho-sweep", "did you mean 'rho_sweep'"),
        ("reproduce --only training -p modle vit", "did you mean 'model'"),
        ("reproduce --only training -p model resnet19", "did you mean 'resnet18'"),
        ("reproduce --only training -p model vit -p model vit", "twice"),
        ("reproduce --only training --seeds 0 -p seeds 5", "twice, by --seeds and by -p"),
        ("reproduce --only training --profile smoke -p profile quick", "keep --profile"),
        ("reproduce --only training --only rho-sweep", "did you mean 'rho_sweep'"),
        ("reproduce -p model vit", "--only"),
        ("reproduce --seeds ten", "cannot read 'ten' as seeds"),
        ("reproduce --jobs 0", "--jobs must be"),
        ("reproduce --jobs 4 --slurm", "`slurm.concurrency`"),
        ("reproduce --only rho_sweep -p radii 0,-1", "radii"),
        ("reproduce --profile laptop --only rho_sweep --fresh", "flatsharp fetch cifar10"),
        ("reproduce --profile laptop --only full_scale --seeds 3", "never trains it"),
        ("paper", "no saved results"),
        ("fetch cifar11", "did you mean 'cifar10'"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(arguments, message, capsys, tmp_path):
    assert main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("option", ["--seeds", "--profile", "--out", "--store", "--jobs"])
def test_a_repeated_option_is_refused(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["reproduce", option, "1", option, "2"])
    assert capsys.readouterr().err == f"flatsharp: {option} is given twice; give it once\n"


def test_only_may_name_several_notebooks_and_each_sweep_gets_its_control(capsys):
    command = "reproduce --profile smoke --only rho_sweep --only random_labels --dry-run --seeds 0"
    assert main([*command.split(), "-p", "radii", "0.05,0.25", "-p", "shares", "1"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    runs = {words[0]: words[3] for words in lines if "digits" in words}
    assert runs == {"rho_sweep": "3", "random_labels": "2"}


def test_a_dry_run_lists_and_writes_nothing(capsys, tmp_path):
    assert main(["reproduce", "--profile", "smoke", "--only", "rho_sweep", "--dry-run"]) == 0
    output = capsys.readouterr().out
    assert "6 of them to train" in output
    assert all(word in output for word in ("minutes", "MB"))
    assert list(tmp_path.iterdir()) == []


def test_a_dry_run_without_the_data_still_lists(capsys):
    command = "reproduce --profile laptop --fresh --only rho_sweep --dry-run"
    assert main(command.split()) == 0
    output = capsys.readouterr().out
    assert "21 of them to train" in output
    assert "cifar10 must be downloaded" in output


def test_own_images_under_an_awkward_name_and_without_latex(tmp_path, capsys, monkeypatch):
    rng, name = np.random.default_rng(0), "=cats & dogs_#1 100%"
    for split, kind, index in np.ndindex(2, 2, 3):
        path = tmp_path / "my images" / ("train", "test")[split] / "ab"[kind] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(9 + index, 12, 3), dtype=np.uint8)).save(path)
    (tmp_path / "mine.yaml").write_text(
        "extends: smoke\ntraining: {conditions: [baseline, augment]}\ndatasets:\n  digits: null\n"
        f"  '{name}': {{folder: my images, image_size: 8, models: {{ResNet18: {{width: 2}}}}}}\n"
    )
    command = ["reproduce", "--profile", "mine.yaml", "--seeds", "10,11", "--jobs", "1", "--only"]
    assert main([*command, "training"]) == 0
    out = tmp_path / "paper" / "mine-seeds-10-11"
    runs = read_csv(out / "runs.csv")
    assert (set(runs.dataset), set(runs.seed), len(runs)) == ({name}, {10, 11}, 4)
    assert r"=cats \& dogs\_\#1 100\%" in next(out.glob("tables/training*.tex")).read_text()

    monkeypatch.setenv("PATH", "")
    assert main([*command, "findings"]) == 0
    assert "install TeX Live" in capsys.readouterr().out
    assert set(read_csv(out / "findings.csv").claim) == {"C3", "C4"}
    assert not (out / "paper.pdf").exists()


def test_a_regulariser_that_misses_the_last_rung_is_compared_at_a_higher_one(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "fixtures" / "stranger" / "parts.py", tmp_path)
    # With 92% of each label spread over the ten classes, the loss stays above −ln 0.172 = 1.76.
    (tmp_path / "mine.yaml").write_text(
        "extends: smoke\nplugins: [parts.py]\nminima: {rungs: [2.25, 1.5]}\nconditions:\n"
        "  smooth: {set: {criterion: smoothed, criterion_options: {share: 0.92}}}\n"
        "  asam: {set: {rho: 0.5, adaptive: true, schedule: cosine}}\n"
        "also_measure: [weight_norm, fisher_rao]\nequal_loss: {epochs: 60}\n"
    )
    command = "reproduce --profile mine.yaml --only equal_loss -p conditions smooth,asam --jobs 1"
    subprocess.run(
        [sys.executable, "-m", "flatsharp", *command.split(), "--out", "out"], check=True
    )
    effects = read_csv(tmp_path / "out" / "tables" / "equal_loss_effects.csv")
    assert effects.groupby("condition").rung.max().to_dict() == {"asam": 1.5, "smooth": 2.25}
    assert list(effects.condition[effects.measure == "gauss_newton_trace"]) == ["smooth", "asam"]
    values = read_csv(tmp_path / "out" / "tables" / "equal_loss_seeds.csv").query("level == 1.5")
    norms = values.pivot(index="seed", columns="condition", values="weight_norm")
    (effect,) = effects.query("condition == 'asam' and measure == 'weight_norm'").effect
    assert effect == pytest.approx((norms.asam / norms.baseline).prod() ** 0.5)
    confidence = read_csv(tmp_path / "out" / "tables" / "equal_loss_confidence.csv")
    assert set(confidence.query("condition == 'asam'").seeds) == {2}
    assert set(read_csv(tmp_path / "out" / "runs.csv").condition) == {"baseline", "smooth", "asam"}
    caption = (tmp_path / "out" / "tables" / "equal_loss_effects.tex").read_text()
    assert "smooth is compared at a loss of 2.25" in caption
