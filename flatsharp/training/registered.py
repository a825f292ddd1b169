"""From what a user's data set function returns to checked tensors and an augmentation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from flatsharp.data.augment import Augmentation
from flatsharp.measures._objective.randomness import seeded_globals
from flatsharp.register import Part


@dataclass(frozen=True)
class _ByFunction:
    function: Callable[[Tensor, Generator], Tensor]

    def draw(self, count: int, generator: Generator) -> Tensor:
        return torch.randint(2**62, (count,), generator=generator)

    def apply(self, pixels: Tensor, draws: Tensor) -> Tensor:
        with seeded_globals(int(draws[0]) % 2**32, [torch.default_generator]):
            return self.function(pixels.cpu().clone(), torch.default_generator).to(pixels.device)


def augmentation_of(part: Part) -> Augmentation | None:
    given = part.augmentation
    if given is None or (hasattr(given, "draw") and hasattr(given, "apply")):
        return given
    if not callable(given):
        raise part.error(f"has the augmentation {given!r}; give a function of (inputs, generator)")
    return _ByFunction(given)


def splits_of(part: Part) -> list[tuple[Tensor, Tensor]]:
    """The training and the test examples. Global generators are seeded, so every process agrees."""
    with seeded_globals(0, [torch.default_generator]):
        given = part()
    try:
        (x, y), (x_test, y_test) = given
        x, y, x_test, y_test = map(_tensor, (x, y, x_test, y_test))
    except (TypeError, ValueError, RuntimeError) as error:
        wanted = "(x_train, y_train), (x_test, y_test) as tensors or arrays"
        raise part.error(f"must return {wanted} ({error})") from None
    splits = []
    for inputs, targets in ((x, y), (x_test, y_test)):
        shapes = f"inputs of shape {tuple(inputs.shape)} and targets of {tuple(targets.shape)}"
        real = targets.is_floating_point()
        if inputs.ndim < 2 or inputs.shape[:1] != targets.shape[:1] or len(inputs) < 2:
            raise part.error(f"gave {shapes}; both need a row for each of two or more examples")
        if (inputs.shape[1:], inputs.dtype, real) != (x.shape[1:], x.dtype, y.is_floating_point()):
            raise part.error("gave training and test examples of different shapes or types")
        if inputs.dtype == torch.uint8 and inputs.shape[3] <= 4 < inputs.shape[1]:
            raise part.error(f"gave {shapes}; images are N × C × H × W, so move the channels")
        if not (inputs.isfinite().all() and targets.isfinite().all()):
            raise part.error("gave values that are NaN or infinite")
        if not real and (targets.ndim != 1 or targets.min() < 0 or y.max() < 1):
            raise part.error(f"gave {shapes}; labels are one number each, of classes 0, 1, …")
        if real and targets.ndim != 2:
            raise part.error(f"gave {shapes}; give integer labels, or a row of values for each")
        splits.append((inputs, targets if real else targets.long()))
    return splits


def _tensor(values: Any) -> Tensor:
    tensor = torch.as_tensor(values).detach().cpu().contiguous()
    if tensor.dtype == torch.uint8 and tensor.ndim == 4:  # images
        return tensor
    return tensor.float() if tensor.is_floating_point() else tensor.long()
