# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Random labels
#
# A network that memorises random labels must learn a more complex function. Is its minimum
# sharper (C6)?
#
# Each run is measured twice: on the labels it was trained on, where it is at a minimum, and on the
# true labels, as the released code does, where it is not. The claim is decided on the first.

# %% tags=["parameters"]
profile = "quick"  # a shipped profile's name, or a YAML file
seeds = None  # such as "10,11"; None takes the profile's
out = None  # the output folder; None is paper/<profile>

# %%
from flatsharp.report import SHARPNESS, describe, plot_against, summarise, trend_cells
from flatsharp.report.views import long_form
from flatsharp.sections import open_section

study, paper = open_section("random_labels", profile, seeds, out)
settings = study.profile.random_labels

# %% tags=["plan"]
base = study.baseline()
base = base.replace(epochs=settings.epochs or base.epochs, label_noise_seed=settings.noise_seed)
specs = [
    base.replace(label_noise=share, seed=seed)
    for share in sorted(settings.shares)
    for seed in study.seeds(settings)
]
MEASURES = ["loss", *SHARPNESS]
on_true = [study.probe(measure).variant("true_labels", labels="true") for measure in MEASURES]
runs = study.results(specs, [*study.probes(*SHARPNESS), *on_true])
paper.runs(runs)

# %%
both = long_form(
    runs, MEASURES, "measured_on", {"": "labels trained on", "true_labels": "true labels"}
)
figure = plot_against(both, "label_noise", SHARPNESS, series="measured_on")
caption = f"Sharpness against the share of labels redrawn at random. {describe(runs)}."
key = "Dots are runs; lines join medians. Relative flatness does not use the labels."
paper.figure("random_labels", figure, f"{caption} {key}")

fitted = (
    f"{(runs.train_accuracy == 1).sum()} of {len(runs)} runs fit all the labels they were given."
)
table = summarise(
    both, ["measured_on", "label_noise"], ["train_accuracy", "test_accuracy", *MEASURES]
)
paper.table(
    "random_labels", table, f"{caption} {fitted} Train accuracy is on those labels throughout."
)
cells = paper.claim("C6", trend_cells(runs, "label_noise", SHARPNESS))

# %%
paper.save()
