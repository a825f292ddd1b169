"""Everything that decides a run's weights, and the run's identity."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

from flatsharp.models.pretrained import IMAGENET
from flatsharp.training.tasks import Circles, DataSpec, Images, Task, ToyData, load_task

RECIPE_VERSION = 1  # raise it with any change that alters the weights of an existing spec

_DATA_KINDS = {kind.__name__: kind for kind in (Images, Circles, ToyData)}


@dataclass(frozen=True)
class RunSpec:
    """One training run.

    A setting at its default is left out of the run's id, so a new setting keeps every stored
    run valid. For the same reason a default must never change.
    """

    data: DataSpec
    model: str
    width: int
    epochs: int
    batch_size: int
    learning_rate: float
    seed: int = 0
    optimiser: Literal["sgd", "adam"] = "sgd"
    momentum: float = 0.9
    schedule: Literal["constant", "cosine", "cosine_per_batch"] = "constant"
    augment: bool = False
    weight_decay: float = 0.0
    rho: float = 0.0
    sam_batch_norm: Literal["first_pass", "both_passes"] = "first_pass"
    label_noise: float = 0.0
    label_noise_seed: int = 0
    stop_at_loss: float | None = None
    pretrained: str | None = None
    precision: Literal["float32", "bfloat16"] = "float32"
    compile: bool = False

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def condition(self) -> str:
        parts = {"augment": self.augment, "weight_decay": self.weight_decay, "sam": self.rho}
        return "_".join(name for name, on in parts.items() if on) or "baseline"

    @property
    def run_id(self) -> str:
        """A hash of the training data's content and of every setting that has an effect."""
        task = load_task(self.data)
        idle = {"data", "pretrained"}
        idle |= set() if self.rho else {"sam_batch_norm"}
        idle |= set() if self.label_noise else {"label_noise_seed"}
        identity = {key: value for key, value in changed_fields(self).items() if key not in idle}
        identity |= {"recipe": RECIPE_VERSION, "data": task.train.digest, "outputs": task.outputs}
        if task.imagenet_statistics:
            identity["normalise"] = "imagenet"
        if self.augment and task.augmentation:
            identity["augment"] = vars(task.augmentation)
        if self.pretrained:
            identity["pretrained"] = _weights_identity(self.pretrained)
        return fingerprint(identity)

    def task(self) -> Task:
        """The data with the labels that this run trains on."""
        return load_task(self.data).with_label_noise(self.label_noise, self.label_noise_seed)

    def describe(self) -> str:
        return f"{self.data.name} {self.model} {self.condition} seed {self.seed}"

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"data": {"kind": type(self.data).__name__, **vars(self.data)}}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        data = dict(fields["data"])
        return cls(**fields).replace(data=_DATA_KINDS[data.pop("kind")](**data))


def changed_fields(instance: Any) -> dict[str, Any]:
    """The fields of a dataclass that differ from their defaults."""
    return {
        field.name: getattr(instance, field.name)
        for field in dataclasses.fields(instance)
        if getattr(instance, field.name) != field.default
    }


def fingerprint(identity: dict[str, Any]) -> str:
    """Sixteen hex digits for JSON-like content, in which 1 and 1.0 are the same number."""
    canonical = json.loads(json.dumps(identity), parse_int=float)
    return hashlib.sha256(json.dumps(canonical, sort_keys=True).encode()).hexdigest()[:16]


@cache
def _weights_identity(source: str) -> str:
    if source == IMAGENET:
        return source
    if not Path(source).is_file():
        raise ValueError(f"pretrained weights {source} not found; give a file or {IMAGENET!r}")
    with Path(source).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
