"""Differentiation that says so when a model's operations do not allow it."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from flatsharp.measures._objective.checks import NotApplicableError

_UNSUPPORTED = re.compile(
    "not implemented|differentiate twice|use_reentrant|modified by an inplace", re.IGNORECASE
)


def gradients(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor] | None = None,
    *,
    again: bool = False,
    keep: bool = False,
) -> list[Tensor]:
    """The gradient of Σ⟨weight, output⟩ in each input, zero where nothing depends on it.

    With `again` the result can be differentiated in turn. With `keep` the graph is not freed.
    """
    live = [index for index, output in enumerate(outputs) if output.requires_grad]
    if not live:
        return [torch.zeros_like(tensor) for tensor in inputs]
    try:
        found = torch.autograd.grad(
            [outputs[index] for index in live],
            inputs,
            None if weights is None else [weights[index] for index in live],
            retain_graph=keep or again,
            create_graph=again,
            allow_unused=True,
        )
    except RuntimeError as error:
        if not isinstance(error, NotImplementedError) and not _UNSUPPORTED.search(str(error)):
            raise
        raise NotApplicableError(f"torch cannot take the derivative it needs ({error})") from error
    result = [
        torch.zeros_like(tensor) if gradient is None else gradient
        for tensor, gradient in zip(inputs, found, strict=True)
    ]
    # torch would pass over such a node in silence, and give a wrong second derivative.
    if again and any(node.name() == "torch::autograd::Error" for node in graph_nodes(result)):
        raise NotApplicableError(
            "it needs second derivatives, and the model has a once_differentiable operation"
        )
    return result


def graph_nodes(tensors: Sequence[Tensor]) -> Iterator[Any]:
    """Each node of the autograd graph behind these tensors."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += [parent for parent, _ in node.next_functions]
