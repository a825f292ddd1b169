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
#
# *Sharpness* is how fast the training loss rises around the trained weights. The paper measures it
# in three ways: the Fisher-Rao norm, SAM sharpness and relative flatness. In each, larger is
# sharper, and relative flatness decides our findings.

# %% tags=["parameters"]
profile = "quick"  # a shipped profile's name, or a YAML file
seeds = None  # such as "10,11"; None takes the profile's
out = None  # the output folder; None is paper/<profile>

# %%
from flatsharp.report import SHARPNESS, describe, summarise, trend_cells
from flatsharp.report.effect_figures import plot_changes
from flatsharp.report.findings import by_level, judge
from flatsharp.report.published import published_sweep
from flatsharp.report.sentences import each, span, told
from flatsharp.report.text import number, percentages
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
true = both[both.measured_on == "true labels"]
theirs = published_sweep("random_labels")
most, most_true = (judge("", by_level(r, "label_noise", "fisher_rao")[-1:]) for r in (runs, true))
share = percentages([runs.label_noise.max()])
result = (
    f"With {share} of the labels redrawn at random, the Fisher-Rao norm changes by {span(most)} on "
    f"the labels trained on, and by {span(most_true)} on the true ones. "
) * bool(span(most))
series = {
    "Here, labels trained on": runs,
    "Published, true labels": theirs,
    "Here, true labels": true,
}
figure = plot_changes(series, "label_noise", SHARPNESS)
key = (
    "Dots are runs, each against its seed's run on clean labels; lines join the effects. Relative "
    "flatness does not use the labels, so its two lines coincide."
)
paper.figure("random_labels", figure, f"{result}{key} {describe(runs)}.")

caption = f"Sharpness against the share of labels redrawn at random. {describe(runs)}."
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

# %% [markdown]
# ## What we found
#
# An *effect* is the geometric mean over seeds of a run's ratio to the run on clean labels. The
# brackets hold Student's 95% interval. Under five seeds there is none, and no test.

# %%
c6 = judge("C6", by_level(runs, "label_noise", "relative_flatness"))
loss = judge("", by_level(runs, "label_noise", "loss"))
paper.findings(c6)
paper.text("finding_C6", f"{told(c6)} The training loss beside it: {each(loss)}. {result}".strip())

paper.value("noise", c6)
paper.value("noise_loss", loss)
paper.value("noise_share", share)
paper.value("noise_trained", most)
paper.value("noise_true", most_true)
paper.value("noise_is_convention", (most_true.effect > 10 * most.effect.clip(lower=1)).any())
paper.value("published_noise", int(round(theirs.fisher_rao.iloc[-1] / theirs.fisher_rao[0], -2)))
paper.value("noise_flatness", c6[c6.condition == "label_noise=1"])
paper.value(
    "published_noise_flatness",
    f"×{number(theirs.relative_flatness.iloc[-1] / theirs.relative_flatness[0])}",
)
paper.value("published_noise_norm", theirs.fisher_rao.iloc[-1])
paper.value("published_noise_loss", theirs.loss.iloc[-1])

# %%
paper.save()
