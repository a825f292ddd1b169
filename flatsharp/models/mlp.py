"""The network of the toy objectives and the circles."""

import math

from torch import nn

from flatsharp import register


@register.model("mlp", label="MLP")
def mlp(input_shape: tuple[int, ...], outputs: int, width: int) -> nn.Sequential:
    """Two hidden ReLU layers of `width` units."""
    return nn.Sequential(
        *[nn.Flatten()] * (len(input_shape) > 1),
        nn.Linear(math.prod(input_shape), width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, outputs),
    )
