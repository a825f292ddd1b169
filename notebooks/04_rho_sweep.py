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
# *SAM* (sharpness-aware minimisation) seeks flat minima by taking each gradient a distance ρ
# uphill. Does sharpness fall or rise with that *radius* (C5)? At ρ = 0 it is the *baseline*.
#
# *Sharpness* is how fast the training loss rises around the trained weights. The paper measures it
# in three ways: the Fisher-Rao norm, SAM sharpness and relative flatness. In each, larger is
# sharper, and relative flatness decides our findings.
#
# On the test set, the *gap* is training less test accuracy; *ECE* (expected calibration error) is
# how far confidence is from accuracy; *corruption accuracy* is on noisy, blurred and other damaged
# images; and *disagreement* is how often two seeds predict differently.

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
    summarise,
    trend_cells,
)
from flatsharp.report.effect_figures import plot_changes
from flatsharp.report.findings import by_level, judge
from flatsharp.report.published import published_sweep
from flatsharp.report.sentences import each, span, told
from flatsharp.report.text import percentages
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
c5 = judge("C5", by_level(runs, "rho", "relative_flatness"))
loss, gain = (judge("", by_level(runs, "rho", m)) for m in ("loss", "test_accuracy"))
series = {"Here": runs, "Published (CIFAR-10, full scale)": published_sweep("rho_sweep")}
figure = plot_changes(series, "rho", ["relative_flatness", "loss", "test_accuracy"])
caption = (
    f"SAM's radius changes relative flatness by {span(c5)}, the training loss by {span(loss)}, "
    f"and test accuracy by {span(gain)}. "
) * bool(span(c5))
caption += "Dots are runs, each against its seed's run without SAM; lines join the effects."
paper.figure("rho_sweep", figure, f"{caption} {describe(runs)}.")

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

# %% [markdown]
# ## What we found
#
# An *effect* pairs each run with its seed's baseline: the geometric mean of the ratios, or for
# accuracy the mean difference. The brackets hold Student's 95% interval. Under five seeds there is
# none, and no test. A ratio within 1.25, or a difference within two points, is too small to matter.
# Each radius is judged by itself, since the curve need not be monotone.

# %%
paper.findings(c5)
paper.text("finding_C5", f"{told(c5)} The training loss beside it: {each(loss)}.")

measured = c5.dropna(subset="effect").sort_values("effect", kind="stable")
fit = runs[runs.rho == runs.rho.max()].train_accuracy.mean()
paper.value("radius", c5)
paper.value("radius_loss", loss)
paper.value("radius_gain", gain)
paper.value("radius_sharpens", (c5.finding == "holds").any())
paper.value("radius_peak", label(measured.condition.iloc[-1]) if len(measured) > 2 else None)
paper.value("radius_unfitted", percentages([fit]) if fit < 0.95 else None)

# %%
paper.save()
