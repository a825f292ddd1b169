# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Minima at equal loss
#
# Under cross-entropy every measure of sharpness falls with the training loss, and regularised runs
# keep more of it. Are they still sharper, and better, when the losses are equal (C14 to C18)? Does
# making a minimum flatter make it more accurate (C19)? Does sharpness go with the generalisation
# gap (C20), SAM's radius (C21) or random labels (C22)? In every measure, larger is sharper.
#
# Each network trains at a constant rate down a *ladder* of losses. At the first check at or under a
# *rung* its weights are kept, and its logits are scaled down until the loss equals the rung, which
# changes no prediction. A *minimum* is the last rung with the training set fitted.
#
# A *condition* is one way to train: the *baseline*, augmentation or weight decay, each without and
# with *SAM* (sharpness-aware minimisation, which takes each gradient a distance ρ uphill).
# *Relative flatness* (Petzka et al., 2021) is the curvature of the loss in the last layer, weighted
# so that rescaling the features does not change it. The *gap* is training less test accuracy.
# *Boundary crossings* count how often the prediction changes between two test images.

# %% tags=["parameters"]
profile = "quick"  # a shipped profile's name, or a YAML file
seeds = None  # such as "10,11"; None takes the profile's
out = None  # the output folder; None is paper/<profile>

# %%
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
from matplotlib.ticker import NullFormatter

from flatsharp.locations import WORDS
from flatsharp.report import describe, label, plot_curves, summarise
from flatsharp.report.claims import sam_pairs, with_controls
from flatsharp.report.effect_figures import draw_effects, effect_label
from flatsharp.report.figures import legend, measure_axis, panels
from flatsharp.report.findings import (
    Effect,
    against_controls,
    by_level,
    granulated_kendall,
    judge,
    paired,
)
from flatsharp.report.names import CONDITION_STYLES, value_label
from flatsharp.report.outputs import slug
from flatsharp.report.sentences import in_words, listed, span, told
from flatsharp.report.tables import Table
from flatsharp.report.text import number
from flatsharp.report.views import long_form
from flatsharp.sections import open_section
from flatsharp.study.probes import Probe
from flatsharp.training import RunSpec

study, paper = open_section("minima", profile, seeds, out)
settings = study.profile.minima
if not settings.datasets:
    raise ValueError("the profile has no `minima.datasets`; `minima: {}` takes its parent's")
# The paper's six conditions at a constant rate, whatever the other sections train.
training = study.profile.training.model_dump(exclude={"conditions", "schedule"})
study = study.changed(datasets=settings.datasets, measures=settings.measures, training=training)
paper.subsets = {name: m.examples for name, m in settings.measures.items() if m.examples}

# %% [markdown]
# ## The runs
#
# | arm | what it trains |
# |---|---|
# | `conditions` | the six conditions, on every task |
# | `push` | with relative flatness added to the loss (FAM; Adilova et al., 2023) |
# | `long` | the baseline, for about as many epochs as augmentation needs |
# | `radius` | SAM at other radii |
# | `noise` | the baseline on partly or wholly random labels |
# | `grid` | the baseline over rates, batch sizes and widths |
#
# All but the first are on the first task alone.

# %%
RUNGS = sorted(settings.rungs, reverse=True)
base, sam = study.spec("baseline"), study.spec("sam")
arms = {
    "conditions": [spec for pair in study.pairs() for spec in study.conditions([0], *pair)],
    "push": [study.spec(name) for name in settings.push],
    "long": [base.replace(epochs=settings.long_epochs)],
    "radius": [sam.replace(rho=rho, name="sam") for rho in settings.radii],
    "noise": [base.replace(label_noise=share) for share in settings.shares],
    "grid": [
        base.replace(learning_rate=rate, batch_size=size, width=width)
        for rate, size, width in product(
            settings.learning_rates, settings.batch_sizes, settings.widths
        )
    ],
}

if any(spec.schedule != "constant" for specs in arms.values() for spec in specs):
    raise ValueError("minima trains at a constant rate; remove `schedule` from its models")
