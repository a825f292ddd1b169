"""The files of CIFAR-10-C, CIFAR-100-C and Tiny ImageNet-C; packed or not."""

import hashlib
import io
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from flatsharp.data._readers.cache import remembered
from flatsharp.data._readers.layouts import in_label_order, is_image
from flatsharp.data._readers.tree import DataError, Tree, reading
from flatsharp.data._readers.viewer import Example
from flatsharp.data.catalogue import PUBLISHED
from flatsharp.data.corruptions import CORRUPTIONS, SEVERITIES

STANDARD = (*CORRUPTIONS, "frost")
EXTRA = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"


class Official(Tree):
    """The official corruptions of `dataset`, kept at `path`."""

    NAMES: tuple[str, ...]  # what a whole copy holds

    def __init__(self, path: Path, dataset: str) -> None:
        super().__init__(path)
        self.dataset = dataset
        self.remedy = f"Remove it, or run `flatsharp fetch {dataset}_c`."

    def survey(self, classes: Sequence[str]) -> tuple[tuple[str, ...], str]:
        """The corruptions present and a hash of their files, which must suit `classes`."""
        notes = remembered(f"survey {self.path}", self.stamp(), self._survey)
        # Labels count the sorted class names, so other names may have been numbered otherwise.
        # Bare numbers are trusted only for CIFAR: Hugging Face's Tiny ImageNet has other ids.
        given, official = [name.lower() for name in classes], notes["classes"]
        trusted = self.dataset != "tiny_imagenet" and all(name.isdecimal() for name in given)
        if official and given != official and not trusted:
            raise DataError(
                f"the labels of {self.path} may not match those of your {self.dataset}, as "
                f"{len(set(given) - set(official))} of its classes are named differently. Run "
                f"`flatsharp fetch {self.dataset}` and name no folder, or move {self.path.name} "
                "away to have corruptions regenerated."
            )
        return tuple(notes["names"]), notes["content"]

    def examples(self, name: str, severity: int) -> list[Example]:
        raise NotImplementedError

    def _contents(self) -> tuple[list[str], list[str], list[str]]:
        """After checking them: the corruptions, their files, and the class names if known."""
        raise NotImplementedError

    def _survey(self) -> dict[str, Any]:
        names, files, classes = self._contents()
        content = hashlib.sha256()
        for file in files:
            content.update(file.encode() + hashlib.sha256(self.read(file)).digest())
        return {"names": names, "classes": classes, "content": content.hexdigest()}


class _Arrays(Official):
    """`<corruption>.npy`, the five severities one after another, and `labels.npy`."""

    NAMES = STANDARD + EXTRA

    def examples(self, name: str, severity: int) -> list[Example]:
        rows = np.split(np.arange(len(self._labels)), len(SEVERITIES))[severity - 1]
        where, images = f"{self.path}/{name}.npy", self._images(name)
        return [Example(where, int(self._labels[row]), images[row]) for row in rows]

    def _contents(self) -> tuple[list[str], list[str], list[str]]:
        names = [*STANDARD, *(name for name in EXTRA if f"{name}.npy" in self.names)]
        for name in names:
            self._images(name)
        classes = CIFAR10_CLASSES.split() if self.dataset == "cifar10" else []
        return names, [f"{name}.npy" for name in ("labels", *names)], classes

    @cached_property
    def _labels(self) -> np.ndarray:
        labels, classes = self._array("labels"), PUBLISHED[self.dataset].classes
        if labels.ndim != 1 or len(labels) % 5 or set(labels.tolist()) != set(range(classes)):
            raise DataError(
                f"{self.path}/labels.npy does not hold labels 0 to {classes - 1} for five "
                f"severities. {self.remedy}"
            )
        return labels

    def _images(self, name: str) -> np.ndarray:
        images, shape = self._array(name), (len(self._labels), 32, 32, 3)
        if images.dtype != np.uint8 or images.shape != shape:
            raise DataError(
                f"{self.path}/{name}.npy is {images.dtype} {images.shape}, not uint8 {shape}. "
                f"{self.remedy}"
            )
        return images

    def _array(self, name: str) -> np.ndarray:
        if f"{name}.npy" not in self.names:
            raise DataError(f"{self.path} has no {name}.npy. {self.remedy}")
        with reading(f"{self.path}/{name}.npy", self.remedy):
            return np.lib.format.read_array(
                io.BytesIO(self.read(f"{name}.npy")), allow_pickle=False
            )


class _Pictures(Official):
    """`<corruption>/<severity>/<class>/*`."""

    NAMES = STANDARD

    def examples(self, name: str, severity: int) -> list[Example]:
        files = self._groups[name, str(severity)]
        labels = {name: label for label, name in enumerate(in_label_order(files.values()))}
        return [
            Example(f"{self.path}/{file}", labels[name], partial(self.read, file))
            for file, name in files.items()
        ]

    def _contents(self) -> tuple[list[str], list[str], list[str]]:
        groups = {f"{n}/{s}": self._groups[n, str(s)] for n, s in product(STANDARD, SEVERITIES)}
        classes = {name for group in groups.values() for name in group.values()}
        wanted, most = PUBLISHED[self.dataset].classes, max(map(len, groups.values()))
        for folder, group in groups.items():
            present = len(set(group.values()))
            if len(group) < most or not present == len(classes) == wanted:
                raise DataError(
                    f"{self.path} is not whole: {folder} has {len(group):,} images in {present} "
                    f"classes, of {wanted}, and the fullest folder has {most:,}. {self.remedy}"
                )
        files = [file for group in groups.values() for file in group]
        return list(STANDARD), files, in_label_order(classes)

    @cached_property
    def _groups(self) -> dict[tuple[str, str], dict[str, str]]:
        """The class of each file, by corruption and severity."""
        groups: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for file in self.names:
            if len(parts := file.split("/")) == 4 and is_image(file):
                groups[parts[0], parts[1]][file] = parts[2]
        return groups


def open_official(path: Path, dataset: str) -> Official:
    return (_Pictures if dataset == "tiny_imagenet" else _Arrays)(path, dataset)
