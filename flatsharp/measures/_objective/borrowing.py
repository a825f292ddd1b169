"""Working on a user's model without changing it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from flatsharp.measures._objective.precision import off_mps
from flatsharp.measures._objective.state import Outfit, attributes


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside any data-parallel and compiled wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = getattr(model, "_orig_mod", None)
    return model if inner is None else unwrapped(inner)


@contextmanager
def borrowed(model: nn.Module) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Put the model in eval mode on copies of its tensors, in float32 at least.

    Yields (original, copy) for each trainable parameter, a tied one once. The originals are never
    written to or differentiated, and every module gets its attributes back on exit. Unlike a deep
    copy of the model, this works with `weight_norm`, patched methods and unpicklable attributes.
    """
    for name, module in model.named_modules():
        _require_measurable(name or type(module).__name__, module)
    copies: dict[int, Tensor] = {}
    trainable: list[tuple[Tensor, Tensor]] = []

    def copy_of(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        if id(tensor) not in copies:
            short = tensor.is_floating_point() and tensor.element_size() < 4
            working = off_mps(tensor.detach())
            working = working.float() if short else working.clone()
            if isinstance(tensor, nn.Parameter):
                working = nn.Parameter(working, requires_grad=False)
                if tensor.requires_grad:
                    trainable.append((tensor, working))
            copies[id(tensor)] = working
        return copies[id(tensor)]

    with Outfit(model).worn():
        for module in model.modules():
            for key, value in attributes(module).items():
                if isinstance(value, Tensor) and not value.requires_grad:
                    vars(module)[key] = copy_of(value)
            # Not `model.eval()`: an overridden `train` may merge weights, or keep dropout on.
            vars(module).update(
                training=False,
                _parameters={name: copy_of(tensor) for name, tensor in module._parameters.items()},
                _buffers={name: copy_of(tensor) for name, tensor in module._buffers.items()},
            )
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                module.sparse = module.scale_grad_by_freq = False
            if isinstance(module, nn.RNNBase):  # these keep a second list of their weights
                module._flat_weights = [
                    getattr(module, name, None) for name in module._flat_weights_names
                ]
        yield trainable


def _require_measurable(name: str, module: nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(f"{name!r} is TorchScript: pass the module that it was made from")
    if isinstance(module, _BatchNorm) and module.running_mean is None:
        raise ValueError(
            f"the batch norm {name!r} has no running statistics, so every measure would depend "
            "on how the examples are batched: build it with track_running_stats=True"
        )
    for parameter in module.parameters(recurse=False):
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name!r} has uninitialised parameters: run the model once first")
        if parameter.requires_grad and parameter.is_complex():
            raise TypeError(
                f"{name!r} has complex parameters: store them as real (torch.view_as_real)"
            )
