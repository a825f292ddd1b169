"""`flatsharp reproduce`: plan every notebook, do what the store lacks, and run each when ready."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flatsharp import register
from flatsharp._compute.jobs import missing_jobs
from flatsharp._compute.local import LocalExecutor
from flatsharp._compute.trial import try_parts
from flatsharp.errors import one_of
from flatsharp.report.outputs import slug
from flatsharp.report.pdf import NoLatexError, build_pdf
from flatsharp.report.saved import manifests
from flatsharp.sections.catalogue import Call, check_parameters, parameters
from flatsharp.sections.dry_run import print_plan
from flatsharp.sections.execution import execute
from flatsharp.sections.opening import output_folder
from flatsharp.sections.planning import plan
from flatsharp.study.profile_files import load_profile, notebooks
from flatsharp.study.seeds import parse_seeds
from flatsharp.study.study import Study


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

    paths, sections = notebooks(profile.notebooks), register.section
    last = {name for name in paths if name in sections and sections[name].last}
    if options.only is None:
        idle = {n for n in sections if sections[n].optional} - profile.model_fields_set
        names = [name for name in paths if name not in idle]
    else:  # verdicts must not outlive their tables
        saved = {part["notebook"] for part in manifests(folder).values()}
        names = list(dict.fromkeys([one_of("notebook", options.only, paths), *last & saved]))
    shared = {key: given[key] for key in ("profile", "seeds", "out")}
    calls = [
        call
        for name in sorted(names, key=last.__contains__)
        for call in _calls(study, name, paths[name], given if name == options.only else shared)
    ]
    plans = plan(calls)
    if options.dry_run:
        print_plan(plans, study.store, options.jobs, profile.slurm if options.slurm else None)
        return

    missing = missing_jobs((job for jobs in plans.values() for job in jobs), study.store)
    specs = {spec.run_id: spec for job in missing for spec in job.specs}
    untrained = {key: s for key, s in specs.items() if not study.store.entry(key).has_weights()}
    print(f"{profile.name}: {len(untrained)} runs to train, {len(specs)} to measure", flush=True)
    try_parts(missing)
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
    if set(names) & last:
        try:
            build_pdf(folder)
        except NoLatexError as error:
            print(f"All but the PDF is written: {error}")
    print(f"Wrote {_shown(folder)} in {(time.monotonic() - start) / 60:.1f} minutes")


def _calls(study: Study, name: str, path: Path, given: dict[str, Any]) -> list[Call]:
    """One call of a notebook, or one for each pair, so that each has its own executed copy."""
    check_parameters(name, given, parameters(path))
    if name not in register.section or not register.section[name].each_pair:
        return [Call(path, path.stem, given)]
    return [
        Call(path, slug(path.stem, dataset, model), given | {"dataset": dataset, "model": model})
        for dataset, model in study.pairs(given.get("dataset"), given.get("model"))
    ]


def _shown(folder: Path) -> Path:
    return folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
