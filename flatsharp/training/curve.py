"""A run's learning curve, from the batches as it was trained on them, so at no extra pass."""

import math

import torch
from torch import Tensor

MOST_POINTS = 200


class Curve:
    """The mean loss and accuracy of every 2ᵏ-th epoch, for the least k that fits, and the last."""

    def __init__(self) -> None:
        self._points: list[list[float]] = []
        self._steps: list[Tensor] = []  # of the latest epoch: examples, summed loss, right answers

    def add(self, step: int, steps: int, loss: Tensor, outputs: Tensor, targets: Tensor) -> None:
        """Take in step number `step`, from 0, of a run with `steps` in an epoch."""
        epoch, place = divmod(step, steps)
        if place == 0:
            stride = 1 << (epoch // MOST_POINTS).bit_length()
            if epoch % stride == 0:
                self._points = [p for p in self.points(epoch) if p[0] % stride == 0]
            self._steps = []
        labels = not targets.is_floating_point() and outputs.shape[:-1] == targets.shape
        right = (outputs.argmax(1) == targets).sum() if labels else loss * math.nan
        self._steps.append(
            torch.stack([loss.new_ones(()), loss, right / len(targets)]) * len(targets)
        )

    def points(self, epochs: float) -> list[list[float]]:
        """Rows of epochs, loss and accuracy, for a run that has come to `epochs`."""
        if not self._steps:
            return self._points
        examples, loss, right = torch.stack(self._steps).cpu().double().sum(0).tolist()
        return [*self._points, [float(epochs), loss / examples, right / examples]]

    def state(self) -> dict[str, Tensor]:
        steps = torch.stack(self._steps) if self._steps else torch.empty(0)
        return {"curve": torch.tensor(self._points, dtype=torch.float64), "curve_steps": steps}

    def restore(self, state: dict[str, Tensor], device: torch.device) -> None:
        none = torch.empty(0)  # a checkpoint may be older than curves
        self._points = state.get("curve", none).tolist()
        self._steps = list(state.get("curve_steps", none).to(device))
