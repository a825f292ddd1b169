# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Measure your own model, and train it with SAM
#
# This takes under a minute, and uses only `flatsharp.measure`, `flatsharp.SAM` and
# `flatsharp.expected_calibration_error`. Put your own model and data in place of these.

# %%
import matplotlib.pyplot as plt
import pandas as pd
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import flatsharp

digits = load_digits()
x, y = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
loader = DataLoader(TensorDataset(x[:500], y[:500]), batch_size=50, shuffle=True)

# %% [markdown]
# ## Train
#
# SAM wraps any optimiser. Its `step` takes a closure, and calls it twice: at the weights, and at a
# distance `rho` uphill. Given `model`, only the first pass updates batch-norm statistics.


# %%
def train(rho: float) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    if rho:
        optimizer = flatsharp.SAM(optimizer, rho=rho, model=model)

    def step(inputs: torch.Tensor, targets: torch.Tensor) -> None:
        def closure() -> torch.Tensor:
            loss = nn.functional.cross_entropy(model(inputs), targets)
            loss.backward()
            return loss

        optimizer.zero_grad()
        optimizer.step(closure)

    for _ in range(30):
        for batch in loader:
            step(*batch)
    return model


models = {"SGD": train(rho=0), "SAM": train(rho=0.1)}

# %% [markdown]
# ## Measure
#
# With no names you get the loss and the paper's three measures. The model is measured in eval mode,
# and handed back as it was.

# %%
flatsharp.measure(models["SGD"], loader)

# %% [markdown]
# Ask for others by name, and set their radii or draws in `options`. An estimate comes with its
# standard error, and Lanczos says whether it converged. `docs/measures.md` lists them all.

# %%
names = ["loss", "fisher_rao", "relative_flatness", "hessian_top_eigenvalue", "hessian_trace"]
options = {"hessian_trace": {"draws": 50}}
reports = {name: flatsharp.measure(m, loader, names, options=options) for name, m in models.items()}
pd.concat({name: report.to_frame() for name, report in reports.items()})

# %% [markdown]
# Read sharpness beside the loss: all these measures shrink as the loss does. And this is one seed;
# the numbered notebooks show how to compare over many.

# %%
values = pd.DataFrame(
    {name: {m: report[m].value for m in names} for name, report in reports.items()}
)
values.plot.barh(logx=True, color=["#000000", "#0072B2"], xlabel="value", figsize=(6, 2.5))
plt.show()

# %% [markdown]
# ## Calibration

# %%
with torch.no_grad():
    logits = {name: model.eval()(x[500:]) for name, model in models.items()}
{name: flatsharp.expected_calibration_error(z, y[500:]) for name, z in logits.items()}
