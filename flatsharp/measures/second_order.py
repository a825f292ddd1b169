"""Preparing a model to be differentiated twice."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.nn.attention import SDPBackend, sdpa_kernel

from flatsharp.measures.objective import Objective


@contextmanager
def twice_differentiable(objective: Objective) -> Iterator[None]:
    """Record gradients in the weights, through operations that have second derivatives."""
    with objective.differentiable(), sdpa_kernel(SDPBackend.MATH):
        yield
