"""From runs to cells, and from a claim's cells to its verdict.

A cell is one test. It has the sign that the claim expects, and an outcome: "for", "against" or
"neither".
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import pandas as pd
from scipy import stats

from flatsharp.locations import WORDS
from flatsharp.report.names import label, unit_of
from flatsharp.report.statistics import (
    ALPHA,
    PAIRED,
    TREND,
    Result,
    jackknife_test,
    paired_test,
    pseudo_values,
    trend_test,
)

CLAIMS: dict[str, str] = WORDS["claims"]
COLUMNS = [
    *("group", "measure", "test", "n_treated", "n_control", "n"),
    *("effect", "low", "high", "p", "p_adjusted", "sign", "expected", "outcome"),
]

Cell = dict[str, Any]
Expected = Mapping[str, int] | Sequence[str]  # a plain list of measures expects each to rise


def cell(group: str, measure: str, expected: int, result: Result, **more: Any) -> Cell:
    sides = {"n_treated": result.n, "n_control": result.n}
    return {
        "group": group,
        "measure": measure,
        "expected": expected,
        **asdict(result),
        **sides,
        **more,
    }


def exact_cell(group: str, measure: str, test: str, holds: bool | None, n: int) -> Cell:
    """A cell that needs no statistics; `holds` is None where it cannot be decided."""
    outcome = {True: "for", False: "against", None: "neither"}[holds]
    return cell(group, measure, +1, Result(test, n), outcome=outcome)


def compare(
    treated: pd.DataFrame,
    control: pd.DataFrame,
    expected: Expected,
    group: str,
    settings: Sequence[str] = (),
) -> list[Cell]:
    """Paired cells of two sets of runs, matched by seed within each of `settings`."""
    cells = []
    for measure, sign in _signs(expected).items():
        sides = [_by_seed(runs, measure, settings) for runs in (treated, control)]
        a, b = sides[0].align(sides[1], join="inner")
        if measure == "disagreement":
            result = jackknife_test(a, b)
        else:
            result = paired_test(a, b, log=unit_of(measure) == "ratio")
        counts = {"n_treated": len(sides[0]), "n_control": len(sides[1])}
        cells.append(cell(group, measure, sign, result, **counts))
    return cells


def paired_cells(
    runs: pd.DataFrame, expected: Expected, note: str = "", settings: Sequence[str] = ()
) -> list[Cell]:
    """Each condition of `runs` against its control."""
    return [
        found
        for name, treated, control in with_controls(runs)
        for found in compare(treated, control, expected, label(name) + note, settings)
    ]


def with_controls(runs: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
    """Each condition's name and runs, and the runs that it is compared with."""
    controls = runs.reindex(columns=["control"]).control.astype(object).fillna("baseline")
    for (name, control), treated in runs.groupby([runs.condition, controls.to_numpy()], sort=False):
        if name != control:
            yield str(name), treated, runs[runs.condition == control]


def sam_pairs(
    runs: pd.DataFrame, controls: pd.DataFrame
) -> list[tuple[str, pd.DataFrame, pd.DataFrame]]:
    """Each SAM condition of `runs` by name, with the one in `controls` that lacks only SAM."""
    names = [
        "augment",
        "weight_decay",
        "optimiser",
        "criterion",
        "criterion_options",
        "learning_rate",
        "momentum",
        "batch_size",
        "schedule",
        "width",
        "label_noise",
    ]
    keys, plain, found = runs.columns.intersection(names), controls[controls.rho == 0], []
    for name, treated in runs[runs.rho > 0].groupby("condition", sort=False):
        twins = plain.merge(treated[keys].drop_duplicates(), on=[*keys])
        found.append((label(name), treated, twins[twins.condition.isin(twins.condition[:1])]))
    return found


