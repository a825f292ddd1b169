# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Your regulariser at equal loss
#
# **At equal training loss, is a condition sharper than its control, and is it more accurate?**
#
# Name any conditions of the profile. They and their controls go down the ladder of
# [methods](00_methods.ipynb), on the first task of `minima`, and nothing else is trained. The runs
# of [curves](16_curves.ipynb) serve as controls where they match. With no condition named, these
# are the profile's, which by default are the paper's six. The measures that the profile lists
# under `also_measure` are compared too.

# %% tags=["parameters"]
profile = "laptop"  # a name, a YAML file, or a mapping with `extends`
seeds = None  # such as "10,11"; None takes the profile's, here and below
out = None  # the folder for the results; None is paper/<profile>
conditions = None  # such as ["sam", "mixup"]
epochs = None  # the most that a run may take to reach the last rung

# %%
import numpy as np
import pandas as pd

from flatsharp.report import (
    Stages,
    condition_label,
    describe,
    effects_table,
    in_words,
    summarise,
    verdict,
)
from flatsharp.sections import Arm, Ladder, open_section

study, paper = open_section("equal_loss", profile, seeds, out, conditions=conditions, epochs=epochs)
settings, task = study.profile.equal_loss, study.profile.minima
ladder = Ladder(study, settings, task)
study = ladder.study  # on the tasks of `minima`

# %% [markdown]
# ## The runs
#
# We compare at the rungs of `minima`. A value there is interpolated, which needs a stage above it
# too, so the runs are also measured at the higher rungs of `curves`.

# %%
named = [study.spec(name) for name in settings.conditions] or study.conditions([0])
treated = [spec for spec in named if spec.condition != spec.control]
if not treated:
    raise ValueError("the baseline is its own control; name another condition to compare with it")
names = dict.fromkeys([*(spec.control for spec in treated), *(spec.condition for spec in named)])

rungs = ladder.rungs
measured_at = {*rungs, *(rung for rung in study.profile.curves.rungs if rung > rungs[-1])}
if max(measured_at) == rungs[0]:
    measured_at.add(3 * rungs[0])

also_probes = [study.probe(name) for name in study.profile.also_measure]
arm = Arm([study.spec(name) for name in names], rungs=sorted(measured_at))
runs = ladder.stages({"conditions": arm}, more=lambda stage: also_probes)
paper.runs(ladder.as_trained(runs))
also = [probe.column for probe in also_probes if probe.part.unit]  # a picture has no effect

# %% [markdown]
# ## Along training
#
# Each network is measured as it was trained, and `Curves` interpolates between its stages.

# %%
SHARPNESS = ["relative_flatness", "gauss_newton_trace"]
SHOWN = [*SHARPNESS, "test_accuracy"]
COMPARED = ["fisher_rao", "relative_flatness", "relative_flatness_centred", "gauss_newton_trace"]
COMPARED = list(dict.fromkeys([*COMPARED, "test_accuracy", *also]))
stages = Stages(runs, COMPARED)

caption = (
    "Each condition along its training, which runs from right to left: means over the seeds, with "
    f"95% bands from three seeds up. A thin line is one seed. {describe(runs)}."
)
paper.figure("equal_loss", stages.plot("loss", SHOWN), caption)

# %% [markdown]
# A run counts at a rung if its loss passes through it. At the last rung it must also fit its
# training set.

# %%
at_rungs = pd.concat([stages.values("loss", rung) for rung in rungs], ignore_index=True)
is_fitted = at_rungs.train_accuracy >= task.fitted
counts = at_rungs.loss.notna() & (is_fitted | (at_rungs.level > rungs[-1]))
at_rungs.loc[~counts, COMPARED] = np.nan
at_rungs = at_rungs.assign(
    rung=at_rungs.level, outcome=np.where(counts, "finished", "missed_target")
)
columns = ["epochs_trained", "train_accuracy", *COMPARED]
table = summarise(at_rungs, ["condition", "rung"], columns)
paper.table("equal_loss", table, "Each condition at each rung, with the runs that count there.")

# %% [markdown]
# ## At equal loss
#
# Each pair is compared at the lowest rung that both reach in all but a tenth of the seeds. Label
# smoothing, for one, keeps the loss above the last.


# %%
def in_enough_seeds(values: pd.DataFrame, measure: str) -> bool:
    """Whether both conditions of a pair have the measure, in all but a tenth of the seeds."""
    complete = values.pivot(index="seed", columns="condition", values=measure).dropna()
    return 10 * (len(ladder.seeds) - len(complete)) <= len(ladder.seeds)


