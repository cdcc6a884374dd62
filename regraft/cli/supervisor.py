"""Turns a crash in native code into a message and an exit code, by watching from outside."""

import ctypes
import faulthandler
import os
import signal
import sys

from regraft.cli.terminal import Exit, say_error

_PR_SET_PDEATHSIG = 1
_SI_KERNEL = 0x80
_ERASE_PROGRESS_AND_SHOW_CURSOR = "\r\x1b[2K\x1b[?25h"


def continue_in_child() -> None:
    """Fork, and return in the child. The parent waits for it, and exits with its code."""
    if sys.platform != "linux":
        return
    awaited = {signal.SIGINT, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, the exit code is lost.
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    parent = os.getpid()
    if child := os.fork():
        code = _wait_for(child, awaited)
        sys.exit(code if code >= 0 else _report(-code))
    _end_with(parent)
    signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
    faulthandler.enable(2)  # What is written there is shown only with --verbose.


def _wait_for(child: int, awaited: set[signal.Signals]) -> int:
    while True:
        received = signal.sigwaitinfo(awaited)
        # A terminal sends Ctrl-C to the child too, and a second one would cut its clean-up short.
        if received.si_signo == signal.SIGINT and received.si_code != _SI_KERNEL:
            os.kill(child, signal.SIGINT)
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)


def _end_with(parent: int) -> None:
    """Whoever kills the command knows only of the parent."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        signal.raise_signal(signal.SIGKILL)


def _report(number: int) -> Exit:
    if os.isatty(2):
        print(_ERASE_PROGRESS_AND_SHOW_CURSOR, end="", file=sys.stderr, flush=True)
    if number == signal.SIGINT:
        return Exit.INTERRUPTED
    if number == signal.SIGKILL:
        say_error("the work was killed, perhaps for lack of memory")
    else:
        cause = signal.strsignal(number)
        say_error(f"TVM or another native library crashed: {cause} (--verbose shows where)")
    return Exit.FAILURE
