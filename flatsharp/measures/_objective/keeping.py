"""An objective that outlives the call that made it, while the user goes on with the model."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import nn

from flatsharp.measures._objective.batches import map_tensors
from flatsharp.measures._objective.objective import Objective, objective_of
from flatsharp.measures._objective.precision import exact_arithmetic
from flatsharp.measures._objective.progress import Progress
from flatsharp.measures._objective.randomness import derived_seed, global_generators, seeded_globals

CHANGED = "the model or the loss function has changed since this was made, in {}: make it again"


class KeptObjective:
    """Copies of the weights, the buffers and the data, and each module's attributes as borrowed."""

    def __init__(
        self, model: nn.Module, data: Any, loss: Any, seed: int, progress: bool | None
    ) -> None:
        data = map_tensors(lambda tensor: tensor.detach().clone(), data)  # loaders' are copied too
        with objective_of(model, data, loss, seed, progress) as objective:
            self._first_loss = float(objective.losses(0).sum())
            self._modules = [
                (module, type(module), {k: _copied(v) for k, v in vars(module).items()})
                for module in objective.model.modules()
            ]
            tensors = chain(objective.model.parameters(), objective.model.buffers())
            self._devices = {tensor.device for tensor in tensors}
        self._objective, self._seed, self._progress = objective, seed, progress

    @contextmanager
    def resumed(self, label: str) -> Iterator[Objective]:
        """Borrow the model again, as it was then. It and torch are as they are now on exit."""
        if any(type(module) is not kind for module, kind, _ in self._modules):
            raise ValueError(CHANGED.format("the class of a layer"))
        objective, generators = self._objective, global_generators(self._devices)
        objective.progress = Progress(self._progress if label else False)
        objective.progress.label = label
        recurrent = any(issubclass(kind, nn.RNNBase) for _, kind, _ in self._modules)
        present = [module.__dict__ for module, _, _ in self._modules]
        try:
            for module, _, attributes in self._modules:
                object.__setattr__(module, "__dict__", dict(attributes))
            with (
                exact_arithmetic(self._devices, recurrent=recurrent),
                seeded_globals(derived_seed(self._seed, "data"), generators),
            ):
                loss = float(objective.losses(0).sum())
                if not math.isclose(loss, self._first_loss, rel_tol=1e-4):
                    raise ValueError(CHANGED.format("something other than weights and buffers"))
                yield objective
        finally:
            for (module, _, _), attributes in zip(self._modules, present, strict=True):
                object.__setattr__(module, "__dict__", attributes)


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, dict) else value  # layers and hooks may be added
