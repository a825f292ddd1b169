"""`Curves` on the rows of a ladder, with effects in the form that tables and findings take."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure

from flatsharp.curves.comparison import SPLIT_COLUMNS, Curves
from flatsharp.report.captions import RUNS_DRAWN
from flatsharp.report.findings import Effect, judge, paired
from flatsharp.report.names import column_label, condition_label, style, unit_of

RUN = ["condition", "seed"]
# `paired` reads these, to name a comparison and to see whether a run stayed at chance.
ABOUT_A_RUN = ["dataset", "model", "control", "train_examples", "chance"]


class Stages:
    """Compare a ladder's runs at equal epochs, equal loss or equal confidence.

    Below, `at` is "epoch", "loss" or "uncertainty", and `level` is a value of it. A level
    that a run does not reach gives NaN, and is never an error.

    Args:
        runs: Rows from `Ladder.stages`, in which a `condition` and a `seed` name one training.
            Each condition is compared with its `control`, if that is among the runs.
        measures: The columns to interpolate. The loss, the uncertainty and the training accuracy
            always are.

    Attributes:
        curves: The `flatsharp.Curves` of these runs.
        measures: All the columns that are interpolated.

    Example:
        stages = Stages(ladder.stages(arms), ["relative_flatness", "test_accuracy"])
        effects = stages.effects(stages.values("uncertainty", 0.05), ["relative_flatness"])
    """

    def __init__(self, runs: pd.DataFrame, measures: Sequence[str]) -> None:
        self.measures = list(dict.fromkeys(["loss", "uncertainty", "train_accuracy", *measures]))
        self._runs = runs
        rows = runs[[*RUN, *self.measures]].assign(epoch=runs.epochs_trained)
        rows.loc[runs.outcome == "diverged", self.measures] = float("nan")
        if rows.loss.isna().all():
            raise ValueError("every run diverged, so there is nothing to compare: lower the rate")

        # Stages that end at the same step, as missed rungs do, hold the same network.
        rows = rows.groupby([*RUN, "epoch"], as_index=False).first()
        present = [name for name in self.measures if rows[name].notna().any()]
        compared = runs[runs.control.isin(runs.condition)]
        self.curves = Curves(
            rows,
            control=dict(zip(compared.condition, compared.control, strict=True)),
            ratios=[name for name in present if unit_of(name, runs) == "ratio"],
        )

    def values(self, at: str, level: float) -> pd.DataFrame:
        """Each run's values at one level.

        Returns:
            A row for each run, with `dataset`, `model`, `condition`, `control`, `seed`, `at`,
            `level`, `epochs_trained`, the measures, `train_examples` and `chance`. A measure's
            `_converged` is true only if it converged at every stage of the run.
        """
        about = dict.fromkeys(ABOUT_A_RUN, "first")
        for name in self.measures:
            about |= {f"{name}_unit": "first", f"{name}_converged": "all"}
        about = {column: how for column, how in about.items() if column in self._runs}
        trainings = self._runs.groupby(RUN, sort=False, as_index=False).agg(about)

        if self._has(at):
            found = self.curves.values(at, level).rename(columns={"epoch": "epochs_trained"})
            trainings = trainings.merge(found, on=RUN)
        names = ["dataset", "model", "condition", "control", "seed", "at", "level"]
        columns = dict.fromkeys([*names, "epochs_trained", *self.measures, *about])
        return trainings.assign(at=at, level=level).reindex(columns=list(columns))

    def final_values(self, condition: str, last_epoch: float) -> pd.DataFrame:
        """A condition and its control at equal confidence, as late in training as that can be.

        In each seed, the run that ends less sure is taken at its last epoch. The other is taken
        where it first was that unsure, so each seed has a level of its own.

        Args:
            condition: The condition's name.
            last_epoch: The epoch at which both runs end.

        Returns:
            Rows as `values` gives them: two for each seed in which both runs got to that epoch.
        """
        ends = self.values("epoch", last_epoch).dropna(subset="uncertainty")
        ends = ends[ends.condition.isin([condition, self.curves.controls[condition]])]
        found = [ends.iloc[:0]]
        for _, pair in ends.groupby("seed"):
            if len(pair) < 2:
                continue
            pair = pair.sort_values("uncertainty")
            surer, less_sure = pair.iloc[:1], pair.iloc[1:]
            level = less_sure.uncertainty.item()
            found.append(less_sure.assign(at="uncertainty", level=level))
            found.append(self.values("uncertainty", level).merge(surer[RUN]))
        return pd.concat(found, ignore_index=True)

    def comparisons(self, values: pd.DataFrame, measure: str) -> list[Effect]:
        """Each condition in `values` against its control, paired by seed, for `judge`.

        Args:
            values: What `values` returned, or those of its rows that are to count.
            measure: The column to compare.
        """
        by_condition = dict(iter(values.groupby("condition", sort=False)))
        return [
            paired(by_condition[condition], by_condition[control], measure)
            for condition, control in self.curves.controls.items()
            if condition in by_condition and control in by_condition
        ]

    def effects(self, values: pd.DataFrame, measures: Sequence[str]) -> pd.DataFrame:
        """Each condition's effect on each measure, as a question of its own.

        Args:
            values: What `values` returned, or those of its rows that are to count.
            measures: The columns to compare.

        Returns:
            The columns of `judge`, where `low` and `high` are the plain 95% interval, and then
            `control`, `at` and `level`.
        """
        cells = [cell for measure in measures for cell in self.comparisons(values, measure)]
        rows = pd.concat([judge("", [cell]) for cell in cells] or [judge("", [])])
        return rows.reset_index(drop=True).assign(
            control=[self.curves.controls[name] for name in rows.condition],
            at=values["at"].max(),
            level=values["level"].max(),
        )

    def split(self, values: pd.DataFrame, measure: str) -> pd.DataFrame:
        """Each condition's ratio of a measure, as confidence times the rest.

        Args:
            values: What `values` returned, or its rows of some conditions and their controls.
            measure: "relative_flatness" or "gauss_newton_trace".

        Returns:
            The columns of `Curves.split`, and then `measure`, `at`, `level` and `seeds`. The
            numbers are NaN where there is no pair of runs.
        """
        at, level = values["at"].iloc[0], values["level"].iloc[0]
        with_both = values.assign(**{measure: values[measure].where(values.uncertainty.notna())})
        pairs = self.effects(with_both, [measure])
        pairs = pairs[["condition", "control", "measure", "at", "level", "seeds"]]
        if pairs.seeds.any():
            pairs = pairs.merge(self.curves.split(measure, at, level))
        return pairs.reindex(columns=[*SPLIT_COLUMNS, "measure", "at", "level", "seeds"])

    def plot(self, against: str, measures: Sequence[str]) -> Figure:
        """`Curves.plot`, with the study's names and colours. It omits a measure that no run has."""
        conditions = self.curves.conditions
        measures = [name for name in measures if self._has(name)]
        figure = self.curves.plot(
            against,
            measures,
            labels={name: condition_label(name) for name in conditions},
            colours={name: style(name)["color"] for name in conditions},
            note=False,  # the caption says it
        )
        for axes, measure in zip(figure.axes, measures, strict=True):
            axes.set(xlabel=column_label(against), ylabel=column_label(measure))
        RUNS_DRAWN[figure] = self._runs
        return figure

    def _has(self, column: str) -> bool:
        """Whether any run has values in this column. A regression has no uncertainty."""
        return column == "epoch" or column in self.curves.units
