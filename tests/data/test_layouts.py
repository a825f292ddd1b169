import hashlib
import io
import pickle
import shutil
import tarfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from flatsharp.data import Split, load_images
from flatsharp.data._readers.lookup import find_dataset


def digests(data):
    return data.train.digest, data.test.digest


def expected(images):
    """The digests, straight from the pixels that the files were written from."""
    splits = []
    for examples in images.parts.values():
        ordered = sorted(examples, key=lambda e: hashlib.sha256(e[0].tobytes()).digest())
        pixels = torch.from_numpy(np.stack([e[0] for e in ordered])).permute(0, 3, 1, 2)
        splits.append(Split(pixels, torch.tensor([e[1] for e in ordered])).digest)
    return tuple(splits)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["cifar10", "cifar100", "tiny_imagenet"])
def test_every_layout_gives_the_same_images_order_and_labels(name, root, sample, monkeypatch):
    images = sample(name, 1, 1)
    for layout in ("packed", "unpacked", "parquet", "folders"):
        getattr(images, layout)(root / layout / name)
        monkeypatch.setenv("FLATSHARP_DATA", str(root / layout))
        data = load_images(name)
        assert digests(data) == expected(images), layout
        assert data.classes == tuple(images.classes)


def test_labels_do_not_depend_on_how_a_copy_numbers_its_classes(root, sample):
    images = sample("cifar100", 1, 1)
    images.parquet(root / "reversed", names=images.classes[::-1])
    images.folders(root / "numbered", names=[str(label) for label in range(100)])
    for folder in ("reversed", "numbered"):
        assert digests(load_images("cifar100", folder=folder)) == expected(images)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_batches_saved_again_by_python_3(protocol, root, sample):
    (images := sample()).unpacked(root, partial(pickle.dumps, protocol=protocol))
    assert digests(load_images("cifar10")) == expected(images)


def test_tiny_imagenet_validation_images_take_their_labels_from_the_annotations(root, sample):
    val = (images := sample("tiny_imagenet", 1, 1)).unpacked(root) / "val"
    data = load_images("Tiny ImageNet")
    assert sorted(data.test.labels.tolist()) == list(range(200))
    assert digests(data) == expected(images)

    assert digests(load_images("my_cut", folder=val.parent)) == expected(images)

    # People move them into class folders, in these three ways, and not always all of them.
    lines = (val / "val_annotations.txt").read_text().splitlines()
    for i, (file, wnid, *_) in enumerate(line.split("\t") for line in lines[1:]):
        folder = [val / wnid, val / wnid / "images", val / "images" / wnid][i % 3]
        folder.mkdir(parents=True)
        (val / "images" / file).rename(folder / file)
    assert digests(load_images("tiny_imagenet")) == expected(images)

    (val / "val_annotations.txt").write_text(lines[1])
    with pytest.raises(ValueError, match=r"val_0\.JPEG has no class.*val_annotations"):
        load_images("tiny_imagenet")
    (val / "val_annotations.txt").unlink()
    with pytest.raises(ValueError, match=r"has no val/val_annotations\.txt"):
        load_images("tiny_imagenet")


@pytest.mark.parametrize(
    ("layout", "place"),
    [
        ("packed", ""),
        ("unpacked", ""),
        ("unpacked", "CIFAR10/cifar-10-python"),
        ("parquet", "cifar10/plain_text"),
        ("parquet", "uoft-cs/cifar10/plain_text"),
        ("folders", "CIFAR-10"),
    ],
)
def test_data_is_found_where_people_keep_it(layout, place, root, sample):
    getattr(images := sample(), layout)(root / place)
    assert digests(load_images("cifar10")) == expected(images)
    with pytest.raises(
        ValueError, match=r"CIFAR-100 is not in .*my data.*flatsharp fetch cifar100"
    ):
        load_images("cifar100")


@pytest.mark.parametrize(
    ("name", "inner"),
    [("cifar10", "plain_text"), ("cifar100", "cifar100"), ("tiny_imagenet", "data")],
)
def test_hugging_faces_repositories_are_found_by_name_or_by_folder(name, inner, root, sample):
    files = sample(name, 1, 1).parquet(root / name / inner)
    assert find_dataset(name).path == files
    (root / name).rename(root / "0b27149")
    assert find_dataset(name) is None
    assert find_dataset(name, root / "0b27149").path == root / "0b27149" / inner


