# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Sharpness or confidence?
#
# **Is most of a regularised network's extra sharpness only its lower confidence?**
#
# This notebook reads what the others saved, and draws the study's main figures from it. A part is
# left out if its runs are not in the folder. We chose these views after seeing results.
# [Methods](00_methods.ipynb) defines the terms.

# %% tags=["parameters"]
profile = "laptop"  # a name, a YAML file, or a mapping with `extends`
seeds = None  # such as "10,11"; None takes the profile's, here and below
out = None  # the folder for the results; None is paper/<profile>

# %%
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator
from scipy import stats

from flatsharp.report import (
    SHARPNESS,
    Stages,
    condition_label,
    describe,
    effects_table,
    label,
    legend,
    measure_axis,
    number,
    panels,
    style,
)
from flatsharp.sections import LeftOut, open_section

study, paper = open_section("confidence", profile, seeds, out)
saved, full_scale, curves = map(paper.saved, ("runs", "full_scale", "curves"))
has_main_table = "training" in set(saved.notebook)
if not has_main_table and full_scale.empty and curves.empty:
    raise LeftOut("none of `training`, `curves` and `full_scale` has saved its runs in this folder")

# %% [markdown]
# ## The split, at both scales
#
# After the last epoch, each ratio of relative flatness is exactly the ratio of the uncertainties,
# which we call *confidence*, times the *rest*. Beside that we set the ratio at equal confidence. It
# depends on the level, so we give two. One is the uncertainty that was pre-specified for that
# scale. The other is the *final* one: in each seed, the network that ends less sure is set beside
# the other run at the time when that was as unsure.

# %%
FLATNESS, TRACE, ACCURACY = "relative_flatness", "gauss_newton_trace", "test_accuracy"
MEASURES = [FLATNESS, TRACE, ACCURACY]
MATCHED = [FLATNESS, "relative_flatness_centred", "fisher_rao"]  # the figure draws the first
SCALES = {"full_scale": "Full scale", "curves": "Small scale"}
PRE_SPECIFIED = {"full_scale": 0.1, "curves": study.profile.curves.uncertainty}
ladders = {}
if len(full_scale):
    ladders["full_scale"] = full_scale
if len(curves):
    ladders["curves"] = curves[curves.arm == "conditions"]

splits, matched = {}, {}
for name, runs in ladders.items():
    stages = Stages(runs, MATCHED)
    split = stages.split(stages.values("epoch", runs.epochs.min()), FLATNESS)
    splits[name] = split.dropna(subset="ratio").set_index("condition")

    effects = stages.effects(stages.values("uncertainty", PRE_SPECIFIED[name]), MATCHED)
    found = [effects.assign(which="pre-specified")]
    for condition in splits[name].index:
        effects = stages.effects(stages.final_values(condition, runs.epochs.min()), MATCHED)
        found.append(effects.assign(which="final"))
    matched[name] = pd.concat(found).assign(scale=name)

if matched:
    paper.csv("tables/confidence_matched.csv", effects_table(pd.concat(matched.values())).data)


def ratio_at(scale: str, condition: str, which: str) -> float:
    """The ratio of relative flatness at the "pre-specified" or the "final" uncertainty."""
    effects = matched[scale].set_index(["measure", "condition", "which"]).effect
    return effects[FLATNESS, condition, which]


# %%
SMALL = {"fontsize": 7, "handletextpad": 0.4, "labelspacing": 0.25, "borderaxespad": 0.1}
MARKS = {
    "pre-specified": {"marker": "o", "color": "white", "mec": "black", "markersize": 5},
    "final": {"marker": "o", "color": "black", "markersize": 2.5},
}


def times(ratio: float) -> str:
    """A factor without decimals from ten up, and else with two."""
    return f"{ratio:.0f}" if ratio >= 10 else f"{ratio:.2f}"


