"""One spec in, one trained model out."""

from flatsharp.training.loop import Trained, Trainer, default_device, network, train
from flatsharp.training.spec import RunSpec
from flatsharp.training.tasks import Circles, Images, Task, ToyData, load_task

__all__ = [
    "Circles",
    "Images",
    "RunSpec",
    "Task",
    "ToyData",
    "Trained",
    "Trainer",
    "default_device",
    "load_task",
    "network",
    "train",
]
