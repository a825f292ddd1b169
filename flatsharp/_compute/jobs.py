"""A job brings one run up to date in the store: trained, and measured by some probes."""

import dataclasses
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from flatsharp._compute.evaluate import evaluate
from flatsharp._compute.provenance import provenance
from flatsharp._compute.store import Entry, Store
from flatsharp.study.probes import Probe
from flatsharp.training import RunSpec, Trainer, default_device, network, train


@dataclass(frozen=True)
class Job:
    spec: RunSpec
    probes: tuple[Probe, ...] = ()

    def missing(self, store: Store) -> "Job | None":
        """What the store still lacks of this job, or None. A diverged run is not measured.

        A job with no probes asks for the weights. A run that needs its weights and has none starts
        over, so that all its measures are of one network.
        """
        entry = store.entry(self.spec.run_id)
        record = entry.record()
        if record is None:
            return self
        if record["outcome"] == "diverged":
            return None
        probes = tuple(p for p in self.probes if entry.measure(p.key(self.spec)) is None)
        if (probes or not self.probes) and not entry.has_weights():
            return self
        return Job(self.spec, probes) if probes else None

    def to_json(self) -> dict[str, Any]:
        return {"spec": self.spec.to_json(), "probes": [dataclasses.asdict(p) for p in self.probes]}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(RunSpec.from_json(fields["spec"]), tuple(map(Probe.from_json, fields["probes"])))


def merge(jobs: Iterable[Job]) -> list[Job]:
    """One job for each spec, in order of first mention, with each distinct probe once."""
    probes: dict[RunSpec, dict[str, Probe]] = {}
    for job in jobs:
        wanted = {probe.key(job.spec): probe for probe in job.probes if not probe.skip}
        probes.setdefault(job.spec, {}).update(wanted)
    return [Job(spec, tuple(by_key.values())) for spec, by_key in probes.items()]


def missing_jobs(jobs: Iterable[Job], store: Store) -> list[Job]:
    """What the store lacks of `jobs`, merged."""
    return [missing for job in merge(jobs) if (missing := job.missing(store))]


def stored_model(spec: RunSpec, entry: Entry, device: torch.device) -> nn.Module:
    model = network(spec, device)
    model.load_state_dict(entry.weights())
    return model.eval()


def perform(
    job: Job,
    store: Store,
    checkpoint_seconds: float,
    wait: bool = True,
    on_progress: Callable[[float, float], None] = lambda trained, measured: None,
    notify: Callable[[str], None] = print,
) -> None:
    """Do what is missing of `job`. `on_progress` gets the shares of training and measuring done."""
    spec, device = job.spec, default_device()
    entry = store.entry(spec.run_id)
    if not entry.has_weights() and not job.missing(store):
        return  # claiming it would set aside the results of a run that was kept without weights
    with entry.claimed(wait, notify):
        if entry.record() is None:
            _train(spec, entry, device, checkpoint_seconds, on_progress)
        if remaining := job.missing(store):
            start, model = time.monotonic(), stored_model(spec, entry, device)
            for done, (probe, result) in enumerate(evaluate(spec, model, remaining.probes), 1):
                record = {**probe.identity(spec), **result, "seconds": time.monotonic() - start}
                entry.save_measure(probe.key(spec), record | {"provenance": provenance(device)})
                on_progress(1, done / len(remaining.probes))
                start = time.monotonic()


def _train(
    spec: RunSpec,
    entry: Entry,
    device: torch.device,
    checkpoint_seconds: float,
    on_progress: Callable[[float, float], None],
) -> None:
    resume = entry.checkpoint()
    saved = time.monotonic()
    start = saved - (float(resume["seconds"]) if resume else 0)

    def between_steps(trainer: Trainer) -> None:
        nonlocal saved
        if time.monotonic() - saved >= checkpoint_seconds:
            seconds = torch.tensor(time.monotonic() - start)
            entry.save_checkpoint(trainer.state() | {"seconds": seconds})
            saved = time.monotonic()
        on_progress(trainer.step / trainer.steps, 0)

    trained = train(spec, device, resume, between_steps)
    record = {
        "spec": spec.to_json(),
        "outcome": trained.outcome,
        "epochs": trained.epochs,
        "resumed_at_step": int(resume["step"]) if resume else None,
        "seconds": time.monotonic() - start,
        "provenance": provenance(device),
    }
    entry.save_run(trained.weights, record)
