"""The pattern for a call or a tuple, with its operands and attributes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from regraft.graph.operators import Operator, unknown_name
from regraft.graph.sizes import SizeContext
from regraft.graph.value import ABSENT, Value
from regraft.matcher.engine.association import ASSOCIATIVE, REGROUPS, match_terms
from regraft.matcher.engine.attributes import (
    AttributePattern,
    Equal,
    Reading,
    as_attribute_pattern,
    match_reading,
    names_in,
    pattern_for,
    read_attribute,
)
from regraft.matcher.engine.node import Node, walk
from regraft.matcher.engine.omissions import Omissible
from regraft.matcher.engine.sequences import Rest, match_in_any_order, match_in_order, may_fit
from regraft.matcher.engine.state import State, States
from regraft.tvm_helpers.expressions import CONSTANT, LITERAL, TUPLE_ITEM

_EVERY_ATTRIBUTE = "*"
_FEW_OPERANDS = 8
_LEFT_OUT = Value(ABSENT, (), None, None, SizeContext())
_INFIX_IN_ONNX = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "matmul": "MatMul",
    "negative": "Neg",
}


@dataclass(frozen=True, eq=False)
class Call(Node):
    operator: Operator
    operands: tuple[Node | Rest, ...] | None = None
    attrs: tuple[tuple[str, AttributePattern], ...] = ()
    ignored: frozenset[str] = frozenset()
    is_infix: bool = False
    """Whether it was written as `a + b` is, which stands for the operator of either set."""

    @cached_property
    def as_onnx(self) -> Call:
        """This call as it applies to an ONNX graph."""
        if not self.is_infix or self.operator.name not in _INFIX_IN_ONNX:
            return self
        from regraft.graph.onnx.schemas import find_onnx_operator  # onnx is slow to import.

        operator = find_onnx_operator(_INFIX_IN_ONNX[self.operator.name])
        return replace(self, operator=operator, is_infix=False)

    def _match(self, value: Value, state: State) -> States:
        if value.op != self.operator.name:
            if value.is_onnx and self.as_onnx is not self:
                yield from self.as_onnx._match(value, state)
            else:
                state.miss(value, "operator", value.op, self.operator.name)
            return
        state = state.entering(value)
        attrs = self._strict_attrs if state.is_strict else self.attrs
        if state.is_strict and value.is_onnx and _EVERY_ATTRIBUTE not in self.ignored:
            unusual = value.unusual_attrs
            if strays := [name for name in unusual if name not in self._expected]:
                state.miss(value, f"has {min(strays)}, which the rule neither captures nor ignores")
                return
            defaults = attrs[len(self.attrs) :] if unusual else ()
            attrs = self.attrs + tuple([each for each in defaults if each[0] in unusual])
        ways = [state] if self.operands is None else self._match_operands(value, state)
        if attrs:
            for after in ways:
                yield from _match_attributes(attrs, value, after)
        else:
            yield from ways

    def may_match(self, value: Value) -> bool:
        if value.op != self.operator.name:
            return value.is_onnx and self.as_onnx is not self and self.as_onnx.may_match(value)
        if self._single_operand is None:
            return all(self._has_operand(value, *each) for each in self._inner_operators)
        pattern, count = self._single_operand
        return any(map(pattern.may_match, value.operands[:count]))

    @cached_property
    def _inner_operators(self) -> list[tuple[int, frozenset[str]]]:
        """The operands that have to be calls or constants: their places and their operators."""
        own = self.root_operators() & ASSOCIATIVE
        may_regroup = any(own & (each.root_operators() or set()) for each in self.children())
        operands = () if self._has_rest or may_regroup else self.operands or ()
        roots = enumerate(each.root_operators() for each in operands if isinstance(each, Node))
        return [(at, x | {LITERAL} if CONSTANT in x else x) for at, x in roots if x]

    def _has_operand(self, value: Value, at: int, operators: frozenset[str]) -> bool:
        operands = value.operands if self.operator.is_commutative else value.operands[at : at + 1]
        return not operators.isdisjoint([each.op for each in operands])

    @property
    def is_may_match_exact(self) -> bool:
        is_bare = self.operands is None and not self.attrs and not self.unmentioned
        return is_bare and not self.operator.is_onnx

    @cached_property
    def _expected(self) -> set[str]:
        """The attributes that a node may state. No schema has any other, or a default for it."""
        return {*self.operator.attributes, *self.ignored, *(name for name, _ in self.attrs)}

    @cached_property
    def _single_operand(self) -> tuple[Node, int | None] | None:
        """For `(..., x, ...)` and `(x, ...)`: x, and how many of the operands it may match."""
        match self.operands:
            case (Rest(None, None), Node() as x, Rest(None, None)):
                return x, None
            case (Node() as x, Rest(None, None)) if not self.operator.is_commutative:
                return x, 1
        return None

    def _match_operands(self, value: Value, state: State) -> States:
        patterns = self.operands or ()
        if REGROUPS in state.bound and len(terms := self._terms(value)) > 2:
            yield from match_terms(terms, value, state)
            return
        operands = value.operands[: self._operand_limit]
        if value.is_onnx and len(operands) < self._padded_count:
            operands += [_LEFT_OUT] * (self._padded_count - len(operands))
        if len(operands) != len(patterns) and not may_fit(patterns, len(operands)):
            state.miss(value, "operand count", len(operands), self._operand_count)
            return
        if self.operator.is_commutative and len(operands) > 2:
            yield from match_in_any_order(patterns, operands, state, _match_operand)
            return
        is_symmetric = self.operator.is_commutative and operands[0] is not operands[-1]
        for order in (operands, operands[::-1]) if is_symmetric else (operands,):
            if self._has_rest or not 0 < len(order) <= _FEW_OPERANDS:
                yield from match_in_order(patterns, order, state, _match_operand)
            else:
                yield from _match_few(patterns, order, 0, state)

    def _terms(self, root: Value) -> list[Node]:
        """The terms of a sum or a product, with those nested directly in it flattened."""
        call = self.as_onnx if root.is_onnx else self
        is_binary = len(self.operands or ()) == 2 and not self._has_rest
        if call.operator.name != root.op or root.op not in ASSOCIATIVE or not is_binary:
            return []
        terms: list[Node] = []
        for operand in self.children():
            terms += (isinstance(operand, Call) and operand._terms(root)) or [operand]
        return terms

    @cached_property
    def _padded_count(self) -> int:
        """How many operands the pattern speaks of, if the last of them may be left out."""
        fixed = [each for each in self.operands or () if not isinstance(each, Rest)]
        return len(fixed) if fixed and isinstance(fixed[-1], Omissible) else 0

    @cached_property
    def _has_rest(self) -> bool:
        return any(isinstance(operand, Rest) for operand in self.operands or ())

    @property
    def _operand_count(self) -> str:
        fixed = sum(not isinstance(operand, Rest) for operand in self.operands or ())
        return f"at least {fixed}" if self._has_rest else str(fixed)

    @cached_property
    def _operand_limit(self) -> int | None:
        """How many operands to match, if the pattern leaves the later ones to be attributes."""
        count, given = self.operator.tensor_count, len(self.operands or ())
        return given if count is not None and given >= count and not self._has_rest else None

    @cached_property
    def unmentioned(self) -> list[str]:
        """The attributes that change the meaning, and that the pattern says nothing of."""
        mentioned = {name for name, _ in self.attrs} | self.ignored
        names, count = self.operator.parameters, self.operator.tensor_count or 0
        if self.operands is not None:
            mentioned |= set(
                names if self._has_rest else names[: max(len(self.operands) - count, 0)]
            )
        if any(name == "auto_pad" and _fixes_pads(wanted) for name, wanted in self.attrs):
            mentioned.add("pads")
        return [name for name in self.operator.significant if name not in mentioned]

    @cached_property
    def _strict_attrs(self) -> tuple[tuple[str, AttributePattern], ...]:
        defaults = self.operator.defaults
        names = (name for name in self.unmentioned if name in defaults)
        return self.attrs + tuple((x, _Default(as_attribute_pattern(defaults[x]))) for x in names)

    def children(self) -> Sequence[Node]:
        inner = [each.each if isinstance(each, Rest) else each for each in self.operands or ()]
        return [pattern for pattern in inner if pattern is not None]

    def root_operators(self) -> frozenset[str]:
        other = _INFIX_IN_ONNX.get(self.operator.name) if self.is_infix else None
        return frozenset([self.operator.name, other or self.operator.name])

    def names(self) -> set[str]:
        return names_in([*(self.operands or ()), *(wanted for _, wanted in self.attrs)])

    def depth(self) -> int:
        return super().depth() + 1

    def always_binds(self) -> set[Hashable]:
        certain = [each for each in self.operands or () if isinstance(each, Node)]
        return {self}.union(*(each.always_binds() for each in certain))

    def has_attr(self, attrs: Mapping[str, Any]) -> Node:
        return self._varied(self.with_attrs(attrs))

    def ignoring(self, *attrs: str) -> Node:
        names = map(self._known, attrs) if attrs else [*self.operator.attributes, _EVERY_ATTRIBUTE]
        return self._varied(replace(self, ignored=self.ignored.union(names)))

    def with_attrs(self, attrs: Mapping[str, Any]) -> Call:
        added = ((self._known(name), pattern_for(name, spec)) for name, spec in attrs.items())
        return replace(self, attrs=(*self.attrs, *added))

    def _known(self, name: str) -> str:
        known = self.operator.attributes
        if name not in known and not self.operator.is_open:
            problem = unknown_name(f"attribute of {self.operator.name}", name, known)
            raise ValueError(f"{problem} (it has {', '.join(known) or 'none'})")
        return name

    def __str__(self) -> str:
        parts = [*map(str, self.operands or ()), *(f"{name}={spec}" for name, spec in self.attrs)]
        return f"{self.operator.name}({', '.join(parts)})"


def _match_operand(pattern: Node, value: Value, state: State) -> States:
    if value.op == ABSENT and not isinstance(pattern, Omissible):
        state.miss(value, "", "left out", pattern)
        return iter([])
    return pattern.ways(value, state)


def _fixes_pads(auto_pad: AttributePattern) -> bool:
    return isinstance(auto_pad, Equal) and auto_pad.wanted != "NOTSET"


def _match_few(patterns: Sequence[Any], operands: Sequence[Value], at: int, state: State) -> States:
    """`match_in_order` for nearly all calls, without the cost of its search."""
    ways = _match_operand(patterns[at], operands[at], state)
    if at + 1 == len(operands):
        return ways
    return (last for after in ways for last in _match_few(patterns, operands, at + 1, after))


def _match_attributes(
    attrs: Sequence[tuple[str, AttributePattern]], value: Value, state: State
) -> States:
    (name, wanted), *others = attrs
    ways = match_reading(wanted, name, read_attribute(name, value), value, state)
    if not others:
        return ways
    return (last for after in ways for last in _match_attributes(others, value, after))


@dataclass(frozen=True)
class _Default(AttributePattern):
    default: AttributePattern

    def match_attribute(self, reading: Reading, state: State) -> States:
        return self.default.match_attribute(reading, state)

    def __str__(self) -> str:
        return f"the default, {self.default}, as the rule neither captures nor ignores it"


def operators_in(node: Node) -> frozenset[str]:
    """The operators of all the calls that a match can look into."""
    calls = (each for each in walk(node) if isinstance(each, Call))
    return frozenset().union(*(each.root_operators() for each in calls))


def other_spellings(node: Node, is_onnx: bool) -> set[str]:
    """The names that the pattern's `a + b` and the like have in the other operator set."""
    names = {each.operator.name for each in walk(node) if isinstance(each, Call) and each.is_infix}
    return names if is_onnx else {_INFIX_IN_ONNX[name] for name in names & _INFIX_IN_ONNX.keys()}


def operator_sets(node: Node) -> set[str]:
    """The sets whose operators the pattern names: "Relax", "ONNX", both or neither."""
    named = (each for each in walk(node) if isinstance(each, Call) and not each.is_infix)
    operators = (each.operator for each in named if each.operator.name != TUPLE_ITEM)
    return {"ONNX" if each.is_onnx else "Relax" for each in operators}
