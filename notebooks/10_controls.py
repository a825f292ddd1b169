# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Controls
#
# The paper's reviewers asked whether its sharpness is more than the training loss that a
# regularised run has left (C11), whether SAM only gains from twice the compute (C12), whether the
# robustness extends to attacks (C15), and what "function complexity" is, measured (C16).

# %% tags=["parameters"]
profile = "quick"  # a shipped profile's name, or a YAML file
seeds = None  # such as "10,11"; None takes the profile's
out = None  # the output folder; None is paper/<profile>

# %%
from collections.abc import Iterator

import numpy as np
import pandas as pd

from flatsharp.report import (
    RELIABILITY,
    SHARPNESS,
    compare,
    describe,
    label,
    paired_cells,
    plot_conditions,
    plot_scatter,
    summarise,
)
from flatsharp.report.claims import Cell, cell, decide, sam_pairs
from flatsharp.report.statistics import partial_correlation_test
from flatsharp.report.views import long_form
from flatsharp.sections import open_section

study, paper = open_section("controls", profile, seeds, out)
settings = study.profile.controls

# %% [markdown]
# The controls that only measure take every run of the main table. The two that train again take
# this section's seeds, which are the main table's unless the profile gives fewer.

# %% tags=["plan"]
COMPLEXITY = ["boundary_crossings", "input_jacobian_norm"]
PGD = {f"adversarial_accuracy_{radius}": radius for radius in settings.pgd_radii}
common = settings.common_loss

usual = study.probes(*SHARPNESS, "ece", "corruption_accuracy", "predictions")
attacks = [
    study.probe("adversarial_accuracy", column, radius=radius) for column, radius in PGD.items()
]
scalings = [
    study.probe(m).variant("scaled", match_loss=common) for m in ["logit_scale", "loss", *SHARPNESS]
]
again = study.conditions(study.seeds(settings))

runs, stopped, with_sam, doubled = study.gather(
    (study.conditions(study.seeds()), [*usual, *map(study.probe, COMPLEXITY), *attacks, *scalings]),
    ([spec.replace(stop_at_loss=common) for spec in again], study.probes(*SHARPNESS)),
    ([spec for spec in again if spec.rho], usual),
    ([spec.replace(epochs=2 * spec.epochs) for spec in again if not spec.rho], usual),
)
paper.runs(runs, stopped, with_sam, doubled)

# %% [markdown]
# ## Equal training loss
#
# Two ways to level the loss. Stop each run where it first reaches a common loss; or take each
# finished run and scale its logits down, which changes no prediction, until it has that loss.


# %%
def shortfall(frame: pd.DataFrame, missed: pd.Series) -> str:
    """Name the runs that could not reach the common loss."""
    groups = frame[missed & (frame.outcome != "diverged")].groupby("condition", sort=False).seed
    names = [
        f"{label(condition)} (seed {', '.join(map(str, group))})" for condition, group in groups
    ]
    return (
        f"These could not reach it: {'; '.join(names)}."
        if names
        else "Every run that did not diverge reached it."
    )


scaled = long_form(runs, ["logit_scale", "loss", *SHARPNESS], "levelled_by", {"scaled": "scaling"})
missed = scaled.logit_scale.isna()
scaled = scaled.assign(
    outcome=scaled.outcome.mask(missed & (scaled.outcome == "finished"), "missed_target")
)
cells = paired_cells(stopped[stopped.outcome == "finished"], SHARPNESS, ", stopped")
cells += paired_cells(scaled, SHARPNESS, ", scaled")
decided = decide(cells)


def marks(arm: str) -> pd.DataFrame:
    return decided.assign(group=decided.group.astype(str).str.removesuffix(f", {arm}"))


table = summarise(
    stopped, "condition", ["epochs_trained", "loss", "test_accuracy", *SHARPNESS], marks("stopped")
)
note = shortfall(stopped, stopped.outcome != "finished")
paper.table(
    "equal_loss_stopped",
    table,
    f"{describe(stopped)}, but stopped on first reaching a training loss of {common:g}. {note}",
)