def compared(chosen: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Each condition's effects, from the values that were chosen for it and its control."""
    effects = [stages.effects(values, COMPARED) for values in chosen.values()]
    return pd.concat(effects or [stages.effects(at_rungs[:0], COMPARED)], ignore_index=True)


pairs = {spec.condition: [spec.condition, spec.control] for spec in treated}
at_loss, notes = {}, []
for name, pair in pairs.items():
    by_rung = at_rungs[at_rungs.condition.isin(pair)].groupby("rung")
    shared = {rung: own for rung, own in by_rung if in_enough_seeds(own, "test_accuracy")}
    if not shared:
        notes.append(f"{condition_label(name)} and its control reach no rung in enough seeds.")
        continue
    at_loss[name] = shared[min(shared)].drop(columns=["rung", "outcome"])
    if min(shared) != rungs[-1]:
        notes.append(
            f"{condition_label(name)} is compared at a loss of {min(shared):g}, "
            "the lowest rung that it and its control reach."
        )

effects = compared(at_loss).drop(columns="at").rename(columns={"level": "rung"})
caption = " ".join(["Each condition against its control, at equal loss.", *notes])
paper.table("equal_loss_effects", effects_table(effects, ["condition", "control", "rung"]), caption)

# %% [markdown]
# ## At equal confidence
#
# Equal loss is not equal confidence: a network that gets a few examples wrong is surer of the rest.
# So each pair is also compared at the uncertainty of the section `curves`. If too few seeds get
# there, it is compared at the lowest uncertainty that all but a tenth of them reach.

# %%
at_confidence, without_level = {}, []
for name, pair in pairs.items():
    own = runs[runs.condition.isin(pair)]
    lowest_of_each_run = own.groupby(["condition", "seed"]).uncertainty.min().dropna()
    usual = study.profile.curves.uncertainty
    for level in [usual, *sorted(lowest_of_each_run)]:
        values = stages.values("uncertainty", level)
        values = values[values.condition.isin(pair)]
        if in_enough_seeds(values, "uncertainty"):
            at_confidence[name] = values
            break
    else:
        without_level.append(f"{condition_label(name)} and its control share no uncertainty.")

confidence = compared(at_confidence).drop(columns="at").rename(columns={"level": "uncertainty"})
table = effects_table(confidence, ["condition", "control", "uncertainty"])
paper.table(
    "equal_loss_confidence", table, "Each condition against its control, at equal confidence."
)

every_seed = pd.concat([at_rungs.drop(columns=["rung", "outcome"]), *at_confidence.values()])
every_seed = every_seed.drop_duplicates(["condition", "seed", "at", "level"])
paper.csv("tables/equal_loss_seeds.csv", every_seed)

# %% [markdown]
# ## The answer
#
# Relative flatness looks at the last layer, and the Gauss-Newton trace at the whole network. They
# *disagree* where only one finds a condition sharper, or only one finds it flatter. Their ratios
# must also differ by more than the smallest effect that matters, and their intervals not overlap.


# %%
def reading(effect: pd.Series) -> str:
    """A ratio in words. It counts if it is large enough to matter, and its interval lacks 1."""
    is_small = 1 / effect.smallest <= effect.effect <= effect.smallest
    if is_small or effect.low <= 1 <= effect.high:
        return "neither clearly sharper nor flatter"
    return "sharper" if effect.effect > 1 else "flatter"


def disagreements(effects: pd.DataFrame, where: str) -> list[str]:
    """A sentence for each condition on which the two measures of sharpness disagree."""
    sentences = []
    known = effects[effects.measure.isin(SHARPNESS)].dropna(subset="effect")
    for name, own in known.groupby("condition", sort=False):
        if len(own) < 2:
            continue
        flatness, trace = (own[own.measure == measure].iloc[0] for measure in SHARPNESS)
        far_apart = own.effect.max() > flatness.smallest * own.effect.min()
        overlapping = own.low.max() <= own.high.min()  # false for one seed, which has no interval
        if reading(flatness) != reading(trace) and far_apart and not overlapping:
            sentences.append(
                f"The two measures disagree on {condition_label(name)} {where}: it is "
                f"{reading(flatness)} by relative flatness, and {reading(trace)} by the trace."
            )
    return sentences


# %%
flatness, trace, accuracy = (effects[effects.measure == measure] for measure in SHOWN)
paper.save()
paper.answer(
    verdict(flatness, "for sharpness by relative flatness"),
    f"At equal loss it changes by {in_words(flatness, 'condition')}.",
    *notes,
)
paper.answer(
    verdict(trace, "for sharpness by the trace"),
    f"It changes by {in_words(trace, 'condition')}.",
    *disagreements(effects, "at equal loss"),
)
paper.answer(
    verdict(accuracy, "for test accuracy"), f"It changes by {in_words(accuracy, 'condition')}."
)
flatness, trace = (confidence[confidence.measure == measure] for measure in SHARPNESS)
paper.answer(
    f"At equal confidence, relative flatness changes by {in_words(flatness, 'condition')}.",
    f"The trace changes by {in_words(trace, 'condition')}.",
    *disagreements(confidence, "at equal confidence"),
    *without_level,
)
