"""Take probes of one trained run."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from flatsharp import measures
from flatsharp._compute.probe import Probe, View, corruptions
from flatsharp.data import CorruptionSet
from flatsharp.data.augment import Augmentation
from flatsharp.measures.results import Result
from flatsharp.models.transforms import rescale_blocks, scale_logits
from flatsharp.training.spec import RunSpec
from flatsharp.training.streams import stream
from flatsharp.training.tasks import as_inputs, load_task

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

    def __init__(
        self, spec: RunSpec, trained: nn.Module, view: View, plain: "Subject | None" = None
    ) -> None:
        self.spec, self.trained, self.view, self.seed = spec, trained, view, spec.seed
        self.task = spec.task() if view.labels == "trained" else load_task(spec.data)
        self.plain = plain or self  # the default view, whose logits several others need
        self.device = next(trained.parameters()).device
        self.resumably: Callable[..., list[Any]] | None = None

    def collect(self, value: Callable[[int], Any], count: int) -> list[Any]:
        resumably, self.resumably = self.resumably, None  # a measure has one file for this
        return resumably(value, count) if resumably else [*map(value, range(count))]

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
        return measures.logit_scale_for_loss(
            self.plain.logits, self.plain.targets, self.view.match_loss
        )

    @property
    def corruptions(self) -> CorruptionSet:
        return corruptions(self.spec.data, self.view.per_class(self.spec.data))

    @property
    def model(self) -> nn.Module:
        model = self.trained
        if self.view.rescale != 1:
            rescale_blocks(model := copy.deepcopy(model), self.view.rescale)
        if self.view.match_loss is not None and self.logit_scale:
            scale_logits(model := copy.deepcopy(model), self.logit_scale, self.batches[0][0])
        if self.view.augmentation == "redrawn" and self.task.augmentation:
            return Redrawn(model, self.task.augmentation, self.spec.seed)
        return model

    @cached_property
    def logits(self) -> Tensor:
        return measures.predict_logits(self.model, self.batches)

    @property
    def targets(self) -> Tensor:
        return torch.cat([y for _, y in self.batches]).cpu()


def evaluate(
    spec: RunSpec,
    model: nn.Module,
    probes: Sequence[Probe],
    resumably: Callable[[Probe, Callable[[int], Any], int], list[Any]] | None = None,
) -> Iterator[tuple[Probe, Result]]:
    """Each probe's result, as it is ready. Probes of one view share their passes."""
    plain = Subject(spec, model, View())
    for view in dict.fromkeys(probe.view for probe in probes):
        subject = plain if view == plain.view else Subject(spec, model, view, plain)
        mine = [probe for probe in probes if probe.view == view]
        # A redrawn value must not depend on which other measures were still missing.
        passing = [p for p in mine if p.part.takes == "pass" and view.augmentation != "redrawn"]
        shared = list({probe.measure: probe for probe in reversed(passing)}.values())
        for group in filter(None, [shared, *([probe] for probe in mine if probe not in shared)]):
            if resumably and view.augmentation != "redrawn":  # each such pass follows on the last
                subject.resumably = partial(resumably, group[0])
            yield from zip(group, take(subject, group), strict=True)


def take(subject: Subject, group: list[Probe]) -> list[Result]:
    try:
        if subject.logit_scale is None:
            return [{"value": None, "reason": "cannot reach the loss"}] * len(group)
        if (part := group[0].part).takes == "run":
            result = part(subject, **group[0].settings)
            if not isinstance(result, dict) or not result.keys() & {"value", "detail"}:
                raise part.error(f"returned {result!r:.50}, not a dict with a value or a detail")
            return [result]
        report = measures.measure(
            subject.model,
            subject.batches,
            [probe.measure for probe in group],
            loss=subject.task.loss,
            seed=subject.seed,
            options={probe.measure: probe.options for probe in group},
            progress=False,
        )
    except measures.NonFiniteError:
        return [{"value": None, "reason": "not finite"}] * len(group)
    except measures.NotApplicableError as error:
        if len(group) > 1:
            return [take(subject, [probe])[0] for probe in group]
        return [{"value": None, "left_out": str(error).rpartition("does not apply: ")[2]}]
    found = [report[probe.measure] for probe in group]
    errors = [m.stderr if m.stderr is not None and math.isfinite(m.stderr) else None for m in found]
    return [
        {"value": m.value, "stderr": error, "converged": m.converged}
        for m, error in zip(found, errors, strict=True)
    ]
