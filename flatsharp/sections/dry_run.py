"""`--dry-run`: what would be trained, what the store has, and the time and disk to expect."""

import math
from collections.abc import Mapping, Sequence

import pandas as pd
import torch

from flatsharp._compute.devices import gpus, in_words, usable_cores
from flatsharp._compute.estimate import estimate, step_seconds
from flatsharp._compute.jobs import Job, missing_jobs
from flatsharp._compute.packing import pack
from flatsharp._compute.store import Store
from flatsharp.data._readers.lookup import find_dataset
from flatsharp.data.catalogue import PUBLISHED
from flatsharp.study.profile import Slurm
from flatsharp.training.tasks import DataSpec, Images, load_task

SLOWER = 1.2  # a smaller ratio of two timings may be noise


def print_plan(
    plans: Mapping[str, Sequence[Job]],
    store: Store,
    workers: int | None,
    slurm: Slurm | None = None,
) -> None:
    """Downloads and writes nothing. Runs whose data is not at hand are listed, but not timed."""
    needed = [job for jobs in plans.values() for job in jobs]
    problems = {data: why for data in {job.spec.data for job in needed} if (why := _problem(data))}
    at_hand = [job for job in needed if job.spec.data not in problems]
    missing = missing_jobs(at_hand, store)
    cards = [] if slurm or not missing else gpus(use=True)  # a login node's are not the tasks'
    device = torch.device("cuda" if cards else "cpu")
    costs = {job.spec: estimate(job, store, device) for job in missing}
    lacking = {spec for job in missing for spec in job.specs}
    rows, seen = [], set()
    for notebook, jobs in plans.items():
        for spec in dict.fromkeys(job.spec for job in jobs):
            known, new = spec.data not in problems, spec not in seen
            stored = known and (spec not in lacking or store.entry(spec.run_id).has_weights())
            seen.add(spec)
            cost = costs.get(spec) if new else None
            rows.append(
                {
                    "notebook": notebook,
                    "data": spec.data.name,
                    "model": spec.model,
                    "runs": 1,
                    "stored": stored,
                    "listed above": not stored and not new,
                    "to train": not stored and new,
                    "minutes": cost.seconds / 60 if cost else 0.0 if known else math.nan,
                }
            )
    if rows:
        table = (
            pd.DataFrame(rows).groupby(["notebook", "data", "model"], sort=False).sum(min_count=1)
        )
        print(table.round(1).reset_index().to_string(index=False, na_rep="?"))
    to_train = sum(bool(row["to train"]) for row in rows)
    workers = workers or len(cards) or usable_cores()
    seconds = [cost.seconds for cost in costs.values()]
    minutes = max([sum(seconds) / workers, *seconds]) / 60
    duration = f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:,.1f} hours"
    megabytes = sum(cost.bytes for cost in costs.values()) / 1e6
    print(
        f"\n{len(seen)} runs: {len(seen) - to_train} in the store, {to_train} to train; "
        f"{len(lacking) + sum(spec.data in problems for spec in seen)} to measure.\n"
        f"Roughly {duration} on {workers} workers of this machine ({in_words(cards)}), "
        f"and {megabytes:,.0f} MB more in {store.root}."
    )
    if slurm:
        packs = pack(missing, store, slurm)
        print(f"On Slurm: {len(packs)} task(s), {sum(each.gpu for each in packs)} with a GPU.")
    halved = [s for s in costs if s.precision == "bfloat16"]
    for (data, model), spec in {(s.data.name, s.model): s for s in halved}.items():
        if (
            ratio := step_seconds(spec, device)
            / step_seconds(spec.replace(precision="float32"), device)
        ) > SLOWER:
            print(
                f"bfloat16 is slower here: a step of {model} on {data} takes {ratio:.1f} times as "
                "long as with `precision: float32`."
            )
    if problems:
        raise ValueError(
            "the estimate leaves out some data. " + " ".join(sorted(problems.values()))
        )


def _problem(data: DataSpec) -> str | None:
    downloadable = isinstance(data, Images) and data.name in PUBLISHED and data.folder is None
    if downloadable and not find_dataset(data.name):
        return f"{data.name} is not on disk: run `flatsharp fetch {data.name}`."
    try:
        load_task(data)
    except ValueError as error:
        return str(error)
    return None
