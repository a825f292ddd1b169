"""A probe says which measure to take of a run, on what, and under which column name."""

import dataclasses
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, Self

from flatsharp.data import CorruptionSet, corruption_set
from flatsharp.errors import unknown
from flatsharp.measures import MEASURES
from flatsharp.training.spec import RunSpec, changed_fields, fingerprint
from flatsharp.training.tasks import DataSpec, load_task


@dataclass(frozen=True)
class StudyMeasure:
    version: int = 1
    defaults: dict[str, Any] = field(default_factory=dict)


# What the study takes besides the measures of `flatsharp.measure`; see `evaluate.py`.
STUDY_MEASURES = {
    "accuracy": StudyMeasure(),
    "predictions": StudyMeasure(),
    "ece": StudyMeasure(defaults={"bins": 15}),
    "corruption_accuracy": StudyMeasure(),
    "adversarial_accuracy": StudyMeasure(defaults={"radius": 1, "steps": 10}),
    "landscape": StudyMeasure(defaults={"points": 51, "extent": 1.0}),
    "decision_map": StudyMeasure(),
    "logit_scale": StudyMeasure(),
}
ALL_MEASURES: dict[str, Any] = {**MEASURES, **STUDY_MEASURES}


@dataclass(frozen=True)
class View:
    """What a measure sees. As in `RunSpec`, a default is no part of a key and must never change."""

    split: Literal["train", "test"] = "train"
    examples: int | None = None  # up to this many, by the subset rule; None for all
    augmentation: Literal["standard", "frozen", "redrawn"] = "standard"
    labels: Literal["trained", "true"] = "trained"
    rescale: float = 1.0  # a function-preserving rescaling of the weights, by this factor
    match_loss: float | None = None  # logits scaled down until the training loss is this

    def per_class(self, data: DataSpec) -> int | None:
        """The most examples of each class, or None where it is the whole split."""
        task = load_task(data)
        if self.examples is None or task.images is None:
            return None
        labels = getattr(task, self.split).targets
        if self.examples >= len(labels):
            return None
        return max(1, self.examples // task.outputs)


@dataclass(frozen=True)
class Probe:
    measure: str
    column: str
    view: View = View()
    options: dict[str, Any] = field(default_factory=dict)
    skip: bool = False  # the profile leaves this measure out: its column stays empty

    def __post_init__(self) -> None:
        if self.measure not in ALL_MEASURES:
            raise ValueError(unknown("measure", self.measure, ALL_MEASURES))

    def variant(self, suffix: str, **view: Any) -> Self:
        """The same measure on another view, in the column `<column>_<suffix>`."""
        changed = dataclasses.replace(self.view, **view)
        return dataclasses.replace(self, column=f"{self.column}_{suffix}", view=changed)

    @property
    def settings(self) -> dict[str, Any]:
        return {**ALL_MEASURES[self.measure].defaults, **self.options}

    def identity(self, spec: RunSpec) -> dict[str, Any]:
        """All that decides the value, given the run's weights."""
        view = changed_fields(self.view)
        view.pop("examples", None)
        if not spec.label_noise:
            view.pop("labels", None)
        per_class = self.view.per_class(spec.data)
        identity = {
            "measure": self.measure,
            "version": ALL_MEASURES[self.measure].version,
            "options": self.settings,
            "view": view | {"per_class": per_class},
            "data": getattr(load_task(spec.data), self.view.split).digest,
        }
        if self.measure == "corruption_accuracy":
            identity["corruptions"] = corruptions(spec.data, per_class).key
        return identity

    def key(self, spec: RunSpec) -> str:
        return f"{self.measure}-{fingerprint(self.identity(spec))}"

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return dataclasses.replace(cls(**fields), view=View(**fields["view"]))


@lru_cache(maxsize=8)
def corruptions(data: DataSpec, per_class: int | None) -> CorruptionSet:
    images = load_task(data).images
    if images is None:
        raise ValueError(f"corruption_accuracy needs images, which {data.name} is not")
    smallest = int(images.test.labels.unique(return_counts=True)[1].min())
    return corruption_set(images, per_class and min(per_class, smallest))
