"""A progress bar for a terminal or a notebook, which disappears when it is closed."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from html import escape
from typing import Protocol

log = logging.getLogger("jagline")

# It is set only while bars are to be shown whatever the log's level.
_title: ContextVar[str | None] = ContextVar("title", default=None)


class Bar(Protocol):
    def update(self, text: str, completed: int) -> None: ...

    def close(self) -> None: ...


@contextmanager
def titled_bars(title: str) -> Iterator[None]:
    """Puts `title` before the text of the bars opened inside. They stay visible if the log is silenced inside."""
    token = _title.set(title if log.isEnabledFor(logging.INFO) else None)
    try:
        yield
    finally:
        _title.reset(token)


def open_bar(total: int | None) -> Bar | None:
    """Shows a bar of `total` steps. Returns None if the log is silenced, or goes to a file or a pipe."""
    title = _title.get()
    if title is None and not log.isEnabledFor(logging.INFO):
        return None
    prefix = f"{title}. " if title else ""
    if _in_notebook():
        return NotebookBar(prefix, total)
    return TerminalBar(prefix, total) if sys.stderr.isatty() else None


def _in_notebook() -> bool:
    # A kernel has imported IPython already, and no other process should pay for that.
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class TerminalBar:
    def __init__(self, prefix: str, total: int | None) -> None:
        from rich import console, progress

        self._prefix = prefix
        self._progress = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=True,
            refresh_per_second=4,
        )
        self._progress.start()
        self._task = self._progress.add_task(prefix, total=total)

    def update(self, text: str, completed: int) -> None:
        if completed < self._progress.tasks[0].completed:  # a new epoch, whose remaining time is estimated anew
            self._progress.reset(self._task)
        self._progress.update(self._task, description=self._prefix + text, completed=completed)

    def close(self) -> None:
        self._progress.stop()


class NotebookBar:
    """One output of the cell, which is rewritten in place. It is plain HTML, and so needs no widgets."""

    def __init__(self, prefix: str, total: int | None) -> None:
        from IPython.display import DisplayHandle

        self._prefix = prefix
        self._total = total
        self._output = DisplayHandle()
        self._output.display(self._content("", 0), raw=True)

    def update(self, text: str, completed: int) -> None:
        self._output.update(self._content(text, completed), raw=True)

    def close(self) -> None:
        self._output.update({"text/html": "", "text/plain": ""}, raw=True)

    def _content(self, text: str, completed: int) -> dict[str, str]:
        # Without a value, as on a stream, a browser shows a bar that only moves to and fro.
        attributes = f' value="{completed}" max="{self._total}"' if self._total else ""
        label = self._prefix + text
        return {"text/html": f"<progress{attributes}></progress> {escape(label)}", "text/plain": label}
