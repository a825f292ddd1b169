import pytest
import torch
from torch import nn

import flatsharp


@pytest.mark.parametrize(("channels", "converted"), [(4, False), (16, True)])
def test_a_narrow_strided_shortcut_stays_out_of_channels_last(channels, converted):
    layers = nn.Conv2d(3, channels, 3), nn.Conv2d(channels, 8, 1, stride=2)
    model, layouts = nn.Sequential(*layers, nn.Flatten(), nn.Linear(72, 2)), []
    layers[1].register_forward_pre_hook(lambda _, inputs: layouts.append(inputs[0].is_contiguous()))
    x, y = torch.randn(25, 3, 8, 8), torch.randint(2, (25,))
    found = flatsharp.measure(model, (x, y), ["gradient_norm"])["gradient_norm"].value
    assert layouts[-1] != converted
    slopes = torch.autograd.grad(nn.functional.cross_entropy(model(x), y), [*model.parameters()])
    assert found == pytest.approx(float(torch.cat([g.flatten() for g in slopes]).norm()), rel=1e-4)
