"""Every measure by name, with its version and its options."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from flatsharp.errors import unknown
from flatsharp.measures import complexity, fisher_rao, hessian, norms, perturbation
from flatsharp.measures.checks import positive_number, whole_number
from flatsharp.measures.results import Measurement


@dataclass(frozen=True)
class Definition:
    """How a measure is computed.

    Attributes:
        version: Raised whenever the measure's value changes, so that stored values are redone.
        compute: Takes an `Objective`, a generator if the measure is `random`, and the options.
            None for the measures of the shared forward pass.
        defaults: The options, with their default values.
        random: Whether the value depends on the seed.
    """

    version: int
    compute: Callable[..., Measurement] | None = None
    defaults: dict[str, Any] = field(default_factory=dict)
    random: bool = False


MEASURES = {
    "loss": Definition(1),
    "fisher_rao": Definition(1),
    "fisher_rao_exact": Definition(1, fisher_rao.fisher_rao_exact),
    "relative_flatness": Definition(1),
    "sam_sharpness": Definition(
        1, perturbation.sam_sharpness, {"rho": 0.005, "draws": 100}, random=True
    ),
    "sam_sharpness_linear": Definition(1, norms.sam_sharpness_linear),
    "gradient_norm": Definition(1, norms.gradient_norm),
    "weight_norm": Definition(1, norms.weight_norm),
    "hessian_top_eigenvalue": Definition(
        2, hessian.hessian_top_eigenvalue, {"tolerance": 1e-3, "max_iterations": 100}, random=True
    ),
    "hessian_trace": Definition(
        2, hessian.hessian_trace, {"draws": 100, "tolerance": None}, random=True
    ),
    "adaptive_sharpness": Definition(
        1, perturbation.adaptive_sharpness, {"rho": 0.05, "draws": 100}, random=True
    ),
    "adaptive_sharpness_worst": Definition(
        1, perturbation.adaptive_sharpness_worst, {"rho": 0.002, "steps": 20}, random=True
    ),
    "input_jacobian_norm": Definition(1, complexity.input_jacobian_norm),
    "boundary_crossings": Definition(
        1, complexity.boundary_crossings, {"pairs": 256, "points": 64}, random=True
    ),
}
ONE_PASS = [name for name, definition in MEASURES.items() if definition.compute is None]
DEFAULT_MEASURES = ("loss", "fisher_rao", "relative_flatness", "sam_sharpness")
_LEAST = {"draws": 2, "pairs": 2, "points": 2, "steps": 1, "max_iterations": 1}  # the counts


def definition_of(name: str) -> Definition:
    """The measure of that name."""
    if not isinstance(name, str) or name not in MEASURES:
        raise ValueError(unknown("measure", name, MEASURES))
    return MEASURES[name]


def settings_for(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """A measure's defaults, overridden by the checked options that were given."""
    defaults = definition_of(name).defaults
    if not isinstance(given, Mapping):
        raise TypeError(f"the options of {name} must be a dict like {defaults}, not {given!r}")
    if given and not defaults:
        raise ValueError(f"{name} has no options: remove {list(given)}")
    settings = dict(defaults)
    for option, value in given.items():
        if option not in defaults:
            raise ValueError(unknown(f"{name} option", option, defaults))
        if option in _LEAST:
            settings[option] = whole_number(f"{name}'s {option}", value, _LEAST[option])
        elif value is not None or defaults[option] is not None:
            settings[option] = positive_number(f"{name}'s {option}", value)
    return settings
