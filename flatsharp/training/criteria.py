"""What training minimises. Each criterion gives one batch's loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from flatsharp import register
from flatsharp.register import Positive


def task_loss(outputs: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    """Cross-entropy for class labels, and squared error for any other targets."""
    loss = functional.mse_loss if targets.is_floating_point() else functional.cross_entropy
    return loss(outputs, targets, reduction=reduction)


@register.criterion("plain")
def plain(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return task_loss(model(inputs).float(), targets)


@register.criterion("fam", label="FAM", cost=1.05)
def fam(model: nn.Module, inputs: Tensor, targets: Tensor, strength: Positive = 1.0) -> Tensor:
    """Relative-flatness training (Adilova et al., 2023), for a classifier that ends in a Linear.

    Cross-entropy plus `strength` × the batch's `relative_flatness` / the number of features. The
    gradient flows through the features' standard deviations.
    """
    head = next((m for m in reversed([*model.modules()]) if isinstance(m, nn.Linear)), nn.Linear)
    calls: list[tuple[Tensor, Tensor]] = []
    if isinstance(head, nn.Linear):
        with head.register_forward_hook(lambda _, given, made: calls.append((given[0], made))):
            logits = model(inputs)
    if len(calls) != 1 or calls[0][1] is not logits or logits.ndim != 2 or targets.ndim != 1:
        raise ValueError("fam needs class labels, and logits straight from the model's last Linear")
    with torch.autocast(logits.device.type, enabled=False):
        weight = head.weight
        features, logits = calls[0][0].to(weight.dtype), logits.to(weight.dtype)
        variance, probabilities = features.var(0, correction=0), logits.softmax(1)
        varies = variance > (4 * torch.finfo(weight.dtype).eps * features.mean(0)).square()
        lengths = features.square() @ (varies / torch.where(varies, variance, 1))
        spread = probabilities @ weight.square() - (probabilities @ weight).square()
        flatness = (lengths * (spread @ (varies * variance))).mean()
        return functional.cross_entropy(logits, targets) + strength * flatness / weight.shape[1]
