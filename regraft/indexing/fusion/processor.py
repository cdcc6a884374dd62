"""What the cost model knows of the target that is being compiled for."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class Processor:
    lanes: int = 16
    """How many float32s one step works on: a CPU's vector, or a GPU's warp."""
    tile: tuple[int, int] = (6, 64)
    """The rows and columns of a product's results that stay in registers."""
    rows_of_dots: int = 4
    """How many rows do so where each result is a vector of partial sums."""


_current = ContextVar("processor", default=Processor())  # noqa: B039  (it is frozen)


def processor() -> Processor:
    return _current.get()


@contextmanager
def costing_for(target: Processor) -> Iterator[None]:
    token = _current.set(target)
    try:
        yield
    finally:
        _current.reset(token)
