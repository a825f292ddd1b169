"""Reading the user's data, once, into a list of batches."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import Dataset, IterableDataset

TARGET_KEYS = ("labels", "label", "targets", "target")
CHUNK = 32 * 3 * 32 * 32  # input values for each thread, so that activations stay in the cache
FORMS = "a DataLoader, an iterable of (inputs, targets) batches, or one such pair of tensors"


@dataclass(frozen=True)
class Batch:
    """Inputs (a tensor, or a dict or tuple of them) and a target for each example."""

    inputs: Any
    targets: Tensor

    def __len__(self) -> int:
        return len(self.targets)

    def features(self) -> Tensor | None:
        """The input, if it is one floating-point tensor with a row for each example."""
        inputs = self.inputs
        if isinstance(inputs, Mapping) and len(inputs) == 1:
            (inputs,) = inputs.values()
        if isinstance(inputs, Tensor) and inputs.is_floating_point():
            return inputs if inputs.shape[:1] == (len(self),) else None
        return None

    def inputs_from(self, features: Tensor) -> Any:
        """Other features, in the form that this batch's inputs have."""
        return dict.fromkeys(self.inputs, features) if isinstance(self.inputs, dict) else features

    def is_divisible(self) -> bool:
        """Whether the examples surely lie along the first axis. In sequences, time may."""
        features = self.features()
        return features is not None and features.ndim != 3 and not features.is_sparse

    def __getitem__(self, rows: slice) -> "Batch":
        return Batch(map_tensors(lambda tensor: tensor[rows], self.inputs), self.targets[rows])


def read_batches(data: Any, device: torch.device) -> list[Batch]:
    """Iterate over `data` once, so that one draw of any shuffling or augmentation serves all."""
    if isinstance(data, Mapping) or _is_pair(data):
        batch = _as_batch(data, copy=False)
        if isinstance(batch.inputs, Tensor) and batch.inputs.shape[:1] != (len(batch),):
            raise ValueError(
                f"the inputs have shape {tuple(batch.inputs.shape)} but there are {len(batch)} "
                "targets: both must have one row for each example"
            )
        divisible = isinstance(batch.inputs, Tensor) or batch.is_divisible()
        batches = _chunks(batch, device) if divisible else [batch]
    elif isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        raise TypeError("a Dataset gives single examples: wrap it in a DataLoader")
    elif isinstance(data, Tensor | np.ndarray | str) or not isinstance(data, Iterable):
        raise TypeError(f"data must be {FORMS}, not {type(data).__name__}")
    else:
        batches = []
        for item in data:
            batch = _as_batch(item, copy=not isinstance(data, list | tuple))  # buffers get reused
            divide = device.type == "cpu" and batch.is_divisible()
            batches += _chunks(batch, device) if divide else [batch]
    batches = [batch for batch in batches if len(batch)]
    if not batches:
        raise ValueError(
            "the data is empty: pass at least one example (a generator can be read only once, "
            "and drop_last=True drops a lone short batch)"
        )
    return batches


def map_tensors(function: Callable[[Tensor], Tensor], inputs: Any) -> Any:
    """Apply `function` to each tensor or numeric array in nested dicts, lists and tuples."""
    if isinstance(inputs, Tensor):
        return function(inputs)
    if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf":
        return function(torch.from_numpy(inputs.copy()))
    if isinstance(inputs, Mapping):
        return {key: map_tensors(function, value) for key, value in inputs.items()}
    if isinstance(inputs, PackedSequence):  # its batch sizes must stay on the CPU
        return PackedSequence(
            function(inputs.data), inputs.batch_sizes, *map_tensors(function, inputs[2:])
        )
    if isinstance(inputs, list | tuple):
        mapped = [map_tensors(function, value) for value in inputs]
        return getattr(inputs, "_make", type(inputs))(mapped)
    return inputs


def _is_pair(data: Any) -> bool:
    return (
        isinstance(data, list | tuple)
        and len(data) == 2
        and isinstance(data[1], Tensor | np.ndarray)
    )


def _as_batch(item: Any, *, copy: bool) -> Batch:
    if isinstance(item, Mapping):
        key = next((key for key in TARGET_KEYS if key in item), None)
        if key is None:
            raise ValueError(f"a dict batch needs its targets under 'labels'; it has {list(item)}")
        inputs, targets = {name: item[name] for name in item if name != key}, item[key]
    elif isinstance(item, Sequence) and len(item) == 2:
        inputs, targets = item
    else:
        size = f" of {len(item)} items" if isinstance(item, Sequence) else ""
        raise TypeError(
            "each batch must be a pair (inputs, targets) or a dict with 'labels', "
            f"not a {type(item).__name__}{size}; data must be {FORMS}"
        )

    def keep(tensor: Tensor) -> Tensor:
        return tensor.detach().clone() if copy or tensor.is_inference() else tensor.detach()

    inputs, targets = map_tensors(keep, (inputs, targets))
    if not isinstance(targets, Tensor) or targets.ndim == 0:
        raise TypeError(
            f"targets must be a tensor with one row for each example, not {targets!r:.40}: "
            "batch single examples with a DataLoader"
        )
    return Batch(inputs, targets)


def _chunks(batch: Batch, device: torch.device) -> list[Batch]:
    """Cut a batch into near-equal parts that run fast and fit in memory."""
    if (features := batch.features()) is None:
        rows = 32  # token ids say little about the size of the activations
    else:
        budget = CHUNK * (min(torch.get_num_threads(), 8) if device.type == "cpu" else 8)
        rows = min(max(budget // max(math.prod(features.shape[1:]), 1), 8), 2048)
    parts = math.ceil(len(batch) / rows)
    return [batch[len(batch) * i // parts : len(batch) * (i + 1) // parts] for i in range(parts)]
