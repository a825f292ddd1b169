"""What a profile may say. `profile_files.py` reads one; docs/profiles.md describes each key."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, model_validator

from flatsharp import register
from flatsharp.data import MAX_IMAGE_SIZE
from flatsharp.errors import one_of, unknown
from flatsharp.locations import BASE
from flatsharp.models.pretrained import NETWORKS
from flatsharp.study import schema
from flatsharp.study.schema import AboveZero, AtLeastOne, KeyedError, Keys, NotNegative, under
from flatsharp.study.seeds import parse_seeds
from flatsharp.training import Registered
from flatsharp.training.spec import fingerprint

TRAINING, SLURM = BASE["training"], BASE["slurm"]


class Shared(Keys):
    """The settings of a run that all conditions share, unless one sets its own."""

    epochs: AtLeastOne = TRAINING["epochs"]
    batch_size: schema.BatchSize = TRAINING["batch_size"]
    learning_rate: AboveZero = TRAINING["learning_rate"]
    momentum: Annotated[float, Field(ge=0, lt=1)] = TRAINING["momentum"]
    schedule: Literal["constant", "cosine", "cosine_per_batch"] = TRAINING["schedule"]
    adaptive: bool = TRAINING["adaptive"]
    sam_batch_norm: Literal["first_pass", "both_passes"] = TRAINING["sam_batch_norm"]
    precision: Literal["float32", "bfloat16"] = TRAINING["precision"]
    compile: bool = TRAINING["compile"]
    optimiser: schema.Optimiser = TRAINING["optimiser"]
    criterion: schema.Criterion = TRAINING["criterion"]
    criterion_options: dict[str, Any] = TRAINING["criterion_options"]


class Recipe(Shared):
    """How a network is trained: under `training` for all, or under a model for that one."""

    seeds: schema.Seeds | None = None  # None: the profile's
    conditions: schema.Several[str] = tuple(TRAINING["conditions"])
    weight_decay: AboveZero = TRAINING["weight_decay"]
    rho: AboveZero = TRAINING["rho"]


class Changes(Shared):
    """What a condition may `set`. Only the keys that it gives count."""

    augment: bool = False
    weight_decay: NotNegative = 0
    rho: NotNegative = 0
    label_noise: schema.Share = 0
    width: schema.Width = 64


class Condition(Keys):
    label: str | None = None
    set: Changes = Changes()
    use: schema.Several[Literal["weight_decay", "rho"]] = ()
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
        options = {k: schema.typed(v, part.defaults.get(k)) for k, v in given.items()}
        part.settings(options)
        return changes | {"criterion_options": options}


class Network(Recipe):
    width: schema.Width | None = None  # None: the model's own
    pretrained: schema.Weights | None = None
    train_per_class: AtLeastOne | None = None  # None: the data set's


class Dataset(Keys):
    folder: str | None = None
    train_per_class: AtLeastOne | None = None
    test_per_class: AtLeastOne | None = None
    image_size: Annotated[schema.Whole, Field(ge=8, le=MAX_IMAGE_SIZE)] | None = None
    require_full: bool = False
    padding: Annotated[schema.Whole, Field(le=MAX_IMAGE_SIZE)] | None = None
    models: Annotated[dict[schema.Model, Network], Field(min_length=1)]

    @model_validator(mode="after")
    def _buildable(self) -> Self:
        for name, network in self.models.items():
            register.model[name].checked("width", network.width or register.model[name].width)
            if network.pretrained and name not in NETWORKS:
                raise ValueError(f"{name} has no pretrained form; {' and '.join(NETWORKS)} do")
            if network.pretrained and network.width not in (None, 64):
                raise ValueError(f"a pretrained {name} has width 64; remove `width`")
        return self


class MeasureSettings(Keys):
    """These two keys, and the measure's own options."""

    model_config = ConfigDict(extra="allow")
    skip: bool = False
    examples: AtLeastOne | None = None

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


def _checked_measures(measures: dict[str, MeasureSettings]) -> dict[str, MeasureSettings]:
    """Each measure's options, typed and checked, over those of base.yaml."""
    checked = {}
    for name in BASE["measures"] | measures:
        settings = measures.get(name, MeasureSettings())
        options = dict(BASE["measures"].get(name, {}))
        with under(name):
            part = register.measure.find(name)
            for key, value in settings.options.items():
                one_of("key", key, ["skip", "examples", *part.defaults])
                if value is not None:
                    options[key] = part.checked(key, schema.typed(value, part.defaults[key]))
        checked[name] = MeasureSettings(skip=settings.skip, examples=settings.examples, **options)
    return checked


Measures = Annotated[dict[str, MeasureSettings], AfterValidator(_checked_measures)]


class Slurm(Keys):
    partition: schema.Word | None = None
    account: schema.Word | None = None
    qos: schema.Word | None = None
    constraint: schema.Word | None = None
    gpus: Annotated[int, Field(ge=0, le=1)] = SLURM["gpus"]  # a run uses one device
    cpus: AtLeastOne = SLURM["cpus"]
    memory_gb: AtLeastOne | None = None
    minutes: AtLeastOne = SLURM["minutes"]
    concurrency: AtLeastOne = SLURM["concurrency"]
    pack_minutes: NotNegative = SLURM["pack_minutes"]
    cpu_partition: schema.Word | None = None  # for packed tasks, where the others have a GPU


