# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Loss landscapes
#
# What do these minima look like? Each picture is the training loss on a plane through one minimum,
# along two random filter-normalised directions (Li et al., 2018): each filter moves in
# proportion to its own size.
#
# The measures are printed beside each picture. A plane of this size shows the loss far from the
# minimum and the measures take it very close, so a sharper minimum can look broader.
#
# *Sharpness* is how fast the training loss rises around the trained weights. The paper measures it
# in three ways: the Fisher-Rao norm, SAM sharpness and relative flatness. In each, larger is
# sharper. A *condition* is one way to train: the *baseline*, augmentation or weight decay, each
# without and with *SAM* (sharpness-aware minimisation, which takes each gradient a distance ρ
# uphill).

# %% tags=["parameters"]
profile = "quick"  # a shipped profile's name, or a YAML file
seeds = None  # such as "10,11"; None takes the profile's
out = None  # the output folder; None is paper/<profile>

# %%
import numpy as np
import pandas as pd
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from flatsharp.report import SHARPNESS, describe, label
from flatsharp.report.figures import panels
from flatsharp.report.outputs import slug
from flatsharp.report.sentences import listed
from flatsharp.report.text import number, percentages
from flatsharp.report.views import long_form
from flatsharp.sections import open_section

study, paper = open_section("landscapes", profile, seeds, out)
settings = study.profile.landscapes

# %% [markdown]
# One seed is drawn. The augmented conditions are drawn twice: on the standard data, and on one
# frozen draw of their augmentation.

# %% tags=["plan"]
pairs = study.profile.pairs if settings.every_pair else [study.profile.main]
specs = [spec for pair in pairs for spec in study.conditions(study.seeds(settings)[:1], *pair)]
landscape = study.probe("landscape")
MEASURES = ["loss", *SHARPNESS]
frozen = [study.probe(m).variant("frozen", augmentation="frozen") for m in ["landscape", *MEASURES]]
standard, augmented = study.gather(
    (specs, [*study.probes(*SHARPNESS), landscape]),
    ([spec for spec in specs if spec.augment], frozen),
)
paper.runs(standard, augmented)

# %%
on_frozen = long_form(augmented, MEASURES, "measured_on", {"frozen": ", augmented data"})
views = pd.concat(
    [
        standard.assign(grid=standard.get("landscape_detail"), measured_on=""),
        on_frozen.assign(grid=on_frozen.get("landscape_frozen_detail")),
    ]
).dropna(subset="grid")
extent = landscape.settings["extent"]
line = np.linspace(-extent, extent, landscape.settings["points"])
x, y = np.meshgrid(line, line, indexing="ij")
SHORT = {"fisher_rao": "FR", "sam_sharpness": "SAM", "relative_flatness": "RF"}


def breadth(group: pd.DataFrame) -> str:
    """Which picture is the broadest, beside which minimum is the flattest."""
    grids = np.array(group.grid.tolist(), dtype=float)
    shares = (grids < grids[:, len(line) // 2, len(line) // 2, None, None] + 1).mean(axis=(1, 2))
    names = (group.condition.map(label) + group.measured_on).to_numpy()
    broadest = listed(names[shares == shares.max()])
    text = (
        f"The loss stays within 1 of the centre's on {percentages(shares)} of the plane"
        + f", and on the most for {broadest}" * bool(np.ptp(shares))
    )
    if group.relative_flatness.isna().all():
        return f"{text}."
    return (
        f"{text}. By relative flatness, {names[np.nanargmin(group.relative_flatness)]} is flattest."
    )


def draw(group: pd.DataFrame, surfaces: bool) -> Figure:
    """All of a group's landscapes, on one colour scale of log₁₀ loss."""
    grids = np.log10(np.maximum(np.array(group.grid.tolist(), dtype=float), 1e-12))
    scale = Normalize(np.floor(np.nanmin(grids)), np.floor(np.nanmax(grids)) + 1)
    grids = np.nan_to_num(grids, nan=scale.vmax)  # a loss that overflowed
    options = {"subplot_kw": {"projection": "3d"}} if surfaces else {"sharex": True, "sharey": True}
    figure, all_axes = panels(len(group), columns=4, height=1.85, **options)
    for axes, run, grid in zip(all_axes, group.itertuples(), grids, strict=True):
        if surfaces:
            axes.plot_surface(x, y, grid, cmap="viridis", norm=scale, linewidth=0, rasterized=True)
            axes.set(xticks=[], yticks=[], zticks=[], zlim=(scale.vmin, scale.vmax))
            axes.view_init(elev=15)
        else:
            levels = np.linspace(scale.vmin, scale.vmax, 25)
            axes.contourf(x, y, grid, levels, cmap="viridis", norm=scale).set_rasterized(True)
            axes.set(aspect="equal", xticks=[-extent, 0, extent], yticks=[-extent, 0, extent])
        values = ", ".join(f"{short} {number(getattr(run, m), 2)}" for m, short in SHORT.items())
        axes.set_title(f"{label(run.condition)}{run.measured_on}\n{values}", fontsize=6)
    figure.colorbar(
        ScalarMappable(scale, "viridis"), ax=all_axes, shrink=0.6, label="log$_{10}$ loss"
    )
    return figure


# %%
key = "FR is the Fisher-Rao norm, SAM is SAM sharpness, and RF is relative flatness."
subset = (
    f" The loss is of at most {n:,} training examples." if (n := landscape.view.examples) else ""
)
for pair, group in views.groupby(["dataset", "model"], sort=False):
    caption = f"{len(line)} × {len(line)} points, seed {group.seed.iloc[0]}. {describe(group)}."
    caption += f"{subset} {key}"
    lost = standard[(standard.dataset == pair[0]) & (standard.model == pair[1])].query(
        "outcome == 'diverged'"
    )
    caption += f" Diverged: {', '.join(lost.condition.map(label))}." * (len(lost) > 0)
    for kind in ("contours", "surfaces"):
        figure = draw(group, surfaces=kind == "surfaces")
        paper.figure(slug(kind, *pair), figure, f"{breadth(group)} Loss {kind} on {caption}")

# %% [markdown]
# ## What we found
#
# These are pictures of one seed, so they have no intervals and decide no claim.

# %%
for pair, group in views.groupby(["dataset", "model"], sort=False):
    paper.text(slug("finding_landscapes", *pair), f"{describe(group)}. {breadth(group)}")

# %%
paper.save()
