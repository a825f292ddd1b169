"""Relative-flatness training, against the definition by dense autograd."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import flatsharp
from flatsharp.training import Circles, RunSpec, network, train
from flatsharp.training.criteria import fam


def by_definition(model, x, y):
    """Σ ⟨w_c, w_c′⟩·trace(H_cc′), with features of unit variance and constant ones dropped."""
    features, head = model[:-1](x), model[-1]
    varies = features.std(0) > 0
    sigma = features[:, varies].std(0, correction=0)
    phi, weight = features[:, varies] / sigma, head.weight[:, varies] * sigma
    bias = head.bias + features[:, ~varies] @ head.weight[:, ~varies].T
    hessian = torch.autograd.functional.hessian(
        lambda w: functional.cross_entropy(phi @ w.T + bias, y), weight, create_graph=True
    )
    return torch.einsum("ck,dk,cjdj->", weight, weight, hessian)


@given(st.integers(0, 999), st.floats(0.1, 8), st.booleans())
def test_the_value_and_the_gradient(seed, strength, dead_feature):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)).double()
    model[0].weight.data[0] *= not dead_feature
    x, y = torch.randn(8, 3, dtype=torch.float64), torch.randint(3, (8,))
    found = fam(model, x, y, strength)
    expected = functional.cross_entropy(model(x), y) + strength * by_definition(model, x, y) / 4
    torch.testing.assert_close(found, expected)
    slopes = [torch.autograd.grad(loss, [*model.parameters()]) for loss in (found, expected)]
    torch.testing.assert_close(*slopes)
    measured = flatsharp.measure(model, (x, y), ["loss", "relative_flatness"])
    assert found.item() == pytest.approx(
        measured["loss"].value + strength * measured["relative_flatness"].value / 4
    )


@pytest.mark.parametrize("model", [nn.Flatten(), nn.Sequential(nn.Linear(3, 3), nn.Tanh())])
def test_logits_that_are_not_a_linear_layers_are_refused(model):
    with pytest.raises(ValueError, match="last Linear"):
        fam(model, torch.randn(4, 3), torch.zeros(4, dtype=torch.int64))


def test_training_with_it_flattens_at_equal_loss():
    base, found = RunSpec(Circles(0.5), "mlp", 16, 300, 25, 0.03, stop_at_loss=0.1), []
    for spec in (base, base.replace(criterion="fam", criterion_options={"strength": 1})):
        trained, model = train(spec), network(spec, torch.device("cpu"))
        model.load_state_dict(trained.weights)
        data = spec.task().train.inputs, spec.task().train.targets
        assert trained.outcome == "finished"
        found.append(flatsharp.measure(model, data, "relative_flatness")["relative_flatness"].value)
    assert found[1] < found[0]
