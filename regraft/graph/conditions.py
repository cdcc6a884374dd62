"""Symbolic sizes as a user's function sees them: a condition on one holds only if it is proved.

An unproved comparison is False. Since `not` would turn that into a claim, the function is asked
again with such comparisons True, and has to accept each time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

import numpy as np

from regraft.indexing.integers.algebra import Expression, Index, Polynomial, terms
from regraft.indexing.integers.nonlinear import divide
from regraft.indexing.integers.proofs import at_most

_MOST_RUNS = 64

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Inexpressible(ValueError):
    """A rule asked for what this graph cannot tell or cannot hold. The rule then declines."""


@dataclass
class _Run:
    """One call of a user's function."""

    assumed: frozenset[str]
    """The unproved comparisons that are True in it."""
    asked: dict[str, None] = field(default_factory=dict)


_run: ContextVar[_Run | None] = ContextVar("run", default=None)


def _as_index(item: Any) -> Index | None:
    if isinstance(item, int | np.integer):
        return int(item)
    return unwrapped(item) if isinstance(item, Expression) else None


def _arithmetic(compute: Callable[[Any, Any], Any]) -> Callable[[Size, Any], Any]:
    def method(size: Size, other: Any) -> Any:
        if (other := _as_index(other)) is None:
            return NotImplemented
        return for_user(compute(size.index, other))

    return method


def _comparison(
    sign: str, holds: Callable[[Index], bool], fails: Callable[[Index], bool]
) -> Callable[[Size, Any], Any]:
    """A comparison method. `holds` and `fails` try to decide it from left minus right."""

    def method(size: Size, other: Any) -> Any:
        if (other := _as_index(other)) is None:
            return NotImplemented
        if holds(excess := size.index - other):
            return True
        if fails(excess) or (run := _run.get()) is None:
            return False
        run.asked[question := f"{size} {sign} {other}"] = None
        return question in run.assumed

    return method


def _is_zero(x: Index) -> bool:
    return x == 0 or (at_most(x, 0) and at_most(0, x))


def _is_not_zero(x: Index) -> bool:
    return at_most(1, x) or at_most(x, -1)


class Size(Polynomial):
    """A length that is known only when the model runs. It has `+`, `-`, `*`, `//` and `%`."""

    index: Expression

    def __init__(self, index: Expression) -> None:
        self.__dict__.update(index=index, terms=terms(index))

    __add__ = __radd__ = _arithmetic(lambda a, b: a + b)
    __mul__ = __rmul__ = _arithmetic(lambda a, b: a * b)
    __sub__ = _arithmetic(lambda a, b: a - b)
    __rsub__ = _arithmetic(lambda a, b: b - a)
    __floordiv__ = _arithmetic(lambda a, b: divide(a, b)[0])
    __rfloordiv__ = _arithmetic(lambda a, b: divide(b, a)[0])
    __mod__ = _arithmetic(lambda a, b: divide(a, b)[1])
    __rmod__ = _arithmetic(lambda a, b: divide(b, a)[1])

    __eq__ = _comparison("==", _is_zero, _is_not_zero)
    __ne__ = _comparison("!=", _is_not_zero, _is_zero)
    __lt__ = _comparison("<", lambda x: at_most(x, -1), lambda x: at_most(0, x))
    __le__ = _comparison("<=", lambda x: at_most(x, 0), lambda x: at_most(1, x))
    __gt__ = _comparison(">", lambda x: at_most(1, x), lambda x: at_most(x, 0))
    __ge__ = _comparison(">=", lambda x: at_most(0, x), lambda x: at_most(x, -1))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        return hash(self.index)

    def __repr__(self) -> str:
        return str(self.index)


def for_user(item: Any) -> Any:
    """`item` with a `Size` for each symbolic size, if a user's function is running."""
    if type(item) is tuple:
        return item if _run.get() is None else tuple(map(for_user, item))
    is_plain = isinstance(item, Expression) and not isinstance(item, Size)
    return Size(item) if is_plain and _run.get() else item


def unwrapped(item: Any) -> Any:
    """`item` with a plain index for each `Size`, so that `==` compares expressions again."""
    if type(item) in (tuple, list):
        return type(item)(map(unwrapped, item))
    return item.index if isinstance(item, Size) else item


def outside_user_code(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorates a function that a user's may call, so that it sees plain indices, not `Size`s."""

    @functools.wraps(function)
    def outside(*args: Parameters.args, **attrs: Parameters.kwargs) -> Result:
        token = _run.set(None)
        try:
            return function(*args, **attrs)
        finally:
            _run.reset(token)

    return outside


def proved(
    function: Callable[..., Any],
    call: Callable[[], Result],
    accepts: Callable[[Result], object] = bool,
    refusals: tuple[type[Exception], ...] = (),
) -> Result:
    """Runs `call`, which calls the user's `function`, under each outcome of its comparisons.

    Returns the result of the first run. Raises `Inexpressible` if whether it `accepts` depends on
    a comparison that is not proved.
    """
    if _is_built_in(function):
        return call()
    result = _called(call, first := _Run(frozenset()))
    if not first.asked or not accepts(result):
        return result
    pending, refusals = [frozenset([x]) for x in first.asked], (Inexpressible, *refusals)
    for at, assumed in enumerate(pending):
        run = _Run(assumed)
        try:
            is_accepted = at < _MOST_RUNS and accepts(_called(call, run))
        except refusals:
            is_accepted = False
        except Exception:  # It went on to build what only such a size would allow.
            is_accepted = True
        if not is_accepted:
            raise Inexpressible(f"it is not known whether {' and '.join(sorted(assumed))}")
        pending += [more for each in run.asked if (more := assumed | {each}) not in pending]
    return result


def _called(call: Callable[[], Result], run: _Run) -> Result:
    token = _run.set(run)
    try:
        return call()
    finally:
        _run.reset(token)


def _is_built_in(function: Callable[..., Any]) -> bool:
    inner = function.func if isinstance(function, functools.partial) else function
    return (getattr(inner, "__module__", None) or "").startswith("regraft.")
