# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Augmented or standard data
#
# An augmented run minimises the loss on augmented images, so the plain training set is not quite
# its objective. Is it sharper than the baseline on both (C7)?
#
# *Standard* is the plain training set. *Frozen* is one draw of the augmentation, kept for the whole
# measurement. *Redrawn* is the released code's way, a new draw at every pass. There SAM sharpness
# subtracts losses on different images, so it is shown but is no part of the claim.
#
# *Sharpness* is how fast the training loss rises around the trained weights. The paper measures it
# in three ways: the Fisher-Rao norm, SAM sharpness and relative flatness. In each, larger is
# sharper, and relative flatness decides our findings. *SAM* (sharpness-aware minimisation) takes
# each gradient a distance ρ uphill. The *baseline* has neither augmentation nor SAM.

# %% tags=["parameters"]
profile = "quick"  # a shipped profile's name, or a YAML file
seeds = None  # such as "10,11"; None takes the profile's
out = None  # the output folder; None is paper/<profile>

# %%
import pandas as pd

from flatsharp.report import SHARPNESS, describe, label, paired_cells, plot_against, summarise
from flatsharp.report.claims import decide
from flatsharp.report.findings import judge, paired
from flatsharp.report.sentences import span, told
from flatsharp.report.views import long_form
from flatsharp.sections import open_section

study, paper = open_section("augmented_sharpness", profile, seeds, out)
settings = study.profile.augmented_sharpness

# %% tags=["plan"]
main = study.profile.main
pairs = dict.fromkeys([main, *(p for p in study.pairs(main[0]) if p[1] in ("resnet18", "vgg19"))])
specs = [
    spec
    for pair in pairs
    for spec in study.conditions(
        study.seeds(settings) if pair == main else study.pair_seeds(*pair), *pair
    )
]
MEASURES = ["loss", *SHARPNESS]
drawn = [
    study.probe(m).variant(way, augmentation=way) for way in ("frozen", "redrawn") for m in MEASURES
]
baselines, augmented = study.gather(
    ([spec for spec in specs if spec.condition == "baseline"], study.probes(*SHARPNESS)),
    ([spec for spec in specs if spec.augment], [*study.probes(*SHARPNESS), *drawn]),
)
paper.runs(baselines, augmented)

# %%
ways = {"": "standard", "frozen": "frozen", "redrawn": "redrawn"}
runs = pd.concat(
    [baselines.assign(measured_on="standard"), long_form(augmented, MEASURES, "measured_on", ways)]
)
own = runs[(runs.model == main[1]) & (runs.measured_on != "redrawn")]
c7 = judge(
    "C7",
    [
        paired(treated, own[~own.augment], "relative_flatness", f"{label(name)} ({way})")
        for (name, way), treated in own[own.augment].groupby(["condition", "measured_on"])
    ],
)
result = f"Augmentation changes relative flatness by {span(c7)}, on standard or frozen data. "
for model, group in runs.groupby("model", sort=False):
    cells = [
        cell
        for way in ("standard", "frozen")
        for cell in paired_cells(
            group[(group.measured_on == way) | ~group.augment], SHARPNESS, f", {way}"
        )
    ]
    caption = f"Sharpness by the data it is measured on. {describe(group)}."
    table = summarise(group, ["condition", "measured_on"], MEASURES, decide(cells))
    paper.table(f"augmented_{model}", table, caption)
    if model == main[1]:
        paper.figure(
            "augmented_sharpness",
            plot_against(group, "measured_on", SHARPNESS, "condition"),
            f"{result * bool(span(c7))}{caption} Dots are runs; lines join medians.",
        )
        paper.claim("C7", cells)

# %% [markdown]
# ## What we found
#
# An *effect* is the geometric mean over seeds of a run's ratio to its baseline. The brackets hold
# Student's 95% interval. Under five seeds there is none, and no test. A ratio within 1.25, or a
# difference within two points, is too small to matter.

# %%
paper.findings(c7)
paper.text("finding_C7", told(c7))
paper.value("augmented", c7)

# %%
paper.save()
