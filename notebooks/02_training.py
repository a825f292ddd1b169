# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Six ways to train one network
#
# Do SAM, augmentation and weight decay end in sharper or in flatter minima than plain training
# (C3)? And what do they do to accuracy, calibration, robustness and the agreement between
# seeds (C4)?
#
# Seeds are matched: one seed gives the same initial weights and batch order in all six
# conditions, so each regularised run is compared with its own baseline. A profile may add
# conditions, and give each another control.
#
# *Sharpness* is how fast the training loss rises around the trained weights. The paper measures it
# in three ways: the Fisher-Rao norm, SAM sharpness and relative flatness. In each, larger is
# sharper, and relative flatness decides our findings. *SAM* (sharpness-aware minimisation) takes
# each gradient a distance ρ uphill.
#
# On the test set, the *gap* is training less test accuracy; *ECE* (expected calibration error) is
# how far confidence is from accuracy; *corruption accuracy* is on noisy, blurred and other damaged
# images; and *disagreement* is how often two seeds predict differently.

# %% tags=["parameters"]
profile = "quick"  # a shipped profile's name, or a YAML file
seeds = None  # such as "10,11"; None takes the profile's
out = None  # the output folder; None is paper/<profile>
dataset = None  # None is every data set of the profile
model = None  # None is every model

# %%
import pandas as pd

from flatsharp.report import (
    RELIABILITY,
    SHARPNESS,
    describe,
    label,
    paired_cells,
    plot_conditions,
    plot_curves,
    summarise,
)
from flatsharp.report.claims import decide
from flatsharp.report.findings import against_controls, judge
from flatsharp.report.outputs import slug
from flatsharp.report.sentences import each, span, told
from flatsharp.report.statistics import variance_explained
from flatsharp.report.text import percentages
from flatsharp.sections import open_section

study, paper = open_section("training", profile, seeds, out, "dataset", "model")

# %% [markdown]
# Sharpness is measured on the training set without augmentation, and reliability on the test set.

# %% tags=["plan"]
pairs, also = study.pairs(dataset, model), list(study.profile.also_measure)
probes = study.probes(*SHARPNESS, "ece", "corruption_accuracy", "predictions", *also)
frames = study.gather(*[(study.conditions(study.pair_seeds(*p), *p), probes) for p in pairs])

# %% [markdown]
# The comparison is the paper's only if the baseline fits its training set, so each table comes
# with that check. The claims are decided on the *main table*, the profile's first network on its
# first data set. The other tables carry the same tests, and `findings` collects them for C8.

# %%
MEASURES = ["train_accuracy", "loss", "generalisation_gap", *RELIABILITY, *SHARPNESS]


def corruption_set(runs: pd.DataFrame) -> str:
    """Which corruptions were averaged."""
    details = runs.get("corruption_accuracy_detail", runs.loss[:0]).dropna()
    if details.empty:
        return ""
    source, cells = details.iloc[0]["source"], details.iloc[0]["cells"]
    return f"Corruptions: {len({name for name, *_ in cells})} kinds at 5 severities ({source})."


def by_corruption(runs: pd.DataFrame) -> pd.DataFrame:
    """One row for each run, corruption and severity."""
    measured = runs.dropna(subset="corruption_accuracy")
    rows = [
        (run.run_id, run.condition, run.seed, *cell)
        for run in measured.itertuples()
        for cell in run.corruption_accuracy_detail["cells"]
    ]
    return pd.DataFrame(
        rows, columns=["run_id", "condition", "seed", "corruption", "severity", "accuracy"]
    )


def left_out(pair: tuple[str, str], runs: pd.DataFrame) -> str:
    """The conditions that were not trained, and those whose control is not the baseline."""
    absent = [c for c in study.profile.network(*pair).conditions if c not in set(runs.condition)]
    text = (
        f" Left out, as the data set has no augmentation: {', '.join(map(label, absent))}."
        * bool(absent)
    )
    others = runs[runs.control != "baseline"].drop_duplicates("condition")
    return text + "".join(
        f" {label(run.condition)} is compared with {label(run.control)}."
        for run in others.itertuples()
    )


def fit_check(runs: pd.DataFrame) -> str:
    baseline = runs[runs.condition == "baseline"]
    if baseline.empty:
        return ""
    fitted = int((baseline.train_accuracy == 1).sum())
    text = f"{fitted} of {len(baseline)} baseline runs classify their whole training set correctly."
    if fitted < len(baseline) and pd.notna(lowest := baseline.train_accuracy.min()):
        wrong = round((1 - lowest) * baseline.train_examples.iloc[0])
        text += f" The paper's comparison assumes that all do; the worst gets {wrong:,} wrong."
    return text


