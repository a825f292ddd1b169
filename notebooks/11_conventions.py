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

# %% tags=["parameters"]
profile = "quick"  # a shipped profile's name, or a YAML file
seeds = None  # such as "10,11"; None takes the profile's
out = None  # the output folder; None is paper/<profile>

# %%
import numpy as np
import pandas as pd

from flatsharp.report import SHARPNESS, describe, label
from flatsharp.report.text import number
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

# %%
known = table.dropna(subset="ratio")
largest = known.loc[np.log(known.ratio).abs().groupby(known.convention, sort=False).idxmax()]
changes = [
    f"{row.convention}: {label(row.measure)} × {number(row.ratio)}" for row in largest.itertuples()
]
if changes:
    paper.text(
        "conventions", f"The largest change that each convention makes. {'. '.join(changes)}."
    )

# %%
paper.save()
