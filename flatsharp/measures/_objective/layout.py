"""Moving a borrowed model to channels-last, in which CPU convolutions are about 1.5× as fast."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from flatsharp.measures._objective.checks import is_close


def try_channels_last(model: nn.Module, probe: Callable[[], Tensor], known: Tensor | None) -> None:
    """Change the layout of the convolutions' weights, unless that upsets what `probe` returns.

    Models that call `.view` on activations fail in channels-last, and are left as they are.
    `known` is what `probe` would return now, if that is known.
    """
    if any(map(_crashes_in_channels_last, model.modules())):
        return
    weights = [
        weight
        for module in model.modules()
        if isinstance(module, nn.Conv2d)
        for weight in module.parameters(recurse=False)
        if weight.ndim == 4 and weight.is_cpu
    ]
    if all(weight.is_contiguous(memory_format=torch.channels_last) for weight in weights):
        return
    expected = probe() if known is None else known
    before = [weight.data for weight in weights]
    for weight in weights:
        weight.data = weight.data.to(memory_format=torch.channels_last)
    try:
        unchanged = is_close(probe(), expected)
    except (RuntimeError, ValueError, AssertionError):
        unchanged = False
    if not unchanged:
        for weight, data in zip(weights, before, strict=True):
            weight.data = data


def _crashes_in_channels_last(module: nn.Module) -> bool:
    """On the CPU, the backward pass of a strided 1 × 1 convolution corrupts the heap when it has
    fewer channels than a vector register holds (seen in torch 2.14.1 on AVX2, under 8)."""
    return (
        isinstance(module, nn.Conv2d)
        and module.kernel_size == (1, 1)
        and module.stride != (1, 1)
        and module.in_channels < 16 * module.groups
    )
