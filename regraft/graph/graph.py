"""The values of one function body or branch, and the one way to change them: `replace`."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import TypeVar

import tvm_ffi
from tvm import relax

from regraft.graph.sizes import SizeContext
from regraft.graph.value import FENCE, INPUT, MATCH_CAST, RETURN, Value
from regraft.tvm_helpers.expressions import (
    ALIAS,
    CALL,
    CONSTANT,
    LITERAL,
    NESTED,
    has_effects,
    identity,
    listed,
    take_apart,
)

AnyValue = TypeVar("AnyValue", bound=Value)


class ValueGraph(ABC):
    """Values with their users, as the driver sees a Relax body or an ONNX graph."""

    result: Value

    def __init__(self) -> None:
        self.is_changed = False
        self._values: dict[Value, None] = {}

    @property
    def values(self) -> list[Value]:
        """The live values. Until the graph is changed, operands come before their users."""
        return list(self._values)

    @property
    def has_effects(self) -> bool:
        """Whether anything here, or anything that gets the result, may overwrite a tensor."""
        return False

    def objection(self, old: Value, new: Value) -> str | None:
        """Why this graph cannot have `new` in the place of `old`, although the types fit."""
        return None

    def _add(self, value: AnyValue) -> AnyValue:
        value.is_live = True
        for place, source in enumerate(value.inputs):
            source.readers.setdefault(value, []).append(place)
            if source.level > value.level:
                value.level = source.level
        for source in value.needs:
            source.readers.setdefault(value, [])
            value.level = max(value.level, source.level)
        if value.feeds_write and value.inputs:
            _mark_as_feeding_write(value.inputs[0])
        self._values[value] = None
        return value

    def attach(self, value: Value, beside: Value) -> None:
        """Make `value`, and whatever new it is built from, part of the graph."""
        if value.is_live:
            return
        is_alone = all(each.is_live for each in value.inputs) and not value.needs
        for each in [value] if is_alone else list(unattached(value)):
            each.level = beside.level if each.inputs else 0
            self._join(each, beside)

    def replace(self, old: Value, new: Value, spare: Container[Value] = ()) -> list[Value]:
        """Make the readers of `old`, except `spare`, read the attached value `new`.

        Returns the values that are still live but have lost a reader.
        """
        self.is_changed = True
        moved = [reader for reader in old.readers if reader not in spare]
        for reader in moved:
            places = old.readers.pop(reader)
            for place in places:
                reader.inputs[place] = new
            if reader.needs:
                reader.needs = [new if each is old else each for each in reader.needs]
            new.readers.setdefault(reader, []).extend(places)
        _raise_readers(new, moved)
        if old.feeds_write:
            _mark_as_feeding_write(new)
        if old.var is not None and new.var is not None and new.op not in (INPUT, FENCE):
            self._take_place(old, new)
        new.is_kept |= old.is_kept
        old.is_kept = False
        return self.collect(old)

    @abstractmethod
    def _take_place(self, old: Value, new: Value) -> None:
        """Lets `new`, if it is new, inherit the place and the name of `old`."""

    @abstractmethod
    def _join(self, value: Value, beside: Value) -> None:
        """Adds a value that is new, or that comes back, where `beside` is."""

    def collect(self, value: Value) -> list[Value]:
        """Drop `value` if nothing reads it, and so on upstream."""
        relieved, pending = [], [value]
        while pending:
            value = pending.pop()
            if value.readers or value.is_kept or value.op == INPUT:
                relieved.append(value)
            elif value.is_live:
                value.is_live = False
                del self._values[value]
                for source in dict.fromkeys([*value.inputs, *value.needs]):
                    del source.readers[value]
                    pending.append(source)
        return [value for value in relieved if value.is_live]

    def dissolve(self) -> None:
        """Breaks its reference cycles, so that no garbage collection has to free it."""
        for value in self._values:
            value.readers.clear()
        self._values.clear()

    def order_before(self, first: Value, then: Value) -> None:
        then.needs = [*then.needs, first]
        first.readers.setdefault(then, [])
        _raise_readers(first, [then])


class Graph(ValueGraph):
    """A `SeqExpr`, read across all its blocks.

    After a call with side effects, earlier values are reached only through a `FENCE`, which no
    pattern sees through. So no rewrite can move a computation across such a call.
    """

    def __init__(self, body: relax.SeqExpr, outer: SizeContext) -> None:
        super().__init__()
        self.body = body
        self.blocks = list(body.blocks)
        bindings = [
            (at, each) for at, block in enumerate(self.blocks) for each in listed(block.bindings)
        ]
        casts = [binding.ty for _, binding in bindings if isinstance(binding, relax.MatchCast)]
        self.scope = outer.extended(casts)
        self._outer_sizes = outer.sizes
        self._named: dict[int, Value] = {}
        self._fenced: dict[Value, Value] = {}
        self._definers: dict[relax.Var, Value] = {}
        self._epoch = 0
        self._block: int | None = None
        for slot, (block, binding) in enumerate(bindings):
            self._block = block
            self._read_binding(binding, slot)
        self.result = self._add(Value(RETURN, [self._read_leaf(body.body)], None, None, self.scope))
        for value in self._values:
            value.is_kept = value.has_effects or not value.readers

    @property
    def has_effects(self) -> bool:
        return self._epoch > 0 or self.result.has_effects

    def _read_binding(self, binding: relax.Binding, slot: int) -> None:
        expr, var = binding.value, binding.var
        op, args = take_apart(expr)
        if isinstance(binding, relax.MatchCast):
            op, args = MATCH_CAST, [expr]
        elif op == CONSTANT:
            op, args = ALIAS, [expr]
        value = Value(op, [self._read_leaf(arg) for arg in args], expr, var, self.scope)
        value.binding, value.slot, value.level = binding, slot, slot + 1
        value.has_effects = has_effects(op, expr) and not _calls_harmless_closure(value)
        for each in value.inputs:
            value.has_effects |= each.var is None and each.has_effects
        self._named[identity(var)] = self._add(value)
        for defined in _defined_by(binding, value.ty):
            if defined not in self._outer_sizes:
                self._definers.setdefault(defined, value)
        if value.has_effects:
            self._epoch += 1
            self._fenced.clear()

    def _read_leaf(self, expr: relax.Expr) -> Value:
        value = self._named.get(key := identity(expr))
        if value is None and isinstance(expr, relax.Var):
            value = self._named[key] = self._add(Value(INPUT, [], None, expr, self.scope))
            value.epoch = 0
        elif value is None:
            op, args = take_apart(expr)
            value = self._add(Value(op, list(map(self._read_leaf, args)), expr, None, self.scope))
            value.has_effects = has_effects(op, expr)
            if op == CONSTANT:
                self._named[key] = value
        if value.epoch == self._epoch or value.resolved.op in (CONSTANT, LITERAL):
            return value
        if value not in self._fenced:
            self._fenced[value] = self._add(Value(FENCE, [value], None, value.var, self.scope))
        return self._fenced[value]

    def _add(self, value: AnyValue) -> AnyValue:
        value.epoch, value.block = self._epoch, self._block
        if self._definers:
            definers = (self._definers.get(var) for var in _variables_in(value))
            value.needs = [each for each in dict.fromkeys(definers) if each and each.is_live]
        return super()._add(value)

    def _join(self, value: Value, beside: Value) -> None:
        if value.slot is not None:  # It was replaced, and may have handed on its variable.
            value.var = _variable_like(value, value.ty)
        self._add(value)
        value.block, value.epoch = beside.block, beside.epoch

    def _take_place(self, old: Value, new: Value) -> None:
        """A new value inherits the old one's place and variable, so its users need no change."""
        if new.slot is not None:
            return
        new.slot, new.block, new.has_effects = old.slot, old.block, old.has_effects
        if old.readers:
            return
        is_same = tvm_ffi.structural_equal(old.ty, new.ty)
        new.var = old.var if is_same else _variable_like(old, new.ty)


