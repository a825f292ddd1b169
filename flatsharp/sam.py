"""Sharpness-aware minimisation, as a wrapper around any first-order optimiser."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer


class SAM(Optimizer):
    """Sharpness-aware minimisation (Foret et al., 2021).

    A step takes the gradient g at θ, takes it again at θ + ρ·g/‖g‖ (one norm over all
    parameters), returns to θ exactly, and lets `base` step with the second gradient. Weight decay
    and momentum are left to `base`, whose parameter groups and state this optimiser shares.

    Args:
        base: The optimiser that makes the update.
        rho: The radius ρ. It is kept in each parameter group, where it can be changed.
        model: If given, only the first pass updates its batch-norm statistics. Otherwise both do.

    >>> w = torch.nn.Parameter(torch.tensor([3.0, 4.0]))
    >>> optimizer = SAM(torch.optim.SGD([w], lr=0.1), rho=0.5)
    >>> def closure():
    ...     loss = w.square().sum() / 2
    ...     loss.backward()
    ...     return loss
    >>> optimizer.step(closure).item()
    12.5
    >>> w.detach()
    tensor([2.6700, 3.5600])
    """

    def __init__(self, base: Optimizer, rho: float = 0.05, model: nn.Module | None = None) -> None:
        if not isinstance(base, Optimizer):
            raise TypeError(
                f"SAM wraps an optimiser that is already built, not {base!r}: "
                "write SAM(torch.optim.SGD(model.parameters(), lr=0.1))"
            )
        if isinstance(base, LBFGS | SAM):
            raise TypeError(
                f"SAM cannot wrap {type(base).__name__}, which evaluates the loss itself: "
                "use an optimiser such as SGD or Adam"
            )
        if isinstance(rho, bool) or not isinstance(rho, Real):
            raise TypeError(f"rho must be a number such as 0.05, not {rho!r}")
        if not 0 <= rho < math.inf:
            raise ValueError(f"rho must be finite and at least 0, not {rho}")
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module or None, not {type(model).__name__}")
        self.base: Optimizer = base
        self.model: nn.Module | None = model
        # Optimizer.__init__ would build groups and state of its own. Its unpickling path sets up
        # only the hooks, which is all that a wrapper needs.
        super().__setstate__({"defaults": {**base.defaults, "rho": float(rho)}})
        for group in self.param_groups:
            group["rho"] = float(rho)

    # Looked up each time, because loading a state dict gives `base` new groups and state.
    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.base.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.base.param_groups = groups

    @property
    def state(self) -> Any:
        return self.base.state

    @state.setter
    def state(self, state: Any) -> None:
        self.base.state = state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group to the base optimiser. It may have a `rho` of its own."""
        self.base.add_param_group({"rho": self.defaults["rho"], **param_group})

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "base": self.base, "model": self.model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "base" in state:
            super().__setstate__(state)
        else:  # from `load_state_dict`: the groups and the state, which belong to `base`
            self.base.__setstate__(state)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return what `closure` returned at the unperturbed weights.

        `closure` computes the loss on one batch and calls `backward`. It is called twice, each
        time with the gradients cleared.
        """
        if not callable(closure):
            raise TypeError(
                "SAM.step needs a closure that computes the loss, calls loss.backward() and "
                "returns the loss: write optimizer.step(closure)"
            )
        loss = self._evaluate(closure)
        weights, ascent = self._ascent()
        with _restoring(weights + self._running_statistics()):
            torch._foreach_add_(weights, ascent)
            del ascent
            self._evaluate(closure)
        self.base.step()
        return loss

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        self.base.zero_grad(set_to_none=True)
        with torch.enable_grad():
            return closure()

    def _ascent(self) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters that have a gradient, and ρ·g/‖g‖ for each."""
        parts: dict[tuple[float, torch.device], list[Tensor]] = {}
        for group in self.param_groups:
            rho = group.get("rho", self.defaults["rho"])  # a plain optimiser's checkpoint has none
            for weight in group["params"]:
                if weight.grad is not None:
                    parts.setdefault((rho, weight.device), []).append(weight)
        if not parts:
            raise ValueError(
                "the closure left no gradient on the optimiser's parameters: "
                "it must call loss.backward()"
            )
        gradients = [[_full_gradient(weight) for weight in part] for part in parts.values()]
        _, home = next(iter(parts))
        norms = [torch.stack(torch._foreach_norm(part)).to(home) for part in gradients]
        norm = torch.linalg.vector_norm(torch.cat(norms))
        ascent: list[Tensor] = []
        for (rho, device), part in zip(parts, gradients, strict=True):
            scale = torch.where(norm > 0, rho / norm, 0.0)
            ascent += torch._foreach_mul(part, scale.to(device))
        return [weight for part in parts.values() for weight in part], ascent

    def _running_statistics(self) -> list[Tensor]:
        if self.model is None:
            return []
        return [
            buffer
            for module in self.model.modules()
            if module.training and getattr(module, "track_running_stats", False)
            for buffer in module.buffers(recurse=False)
        ]


def _full_gradient(weight: Tensor) -> Tensor:
    """The gradient, dense and in float32 at least: ρ/‖g‖ easily overflows float16."""
    assert weight.grad is not None
    gradient = weight.grad.to_dense() if weight.grad.is_sparse else weight.grad
    return gradient.float() if gradient.element_size() < 4 else gradient


@contextmanager
def _restoring(tensors: list[Tensor]) -> Iterator[None]:
    """Put back the tensors' values on exit. Subtracting the step would leave rounding behind."""
    by_kind: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:  # a foreach operation is one kernel only on tensors of one kind
        by_kind.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    saved = [(part, [torch.empty_like(tensor) for tensor in part]) for part in by_kind.values()]
    for part, copies in saved:
        torch._foreach_copy_(copies, part)
    try:
        yield
    finally:
        for part, copies in saved:
            torch._foreach_copy_(part, copies)
