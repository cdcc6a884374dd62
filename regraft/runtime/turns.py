"""The locks by which calls of a model take turns.

A child process has only the thread that forked. So a fork takes a turn too, and waits for the
calls and the compilation under way: their locks and their half-written state would stay so.
"""

from __future__ import annotations

import os
import threading
import time
import weakref

from regraft.tvm_helpers.modules import BUILDING

_locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
_registering = threading.RLock()

held_for_fork: list[threading.RLock] = []


def new_lock() -> threading.RLock:
    with _registering:
        _locks.add(lock := threading.RLock())
    return lock


def let_fork_pass() -> None:
    """Locks are not fair, so a thread that calls in a loop could keep a fork waiting."""
    time.sleep(1e-3)


def _take(*locks: threading.RLock) -> None:
    for lock in locks:
        lock.acquire()
        held_for_fork.append(lock)


def _before_fork() -> None:
    _take(BUILDING, _registering)
    _take(*_locks)


def _after_fork() -> None:
    for _ in range(len(held_for_fork)):
        held_for_fork.pop().release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
