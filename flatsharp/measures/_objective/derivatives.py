"""Differentiation that says so when a model's operations do not allow it."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from flatsharp.measures._objective.checks import NotApplicableError
from flatsharp.measures._objective.randomness import normal_like, stream

STEP = 1e-8  # of a finite difference, relative to the variables
_UNSUPPORTED = re.compile(
    "not implemented|differentiate twice|use_reentrant|modified by an inplace", re.IGNORECASE
)


@contextmanager
def recording(variables: Sequence[Tensor]) -> Iterator[None]:
    """Record gradients in these tensors."""
    before = [variable.requires_grad for variable in variables]
    try:
        for variable in variables:
            variable.requires_grad_(True)
        with torch.enable_grad():
            yield
    finally:
        for variable, flag in zip(variables, before, strict=True):
            variable.requires_grad_(flag)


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


def graph_nodes(tensors: Sequence[Tensor], stop: Tensor | None = None) -> Iterator[Any]:
    """Each node of the autograd graph behind these tensors, short of those behind `stop`."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = {None, None if stop is None else stop.grad_fn}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += [parent for parent, _ in node.next_functions]


def leaves(tensors: Sequence[Tensor], stop: Tensor | None = None) -> set[int]:
    """The ids of the variables that autograd would reach from these tensors."""
    return {id(node.variable) for node in graph_nodes(tensors, stop) if hasattr(node, "variable")}


def matches_differences(
    function: Callable[[], Tensor], variables: Sequence[Tensor], order: int
) -> bool:
    """Whether autograd's derivative of that order agrees with a finite difference, in float64.

    It is taken along a random direction, from a point beside the present one, which may lie on a
    kink. A step can still cross one, so a disagreement counts only if it comes three times.
    """
    homes, generator = [variable.data for variable in variables], stream(0, "differences")
    sizes = [float(home.norm()) / max(home.numel(), 1) ** 0.5 or 0.01 for home in homes]

    def draw() -> list[Tensor]:
        return [normal_like(h, generator).mul_(s) for h, s in zip(homes, sizes, strict=True)]

    def length(parts: Sequence[Tensor]) -> float:
        return sum((s * float(p.norm())) ** 2 for p, s in zip(parts, sizes, strict=True)) ** 0.5

    def agrees() -> bool:
        direction, values, slopes = draw(), [], []
        exact: list[Tensor] = []
        for distance, second in ((1e-4, order == 2), (1e-4 + STEP, False)):
            for variable, home, part in zip(variables, homes, direction, strict=True):
                variable.data = home.add(part, alpha=distance)
            with recording(variables):
                value = function()
                slope = gradients([value], variables, again=second)
                exact = gradients(slope, variables, direction) if second else exact
            values.append(float(value.detach()))
            slopes.append([part.detach() for part in slope])
        if order == 1:
            pairs = zip(slopes[0] + slopes[1], direction * 2, strict=True)
            error = (values[1] - values[0]) / STEP - sum(float((g * v).sum()) for g, v in pairs) / 2
            return not abs(error) > 1e-4 * length(slopes[0]) + 1e-6 * (1 + abs(values[0]))
        errors = [(b - a).div_(STEP).sub_(h) for a, b, h in zip(*slopes, exact, strict=True)]
        return not length(errors) > 1e-4 * length(exact) + 1e-6 * (1 + length(slopes[0]))

    try:
        return any(agrees() for _ in range(3))
    finally:
        for variable, home in zip(variables, homes, strict=True):
            variable.data = home
