"""Seeds as people write them, and numbers that have two readings."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from numbers import Integral

MAX_SEEDS = 10_000
MAX_SEED = 2**32 - 1
_PART = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10}))?")
# No list of numbers looks like `0,05` or `1,000`, though one may look like `00,01`.
COMMA_IN_NUMBER = re.compile(r"(?<![\w.])(0|[1-9][0-9]*),0[0-9]+")


def ambiguous(number: str) -> str:
    """Ask what the point or comma in a number means."""
    if "," not in number:
        return f"is {number} written with a thousands point? Write a whole number without a point"
    return (
        f"is {number} written with a decimal comma or a thousands comma? Write a number as 0.05 "
        "or 10000, and a list as [0, 5]"
    )


def parse_seeds(value: object) -> tuple[int, ...]:
    """Read `3`, `"0,1"`, `"0-9"` or a list of these. A bare number is that seed, never a count.

    >>> parse_seeds("7, 0-2")
    (0, 1, 2, 7)
    """
    parts = value if isinstance(value, list | tuple | range | set) else [value]
    if len(parts) > MAX_SEEDS:
        raise ValueError(f"more than {MAX_SEEDS:,} seeds, which is the limit")
    wrong = f"cannot read {value!r} as seeds; write them as 3, 0,1 or 0-9 (0 to {MAX_SEED})"
    if not all(isinstance(part, Integral | str) for part in parts):
        raise ValueError(wrong)
    if number := COMMA_IN_NUMBER.search(" ".join(map(str, parts))):
        raise ValueError(f"cannot read {value!r} as seeds: {ambiguous(number[0])}")
    text = re.sub(r"\s+[-–]\s+|–", "-", ",".join(str(part).strip("[]() ") for part in parts))
    seeds: list[int] = []
    for word in re.findall(r"[^\s,]+", text):
        match = _PART.fullmatch(word)
        if not match or not int(match[1]) <= (last := int(match[2] or match[1])) <= MAX_SEED:
            raise ValueError(wrong)
        if len(seeds) + last - int(match[1]) >= MAX_SEEDS:
            raise ValueError(f"more than {MAX_SEEDS:,} seeds, which is the limit")
        seeds += range(int(match[1]), last + 1)
    if not seeds:
        raise ValueError(wrong)
    seed, count = Counter(seeds).most_common(1)[0]
    if count > 1:
        raise ValueError(f"seed {seed} is given twice in {value!r}; give each seed once")
    return tuple(sorted(seeds))


def seeds_label(seeds: Sequence[int]) -> str:
    """The seeds in a folder's name; a long list is shortened, but stays its own."""
    label = "-".join(map(str, seeds))
    if len(label) <= 60:
        return label
    return f"{seeds[0]}-to-{seeds[-1]}-{hashlib.sha256(label.encode()).hexdigest()[:8]}"
