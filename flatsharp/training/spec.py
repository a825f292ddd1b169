"""Everything that decides a run's weights, and the run's identity."""

import dataclasses
import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_origin

from torch import nn

from flatsharp import register
from flatsharp.errors import one_of, positive_number, whole_number
from flatsharp.models import build_model
from flatsharp.models.pretrained import IMAGENET
from flatsharp.register import Part
from flatsharp.training.identity import facts, fingerprint
from flatsharp.training.tasks import DataSpec, Registered, Task, load_task

RECIPE_VERSION = 1  # raise it with any change that alters the weights of an existing spec

_DATA_KINDS = {kind.__name__: kind for kind in get_args(DataSpec)}
# Besides the regularisers, these make a condition. Sweeps of any other setting keep its name.
_METHOD = ("optimiser", "momentum", "schedule", "criterion_options")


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
    optimiser: str = "sgd"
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
    criterion: str = "plain"
    criterion_options: Any = ()  # a dict, which is kept as sorted pairs
    loss_checks: int = 8  # in the epoch that ends under `stop_at_loss`
    adaptive: bool = False  # SAM's radius is relative to each weight's size
    # The profile's name for these settings, and what it compares them with. No part of the run.
    name: str | None = dataclasses.field(default=None, compare=False)
    control: str = dataclasses.field(default="baseline", compare=False)
    named_for: str | None = dataclasses.field(default=None, compare=False, repr=False)
    # The baseline's method: by default, that of the spec that this one was first copied from.
    usual: dict[str, str] | None = dataclasses.field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        self._check()
        given = dict(self.criterion_options)
        settings = self.parts[2].settings(given)
        changed = sorted(k for k in given if (k, settings[k]) not in self.parts[2].defaults.items())
        options = tuple((key, _frozen(key, settings[key])) for key in changed)
        vars(self).update(criterion_options=options)
        method = {key: str(getattr(self, key)) for key in _METHOD}
        strengths = map(float, (self.augment, self.weight_decay, self.rho, self.adaptive))
        settings_named = repr((self.criterion, *method.values(), *strengths))
        if self.named_for not in (None, settings_named):  # a copy with others is another condition
            vars(self).update(name=None, control="baseline")
        vars(self).update(named_for=self.name and settings_named, usual=self.usual or method)

    def _check(self) -> None:
        if not hasattr(self.data, "load"):
            raise TypeError(f"data must be one of {', '.join(_DATA_KINDS)}, not {self.data!r}")
        check_choices(self)
        for key in ("width", "batch_size", "loss_checks"):
            whole_number(key, getattr(self, key))
        for key in ("epochs", "seed", "label_noise_seed"):
            whole_number(key, getattr(self, key), least=0)
        for key in ("momentum", "weight_decay", "rho", "label_noise"):
            positive_number(key, getattr(self, key), or_zero=True)
        positive_number("learning_rate", self.learning_rate)
        if self.stop_at_loss is not None:
            positive_number("stop_at_loss", self.stop_at_loss)
        if self.label_noise > 1:
            raise ValueError(f"label_noise is a share, of at most 1, not {self.label_noise}")
        if self.momentum >= 1:
            raise ValueError(f"momentum must be under 1, not {self.momentum}")
        self.parts[0].checked("width", self.width)
        if self.batch_size == 1:
            data, width = facts(self.data), min(self.width, self.parts[0].width)
            layers = build_model(self.model, data.shape, data.outputs, width).modules()
            if any(isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d) for each in layers):
                raise ValueError(f"batch_size must be at least 2, for {self.model}'s batch norm")
        if self.augment and self.parts[3:] and not self.parts[3].augmentation:
            raise self.parts[3].error("has no augmentation; declare one with `augmentation=`")

    @property
    def parts(self) -> list[Part]:
        """The model, the optimiser, the criterion and, if a plugin declares it, the data set."""
        found = [register.model.find(self.model), register.optimiser.find(self.optimiser)]
        own = [register.dataset.find(self.data.name)] if isinstance(self.data, Registered) else []
        return [*found, register.criterion.find(self.criterion), *own]

    def replace(self, **changes: Any) -> Self:
        """A changed copy. With another regulariser or method, it loses the condition's name."""
        if "name" in changes:
            changes["named_for"] = None
        return dataclasses.replace(self, **changes)

    @property
    def condition(self) -> str:
        """The profile's name for this run; for a spec made by hand, the list of what is on."""
        method = {
            "optimiser": self.optimiser,
            "momentum": f"momentum_{self.momentum:g}",
            "schedule": self.schedule,
            "criterion_options": "_".join(f"{k}_{v}" for k, v in self.criterion_options),
        }
        on = {self.criterion: self.criterion != "plain"}
        on |= {method[k]: str(getattr(self, k)) != usual for k, usual in (self.usual or {}).items()}
        on |= {"augment": self.augment}
        on |= {
            "weight_decay": self.weight_decay > 0,
            "asam" if self.adaptive else "sam": self.rho > 0,
        }
        return self.name or "_".join(word for word in on if word and on[word]) or "baseline"

    @property
    def run_id(self) -> str:
        """A hash of the training data's content and of every setting that has an effect."""
        data = facts(self.data)
        idle = {"data", "pretrained", "name", "control", "named_for", "usual"}
        idle |= {"loss_checks"} if self.stop_at_loss is None else set()
        idle |= set() if self.rho else {"sam_batch_norm", "adaptive"}
        idle |= set() if self.label_noise else {"label_noise_seed"}
        identity = {key: value for key, value in changed_fields(self).items() if key not in idle}
        identity |= {
            "recipe": RECIPE_VERSION,
            "data": data.digests["train"],
            "outputs": data.outputs,
        }
        if data.imagenet_statistics:
            identity["normalise"] = "imagenet"
        if self.augment and data.augmentation:
            identity["augment"] = self.augmentation
        if self.pretrained:
            identity["pretrained"] = weights_identity(self.pretrained)
        identity |= {f"{p.kind} version": p.version for p in self.parts if p.file or p.version != 1}
        return fingerprint(identity)

    @property
    def augmentation(self) -> object:
        """What identifies the data's augmentation. A plugin's is known by its data set's name."""
        own = isinstance(self.data, Registered)
        return self.data.name if own else facts(self.data).augmentation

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
        return cls(**fields | {"data": _DATA_KINDS[data.pop("kind")](**data)})


def _frozen(key: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_frozen(key, item) for item in value)
    if not isinstance(value, str | int | float | None):
        raise TypeError(f"the option {key} must be numbers, text or lists of these, not {value!r}")
    return value


def check_choices(instance: Any) -> None:
    """Refuse, by name, a value that a dataclass's Literal or bool field does not list."""
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        if get_origin(field.type) is Literal:
            one_of(field.name, value, get_args(field.type))
        elif field.type is bool and value not in (True, False):
            raise TypeError(f"{field.name} must be True or False, not {value!r}")


def changed_fields(instance: Any) -> dict[str, Any]:
    """The fields of a dataclass that differ from their defaults."""
    return {
        field.name: getattr(instance, field.name)
        for field in dataclasses.fields(instance)
        if getattr(instance, field.name) != field.default
    }


@cache
def weights_identity(source: str) -> str:
    if source == IMAGENET:
        return source
    if not Path(source).is_file():
        raise ValueError(f"pretrained weights {source} not found; give a file or {IMAGENET!r}")
    with Path(source).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
