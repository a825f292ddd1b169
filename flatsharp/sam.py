"""Sharpness-aware minimisation, as a wrapper around any first-order optimiser."""

import math
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import LBFGS, Optimizer

_RECIPES = "Under Lightning or Hugging Face's Trainer, use the recipe in flatsharp's docs/sam.md."
_SCALER = (
    "With a GradScaler, write optimizer.step(closure, scaler=scaler) in place of "
    "scaler.step(optimizer), and scaler.scale(loss).backward() in the closure."
)


class SAM(Optimizer):
    """Sharpness-aware minimisation (Foret et al., 2021), and its adaptive form (Kwon et al., 2021).

    A step takes the gradient g at θ, takes it again at θ + ρ·g/‖g‖ (one norm over all
    parameters), returns to θ exactly, and lets `base` step with the second gradient. Weight decay
    and momentum are left to `base`, whose parameter groups and state this optimiser shares.
    If either gradient is not finite, no step is taken.

    Args:
        base: The optimiser that makes the update.
        rho: The radius ρ, for each parameter group that has none. A group keeps it under "rho",
            or under "sam_rho" where `base` has a `rho` of its own, as Adadelta does.
        model: If given, only the first pass updates its batch-norm statistics. Otherwise both do.
        adaptive: ASAM, which perturbs by ρ·T²g/‖Tg‖, with T = |θ| + η elementwise.
        eta: ASAM's η.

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

    def __init__(
        self,
        base: Optimizer,
        rho: float = 0.05,
        model: nn.Module | None = None,
        adaptive: bool = False,
        eta: float = 0.01,
    ) -> None:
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
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module or None, not {type(model).__name__}")
        if not isinstance(adaptive, bool):
            raise TypeError(f"adaptive must be True or False, not {adaptive!r}")
        self.base: Optimizer = base
        self.model: nn.Module | None = model
        self.adaptive: bool = adaptive
        self.eta: float = _size("eta", eta)
        self._progress = _Progress()
        # Optimizer.__init__ would build groups and state of its own. Its unpickling path sets up
        # only the hooks, which is all that a wrapper needs.
        super().__setstate__({"defaults": {**base.defaults, "rho": _size("rho", rho)}})
        for index, group in enumerate(self.param_groups):
            if (key := self._radius_key(group)) in group:
                _size(f"{key} of parameter group {index}", group[key])
        for group in self.param_groups:
            self._give_radius(group)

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

    @property
    def skipped_steps(self) -> int:
        """How many steps a non-finite gradient has cost, since this object was made."""
        return self._progress.skipped

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group to the base optimiser. It may have a radius of its own."""
        self.base.add_param_group(dict(param_group))
        self._give_radius(self.param_groups[-1])

    def _radius_key(self, group: dict[str, Any]) -> str:
        return "sam_rho" if "sam_rho" in group or "rho" in self.base.defaults else "rho"

    def _give_radius(self, group: dict[str, Any]) -> None:
        """A radius that an earlier wrapper filled in is not the group's own, and gives way."""
        key = self._radius_key(group)
        if group.get(key) == group.get("sam_default") or key not in group:
            group[key] = group["sam_default"] = self.defaults["rho"]

    def __getstate__(self) -> dict[str, Any]:
        names = ("defaults", "base", "model", "adaptive", "eta")
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "base" in state:
            super().__setstate__(
                {"adaptive": False, "eta": 0.01, "_progress": _Progress(), **state}
            )
            return
        # From `load_state_dict`: the groups and the state, which belong to `base`.
        for old, new in zip(self.param_groups, state["param_groups"], strict=True):
            if self._radius_key(new) not in new:  # a plain optimiser's checkpoint
                new |= {k: old[k] for k in (self._radius_key(old), "sam_default") if k in old}
        self.base.__setstate__(state)

    def step(
        self, closure: Callable[[], Any] | None = None, scaler: GradScaler | None = None
    ) -> Any:
        """Take one step, and return what `closure` returned at the unperturbed weights.

        `closure` computes the loss and calls `backward`, on one batch or several. It is called
        twice, each time with the gradients cleared. With `scaler`, it calls
        `scaler.scale(loss).backward()`, and `scaler.update()` follows the step.
        """
        if not callable(closure):
            self._give_up()
            raise TypeError(
                "SAM.step needs a closure that computes the loss, calls loss.backward() and "
                "returns the loss: write optimizer.step(closure). With first_step(), end the step "
                f"by second_step(). {_SCALER} {_RECIPES}"
            )
        scaler = _enabled(scaler)
        with self._own_gradients():
            if scaler is not None:  # what a refused scaler.step(self) has left there
                scaler._per_optimizer_states.pop(id(self), None)
            loss, finite = self._both_passes(closure, scaler, maybe_scaled=False)
            self._update(finite, scaler)
        return loss

    def backward(self, closure: Callable[[], Any], scaler: GradScaler | None = None) -> Any:
        """`step` without the update, for a framework that unscales, clips and steps `base` itself.

        It leaves SAM's gradient in `.grad`, still scaled. In place of one that is not finite it
        leaves none, or NaN for `scaler` to find, so that the framework's step changes nothing.
        """
        if not callable(closure):
            raise TypeError(
                "SAM.backward needs a closure that computes the loss, calls loss.backward() and "
                "returns the loss: write optimizer.backward(closure)"
            )
        scaler = _enabled(scaler)
        with self._own_gradients():
            loss, finite = self._both_passes(closure, None, maybe_scaled=True)
            if not finite:
                self._spoil_gradients(scaler)
                self._skip(scaler)
        return loss

    def first_step(self, zero_grad: bool = True, scaler: GradScaler | None = None) -> None:
        """Perturb the weights along the gradient that any number of `backward` calls have left.

        The same calls follow, and then `second_step`. With `zero_grad=False`, clear the gradients
        yourself before them.
        """
        self._refuse_unfinished_step()
        self._ascend(_enabled(scaler), maybe_scaled=True)
        if zero_grad:
            self.base.zero_grad(set_to_none=True)

    def second_step(self, zero_grad: bool = False, scaler: GradScaler | None = None) -> None:
        """Return to the weights before `first_step`, and update them. Its `scaler` holds here."""
        first = self._progress.first
        if first is None:
            self._give_up()
            raise ValueError(
                "second_step() has no step to end: call loss.backward(), first_step(), "
                "loss.backward() on a new forward pass, and then second_step()"
            )
        self.restore()
        scaler = _enabled(scaler) or first.scaler
        if not self._gradients():
            raise ValueError(
                "second_step() found no gradient, and the weights are back as they were: "
                "call loss.backward() on a new forward pass between first_step() and second_step()"
            )
        self._unscale(scaler, "second")
        finite = first.finite and _all_finite(self._gradients())
        # Step hooks and schedulers watch `step`, which this route does not call.
        Optimizer.profile_hook_step(SAM._update)(self, finite, scaler)
        self._opt_called = True
        if zero_grad:
            self.base.zero_grad(set_to_none=True)
        self._note_gradients()

    @torch.no_grad()
    def restore(self) -> None:
        """Undo `first_step`, if no `second_step` has. It is meant for a `finally` clause."""
        if self._progress.first is not None:
            for tensors, copies in self._progress.first.saved:
                torch._foreach_copy_(tensors, copies)
            self._progress.first = None
            torch.clear_autocast_cache()

    def _give_up(self) -> None:
        """Leave nothing of a mistaken step behind, so that its error's remedy starts afresh."""
        self.restore()
        self.base.zero_grad(set_to_none=True)

    def _refuse_unfinished_step(self) -> None:
        first = self._progress.first
        if first is None:
            return
        if all(weight._version != version for weight, version in first.versions):
            self._progress.first = None  # a checkpoint has been loaded over them: keep it
        self._give_up()
        raise ValueError(
            "the last first_step() was never ended, so its perturbation is now undone and the "
            "gradients are cleared: start this step again, and follow each first_step() by "
            f"second_step(), or by restore() to give the step up. {_RECIPES}"
        )

    @contextmanager
    def _own_gradients(self) -> Iterator[None]:
        """Warn of gradients that are about to be dropped, unless the last step left them."""
        self._refuse_unfinished_step()
        left = {(id(gradient()), version) for gradient, version in self._progress.left}
        if any(_entries(g).any() for g in self._gradients() if (id(g), g._version) not in left):
            warnings.warn(
                "SAM drops the gradients that were made outside its closure, so batches that were "
                "accumulated before this step do not count. To accumulate, run every batch inside "
                "the closure. To drop them on purpose, call optimizer.zero_grad() before the step. "
                f"{_RECIPES} {_SCALER}",
                stacklevel=5,  # past the context manager and torch's wrapper of `step`
            )
        try:
            yield
        finally:
            self._note_gradients()

    def _note_gradients(self) -> None:
        self._progress.left = [(weakref.ref(g), g._version) for g in self._gradients()]

    def _both_passes(
        self, closure: Callable[[], Any], scaler: GradScaler | None, maybe_scaled: bool
    ) -> tuple[Any, bool]:
        """The first pass's loss, and whether both gradients were finite."""
        loss = self._evaluate(closure)
        try:
            finite = self._ascend(scaler, maybe_scaled)
            self._evaluate(closure)  # whatever `finite` is: other processes may be waiting in it
        finally:
            self.restore()
        self._unscale(scaler, "second")
        return loss, finite and _all_finite(self._gradients())

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        self.base.zero_grad(set_to_none=True)
        torch.clear_autocast_cache()  # an autocast around the step keeps casts of older weights
        with torch.enable_grad():
            return closure()

    @torch.no_grad()
    def _ascend(self, scaler: GradScaler | None, maybe_scaled: bool) -> bool:
        """Save the weights and perturb them. Returns False, unperturbed, if g is not finite."""
        parts: dict[tuple[float, torch.device], list[Tensor]] = {}
        for group in self.param_groups:
            rho = group.get(self._radius_key(group), self.defaults["rho"])
            for weight in group["params"]:
                if weight.grad is not None:
                    parts.setdefault((rho, weight.device), []).append(weight)
        if not parts:
            raise ValueError(
                "the optimiser's parameters have no gradient: call loss.backward() in the "
                "closure, or before first_step()"
            )
        self._unscale(scaler, "first")
        weights = [weight for part in parts.values() for weight in part]
        ascent = _ascent(parts, self.eta if self.adaptive else None, maybe_scaled)
        first = _First(_copies(weights + self._running_statistics()), ascent is not None, scaler)
        self._progress.first = first
        if ascent is not None:
            torch._foreach_add_(weights, ascent)
        first.versions = [(weight, weight._version) for weight in weights]
        torch.clear_autocast_cache()
        return first.finite

    def _unscale(self, scaler: GradScaler | None, which: str) -> None:
        """Unscale this pass's gradients, unless the caller has done so in order to clip them.

        A scaler allows one `unscale_` for each optimiser and update, and has no public way to ask
        about it. So each pass's record moves to a key of its own, where `update` still reads it.
        """
        if scaler is None:
            return
        records: dict[Any, Any] = scaler._per_optimizer_states
        if scaler._scale is None:
            self._give_up()
            raise ValueError(
                "the scaler has scaled no loss: write scaler.scale(loss).backward() in place of "
                "loss.backward()"
            )
        if (id(self), "second") in records:
            self._give_up()
            raise ValueError("the scaler has missed an update: call scaler.update() after a step")
        done = [id(o) for o in (self, self.base) if records[id(o)]["found_inf_per_device"]]
        if not done:
            scaler.unscale_(self)
        records[id(self), which] = records.pop(done[0] if done else id(self))

    @torch.no_grad()
    def _update(self, finite: bool, scaler: GradScaler | None) -> None:
        if not finite:
            self._skip(scaler)
            return
        kind = next(w.device.type for group in self.param_groups for w in group["params"])
        casting = torch.is_autocast_enabled(kind)  # some optimisers multiply matrices
        with torch.autocast(kind, enabled=False) if casting else nullcontext():
            self.base.step()
        torch.clear_autocast_cache()

    def _spoil_gradients(self, scaler: GradScaler | None) -> None:
        """Make the next step of `base` do nothing, and `scaler` see an overflow."""
        if scaler is not None:
            for gradient in self._gradients():
                gradient.mul_(math.nan)
            if not self.base.defaults.get("fused"):
                return
            scaler.unscale_(self)  # a fused SGD that skips its first step leaves momentum unset
        self.base.zero_grad(set_to_none=True)

    def _skip(self, scaler: GradScaler | None) -> None:
        self._progress.skipped += 1
        if scaler is None:  # a scaler overflows on purpose, to find its scale
            warnings.warn(
                "SAM took no step, because a gradient was infinite or NaN; skipped_steps counts "
                "these. If it keeps rising, check the data, or lower the learning rate or rho.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _gradients(self) -> list[Tensor]:
        return [
            g for group in self.param_groups for w in group["params"] if (g := w.grad) is not None
        ]

    def _running_statistics(self) -> list[Tensor]:
        if self.model is None:
            return []
        return [
            buffer
            for module in self.model.modules()
            if module.training and getattr(module, "track_running_stats", False)
            for buffer in module.buffers(recurse=False)
        ]


@dataclass
class _First:
    """What the first half of a step hands to the second."""

    saved: list[tuple[list[Tensor], list[Tensor]]]
    finite: bool
    scaler: GradScaler | None
    versions: list[tuple[Tensor, int]] = field(default_factory=list)


@dataclass
class _Progress:
    """What changes from call to call. Lightning's proxy would keep plain attributes to itself."""

    first: _First | None = None
    left: list[tuple[weakref.ref[Tensor], int]] = field(default_factory=list)
    skipped: int = 0


def _size(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number such as 0.05, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {value}")
    return float(value)


def _enabled(scaler: GradScaler | None) -> GradScaler | None:
    if scaler is not None and not isinstance(scaler, GradScaler):
        raise TypeError(f"scaler must be a torch.amp.GradScaler or None, not {scaler!r}")
    return scaler if scaler is not None and scaler.is_enabled() else None


def _ascent(
    parts: dict[tuple[float, torch.device], list[Tensor]], eta: float | None, maybe_scaled: bool
) -> list[Tensor] | None:
    """ρ·T²g/‖Tg‖ for the weights of each radius and device, with T = 1 where `eta` is None.

    None if g is not finite. A finite g whose norm overflows gives zero, unless a loss scale may be
    the cause: then it is shrunk first.
    """
    slopes = [[_widened(weight.grad) for weight in part] for part in parts.values()]
    if eta is not None:
        sizes = [torch._foreach_abs([_widened(w) for w in part]) for part in parts.values()]
        for size in sizes:
            torch._foreach_add_(size, eta)
        slopes = [list(torch._foreach_mul(*pair)) for pair in zip(slopes, sizes, strict=True)]
    if not _finite(norm := _norm(slopes)):
        if not all(_all_finite(part) for part in slopes):
            return None
        if maybe_scaled:
            slopes = [list(torch._foreach_mul(part, 2.0**-80)) for part in slopes]
            norm = _norm(slopes)
    ascent: list[Tensor] = []
    for (rho, device), part in zip(parts, slopes, strict=True):
        ascent += torch._foreach_mul(part, torch.where(norm > 0, rho / norm, 0.0).to(device))
    if eta is not None:
        torch._foreach_mul_(ascent, [size for part in sizes for size in part])
    return ascent


def _widened(tensor: Any) -> Tensor:
    """Dense, and in float32 at least: ρ/‖g‖ easily overflows float16."""
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    return tensor.float() if tensor.element_size() < 4 else tensor


def _norm(parts: list[list[Tensor]]) -> Tensor:
    """One norm over lists of tensors, each on one device."""
    home = parts[0][0].device
    norms = [torch.stack(torch._foreach_norm(part)).to(home) for part in parts]
    return torch.linalg.vector_norm(torch.cat(norms) if len(norms) > 1 else norms[0])


def _finite(number: Tensor) -> bool:
    """While a CUDA graph is being captured no value can be read, so nothing is checked."""
    capturing = number.is_cuda and torch.cuda.is_current_stream_capturing()
    return capturing or math.isfinite(number.item())


def _all_finite(gradients: list[Tensor]) -> bool:
    entries = [_entries(gradient) for gradient in gradients]
    if not entries or _finite(_norm(_by_kind(entries))):
        return True
    return all(tensor.isfinite().all() for tensor in entries)  # the norm alone may overflow


def _entries(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def _by_kind(tensors: list[Tensor]) -> list[list[Tensor]]:
    """A foreach operation is one kernel only on tensors of one device and type."""
    kinds: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return list(kinds.values())


def _copies(tensors: list[Tensor]) -> list[tuple[list[Tensor], list[Tensor]]]:
    """The tensors beside copies of them. Subtracting the ascent would leave rounding behind."""
    saved = [(part, [torch.empty_like(tensor) for tensor in part]) for part in _by_kind(tensors)]
    for part, copies in saved:
        torch._foreach_copy_(copies, part)
    return saved
