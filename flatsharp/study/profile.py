"""What a profile may say. `profile_files.py` reads one; docs/profiles.md describes each key."""

import re
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from flatsharp.data import MAX_IMAGE_SIZE
from flatsharp.errors import unknown
from flatsharp.models import IMAGE_MODELS
from flatsharp.models.pretrained import NETWORKS
from flatsharp.models.vit import check_shape
from flatsharp.study.probes import ALL_MEASURES
from flatsharp.study.seeds import parse_seeds
from flatsharp.training.spec import fingerprint

T = TypeVar("T")
Condition = Literal["baseline", "sam", "augment", "augment_sam", "weight_decay", "weight_decay_sam"]
CONDITIONS: tuple[Condition, ...] = get_args(Condition)


def model_name(text: str) -> str:
    """The model that people mean by `ResNet-18` or `VGG19-BN`; other text comes back as it is."""
    name = re.sub(r"[\s_-]", "", text.lower()).removesuffix("bn")
    return name if name in IMAGE_MODELS else text


def _known_model(text: str) -> str:
    if model_name(text) not in IMAGE_MODELS:
        raise ValueError(unknown("model", text, IMAGE_MODELS))
    return model_name(text)


def _distinct(values: tuple[T, ...]) -> tuple[T, ...]:
    for index, value in enumerate(values):
        if value in values[:index]:
            raise ValueError(f"{value} is given twice")
    return values


def _whole(value: Any) -> Any:
    """Let a whole number be written as `1e5`."""
    scientific = isinstance(value, str) and re.fullmatch(r"[0-9.]+[eE]\+?[0-9]", value)
    return float(value) if scientific else value


