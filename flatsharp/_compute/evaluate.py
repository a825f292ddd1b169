"""Take probes of one trained run. Those that see the same images share one forward pass."""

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
from flatsharp.measures._logit_scale import with_scaled_logits
from flatsharp.measures.api import measure_together
from flatsharp.measures.results import Measurement, Result
from flatsharp.models.transforms import rescale_blocks
from flatsharp.training.spec import RunSpec
from flatsharp.training.streams import stream
from flatsharp.training.tasks import as_inputs, load_task

Batches = list[tuple[Tensor, Tensor]]
Collector = Callable[[Probe, Callable[[int], Any], int], list[Any]]

VALUES_IN_A_BATCH = {"cpu": 100 * 3 * 32 * 32, "cuda": 500 * 3 * 32 * 32}
NOT_FINITE: Result = {"value": None, "reason": "not finite"}
CANNOT_REACH_THE_LOSS: Result = {"value": None, "reason": "cannot reach the loss"}


class Redrawn(nn.Module):
    """A network that augments afresh at every pass, as the released code's loader does."""

    draws_afresh = True  # or the measures would hold its generator to one draw

    def __init__(self, model: nn.Module, augmentation: Augmentation, seed: int) -> None:
        super().__init__()
        self.model = model
        self.augmentation = augmentation
        self.generator = stream(seed, "redrawn")

    def forward(self, pixels: Tensor) -> Tensor:
        draws = self.augmentation.draw(len(pixels), self.generator).to(pixels.device)
        return self.model(self.augmentation.apply(pixels, draws))


