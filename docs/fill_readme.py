"""Rewrite the README's main table and verdicts from `paper/laptop/`: `make readme`."""

import re
from pathlib import Path

import pandas as pd

from flatsharp.report import RELIABILITY, SHARPNESS, describe, label, summarise
from flatsharp.report.saved import saved_cells, saved_runs
from flatsharp.report.text import read_csv

PROJECT = Path(__file__).parents[1]
BLOCK = re.compile(r"(?<=<!-- make readme -->\n).*?(?=<!-- end -->)", re.DOTALL)


def markdown(frame: pd.DataFrame) -> str:
    rows = [list(map(label, frame.columns)), ["---"] * frame.shape[1], *frame.to_numpy()]
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)


def main_table(folder: Path) -> str:
    runs = saved_runs(folder, "training")
    runs = runs[(runs.dataset == runs.dataset[0]) & (runs.model == runs.model[0])]
    marks = saved_cells(folder, without="findings").query("claim in ('C3', 'C4')")
    table = summarise(runs, "condition", ["loss", *RELIABILITY, *SHARPNESS], marks)
    return f"{describe(runs)}. {table.legend}\n\n{markdown(table.shown)}"


def verdicts(folder: Path) -> str:
    claims = read_csv(folder / "claims.csv")
    decided = claims[claims.cells > 0]
    text = markdown(decided[["id", "claim", "verdict", "for", "against", "cells"]])
    if len(waiting := claims.id[claims.cells == 0]):
        text += f"\nNot run: {', '.join(waiting)}.\n"
    return text


def filled(readme: str, folder: Path) -> str:
    return BLOCK.sub(lambda _: f"{main_table(folder)}\n{verdicts(folder)}", readme)


if __name__ == "__main__":
    path = PROJECT / "README.md"
    path.write_text(filled(path.read_text("utf-8"), PROJECT / "paper" / "laptop"), "utf-8")
