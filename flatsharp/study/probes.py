"""What a notebook asks of a run: a measure, on a view of it."""

from flatsharp._compute.probe import Probe, View
from flatsharp.register import measure as ALL_MEASURES

__all__ = ["ALL_MEASURES", "Probe", "View"]
