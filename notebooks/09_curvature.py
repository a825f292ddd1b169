# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Curvature
#
# The paper's three measures are not the ones that most of the field uses. Does its result hold for
# the Hessian's top eigenvalue and trace (C13)? Does SAM at least lower the worst loss nearby, which
# is what it optimises (C14)? Might it flatten by some measures and sharpen by others?
#
# *Sharpness* is how fast the training loss rises around the trained weights. The paper measures it
# in three ways: the Fisher-Rao norm, SAM sharpness and relative flatness. In each, larger is
# sharper. The *Hessian* holds the loss's second derivatives in the weights. *Adaptive sharpness* is
# the average or the worst rise in loss when each weight moves in proportion to its size. A
# *condition* is one way to train: the *baseline*, augmentation or weight decay, each without and
# with *SAM* (sharpness-aware minimisation, which takes each gradient a distance ρ uphill).

# %% tags=["parameters"]
profile = "quick"  # a shipped profile's name, or a YAML file
seeds = None  # such as "10,11"; None takes the profile's
out = None  # the output folder; None is paper/<profile>

# %%
import numpy as np
import pandas as pd

from flatsharp.report import (
    SHARPNESS,
    compare,
    describe,
    label,
    paired_cells,
    plot_against,
    plot_conditions,
    summarise,
)
from flatsharp.report.claims import decide, sam_pairs
from flatsharp.report.findings import against_controls, by_level, judge, paired
from flatsharp.report.sentences import each, span, told
from flatsharp.report.tables import Table
from flatsharp.sections import open_section

study, paper = open_section("curvature", profile, seeds, out)
settings = study.profile.curvature

# %% tags=["plan"]
HESSIAN = ["hessian_top_eigenvalue", "hessian_trace"]
ADAPTIVE = ["adaptive_sharpness", "adaptive_sharpness_worst"]
OTHERS = ["fisher_rao_exact", "sam_sharpness_linear", "gradient_norm", "weight_norm"]
MEASURES = [*SHARPNESS, *HESSIAN, *ADAPTIVE, *OTHERS]

base, sweep_settings = study.baseline(), study.profile.rho_sweep
specs = study.conditions(study.seeds(settings))
swept = [
    base.replace(rho=r, seed=s)
    for r in sorted(sweep_settings.radii)
    for s in study.seeds(sweep_settings)
]
probes = study.probes(*MEASURES)
rescalings = [
    study.probe(m).variant("rescaled", rescale=settings.rescale) for m in ["loss", *MEASURES]
]
runs, sweep, rescaled = study.gather(
    (specs, probes),
    (swept, study.probes(*SHARPNESS, *HESSIAN, *ADAPTIVE)),
    (specs[:1], probes + rescalings * (base.model == "resnet18")),
)
paper.runs(runs, sweep, rescaled)

# %% [markdown]
# ## The six conditions


# %%
def reliability_note(frame: pd.DataFrame) -> str:
    """How far the two estimates of the Hessian can be trusted."""
    text = ""
    if "hessian_top_eigenvalue_converged" in frame:
        converged = frame.hessian_top_eigenvalue_converged.dropna()
        text += f" Lanczos converged in {int(converged.sum())} of {len(converged)} runs."
    if "hessian_trace_stderr" in frame:
        error = (frame.hessian_trace_stderr / frame.hessian_trace.abs()).median()
        text += f" The median standard error of one run's trace is {error:.0%}."
    return text


hessian_cells = paired_cells(runs, HESSIAN)
marks = pd.concat(
    [
        decide(c)
        for c in (paired_cells(runs, SHARPNESS), hessian_cells, paired_cells(runs, ADAPTIVE))
    ]
)
table = summarise(runs, "condition", [*SHARPNESS, *HESSIAN, *ADAPTIVE], marks)
paper.table(
    "curvature",
    table,
    f"Curvature beside the paper's measures. {describe(runs)}.{reliability_note(runs)}",
)
table = summarise(runs, "condition", ["loss", *OTHERS], decide(paired_cells(runs, OTHERS)))
paper.table(
    "curvature_norms", table, "Norms of the same runs, which could drive the other measures."
)
figure = plot_conditions(runs, [*HESSIAN, *ADAPTIVE], columns=4)
c13 = judge("C13", against_controls(runs, "hessian_trace"))
caption = f"Regularisers change the Hessian's trace by {span(c13)}. " * bool(span(c13))
caption += "The Hessian and adaptive measures of every run; bars are medians."
paper.figure("curvature", figure, caption)
cells = paper.claim("C13", hessian_cells)

