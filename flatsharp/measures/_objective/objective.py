"""A model, its data and a loss, seen as one function L(θ). Every measure starts here.

`objective_of` borrows the model, reads the data once, and yields an `Objective`. A measure asks
that for what its formula needs:

- values, from `base_loss`, `mean_loss`, `losses` and `outputs_and_targets`;
- derivatives, from `loss_and_gradient`, or its own inside `differentiable` or
  `twice_differentiable`;
- values at other weights, inside `displaced`.

The methods that give, differentiate or move θ first check, once, that the model allows it.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from flatsharp.errors import one_of, whole_number
from flatsharp.measures._objective.audit import Audit
from flatsharp.measures._objective.batches import Batch, chunks, is_one_batch, joined, read_batches
from flatsharp.measures._objective.borrowing import (
    Globs,
    WeightCopy,
    borrowed,
    chosen_parameters,
    unwrapped,
)
from flatsharp.measures._objective.calling import require_no_own_labels
from flatsharp.measures._objective.checks import (
    DeferredChecks,
    NotApplicableError,
    is_close,
    require_finite,
)
from flatsharp.measures._objective.derivatives import gradients, recording
from flatsharp.measures._objective.function_loss import FunctionLoss
from flatsharp.measures._objective.layout import keep_layout_if_gradients_agree, try_channels_last
from flatsharp.measures._objective.losses import CrossEntropy, Loss, LossFunction
from flatsharp.measures._objective.model_loss import model_loss
from flatsharp.measures._objective.moving import bypass_caches, require_repeatable
from flatsharp.measures._objective.nested import flat, map_tensors
from flatsharp.measures._objective.precision import exact_arithmetic, off_mps, sent_to
from flatsharp.measures._objective.randomness import (
    derived_seed,
    global_generators,
    normal_like,
    seeded_generator,
    seeded_globals,
)
from flatsharp.measures._objective.running import Runner
from flatsharp.measures._objective.second_order import unfused
from flatsharp.measures._objective.torch_losses import TorchLoss, is_torch_loss

PROGRESS_DELAY = 3.0  # seconds before a loop shows its progress unasked
TRIAL_VALUES = 2**13  # input values from each end of a user's batch, on which cutting it is tried


class Objective:
    """The mean loss of a borrowed model over fixed batches. Make one with `objective_of`.

    L is the sum of every batch's `losses`, divided by `count`. θ is one flat vector of the chosen
    parameters, in the order of `model.parameters()`.

    Attributes:
        model: The user's model, in eval mode and on working copies of its tensors.
        runner: Runs that model, in the same way at every pass.
        audit: Checks the model's derivatives, and that its weights are in use.
        weights: θ, as the working copy of each parameter. Differentiate in these.
        size: d, the length of θ.
        batches: One draw of the data.
        examples: The number of examples in them.
        loss: The loss, which gives a term for each example.
        count: What the loss divides by on all the data. Usually it is the number of examples.
        uses_model_loss: Whether the model computes its own loss, as under `loss="model"`.
        repeatable: False if the model asks for new random numbers at every pass.
        checks: Checks of values, which are read together so that the host seldom waits for a GPU.
        progress: Whether loops show a bar. With None, one appears after a few seconds.
        label: The text beside that bar.
    """

    def __init__(
        self,
        model: nn.Module,
        copies: list[WeightCopy],
        chosen: set[int],
        data: Any,
        loss: str | LossFunction,
        seed: int,
        generators: list[torch.Generator],
        batch_statistics: bool,
    ) -> None:
        """Read the data, find out how the model runs, and fix the loss.

        Args:
            model: The borrowed model.
            copies: Each of its parameters, with its working copy.
            chosen: The ids of the user's parameters that make up θ.
            data: As `measure` takes it.
            loss: As `measure` takes it.
            seed: Decides the model's own random draws.
            generators: The global generators of torch from which the model may draw.
            batch_statistics: Whether normalisation layers use each batch's own statistics.
        """
        self.model = model
        self.progress: bool | None = False
        self.label = ""
        self.checks = DeferredChecks()
        self._generators = generators
        self._batch_statistics = batch_statistics
        self._all_copies = copies
        self._theta_copies = [each for each in copies if id(each.original) in chosen]
        self.weights = [each.working for each in self._theta_copies]
        self.size = sum(weight.numel() for weight in self.weights)

        # What has been checked or computed so far.
        self._weights_checked = False
        self._layout_checked = False
        self._caches_checked = False
        self._checked_orders: set[int] = set()  # of derivatives
        self._targets: dict[int, Tensor] = {}  # by batch, as the loss takes them
        self._examples_are_independent: bool | None = None
        self._theta: Tensor | None = None
        self._base_loss: float | None = None
        self._gradient_norm: float | None = None
        self._cut: Callable[[Batch], list[Batch]] | None = None  # if the batches were cut up

        given_loss = _given_loss(loss, model, copies)
        self.uses_model_loss = given_loss is None
        self._read_data(data, given_loss)
        if given_loss is None or given_loss.is_user_code:
            self._mark_trainable(chosen)
        first_result = self._inspect_model(seed, given_loss)
        self.loss = given_loss or model_loss(
            self.runner, self.batches, self._sample, self.weights, batch_statistics
        )
        self._arrange_for_speed(first_result, is_one_batch(data))
        self._count_examples()
        self._settle_class_axis(given_loss, first_result)

    def _read_data(self, data: Any, given_loss: Loss | None) -> None:
        """Take one draw of the data, which serves every pass."""
        self.batches = read_batches(data, need_targets=not self.uses_model_loss)
        if isinstance(given_loss, TorchLoss | CrossEntropy):
            first = self.batches[0]
            require_no_own_labels(self.model, first.inputs, first.targets)

    def _mark_trainable(self, chosen: set[int]) -> None:
        """Set `requires_grad` on the copies, since a user's penalty may pick its weights by it."""
        for original, working in self._all_copies:
            if id(original) in chosen or original.requires_grad:
                working.requires_grad_()

    def _inspect_model(self, seed: int, given_loss: Loss | None) -> Tensor:
        """Run the model on a sample of a few examples, to learn how it runs. Returns the result."""
        form = given_loss.form if given_loss else "loss"
        self.runner = Runner(self.model, self._generators, derived_seed(seed, "model"), form)
        self.device = self.runner.device
        self.dtype = self.runner.dtype
        self.repeatable = not self.runner.fresh_generators
        originals = [each.original for each in self._theta_copies]
        self._sample, result = self.runner.inspect(
            self.batches, originals, whole_batches=self._batch_statistics
        )
        self.audit = Audit(self.runner, self._sample, self._theta_copies, self._batch_statistics)
        return result

    def _arrange_for_speed(self, first_result: Tensor, one_batch: bool) -> None:
        """Cut large batches and try the channels-last layout, where neither changes the outputs."""
        batches_define_loss = (
            self.uses_model_loss or self.loss.is_user_code or self._batch_statistics
        )
        if not batches_define_loss:
            self._cut_batches(outputs_per_example=first_result[0].numel(), one_batch=one_batch)
        known_outputs = first_result if self.repeatable and not self.uses_model_loss else None
        try_channels_last(self.model, self.sample_outputs, known_outputs)

    def _count_examples(self) -> None:
        """Find what each example adds to the loss's divisor, and that divisor on all the data."""
        self.examples = sum(len(batch) for batch in self.batches)
        shares_by_batch = self.loss.shares_by_batch(self.batches)
        self._shares = [sent_to(shares, self.device) for shares in shares_by_batch]
        self._total_share = float(torch.stack([shares.sum() for shares in self._shares]).sum())
        if not self._total_share > 0:
            raise ValueError("every label is ignored or has no weight: pass some that count")
        self.count = self.loss.divisor(self._total_share)

    def _settle_class_axis(self, given_loss: Loss | None, first_result: Tensor) -> None:
        """With a label for each pixel or token, find which axis of the logits has the classes."""
        batch_by_shape = {batch.targets.shape[1:]: i for i, batch in enumerate(self.batches)}
        if len(batch_by_shape) > 1 and isinstance(self.loss, TorchLoss):
            # Of any two shapes, one fits a single axis only. The loss remembers that axis.
            for index in list(batch_by_shape.values())[:2]:
                self.outputs_and_targets(index)
            return
        labels = self._sample.targets
        if isinstance(given_loss, TorchLoss) and given_loss.fits_both_axes(first_result, labels):
            self._require_classes_first()

    def _require_classes_first(self) -> None:
        """Refuse torch's class axis, axis 1, if a Linear layer has put the classes last."""
        linear_results: list[Tensor] = []

        def record(layer: nn.Module, inputs: Any, result: Tensor) -> None:
            linear_results.append(result)

        with ExitStack() as stack:
            for module in self.model.modules():
                if isinstance(module, nn.Linear):
                    stack.enter_context(module.register_forward_hook(record))
            logits = self.sample_outputs()

        def are_the_logits(values: Tensor) -> bool:
            return values.shape == logits.shape and is_close(values.to(logits), logits)

        for result in linear_results:
            if are_the_logits(result) or are_the_logits(result.log_softmax(-1)):
                raise ValueError(
                    f"the labels fit {logits.shape[1]} classes along axis 1, as torch takes them, "
                    "and along the last, which a Linear layer makes: if they are last, wrap the "
                    "model to return logits.movedim(-1, 1); otherwise pass "
                    "loss=lambda z, y: criterion(z, y)"
                )

    def _cut_batches(self, *, outputs_per_example: int, one_batch: bool) -> None:
        """Cut large batches up, for speed and memory, if the model is seen to allow it."""
        weight_count = sum(weight.numel() for weight in self.model.parameters())
        if not self.repeatable:
            # Its draws depend on the chunks, so these must not depend on the model's size.
            weight_count = 0

        cut = partial(
            _chunks_if_any_gain,
            device=self.device,
            weights=weight_count,
            outputs=outputs_per_example,
            one_batch=one_batch,
        )
        chunks_by_batch = [cut(batch) for batch in self.batches]
        most_chunks = max(chunks_by_batch, key=len)
        if len(most_chunks) == 1:
            return
        first, last = most_chunks[0], most_chunks[-1]
        if one_batch:
            rows = len(first)
        else:
            values_per_example = flat(first[:1].inputs).numel()
            rows = max(2, TRIAL_VALUES // values_per_example)
        both_ends = joined([first[:rows], last[-rows:]])
        if self.runner.keeps_examples_apart(both_ends, cut=self.repeatable):
            self.batches = list(chain.from_iterable(chunks_by_batch))
            self._cut = cut

    def other_batches(self, data: Any) -> list[Batch]:
        """Read more data of the same form, and cut it up as the objective's own was."""
        batches = read_batches(data, need_targets=not self.uses_model_loss)
        if self._cut is None:
            return batches
        return [chunk for batch in batches for chunk in self._cut(batch)]

    def examples_are_independent(self) -> bool:
        """Whether each row of the outputs is seen to depend on its own row of the inputs alone.

        The first call runs the model on a few examples.
        """
        if self._examples_are_independent is None:
            require_finite(self.sample_outputs())
            sample = self._sample if len(self._sample) > 1 else max(self.batches, key=len)
            if len(sample) < 2 or not sample.has_rows():
                self._examples_are_independent = True  # there is nothing to try it on
            else:
                self._examples_are_independent = self.runner.keeps_examples_apart(sample, cut=False)
        return self._examples_are_independent

    def require_usable_weights(self) -> None:
        """Refuse a model in which θ is empty, unused or cached, or whose passes are not repeatable.

        The first call runs the model on a few examples.
        """
        if self._weights_checked:
            return
        if not self.weights:
            raise NotApplicableError(
                "the model has no trainable parameters; call model.requires_grad_() to count all"
            )
        require_repeatable(self.runner, self._sample)
        self.audit.require_weights_in_use()
        self._weights_checked = True

    def checked_theta(self) -> Tensor:
        """The model's own θ as one flat vector, once the weights have been found usable."""
        self.require_usable_weights()
        if self._theta is None:
            self._theta = self.flatten(self.original_weights)
        return self._theta

    @cached_property
    def original_weights(self) -> list[Tensor]:
        """The model's own θ, by parameter. Never write to these: most are the user's own memory."""
        return [
            off_mps(original.detach()).to(working.dtype) for original, working in self._theta_copies
        ]

    def flatten(self, parts: Sequence[Tensor]) -> Tensor:
        """One vector from a tensor for each trainable parameter."""
        return torch.cat([part.detach().reshape(-1).to(self.device) for part in parts])

    def unflatten(self, vector: Tensor) -> list[Tensor]:
        """A view of `vector` for each trainable parameter."""
        parts = vector.split([weight.numel() for weight in self.weights])
        return [part.view(weight.shape) for part, weight in zip(parts, self.weights, strict=True)]

    def prepare_to_move(self) -> None:
        """Make sure that the outputs follow θ when it is moved.

        Call this before `base_loss`, if that is to be compared with the loss at other weights.
        """
        self.require_usable_weights()
        if not self._caches_checked:
            self._caches_checked = True
            self._bypass_caches(self._moved_at_random())

    def prepare_to_load(self, names: set[str], move: AbstractContextManager) -> None:
        """Make sure that the outputs follow the named parameters, whether frozen or not.

        Args:
            names: The parameters that state dicts are going to change.
            move: Holds the model at one such state dict.
        """
        moving = {id(weight) for name, weight in self.model.named_parameters() if name in names}
        copies = [each for each in self._all_copies if id(each.working) in moving]
        require_repeatable(self.runner, self._sample)
        Audit(self.runner, self._sample, copies, self._batch_statistics).require_no_filled_cache()
        self._bypass_caches(move)

    def _bypass_caches(self, move: AbstractContextManager) -> None:
        if bypass_caches(self.runner, self._sample, move):
            self._base_loss = None  # it was computed in the other way, which rounds differently

    @contextmanager
    def _moved_at_random(self) -> Iterator[None]:
        """Move every weight at random, by about a tenth of the size of its parameter's entries."""
        generator = seeded_generator(0, "shaken")
        try:
            for weight in self.weights:
                typical_entry = weight.norm() / math.sqrt(max(weight.numel(), 1))
                deviation = 0.1 * typical_entry.clamp(min=0.01)
                weight.add_(normal_like(weight, generator).mul_(deviation))
            yield
        finally:
            torch._foreach_copy_(self.weights, self.original_weights)

    @contextmanager
    def in_float64(self) -> Iterator["Objective"]:
        """Yield an objective for the same L in float64. Do not use this one meanwhile."""
        precise = self._without_results()
        precise.dtype = torch.float64
        precise.original_weights = self.original_weights  # they become float64 as they are copied
        precise._theta = None
        with self.runner.in_float64({}):
            yield precise

    def leading_part(self, share: float) -> "Objective":
        """An objective with L's terms from about that share of the data, and the same `count`."""
        part = self._without_results()
        part.batches = self.batches[: math.ceil(share * len(self.batches))]
        rows = max(math.ceil(share * self.examples), 8)
        first = self.batches[0]
        runs_on_a_part = len(self._sample) < len(first) and not self.loss.is_user_code
        if rows < len(first) and runs_on_a_part:
            part.batches = [first[:rows]]
            part._targets = {}
        part.examples = sum(len(batch) for batch in part.batches)
        part.progress = False
        return part

    def _without_results(self) -> "Objective":
        """A shallow copy, which shares the model but computes its own L and ∇L."""
        duplicate = copy.copy(self)
        duplicate._base_loss = None
        duplicate._gradient_norm = None
        return duplicate

    @contextmanager
    def displaced(self, step: Tensor) -> Iterator[None]:
        """Hold the model at θ + step, where `step` is one flat vector."""
        self.prepare_to_move()
        try:
            torch._foreach_copy_(self.weights, self.original_weights)
            torch._foreach_add_(self.weights, self.unflatten(step))
            del step  # it is as large as the model
            yield
        finally:
            torch._foreach_copy_(self.weights, self.original_weights)

    @contextmanager
    def differentiable(self) -> Iterator[None]:
        """Record gradients in `weights`, after checking that autograd's are the true ones."""
        self._require_derivatives(1)
        with recording(self.weights):
            yield

    @contextmanager
    def twice_differentiable(self) -> Iterator[None]:
        """Like `differentiable`, through operations whose second derivatives are right too."""
        self._require_derivatives(1)
        with unfused():
            self._require_derivatives(2)
            with recording(self.weights):
                yield

    def check_layout(self) -> None:
        """Give up a memory layout in which the gradients are wrong. Call it before taking any."""
        if not self._layout_checked:
            self._layout_checked = True
            keep_layout_if_gradients_agree(self.runner, self._sample)

    def _require_derivatives(self, order: int) -> None:
        """Refuse a model or a loss whose derivative of that order is wrong. It is checked once."""
        self.require_usable_weights()
        if order in self._checked_orders:
            return
        self.check_layout()
        self.audit.require_derivatives(order)
        if self.loss.is_user_code and not self._targets:
            self.outputs_and_targets(0)  # a user's loss is checked on the first batch that it saw
        try:
            self.loss.require_derivatives(order)
        except NotApplicableError:
            # CTC's gradient is right only together with the model's log-softmax.
            if not self.audit.confirms(lambda: self.losses(0).mean(), order):
                raise
        self._checked_orders.add(order)

    @contextmanager
    def copies_for_user(self, seed: int) -> Iterator[tuple[nn.Module, list[tuple[Any, Tensor]]]]:
        """Yield the model on fresh copies of its tensors, and copies of the batches.

        A user's own measure may change or differentiate these without affecting any other.
        """
        copy_to_device = partial(self.runner.placed, copy=True)
        batches = [
            map_tensors(copy_to_device, (each.inputs, each.targets)) for each in self.batches
        ]
        in_theta = {id(weight) for weight in self.weights}
        with (
            torch.enable_grad(),
            borrowed(self.model, self._batch_statistics) as copies,
            seeded_globals(seed, self._generators),
            self.runner.seeded_own(seed),
        ):
            for original, working in copies:
                working.requires_grad_(id(original) in in_theta)
            yield self.model, batches

    def steps(self, total: int) -> Iterable[int]:
        """`range(total)`, with a progress bar."""
        delay = 0 if self.progress else PROGRESS_DELAY
        hidden = self.progress is False
        return tqdm(range(total), self.label, leave=False, delay=delay, disable=hidden)

    def indices(self) -> Iterable[int]:
        """The index of each batch. Most passes are steps of a loop, so only long ones get a bar."""
        indices = range(len(self.batches))
        hidden = self.progress is False
        return tqdm(indices, "batches", leave=False, delay=PROGRESS_DELAY, disable=hidden)

    def sample_outputs(self) -> Tensor:
        """The outputs for as few examples as can safely be cut from the data."""
        return flat(self.loss.outputs(self.runner, self._sample, 0))

    def outputs_and_targets(self, index: int) -> tuple[Any, Tensor]:
        """One batch's outputs, and its targets as the loss takes them. Checked the first time."""
        batch = self.batches[index]
        outputs = self.loss.outputs(self.runner, batch, index)
        if index not in self._targets:
            self._check_batch(index, map_tensors(Tensor.detach, outputs))
        return outputs, self._targets[index]

    def _check_batch(self, index: int, outputs: Any) -> None:
        """Check a batch that is seen for the first time, and keep its prepared targets.

        The outcome is read at the first batch, so that most mistakes show at once, and at the
        last. In between the host does not wait for the device.
        """
        is_first = not self._targets
        is_last = len(self._targets) + 1 == len(self.batches)
        values = flat(outputs)
        self.checks.require_finite(values)
        given = sent_to(self.batches[index].targets, values.device)
        if is_first:
            self.checks.settle()
        targets = self.loss.prepare(outputs, given, self.checks)
        if is_first:
            self.loss.check_first(outputs)
        self.loss.check(outputs, targets, self.checks)
        if is_first or is_last:
            self.checks.settle()
        # Where nothing was changed, keep no new tensor from this batch: see `mean`.
        unchanged = targets.is_cpu and targets.dtype == given.dtype and torch.equal(targets, given)
        self._targets[index] = given if unchanged else targets

    def losses(self, index: int) -> Tensor:
        """Each example's term, for one batch. L is the sum of all the terms over `count`."""
        return self.loss.terms(*self.outputs_and_targets(index))

    def shares(self, index: int) -> Tensor:
        """What each example of one batch adds to `count`. Its own loss is its term over this."""
        return self._shares[index] * (self.count / self._total_share)

    def mean(self, sums: Iterable[Tensor]) -> float:
        """Add up one sum for each batch, and divide by `count`. Only here does the host wait.

        Pass a generator: a small tensor kept from each batch splits the heap between the large
        ones, and at 50,000 classes memory then grows with the data.
        """
        return float(sum(sums)) / self.count

    def mean_loss(self) -> float:
        """L at the present weights."""
        return self.mean(self.losses(index).sum() for index in self.indices())

    def loss_and_gradient(self) -> tuple[float, Tensor]:
        """L, and ∇L as one flat vector in float64, at the present weights."""
        total = torch.zeros(self.size, dtype=torch.float64, device=self.device)

        def add_gradient_of(index: int) -> Tensor:
            loss = self.losses(index).sum()
            batch_gradients = gradients([loss], self.weights)
            for part, gradient in zip(self.unflatten(total), batch_gradients, strict=True):
                part += gradient.to(self.device)
            return loss.detach()

        with self.differentiable():
            loss = self.mean(add_gradient_of(index) for index in self.indices())
        return loss, total.div_(self.count)

    def base_loss(self) -> float:
        """L at the model's own θ. The first call takes a pass over the data, and is remembered."""
        if self._base_loss is None:
            loss = self.mean_loss()
            require_finite(torch.tensor(loss, dtype=torch.float64), "the losses")
            self._base_loss = loss
        return self._base_loss

    def gradient_norm(self) -> float:
        """‖∇L‖ at the model's own θ. The first call takes a backward pass, and keeps the value."""
        if self._gradient_norm is None:
            _, gradient = self.loss_and_gradient()
            self._gradient_norm = float(gradient.norm())
        return self._gradient_norm


def _chunks_if_any_gain(
    batch: Batch, device: torch.device, weights: int, outputs: int, one_batch: bool
) -> list[Batch]:
    """The batch's `chunks`. A loader's batch is cut only if it is one tensor, on the CPU."""
    gains = one_batch or (batch.features() is not None and device.type == "cpu")
    return chunks(batch, device, weights, outputs) if gains and batch.has_rows() else [batch]


def _given_loss(
    loss: str | LossFunction, model: nn.Module, copies: list[WeightCopy]
) -> Loss | None:
    """The `Loss` for a user's argument, or None for `"model"`, which is learnt from the data."""
    if isinstance(loss, str):
        named = {"cross_entropy": CrossEntropy(), "mse": TorchLoss(nn.MSELoss()), "model": None}
        return named[one_of("loss", loss, named)]
    if not callable(loss) or isinstance(loss, type):
        raise TypeError(
            "loss must be 'cross_entropy', 'mse', 'model', a loss module such as "
            f"nn.CrossEntropyLoss(), or a function of (outputs, targets), not {loss!r}"
        )
    if is_torch_loss(loss):
        return TorchLoss(loss)
    return FunctionLoss(loss, model, copies)


@contextmanager
def objective_of(
    model: nn.Module,
    data: Any,
    loss: str | LossFunction = "cross_entropy",
    seed: int = 0,
    progress: bool | None = False,
    parameters: Globs = None,
    batch_norm: str = "running",
) -> Iterator[Objective]:
    """Borrow the model, read the data once, and yield the `Objective` that they make.

    The arguments are those of `measure`. On exit, the model and torch's settings are as they were.
    """
    inner = unwrapped(model)
    seed = whole_number("seed", seed, 0)
    chosen = chosen_parameters(model, parameters)
    batch_statistics = one_of("batch_norm", batch_norm, ("running", "batch")) == "batch"
    if progress is not None and not isinstance(progress, bool):
        raise TypeError(f"progress must be True, False or None, not {progress!r}")
    with measuring(inner, seed) as generators, borrowed(inner, batch_statistics) as copies:
        objective = Objective(inner, copies, chosen, data, loss, seed, generators, batch_statistics)
        objective.progress = progress
        yield objective
        objective.checks.settle()  # some are left if a measure has not run every batch


@contextmanager
def measuring(model: nn.Module, seed: int) -> Iterator[list[torch.Generator]]:
    """Switch torch to full precision and seed it. Yields the generators that the model may use."""
    devices = {tensor.device for tensor in chain(model.parameters(), model.buffers())}
    generators = global_generators(devices)
    recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    with (
        exact_arithmetic(devices, recurrent=recurrent),
        seeded_globals(derived_seed(seed, "data"), generators),
    ):
        yield generators
