"""The networks. Those for images take pixels in [0, 1], and normalise them themselves."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from flatsharp import register
from flatsharp.models import mlp, resnet, vgg, vit  # noqa: F401
from flatsharp.models.pretrained import torchvision_network


class Normalise(nn.Module):
    """Standardise pixels with mean 0.5 and σ 0.5, or with ImageNet's statistics."""

    mean: Tensor
    std: Tensor

    def __init__(self, imagenet: bool) -> None:
        super().__init__()
        mean, std = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)) if imagenet else ((0.5,), (0.5,))
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std


def build_model(
    name: str,
    input_shape: tuple[int, ...],
    outputs: int,
    width: int,
    seed: int = 0,
    imagenet_statistics: bool = False,
    torchvision_shape: bool = False,
) -> nn.Module:
    """A registered network, whose initial weights depend on `seed` and its shape alone.

    `torchvision_shape` gives torchvision's ImageNet network, for `pretrained.load_pretrained`.
    """
    part = register.model.find(name)
    if part.normalise and (len(input_shape) != 3 or input_shape[2] <= 4 < input_shape[0]):
        raise part.error(f"takes images as channels × height × width, not {input_shape}")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if torchvision_shape:
            body = torchvision_network(name, outputs)
        elif not isinstance(
            body := part(input_shape, outputs, part.checked("width", width)), nn.Module
        ):
            raise part.error(f"returned {type(body).__name__}, not an nn.Module")
    if not part.normalise:
        return body
    return nn.Sequential(OrderedDict(normalise=Normalise(imagenet_statistics), body=body))
