"""Numbers and a user's text, as a reader should see them: in LaTeX, and in a spreadsheet."""

import math
import re
from pathlib import Path

import pandas as pd

MISSING = "–"

_LATEX = {
    **{character: "\\" + character for character in "_%&#${}"},
    **{character: "{" + character + "}" for character in "[]*"},  # or `\\` would read them
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "–": "--",
    "—": "---",
    "’": "'",
    "−": "$-$",
    "×": r"$\times$",
    "±": r"$\pm$",
    "ρ": r"$\rho$",
    "σ": r"$\sigma$",
    "α": r"$\alpha$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
}
_FORMULA_START = r"(?='*[=+\-@\t\r])"
# pandas reads floats exactly by default from 3.1, and deprecates asking for it.
_PANDAS = tuple(map(int, pd.__version__.split(".")[:2]))
_EXACT_FLOATS = {} if _PANDAS >= (3, 1) else {"float_precision": "round_trip"}
_TEXT_COLUMNS = ("run_id", "dataset", "group")


def latex(text: object) -> str:
    """`text` as LaTeX that prints it. What pdflatex has no letter for prints as its code point."""

    def one(character: str) -> str:
        if character in _LATEX:
            return _LATEX[character]
        if character.isspace():
            return " "
        known = " " < character <= "~" or "À" <= character <= "ÿ"
        return character if known else f"(U+{ord(character):04X})"

    return "".join(map(one, re.sub(r"-(?=-)", "-\0", str(text)))).replace("(U+0000)", "{}")


def number(value: float, digits: int = 3) -> str:
    """`value` to so many significant digits, however small it is."""
    if not math.isfinite(value):
        return MISSING
    if value == 0:
        return "0"
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    if -3 <= int(exponent) < 5:
        return f"{value:.{max(0, digits - 1 - int(exponent))}f}".replace("-", "−")
    return f"{mantissa}e{int(exponent)}".replace("-", "−")


def mean_and_error(mean: float, error: float) -> str:
    """`mean (error)`; the error has the mean's decimals unless that would round it away."""
    shown = number(mean, 5 if 0.9995 <= mean < 1 - 1e-9 else 3)  # an accuracy of 1 must mean 1
    if shown == MISSING or not math.isfinite(error):
        return shown
    decimals = len(shown.partition(".")[2])
    if "e" in shown and error >= 100:
        return f"{shown} ({error:.0e})".replace("e+0", "e").replace("e+", "e")
    if "e" in shown or round(error, decimals) == 0:
        return f"{shown} ({number(error, 1)})"
    return f"{shown} ({error:.{decimals}f})"


def to_csv(frame: pd.DataFrame) -> bytes:
    """CSV in which a text that a spreadsheet would run as a formula is led by an apostrophe."""

    def guard(value: object) -> object:
        return re.sub(f"^{_FORMULA_START}", "'", value) if isinstance(value, str) else value

    return frame.map(guard).rename(columns=guard).to_csv(index=False, lineterminator="\n").encode()


def read_csv(path: Path) -> pd.DataFrame:
    """Read back exactly what `to_csv` wrote."""

    def unguard(value: object) -> object:
        return re.sub(f"^'{_FORMULA_START}", "", value) if isinstance(value, str) else value

    return pd.read_csv(
        path,
        dtype=dict.fromkeys(_TEXT_COLUMNS, str),
        keep_default_na=False,
        na_values=[""],
        **_EXACT_FLOATS,
    ).map(unguard)
