"""`flatsharp ship`: make a store's finished runs part of the shipped study."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from flatsharp._compute.jobs import LadderJob, merge
from flatsharp._compute.shipped import Shipped
from flatsharp._compute.shipping import copy_records, read_store, select
from flatsharp.locations import RECORDS, SHIPPED
from flatsharp.sections.planning import jobs_of

# Under `train: false`, `laptop` asks only for the runs that are shipped. This asks for them all.
ALL_OF_LAPTOP = {"extends": "laptop", "full_scale": {"train": True}}
FINDING_KEYS = ["claim", "dataset", "model", "condition", "measure"]
MOST_NAMED = 12  # trainings in one list


def ship(store: Path, replace: bool = False) -> None:
    """Add a store's finished trainings to the shipped records, and rebuild `paper/laptop/`.

    Only trainings that `laptop` asks for are taken, each with all its rungs or not at all. Every
    check comes before the first change.

    Args:
        store: A run store, or its `.tar.xz`. Neither needs the weights.
        replace: Whether a training may take the place of a shipped one with the same settings.
    """
    if not (SHIPPED / "pyproject.toml").is_file():
        raise ValueError("ship changes the project's own files; run it in a clone of the project")
    runs = read_store(store.expanduser())
    selection = select(merge(jobs_of(ALL_OF_LAPTOP)), runs, Shipped(RECORDS))

    _announce("Left out as unfinished", selection.unfinished)
    replacing = selection.replacing if replace else []
    if not replace:
        _announce("Left out as shipped already, unless you give --replace", selection.replacing)
    if not selection.new and not replacing:
        raise ValueError(f"{store} has no finished training that laptop asks for and lacks")

    copy_records([*selection.new, *replacing], runs, RECORDS)
    _announce("Added", selection.new)
    _announce("Replaced", replacing)

    lacking = _lacking_trainings()
    if lacking:
        _announce("paper/laptop/ is not rebuilt, since laptop still lacks", lacking)
        return
    _rebuild()


def _announce(heading: str, ladders: Sequence[LadderJob]) -> None:
    if not ladders:
        return
    print(f"{heading}: {len(ladders)} training(s)", flush=True)
    for ladder in ladders[:MOST_NAMED]:
        print(f"  {ladder.spec.describe()}", flush=True)
    if len(ladders) > MOST_NAMED:
        print(f"  and {len(ladders) - MOST_NAMED} more", flush=True)


def _lacking_trainings() -> list[LadderJob]:
    """The trainings that a rebuild would have to do first."""
    shipped = Shipped(RECORDS)
    return [
        ladder
        for ladder in merge(jobs_of("laptop"))
        if not all(shipped.holds(job.spec, job.probes) for job in ladder.runs)
    ]


def _rebuild() -> None:
    """Run every notebook in a new process, which reads the records anew, and compare findings."""
    with tempfile.TemporaryDirectory() as empty_store:
        command = [sys.executable, "-m", "flatsharp", "reproduce", "--profile", "laptop"]
        done = subprocess.run([*command, "--store", empty_store], cwd=SHIPPED, check=False)
    if done.returncode:
        raise ValueError(
            "the runs are shipped, but paper/laptop/ was not rebuilt. Mend what the line above "
            "names, run `make reproduce PROFILE=laptop`, and copy its findings.csv into records/"
        )
    # Replications are compared with the copy among the records.
    findings, copy = RECORDS.parent / "findings.csv", RECORDS / "findings.csv"
    if findings.exists():
        if copy.exists():
            _announce_findings(pd.read_csv(copy), pd.read_csv(findings))
        shutil.copyfile(findings, copy)
    print("Look at paper/laptop/paper.pdf, and commit paper/laptop/.")


def _announce_findings(before: pd.DataFrame, after: pd.DataFrame) -> None:
    both = before.merge(after, "outer", on=FINDING_KEYS, suffixes=("_before", "_after"))
    both = both.fillna({"finding_before": "none", "finding_after": "none"})
    changed = both[both.finding_before != both.finding_after]
    print(f"{len(changed)} finding(s) changed.")
    for row in changed.itertuples():
        cell = " ".join(str(getattr(row, key)) for key in FINDING_KEYS)
        print(f"  {cell}: {row.finding_before} -> {row.finding_after}")
