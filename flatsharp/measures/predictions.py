"""A model's outputs on a data set, under the same conditions as the measures."""

from typing import Any

import torch
from torch import Tensor, nn

from flatsharp.measures.checks import require_finite
from flatsharp.measures.objective import objective_of


def predict_logits(model: nn.Module, data: Any) -> Tensor:
    """The outputs in eval mode and true float32, on the CPU, in the order of `data`.

    >>> data = [(torch.ones(4, 2), torch.zeros(4)), (torch.ones(1, 2), torch.zeros(1))]
    >>> predict_logits(nn.Linear(2, 3), data).shape
    torch.Size([5, 3])
    """
    with objective_of(model, data) as objective:
        parts = [
            objective.run(batch.inputs, len(batch), index).float()
            for index, batch in enumerate(objective.batches)
        ]
        logits = torch.cat(parts).cpu()
    require_finite(logits)
    return logits
