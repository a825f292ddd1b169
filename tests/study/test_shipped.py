"""The shipped records: a read-only layer that needs no data."""

import json
import shutil
import tarfile
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import flatsharp
from flatsharp import register
from flatsharp._compute import store as store_module
from flatsharp._compute.estimate import announce
from flatsharp._compute.jobs import Job, LadderJob, merge, missing_jobs, shipped_runs
from flatsharp._compute.probe import Probe, View, corruptions
from flatsharp._compute.shipped import Shipped
from flatsharp._compute.shipping import record_data
from flatsharp._compute.store import LAYER, Store
from flatsharp._compute.work import perform
from flatsharp._plugins import load_plugins
from flatsharp.data import corruption_sets
from flatsharp.errors import DataWarning
from flatsharp.sections import Ladder
from flatsharp.sections.planning import jobs_of
from flatsharp.study.profile_files import load_profile
from flatsharp.study.study import Study
from flatsharp.training import Images, RunSpec, Trainer, identity, load_task

SPEC = RunSpec(Images("digits", train_per_class=2, test_per_class=2), "resnet18", 2, 1, 10, 0.01)
LOSS, NORM = Probe("loss", "loss"), Probe("weight_norm", "weight_norm")
ACCURACY = Probe("accuracy", "top1", View("test"))


@pytest.fixture(autouse=True)
def _nothing_remembered():
    yield
    for cached in (identity._manifest, identity.absent, load_task):
        cached.cache_clear()


@pytest.fixture
def laptop(tmp_path):
    return Study(load_profile("laptop"), store=Store(tmp_path / "store"))


@pytest.fixture
def layer(tmp_path, monkeypatch):
    """Records of two seeds: one in an archive, and one in a folder."""
    for seed, name in enumerate(["packed", "records"]):
        perform(
            merge([Job(SPEC.replace(seed=seed), (LOSS, ACCURACY))])[0], Store(tmp_path / name), 60
        )
    with tarfile.open(tmp_path / "records.tar.xz", "w:xz") as tar:
        tar.add(tmp_path / "packed/runs", "runs")
    monkeypatch.setattr(store_module, "LAYER", Shipped(tmp_path / "records"))
    return tmp_path / "records"


def test_the_main_table_is_read_with_no_data_and_nothing_is_written(laptop, monkeypatch):
    monkeypatch.setattr(
        "flatsharp.data.corruption_sets.version", lambda name: "99.9", raising=False
    )
    probes = laptop.probes("fisher_rao", "corruption_accuracy")
    runs = laptop.results(laptop.conditions(range(10)), probes)
    assert len(runs) == 60 and runs.shipped.all() and laptop.changed().only_shipped
    assert set(zip(runs.train_examples, runs.test_examples, strict=True)) == {(3000, 2000)}
    assert set(runs.chance) == {0.1}
    assert runs[["loss", "fisher_rao", "corruption_accuracy"]].notna().all(axis=None)
    assert laptop.sources["data in cifar10"]["192c6151ff5cf20c"] == "56c59beec7fe6200"
    assert not laptop.store.root.exists()


def test_every_shipped_run_has_its_id_with_no_data(laptop):
    for run_id, run in LAYER.runs.items():
        assert RunSpec.from_json(run.record()["spec"]).run_id == run_id
    assert identity.facts(Images("cifar10", require_full=True)).examples["train"] == 50_000


def test_laptop_needs_no_training_and_no_measuring(laptop):
    missing = missing_jobs(jobs_of("laptop"), laptop.store)
    assert len(missing) == 0


def test_new_work_is_announced_with_no_data(laptop):
    spec, probes = laptop.baseline(), (laptop.probe("uncertainty"),)
    more = spec.replace(data=Images("cifar100", train_per_class=7))
    jobs = [Job(each, probes) for each in (spec, spec.replace(seed=77), more)]
    jobs = [Job.from_json(json.loads(json.dumps(job.to_json(sealed=False)))) for job in jobs]
    assert laptop.is_shipped(spec, [LOSS]) and not laptop.is_shipped(spec, probes)
    assert not laptop.is_shipped(more, [LOSS])
    text = announce(missing_jobs(jobs, laptop.store), laptop.store, 1)
    assert "3 run(s) to measure, 3 of them to train first (1 are shipped runs" in text
    assert "cifar10, cifar100 must be downloaded" in text


