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
#
# *Sharpness* is how fast the training loss rises around the trained weights. The paper measures it
# in three ways: the Fisher-Rao norm, SAM sharpness and relative flatness. In each, larger is
# sharper, and relative flatness decides our findings. A *condition* is one way to train: the
# *baseline*, augmentation or weight decay, each without and with *SAM* (sharpness-aware
# minimisation, which takes each gradient a distance ρ uphill).
#
# On the test set, the *gap* is training less test accuracy; *ECE* (expected calibration error) is
# how far confidence is from accuracy; *corruption accuracy* is on noisy, blurred and other damaged
# images; and *disagreement* is how often two seeds predict differently. *PGD* (projected gradient
# descent) is an attack that moves each pixel by at most a radius.

# %% tags=["parameters"]
profile = "quick"  # a shipped profile's name, or a YAML file
seeds = None  # such as "10,11"; None takes the profile's
out = None  # the output folder; None is paper/<profile>

# %%
from collections.abc import Iterator
from dataclasses import replace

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
from flatsharp.report.findings import against_controls, judge, paired
from flatsharp.report.sentences import each, span, told
from flatsharp.report.statistics import Result, is_reversal, partial_correlation_test, slope_test
from flatsharp.report.text import number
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
levelled = span(judge("", against_controls(scaled, "relative_flatness")))
caption = f"At one training loss, regularisers change relative flatness by {levelled}. " * bool(
    levelled
)
caption += "Sharpness with the logits scaled to that loss; bars are medians."
paper.figure("equal_loss", plot_conditions(scaled, SHARPNESS), caption)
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
# paradox. So we fit the slope of the gap on log sharpness twice, over all runs and within
# conditions. It is a *reversal* only if both 95% intervals exclude zero, on opposite sides.


# %%
def slopes_of(measure: str) -> tuple[Result, Result]:
    sound = runs[runs[measure] > 0].dropna(subset="generalisation_gap")
    x, y = np.log10(sound[measure]), sound.generalisation_gap
    return slope_test(x, y), slope_test(x, y, sound.condition)


slopes = {measure: slopes_of(measure) for measure in SHARPNESS}
rows = [
    (m, a.effect, a.low, a.high, b.effect, b.low, b.high, is_reversal(a, b))
    for m, (a, b) in slopes.items()
]
columns = [f"{way}{end}" for way in ("pooled", "within") for end in ("", "_low", "_high")]
caption = (
    "The slope of the generalisation gap, in points for a tenfold rise in sharpness, over all runs "
    f"and within conditions, with 95% intervals ({runs.seed.nunique()} seeds)."
)
paper.table("stratified", pd.DataFrame(rows, columns=["measure", *columns, "reversal"]), caption)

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
# the scale of the logits. Both are correlated with sharpness given the loss.


# %%
def given_loss(complexity: str) -> Iterator[Cell]:
    for measure in SHARPNESS:
        sound = runs.dropna(subset=[measure, complexity, "loss"])
        result = partial_correlation_test(sound[measure], sound[complexity], sound.loss, sound.seed)
        yield cell(label(complexity), measure, +1, result)


table = summarise(runs, "condition", COMPLEXITY, decide(paired_cells(runs, COMPLEXITY)))
paper.table("complexity", table, f"Function complexity on test images. {describe(runs)}.")
figure = plot_scatter(scaled, COMPLEXITY, SHARPNESS, height=1.6)
crossings = judge("", against_controls(runs, "boundary_crossings"))
caption = f"Regularisers change boundary crossings by {span(crossings)}. " * bool(span(crossings))
caption += "Sharpness, with the logits scaled to one training loss, against complexity."
paper.figure("complexity", figure, caption)

table = pd.concat([decide(given_loss(complexity)) for complexity in COMPLEXITY])
names = {"group": "complexity", "effect": "correlation", "n": "seeds", "p_adjusted": "corrected_p"}
table = table.rename(columns=names)[
    ["complexity", "measure", "seeds", "correlation", "corrected_p"]
]
caption = "Spearman's correlation of sharpness with complexity, given log loss, within seeds."
paper.table("complexity_correlations", table, caption)
cells = paper.claim("C16", given_loss("boundary_crossings"))

# %% [markdown]
# ## What we found
#
# An *effect* pairs each run with its seed's control: the geometric mean of the ratios, or for
# accuracy the mean difference. The brackets hold Student's 95% interval. Under five seeds there is
# none, and no test. A ratio within 1.25, or a difference within two points, is too small to matter.
# Runs stopped early are at no minimum, so C11 is only described. C15 and C16 get their findings in
# `minima`.

# %%
early = stopped.assign(
    relative_flatness=stopped.relative_flatness.where(stopped.outcome == "finished")
)
c11 = judge(
    "C11", [replace(e, testable=False) for e in against_controls(early, "relative_flatness")]
)
c12 = judge("C12", [paired(a, b, "test_accuracy") for _, a, b in sam_pairs(with_sam, doubled)])
paper.findings(pd.concat([c11, c12]))
paper.text("finding_C11", told(c11))
paper.text("finding_C12", told(c12))

pooled, within = (
    f"{number(s.effect)} points ({number(s.low)} to {number(s.high)})" * bool(np.isfinite(s.effect))
    for s in slopes["relative_flatness"]
)
reversal = is_reversal(*slopes["relative_flatness"])
text = (
    f"With ten times the relative flatness, the gap changes by {pooled} over all runs, and by "
    f"{within} within conditions: {'a' if reversal else 'no'} reversal. "
) * bool(pooled and within)
paper.text("finding_simpson", f"{text}Boundary crossings: {each(crossings)}.")

paper.value("common_loss", f"{common:g}")
paper.value("early", c11)
paper.value("early_vanishes", len(c11) > 0 and ((c11.high < c11.smallest) & (c11.seeds >= 5)).all())
paper.value("equal_compute", c12)
paper.value("crossings_as_trained", crossings)
paper.value("simpler", (crossings.finding == "reversed").any())
paper.value("pooled_slope", pooled)
paper.value("within_slope", within)
paper.value("simpson", reversal if pooled and within else None)

# %%
paper.save()
