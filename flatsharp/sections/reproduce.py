"""`flatsharp reproduce`: plan every notebook, do what the store lacks, and run each when ready."""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from flatsharp._compute.jobs import missing_jobs
from flatsharp._compute.local import LocalExecutor
from flatsharp.errors import unknown
from flatsharp.report.outputs import slug
from flatsharp.report.pdf import NoLatexError, build_pdf
from flatsharp.sections.catalogue import Call, check_parameters, notebooks, parameters
from flatsharp.sections.dry_run import print_plan
from flatsharp.sections.execution import execute
from flatsharp.sections.opening import output_folder
from flatsharp.sections.planning import plan
from flatsharp.study.profile_files import load_profile
from flatsharp.study.seeds import parse_seeds
from flatsharp.study.study import Study
from flatsharp.training import RunSpec
from flatsharp.training.loop import initial_network


@dataclass(frozen=True)
class Options:
    profile: str
    seeds: str | None
    only: str | None
    parameters: list[tuple[str, str]]
    out: str | None
    store: str | None
    jobs: int | None
    slurm: bool
    dry_run: bool


def reproduce(options: Options) -> None:
    start = time.monotonic()
    if options.store:  # kernels find the store and the number of workers in their environment
        os.environ["FLATSHARP_STORE"] = options.store
    if options.jobs:
        os.environ["FLATSHARP_JOBS"] = str(options.jobs)
    given: dict[str, Any] = {"profile": options.profile, "seeds": options.seeds, "out": options.out}
    given |= dict(options.parameters)
    profile = load_profile(given["profile"])
    seeds = None if given["seeds"] is None else parse_seeds(given["seeds"])
    study, folder = Study(profile, seeds), output_folder(profile, seeds, given["out"])

    calls = _calls(study, options.only, given)
    if options.only not in (None, "findings") and (folder / "claims.csv").exists():
        shared = {name: given[name] for name in ("profile", "seeds", "out")}
        calls += _calls(study, "findings", shared)  # or the verdicts would outlive their tables
    plans = {call.stem: plan(call) for call in calls}
    if options.dry_run:
        print_plan(plans, study.store, options.jobs)
        return

    missing = missing_jobs((job for jobs in plans.values() for job in jobs), study.store)
    specs = {job.spec.run_id: job.spec for job in missing}
    untrained = {key: s for key, s in specs.items() if not study.store.entry(key).has_weights()}
    print(f"{profile.name}: {len(untrained)} runs to train, {len(missing)} to measure", flush=True)
    _check_networks(untrained.values())
    (folder / "notebooks").mkdir(parents=True, exist_ok=True)  # or fail now, and not hours in
    if options.slurm:
        from flatsharp._compute.slurm import SlurmExecutor

        executor: Any = SlurmExecutor(
            missing, study.store, profile.checkpoint_seconds, profile.slurm
        )
    else:
        executor = LocalExecutor(missing, study.store, profile.checkpoint_seconds, options.jobs)
    with executor:
        for call in calls:
            executor.wait(job.spec for job in plans[call.stem])
            executor.say(f"running {call.stem}")
            execute(call, folder / "notebooks")
    if calls[-1].path == notebooks()["findings"]:
        try:
            build_pdf(folder)
        except NoLatexError as error:
            print(f"All but the PDF is written: {error}")
    print(f"Wrote {_shown(folder)} in {(time.monotonic() - start) / 60:.1f} minutes")


def _calls(study: Study, only: str | None, given: dict[str, Any]) -> list[Call]:
    """The notebooks to run. `training` runs once for each pair, so each has its own copy."""
    shipped = notebooks()
    if only is not None and only not in shipped:
        raise ValueError(unknown("notebook", only, shipped))
    calls = []
    for name in [only] if only else shipped:
        path = shipped[name]
        check_parameters(name, given, parameters(path))
        if name != "training":
            calls.append(Call(path, path.stem, given))
            continue
        for dataset, model in study.pairs(given.get("dataset"), given.get("model")):
            pair = {"dataset": dataset, "model": model}
            calls.append(Call(path, slug(path.stem, dataset, model), given | pair))
    return calls


def _check_networks(specs: Iterable[RunSpec]) -> None:
    """Build each network once, so that a bad shape or missing weights fail now, not hours in."""
    for spec in {(s.data, s.model, s.width, s.pretrained): s for s in specs}.values():
        initial_network(spec, torch.device("cpu"))


def _shown(folder: Path) -> Path:
    return folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
