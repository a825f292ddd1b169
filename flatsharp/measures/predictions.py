"""A model's outputs on a data set, and the study's measures that need nothing else.

Those are the accuracy on clean and on corrupted images, the predicted classes, and the factor by
which a run's logits were scaled.
"""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from flatsharp import register
from flatsharp.measures._objective.batches import Batch
from flatsharp.measures._objective.checks import require_finite
from flatsharp.measures._objective.objective import Objective, objective_of
from flatsharp.measures._objective.randomness import rewound
from flatsharp.measures.results import Result, Run


def predict_logits(model: nn.Module, data: Any) -> Tensor:
    """A model's outputs on all the data, computed in eval mode and in true float32.

    Args:
        model: Any module. It is left as it was.
        data: Batches, as `measure` takes them.

    Returns:
        A float32 tensor on the CPU, with a row for each example in the order of `data`.

    >>> data = [(torch.ones(4, 2), torch.zeros(4)), (torch.ones(1, 2), torch.zeros(1))]
    >>> predict_logits(nn.Linear(2, 3), data).shape
    torch.Size([5, 3])
    """
    with objective_of(model, data) as objective:
        return _logits(objective, objective.batches)


def _logits(objective: Objective, batches: list[Batch]) -> Tensor:
    parts = [
        objective.runner.outputs(batch.inputs, len(batch), index).float()
        for index, batch in enumerate(batches)
    ]
    logits = torch.cat(parts).cpu()
    require_finite(logits)
    return logits


def _share_correct(logits: Tensor, labels: Tensor) -> float:
    return int((logits.argmax(1) == labels).sum()) / len(labels)


@register.measure("accuracy", takes="run", needs="classes", unit="difference")
def _accuracy(run: Run) -> Result:
    """The share of examples that are classified correctly."""
    return {"value": _share_correct(run.logits, run.targets)}


@register.measure("predictions", takes="run", unit=None, needs="classes", split="test")
def _predictions(run: Run) -> Result:
    """The predicted class of each example."""
    return {"detail": run.logits.argmax(1).tolist()}


@register.measure(
    "corruption_accuracy",
    label="Corruption accuracy (%)",
    takes="run",
    needs="corruptions",
    split="test",
    unit="difference",
    cost=70,
)
def _corruption_accuracy(run: Run) -> Result:
    """The accuracy in per cent for each corruption and severity, and the mean of those."""
    cells = []
    corrupted_sets = iter(run.corruptions)
    first = next(corrupted_sets)
    _, _, first_split = first
    # Preparing the model takes longer than a pass over a small set, so it is done once for all.
    first_batches = run.batch(first_split.images, first_split.labels)
    with objective_of(run.model, first_batches) as objective:
        for name, severity, split in chain([first], corrupted_sets):
            batches = objective.other_batches(run.batch(split.images, split.labels))
            # A model that draws random numbers gets the same ones for every set.
            with rewound(objective.runner.fresh_generators):
                logits = _logits(objective, batches)
            cells.append((name, severity, 100 * _share_correct(logits, split.labels)))
    mean = sum(accuracy for *_, accuracy in cells) / len(cells)
    return {"value": mean, "detail": {"source": run.corruptions.source, "cells": cells}}


@register.measure("logit_scale", takes="run", needs="classes")
def _logit_scale(run: Run) -> Result:
    """The factor by which the run's logits are scaled to its rung."""
    return {"value": run.logit_scale}
