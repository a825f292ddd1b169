"""`flatsharp.hessian`: the Hessian of a model's loss as an operator, and its spectrum."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator
from torch import Tensor, nn

from flatsharp.errors import positive_number, whole_number
from flatsharp.measures._objective.fast_layers import fast_layers
from flatsharp.measures._objective.keeping import KeptObjective
from flatsharp.measures._objective.losses import LossFunction
from flatsharp.measures._objective.objective import Objective
from flatsharp.measures._objective.randomness import normal_like, stream
from flatsharp.measures._spectrum import finite, quadrature, top_eigenpairs
from flatsharp.measures.hessian import Hessian, signs

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


def hessian(
    model: nn.Module,
    data: Any,
    *,
    loss: str | LossFunction = "cross_entropy",
    seed: int = 0,
    progress: bool | None = None,
) -> "Curvature":
    """The Hessian ∇²L of the loss on `data`, in eval mode and full precision.

    The arguments are those of `measure`. The result holds copies of the weights and of one draw of
    the data, and goes on describing those while the model is trained further.

    >>> data = torch.tensor([[1.0, 0.0], [0.0, 2.0]]), torch.zeros(2)
    >>> h = hessian(nn.Linear(2, 1, bias=False), data, loss="mse")
    >>> h.operator @ np.ones(2)
    array([1., 4.])
    >>> h.eigenpairs(2)[0]
    array([4., 1.])
    """
    return Curvature(KeptObjective(model, data, loss, seed, progress), seed)


class Curvature:
    """∇²L at fixed weights and data. Make one with `flatsharp.hessian`.

    Attributes:
        shapes: Each trainable parameter's shape by name, in the order in which θ holds them.
        size: d, the length of θ.
    """

    def __init__(self, kept: KeptObjective, seed: int) -> None:
        self._kept, self._seed = kept, seed
        self._densities: dict[tuple[int, int], np.ndarray] = {}
        with kept.resumed("") as objective:
            names = {id(weight): name for name, weight in objective.model.named_parameters()}
            self.shapes = {names[id(weight)]: weight.shape for weight in objective.weights}
            self._objective, self.size = objective, len(objective.theta)

    def __repr__(self) -> str:
        return f"<Hessian of {self.size:,} weights in {len(self.shapes)} parameters>"

    @contextmanager
    def _working(self, label: str) -> Iterator[Objective]:
        with (
            self._kept.resumed(label) as objective,
            objective.twice_differentiable(),
            fast_layers(objective.model),
        ):
            yield objective

    @property
    def operator(self) -> LinearOperator:
        """v ↦ ∇²L·v, for SciPy's solvers. Its type is the one in which the model is measured."""
        products, theta = Hessian(self._objective), self._objective.theta
        dtype = theta[:0].cpu().numpy().dtype

        def times(array: np.ndarray) -> np.ndarray:
            if np.iscomplexobj(array) or not np.isfinite(array := np.asarray(array)).all():
                raise ValueError("the operator takes real, finite vectors")
            result = np.empty(array.shape, np.result_type(array, dtype))
            columns, step = result.reshape(self.size, -1).T, products.together
            columns[:] = array.reshape(self.size, -1).T
            with self._working(""):
                for first in range(0, len(columns), step):
                    part = columns[first : first + step]
                    found = products.times_each(list(torch.tensor(part).to(theta)))
                    part[:] = torch.stack(found).cpu().numpy()
            finite(result.sum())
            return result

        return LinearOperator((self.size,) * 2, times, times, times, dtype, times)

    def eigenpairs(self, k: int = 1, tolerance: float = 1e-3) -> tuple[np.ndarray, np.ndarray]:
        """The k algebraically largest eigenvalues, largest first, and d × k unit eigenvectors.

        Each pair has ‖Hv − λv‖ ≤ tolerance·|λ|, or is as close as rounding allows.
        """
        k, tolerance = whole_number("k", k, 1, self.size), positive_number("tolerance", tolerance)
        generator = stream(self._seed, "eigenpairs")
        with self._working("eigenpairs") as objective:
            products = Hessian(objective)

            def times(vector: Tensor) -> Tensor:
                finite(float((product := products.times(vector)).sum()))
                return product

            values, vectors = top_eigenpairs(
                times, lambda: normal_like(objective.theta, generator), k, tolerance
            )
        return values.copy(), np.ascontiguousarray(vectors)

    def density(self, draws: int = 10, steps: int = 50) -> tuple[np.ndarray, np.ndarray]:
        """Rising nodes, and weights that sum to 1: Σ weight·f(node) estimates the mean of f(λ).

        Stochastic Lanczos quadrature (Ghorbani et al., 2019): `steps` products for each draw.
        """
        key = draws, steps = whole_number("draws", draws), whole_number("steps", steps)
        if key not in self._densities:
            generator, rules = stream(self._seed, "density"), []
            with self._working("density") as objective:
                products = Hessian(objective)
                while many := range(min(products.together, draws - len(rules))):
                    starts = [signs(objective.theta, generator) for _ in many]
                    runs = quadrature(products.times_each, starts, objective.progress.range(steps))
                    rules += [np.stack([run.nodes, run.weights / draws]) for run in runs]
            self._densities[key] = np.hstack(rules)
        nodes, weights = self._densities[key]
        return np.sort(nodes), weights[np.argsort(nodes)]

    def traces(self, draws: int = 100) -> "pd.DataFrame":
        """The trace of each parameter's own block: a row by name, with `value` and `stderr`.

        The draws are those of the measure `hessian_trace`, which is the sum of the values.
        """
        import pandas as pd

        draws = whole_number("draws", draws, 2)
        with self._working("traces") as objective:
            forms = np.stack(
                [*Hessian(objective).forms(stream(self._seed, "hessian_trace"), draws)]
            )
        finite(forms.sum())
        return pd.DataFrame(
            {"value": forms.mean(0), "stderr": forms.std(0, ddof=1) / math.sqrt(draws)},
            index=pd.Index(list(self.shapes), name="parameter"),
        )

    def plot(
        self,
        ax: "Axes | None" = None,
        *,
        draws: int = 10,
        steps: int = 50,
        width: float | None = None,
        **style: Any,
    ) -> "Axes":
        """Draw the density on a logarithmic axis. `style`, such as `label`, goes to `Axes.plot`.

        Each node is spread by a Gaussian of deviation `width`: by default 1% of the nodes' range.
        """
        import matplotlib.pyplot as plt

        width = None if width is None else positive_number("width", width)
        nodes, weights = self.density(draws, steps)
        width = width or 0.01 * (max(np.ptp(nodes), abs(nodes).max()) or 1)
        grid = np.unique(np.round(nodes / width * 5)[:, None] + np.arange(-30, 31)) * width / 5
        peak = 1 / (width * math.sqrt(2 * math.pi))
        curve = peak * np.exp(-0.5 * ((grid[:, None] - nodes) / width) ** 2) @ weights
        if ax is None:
            ax = plt.subplots(figsize=(6, 3), layout="constrained")[1]
        limits = [0.01 * peak / self.size, 3 * curve.max()]  # from well under one eigenvalue
        limits += ax.get_ylim() if ax.lines and ax.get_yscale() == "log" else []
        ax.plot(grid, curve, **style)
        ax.set(xlabel="Eigenvalue of the Hessian", ylabel="Density", yscale="log")
        ax.set_ylim(min(limits), max(limits))
        if "label" in style:
            ax.legend()
        return ax
