"""The Fisher-Rao norm (Liang et al., 2019): the paper's closed form, and the definition."""

import math

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from flatsharp import register
from flatsharp.measures._objective.checks import NotApplicableError
from flatsharp.measures._objective.derivatives import gradients
from flatsharp.measures._objective.objective import Objective
from flatsharp.measures._objective.output_layer import LayerCall
from flatsharp.measures.loss import OnePass
from flatsharp.measures.results import Measurement


@register.measure("fisher_rao", label="Fisher-Rao norm", takes="pass")
class FisherRao(OnePass):
    """(K + 1)·rms⟨∂ℓ/∂z, z⟩, gathered batch by batch from the outputs z.

    K counts the model's Linear, Conv and Embedding modules.
    """

    def __init__(self, objective: Objective, named: nn.Linear | None) -> None:
        super().__init__(objective, named)
        layers = nn.Linear | _ConvNd | nn.Embedding | nn.EmbeddingBag
        self._depth = sum(isinstance(module, layers) for module in objective.model.modules())
        if not self._depth:
            raise NotApplicableError(
                "the model has no Linear, Conv or Embedding module to count; use fisher_rao_exact"
            )

    def add(self, calls: list[LayerCall], outputs: Tensor, targets: Tensor) -> None:
        outputs = outputs.detach().requires_grad_()
        with torch.enable_grad():
            loss = self._objective.loss.each(outputs, targets).sum()
        if not loss.requires_grad:
            raise NotApplicableError("the loss function has no gradient in the outputs")
        products = gradients([loss], [outputs])[0] * outputs.detach()
        self._sums.append(products.reshape(len(outputs), -1).sum(1).square().sum())

    def result(self) -> Measurement:
        return Measurement((self._depth + 1) * math.sqrt(self._objective.mean(self._sums)))


@register.measure("fisher_rao_exact", label="Fisher-Rao (exact)", takes="objective", cost=3.5)
def fisher_rao_exact(objective: Objective) -> Measurement:
    """rms⟨∇θℓ, θ⟩ over examples: √(θᵀFθ) for the empirical Fisher matrix F.

    One Jacobian-vector product gives a whole batch. It is taken as the derivative in u of
    ⟨∇θ Σ u_n·ℓ_n, θ⟩, because many of torch's layers have no forward mode.
    """
    sums, theta = [], [weight.detach() for weight in objective.weights]
    with objective.twice_differentiable():
        for index in objective.indices():
            losses = objective.losses(index)
            shares = torch.ones_like(losses, requires_grad=True)
            gradient = gradients([losses], objective.weights, [shares], again=True)
            sums.append(gradients(gradient, [shares], theta)[0].square().sum())
    return Measurement(math.sqrt(objective.mean(sums)))
