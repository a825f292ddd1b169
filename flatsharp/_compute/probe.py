"""A probe says which measure to take of a run, on what, and under which column name."""

import dataclasses
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, Self

from flatsharp import register
from flatsharp.data import CorruptionSet, corruption_set
from flatsharp.errors import positive_number, whole_number
from flatsharp.register import Part
from flatsharp.training.identity import absent, facts, fingerprint
from flatsharp.training.spec import RunSpec, changed_fields, check_choices
from flatsharp.training.tasks import DataSpec, Images, Registered, load_task

_KEYS: dict[object, str] = {}


@dataclass(frozen=True)
class View:
    """What a measure sees. As in `RunSpec`, a default is no part of a key and must never change."""

    split: Literal["train", "test"] = "train"
    examples: int | None = None  # up to this many, by the subset rule; None for all
    augmentation: Literal["standard", "frozen", "redrawn"] = "standard"
    labels: Literal["trained", "true"] = "trained"
    rescale: float = 1.0  # a function-preserving rescaling of the weights, by this factor
    match_loss: float | None = None  # logits scaled down until the training loss is this

    def __post_init__(self) -> None:
        check_choices(self)
        positive_number("rescale", self.rescale)
        if self.match_loss is not None:
            positive_number("match_loss", self.match_loss)
        if self.examples is not None:
            whole_number("examples", self.examples)

    def per_class(self, data: DataSpec) -> int | None:
        """The most examples of each class, or None where it is the whole split."""
        task = facts(data)
        if self.examples is None or not isinstance(data, Images | Registered) or task.loss == "mse":
            return None
        if self.examples >= task.examples[self.split]:
            return None
        return max(1, self.examples // task.outputs)


@dataclass(frozen=True)
class Probe:
    measure: str
    column: str
    view: View = View()
    options: dict[str, Any] = field(default_factory=dict, hash=False)
    skip: bool = False  # the profile leaves this measure out: its column stays empty

    def __post_init__(self) -> None:
        register.measure.find(self.measure).settings(self.options)

    @property
    def part(self) -> Part:
        return register.measure[self.measure]

    def left_out(self, data: DataSpec) -> str | None:
        """Why the measure is not defined on this data, if it is not."""
        task, needs = facts(data), self.part.needs
        if (needs or self.view.match_loss) and task.loss == "mse":
            return f"it needs classes, and {data.name} has none"
        if needs == "continuous" and task.dtype == "int64":
            return f"it moves the input, and {data.name} has token ids"
        if needs in ("pixels", "corruptions") and task.dtype != "uint8":
            return f"it needs 8-bit images, and {data.name} has none"
        return None

    def variant(self, suffix: str, **view: Any) -> Self:
        """The same measure on another view, in the column `<column>_<suffix>`."""
        changed = dataclasses.replace(self.view, **view)
        return dataclasses.replace(self, column=f"{self.column}_{suffix}", view=changed)

    @property
    def settings(self) -> dict[str, Any]:
        return self.part.settings(self.options)

    def identity(self, spec: RunSpec) -> dict[str, Any]:
        """All that decides the value, given the run's weights."""
        view = changed_fields(self.view)
        view.pop("examples", None)
        if not spec.label_noise:
            view.pop("labels", None)
        per_class = self.view.per_class(spec.data)
        identity: dict[str, Any] = {
            "measure": self.measure,
            "version": self.part.version,
            "options": self.settings,
            "view": view | {"per_class": per_class},
            "data": facts(spec.data).digests[self.view.split],
        }
        chosen = isinstance(spec.data, Registered) or vars(spec.data).get("padding") is not None
        if chosen and "augmentation" in view and not spec.augment and facts(spec.data).augmentation:
            identity["augment"] = spec.augmentation  # which only an augmented run's id holds
        if self.part.needs == "corruptions" and not absent(spec.data):
            identity["corruptions"] = corruptions(spec.data, per_class).key
        return identity

    def key(self, spec: RunSpec) -> str:
        """The name of the stored result. A study asks for each one thousands of times."""
        asked = (self, self.part.version, facts(spec.data), spec.augment, bool(spec.label_noise))
        if (key := _KEYS.get(asked)) is None:
            key = _KEYS[asked] = f"{self.measure}-{fingerprint(self.identity(spec))}"
        return key

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return dataclasses.replace(cls(**fields), view=View(**fields["view"]))


@lru_cache(maxsize=8)
def corruptions(data: DataSpec, per_class: int | None) -> CorruptionSet:
    images = load_task(data).images
    assert images is not None
    smallest = int(images.test.labels.unique(return_counts=True)[1].min())
    return corruption_set(images, per_class and min(per_class, smallest))
