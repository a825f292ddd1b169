# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Conventions of the released code
#
# The authors' code departs from the definitions in five ways that bear on its numbers. What does
# each one change? Every row below is the same seeds with and without one convention.
#
# *Sharpness* is how fast the training loss rises around the trained weights. The paper measures it
# in three ways: the Fisher-Rao norm, SAM sharpness and relative flatness. In each, larger is
# sharper. *SAM* (sharpness-aware minimisation) takes each gradient a distance ρ uphill. A *frozen*
# augmentation is drawn once for a whole measurement, and a *redrawn* one at every pass.

# %% tags=["parameters"]
profile = "quick"  # a shipped profile's name, or a YAML file
seeds = None  # such as "10,11"; None takes the profile's
out = None  # the output folder; None is paper/<profile>

# %%
import numpy as np
import pandas as pd

from flatsharp.report import SHARPNESS, describe
from flatsharp.report.findings import judge, paired
from flatsharp.report.sentences import each
from flatsharp.report.views import long_form
from flatsharp.sections import open_section
from flatsharp.study.probes import Probe
from flatsharp.training import RunSpec

study, paper = open_section("conventions", profile, seeds, out)
settings = study.profile.conventions

# %% tags=["plan"]
MEASURES = ["loss", *SHARPNESS]
probes = study.probes(*SHARPNESS)
base, recipe, noise = (
    study.baseline(),
    study.profile.network(*study.profile.main),
    study.profile.random_labels,
)
share = sorted(noise.shares)[len(noise.shares) // 2]


def seeded(**changes: object) -> list[RunSpec]:
    return [base.replace(seed=seed, **changes) for seed in study.seeds(settings)]


def measured(suffix: str, **view: str) -> list[Probe]:
    return [study.probe(measure).variant(suffix, **view) for measure in MEASURES]


noisy = seeded(
    label_noise=share, label_noise_seed=noise.noise_seed, epochs=noise.epochs or base.epochs
)
frames = study.gather(
    (seeded(), probes),
    (noisy, probes + measured("true_labels", labels="true")),
    (
        seeded(augment=True) if study.can_augment() else [],
        probes
        + measured("frozen", augmentation="frozen")
        + measured("redrawn", augmentation="redrawn"),
    ),
    (seeded(rho=recipe.rho, sam_batch_norm="first_pass"), probes),
    (seeded(rho=recipe.rho, sam_batch_norm="both_passes"), probes),
    (seeded(schedule="cosine"), probes),
    (seeded(schedule="cosine_per_batch"), probes),
)
baseline, noisy, augmented, first_pass, both_passes, per_epoch, per_batch = frames
paper.runs(*frames)


# %%
def view(runs: pd.DataFrame, suffix: str, measures: list[str] = MEASURES) -> pd.DataFrame:
    return long_form(runs, measures, "view", {suffix: suffix})


TRAINED = ["test_accuracy", *MEASURES]
comparisons = {
    "Summed over batches": (
        baseline,
        view(baseline, "summed", ["relative_flatness"]),
        ["relative_flatness"],
    ),
    f"True labels ({share:.0%} random)": (noisy, view(noisy, "true_labels"), MEASURES),
    "Redrawn augmentation": (view(augmented, "frozen"), view(augmented, "redrawn"), MEASURES),
    "Batch norm in both of SAM's passes": (first_pass, both_passes, TRAINED),
    "Cosine stepped at each batch": (per_epoch, per_batch, TRAINED),
}
rows = []
for name, (defined, released, measures) in comparisons.items():
    for measure in measures:
        pairs = pd.concat([defined[measure], released[measure]], axis=1, keys=["a", "b"]).dropna()
        positive = pairs.where(pairs > 0)
        ratio = np.exp(np.log(positive.b / positive.a).mean())
        rows.append((name, measure, len(pairs), pairs.a.mean(), pairs.b.mean(), ratio))
table = pd.DataFrame(
    rows, columns=["convention", "measure", "seeds", "as_defined", "as_released", "ratio"]
)
caption = (
    "Means over seeds without and with each convention, and the geometric mean of their ratio."
)
paper.table("conventions", table, f"{caption} {describe(baseline)}.")

# %% [markdown]
# ## What we found
#
# An *effect* pairs the same seed without and with a convention: the geometric mean of the ratios,
# or for accuracy the mean difference. From five seeds up, brackets hold Student's 95% interval.

# %%
effects = {
    name: judge("", [paired(released, defined, m) for m in measures if len(released)])
    for name, (defined, released, measures) in comparisons.items()
}
told = [f"{name}: {each(rows, by='measure')}." for name, rows in effects.items()]
paper.text("conventions", " ".join(told))

summed, _, redrawn, passes, cosine = effects.values()
noisier = redrawn[redrawn.measure == "sam_sharpness"]
paper.value("summed", summed)
paper.value("redrawn", noisier)
paper.value("redrawn_is_noise", (noisier.effect > 10).any())
paper.value("both_passes", passes[passes.measure == "relative_flatness"])
paper.value("cosine", cosine[cosine.measure == "relative_flatness"])

# %%
paper.save()
