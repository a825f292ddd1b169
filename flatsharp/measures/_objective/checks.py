"""The errors that measures raise, and the checks that most of them share."""

from torch import Tensor


class NonFiniteError(ValueError):
    """An output, a loss or a measure is NaN or infinite."""


class NotApplicableError(ValueError):
    """A measure is not defined for this model, data or loss."""


def require_finite(values: Tensor, what: str = "the model's outputs") -> None:
    """Refuse NaN and infinity."""
    if not values.isfinite().all():
        raise NonFiniteError(
            f"{what} are not finite (NaN or infinity): look for non-finite values in the data "
            "and the weights; training may have diverged"
        )


def is_close(found: Tensor, expected: Tensor) -> bool:
    """Whether two results of a network differ by no more than its rounding."""
    if found.shape != expected.shape:
        return False
    return bool((found - expected).abs().max() <= 1e-4 * expected.abs().max())
