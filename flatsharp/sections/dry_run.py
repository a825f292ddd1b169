"""`--dry-run`: what would be trained, what is at hand, and the time and disk to expect."""

from collections.abc import Mapping, Sequence

import pandas as pd
import torch

from flatsharp._compute.devices import gpus
from flatsharp._compute.estimate import announce, estimate
from flatsharp._compute.jobs import Job, missing_jobs
from flatsharp._compute.packing import pack
from flatsharp._compute.store import Store
from flatsharp._compute.worker import configure_torch
from flatsharp.study.profile import Slurm


def print_plan(
    plans: Mapping[str, Sequence[Job]],
    store: Store,
    workers: int | None,
    slurm: Slurm | None = None,
) -> None:
    """Downloads and writes nothing."""
    missing = missing_jobs((job for jobs in plans.values() for job in jobs), store)
    cards = [] if slurm or not missing else gpus(use=True)  # a login node's are not the tasks'
    device = torch.device("cuda" if cards else "cpu")
    configure_torch()  # a step is timed as a worker would take it
    costs = {job.spec: estimate(job, store, device) for job in missing}
    lacking = {spec for job in missing for spec in job.specs}
    rows, seen = [], set()
    for notebook, jobs in plans.items():
        for spec in dict.fromkeys(job.spec for job in jobs):
            stored = spec not in lacking or store.entry(spec.run_id).has_weights()
            new = spec not in seen
            seen.add(spec)
            rows.append(
                {
                    "notebook": notebook,
                    "data": spec.data.name,
                    "model": spec.model,
                    "runs": 1,
                    "stored": stored,
                    "listed above": not stored and not new,
                    "to train": not stored and new,
                    "minutes": costs[spec].seconds / 60 if new and spec in costs else 0.0,
                }
            )
    if rows:
        table = pd.DataFrame(rows).groupby(["notebook", "data", "model"], sort=False).sum()
        print(table.round(1).reset_index().to_string(index=False), end="\n\n")
    print(announce(missing, store, workers, device))
    print(f"{sum(cost.bytes for cost in costs.values()) / 1e6:,.0f} MB more in {store.root}.")
    if slurm:
        packs = pack(missing, store, slurm)
        print(f"On Slurm: {len(packs)} task(s), {sum(each.gpu for each in packs)} with a GPU.")