trained = study.profile.network(*study.profile.main).conditions
for spec in [base, *arms["push"]]:
    if spec.control not in trained or spec.condition in set(trained) - {"baseline"}:
        raise ValueError(f"minima's conditions must hold {spec.control}, and none of the pushes")

# %% [markdown]
# The closed forms are taken at every rung, and the costly measures at the minimum. *Centred*
# relative flatness takes the last layer's features about their mean: a constant added to them,
# and taken off the bias, changes no prediction, yet raises the plain form at will.
# An augmented run is also measured on one
# *frozen* draw of its augmentation, since that is the loss it minimises. PGD is an attack on the
# pixels; on the *margin* it cannot be fooled by large logits.

# %% tags=["plan"]
CLOSED = [
    *map(study.probe, ["loss", "fisher_rao", "relative_flatness"]),
    study.probe("relative_flatness", "relative_flatness_centred", centred=True),
]
NORMS = [study.probe("gradient_norm"), study.probe("weight_norm")]
COSTLY = [
    *map(study.probe, ["sam_sharpness", "hessian_top_eigenvalue", "hessian_trace"]),
    *map(study.probe, ["adaptive_sharpness", "adaptive_sharpness_worst"]),
]
CONFIDENCE = [
    study.probe("ece"),
    study.probe("adversarial_accuracy", "adversarial_accuracy_2", radius=2),
]
BLIND_TO_SCALE = [
    *map(study.probe, ["predictions", "corruption_accuracy", "boundary_crossings"]),
    *(
        study.probe(
            "adversarial_accuracy", f"adversarial_accuracy_margin_{r}", radius=r, loss="margin"
        )
        for r in (1, 2, 8)
    ),
]


def probes(arm: str, spec: RunSpec, rung: float) -> list[Probe]:
    """What is taken of a run at a rung, with its logits scaled until the loss is that rung."""
    whole = rung == RUNGS[-1] and arm in ("conditions", "push", "long")
    sharpness = CLOSED + COSTLY * whole
    scaled = [study.probe("logit_scale"), *sharpness, *NORMS, *CONFIDENCE * whole]
    if spec.augment:
        scaled += [probe.variant("frozen", augmentation="frozen") for probe in sharpness]
    if spec.label_noise:
        scaled += [probe.variant("true_labels", labels="true") for probe in CLOSED]
    loss, *accuracies = study.probes()
    return [
        *(replace(probe, view=replace(probe.view, match_loss=rung)) for probe in scaled),
        loss.variant("unscaled"),
        *accuracies,
        *BLIND_TO_SCALE * whole,
    ]


asked = [
    (arm, spec, rung)
    for arm, specs in arms.items()
    for spec in specs
    for rung in (RUNGS[-1:] if arm == "long" else RUNGS)
]
frames = study.gather(
    *(
        (
            [
                spec.replace(
                    seed=seed,
                    stop_at_loss=None if arm == "long" else rung,
                    loss_checks=settings.loss_checks,
                )
                for seed in study.seeds(settings)
            ],
            probes(arm, spec, rung),
        )
        for arm, spec, rung in asked
    )
)

# %%
runs = pd.concat(
    [frame.assign(arm=arm, rung=rung) for (arm, _, rung), frame in zip(asked, frames, strict=True)],
    ignore_index=True,
)
runs["reached"] = (runs.outcome == "finished") & ((runs.loss / runs.rung - 1).abs() <= 0.01)
first = ["dataset", "model", "arm", "condition", "seed"]
kept = [column for column in runs.columns.drop(first) if not column.endswith("_detail")]
paper.csv("minima.csv", runs[first + kept])
unscaled = [
    *runs.columns[: runs.columns.get_loc("epochs_trained") + 1],
    "train_accuracy",
    "test_accuracy",
]
paper.runs(runs[unscaled].assign(loss=runs.loss_unscaled))

