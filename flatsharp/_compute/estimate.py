"""Time and disk that a job will take, from a short timing of its network on this machine."""

import sys
import time
from collections.abc import Callable
from contextlib import suppress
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
LONG_CALL_SECONDS = 0.1
MOST_BYTES_TIMED = 20e6  # of weights; a wider network is timed narrower, and scaled


@dataclass(frozen=True)
class Estimate:
    """Seconds on one worker, and bytes in the store."""

    training: float
    measuring: float
    bytes: int
    weights_bytes: int  # of one network
    longest: float  # the seconds if no target loss is ever reached

    @property
    def seconds(self) -> float:
        return self.training + self.measuring


@dataclass(frozen=True)
class _Timing:
    step: float  # forward and backward, for one example of a training batch
    forward: float  # for one example of a measuring batch
    weights_bytes: int


def estimate(job: Job, store: Store, device: torch.device) -> Estimate:
    spec, timing = job.spec, _timing(job.spec, device)
    examples = len(load_task(spec.data).train.targets)
    measuring, size = 0.0, 0
    for probes in (each.probes for each in job.each):
        shared = {probe.view: probe for probe in probes if probe.part.takes == "pass"}
        apart = [*shared.values(), *(probe for probe in probes if probe.part.takes != "pass")]
        measuring += timing.forward * sum(_forward_examples(spec, probe) for probe in apart)
        size += MEASURE_BYTES * len(probes)
    untrained = sum(not store.entry(each.run_id).has_weights() for each in job.specs)
    steps = len(batch_sizes(examples, spec.batch_size))
    epoch = (examples * timing.step + steps * SECONDS_AROUND_A_STEP) * (2 if spec.rho else 1)
    epoch *= _cost(spec.parts[2], spec.parts[2].settings(dict(spec.criterion_options)))
    training = longest = spec.epochs * epoch if untrained else 0
    if untrained and spec.stop_at_loss is not None:
        # One training serves every target. The epoch that passes one is redone with more checks.
        check = examples * timing.forward
        redone = untrained * (steps > 1) * (epoch + min(spec.loss_checks, steps) * check) / 2
        likely = min(spec.epochs * SHARE_OF_EPOCHS_BEFORE_A_STOP, EPOCHS_BEFORE_A_STOP)
        training, longest = (count * (epoch + check) + redone for count in (likely, spec.epochs))
    size += timing.weights_bytes * untrained
    return Estimate(training, measuring, size, timing.weights_bytes, longest + measuring)


def against_float32(spec: RunSpec, device: torch.device) -> float:
    """How many times as long a step takes in the run's precision."""
    return _timing(spec, device).step / _timing(spec.replace(precision="float32"), device).step


def _forward_examples(spec: RunSpec, probe: Probe) -> float:
    """The cost of a probe, in forward passes of one example."""
    task, per_class = load_task(spec.data), probe.view.per_class(spec.data)
    count = per_class * task.outputs if per_class else len(getattr(task, probe.view.split).targets)
    return count * _cost(probe.part, probe.settings | {"examples": count})


def _cost(part: Part, options: dict[str, Any]) -> float:
    return part.cost(**options) if callable(part.cost) else part.cost


def _timing(spec: RunSpec, device: torch.device) -> _Timing:
    shape = RunSpec(spec.data, spec.model, spec.width, 1, spec.batch_size, 0)
    shape = shape.replace(pretrained=spec.pretrained, precision=spec.precision)
    return _scaled(shape, device, shape.parts[0].version)


@cache
def _scaled(spec: RunSpec, device: torch.device, version: object) -> _Timing:
    """The timing, without building a network that may not fit in memory."""
    usual, sizes = spec.parts[0].width, {}
    if spec.width > usual:
        load_task(spec.data)  # now, or the data too would be made without values
        doublings = (usual * 2**power // 4 for power in range(spec.width.bit_length()))
        for width in [*(width for width in doublings if 0 < width < spec.width), spec.width]:
            with suppress(Exception), torch.device("meta") as meta:  # a user's model may refuse
                sizes[width] = _bytes(network(spec.replace(width=width), meta))
    size, fitting = sizes.get(spec.width, 0), [w for w in sizes if sizes[w] <= MOST_BYTES_TIMED]
    if size <= MOST_BYTES_TIMED:
        return _time(spec, device)
    timing = _time(spec.replace(width=max(fitting, default=min(sizes))), device)
    factor = size / timing.weights_bytes
    return _Timing(timing.step * factor, timing.forward * factor, size)


def _bytes(model: torch.nn.Module) -> int:
    return sum(value.nbytes for value in model.state_dict().values())


def _time(spec: RunSpec, device: torch.device) -> _Timing:
    task = load_task(spec.data)
    model = network(spec, device)
    values = task.train.inputs[0].numel()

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
            # Windows counts that in steps of 16 ms.
            own = device.type == "cpu" and sys.platform != "win32"
            clock = time.thread_time if own else time.perf_counter
            start = clock()
            work(count)
            if device.type == "cuda":
                torch.cuda.synchronize()
            return clock() - start

        # Few examples would time the overhead of a call, and a whole batch may take too long.
        batch = min(batch, len(task.train.targets))
        count = min(batch, 16, max(2, VALUES_IN_A_BATCH["cpu"] // values))
        while (seconds := min(timed(count), timed(count))) < LONG_CALL_SECONDS and count < batch:
            count = min(count * 4, batch)
        return seconds / count

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        measuring_batch = VALUES_IN_A_BATCH[device.type] // values + 1
        return _Timing(
            per_example(step, spec.batch_size), per_example(forward, measuring_batch), _bytes(model)
        )
    finally:
        torch.set_num_threads(threads)
