"""The three measures that share a single forward pass."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from flatsharp.measures.checks import NotApplicableError
from flatsharp.measures.fisher_rao import FisherRao
from flatsharp.measures.objective import Objective
from flatsharp.measures.output_layer import watching
from flatsharp.measures.relative_flatness import RelativeFlatness
from flatsharp.measures.results import Measurement, Report


def one_pass(objective: Objective, names: Collection[str], layer: nn.Linear | None) -> Report:
    """`loss`, and whichever of `fisher_rao` and `relative_flatness` are named and apply."""
    skipped: dict[str, str] = {}

    def wanted(name: str) -> bool:
        return name in names and name not in skipped

    @contextmanager
    def attempting(name: str) -> Iterator[None]:
        try:
            yield
        except NotApplicableError as error:
            skipped[name] = str(error)

    layers, cut, sums = [], False, []
    if wanted("fisher_rao"):
        with attempting("fisher_rao"):
            fisher = FisherRao(objective)
    if wanted("relative_flatness"):
        with attempting("relative_flatness"):
            flatness = RelativeFlatness(objective, layer)
            layers, cut = [flatness.layer], flatness.by_autograd
    for index in objective.indices():
        with watching(layers, cut=cut) as calls, torch.set_grad_enabled(cut):
            outputs, targets = objective.outputs_and_targets(index)
        sums.append(objective.loss.each(outputs, targets).detach().sum())
        if wanted("fisher_rao"):
            with attempting("fisher_rao"):
                fisher.add(outputs, targets)
        if wanted("relative_flatness"):
            with attempting("relative_flatness"):
                flatness.add(calls, outputs, targets)

    found = {"loss": Measurement(objective.mean(sums))}
    if wanted("fisher_rao"):
        found["fisher_rao"] = fisher.result()
    if wanted("relative_flatness"):
        found["relative_flatness"] = flatness.result()
    return Report(found, skipped)
