"""Trying each network and each of a user's parts on a few examples, so that faults show now."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from flatsharp._compute.evaluate import Subject, take
from flatsharp._compute.jobs import Job
from flatsharp._compute.store import Store
from flatsharp.register import Part, PluginError
from flatsharp.training import Trainer, network
from flatsharp.training.identity import fetch
from flatsharp.training.streams import stream
from flatsharp.training.tasks import as_inputs
from flatsharp.training.trainer import initial_network

EXAMPLES = 16
CPU = torch.device("cpu")


def fetch_inputs(jobs: Sequence[Job], store: Store) -> None:
    """Download the data, and the weights that trainings start from: a node may have no network."""
    for job in jobs:
        fetch(job.spec.data)
    specs = (spec for job in jobs for spec in job.specs if spec.pretrained)
    untrained = (spec for spec in specs if not store.entry(spec.run_id).has_weights())
    for spec in {(spec.model, spec.pretrained): spec for spec in untrained}.values():
        initial_network(spec, CPU)


def try_parts(jobs: Iterable[Job]) -> None:
    kinds: dict[object, Job] = {}
    for job in (each for ladder in jobs for each in ladder.each):
        spec, own = job.spec, tuple(probe for probe in job.probes if probe.part.file)
        kind = (spec.data, spec.model, spec.width, spec.pretrained, spec.optimiser, spec.criterion)
        kinds[*kind, spec.schedule, spec.criterion_options, spec.augment, repr(own)] = Job(
            spec, own
        )
    for job in kinds.values():
        for part in job.parts:
            if part.file and not part.file.is_file():
                raise part.error("is out of the workers' reach; move it to a file under `plugins`")
        with torch.random.fork_rng([]):
            if any(part.file for part in job.spec.parts):
                _step(trainer := Trainer(job.spec.replace(compile=False), CPU))
                model = trainer.model
            else:
                model = network(job.spec, CPU)
        for probe in job.probes:
            subject = Subject(job.spec, model.eval(), probe.view)
            subject.batches = [(x[:EXAMPLES], y[:EXAMPLES]) for x, y in subject.batches[:1]]
            subject.view = dataclasses.replace(probe.view, match_loss=None)
            take(subject, [probe])


def _step(trainer: Trainer) -> None:
    model, optimiser, _, *dataset = trainer.spec.parts
    x, y = as_inputs(trainer.inputs[:EXAMPLES]), trainer.targets[:EXAMPLES]
    if model.normalise and not x.is_floating_point():
        raise model.error(f"takes pixels, which {trainer.spec.data.name} must give as uint8")
    if (augmentation := trainer.augmentation) and dataset:
        with _blaming(dataset[0], "in its augmentation"):
            made = augmentation.apply(x, augmentation.draw(len(x), stream(0, "trial")))
            if (made.shape, made.dtype) != (x.shape, x.dtype):
                raise ValueError(f"{x.dtype} {[*x.shape]} became {made.dtype} {[*made.shape]}")
    with _blaming(model, f"on {trainer.spec.data.name}'s inputs of shape {tuple(x.shape)}"):
        outputs, wanted = trainer.model(x), (len(x), trainer.task.outputs)
    if not isinstance(outputs, Tensor) or outputs.shape != wanted:
        found = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        raise model.error(f"gives {found}, where outputs of shape {wanted} are needed")
    with _blaming(optimiser if optimiser.file else model, "in a training step and its checkpoint"):
        start, ends = trainer.state(), []
        for _ in range(2):
            for shift in range(3):
                trainer.advance(x.clone(), y.roll(shift, 0))
            ends.append(torch.cat([p.detach().flatten() for p in trainer.model.parameters()]))
            trainer.restore(trainer.state())
            trainer.restore(start)
        if not torch.allclose(ends[0], ends[1], atol=1e-6, equal_nan=True):
            raise ValueError("the same steps gave other weights; keep all state in `state_dict()`")


@contextmanager
def _blaming(part: Part, when: str) -> Iterator[None]:
    try:
        yield
    except PluginError:
        raise
    except Exception as error:
        raise part.error(f"fails {when}: {type(error).__name__}: {error}") from error