# A run that is at no minimum keeps its row, for the counts, and loses its values.
SHARP = [probe.column for probe in CLOSED[1:]]
CURVED = [probe.column for probe in COSTLY]
RELIABLE = ["test_accuracy", "ece", "corruption_accuracy", "disagreement"]
ROBUST = ["boundary_crossings", "adversarial_accuracy_2", *(p.column for p in BLIND_TO_SCALE[3:])]
last = runs[runs.rung == RUNGS[-1]]
at_minimum = last.reached & (last.train_accuracy >= settings.fitted)
minima = last.assign(outcome=np.where(at_minimum, "finished", "missed_target"))
minima.loc[
    ~at_minimum, [*SHARP, *CURVED, *RELIABLE, *ROBUST, "gradient_norm", "generalisation_gap"]
] = np.nan
for _, alike in minima[at_minimum].groupby(["dataset", "model", "arm", "condition"]):
    # Disagreement is with the other seeds that are at a minimum.
    if len(predicted := alike.reindex(columns=["predictions_detail"]).dropna()):
        rows = np.array(predicted.predictions_detail.tolist())
        totals = np.array([(rows != row).mean(1).sum() for row in rows])
        minima.loc[predicted.index, "disagreement"] = totals / (len(rows) - 1 or np.nan)


def title(dataset: str, model: str) -> str:
    """A task's name: its data set, and its model if that has several."""
    return value_label(dataset) + f", {value_label(model)}" * (len(study.pairs(dataset)) > 1)


def of(*names: str, pair: tuple[str, str] = study.profile.main) -> pd.DataFrame:
    """The minima of some arms, on one task."""
    return minima[minima.arm.isin(names) & (minima.dataset == pair[0]) & (minima.model == pair[1])]


tasks = {pair: of("conditions", pair=pair) for pair in study.pairs()}
six = tasks[study.profile.main]
baseline = six[six.condition == "baseline"]

# %% [markdown]
# ## Did they get there?

# %%
scales = runs.logit_scale[runs.reached & (runs.arm != "long")]
caption = (
    f"The runs at a minimum: a loss of {RUNGS[-1]:g}, and a training accuracy of at least "
    f"{settings.fitted:g}. One that is not drops its pair from every test. Over all rungs, the "
    f"logits' scale is at least 0.9 in {(scales >= 0.9).sum()} of {len(scales)} cases."
)
columns = ["epochs_trained", "loss_unscaled", "logit_scale", "train_accuracy"]
paper.table(
    "minima_reached", summarise(minima, ["dataset", "model", "arm", "condition"], columns), caption
)

for pair in tasks:
    own = of("conditions", "push", pair=pair)
    epochs = own[own.outcome == "finished"].epochs_trained
    caption = f"A minimum takes {epochs.min():.0f} to {epochs.max():.0f} epochs. " * bool(
        len(epochs)
    )
    caption += f"The loss and accuracy on each epoch's batches, as trained on. {describe(own)}."
    if figure := plot_curves(own):
        paper.figure(slug("minima_curves", *pair), figure, caption)

# %% [markdown]
# ## Down the ladder

# %%
ladder = runs[runs.reached & runs.arm.isin(["conditions", "push"])]
figure, all_axes = panels(len(tasks) * len(SHARP), len(SHARP), sharex=True)
for axes, (pair, measure) in zip(all_axes, product(tasks, SHARP), strict=True):
    own = ladder[(ladder.dataset == pair[0]) & (ladder.model == pair[1])]
    for condition, group in own.groupby("condition", sort=False):
        colour, marker = CONDITION_STYLES[condition]
        means = np.exp(np.log(group[measure]).groupby(group.rung).mean())
        axes.plot(means, color=colour, marker=marker, markersize=3, label=label(condition))
    axes.set(xscale="log", xlabel=label("loss"), title=title(*pair))
    axes.set_xticks(RUNGS, [f"{rung:g}" for rung in RUNGS])
    axes.xaxis.set_minor_formatter(NullFormatter())
    measure_axis(axes, "y", measure, own[measure])
legend(figure)
ends = [
    ladder[(ladder.rung == rung)].set_index([*first]).relative_flatness
    for rung in (RUNGS[0], RUNGS[-1])
]
fall = np.exp(np.log(ends[1] / ends[0]).mean())
caption = f"From the first rung to the last, relative flatness changes by ×{number(fall)}. " * bool(
    fall > 0
)
caption += "Sharpness at each rung, as the geometric mean over seeds. Training runs right to left."
paper.figure("minima_ladder", figure, caption)

