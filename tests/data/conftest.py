"""Small synthetic data sets, and a writer for each layout that users have on disk."""

import io
import json
import pickle
import shutil
import struct
import warnings
from pathlib import Path
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from flatsharp.data import load_images

CIFAR10 = "airplane automobile bird cat deer dog frog horse ship truck"
CLASSES = {
    "cifar10": CIFAR10.split(),
    "cifar100": [f"class_{i:03}" for i in range(100)],
    "tiny_imagenet": [f"n{i:08}" for i in range(200)],
}
COLUMNS = {
    "cifar10": ("img", "label"),
    "cifar100": ("img", "fine_label"),
    "tiny_imagenet": ("image", "label"),
}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """An empty FLATSHARP_DATA, with an empty cache beside it."""
    (folder := tmp_path / "my data").mkdir()
    monkeypatch.setenv("FLATSHARP_DATA", str(folder))
    monkeypatch.setenv("FLATSHARP_CACHE", str(tmp_path / "cache"))
    return folder


@pytest.fixture(autouse=True)
def _no_real_hosts(monkeypatch):
    """A test that downloads must first name an address of its own."""
    monkeypatch.setattr("flatsharp.data._readers.download.DOWNLOADS", {})


@pytest.fixture
def sample():
    return Sample


@pytest.fixture
def put():
    return write


@pytest.fixture
def doubts(monkeypatch):
    """Loads images, and gives them with the warnings, which must be the same from the cache."""

    def load(*arguments, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            data = load_images(*arguments, **options)
        return data, [str(warning.message) for warning in caught]

    def load_twice(*arguments, **options):
        data, said = load(*arguments, **options)
        with monkeypatch.context() as patch:
            patch.setattr("flatsharp.data.load.decode", None)
            assert load(*arguments, **options)[1] == said
        return data, said

    return load_twice


def write(path, content):
    """Write bytes, a Pillow image, or pixels as a PNG."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content.save(path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else encode(content))
    return path


def encode(pixels, kind="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


class Python2Pickler(pickle._Pickler):
    """Writes as CIFAR's authors did: one kind of string, and NumPy's flags as integers."""

    def string(self, value):
        value = value.encode("latin1") if isinstance(value, str) else value
        self.write(pickle.BINSTRING + struct.pack("<i", len(value)) + value)

    def flag(self, value):
        self.save(int(value))

    dispatch: ClassVar = pickle._Pickler.dispatch | {str: string, bytes: string, bool: flag}


def python2_pickle(content):
    Python2Pickler(file := io.BytesIO(), protocol=2).dump(content)
    return file.getvalue().replace(b"numpy._core.", b"numpy.core.")


class Sample:
    """Random images in the shape of a published set. Each writer shuffles them its own way."""

    def __init__(self, name="cifar10", train=3, test=2):
        self.name, self.classes, self.rng = name, CLASSES[name], np.random.default_rng(0)
        self.parts = {
            part: [self._example(label) for label in range(len(self.classes)) for _ in range(count)]
            for part, count in (("train", train), ("test", test))
        }

    def _example(self, label):
        """Pixels, label and file. Tiny ImageNet's files are JPEGs, some of them greyscale."""
        if self.name != "tiny_imagenet":
            pixels = self.rng.integers(256, size=(32, 32, 3), dtype=np.uint8)
            return pixels, label, encode(pixels)
        shape = (64, 64, 3) if label % 7 else (64, 64)
        file = encode(self.rng.integers(256, size=shape, dtype=np.uint8), "JPEG")
        return np.asarray(Image.open(io.BytesIO(file)).convert("RGB")), label, file

    def shuffled(self, part):
        return [self.parts[part][i] for i in self.rng.permutation(len(self.parts[part]))]

    def folders(self, path, test="test", names=None, inner=""):
        suffix = "JPEG" if self.name == "tiny_imagenet" else "png"
        for part, folder in (("train", "train"), ("test", test)):
            for i, (_, label, file) in enumerate(self.shuffled(part)):
                write(
                    path / folder / (names or self.classes)[label] / inner / f"{i}.{suffix}", file
                )
        return path

    def parquet(self, path, names=None):
        """`names` is the order in which the files number the classes."""
        path.mkdir(parents=True, exist_ok=True)
        (image, label), names = COLUMNS[self.name], names or self.classes
        metadata = {"huggingface": json.dumps({"info": {"features": {label: {"names": names}}}})}
        train, test = self.shuffled("train"), "valid" if self.name == "tiny_imagenet" else "test"
        for stem, examples in {
            "train-00000-of-00002": train[::2],
            "train-00001-of-00002": train[1::2],
            f"{test}-00000-of-00001-70d52db3": self.shuffled("test"),
        }.items():
            columns = {
                image: [{"bytes": file, "path": None} for *_, file in examples],
                label: [names.index(self.classes[y]) for _, y, _ in examples],
            }
            pq.write_table(pa.table(columns, metadata=metadata), path / f"{stem}.parquet")
        return path

    def unpacked(self, path, dumps=python2_pickle):
        """The official layout, in the folder that its archive holds."""
        if self.name == "tiny_imagenet":
            return self._tiny(path / "tiny-imagenet-200")
        train, test = self.shuffled("train"), self.shuffled("test")
        if self.name == "cifar10":
            path, meta, prefix = path / "cifar-10-batches-py", "batches.meta", ""
            batches = {f"data_batch_{i + 1}": train[i::5] for i in range(5)} | {"test_batch": test}
        else:
            path, meta, prefix = path / "cifar-100-python", "meta", "fine_"
            batches = {"train": train, "test": test}
        write(path / meta, dumps({f"{prefix}label_names": self.classes}))
        for file, examples in batches.items():
            data = np.stack([pixels.transpose(2, 0, 1).ravel() for pixels, *_ in examples])
            labels = [label for _, label, _ in examples]
            write(path / file, dumps({"data": data, f"{prefix}labels": labels}))
        return path

    def _tiny(self, path):
        write(path / "wnids.txt", "\n".join(reversed(self.classes)).encode())
        for i, (_, label, file) in enumerate(self.shuffled("train")):
            write(path / "train" / self.classes[label] / "images" / f"{i}.JPEG", file)
        write(path / "train" / self.classes[0] / "boxes.txt", b"0.JPEG\t0\t0\t63\t63")
        lines = []
        for i, (_, label, file) in enumerate(self.shuffled("test")):
            write(path / "val" / "images" / f"val_{i}.JPEG", file)
            lines.append(f"val_{i}.JPEG\t{self.classes[label]}\t0\t0\t63\t63\n")
        write(path / "val" / "val_annotations.txt", "".join(lines).encode())
        write(path / "test" / "images" / "test_0.JPEG", file)  # unlabelled, as in the real set
        return path

    def packed(self, path):
        stem = {"cifar10": "cifar-10-python", "cifar100": "cifar-100-python"}.get(self.name)
        return self.pack(self.unpacked(path), stem, "gztar" if stem else "zip")

    @staticmethod
    def pack(folder, stem, kind):
        """Replace `folder` with an archive of it."""
        base = folder.parent / (stem or folder.name)
        archive = shutil.make_archive(str(base), kind, folder.parent, folder.name)
        shutil.rmtree(folder)
        return Path(archive)
