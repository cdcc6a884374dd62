"""Relax's operators by their meaning in NumPy. They share no code with TVM, rules or kernels.

Each takes the call's operands, then its attributes by name. Floats come in as float64, and the
caller rounds the result to its type. Integers keep their type, and wrap round.
"""

from collections.abc import Callable
from typing import Any

from regraft.testing.reference import elementwise, indexed, layers, layouts, reductions, windows

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(indexed.NumpyOperators(), name) for name in indexed.OPERATORS},
    **elementwise.OPERATORS,
    **layouts.OPERATORS,
    **reductions.OPERATORS,
    **layers.OPERATORS,
    **windows.OPERATORS,
}
