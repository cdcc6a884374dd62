"""Variations on an example: other sizes, dtypes, constants and attributes."""

from dataclasses import replace
from typing import Any

import numpy as np

from regraft.graph.value import INPUT
from regraft.testing.soundness.graphs import constants
from regraft.testing.soundness.graphs.choices import Invalid
from regraft.testing.soundness.graphs.draws import FLOATS, NUMBERS, Draws
from regraft.testing.soundness.graphs.terms import Program, Shape, Term, constant, tuple_of
from regraft.testing.soundness.graphs.vocabulary import Vocabulary, surrounded
from regraft.testing.soundness.graphs.wants import Want
from regraft.tvm_helpers.expressions import CONSTANT, LITERAL, TUPLE, TUPLE_ITEM


class Mutator:
    """Changes a length or a dtype everywhere at once, and anything else in one place."""

    def __init__(self, example: Program, vocabulary: Vocabulary, draws: Draws) -> None:
        self._example, self._vocabulary, self._draws = example, vocabulary, draws
        self._rarity = max(len(example.terms), 3)

    def program(self) -> Program:
        made: dict[Term, Term] = {}
        for at, term in enumerate(self._example.terms):
            made[term] = self._term(
                term, [made[each] for each in term.operands], self._draws.within(at)
            )
        roots = [made[each] for each in self._example.outputs]
        program = surrounded(roots, self._vocabulary, self._draws, self._example.version)
        return replace(program, symbolic=program.symbolic or self._example.symbolic)

    def _term(self, term: Term, operands: list[Term], draws: Draws) -> Term:
        is_changed = draws.sometimes("changed", self._rarity)
        if term.op in (INPUT, CONSTANT):
            return self._leaf(term, draws, is_changed)
        if term.op == LITERAL:
            value = self._shape(term.value) if isinstance(term.value, tuple) else term.value
            return replace(term, value=_nearby(value, draws) if is_changed else value)
        if term.op == TUPLE:
            return tuple_of(operands)
        if term.op == TUPLE_ITEM:
            if term.attrs["index"] >= len(operands[0].fields):
                raise Invalid("the tuple has become shorter")
            return operands[0].item(term.attrs["index"])
        attrs = {name: self._retyped(name, each) for name, each in term.attrs.items()}
        if attrs and is_changed:
            name = draws.pick("attribute", list(attrs))
            attrs[name] = _nearby(attrs[name], draws.within(name))
        return self._vocabulary.call(term.op, operands, attrs, self._example.version)

    def _retyped(self, name: str, item: Any) -> Any:
        if name == "shape" and isinstance(item, tuple):
            return self._shape(item)
        return self._dtype(item) if isinstance(item, str) and item in FLOATS else item

    def _leaf(self, term: Term, draws: Draws, is_changed: bool) -> Term:
        shape, dtype = self._shape(term.shape), self._dtype(term.dtype)
        if is_changed and draws.sometimes("broadcast", 2):
            shape = draws.partner(shape, "shape")
        if term.op == INPUT:
            return replace(term, shape=shape, dtype=dtype)
        if is_changed:
            return constant(constants.elements(draws, shape, dtype, Want()), term.name)
        with np.errstate(all="ignore"):
            return constant(np.resize(term.value, shape).astype(dtype), term.name)

    def _shape(self, shape: Shape) -> Shape:
        others = (1, 2, 3, 4, 5, 0)
        return tuple(
            self._draws.pick(f"length {n}", [*others[: max(n - 1, 0)], *[n] * 12, *others])
            if n > 1
            else n
            for n in shape
        )

    def _dtype(self, dtype: str) -> str:
        return self._draws.pick(dtype, [*[dtype] * 20, *NUMBERS]) if dtype in FLOATS else dtype


def _nearby(item: Any, draws: Draws) -> Any:
    """A number, or an array of them, that is a little different."""
    if isinstance(item, bool):
        return not item
    if isinstance(item, int):
        return draws.pick("to", (0, 1, -1, item + 1, item - 1, -item))
    if isinstance(item, float):
        return draws.pick("to", (0.0, 1.0, 0.5, 2 * item, -item))
    if not isinstance(item, tuple) or not item:
        return item
    if draws.sometimes("reordered", 2):
        return tuple(item[at] for at in draws.permutation(len(item)))
    at = draws.pick("element", range(len(item)))
    return (*item[:at], _nearby(item[at], draws), *item[at + 1 :])
