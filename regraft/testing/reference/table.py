"""The table of operators, and the helpers that every file of the reference uses."""

from collections.abc import Callable
from typing import Any, TypeVar

from numpy.typing import NDArray

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])


class Undefined(ArithmeticError):
    """The operator gives these operands no meaning, so a compiled program may do anything."""


class Table(dict[str, Callable[..., Any]]):
    """A function for each of some operators, by name."""

    def define(self, *names: str) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            self.update(dict.fromkeys(names, function))
            return function

        return register


def is_float(array: Array) -> bool:
    return "float" in array.dtype.type.__name__
