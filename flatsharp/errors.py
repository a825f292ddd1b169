"""Wording shared by the errors that name a wrong choice."""

from collections.abc import Iterable
from difflib import get_close_matches


def unknown(kind: str, given: object, choices: Iterable[str]) -> str:
    """Say that `given` is no known `kind`, with the nearest valid choice.

    >>> unknown("model", "resnt18", ["resnet18", "vit"])
    "unknown model 'resnt18'; did you mean 'resnet18'? Choices: resnet18, vit"
    """
    names = list(choices)
    nearest = get_close_matches(str(given).lower(), names, n=1, cutoff=0.4)
    hint = f"; did you mean {nearest[0]!r}?" if nearest else "."
    return f"unknown {kind} {given!r}{hint} Choices: {', '.join(names)}"
