"""The types that a profile's keys are made of, and how their text is read."""

import re
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from flatsharp import register
from flatsharp.study.seeds import parse_seeds

T = TypeVar("T")


def ambiguous(number: str) -> str:
    """Ask what the point or comma in a number means."""
    if "," not in number:
        return f"is {number} written with a thousands point? Write a whole number without a point"
    return (
        f"is {number} written with a decimal comma or a thousands comma? Write a number as 0.05 "
        "or 10000, and a list as [0, 5]"
    )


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
    return yaml.SafeLoader.bool_values.get(value.lower(), value)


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
AtLeastTwo = Annotated[AtLeastOne, Field(ge=2)]  # as batch norm and a variance need
Width = Annotated[AtLeastOne, Field(le=4096)]
AboveZero = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Weights = Annotated[str, AfterValidator(_weights)]
Word = Annotated[str, Field(pattern=r"^[\w.,:@+=/&|-]+$")]  # safe in a line of a job script
_BY_NAME = {  # the sections' settings that are narrower than the type of their default
    "models": Model,
    "widths": Width,
    "factors": Annotated[float, Field(gt=0, lt=1)],
    "pgd_radii": Annotated[AtLeastOne, Field(le=255)],
    **dict.fromkeys(("shares", "fitted"), Share),
    **dict.fromkeys(("batch_sizes", "points", "draws"), AtLeastTwo),
}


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
