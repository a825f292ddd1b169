"""Products with the Hessian of the mean loss (Pearlmutter, 1994), and the measures made of them."""

from collections.abc import Iterator, Sequence
from typing import Annotated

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
        total = torch.zeros_like(vector, dtype=torch.float64)
        for _, product in self._batch_products([vector]):
            total += product
        return total / self._objective.count

    def quadratic_forms(self, vectors: Sequence[Tensor]) -> list[float]:
        """vᵀ·H·v for several vectors, which share each batch's forward and backward pass."""
        totals = vectors[0].new_zeros(len(vectors), dtype=torch.float64)
        for which, product in self._batch_products(vectors):
            totals[which] += (product * vectors[which]).sum(dtype=torch.float64)
        return (totals / self._objective.count).tolist()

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
    theta, hessian = objective.theta, Hessian(objective)
    together = min(max(2**26 // len(theta), 1), 10)  # probes that fit in about half a gigabyte

    def forms() -> Iterator[float]:
        for done in objective.progress.range(draws):
            if done % together == 0:
                probes = [_signs(theta, generator) for _ in range(min(together, draws - done))]
                values = hessian.quadratic_forms(probes)
            yield values[done % together]

    with objective.twice_differentiable(), fast_layers(objective.model):
        return hutchinson(forms(), tolerance)


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    bits = torch.randint(2, like.shape, generator=generator, dtype=torch.int8, device="cpu")
    return (2 * bits - 1).to(like)
