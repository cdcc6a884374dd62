"""Ways to compute something once. None keeps a graph, and so its weights, alive after a pass."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

Kind = TypeVar("Kind", bound=type)
Function = TypeVar("Function", bound=Callable[..., Any])

_shared: ContextVar[dict[Any, Any] | None] = ContextVar("shared results", default=None)
_MISSING = object()


def hashed_once(kind: Kind) -> Kind:
    """Keep each instance's hash. Expressions nest, and are looked up far more often than made."""
    compute: Any = kind.__hash__

    def kept_hash(self: Any) -> int:
        known: int | None = self._hash
        if known is None:
            known = self.__dict__["_hash"] = compute(self)
        return known

    kind._hash = None  # type: ignore[attr-defined]
    kind.__hash__ = kept_hash  # type: ignore[assignment, method-assign]
    return kind


def cached_on_first(function: Function) -> Function:
    """Keep the results of `function` on its first argument, as `cached_property` would."""
    name = f"{function.__module__}.{function.__qualname__}"

    @functools.wraps(function)
    def cached(owner: Any, *args: Any) -> Any:
        results = vars(owner).setdefault(name, {})
        if (result := results.get(args, _MISSING)) is _MISSING:
            result = results[args] = function(owner, *args)
        return result

    return cast(Function, cached)


@contextmanager
def sharing_results() -> Iterator[None]:
    """Turn on `shared` for a while. A model's layers repeat the same few addresses."""
    token = _shared.set({})
    try:
        yield
    finally:
        _shared.reset(token)


def shared(function: Function) -> Function:
    """Within `sharing_results`, call `function` once for equal arguments, which hold no graph."""

    @functools.wraps(function)
    def cached(*args: Any) -> Any:
        results = _shared.get()
        if results is None or _has_signed_symbol(args):
            return function(*args)
        if (result := results.get(key := (function, args), _MISSING)) is _MISSING:
            result = results[key] = function(*args)
        return result

    return cast(Function, cached)


def _has_signed_symbol(items: tuple[Any, ...]) -> bool:
    """A symbol that may be negative equals one that may not, but less can be proved of it."""
    for item in items:
        if type(item) is tuple:
            if _has_signed_symbol(item):
                return True
        elif getattr(item, "has_signed_symbol", False):
            return True
    return False
