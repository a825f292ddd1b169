"""Time each measure beside its baseline, on CIFAR-10: `python -m benchmarks.measures`.

Both sides get the same network, in torch's default memory layout, and the same batches, on one
thread. Times are the processor's, so that other work on the machine matters less. The measures
switch to channels-last by themselves, so forward passes are also timed in that layout.
"""

import copy
import math
import multiprocessing
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import psutil
import pyhessian
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.timing import Row, interleave, print_table
from flatsharp import Measurement, measure
from flatsharp.data import load_images
from flatsharp.measures.api import ONE_PASS
from flatsharp.models import build_model

Batches = list[tuple[Tensor, Tensor]]

BATCH = 256  # the study's
TOP, TRACE = "hessian_top_eigenvalue", "hessian_trace"

timed = partial(interleave, clock=time.process_time)


def rows() -> Iterator[Row]:
    """Each row of the table, as it is measured."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        train = load_images("cifar10", train_per_class=100).train
        images, labels = train.images.float() / 255, train.labels
        model = fitted(images[:100], labels[:100])

        def first(count: int, size: int = BATCH) -> Batches:
            return list(zip(images[:count].split(size), labels[:count].split(size), strict=True))

        measure(model, first(8), [*ONE_PASS, "gradient_norm"])  # load what is loaded lazily
        yield against_forward(model, first(1000), ONE_PASS, limit=1.1)
        yield relative_flatness(model, images[:64], labels[:64])
        yield sam_sharpness(model, first(BATCH))
        yield against_forward(model, first(BATCH), ["sam_sharpness_linear"], limit=4)
        yield top_eigenvalue(model, first(64, size=32))
        yield trace(model, first(64, size=32))
        yield from scaling(model, first(64, size=64), first(640, size=64))
    finally:
        torch.set_num_threads(threads)


def fitted(images: Tensor, labels: Tensor) -> nn.Module:
    """A network at a minimum of its loss on a few images, since minima are what is measured."""
    model = build_model("resnet18", (3, 32, 32), outputs=10, width=16)
    model = model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    order = torch.Generator().manual_seed(0)
    for _ in range(25):
        for chosen in torch.randperm(len(images), generator=order).split(50):
            cross_entropy(model(images[chosen]), labels[chosen]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.to(memory_format=torch.contiguous_format).eval()


def take(model: nn.Module, data: Batches, name: str, seed: int = 0, **options: Any) -> Measurement:
    return measure(model, data, name, seed=seed, options={name: options}, progress=False)[name]


@torch.inference_mode()
def forward(model: nn.Module, data: Batches, passes: int = 1) -> None:
    for images, _ in data * passes:
        model(images)


def forwards(model: nn.Module, data: Batches, passes: int = 1) -> list[Callable[[], None]]:
    """Forward passes in the default layout, and in channels-last."""
    tuned = copy.deepcopy(model).to(memory_format=torch.channels_last)
    return [partial(forward, network, data, passes) for network in (model, tuned)]


def with_tuned(row: Row, ratio: float) -> Row:
    return replace(row, measured=f"{row.measured}; {ratio:.2f}× against channels-last")


def at_most(work: str, baseline: str, limit: float, ours: float, theirs: float) -> Row:
    measured = f"{ours / theirs:.2f}× ({ours:.3g} s against {theirs:.3g} s)"
    return Row(work, baseline, f"≤ {limit}× its time", measured, ours <= limit * theirs)


def at_least(
    work: str, baseline: str, factor: float, ours: float, theirs: float, agree: bool = True
) -> Row:
    ratio = theirs / ours
    measured = f"{ratio:.{0 if ratio > 100 else 2}f}× ({ours:.3g} s against {theirs:.3g} s)"
    measured += "" if agree else ", but the values differ"
    return Row(work, baseline, f"≥ {factor}× as fast", measured, agree and ratio >= factor)


def against_forward(model: nn.Module, data: Batches, names: list[str], limit: float) -> Row:
    ours, plain, tuned = timed(
        partial(measure, model, data, names, progress=False), *forwards(model, data), rounds=5
    )
    work = " + ".join(f"`{name}`" for name in names)
    return with_tuned(at_most(work, "one plain forward pass", limit, ours, plain), ours / tuned)


def sam_sharpness(model: nn.Module, data: Batches) -> Row:
    tenths = forwards(model, data, passes=10)
    seconds = timed(*tenths, partial(take, model, data, "sam_sharpness"), *tenths, rounds=1)
    ours, plain, tuned = seconds[2], 5 * (seconds[0] + seconds[3]), 5 * (seconds[1] + seconds[4])
    row = at_most("`sam_sharpness`", "100 plain forward passes (20 timed)", 1.0, ours, plain)
    return with_tuned(row, ours / tuned)


def relative_flatness(model: nn.Module, images: Tensor, labels: Tensor) -> Row:
    """Both sides start from the network's features, widened to 512, and a head of 100 classes."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        body = model.get_submodule("body")
        assert isinstance(body, nn.Sequential)
        narrow = body[:-1](model.get_submodule("normalise")(images))
        features, head = nn.Linear(narrow.shape[1], 512)(narrow).tanh(), nn.Linear(512, 100)
    found = {}

    def ours() -> None:
        found["ours"] = take(head, [(features, labels)], "relative_flatness").value

    def by_hessian_blocks() -> None:
        sigma = features.std(0, correction=0)
        weight = (head.weight.detach() * sigma).requires_grad_()
        loss = cross_entropy((features / sigma) @ weight.T + head.bias.detach(), labels)
        (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
        traces = torch.zeros(100, 100, dtype=torch.float64)
        for label in range(100):
            for feature in range(512):
                (row,) = torch.autograd.grad(gradient[label, feature], weight, retain_graph=True)
                traces[label] += row[:, feature]
        found["theirs"] = float((traces * (weight @ weight.T).detach()).sum())

    before, theirs, after = timed(ours, by_hessian_blocks, ours, rounds=1)
    return at_least(
        "`relative_flatness`, 512 features, 100 classes",
        "every Hessian block by autograd; same value to 0.01%",
        100,
        (before + after) / 2,
        theirs,
        agree=math.isclose(found["ours"], found["theirs"], rel_tol=1e-4),
    )


class PyHessian(pyhessian.hessian):
    """PyHessian, whose stopping rule (a change under 0.1%) can wait for the right answer."""

    def __init__(
        self, model: nn.Module, data: Batches, seed: int, answer: float = math.nan
    ) -> None:
        super().__init__(copy.deepcopy(model), cross_entropy, dataloader=data, cuda=False)
        self.answer, self.last = answer, math.nan
        self.estimates: list[float] = []
        torch.manual_seed(seed)

    def dataloader_hv_product(self, v: list[Tensor]) -> tuple[float, list[Tensor]]:
        with warnings.catch_warnings(action="ignore"):  # about its backward(create_graph=True)
            estimate, product = super().dataloader_hv_product(v)
        self.estimates.append(estimate)
        if all(math.isclose(estimate, other, rel_tol=1e-3) for other in (self.last, self.answer)):
            raise StopIteration
        self.last = estimate
        return estimate, product


def top_eigenvalue(model: nn.Module, data: Batches) -> Row:
    answer = take(model, data, TOP, seed=9, tolerance=1e-4).value
    found, needed = [], []

    def ours(seed: int) -> None:
        found.append(take(model, data, TOP, seed).value)

    def theirs(seed: int) -> None:
        power = PyHessian(model, data, seed, answer)
        with suppress(StopIteration):
            power.eigenvalues(maxIter=100, tol=0)
        right = [math.isclose(value, answer, rel_tol=1e-3) for value in power.estimates]
        needed.append(([*right[:-1], True].index(True) + 1) / len(right))

    seconds = [timed(partial(ours, seed), partial(theirs, seed), rounds=1) for seed in range(2)]
    row = at_least(
        f"`{TOP}` to 0.1%",
        "PyHessian, run until it stops within 0.1%",
        1.3,
        sum(pair[0] for pair in seconds),
        sum(pair[1] for pair in seconds),
        agree=all(math.isclose(value, answer, rel_tol=1e-3) for value in found),
    )
    oracle = sum(share * pair[1] for share, pair in zip(needed, seconds, strict=True))
    oracle /= sum(pair[0] for pair in seconds)
    return replace(row, measured=f"{row.measured}; {oracle:.2f}× if it is told when it is right")


def trace(model: nn.Module, data: Batches, draws: int = 10) -> Row:
    """Both average vᵀHv over random signs, so equal draws have equal standard error."""
    found = []
    ours, theirs = timed(
        lambda: found.append(take(model, data, TRACE, draws=draws)),
        lambda: found.append(
            Measurement.mean_of(PyHessian(model, data, 0).trace(maxIter=draws, tol=-math.inf))
        ),
        rounds=1,
    )
    error = math.hypot(*(estimate.stderr or 0 for estimate in found))
    agree = abs(found[0].value - found[1].value) < 4 * error
    return at_least(f"`{TRACE}` at equal standard error", "PyHessian", 1.0, ours, theirs, agree)


def scaling(model: nn.Module, small: Batches, large: Batches) -> Iterator[Row]:
    """Each size runs in a new process, whose memory no earlier work has grown."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        costs = [pool.submit(cost, model, data).result() for data in (small, large, small)]
    (before, little), (seconds, much), (after, _) = costs
    work, baseline = "ten times the examples", "the measures above, with two draws or iterations"
    yield at_most(f"{work}: time", baseline, 11, seconds, (before + after) / 2)
    measured = f"{much / little:.2f}× ({much / 1e6:.0f} MB against {little / 1e6:.0f} MB)"
    yield Row(f"{work}: memory beyond the data", baseline, "≤ 1.5×", measured, much <= 1.5 * little)


def cost(model: nn.Module, data: Batches) -> tuple[float, int]:
    """The seconds that the measures take, and the bytes by which they raise resident memory."""
    torch.set_num_threads(1)
    options = {"sam_sharpness": {"draws": 2}, TRACE: {"draws": 2}, TOP: {"max_iterations": 2}}
    names = [*ONE_PASS, "sam_sharpness_linear", *options]
    data = [(images.clone(), labels.clone()) for images, labels in data]  # now resident
    measure(model, (data[0][0][:2], data[0][1][:2]), names, options=options, progress=False)
    process, done = psutil.Process(), threading.Event()
    resident = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            resident.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.thread_time()
    measure(model, data, names, options=options, progress=False)
    seconds = time.thread_time() - start
    done.set()
    return seconds, max(resident) - resident[0]


if __name__ == "__main__":
    print_table(rows())
