"""Trying each of a user's parts on a few examples, so that faults show before any training."""

import dataclasses
from collections.abc import Iterable

import torch
from torch import Tensor

from flatsharp._compute.evaluate import Subject, take
from flatsharp._compute.jobs import Job
from flatsharp.training import Trainer
from flatsharp.training.streams import stream
from flatsharp.training.tasks import as_inputs
from flatsharp.training.trainer import CPU, narrowed

EXAMPLES = 16


def try_parts(jobs: Iterable[Job]) -> None:
    runs = (job for ladder in jobs for job in ladder.each if any(p.file for p in job.parts))
    for job in {_kind(job): job for job in runs}.values():
        for part in job.parts:
            if part.file and not part.file.is_file():
                raise part.error("is out of the workers' reach; move it to a file under `plugins`")
        with torch.random.fork_rng([]):
            _step(trainer := Trainer(narrowed(job.spec).replace(compile=False), CPU))
        for probe in (probe for probe in job.probes if probe.part.file):
            view = dataclasses.replace(probe.view, match_loss=None)
            subject = Subject(job.spec, trainer.model.eval(), view)
            subject.batches = [(x[:EXAMPLES], y[:EXAMPLES]) for x, y in subject.batches[:1]]
            take(subject, [probe])


def _kind(job: Job) -> object:
    """Jobs of one kind use a user's parts in the same way."""
    spec, own = job.spec, (probe for probe in job.probes if probe.part.file)
    training = (spec.optimiser, spec.schedule, spec.criterion, spec.criterion_options, spec.augment)
    return (spec.data, spec.model, spec.width, *training, *own)


def _step(trainer: Trainer) -> None:
    model, optimiser, _, *dataset = trainer.spec.parts
    x, y = as_inputs(trainer.inputs[:EXAMPLES]), trainer.targets[:EXAMPLES]
    if model.normalise and not x.is_floating_point():
        raise model.error(f"takes pixels, which {trainer.spec.data.name} must give as uint8")
    if (augmentation := trainer.augmentation) and dataset:
        with dataset[0].blamed("fails in its augmentation:"):
            made = augmentation.apply(x, augmentation.draw(len(x), stream(0, "trial")))
            if (made.shape, made.dtype) != (x.shape, x.dtype):
                raise ValueError(f"{x.dtype} {[*x.shape]} became {made.dtype} {[*made.shape]}")
    with model.blamed(f"fails on {trainer.spec.data.name}'s inputs of shape {tuple(x.shape)}:"):
        outputs, wanted = trainer.model(x), (len(x), trainer.task.outputs)
    if not isinstance(outputs, Tensor) or outputs.shape != wanted:
        found = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        raise model.error(f"gives {found}, where outputs of shape {wanted} are needed")
    # A ladder goes back over an epoch, so the step is taken twice, from one checkpoint.
    with (optimiser if optimiser.file else model).blamed("fails in a step and its checkpoint:"):
        start, ends = trainer.state(), []
        for _ in range(2):
            trainer.advance(x.clone(), y)
            ends.append(torch.cat([p.detach().flatten() for p in trainer.model.parameters()]))
            trainer.restore(trainer.state())
            trainer.restore(start)
        if not torch.allclose(ends[0], ends[1], atol=1e-6, equal_nan=True):
            raise ValueError("the same step gave other weights; keep all state in `state_dict()`")
