"""The study's networks. Image networks take pixels in [0, 1] and normalise them themselves."""

from collections import OrderedDict

import torch
from torch import nn

from flatsharp.errors import unknown
from flatsharp.models.mlp import mlp
from flatsharp.models.normalise import Normalise
from flatsharp.models.pretrained import torchvision_network
from flatsharp.models.resnet import resnet18
from flatsharp.models.vgg import vgg19
from flatsharp.models.vit import ViT

IMAGE_MODELS = {"resnet18": 64, "vgg19": 64, "vit": 512}  # each with its width in the paper


def build_model(
    name: str,
    *,
    width: int,
    channels: int,
    outputs: int,
    seed: int,
    image_size: int = 0,
    imagenet_statistics: bool = False,
    torchvision_shape: bool = False,
) -> nn.Module:
    """Build a network whose initial weights depend on `seed` and its shape alone.

    `width` is the first stage's channels (64 in the paper), the ViT's dimension (512) or the
    MLP's hidden units. For the MLP, `channels` is the number of inputs. `torchvision_shape`
    gives torchvision's ImageNet network, ready for `pretrained.load_pretrained`.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if name == "mlp":
            return mlp(channels, width, outputs)
        if torchvision_shape:
            body = torchvision_network(name, outputs)
        elif name == "resnet18":
            body = resnet18(channels, width, outputs)
        elif name == "vgg19":
            body = vgg19(channels, width, outputs, image_size)
        elif name == "vit":
            body = ViT(channels, width, outputs, image_size)
        else:
            raise ValueError(unknown("model", name, [*IMAGE_MODELS, "mlp"]))
    return nn.Sequential(OrderedDict(normalise=Normalise(imagenet_statistics), body=body))
