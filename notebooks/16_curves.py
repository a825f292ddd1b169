# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Along the training curve
#
# **Are regularised networks still sharper when they are as sure of their training data as the
# baseline is (C23, C24)?**
#
# We train each condition once, and measure it as it was trained: at several training losses, the
# *rungs* of the ladder in [methods](00_methods.ipynb), and at its last epoch. Equal epochs, equal
# loss and equal confidence are then all read off the same trainings. Confidence is measured by the
# *uncertainty*, the mean of 1 − Σp² over the training set. Sharpness is measured by relative
# flatness, which looks at the last layer, and by the Gauss-Newton trace of the whole network.
#
# The same set-up tests random labels (C25, C27) and a grid of settings (C26). These five claims are
# pre-specified. But the seeds of `laptop` had been seen in [minima](12_minima.ipynb), for other
# measures, and a trial at one other seed came first.

# %% tags=["parameters"]
profile = "laptop"  # a name, a YAML file, or a mapping with `extends`
seeds = None  # such as "10,11"; None takes the profile's, here and below
out = None  # the folder for the results; None is paper/<profile>
epochs = None  # at which the six conditions end
rungs = None  # the losses of the ladder, such as [0.3, 0.1, 0.03, 0.01]
grid_rungs = None  # those of the grid, such as [0.1, 0.03, 0.01]
loss = None  # the rung at which the claims about equal loss are judged
uncertainty = None  # the level for those about equal confidence

# %%
from itertools import cycle, product

import pandas as pd

from flatsharp.report import (
    Stages,
    condition_label,
    describe,
    draw_effects,
    effects_table,
    granulated_kendall,
    in_words,
    judge,
    label,
    legend,
    measure_axis,
    paired,
    panels,
    plot_conditions,
    verdict,
)
from flatsharp.sections import Arm, Ladder, open_section
from flatsharp.training import RunSpec

given = {"epochs": epochs, "rungs": rungs, "grid_rungs": grid_rungs}
given |= {"loss": loss, "uncertainty": uncertainty}
study, paper = open_section("curves", profile, seeds, out, **given)
settings, task = study.profile.curves, study.profile.minima
ladder = Ladder(study, settings, task)
study = ladder.study  # on the tasks of `minima`
if settings.loss not in ladder.rungs[1:]:
    raise ValueError(
        f"the claims are judged at a loss of {settings.loss:g}, so `curves.rungs` must have that "
        "rung and a higher one: add what is missing, or set `curves.loss` to another rung"
    )

# %% [markdown]
# ## The runs
#
# The conditions go down the rungs that they reach, and on to the last epoch. The baseline also
# trains on labels that are all random, and over [the grid of settings](15_minima_grid.ipynb).

# %%
baseline = study.spec("baseline")
grid = [
    baseline.replace(learning_rate=rate, batch_size=batch_size, width=width)
    for rate, batch_size, width in product(task.learning_rates, task.batch_sizes, task.widths)
]
arms = {
    "conditions": Arm(study.conditions([0]), last_epoch=True),
    "noise": Arm([baseline.replace(label_noise=1.0)]),
    "grid": Arm(grid, rungs=settings.grid_rungs),
}


def boundary_crossings(stage: RunSpec) -> list:
    """Count them for the baseline and for random labels, at one rung."""
    as_baseline = stage.replace(label_noise=0.0, stop_at_loss=None)
    is_baseline = as_baseline == baseline.replace(
        epochs=stage.epochs, loss_checks=stage.loss_checks
    )
    if is_baseline and stage.stop_at_loss == settings.loss:
        return [study.probe("boundary_crossings")]
    return []


runs = ladder.stages(arms, more=boundary_crossings)
paper.rows("curves", runs)
paper.runs(ladder.as_trained(runs))

# %% [markdown]
# ## Sharpness falls as a network grows sure

# %%
SHARPNESS = ["relative_flatness", "gauss_newton_trace"]
SHOWN = [*SHARPNESS, "test_accuracy"]
MEASURES = [*SHOWN, "relative_flatness_centred", "fisher_rao", "generalisation_gap"]
NOISE = "label_noise=1"

six = runs[runs.arm == "conditions"]
noise = runs[runs.arm == "noise"].assign(condition=NOISE, control="baseline")
stages = Stages(pd.concat([six, noise]), MEASURES)

caption = (
    "Each condition along its training, which runs from right to left: means over the seeds, with "
    f"95% bands from three seeds up. A thin line is one seed. {describe(six)}."
)
paper.figure("curves", stages.plot("uncertainty", SHOWN), caption)

# %% [markdown]
# ## Three comparisons of the same trainings
#
# The usual comparison is after equal epochs. For equal loss and equal confidence, each run is
# interpolated between the two stages around the level. Nothing is extrapolated: a run that does
# not pass through a level drops its pair. The highest rung only gives each run its first stage.

