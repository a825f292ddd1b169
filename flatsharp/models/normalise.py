"""The first layer of every image network."""

import torch
from torch import Tensor, nn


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
