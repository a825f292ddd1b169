"""Profiles as people type and save them."""

import pytest

from flatsharp import register
from flatsharp.study.profile_files import load_profile

PARTS = """\
from flatsharp import register

@register.criterion("lissé")
def smoothed(model, inputs, targets, share=0.1, every=1, weights=(1.0,), **others): ...

@register.measure("marge_é")
def margin(model, batches, draws=10, scale=1.0): ...
"""
EXTENDED = """\
extends: quick
description: >-
  {label},
  twice
plugins: [{name}.py]
notebooks:
  - 20_{name}.py
also_measure: [marge_é]
conditions:
  lissé:
    label: {label}
    set: {{criterion: lissé, criterion_options: {{share: 5e-2}}}}
training: {{conditions: [baseline, lissé]}}
"""
OPTIONS = "conditions: {own: {set: {criterion: lissé, criterion_options: {%s}}}}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("Łódź").resolve()
    for name in ("pièces", "части", "parts"):
        (folder / f"{name}.py").write_text(PARTS, "utf-8")
        (folder / f"20_{name}.py").touch()
    (folder / "étude.py").touch()
    yield folder
    for table in register.TABLES:
        table.parts = {
            k: p for k, p in table.parts.items() if not p.file or p.file.parent != folder
        }


def read(folder, content):
    (folder / "mine.yaml").write_bytes(content)
    return load_profile(folder / "mine.yaml")


@pytest.fixture
def load(folder):
    return lambda lines: read(
        folder, f"extends: quick\nplugins: pièces.py\nnotebooks: étude.py\n{lines}\n".encode()
    )


UNICODE = [("utf-8", ""), *((name, "\ufeff") for name in ("utf-8", "utf-16-le", "utf-16-be"))]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("encoding", "mark"), UNICODE)
def test_the_extending_keys_read_alike_however_saved(folder, encoding, mark, end):
    name, label = "части", "Łódź Сглаживание"
    text = EXTENDED.format(name=name, label=label)
    profile = read(folder, (mark + text.replace("\n", end)).encode(encoding))
    assert profile == read(folder, text.encode())
    assert profile.plugins == (str(folder / f"{name}.py"),)
    assert profile.notebooks == (str(folder / f"20_{name}.py"),)
    assert (profile.description, profile.also_measure) == (f"{label}, twice", ("marge_é",))
    assert profile.conditions["lissé"].label == label
    changes = profile.conditions["lissé"].changes(profile.training)
    assert (changes["criterion"], changes["criterion_options"]) == ("lissé", {"share": 0.05})


@pytest.mark.parametrize(
    ("encoding", "label"),
    [
        ("cp1251", "Жук"),
        ("koi8-r", "Жук"),
        ("cp1250", "Łódź"),
        ("cp1252", "Lissé"),
        ("shift_jis", "平滑"),
        ("gbk", "平滑"),
        ("utf-16-le", "no mark"),
    ],
)
def test_other_encodings_are_refused(folder, encoding, label):
    with pytest.raises(ValueError, match=r"mine\.yaml.*save it as UTF-8"):
        read(folder, f"extends: smoke\ndescription: {label}\n".encode(encoding))


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("training: {epochs: 1e+03}", "training: {epochs: 1000}"),
        ("training: {epochs: 1.500E+03}", "training: {epochs: 1500}"),
        ("training: {epochs: 10.0, rho: 1.000}", "training: {epochs: 10, rho: 1}"),
        ("controls: {pgd_radii: [1e+01, 2e1]}", "controls: {pgd_radii: [10, 20]}"),
        ("étude: {steps: 1e+03, sizes: [1e+02]}", "étude: {steps: 1000, sizes: [100]}"),
        ("measures: {marge_é: {draws: 1e+03}}", "measures: {marge_é: {draws: 1000}}"),
        ("measures: {landscape: {extent: 1.000}}", "measures: {landscape: {extent: 1}}"),
        ("seeds: [0,1]", "seeds: [0, 1]"),
        ("seeds: [00,01,10]", "seeds: [0, 1, 10]"),
        ("seeds: 0 1 4 - 5", "seeds: [0, 1, 4, 5]"),
        ("seeds:\xa03", "seeds: 3"),
        ("training:\t\n  epochs:\t3\t# three\n\t\n\t# end", "training: {epochs: 3}"),
        ("seeds: 100,200", "seeds: [100, 200]"),
        ("rho_sweep: {radii: [0,0.05,1]}", "rho_sweep: {radii: [0, 0.05, 1]}"),
        ("rho_sweep: {radii: [0,5]}", "rho_sweep: {radii: [0, 5]}"),
        ("rho_sweep: {radii: [0,1,2]}", "rho_sweep: {radii: [0, 1, 2]}"),
        ("controls: {pgd_radii: [1,128]}", "controls: {pgd_radii: [1, 128]}"),
    ],
)
def test_other_ways_to_write_the_same(load, typed, plain):
    assert load(typed).model_dump() == load(plain).model_dump()