def draw_trainings(axes: Axes, runs: pd.DataFrame) -> None:
    """Relative flatness against uncertainty: a line for each training, marked at its last epoch."""
    runs = runs[runs.reached]
    ends = runs[runs.rung.isna()]
    for end in ends.itertuples():
        own = runs[(runs.condition == end.condition) & (runs.seed == end.seed)]
        own = own.sort_values("epochs_trained")
        look = style(end.condition)
        rungs, last_stretch = own[own.rung.notna()], own.tail(2)
        line = {"color": look["color"], "linewidth": 0.7}
        axes.plot(rungs.uncertainty, rungs[FLATNESS], ".-", markersize=2.5, **line)
        axes.plot(last_stretch.uncertainty, last_stretch[FLATNESS], "--", **line)
        axes.plot(end.uncertainty, end.relative_flatness, ms=6, mec="white", zorder=3, **look)
    measure_axis(axes, "x", "uncertainty", runs.uncertainty)
    measure_axis(axes, "y", FLATNESS, runs[FLATNESS])
    axes.set(xlabel="Uncertainty on the training set", ylabel="Sharpness (relative flatness)")
    arrow = {"arrowstyle": "->", "color": "0.3", "linewidth": 0.7}
    in_the_panel = {"xycoords": "axes fraction", "ha": "center", "size": 7}
    axes.annotate("training", (0.76, 0.6), (0.9, 0.77), arrowprops=arrow, **in_the_panel)
    keys = [Line2D([], [], linewidth=0.7, **style(name)) for name in ends.condition.unique()]
    # The longest names go on top, where there is most room to the left of the lines.
    keys.sort(key=lambda key: len(key.get_label()), reverse=True)
    axes.legend(handles=keys, loc="upper left", **SMALL)


def draw_the_two_ratios(axes: Axes, runs: pd.DataFrame, split: pd.DataFrame) -> None:
    """Mark one condition's ratio of uncertainty and its ratio of sharpness, as two dotted lines.

    The lines run from the baseline's last epoch across, and then up. We take the condition with
    the largest rest, since its end lies furthest above the other trainings' path.
    """
    shown = split.loc[split.rest.idxmax()]
    baseline = runs[(runs.condition == "baseline") & runs.rung.isna()]
    x, y = stats.gmean(baseline[["uncertainty", FLATNESS]], nan_policy="omit")
    far_x, far_y = x * shown.confidence, y * shown.ratio
    axes.plot([x, far_x, far_x], [y, y, far_y], ":", color="0.3", linewidth=0.8)
    beside = {"textcoords": "offset points", "size": 7}
    axes.annotate(f"×{times(shown.confidence)}", (np.sqrt(x * far_x), y), (0, 3), **beside)
    text = f"×{times(shown.ratio)} for\n{condition_label(shown.name)}"
    axes.annotate(text, (far_x, np.sqrt(y * far_y)), (3, -12), **beside)


def draw_split(axes: Axes, scale: str, conditions: list[str]) -> None:
    """For each condition: a bar for each factor, and marks for the ratios at equal confidence."""
    beside = {"textcoords": "offset points", "size": 7}
    for name, row in splits[scale].iterrows():
        place = conditions.index(name)
        axes.barh(place, row.confidence - 1, 0.22, left=1, color="0.75")
        # Thinner, since a rest under 1 runs back over the first bar.
        axes.barh(place, row.ratio - row.confidence, 0.08, left=row.confidence, color="black")
        product = f"{times(row.ratio)} = {times(row.confidence)} × {times(row.rest)}"
        axes.annotate(product, (1, place - 0.11), (2, 0.5), va="bottom", **beside)

        ratios = pd.Series({which: ratio_at(scale, name, which) for which in MARKS}).dropna()
        for which, ratio in ratios.items():
            axes.plot(ratio, place + 0.28, **MARKS[which])
        if len(ratios):
            text = ", then ".join(map(times, ratios))
            axes.annotate(text, (max(*ratios, 1), place + 0.28), (5, -0.5), va="center", **beside)

    axes.use_sticky_edges = False  # or the longest bar ends at the panel's edge
    axes.axvline(1, color="0.6", linewidth=0.6, zorder=0)
    axes.set(xscale="log", xlabel="Ratio to the baseline", xmargin=0.08)
    axes.xaxis.set_major_formatter("×{x:g}")
    axes.minorticks_off()
    for place in range(1, len(conditions)):
        axes.axhline(place - 0.52, color="0.88", linewidth=0.5, zorder=0)
    axes.set_ylim(len(conditions) - 0.5, -0.55)
    axes.set_yticks(range(len(conditions)), [])


