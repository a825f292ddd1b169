"""The types that a profile's keys are made of, for the package and for a section's settings."""

import re
from contextlib import suppress
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    model_validator,
)

from flatsharp import register
from flatsharp.errors import unknown
from flatsharp.study.seeds import parse_seeds

T = TypeVar("T")


def model_name(text: str) -> str:
    """The model that people mean by `ResNet-18` or `VGG19-BN`; other text comes back as it is."""
    name = re.sub(r"[\s_-]", "", text.lower()).removesuffix("bn")
    return name if name in register.model and not register.model[name].file else text


def typed(value: Any, default: Any) -> Any:
    """An option's text from YAML, as the number or the truth that it spells."""
    if isinstance(value, list):
        return [typed(item, None) for item in value]
    for kind in (bool,) if isinstance(default, bool) else (int, float, bool):
        with suppress(ValueError):
            if isinstance(value, str) and not isinstance(default, str):
                return TypeAdapter(kind).validate_python(_whole(value))
    return value


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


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
    BeforeValidator(listed),
    AfterValidator(_distinct),
]
Model = Annotated[str, AfterValidator(lambda text: register.model.find(model_name(text)).name)]
Measure = Annotated[str, AfterValidator(lambda text: register.measure.find(text).name)]
Optimiser = Annotated[str, AfterValidator(lambda text: register.optimiser.find(text).name)]
Criterion = Annotated[str, AfterValidator(lambda text: register.criterion.find(text).name)]
Count = Annotated[int, Field(ge=1, le=10_000_000), BeforeValidator(_whole)]
BatchSize = Annotated[Count, Field(ge=2)]  # batch norm needs two
Width = Annotated[int, Field(ge=1, le=4096)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Word = Annotated[str, Field(pattern=r"^[\w.,:@+=/&|-]+$")]  # safe in a line of a job script


class KeyedError(ValueError):
    """A fault under these keys of the section that found it."""

    def __init__(self, message: str, *keys: str) -> None:
        super().__init__(message)
        self.keys = keys


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) and not cls.model_config.get("extra") else ():
            if key not in cls.model_fields:
                raise KeyedError(unknown("key", key, cls.model_fields), key)
        return given


class Experiment(Section):
    """The base of a notebook's settings."""

    seeds: Seeds | None = None  # None: the main table's