# %%
last_epoch = six.epochs.min()
after_epochs = stages.values("epoch", last_epoch).query("condition != @NOISE")
at_loss = stages.values("loss", settings.loss)
at_confidence = stages.values("uncertainty", settings.uncertainty)
at_other_rungs = [stages.values("loss", rung) for rung in ladder.rungs[1:] if rung != settings.loss]
every_level = [after_epochs, at_loss, at_confidence, *at_other_rungs]
paper.csv("tables/curves_seeds.csv", pd.concat(every_level))

COMPARED = ["loss", "uncertainty", *SHOWN, "relative_flatness_centred", "fisher_rao"]
effects = [stages.effects(values, COMPARED) for values in every_level]
paper.csv("tables/curves_effects.csv", effects_table(pd.concat(effects)).data)

names = [f"Epoch {last_epoch}", f"Loss {settings.loss:g}", f"Uncertainty {settings.uncertainty:g}"]
three = dict(zip(names, effects[:3], strict=True))
figure, all_axes = panels(len(SHOWN), height=2.4, sharey=True)
for axes, measure in zip(all_axes, SHOWN, strict=True):
    draw_effects(axes, {name: rows[rows.measure == measure] for name, rows in three.items()})
legend(figure)
caption = (
    "Each condition against its control after equal epochs, at equal loss and at equal confidence, "
    "with plain 95% intervals. The grey band holds effects that are too small to matter."
)
paper.figure("curves_compared", figure, caption)

rows = pd.concat(rows.assign(compared_at=name) for name, rows in three.items())
rows = rows[rows.measure.isin([*SHOWN, "relative_flatness_centred"])]
table = effects_table(rows, ["compared_at", "condition", "seeds"])
paper.table("curves_compared", table, "Each condition against its control, in three comparisons.")

# %% [markdown]
# A spike in the loss can make any one epoch unusual. So here is each seed at the last epoch. None
# is dropped from the comparison, unless it diverged.

# %%
figure = plot_conditions(after_epochs, ["uncertainty", *SHARPNESS])
paper.show(figure, f"Each run at epoch {last_epoch}, with a bar at the median.")

# %% [markdown]
# ## Confidence, and the rest
#
# Both measures are the uncertainty times something. So a ratio between two networks is exactly the
# ratio of their uncertainties, which we call *confidence*, times the *rest*. The rest is not pure
# geometry, since it still grows with the scale of the logits. It says where a ratio comes from, and
# does not predict the ratio at equal loss.

# %%
splits = [stages.split(values, name) for values in (after_epochs, at_loss) for name in SHARPNESS]
split = pd.concat(splits, ignore_index=True)
paper.csv("tables/curves_split.csv", split)

split = split[split["at"] == "epoch"]
columns = ["measure", "condition", "seeds", "ratio", "confidence", "rest"]
caption = f"Each ratio to the control at epoch {last_epoch}, as confidence times the rest."
paper.table("curves_factors", split[columns], caption)

# %% [markdown]
# ## The grid
#
# Others report that at like losses, a lower trace goes with better results (Yang et al., 2021; Liu
# et al., 2023). We test that on the baseline, over a grid of rates, batch sizes and widths. Each
# seed gives a *granulated Kendall coefficient* (Jiang et al., 2020): the rank correlation with the
# generalisation gap among runs that differ in one setting alone.

# %%
GRID = ["learning_rate", "batch_size", "width"]
grid_runs = runs[runs.arm == "grid"]
point = grid_runs.groupby(GRID).ngroup()  # each point of the grid is a condition of its own
grid_runs = grid_runs.assign(condition=point, control=point)
grid_stages = Stages(grid_runs, MEASURES)
points = grid_runs[["condition", *GRID]].drop_duplicates()
levels = dict.fromkeys([*sorted(settings.grid_rungs, reverse=True)[1:], settings.loss])
on_grid = {level: grid_stages.values("loss", level).merge(points) for level in levels}

figure, all_axes = panels(len(SHARPNESS), columns=2, height=2.3, sharey=True)
for axes, measure in zip(all_axes, SHARPNESS, strict=True):
    by_rate = on_grid[settings.loss].groupby("learning_rate")
    for (rate, own), marker in zip(by_rate, cycle("os^Dv")):
        gap = own.generalisation_gap
        axes.plot(own[measure], gap, marker, alpha=0.6, markeredgewidth=0, label=f"Rate {rate:g}")
    measure_axis(axes, "x", measure, on_grid[settings.loss][measure])
all_axes[0].set_ylabel(label("generalisation_gap"))
legend(figure)
caption = f"The baseline over the grid, at a loss of {settings.loss:g}. Each dot is a run."
paper.figure("curves_grid", figure, caption)

