"""Convolution and eval-mode batch norm, rewritten so that their second derivatives are cheap.

torch differentiates a convolution's gradient by convolving with the batch and channel axes
swapped, and a batch norm's by a formula made for training mode. The functions here are the same.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


@contextmanager
def fast_layers(model: nn.Module) -> Iterator[None]:
    """Reroute the model's stock Conv2d and BatchNorm2d layers. Subclasses are left alone."""
    with ExitStack() as stack:
        for module in model.modules():
            if "forward" in vars(module):
                continue
            if type(module) is nn.BatchNorm2d and module.weight is not None:
                vars(module)["forward"] = partial(_batch_norm, module)
            elif type(module) is nn.Conv2d and _is_padded_plainly(module):
                vars(module)["forward"] = partial(_convolve, module)
            else:
                continue
            stack.callback(vars(module).pop, "forward")
        yield


def _is_padded_plainly(layer: nn.Conv2d) -> bool:
    return layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def _batch_norm(layer: Any, input: Tensor) -> Tensor:
    scale = layer.weight * (layer.running_var + layer.eps).rsqrt()
    shift = (0 if layer.bias is None else layer.bias) - layer.running_mean * scale
    return (input * scale[:, None, None]).add_(shift[:, None, None])


def _convolve(layer: nn.Conv2d, input: Tensor) -> Tensor:
    if input.ndim != 4:
        return nn.Conv2d.forward(layer, input)
    geometry = (layer.stride, layer.padding, layer.dilation, layer.groups)
    result = _Convolution.apply(input, layer.weight, geometry)
    return result if layer.bias is None else result + layer.bias[:, None, None]


def _pull_back(
    slope: Tensor, input: Tensor, weight: Tensor, geometry: tuple, wanted: tuple[bool, ...]
) -> tuple:
    """The gradients in the input and in the weight, each None unless wanted."""
    stride, padding, dilation, groups = geometry
    found = torch.ops.aten.convolution_backward(
        slope, input, weight, None, stride, padding, dilation, False, (0, 0), groups,
        (*wanted, False),
    )  # fmt: skip
    return tuple(part if want else None for part, want in zip(found[:2], wanted, strict=True))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, geometry: tuple) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.geometry = geometry
        return functional.conv2d(input, weight, None, *geometry)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple:
        wanted = ctx.needs_input_grad[:2]
        return *_ConvolutionGradient.apply(slope, *ctx.saved_tensors, ctx.geometry, wanted), None


class _ConvolutionGradient(torch.autograd.Function):
    """⟨slope, conv(input, weight)⟩ is linear in each, so every derivative is a stock kernel."""

    @staticmethod
    def forward(
        ctx: Any, slope: Tensor, input: Tensor, weight: Tensor, geometry: tuple, wanted: tuple
    ) -> tuple:
        ctx.save_for_backward(slope, input, weight)
        ctx.geometry = geometry
        ctx.set_materialize_grads(False)
        return _pull_back(slope, input, weight, geometry, wanted)

    @staticmethod
    def backward(ctx: Any, input_step: Tensor | None, weight_step: Tensor | None) -> tuple:
        slope, input, weight = ctx.saved_tensors
        in_slope = None
        for left, right in ((input, weight_step), (input_step, weight)):
            if left is not None and right is not None:
                term = functional.conv2d(left, right, None, *ctx.geometry)
                in_slope = term if in_slope is None else in_slope.add_(term)
        wanted = (
            ctx.needs_input_grad[1] and weight_step is not None,
            ctx.needs_input_grad[2] and input_step is not None,
        )
        in_input, in_weight = _pull_back(
            slope,
            input if input_step is None else input_step,
            weight if weight_step is None else weight_step,
            ctx.geometry,
            wanted,
        )
        return in_slope, in_input, in_weight, None, None
