# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Toy objectives
#
# Seven functions of two variables all have the global minimum 0. Do those minima differ in
# curvature (C1)? And when an MLP is fitted to each function, does the sharpness of the *network's*
# minimum follow the curvature of the *function* (C2)?
#
# *Curvature* is the trace of the function's Hessian. *Sharpness* is how fast the network's training
# loss rises around its weights, here by the Fisher-Rao norm and by SAM sharpness (the mean change
# in loss under small random steps). In both, larger is sharper.

# %% tags=["parameters"]
profile = "quick"  # a shipped profile's name, or a YAML file
seeds = None  # such as "10,11"; None takes the profile's
out = None  # the output folder; None is paper/<profile>

# %%
import numpy as np
import pandas as pd
import torch

from flatsharp.locations import WORDS
from flatsharp.report import plot_against, summarise, trend_cells
from flatsharp.report.claims import exact_cell
from flatsharp.report.figures import panels
from flatsharp.report.findings import Effect, judge
from flatsharp.report.names import label
from flatsharp.report.sentences import span, told
from flatsharp.report.tables import Table
from flatsharp.report.text import number
from flatsharp.sections import open_section
from flatsharp.toy import OBJECTIVES
from flatsharp.training import RunSpec, ToyData
from flatsharp.training.tasks import TOY_EXTENT

study, paper = open_section("toy_objectives", profile, seeds, out)
settings = study.profile.toy_objectives
paper.subsets.clear()  # only images are ever subsampled

# %% [markdown]
# The seven differ in output scale by orders of magnitude, and scale alone changes both loss and
# sharpness. So there are two arms, one on raw targets and one on standardised targets. In each,
# the networks are compared after equal budgets, and again where they first reach an equal loss.


# %% tags=["plan"]
def fits(standardised: bool, **stop: float) -> list[RunSpec]:
    return [
        RunSpec(
            ToyData(name, settings.points, standardised),
            model="mlp",
            width=64,
            optimiser="adam",
            learning_rate=1e-3,
            batch_size=settings.points,
            seed=seed,
            **stop,
        )
        for name in OBJECTIVES
        for seed in study.seeds(settings)
    ]


powers = [10**power for power in range(8) if 10**power < settings.epochs]
targets = {False: settings.target_losses, True: settings.standardised_target_losses}
MEASURES = ["fisher_rao", "sam_sharpness"]
probes = [
    study.probe("loss"),
    study.probe("loss", "test_loss", split="test"),
    study.probe("fisher_rao"),
    study.probe("sam_sharpness", draws=settings.draws),
]
radii = {f"sam_sharpness_at_{rho:g}": rho for rho in settings.radii}
by_radius = [study.probe("sam_sharpness", c, rho=r, draws=settings.draws) for c, r in radii.items()]

frames = study.gather(
    ([s for arm in targets for epochs in [0, *powers] for s in fits(arm, epochs=epochs)], probes),
    ([s for arm in targets for s in fits(arm, epochs=settings.epochs)], probes + by_radius),
    (
        [
            spec
            for arm, losses in targets.items()
            for loss in losses
            for spec in fits(arm, epochs=settings.max_epochs, stop_at_loss=loss)
        ],
        probes + by_radius,
    ),
)
paper.runs(*frames[1:], frames[0])

# %% [markdown]
# ## The Hessian at each global minimum

# %%
rows = []
for name, objective in OBJECTIVES.items():
    for x, y in objective.minima:
        low, top = np.linalg.eigvalsh(objective.hessian((x, y)).numpy())
        at = f"({x:.4g}, {y:.4g})".replace("-", "−")
        rows.append((label(name), at, top, low + top, low * top, top / low))
columns = ["objective", "minimum", "top_eigenvalue", "trace", "determinant", "condition_number"]
minima = pd.DataFrame(rows, columns=columns).round(9)
paper.table(
    "toy_hessians", Table.plain(minima, digits=6), "The exact Hessian at each global minimum."
)

himmelblau = minima[minima.objective == "Himmelblau"]
differ = himmelblau.trace.round(3).nunique() > 1
decided = paper.claim(
    "C1", [exact_cell("Himmelblau", "hessian_trace", "exact", differ, len(himmelblau))]
)

# %%
figure, all_axes = panels(len(OBJECTIVES), columns=4, height=1.7, sharex=True, sharey=True)
line = torch.linspace(-4, 4, 161, dtype=torch.float64)
grid = torch.stack(torch.meshgrid(line, line, indexing="xy"), dim=-1)
for axes, (name, objective) in zip(all_axes, OBJECTIVES.items(), strict=True):
    axes.contourf(line, line, objective(grid).log1p(), 14, cmap="viridis").set_rasterized(True)
    axes.plot(*zip(*objective.minima, strict=True), "*", color="white", markersize=7)
    axes.set(title=label(name), aspect="equal")
caption = (
    f"Seven objectives with the minimum 0, where their Hessians' traces run from "
    f"{minima.trace.min():,.0f} to {minima.trace.max():,.0f}. Shown is log(1 + f) from dark to "
    f"light; stars are global minima. The fits use the square ±{TOY_EXTENT}."
)
paper.figure("toy_objectives", figure, caption)

# %% [markdown]
# ## Fitting each with an MLP
#
# A function's curvature is the trace at its minimum (for Himmelblau, the mean of the four). With
# standardised targets it is that trace divided by the targets' σ. Relative flatness is defined
# for a classifier's logits, and is left out.

