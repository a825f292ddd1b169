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
# `findings` pools these runs for C8.

# %% tags=["parameters"]
profile = "quick"  # a shipped profile's name, or a YAML file
seeds = None  # such as "10,11"; None takes the profile's
out = None  # the output folder; None is paper/<profile>

# %%
from itertools import product

from flatsharp.report import RELIABILITY, SHARPNESS, describe, paired_cells, plot_scatter, summarise
from flatsharp.report.claims import decide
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
caption = f"Sharpness against the generalisation gap and the training loss, for {len(first)} minima"
figure = plot_scatter(first, ["generalisation_gap", "loss"], SHARPNESS)
paper.figure("figure1", figure, f"{caption} (the paper's Figure 1). {describe(first)}.")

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

# %%
paper.save()
