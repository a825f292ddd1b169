"""`--dry-run`: what would be trained, what the store has, and the time and disk to expect."""

from collections.abc import Mapping, Sequence

import pandas as pd

from flatsharp.study.estimate import estimate
from flatsharp.study.jobs import Job, merge, missing_jobs
from flatsharp.study.local import default_workers
from flatsharp.study.store import Store


def print_plan(plans: Mapping[str, Sequence[Job]], store: Store, workers: int | None) -> None:
    needed = [job for jobs in plans.values() for job in jobs]
    costs = {job.spec: estimate(job, store) for job in missing_jobs(needed, store)}
    rows, seen = [], set()
    for notebook, jobs in plans.items():
        for spec in (job.spec for job in merge(jobs)):
            stored, new = store.entry(spec.run_id).record() is not None, spec not in seen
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
                    "minutes": cost.seconds / 60 if cost else 0.0,
                }
            )
    if rows:
        table = pd.DataFrame(rows).groupby(["notebook", "data", "model"], sort=False).sum()
        print(table.round(1).reset_index().to_string(index=False))
    to_train = sum(bool(row["to train"]) for row in rows)
    workers = workers or default_workers()
    seconds = [cost.seconds for cost in costs.values()]
    minutes = max([sum(seconds) / workers, *seconds]) / 60
    duration = f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:,.1f} hours"
    megabytes = sum(cost.bytes for cost in costs.values()) / 1e6
    print(
        f"\n{len(seen)} runs: {len(seen) - to_train} in the store, {to_train} to train; "
        f"{len(costs)} to measure.\nRoughly {duration} on {workers} workers of this machine, "
        f"and {megabytes:,.0f} MB more in {store.root}."
    )