class Subject:
    """A run's network and data as one view shows them. This is a `measures.results.Run`.

    Its attributes are computed when a measure first reads them: `batches` moves the data to the
    device, and `logits` takes a forward pass unless the shared one has been taken.

    Args:
        spec: The run.
        trained: Its network, in eval mode.
        view: What to show of it.
        plain: The same run under the default view, whose logits decide a `match_loss`.
    """

    def __init__(
        self, spec: RunSpec, trained: nn.Module, view: View, plain: "Subject | None" = None
    ) -> None:
        self.spec = spec
        self.trained = trained
        self.view = view
        self.plain = plain or self
        self.seed = spec.seed
        self.task = spec.task() if view.labels == "trained" else load_task(spec.data)
        self.device = next(trained.parameters()).device
        self.saving_collector: Callable[..., list[Any]] | None = None

    def collect(self, value: Callable[[int], Any], count: int) -> list[Any]:
        """`value` of 0, 1, … below `count`. Only a measure's first call is saved as it goes."""
        collector = self.saving_collector
        self.saving_collector = None
        if collector:
            return collector(value, count)
        return [value(index) for index in range(count)]

    def batch(self, stored: Tensor, targets: Tensor) -> Batches:
        """Move examples to the device in one piece, as they are stored, and cut them up there."""
        size = max(1, VALUES_IN_A_BATCH[self.device.type] // stored[0].numel())
        inputs = [as_inputs(part) for part in stored.to(self.device).split(size)]
        return list(zip(inputs, targets.to(self.device).split(size), strict=True))

    @cached_property
    def batches(self) -> Batches:
        """The view's examples. The first reading moves them to the device."""
        inputs, targets = self._examples()
        batches = self.batch(inputs, targets)
        augmentation = self.task.augmentation
        if self.view.augmentation != "frozen" or not augmentation:
            return batches
        draws = augmentation.draw(len(inputs), stream(self.seed, "frozen")).to(self.device)
        draws_by_batch = draws.split([len(labels) for _, labels in batches])
        return [
            (augmentation.apply(pixels, own_draws), labels)
            for (pixels, labels), own_draws in zip(batches, draws_by_batch, strict=True)
        ]

    def _examples(self) -> tuple[Tensor, Tensor]:
        """The view's split, or the first examples of each true class in the subset rule's order."""
        examples = getattr(self.task, self.view.split)
        per_class = self.view.per_class(self.spec.data)
        if not per_class:
            return examples.inputs, examples.targets
        labels = getattr(load_task(self.spec.data), self.view.split).targets
        first_of_each = [(labels == label).nonzero()[:per_class, 0] for label in labels.unique()]
        chosen = torch.cat(first_of_each).sort().values
        return examples.inputs[chosen], examples.targets[chosen]

    @cached_property
    def logit_scale(self) -> float | None:
        """The factor that gives the view's `match_loss`; None if there is no such factor."""
        if self.view.match_loss is None:
            return 1.0
        return measures.logit_scale_for_loss(
            self.plain.logits, self.plain.targets, self.view.match_loss
        )

    @property
    def corruptions(self) -> CorruptionSet:
        """The corrupted test sets. Each is made or read only when it is iterated over."""
        data = self.spec.data
        return corruptions(data, self.view.per_class(data), self.view.regenerate)

    @property
    def model(self) -> nn.Module:
        """The network as the view has it. A redrawn one starts its draws anew at each reading."""
        if self.view.augmentation == "redrawn" and self.task.augmentation:
            return Redrawn(self._scaled_model, self.task.augmentation, self.seed)
        return self._scaled_model

    @cached_property
    def _scaled_model(self) -> nn.Module:
        """The trained network, or one copy for all the view's probes, scaled as it asks."""
        model = self.trained
        if self.view.rescale != 1:
            model = copy.deepcopy(model)
            rescale_blocks(model, self.view.rescale)
        if self.view.match_loss is not None and self.logit_scale:
            model = with_scaled_logits(model, self.logit_scale, self.batches[0])
        return model

    @cached_property
    def logits(self) -> Tensor:
        """The outputs on `batches`. This takes a forward pass, unless the shared one gave them."""
        return measures.predict_logits(self.model, self.batches)

    @property
    def targets(self) -> Tensor:
        return torch.cat([targets for _, targets in self.batches]).cpu()


def evaluate(
    spec: RunSpec, model: nn.Module, probes: Sequence[Probe], collector: Collector | None = None
) -> Iterator[tuple[Probe, Result]]:
    """Yield each probe with its result, as soon as that is ready.

    Args:
        spec: The run.
        model: Its network, in eval mode.
        probes: What to measure.
        collector: Takes the place of `Subject.collect`, to save a long measure as it goes.
    """
    plain = Subject(spec, model, View())
    views = list(dict.fromkeys(probe.view for probe in probes))
    views.sort(key=lambda view: view != plain.view)  # its pass gives the logits that others scale
    for view in views:
        subject = plain if view == plain.view else Subject(spec, model, view, plain)
        for group in _groups([probe for probe in probes if probe.view == view]):
            # Each pass of a redrawn view follows on the one before, so none can be saved alone.
            if collector and view.augmentation != "redrawn":
                subject.saving_collector = partial(collector, group[0])
            yield from zip(group, take(subject, group), strict=True)


def _groups(probes: Sequence[Probe]) -> list[list[Probe]]:
    """First the probes of one view that share a forward pass, and then each other one alone."""
    # A redrawn value must not depend on which other measures happened to be missing.
    sharing = [p for p in probes if p.part.takes == "pass" and p.view.augmentation != "redrawn"]
    alone = [[probe] for probe in probes if probe not in sharing]
    return [sharing, *alone] if sharing else alone


def take(subject: Subject, group: list[Probe]) -> list[Result]:
    """The results of one group of probes, in the form in which they are stored."""
    try:
        if subject.logit_scale is None:
            return [CANNOT_REACH_THE_LOSS] * len(group)
        if group[0].part.takes == "run":
            return [_of_whole_run(subject, group[0])]
        return _of_model(subject, group)
    except (measures.NonFiniteError, measures.NotApplicableError) as error:
        return [_as_result(error)] * len(group)


def _of_whole_run(subject: Subject, probe: Probe) -> Result:
    result = probe.part(subject, **probe.settings)
    if not isinstance(result, dict) or not result.keys() & {"value", "detail"}:
        raise probe.part.error(f"returned {result!r:.50}, not a dict with a value or a detail")
    return result


def _of_model(subject: Subject, group: list[Probe]) -> list[Result]:
    outcomes, logits = measure_together(
        subject.model,
        subject.batches,
        [(probe.measure, probe.options) for probe in group],
        loss=subject.task.loss,
        seed=subject.seed,
        logits=group[0].part.takes == "pass",
    )
    if logits is not None:
        subject.logits = logits  # so that accuracy and calibration need no pass of their own
    return [_as_result(outcome) for outcome in outcomes]


def _as_result(outcome: Measurement | Exception) -> Result:
    if isinstance(outcome, measures.NotApplicableError):
        return {"value": None, "left_out": outcome.reason}
    if not isinstance(outcome, Measurement):
        return NOT_FINITE
    has_error = outcome.stderr is not None and math.isfinite(outcome.stderr)
    stderr = outcome.stderr if has_error else None
    return {"value": outcome.value, "stderr": stderr, "converged": outcome.converged}
