"""Finding matches in a graph, a function or a module."""

import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import tvm
from tvm import relax

from regraft.graph.graph import Graph, ValueGraph
from regraft.graph.operators import DESCRIBED
from regraft.graph.value import Value, is_computed
from regraft.graph.writing import edit_function, everywhere
from regraft.matcher.engine.calls import operator_sets
from regraft.matcher.engine.sizes import check_postponed
from regraft.matcher.engine.state import POSTPONED, Recorder, State
from regraft.matcher.engine.structure import ROOTS
from regraft.matcher.match import Match
from regraft.matcher.pattern import Pattern, require_pattern
from regraft.tvm_helpers.expressions import within
from regraft.tvm_helpers.modules import collector_paused

if TYPE_CHECKING:
    import onnx

Program: TypeAlias = "tvm.IRModule | relax.Function | onnx.ModelProto"
Graphs: TypeAlias = Sequence[tuple[str, ValueGraph]]


def matches_at(
    pattern: Pattern,
    value: Value,
    is_strict: bool = False,
    recorder: Recorder | None = None,
    function: str = "",
) -> Iterator[Match]:
    """Every way in which `pattern` matches with `value` as its (first) root."""
    for state in pattern.node.ways(value, State({}, (), 0, is_strict, recorder)):
        if POSTPONED in state.bound:
            if (final := check_postponed(state, value)) is None:
                continue
            state = final
        roots = state.bound.get((ROOTS, value), (value,))
        yield Match(roots, tuple(dict.fromkeys(state.calls)), function, state.bound)


def is_candidate(pattern: Pattern, value: Value) -> bool:
    """Whether `pattern` is tried with `value` as its root."""
    operators = pattern.node.root_operators()
    return is_computed(value) if operators is None else value.op in operators


def candidates(pattern: Pattern, graph: ValueGraph) -> list[Value]:
    return [value for value in graph.values if is_candidate(pattern, value)]


def as_module(program: Program) -> tvm.IRModule:
    if isinstance(program, relax.Function):
        return tvm.IRModule({"main": program.with_attr("global_symbol", "main")})
    if not isinstance(program, tvm.IRModule):
        raise TypeError(f"expected an IRModule or a Relax function, not {type(program).__name__}")
    return program


def is_onnx_model(program: object) -> bool:
    """Whether `program` is a ModelProto. It avoids importing onnx, which is slow."""
    return isinstance(program, getattr(sys.modules.get("onnx"), "ModelProto", ()))


def graphs_to_search(pattern: Pattern, program: Program, read_weight: Any = None) -> Graphs:
    """The graphs of a module or of an ONNX model, whichever `pattern` is for."""
    wanted = operator_sets(pattern.node)
    if not is_onnx_model(program):
        if "ONNX" in wanted:
            raise TypeError("a pattern on op.onnx needs an onnx.ModelProto, not its import")
        return graphs_of(program)
    if "Relax" in wanted:
        raise TypeError("a pattern on Relax needs a module: use op.onnx, or regraft.from_onnx")
    from regraft.graph.onnx.model import graphs_of_model

    with collector_paused():
        outermost = graphs_of_model(program, read_weight)
    return [(name, graph) for name, each in outermost for graph in each.with_inner()]


def graphs_of(program: Program) -> list[tuple[str, Graph]]:
    """The graph of every function body and branch, with its function's name."""
    program = as_module(program)
    found: list[tuple[str, Graph]] = []
    for name, function in program.functions_items():
        if isinstance(function, relax.Function):
            graphs: list[Graph] = []
            with within(program), collector_paused():
                edit_function(function, everywhere(graphs.append))
            found += [(str(name.name_hint), graph) for graph in graphs]
    return found


def find(pattern: Pattern, program: Program) -> list[Match]:
    """The matches of `pattern` in a module or function: one for each root, or set of roots."""
    require_plain_relax(require_pattern(pattern), "regraft.find")
    return find_in(pattern, graphs_to_search(pattern, program))


def require_plain_relax(pattern: Pattern, instead: str) -> None:
    roots = pattern.root_operators()
    if roots and roots <= DESCRIBED:
        raise ValueError(f"a module as it stands has no {min(roots)}; {instead} makes them first")


@collector_paused()
def find_in(pattern: Pattern, graphs: Graphs) -> list[Match]:
    found: dict[frozenset[Value], Match] = {}
    for function, graph in graphs:
        for value in candidates(pattern, graph):
            for match in matches_at(pattern, value, function=function):
                found.setdefault(frozenset(match.roots), match)
                if len(match.roots) == 1:
                    break
    return list(found.values())
