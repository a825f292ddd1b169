# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Sharpness and the gap
#
# **Among minima of equal loss, do the sharper ones have the wider generalisation gap (C20)?**
#
# The usual view says so. We train the baseline down the ladder of [methods](00_methods.ipynb) over
# a grid of rates, batch sizes and widths. These settings move both sharpness and the gap, so a
# correlation here is no evidence of cause.

# %% tags=["parameters"]
profile = "laptop"  # a name, a YAML file, or a mapping with `extends`
seeds = None  # such as "10,11"; None takes the profile's, here and below
out = None  # the folder for the results; None is paper/<profile>
rungs = None  # the losses of the ladder, such as [0.3, 0.1, 0.03, 0.01]
fitted = None  # the training accuracy that a minimum needs
loss_checks = None  # in the epoch that crosses a rung
datasets = None  # the tasks, in the form of a profile's `datasets`
measures = None  # their settings, in the form of a profile's `measures`
learning_rates = None  # such as [0.003, 0.01, 0.03]
batch_sizes = None  # such as [32, 64, 128]
widths = None  # such as [8, 16]

# %%
from itertools import product

import pandas as pd

from flatsharp.report import (
    describe,
    granulated_kendall,
    in_words,
    judge,
    label,
    legend,
    measure_axis,
    panels,
    summarise,
    verdict,
)
from flatsharp.sections import Ladder, open_section

shared = {"rungs": rungs, "fitted": fitted, "loss_checks": loss_checks}
shared |= {"datasets": datasets, "measures": measures}
own = {"learning_rates": learning_rates, "batch_sizes": batch_sizes, "widths": widths}
study, paper = open_section("minima_grid", profile, seeds, out, **own, **shared)
ladder = Ladder(study, study.profile.minima)
study, settings = ladder.study, ladder.settings  # on this section's own tasks

# %%
grid = [
    study.spec("baseline").replace(learning_rate=rate, batch_size=size, width=width)
    for rate, size, width in product(settings.learning_rates, settings.batch_sizes, settings.widths)
]
runs = ladder.results({"grid": grid})
paper.rows("minima", runs)
paper.runs(ladder.as_trained(runs))

# %%
minima = ladder.minima(runs)
GRID = ["learning_rate", "batch_size", "width"]
MEASURES = ["relative_flatness", "fisher_rao", "gradient_norm"]
columns = ["epochs_trained", *MEASURES, "relative_flatness_centred", "generalisation_gap"]
caption = f"The baseline over a grid, at the minimum. {describe(minima)}."
paper.table("minima_grid", summarise(minima, GRID, columns), caption)

figure, all_axes = panels(len(MEASURES), sharey=True)
for axes, measure in zip(all_axes, MEASURES, strict=True):
    for (rate, group), marker in zip(minima.groupby("learning_rate"), "os^Dv" * 20, strict=False):
        axes.plot(
            group[measure],
            group.generalisation_gap,
            marker,
            alpha=0.6,
            mew=0,
            label=f"Rate {rate:g}",
        )
    measure_axis(axes, "x", measure, minima[measure])
all_axes[0].set_ylabel(label("generalisation_gap"))
legend(figure)
paper.figure("minima_grid", figure, f"{caption} Each dot is a run.")

# %% [markdown]
# ## Across all the settings
#
# The plain rank correlation of the settings' means with test accuracy, which we chose after seeing
# the results.

# %%
RANKED = [*MEASURES, "weight_norm"]
means = minima[minima.minimum].groupby(GRID)[[*RANKED, "test_accuracy"]].mean()
ranks = pd.DataFrame(
    {
        "settings": len(means),
        "largest_over_smallest": means[RANKED].max() / means[RANKED].min(),
        "rank_correlation": means.corr("spearman").test_accuracy[RANKED],
    }
)
caption = "Each measure's range over the settings, and its rank correlation with test accuracy."
paper.table("minima_grid_ranks", ranks.reset_index(names="measure"), caption)

# %% [markdown]
# ## The answer
#
# For each seed we take the *granulated Kendall coefficient* (Jiang et al., 2020): the rank
# correlation of a measure with the gap among runs that differ in one setting alone, averaged over
# the other settings' values, and then over the settings.

# %%
coefficients = [granulated_kendall(minima, GRID, measure) for measure in MEASURES]
c20 = judge("C20", coefficients, planned=True)
paper.findings(c20)

paper.save()
paper.answer(
    verdict(c20),
    f"The rank correlation with the gap is {in_words(c20, 'measure')}.",
    "The usual view expects each to be above zero.",
)
