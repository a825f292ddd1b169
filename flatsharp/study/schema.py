"""The types that a profile's keys are made of, and how their text is read."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from flatsharp import register
from flatsharp.errors import spelt_out, unknown
from flatsharp.study.seeds import ambiguous, parse_seeds

T = TypeVar("T")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def model_name(text: str) -> str:
    """The model that people mean by `ResNet-18` or `VGG19-BN`; other text comes back as it is."""
    name = re.sub(r"[\s_-]", "", text.lower()).removesuffix("bn")
    return name if name in register.model and not register.model[name].file else text


def typed(value: Any, default: Any = None) -> Any:
    """Text, at any depth, as the number or the truth that it spells."""
    if isinstance(value, list):
        like = default[0] if default and isinstance(default, list | tuple) else None
        return tuple(typed(item, like) for item in value)
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if not isinstance(value, str) or isinstance(default, str):
        return value
    if re.fullmatch(r"-?[0-9]+(,[0-9]+)+([eE][+-]?[0-9]+)?", value):
        raise ValueError(ambiguous(value))
    number = value if isinstance(default, float) else _whole(value)
    for kind in (int, float):
        with suppress(ValueError):
            return TypeAdapter(kind).validate_python(number)
    return _TRUTHS.get(value.lower(), value)


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _distinct(values: tuple[T, ...]) -> tuple[T, ...]:
    for index, value in enumerate(values):
        if value in values[:index]:
            raise ValueError(f"{value} is given twice")
    return values


def _whole(value: Any) -> Any:
    """Let a whole number be written as `1e5` or `1e+05`, and never read `10.000` as ten."""
    if re.fullmatch(r"[+-]?[1-9][0-9]{0,2}(\.[0-9]{3})+", str(value)):
        raise ValueError(ambiguous(value))
    return float(value) if re.fullmatch(r"(\d+|\d*\.\d*)[eE]\+?0*\d", str(value)) else value


def _weights(text: str) -> str | None:
    return None if text.lower() in ("no", "none", "false", "off") else text


Seeds = Annotated[tuple[int, ...], BeforeValidator(parse_seeds)]
Distinct = Annotated[
    tuple[T, ...], Field(max_length=100), AfterValidator(_distinct), BeforeValidator(listed)
]
Several = Annotated[Distinct[T], Field(min_length=1)]
Model = Annotated[str, AfterValidator(lambda text: register.model.find(model_name(text)).name)]
Measure = Annotated[str, AfterValidator(lambda text: register.measure.find(text).name)]
Optimiser = Annotated[str, AfterValidator(lambda text: register.optimiser.find(text).name)]
Criterion = Annotated[str, AfterValidator(lambda text: register.criterion.find(text).name)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
AtLeastOne = Annotated[int, Field(ge=1, le=10_000_000), BeforeValidator(_whole)]
BatchSize = Annotated[AtLeastOne, Field(ge=2)]  # batch norm needs two
Width = Annotated[AtLeastOne, Field(le=4096)]
AboveZero = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]
Weights = Annotated[str, AfterValidator(_weights)]
Word = Annotated[str, Field(pattern=r"^[\w.,:@+=/&|-]+$")]  # safe in a line of a job script
_BY_NAME = {"models": Model, "batch_sizes": BatchSize, "widths": Width}
_BY_NAME |= {"shares": Share, "fitted": Share}


def type_of(key: str, default: Any) -> Any:
    """The type of a section's setting. It may be 0, or empty, only where its default is."""
    if default == []:
        return Distinct[str]
    if default is None:
        return AtLeastOne | None
    values = default if isinstance(default, list) else [default]
    numbers = (
        {int: Whole, float: NotNegative} if 0 in values else {int: AtLeastOne, float: AboveZero}
    )
    kind = _BY_NAME.get(key) or numbers.get(type(values[0]), type(values[0]))
    return Several[kind] if isinstance(default, list) else kind  # type: ignore[valid-type]


class Experiment(SimpleNamespace):
    """A section's settings."""

    seeds: tuple[int, ...] | None  # None: the main table's


class Keys(BaseModel):
    """A part of a profile whose keys are known."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if isinstance(given, dict) and not cls.model_config.get("extra"):
            cls.refuse_others(given, list(cls.model_fields))
        return given

    @classmethod
    def refuse_others(cls, given: Iterable[str], valid: list[str]) -> None:
        """Name the first key that is not `valid`, and the nearest that is, here or a level down."""
        for key in (key for key in given if key not in valid):
            for name, field in () if spelt_out(key, valid) else cls.model_fields.items():
                for meant in spelt_out(key, getattr(field.annotation, "model_fields", ())):
                    hint = f"did you mean {meant!r}, under {name!r}?"
                    raise KeyedError(f"unknown key {key!r} here; {hint}", key)
            raise KeyedError(unknown("key", key, valid), key)


class KeyedError(ValueError):
    """A fault, and the keys under which it lies."""

    def __init__(self, message: str, *keys: str) -> None:
        super().__init__(message)
        self.keys = keys


@contextmanager
def under(*keys: str) -> Iterator[None]:
    """Put a fault in a line, and under these keys."""
    try:
        yield
    except ValidationError as faults:
        fault: Any = faults.errors()[0]
        inner = [key for key in fault["loc"] if isinstance(key, str) and key != "[key]"]
        inner += getattr(fault.get("ctx", {}).get("error"), "keys", ())
        raise KeyedError(_in_words(fault), *keys, *inner) from None
    except (ValueError, TypeError) as error:
        raise KeyedError(str(error), *keys, *getattr(error, "keys", ())) from None


def _in_words(fault: Any) -> str:
    kind, given = fault["type"], fault["input"]
    if kind == "value_error":
        return str(fault["ctx"]["error"])
    if kind == "literal_error":
        return unknown("value", given, fault["ctx"]["expected"].split("'")[1::2])
    if kind.endswith("_parsing") and re.search(r"[0-9],[0-9]", str(given)):
        return ambiguous(given)
    if kind == "missing":
        return "this key is required"
    if kind in ("model_type", "dict_type"):
        return f"expected `key: value` lines here, not {given!r}"
    if kind == "string_pattern_mismatch":
        return f"{given!r} must be one word, of the form {fault['ctx']['pattern']}"
    return f"{fault['msg'].lower()}, not {given!r}"
