"""The one training loop. A step is a pure function of the spec, the state and its number."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from flatsharp.models import build_model
from flatsharp.models.pretrained import load_pretrained
from flatsharp.sam import SAM
from flatsharp.training.spec import RunSpec
from flatsharp.training.streams import stream, stream_seed
from flatsharp.training.tasks import as_inputs, load_task

State = dict[str, Tensor]
Outcome = Literal["finished", "diverged", "missed_target"]

LOSSES: dict[str, Callable[..., Tensor]] = {
    "cross_entropy": functional.cross_entropy,
    "mse": functional.mse_loss,
}
CHECKS_IN_LAST_EPOCH = 8


@dataclass(frozen=True)
class Trained:
    weights: State
    outcome: Outcome
    epochs: float


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def network(spec: RunSpec, device: torch.device) -> nn.Module:
    """The run's architecture, at its seed's random weights."""
    task = load_task(spec.data)
    model = build_model(
        spec.model,
        width=spec.width,
        channels=task.train.inputs.shape[1],
        image_size=task.train.inputs.shape[-1],
        outputs=task.outputs,
        seed=stream_seed(spec.seed, "weights"),
        imagenet_statistics=task.imagenet_statistics or spec.pretrained is not None,
        torchvision_shape=spec.pretrained is not None,
    )
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def initial_network(spec: RunSpec, device: torch.device) -> nn.Module:
    """The network as training starts: pretrained, where the spec says so."""
    model = network(spec, device)
    if spec.pretrained:
        load_pretrained(model.get_submodule("body"), spec.model, spec.pretrained)
    return model


def batch_sizes(examples: int, batch_size: int) -> list[int]:
    """An epoch's batches. A last batch of one joins the one before, for batch norm's sake."""
    full, rest = divmod(examples, batch_size)
    if rest == 1 and full:
        return [batch_size] * (full - 1) + [batch_size + 1]
    return [batch_size] * full + ([rest] if rest else [])


class Trainer:
    """A run's model, optimiser and data, on one device."""

    def __init__(self, spec: RunSpec, device: torch.device) -> None:
        self.spec, self.device, self.task = spec, device, spec.task()
        self.inputs = self.task.train.inputs.to(device)
        self.targets = self.task.train.targets.to(device)
        self.augmentation = self.task.augmentation if spec.augment else None
        self.model = initial_network(spec, device)
        self.forward = torch.compile(self.model) if spec.compile else self.model
        self.criterion = LOSSES[self.task.loss]

        options: dict[str, Any] = {"weight_decay": spec.weight_decay, "fused": True}
        self.base = (
            torch.optim.Adam(self.model.parameters(), spec.learning_rate, **options)
            if spec.optimiser == "adam"
            else torch.optim.SGD(
                self.model.parameters(), spec.learning_rate, spec.momentum, **options
            )
        )
        guarded = self.model if spec.sam_batch_norm == "first_pass" else None
        self.optimiser = SAM(self.base, rho=spec.rho, model=guarded) if spec.rho else self.base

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

    def learning_rate(self) -> float:
        spec = self.spec
        ticks = {"constant": 0, "cosine": self.step // len(self.sizes)}.get(
            spec.schedule, self.step
        )
        return spec.learning_rate * (1 + math.cos(math.pi * ticks / spec.epochs)) / 2

    def advance(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Take one step, and return its loss without waiting for the device."""

        def closure() -> Tensor:
            if self.spec.pretrained:  # torchvision's VGG has dropout: one mask for each step
                torch.manual_seed(stream_seed(self.spec.seed, "dropout", self.step))
            half = self.spec.precision == "bfloat16"
            with torch.autocast(self.device.type, torch.bfloat16, enabled=half):
                outputs = self.forward(inputs)
            loss = self.criterion(outputs.float(), targets)
            loss.backward()
            return loss.detach()

        self.optimiser.param_groups[0]["lr"] = self.learning_rate()
        self.optimiser.zero_grad()
        loss: Any = self.optimiser.step(closure)
        self.step += 1
        return loss

    @torch.no_grad()
    def reached_target(self) -> bool:
        """Whether the loss, in eval mode and without augmentation, is down to `stop_at_loss`."""
        if self.spec.stop_at_loss is None:
            return False
        self.model.eval()
        total = sum(
            self.criterion(self.model(as_inputs(x)).double(), y, reduction="sum")
            for x, y in zip(
                self.inputs.split(self.sizes), self.targets.split(self.sizes), strict=True
            )
        )
        self.model.train()
        return float(total) / len(self.inputs) <= self.spec.stop_at_loss

    def state(self) -> State:
        """A copy of all that a resumed run needs, as flat tensors."""
        state = {f"model/{key}": value for key, value in self.model.state_dict().items()}
        for index, slots in self.base.state_dict()["state"].items():
            state |= {f"optimiser/{index}/{key}": value for key, value in slots.items()}
        return _copy(state | {"step": torch.tensor(self.step)})

    def restore(self, state: State) -> None:
        parameters = list(self.model.parameters())
        self.model.load_state_dict(_under("model/", state))
        self.base.state.clear()
        for key, value in _under("optimiser/", state).items():
            index, slot = key.split("/")
            parameter = parameters[int(index)]
            # Fused optimisers walk memory in order, so a slot takes its parameter's layout.
            like = parameter if value.shape == parameter.shape else value
            self.base.state[parameter][slot] = torch.empty_like(like, device=self.device).copy_(
                value
            )
        self.step = int(state["step"])

    def result(self, outcome: Outcome) -> Trained:
        weights = _copy(self.model.state_dict())
        finite = all(value.isfinite().all() for value in weights.values())
        return Trained(weights, outcome if finite else "diverged", self.step / len(self.sizes))


def train(
    spec: RunSpec,
    device: torch.device | None = None,
    resume: State | None = None,
    between_steps: Callable[[Trainer], None] = lambda trainer: None,
) -> Trained:
    """Train `spec`. `between_steps` is called wherever `Trainer.state` can be resumed from."""
    trainer = Trainer(spec, device or default_device())
    if resume:
        trainer.restore(resume)
    stops = spec.stop_at_loss is not None
    if trainer.reached_target():
        return trainer.result("finished")
    while trainer.step < trainer.steps:
        start = trainer.state() if stops and len(trainer.sizes) > 1 else None
        for batch in trainer.batches():
            loss = trainer.advance(*batch)
            if not stops and trainer.step % len(trainer.sizes):
                between_steps(trainer)
        if not loss.isfinite():
            return trainer.result("diverged")
        if trainer.reached_target():
            if start:
                _replay_to_target(trainer, start)
            return trainer.result("finished")
        between_steps(trainer)
    return trainer.result("missed_target" if stops else "finished")


def _replay_to_target(trainer: Trainer, start: State) -> None:
    """Redo the last epoch with more checks: a fast learner would otherwise overshoot the most."""
    trainer.restore(start)
    stride = math.ceil(len(trainer.sizes) / CHECKS_IN_LAST_EPOCH)
    for count, batch in enumerate(trainer.batches(), start=1):
        trainer.advance(*batch)
        if count % stride == 0 and trainer.reached_target():
            return


def _copy(state: State) -> State:
    return {
        k: v.to("cpu", copy=True, memory_format=torch.contiguous_format) for k, v in state.items()
    }


def _under(prefix: str, state: State) -> State:
    return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