@pytest.mark.parametrize("layout", ["packed", "unpacked", "parquet", "folders"])
def test_a_replaced_published_set_is_read_again(layout, root, sample):
    getattr(sample(train=1), layout)(root / "cifar10")
    assert len(load_images("cifar10").train) == 10
    getattr(sample(train=2), layout)(root / "cifar10")
    assert len(load_images("cifar10").train) >= 20  # folders keep their earlier files


def test_the_official_archive_is_preferred_to_a_sample(root, sample):
    sample(train=1).parquet(root / "CIFAR-10")
    sample(train=3).packed(root / "cifar10")
    assert len(load_images("cifar10").train) == 30


def test_reading_writes_nothing_into_the_data_folder(root, sample):
    archive = sample().packed(root)
    load_images("cifar10")
    assert list(root.rglob("*")) == [archive]


@pytest.mark.parametrize(
    ("name", "layout", "file"),
    [
        ("cifar10", "packed", "cifar-10-python.tar.gz"),
        ("cifar10", "unpacked", "cifar-10-batches-py/data_batch_3"),
        ("cifar10", "parquet", "train-00001-of-00002.parquet"),
        ("tiny_imagenet", "packed", "tiny-imagenet-200.zip"),
    ],
)
def test_damaged_files_are_named_in_one_line(name, layout, file, root, sample):
    getattr(sample(name, 1, 1), layout)(root := root / name)
    whole = (root / file).read_bytes()
    for content in (whole[: len(whole) // 2], whole[:-6], b"", b"<html>Not found</html>"):
        (root / file).write_bytes(content)
        with pytest.raises(ValueError, match=f"{file}: .*(Replace it|get it again)") as error:
            load_images(name)
        assert "\n" not in str(error.value)


def test_a_flipped_bit_in_an_archive_is_noticed(root, sample):
    archive = sample().packed(root)
    content = bytearray(archive.read_bytes())
    content[len(content) // 2] ^= 1
    archive.write_bytes(content)
    with pytest.raises(ValueError, match=archive.name):
        load_images("cifar10")


@pytest.mark.parametrize(
    ("layout", "file", "message"),
    [
        ("unpacked", "data_batch_2", "has no data_batch_2"),
        ("parquet", "train-00001-of-00002.parquet", "one of 2 files, but 1"),
        ("parquet", "test-*", r"has no test-\*\.parquet"),
    ],
)
def test_missing_files_are_named(layout, file, message, root, sample):
    next(getattr(sample(), layout)(root / "cifar10").glob(file)).unlink()
    with pytest.raises(ValueError, match=message):
        load_images("cifar10")


def test_another_data_set_under_this_name_is_refused(root, sample):
    sample().parquet(root / "cifar100")
    with pytest.raises(ValueError, match=r"train-00000.*columns are .*, not .*fine_label"):
        load_images("cifar100")
    shutil.rmtree(sample().folders(root / "cifar10") / "test" / "cat")
    with pytest.raises(ValueError, match=r"in 9 of 10 classes, but CIFAR-10"):
        load_images("cifar10")


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"data": np.zeros((1, 3072), np.uint8), "labels": [10]}, "label 10"),
        ({"data": np.zeros((1, 3072), np.uint8), "labels": [0, 1]}, "shorter"),
        ({"data": np.zeros((1, 3072), np.float32), "labels": [0]}, "float32"),
    ],
)
def test_a_batch_with_wrong_contents_is_named(batch, message, root, sample):
    (sample().unpacked(root) / "test_batch").write_bytes(pickle.dumps(batch))
    with pytest.raises(ValueError, match=f"test_batch.*{message}"):
        load_images("cifar10")


def test_a_pickle_cannot_run_code(root, sample):
    class Touch:
        def __reduce__(self):
            return Path.touch, (root / "ran",)

    (sample().unpacked(root) / "data_batch_1").write_bytes(pickle.dumps(Touch()))
    with pytest.raises(ValueError, match=r"data_batch_1: it asks to run"):
        load_images("cifar10")
    assert not (root / "ran").exists()


def test_an_archive_cannot_write_outside_its_folder(root, sample, tmp_path):
    folder = (images := sample()).unpacked(tmp_path / "source")
    with tarfile.open(root / "cifar-10-python.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
        archive.addfile(tarfile.TarInfo("../escaped"), io.BytesIO())
    assert digests(load_images("cifar10")) == expected(images)
    assert not list(tmp_path.rglob("escaped"))
