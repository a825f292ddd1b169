r"""Fill the manuscript's prose from the notebooks' values. See docs/paper.md.

`\val{name}` is a value. `\found{name}` is the finding of a value that was rows of `judge`.
`\say[conditions]{sentences}` prints only if its conditions hold and all that it names exists.
"""

import math
import re
from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
import pandas as pd

from flatsharp.errors import one_of
from flatsharp.locations import SHIPPED
from flatsharp.report.sentences import FINDINGS, span, tally
from flatsharp.report.text import latex, number

STATES = (*FINDINGS, "true", "false", "none")
_USE = re.compile(r"\\(val|found)\{([^{}]*)\}|\\ref\{(fig|tab):([^{}]*)\}")
_SAY = re.compile(r"\\say(?:\[([^\]]*)\])?\{")
_COMMENT = re.compile(r"(?m)^[ \t]*%.*\n")


class Value(NamedTuple):
    text: str = ""
    found: str = ""
    states: str = "none"  # each row's finding, or "true" or "false"


def as_value(given: object) -> Value:
    """None, NaN, no text and rows without an effect are no value."""
    if isinstance(given, pd.DataFrame):
        text = span(given)
        return Value(text, tally(given), " ".join(given.finding.unique())) if text else Value()
    if isinstance(given, bool | np.bool_):
        return Value("yes" if given else "no", states=str(given).lower())
    if isinstance(given, Integral):
        given = f"{int(given):,}".replace("-", "−")
    elif isinstance(given, Real):
        given = number(float(given)) if math.isfinite(given) else None
    if not isinstance(given, str | None):
        kind = type(given).__name__
        raise TypeError(f"a value is a number, a text, a truth value or rows of judge, not {kind}")
    return Value(given, states="true") if given else Value()


def declared() -> set[str]:
    """The names that the shipped notebooks give to `paper.value`, whether they have run or not."""
    sources = (path.read_text("utf-8") for path in (SHIPPED / "notebooks").glob("*.py"))
    return {name for text in sources for name in re.findall(r'paper\.value\(\s*"([^"]+)"', text)}


def names_in(source: str) -> set[str]:
    source = _COMMENT.sub("", source)
    tested = {name for say in _SAY.finditer(source) for name, _ in _conditions(say[1])}
    return tested | {use[2] for use in _USE.finditer(source) if use[1]}


def fill(
    source: str,
    values: Mapping[str, Value],
    files: Collection[str] = (),
    escape: Callable[[str], str] = latex,
) -> str:
    """`source` with its sentences settled. `files` are the saved ones, as `figures/name.tex`."""
    known = declared() | set(values)
    for name in sorted(names_in(source) - known):
        hint = "".join(f"; did you mean {near!r}?" for near in get_close_matches(name, known, 1))
        raise ValueError(f"the manuscript uses the value {name!r}, which no notebook defines{hint}")

    def use(match: re.Match[str]) -> str:
        if match[1]:
            value = values.get(match[2], Value())
            text = escape(value.text if match[1] == "val" else value.found)
        else:
            folder = {"fig": "figures", "tab": "tables"}[match[3]]
            text = match[0] * (f"{folder}/{match[4]}.tex" in files)
        if not text:
            raise LookupError(match[0])
        return text

    def filled(text: str) -> str:
        done = ""
        while say := _SAY.search(text):
            end = _closing(text, say.end())
            done += _USE.sub(use, text[: say.start()])
            body, text = text[say.end() : end], text[end + 1 :]
            met = (
                set(values.get(name, Value()).states.split()) <= states
                for name, states in _conditions(say[1])
            )
            try:
                said = filled(body) if all(met) else ""
            except LookupError:
                said = ""
            done += said
            if not said and done[-1:] == "\n":  # an empty line would end the paragraph
                text = text.removeprefix("\n")
        return done + _USE.sub(use, text)

    try:
        return filled(_COMMENT.sub("", source))
    except LookupError as error:
        raise ValueError(
            f"the manuscript's {error.args[0]} has no result here: run its notebook, or put its "
            r"sentence in \say{…}"
        ) from None


def _conditions(text: str | None) -> list[tuple[str, set[str]]]:
    """`a, b=holds|absent`: a is true, and each row of b has one of those findings."""
    parts = [part.strip().partition("=") for part in text.split(",")] if text else []
    return [
        (name, {one_of("state", state, STATES) for state in (states or "true").split("|")})
        for name, _, states in parts
    ]


def _closing(text: str, start: int) -> int:
    """Where the brace that opens just before `start` closes."""
    depth = 1
    for match in re.finditer(r"\\.|[{}]", text[start:]):
        if not (depth := depth + {"{": 1, "}": -1}.get(match[0], 0)):
            return start + match.start()
    raise ValueError(rf"a \say in the manuscript is never closed: {text[start : start + 40]}")