# %% [markdown]
# ## At the minimum
#
# An *effect* pairs each seed's run with its control: the geometric mean of the ratios for sharpness
# and complexity, and otherwise the mean difference. Its interval is Student's, at 95% jointly over
# the conditions of one task.


# %%
def effects_table(name: str, effects: pd.DataFrame, caption: str) -> None:
    """A row for each measure, and a column for each condition."""
    words = effects.assign(effect=[in_words(row) for _, row in effects.iterrows()])
    wide = words.pivot(index="measure", columns="condition", values="effect")
    shown = wide.loc[effects.measure.unique(), effects.condition.unique()].reset_index()
    shown = shown.assign(measure=shown.measure.map(label)).rename_axis(columns=None)
    data = effects.drop(columns=["claim", "expected", "finding", "planned"])
    paper.table(name, Table(data, shown, left=1), f"{caption} × marks a ratio.")


for pair in tasks:
    own = of("conditions", "push", pair=pair)
    for name, columns in {"sharpness": SHARP + CURVED, "reliability": RELIABLE + ROBUST}.items():
        caption = f"{label(name)} at the minimum. {describe(own)}."
        paper.table(slug("minima", name, *pair), summarise(own, "condition", columns), caption)

if len(augmented := minima[minima.augment]):
    columns = ["loss", *SHARP, *CURVED]
    table = summarise(
        long_form(augmented, columns, "on", {"frozen": ""}),
        ["dataset", "model", "condition"],
        columns,
    )
    paper.table(
        "minima_frozen", table, "The augmented minima, on one frozen draw of their augmentation."
    )

# %%
shown = [*SHARP, "hessian_trace", "adaptive_sharpness_worst", "test_accuracy"]
figure, all_axes = panels(len(shown), height=1.6, sharey=True)
for axes, measure in zip(all_axes, shown, strict=True):
    series = {title(*p): judge("", against_controls(task, measure)) for p, task in tasks.items()}
    draw_effects(axes, series)
    axes.set_xlabel(effect_label(measure))
legend(figure)
change = span(
    pd.concat(judge("", against_controls(t, "relative_flatness")) for t in tasks.values())
)
caption = f"At equal loss, regularisers change relative flatness by {change}. " * bool(change)
caption += (
    "Each condition against its control at the minimum, with intervals from five seeds up. "
    "Effects inside the grey band are too small to matter."
)
paper.figure("minima_effects", figure, caption)

# %% [markdown]
# ## The push on flatness
#
# A push counts only if it lowers relative flatness at least 1.5 times, centred or not. It may move
# that one measure and no other, so the Hessian stands beside it.

# %%
pushes = [(a, b) for name, a, b in with_controls(of("conditions", "push")) if name in settings.push]
columns = [*SHARP, "hessian_trace", "hessian_top_eigenvalue", "test_accuracy", "ece"]
pushed = pd.concat(judge("", [paired(a, b, measure) for a, b in pushes]) for measure in columns)
effects_table("minima_push", pushed, "Each push against its control.")
lowered = pushed[pushed.measure.isin(SHARP[1:])].groupby("condition").effect
counts = lowered.agg(lambda ratios: (ratios <= 1 / 1.5).all())

figure, all_axes = panels(2, height=2.2, sharex=True, sharey=True)
for axes, measure in zip(all_axes, SHARP[1:], strict=True):
    for both in pushes:
        for side in both:
            colour, marker = CONDITION_STYLES[name := side.condition.iloc[0]]
            axes.plot(side[measure], side.test_accuracy, marker, color=colour, label=label(name))
        head, tail = (side.set_index("seed")[[measure, "test_accuracy"]].dropna() for side in both)
        for seed in head.index.intersection(tail.index):
            style = {"arrowstyle": "->", "color": "0.6", "linewidth": 0.6}
            axes.annotate("", tuple(head.loc[seed]), tuple(tail.loc[seed]), arrowprops=style)
    measure_axis(axes, "x", measure, of("conditions", "push")[SHARP[1:]].melt().value)
