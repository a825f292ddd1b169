# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # SAM's radius
#
# **Does sharpness fall or rise as SAM pushes harder?**
#
# SAM was built to find flat minima, by taking each gradient a distance ρ uphill. The paper claims
# that it can sharpen them instead (C5). We train the main table's network at several radii, and
# compare each with ρ = 0, which is plain SGD. [Methods](00_methods.ipynb) defines the terms.

# %% tags=["parameters"]
profile = "laptop"  # a name, a YAML file, or a mapping with `extends`
seeds = None  # such as "10,11"; None takes the profile's, here and below
out = None  # the folder for the results; None is paper/<profile>
radii = None  # such as [0, 0.05, 0.5]

# %%
from flatsharp.report import (
    RELIABILITY,
    SHARPNESS,
    by_level,
    describe,
    effects_table,
    in_words,
    judge,
    plot_changes,
    published,
    summarise,
)
from flatsharp.sections import open_section

study, paper = open_section("rho_sweep", profile, seeds, out, radii=radii)
settings = study.profile.rho_sweep

# %% [markdown]
# ## The runs
#
# One for each radius and seed, all for the same number of epochs. Only what the store lacks is
# trained.

# %%
specs = [
    study.baseline().replace(rho=rho, seed=seed)
    for rho in sorted(settings.radii)
    for seed in study.seeds(settings)
]
runs = study.results(specs, study.probes(*SHARPNESS, "ece", "corruption_accuracy", "predictions"))
paper.runs(runs)

columns = ["train_accuracy", "loss", "generalisation_gap", *RELIABILITY, *SHARPNESS]
paper.table("rho_sweep", summarise(runs, "rho", columns), f"SAM's radius. {describe(runs)}.")

# %% [markdown]
# ## Each radius against none
#
# Sharpness falls with the training loss, so we draw the loss beside it. If the two curves have one
# shape, the radius may sharpen only by leaving more loss. [A later
# notebook](14_minima_sweeps.ipynb) repeats the sweep at equal loss.

# %%
SHOWN = ["relative_flatness", "loss", "test_accuracy"]
# The paper sums relative flatness over batches, which changes no ratio.
theirs = published("rho_sweep").rename(columns={"relative_flatness_summed": "relative_flatness"})
figure = plot_changes({"Here": runs, "Published (CIFAR-10, full scale)": theirs}, "rho", SHOWN)
caption = "Dots are runs, each against its seed's run without SAM; lines join the effects."
paper.figure("rho_sweep", figure, f"{caption} {describe(runs)}.")

effects = judge("", by_level(runs, "rho", *SHOWN))
paper.table("rho_sweep_effects", effects_table(effects), "Each radius against none.")

# %% [markdown]
# ## The answer
#
# Each radius is judged by itself, since the curve need not be monotone.

# %%
c5 = judge("C5", by_level(runs, "rho", "relative_flatness"))
paper.findings(c5)
flattest, sharpest = c5.nsmallest(1, "effect"), c5.nlargest(1, "effect")
there = effects[effects.condition.isin(sharpest.condition)]

paper.save()
paper.answer(
    f"The minima are sharper than plain SGD's at {(c5.effect > 1).sum()} of the {len(c5)} radii.",
    f"Relative flatness changes by anything from {in_words(flattest, 'condition')}",
    f"to {in_words(sharpest, 'condition')}.",
    "At that sharpest radius, the training loss changes by "
    f"{in_words(there[there.measure == 'loss'])},",
    f"and test accuracy by {in_words(there[there.measure == 'test_accuracy'])}.",
)
