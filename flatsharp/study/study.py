"""What a notebook talks to: specs and probes from a profile in, DataFrames out."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
import torch
from torch import nn

from flatsharp._compute.jobs import Job, missing_jobs, stored_model
from flatsharp._compute.local import LocalExecutor
from flatsharp._compute.store import Store
from flatsharp.data import dataset_name
from flatsharp.errors import unknown
from flatsharp.models import IMAGE_MODELS
from flatsharp.study.probes import Probe, View
from flatsharp.study.profile import Experiment, Profile, model_name
from flatsharp.study.results import results_frame
from flatsharp.training import Images, RunSpec

Request = tuple[Sequence[RunSpec], Sequence[Probe]]

MAX_RUNS = 100_000
ON_TEST_IMAGES = {
    "ece",
    "predictions",
    "corruption_accuracy",
    "adversarial_accuracy",
    "input_jacobian_norm",
    "boundary_crossings",
}


class Planned(Exception):
    """Stops a notebook that is only being asked what it needs."""

    def __init__(self, jobs: list[Job]) -> None:
        self.jobs = jobs


class Study:
    def __init__(
        self,
        profile: Profile,
        seeds: tuple[int, ...] | None = None,
        store: Store | None = None,
        planning: bool = False,
    ) -> None:
        self.profile, self._seeds, self._planning = profile, seeds, planning
        self.store = store or Store()

    def pairs(self, dataset: object = None, model: object = None) -> list[tuple[str, str]]:
        """The profile's pairs of data set and model, narrowed by either name."""
        pairs = self.profile.pairs
        for position, kind, name in (
            (0, "data set", dataset and dataset_name(str(dataset))),
            (1, "model", model and model_name(str(model))),
        ):
            choices = dict.fromkeys(pair[position] for pair in pairs)
            if name and name not in choices:
                raise ValueError(f"profile {self.profile.name}: {unknown(kind, name, choices)}")
            pairs = [pair for pair in pairs if not name or pair[position] == name]
        return pairs

    def seeds(self, experiment: Experiment | None = None) -> tuple[int, ...]:
        """The user's seeds if given; else the experiment's own; else the main table's."""
        own = experiment.seeds if experiment else None
        return self._seeds or own or self.pair_seeds(*self.profile.main)

    def pair_seeds(self, dataset: str, model: str) -> tuple[int, ...]:
        return self._seeds or self.profile.network(dataset, model).seeds or self.profile.seeds

    def settings_of(self, notebook: str) -> str:
        return self.profile.settings_of(notebook, self._seeds)

    def baseline(self, *pair: str) -> RunSpec:
        """The unregularised run of a (data set, model); by default, of the main table."""
        dataset, model = pair or self.profile.main
        recipe = self.profile.network(dataset, model)
        subset = recipe.model_dump(include={"train_per_class"}, exclude_none=True)
        data = self.profile.datasets[dataset].model_dump(exclude={"models"}) | subset
        shared = recipe.model_dump(
            exclude={"seeds", "conditions", "width", "rho", "weight_decay", "train_per_class"}
        )
        return RunSpec(
            Images(dataset, **data), model, recipe.width or IMAGE_MODELS[model], **shared
        )

    def conditions(self, seeds: Iterable[int], *pair: str) -> list[RunSpec]:
        """The six conditions of a pair, for each of the matched `seeds`."""
        base, recipe = self.baseline(*pair), self.profile.network(*(pair or self.profile.main))
        return [
            base.replace(
                seed=seed,
                augment=condition.startswith("augment"),
                weight_decay=recipe.weight_decay if condition.startswith("weight_decay") else 0.0,
                rho=recipe.rho if condition.endswith("sam") else 0.0,
            )
            for seed in seeds
            for condition in recipe.conditions
        ]

    def probe(self, measure: str, column: str | None = None, **options: Any) -> Probe:
        """A measure with the profile's settings, on the split where the study takes it."""
        split = options.pop("split", "test" if measure in ON_TEST_IMAGES else "train")
        settings = self.profile.measures.get(measure)
        if settings is None:
            return Probe(measure, column or measure, View(split), options)
        view = View(split, settings.examples)
        return Probe(measure, column or measure, view, settings.options | options, settings.skip)

    def probes(self, *measures: str) -> list[Probe]:
        """Training loss, both accuracies, and `measures`."""
        return [
            self.probe("loss"),
            self.probe("accuracy", "train_accuracy"),
            self.probe("accuracy", "test_accuracy", split="test"),
            *map(self.probe, measures),
        ]

    def results(self, specs: Sequence[RunSpec], probes: Sequence[Probe]) -> pd.DataFrame:
        """One row for each spec. Trains and measures only what the store lacks."""
        return self.gather((specs, probes))[0]

    def gather(self, *requests: Request) -> list[pd.DataFrame]:
        """`results` for several requests at once.

        A notebook asks for all its runs in one call: `--dry-run` and `--slurm` execute it that far
        to learn what it needs.
        """
        if (count := sum(len(specs) for specs, _ in requests)) > MAX_RUNS:
            raise ValueError(f"{count:,} runs are over the limit of {MAX_RUNS:,}; use fewer seeds")
        jobs = [Job(spec, tuple(probes)) for specs, probes in requests for spec in specs]
        if self._planning:
            raise Planned(jobs)
        seconds, workers = self.profile.checkpoint_seconds, int(os.environ.get("FLATSHARP_JOBS", 0))
        # Weights that turn out to be damaged take the run's other measures with them: look again.
        while missing := missing_jobs(jobs, self.store):
            with LocalExecutor(missing, self.store, seconds, workers) as executor:
                executor.wait(job.spec for job in missing)
        return [results_frame(specs, probes, self.store) for specs, probes in requests]

    def model(self, spec: RunSpec) -> nn.Module:
        """The trained network of a stored run, on the CPU and in eval mode."""
        entry = self.store.entry(spec.run_id)
        if not entry.has_weights():
            raise ValueError(
                f"the store has no weights for {spec.describe()}; "
                "study.results([spec], []) trains it"
            )
        return stored_model(spec, entry, torch.device("cpu"))
