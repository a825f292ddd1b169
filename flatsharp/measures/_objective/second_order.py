"""Stand-ins for the fused operations whose second derivative torch lacks or gets wrong."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    # The fused kernel's second derivative treats the norm as a constant, and raises no error.
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    result = functional.relu6(input + 3) / 6
    return input.copy_(result) if inplace else result


_STAND_INS: dict[Callable, Callable] = {
    torch._weight_norm: _weight_norm,
    functional.hardsigmoid: _hardsigmoid,
}


class _Substitute(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return _STAND_INS.get(func, func)(*args, **(kwargs or {}))


@contextmanager
def unfused() -> Iterator[None]:
    """Compute attention, weight normalisation and the hard sigmoid from elementary operations."""
    with sdpa_kernel(SDPBackend.MATH), _Substitute():
        yield
