"""The pattern behind `is_const`, and behind a number or an array as an operand."""

from dataclasses import dataclass
from numbers import Number

import numpy as np

from regraft.graph.conditions import Inexpressible
from regraft.graph.folding import fill_of, fold, is_foldable
from regraft.graph.value import Value, plain
from regraft.matcher.engine.node import Node
from regraft.matcher.engine.state import State, States, show
from regraft.tvm_helpers.expressions import CONSTANT, LITERAL


@dataclass(frozen=True, eq=False)
class Constant(Node):
    wanted: np.ndarray | None
    rtol: float = 0
    atol: float = 0
    may_be_computed: bool = False

    def _match(self, value: Value, state: State) -> States:
        if self.wanted is None and value.op == CONSTANT:
            return iter((state.advanced(),))
        try:
            return iter(list(self._ways(value, state)))
        except Inexpressible as reason:
            state.advanced().miss(value, str(reason))
            return iter([])

    def _ways(self, value: Value, state: State) -> States:
        if self.wanted is None and self.may_be_computed and is_foldable(value):
            yield state.advanced()
        elif self.wanted is None or (found := self._elements(value)) is None:
            state.miss(value, "operator", value.op, "a constant")
        elif self._fits(found, self.wanted):
            yield state.advanced()
        else:
            state.advanced().miss(value, "value", found, self.wanted)

    def may_match(self, value: Value) -> bool:
        return self.may_be_computed or value.op in (CONSTANT, LITERAL)

    def _elements(self, value: Value) -> np.ndarray | None:
        if value.op == LITERAL:
            number = plain(value.leaf, value.scope)
            return np.asarray(number) if isinstance(number, Number) else None
        if not self.may_be_computed:
            return value.array
        is_number = self.wanted is not None and not self.wanted.ndim
        return fill_of(value) if (array := fold(value)) is None and is_number else array

    def _fits(self, found: np.ndarray, wanted: np.ndarray) -> bool:
        if found.dtype == object:
            return False
        if wanted.shape != found.shape and (wanted.ndim or not found.size):
            return False
        if _equals(found, wanted):
            return True
        is_tolerant = bool(self.rtol or self.atol)
        return is_tolerant and np.allclose(found.astype(float), wanted, self.rtol, self.atol, True)

    def root_operators(self) -> frozenset[str] | None:
        return None if self.may_be_computed else frozenset([CONSTANT])

    def __str__(self) -> str:
        return "const" if self.wanted is None else show(self.wanted)


def _equals(found: np.ndarray, wanted: np.ndarray) -> bool:
    if found.dtype.kind in "iub":
        return bool(np.all(found == wanted))
    # 0.1 stands for the float nearest to it, but no number for an infinity, a NaN or a zero.
    with np.errstate(over="ignore"):
        nearest = wanted.astype(found.dtype)
    if any(np.any(is_(nearest) != is_(wanted)) for is_ in (np.isinf, np.isnan, np.logical_not)):
        return False
    is_same = (found == nearest) & (np.signbit(found) == np.signbit(nearest))
    return bool(np.all(is_same | (np.isnan(found) & np.isnan(nearest))))
