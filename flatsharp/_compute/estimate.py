"""Time and disk that a job will take, from a short timing of its network on this machine."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from flatsharp._compute.evaluate import VALUES_IN_A_BATCH
from flatsharp._compute.jobs import Job
from flatsharp._compute.store import Store
from flatsharp.measures.api import ONE_PASS
from flatsharp.study.probes import Probe, corruptions
from flatsharp.training import RunSpec, load_task, network
from flatsharp.training.loop import LOSSES, batch_sizes
from flatsharp.training.tasks import as_inputs

# Costs in forward passes, and counts that cannot be known beforehand. They are rough.
GRADIENT, HESSIAN_PRODUCT, LANCZOS_STEPS = 3.5, 8, 15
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
    shared = {probe.view: probe for probe in job.probes if probe.measure in ONE_PASS}
    probes = [*shared.values(), *(probe for probe in job.probes if probe.measure not in ONE_PASS)]
    measuring = timing.forward * sum(_forward_examples(spec, probe) for probe in probes)
    size = MEASURE_BYTES * len(job.probes)
    if store.entry(spec.run_id).has_weights():
        return Estimate(0, measuring, size)
    steps = len(batch_sizes(examples, spec.batch_size))
    epoch = (examples * timing.step + steps * SECONDS_AROUND_A_STEP) * (2 if spec.rho else 1)
    epochs: float = spec.epochs
    if spec.stop_at_loss is not None:
        epoch += examples * timing.forward
        epochs = min(epochs * SHARE_OF_EPOCHS_BEFORE_A_STOP, EPOCHS_BEFORE_A_STOP)
    return Estimate(epochs * epoch, measuring, size + timing.weights_bytes)


def _forward_examples(spec: RunSpec, probe: Probe) -> float:
    """The cost of a probe, in forward passes of one example."""
    task, options = load_task(spec.data), probe.settings
    if probe.measure == "boundary_crossings":
        return options["pairs"] * options["points"]
    per_class = probe.view.per_class(spec.data)
    passes: dict[str, Callable[[], float]] = {
        "sam_sharpness": lambda: options["draws"] + 1,
        "adaptive_sharpness": lambda: options["draws"] + 1,
        "adaptive_sharpness_worst": lambda: options["steps"] * GRADIENT,
        "adversarial_accuracy": lambda: options["steps"] * GRADIENT,
        "fisher_rao_exact": lambda: GRADIENT,
        "sam_sharpness_linear": lambda: GRADIENT,
        "gradient_norm": lambda: GRADIENT,
        "hessian_top_eigenvalue": lambda: LANCZOS_STEPS * HESSIAN_PRODUCT,
        "hessian_trace": lambda: options["draws"] * HESSIAN_PRODUCT,
        "input_jacobian_norm": lambda: 1 + task.outputs * GRADIENT / 2,
        "landscape": lambda: options["points"] ** 2,
        "corruption_accuracy": lambda: 5 * len(corruptions(spec.data, per_class).names),
    }
    count = per_class * task.outputs if per_class else len(getattr(task, probe.view.split).targets)
    return count * passes.get(probe.measure, lambda: 1)()


@cache
def _time(spec: RunSpec, device: torch.device) -> _Timing:
    task = load_task(spec.data)
    model = network(spec, device)

    def step(count: int) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=spec.precision == "bfloat16"):
            outputs = model.train()(as_inputs(task.train.inputs[:count].to(device)))
        LOSSES[task.loss](outputs.float(), task.train.targets[:count].to(device)).backward()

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