class Profile(Keys):
    """The shared keys, and each section's settings as the attribute of its name."""

    name: str
    description: str
    caveat: str
    shipped: bool
    plugins: tuple[str, ...]
    notebooks: tuple[str, ...]
    seeds: schema.Seeds
    conditions: dict[str, Condition]
    training: Recipe
    datasets: Annotated[dict[str, Dataset], Field(min_length=1)]
    measures: Measures
    also_measure: schema.Distinct[schema.Measure]
    checkpoint_seconds: NotNegative
    slurm: Slurm
    sections: dict[str, Any]  # each an Experiment

    def __getattr__(self, name: str) -> Any:
        sections = vars(self).get("sections", {})
        if name not in sections:
            raise AttributeError(unknown("section", name, sections))
        return sections[name]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if "/" in self.name or not self.name.strip("."):
            raise KeyedError(f"{self.name!r} cannot name a folder", "name")
        labelled: dict[str, str] = {}
        for name, condition in self.conditions.items():
            with under("conditions", name):
                label = condition.label or name
                if (first := labelled.setdefault(label.lower().replace("_", " "), name)) != name:
                    raise ValueError(f"{first} has the label {label!r} too; give each its own")
                one_of("control", condition.control, self.conditions)
                condition.changes(self.training)
                if name != "baseline" and not (condition.use or condition.set.model_fields_set):
                    raise ValueError("it changes nothing; give its settings under `set`")
        for dataset, model in self.pairs:
            data, recipe = self.datasets[dataset], self.network(dataset, model)
            own = "conditions" in data.models[model].model_fields_set
            keys = ("datasets", dataset, "models", model) if own else ("training",)
            with under(*keys, "conditions"):
                for name in recipe.conditions:
                    condition = self.conditions[one_of("condition", name, self.conditions)]
                    condition.changes(recipe)
                    if condition.control not in ("baseline", *recipe.conditions):
                        raise ValueError(f"{name} is compared with {condition.control}; add that")
            if dataset in register.dataset and register.dataset[dataset].file:
                for key in sorted(data.model_fields_set - {"models", *vars(Registered(dataset))}):
                    raise KeyedError("no key of a plugin's data set", "datasets", dataset, key)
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

    def digest(self, section: str | None = None) -> str:
        """A hash of the shared keys that can change results, or of one section's settings."""
        shared = ("seeds", "conditions", "training", "datasets", "measures", "also_measure")
        keys = {key: getattr(self, key) for key in shared}
        if section is not None:
            keys = vars(self.sections.get(section, schema.Experiment()))
        return fingerprint(_portable(TypeAdapter(dict).dump_python(keys, exclude_unset=True)))

    def network(self, dataset: str, model: str) -> Network:
        """The model's own keys, over those of `training`."""
        own = self.datasets[dataset].models[model].model_dump(exclude_unset=True)
        return Network(**self.training.model_dump() | own)


SECTIONS = [key for key in BASE if key not in Profile.model_fields]
_TASKS = {"datasets": dict[str, Dataset], "measures": Measures}


def checked_profile(keys: dict[str, Any], own_notebooks: list[str]) -> Profile:
    """The profile of `keys`, which are all its files merged over base.yaml."""
    shared = [key for key in Profile.model_fields if key != "sections"]
    names = [name for name in dict.fromkeys(SECTIONS + own_notebooks) if name not in shared]
    Profile.refuse_others(keys, shared + names)
    with under():
        profile = Profile(**{key: keys[key] for key in shared if key in keys}, sections={})
    for name in names:
        with under(name):
            given = TypeAdapter(dict).validate_python(keys.get(name, {}))
            if name in SECTIONS:
                Keys.refuse_others(given, [*{"seeds": None} | BASE[name]])
        profile.sections[name] = settings = schema.Experiment(seeds=None)
        for key, value in given.items():
            with under(name, key):
                setattr(settings, key, _setting(name, key, value, profile))
    return profile


def _setting(section: str, key: str, value: Any, profile: Profile) -> Any:
    """A section's setting, typed by its default or, in a user's own section, by its spelling."""
    if key in _TASKS and (section in SECTIONS or isinstance(value, dict)):
        return TypeAdapter(_TASKS[key]).validate_python(value)
    if key == "seeds":
        return None if value is None else parse_seeds(value)
    if section not in SECTIONS:
        return schema.typed(value)
    value = TypeAdapter(schema.type_of(key, BASE[section][key])).validate_python(value)
    for name in value if key in ("conditions", "push") else ():
        one_of("condition", name, profile.conditions)
    return value


def _portable(value: Any, key: str = "") -> Any:
    """Without this machine's folders, and with the order that decides the main pair."""
    if isinstance(value, dict):
        items = [(name, _portable(item, name)) for name, item in value.items()]
        return items if key in ("datasets", "models") else dict(items)
    return Path(value).name if key in ("folder", "pretrained") and isinstance(value, str) else value
