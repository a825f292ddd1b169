# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Sharpness or confidence?
#
# **How much of a network's sharpness is only the training loss that it has left?**
#
# This notebook reads what the others saved, and sets three things side by side: sharpness against
# the loss, the effects before and after the losses are made equal, and what is left against
# accuracy. We chose these comparisons after seeing the results. [Methods](00_methods.ipynb) defines
# the terms.

# %% tags=["parameters"]
profile = "laptop"  # a name, a YAML file, or a mapping with `extends`
seeds = None  # such as "10,11"; None takes the profile's, here and below
out = None  # the folder for the results; None is paper/<profile>

# %%
import numpy as np
import pandas as pd
from scipy import stats

from flatsharp.report import (
    SHARPNESS,
    against_controls,
    by_level,
    draw_effects,
    in_words,
    judge,
    label,
    measure_axis,
    panels,
    published,
    style,
)
from flatsharp.sections import LeftOut, open_section

study, paper = open_section("confidence", profile, seeds, out)
saved, findings, minima = map(paper.saved, ("runs", "findings", "minima"))
if "training" not in set(saved.notebook):
    raise LeftOut("`training` has not saved its runs in this folder")

# %% [markdown]
# ## Sharpness against the loss
#
# We take every run of the main network that has all three measures: at every setting, radius and
# share of random labels, and with those stopped early. A run is *fitted* if it gets at least 99% of
# its training set right. Pooling the two kinds would flatter the line, so each gets its own.

# %%
main = saved[(saved.dataset == study.profile.main[0]) & (saved.model == study.profile.main[1])]
runs = main[(main[["loss", *SHARPNESS]] > 0).all(axis=1)].drop_duplicates("run_id")
fitted = runs.train_accuracy >= 0.99


def line(name: str, own: pd.DataFrame, x: str, y: str) -> dict[str, object]:
    """A straight line through the logarithms of two columns."""
    row = {"runs_that_are": name, "measure": y, "against": x, "runs": len(own)}
    if own[x].nunique() < 3:
        return row | {"slope": np.nan, "variance_explained": np.nan}
    fit = stats.linregress(np.log(own[x]), np.log(own[y]))
    return row | {"slope": fit.slope, "variance_explained": fit.rvalue**2}


groups = {"fitted": runs[fitted], "unfitted": runs[~fitted], "either": runs}
rows = [line(name, own, "loss", m) for name, own in groups.items() for m in SHARPNESS]
# The paper gives no loss for these. Its Fisher-Rao norm depends on the probabilities alone.
theirs = pd.concat(
    [
        published("rho_sweep"),
        published("training").query("condition == 'augment_sam' and dataset == 'cifar10'"),
    ]
)
rows.append(line("published", theirs, "fisher_rao", "relative_flatness_summed"))
lines = pd.DataFrame(rows)
caption = (
    "Lines through the logarithms, for the main network's runs and for the paper's eight published "
    "settings of ResNet-18 on CIFAR-10. A fitted run gets at least 99% of its training set right."
)
paper.table("confidence", lines, caption)

# %% [markdown]
# ## What is left at equal loss, and does it go with accuracy?

# %%
as_trained = findings[findings.claim == "C3"] if len(findings) else judge("", [])
at_minimum = judge("", [])
if len(minima):
    task = minima[
        minima.minimum
        & (minima.dataset == minima.dataset.iloc[0])
        & (minima.model == minima.model.iloc[0])
    ]
    plain = task[(task.condition == "baseline") & (task.arm == "conditions")]
    BOTH = ["relative_flatness", "test_accuracy"]
    cells = against_controls(task[task.arm.isin(["conditions", "push"])], *BOTH)
    cells += by_level(pd.concat([plain, task[task.arm == "radius"]]), "rho", *BOTH)
    cells += by_level(pd.concat([plain, task[task.arm == "noise"]]), "label_noise", *BOTH)
    at_minimum = judge("", cells)
sharper, better = (
    at_minimum[at_minimum.measure == m] for m in ("relative_flatness", "test_accuracy")
)
levelled = sharper[sharper.condition.isin(as_trained.condition)]

figure, (left, middle, right) = panels(3, height=2.5, width_ratios=[1, 0.85, 1.25])
left.plot(runs.loss[fitted], runs.relative_flatness[fitted], ".", color="#0072B2", label="Fitted")
left.plot(
    runs.loss[~fitted],
    runs.relative_flatness[~fitted],
    "x",
    ms=3,
    mew=0.6,
    color="#D55E00",
    label="Not fitted",
)
measure_axis(left, "x", "loss", runs.loss)
measure_axis(left, "y", "relative_flatness", runs.relative_flatness)
left.set(title="a. Sharpness against the loss", ylabel="Sharpness (relative flatness)")
left.legend(loc="upper left", handletextpad=0)

draw_effects(middle, {"As trained": as_trained, "Equal loss": levelled})
middle.set(title="b. Effect on sharpness", xlabel="Sharpness, over the baseline's")
middle.set_yticks(
    middle.get_yticks(), [t.get_text().replace(" + ", "\n+ ") for t in middle.get_yticklabels()]
)
middle.legend(loc="lower right", handletextpad=0, borderaxespad=0)

for x, y in zip(sharper.itertuples(), better.itertuples(), strict=True):
    look = style(x.condition)
    right.plot([x.low_alone, x.high_alone], [100 * y.effect] * 2, color=look["color"], lw=0.7)
    right.plot([x.effect] * 2, [100 * y.low_alone, 100 * y.high_alone], color=look["color"], lw=0.7)
    right.plot(x.effect, 100 * y.effect, linestyle="", **look)
right.axhline(0, color="0.6", lw=0.6, zorder=0)
right.axvline(1, color="0.6", lw=0.6, zorder=0)
right.set(
    title="c. Effects at equal loss",
    xlabel="Sharpness, over the control's",
    ylabel="Test accuracy, points",
)
if sharper.effect.notna().any():
    right.set_xscale("log", base=2)
    right.xaxis.set_major_formatter("×{x:g}")
    right.legend(loc="lower left", fontsize=6, handletextpad=0, labelspacing=0.2, borderaxespad=0)
caption = (
    f"a: The {len(runs)} runs of {label(study.profile.main[1])} on {label(study.profile.main[0])}. "
    "b: Each regulariser against the baseline, in the main table and among the minima of equal "
    "loss, which have a set-up of their own. c: Each change against its control, among those "
    "minima. Bars are 95% intervals."
)
paper.figure("confidence", figure, caption)

# %% [markdown]
# ## The answer

# %%
explained = lines[lines.measure == "relative_flatness"].set_index("runs_that_are")
shares = [
    f"{row.variance_explained:.0%} among the {row.runs} {name} runs"
    for name, row in explained[:2].dropna().iterrows()
]

paper.save()
paper.answer(
    "Of the variance of log relative flatness, the loss explains "
    f"{' and '.join(shares) or 'an unknown share'}.",
    "The largest effect of a regulariser is "
    f"{in_words(as_trained.nlargest(1, 'effect'), 'condition')} as trained,",
    f"and {in_words(levelled.nlargest(1, 'effect'), 'condition')} at equal loss.",
)
