"""Stored runs as a tidy DataFrame."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from flatsharp._compute.store import Store
from flatsharp.study.probes import Probe
from flatsharp.training import Images, RunSpec, load_task
from flatsharp.training.loop import batch_sizes

_SETTINGS = ["run_id", "dataset", "condition", "batches", "outcome", *RunSpec.__dataclass_fields__]


def results_frame(specs: Sequence[RunSpec], probes: Sequence[Probe], store: Store) -> pd.DataFrame:
    """One row for each spec: its settings, its outcome and a column for each probe.

    A measure that was not taken or not finite is NaN, and its row stays. `<column>_stderr`,
    `<column>_converged` and `<column>_detail` appear for the measures that have them.
    """
    rows = [_row(spec, probes, store) for spec in specs]
    frame = pd.DataFrame(rows, columns=None if rows else _SETTINGS)
    columns = [probe.column for probe in probes]
    frame = frame.reindex(columns=list(dict.fromkeys([*frame.columns, *columns])))
    frame = frame.astype(dict.fromkeys([*columns, "stop_at_loss"], float))
    if {"train_accuracy", "test_accuracy"} <= set(columns):
        frame["generalisation_gap"] = 100 * (frame.train_accuracy - frame.test_accuracy)
    if "relative_flatness" in columns:
        frame["relative_flatness_summed"] = frame.relative_flatness * frame.batches
    if "predictions" in columns:
        frame["disagreement"] = disagreement(specs, [row.get("predictions_detail") for row in rows])
    return frame.drop(columns=["predictions", "landscape", "decision_map"], errors="ignore")


def disagreement(specs: Sequence[RunSpec], predictions: Sequence[list[int] | None]) -> list[float]:
    """Each run's share of test examples that another seed predicts otherwise, averaged."""
    groups: dict[RunSpec, dict[int, np.ndarray]] = {}
    for spec, predicted in zip(specs, predictions, strict=True):
        if predicted is not None:
            groups.setdefault(spec.replace(seed=0), {})[spec.seed] = np.array(predicted)

    def one(spec: RunSpec) -> float:
        others = dict(groups.get(spec.replace(seed=0), {}))
        own = others.pop(spec.seed, None)
        if own is None or not others:
            return np.nan
        return float(np.mean([own != other for other in others.values()]))

    return [one(spec) for spec in specs]


def _row(spec: RunSpec, probes: Sequence[Probe], store: Store) -> dict[str, Any]:
    entry, task = store.entry(spec.run_id), load_task(spec.data)
    record = entry.record()
    if record is None:
        raise ValueError(f"{entry.folder} has left the store while in use; run again")
    data = {} if isinstance(spec.data, Images) else dict(vars(spec.data))
    row: dict[str, Any] = {"run_id": spec.run_id, "dataset": spec.data.name, "model": spec.model}
    row |= {"condition": spec.condition, "seed": spec.seed}
    row |= {key: value for key, value in vars(spec).items() if key != "data"}
    row |= {key: value for key, value in data.items() if key not in ("name", "points")}
    examples = len(task.train.targets)
    measured: dict[str, Any] = {
        "pretrained": spec.pretrained is not None,
        "train_examples": examples,
        "test_examples": len(task.test.targets),
        "batches": len(batch_sizes(examples, spec.batch_size)),
        "outcome": record["outcome"],
        "epochs_trained": record["epochs"],
    }
    for probe in probes:
        result = (None if probe.skip else entry.measure(probe.key(spec))) or {}
        measured[probe.column] = np.nan if result.get("value") is None else result["value"]
        for extra in ("stderr", "converged", "detail"):
            if result.get(extra) is not None:
                measured[f"{probe.column}_{extra}"] = result[extra]
        if probe.measure == "loss" and result.get("reason") == "not finite":
            measured["outcome"] = "diverged"
    return row | measured
