"""Losses with one float64 value for each example, and the checks on their targets."""

import copy
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from flatsharp.errors import unknown
from flatsharp.measures._objective.checks import require_finite

LossFunction = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Loss:
    """`prepare(outputs, targets)` checks the targets and gives them the form `each` takes."""

    name: str
    each: LossFunction
    prepare: LossFunction


def resolve_loss(loss: str | LossFunction) -> Loss:
    """The loss of that name, or the user's function with checks around it."""
    named = {
        "cross_entropy": Loss("cross_entropy", cross_entropy, _class_targets),
        "mse": Loss("mse", squared_error, _regression_targets),
    }
    if isinstance(loss, str):
        if loss not in named:
            raise ValueError(unknown("loss", loss, named))
        return named[loss]
    if not callable(loss) or isinstance(loss, type):
        raise TypeError(
            "loss must be 'cross_entropy', 'mse' or a function of (outputs, targets) that gives "
            f"one loss for each example, not {loss!r}"
        )
    return Loss("custom", _checked(loss), _widened_targets)


def log_odds_against(logits: Tensor, labels: Tensor) -> Tensor:
    """log((1 − p_y)/p_y), which keeps its digits however close p_y is to 1."""
    column = labels[:, None]
    return (logits - logits.gather(1, column)).scatter(1, column, -math.inf).logsumexp(1)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """−log p_y for labels, or −⟨y, log p⟩ for class probabilities."""
    if targets.ndim == 2:
        return functional.cross_entropy(logits, targets, reduction="none")
    return functional.softplus(log_odds_against(logits, targets), threshold=40)


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """Squared error, averaged over each example's outputs."""
    return (outputs - targets).square().reshape(len(outputs), -1).mean(1)


def class_labels(logits: Tensor, labels: Tensor) -> Tensor:
    """Check labels against logits, and return them as a vector of int64."""
    _require_logit_shape(logits)
    examples, classes = logits.shape
    if labels.is_floating_point():
        raise TypeError(
            f"class labels must be integers, not {labels.dtype}: convert them with .long(), "
            "or measure a regression model with loss='mse'"
        )
    if labels.shape not in ((examples,), (examples, 1)):
        raise ValueError(
            f"the labels have shape {tuple(labels.shape)} and the logits {tuple(logits.shape)}: "
            "give one class index for each example"
        )
    labels = labels.reshape(-1).long()
    if (outside := (labels < 0) | (labels >= classes)).any():
        raise ValueError(
            f"the label {int(labels[outside][0])} is out of range for {classes} classes: labels "
            f"run from 0 to {classes - 1}; leave out any examples that are to be ignored"
        )
    return labels


def _require_logit_shape(logits: Tensor) -> None:
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise ValueError(
            "logits must have the shape (examples, classes) with at least 2 classes, not "
            f"{tuple(logits.shape)}: measure other outputs with loss='mse', or with a function "
            "that gives one loss for each example"
        )


def _are_probabilities(rows: Tensor, tolerance: float) -> bool:
    return bool((rows >= 0).all() & ((rows.sum(1) - 1).abs() <= tolerance).all())


def _class_targets(logits: Tensor, targets: Tensor) -> Tensor:
    _require_logit_shape(logits)
    if _are_probabilities(logits, 1e-6):
        warnings.warn(
            "the model's outputs look like probabilities, but cross-entropy takes them for "
            "logits: remove the final softmax, or pass a loss function that expects it",
            stacklevel=1,
        )
    if targets.shape != logits.shape:
        return class_labels(logits, targets)
    targets = targets.double()
    if not _are_probabilities(targets, 1e-2):
        raise ValueError(
            "targets shaped like the logits must be class probabilities that sum to 1: "
            "otherwise pass loss='mse', or a function that gives one loss for each example"
        )
    return targets / targets.sum(1, keepdim=True)  # they may have been rounded


def _regression_targets(outputs: Tensor, targets: Tensor) -> Tensor:
    if outputs.squeeze().shape != targets.squeeze().shape:
        raise ValueError(
            f"the targets have shape {tuple(targets.shape)} and the outputs "
            f"{tuple(outputs.shape)}: squared error needs one target for each output"
        )
    require_finite(targets, "the targets")
    return targets.reshape(outputs.shape).double()


def _widened_targets(outputs: Tensor, targets: Tensor) -> Tensor:
    return targets.double() if targets.is_floating_point() else targets


def _checked(function: LossFunction) -> LossFunction:
    if isinstance(function, nn.Module):  # it may hold class weights
        function = copy.deepcopy(function).double()

    def each(outputs: Tensor, targets: Tensor) -> Tensor:
        try:
            losses = function(outputs.clone(), targets.clone())
        except RuntimeError as error:
            if "double" not in str(error).lower():
                raise
            raise TypeError(
                "the loss function is given float64 outputs: convert any tensor that it holds, "
                f"such as class weights, with .double() ({error})"
            ) from error
        count = len(outputs)
        if not isinstance(losses, Tensor) or losses.shape not in ((count,), (count, 1)):
            found = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise ValueError(
                f"the loss function must give one loss for each example, shape ({count},), not "
                f"{found}: use reduction='none', and average over any other axes"
            )
        return losses.reshape(count).to(torch.float64)

    return each
