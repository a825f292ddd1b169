"""The forms a data set takes on disk. Each lists the examples of "train" or "test"."""

import io
import json
import pickle
import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any
from unicodedata import normalize

import numpy as np

from flatsharp.data._readers.tree import DataError, Tree, reading
from flatsharp.data._readers.viewer import Example
from flatsharp.data.catalogue import PUBLISHED

Listing = tuple[list[Example], list[str]]  # the examples, and the name of each label

# The second line cannot be decoded. It is listed so that such images are refused, not skipped.
IMAGE_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"),
    *(".avif", ".eps", ".heic", ".heif", ".jp2", ".jxl", ".svg"),
}

_BATCHES = [f"data_batch_{i}" for i in range(1, 6)]
_nfc = partial(normalize, "NFC")  # macOS may store "é" as two characters


def is_image(name: str) -> bool:
    return not name.endswith("/") and PurePosixPath(name).suffix.lower() in IMAGE_SUFFIXES


def in_label_order(classes: Iterable[str]) -> list[str]:
    """Class names sorted, as numbers if all are. That is the official order of all three sets."""
    names = sorted(set(classes))
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else names


class Layout(Tree):
    """A data set's training and test images."""

    def examples(self, part: str) -> Listing:
        raise NotImplementedError

    def passed_over(self) -> list[str]:
        """A sentence for each kind of thing that is there, and that `examples` leaves out."""
        return []


class Folders(Layout):
    """`train/<class>/*` and `test/<class>/*`, or Tiny ImageNet's variant; packed or not."""

    TOP = ("train", "test", "val", "valid", "validation")
    ANNOTATIONS = "val/val_annotations.txt"

    def examples(self, part: str) -> Listing:
        # A class keeps its spelling in train/, since that decides the order of the labels.
        spellings = {_nfc(name): name for name in self._classes_of_files("train").values()}
        classes = in_label_order(spellings.values())
        labels = {_nfc(name): label for label, name in enumerate(classes)}
        folder, examples = "train" if part == "train" else self._test_folder, []
        for file, name in self._classes_of_files(folder).items():
            if (label := labels.get(_nfc(name))) is None:
                raise DataError(
                    f"{self.path / file} is of class {name!r}, which has no images in "
                    f"{self.path / 'train'}. Give both splits the same class names."
                )
            examples.append(Example(f"{self.path}/{file}", label, partial(self.read, file)))
        if not examples or len(classes) < 2:
            problem = f"{self.path} has no images in {folder}/<class>/. Put them there."
            if examples:
                problem = f"{self.path} has one class. Give each class a folder in train/."
            raise DataError(" ".join([problem, *self.passed_over()]))
        return examples, classes

    def passed_over(self) -> list[str]:
        folders, sentences = ("train", self._test_folder), []
        paths = [parts for name in self.entries if (parts := name.split("/"))[0] in folders]
        classes = {_nfc(parts[1]) for parts in paths if len(parts) > 2}
        if self._is_tiny:  # its layout has text files, and a folder that is no class
            paths = [parts for parts in paths if not parts[-1].endswith(".txt")]
            classes -= {"images"}
        for folder in folders:
            full = set(map(_nfc, self._classes_of_files(folder).values()))
            if empty := sorted(classes - full):
                sentences.append(
                    f"{self.path / folder} has no images for {len(empty):,} of {len(classes):,} "
                    f"classes: {', '.join(empty)}. Add images, or remove those classes' folders."
                )
        if others := sorted("/".join(p) for p in paths if p[-1] and not is_image(p[-1])):
            kinds = Counter(PurePosixPath(file).suffix.lower() or "no extension" for file in others)
            sentences.append(
                f"{self.path} has files of an unknown kind, which were not read: "
                f"{', '.join(f'{count:,} ({kind})' for kind, count in kinds.most_common(10))}; "
                f"{len(others):,} in all, such as {', '.join(others[:3])}. "
                "If they are images, save them as PNG or JPEG."
            )
        return sentences

    @cached_property
    def _is_tiny(self) -> bool:
        return self.name == "tiny_imagenet" or self.ANNOTATIONS in self.entries

    @cached_property
    def _images(self) -> list[str]:
        return sorted(filter(is_image, self.entries))

    @cached_property
    def _test_folder(self) -> str:
        unlabelled = ("test/images/",) if self._is_tiny else ()  # Tiny ImageNet's own test images
        present = {file.split("/")[0] for file in self._images if not file.startswith(unlabelled)}
        choices = ("val", *self.TOP[1:]) if self.name == "tiny_imagenet" else self.TOP[1:]
        return next((folder for folder in choices if folder in present), choices[0])

    def _classes_of_files(self, folder: str) -> dict[str, str]:
        annotated, classes = self._is_tiny and folder == "val", {}
        for file in self._images:
            top, *below = file.split("/")
            if top != folder:
                continue
            if self._is_tiny and below[0] == "images":
                below = below[1:]
            if len(below) > 1:
                classes[file] = below[0]
            elif annotated and below[0] in self._annotations:
                classes[file] = self._annotations[below[0]]
            else:
                remedy = f" or list it in {self.ANNOTATIONS}" if annotated else ""
                raise DataError(
                    f"{self.path / file} has no class. Move it to {folder}/<class>/{remedy}."
                )
        return classes

    @cached_property
    def _annotations(self) -> dict[str, str]:
        with reading(self.path / self.ANNOTATIONS):
            lines = self.read(self.ANNOTATIONS).decode("utf-8-sig").splitlines()
            return {row[0]: row[1] for row in map(str.split, lines) if row}


class Batches(Layout):
    """CIFAR's "python version": pickled batches; packed or not."""

    TOP = ("batches.meta", *_BATCHES, "test_batch", "meta", "train", "test")

    def examples(self, part: str) -> Listing:
        if self.name == "cifar10":
            meta, prefix = "batches.meta", ""
            files = _BATCHES if part == "train" else ["test_batch"]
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
                if wrong := set(labels := batch[f"{prefix}labels"]) - set(range(len(classes))):
                    raise ValueError(f"it has the label {wrong.pop()}, of {len(classes)}")
                pairs = zip(labels, images, strict=True)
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

    def examples(self, part: str) -> Listing:
        import pyarrow.parquet

        published, examples = PUBLISHED[self.name], []
        image_column, label_column = columns = published.columns
        for shard in self._shards(part):
            with reading(shard), pyarrow.parquet.ParquetFile(shard) as file:
                if not set(columns) <= set((schema := file.schema_arrow).names):
                    raise ValueError(f"its columns are {schema.names}, not {list(columns)}")
                names = _label_names(schema.metadata, label_column)
                names = names or [str(label) for label in range(published.classes)]
                classes = in_label_order(names)
                labels = {given: classes.index(name) for given, name in enumerate(names)}
                for index, row in enumerate(file.read(columns, use_threads=False).to_pylist()):
                    if (given := row[label_column]) not in labels:
                        raise ValueError(f"row {index} has the label {given}, of {len(names)}")
                    content = partial(bytes, row[image_column]["bytes"])
                    examples.append(Example(f"row {index} of {shard}", labels[given], content))
        return examples, classes

    def _shards(self, part: str) -> list[Path]:
        names = ["train"] if part == "train" else ["valid", "test"]
        found = (sorted(self.path.glob(f"{name}*.parquet")) for name in names)
        if not (shards := next(filter(None, found), [])):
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
