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
# nor a store. It decides the two claims that span sections, sets our numbers beside the published
# ones, and collects every verdict.

# %% tags=["parameters"]
profile = "quick"  # a shipped profile's name, or a YAML file
seeds = None  # such as "10,11"; None takes the profile's
out = None  # the output folder; None is paper/<profile>

# %% tags=["plan"]
from typing import Any

import pandas as pd

from flatsharp.locations import SHIPPED
from flatsharp.report import RELIABILITY, SHARPNESS, label, paired_cells
from flatsharp.report.claims import CLAIMS, exact_cell, sentence, verdict
from flatsharp.report.names import value_label
from flatsharp.report.saved import from_old_sources, manifests, retrained, saved_cells, saved_runs
from flatsharp.report.tables import Table, standard_error
from flatsharp.report.text import mean_and_error, number
from flatsharp.sections import open_section
from flatsharp.study.probes import ALL_MEASURES
from flatsharp.study.profile_files import load_profile
from flatsharp.study.study import plugin_versions

study, paper = open_section("findings", profile, seeds, out)

# %%
training = saved_runs(paper.folder, "training")
of_sections = saved_cells(paper.folder, without="findings")

# %% [markdown]
# ## Across settings (C8)
#
# Every (setting, seed) outside the main table gives one pair for each regularised condition.
# Pooling can hide a setting that goes the other way, so each is also counted by itself.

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
            "Each setting that C8 pools. Of its pairs of a regularised run and its baseline, the "
            "number in which that run is the sharper, or the better. These are counts, not tests."
        )
        paper.table("across_settings", Table.plain(pd.DataFrame(rows), digits=4), caption)
    c8 = paper.claim("C8", paired_cells(outside, expected, settings=SETTING)).assign(claim="C8")

# %% [markdown]
# ## Is one range of sharpness best? (C9)
#
# A task is a data set with a model. Its range runs over the seeds of its most accurate condition,
# so it needs two seeds.

# %%
paper.place("findings")
c9 = of_sections[:0]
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

# %% [markdown]
# ## Beside the published numbers
#
# The paper's values follow its released code: relative flatness summed over batches, and
# random-label runs measured against the true labels. Ours are taken the same way here. A profile
# without CIFAR-10 has nothing that corresponds, so its first data set stands in, for the pattern.

# %%
paper.place("findings")
published = pd.read_csv(SHIPPED / "paper" / "published.csv").fillna({"setting": ""})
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
        theirs = {
            m: mean_and_error(row.published, row.published_sem) for m, row in group.iterrows()
        }
        own = {m: mean_and_error(row.ours, row.ours_sem) for m, row in group.iterrows()}
        lines.append(head | {"source": "paper"} | theirs)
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

# %% [markdown]
# ## Verdicts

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
caption = "The verdict on each claim, with the number of its cells that are significant either way."
table = Table.plain(claims.drop(columns="sentence"))
table.shown.loc[claims.cells == 0, "verdict"] = "not run"
paper.table("verdicts", table, caption)

# %%
tally = [
    f"{name}: {', '.join(ids)}"
    for name in ("Supported", "Contradicted", "Mixed", "Inconclusive")
    if len(ids := claims.id[(claims.verdict == name.lower()) & (claims.cells > 0)])
]
if len(ids := claims.id[claims.cells == 0]):
    tally.append(f"Not run: {', '.join(ids)}")
sections = {(m["notebook"], m["settings"]) for m in manifests(paper.folder).values()}
if len(training):
    tasks, planned = training.groupby(["dataset", "model"]).ngroups, len(study.profile.pairs)
    if tasks < planned:
        tally.append(f"C8 and C9 rest on {tasks} of the profile's {planned} tasks")
    if len(by_claim["C8"]) and "hyperparameter_grid" not in dict(sections):
        tally.append("C8 lacks the grid of batch sizes and rates")
if stale := sorted(
    {name for name, made in sections if made != study.settings_of(name)} - {"findings"}
):
    tally.append(
        f"Warning: made under settings that this profile no longer has: {', '.join(stale)}"
    )
for source, names in from_old_sources(paper.folder, plugin_versions()).items():
    tally.append(f"Warning: made from an older version of the {source}: {', '.join(names)}")
everything = saved_runs(paper.folder)
if redone := retrained(everything):
    tally.append(
        f"Warning: {redone} of the runs differ between sections, which happens when they are "
        "trained again on another processor; rerun every section from one store"
    )
paper.place("summary")
paper.text(
    "summary",
    f"These results are from the {paper.origin.scale}. {'. '.join(tally)}. {study.profile.caveat}",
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

# %%
paper.save()
