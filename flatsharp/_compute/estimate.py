"""Time and disk that a job will take, from a short timing of its network on this machine."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from flatsharp._compute.evaluate import VALUES_IN_A_BATCH
from flatsharp._compute.jobs import Job
from flatsharp._compute.probe import Probe
from flatsharp._compute.store import Store
from flatsharp.register import Part
from flatsharp.training import RunSpec, load_task, network
from flatsharp.training.criteria import task_loss
from flatsharp.training.tasks import as_inputs
from flatsharp.training.trainer import batch_sizes

# What cannot be known beforehand. These are rough.
SHARE_OF_EPOCHS_BEFORE_A_STOP, EPOCHS_BEFORE_A_STOP = 0.3, 10_000  # whichever is less
SECONDS_AROUND_A_STEP = 2e-4
MEASURE_BYTES = 4096
LONG_STEP_SECONDS = 0.5


@dataclass(frozen=True)
class Estimate:
    """Seconds on one worker, and bytes in the store."""

    training: float
    measuring: float
    bytes: int

    @property
    def seconds(self) -> float:
        return self.training + self.measuring


@dataclass(frozen=True)
class _Timing:
    step: float  # forward and backward, for one example of a training batch
    forward: float  # for one example of a measuring batch
    weights_bytes: int


def estimate(job: Job, store: Store, device: torch.device) -> Estimate:
    spec = job.spec
    examples = len(load_task(spec.data).train.targets)
    shape = RunSpec(spec.data, spec.model, spec.width, 1, spec.batch_size, 0)
    timing = _time(shape.replace(pretrained=spec.pretrained, precision=spec.precision), device)
    measuring, size = 0.0, 0
    for probes in (each.probes for each in job.each):
        shared = {probe.view: probe for probe in probes if probe.part.takes == "pass"}
        apart = [*shared.values(), *(probe for probe in probes if probe.part.takes != "pass")]
        measuring += timing.forward * sum(_forward_examples(spec, probe) for probe in apart)
        size += MEASURE_BYTES * len(probes)
    if store.entry(spec.run_id).has_weights():
        return Estimate(0, measuring, size)
    steps = len(batch_sizes(examples, spec.batch_size))
    epoch = (examples * timing.step + steps * SECONDS_AROUND_A_STEP) * (2 if spec.rho else 1)
    epoch *= _cost(spec.parts[2], spec.parts[2].settings(dict(spec.criterion_options)))
    epochs: float = spec.epochs
    if spec.stop_at_loss is not None:
        epoch += examples * timing.forward
        epochs = min(epochs * SHARE_OF_EPOCHS_BEFORE_A_STOP, EPOCHS_BEFORE_A_STOP)
    return Estimate(epochs * epoch, measuring, size + timing.weights_bytes * len(job.each))


def _forward_examples(spec: RunSpec, probe: Probe) -> float:
    """The cost of a probe, in forward passes of one example."""
    task, per_class = load_task(spec.data), probe.view.per_class(spec.data)
    count = per_class * task.outputs if per_class else len(getattr(task, probe.view.split).targets)
    return count * _cost(probe.part, probe.settings | {"examples": count})


def _cost(part: Part, options: dict[str, Any]) -> float:
    return part.cost(**options) if callable(part.cost) else part.cost


@cache
def _time(spec: RunSpec, device: torch.device) -> _Timing:
    task = load_task(spec.data)
    model = network(spec, device)

    def step(count: int) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=spec.precision == "bfloat16"):
            outputs = model.train()(as_inputs(task.train.inputs[:count].to(device)))
        task_loss(outputs.float(), task.train.targets[:count].to(device)).backward()

    @torch.no_grad()
    def forward(count: int) -> None:
        model.eval()(as_inputs(task.train.inputs[:count].to(device)))

    def per_example(work: Callable[[int], Any], batch: int) -> float:
        def timed(count: int) -> float:
            # On the CPU, the thread's own time, which other work on the machine does not inflate.
            clock = time.perf_counter if device.type == "cuda" else time.thread_time
            start = clock()
            work(count)
            if device.type == "cuda":
                torch.cuda.synchronize()
            return (clock() - start) / count

        batch = min(batch, len(task.train.targets))
        few = min(timed(min(batch, 16)) for _ in range(2))
        return few if few * batch > LONG_STEP_SECONDS else min(timed(batch) for _ in range(3))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return _Timing(
            per_example(step, spec.batch_size),
            per_example(
                forward, VALUES_IN_A_BATCH[device.type] // task.train.inputs[0].numel() + 1
            ),
            sum(value.nbytes for value in model.state_dict().values()),
        )
    finally:
        torch.set_num_threads(threads)