def test_only_a_shipped_profile_has_the_layer_and_not_when_fresh(laptop, monkeypatch):
    assert laptop.store.shipped and not Study(load_profile("quick")).store.shipped
    monkeypatch.setenv("FLATSHARP_FRESH", "1")
    assert not Study(load_profile("laptop")).is_shipped(laptop.baseline(), [LOSS])


def test_a_run_comes_whole_from_one_place(layer, laptop, capsys):
    study, other = Study(laptop.profile, store=laptop.store), SPEC.replace(seed=1)
    before = {path: path.read_bytes() for path in layer.rglob("*.json")}
    first, second = study.gather(([SPEC, other], [LOSS, ACCURACY]), ([other], [NORM]))
    assert (list(first.shipped), list(second.shipped)) == ([True, False], [False])
    assert "1 are shipped runs" in capsys.readouterr().out and not study.only_shipped
    assert study.store.entry(other.run_id).result(other, LOSS)["value"] == first.loss[1]
    assert set(first.top1_unit) == {"difference"} and "loss_unit" not in first
    assert before == {path: path.read_bytes() for path in layer.rglob("*.json")}
    assert missing_jobs([Job(SPEC)], study.store), "the records have no weights"


@pytest.mark.parametrize("name", ["records.tar.xz", "records/runs/*/run.json", "records/**/loss-*"])
def test_damaged_records_are_named_and_not_used(layer, name):
    (path,) = layer.parent.glob(name)
    content = path.read_bytes()
    path.write_bytes(content[:-30] if "tar" in name else content.replace(b'ds": ', b'ds": -'))
    jobs = [Job(SPEC.replace(seed=seed), (LOSS,)) for seed in (0, 1)]
    with pytest.warns(DataWarning, match=f"{path.name} is damaged"):
        held = shipped_runs(jobs, Store(layer.parent / "own", shipped=True))
    assert held == {SPEC.replace(seed=int("tar" in name)).run_id}


def test_edited_facts_are_named_and_not_used(tmp_path, monkeypatch):
    text = (LAYER.folder / "data.json").read_text()
    (tmp_path / "data.json").write_text(text.replace("50000", "50001"))
    monkeypatch.setattr(identity, "RECORDS", tmp_path)
    identity._manifest.cache_clear()
    with pytest.warns(DataWarning, match="data.json is damaged"):
        assert identity.recorded(Images("cifar10", require_full=True)) is None


@pytest.mark.parametrize("split", ["train", "test"])
def test_other_data_on_disk_is_trained_on_anew(layer, monkeypatch, split):
    shutil.copy(LAYER.folder / "data.json", layer)
    monkeypatch.setattr(identity, "RECORDS", layer)
    record_data(SPEC.data, layer / "data.json")
    identity._manifest.cache_clear()
    store, jobs = Store(layer.parent / "own", shipped=True), [Job(SPEC, (LOSS,))]
    assert not missing_jobs(jobs, store)
    load_task(SPEC.data).facts.digests[split] = "other"
    assert "digits on disk differs" in announce(missing_jobs(jobs, store), store, 1)


def test_a_study_knows_the_subsets_that_its_results_were_taken_on(laptop):
    laptop.results([laptop.spec("sam")], laptop.probes("sam_sharpness", "fisher_rao"))
    assert laptop.subsets == {"sam_sharpness": 500}
    other = laptop.changed(measures={"weight_norm": {"examples": 10, "skip": True}})
    other.results([other.spec("sam")], other.probes("weight_norm"))
    assert laptop.subsets == other.subsets == {"sam_sharpness": 500}


def test_a_ladder_comes_whole_from_one_place(layer):
    store = Store(layer.parent / "own", shipped=True)
    shipped, new_rung = Job(SPEC, (LOSS,)), Job(SPEC.replace(stop_at_loss=2.0), (LOSS,))
    assert shipped_runs([shipped], store) == {SPEC.run_id}
    assert shipped_runs([shipped, new_rung], store) == set()


