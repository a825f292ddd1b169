"""The wording and the checks that all errors share, and how errors and warnings are shown."""

import math
import re
import sys
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

# Other tools' words, to which neither initials nor likeness lead.
_SYNONYMS = {
    "learning_rate": r"(base_?|init(ial)?_|max_)lr|eta|step_?size",
    "weight_decay": r"l2(_reg)?",
    "rho": r"radius|sam_rho",
    "radii": r"rhos?|radius",
    "criterion": r"loss(_fn)?",
    "schedule": r"lr_sched.*",
    "precision": r"amp|dtype",
    "folder": r"(data_)?(path|root|dir)",
    "minutes": r"(wall_?)?time",
    "partition": r"queue",
}


def spelt_out(given: object, choices: Iterable[str]) -> list[str]:
    """The choices that `given` is, or is a usual name for, such as `lr`, `lrs` and `WD`."""

    def usual(name: str) -> str:
        initials = "".join(word[:1] for word in name.split("_")) if "_" in name else name
        return f"{re.escape(name)}|{re.escape(initials)}s?|{_SYNONYMS.get(name, '(?!)')}"

    return [name for name in choices if re.fullmatch(usual(name), str(given), re.IGNORECASE)]


class LeftOut(ValueError):
    """A notebook does not apply to this profile. The command says why, and goes on."""

    def _render_traceback_(self) -> list[str]:
        return [f"This section is left out: {self}"]


class DataWarning(UserWarning):
    """Something looks wrong in a user's data."""


def show_data_warnings_once() -> None:
    """From now on, each is one plain line, however often the data is read."""
    usual, seen = getattr(warnings.showwarning, "usual", warnings.showwarning), set()

    def show(message: Any, category: type[Warning], *where: Any, **more: Any) -> None:
        if category is not DataWarning:
            usual(message, category, *where, **more)
        elif str(message) not in seen:
            seen.add(str(message))
            print(f"flatsharp: warning: {message}", file=sys.stderr)

    vars(show)["usual"], warnings.showwarning = usual, show
    warnings.filterwarnings("always", category=DataWarning, append=True)


def in_one_line(error: BaseException, line: str) -> BaseException:
    """`error`, which a notebook will show as `line` in place of a traceback."""
    vars(error)["_render_traceback_"] = lambda: [line]
    return error


def unknown(kind: str, given: object, choices: Iterable[str]) -> str:
    """Say that `given` is no known `kind`, with the nearest valid choice.

    >>> unknown("model", "resnt18", ["resnet18", "vit"])
    "unknown model 'resnt18'; did you mean 'resnet18'? Choices: resnet18, vit"
    """
    names = list(choices)
    nearest = spelt_out(given, names) or get_close_matches(str(given).lower(), names, 1, 0.4)
    hint = f"; did you mean {nearest[0]!r}?" if nearest else "."
    return f"unknown {kind} {given!r}{hint} Choices: {', '.join(names)}"


def one_of(name: str, value: Any, choices: Iterable[str]) -> Any:
    """`value`, if it is among `choices`."""
    if value not in list(choices):
        raise ValueError(unknown(name, value, choices))
    return value


def whole_number(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """`value` as an int, if it is a whole number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not least <= int(value) <= most:
        bound = f"least {least}" if int(value) < least else f"most {most}"
        raise ValueError(f"{name} must be at {bound}, not {value}")
    return int(value)


def positive_number(name: str, value: Any, *, or_zero: bool = False) -> float:
    """`value` as a float, if it is finite and positive."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not (0 < number < math.inf or (or_zero and number == 0)):
        bound = "at least" if or_zero else "above"
        raise ValueError(f"{name} must be finite and {bound} 0, not {value}")
    return number
