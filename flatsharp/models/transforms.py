"""Changes to a trained network's weights that leave its predictions as they are."""

import torch
from torch import nn


@torch.no_grad()
def rescale_blocks(model: nn.Module, factor: float) -> None:
    """Dinh et al.'s (2017) rescaling, in every block of a ResNet in eval mode.

    The batch norm before a block's inner ReLU is multiplied by `factor` and the convolution after
    it divided, which leaves the function unchanged.
    """
    blocks = [m for m in model.modules() if hasattr(m, "bn1") and hasattr(m, "conv2")]
    if not blocks:
        raise ValueError("the rescaling needs a ResNet, and this network has no basic block")
    for block in blocks:
        block.get_parameter("bn1.weight").mul_(factor)
        block.get_parameter("bn1.bias").mul_(factor)
        block.get_parameter("conv2.weight").div_(factor)


@torch.no_grad()
def scale_logits(model: nn.Module, factor: float, inputs: torch.Tensor) -> None:
    """Multiply the logits by `factor`, in the last Linear layer; `inputs` are to check that."""
    expected = factor * model(inputs)
    for head in [m for m in model.modules() if isinstance(m, nn.Linear)][-1:]:
        for parameter in head.parameters():
            parameter.mul_(factor)
    if (model(inputs) - expected).abs().max() > 1e-3 * expected.abs().max():
        raise ValueError("scaling the logits needs a model whose last Linear layer gives them")
