"""The ways in which models take their inputs and hand back their outputs."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

_WRONG_SHAPE = re.compile(r"shape|size of tensor|input size|channels|Expected \dD")


def call(model: nn.Module, inputs: Any) -> Tensor:
    """Run the model, unpacking a dict or tuple of inputs if `forward` takes them so."""
    try:
        return _main_output(_forward(model, inputs))
    except RuntimeError as error:
        if not _WRONG_SHAPE.search(str(error)):
            raise
        given = f"inputs of shape {tuple(inputs.shape)}" if isinstance(inputs, Tensor) else "inputs"
        raise ValueError(
            f"the model cannot take these {given}: give batches as in training ({error})"
        ) from error


def _forward(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        if _accepts(model, **inputs):
            return model(**inputs)
        if len(inputs) == 1:
            (inputs,) = inputs.values()
        elif not _takes_one_argument(model):
            raise TypeError(
                f"the batch has the keys {list(inputs)}, which do not fit "
                f"forward{inspect.signature(model.forward)}: drop or rename the others"
            )
    elif type(inputs) in (list, tuple) and _accepts(model, *inputs):
        return model(*inputs)
    return model(inputs)


def _accepts(model: nn.Module, /, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _takes_one_argument(model: nn.Module) -> bool:
    return len(inspect.signature(model.forward).parameters) == 1


def _main_output(output: Any) -> Tensor:
    found = output
    if isinstance(output, Mapping):
        found = output.get("logits", output.get("out"))
    elif hasattr(output, "logits"):
        found = output.logits
    elif isinstance(output, list | tuple) and output:
        found = output[0]
    if not isinstance(found, Tensor) or not found.is_floating_point():
        kind = found.dtype if isinstance(found, Tensor) else type(output).__name__
        raise TypeError(
            "the model must return a floating-point tensor, a tuple that starts with one, or an "
            f"object or dict with `logits`, not {kind}: wrap it in a module that does"
        )
    return found