def explain_the_marks(figure: Figure) -> None:
    """A legend under the figure, for the bars and the marks of `draw_split`."""
    keys = [Patch(color="0.75", label="from confidence"), Patch(color="black", label="the rest")]
    for which, look in MARKS.items():
        keys.append(Line2D([], [], linestyle="", label=f"at the {which} uncertainty", **look))
    figure.legend(handles=keys, loc="outside lower right", ncols=4, columnspacing=1.2, **SMALL)


# %%
if ladders:
    conditions = list(dict.fromkeys(name for split in splits.values() for name in split.index))
    count = 1 + len(ladders)
    height = max(2.3, 0.6 * len(conditions))
    figure, all_axes = panels(count, height=height, width_ratios=[1.45, 1, 1][:count])

    largest = next(iter(ladders))
    draw_trainings(all_axes[0], ladders[largest])
    if len(splits[largest]):
        draw_the_two_ratios(all_axes[0], ladders[largest], splits[largest])
    all_axes[0].set_title(f"a. {SCALES[largest]}, along training")
    for letter, axes, name in zip("bc", all_axes[1:], ladders, strict=False):
        draw_split(axes, name, conditions)
        axes.set_title(f"{letter}. {SCALES[name]}, epoch {ladders[name].epochs.min()}")
    names = [condition_label(name).replace(" + ", "\n+ ") for name in conditions]
    all_axes[1].set_yticklabels(names)
    explain_the_marks(figure)
    caption = (
        "a: Each training, which runs from right to left and is marked at its last epoch. Beside "
        "it: each ratio of relative flatness after the last epoch, as confidence times the rest, "
        f"and the ratio at two levels of equal uncertainty. a and b: {describe(ladders[largest])}."
    )
    paper.figure("confidence", figure, caption)

# %% [markdown]
# ## Does what is left go with accuracy?
#
# Here is every way to train the networks of `curves`, each against the baseline of its seed at
# equal confidence. That takes in the conditions, random labels and the grid of settings.

# %%
GRID = ["learning_rate", "batch_size", "width"]


def names_of(runs: pd.DataFrame) -> pd.Series:
    """A name for each way to train. In the arms beside the conditions, the setting tells which."""
    shares = runs.label_noise.map("label_noise={:g}".format)
    names = runs.condition.mask(runs.arm == "noise", shares)
    return names.mask(runs.arm == "grid", "grid " + runs.groupby(GRID).ngroup().astype(str))


def against_accuracy(effects: pd.DataFrame) -> Figure:
    """The change in accuracy against the ratio of each measure of sharpness."""
    points = effects.pivot(index="condition", columns="measure", values="effect")
    figure, all_axes = panels(2, height=1.9)
    for axes, measure in zip(all_axes, [FLATNESS, TRACE], strict=True):
        for name in effects.condition.unique():
            if name.startswith("grid "):
                look = {"color": "0.65", "marker": ".", "label": "Grid of settings", "zorder": 1}
            elif name.startswith("label_noise="):
                look = style(name) | {"label": "Random labels"}
            else:
                look = style(name)
            point = points[measure][name], 100 * points[ACCURACY][name]
            axes.plot(*point, linestyle="", markersize=5, **look)
        axes.axhline(0, color="0.6", linewidth=0.6, zorder=0)
        axes.axvline(1, color="0.6", linewidth=0.6, zorder=0)
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=[1, 2, 5]))
        axes.xaxis.set_major_formatter("×{x:g}")
        axes.minorticks_off()
        axes.set_xlabel(f"{label(measure)}, over the baseline's")
        axes.set_ylabel("Accuracy gained, points")
    legend(figure)
    return figure


if len(curves):
    level = PRE_SPECIFIED["curves"]
    stages = Stages(curves.assign(condition=names_of(curves), control="baseline"), MEASURES)
    effects = stages.effects(stages.values("uncertainty", level), MEASURES)
    arms = dict(zip(names_of(curves), curves.arm, strict=True))
    with_arms = effects.assign(arm=effects.condition.map(arms))
    paper.csv("tables/accuracy.csv", effects_table(with_arms).data)
    if effects.effect.notna().any():
        caption = f"The networks of curves at an uncertainty of {level:g}, as means over seeds."
        paper.figure("accuracy", against_accuracy(effects), caption)

