"""Finding matches in a graph, a function or a module."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import tvm
from tvm import relax

from regraft.graph.graph import Graph
from regraft.graph.value import ALIAS, FENCE, INPUT, Value
from regraft.graph.writing import edit_function, everywhere
from regraft.matcher.calls import Call
from regraft.matcher.pattern import Pattern
from regraft.matcher.state import Recorder, State
from regraft.matcher.structure import Together

Program: TypeAlias = tvm.IRModule | relax.Function


@dataclass(frozen=True)
class Match:
    """`match["name"]` is a capture, and `match[pattern]` the value that a sub-pattern matched."""

    roots: tuple[Value, ...]
    calls: tuple[Value, ...]
    """The calls that the pattern looked into, each once."""
    function: str = ""
    _bound: Mapping[Any, Any] = field(default_factory=dict, repr=False)

    @property
    def root(self) -> Value:
        return self.roots[0]

    @property
    def captures(self) -> dict[str, Any]:
        return {key: item for key, item in self._bound.items() if isinstance(key, str)}

    def __getitem__(self, key: str | Pattern) -> Any:
        if key not in self._bound and isinstance(key, Call):
            return self._bound[(key.origin or key,)]
        return self._bound[key]


def matches_at(
    pattern: Pattern,
    value: Value,
    is_strict: bool = False,
    recorder: Recorder | None = None,
    function: str = "",
) -> Iterator[Match]:
    """Every way in which `pattern` matches with `value` as its (first) root."""
    roots = pattern.roots if isinstance(pattern, Together) else (pattern,)
    for state in pattern.match(value, State({}, is_strict=is_strict, recorder=recorder)):
        found = tuple(state.bound[root] for root in roots)
        yield Match(found, tuple(dict.fromkeys(state.calls)), function, state.bound)


def is_computed(value: Value) -> bool:
    """Whether a pattern that names no operator is tried at `value`."""
    return value.var is not None and value.op not in (ALIAS, FENCE, INPUT)


def candidates(pattern: Pattern, graph: Graph) -> list[Value]:
    operators = pattern.root_operators()
    if operators is None:
        return list(filter(is_computed, graph.values))
    return [value for value in graph.values if value.op in operators]


def graphs_of(program: Program) -> list[tuple[str, Graph]]:
    """The graph of every function body and branch, with its function's name."""
    if isinstance(program, relax.Function):
        program = tvm.IRModule.from_expr(program)
    if not isinstance(program, tvm.IRModule):
        raise TypeError(f"expected an IRModule or a Relax function, not {type(program).__name__}")
    found: list[tuple[str, Graph]] = []
    for name, function in program.functions_items():
        if isinstance(function, relax.Function):
            graphs: list[Graph] = []
            edit_function(function, everywhere(graphs.append))
            found += [(str(name.name_hint), graph) for graph in graphs]
    return found


def find(pattern: Pattern, program: Program) -> list[Match]:
    """The matches of `pattern` in a module or function: one for each root, or set of roots."""
    found: dict[frozenset[Value], Match] = {}
    for function, graph in graphs_of(program):
        for value in candidates(pattern, graph):
            for match in matches_at(pattern, value, function=function):
                found.setdefault(frozenset(match.roots), match)
                if len(match.roots) == 1:
                    break
    return list(found.values())
