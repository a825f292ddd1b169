"""Sharpness-aware minimisation, as a wrapper around any first-order optimiser."""

import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.utils import get_total_norm
from torch.optim import LBFGS, Optimizer

from flatsharp.errors import positive_number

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
        self.base, self.model, self.adaptive = base, model, adaptive
        self.eta = positive_number("eta", eta, or_zero=True)
        self._progress = _Progress()
        self._key = "sam_rho" if _has_its_own_rho(base) else "rho"
        # Optimizer.__init__ would build groups and state of its own. Its unpickling path sets up
        # only the hooks, which is all that a wrapper needs.
        radius = {"rho": positive_number("rho", rho, or_zero=True)}
        self.__setstate__({"defaults": getattr(base, "defaults", {}) | radius})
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

    def state_dict(self) -> dict[str, Any]:
        """The base optimiser's own: only it knows where it keeps its state."""
        return self.base.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the base optimiser. A group keeps its radius if the checkpoint has none."""
        before = [dict(group) for group in self.param_groups]
        self.base.load_state_dict(state_dict)
        for old, new in zip(before, self.param_groups, strict=True):
            if self._radius_key(new) not in new:
                new |= {k: old[k] for k in (self._radius_key(old), "sam_default") if k in old}

    def __getstate__(self) -> dict[str, Any]:
        names = ("defaults", "base", "model", "adaptive", "eta", "_key")
        return {name: getattr(self, name) for name in names} | {"_progress": _Progress()}

    def _radius_key(self, group: dict[str, Any]) -> str:
        return "sam_rho" if "sam_rho" in group else self._key

    def _give_radius(self, group: dict[str, Any]) -> None:
        """A radius that an earlier wrapper filled in is not the group's own, and gives way."""
        key = self._radius_key(group)
        if group.get(key) == group.get("sam_default") or key not in group:
            group[key] = group["sam_default"] = self.defaults["rho"]
        positive_number(f"a parameter group's {key}", group[key], or_zero=True)

    def step(
        self, closure: Callable[[], Any] | None = None, scaler: GradScaler | None = None
    ) -> Any:
        """Take one step, and return what `closure` returned at the unperturbed weights.

        `closure` computes the loss and calls `backward`, on one batch or several. It is called
        twice, each time with the gradients cleared. With `scaler`, it calls
        `scaler.scale(loss).backward()`, and `scaler.update()` follows the step.
        """
        loss = self._both_passes(closure, scaler, maybe_scaled=False)
        self._update(scaler)
        return loss

    def backward(self, closure: Callable[[], Any], scaler: GradScaler | None = None) -> Any:
        """`step` without the update, for a framework that unscales, clips and steps `base` itself.

        It leaves SAM's gradient in `.grad`, still scaled. In place of one that is not finite it
        leaves none, or NaN for `scaler` to find, so that the framework's step changes nothing.
        """
        loss = self._both_passes(closure, None, maybe_scaled=True)
        if self._skips(scaler):
            if scaler and scaler.is_enabled():
                torch._foreach_mul_(self._gradients(), math.nan)
                self._mark_gradients()
                if not self.defaults.get("fused"):
                    return loss
                scaler.unscale_(self)  # a fused SGD that skips its first step leaves momentum unset
            self.zero_grad()
        return loss

    def first_step(self, zero_grad: bool = True, scaler: GradScaler | None = None) -> None:
        """Perturb the weights along the gradient that any number of `backward` calls have left.

        The same calls follow, and then `second_step`. With `zero_grad=False`, clear the gradients
        yourself before them.
        """
        self._refuse_unfinished_step()
        self._ascend(scaler, maybe_scaled=True)
        if zero_grad:
            self.base.zero_grad()

    def second_step(self, zero_grad: bool = False, scaler: GradScaler | None = None) -> None:
        """Return to the weights before `first_step`, and update them. Its `scaler` holds here."""
        if not (self._progress.saved and self._gradients()):
            raise self._giving_up(
                "second_step() has no step to end, or no gradient: call loss.backward(), "
                "first_step(), loss.backward() on a new forward pass, and then second_step()"
            )
        self.restore()
        # Step hooks and schedulers watch `step`, which this route does not call.
        Optimizer.profile_hook_step(SAM._update)(self, scaler or self._progress.scaler)
        self._opt_called = True
        if zero_grad:
            self.base.zero_grad()

    @torch.no_grad()
    def restore(self) -> None:
        """Undo `first_step`, if no `second_step` has. It is meant for a `finally` clause."""
        for tensor, copy in self._progress.saved.items():
            tensor.copy_(copy)
        self._progress.saved = {}
        torch.clear_autocast_cache()

    def _giving_up(self, message: str, kind: type[Exception] = ValueError) -> Exception:
        """The error for a mistaken step. Nothing is left of it, so the remedy starts afresh."""
        self.restore()
        self.base.zero_grad()
        return kind(message)

    def _refuse_unfinished_step(self) -> None:
        if self._progress.saved:
            if all(weight._version != version for weight, version in self._progress.versions):
                self._progress.saved = {}  # a checkpoint has been loaded over them: keep it
            raise self._giving_up(
                "the last first_step() was never ended, so its perturbation is now undone and the "
                "gradients are cleared: start this step again, and follow each first_step() by "
                f"second_step(), or by restore() to give the step up. {_RECIPES}"
            )

    def _both_passes(self, closure: Any, scaler: GradScaler | None, maybe_scaled: bool) -> Any:
        """Leave the second pass's gradient at the unperturbed weights; return the first's loss."""
        if not callable(closure):
            raise self._giving_up(
                "SAM needs a closure that computes the loss, calls loss.backward() and returns the "
                "loss: write optimizer.step(closure). With first_step(), end the step by "
                f"second_step(). {_SCALER} {_RECIPES}",
                TypeError,
            )
        self._refuse_unfinished_step()
        # What the last step left is marked with its version, which any later `backward` raises.
        foreign = [g for g in self._gradients() if getattr(g, "_sam_left", None) != g._version]
        if any(_entries(gradient).any() for gradient in foreign):
            warnings.warn(
                "SAM drops the gradients that were made outside its closure. To accumulate, run "
                "every batch inside the closure. To drop them on purpose, call "
                f"optimizer.zero_grad() before the step. {_RECIPES} {_SCALER}",
                stacklevel=4,  # past torch's wrapper of `step`
            )
        if scaler and scaler.is_enabled():  # what a refused scaler.step(self) has left there
            scaler._per_optimizer_states.pop(id(self), None)
        try:
            loss = self._evaluate(closure)
            self._ascend(scaler, maybe_scaled)
            self._evaluate(closure)  # even if g is not finite: other processes may be waiting in it
        finally:
            self.restore()
            self._mark_gradients()
        return loss

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        self.base.zero_grad()
        torch.clear_autocast_cache()  # an autocast around the step keeps casts of older weights
        with torch.enable_grad():
            return closure()

    @torch.no_grad()
    def _ascend(self, scaler: GradScaler | None, maybe_scaled: bool) -> None:
        """Save the weights, and perturb them if g is finite."""
        radii = {
            weight: group.get(self._radius_key(group), self.defaults["rho"])
            for group in self.param_groups
            for weight in group["params"]
            if weight.grad is not None
        }
        if not radii:
            raise ValueError(
                "the optimiser's parameters have no gradient: call loss.backward() in the "
                "closure, or before first_step()"
            )
        self._unscale(scaler, "first")
        # Copies, because subtracting the ascent would leave rounding behind.
        self._progress.saved = {t: t.clone() for t in (*radii, *self._running_statistics())}
        ascent = _ascent(radii, self.eta if self.adaptive else None, maybe_scaled)
        if ascent:
            torch._foreach_add_(list(radii), ascent)
        self._progress.versions = [(weight, weight._version) for weight in radii]
        self._progress.finite, self._progress.scaler = bool(ascent), scaler
        torch.clear_autocast_cache()

    def _unscale(self, scaler: GradScaler | None, which: str) -> None:
        """Unscale this pass's gradients, unless the caller has done so in order to clip them.

        A scaler allows one `unscale_` for each optimiser and update, and has no public way to ask
        about it. So each pass's record moves to a key of its own, where `update` still reads it.
        """
        if not (scaler and scaler.is_enabled()):
            return
        records: dict[Any, Any] = scaler._per_optimizer_states
        if scaler._scale is None or (id(self), "second") in records:
            raise self._giving_up(
                "the scaler has scaled no loss, or has missed an update: write "
                "scaler.scale(loss).backward(), and call scaler.update() after each step"
            )
        done = [id(o) for o in (self, self.base) if records[id(o)]["found_inf_per_device"]]
        if not done:
            scaler.unscale_(self)
        records[id(self), which] = records.pop(done[0] if done else id(self))

    @torch.no_grad()
    def _update(self, scaler: GradScaler | None) -> None:
        self._unscale(scaler, "second")
        if not self._skips(scaler):
            kind = next(w.device.type for group in self.param_groups for w in group["params"])
            casting = torch.is_autocast_enabled(kind)  # some optimisers multiply matrices
            with torch.autocast(kind, enabled=False) if casting else nullcontext():
                self.base.step()
            torch.clear_autocast_cache()
        self._mark_gradients()

    def _skips(self, scaler: GradScaler | None) -> bool:
        """Whether either gradient was not finite. If so, the step is counted as skipped."""
        if self._progress.finite and _all_finite(self._gradients()):
            return False
        self._progress.skipped += 1
        if not (scaler and scaler.is_enabled()):  # a scaler overflows on purpose, to find its scale
            warnings.warn(
                "SAM took no step, because a gradient was infinite or NaN; skipped_steps counts "
                "these. If it keeps rising, check the data, or lower the learning rate or rho.",
                RuntimeWarning,
                stacklevel=2,
            )
        return True

    def _gradients(self) -> list[Tensor]:
        weights = (weight for group in self.param_groups for weight in group["params"])
        return [weight.grad for weight in weights if weight.grad is not None]

    def _mark_gradients(self) -> None:
        for gradient in self._gradients():
            vars(gradient)["_sam_left"] = gradient._version

    def _running_statistics(self) -> list[Tensor]:
        return [
            buffer
            for module in (() if self.model is None else self.model.modules())
            if module.training and getattr(module, "track_running_stats", False)
            for buffer in module.buffers(recurse=False)
        ]


