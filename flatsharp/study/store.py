"""The store that a `Study` is given."""

from flatsharp._compute.store import Store

__all__ = ["Store"]
