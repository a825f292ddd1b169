# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # At the paper's own scale
#
# **Is the extra sharpness in the paper's Table 3 mostly lower confidence?**
#
# Our other runs are narrow networks on few images. Here the paper's own ResNet-18 trains on all of
# CIFAR-10, down the ladder of [methods](00_methods.ipynb) and on to the paper's last epoch. The
# published errors put the spread between seeds at 0.6 points of accuracy and a tenth of the
# sharpness, so even one seed says much. Under three seeds there is no interval.
#
# `laptop` shows the shipped runs and never trains them, `paper` trains them, and the other profiles
# run a toy.

# %% tags=["parameters"]
profile = "laptop"  # a name, a YAML file, or a mapping with `extends`
seeds = None  # such as "10,11"; None takes the profile's, here and below
out = None  # the folder for the results; None is paper/<profile>
conditions = None  # such as ["baseline", "sam"]
rungs = None  # the losses of the ladder
datasets = None  # the task, in the form of a profile's `datasets`
measures = None  # their settings, in the form of a profile's `measures`
loss_checks = None  # in an epoch
train = None  # False shows only runs that were shipped

# %%
import numpy as np
import pandas as pd

from flatsharp.report import (
    Stages,
    condition_label,
    describe,
    effects_table,
    in_words,
    number,
    published,
)
from flatsharp.sections import Arm, Ladder, open_section
from flatsharp.training import RunSpec

study, paper = open_section(
    "full_scale",
    profile,
    seeds,
    out,
    conditions=conditions,
    rungs=rungs,
    datasets=datasets,
    measures=measures,
    loss_checks=loss_checks,
    train=train,
)
settings = study.profile.full_scale
ladder = Ladder(study, settings)
study = ladder.study  # on this section's own task
if len(study.pairs()) > 1:
    raise ValueError("full_scale takes one data set and one model; give `null` for the others")

# %% [markdown]
# ## The runs
#
# One training serves a condition's rungs, and then goes on to the paper's last epoch. Every stage
# is measured as it was trained. The last epoch also gets the rest of the paper's Table 3. An
# augmented run is there measured on one frozen draw of augmented images too, since the paper
# measures it on such images.


# %%
def rest_of_table_3(stage: RunSpec) -> list:
    if stage.stop_at_loss is not None:
        return []
    probes = [study.probe(name) for name in ("ece", "predictions", "sam_sharpness_linear")]
    probes.append(study.probe("corruption_accuracy").regenerated())
    if stage.augment:
        probes += [each.variant("frozen", augmentation="frozen") for each in ladder.closed_forms()]
    return probes


arm = Arm([study.spec(name) for name in settings.conditions], last_epoch=True)
every = ladder.stages({"conditions": arm}, more=rest_of_table_3, train=settings.train)
paper.rows("full_scale", every)

# %%
SHARPNESS = ["relative_flatness", "gauss_newton_trace"]
MEASURES = [*SHARPNESS, "relative_flatness_centred", "test_accuracy"]
COMPARED = [*MEASURES, "fisher_rao"]
about_the_runs = f"{describe(every)}."
stages = Stages(every, [*COMPARED, "relative_flatness_summed"])
reached = every[every.reached]

# As text, the seed and the stage name a row in every panel of the table.
stage_names = reached.rung.map("rung {:g}".format).where(reached.rung.notna(), "last epoch")
table = reached.assign(stage=stage_names, seed=reached.seed.astype(str))
columns = ["condition", "seed", "stage", "epochs_trained", "loss", "uncertainty", "fisher_rao"]
columns += [*MEASURES, "train_accuracy"]
caption = f"Each run at each stage that it reached. {about_the_runs}"
paper.table("full_scale", table[columns], caption, digits=4)

caption = f"Each condition along its training, which runs from right to left. {about_the_runs}"
paper.figure("full_scale", stages.plot("uncertainty", [*SHARPNESS, "test_accuracy"]), caption)

