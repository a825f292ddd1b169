"""Each shipped notebook's keys in a profile, with their defaults. Every profile loads this."""

from typing import Annotated

from pydantic import Field

from flatsharp import register
from flatsharp.study.profile import Dataset, Measures
from flatsharp.study.schema import (
    BatchSize,
    Count,
    Experiment,
    Model,
    NotNegative,
    Positive,
    Seeds,
    Several,
    Share,
    Width,
)

# The profile's `training` key, which all sections share, serves as this notebook's own.
register.section("training", each_pair=True, reads=("also_measure",))(Experiment)
register.section("conventions", reads=("random_labels",))(Experiment)
register.section("augmented_sharpness")(Experiment)
register.section("findings", last=True)(Experiment)


@register.section("toy_objectives")
class ToyObjectives(Experiment):
    points: Annotated[Count, Field(ge=2)] = 10_000
    epochs: Count = 100_000
    draws: Annotated[Count, Field(ge=2)] = 1000
    radii: Several[Positive] = (0.0005, 0.005, 0.05, 0.5)
    target_losses: Several[Positive] = (50.0,)
    standardised_target_losses: Several[Positive] = (0.5,)
    max_epochs: Count = 1_000_000


@register.section("hyperparameter_grid")
class HyperparameterGrid(Experiment):
    models: Several[Model] = ("resnet18",)
    batch_sizes: Several[BatchSize] = (128, 256)
    learning_rates: Several[Positive] = (0.001, 0.01)


@register.section("rho_sweep", label="SAM's radius")
class RhoSweep(Experiment):
    radii: Several[NotNegative] = (0, 0.0025, 0.005, 0.025, 0.05, 0.25, 0.5)


@register.section("random_labels")
class RandomLabels(Experiment):
    shares: Several[Share] = (0, 0.2, 0.4, 0.6, 0.8, 1)
    noise_seed: Annotated[int, Field(ge=0)] = 0
    epochs: Count | None = None  # None: the main table's


@register.section("landscapes")
class Landscapes(Experiment):
    seeds: Seeds | None = (0,)
    every_pair: bool = False


@register.section("decision_boundaries")
class DecisionBoundaries(Experiment):
    factors: Several[Annotated[float, Field(gt=0, lt=1)]] = (0.1, 0.3, 0.5, 0.7, 0.9)
    epochs: Count = 300


@register.section("curvature", reads=("rho_sweep",))
class Curvature(Experiment):
    rescale: Positive = 10


@register.section("controls")
class Controls(Experiment):
    common_loss: Positive = 0.5
    pgd_radii: Several[Annotated[int, Field(ge=1, le=255)]] = (1, 2, 8)


@register.section("minima", optional=True)
class Minima(Experiment):
    """The main pair of `datasets` takes every arm, and the other pairs only `conditions`."""

    datasets: dict[str, Dataset] = {}
    measures: Measures = {}  # in place of the profile's: a subset would have another loss
    rungs: Several[Positive] = (0.3, 0.1, 0.03, 0.01)
    fitted: Share = 0.99  # the training accuracy of a minimum
    loss_checks: Count = 32  # in the epoch that crosses a rung; with 8, the scale fell under 0.9
    push: Several[str] = ("flatter", "augment_flatter")
    long_epochs: Count = 220
    radii: Several[Positive] = (0.02, 0.1)
    shares: Several[Annotated[float, Field(gt=0, le=1)]] = (0.4, 1)
    learning_rates: Several[Positive] = (0.003, 0.01, 0.03)
    batch_sizes: Several[BatchSize] = (32, 64, 128)
    widths: Several[Width] = (8, 16)
