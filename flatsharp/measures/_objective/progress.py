"""A progress bar that stays out of the way of short calls, and does not need tqdm."""

import sys
from collections.abc import Iterator
from time import monotonic
from typing import Any

PATIENCE = 3.0  # seconds before a call counts as long


class Progress:
    """Counts the steps of one loop at a time. `show=None` waits until the call proves long."""

    def __init__(self, show: bool | None) -> None:
        if show is not None and not isinstance(show, bool):
            raise TypeError(f"progress must be True, False or None, not {show!r}")
        self.label = ""
        self._due = monotonic() + {None: PATIENCE, True: 0.0, False: float("inf")}[show]
        self._busy = False

    def range(self, total: int) -> Iterator[int]:
        """Like `range(total)`. Of nested loops, the outermost with several steps is shown."""
        if self._busy or total == 1:
            yield from range(total)
            return
        self._busy, bar = True, None
        try:
            for step in range(total):
                if bar is None and monotonic() >= self._due:
                    bar = _open_bar(self.label, total, step)
                yield step
                if bar is not None:
                    bar.update()
        finally:
            self._busy = False
            if bar is not None:
                bar.close()


def _open_bar(label: str, total: int, done: int) -> Any:
    try:
        from tqdm import tqdm
    except ImportError:
        return _PlainBar(label, total, done)
    return tqdm(desc=label, total=total, initial=done, leave=False, mininterval=1.0)


class _PlainBar:
    """Prints a line at each tenth of the work."""

    def __init__(self, label: str, total: int, done: int) -> None:
        self.label, self.total, self.done = label, total, done

    def update(self) -> None:
        self.done += 1
        if 10 * self.done // self.total > 10 * (self.done - 1) // self.total:
            print(f"{self.label}: {self.done}/{self.total}", file=sys.stderr)

    def close(self) -> None:
        pass
