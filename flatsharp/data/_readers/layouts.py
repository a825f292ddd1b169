"""The forms a data set takes on disk. Each lists the examples of "train" or "test"."""

import io
import json
import pickle
import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from flatsharp.data._readers.decode import Example
from flatsharp.data._readers.tree import DataError, Tree, reading, stamp
from flatsharp.data.catalogue import PUBLISHED

Listing = tuple[list[Example], list[str]]  # the examples, and the name of each label

# The second line cannot be decoded. It is listed so that such images are refused, not skipped.
IMAGE_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"),
    *(".avif", ".eps", ".heic", ".heif", ".jp2", ".jxl", ".svg"),
}


def is_image(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in IMAGE_SUFFIXES


def in_label_order(classes: Iterable[str]) -> list[str]:
    """Class names sorted, as numbers if all are. That is the official order of all three sets."""
    names = sorted(set(classes))
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else names


class Layout(Tree):
    """The data set `name`, kept at `path`."""

    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path)
        self.name = name

    def examples(self, part: str) -> Listing:
        raise NotImplementedError


class Folders(Layout):
    """`train/<class>/*` and `test/<class>/*`, or Tiny ImageNet's variant; packed or not."""

    TOP = ("train", "test", "val")

    def examples(self, part: str) -> Listing:
        train = self._classes_of_files("train")
        classes = in_label_order(train.values())
        labels = {name: label for label, name in enumerate(classes)}
        files = train if part == "train" else self._classes_of_files(self._test_folder())
        examples = []
        for file, name in files.items():
            if name not in labels:
                raise DataError(
                    f"{self.path / file} is of class {name!r}, which has no images in "
                    f"{self.path / 'train'}. Give both splits the same class names."
                )
            examples.append(Example(f"{self.path}/{file}", labels[name], partial(self.read, file)))
        return examples, classes

    def _test_folder(self) -> str:
        present = {name.partition("/")[0] for name in self.names}
        # Tiny ImageNet's own test images have no labels.
        choices = ("val", "test") if self.name == "tiny_imagenet" else ("test", "val")
        return next((folder for folder in choices if folder in present), choices[0])

    def _classes_of_files(self, folder: str) -> dict[str, str]:
        tiny = self.name == "tiny_imagenet"
        annotations: dict[str, str] = {}
        classes = {}
        for file in self.names:
            top, *below = file.split("/")
            if top != folder or not is_image(file):
                continue
            if tiny and below[0] == "images":
                below = below[1:]
            if len(below) > 1:
                classes[file] = below[0]
                continue
            if tiny and folder == "val":
                annotations = annotations or self._annotations()
            if below[0] not in annotations:
                remedy = " or list it in val/val_annotations.txt" if annotations else ""
                raise DataError(
                    f"{self.path / file} has no class. Move it to {folder}/<class>/{remedy}."
                )
            classes[file] = annotations[below[0]]
        if not classes:
            raise DataError(f"{self.path} has no images in {folder}/<class>/. Put them there.")
        return classes

    def _annotations(self) -> dict[str, str]:
        file = "val/val_annotations.txt"
        with reading(self.path / file):
            rows = [line.split() for line in self.read(file).decode("utf-8-sig").splitlines()]
            return {row[0]: row[1] for row in rows if row}


class Batches(Layout):
    """CIFAR's "python version": pickled batches; packed or not."""

    def is_unpacked_here(self) -> bool:
        cifar10 = self.name == "cifar10"
        marks = (
            ("batches.meta", "data_batch_1", "test_batch") if cifar10 else ("meta", "train", "test")
        )
        return sum((self.path / mark).is_file() for mark in marks) >= 2

    def examples(self, part: str) -> Listing:
        if self.name == "cifar10":
            meta, prefix = "batches.meta", ""
            files = [f"data_batch_{i}" for i in range(1, 6)] if part == "train" else ["test_batch"]
        else:
            meta, prefix, files = "meta", "fine_", [part]
        with reading(self.path / meta):
            classes = [_text(name) for name in self._unpickle(meta)[f"{prefix}label_names"]]
        examples = []
        for file in files:
            with reading(where := self.path / file):
                batch = self._unpickle(file)
                data = batch["data"]
                if data.dtype != np.uint8 or data.shape[1:] != (3072,):
                    raise ValueError(f"its data is {data.dtype} {data.shape}, not uint8 (N, 3072)")
                images = data.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
                pairs = zip(batch[f"{prefix}labels"], images, strict=True)
                examples += [Example(str(where), int(label), image) for label, image in pairs]
        return examples, classes

    def _unpickle(self, file: str) -> dict[str, Any]:
        content = _ArraysOnly(io.BytesIO(self.read(file)), encoding="latin1").load()
        return {_text(key): value for key, value in content.items()}


