"""Time the Hessian's measures beside PyHessian and curvlinops.

PyHessian is given its fastest form, one batch whose graph it keeps, except in the row of a single
product. That row shows the cost on data too large for any side to keep its graphs.
"""

import copy
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import pyhessian
import torch
from curvlinops import HessianLinearOperator
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor, nn

from benchmarks.networks import BATCH, NARROW, NETWORKS, Batches, take
from benchmarks.timing import Row, at_least, timed
from flatsharp import Measurement, hessian

TOP, TRACE = "hessian_top_eigenvalue", "hessian_trace"
STEPS = 50  # of the density's one draw: our default, and half of PyHessian's


def rows() -> Iterator[Row]:
    pair = torch.ones(1, 1), torch.tensor([0])
    curvlinops(nn.Linear(1, 2), [pair]).matvec(np.ones(4, np.float32))  # lazy imports
    for network in NETWORKS:
        model, data = network.fitted()
        five, answers = eigenpairs(model, data)
        yield top_eigenvalue(model, data, answers[0]).on(network.name)
        yield five.on(network.name)
        yield density(model, data).on(network.name)
        yield product(model, network.batches(1)).on(network.name)
        if network is NARROW:
            yield trace(model, data).on(network.name)


def theirs(model: nn.Module, **data: Any) -> Any:
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "Using backward.. with create_graph")
    return pyhessian.hessian(copy.deepcopy(model), nn.CrossEntropyLoss(), cuda=False, **data)


def curvlinops(model: nn.Module, data: Batches) -> LinearOperator:
    weights, loss = list(model.parameters()), nn.CrossEntropyLoss()
    operator = HessianLinearOperator(model, loss, weights, data, check_deterministic=False)
    return operator.to_scipy(np.dtype("float32"))


def top_eigenvalue(model: nn.Module, data: Batches, answer: float) -> Row:
    """PyHessian's stopping rule, a change under 0.1%, is made to wait for the right answer."""
    found, estimates = [], [math.nan]

    def right(value: float, other: float = answer) -> bool:
        return math.isclose(value, other, rel_tol=1e-3)

    def watched(gradients: Any, weights: Any, vector: list[Tensor]) -> Any:
        result = pyhessian.hessian_vector_product(gradients, weights, vector)
        estimates.append(float(pyhessian.group_product(result, vector)))
        if right(estimates[-1]) and right(*estimates[-2:]):
            raise StopIteration
        return result

    def by_power() -> None:
        module = sys.modules["pyhessian.hessian"]
        with patch.object(module, "hessian_vector_product", watched), suppress(StopIteration):
            theirs(model, data=data[0]).eigenvalues(maxIter=60, tol=0)

    def by_arpack() -> None:  # SciPy's default, 20 vectors, takes at least 21 products
        operator = curvlinops(model, data)
        start = np.random.default_rng(0).standard_normal(operator.shape[0], dtype=np.float32)
        found.append(eigsh(operator, 1, which="LA", tol=1e-3, ncv=8, v0=start)[0][0])

    power, ours, arpack = timed(
        by_power, lambda: found.append(take(model, data, TOP).value), by_arpack
    )
    baseline = "the faster of PyHessian and curvlinops with `eigsh`"
    agree = all(map(right, found))
    row = at_least(f"`{TOP}` to 0.1%", baseline, 1.5, ours, min(power, arpack), agree)
    unfinished = "" if right(estimates[-1]) else " and not there yet"
    by_products = f"{power:.3g} s for {len(estimates) - 1} products{unfinished}"
    return row.noting(f"PyHessian {by_products}, curvlinops {arpack:.3g} s")


def eigenpairs(model: nn.Module, data: Batches) -> tuple[Row, np.ndarray]:
    """Each side stops by its own default rule."""
    found = []
    seconds = timed(
        lambda: found.append(hessian(model, data, progress=False).eigenpairs(5)[0]),
        lambda: found.append(theirs(model, data=data[0]).eigenvalues(top_n=5)[0]),
    )
    error = abs(np.sort(found[1])[::-1] / found[0] - 1).max()
    row = at_least("five eigenpairs", "PyHessian", 1.5, *seconds)
    return row.noting(f"its values differ by up to {error:.1%}"), found[0]


def density(model: nn.Module, data: Batches) -> Row:
    found = []

    def eig(matrix: Tensor, eigenvectors: bool) -> tuple[Tensor, Tensor]:  # gone from torch 2
        values, vectors = torch.linalg.eigh(matrix)
        return values[:, None], vectors

    with patch.object(torch, "eig", eig):
        seconds = timed(
            lambda: found.append(hessian(model, data, progress=False).density(1, STEPS)[0]),
            lambda: found.append(theirs(model, data=data[0]).density(STEPS, 1)[0][0]),
        )
    agree = math.isclose(*map(max, found), rel_tol=0.01)
    return at_least(f"the density, {STEPS} steps", "PyHessian", 1.5, *seconds, agree)


def product(model: nn.Module, data: Batches) -> Row:
    weights = list(model.parameters())
    parts, found = [torch.randn_like(weight) for weight in weights], []
    vector = nn.utils.parameters_to_vector(parts).numpy()
    ours, other = hessian(model, data).operator, theirs(model, dataloader=data)
    with patch("flatsharp.measures.hessian.HELD_BYTES", 0):
        seconds = timed(
            lambda: found.append(ours @ vector),
            lambda: found.append(other.dataloader_hv_product(parts)[1]),
        )
    expected = torch.cat([part.reshape(-1) for part in found[1]]).numpy()
    agree = bool(np.linalg.norm(found[0] - expected) < 0.01 * np.linalg.norm(expected))
    row = at_least(f"one product on {BATCH} images, no graph kept", "PyHessian", 1, *seconds, agree)
    return replace(row, target="none", met=None)


def trace(model: nn.Module, data: Batches, draws: int = 10) -> Row:
    """Both average vᵀHv over random signs, so equal draws have equal standard error."""
    found = []
    seconds = timed(
        lambda: found.append(take(model, data, TRACE, draws=draws)),
        lambda: found.append(
            Measurement.mean_of(theirs(model, data=data[0]).trace(maxIter=draws, tol=-math.inf))
        ),
    )
    error = math.hypot(*(estimate.stderr or 0 for estimate in found))
    agree = abs(found[0].value - found[1].value) < 4 * error
    return at_least(f"`{TRACE}` at equal standard error", "PyHessian", 1.0, *seconds, agree)
