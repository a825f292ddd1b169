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
caption = f"The training points and the learned boundary for seed {specs[0].seed}."
paper.figure("decision_boundaries", figure, f"{caption} The factor is the inner circle's radius.")

# %%
caption = f"Sharpness as the classes move closer. {describe(runs)}."
figure = plot_against(runs, "factor", SHARPNESS)
paper.figure("boundary_sharpness", figure, f"{caption} Dots are runs; lines join medians.")
columns = ["train_accuracy", "test_accuracy", "loss", *SHARPNESS]
paper.table("decision_boundaries", summarise(runs, "factor", columns), caption)
cells = paper.claim("C10", trend_cells(runs, "factor", SHARPNESS))

# %%
paper.save()