def _text(value: str | bytes) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else value


class _ArraysOnly(pickle.Unpickler):
    """Builds plain containers and NumPy arrays, and can call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        sample = np.zeros(1, np.uint8)
        allowed = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): lambda code, *_: np.dtype(code, copy=True),  # old flags warn
            # Asked of NumPy, which has moved these two from numpy.core to numpy._core.
            ("numpy.core.multiarray", "_reconstruct"): sample.__reduce__()[0],
            ("numpy.core.numeric", "_frombuffer"): sample.__reduce_ex__(5)[0],
            ("_codecs", "encode"): lambda text, _: text.encode("latin1"),  # bytes, in protocol 2
        }
        if (key := (module.replace("._core.", ".core."), name)) not in allowed:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which CIFAR never does")
        return allowed[key]


class Parquet(Layout):
    """A folder of Hugging Face's `<split>-00000-of-00001.parquet` files."""

    def shards(self, part: str) -> list[Path]:
        names = ["train"] if part == "train" else ["valid", "test"]
        found = (sorted(self.path.glob(f"{name}*.parquet")) for name in names)
        return next(filter(None, found), [])

    def stamp(self) -> str:
        return stamp(self.shards("train") + self.shards("test"))

    def has_columns(self) -> bool:
        """Whether the columns are this data set's."""
        import pyarrow.parquet

        with reading(first := self.shards("train")[0]):
            return set(PUBLISHED[self.name].columns) <= set(
                pyarrow.parquet.read_schema(first).names
            )

    def examples(self, part: str) -> Listing:
        import pyarrow.parquet

        published = PUBLISHED[self.name]
        image_column, label_column = published.columns
        examples, classes = [], []
        for shard in self._all_shards(part):
            with reading(shard), pyarrow.parquet.ParquetFile(shard) as file:
                schema = file.schema_arrow
                if not {image_column, label_column} <= set(schema.names):
                    raise DataError(
                        f"{shard} has the columns {schema.names}, but {published.title} has "
                        f"{list(published.columns)}. Check that it is the right data set."
                    )
                names = _label_names(schema.metadata, label_column)
                names = names or [str(label) for label in range(published.classes)]
                classes = in_label_order(names)
                labels = {given: classes.index(name) for given, name in enumerate(names)}
                table = file.read(columns=[image_column, label_column], use_threads=False)
                for index, row in enumerate(table.to_pylist()):
                    if (given := row[label_column]) not in labels:
                        raise ValueError(f"row {index} has the label {given}, of {len(names)}")
                    content = partial(bytes, row[image_column]["bytes"])
                    examples.append(Example(f"row {index} of {shard}", labels[given], content))
        return examples, classes

    def _all_shards(self, part: str) -> list[Path]:
        shards = self.shards(part)
        if not shards:
            raise DataError(f"{self.path} has no {part}-*.parquet. Get the missing file.")
        for shard in shards:
            if (total := re.search(r"-of-(\d+)", shard.name)) and int(total[1]) != len(shards):
                raise DataError(
                    f"{shard} is one of {int(total[1])} files, but {len(shards)} are there. "
                    "Get the missing ones, or remove those of another copy."
                )
        return shards


def _label_names(metadata: dict[bytes, bytes] | None, column: str) -> list[str]:
    info = json.loads((metadata or {}).get(b"huggingface", "{}")).get("info", {})
    return info.get("features", {}).get(column, {}).get("names", [])