def _variable_like(value: Value, ty: relax.Type) -> relax.Var:
    kind = relax.DataflowVar if isinstance(value.var, relax.DataflowVar) else relax.Var
    return kind(value.name, ty)


def _mark_as_feeding_write(value: Value) -> None:
    while not value.feeds_write:
        value.feeds_write = True
        value = value.inputs[0] if value.inputs else value


def _raise_readers(value: Value, readers: Iterable[Value]) -> None:
    """Restore the order of levels, now that `readers` depend on `value`."""
    pending = list(readers)
    while pending:
        reader = pending.pop()
        if reader.level < value.level:
            reader.level = value.level
            pending += reader.readers


def bound_sources(value: Value) -> Iterator[Value]:
    """What `value` depends on, seen through tuples that have no binding of their own."""
    for source in (*value.inputs, *value.needs):
        yield from bound_sources(source) if source.var is None else (source,)


def unattached(value: Value) -> Iterator[Value]:
    """The values behind `value`, itself included, that are in no graph yet; operands first."""
    return in_order([value], skip=lambda each: each.is_live)


def in_order(roots: Sequence[Value], skip: Callable[[Value], bool]) -> Iterator[Value]:
    """`roots` in turn, each after everything that it depends on, without recursion."""
    done: set[Value] = set()
    for root in roots:
        if root in done or skip(root):
            continue
        done.add(root)
        if not root.needs and done.issuperset(root.inputs):  # Only saves time.
            yield root
            continue
        stack = [(root, itertools.chain(root.needs, root.inputs))]
        while stack:
            for source in stack[-1][1]:
                if source not in done and not skip(source):
                    done.add(source)
                    if not source.inputs and not source.needs:  # Only saves time.
                        yield source
                        continue
                    stack.append((source, itertools.chain(source.needs, source.inputs)))
                    break
            else:
                yield stack.pop()[0]


def _calls_harmless_closure(value: Value) -> bool:
    if value.op != CALL:
        return False
    callee = value.inputs[0]
    while callee.op in (ALIAS, FENCE):
        callee = callee.inputs[0]
    return isinstance(callee.expr, relax.Function) and not callee.has_effects


def _defined_by(binding: relax.Binding, ty: relax.Type) -> list[relax.Var]:
    """The variables, bound here, that can appear inside later types and literals."""
    own = [] if isinstance(ty, (relax.TensorType, relax.TupleType)) else [binding.var]
    if isinstance(binding, relax.MatchCast):
        return [*own, *relax.analysis.definable_tir_vars_in_type(binding.ty)]
    return own


def _variables_in(value: Value) -> list[relax.Var]:
    """The variables in a value's type, and those that it uses without having them as operands."""
    if value.op in (RETURN, FENCE, INPUT):
        return []
    exprs = [value.expr] if value.op in (LITERAL, NESTED) else value.hidden
    found = [var for expr in exprs for var in relax.analysis.free_vars(expr)]
    shape = value.ty.shape if isinstance(value.ty, relax.TensorType) else None
    named_shape = [shape] if isinstance(shape, relax.Var) else []
    return [*found, *named_shape, *relax.analysis.tir_vars_in_type(value.ty)]
