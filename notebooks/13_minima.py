# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% tags=["parameters"]
profile = "quick"  # a shipped profile's name, or a YAML file
seeds = None  # such as "10,11"; None takes the profile's
out = None  # the output folder; None is paper/<profile>

# %%
from dataclasses import replace
from itertools import product

from flatsharp.sections import open_section
from flatsharp.study.probes import Probe
from flatsharp.training import RunSpec

study, paper = open_section("minima", profile, seeds, out)
settings = study.profile.minima
if not settings.datasets:
    raise ValueError(f"the profile {study.profile.name} has no `minima.datasets`; see quick.yaml")
study = study.changed(datasets=settings.datasets, measures=settings.measures)
paper.subsets = {name: m.examples for name, m in settings.measures.items() if m.examples}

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
