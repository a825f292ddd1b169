"""The one training loop: to a number of epochs, or down to one or several target losses."""

import math
from collections.abc import Callable, Iterator, Mapping

import torch

from flatsharp.training.spec import RunSpec
from flatsharp.training.trainer import Outcome, State, Trained, Trainer, default_device


def train(
    spec: RunSpec,
    device: torch.device | None = None,
    resume: State | None = None,
    between_steps: Callable[[Trainer], None] = lambda trainer: None,
    milestones: Mapping[float, Callable[[Trained], object]] | None = None,
) -> Trained:
    """Train `spec`. `between_steps` is called wherever `Trainer.state` can be resumed from.

    `milestones` maps losses above `spec.stop_at_loss` to functions. Each is given, to the bit,
    the run that would have stopped at its loss.
    """
    keep, stop = milestones or {}, spec.stop_at_loss
    if keep and (stop is None or min(keep) <= stop):
        raise ValueError(f"milestones must lie above the run's stop_at_loss, which is {stop}")
    targets = [] if stop is None else [*sorted(keep, reverse=True), stop]
    device = device or default_device()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        trainer = Trainer(spec, device)
        # A checkpoint serves only the targets that its run had not yet passed.
        if resume and (not targets or targets[0] <= float(resume.get("target", targets[-1]))):
            trainer.restore(resume)
        for target, trained in _stops(trainer, targets, between_steps):
            if target in keep:
                keep[target](trained)
    return trained


def _stops(
    trainer: Trainer, targets: list[float], between_steps: Callable[[Trainer], None]
) -> Iterator[tuple[float, Trained]]:
    stops, start = bool(targets), None
    outcome: Outcome = "missed_target" if stops else "finished"
    while True:
        while targets and trainer.reached_target(targets[0]):
            yield targets[0], _first_under(targets.pop(0), trainer, start)
            if not targets:
                return
        if trainer.step >= trainer.steps:
            break
        trainer.target = targets[0] if stops else math.nan
        if trainer.step:
            between_steps(trainer)
        closer_checks = stops and min(len(trainer.sizes), trainer.spec.loss_checks) > 1
        start = trainer.state() if closer_checks else None
        for batch in trainer.batches():
            loss = trainer.advance(*batch)
            if not stops and trainer.step % len(trainer.sizes):
                between_steps(trainer)
        if not loss.isfinite():
            outcome = "diverged"
            break
    for target in targets or [math.nan]:
        yield target, trainer.result(outcome)


def _first_under(target: float, trainer: Trainer, start: State | None) -> Trained:
    """Redo the last epoch with more checks: a fast learner would otherwise overshoot the most."""
    end = trainer.state()
    if start:
        trainer.restore(start)
        stride = math.ceil(len(trainer.sizes) / trainer.spec.loss_checks)
        for count, batch in enumerate(trainer.batches(), start=1):
            trainer.advance(*batch)
            if count % stride == 0 and trainer.reached_target(target):
                break
    trained = trainer.result("finished")
    trainer.restore(end)
    return trained
