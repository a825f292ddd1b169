"""The cost of a step of relative-flatness training, beside a plain one."""

import time
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.timing import Row, interleave
from flatsharp.training import Images, RunSpec, Trainer

LIMIT = 1.15


def rows() -> Iterator[Row]:
    """The network and batch of `minima`, on one thread and in processor time."""
    torch.set_num_threads(1)
    spec = RunSpec(Images("cifar10", None, 20, 1, image_size=16), "resnet18", 16, 1, 64, 0.003)
    trainers = [Trainer(spec.replace(criterion=c), torch.device("cpu")) for c in ("fam", "plain")]
    steps = [partial(trainer.advance, *next(trainer.batches())) for trainer in trainers]
    fam, plain = interleave(*steps, rounds=40, clock=time.thread_time)
    work, measured = "a step with `fam`, ResNet-18 of width 16", f"{fam / plain:.2f}× the time"
    yield Row(work, "a plain step", f"≤ {LIMIT}×", measured, fam / plain <= LIMIT)
