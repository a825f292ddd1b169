"""`Stages` on a ladder's rows, and the granulated Kendall coefficient."""

import numpy as np
import pandas as pd
import pytest

from flatsharp.report import Stages, granulated_kendall

pytestmark = pytest.mark.filterwarnings("error")


def ladder_rows():
    """Sharpness is a factor times the loss. `stuck` misses two rungs, which repeat one stage."""
    losses = {"baseline": [0.9, 0.09, 0.009], "sam": [0.8, 0.07, 0.006], "stuck": [0.9, 0.5, 0.5]}
    factors = {"baseline": [1, 1], "sam": [2, 8], "stuck": [1, 1]}
    rows = pd.DataFrame(
        {
            "condition": name,
            "seed": seed,
            "epochs_trained": min(index, 1) if name == "stuck" else index,
            "loss": loss,
            "uncertainty": loss * (2 if name == "sam" else 1),
            "relative_flatness": factors[name][seed] * loss,
            "margin": factors[name][seed] * loss,
        }
        for name in losses
        for seed in (0, 1)
        for index, loss in enumerate(losses[name])
    )
    about = {"dataset": "d", "model": "m", "control": "baseline", "outcome": "finished"}
    return rows.assign(**about, train_accuracy=1.0, train_examples=100, chance=0.1)


def test_effects_and_the_split_where_one_condition_misses_the_level():
    stages = Stages(ladder_rows(), ["relative_flatness"])
    values = stages.values("loss", 0.03)
    effects = stages.effects(values, ["relative_flatness"]).set_index("condition")
    assert effects.effect["sam"] == pytest.approx(4)
    assert effects.seeds.to_dict() == {"sam": 2, "stuck": 0}
    split = stages.split(values, "relative_flatness").set_index("condition")
    assert split.loc["sam", ["ratio", "confidence", "rest"]].tolist() == pytest.approx([4, 2, 2])
    assert np.isnan(split.ratio["stuck"])


def test_a_level_that_nobody_reaches_and_a_measure_that_nobody_has_are_empty():
    stages = Stages(ladder_rows().assign(fisher_rao=np.nan), ["relative_flatness", "fisher_rao"])
    values = stages.values("loss", 1e-6)
    assert stages.effects(values, ["relative_flatness", "fisher_rao"]).seeds.tolist() == [0] * 4
    assert stages.split(values, "relative_flatness").ratio.isna().tolist() == [True] * 2


def test_units_divergence_and_convergence_come_from_the_rows():
    rows = ladder_rows().assign(margin_unit="difference", margin_converged=True)
    rows.loc[(rows.condition == "sam") & (rows.seed == 1), "outcome"] = "diverged"
    rows.loc[0, "margin_converged"] = False
    stages = Stages(rows, ["margin"])
    effect = stages.effects(stages.values("epoch", 2), ["margin"]).iloc[0]
    assert (effect.unit, effect.seeds, effect.converged) == ("difference", 1, False)
    assert effect.effect == pytest.approx(2 * 0.006 - 0.009)


def test_the_less_sure_run_is_taken_at_its_last_epoch_even_if_it_was_that_unsure_before():
    rows = ladder_rows().query("condition != 'stuck'")
    is_sam = rows.condition == "sam"
    rows.loc[is_sam & (rows.seed == 0), "uncertainty"] = [0.9, 0.009, 0.09]  # it rises again
    rows.loc[is_sam & (rows.seed == 1), "uncertainty"] = [0.9, 0.009, 0.001]  # it ends surer
    stages = Stages(rows, ["relative_flatness"])
    values = stages.final_values("sam", 2).set_index(["condition", "seed"])
    assert values.epochs_trained.to_dict() == pytest.approx(
        {("sam", 0): 2, ("baseline", 0): 1, ("sam", 1): 1, ("baseline", 1): 2}
    )
    (effect,) = stages.effects(values.reset_index(), ["relative_flatness"]).effect
    assert effect == pytest.approx(np.sqrt(2 * 0.006 / 0.09 * 8 * 0.07 / 0.009))


def test_there_are_no_final_values_without_a_pair():
    rows = ladder_rows()
    rows.loc[rows.condition == "sam", "outcome"] = "diverged"
    stages = Stages(rows, ["relative_flatness"])
    assert stages.effects(stages.final_values("sam", 2), ["relative_flatness"]).empty


def test_the_granulated_kendall_coefficient_by_hand():
    # The gap rises with the measure along `a`. Along `b` it does so for one of the two values of a.
    grid = pd.DataFrame({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "generalisation_gap": [1, 2, 4, 3]})
    grid = grid.assign(fisher_rao=[1, 2, 3, 4], seed=0, dataset="d", model="m")
    runs = pd.concat([grid, grid.assign(seed=1, fisher_rao=np.nan)])
    assert granulated_kendall(runs, ["a", "b"], "fisher_rao").values == [0.5]
    assert granulated_kendall(runs, ["a", "b"], "fisher_rao", varied=["a"]).values == [1]
    assert granulated_kendall(runs, ["a", "b"], "fisher_rao", varied=["b"]).values == [0]
