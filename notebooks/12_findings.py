# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Findings
#
# Which claims hold? This notebook reads the CSV files that the others saved, and needs neither data
# nor a store. It judges the two claims that span sections, asks how much of sharpness the training
# loss explains, sets our numbers beside the published ones, and collects every finding.
#
# *Sharpness* is how fast the training loss rises around the trained weights; relative flatness is
# the measure of it that decides, and larger is sharper. A *condition* is one way to train, such as
# with *SAM* (sharpness-aware minimisation). An *effect* pairs each run with its seed's control: the
# geometric mean of the ratios for sharpness, and otherwise the mean difference. A *cell* is one
# comparison on one measure. The *main table* is the profile's first network on its first data set.

# %% tags=["parameters"]
profile = "quick"  # a shipped profile's name, or a YAML file
seeds = None  # such as "10,11"; None takes the profile's
out = None  # the output folder; None is paper/<profile>

# %% tags=["plan"]
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from flatsharp.locations import WORDS
from flatsharp.report import RELIABILITY, SHARPNESS, label, paired_cells, plot_scatter
from flatsharp.report.claims import CLAIMS, exact_cell, sentence, verdict
from flatsharp.report.effect_figures import draw_effects
from flatsharp.report.figures import legend, panels
from flatsharp.report.findings import Effect, against_controls, judge
from flatsharp.report.names import value_label
from flatsharp.report.published import published_effects, published_numbers
from flatsharp.report.saved import (
    from_old_sources,
    manifests,
    merged_findings,
    retrained,
    saved_cells,
    saved_runs,
)
from flatsharp.report.sentences import in_words, listed, span, tally
from flatsharp.report.statistics import variance_explained
from flatsharp.report.tables import Table, findings_table, standard_error
from flatsharp.report.text import mean_and_error, number, percentages
from flatsharp.sections import open_section
from flatsharp.study.probes import ALL_MEASURES
from flatsharp.study.profile_files import load_profile
from flatsharp.study.study import plugin_versions

study, paper = open_section("findings", profile, seeds, out)

# %%
training = saved_runs(paper.folder, "training")
of_sections = saved_cells(paper.folder, without="findings")
found_before = merged_findings(paper.folder, without="findings")


