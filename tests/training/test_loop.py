import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import flatsharp
from flatsharp.study.profile_files import load_profile
from flatsharp.study.study import Study
from flatsharp.training import Images, RunSpec, ToyData, Trainer, network, train
from flatsharp.training.tasks import as_inputs
from flatsharp.training.trainer import batch_sizes

CPU = torch.device("cpu")
BASE = RunSpec(Images("digits", train_per_class=5, test_per_class=2), "resnet18", 4, 3, 20, 0.03)
TOY = RunSpec(ToyData("booth", 16), "mlp", 8, 6, 16, 1e-3, optimiser="adam")


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def first_epochs(spec):
    trainer = Trainer(spec, CPU)
    start = {key: value.clone() for key, value in trainer.model.state_dict().items()}
    trainer.targets, orders = (
        torch.arange(len(trainer.targets)),
        [],
    )  # to see which example is which
    for epoch in range(2):
        trainer.step = epoch * len(trainer.sizes)
        orders.append(torch.cat([index for _, index in trainer.batches()]).tolist())
    return start, orders


def test_a_seed_fixes_weights_and_batch_order_in_all_six_conditions():
    specs = Study(load_profile("smoke")).conditions([3])
    (start, orders), *others = map(first_epochs, specs)
    assert len({spec.condition for spec in specs}) == 6
    assert all(same(start, weights) and orders == order for weights, order in others)
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == list(range(50))
    weights, order = first_epochs(specs[0].replace(seed=4))
    assert not same(start, weights)
    assert order != orders


@pytest.mark.parametrize("schedule", ["constant", "cosine", "cosine_per_batch"])
@pytest.mark.parametrize("rho", [0, 0.05])
def test_training_equals_a_textbook_loop(schedule, rho):
    spec = BASE.replace(
        model="vit", width=16, epochs=2, schedule=schedule, rho=rho, weight_decay=0.01
    )
    feeder, model = Trainer(spec, CPU), network(spec, CPU).double()
    weights = list(model.parameters())
    sgd = torch.optim.SGD(weights, 0.03, momentum=0.9, weight_decay=0.01)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, T_max=2)
    for epoch in range(2):
        feeder.step = 3 * epoch
        for x, y in feeder.batches():
            slopes = torch.autograd.grad(functional.cross_entropy(model(x.double()), y), weights)
            norm = torch.cat([g.flatten() for g in slopes]).norm()
            named = zip(model.named_parameters(), slopes, strict=True)
            uphill = {name: w + rho * g / norm for (name, w), g in named}
            sgd.zero_grad()
            functional.cross_entropy(
                torch.func.functional_call(model, uphill, x.double()), y
            ).backward()
            sgd.step()
            if schedule == "cosine_per_batch":
                cosine.step()
        if schedule == "cosine":
            cosine.step()
    expected = {key: value.float() for key, value in model.state_dict().items()}
    torch.testing.assert_close(train(spec, CPU).weights, expected, atol=2e-5, rtol=1e-4)


def test_an_adaptive_step_moves_each_weight_by_its_own_size():
    spec = TOY.replace(optimiser="sgd", epochs=1, rho=0.5, adaptive=True, learning_rate=1e-5)
    model, data = network(spec, CPU), spec.task().train
    weights = dict(model.named_parameters())

    def slopes(at):
        loss = functional.mse_loss(torch.func.functional_call(model, at, data.inputs), data.targets)
        return dict(zip(at, torch.autograd.grad(loss, [*at.values()]), strict=True))

    first, size = slopes(weights), {k: w.detach().abs() + 0.01 for k, w in weights.items()}
    norm = torch.cat([(size[k] * first[k]).flatten() for k in weights]).norm()
    second = slopes({k: w + 0.5 * size[k] ** 2 * first[k] / norm for k, w in weights.items()})
    expected = {k: w.detach() - 1e-5 * second[k] for k, w in weights.items()}
    torch.testing.assert_close(train(spec, CPU).weights, expected, atol=1e-7, rtol=1e-6)


