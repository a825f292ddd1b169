import pytest
from hypothesis import given
from hypothesis import strategies as st

from flatsharp.study.profile_files import load_profile, shipped_profiles
from flatsharp.study.schema import model_name
from flatsharp.study.seeds import parse_seeds, seeds_label
from flatsharp.study.study import Study

CLEAN = """\
extends: laptop  # café
training:
  weight_decay: 0.0005
  epochs: 10
datasets:
  cifar10:
    models:
      resnet18:
        seeds: [0, 1]
"""


@pytest.fixture
def load(tmp_path):
    def load(content, name="my profile.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_profile(tmp_path / name)

    return load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n"),
        f"---\n{CLEAN}...\n",
        CLEAN.replace("0.0005", "5e-4"),
        CLEAN.replace(": ", ":\N{NO-BREAK SPACE}"),
        CLEAN.replace("0.0005", "'5E-4'"),
        CLEAN.replace("epochs: 10", "epochs: 010"),
        CLEAN.replace("epochs: 10", "epochs: 1e1"),
        CLEAN.replace("cifar10", "CIFAR-10"),
        CLEAN.replace("resnet18", "ResNet18"),
        CLEAN.replace("resnet18", "ResNet-18"),
        CLEAN.replace("[0, 1]", "0,1"),
        CLEAN.replace("[0, 1]", "0-1"),
        CLEAN.replace("[0, 1]", "1, 0"),
    ],
)
def test_files_as_people_save_them(load, content):
    profile = load(content)
    assert profile == load(CLEAN)
    sam = Study(profile).conditions(Study(profile).seeds())[-1]
    assert (sam.weight_decay, sam.epochs, sam.seed, sam.data.name) == (5e-4, 10, 1, "cifar10")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("trainng: {epochs: 1}", "trainng.*did you mean 'training'"),
        ("training: {epoch: 1}", "training.epoch.*did you mean 'epochs'"),
        ("training: {epochs: 1}\ntraining: {rho: 1}", "line 3: training is given twice"),
        ("datasets: {cifar10: {}, CIFAR-10: {}}", "cifar10 is given twice"),
        ("training: {epochs: 0}", "training.epochs.*greater than or equal to 1"),
        ("training: {epochs: 2.5}", "training.epochs.*integer"),
        ("training: {epochs: yes}", "training.epochs.*integer"),
        ("training: {learning_rate: nan}", "training.learning_rate.*finite"),
        ("training: {learning_rate: '0,01'}", "training.learning_rate.*number"),
        ("training: {batch_size: 1}", "training.batch_size"),
        ("training: {schedule: cosin}", "training.schedule.*did you mean 'cosine'"),
        ("training: {conditions: [baseline, SAMM]}", "conditions.*did you mean 'sam'"),
        ("training: 3", "training: expected"),
        ("training:", "training has no value"),
        ("seeds: 9-0", "seeds: cannot read"),
        ("seeds: 0-99999999", "seeds: more than 10,000"),
        ("datasets: {digits: {models: {resnet19: {}}}}", "did you mean 'resnet18'"),
        ("datasets: {digts: {train_per_class: 2}}", "datasets.digts.*did you mean 'digits'"),
        ("datasets: {digits: {image_size: 99999}}", "image_size.*1024"),
        ("datasets: {digits: {models: {vit: {width: 12}}}}", "multiple of 8"),
        ("datasets: {digits: {models: {vit: {pretrained: imagenet}}}}", "no pretrained form"),
        ("datasets: {digits: null}", "datasets.*at least 1"),
        ("measures: {fisher: {skip: true}}", "did you mean 'fisher_rao'"),
        ("measures: {fisher_rao: {draws: 5}}", "measures.fisher_rao.*unknown key 'draws'"),
        ("rho_sweep: {radii: [0.1, 1e-1]}", "rho_sweep.radii: 0.1 is given twice"),
        ("random_labels: {shares: [0, 20]}", "random_labels.shares.*less than or equal to 1"),
        ('slurm: {partition: "gpu\\n#SBATCH --exclusive"}', "slurm.partition.*one word"),
        ("name: ../elsewhere", "cannot name a folder"),
        ("training:\n\tepochs: 1", "line 3.*not tabs"),
        ("a: &a [*a]", "limit"),
        ("a: &a [" + "0," * 300 + "]\nb: [" + "*a," * 300 + "]", "limit of 50,000 values"),
        pytest.param("#" * 300_000, "256 KiB", id="huge"),
    ],
)
def test_mistakes_name_the_file_and_the_key(load, lines, message):
    with pytest.raises(ValueError, match=f"my profile.yaml.*{message}") as caught:
        load(f"extends: quick\n{lines}\n")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "content", [b"", b"- a list", b"\x89PNG\x00\x81", b"extends: my profile.yaml"]
)
def test_files_that_are_no_profile(load, content):
    with pytest.raises(ValueError, match=r"my profile\.yaml"):
        load(content)


