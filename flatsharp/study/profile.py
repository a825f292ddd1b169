"""What a profile may say. `profile_files.py` reads one; docs/profiles.md describes each key."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from flatsharp import register
from flatsharp.data import MAX_IMAGE_SIZE
from flatsharp.errors import one_of
from flatsharp.locations import CONDITIONS, STANDARD_CONDITIONS
from flatsharp.models.pretrained import NETWORKS
from flatsharp.study.schema import (
    BatchSize,
    Count,
    Criterion,
    Experiment,
    KeyedError,
    Measure,
    Model,
    NotNegative,
    Optimiser,
    Positive,
    Section,
    Seeds,
    Several,
    Share,
    Weights,
    Width,
    Word,
    listed,
    typed,
)
from flatsharp.training import Registered
from flatsharp.training.spec import fingerprint


class Shared(Section):
    """The settings of a run that all conditions share, unless one sets its own."""

    epochs: Count = 100
    batch_size: BatchSize = 256
    learning_rate: Positive = 0.001
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    schedule: Literal["constant", "cosine", "cosine_per_batch"] = "constant"
    sam_batch_norm: Literal["first_pass", "both_passes"] = "first_pass"
    precision: Literal["float32", "bfloat16"] = "float32"
    compile: bool = False
    optimiser: Optimiser = "sgd"
    criterion: Criterion = "plain"
    criterion_options: dict[str, Any] = {}


class Recipe(Shared, Experiment):
    """How a network is trained: under `training` for all, or under a model for that one."""

    conditions: Several[str] = STANDARD_CONDITIONS
    weight_decay: Positive = 5e-4  # these two apply only in conditions that `use` them
    rho: Positive = 0.05


class Changes(Shared):
    augment: bool = False
    weight_decay: NotNegative = 0
    rho: NotNegative = 0
    label_noise: Share = 0
    width: Width = 64


class Condition(Section):
    label: str | None = None
    set: Changes = Changes()
    use: Several[Literal["weight_decay", "rho"]] = ()
    control: str = "baseline"
    colour: Annotated[str, Field(pattern=r"^#[0-9A-Fa-f]{6}$")] | None = None
    marker: Literal["o", "s", "^", "v", "<", ">", "D", "P", "X", "*"] = "X"

    def changes(self, recipe: Recipe) -> dict[str, Any]:
        """The settings of a run of this condition, besides its data, network and seed."""
        own = self.set.model_dump(exclude_unset=True)
        inherited = recipe.model_dump(include={*Shared.model_fields, *self.use})
        if "criterion" in own:
            own.setdefault("criterion_options", {})
        changes = inherited | own
        part, given = register.criterion[changes["criterion"]], changes["criterion_options"]
        options = {key: typed(value, part.defaults.get(key)) for key, value in given.items()}
        part.settings(options)
        return changes | {"criterion_options": options}


class Network(Recipe):
    width: Width | None = None  # None: the model's own
    pretrained: Weights = None
    train_per_class: Count | None = None  # None: the data set's


class Dataset(Section):
    folder: str | None = None
    train_per_class: Count | None = None
    test_per_class: Count | None = None
    image_size: Annotated[int, Field(ge=8, le=MAX_IMAGE_SIZE)] | None = None
    require_full: bool = False
    padding: Annotated[int, Field(ge=0, le=MAX_IMAGE_SIZE)] | None = None
    models: Annotated[dict[Model, Network], Field(min_length=1)]

    @model_validator(mode="after")
    def _buildable(self) -> Self:
        for name, network in self.models.items():
            register.model[name].checked("width", network.width or register.model[name].width)
            if network.pretrained and name not in NETWORKS:
                raise ValueError(f"{name} has no pretrained form; {' and '.join(NETWORKS)} do")
            if network.pretrained and network.width not in (None, 64):
                raise ValueError(f"a pretrained {name} has width 64; remove `width`")
        return self


class MeasureSettings(Section):
    """These two keys, and the measure's own options."""

    model_config = ConfigDict(extra="allow")
    skip: bool = False
    examples: Count | None = None

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


def _checked_measures(measures: dict[str, MeasureSettings]) -> dict[str, MeasureSettings]:
    for name, settings in measures.items():
        with _under(name):
            part = register.measure.find(name)
            valid, defaults = ["skip", "examples", *part.defaults], part.defaults
            given = {
                one_of("key", k, valid): v for k, v in settings.options.items() if v is not None
            }
            options = {k: part.checked(k, typed(v, defaults[k])) for k, v in given.items()}
        measures[name] = MeasureSettings(skip=settings.skip, examples=settings.examples, **options)
    return measures


Measures = Annotated[dict[str, MeasureSettings], AfterValidator(_checked_measures)]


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
    pack_minutes: NotNegative = 60  # small runs share a task, without a GPU, up to this long
    cpu_partition: Word | None = None  # for those tasks, where the others have a GPU


class Profile(Section):
    """`load_profile` adds a field for each section."""

    name: str
    description: str = ""
    caveat: str = ""
    plugins: tuple[str, ...] = ()
    notebooks: tuple[str, ...] = ()
    seeds: Seeds = (0,)
    conditions: dict[str, Condition] = {k: Condition(**v) for k, v in CONDITIONS.items()}
    training: Recipe = Recipe()
    datasets: Annotated[dict[str, Dataset], Field(min_length=1)]
    measures: Measures = {}
    also_measure: Annotated[tuple[Measure, ...], BeforeValidator(listed)] = ()
    checkpoint_seconds: NotNegative = 60
    slurm: Slurm = Slurm()

    @field_validator("conditions", mode="before")
    @classmethod
    def _beside_the_shipped(cls, own: Any) -> Any:
        if not isinstance(own, dict):
            return own
        changed = {k: CONDITIONS.get(k, {}) | v for k, v in own.items() if isinstance(v, dict)}
        return CONDITIONS | own | changed

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, condition in self.conditions.items():
            with _under("conditions", name):
                one_of("control", condition.control, self.conditions)
                condition.changes(self.training)
                if name != "baseline" and not (condition.use or condition.set.model_fields_set):
                    raise ValueError("it changes nothing; give its settings under `set`")
        for dataset, model in self.pairs:
            data, recipe = self.datasets[dataset], self.network(dataset, model)
            own = "conditions" in data.models[model].model_fields_set
            keys = ("datasets", dataset, "models", model) if own else ("training",)
            with _under(*keys, "conditions"):
                for name in recipe.conditions:
                    condition = self.conditions[one_of("condition", name, self.conditions)]
                    condition.changes(recipe)
                    if condition.control not in ("baseline", *recipe.conditions):
                        raise ValueError(f"{name} is compared with {condition.control}; add that")
            if dataset in register.dataset and register.dataset[dataset].file:
                for key in sorted(data.model_fields_set - {"models", *vars(Registered(dataset))}):
                    raise KeyedError(
                        "a plugin's data set has no such key", "datasets", dataset, key
                    )
        return self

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
        keys = {"seeds", "conditions", "training", "datasets", "measures", notebook}
        keys |= set(part.reads if (part := register.section.get(notebook)) else ())
        settings = self.model_dump(include=keys, exclude_defaults=True)
        return fingerprint(settings | {"given seeds": seeds, "main": self.main})

    def network(self, dataset: str, model: str) -> Network:
        """The model's own keys, over those of `training`."""
        own = self.datasets[dataset].models[model].model_dump(exclude_unset=True)
        return Network(**self.training.model_dump() | own)


@contextmanager
def _under(*keys: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise KeyedError(str(error), *keys) from None
