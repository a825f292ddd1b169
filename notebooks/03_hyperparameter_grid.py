# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Batch size and learning rate
#
# Is the main table's result an accident of one batch size and one rate? This notebook repeats the
# six conditions over a grid of both, and draws the paper's Figure 1 from all the minima.
# `findings` collects these runs for C8.
#
# *Sharpness* is how fast the training loss rises around the trained weights. The paper measures it
# in three ways: the Fisher-Rao norm, SAM sharpness and relative flatness. In each, larger is
# sharper, and relative flatness decides our findings. A *condition* is one way to train: the
# *baseline*, augmentation or weight decay, each without and with *SAM* (sharpness-aware
# minimisation, which takes each gradient a distance ρ uphill).
#
# On the test set, the *gap* is training less test accuracy; *ECE* (expected calibration error) is
# how far confidence is from accuracy; *corruption accuracy* is on noisy, blurred and other damaged
# images; and *disagreement* is how often two seeds predict differently.

# %% tags=["parameters"]
profile = "quick"  # a shipped profile's name, or a YAML file
seeds = None  # such as "10,11"; None takes the profile's
out = None  # the output folder; None is paper/<profile>

# %%
from itertools import product

from flatsharp.report import RELIABILITY, SHARPNESS, describe, paired_cells, plot_scatter, summarise
from flatsharp.report.claims import decide
from flatsharp.report.findings import against_controls, judge
from flatsharp.report.sentences import each
from flatsharp.report.statistics import variance_explained
from flatsharp.report.text import percentages
from flatsharp.sections import open_section

study, paper = open_section("hyperparameter_grid", profile, seeds, out)
settings = study.profile.hyperparameter_grid

# %% tags=["plan"]
dataset, main_model = study.profile.main
models = [model for model in settings.models if (dataset, model) in study.profile.pairs]
specs = [
    spec.replace(batch_size=batch_size, learning_rate=rate)
    for model in models or [main_model]
    for batch_size, rate in product(settings.batch_sizes, settings.learning_rates)
    for spec in study.conditions(study.seeds(settings), dataset, model)
]
runs = study.results(specs, study.probes(*SHARPNESS, "ece", "corruption_accuracy", "predictions"))
paper.runs(runs)

# %% [markdown]
# If flat minima generalised better, sharpness would rise with the gap in the left column. The
# right column asks whether sharpness is more than the training loss that is left.

# %%
first = runs[runs.model == runs.model.iloc[0]]
explained = percentages(variance_explained(first, "loss", measure) for measure in SHARPNESS)
result = f"The log of the training loss explains {explained} of the variance of log sharpness. "
caption = f"Sharpness against the gap and the training loss, for {len(first)} runs"
figure = plot_scatter(first, ["generalisation_gap", "loss"], SHARPNESS)
caption = f"{result * bool(explained)}{caption} (the paper's Figure 1). {describe(first)}."
paper.figure("figure1", figure, caption)

# %%
for model, group in runs.groupby("model", sort=False):
    columns = ["train_accuracy", "generalisation_gap", *RELIABILITY, *SHARPNESS]
    marks = decide(
        cell | {"group": f"{batch_size}, {rate:g}, {cell['group']}"}
        for (batch_size, rate), setting in group.groupby(["batch_size", "learning_rate"])
        for cell in paired_cells(setting, [*RELIABILITY, *SHARPNESS])
    )
    table = summarise(group, ["batch_size", "learning_rate", "condition"], columns, marks)
    paper.table(f"grid_{model}", table, f"The grid of batch sizes and rates. {describe(group)}.")

# %% [markdown]
# ## What we found
#
# An *effect* pairs each run with its seed's baseline: the geometric mean of the ratios for
# sharpness, and the mean difference for accuracy. From five seeds up, brackets hold Student's 95%
# interval.

# %%
paragraphs = [result] * bool(explained)
for (size, rate), setting in first.groupby(["batch_size", "learning_rate"]):
    sharper, better = (
        each(judge("", against_controls(setting, m)))
        for m in ("relative_flatness", "test_accuracy")
    )
    paragraphs.append(
        f"At batch {size} and rate {rate:g}, relative flatness: {sharper}. Test accuracy: {better}."
    )
for index, paragraph in enumerate(paragraphs):
    paper.text(f"finding_grid_{index}", paragraph.strip())

# %%
paper.save()
