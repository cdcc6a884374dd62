"""Logs the stages of a build with their times, and shows those of a long one on a terminal."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar

log = logging.getLogger("regraft.build")

_QUIET_SECONDS = 2.0
_REFRESH_SECONDS = 0.2

_open: ContextVar[list[str] | None] = ContextVar("stages that have begun", default=None)


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Times one stage, which may lie inside another.

    The terminal shows nothing if the logger has been told to drop even warnings.
    """
    names, start = _open.get() or [], time.perf_counter()
    is_shown = not names and log.isEnabledFor(logging.WARNING) and _is_terminal()
    token = _open.set(names)
    names.append(name)
    try:
        with _showing(names, start) if is_shown else nullcontext():
            yield
    finally:
        names.pop()
        _open.reset(token)
    log.info("%s%s took %.2f s", "  " * len(names), name.capitalize(), time.perf_counter() - start)


def _is_terminal() -> bool:
    return sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty()


@contextmanager
def _showing(names: list[str], start: float) -> Iterator[None]:
    """One line on stderr, which appears after a while and is gone at the end."""
    is_done, terminal = threading.Event(), sys.stderr

    def show() -> None:
        if is_done.wait(_QUIET_SECONDS):
            return
        from rich.console import Console
        from rich.live import Live

        with Live(
            console=Console(file=terminal, highlight=False),
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as line:
            while not is_done.is_set():
                text = f"regraft: {', '.join(names)} ({time.perf_counter() - start:.0f} s)"
                line.update(text, refresh=True)
                is_done.wait(_REFRESH_SECONDS)

    (thread := threading.Thread(target=show, daemon=True)).start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()