def test_options_are_numbers_at_any_depth(load):
    profile = load(OPTIONS % "share: 5e-4, every: 1e+03, weights: [2.500], by: {a: 5e-4}")
    options = profile.conditions["own"].changes(profile.training)["criterion_options"]
    assert options == {"share": 0.0005, "every": 1000, "weights": (2.5,), "by": {"a": 0.0005}}


def test_text_stays_text(load):
    profile = load('description: 10.000 or 0,05\ncaveat: "yes"\nslurm: {qos: none, account: 1e3}')
    assert (profile.description, profile.caveat) == ("10.000 or 0,05", "yes")
    assert (profile.slurm.qos, profile.slurm.account) == ("none", "1e3")


@pytest.mark.parametrize("word", ["no", "No", "false", "off", "None", "null"])
def test_pretrained_no_undoes_an_inherited_one(folder, word):
    text = "extends: paper\ndatasets: {tiny_imagenet: {models: {vgg19: {pretrained: %s}}}}"
    models = read(folder, (text % word).encode()).datasets["tiny_imagenet"].models
    assert (models["vgg19"].pretrained, models["resnet18"].pretrained) == (None, "imagenet")


@pytest.mark.parametrize(
    ("lines", "number"),
    [
        ("training: {epochs: 10.000}", "10.000"),
        ("training: {epochs: 10,000}", "10,000"),
        ("training:\n  epochs: 10,000", "10,000"),
        ("training:\n  rho: 0,05", "0,05"),
        ("training: {rho: 0,5, epochs: 1}", "0,5"),
        ("training: {weight_decay: 2,5e-4}", "2,5e-4"),
        ("toy_objectives: {max_epochs: 1.000.000}", "1.000.000"),
        ("datasets: {digits: {models: {vit: {width: 1.024}}}}", "1.024"),
        ("hyperparameter_grid: {batch_sizes: [64, 2.000]}", "2.000"),
        ("hyperparameter_grid: {batch_sizes: [1,024]}", "1,024"),
        ("rho_sweep: {radii: [0,05]}", "0,05"),
        ("rho_sweep: {radii: [0.1,0,05]}", "0,05"),
        ("rho_sweep:\n  radii:\n  - 0,05", "0,05"),
        ("étude:\n  scale: 0,5", "0,5"),
        ("étude: {steps: 10.000}", "10.000"),
        ("measures: {sam_sharpness: {draws: 10.000}}", "10.000"),
        ("measures: {sam_sharpness: {examples: 5.000}}", "5.000"),
        ("measures: {sam_sharpness: {rho: 0,05}}", "0,05"),
        ("measures:\n  sam_sharpness:\n    rho: 0,05", "0,05"),
        (OPTIONS % "every: 10.000", "10.000"),
        (OPTIONS % "share: 0,1", "0,1"),
        (OPTIONS % "other: '0,05'", "0,05"),
        (OPTIONS % "weights: [0,05]", "0,05"),
        ("seeds: 1,000", "1,000"),
        ("seeds: [1-1,000]", "1,000"),
        ("training: {seeds: 0,1}", "0,1"),
    ],
)
def test_a_point_or_comma_with_two_readings_is_refused(load, lines, number):
    with pytest.raises(ValueError, match=rf"mine.yaml.*is {number} written with a"):
        load(lines)


def test_an_own_notebooks_settings_are_what_they_spell(load, folder):
    assert vars(load("").étude) == {"seeds": None}
    profile = load("étude: {seeds: 0-1, layers: [2, 4], rate: 5e-4, deep: yes, axes: [x, y]}")
    expected = {"seeds": (0, 1), "layers": (2, 4), "rate": 5e-4, "deep": True, "axes": ("x", "y")}
    assert vars(profile.étude) == expected
    changes = {"layers": 8, "axes": "y,z"}
    changed = load_profile(folder / "mine.yaml", {"étude": changes}).étude
    assert (changed.layers, changed.axes) == ((8,), ("y", "z"))


@pytest.mark.parametrize(
    ("lines", "meant"),
    [
        ("training: {lr: 1}", "'learning_rate'"),
        ("training: {base_lr: 1}", "'learning_rate'"),
        ("training: {WD: 1}", "'weight_decay'"),
        ("training: {bs: 1}", "'batch_size'"),
        ("training: {batch: 1}", "'batch_size'"),
        ("training: {n_epochs: 1}", "'epochs'"),
        ("training: {opt: adam}", "'optimiser'"),
        ("training: {mom: 0}", "'momentum'"),
        ("training: {lr_scheduler: cosine}", "'schedule'"),
        ("hyperparameter_grid: {lr: 1}", "'learning_rates'"),
        ("rho_sweep: {rho: 1}", "'radii'"),
        ("slurm: {time: 1}", "'minutes'"),
        ("slurm: {mem: 1}", "'memory_gb'"),
        ("lr: 1", "'learning_rate', under 'training'"),
        ("epochs: 1", "'epochs', under 'training'"),
        ("conditions: {own: {lr: 1}}", "'learning_rate', under 'set'"),
    ],
)
def test_a_short_name_leads_to_the_key(load, lines, meant):
    with pytest.raises(ValueError, match=f"did you mean {meant}"):
        load(lines)