def trend_cells(
    runs: pd.DataFrame, by: str, measures: Iterable[str], group: str | None = None
) -> list[Cell]:
    """Whether each measure rises with the column `by`, over the seeds that have every level.

    A level at which every seed failed is left out, and named.
    """
    cells = []
    for measure in measures:
        table = runs.pivot(index="seed", columns=by, values=measure)
        failed = table.columns[table.isna().all() & table.notna().any(axis=None)]
        name = group or label(by)
        name += f" (no run at {', '.join(f'{level:.3g}' for level in failed)})" * (len(failed) > 0)
        result = trend_test(table.drop(columns=failed).dropna())
        cells.append(cell(name, measure, +1, result, n_control=len(table)))
    return cells


def decide(cells: Iterable[Cell]) -> pd.DataFrame:
    """One claim's cells with their outcomes. Benjamini–Yekutieli corrects all but trends."""
    frame = pd.DataFrame(list(cells), columns=COLUMNS).astype({"p": float, "outcome": object})
    frame["p_adjusted"] = frame.p
    corrected = frame.p.notna() & (frame.test != TREND)
    if corrected.any():
        adjusted = stats.false_discovery_control(frame.p[corrected], method="by")
        frame.loc[corrected, "p_adjusted"] = adjusted
    direction = (frame.sign * frame.expected).where(frame.p_adjusted <= ALPHA, 0)
    tested = direction.map({1: "for", -1: "against", 0: "neither"})
    return frame.assign(outcome=frame.outcome.where(frame.outcome.notna(), tested))


def verdict(cells: pd.DataFrame) -> str:
    return {
        (True, False): "supported",
        (False, True): "contradicted",
        (True, True): "mixed",
        (False, False): "inconclusive",
    }[bool((cells.outcome == "for").any()), bool((cells.outcome == "against").any())]


def sentence(claim: str, cells: pd.DataFrame, wording: str | None = None) -> str:
    """The verdict in words, with the cells that went against the claim."""
    wording = wording or CLAIMS.get(claim)
    text = f"{claim}{f' ({wording})' if wording else ''} is {verdict(cells)}."
    if cells.empty:
        return f"{text} No run bears on it."
    favour, against = (cells[cells.outcome == outcome] for outcome in ("for", "against"))
    text += f" Cells: {len(favour)} in favour, {len(against)} against, "
    text += f"{len(cells) - len(favour) - len(against)} undecided."
    if 0 < len(favour) < len(cells):
        counts = favour.measure.map(label).value_counts(sort=False)
        text += f" In favour: {', '.join(f'{name} ({n})' for name, n in counts.items())}."
    if len(against):
        groups = against.groupby("group", sort=False).measure
        named = [f"{group} ({', '.join(map(label, measures))})" for group, measures in groups]
        text += f" Against: {'; '.join(named)}."
    paired = cells[cells.test.isin(PAIRED)]
    if len(paired) and (fewest := int(paired.n.min())) < 10:
        text += f" Some tests had only {fewest} pair{'s' * (fewest != 1)}; they need about ten."
    trends = cells[cells.test == TREND]
    if len(short := trends[(trends.n < trends.n_control) | (trends.n < 3)]):
        least = short.loc[short.n.idxmin()]
        lost = f" of {least.n_control}" * int(least.n < least.n_control)
        text += f" Some trends rest on only {least.n}{lost} seeds."
    if len(partial := trends.group[trends.group.str.contains("no run at")]):
        text += f" Levels are missing from: {'; '.join(partial.unique())}."
    return text


def _signs(expected: Expected) -> Mapping[str, int]:
    return expected if isinstance(expected, Mapping) else dict.fromkeys(expected, +1)


def _by_seed(runs: pd.DataFrame, measure: str, settings: Sequence[str]) -> pd.Series:
    values = runs.set_index([*settings, "seed"])[measure]
    if measure == "disagreement" and len(values):
        groups = values.groupby(list(settings) or (lambda seed: 0))
        values = groups.transform(pseudo_values)
    return values.dropna()