# %%
trace = minima.groupby("objective").trace.mean()
sigma = {
    n: float(ToyData(n, settings.points).sample("train")[1].std(correction=0)) for n in OBJECTIVES
}


def by_curvature(runs: pd.DataFrame) -> pd.DataFrame:
    objective = runs.dataset.map(label)
    curvature = objective.map(trace) / runs.dataset.map(sigma).where(runs.standardised, 1)
    runs = runs.assign(
        objective=objective, curvature=curvature, loss_gap=runs.test_loss - runs.loss
    )
    # A run that never reached its target is counted in the tables, and left out of the tests.
    runs.loc[runs.outcome != "finished", [*MEASURES, *radii.keys() & set(runs)]] = np.nan
    return runs.sort_values("curvature", kind="stable")


early, final, stopped = map(by_curvature, frames)

# %%
cells = []
for standardised, arm in {False: "raw", True: "standardised"}.items():
    budget, reached = (runs[runs.standardised == standardised] for runs in (final, stopped))
    comparisons = {f"after {settings.epochs:,} epochs": budget}
    comparisons |= {f"at loss {loss:g}": runs for loss, runs in reached.groupby("stop_at_loss")}
    for when, runs in comparisons.items():
        cells += trend_cells(runs, "curvature", MEASURES, f"{label(arm)} targets, {when}")

    runs = pd.concat([runs.assign(measured=when) for when, runs in comparisons.items()])
    runs = runs.assign(curvature=runs.curvature.map(lambda value: float(f"{value:.3g}")))
    columns = ["epochs_trained", "loss", "test_loss", "loss_gap", *MEASURES]
    caption = (
        f"MLPs fitted to {settings.points:,} {arm} targets, in order of the function's curvature."
    )
    if not standardised and (
        easy := [label(n) for n in sigma if sigma[n] ** 2 < max(targets[False])]
    ):
        caption += f" The target loss is above the variance of {', '.join(easy)}: a constant would"
        caption += " meet it, so those stopped runs are at no minimum."
    paper.table(
        f"toy_fits_{arm}", summarise(runs, ["measured", "objective", "curvature"], columns), caption
    )

    history = pd.concat([early[early.standardised == standardised], budget])
    history = history.sort_values("objective", key=lambda names: names.map(trace), kind="stable")
    figure = plot_against(history, "epochs", ["loss", *MEASURES], series="objective")
    ends = budget.groupby("objective").fisher_rao.median()
    caption = (
        f"Fitted to {arm} targets, the objectives end with median Fisher-Rao norms from "
        f"{number(ends.min())} to {number(ends.max())}. A dot for each run during training, and "
        "lines through medians."
    )
    paper.figure(f"toy_training_{arm}", figure, caption)

# %%
runs = pd.concat([final.assign(measured="equal budget"), stopped.assign(measured="equal loss")])
runs = runs.assign(targets=runs.standardised.map({False: "raw", True: "standardised"}))
runs = runs.assign(
    measured=runs.stop_at_loss.map("at loss {:g}".format).where(
        runs.stop_at_loss.notna(), runs.measured
    )
)
table = summarise(
    runs.sort_values(["targets", "measured"], kind="stable"),
    ["targets", "measured", "objective"],
    list(radii),
)
caption = (
    f"SAM sharpness at each radius, from {settings.draws:,} draws. Where the loss is large and the "
    "radius small, rounding in single precision can be much of the value."
)
paper.table("toy_radii", table, caption)
decided = paper.claim("C2", cells)

# %% [markdown]
# ## What we found
#
# For C2 the *effect* is the mean over seeds of the rank correlation between the seven fits'
# Fisher-Rao norms and their functions' curvatures; one within 0.2 is too small to matter. The
# brackets hold Student's 95% interval. Under five seeds there is none, and no test.


# %%
def follows(name: str, runs: pd.DataFrame) -> Effect:
    seeds = [own.dropna(subset="fisher_rao") for _, own in runs.groupby("seed")]
    values = [own.fisher_rao.corr(own.curvature, "spearman") for own in seeds if len(own) > 2]
    smallest = WORDS["smallest"]["correlation"]
    return Effect("toy", "mlp", name, "fisher_rao", "difference", smallest, values)


spread = [np.log(himmelblau.trace.max() / himmelblau.trace.min())]
exact = Effect(
    "toy", "none", "himmelblau", "hessian_trace_exact", "ratio", WORDS["smallest"]["ratio"], spread
)
c1 = judge("C1", [exact]).assign(seeds=0)
levels = stopped[stopped.standardised].groupby("stop_at_loss")
levelled = [follows(f"standardised, at loss {loss:g}", runs) for loss, runs in levels]
c2 = judge("C2", [follows("raw, at equal epochs", final[~final.standardised]), *levelled])

paper.findings(pd.concat([c1, c2]))
paper.text(
    "finding_C1",
    "C1 needs no test. Himmelblau's four minima have the same value, and the largest of their "
    f"Hessians' traces is {span(c1)} the smallest.",
)
paper.text("finding_C2", told(c2))
paper.value("himmelblau", c1)
paper.value("toy_raw", c2[:1])
paper.value("toy_loss", " or ".join(f"{loss:g}" for loss in settings.standardised_target_losses))
paper.value("toy_levelled", c2[1:])

# %%
paper.save()
