"""Products with the Hessian of the mean loss (Pearlmutter, 1994), and the measures made of them."""

from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from flatsharp import register
from flatsharp.errors import positive_number
from flatsharp.measures._objective.derivatives import gradients
from flatsharp.measures._objective.fast_layers import fast_layers
from flatsharp.measures._objective.objective import Objective
from flatsharp.measures._objective.randomness import normal_like
from flatsharp.measures._spectrum import hutchinson, lanczos_top
from flatsharp.measures.results import Measurement
from flatsharp.register import Count, Draws, Positive


class Hessian:
    """∇²L as an operator on flat vectors. It holds the graph of one batch at a time."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._held: dict[int, list[Tensor]] = {}

    def times(self, vector: Tensor) -> Tensor:
        """H·v, in float64."""
        return self.times_each([vector])[0]

    def times_each(self, vectors: Sequence[Tensor]) -> list[Tensor]:
        """H·v for several vectors, which share each batch's forward and backward pass."""
        totals = [torch.zeros_like(vector, dtype=torch.float64) for vector in vectors]
        for which, product in self._batch_products(vectors):
            totals[which] += product
        return [total.div_(self._objective.count) for total in totals]

    def forms(self, generator: torch.Generator, draws: int) -> Iterator[np.ndarray]:
        """For each draw of random signs v, the terms of vᵀ·H·v summed by parameter."""
        objective, together = self._objective, self.together
        for done in objective.progress.range(draws):
            if done % together == 0:
                many = range(min(together, draws - done))
                probes = [signs(objective.theta, generator) for _ in many]
                terms = map(Tensor.mul_, self.times_each(probes), probes)
                sums = [torch.stack([*map(torch.sum, objective.unflatten(t))]) for t in terms]
            yield sums[done % together].cpu().numpy()

    @property
    def together(self) -> int:
        """How many vectors to take at once: they fit in about half a gigabyte."""
        return min(max(2**25 // len(self._objective.theta), 1), 10)

    def _batch_products(self, vectors: Sequence[Tensor]) -> Iterator[tuple[int, Tensor]]:
        objective, weights = self._objective, self._objective.weights
        directions = [self._like_weights(vector) for vector in vectors]
        for index in objective.indices():
            for which, direction in enumerate(directions):
                product = gradients(self._gradient(index), weights, direction, keep=True)
                yield which, objective.flatten(product)

    def _gradient(self, index: int) -> list[Tensor]:
        if index not in self._held:
            self._held.clear()
            loss = self._objective.losses(index).sum()
            self._held[index] = gradients([loss], self._objective.weights, again=True)
        return self._held[index]

    def _like_weights(self, vector: Tensor) -> list[Tensor]:
        parts = zip(self._objective.weights, self._objective.unflatten(vector), strict=True)
        return [torch.empty_like(weight).copy_(part) for weight, part in parts]


@register.measure(
    "hessian_top_eigenvalue",
    label="Top eigenvalue",
    version=2,
    takes="objective",
    random=True,
    cost=120,
)
def hessian_top_eigenvalue(
    objective: Objective,
    generator: torch.Generator,
    tolerance: Positive = 1e-3,
    max_iterations: Count = 100,
) -> Measurement:
    """The algebraically largest eigenvalue of ∇²L."""
    start = normal_like(objective.theta, generator)
    with objective.twice_differentiable(), fast_layers(objective.model):
        steps = objective.progress.range(max_iterations)
        return lanczos_top(Hessian(objective).times, start, tolerance, steps)


@register.measure(
    "hessian_trace", version=2, takes="objective", random=True, cost=lambda draws, **_: 8 * draws
)
def hessian_trace(
    objective: Objective,
    generator: torch.Generator,
    draws: Draws = 100,
    tolerance: Annotated[float | None, positive_number] = None,
) -> Measurement:
    """The trace of ∇²L."""
    with objective.twice_differentiable(), fast_layers(objective.model):
        forms = Hessian(objective).forms(generator, draws)
        return hutchinson((float(terms.sum()) for terms in forms), tolerance)


def signs(like: Tensor, generator: torch.Generator) -> Tensor:
    """±1 at random, whatever the tensor's type and device."""
    bits = torch.randint(2, like.shape, generator=generator, dtype=torch.int8, device="cpu")
    return (2 * bits - 1).to(like)
