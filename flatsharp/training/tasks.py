"""What a run learns: images, two circles or a toy objective, behind one interface."""

from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor

from flatsharp.data.augment import Augmentation, PadCrop, ResizedCrop
from flatsharp.data.split import ImageSet
from flatsharp.toy import OBJECTIVES
from flatsharp.training.streams import stream

TOY_EXTENT = 3.5


@dataclass(frozen=True)
class Examples:
    inputs: Tensor
    targets: Tensor
    digest: str


@dataclass(frozen=True)
class Task:
    train: Examples
    test: Examples
    outputs: int
    loss: str = "cross_entropy"
    images: ImageSet | None = None
    augmentation: Augmentation | None = None
    imagenet_statistics: bool = False

    def with_label_noise(self, share: float, seed: int) -> "Task":
        """Redraw each training label uniformly with probability `share`.

        The draws do not depend on `share`, so a noisier set contains a cleaner one's changes.
        """
        if not share:
            return self
        generator, true = stream(seed, "labels"), self.train.targets
        redraw = torch.rand(len(true), generator=generator) < share
        random = torch.randint(self.outputs, true.shape, generator=generator)
        return replace(self, train=replace(self.train, targets=torch.where(redraw, random, true)))


@dataclass(frozen=True)
class Images:
    """A data set of images, or its subset. The fields are `load_images`'s arguments."""

    name: str
    folder: str | None = None
    train_per_class: int | None = None
    test_per_class: int | None = None
    image_size: int | None = None
    require_full: bool = False

    def load(self) -> Task:
        from flatsharp.data import load_images

        data = load_images(**vars(self))
        train, test = (Examples(s.images, s.labels, s.digest) for s in (data.train, data.test))
        augmentation: Augmentation = PadCrop(padding=4, fill=128, flip=True)
        if self.name == "digits":
            augmentation = PadCrop(padding=1, fill=0, flip=False)
        elif self.name == "tiny_imagenet":
            augmentation = ResizedCrop(train.inputs.shape[-1])
        return Task(
            train,
            test,
            len(data.classes),
            images=data,
            augmentation=augmentation,
            imagenet_statistics=self.name == "tiny_imagenet",
        )


@dataclass(frozen=True)
class Circles:
    """Two concentric circles without noise; `factor` is the inner one's radius."""

    factor: float
    points: int = 100
    name: str = "circles"

    def load(self) -> Task:
        from sklearn.datasets import make_circles

        points, labels = make_circles(self.points, factor=self.factor, shuffle=False)
        order = torch.randperm(self.points, generator=stream(0, "circles"))
        x, y = torch.tensor(points, dtype=torch.float32), torch.tensor(labels)
        train, test = (
            Examples(x[half], y[half], f"circles/{float(self.factor)}/{self.points}/{split}")
            for split, half in zip(("train", "test"), order.chunk(2), strict=True)
        )
        return Task(train, test, outputs=2)


@dataclass(frozen=True)
class ToyData:
    """An objective's values at uniform points, the same points for every objective and seed."""

    name: str
    points: int
    standardised: bool = False

    def sample(self, split: str) -> tuple[Tensor, Tensor]:
        """The points and the raw values of "train" or "test"."""
        x = TOY_EXTENT * (2 * torch.rand(self.points, 2, generator=stream(0, f"toy-{split}")) - 1)
        return x, OBJECTIVES[self.name](x.double())[:, None]

    def load(self) -> Task:
        raw = self.sample("train")[1]
        shift, scale = (raw.mean(), raw.std(correction=0)) if self.standardised else (0.0, 1.0)

        def examples(split: str) -> Examples:
            x, y = self.sample(split)
            digest = f"toy/{self.name}/{self.points}/{self.standardised}/{split}"
            return Examples(x, ((y - shift) / scale).float(), digest)

        return Task(examples("train"), examples("test"), outputs=1, loss="mse")


DataSpec = Images | Circles | ToyData


@lru_cache(maxsize=32)
def load_task(data: DataSpec) -> Task:
    """The task of `data`, read once in each process."""
    return data.load()


def as_inputs(stored: Tensor) -> Tensor:
    """What a network takes: stored images become channels-last pixels in [0, 1]."""
    if stored.dtype != torch.uint8:
        return stored
    return stored.to(torch.float32, memory_format=torch.channels_last).div_(255)
