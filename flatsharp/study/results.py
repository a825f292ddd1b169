"""Stored runs as a tidy DataFrame."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from flatsharp._compute.probe import Probe
from flatsharp._compute.store import Store
from flatsharp.training import Images, Registered, RunSpec
from flatsharp.training.identity import facts
from flatsharp.training.trainer import batch_sizes

_SETTINGS = ["run_id", "dataset", "condition", "batches", "outcome", *RunSpec.__dataclass_fields__]
_OUTCOME = ["train_examples", "test_examples", "chance", "batches", "outcome", "epochs_trained"]


def results_frame(
    specs: Sequence[RunSpec],
    probes: Sequence[Probe],
    store: Store | None,
    shipped: Collection[str] = (),
) -> pd.DataFrame:
    """One row for each spec: its settings, its outcome and a column for each probe.

    A measure that was not taken or not finite is NaN, and its row stays. `<column>_stderr`,
    `_converged`, `_detail` and `_left_out` appear for the measures that have them, and
    `curve_detail` holds the learning curve. `<column>_unit` appears where a column does not name
    its measure. The runs whose ids are in `shipped` are read from the shipped records. With no
    store, the rows hold only their settings.
    """
    rows = [
        _settings(spec) | (_stored(spec, probes, store, shipped) if store else {}) for spec in specs
    ]
    frame = pd.DataFrame(rows, columns=None if rows else _SETTINGS)
    columns = [probe.column for probe in probes]
    frame = frame.reindex(columns=list(dict.fromkeys([*frame.columns, *_OUTCOME, *columns])))
    frame = frame.astype(dict.fromkeys([*columns, "stop_at_loss"], float))
    frame["shipped"] = frame.run_id.isin(shipped)
    for probe in probes:
        if probe.part.unit and probe.measure not in probe.column:
            frame[f"{probe.column}_unit"] = probe.part.unit
    if {"train_accuracy", "test_accuracy"} <= set(columns):
        frame["generalisation_gap"] = 100 * (frame.train_accuracy - frame.test_accuracy)
    if "relative_flatness" in columns:
        frame["relative_flatness_summed"] = frame.relative_flatness * frame.batches
    if "predictions" in columns:
        frame["disagreement"] = disagreement(specs, [row.get("predictions_detail") for row in rows])
    valueless = {probe.measure for probe in probes if probe.part.unit is None}
    return frame.drop(columns=valueless, errors="ignore")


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


def _settings(spec: RunSpec) -> dict[str, Any]:
    data = {} if isinstance(spec.data, Images | Registered) else dict(vars(spec.data))
    row: dict[str, Any] = {"run_id": None, "dataset": spec.data.name, "model": spec.model}
    row |= {"condition": spec.condition, "seed": spec.seed}
    row |= {
        key: value for key, value in vars(spec).items() if key not in ("data", "name", "named_for")
    }
    row |= {key: value for key, value in data.items() if key not in ("name", "points")}
    options = ", ".join(f"{key}={value}" for key, value in spec.criterion_options)
    return row | {"pretrained": spec.pretrained is not None, "criterion_options": options}


def _stored(
    spec: RunSpec, probes: Sequence[Probe], store: Store, shipped: Collection[str]
) -> dict[str, Any]:
    run_id, data = spec.run_id, facts(spec.data)
    entry = (store.shipped if store.shipped and run_id in shipped else store).entry(run_id)
    record = entry.record()
    if record is None:
        raise ValueError(f"{store.entry(run_id).folder} has left the store while in use; run again")
    examples = data.examples["train"]
    row: dict[str, Any] = {
        "run_id": run_id,
        "train_examples": examples,
        "test_examples": data.examples["test"],
        "chance": data.chance + spec.label_noise * (1 / data.outputs - data.chance),
        "batches": len(batch_sizes(examples, spec.batch_size)),
        "outcome": record["outcome"],
        "epochs_trained": record["epochs"],
        "curve_detail": record.get("curve"),
    }
    for probe in probes:
        result = {"left_out": probe.left_out(spec.data)}
        if not (probe.skip or result["left_out"]):
            result = entry.result(spec, probe) or {}
        row[probe.column] = np.nan if result.get("value") is None else result["value"]
        for extra in ("stderr", "converged", "detail", "left_out"):
            if result.get(extra) is not None:
                row[f"{probe.column}_{extra}"] = result[extra]
        if probe.measure == "loss" and result.get("reason") == "not finite":
            row["outcome"] = "diverged"
    return row