def test_a_channels_last_step_is_plain_sgd():
    trainer = Trainer(BASE.replace(weight_decay=0.1), CPU)
    weights = list(trainer.model.parameters())
    velocities = [torch.zeros_like(w) for w in weights]
    for batch in trainer.batches():
        before = [w.detach().clone() for w in weights]
        trainer.advance(*batch)
        for old, new, velocity in zip(before, weights, velocities, strict=True):
            velocity.mul_(0.9).add_(new.grad + 0.1 * old)
            torch.testing.assert_close(new, old - 0.03 * velocity)


@pytest.mark.parametrize(("setting", "counted"), [("first_pass", 9), ("both_passes", 18)])
def test_sams_batch_norm_convention(setting, counted):
    weights = train(BASE.replace(rho=0.05, sam_batch_norm=setting), CPU).weights
    assert weights["body.1.num_batches_tracked"] == counted


@pytest.mark.parametrize(
    "spec",
    [
        BASE.replace(augment=True, rho=0.05, weight_decay=5e-4, schedule="cosine", epochs=2),
        BASE.replace(model="vit", width=8, precision="bfloat16", epochs=1),
        BASE.replace(epochs=20, stop_at_loss=2.0),
        TOY,
    ],
    ids=["sam", "bfloat16", "stopped", "adam"],
)
def test_resuming_from_any_checkpoint_gives_the_same_bits(spec):
    states = []
    whole = train(spec, CPU, between_steps=lambda trainer: states.append(trainer.state()))
    assert len(states) >= 2
    assert all(same(train(spec, CPU, state).weights, whole.weights) for state in states[-5:])


def test_a_run_stops_at_the_first_step_under_its_target():
    spec = BASE.replace(epochs=20, stop_at_loss=2.0)
    stopped, trainer = train(spec, CPU), Trainer(spec, CPU)
    data = as_inputs(trainer.inputs), trainer.targets
    while flatsharp.measure(trainer.model, data, ["loss"])["loss"].value > 2.0:
        trainer.advance(*next(trainer.batches()))
    assert stopped.outcome == "finished"
    assert stopped.epochs == trainer.step / 3
    assert same(stopped.weights, trainer.model.state_dict())
    assert train(BASE.replace(stop_at_loss=1e-9), CPU).outcome == "missed_target"


def test_divergence_is_an_outcome():
    assert train(TOY.replace(optimiser="sgd", learning_rate=1e6), CPU).outcome == "diverged"


@pytest.mark.filterwarnings("ignore:SAM took no step")
@pytest.mark.parametrize("rho", [0, 0.05])
def test_one_non_finite_gradient_under_a_finite_loss_is_divergence(rho):
    factors = [torch.nan]

    def spoil(trainer):
        weight = next(trainer.model.parameters())
        weight.register_hook(lambda gradient: gradient * factors.pop() if factors else gradient)

    assert train(TOY.replace(rho=rho), CPU, between_steps=spoil).outcome == "diverged"


@given(st.integers(2, 500), st.integers(2, 600))
def test_batches_hold_every_example_and_never_one_alone(examples, size):
    sizes = batch_sizes(examples, size)
    assert sum(sizes) == examples
    assert min(sizes) >= 2
    assert set(sizes[:-1]) <= {size}


def test_a_last_batch_of_one_does_not_crash_batch_norm():
    assert train(BASE.replace(model="vgg19", batch_size=49, epochs=1), CPU).outcome == "finished"


def test_label_noise_is_shared_by_seeds_and_nested():
    base = BASE.replace(data=Images("digits"))
    true = base.task().train.targets
    half, full = (base.replace(label_noise=share).task().train.targets for share in (0.5, 1))
    assert torch.equal(half, base.replace(label_noise=0.5, seed=9).task().train.targets)
    assert torch.equal(half[half != true], full[half != true])
    assert (half != true).float().mean() == pytest.approx(0.45, abs=0.09)
    assert (full != true).float().mean() == pytest.approx(0.9, abs=0.06)