# %% [markdown]
# ## The paper's Table 3
#
# The paper sums relative flatness over batches, and measures an augmented run on augmented images,
# so here we do the same. Our SAM sharpness is the limit of small steps, taken on clean images.
# Our corruptions are regenerated, and disagreement needs two seeds.
# We know the published numbers of three conditions.

# %%
ends = reached[reached.rung.isna()]
as_published = ends.assign(sam_sharpness=ends.sam_sharpness_linear)
if ends.augment.any():
    for name in ("fisher_rao", "relative_flatness"):
        as_published[name] = ends[name].mask(ends.augment, ends[f"{name}_frozen"])
as_published["relative_flatness_summed"] = as_published.relative_flatness * ends.batches

TABLE_3 = ["test_accuracy", "ece", "corruption_accuracy", "disagreement"]
TABLE_3 += ["fisher_rao", "sam_sharpness", "relative_flatness_summed"]
ours = as_published.reindex(columns=["condition", *TABLE_3]).groupby("condition", sort=False).mean()
theirs = published("training").query("dataset == 'cifar10'").set_index("condition")[TABLE_3]
paper.csv("tables/full_scale_published.csv", theirs.reset_index())

rows = []
for name in ours.index:
    rows.append({"condition": name, "source": "Ours", **ours.loc[name]})
    if name in theirs.index:
        rows.append({"condition": name, "source": "Published", **theirs.loc[name]})
caption = (
    "Our means after the last epoch, above the paper's on all of CIFAR-10. An augmented run's "
    "Fisher-Rao norm and relative flatness are on augmented images. Our SAM sharpness is the limit "
    f"of small steps. Ours: {about_the_runs}"
)
table = pd.DataFrame(rows, columns=["condition", "source", *TABLE_3])
paper.table("full_scale_last_epoch", table, caption)

how_well_fitted = ends.groupby("condition", sort=False)[["loss", "train_accuracy"]].mean()
paper.csv("tables/full_scale_fit.csv", how_well_fitted.reset_index())

# %% [markdown]
# ## Equal epochs, equal loss and equal confidence
#
# Each condition stands beside the baseline of its seed, on clean images. All its rows are of one
# training, so they differ only in when the two networks are compared. A run is interpolated between
# the two stages around a level, and never extrapolated. Equal loss is not equal confidence, since a
# network with a few wrong examples is surer of the rest.

# %%
LAST_EPOCH, LOSS, UNCERTAINTY = every.epochs.min(), 0.01, 0.1  # those of the expectations below
levels = [("epoch", LAST_EPOCH)] + [("uncertainty", u) for u in (0.2, UNCERTAINTY, 0.05, 0.03)]
levels += [("loss", rung) for rung in dict.fromkeys([*ladder.rungs[1:], LOSS])]
values = {(at, level): stages.values(at, level) for at, level in levels}
effects = pd.concat(
    stages.effects(rows, ["loss", "uncertainty", *COMPARED]) for rows in values.values()
)
paper.csv("tables/full_scale_effects.csv", effects_table(effects).data)

shown = effects[effects.measure.isin(MEASURES) & (effects.seeds > 0)]
if len(shown):
    shown = shown.assign(compared_at=shown["at"] + shown.level.map(" {:.3g}".format))
    caption = f"Each condition against the baseline, at each level of both. {about_the_runs}"
    paper.table("full_scale_compared", effects_table(shown, ["compared_at", "condition"]), caption)

# %% [markdown]
# What is left of a ratio after the last epoch? In each seed we set the final network that is less
# sure beside the other run, at the time when that was as uncertain.

# %%
at_the_end = {name: stages.final_values(name, LAST_EPOCH) for name in stages.curves.controls}
at_the_end = {name: rows for name, rows in at_the_end.items() if len(rows)}
final = [stages.effects(rows, COMPARED) for rows in at_the_end.values()]
if final:
    table = effects_table(pd.concat(final), ["condition", "seeds"])
    caption = "Each condition against its control, at the higher of their final uncertainties."
    paper.table("full_scale_final", table, caption)

