r"""Fill a LaTeX template with the saved numbers. A missing one, or a false sentence, is an error.

`\VAR{…}` prints an expression and `\BLOCK{…}` is a statement, both Jinja's. docs/architecture.md
lists the functions and filters.
"""

import math
from collections.abc import Callable
from functools import cache
from pathlib import PurePosixPath
from typing import Any

import jinja2
import pandas as pd

from flatsharp.locations import SHIPPED, WORDS
from flatsharp.report.folder import Folder
from flatsharp.report.names import label
from flatsharp.report.text import latex, number, read_csv
from flatsharp.report.words import with_interval


def fill(name: str, folder: Folder) -> str:
    """The template of that name in `paper/`, with the folder's numbers."""
    read = cache(lambda table: read_csv(folder.path / f"{table}.csv"))

    def rows(table: str, **keys: Any) -> pd.DataFrame:
        """The rows of a saved CSV file that have these values, or one of a list of them."""
        found = read(table)
        for key, value in keys.items():
            found = found[found[key].isin(value if isinstance(value, list) else [value])]
        if found.empty:
            raise ValueError(f"{name} needs a row of {table}.csv with {keys}, and there is none")
        return found

    def row(table: str, **keys: Any) -> pd.Series:
        if len(found := rows(table, **keys)) > 1:
            raise ValueError(f"{name} needs one row of {table}.csv with {keys}, not {len(found)}")
        return found.iloc[0]

    def check(*conditions: object, caller: Callable[[], str]) -> str:
        """The sentence in this block, if the numbers bear it out."""
        if not all(conditions):
            raise ValueError(f"the numbers no longer bear out: “{' '.join(caller().split())}”")
        return caller()

    def known(value: float) -> float:
        if not math.isfinite(value):
            raise ValueError(f"{name} needs a value that {folder.path} lacks")
        return value

    def effect(found: pd.Series, interval: bool = True) -> str:
        """A row of `judge` in words."""
        for column in ["effect", "low_alone", "high_alone"] if interval else ["effect"]:
            known(found[column])
        return with_interval(found, interval)

    def printed(value: object) -> str:
        """Every value is text, but for the path of a saved file."""
        if isinstance(value, PurePosixPath):
            return str(value)
        return latex(known(value) if isinstance(value, float) else value)

    environment = jinja2.Environment(
        *(r"\BLOCK{", "}", r"\VAR{", "}", r"\#{", "}"),
        loader=jinja2.FileSystemLoader(SHIPPED / "paper"),
        undefined=jinja2.StrictUndefined,
        finalize=printed,
    )
    environment.filters |= {
        "number": lambda value, digits=3: number(known(value), digits),
        "fixed": lambda value, decimals=0: f"{known(value):z,.{decimals}f}".replace("-", "−"),
        "effect": effect,
        "label": label,
        "file": PurePosixPath,
    }
    values = {"rows": rows, "row": row, "check": check, "folder": folder, "claims": WORDS["claims"]}
    try:
        return environment.get_template(name).render(values)
    except (jinja2.TemplateError, KeyError) as error:
        raise ValueError(f"{name} needs a value that {folder.path} lacks: {error}") from error
