"""A call leaves the model, the data and torch as they were."""

import gc
import random
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from flatsharp import measure
from flatsharp.measures import MEASURES, adversarial_accuracy, loss_landscape, predict_logits


def snapshot(model):
    tensors = [*model.parameters(), *model.buffers()]
    return (
        [(id(t), t.data_ptr(), t._version, t.requires_grad, t.tolist()) for t in tensors],
        [None if p.grad is None else p.grad.tolist() for p in model.parameters()],
        [(m.training, list(vars(m)), dict(m._forward_hooks)) for m in model.modules()],
        (random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()),
        (torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled()),
        (torch.backends.cudnn.enabled, torch.backends.cuda.flash_sdp_enabled()),
    )


@pytest.mark.parametrize("interrupted", [False, True])
@pytest.mark.parametrize("name", [*MEASURES, "logits", "attack", "landscape"])
def test_the_model_is_handed_back_untouched(cnn, images, brief, name, interrupted):
    cnn[3].eval().weight.requires_grad_(False)
    cnn(images[0]).sum().backward()
    cnn[0].weight.register_hook(lambda _: pytest.fail("a gradient reached the user's weights"))
    passes, limit = [], None

    def count(module, args, output):
        assert not any(part.training for part in module.modules())
        passes.append(1)
        if len(passes) == limit:
            raise KeyboardInterrupt

    cnn.register_forward_hook(count)
    take = {
        "logits": lambda: predict_logits(cnn, images),
        "attack": lambda: adversarial_accuracy(cnn, images, 0.01),
        "landscape": lambda: loss_landscape(cnn, images, 3),
    }.get(name, lambda: measure(cnn, images, name, options=brief))
    before = snapshot(cnn)
    take()
    if interrupted and passes:
        limit = 2 * len(passes)  # in the last pass
    with pytest.raises(KeyboardInterrupt) if limit else nullcontext():
        take()
    assert snapshot(cnn) == before


def test_a_model_that_writes_to_its_weights_and_inputs(data):
    model = nn.Sequential(nn.Embedding(3, 3, max_norm=0.1))
    before = snapshot(model)
    measure(model, (data[1], data[1]))
    assert snapshot(model) == before
    x = data[0].clone()
    measure(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 3)), data)
    assert torch.equal(x, data[0])


def test_a_hook_that_the_model_adds_as_it_runs_is_gone_afterwards(mlp, data):
    def add_hook(model, _):
        model[0].register_forward_hook(lambda *_: None)

    mlp.register_forward_pre_hook(add_hook)
    measure(mlp, data, "loss")
    assert not mlp[0]._forward_hooks


def test_a_graph_built_before_the_call_can_still_be_used(mlp, data):
    loss = mlp(data[0]).sum()
    measure(mlp, data)
    loss.backward()


def test_a_hundred_calls_hold_no_memory(cnn, images):
    names = ["loss", "fisher_rao", "relative_flatness", "sam_sharpness", "hessian_trace"]
    options = {name: {"draws": 2} for name in names[3:]}

    def tensors_after(calls):
        gc.collect()
        gc.disable()  # memory must come back at once, not at the collector's leisure
        try:
            for _ in range(calls):
                measure(cnn, images, names, options=options)
            return sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())
        finally:
            gc.enable()

    tensors_after(1)
    assert tensors_after(100) == tensors_after(1)


class Augmented(Dataset):
    def __init__(self, x, y):
        self.x, self.y, self.served = x, y, []

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(4) + random.random() + np.random.rand()
        self.served.append((self.x[index] + noise, self.y[index]))
        return self.served[-1]


def test_one_draw_of_a_random_loader_serves_the_whole_measurement(mlp, data, brief):
    loader = DataLoader(Augmented(*data), batch_size=10, shuffle=True)
    before = snapshot(mlp)
    report = measure(mlp, loader, MEASURES, options=brief)
    assert snapshot(mlp) == before
    x, y = map(torch.stack, zip(*loader.dataset.served, strict=True))
    assert len(x) == 10
    assert report == measure(mlp, (x, y), MEASURES, options=brief)
    torch.manual_seed(5)
    assert report == measure(mlp, loader, MEASURES, options=brief)


ALONE = """
import sys
sys.modules.update(dict.fromkeys(
    "pandas torchvision torchmetrics pydantic papermill submitit matplotlib sklearn".split()
))
import torch, flatsharp

model, data = torch.nn.Linear(2, 3), (torch.randn(5, 2), torch.arange(5) % 3)
print(flatsharp.measure(model, data, progress=True))

backends, cudnn = torch.backends, torch.backends.cudnn
newer = hasattr(backends, "fp32_precision")

def precisions():
    if not newer:
        return {torch.get_float32_matmul_precision(), cudnn.allow_tf32 and "tf32" or "highest"}
    return [f.fp32_precision for f in (backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv)]

def inherited():
    with backends.flags(fp32_precision="ieee") if newer else torch.no_grad():
        return precisions()

def check():
    before, during = (precisions(), inherited()), []

    def look(*_):
        with cudnn.flags(enabled=False):  # as Wav2Vec2's CTC loss does
            assert not cudnn.enabled
            during.extend(precisions())
        assert cudnn.enabled

    with model.register_forward_hook(look):
        flatsharp.measure(model, data, "loss")
    assert during and set(during) <= {"ieee", "highest"}, during
    assert (precisions(), inherited()) == before

torch.cuda.is_initialized = lambda: True
check()
assert cudnn.allow_tf32
backends.cuda.matmul.allow_tf32 = cudnn.allow_tf32 = True
check()
torch.set_float32_matmul_precision("medium")
check()
assert torch.get_float32_matmul_precision() == "medium" and backends.cuda.matmul.allow_tf32
torch.set_float32_matmul_precision("highest")
if newer:
    backends.cuda.matmul.fp32_precision = "tf32"
    check()
    backends.fp32_precision = "tf32"
    check()
    cudnn.rnn = object()  # in torch 2.9 it has no flag
    check()
"""


def test_without_the_studys_libraries_and_with_tf32_switched_on():
    done = subprocess.run([sys.executable, "-c", ALONE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "relative_flatness" in done.stdout
    assert "sam_sharpness" in done.stderr
