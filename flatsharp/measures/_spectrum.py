"""The top eigenvalue and the trace of a symmetric operator, from its products alone."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from scipy.linalg import eigh_tridiagonal
from torch import Tensor

from flatsharp.measures._objective.checks import NonFiniteError, NotApplicableError
from flatsharp.measures.results import Measurement

LEAST_STEPS = 5  # before these, a narrow bulk of eigenvalues can pass for the top one
ASYMMETRY = 0.01  # relative to the operator's norm; far above rounding
ROUND = 10  # draws between two looks at the trace's standard error


def lanczos_top(
    times: Callable[[Tensor], Tensor], start: Tensor, tolerance: float, steps: Iterable[int]
) -> Measurement:
    """The algebraically largest eigenvalue, by Lanczos iteration (1950).

    It has converged when the top Ritz pair's residual, which bounds the distance to an eigenvalue,
    is within `tolerance` of the value or down to the rounding of `start`'s type. Three vectors are
    kept: losing orthogonality repeats eigenvalues but does not move the extreme ones (Paige, 1980).

    >>> matrix = torch.diag(torch.tensor([2.0, -5.0])).double()
    >>> round(lanczos_top(matrix.mv, torch.ones(2), 1e-3, range(10)).value, 6)
    2.0
    """
    rounding = 4 * torch.finfo(start.dtype).eps
    vector = start.double() / start.double().norm()
    previous, beta, top, size = torch.zeros_like(vector), 0.0, math.nan, 0.0
    alphas: list[float] = []
    betas: list[float] = []
    for _ in steps:
        product = times(vector)
        # For a symmetric operator, previousᵀ·A·vector = vectorᵀ·A·previous = beta.
        size = max(size, float(product.norm()))
        if abs(float(previous @ product) - beta) > ASYMMETRY * size and beta > ASYMMETRY * size:
            raise NotApplicableError(
                "the Hessian's products are not symmetric: the model draws random numbers of its "
                "own, or one of its operations has a wrong second derivative"
            )
        remainder = product - beta * previous
        alphas.append(_finite(float(remainder @ vector)))
        remainder -= alphas[-1] * vector
        beta = float(remainder.norm())
        values, vectors = eigh_tridiagonal(alphas, betas)
        top, residual = float(values[-1]), beta * abs(vectors[-1, -1])
        floor = rounding * abs(values).max()
        settled = len(alphas) >= LEAST_STEPS and residual <= max(tolerance * abs(top), floor)
        if settled or beta <= floor:
            return Measurement(top, converged=True)
        betas.append(beta)
        previous, vector = vector, remainder / beta
    return Measurement(top, converged=False)


def hutchinson(forms: Iterable[float], tolerance: float | None) -> Measurement:
    """The trace, as the mean of vᵀAv over vectors v of random signs (Hutchinson, 1990).

    Given a tolerance, it stops once the standard error is at most that share of the estimate.
    """
    values: list[float] = []

    def estimate() -> Measurement:
        mean = Measurement.mean_of(values)
        if tolerance is None or mean.stderr is None:
            return mean
        return replace(mean, converged=mean.stderr <= tolerance * abs(mean.value))

    for form in forms:
        values.append(_finite(form))
        if tolerance is not None and len(values) % ROUND == 0 and estimate().converged:
            break
    return estimate()


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise NonFiniteError(
            "the second derivatives are not finite: look for a root, norm or power taken at zero"
        )
    return value
