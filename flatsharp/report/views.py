"""Runs that were measured in several ways, as one row for each way."""

from collections.abc import Mapping, Sequence

import pandas as pd


def long_form(
    runs: pd.DataFrame, measures: Sequence[str], column: str, names: Mapping[str, str]
) -> pd.DataFrame:
    """Stack `runs` once for each suffix in `names`, with `<measure>_<suffix>` as `<measure>`.

    The empty suffix is the plain measure. `column` holds each suffix's name.
    """
    frames = [
        runs.assign(
            **{m: runs[f"{m}_{suffix}" if suffix else m] for m in measures}, **{column: name}
        )
        for suffix, name in names.items()
    ]
    return pd.concat(frames, ignore_index=True)