Seeds = Annotated[tuple[int, ...], BeforeValidator(parse_seeds)]
Several = Annotated[
    tuple[T, ...],
    Field(min_length=1, max_length=100),
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    AfterValidator(_distinct),
]
Model = Annotated[str, AfterValidator(_known_model)]
Count = Annotated[int, Field(ge=1, le=10_000_000), BeforeValidator(_whole)]
BatchSize = Annotated[Count, Field(ge=2)]  # batch norm needs two
Width = Annotated[int, Field(ge=1, le=4096)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Word = Annotated[str, Field(pattern=r"^[\w.,:@+=/&|-]+$")]  # safe in a line of a job script


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise UnknownKeyError(key, unknown("key", key, cls.model_fields))
        return given


class UnknownKeyError(ValueError):
    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Experiment(Section):
    seeds: Seeds | None = None  # None: the main table's


class Recipe(Experiment):
    """How a network is trained: under `training` for all, or under a model for that one."""

    conditions: Several[Condition] = CONDITIONS
    epochs: Count = 100
    batch_size: BatchSize = 256
    learning_rate: Positive = 0.001
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    schedule: Literal["constant", "cosine", "cosine_per_batch"] = "constant"
    weight_decay: Positive = 5e-4
    rho: Positive = 0.05
    sam_batch_norm: Literal["first_pass", "both_passes"] = "first_pass"
    precision: Literal["float32", "bfloat16"] = "float32"
    compile: bool = False


class Network(Recipe):
    width: Width | None = None  # None: the paper's
    pretrained: str | None = None
    train_per_class: Count | None = None  # None: the data set's


class Dataset(Section):
    folder: str | None = None
    train_per_class: Count | None = None
    test_per_class: Count | None = None
    image_size: Annotated[int, Field(ge=8, le=MAX_IMAGE_SIZE)] | None = None
    require_full: bool = False
    models: Annotated[dict[Model, Network], Field(min_length=1)]

    @model_validator(mode="after")
    def _buildable(self) -> Self:
        for name, network in self.models.items():
            if name == "vit":
                check_shape(network.width or IMAGE_MODELS[name], self.image_size or 32)
            if network.pretrained and name not in NETWORKS:
                raise ValueError(f"{name} has no pretrained form; {' and '.join(NETWORKS)} do")
            if network.pretrained and network.width not in (None, 64):
                raise ValueError(f"a pretrained {name} has width 64; remove `width`")
        return self


class MeasureSettings(Section):
    """`examples`, and the options of any measure; `Profile` checks that each is the measure's."""

    skip: bool = False
    examples: Count | None = None
    rho: Positive | None = None
    draws: Annotated[Count, Field(ge=2)] | None = None
    steps: Count | None = None
    tolerance: Annotated[float, Field(gt=0, lt=1)] | None = None
    max_iterations: Count | None = None
    pairs: Annotated[Count, Field(ge=2)] | None = None
    points: Annotated[int, Field(ge=3, le=1001)] | None = None
    extent: Positive | None = None
    bins: Count | None = None

    @property
    def options(self) -> dict[str, Any]:
        return self.model_dump(exclude={"skip", "examples"}, exclude_none=True)


class ToyObjectives(Experiment):
    points: Annotated[Count, Field(ge=2)] = 10_000
    epochs: Count = 100_000
    draws: Annotated[Count, Field(ge=2)] = 1000
    radii: Several[Positive] = (0.0005, 0.005, 0.05, 0.5)
    target_losses: Several[Positive] = (50.0,)
    standardised_target_losses: Several[Positive] = (0.5,)
    max_epochs: Count = 1_000_000


class HyperparameterGrid(Experiment):
    models: Several[Model] = ("resnet18",)
    batch_sizes: Several[BatchSize] = (128, 256)
    learning_rates: Several[Positive] = (0.001, 0.01)


class RhoSweep(Experiment):
    radii: Several[Annotated[float, Field(ge=0)]] = (0, 0.0025, 0.005, 0.025, 0.05, 0.25, 0.5)


class RandomLabels(Experiment):
    shares: Several[Share] = (0, 0.2, 0.4, 0.6, 0.8, 1)
    noise_seed: Annotated[int, Field(ge=0)] = 0
    epochs: Count | None = None  # None: the main table's


class Landscapes(Experiment):
    seeds: Seeds | None = (0,)
    every_pair: bool = False


class DecisionBoundaries(Experiment):
    factors: Several[Annotated[float, Field(gt=0, lt=1)]] = (0.1, 0.3, 0.5, 0.7, 0.9)
    epochs: Count = 300


class Curvature(Experiment):
    rescale: Positive = 10


class Controls(Experiment):
    common_loss: Positive = 0.5
    pgd_radii: Several[Annotated[int, Field(ge=1, le=255)]] = (1, 2, 8)


class Slurm(Section):
    partition: Word | None = None
    account: Word | None = None
    qos: Word | None = None
    constraint: Word | None = None
    gpus: Annotated[int, Field(ge=0, le=1)] = 0  # a run uses one device
    cpus: Count = 1
    memory_gb: Count | None = None
    minutes: Count = 240
    concurrency: Count = 64


class Profile(Section):
    name: str
    description: str = ""
    caveat: str = ""
    seeds: Seeds = (0,)
    training: Recipe = Recipe()
    datasets: Annotated[dict[str, Dataset], Field(min_length=1)]
    measures: dict[str, MeasureSettings] = {}
    toy_objectives: ToyObjectives = ToyObjectives()
    hyperparameter_grid: HyperparameterGrid = HyperparameterGrid()
    rho_sweep: RhoSweep = RhoSweep()
    random_labels: RandomLabels = RandomLabels()
    augmented_sharpness: Experiment = Experiment()
    landscapes: Landscapes = Landscapes()
    decision_boundaries: DecisionBoundaries = DecisionBoundaries()
    curvature: Curvature = Curvature()
    controls: Controls = Controls()
    conventions: Experiment = Experiment()
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 60
    slurm: Slurm = Slurm()

    @field_validator("measures")
    @classmethod
    def _known_measures(cls, measures: dict[str, MeasureSettings]) -> dict[str, MeasureSettings]:
        for name, settings in measures.items():
            if name not in ALL_MEASURES:
                raise UnknownKeyError(name, unknown("measure", name, ALL_MEASURES))
            valid = ["skip", "examples", *ALL_MEASURES[name].defaults]
            for option in settings.options.keys() - valid:
                raise UnknownKeyError(name, unknown("key", option, valid))
        return measures

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """Every (data set, model)."""
        return [(name, model) for name, data in self.datasets.items() for model in data.models]

    @property
    def main(self) -> tuple[str, str]:
        """The main table's pair: ResNet-18 on the first data set, or that set's first model."""
        first, model = self.pairs[0]
        return first, "resnet18" if "resnet18" in self.datasets[first].models else model

    def settings_of(self, notebook: str, seeds: tuple[int, ...] | None) -> str:
        """A hash of the keys that can change a notebook's results."""
        borrowed = {"curvature": "rho_sweep", "conventions": "random_labels"}.get(notebook, "")
        keys = {"seeds", "training", "datasets", "measures", notebook, borrowed}
        settings = self.model_dump(include=keys, exclude_defaults=True)
        return fingerprint(settings | {"given seeds": seeds, "main": self.main})

    def network(self, dataset: str, model: str) -> Network:
        """The model's own keys, over those of `training`."""
        own = self.datasets[dataset].models[model].model_dump(exclude_unset=True)
        return Network(**self.training.model_dump() | own)
