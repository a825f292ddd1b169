"""The loss on a random plane through the weights."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor, nn

from flatsharp import register
from flatsharp.errors import positive_number, whole_number
from flatsharp.measures._objective.objective import Objective, objective_of
from flatsharp.measures._objective.randomness import normal_like, stream
from flatsharp.measures.results import Result, Run
from flatsharp.register import Positive


def loss_landscape(
    model: nn.Module, data: Any, points: int = 51, extent: float = 1.0, seed: int = 0
) -> np.ndarray:
    """Cross-entropy along two random filter-normalised directions (Li et al., 2018).

    Entry [i, j] is L(θ + a_i·u + a_j·v), for `points` values of a from −extent to extent. Each
    filter of u and v has the norm of the same filter of θ. One-dimensional parameters and
    batch-norm statistics do not move. Where the model overflows, the entry is infinite.

    >>> data = torch.eye(2), torch.tensor([0, 1])
    >>> loss_landscape(nn.Linear(2, 2), data, points=3).shape
    (3, 3)
    """
    points, extent = whole_number("points", points, 2), positive_number("extent", extent)
    with _plane(model, data, points, extent, seed) as loss_at:
        losses = [math.inf if loss is None else loss for loss in map(loss_at, range(points**2))]
    return np.reshape(losses, (points, points))


@register.measure(
    "landscape", takes="run", unit=None, needs="classes", cost=lambda points, **_: points**2
)
def _of_run(
    run: Run,
    points: Annotated[int, partial(whole_number, least=3, most=1001)] = 51,
    extent: Positive = 1.0,
) -> Result:
    with _plane(run.model, run.batches, points, extent, run.seed) as loss_at:
        losses = run.collect(loss_at, points**2)
    return {"detail": [losses[start : start + points] for start in range(0, points**2, points)]}


@contextmanager
def _plane(
    model: nn.Module, data: Any, points: int, extent: float, seed: int
) -> Iterator[Callable[[int], float | None]]:
    """The loss at each point of the grid, numbered row by row; None where it overflows."""
    axis = [extent * (2 * step / (points - 1) - 1) for step in range(points)]
    with objective_of(model, data, seed=seed) as objective:
        centre, generator = objective.base_loss, stream(seed, "loss_landscape")
        first, second = _direction(objective, generator), _direction(objective, generator)

        def loss_at(index: int) -> float | None:
            a, b = axis[index // points], axis[index % points]
            if not (a or b):
                return centre
            with objective.displaced(a * first + b * second):
                loss = objective.mean_loss()
            return loss if math.isfinite(loss) else None

        yield loss_at


def _direction(objective: Objective, generator: torch.Generator) -> Tensor:
    parts = []
    for weight in objective.weights:
        if weight.ndim < 2:
            parts.append(torch.zeros_like(weight))
            continue
        filters = weight.flatten(1).double()
        noise = normal_like(filters, generator)
        unit = nn.functional.normalize(noise, dim=1)
        parts.append((unit * filters.norm(dim=1, keepdim=True)).to(weight))
    return objective.flatten(parts)
