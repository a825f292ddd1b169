"""The errors that measures raise, and the checks that several of them share."""

import math
from numbers import Integral, Real
from typing import Any

from torch import Tensor


class NonFiniteError(ValueError):
    """An output, a loss or a measure is NaN or infinite."""


class NotApplicableError(ValueError):
    """A measure is not defined for this model, data or loss."""


def whole_number(name: str, value: Any, least: int) -> int:
    """`value` as an int, if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def positive_number(name: str, value: Any, *, or_zero: bool = False) -> float:
    """`value` as a float, if it is finite and positive."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not (0 < number < math.inf or (or_zero and number == 0)):
        bound = "at least" if or_zero else "above"
        raise ValueError(f"{name} must be finite and {bound} 0, not {value}")
    return number


def require_finite(values: Tensor, what: str = "the model's outputs") -> None:
    """Refuse NaN and infinity."""
    if not values.isfinite().all():
        raise NonFiniteError(
            f"{what} are not finite (NaN or infinity): look for non-finite values in the data "
            "and the weights; training may have diverged"
        )
