"""A loss function of the user's own, of which nothing is assumed that has not been checked."""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from flatsharp.measures._objective.checks import NotApplicableError
from flatsharp.measures._objective.derivatives import gradients, leaves, matches_differences
from flatsharp.measures._objective.losses import Loss, LossFunction
from flatsharp.measures._objective.precision import Widened, operation_name
from flatsharp.measures._objective.randomness import global_generators, seeded_globals

_REMEDIES = (
    "For class weights or ignored labels, pass torch's loss module itself, such as "
    "nn.CrossEntropyLoss(weight, ignore_index=...). For any loss, pass all the data as one batch. "
    "For the mean of a loss that is defined on each batch, such as a contrastive one, return "
    "loss.expand(len(outputs))"
)


class _Redirect(TorchFunctionMode):
    """Hands every operation the working copy of a parameter in place of the user's own."""

    def __init__(self, copies: dict[int, Tensor]) -> None:
        self._copies, self._working = copies, set(map(id, copies.values()))
        self.detached = False  # whether a weight was read behind autograd's back

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        args, kwargs = tree_map(lambda x: self._copies.get(id(x), x), (args, kwargs or {}))
        if args and id(args[0]) in self._working:
            self.detached |= operation_name(func) in ("data", "detach")
        return func(*args, **kwargs)


class FunctionLoss(Loss):
    """It gives one loss for each example, or the batch's mean. It may hold the model's weights."""

    opaque = True

    def __init__(
        self, function: LossFunction, model: nn.Module, trainable: list[tuple[Tensor, Tensor]]
    ) -> None:
        self._copies = {id(original): working for original, working in trainable}
        if isinstance(function, nn.Module):  # a copy, which shares what it holds of the model
            shared = chain(model.modules(), model.parameters(), (pair[0] for pair in trainable))
            function = copy.deepcopy(function, {id(part): part for part in shared})
        self._function, self._redirect = function, _Redirect(self._copies)
        self._first: tuple[Tensor, Tensor] | None = None
        self._previous: tuple[Tensor, Tensor] | None = None
        self._checked: set[int] = set()
        self._penalised = self._scalar = False

    def prepare(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return targets.double() if targets.is_floating_point() else targets

    def each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        with Widened(torch.float64), self._redirect:
            losses = self._function(outputs.clone(), targets.clone())
        count = len(outputs)
        if not isinstance(losses, Tensor) or losses.shape not in ((), (count,), (count, 1)):
            found = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise ValueError(
                "the loss function must give a tensor with the batch's loss, or with one loss for "
                f"each example, not {found}: reduce it to one number as in training"
            )
        self._scalar |= losses.ndim == 0
        return losses.reshape(-1).expand(count).double()

    def check(self, outputs: Tensor, targets: Tensor) -> None:
        if self._first is None:
            self._first = outputs, targets
        with torch.enable_grad():
            held = leaves([losses := self.each(outputs, targets)])
        if held & set(self._copies):
            raise ValueError(
                "the loss function reaches a parameter through a stored view or result: read the "
                "parameter itself inside the function"
            )
        self._penalised |= bool(held & set(map(id, self._copies.values())))
        previous, self._previous = self._previous, (outputs, targets)
        if previous is not None and self._scalar:
            self._require_mean(previous, float(losses.detach().sum()))

    @torch.no_grad()
    def _require_mean(self, previous: tuple[Tensor, Tensor], total: float) -> None:
        """Two batches together must give what they give apart."""
        assert self._previous is not None
        apart, together = total + float(self.each(*previous).sum()), math.nan
        with suppress(RuntimeError, ValueError, IndexError):  # they may not fit together
            joined = map(torch.cat, zip(previous, self._previous, strict=True))
            together = float(self.each(*joined).sum())
        if not math.isclose(apart, together, rel_tol=1e-6, abs_tol=1e-12):
            raise ValueError(
                "the loss function gives one number for a batch, which is not a mean over its "
                f"examples, or the batches differ in shape, so they cannot be combined. {_REMEDIES}"
            )

    def require_derivatives(self, order: int) -> None:
        if order in self._checked or self._first is None:
            return
        outputs, targets = self._first[0].clone(), self._first[1]

        def scalar() -> Tensor:
            with seeded_globals(0, global_generators([outputs.device])):
                return self.each(outputs, targets).mean()

        with suppress(RuntimeError):  # a moved output may have left the function's domain
            if self._redirect.detached or not matches_differences(scalar, [outputs], order):
                raise NotApplicableError(
                    "the loss function's backward pass is not its derivative: take any .detach(), "
                    ".data, no_grad or custom backward out of it"
                )
        self._checked.add(order)

    def apart(self, outputs: Tensor, targets: Tensor, *, of_outputs: bool = True) -> Tensor:
        if self._penalised and of_outputs:
            raise NotApplicableError(
                "it needs a loss of the outputs alone, and the loss function holds the model's "
                "weights: leave the penalty out for this measure"
            )
        self.require_derivatives(1)
        with torch.enable_grad():
            free = outputs.detach().requires_grad_()
            whole = self.each(free, targets)
            if not whole.requires_grad:
                raise NotApplicableError("the loss function has no gradient in the outputs")
            # If each loss depends on its own row alone, weighting the losses weights the slopes.
            weights = torch.linspace(1, 2, len(free)).to(free)
            slopes = gradients([whole.sum()], [free], keep=True)[0].reshape(len(free), -1)
            try:
                found = gradients([self._by_row(free, targets) @ weights], [free])[0]
            except (RuntimeError, ValueError, IndexError):
                found = None
        if found is None or (
            (found.reshape(slopes.shape) / weights[:, None] - slopes).norm() > 1e-6 * slopes.norm()
        ):
            raise NotApplicableError(
                "it needs each example's own loss, and the loss function ties the examples of a "
                "batch together; for class weights or ignored labels, pass torch's loss module"
            )
        return self._by_row(outputs, targets)

    def _by_row(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if not self._scalar:
            return self.each(outputs, targets)
        return torch.cat([*map(self.each, outputs.split(1), targets.split(1))])
