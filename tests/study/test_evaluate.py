"""The study's probes, against plain computations on the stored network."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import flatsharp
from flatsharp._compute.evaluate import evaluate
from flatsharp._compute.jobs import Job, LadderJob
from flatsharp._compute.probe import Probe, View
from flatsharp._compute.store import Store
from flatsharp._compute.work import perform, stored_model
from flatsharp._plugins import load_plugins
from flatsharp.data import corruption_set, load_images
from flatsharp.locations import SHIPPED_PLUGINS
from flatsharp.study.results import disagreement, results_frame
from flatsharp.training import Circles, Images, RunSpec

DATA = load_images("digits", train_per_class=6, test_per_class=4)
SPEC = RunSpec(Images("digits", None, 6, 4), "resnet18", 4, 15, 20, 0.03, label_noise=0.3)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Store(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def model(store):
    perform(LadderJob.of_one(SPEC), store, 60)
    return stored_model(SPEC, store.entry(SPEC.run_id), torch.device("cpu"))


def take(model, measure, options=None, **view):
    ((_, result),) = evaluate(SPEC, model, [Probe(measure, measure, View(**view), options or {})])
    return result


@torch.no_grad()
def logits(model, split):
    return model(split.images / 255)


def accuracy(model, split, labels=None):
    return float(
        (logits(model, split).argmax(1) == (split.labels if labels is None else labels))
        .double()
        .mean()
    )


def test_a_row_of_results(store, model):
    probes = [
        Probe("accuracy", "train_accuracy"),
        Probe("accuracy", "test_accuracy", View("test")),
        Probe("ece", "ece", View("test")),
        Probe("relative_flatness", "relative_flatness"),
    ]
    perform(LadderJob.of_one(SPEC, tuple(probes)), store, 60)
    row = results_frame([SPEC], [*probes, Probe("loss", "loss", skip=True)], store).iloc[0]
    train, test = accuracy(model, DATA.train, SPEC.task().train.targets), accuracy(model, DATA.test)
    assert (row.train_accuracy, row.test_accuracy) == pytest.approx((train, test))
    assert row.generalisation_gap == pytest.approx(100 * (train - test))
    expected = flatsharp.expected_calibration_error(logits(model, DATA.test), DATA.test.labels)
    assert row.ece == pytest.approx(expected, rel=1e-4)
    assert row.relative_flatness_summed == 3 * row.relative_flatness
    assert np.isnan(row.loss)


def test_labels_and_subsets(model):
    z, subset = logits(model, DATA.train), DATA.train.subset(2)
    expected = [
        cross_entropy(z, SPEC.task().train.targets),
        cross_entropy(z, DATA.train.labels),
        cross_entropy(logits(model, subset), subset.labels),
    ]
    views = [{}, {"labels": "true"}, {"labels": "true", "examples": 20}]
    assert [take(model, "loss", **view)["value"] for view in views] == pytest.approx(
        [loss.item() for loss in expected], rel=1e-4
    )


def test_corruption_accuracy_is_the_mean_in_per_cent(model):
    expected = [100 * accuracy(model, split) for *_, split in corruption_set(DATA)]
    result = take(model, "corruption_accuracy", split="test")
    assert [cell[2] for cell in result["detail"]["cells"]] == pytest.approx(expected)
    assert result["value"] == pytest.approx(np.mean(expected))


def test_one_borrowing_serves_all_corruptions_with_the_batches_of_a_plain_pass(model, monkeypatch):
    monkeypatch.setattr("flatsharp.measures._objective.batches.CHUNK_INPUTS", 1)  # 8 in a chunk
    sizes = []
    with model.register_forward_hook(lambda _, inputs, outputs: sizes.append(len(outputs))):
        take(model, "accuracy", split="test")
        of_one_pass = sizes.copy()
        sizes.clear()
        take(model, "corruption_accuracy", split="test")
    assert of_one_pass[-5:] == [8] * 5
    assert sizes == of_one_pass + [8] * 5 * (len(corruption_set(DATA)) - 1)


def test_redrawing_swamps_sam_sharpness_and_freezing_does_not(model):
    frozen, redrawn = (
        [take(model, "sam_sharpness", {"draws": 10}, augmentation=way)["value"] for _ in range(2)]
        for way in ("frozen", "redrawn")
    )
    assert frozen[0] == frozen[1]
    assert redrawn[0] == redrawn[1] > 50 * frozen[0]
    assert take(model, "loss", augmentation="frozen")["value"] > take(model, "loss")["value"]


def test_scaling_the_logits_to_a_loss(model):
    loss = take(model, "loss")["value"]
    assert take(model, "loss", match_loss=2.0)["value"] == pytest.approx(2.0, rel=1e-4)
    assert take(model, "fisher_rao", match_loss=1e-9)["value"] is None
    assert take(model, "loss", rescale=10)["value"] == pytest.approx(loss, rel=1e-4)
    assert take(model, "loss")["value"] == loss


def test_disagreement_is_the_mean_over_the_other_seeds():
    specs = [*(SPEC.replace(seed=seed) for seed in range(4)), SPEC.replace(rho=0.1)]
    predictions = [[0, 0, 0, 0], [0, 0, 0, 1], [1, 1, 0, 1], None, [1, 1, 1, 1]]
    np.testing.assert_equal(disagreement(specs, predictions), [0.5, 0.375, 0.625, np.nan, np.nan])


def test_the_decision_map_of_a_linear_classifier():
    load_plugins(SHIPPED_PLUGINS)
    spec, linear = RunSpec(Circles(0.5), "mlp", 8, 1, 10, 0.1), torch.nn.Linear(2, 2, bias=False)
    linear.weight.data = torch.tensor([[0.0, 0.0], [3.0, -1.0]])
    ((_, result),) = evaluate(spec, linear, [Probe("decision_map", "decision_map")])
    line, grid = result["detail"]["line"], np.array(result["detail"]["grid"])
    assert line[0] < -1 < 1 < line[-1]
    x, y = np.meshgrid(line, line)
    assert grid == pytest.approx(1 / (1 + np.exp(y - 3 * x)), abs=1e-4)


def test_images_have_no_decision_map(model):
    load_plugins(SHIPPED_PLUGINS)
    with pytest.raises(ValueError, match="two classes in a plane"):
        take(model, "decision_map")


def test_a_diverged_run_keeps_its_row(store):
    sound = RunSpec(Circles(0.5), "mlp", width=8, epochs=5, batch_size=10, learning_rate=0.1)
    specs, probes = [sound, sound.replace(learning_rate=1e30)], [Probe("loss", "loss")]
    for spec in specs:
        perform(LadderJob.of_one(spec, tuple(probes)), store, 60)
        assert Job(spec, tuple(probes)).missing(store) is None
    frame = results_frame(specs, probes, store)
    assert list(frame.outcome) == ["finished", "diverged"]
    assert list(frame.loss.isna()) == [False, True]
