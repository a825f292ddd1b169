"""The notebooks as sections of the paper: opening one, asking what it needs, and running it."""

from flatsharp.sections.opening import open_section

__all__ = ["open_section"]
