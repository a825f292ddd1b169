"""The optimisers. One that has an argument `momentum` is given the spec's."""

from torch import Tensor, optim

from flatsharp import register


@register.optimiser("sgd", label="SGD")
def sgd(parameters: list[Tensor], rate: float, decay: float, momentum: float = 0.9) -> optim.SGD:
    return optim.SGD(parameters, rate, momentum, weight_decay=decay, fused=True)


@register.optimiser("adam")
def adam(parameters: list[Tensor], rate: float, decay: float) -> optim.Adam:
    return optim.Adam(parameters, rate, weight_decay=decay, fused=True)


@register.optimiser("adamw", label="AdamW", version=2)  # stores may hold SGD runs under version 1
def adamw(parameters: list[Tensor], rate: float, decay: float) -> optim.AdamW:
    return optim.AdamW(parameters, rate, weight_decay=decay, fused=True)
