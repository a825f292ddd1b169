"""A run's network, optimiser and data. A step is a pure function of the state and its number."""

import io
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from flatsharp.measures._objective.randomness import global_generators
from flatsharp.models import build_model
from flatsharp.models.pretrained import load_pretrained
from flatsharp.sam import SAM
from flatsharp.training.criteria import task_loss
from flatsharp.training.curve import Curve
from flatsharp.training.identity import facts
from flatsharp.training.spec import RunSpec
from flatsharp.training.streams import stream, stream_seed
from flatsharp.training.tasks import as_inputs

State = dict[str, Tensor]
Outcome = Literal["finished", "diverged", "missed_target"]

CPU = torch.device("cpu")
COPIES = 3  # of the weights, in training: themselves, their gradients and a momentum
LARGE_BYTES = 50e6


@dataclass(frozen=True)
class Trained:
    weights: State
    outcome: Outcome
    epochs: float
    curve: list[list[float]] = field(default_factory=list)  # rows of epochs, loss and accuracy


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def network(spec: RunSpec, device: torch.device) -> nn.Module:
    """The run's architecture, at its seed's random weights."""
    data = facts(spec.data)
    model = build_model(
        spec.model,
        data.shape,
        data.outputs,
        spec.width,
        seed=stream_seed(spec.seed, "weights"),
        imagenet_statistics=data.imagenet_statistics or spec.pretrained is not None,
        torchvision_shape=spec.pretrained is not None,
    )
    if spec.parts[0].file:  # a user's model may call `.view`, which channels-last breaks
        model.register_forward_pre_hook(lambda _, given: (given[0].contiguous(), *given[1:]))
        return model.to(device)
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def initial_network(spec: RunSpec, device: torch.device) -> nn.Module:
    """The network as training starts: pretrained, where the spec says so."""
    model = network(spec, device)
    if spec.pretrained:
        load_pretrained(model.get_submodule("body"), spec.model, spec.pretrained)
    return model


def weights_bytes(spec: RunSpec) -> int:
    """The size of the run's network, without building one that may not fit in memory."""
    return _weights_bytes(architecture(spec), spec.parts[0].version)


def architecture(spec: RunSpec) -> RunSpec:
    """The spec, less all that has no bearing on its network or on the time of a pass."""
    bare = RunSpec(spec.data, spec.model, spec.width, 1, spec.batch_size, 1)
    return bare.replace(pretrained=spec.pretrained, precision=spec.precision)


@cache
def _weights_bytes(spec: RunSpec, version: object) -> int:
    model = None
    if spec.width > spec.parts[0].width:
        facts(spec.data)  # now, or the data too would be made without values
        with suppress(Exception), torch.device("meta") as meta:  # a user's model may refuse
            model = network(spec, meta)
    return sum(value.nbytes for value in (model or network(spec, CPU)).state_dict().values())


def narrowed(spec: RunSpec) -> RunSpec:
    """For a timing or a trial: the spec, at its model's usual width if it is wider and large."""
    usual = spec.parts[0].width
    large = spec.width > usual and weights_bytes(spec) > LARGE_BYTES
    return spec.replace(width=usual) if large else spec


def check_memory(spec: RunSpec) -> None:
    """Refuse a width at which this machine cannot hold the weights."""
    if narrowed(spec) is not spec:
        try:  # memory that is never touched costs nothing
            torch.UntypedStorage(size := COPIES * weights_bytes(spec))
        except RuntimeError:
            raise ValueError(
                f"{spec.model} at width {spec.width:,} needs over {size / 1e9:,.1f} GB to train, "
                "which this machine cannot give; lower `width`"
            ) from None


def _compiled(model: nn.Module) -> nn.Module:
    """Left to itself, torch gives up compiling after eight variants of one function, counted over
    all earlier runs, and picks its kernels by the shapes that it has met so far."""
    torch.compiler.reset()
    return cast(nn.Module, torch.compile(model, dynamic=False))


def batch_sizes(examples: int, batch_size: int) -> list[int]:
    """An epoch's batches. A last batch of one joins the one before, for batch norm's sake."""
    full, rest = divmod(examples, batch_size)
    if rest == 1 and full:
        return [batch_size] * (full - 1) + [batch_size + 1]
    return [batch_size] * full + ([rest] if rest else [])


