# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Decision boundaries
#
# Two classes lie on concentric circles. As the inner circle grows towards the outer one, the
# boundary between them has less room. Do the minima get sharper (C10)?
#
# The *factor* is the inner circle's radius, where the outer one's is 1. *Sharpness* is how fast the
# training loss rises around the trained weights. The paper measures it in three ways: the
# Fisher-Rao norm, SAM sharpness and relative flatness. In each, larger is sharper, and relative
# flatness decides our findings.

# %% tags=["parameters"]
profile = "quick"  # a shipped profile's name, or a YAML file
seeds = None  # such as "10,11"; None takes the profile's
out = None  # the output folder; None is paper/<profile>

# %%
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize

from flatsharp.report import SHARPNESS, describe, plot_against, summarise, trend_cells
from flatsharp.report.figures import panels
from flatsharp.report.findings import judge, paired
from flatsharp.report.sentences import span, told
from flatsharp.report.text import percentages
from flatsharp.sections import open_section
from flatsharp.training import Circles, RunSpec

study, paper = open_section("decision_boundaries", profile, seeds, out)
settings = study.profile.decision_boundaries
paper.subsets.clear()  # only images are ever subsampled

# %% tags=["plan"]
specs = [
    RunSpec(
        Circles(factor),
        "mlp",
        width=100,
        epochs=settings.epochs,
        batch_size=5,
        learning_rate=0.01,
        seed=seed,
    )
    for factor in sorted(settings.factors)
    for seed in study.seeds(settings)
]
shown = [spec for spec in specs if spec.seed == specs[0].seed]
runs, maps = study.gather((specs, study.probes(*SHARPNESS)), (shown, [study.probe("decision_map")]))
paper.runs(runs)

# %%
figure, all_axes = panels(len(shown), columns=5, height=1.4, sharex=True, sharey=True)
colours = ScalarMappable(Normalize(0, 1), "PuOr")
for axes, spec, run in zip(all_axes, shown, maps.to_dict("records"), strict=True):
    if isinstance(found := run.get("decision_map_detail"), dict):  # neither skipped nor diverged
        line, inner = found["line"], np.array(found["grid"])
        extent = (line[0], line[-1]) * 2
        axes.imshow(inner, colours.cmap, colours.norm, extent=extent, origin="lower", alpha=0.6)
        if inner.min() < 0.5 < inner.max():
            axes.contour(line, line, inner, [0.5], colors="black", linewidths=0.6)
    train = spec.task().train
    for target, face in enumerate(("white", "black")):
        axes.plot(
            *train.inputs[train.targets == target].T, "o", ms=2.5, mfc=face, mec="black", mew=0.4
        )
    axes.set(title=f"factor {spec.data.factor:g}", xticks=[], yticks=[])
figure.colorbar(colours, ax=all_axes, shrink=0.7, alpha=0.6, label="p(inner)")
right = percentages(runs[runs.seed == specs[0].seed].test_accuracy)
caption = f"These boundaries get {right} of the test points right. " * bool(right)
caption += f"The training points and the learned boundary for seed {specs[0].seed}."
paper.figure("decision_boundaries", figure, f"{caption} The factor is the inner circle's radius.")

# %%
closest, farthest = (runs[runs.factor == runs.factor.agg(end)] for end in ("max", "min"))
name = f"factor {runs.factor.max():g} against {runs.factor.min():g}"
c10, loss = (
    judge("C10", [paired(closest, farthest, measure, name)] * (runs.factor.nunique() > 1))
    for measure in ("relative_flatness", "loss")
)
result = f"The closest classes change relative flatness by {span(c10)}. " * bool(span(c10))
caption = f"Sharpness as the classes move closer. {describe(runs)}."
figure = plot_against(runs, "factor", SHARPNESS)
paper.figure("boundary_sharpness", figure, f"{result}{caption} Dots are runs; lines join medians.")
columns = ["train_accuracy", "test_accuracy", "loss", *SHARPNESS]
paper.table("decision_boundaries", summarise(runs, "factor", columns), caption)
cells = paper.claim("C10", trend_cells(runs, "factor", SHARPNESS))

# %% [markdown]
# ## What we found
#
# The *effect* is the geometric mean over seeds of the ratio between the closest circles and the
# farthest. The brackets hold Student's 95% interval. Under five seeds there is none, and no test. A
# ratio within 1.25, or a difference within two points, is too small to matter.

# %%
paper.findings(c10)
paper.text(
    "finding_C10", told(c10) + f" The training loss changes by {span(loss)}." * bool(span(loss))
)
paper.value("circles", c10)
paper.value("circles_loss", loss)

# %%
paper.save()
