"""The types that a profile's keys are made of, for the package and for a section's settings."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from types import NoneType
from typing import Annotated, Any, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    field_validator,
    model_validator,
)

from flatsharp import register
from flatsharp.errors import ambiguous, spelt_out, unknown
from flatsharp.study.seeds import parse_seeds

T = TypeVar("T")
_NO = ("no", "none", "false", "off")


class Doubtful(list[Any]):
    """A list such as `[0,5]`, in which a comma may also have been meant as a decimal one."""

    where = number = ""


def model_name(text: str) -> str:
    """The model that people mean by `ResNet-18` or `VGG19-BN`; other text comes back as it is."""
    name = re.sub(r"[\s_-]", "", text.lower()).removesuffix("bn")
    return name if name in register.model and not register.model[name].file else text


def typed(value: Any, default: Any) -> Any:
    """An option's text from YAML, as the number or the truth that it spells."""
    if isinstance(value, list):
        like = default[0] if default and isinstance(default, list | tuple) else None
        return [typed(item, like) for item in value]
    if isinstance(value, dict):
        return {key: typed(item, None) for key, item in value.items()}
    if not isinstance(value, str) or isinstance(default, str):
        return value
    number = _whole(value, strict=not isinstance(default, float))
    if re.fullmatch(r"-?[0-9]+(,[0-9]+)+([eE][+-]?[0-9]+)?", value):
        raise ValueError(ambiguous(value))
    for kind in (bool,) if isinstance(default, bool) else (int, float, bool):
        with suppress(ValueError):
            return TypeAdapter(kind).validate_python(number)
    return value


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _distinct(values: tuple[T, ...]) -> tuple[T, ...]:
    for index, value in enumerate(values):
        if value in values[:index]:
            raise ValueError(f"{value} is given twice")
    return values


def _whole(value: Any, strict: bool = True) -> Any:
    """Let a whole number be written as `1e5` or `1e+05`, and never read `10.000` as ten."""
    if isinstance(value, dict):
        return {key: _whole(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole(item) for item in value]
    if isinstance(value, str):
        if strict and re.fullmatch(r"[+-]?[1-9][0-9]{0,2}(\.[0-9]{3})+", value):
            raise ValueError(ambiguous(value))
        if re.fullmatch(r"(\d+\.?\d*|\.\d+)[eE]\+?0*\d", value) and float(value).is_integer():
            return int(float(value))
    return value


def _several(value: Any, read: Callable[[Any], tuple[T, ...]]) -> tuple[T, ...]:
    if not isinstance(value, Doubtful):
        return read(listed(value))
    try:
        values = read(value)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ").lower()
        raise ValueError(f"{problem}; {ambiguous(value.number)}") from None
    if isinstance(values[0], float):
        message = f"{value.where} is read as {list(values)}; {ambiguous(value.number)}"
        warnings.warn(message, stacklevel=1)
    return values


def _weights(text: str | None) -> str | None:
    return None if str(text).lower() in _NO else text


def _kinds(annotation: Any) -> list[Any]:
    return [annotation, *(kind for part in get_args(annotation) for kind in _kinds(part))]


Seeds = Annotated[tuple[int, ...], BeforeValidator(parse_seeds)]
Several = Annotated[
    tuple[T, ...],
    Field(min_length=1, max_length=100),
    AfterValidator(_distinct),
    WrapValidator(_several),
]
Model = Annotated[str, AfterValidator(lambda text: register.model.find(model_name(text)).name)]
Measure = Annotated[str, AfterValidator(lambda text: register.measure.find(text).name)]
Optimiser = Annotated[str, AfterValidator(lambda text: register.optimiser.find(text).name)]
Criterion = Annotated[str, AfterValidator(lambda text: register.criterion.find(text).name)]
Count = Annotated[int, Field(ge=1, le=10_000_000)]
BatchSize = Annotated[Count, Field(ge=2)]  # batch norm needs two
Width = Annotated[int, Field(ge=1, le=4096)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Weights = Annotated[str | None, AfterValidator(_weights)]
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
                raise KeyedError(cls._unknown(key), key)
        return given

    @classmethod
    def _unknown(cls, key: str) -> str:
        for name, field in () if spelt_out(key, cls.model_fields) else cls.model_fields.items():
            for meant in spelt_out(key, getattr(field.annotation, "model_fields", ())):
                return f"unknown key {key!r} here; did you mean {meant!r}, under {name!r}?"
        return unknown("key", key, cls.model_fields)

    @field_validator("*", mode="before")
    @classmethod
    def _numbers(cls, value: Any, info: ValidationInfo) -> Any:
        """Here, and not in `Count`, so that a plugin's plain `int` is read alike."""
        kinds = _kinds(cls.model_fields[str(info.field_name)].annotation)
        if NoneType in kinds and (int in kinds or float in kinds) and str(value).lower() in _NO:
            return None
        return _whole(value) if int in kinds and float not in kinds else value


class Experiment(Section):
    """The base of a notebook's settings."""

    seeds: Seeds | None = None  # None: the main table's