@dataclass
class _Progress:
    """What changes from call to call. Lightning's proxy would keep plain attributes to itself."""

    saved: dict[Tensor, Tensor] = field(default_factory=dict)  # copies from before the ascent
    versions: list[tuple[Tensor, int]] = field(default_factory=list)  # of the weights after it
    finite: bool = True  # the first pass's gradient
    scaler: GradScaler | None = None
    skipped: int = 0


def _has_its_own_rho(optimizer: Optimizer) -> bool:
    """Whether `optimizer`, or one that it wraps, has a setting named rho, as Adadelta does."""
    inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
    return "rho" in getattr(optimizer, "defaults", ()) or any(map(_has_its_own_rho, inner))


def _ascent(radii: dict[Tensor, float], eta: float | None, maybe_scaled: bool) -> list[Tensor]:
    """ρ·T²g/‖Tg‖ for each weight, with T = 1 where `eta` is None. Nothing if g is not finite.

    A finite g whose norm overflows gives zero, unless a loss scale may be the cause: then it is
    shrunk first.
    """
    slopes = [_widened(weight.grad) for weight in radii]
    if eta is not None:
        sizes = [_widened(weight).abs() + eta for weight in radii]
        slopes = list(torch._foreach_mul(slopes, sizes))
    if not _finite(norm := get_total_norm(slopes)):
        if not _all_finite(slopes):
            return []
        if maybe_scaled:
            norm = get_total_norm(slopes := [slope * 2.0**-80 for slope in slopes])
    factors = {rho: torch.where(norm > 0, rho / norm, 0.0) for rho in set(radii.values())}
    ascent = [g * factors[rho].to(g.device) for g, rho in zip(slopes, radii.values(), strict=True)]
    return ascent if eta is None else list(torch._foreach_mul(ascent, sizes))


def _widened(tensor: Any) -> Tensor:
    """Dense, and in float32 at least: ρ/‖g‖ easily overflows float16."""
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    return tensor.float() if tensor.element_size() < 4 else tensor


def _finite(number: Tensor) -> bool:
    """While a CUDA graph is being captured no value can be read, so nothing is checked."""
    capturing = number.is_cuda and torch.cuda.is_current_stream_capturing()
    return capturing or math.isfinite(number.item())


def _all_finite(gradients: list[Tensor]) -> bool:
    """The norm is the quick test, but may overflow where no entry does."""
    entries = [_entries(gradient) for gradient in gradients]
    return _finite(get_total_norm(entries)) or all(tensor.isfinite().all() for tensor in entries)


def _entries(gradient: Tensor) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient
