import copy
import doctest
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import flatsharp.sam
from flatsharp import SAM

BASES = {
    "sgd": lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9, weight_decay=0.01),
    "fused": lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9, fused=True),
    "adam": lambda weights: torch.optim.Adam(weights, lr=0.01),
}


def backward_of(loss_of):
    def closure():
        loss = loss_of()
        loss.backward()
        return loss

    return closure


def problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 2))
    x, y = torch.randn(8, 3), torch.randint(2, (8,))
    return model, backward_of(lambda: cross_entropy(model(x), y))


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_the_docstring_example():
    assert doctest.testmod(flatsharp.sam).failed == 0


@pytest.mark.parametrize("split", [False, True])
def test_one_step_on_a_quadratic_with_one_norm_over_all_groups(split):
    a, b = nn.Parameter(torch.tensor(3.0)), nn.Parameter(torch.tensor(4.0))
    a.grad = torch.tensor(100.0)  # stale, and to be cleared
    groups = [{"params": [a]}, {"params": [b]}] if split else [a, b]
    optimizer = SAM(torch.optim.SGD(groups, lr=0.1), rho=0.5)
    assert optimizer.step(backward_of(lambda: (a**2 + b**2) / 2)).item() == 12.5
    assert (a.item(), b.item()) == pytest.approx((2.67, 3.56))


def test_weight_decay_is_applied_once_and_at_the_unperturbed_weights():
    w = nn.Parameter(torch.tensor([3.0, 4.0]))
    optimizer = SAM(torch.optim.SGD([w], lr=0.1, weight_decay=0.5), rho=0.5)
    optimizer.step(backward_of(lambda: w[0] * 4 - w[1] * 3))
    assert w.tolist() == pytest.approx([3 - 0.1 * (4 + 1.5), 4 - 0.1 * (-3 + 2)])


@pytest.mark.parametrize("momentum", [0.1, None])
def test_only_the_first_pass_updates_batch_norm_when_given_the_model(momentum):
    norm = nn.BatchNorm1d(1, momentum=momentum)
    closure = backward_of(lambda: (norm(torch.tensor([[1.0], [3.0]])) - 1).square().sum())
    SAM(torch.optim.SGD(norm.parameters(), lr=0.1), model=norm).step(closure)
    assert norm.running_mean.item() == pytest.approx(0.2 if momentum else 2.0)
    assert norm.num_batches_tracked == 1
    assert (norm.momentum, norm.track_running_stats, norm.training) == (momentum, True, True)


def test_both_passes_update_batch_norm_without_the_model():
    model, closure = problem()
    SAM(BASES["sgd"](model.parameters())).step(closure)
    assert model[1].num_batches_tracked == 2


@pytest.mark.parametrize("base", BASES)
def test_radius_zero_is_the_base_optimiser(base):
    (plain, plain_closure), (model, closure) = problem(), problem()
    reference = BASES[base](plain.parameters())
    optimizer = SAM(BASES[base](model.parameters()), rho=0, model=model)
    for rate in (0.1, 0.03, 0.2):
        reference.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"] = rate
        reference.zero_grad()
        reference.step(plain_closure)
        optimizer.step(closure)
    assert_same_bits(model.state_dict(), plain.state_dict())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("base", BASES)
def test_resuming_gives_the_same_bits_under_a_scheduler_made_before_the_load(base):
    def run(steps, saved=None):
        model, closure = problem()
        optimizer = SAM(BASES[base](model.parameters()), rho=0.7 if saved else 0.1, model=model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        parts = (model, optimizer, scheduler)
        if saved:
            for part, state in zip(parts, torch.load(io.BytesIO(saved)), strict=True):
                part.load_state_dict(state)
        for _ in range(steps):
            optimizer.step(closure)
            scheduler.step()
        torch.save([part.state_dict() for part in parts], file := io.BytesIO())
        return model, optimizer, file.getvalue()

    straight, _, _ = run(4)
    resumed, optimizer, _ = run(2, saved=run(2)[2])
    assert_same_bits(resumed.state_dict(), straight.state_dict())
    assert optimizer.base.param_groups[0]["lr"] == optimizer.defaults["lr"] / 16


def test_continues_from_a_plain_optimisers_checkpoint():
    model, closure = problem()
    plain = BASES["adam"](model.parameters())
    plain.step(closure)
    optimizer = SAM(BASES["adam"](model.parameters()))
    optimizer.load_state_dict(plain.state_dict())
    optimizer.step(closure)
    assert optimizer.state[model[0].weight]["step"] == 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("slope", [0.0, 1e-7])
def test_a_zero_or_tiny_gradient_keeps_the_weights_finite(dtype, slope):
    w = nn.Parameter(torch.ones(3, dtype=dtype))
    seen = []

    def loss():
        seen.append(w.detach().clone())
        return (w * slope).sum()

    SAM(torch.optim.SGD([w], lr=0.1), rho=0.5).step(backward_of(loss))
    assert w.isfinite().all()
    assert (seen[1] - seen[0]).norm().item() == pytest.approx(0.5 if slope else 0, rel=0.02)


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_failure_in_the_second_pass_leaves_the_weights_unperturbed(failure):
    model, closure = problem()
    after_first = {}

    def failing():
        closure()
        if after_first:
            raise failure
        after_first.update(copy.deepcopy(model.state_dict()))

    with pytest.raises(failure):
        SAM(BASES["sgd"](model.parameters()), model=model).step(failing)
    assert_same_bits(dict(model.state_dict()), after_first)


def test_sparse_unused_and_later_added_parameters():
    table = nn.Embedding.from_pretrained(torch.tensor([[3.0], [9.0]]), freeze=False, sparse=True)
    unused, late = nn.Parameter(torch.ones(1)), nn.Parameter(torch.tensor(4.0))
    optimizer = SAM(torch.optim.SGD([table.weight, unused], lr=0.1), rho=0.5)
    optimizer.add_param_group({"params": [late], "rho": 1.0})
    optimizer.step(backward_of(lambda: (table(torch.tensor([0])).square().sum() + late**2) / 2))
    assert table.weight.flatten().tolist() == pytest.approx([2.67, 9])
    assert (unused.item(), late.item()) == pytest.approx((1, 3.52))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
def test_a_copy_steps_its_own_weights(clone):
    w = nn.Parameter(torch.tensor([3.0, 4.0]))
    twin, optimizer = clone((w, SAM(torch.optim.SGD([w], lr=0.1), rho=0.5)))
    optimizer.step(backward_of(lambda: twin.square().sum() / 2))
    assert twin.tolist() == pytest.approx([2.67, 3.56])
    assert w.tolist() == [3, 4]


def test_bad_input_names_the_remedy():
    model, _ = problem()
    base = BASES["sgd"](model.parameters())
    with pytest.raises(TypeError, match="already built"):
        SAM(torch.optim.SGD)
    with pytest.raises(TypeError, match="LBFGS"):
        SAM(torch.optim.LBFGS(model.parameters()))
    with pytest.raises(TypeError, match="rho"):
        SAM(base, rho="0.05")
    for rho in (-0.1, float("nan"), float("inf")):
        with pytest.raises(ValueError, match="rho"):
            SAM(base, rho=rho)
    with pytest.raises(TypeError, match="Module"):
        SAM(base, model=model.parameters())
    with pytest.raises(TypeError, match="closure"):
        SAM(base).step()
    with pytest.raises(ValueError, match="backward"):
        SAM(base).step(lambda: 0.0)
