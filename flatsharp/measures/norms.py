"""Norms of the weights and of the gradient."""

import math

from flatsharp.measures.objective import Objective
from flatsharp.measures.results import Measurement


def weight_norm(objective: Objective) -> Measurement:
    """‖θ‖, over the trainable parameters."""
    return Measurement(float(objective.theta.double().norm()))


def gradient_norm(objective: Objective) -> Measurement:
    """‖∇L‖."""
    return Measurement(objective.gradient_norm)


def sam_sharpness_linear(objective: Objective) -> Measurement:
    """√(2/π)·‖∇L‖/√d: the limit of `sam_sharpness` as ρ → 0, where it is the mean of a |normal|."""
    return Measurement(math.sqrt(2 / math.pi / len(objective.theta)) * objective.gradient_norm)
