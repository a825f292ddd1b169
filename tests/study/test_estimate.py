"""The estimate's arithmetic, on a clock that counts multiplications instead of seconds."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from flatsharp import register
from flatsharp._compute import estimate as module
from flatsharp._compute.estimate import estimate
from flatsharp._compute.jobs import Job, merge, perform
from flatsharp._compute.store import Store
from flatsharp.sections.dry_run import print_plan
from flatsharp.training import Circles, Images, Registered, RunSpec

CPU = torch.device("cpu")
SPEC = RunSpec(Circles(0.5), "mlp", 4, 100, 10, 0.1)


@pytest.fixture
def clock(monkeypatch):
    """Each Linear takes `call`, and `product` for each multiplication; `half` times in bfloat16."""
    clock = SimpleNamespace(now=0.0, call=0.0, product=1e-9, half=1.0, most=0)

    def tick(layer, given, made):
        if isinstance(layer, nn.Linear):
            seconds = clock.call + clock.product * made.numel() * layer.in_features
            clock.now += seconds * (clock.half if made.dtype == torch.bfloat16 else 1)
            clock.most = max(clock.most, layer.weight.nbytes)

    def now():
        return clock.now

    monkeypatch.setattr(module, "time", SimpleNamespace(thread_time=now, perf_counter=now))
    monkeypatch.setattr(module, "SECONDS_AROUND_A_STEP", 0)
    module._scaled.cache_clear()
    with nn.modules.module.register_module_forward_hook(tick):
        yield clock
    module._scaled.cache_clear()


def test_a_network_too_large_for_memory_is_timed_narrower(clock, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MOST_BYTES_TIMED", 1e6)
    width = 2**20
    cost = estimate(Job(SPEC.replace(width=width)), Store(tmp_path), CPU)
    assert cost.bytes == 4 * (width**2 + 6 * width + 2)
    assert cost.training == pytest.approx(100 * 50 * width**2 * 1e-9, rel=0.02)
    assert clock.most <= 1e6


@pytest.mark.parametrize("model", ["resnet18", "vgg19", "vit"])
def test_each_network_has_an_estimate_at_the_largest_width(model, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_time", lambda *_: module._Timing(1, 1, 1))
    spec = RunSpec(Images("digits", None, 2, 2), model, 4096, 1, 10, 0.1)
    assert estimate(Job(spec), Store(tmp_path), CPU).bytes > 1e9
    module._scaled.cache_clear()


def test_milestones_cost_one_training_and_a_network_each(clock, tmp_path):
    rungs, store = [SPEC.replace(stop_at_loss=loss) for loss in (0.9, 0.8, 0.7)], Store(tmp_path)
    (ladder,) = merge(map(Job, rungs))
    one, all_ = (estimate(job, store, CPU) for job in (Job(rungs[-1]), ladder))
    assert one.training < all_.training < 1.5 * one.training < all_.longest
    assert all_.bytes == 3 * one.bytes
    perform(Job(rungs[-1]), store, 60)  # the others still have to be trained
    rest = estimate(ladder, store, CPU)
    assert rest.training > one.training and rest.bytes == 2 * one.bytes


def test_token_ids_are_timed_in_batches_large_enough_to_hide_the_overhead(
    clock, tmp_path, monkeypatch
):
    for table in (register.dataset, register.model):
        monkeypatch.setattr(table, "parts", dict(table))
    tokens = torch.arange(4096 * 3).view(-1, 3) % 7
    register.dataset("tokens")(lambda: [(tokens, tokens[:, 0] % 2)] * 2)
    register.model("bag")(
        lambda shape, outputs, width: nn.Sequential(
            nn.EmbeddingBag(7, width), nn.Linear(width, outputs)
        )
    )
    clock.call = 0.01
    cost = estimate(
        Job(RunSpec(Registered("tokens"), "bag", 80, 10, 2048, 0.1)), Store(tmp_path), CPU
    )
    assert cost.training == pytest.approx(10 * (2 * 0.01 + 4096 * 160 * 1e-9))


@pytest.mark.parametrize("ratio", [0.5, 1.0, 1.4])
def test_a_dry_run_says_when_bfloat16_is_slower(clock, ratio, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    clock.half = ratio
    print_plan({"mine": [Job(SPEC.replace(precision="bfloat16"))]}, Store(tmp_path), 1)
    said = capsys.readouterr().out
    assert "(the CPU)" in said
    assert ("bfloat16" in said) == ("mlp on circles takes 1.4 times as long" in said) == (ratio > 1)