all_axes[0].set_ylabel(label("test_accuracy"))
legend(figure)
flatter, gain = (span(pushed[pushed.measure == m]) for m in ("relative_flatness", "test_accuracy"))
caption = f"The push changes relative flatness by {flatter}, and test accuracy by {gain}. " * bool(
    flatter
)
caption += (
    "An arrow runs from each control to its flattened twin of the same seed. If flatness made a "
    f"network more accurate, the arrows would rise. {describe(of('conditions', 'push'))}."
)
paper.figure("minima_push", figure, caption)

# %% [markdown]
# ## Is it only the time spent training?

# %%
long = of("long")
rivals = {"long against baseline": (long, baseline)}
if len(augment := six[six.condition == "augment"]):
    rivals["augment against long"] = (augment, long)
columns = [*SHARP, "hessian_trace", "boundary_crossings", "test_accuracy"]
timed = pd.concat(
    judge("", [paired(*two, m, name) for name, two in rivals.items()]) for m in columns
)
caption = f"Long is the baseline after {settings.long_epochs} epochs, scaled to the last rung."
effects_table("minima_long", timed, caption)

# %% [markdown]
# ## SAM's radius, random labels and the grid
#
# The grid's *granulated Kendall coefficient* (Jiang et al., 2020) is the rank correlation of a
# measure with the generalisation gap among runs that differ in one setting alone.

# %%
radius = pd.concat([baseline, six[six.condition == "sam"], of("radius")]).sort_values("rho")
radius = radius.drop_duplicates("run_id")
columns = ["epochs_trained", *SHARP, "gradient_norm", "test_accuracy"]
paper.table("minima_radius", summarise(radius, "rho", columns), "SAM's radius, at the minimum.")

noise = pd.concat([baseline, of("noise")])
on_true = ["loss_true_labels", "fisher_rao_true_labels"]
caption = "Random labels at the minimum, and on the true labels, where the network is at none."
paper.table("minima_noise", summarise(noise, "label_noise", columns + on_true), caption)

GRID = ["learning_rate", "batch_size", "width"]
table = summarise(of("grid"), GRID, [*columns, "generalisation_gap"])
paper.table("minima_grid", table, "The baseline over a grid, at the minimum.")


def kendall(measure: str) -> Effect:
    seeds = of("grid").groupby("seed")
    values = [granulated_kendall(own, measure, "generalisation_gap", GRID) for _, own in seeds]
    smallest, finite = WORDS["smallest"]["correlation"], [v for v in values if not np.isnan(v)]
    return Effect(*study.profile.main, "grid", measure, "difference", smallest, finite)


# %% [markdown]
# ## What we found
#
# An effect is *absent* if its interval lies within the smallest that matters. Otherwise it *holds*
# or is *reversed* if the interval excludes no effect, and is *undecided* if it does not. With under
# five seeds it is only *descriptive*. These rules are older than the runs.


# %%
def on_each_task(measure: str) -> list[Effect]:
    return [effect for task in tasks.values() for effect in against_controls(task, measure)]


without_sam = [(a, b) for task in tasks.values() for _, a, b in sam_pairs(task, task)]
accuracy = [paired(a, b, "test_accuracy") for a, b in pushes]
CLAIMS = {
    "C14": [paired(a, b, "adaptive_sharpness_worst") for a, b in without_sam],
    "C15": on_each_task("adversarial_accuracy_margin_2"),
    "C16": on_each_task("boundary_crossings"),
    "C17": on_each_task("relative_flatness"),
    "C18": on_each_task("test_accuracy"),
    "C19": [replace(effect, testable=counts[effect.condition]) for effect in accuracy],
    "C20": [kendall(m) for m in ("relative_flatness", "fisher_rao", "gradient_norm")],
    "C21": by_level(radius, "rho", "relative_flatness"),
    "C22": by_level(noise, "label_noise", "relative_flatness"),
}
findings = pd.concat(
    judge(claim, cells, -1 if claim == "C14" else 1, planned=True)
    for claim, cells in CLAIMS.items()
)
paper.findings(findings)

weak = listed(map(label, counts.index[~counts & (lowered.count() > 0)]))
for claim, rows in findings.groupby("claim", sort=False):
    note = f" Relative flatness was not lowered 1.5 times by {weak}." * bool(
        claim == "C19" and weak
    )
    paper.text(f"finding_{claim}", told(rows) + note)

