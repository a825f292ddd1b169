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
# SAM is built to seek flat minima, and its radius ρ says how hard. Does sharpness fall or rise
# with ρ (C5)? At ρ = 0 it is the baseline.

# %% tags=["parameters"]
profile = "quick"  # a shipped profile's name, or a YAML file
seeds = None  # such as "10,11"; None takes the profile's
out = None  # the output folder; None is paper/<profile>

# %%
from flatsharp.report import (
    RELIABILITY,
    SHARPNESS,
    describe,
    label,
    plot_against,
    summarise,
    trend_cells,
)
from flatsharp.sections import open_section

study, paper = open_section("rho_sweep", profile, seeds, out)
settings = study.profile.rho_sweep

# %% tags=["plan"]
base = study.baseline()
specs = [
    base.replace(rho=rho, seed=seed)
    for rho in sorted(settings.radii)
    for seed in study.seeds(settings)
]
runs = study.results(specs, study.probes(*SHARPNESS, "ece", "corruption_accuracy", "predictions"))
paper.runs(runs)

# %%
figure = plot_against(runs, "rho", [*SHARPNESS, "loss", "test_accuracy", "ece"])
paper.figure(
    "rho_sweep", figure, f"Each run, and the medians, against SAM's radius. {describe(runs)}."
)

columns = ["train_accuracy", "loss", "generalisation_gap", *RELIABILITY, *SHARPNESS]
paper.table("rho_sweep", summarise(runs, "rho", columns), f"SAM's radius. {describe(runs)}.")
cells = paper.claim("C5", trend_cells(runs, "rho", SHARPNESS))

# %% [markdown]
# The paper also found the smallest radius flatter than the baseline, and the most accurate radius
# sharper. These two comparisons are of means, and are not tests.

# %%
means = runs.groupby("rho")[["test_accuracy", *SHARPNESS]].mean().dropna(subset="test_accuracy")


def against_baseline(rho: float) -> str:
    ratios = (means.loc[rho, SHARPNESS] / means.loc[0, SHARPNESS]).dropna()
    words = [
        f"{'sharper' if r > 1 else 'flatter'} by {label(m)} ({r:.3g} times)"
        for m, r in ratios.items()
    ]
    return f"ρ = {rho:g}, is {', '.join(words) or 'not measured'}"


if 0 in means.index and len(with_sam := means.drop(index=0)):
    paper.text(
        "rho_extremes",
        "In the paper the smallest radius is flatter than the baseline, and the most accurate one "
        f"sharper. Here, comparing means, the smallest, {against_baseline(with_sam.index.min())}. "
        f"The most accurate, {against_baseline(with_sam.test_accuracy.idxmax())}.",
    )

# %%
paper.save()
