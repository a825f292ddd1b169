"""How conditions, measures, models and data sets are named and coloured for a reader."""

import re

import pandas as pd

from flatsharp import register
from flatsharp.locations import CONDITIONS, WORDS

SHARPNESS: list[str] = WORDS["sharpness"]
RELIABILITY: dict[str, int] = WORDS["reliability"]
# `open_section` adds the profile's own conditions to these two.
LABELS = WORDS["labels"] | {name: each["label"] for name, each in CONDITIONS.items()}
CONDITION_STYLES = {name: (each["colour"], each["marker"]) for name, each in CONDITIONS.items()}


def label(name: object) -> str:
    """The reader's name for one of our identifiers, such as a column."""
    text = str(name)
    for pattern, words in WORDS["patterns"].items():
        if match := re.fullmatch(pattern, text):
            return match.expand(words)
    return _declared(text) or text[:1].upper() + text[1:].replace("_", " ")


def value_label(value: object) -> str:
    """The reader's name for a cell's value. A user's own names stay as they are."""
    return label(value) if str(value) in register.measure else _declared(str(value)) or str(value)


def _declared(name: str) -> str | None:
    labels = (table[name].label for table in register.TABLES if name in table)
    return LABELS.get(name) or next(filter(None, labels), None)


def unit_of(column: str) -> str | None:
    """ "ratio" or "difference", as declared by the measure that the column is named after."""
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