# %% [markdown]
# ## Confidence, and the rest
#
# Both measures of sharpness are the uncertainty times something. So a ratio is exactly the ratio of
# the uncertainties, which we call *confidence*, times the *rest*. The *share* is the part of the
# ratio's logarithm that is confidence. The rest is not pure geometry, for it grows with the scale
# of the logits.

# %%
after_epochs = values["epoch", LAST_EPOCH]
split = pd.concat([stages.split(after_epochs, name) for name in SHARPNESS], ignore_index=True)
split["share"] = np.log(split.confidence.astype(float)) / np.log(split.ratio.astype(float))
paper.csv("tables/full_scale_split.csv", split)

caption = f"Each ratio to the baseline at epoch {LAST_EPOCH}, as confidence times the rest."
columns = ["measure", "condition", "seeds", "ratio", "confidence", "rest"]
paper.table("full_scale_factors", split[columns], caption)

# %% [markdown]
# Few seeds give no interval, so here are the ratios of relative flatness seed by seed.


# %%
def ratio_at_one_seed(rows: pd.DataFrame, condition: str, seed: int, measure: str) -> float:
    """A condition's value of a measure over its control's, or NaN if either has none."""
    effects = stages.effects(rows[rows.seed == seed], [measure])
    return effects.set_index("condition").effect.get(condition, np.nan)


seed_by_seed = []
early = values["uncertainty", UNCERTAINTY]
for name, late in at_the_end.items():
    for seed in late.seed.unique():
        ratios = {
            "ratio": ratio_at_one_seed(after_epochs, name, seed, "relative_flatness"),
            "confidence": ratio_at_one_seed(after_epochs, name, seed, "uncertainty"),
            "at_final_uncertainty": ratio_at_one_seed(late, name, seed, "relative_flatness"),
            "at_fixed_uncertainty": ratio_at_one_seed(early, name, seed, "relative_flatness"),
        }
        seed_by_seed.append({"condition": name, "seed": str(seed), **ratios})
if seed_by_seed:
    caption = (
        f"Relative flatness over the control's, seed by seed: the ratio at epoch {LAST_EPOCH}, "
        "the part of it that is confidence, and the ratio at equal uncertainty. That is taken at "
        f"the higher of the two final levels, and at the fixed level of {UNCERTAINTY}."
    )
    paper.table("full_scale_seeds", pd.DataFrame(seed_by_seed), caption)

# %% [markdown]
# ## What we expected
#
# These expectations were written down before these runs, but most are weak tests. Earlier runs of
# seed 0, whose logits were scaled, had met F1 to F4 and suggested F6 and F7. F8 follows the small
# networks, and nothing was known of F5. An expectation is *not decided* if a run that it needs is
# missing, or does not get to its level.


# %%
def effect_of(condition: str, measure: str, at: str, level: float) -> float:
    """One condition's effect at one level, or NaN if there is none."""
    at_the_level = effects[(effects["at"] == at) & (effects.level == level)]
    by_name = at_the_level.set_index(["condition", "measure"]).effect
    return by_name.get((condition, measure), np.nan)


def baseline_at(at: str, level: float) -> pd.DataFrame:
    """The baseline's values at one level, with a row for each seed."""
    return stages.values(at, level).query("condition == 'baseline'")


ACCURACY, SUMMED = "test_accuracy", "relative_flatness_summed"
their_best = theirs.loc["augment_sam"]
our_best = ours.reindex(["augment_sam"]).iloc[0]
their_gain = theirs[ACCURACY]["sam"] - theirs[ACCURACY]["baseline"]
shares = split[split.measure == "relative_flatness"].set_index("condition").share

try:
    at_their_norm = baseline_at("fisher_rao", their_best.fisher_rao)[SUMMED].mean()
except ValueError:  # in a short training the norm is still rising, and runs cannot be matched on it
    at_their_norm = np.nan