@pytest.fixture
def retrained(layer, laptop):
    """A study whose store has another network under the id of a shipped run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "learning_rate", lambda self, rate: 3 * rate)
        perform(LadderJob.of_one(SPEC, (LOSS,)), laptop.store, 60)
    return Study(laptop.profile, store=laptop.store)


def loss_of(model):
    train = SPEC.task().train
    return flatsharp.measure(model, (train.inputs / 255, train.targets), "loss")["loss"].value


def test_after_its_model_a_runs_results_are_of_that_network(retrained):
    model = retrained.model(SPEC)
    (row,) = retrained.changed().results([SPEC], [LOSS]).itertuples()
    assert row.loss == pytest.approx(loss_of(model)) and not row.shipped


def test_after_shipped_results_the_model_is_refused_until_the_study_turns_to_it(retrained):
    shipped_loss = retrained.results([SPEC], [LOSS]).loss[0]
    with pytest.raises(ValueError, match=r"call study.results\(\[spec\], \[\]\)"):
        retrained.model(SPEC)
    retrained.results([SPEC], [])
    own_loss = retrained.results([SPEC], [LOSS]).loss[0]
    assert own_loss == pytest.approx(loss_of(retrained.model(SPEC))) != shipped_loss


def test_a_shipped_run_is_marked_in_the_users_store_too(layer, laptop, monkeypatch):
    monkeypatch.setenv("FLATSHARP_FRESH", "1")
    shutil.copytree(layer.parent / "packed", laptop.store.root)
    perform(LadderJob.of_one(SPEC.replace(seed=1), (LOSS,)), laptop.store, 60)
    study = Study(laptop.profile, store=laptop.store)
    runs = study.results([SPEC, SPEC.replace(seed=1)], [LOSS])
    assert runs.shipped.tolist() == [True, False]


def test_the_rows_of_a_ladder_say_that_they_are_shipped(laptop):
    ladder = Ladder(laptop, laptop.profile.minima)
    runs = ladder.results({"conditions": [ladder.study.spec("sam")]})
    assert ladder.as_trained(runs).shipped.tolist() == [True] * 40


def test_runs_beside_the_shipped_ones_have_their_corruptions(laptop, monkeypatch):
    """Even with official files on disk, which only `--fresh` and other profiles use."""
    monkeypatch.setattr(corruption_sets, "PUBLISHED", {"digits": None})
    monkeypatch.setattr(corruption_sets, "find_corruptions", lambda name: "on disk")
    monkeypatch.setattr(corruption_sets, "_official", lambda *_: SimpleNamespace(key="official"))
    beside = laptop.probe("corruption_accuracy").identity(SPEC)["corruptions"]
    monkeypatch.setenv("FLATSHARP_FRESH", "1")
    apart = Study(laptop.profile).probe("corruption_accuracy").identity(SPEC)["corruptions"]
    corruptions.cache_clear()
    assert beside.startswith("regenerated") and apart == "official"


def test_a_comment_in_the_shipped_plugin_leaves_its_runs_shipped(laptop, tmp_path):
    plugin = register.dataset["names"].file
    edited = tmp_path / plugin.name
    edited.write_text(plugin.read_text() + "# a comment\n")
    try:
        load_plugins([edited])
        assert register.dataset["names"].file == edited
        ladder = Ladder(laptop, laptop.profile.minima)
        spec = ladder.study.spec("sam", "names", "causal_transformer")
        spec = spec.replace(seed=10, stop_at_loss=0.1, loss_checks=32)
        assert laptop.is_shipped(spec, [LOSS])
    finally:
        load_plugins([plugin])


def test_a_sample_on_disk_is_refused_and_does_not_hide_the_shipped_runs(tmp_path, monkeypatch):
    for split, label in np.ndindex(2, 10):
        folder = tmp_path / "cifar10" / ("train", "test")[split] / str(label)
        folder.mkdir(parents=True)
        pixels = np.random.default_rng([split, label]).integers(256, size=(32, 32, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / "0.png")
    monkeypatch.setenv("FLATSHARP_DATA", str(tmp_path))
    whole = Images("cifar10", require_full=True)
    with pytest.raises(ValueError, match="is a sample of CIFAR-10"):
        load_task(whole)
    assert identity.facts(whole).examples["train"] == 50_000