# %% [markdown]
# ## The main table's network
#
# These runs have no `uncertainty`, so the training loss stands for it. We take every run of the
# main network that has the paper's three measures: at every setting, radius and share of random
# labels, and with those stopped early. A run is *fitted* if it gets at least 99% of its training
# set right. Pooling the two kinds would flatter the line, so each gets its own.


# %%
def line_through(runs: pd.DataFrame, measure: str) -> dict[str, float]:
    """A straight line through the logarithms of the loss and of a measure."""
    if runs.loss.nunique() < 3:
        return {"runs": len(runs), "slope": np.nan, "variance_explained": np.nan}
    fit = stats.linregress(np.log(runs.loss), np.log(runs[measure]))
    return {"runs": len(runs), "slope": fit.slope, "variance_explained": fit.rvalue**2}


if has_main_table:
    dataset, model = study.profile.main
    main = saved[(saved.dataset == dataset) & (saved.model == model)]
    main = main[(main[["loss", *SHARPNESS]] > 0).all(axis=1)].drop_duplicates("run_id")
    fitted = main.train_accuracy >= 0.99
    probes = map(study.probe, SHARPNESS)  # as the other notebooks took them
    paper.subsets = {p.measure: p.view.examples for p in probes if p.view.examples and not p.skip}

    lines = pd.DataFrame(
        {"runs_that_are": name, "measure": measure, **line_through(own, measure)}
        for name, own in {"fitted": main[fitted], "unfitted": main[~fitted]}.items()
        for measure in SHARPNESS
    )
    caption = (
        "Lines through the logarithms of the training loss and of each measure, for the main "
        "table's network. A fitted run gets at least 99% of its training set right."
    )
    paper.table("confidence", lines, caption)

if has_main_table and len(main):
    figure, all_axes = panels(len(SHARPNESS), sharex=True)
    for axes, measure in zip(all_axes, SHARPNESS, strict=True):
        for (condition, fits), own in main.groupby(["condition", fitted], sort=False):
            look = style(condition) | {"linestyle": "", "fillstyle": "full" if fits else "none"}
            axes.plot(own.loss, own[measure], markersize=3, markeredgewidth=0.4, **look)
        measure_axis(axes, "x", "loss", main.loss)
        measure_axis(axes, "y", measure, main[measure])
    legend(figure)
    caption = f"The {len(main)} runs of the main table's network. Open marks are not fitted."
    paper.figure("sharpness_and_loss", figure, caption)

# %% [markdown]
# ## The answer
#
# At each scale we judge by the condition that is sharpest after the last epoch.

# %%
sentences = []
for name, split in splits.items():
    if split.empty:
        continue
    scale, condition = SCALES[name].lower(), split.ratio.idxmax()
    sharpest, left = split.loc[condition], ratio_at(name, condition, "final")
    if sharpest.ratio <= 1.25:
        sentences.append(f"No, at {scale}: no condition is sharper by enough to matter.")
        continue
    sentences += [
        f"{'Yes' if sharpest.confidence > sharpest.rest else 'No'}, at {scale}.",
        f"After the last epoch, {condition_label(condition)} is {number(sharpest.ratio)} times as",
        f"sharp as the baseline: {number(sharpest.confidence)} from confidence, times",
        f"{number(sharpest.rest)} from the rest.",
    ]
    if np.isfinite(left):
        sentences.append(f"When both are as unsure as it ends, the ratio is {number(left)}.")
if not sentences:
    sentences.append("These runs cannot say, since only curves and full_scale give the split.")
if has_main_table:
    line = lines.set_index(["runs_that_are", "measure"]).loc["fitted", FLATNESS]
    if np.isfinite(line.variance_explained):
        sentences += [
            f"Among the {line.runs:.0f} fitted runs of the main table's network, the loss explains",
            f"{line.variance_explained:.0%} of the variance of log relative flatness.",
        ]

paper.save()
paper.answer(*sentences)