kendall = pd.concat(
    judge("", [granulated_kendall(values, GRID, measure)]).assign(level=level)
    for level, values in on_grid.items()
    for measure in [*SHARPNESS, "relative_flatness_centred"]
)
caption = "Over the grid, each measure's granulated Kendall coefficient with the gap, at each loss."
paper.table("curves_grid", effects_table(kendall, ["level", "seeds"]), caption)

# %% [markdown]
# That coefficient is a mean over the three settings. Here each is varied by itself, which was not
# pre-specified.

# %%
by_setting = []
for varied, measure in product(GRID, SHARPNESS):
    along_one = granulated_kendall(on_grid[settings.loss], GRID, measure, varied=[varied])
    by_setting.append(judge("", [along_one]).assign(varied=varied))
table = effects_table(pd.concat(by_setting), ["varied", "seeds"])
caption = (
    f"Kendall's coefficient with the gap at a loss of {settings.loss:g}, along each setting. A "
    "Student interval can pass 1 or −1, though no coefficient does."
)
paper.table("curves_grid_settings", table, caption)

# %% [markdown]
# The plain rank correlation with test accuracy is not pre-specified. We take it over the means of
# the grid's settings. We also take it over those of the conditions, and there at equal confidence,
# since not all of them reach the loss.

# %%
correlations = []
six_at_confidence = at_confidence.query("condition != @NOISE")
for family, values in {"grid": on_grid[settings.loss], "conditions": six_at_confidence}.items():
    for measure in [*SHARPNESS, "relative_flatness_centred"]:
        means = values.groupby("condition")[[measure, "test_accuracy"]].mean().dropna()
        row = {"over": family, "measure": measure, "points": len(means)}
        correlations.append(row | {"correlation": means.corr("spearman").iloc[0, 1]})
caption = (
    f"Spearman's rank correlation with test accuracy: over the grid at a loss of {settings.loss:g},"
    f" and over the conditions at an uncertainty of {settings.uncertainty:g}."
)
paper.table("curves_correlations", pd.DataFrame(correlations), caption, digits=2)

# %% [markdown]
# ## The answer
#
# Boundary crossings are counted only at the rung, so that claim takes the networks that stopped
# there. A claim with several comparisons is judged by intervals that hold jointly.

# %%
c23 = judge("C23", stages.comparisons(six_at_confidence, "relative_flatness"), planned=True)
c24 = judge("C24", stages.comparisons(six_at_confidence, "gauss_newton_trace"), planned=True)
kendall_of_trace = granulated_kendall(on_grid[settings.loss], GRID, "gauss_newton_trace")
c26 = judge("C26", [kendall_of_trace], planned=True)


def of_random_labels(claim: str, rows: pd.DataFrame, measure: str) -> pd.DataFrame:
    """Judge the runs on random labels against the baseline, whose condition they share."""
    treated = rows[rows.condition == NOISE].assign(condition="baseline")
    cell = paired(treated, rows[rows.condition == "baseline"], measure, NOISE)
    return judge(claim, [cell], planned=True)


stopped = pd.concat([six, noise]).query("rung == @settings.loss")
stopped = stopped.assign(boundary_crossings=stopped.boundary_crossings.where(stopped.reached))
c25 = of_random_labels("C25", at_loss, "gauss_newton_trace")
c27 = of_random_labels("C27", stopped, "boundary_crossings")
paper.findings(pd.concat([c23, c24, c25, c26, c27]))

paper.save()
paper.answer(
    verdict(c23, "by relative flatness"),
    f"At an uncertainty of {settings.uncertainty:g} it changes by {in_words(c23, 'condition')}.",
)
paper.answer(
    verdict(c24, "by the trace, which sees the whole network"),
    f"It changes by {in_words(c24, 'condition')}.",
)
flatness = split[split.measure == "relative_flatness"].dropna(subset="ratio")
if len(flatness):
    largest = flatness.loc[flatness.ratio.idxmax()]
    paper.answer(
        f"At epoch {last_epoch}, the largest ratio of relative flatness is that of "
        f"{condition_label(largest.condition)}: ×{largest.ratio:.3g}, which is "
        f"{largest.confidence:.3g} from confidence times {largest.rest:.3g} from the rest."
    )
paper.answer(
    "Do random labels raise the trace at equal loss?",
    f"{verdict(c25)} It changes by {in_words(c25)}.",
)
paper.answer(
    "Does a higher trace go with a wider generalisation gap?",
    f"{verdict(c26)} The rank correlation is {in_words(c26)}.",
)
paper.answer(
    "Do random labels give more boundary crossings, as a measure of complexity should?",
    f"{verdict(c27)} The count changes by {in_words(c27)}.",
)