def test_a_misspelt_name():
    with pytest.raises(ValueError, match="did you mean 'laptop'"):
        load_profile("labtop")


def test_extending_changes_only_the_keys_given(load, tmp_path):
    load("extends: laptop\ntraining: {rho: 0.1}\ndatasets: {cifar10: null}", "parent.yaml")
    profile = load("extends: parent.yaml\ndatasets: {Tiny ImageNet: {models: {ViT: }}}")
    assert profile.name == "my profile"
    assert (profile.description, profile.caveat) == ("changed from parent", "")
    assert profile.main == ("cifar100", "resnet18")
    assert profile.pairs[-1] == ("tiny_imagenet", "vit")
    expected = load_profile("laptop").network(*profile.main).model_copy(update={"rho": 0.1})
    assert profile.network(*profile.main) == expected

    (tmp_path / "parent.yaml").write_text("extends: laptop\ntraining: {rho: -1}")
    with pytest.raises(ValueError, match=r"parent\.yaml: training\.rho"):
        load("extends: parent.yaml\ntraining: {epochs: 1}")


def test_every_shipped_profile_loads():
    assert {load_profile(name).name for name in shipped_profiles()} == {
        "smoke",
        "quick",
        "laptop",
        "paper",
    }


def test_the_paper_profile_is_the_protocol():
    study = Study(load_profile("paper"))
    assert len(study.pairs()) == 8
    for dataset, model in study.pairs():
        spec = study.conditions([0], dataset, model)[-1]
        assert study.pair_seeds(dataset, model) == tuple(range(10))
        assert (spec.epochs, spec.batch_size, spec.rho, spec.weight_decay) == (100, 256, 0.05, 5e-4)
        assert (spec.sam_batch_norm, spec.data.require_full) == ("both_passes", True)
        rate = (0.01, "cosine_per_batch") if dataset == "cifar100" else (0.001, "constant")
        assert (spec.learning_rate, spec.schedule) == rate
        assert bool(spec.pretrained) == (dataset == "tiny_imagenet")


def test_the_paper_profile_refuses_a_sample(real_data, monkeypatch):
    monkeypatch.setenv("FLATSHARP_DATA", str(real_data))
    if not list(real_data.glob("cifar100/train-00000-of-00001.parquet")):
        pytest.skip("needs the sample of CIFAR-100")
    with pytest.raises(ValueError, match="sample of CIFAR-100"):
        Study(load_profile("paper")).baseline("cifar100", "resnet18").task()


def test_too_many_runs_are_refused():
    study = Study(load_profile("smoke"))
    with pytest.raises(ValueError, match="limit of 100,000"):
        study.results([study.baseline()] * 100_001, [])


def test_pairs_by_any_spelling():
    study = Study(load_profile("laptop"))
    assert study.pairs("CIFAR-10", "VGG-19-BN") == [("cifar10", "vgg19")]
    assert model_name("mine") == "mine"
    with pytest.raises(ValueError, match="unknown model 'vit'"):
        study.pairs("tiny_imagenet", "ViT")


@pytest.mark.parametrize(
    ("given", "seeds"),
    [
        (3, (3,)),
        (0, (0,)),
        ("3", (3,)),
        ("10,11", (10, 11)),
        ("[10, 11]", (10, 11)),
        (["0-2", 7], (0, 1, 2, 7)),
        (range(2), (0, 1)),
    ],
)
def test_seeds_are_never_a_count(given, seeds):
    assert parse_seeds(given) == seeds


@pytest.mark.parametrize(
    "given", [-1, [1, -2], "1,-2", "1 -2", 1.5, True, "", "a", "1,1", "0-2,1", 2**40]
)
def test_unreadable_seeds(given):
    with pytest.raises(ValueError, match="seed"):
        parse_seeds(given)


@given(st.sets(st.integers(0, 2**32 - 1), min_size=1, max_size=200))
def test_any_seeds_round_trip_and_name_a_folder(seeds):
    parsed = parse_seeds(",".join(map(str, seeds)))
    assert parsed == tuple(sorted(seeds))
    assert len(seeds_label(parsed)) <= 60


def test_a_model_may_have_a_subset_of_its_own(load):
    study = Study(
        load(
            "datasets:\n  digits:\n    train_per_class: 20\n"
            "    models: {resnet18: {width: 4}, vit: {width: 8, train_per_class: 5}}"
        )
    )
    sizes = [len(study.baseline(*pair).task().train.targets) for pair in study.pairs()]
    assert sizes == [200, 50]