table = summarise(scaled, "condition", ["logit_scale", *SHARPNESS], marks("scaled"))
note = shortfall(scaled, missed)
paper.table(
    "equal_loss_scaled",
    table,
    f"Logits scaled down to a training loss of {common:g}. {note} {describe(runs)}.",
)
paper.figure(
    "equal_loss",
    plot_conditions(scaled, SHARPNESS),
    "Sharpness with the logits scaled to one training loss; bars are medians.",
)
cells = paper.claim("C11", cells)

# %% [markdown]
# ## Equal compute
#
# A step of SAM costs two gradients, so its rival gets twice the epochs.

# %%
expected = dict.fromkeys(SHARPNESS, +1) | RELIABILITY
cells = [c for group, a, b in sam_pairs(with_sam, doubled) for c in compare(a, b, expected, group)]
both = pd.concat([doubled, with_sam])
both = both.sort_values(["weight_decay", "augment", "rho"], kind="stable")
marked = decide(cells).assign(
    group=lambda frame: frame.group.astype(str) + f", {study.baseline().epochs}"
)
table = summarise(both, ["condition", "epochs"], ["loss", *RELIABILITY, *SHARPNESS], marked)
paper.table(
    "equal_compute", table, f"SAM against the row above it, at equal compute. {describe(both)}."
)
cells = paper.claim("C12", cells)

# %% [markdown]
# ## Pooled or stratified
#
# Sharpness may go with a smaller gap across conditions and with a larger one inside each: Simpson's
# paradox. A reversal is flagged when the pooled correlation and the mean of those within conditions
# have opposite signs.


# %%
def correlation(frame: pd.DataFrame, measure: str) -> float:
    pair = frame[[measure, "generalisation_gap"]].dropna()
    enough = len(pair) >= 3 and (pair.nunique() > 1).all()
    return pair.corr("spearman").iloc[0, 1] if enough else np.nan


rows = []
for measure in SHARPNESS:
    within = pd.Series(
        {c: correlation(group, measure) for c, group in runs.groupby("condition", sort=False)}
    )
    pooled = correlation(runs, measure)
    reversal = bool(pooled * within.mean() < 0) if within.notna().any() else None
    rows.append(
        {
            "measure": measure,
            "pooled": pooled,
            **within,
            "mean_within": within.mean(),
            "reversal": reversal,
        }
    )
caption = (
    "Spearman's correlation of sharpness with the generalisation gap, over all runs and within "
    f"each condition ({runs.seed.nunique()} seeds). These are descriptions, not tests."
)
paper.table("stratified", pd.DataFrame(rows), caption)

# %% [markdown]
# ## Attacks

# %%
cells = paired_cells(runs, list(PGD))
table = summarise(runs, "condition", ["test_accuracy", *PGD], decide(cells))
paper.table(
    "adversarial", table, f"Test accuracy under PGD, by the attack's radius. {describe(runs)}."
)
cells = paper.claim("C15", cells)

# %% [markdown]
# ## The thesis: does sharpness follow complexity?
#
# Complexity is measured on test images, in two ways: how often the prediction changes along lines
# between images, and the norm of the input Jacobian. The first is blind to the parameters and to
# the scale of the logits, and decides the claim. Both are correlated with sharpness given the loss.


# %%
def given_loss(complexity: str) -> Iterator[Cell]:
    for measure in SHARPNESS:
        sound = runs.dropna(subset=[measure, complexity, "loss"])
        result = partial_correlation_test(sound[measure], sound[complexity], sound.loss, sound.seed)
        yield cell(label(complexity), measure, +1, result)


table = summarise(runs, "condition", COMPLEXITY, decide(paired_cells(runs, COMPLEXITY)))
paper.table("complexity", table, f"Function complexity on test images. {describe(runs)}.")
figure = plot_scatter(scaled, COMPLEXITY, SHARPNESS, height=1.6)
paper.figure(
    "complexity",
    figure,
    "Sharpness, with the logits scaled to one training loss, against complexity.",
)

table = pd.concat([decide(given_loss(complexity)) for complexity in COMPLEXITY])
names = {"group": "complexity", "effect": "correlation", "n": "seeds", "p_adjusted": "corrected_p"}
table = table.rename(columns=names)[
    ["complexity", "measure", "seeds", "correlation", "corrected_p"]
]
caption = "Spearman's correlation of sharpness with complexity, given log loss, within seeds."
paper.table("complexity_correlations", table, caption)
cells = paper.claim("C16", given_loss("boundary_crossings"))

# %%
paper.save()
