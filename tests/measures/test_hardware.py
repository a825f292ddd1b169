"""Measuring where TF32 is forced, and on a device without float64, against stand-ins for both."""

import copy

import pytest
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import flatsharp
from flatsharp import measures


def small():
    generator = torch.Generator().manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))
    for parameter in model.parameters():
        nn.init.normal_(parameter, generator=generator)
    return model, (torch.rand(8, 3, generator=generator), torch.arange(8) % 2)


class ForcedTF32(TorchFunctionMode):
    """One operation keeps ten bits of each float32 mantissa, whatever torch's flags say."""

    def __init__(self, name):
        self.name = name

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ == self.name and args[0].dtype == torch.float32:
            args = [((x.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32) for x in args]
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("variable", "value", "operation"),
    [("NVIDIA_TF32_OVERRIDE", "1", "matmul"), ("DNNL_DEFAULT_FPMATH_MODE", "BF16", "conv2d")],
)
def test_an_override_is_refused_only_where_it_has_an_effect(
    variable, value, operation, monkeypatch
):
    expected = flatsharp.measure(*small(), "loss")
    monkeypatch.setenv(variable, value)
    assert flatsharp.measure(*small(), "loss") == expected
    with ForcedTF32(operation), pytest.raises(ValueError, match=f"unset {variable}, and start"):
        flatsharp.measure(*small(), "loss")
    assert torch.is_grad_enabled()


class OnMPS(Tensor):
    """Says that it is on Apple's GPU, where it can be neither float64 nor mixed with others."""

    is_mps, device = True, torch.device("mps")

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        made = super().__torch_function__(func, types, args, kwargs)
        if func is Tensor.cpu or (func is Tensor.to and type(args[1]) is Tensor):
            return made.as_subclass(Tensor)
        if any(type(leaf) is Tensor and leaf.ndim for leaf in tree_leaves((args, kwargs))):
            raise RuntimeError("Expected all tensors to be on the same device")
        with torch._C.DisableTorchFunctionSubclass():
            if isinstance(made, Tensor) and made.dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return made


def test_a_model_on_mps_is_measured_as_its_copy_on_the_cpu():
    model, data = small()
    there, its_data = copy.deepcopy(model), tuple(x.as_subclass(OnMPS) for x in data)
    for module in there.modules():
        module._parameters = {
            k: nn.Parameter(v.as_subclass(OnMPS)) for k, v in module._parameters.items()
        }
        module._buffers = {k: v.as_subclass(OnMPS) for k, v in module._buffers.items()}
    with pytest.raises(TypeError, match="float64"):
        there.eval()(its_data[0]).double()
    names = ["loss", "fisher_rao", "relative_flatness", "sam_sharpness", "hessian_top_eigenvalue"]
    for take in (
        lambda *given: flatsharp.measure(*given, names),
        lambda *given: flatsharp.hessian(*given).eigenpairs(1)[0].tolist(),
        lambda *given: measures.loss_landscape(*given, points=3).tolist(),
        lambda *given: measures.adversarial_accuracy(*given, 0.1),
    ):
        assert take(there, its_data) == take(model, data)
    assert all(parameter.is_mps for parameter in there.parameters())
