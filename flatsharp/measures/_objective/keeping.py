"""An objective that outlives the call that made it, while the user goes on with the model."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from itertools import chain
from typing import Any

from torch import nn

from flatsharp.measures._objective.batches import map_tensors
from flatsharp.measures._objective.objective import Objective, objective_of
from flatsharp.measures._objective.precision import exact_arithmetic
from flatsharp.measures._objective.progress import Progress
from flatsharp.measures._objective.randomness import derived_seed, global_generators, seeded_globals
from flatsharp.measures._objective.state import CONTAINERS, attributes, refill

CHANGED = "the model or the loss function has changed since this was made, in {}: make it again"


class KeptObjective:
    """Copies of the weights, the buffers and the data, and each module's attributes as borrowed."""

    def __init__(
        self, model: nn.Module, data: Any, loss: Any, seed: int, progress: bool | None
    ) -> None:
        data = map_tensors(lambda tensor: tensor.detach().clone(), data)  # loaders' are copied too
        with objective_of(model, data, loss, seed, progress) as objective:
            self._first_loss = float(objective.losses(0).sum())
            with objective.twice_differentiable():  # its checks read the user's own weights
                parts = objective.unflatten(objective.theta)
            names = {id(weight): name for name, weight in objective.model.named_parameters()}
            pairs = zip(objective.weights, parts, strict=True)
            self.shapes = {names[id(weight)]: part.shape for weight, part in pairs}
            self._modules = [(each, type(each), _own(each)) for each in objective.model.modules()]
            held = (v for module, _, _ in self._modules for v in attributes(module).values())
            self._contents = [(each, copy(each)) for each in held if isinstance(each, CONTAINERS)]
            tensors = chain(objective.model.parameters(), objective.model.buffers())
            self._devices = {tensor.device for tensor in tensors}
        self.objective, self._seed, self._progress = objective, seed, progress

    @contextmanager
    def resumed(self, label: str) -> Iterator[Objective]:
        """Borrow the model again, as it was then. It and torch are as they are now on exit."""
        if any(type(module) is not kind for module, kind, _ in self._modules):
            raise ValueError(CHANGED.format("the class of a layer"))
        objective, generators = self.objective, global_generators(self._devices)
        objective.progress = Progress(self._progress if label else False)
        objective.progress.label = label
        recurrent = any(issubclass(kind, nn.RNNBase) for _, kind, _ in self._modules)
        with ExitStack() as stack:
            for module, _, own in self._modules:
                stack.callback(object.__setattr__, module, "__dict__", vars(module))
                object.__setattr__(module, "__dict__", dict(own))
            for container, contents in self._contents:
                stack.callback(refill, container, copy(container))
                refill(container, contents)
            stack.enter_context(exact_arithmetic(self._devices, recurrent=recurrent))
            stack.enter_context(seeded_globals(derived_seed(self._seed, "data"), generators))
            if not math.isclose(objective.losses(0).sum(), self._first_loss, rel_tol=1e-4):
                raise ValueError(CHANGED.format("something other than weights and buffers"))
            yield objective


def _own(module: nn.Module) -> dict[str, Any]:
    """A module's attributes, with its own copies of torch's tables of layers and hooks."""
    plain, everything = attributes(module), vars(module)
    return {k: copy(v) if isinstance(v, dict) else v for k, v in everything.items()} | plain
