"""How conditions, measures, models and data sets are named and coloured for a reader."""

import re
from typing import Any

import pandas as pd

from flatsharp import register
from flatsharp.locations import CONDITIONS, WORDS

SHARPNESS: list[str] = WORDS["sharpness"]
RELIABILITY: dict[str, int] = WORDS["reliability"]
CLAIMS: dict[str, str] = WORDS["claims"]
# `open_section` adds the profile's own conditions to these two.
LABELS = WORDS["labels"] | {name: each["label"] for name, each in CONDITIONS.items()}
CONDITION_STYLES = {name: (each["colour"], each["marker"]) for name, each in CONDITIONS.items()}


def label(name: object) -> str:
    """The reader's name for one of our identifiers, such as a column."""
    text = str(name)
    for pattern, words in WORDS["patterns"].items():
        if match := re.fullmatch(pattern, text):
            return match.expand(words)
    return declared_labels().get(text) or text[:1].upper() + text[1:].replace("_", " ")


def value_label(value: object) -> str:
    """The reader's name for a cell's value. A user's own names stay as they are."""
    text = str(value)
    ours = text in register.measure or any(re.fullmatch(each, text) for each in WORDS["patterns"])
    return label(text) if ours else declared_labels().get(text, text)


def style(condition: object) -> dict[str, Any]:
    """A condition's colour, marker and label, as arguments of matplotlib's `plot`."""
    colour, marker = CONDITION_STYLES.get(str(condition), ("#777777", "X"))
    return {"color": colour, "marker": marker, "label": label(condition)}


def declared_labels() -> dict[str, str]:
    """The label of each column, condition and part that has one."""
    parts = (part for table in register.TABLES for part in table.values() if part.label)
    return {part.name: str(part.label) for part in parts} | LABELS


def unit_of(column: str, runs: pd.DataFrame | None = None) -> str | None:
    """Whether a column's measure is compared by "ratio" or by "difference"."""
    if runs is not None and f"{column}_unit" in runs:
        return runs[f"{column}_unit"].dropna().iloc[0]
    named = [name for name in register.measure if f"_{name}_" in f"_{column}_"]
    derived = "difference" if column in ("generalisation_gap", "disagreement") else "ratio"
    return register.measure[max(named, key=len)].unit if named else derived


def describe(runs: pd.DataFrame) -> str:
    """The network, the data, and those of the training settings that all `runs` share."""
    stopped = "stop_at_loss" in runs and runs.stop_at_loss.notna().all()
    phrases = {
        "width": "width {}",
        "train_examples": "{:,} training and",
        "test_examples": "{:,} test examples",
        "epochs": "up to {:,} epochs" if stopped else "{:,} epochs",
        "batch_size": "batch {}",
        "learning_rate": "rate {:g}",
    }
    first = runs.iloc[0]
    shared = [text.format(first[key]) for key, text in phrases.items() if runs[key].nunique() == 1]
    shared.append("pretrained" if first.pretrained else "from scratch")
    settings = ", ".join(shared).replace(" and,", " and")
    return f"{value_label(first.model)} on {value_label(first.dataset)} ({settings})"