found = {
    "F1": baseline_at("loss", LOSS)[ACCURACY].mean() - theirs[ACCURACY]["baseline"],
    "F2": effect_of("sam", ACCURACY, "loss", LOSS),
    "F3": effect_of("sam", "relative_flatness", "loss", LOSS),
    "F4": at_their_norm / their_best[SUMMED],
    "F5a": our_best[ACCURACY] - their_best[ACCURACY],
    "F5b": our_best[SUMMED] / their_best[SUMMED],
    "F6": shares.get("augment_sam", np.nan),
    "F7a": effect_of("augment", "relative_flatness", "uncertainty", UNCERTAINTY),
    "F7b": effect_of("sam", "relative_flatness", "uncertainty", UNCERTAINTY),
    "F8": effect_of("sam", "gauss_newton_trace", "uncertainty", UNCERTAINTY),
}
quantities = {
    "F1": f"At a loss of {LOSS}, the baseline's accuracy less the published one",
    "F2": "There, SAM's gain in accuracy",
    "F3": "There, SAM's relative flatness over the baseline's",
    "F4": "At the Fisher-Rao norm published for Augment + SAM, the baseline's relative flatness "
    "over that network's",
    "F5a": "At the last epoch, Augment + SAM's accuracy less the published one",
    "F5b": "There, its relative flatness over the published one",
    "F6": "There, the share of confidence in the logarithm of its ratio",
    "F7a": f"At an uncertainty of {UNCERTAINTY}, Augment's relative flatness over the baseline's",
    "F7b": "There, SAM's relative flatness over the baseline's",
    "F8": "There, SAM's trace over the baseline's",
}
bounds = {
    "F1": (-0.02, 0.02),
    "F2": (their_gain / 2, np.inf),
    "F3": (1 / 1.25, 1.25),
    "F4": (0.5, np.inf),
    "F5a": (-0.02, 0.02),
    "F5b": (0.5, 2),
    "F6": (0.75, np.inf),
    "F7a": (1.25, np.inf),
    "F7b": (1 / 1.25, 1.25),
    "F8": (-np.inf, 0.8),
}

rows = []
for name, value in found.items():
    low, high = bounds[name]
    outcome = "met" if low <= value <= high else "not met"
    rows.append([name, quantities[name], low, high, value, outcome])
expected = pd.DataFrame(rows, columns=["id", "quantity", "at_least", "at_most", "value", "outcome"])
expected.loc[expected.value.isna(), "outcome"] = "not decided"
caption = "The expectations at full scale. Accuracies are fractions, so 0.02 is two points."
paper.table("full_scale_expectations", expected.replace([-np.inf, np.inf], np.nan), caption)

# %% [markdown]
# ## The answer
#
# We judge by the condition that is sharpest after the last epoch.

# %%
flatness = split[split.measure == "relative_flatness"].dropna(subset="ratio")
sentences = ["These runs cannot say: no condition has a ratio to the baseline."]
if len(flatness):
    sharpest = flatness.loc[flatness.ratio.idxmax()]
    if sharpest.ratio <= 1.25:
        answer = "No: no condition is sharper than the baseline by enough to matter."
    else:
        answer = "Yes." if sharpest.confidence > sharpest.rest else "No."
    sentences = [
        answer,
        f"At epoch {LAST_EPOCH}, {condition_label(sharpest.condition)} is {number(sharpest.ratio)}",
        f"times as sharp as the baseline. That is {number(sharpest.confidence)} from confidence,",
        f"times {number(sharpest.rest)} from the rest.",
    ]

if final:
    left = pd.concat(final)
    sentences += [
        "Against the baseline when it was as uncertain, the final networks' relative flatness is",
        f"{in_words(left[left.measure == 'relative_flatness'], 'condition')}.",
        f"Their trace is {in_words(left[left.measure == 'gauss_newton_trace'], 'condition')}.",
    ]
if every.train_examples.max() < 50_000:
    sentences.append("These runs are far smaller than the paper's, and say nothing about it.")

paper.save()
paper.answer(*sentences)