def of_main(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs, or the findings, of the main table's network and data."""
    return runs[(runs.reindex(columns=["dataset", "model"]) == [*study.profile.main]).all(axis=1)]


# %% [markdown]
# ## Across settings (C8)
#
# Each task and setting outside the main table is judged by itself. Only the verdict by
# significance pools them, which can hide a setting that goes the other way.

# %%
SETTING = ["dataset", "model", "batch_size", "learning_rate"]
expected = dict.fromkeys(SHARPNESS, +1) | RELIABILITY
signs = pd.Series(expected).drop("disagreement")  # its values share seeds


def as_claimed(setting: pd.DataFrame) -> dict[str, Any]:
    """How many regularised runs differ from their seed's baseline in the claim's direction."""
    by_seed, plain = setting.set_index("seed"), (setting.condition == "baseline").to_numpy()
    treated = by_seed.loc[~plain, signs.index]
    change = treated - by_seed.loc[plain, signs.index].reindex(treated.index)
    counts = {
        "baseline_train_accuracy": setting.train_accuracy[plain].mean(),
        "pairs": len(change.dropna(how="all")),
    }
    return counts | (change * signs > 0).sum().where(change.notna().any()).to_dict()


paper.place("findings")
runs, c8 = saved_runs(paper.folder, "training", "hyperparameter_grid"), of_sections[:0]
effects = []
if len(runs):
    main = (*study.profile.main, study.baseline().batch_size, study.baseline().learning_rate)
    outside = runs[[row != main for row in runs[SETTING].itertuples(index=False, name=None)]]
    outside = outside.drop_duplicates([*SETTING, "condition", "seed"])
    rows = [
        dict(zip(SETTING, values, strict=True)) | as_claimed(setting)
        for values, setting in outside.groupby(SETTING, sort=False)
    ]
    if rows:
        caption = (
            "Each setting of C8. Of its pairs of a regularised run and its baseline, the "
            "number in which that run is the sharper, or the better. These are counts, not tests."
        )
        paper.table("across_settings", Table.plain(pd.DataFrame(rows), digits=4), caption)
    c8 = paper.claim("C8", paired_cells(outside, expected, settings=SETTING)).assign(claim="C8")
    for (_, _, size, rate), setting in outside.groupby(SETTING, sort=False):
        effects += [
            replace(effect, condition=f"{effect.condition}, batch {size}, rate {rate:g}")
            for measure in ("relative_flatness", *RELIABILITY)
            for effect in against_controls(setting, measure)
        ]
across = judge("C8", effects, expected)

if len(own := across[across.measure.isin(["relative_flatness", "test_accuracy"])]):
    parts = own.condition.str.extract(r"(?P<condition>.*), (?P<setting>batch .*)")
    data = own.assign(**parts, effect=[in_words(row) for _, row in own.iterrows()])
    keys = ["measure", "dataset", "model", "setting"]
    wide = data.pivot_table("effect", keys, "condition", "first", sort=False).reset_index()
    shown = Table.plain(wide.rename_axis(columns=None).sort_values("measure", kind="stable")).shown
    caption = "Each condition's effect, for each task and setting outside the main table."
    paper.table("other_tasks", Table(own, shown, left=4), caption)

# %% [markdown]
# ## Is one range of sharpness best? (C9)
#
# A task is a data set with a model. Its range runs over the seeds of its most accurate condition,
# so it needs two seeds.

# %%
paper.place("findings")
c9, spread = of_sections[:0], []
if len(training):
    rows = []
    for (dataset, model), task in training.dropna(subset="test_accuracy").groupby(
        ["dataset", "model"], sort=False
    ):
        best = task[
            task.condition == task.groupby("condition", sort=False).test_accuracy.mean().idxmax()
        ]
        row = {
            "dataset": dataset,
            "model": model,
            "most_accurate": best.condition.iloc[0],
            "seeds": len(best),
        }
        rows.append(
            row | {f"{m}_{end}": best[m].agg(end) for m in SHARPNESS for end in ("min", "max")}
        )
    ends = [f"{m}_{end}" for m in SHARPNESS for end in ("min", "max")]
    ranges = pd.DataFrame(rows, columns=["dataset", "model", "most_accurate", "seeds", *ends])
    shown = Table.plain(ranges.drop(columns=ends)).shown
    for m in SHARPNESS:
        shown[m] = [
            f"{number(a)} to {number(b)}"
            for a, b in zip(ranges[f"{m}_min"], ranges[f"{m}_max"], strict=True)
        ]
    paper.table(
        "best_ranges",
        Table(ranges, shown, left=3),
        "The range of sharpness of each task's most accurate condition.",
    )

    found = []
    for m in SHARPNESS:
        wide = ranges[ranges.seeds > 1].dropna(subset=f"{m}_min")
        disjoint = bool(wide[f"{m}_min"].max() > wide[f"{m}_max"].min()) if len(wide) > 1 else None
        found.append(exact_cell("All tasks", m, "exact", disjoint, len(wide)))
    c9 = paper.claim("C9", found).assign(claim="C9")
    middles = np.log(ranges.relative_flatness_min * ranges.relative_flatness_max).dropna() / 2
    if len(middles) > 1:  # the highest range's middle, as a multiple of the lowest's
        names = ("all", "all", f"{len(middles)} tasks", "relative_flatness")
        spread = [Effect(*names, "ratio", WORDS["smallest"]["ratio"], [np.ptp(middles)])]
best_range = judge("C9", spread).assign(seeds=0)

# %% [markdown]
# ## What the training loss explains
#
# The Fisher-Rao norm is a constant times the root mean square of each example's loss less its
# entropy, so it must vanish with the loss. Do the runs keep to one line, whatever trained them?

# %%
paper.place("findings")
saved = saved_runs(paper.folder)
classifiers = saved.reindex(columns=[*dict.fromkeys([*saved, "run_id", "loss", *SHARPNESS])])
classifiers = classifiers.groupby("run_id").first().dropna(subset=["loss", *SHARPNESS])
alike = of_main(classifiers)
fitted = alike[alike.get("train_accuracy", alike.loss) >= 0.99]
explained = [variance_explained(alike, "loss", measure) for measure in SHARPNESS]
if percentages(explained):
    order = {name: index for index, name in enumerate(study.profile.conditions)}
    ordered = alike.sort_values("condition", key=lambda names: names.map(order))
    figure = plot_scatter(ordered, ["loss"], SHARPNESS, others=classifiers.drop(alike.index))
    for axes, share in zip(figure.axes, explained, strict=True):
        axes.annotate(f"R² = {share:.2f}", (0.05, 0.92), xycoords="axes fraction")
    everywhere = percentages(variance_explained(classifiers, "loss", m) for m in SHARPNESS)
    caption = (
        f"The log of the training loss explains {percentages(explained)} of the variance of log "
        f"sharpness, over the {len(alike)} runs of {value_label(study.profile.main[1])} on "
        f"{value_label(study.profile.main[0])}, at every setting, radius and share of random "
        f"labels, and with those stopped early; {len(fitted)} fit 99% of their training set. Over "
        f"all {len(classifiers)} classifiers outside the study of minima it explains {everywhere}."
    )
    paper.figure("sharpness_and_loss", figure, caption)

# %% [markdown]
# The loss can be levelled in three ways: by stopping early, by scaling a finished run's logits
# down, and by training every condition to one small loss. Only the last compares minima.

# %%
paper.place("findings")
controls = of_main(saved_runs(paper.folder, "controls"))
raw, series = found_before[found_before.claim == "C3"], {}
if len(raw):
    series["As trained"] = raw
if len(controls):
    series["Stopped early"] = found_before[found_before.claim == "C11"]
    scaled = controls[controls.run_id.isin(training.get("run_id", ()))]
    series["Logits scaled"] = judge("", against_controls(scaled, "relative_flatness_scaled"))
for pair, rows in found_before[found_before.claim == "C17"].groupby(
    ["dataset", "model"], sort=False
):
    series[f"Minima, {value_label(pair[1])} on {value_label(pair[0])}"] = rows
if series := {name: rows for name, rows in series.items() if span(rows)}:
    figure, (axes,) = panels(1, height=2.4)
    draw_effects(axes, series)
    axes.set_xlabel("Relative flatness, as a multiple of the control's")
    legend(figure)
    results = "; ".join(
        f"{name[0].lower()}{name[1:]}, {span(rows)}" for name, rows in series.items()
    )
    caption = (
        f"The effect of regularising on relative flatness: {results}. Among the runs as trained, "
        "the loss is not controlled. Bars are 95% intervals, from five seeds up, and effects in "
        "the grey band are too small to matter."
    )
    paper.figure("matched_ratios", figure, caption)

# %% [markdown]
# ## Beside the published numbers
#
# The paper's values follow its released code: relative flatness summed over batches, and
# random-label runs measured against the true labels. Ours are taken the same way here. A profile
# without CIFAR-10 has nothing that corresponds, so its first data set stands in, for the pattern.

# %%
paper.place("findings")
published = published_numbers()
stand_in = None if "cifar10" in study.profile.datasets else study.profile.main[0]
if study.profile == load_profile("paper"):
    warning = "Both are at the paper's scale."
else:
    warning = "The scales differ: the paper trains full-width networks on whole data sets."
    warning += " Compare the patterns, not the values."
if stand_in:
    warning += (
        f" The data differ too: the paper's rows are CIFAR-10, and ours {value_label(stand_in)}."
    )


def ours(runs: pd.DataFrame, row: Any) -> pd.Series:
    """Our values, over seeds, for one published number."""
    dataset = stand_in if stand_in and row.dataset == "cifar10" else row.dataset
    runs = runs[
        (runs.dataset == dataset) & (runs.model == row.model) & (runs.condition == row.condition)
    ]
    key, _, value = row.setting.partition("=")
    suffix = "_redrawn" if value == "redrawn" else ""
    if key in runs:
        runs = runs[runs[key] == float(value)]
    if row.experiment == "random_labels" and row.metric not in ("loss", "train_accuracy"):
        suffix = "_true_labels"
    if runs.empty:
        return pd.Series(dtype=float)
    if row.metric == "relative_flatness_summed":
        return (runs[f"relative_flatness{suffix}"] * runs.batches).dropna()
    return runs[row.metric + suffix].dropna()


for experiment, numbers in published.groupby("experiment", sort=False):
    runs = saved_runs(paper.folder, experiment)
    values = [ours(runs, row) for row in numbers.itertuples()] if len(runs) else []
    if not any(len(v) for v in values):
        continue
    data = numbers.assign(
        ours=[v.mean() for v in values],
        ours_sem=[*map(standard_error, values, numbers.metric)],
        seeds=[len(v) for v in values],
    )
    data = data[data.seeds > 0].rename(columns={"mean": "published", "sem": "published_sem"})
    keys = [key for key in ("dataset", "model", "condition", "setting") if data[key].nunique() > 1]
    lines = []
    for names, group in data.groupby(keys or ["condition"], sort=False):
        group = group.set_index("metric")
        head = dict(
            zip(keys, (value_label(name).rpartition("=")[2] for name in names), strict=False)
        )
        quoted = {
            m: mean_and_error(row.published, row.published_sem) for m, row in group.iterrows()
        }
        own = {m: mean_and_error(row.ours, row.ours_sem) for m, row in group.iterrows()}
        lines.append(head | {"source": "paper"} | quoted)
        lines.append(dict.fromkeys(keys, "") | {"source": f"ours ({group.seeds.max()})"} | own)
    shown = (
        pd.DataFrame(lines)
        .fillna("–")
        .rename(columns={"setting": data.setting.iloc[-1].partition("=")[0]})
    )
    subject = ", ".join([label(experiment), *(value_label(m) for m in data.model.unique())])
    caption = f"{subject}: the paper's mean (SEM) above ours, with our number of seeds."
    if experiment == "random_labels":
        caption += " Our sharpness is on the true labels, as in the released code; our loss and"
        caption += " accuracy are on the labels trained on."
    caption += f" {warning}"
    paper.table(f"published_{experiment}", Table(data, shown, left=len(keys) + 1), caption)

# %%
paper.place("findings")
theirs, main_runs = published_effects(), of_main(training)
if len(main_runs):
    here = pd.concat(
        [
            found_before[found_before.claim.isin(["C3", "C4"])],
            *(judge("", against_controls(main_runs, m)) for m in SHARPNESS[:2]),
        ]
    ).merge(theirs[["condition", "measure"]])
    if span(gain := here.query("condition == 'sam' and measure == 'test_accuracy'")):
        figure, all_axes = panels(4, columns=2, height=1.35, sharex="col", sharey="col")
        for axes, ((condition, unit), rows) in zip(
            all_axes, theirs.groupby(["condition", "unit"], sort=False), strict=True
        ):
            own = here[(here.condition == condition) & (here.unit == unit)]
            order = SHARPNESS if unit == "ratio" else [*RELIABILITY]
            draw_effects(axes, {"Here": own, "Published": rows}, "measure", order)
            axes.set_title(f"{label(condition)} against the baseline")
        all_axes[2].set_xlabel("Ratio")
        all_axes[3].set_xlabel("Difference, points")
        legend(figure)
        sharper = here.query("condition == 'sam' and measure == 'relative_flatness'")
        sam = theirs[theirs.condition == "sam"].set_index("measure", drop=False)
        caption = (
            f"SAM changes test accuracy by {span(gain)} here, and by "
            f"{in_words(sam.loc['test_accuracy'])} in the paper; it changes relative flatness by "
            f"{span(sharper) or 'an unknown ratio'} and by "
            f"{in_words(sam.loc['relative_flatness'])}. "
            "Our bars are 95% intervals, joint over a claim's cells, from five seeds up. The "
            "published bars are our reconstruction from the paper's standard errors, where we know "
            "them; in an empty row we know no published number. Effects in the grey band are too "
            f"small to matter. {warning}"
        )
        paper.figure("published_effects", figure, caption)

# %% [markdown]
# ## Verdicts by significance alone
#
# `claims.csv` calls a claim *supported* if some of its cells are significant in its favour and none
# against, however small the effect. The findings at the end of this notebook are stricter.

# %%
cells = pd.concat([c for c in (of_sections, c8, c9) if len(c)] or [of_sections], ignore_index=True)
by_claim = {claim: cells[cells.claim == claim] for claim in CLAIMS}
claims = pd.DataFrame(
    {
        "id": claim,
        "claim": CLAIMS[claim],
        "verdict": verdict(own),
        "cells": len(own),
        "for": (own.outcome == "for").sum(),
        "against": (own.outcome == "against").sum(),
        "sentence": sentence(claim, own),
    }
    for claim, own in by_claim.items()
)
paper.csv("claims.csv", claims)
paper.place("verdicts")
caption = (
    "The verdicts by significance alone, with the number of cells that are significant either way."
)
table = Table.plain(claims.drop(columns="sentence"))
table.shown.loc[claims.cells == 0, "verdict"] = "not run"
paper.table("verdicts", table, caption)

# %%
findings = pd.concat([found_before, across, best_range], ignore_index=True)
notes = []
judged = set(findings.dropna(subset="effect").claim)
if waiting := [claim for claim in WORDS["findings"] if claim not in judged]:
    notes.append(f"There is no result for {', '.join(waiting)}")
sections = {(m["notebook"], m["settings"]) for m in manifests(paper.folder).values()}
if len(training):
    tasks, planned = training.groupby(["dataset", "model"]).ngroups, len(study.profile.pairs)
    if tasks < planned:
        notes.append(f"C8 and C9 rest on {tasks} of the profile's {planned} tasks")
    if len(by_claim["C8"]) and "hyperparameter_grid" not in dict(sections):
        notes.append("C8 lacks the grid of batch sizes and rates")
if stale := sorted(
    {name for name, made in sections if made != study.settings_of(name)} - {"findings"}
):
    notes.append(
        f"Warning: made under settings that this profile no longer has: {', '.join(stale)}"
    )
for source, names in from_old_sources(paper.folder, plugin_versions()).items():
    notes.append(f"Warning: made from an older version of the {source}: {', '.join(names)}")
everything = saved_runs(paper.folder)
if redone := retrained(everything):
    notes.append(
        f"Warning: {redone} of the runs differ between sections, which happens when they are "
        "trained again on another processor; rerun every section from one store"
    )
paper.place("summary")
paper.text(
    "summary",
    ". ".join([f"These results are from the {paper.origin.scale}", *notes]) + ".",
)

paper.place("limits")
everything = (
    everything.drop_duplicates("run_id") if len(everything) else pd.DataFrame(columns=["outcome"])
)
outcomes = everything.outcome.value_counts()
paper.text(
    "limits",
    f"{study.profile.caveat} Of the {len(everything):,} runs behind this report, "
    f"{outcomes.get('diverged', 0)} diverged and {outcomes.get('missed_target', 0)} never reached "
    "the loss at which they were to stop.",
)

# %% [markdown]
# ## The protocol as it was run, and every cell

# %%
paper.place("protocol")
if len(training):
    groups = training.groupby(["dataset", "model"], sort=False)
    shared = [
        "train_examples",
        "test_examples",
        "width",
        "epochs",
        "batch_size",
        "learning_rate",
        "schedule",
        "precision",
    ]
    protocol = groups[shared].first().assign(seeds=groups.seed.nunique()).reset_index()
    recipe = study.profile.network(*study.profile.main)
    passes = {"first_pass": "its first pass", "both_passes": "both passes"}[recipe.sam_batch_norm]
    caption = (
        f"What was trained. In the main table, momentum is {recipe.momentum:g}, weight decay "
        f"{recipe.weight_decay:g} and SAM's ρ {recipe.rho:g} where they are on, and SAM "
        f"updates batch-norm statistics in {passes}."
    )
    paper.table("protocol", protocol, caption)

probes = [study.probe(name) for name in ALL_MEASURES]
rows = [
    (
        p.measure,
        p.view.split,
        f"at most {p.view.examples:,}" if p.view.examples else "all",
        "skipped"
        if p.skip
        else ", ".join(
            f"{key.replace('_', ' ')} {value:g}"
            for key, value in p.settings.items()
            if value and key != "radius"
        ),
    )
    for p in probes
    if p.settings or p.view.examples or p.skip
]
table = pd.DataFrame(rows, columns=["name", "split", "examples", "settings"]).assign(
    name=lambda t: t.name.map(label)
)
paper.table(
    "measure_settings", table, "The measures that have settings. All others take every example."
)

# %%
paper.place("cells")
cells = pd.concat([own for own in by_claim.values() if len(own)] or [of_sections])
cells = cells[["claim", *cells.columns.drop("claim")]]
shown = pd.DataFrame(
    [
        (
            c.claim,
            c.group,
            label(c.measure),
            c.test.rpartition(", ")[2].replace("mean rank correlation", "trend"),
            f"{c.n_treated}, {c.n_control}",
            number(c.effect)
            + (f" [{number(c.low, 2)}, {number(c.high, 2)}]" if pd.notna(c.low) else ""),
            number(c.p_adjusted, 2),
            c.outcome,
        )
        for c in cells.itertuples()
    ],
    columns=["claim", "cell", "measure", "kind", "seeds", "effect [95%]", "p", "outcome"],
)
caption = "Every cell, with the seeds on each side. Log ratios are natural logs. "
caption += "p is corrected within its claim, except for trends."
paper.table("claim_cells", Table(cells, shown, left=4), caption)

# %% [markdown]
# ## What we found
#
# An effect is *absent* if its 95% interval lies within the smallest that matters: a ratio of 1.25,
# two points, or 0.2 of a rank correlation. Otherwise it *holds* or is *reversed* if the interval
# excludes no effect, and is *undecided* if it does not. With under five seeds, or no test, it is
# only *descriptive*.

# %%
paper.place("findings")
paper.findings(pd.concat([across, best_range]))
key = (
    "Brackets hold a 95% interval; a range without them runs over the cells. An absent effect is "
    "too small to matter, and a descriptive one has too few seeds for a test, or none exists."
)
papers = findings.claim.isin([*WORDS["findings"]][:10])
for name, rows, caption in [
    ("papers_claims", findings[papers], "What became of the paper's claims."),
    ("further_claims", findings[~papers], "What became of the further claims."),
]:
    if span(rows):
        measures = rows.groupby("claim", sort=False).measure.agg(
            lambda m: m.iloc[0] * (m.nunique() == 1)
        )
        own = measures[~measures.isin(["", "relative_flatness"])]
        named = "".join(f"; {label(measure)} for {claim}" for claim, measure in own.items())
        caption += f" {key} Measures: relative flatness where none is named{named}."
        paper.table(name, findings_table(rows), caption)

sharper_too = across[across.measure == "relative_flatness"].dropna(subset="effect")
counted = f"{(sharper_too.effect > 1).sum()} of {len(sharper_too)}" * bool(len(sharper_too))
gains = across[across.measure == "test_accuracy"]
sentences = {
    "The claimed rise in relative flatness {}.": tally(raw),
    "The training loss explains {} of the variance of sharpness.": percentages(explained),
    "The claimed gain in accuracy {}.": tally(
        findings.query("claim == 'C4' and measure == 'test_accuracy'")
    ),
    "On other tasks and settings (C8), the regularised runs are sharper in {} cells.": counted,
    "The tasks' most accurate conditions differ in relative flatness by up to {} (C9).": span(
        best_range
    ),
}
said = [text.format(value) for text, value in sentences.items() if value]
paper.text("finding_overall", " ".join(said) or "The main table has not been run.")

full = load_profile("paper")
widths = {model: full.network("cifar10", model).width for model in full.datasets["cifar10"].models}
narrow = len(main_runs) > 0 and 2 * main_runs.width.max() <= widths.get(study.profile.main[1], 0)
paper.value("far_smaller", narrow and main_runs.train_examples.max() <= 25_000)  # half of CIFAR
paper.value("fitted_runs", len(fitted))
paper.value(
    "fitted_explains", percentages(variance_explained(fitted, "loss", m) for m in SHARPNESS)
)
paper.value("loss_runs", len(alike))
paper.value("loss_explains", percentages(explained))
paper.value("loss_explains_most", all(share >= 0.7 for share in explained))
paper.value("published_sam_gain", theirs.query("condition == 'sam' and measure == 'test_accuracy'"))
paper.value(
    "published_sam_sharper", theirs.query("condition == 'sam' and measure == 'relative_flatness'")
)
ceiling = findings.query("claim == 'C4' and condition == 'sam' and measure == 'test_accuracy'")
floor = theirs.query("condition == 'sam' and measure == 'test_accuracy'").low.item()
paper.value("sam_falls_short", ((ceiling.high < floor) & (ceiling.finding != "descriptive")).any())
paper.value("others", sharper_too)
paper.value("others_sharper", counted)
paper.value("others_sam_gain", gains[gains.condition.str.startswith("sam,")])
paper.value("others_augment_gain", gains[gains.condition.str.startswith("augment,")])
paper.value("best_range", best_range)
levelled = series.get("Logits scaled", raw[:0])
paper.value("scaled", levelled)
paper.value("scaled_sharper", listed(map(label, levelled.condition[levelled.finding == "holds"])))

# %%
paper.save()
