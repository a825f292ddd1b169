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

# %% tags=["parameters"]
profile = "quick"  # a shipped profile's name, or a YAML file
seeds = None  # such as "10,11"; None takes the profile's
out = None  # the output folder; None is paper/<profile>

# %%
import pandas as pd

from flatsharp.report import SHARPNESS, describe, paired_cells, plot_against, summarise
from flatsharp.report.claims import decide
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
            f"{caption} Dots are runs; lines join medians.",
        )
        paper.claim("C7", cells)

# %%
paper.save()