# %% [markdown]
# ## What SAM alone changes
#
# Each SAM condition is compared with the same condition without SAM.

# %%
pairs = sam_pairs(runs, runs)
effects = decide(cell for group, a, b in pairs for cell in compare(a, b, MEASURES, group))
if len(effects):
    ratio = np.exp(effects.effect).where(effects.test.str.endswith("log ratio"))
    arrow = effects.outcome.map({"for": "↑", "against": "↓", "neither": ""})
    effects = effects.assign(
        ratio=ratio, shown=arrow + ratio.map("{:.3g}".format).replace("nan", "–")
    )
    data, shown = (
        effects.pivot(index="measure", columns="group", values=values)
        .loc[MEASURES, effects.group.unique()]
        .reset_index()
        for values in ("ratio", "shown")
    )
    caption = (
        "Each measure with SAM, as a multiple of the same condition without it (geometric mean "
        "over seeds). ↑ and ↓ mark significant changes, corrected over this table."
    )
    paper.table(
        "sam_effects", Table(data, shown.assign(measure=shown.measure.map(label)), left=1), caption
    )

    def moved(cells: pd.DataFrame, outcome: str) -> str:
        found = cells.measure[cells.outcome == outcome]
        if len(found) == len(MEASURES):
            return "every measure"
        return ", ".join(found.map(label)) or "no measure"

    sentences = [
        f"{group}, against the same without SAM: significantly higher in {moved(cells, 'for')}; "
        f"lower in {moved(cells, 'against')}."
        for group, cells in effects.groupby("group", sort=False)
    ]
    paper.text("sam_effects", " ".join(sentences))
worst = {"adaptive_sharpness_worst": -1}
cells = paper.claim("C14", [cell for group, a, b in pairs for cell in compare(a, b, worst, group)])

# %%
caption = f"Curvature against SAM's radius. {describe(sweep)}.{reliability_note(sweep)}"
change = span(judge("", by_level(sweep, "rho", "hessian_trace")))
result = f"SAM's radius changes the Hessian's trace by {change}. " * bool(change)
paper.figure(
    "curvature_rho",
    plot_against(sweep, "rho", [*HESSIAN, "fisher_rao", *ADAPTIVE, "relative_flatness"]),
    f"{result}{caption} Dots are runs; lines join medians.",
)
paper.table("curvature_rho", summarise(sweep, "rho", [*SHARPNESS, *HESSIAN, *ADAPTIVE]), caption)

# %% [markdown]
# ## The same function, other weights
#
# In each residual block, multiply the batch norm before the inner ReLU by a factor, and divide the
# convolution after it (Dinh et al., 2017). The network computes what it did before, so a measure
# that moves describes the parameters and not the function.

# %%
if base.model == "resnet18":
    run, names = rescaled.iloc[0], ["loss", *MEASURES]
    table = pd.DataFrame(
        [(m, run[m], run[f"{m}_rescaled"]) for m in names], columns=["measure", "before", "after"]
    ).dropna()
    table = table.assign(ratio=table.after / table.before)
    table = table.assign(unchanged=(table.ratio - 1).abs() < 0.01)
    caption = (
        f"One run ({label(run.condition)}, seed {run.seed}) before and after a function-preserving "
        f"rescaling by {settings.rescale:g}. Unchanged means within 1%."
    )
    paper.table("rescaling", table, caption)

# %% [markdown]
# ## What we found
#
# An *effect* is the geometric mean over seeds of a run's ratio to its control. The brackets hold
# Student's 95% interval. Under five seeds there is none, and no test. A ratio within 1.25, or a
# difference within two points, is too small to matter. The runs here may differ in their loss, so
# C14 gets its finding in `minima`, where they do not.

# %%
loss, trace, nearby = (
    judge("", [paired(a, b, measure) for _, a, b in pairs], -1)
    for measure in ("loss", "hessian_trace", "adaptive_sharpness_worst")
)
paper.findings(c13)
paper.text("finding_C13", told(c13))
paper.text(
    "finding_sam_alone",
    f"Against the same condition without SAM. The training loss: {each(loss)}. The Hessian's "
    f"trace: {each(trace)}. Worst-case adaptive sharpness: {each(nearby)}.",
)
paper.value("hessian", c13)
paper.value("augment_sam_loss", loss[loss.condition == "augment_sam"])
paper.value("augment_sam_trace", trace[trace.condition == "augment_sam"])

# %%
paper.save()
