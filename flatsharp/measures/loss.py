"""The loss, and the one forward pass that it shares with the closed forms."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from flatsharp import register
from flatsharp.measures._objective.checks import NotApplicableError
from flatsharp.measures._objective.objective import Objective
from flatsharp.measures._objective.output_layer import LayerCall, watching
from flatsharp.measures.results import Measurement, Report


@register.measure("loss", label="Training loss", takes="pass")
class OnePass:
    """L, gathered batch by batch. The other measures of the pass extend this."""

    layers: Sequence[nn.Linear] = ()  # whose uses `add` is given
    by_autograd = False  # whether it differentiates the outputs in their results
    note: str | None = None  # what the report says beside the value

    def __init__(self, objective: Objective, named: nn.Linear | None) -> None:
        self._objective = objective
        self._sums: list[Tensor] = []

    def add(self, calls: list[LayerCall], outputs: Tensor, targets: Tensor, shares: Tensor) -> None:
        self._sums.append(self._objective.loss.each(outputs, targets).detach().sum())

    def result(self) -> Measurement:
        return Measurement(self._objective.mean(self._sums))


def one_pass(
    objective: Objective, settings: Mapping[str, dict[str, Any]], layer: nn.Linear | None
) -> Report:
    """Those of the measures in `settings` that apply."""
    live: dict[str, OnePass] = {}
    skipped: dict[str, str] = {}
    for name, options in settings.items():
        try:
            live[name] = register.measure[name](objective, layer, **options)
        except NotApplicableError as error:
            skipped[name] = str(error)
    layers = [layer for each in live.values() for layer in each.layers]
    cut = any(each.by_autograd for each in live.values())
    for index in objective.indices():
        with watching(layers, cut=cut) as calls, torch.set_grad_enabled(cut):
            outputs, targets = objective.outputs_and_targets(index)
        for name in list(live):
            try:
                live[name].add(calls, outputs, targets, objective.shares(index))
            except NotApplicableError as error:
                skipped[name] = str(error)
                del live[name]
    notes = {name: each.note for name, each in live.items() if each.note}
    return Report({name: each.result() for name, each in live.items()}, skipped, notes)
