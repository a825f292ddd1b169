"""A model, its data and a loss, seen as one function L(θ). Every measure starts here."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from flatsharp.errors import whole_number
from flatsharp.measures._objective.batches import map_tensors, read_batches
from flatsharp.measures._objective.borrowing import borrowed, unwrapped
from flatsharp.measures._objective.calling import call
from flatsharp.measures._objective.checks import NotApplicableError, require_finite
from flatsharp.measures._objective.derivatives import gradients, graph_nodes
from flatsharp.measures._objective.layout import try_channels_last
from flatsharp.measures._objective.losses import Loss, LossFunction, resolve_loss
from flatsharp.measures._objective.precision import exact_arithmetic
from flatsharp.measures._objective.progress import Progress
from flatsharp.measures._objective.randomness import derived_seed, global_generators, seeded_globals
from flatsharp.measures._objective.second_order import unfused


class Objective:
    """The mean loss of a borrowed model over fixed batches. Make one with `objective_of`.

    θ is one flat vector of the trainable parameters, in the order of `model.parameters()`.
    """

    def __init__(
        self,
        model: nn.Module,
        trainable: list[tuple[Tensor, Tensor]],
        data: Any,
        loss: Loss,
        seed: int,
        generators: list[torch.Generator],
        progress: Progress,
    ) -> None:
        tensors = chain(model.parameters(), model.buffers())
        first = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
        self.device = torch.device("cpu") if first is None else first.device
        self.dtype = torch.float32 if first is None else first.dtype
        self.model, self.loss, self.progress = model, loss, progress
        self.batches = read_batches(data, self.device)
        self.count = sum(map(len, self.batches))
        self._trainable = trainable
        self._generators, self._seed = generators, derived_seed(seed, "model")
        self._targets: dict[int, Tensor] = {}
        self._has_run = False
        try_channels_last(model, self.probe)

    @cached_property
    def weights(self) -> list[Tensor]:
        """The working copies of the trainable parameters."""
        if not self._trainable:
            raise NotApplicableError(
                "the model has no trainable parameters; call model.requires_grad_() to count all"
            )
        return [copy for _, copy in self._trainable]

    @cached_property
    def theta(self) -> Tensor:
        """The model's own θ."""
        return self.flatten(self.weights)

    def flatten(self, parts: Sequence[Tensor]) -> Tensor:
        """One vector from a tensor for each trainable parameter."""
        return torch.cat([part.detach().reshape(-1).to(self.device) for part in parts])

    def unflatten(self, vector: Tensor) -> list[Tensor]:
        """A view of `vector` for each trainable parameter."""
        parts = vector.split([weight.numel() for weight in self.weights])
        return [part.view(weight.shape) for part, weight in zip(parts, self.weights, strict=True)]

    @contextmanager
    def displaced(self, step: Tensor) -> Iterator[None]:
        """Hold the model at θ + step."""
        home, moved, moved_parts = self._staging
        torch.add(self.theta, step, out=moved)
        try:
            torch._foreach_copy_(self.weights, moved_parts)
            yield
        finally:
            torch._foreach_copy_(self.weights, home)

    @cached_property
    def _staging(self) -> tuple[list[Tensor], Tensor, list[Tensor]]:
        """Views made once: on a small model, making them costs more than a forward pass."""
        moved = torch.empty_like(self.theta)
        return self.unflatten(self.theta), moved, self.unflatten(moved)

    @contextmanager
    def differentiable(self) -> Iterator[None]:
        """Record gradients in the weights."""
        weights = self.weights
        try:
            for weight in weights:
                weight.requires_grad_(True)
            with torch.enable_grad():
                yield
        finally:
            for weight in weights:
                weight.requires_grad_(False)

    @contextmanager
    def twice_differentiable(self) -> Iterator[None]:
        """Record gradients in the weights, through operations with sound second derivatives."""
        with self.differentiable(), unfused():
            yield

    @contextmanager
    def lent(self, seed: int) -> Iterator[tuple[nn.Module, list[tuple[Any, Tensor]]]]:
        """The model on fresh copies of its tensors, and copies of the batches, for users' code."""
        place = partial(self.placed, copy=True)
        batches = [map_tensors(place, (batch.inputs, batch.targets)) for batch in self.batches]
        with (
            self.differentiable(),
            borrowed(self.model) as trainable,
            seeded_globals(seed, self._generators),
        ):
            for _, copy in trainable:
                copy.requires_grad_()
            yield self.model, batches

    def indices(self) -> Iterator[int]:
        """The index of each batch, with progress."""
        return self.progress.range(len(self.batches))

    def run(self, inputs: Any, examples: int, draw: int = 0) -> Tensor:
        """The model's outputs in float64. One `draw` always gets the same global randomness."""
        for generator in self._generators:
            generator.manual_seed(self._seed + draw)
        # The copy protects the data from a model that works in place.
        inputs = map_tensors(lambda tensor: self.placed(tensor, copy=True), inputs)
        outputs = call(self.model, inputs) if self._has_run else self._first_run(inputs)
        if examples == 1 and outputs.shape[:1] != (1,):  # the model ends in .squeeze()
            outputs = outputs[None]
        if outputs.shape[:1] != (examples,):
            raise ValueError(
                f"the model's outputs have shape {tuple(outputs.shape)} for {examples} targets: "
                "inputs, outputs and targets must have one row for each example"
            )
        return outputs.double()

    def probe(self) -> Tensor:
        """The outputs for as few examples as can safely be cut from the data."""
        batch = self.batches[0]
        batch = batch[:2] if batch.is_divisible() else batch
        return self.run(batch.inputs, len(batch))

    def placed(self, tensor: Tensor, *, copy: bool = False) -> Tensor:
        """An input on the model's device and, if it is floating-point, in the model's type."""
        dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(self.device, dtype, copy=copy)

    def _first_run(self, inputs: Any) -> Tensor:
        """Run the model, and check that it computes with what it was lent."""
        with torch.enable_grad():
            outputs = call(self.model, inputs)
        originals = {id(original) for original, _ in self._trainable}
        if any(id(getattr(node, "variable", None)) in originals for node in graph_nodes([outputs])):
            raise ValueError(
                "the model reaches a parameter through a plain list, a closure or a stored view: "
                "read it from its module in `forward`, or hold it in an nn.ParameterList"
            )
        if outputs.element_size() < 4:
            warnings.warn(
                f"the model itself casts to {outputs.dtype}, whose rounding can swamp a measure: "
                "remove the cast or the autocast from its `forward`",
                stacklevel=1,
            )
        self._has_run = True
        return outputs if torch.is_grad_enabled() else outputs.detach()

    def outputs_and_targets(self, index: int) -> tuple[Tensor, Tensor]:
        """One batch's outputs, and its targets as the loss takes them. Checked the first time."""
        batch = self.batches[index]
        outputs = self.run(batch.inputs, len(batch), index)
        if index not in self._targets:
            require_finite(outputs)
            targets = batch.targets.to(outputs.device)
            self._targets[index] = self.loss.prepare(outputs.detach(), targets)
        return outputs, self._targets[index]

    def losses(self, index: int) -> Tensor:
        """The loss of each example in one batch."""
        return self.loss.each(*self.outputs_and_targets(index))

    def mean(self, sums: Sequence[Tensor]) -> float:
        """The mean over examples, from a sum for each batch. The host waits only here."""
        return float(torch.stack(list(sums)).sum()) / self.count

    def mean_loss(self) -> float:
        """L at the present weights."""
        return self.mean([self.losses(index).sum() for index in self.indices()])

    def loss_and_gradient(self) -> tuple[float, Tensor]:
        """L and, in float64, ∇L at the present weights."""
        sums, total = [], torch.zeros_like(self.theta, dtype=torch.float64)
        with self.differentiable():
            for index in self.indices():
                loss = self.losses(index).sum()
                total += self.flatten(gradients([loss], self.weights))
                sums.append(loss.detach())
        return self.mean(sums), total / self.count

    @cached_property
    def base_loss(self) -> float:
        """L(θ)."""
        loss = self.mean_loss()
        require_finite(torch.tensor(loss, dtype=torch.float64), "the losses")
        return loss

    @cached_property
    def gradient_norm(self) -> float:
        """‖∇L(θ)‖."""
        return float(self.loss_and_gradient()[1].norm())


@contextmanager
def objective_of(
    model: nn.Module,
    data: Any,
    loss: str | LossFunction = "cross_entropy",
    seed: int = 0,
    progress: bool | None = False,
) -> Iterator[Objective]:
    """Borrow the model and fix the data. The model and torch are as they were on exit."""
    model, seed, bar = unwrapped(model), whole_number("seed", seed, 0), Progress(progress)
    devices = {tensor.device for tensor in chain(model.parameters(), model.buffers())}
    generators = global_generators(devices)
    recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    with (
        exact_arithmetic(devices, recurrent=recurrent),
        seeded_globals(derived_seed(seed, "data"), generators),
        borrowed(model) as trainable,
    ):
        yield Objective(model, trainable, data, resolve_loss(loss), seed, generators, bar)
