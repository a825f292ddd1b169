"""`measure`, the one entry to every sharpness and complexity measure."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from torch import Tensor, nn

from flatsharp import register
from flatsharp.errors import one_of
from flatsharp.measures import (  # noqa: F401
    complexity,
    fisher_rao,
    hessian,
    norms,
    perturbation,
    relative_flatness,
    uncertainty,
)
from flatsharp.measures._objective.borrowing import Globs, unwrapped
from flatsharp.measures._objective.checks import NonFiniteError, NotApplicableError
from flatsharp.measures._objective.losses import LossFunction
from flatsharp.measures._objective.objective import Objective, objective_of
from flatsharp.measures._objective.output_layer import named_layer
from flatsharp.measures._objective.randomness import stream
from flatsharp.measures.loss import one_pass
from flatsharp.measures.results import Measurement, Report
from flatsharp.register import Part

MEASURES = {
    k: part for k, part in register.measure.parts.items() if part.takes != "run" and not part.file
}
ONE_PASS = [name for name, part in MEASURES.items() if part.takes == "pass"]
DEFAULT_MEASURES = ("loss", "fisher_rao", "relative_flatness", "sam_sharpness")


def measure(
    model: nn.Module,
    data: Any,
    measures: str | Iterable[str] | None = None,
    *,
    loss: str | LossFunction = "cross_entropy",
    parameters: Globs = None,
    batch_norm: str = "running",
    seed: int = 0,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    output_layer: str | nn.Module | None = None,
    progress: bool | None = None,
) -> Report:
    """Measure a model's sharpness and complexity on `data`, in eval mode and full precision.

    The model, its mode, gradients and hooks, and the global random state are left as they were.

    Args:
        model: Any module.
        data: A DataLoader, any iterable of `(inputs, targets)` batches or of dicts with `labels`,
            or one such batch. It is read once and held in memory.
        measures: Names from `flatsharp.measures.MEASURES`, or registered ones. The default is
            `loss`, `fisher_rao`, `relative_flatness` and `sam_sharpness`, where they apply.
        loss: `"cross_entropy"`, `"mse"`, one of torch's loss modules, `"model"` for the model's
            own `output.loss`, or a function of float64 outputs and the targets. L is what it would
            give for all the data as one batch.
        parameters: θ, as a glob over names or several. By default, those that require gradients.
        batch_norm: `"running"` statistics, or each `"batch"`'s own, as in training.
        seed: Decides every random draw. Each measure has a stream of its own.
        options: Settings by measure, such as `{"sam_sharpness": {"rho": 0.05, "draws": 20}}`.
        output_layer: The Linear layer for `relative_flatness`, or its name, if it cannot be found.
        progress: Whether to show a bar. By default one appears after a few seconds.

    Raises:
        NotApplicableError: A measure that was asked for by name does not apply.
        NonFiniteError: An output or a measure is NaN or infinite. Both are kinds of ValueError.

    >>> import torch
    >>> model = torch.nn.Linear(2, 1, bias=False)
    >>> data = torch.tensor([[1.0, 0.0], [0.0, 2.0]]), torch.zeros(2)
    >>> measure(model, data, ["hessian_top_eigenvalue", "hessian_trace"], loss="mse")
    measure                 value  stderr
    hessian_top_eigenvalue      4          converged
    hessian_trace               5       0
    """
    names = _names(measures)
    if options is not None and not isinstance(options, Mapping):
        raise TypeError("options must be a dict by measure, like {'sam_sharpness': {'draws': 20}}")
    settings = {name: _part(name).settings(given) for name, given in (options or {}).items()}
    unwrapped(model)  # refuses what is no module
    layer = None if output_layer is None else named_layer(model, output_layer)
    found: dict[str, Measurement] = {}
    skipped: dict[str, str] = {}

    with objective_of(model, data, loss, seed, progress, parameters, batch_norm) as objective:
        shared = {name: settings.get(name, {}) for name in names if name in ONE_PASS}
        objective.label = ", ".join(shared)
        first = one_pass(objective, shared, layer) if shared else Report({})
        for name in sorted(names, key=lambda name: name not in shared):  # cheap refusals first
            try:
                if name in first.skipped:
                    raise NotApplicableError(first.skipped[name])
                if name in shared:
                    found[name] = first[name]
                else:
                    found[name] = _compute(objective, _part(name), seed, settings.get(name, {}))
            except NotApplicableError as error:
                if measures is not None:
                    raise NotApplicableError(f"{name} does not apply: {error}") from error.__cause__
                skipped[name] = str(error)
            else:
                if not math.isfinite(found[name].value):
                    raise NonFiniteError(
                        f"{name} is not finite ({found[name].value}): look for non-finite values "
                        "in the weights, the targets, the loss and its gradient"
                    )
    return Report({name: found[name] for name in names if name in found}, skipped, first.notes)


def _names(measures: str | Iterable[str] | None) -> list[str]:
    if measures is None:
        return list(DEFAULT_MEASURES)
    if not isinstance(measures, Iterable):
        raise TypeError(f"measures must be a list of names, not {measures!r}")
    names = [measures] if isinstance(measures, str) else list(measures)
    if not names:
        raise ValueError("measures is empty: name at least one, or leave it out for the defaults")
    for name in names:
        _part(name)
    return list(dict.fromkeys(names))


def _part(name: str) -> Part:
    parts = {k: part for k, part in register.measure.parts.items() if part.takes != "run"}
    return parts[one_of("measure", name, parts)]


def _compute(objective: Objective, part: Part, seed: int, options: dict[str, Any]) -> Measurement:
    objective.label = part.name
    if part.takes == "objective":
        return part(objective, *[stream(seed, part.name)] * part.random, **options)
    # A user's function gets a model and batches of its own, and may change or differentiate them.
    with objective.lent(stream(seed, part.name).initial_seed()) as (model, batches):
        found = part(model, batches, **options)
    if not isinstance(found, Real) and not (isinstance(found, Tensor) and found.numel() == 1):
        raise part.error(f"returned {found!r:.60}, not one number or a Measurement")
    if isinstance(found, Measurement):
        return found
    return Measurement(float(found.detach() if isinstance(found, Tensor) else found))