def enter(pair: tuple[str, str]) -> bool:
    """From here on, outputs are this pair's. Is it the main one?"""
    main = pair == study.profile.main
    paper.part(*pair, order=-1 if main else study.profile.pairs.index(pair))
    return main


def effects(runs: pd.DataFrame, measure: str) -> pd.DataFrame:
    return judge("", against_controls(runs, measure))


# %%
for pair, runs in zip(pairs, frames, strict=True):
    name, main = slug("training", *pair), enter(pair)
    paper.runs(runs)
    paper.csv(f"results/{name}.corruptions.csv", by_corruption(runs))

    sharper, better = paired_cells(runs, SHARPNESS), paired_cells(runs, RELIABILITY)
    more = [measure for measure in also if measure in runs and measure not in MEASURES]
    marks = pd.concat([decide(sharper), decide(better), decide(paired_cells(runs, more))])
    caption = f"{'Main table: ' * main}{describe(runs)}. {fit_check(runs)} {corruption_set(runs)}"
    caption += left_out(pair, runs)
    paper.table(name, summarise(runs, "condition", MEASURES + more, marks), caption)
    figure = plot_conditions(runs, [*SHARPNESS, "loss", *RELIABILITY], columns=4)
    caption = (
        f"Regularisers change relative flatness by {span(effects(runs, 'relative_flatness'))}, and "
        f"the training loss by {span(effects(runs, 'loss'))}. "
    ) * bool(span(effects(runs, "relative_flatness")))
    caption += f"Every run; bars are medians. {describe(runs)}."
    if main:
        paper.figure(name, figure, caption)
    else:
        paper.show(figure, caption)
    if curves := plot_curves(runs):
        drawn = f"{runs.curve_detail.count()} of {len(runs)} runs"
        paper.show(curves, f"Learning curves of {drawn}, on the batches as they were trained on.")
    if main:
        paper.claim("C3", sharper)
        paper.claim("C4", better)

# %% [markdown]
# ## What we found
#
# An *effect* pairs each run with its seed's control: the geometric mean of the ratios for
# sharpness, and otherwise the mean difference. The brackets hold Student's 95% interval. Under five
# seeds there is none, and no test. A ratio within 1.25, or a difference within two points, is too
# small to matter.

# %%
for pair, runs in zip(pairs, frames, strict=True):
    main, task = enter(pair), slug("training", *pair)
    c3 = judge("C3", against_controls(runs, "relative_flatness"))
    c4 = judge("C4", [e for m in RELIABILITY for e in against_controls(runs, m)], RELIABILITY)
    loss, accuracy = effects(runs, "loss"), c4[c4.measure == "test_accuracy"]
    if not main:
        text = f"{describe(runs)}. Relative flatness: {each(c3)}. Test accuracy: {each(accuracy)}."
        paper.text(f"finding_{task}", text)
        continue
    paper.findings(pd.concat([c3, c4]))
    paper.text("finding_C3", f"{told(c3)} The training loss beside it: {each(loss)}.")
    paper.text("finding_C4", told(c4))

    seeds_run, augmented = runs.seed.nunique(), runs[runs.condition == "augment"]
    paper.value("main_task", describe(runs))
    paper.value("main_seeds", f"{seeds_run} seed{'s' * (seeds_run > 1)}")
    paper.value("sharper", c3)
    mostly = (c3.finding == "holds").mean() > 0.5 and not (c3.finding == "reversed").any()
    paper.value("sharper_mostly", mostly)
    paper.value("loss_left", loss)
    paper.value("main_follows_loss", variance_explained(runs, "loss", "relative_flatness") >= 0.7)
    paper.value("sam_sharper", c3[c3.condition == "sam"])
    paper.value("sam_loss", loss[loss.condition == "sam"])
    paper.value("gain", accuracy)
    paper.value("sam_gain", accuracy[accuracy.condition == "sam"])
    paper.value("augment_gain", accuracy[accuracy.condition == "augment"])
    paper.value("calibration", c4[c4.measure == "ece"])
    paper.value("robustness", c4[c4.measure == "corruption_accuracy"])
    paper.value("alike", c4[c4.measure == "disagreement"])
    paper.value("augment_loss", augmented.loss.mean())
    unfitted = (fit := augmented.train_accuracy.mean()) < 0.95
    paper.value("augment_unfitted", percentages([fit]) if unfitted else None)

# %%
paper.save(parts=study.profile.pairs)