class Trainer:
    """A run's model, optimiser and data, on one device."""

    def __init__(self, spec: RunSpec, device: torch.device) -> None:
        check_memory(spec)
        self.spec, self.device, self.task = spec, device, spec.task()
        self.inputs = self.task.train.inputs.to(device)
        self.targets = self.task.train.targets.to(device)
        self.augmentation = self.task.augmentation if spec.augment else None
        self.model = initial_network(spec, device)
        self.forward = _compiled(self.model) if spec.compile else self.model
        self.forward.register_forward_hook(lambda _, given, made: self._outputs.append(made))
        self._outputs: list[Tensor] = []
        self.curve, self.target = Curve(), math.nan  # no check has yet been at or under `target`

        _, self._maker, self.criterion, *_ = spec.parts
        momentum = {"momentum": spec.momentum} if "momentum" in self._maker.parameters else {}
        parameters = list(self.model.parameters())
        self.base = self._maker(parameters, spec.learning_rate, spec.weight_decay, **momentum)
        if not isinstance(self.base, torch.optim.Optimizer):
            raise self._maker.error(f"returned {type(self.base).__name__}, not an Optimizer")
        if spec.schedule != "constant" and not all("lr" in g for g in self.base.param_groups):
            raise self._maker.error('must keep its rate as "lr" in its groups, for the schedule')
        self._rates = [group.get("lr", spec.learning_rate) for group in self.base.param_groups]
        guarded = self.model if spec.sam_batch_norm == "first_pass" else None
        self.optimiser: Any = self.base
        if spec.rho:
            self.optimiser = SAM(self.base, spec.rho, model=guarded, adaptive=spec.adaptive)

        self.sizes = batch_sizes(len(self.inputs), spec.batch_size)
        self.step, self.steps = 0, spec.epochs * len(self.sizes)

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        """What is left of the current epoch."""
        if len(self.sizes) == 1 and not self.augmentation:  # a full batch needs no shuffling
            yield as_inputs(self.inputs), self.targets
            return
        epoch, done = divmod(self.step, len(self.sizes))
        count, seed = len(self.inputs), self.spec.seed
        order = torch.randperm(count, generator=stream(seed, "order", epoch)).to(self.device)
        if self.augmentation:
            draws = self.augmentation.draw(count, stream(seed, "augment", epoch)).to(self.device)
        for index in order.split(self.sizes)[done:]:
            inputs = as_inputs(self.inputs[index])
            if self.augmentation:
                inputs = self.augmentation.apply(inputs, draws[index])
            yield inputs, self.targets[index]

    def learning_rate(self, base: float) -> float:
        """The schedule's rate at this step, for a group that started at `base`."""
        spec, epoch = self.spec, self.step // len(self.sizes)
        ticks = {"constant": 0, "cosine": epoch}.get(spec.schedule, self.step)
        return base * (1 + math.cos(math.pi * ticks / spec.epochs)) / 2

    def advance(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Take one step, and return its loss without waiting for the device."""
        spec, steps = self.spec, len(self.sizes)

        def closure() -> Tensor:
            # For dropout and the like: both of SAM's passes, and a resumed run, draw the same.
            for generator in global_generators([self.inputs.device]):
                generator.manual_seed(stream_seed(spec.seed, "dropout", self.step))
            half = spec.precision == "bfloat16"
            with torch.autocast(self.device.type, torch.bfloat16, enabled=half):
                loss = self.criterion(self.forward, inputs, targets, **dict(spec.criterion_options))
            if not isinstance(loss, Tensor) or loss.ndim or not loss.requires_grad:
                raise self.criterion.error(f"returned {loss!r:.50}, not one number with a gradient")
            loss.backward()
            return loss.detach().float()

        for group, rate in zip(self.base.param_groups, self._rates, strict=True):
            group["lr"] = self.learning_rate(rate)
        self.optimiser.zero_grad()
        self._outputs.clear()
        if spec.rho:
            loss: Any = self.optimiser.step(closure)
            if self.optimiser.skipped_steps:  # diverge, as a plain optimiser would have
                for weight in self.model.parameters():
                    weight.detach().fill_(math.nan)
        else:  # not every optimiser calls its closure
            loss = closure()
            self.base.step()
        self.curve.add(self.step, steps, loss, [*self._outputs, loss][0], targets)
        self.step += 1
        return loss

    @torch.no_grad()
    def reached_target(self, target: float) -> bool:
        """Whether the loss, in eval mode and without augmentation, is down to `target`."""
        self.model.eval()
        total, count = 0.0, len(self.inputs)
        for x, y in zip(self.inputs.split(self.sizes), self.targets.split(self.sizes), strict=True):
            total += float(task_loss(self.model(as_inputs(x)).double(), y, "sum")) / y[0].numel()
            if total / count > target:  # no loss is negative, so the rest cannot help
                break
        self.model.train()
        return total / count <= target

    def state(self) -> State:
        """A copy of all that a resumed run needs, as flat tensors."""
        state = {f"model/{key}": value for key, value in self.model.state_dict().items()}
        if self._maker.file:  # a user's optimiser may keep more than tensors
            torch.save(self.base.state_dict(), buffer := io.BytesIO())
            state["packed"] = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8).clone()
        else:
            for index, slots in self.base.state_dict()["state"].items():
                state |= {f"optimiser/{index}/{key}": value for key, value in slots.items()}
        state |= {"step": torch.tensor(self.step), **self.curve.state()}
        return _copy(state | {"target": torch.tensor(self.target, dtype=torch.float64)})

    def restore(self, state: State) -> None:
        parameters = list(self.model.parameters())
        self.model.load_state_dict(_under("model/", state))
        self.curve.restore(state, self.device)
        self.base.state.clear()
        if "packed" in state:
            packed = io.BytesIO(state["packed"].numpy().tobytes())
            self.base.load_state_dict(torch.load(packed, self.device, weights_only=True))
        for key, value in _under("optimiser/", state).items():
            index, slot = key.split("/")
            parameter = parameters[int(index)]
            # Fused optimisers walk memory in order, so a slot takes its parameter's layout.
            like = parameter if value.shape == parameter.shape else value
            copy = torch.empty_like(like, device=self.device)
            self.base.state[parameter][slot] = copy.copy_(value)
        self.step = int(state["step"])

    def result(self, outcome: Outcome) -> Trained:
        weights = _copy(self.model.state_dict())
        finite = all(value.isfinite().all() for value in weights.values())
        epochs = self.step / len(self.sizes)
        return Trained(
            weights, outcome if finite else "diverged", epochs, self.curve.points(epochs)
        )


def _copy(state: State) -> State:
    return {
        k: v.to("cpu", copy=True, memory_format=torch.contiguous_format) for k, v in state.items()
    }


def _under(prefix: str, state: State) -> State:
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