# %% [markdown]
# Relative flatness decides C17. The other measures need not agree with it, so the same comparison
# follows for them, on the first task. These are not among the claims fixed before the runs.

# %%
OTHERS = ["relative_flatness_centred", "fisher_rao", "sam_sharpness", "hessian_trace"]
beside = {measure: judge("", against_controls(six, measure)) for measure in OTHERS}
caption = f"Each condition against its control, in other measures of sharpness. {describe(six)}."
effects_table("minima_other_measures", pd.concat(beside.values()), caption)


# %%
def cells(claim: str, pair: tuple[str, str] = study.profile.main) -> pd.DataFrame:
    return findings[(findings[["claim", "dataset", "model"]] == [claim, *pair]).all(axis=1)]


def sharper_and(rows: pd.DataFrame, *states: str) -> str:
    """The conditions that are sharper on the main task, and have such a finding in these rows."""
    sharper = cells("C17").query("finding == 'holds'").condition
    other = rows[rows.finding.isin(states)].condition
    return listed(sharper[sharper.isin(other)].map(label))


def after_long(measure: str) -> pd.DataFrame:
    return timed[(timed.measure == measure) & (timed.condition == "augment against long")]


second = next((pair for pair in tasks if pair != study.profile.main), ("", ""))
paper.value("minima_task", describe(six))
paper.value("minima_data", value_label(study.profile.main[0]))
paper.value("minima_fitted", f"{100 * settings.fitted:g}%")
paper.value("minima_rung", f"{RUNGS[-1]:g}")
paper.value("minima_reached", f"{at_minimum.sum()} of {len(last)}")
paper.value("minima_sharper", cells("C17"))
paper.value("minima_centred", beside["relative_flatness_centred"])
paper.value("minima_fisher_rao", beside["fisher_rao"])
paper.value("minima_sam_sharpness", beside["sam_sharpness"])
paper.value("minima_trace", beside["hessian_trace"])
paper.value("sharper_yet_flatter", sharper_and(beside["hessian_trace"], "reversed"))
paper.value("minima_gain", cells("C18"))
paper.value("minima_sam_gain", cells("C18").query("condition == 'sam'"))
paper.value("still_sharper", sharper_and(cells("C17"), "holds"))
paper.value("sharper_and_better", sharper_and(cells("C18"), "holds"))
paper.value("sharper_not_better", sharper_and(cells("C18"), "absent", "reversed"))
paper.value("sharper_and_complex", sharper_and(cells("C16"), "holds"))
paper.value("sharper_not_complex", sharper_and(cells("C16"), "absent", "reversed"))
paper.value("second_task", describe(tasks[second]) if second in tasks else None)
paper.value("second_data", value_label(second[0]))
paper.value("second_is_names", second[0] == "names")
paper.value("second_sharper", cells("C17", second))
paper.value("second_gain", cells("C18", second))
paper.value("long_epochs", settings.long_epochs)
needed = augment.epochs_trained[augment.outcome == "finished"].median()
paper.value("augment_epochs", needed)
paper.value("long_enough", settings.long_epochs >= 0.75 * needed)
paper.value("long_sharper", after_long("relative_flatness"))
paper.value("long_gain", after_long("test_accuracy"))
paper.value("nearby", cells("C14"))
paper.value("attacked", cells("C15"))
paper.value("crossings", cells("C16"))
paper.value("push_gain", cells("C19"))
paper.value("push_helps_some", 0 < cells("C19").finding.eq("holds").sum() < len(cells("C19")))
paper.value("push_weak", weak)
paper.value("push_flatness", pushed[pushed.measure == "relative_flatness"])
paper.value("push_centred", pushed[pushed.measure == "relative_flatness_centred"])
paper.value("push_trace", judge("", [paired(a, b, "hessian_trace") for a, b in pushes], -1))
paper.value("push_eigenvalue", pushed[pushed.measure == "hessian_top_eigenvalue"])
paper.value("kendall", cells("C20"))
paper.value("minima_radius", cells("C21"))
paper.value("minima_noise", cells("C22"))

# %%
paper.save()
