"""Multiplying any model's logits by a factor, for a while."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from flatsharp.measures._objective.checks import NotApplicableError
from flatsharp.measures._objective.nested import flat
from flatsharp.measures._objective.objective import Objective
from flatsharp.measures._objective.output_layer import are_logits

WITHOUT_LOGITS = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss)


@dataclass(frozen=True)
class LogitScale:
    """The layer that gives the logits. The factor goes into its weights, or onto its result."""

    layer: nn.Module
    in_weights: bool

    @contextmanager
    def at(self, scale: float) -> Iterator[None]:
        """Hold the logits at `scale` times their own. No tensor of the model is written to."""
        with ExitStack() as stack:
            if scale != 1 and self.in_weights:
                for weight in self.layer.parameters():
                    stack.callback(setattr, weight, "data", data := weight.data)
                    weight.data = scale * (data.float() if data.element_size() < 4 else data)
            elif scale != 1:
                stack.enter_context(self.layer.register_forward_hook(lambda *call: scale * call[2]))
            yield


def logit_scale_of(objective: Objective, loss: Any) -> LogitScale:
    """Find the first layer whose result is the logits, and try that halving it halves them."""

    if objective.loss.name in ("mse", "model") or isinstance(loss, WITHOUT_LOGITS):
        raise NotApplicableError(
            "equal_loss scales logits, and this loss is not known to take any: leave equal_loss "
            "out, and compare checkpoints that were saved at the same loss"
        )

    def logits() -> Tensor:
        return flat(objective.outputs_and_targets(0)[0])

    def watch(layer: nn.Module, _: Any, result: Any) -> None:
        if are_logits(result, expected):
            layers.append(layer)

    expected = logits()
    layers: list[nn.Module] = []
    with ExitStack() as stack:
        for module in objective.model.modules():
            stack.enter_context(module.register_forward_hook(watch))
        logits()
    for layer in layers:
        plain = isinstance(layer, nn.Linear | nn.modules.conv._ConvNd) and not [*layer.children()]
        if not plain and expected.min() >= 0 and expected.max() <= 1:
            break  # probabilities
        way = LogitScale(layer, in_weights=plain)
        for each in (way, replace(way, in_weights=False)):  # the weights may be tied to others
            with each.at(0.5):
                if are_logits(2 * logits(), expected):
                    return each
    raise NotApplicableError(
        "no layer's result is the model's logits: end the model with such a layer, and leave any "
        "sigmoid or softmax to the loss"
    )
