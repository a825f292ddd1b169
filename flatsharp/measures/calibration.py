"""Confidence, from logits: how well it is calibrated, and scaling it to a given loss."""

import math
from typing import Any

import torch
from scipy.optimize import brentq, minimize_scalar
from torch import Tensor

from flatsharp import register
from flatsharp.errors import positive_number, whole_number
from flatsharp.measures._objective.checks import require_finite
from flatsharp.measures._objective.losses import are_probabilities, class_labels, cross_entropy
from flatsharp.measures.results import Result, Run
from flatsharp.register import Count


def expected_calibration_error(logits: Any, labels: Any, bins: int = 15) -> float:
    """The top-label expected calibration error (Guo et al., 2017), computed in float64.

    It is Σ_b (n_b/N)·|accuracy_b − confidence_b| over equal bins (lower, upper] of confidence.
    `logits` always go through a softmax, so probabilities are refused: pass their logarithm.

    >>> round(expected_calibration_error(torch.tensor([[0.8, 0.0]]), torch.tensor([0])), 3)
    0.31
    """
    bins = whole_number("bins", bins, 1)
    logits, labels = _checked(logits, labels)
    confidence = logits.softmax(1).amax(1)
    errors = (logits.argmax(1) == labels).double() - confidence
    places = (confidence * bins).ceil().long() - 1
    return float(torch.bincount(places, errors).abs().sum()) / len(labels)


@register.measure("ece", label="ECE", takes="run", needs="classes", split="test", unit="difference")
def _of_run(run: Run, bins: Count = 15) -> Result:
    return {"value": expected_calibration_error(run.logits, run.targets, bins)}


def logit_scale_for_loss(logits: Any, labels: Any, target: float) -> float | None:
    """The factor in (0, 1] on the logits at which the mean cross-entropy equals `target`.

    The loss is convex in the factor, so there are at most two: this gives the larger, or None if
    there is none.

    >>> round(logit_scale_for_loss([[4.0, 0.0]], [0], math.log(1 + math.exp(-1))), 6)
    0.25
    """
    target = positive_number("target", target, or_zero=True)
    logits, labels = _checked(logits, labels)

    def excess(scale: float) -> float:
        return float(cross_entropy(scale * logits, labels).mean()) - target

    if math.isclose(excess(1) + target, target, rel_tol=1e-9):
        return 1.0
    if excess(1) < 0:
        lower = 0.0
        if target >= math.log(logits.shape[1]) or excess(lower) <= 0:
            return None
    else:  # an overconfident model's loss falls at first as its logits shrink
        lower = minimize_scalar(excess, bounds=(0, 1), options={"xatol": 1e-12}).x
        if excess(lower) > 0:
            return None
    return float(brentq(excess, lower, 1, xtol=1e-15))


def _checked(logits: Any, labels: Any) -> tuple[Tensor, Tensor]:
    try:
        logits = logits.cpu() if isinstance(logits, Tensor) else logits  # MPS has no float64
        logits = torch.as_tensor(logits, dtype=torch.float64, device="cpu").detach()
        labels = torch.as_tensor(labels, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"logits and labels must be numeric tensors or arrays ({error})") from error
    if logits.numel() == 0:
        raise ValueError("the logits are empty: pass at least one example")
    labels = class_labels(logits, labels)
    require_finite(logits.amax(1), "the logits")  # −∞ is a probability of 0
    if are_probabilities(logits, 1e-2):
        raise ValueError("every row sums to 1, so these are probabilities: pass their logarithm")
    return logits.clamp(min=-1e30), labels
