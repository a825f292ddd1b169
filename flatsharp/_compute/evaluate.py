"""Take probes of one trained run."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from flatsharp import measures
from flatsharp.data.augment import Augmentation
from flatsharp.measures.api import ONE_PASS
from flatsharp.models.transforms import rescale_blocks, scale_logits
from flatsharp.study.probes import Probe, View, corruptions
from flatsharp.training.spec import RunSpec
from flatsharp.training.streams import stream
from flatsharp.training.tasks import as_inputs, load_task

Result = dict[str, Any]
Batches = list[tuple[Tensor, Tensor]]

VALUES_IN_A_BATCH = {"cpu": 100 * 3 * 32 * 32, "cuda": 500 * 3 * 32 * 32}


class Redrawn(nn.Module):
    """A network that augments afresh at every pass, as the released code's loader does."""

    def __init__(self, model: nn.Module, augmentation: Augmentation, seed: int) -> None:
        super().__init__()
        self.model, self.augmentation = model, augmentation
        self.generator = stream(seed, "redrawn")

    def forward(self, pixels: Tensor) -> Tensor:
        draws = self.augmentation.draw(len(pixels), self.generator).to(pixels.device)
        return self.model(self.augmentation.apply(pixels, draws))


class Subject:
    """A run's network and data as one view shows them."""

    def __init__(self, spec: RunSpec, trained: nn.Module, view: View) -> None:
        self.spec, self.trained, self.view = spec, trained, view
        self.task = spec.task() if view.labels == "trained" else load_task(spec.data)
        self.device = next(trained.parameters()).device

    def batch(self, stored: Tensor, targets: Tensor) -> Batches:
        size = max(1, VALUES_IN_A_BATCH[self.device.type] // stored[0].numel())
        return [
            (as_inputs(x).to(self.device), y.to(self.device))  # the same pixels on every device
            for x, y in zip(stored.split(size), targets.split(size), strict=True)
        ]

    @cached_property
    def batches(self) -> Batches:
        examples = getattr(self.task, self.view.split)
        inputs, targets = examples.inputs, examples.targets
        if per_class := self.view.per_class(self.spec.data):
            true = getattr(load_task(self.spec.data), self.view.split).targets
            first = [(true == label).nonzero()[:per_class, 0] for label in true.unique()]
            chosen = torch.cat(first).sort().values  # examples are in the subset rule's order
            inputs, targets = inputs[chosen], targets[chosen]
        batches = self.batch(inputs, targets)
        if self.view.augmentation == "frozen" and (augmentation := self.task.augmentation):
            draws = augmentation.draw(len(inputs), stream(self.spec.seed, "frozen")).to(self.device)
            parts = zip(batches, draws.split(len(batches[0][0])), strict=True)
            return [(augmentation.apply(x, part), y) for (x, y), part in parts]
        return batches

    @cached_property
    def logit_scale(self) -> float | None:
        if self.view.match_loss is None:
            return 1.0
        plain = Subject(self.spec, self.trained, View())
        return measures.logit_scale_for_loss(plain.logits, plain.targets, self.view.match_loss)

    def model(self) -> nn.Module:
        model = self.trained
        if self.view.rescale != 1:
            rescale_blocks(model := copy.deepcopy(model), self.view.rescale)
        if self.view.match_loss is not None and self.logit_scale:
            scale_logits(model := copy.deepcopy(model), self.logit_scale)
        if self.view.augmentation == "redrawn" and self.task.augmentation:
            return Redrawn(model, self.task.augmentation, self.spec.seed)
        return model

    @cached_property
    def logits(self) -> Tensor:
        return measures.predict_logits(self.model(), self.batches)

    @property
    def targets(self) -> Tensor:
        return torch.cat([y for _, y in self.batches]).cpu()


def evaluate(
    spec: RunSpec, model: nn.Module, probes: Sequence[Probe]
) -> Iterator[tuple[Probe, Result]]:
    """Each probe's result, as it is ready. Probes of one view share their passes."""
    for view in dict.fromkeys(probe.view for probe in probes):
        subject = Subject(spec, model, view)
        mine = [probe for probe in probes if probe.view == view]
        # A redrawn value must not depend on which other measures were still missing.
        shared = [p for p in mine if p.measure in ONE_PASS and view.augmentation != "redrawn"]
        for group in filter(None, [shared, *([probe] for probe in mine if probe not in shared)]):
            yield from zip(group, _take(subject, group), strict=True)


def _take(subject: Subject, group: list[Probe]) -> list[Result]:
    try:
        if subject.logit_scale is None:
            return [{"value": None, "reason": "cannot reach the loss"}] * len(group)
        if take := _STUDY_MEASURES.get(group[0].measure):
            return [take(subject, **group[0].settings)]
        report = measures.measure(
            subject.model(),
            subject.batches,
            [probe.measure for probe in group],
            loss=subject.task.loss,
            seed=subject.spec.seed,
            options={probe.measure: probe.options for probe in group},
            progress=False,
        )
    except measures.NonFiniteError:
        return [{"value": None, "reason": "not finite"}] * len(group)
    found = [report[probe.measure] for probe in group]
    return [
        {"value": _finite(m.value), "stderr": _finite(m.stderr), "converged": m.converged}
        for m in found
    ]


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _accuracy(logits: Tensor, labels: Tensor) -> float:
    return int((logits.argmax(1) == labels).sum()) / len(labels)


def _corruption_accuracy(subject: Subject) -> Result:
    model, data = subject.model(), subject.spec.data
    sets = corruptions(data, subject.view.per_class(data))
    cells = []
    for name, severity, split in sets:
        logits = measures.predict_logits(model, subject.batch(split.images, split.labels))
        cells.append((name, severity, 100 * _accuracy(logits, split.labels)))
    mean = sum(accuracy for *_, accuracy in cells) / len(cells)
    return {"value": mean, "detail": {"source": sets.source, "cells": cells}}


def _adversarial_accuracy(subject: Subject, radius: float, steps: int) -> Result:
    model, seed = subject.model(), subject.spec.seed
    return {
        "value": measures.adversarial_accuracy(model, subject.batches, radius / 255, steps, seed)
    }


def _landscape(subject: Subject, points: int, extent: float) -> Result:
    model, seed = subject.model(), subject.spec.seed
    grid = measures.loss_landscape(model, subject.batches, points, extent, seed)
    return {"detail": [[_finite(loss) for loss in row] for row in grid.tolist()]}


def _decision_map(subject: Subject) -> Result:
    """The probability of class 1 on a grid around the unit circle: a row for each y, along x."""
    if subject.task.train.inputs.shape[1:] != (2,) or subject.task.outputs != 2:
        name = subject.spec.data.name
        raise ValueError(f"decision_map needs two classes in a plane, which {name} is not")
    line = torch.linspace(-1.25, 1.25, 151)
    plane = torch.cartesian_prod(line, line).flip(1)
    logits = measures.predict_logits(subject.model(), subject.batch(plane, torch.zeros(len(plane))))
    grid = logits.double().softmax(1)[:, 1].view(len(line), -1).round(decimals=4)
    return {"detail": {"line": line.tolist(), "grid": grid.tolist()}}


_STUDY_MEASURES: dict[str, Callable[..., Result]] = {
    "accuracy": lambda s: {"value": _accuracy(s.logits, s.targets)},
    "predictions": lambda s: {"detail": s.logits.argmax(1).tolist()},
    "ece": lambda s, bins: {
        "value": measures.expected_calibration_error(s.logits, s.targets, bins)
    },
    "corruption_accuracy": _corruption_accuracy,
    "adversarial_accuracy": _adversarial_accuracy,
    "landscape": _landscape,
    "decision_map": _decision_map,
    "logit_scale": lambda s: {"value": s.logit_scale},
}
