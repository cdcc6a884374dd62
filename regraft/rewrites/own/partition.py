"""Moving matches into composite functions, for TVM's external code generators."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import networkx as nx
import tvm
from tvm import relax
from tvm.ir.transform import Pass

from regraft.describing.indexed import Indexed
from regraft.graph.build import apply, build
from regraft.graph.conditions import Inexpressible, proved
from regraft.graph.graph import Graph, bound_sources
from regraft.graph.operators import DESCRIBED
from regraft.graph.outlining import outline
from regraft.graph.value import MATCH_CAST, Value, is_computed
from regraft.graph.writing import edit_function, everywhere, schedule
from regraft.matcher import Declined, Match, Pattern, require
from regraft.matcher.engine.calls import operators_in
from regraft.matcher.pattern import require_pattern
from regraft.matcher.search import is_candidate, matches_at
from regraft.rewrites.driver import replacing
from regraft.rewrites.driver.built_in import in_plain_relax
from regraft.rewrites.own.relax_rules import edit_descriptions
from regraft.tvm_helpers.expressions import TUPLE
from regraft.tvm_helpers.modules import map_functions, module_pass

Check = Callable[[Match], object]
Entry = tuple[str, Pattern] | tuple[str, Pattern, Check | None]


@dataclass(frozen=True)
class _Composite:
    name: str
    pattern: Pattern
    check: Check | None = None

    def accepts(self, match: Match) -> bool:
        return self.check is None or bool(proved(self.check, functools.partial(self.check, match)))


def Partition(
    patterns: Mapping[str, Pattern] | Iterable[Entry],
    *,
    bind_constants: bool = True,
    annotate_codegen: bool = False,
) -> Pass:
    """Replace each match by a call of a composite function, as TVM's `FuseOpsByPattern` does.

    An entry is `("backend.name", pattern)`, or has a `check(match)` as well. Earlier entries go
    first. As in a rule, an attribute that a pattern leaves out matches only its default.

    Without `bind_constants`, constants become parameters. With `annotate_codegen`, the
    result is ready for `RunCodegen`; otherwise `MergeCompositeFunctions` makes it so.
    """
    entries = patterns.items() if isinstance(patterns, Mapping) else patterns
    composites = [_composite(entry, annotate_codegen) for entry in entries]

    def partition(mod: tvm.IRModule) -> tvm.IRModule:
        partitioner = _Partitioner(mod, composites, bind_constants, annotate_codegen)
        changed = map_functions(mod, partitioner.partitioned)
        for name, function in partitioner.functions.items():
            changed[name] = function
        return changed

    return module_pass("regraft.Partition", partition)


def _composite(entry: Any, needs_backend: bool) -> _Composite:
    if not isinstance(entry, tuple | list) or len(entry) not in (2, 3):
        raise TypeError(f"expected (name, pattern) or (name, pattern, check), not {entry}")
    composite = _Composite(*entry)
    if require_pattern(composite.pattern).is_onnx:
        raise ValueError(f"the pattern of {composite.name} is on ONNX's operators, not Relax's")
    if composite.check is not None and not callable(composite.check):
        raise TypeError(f"the check of {composite.name} is not a function of the match")
    if needs_backend and "." not in composite.name:
        raise ValueError(f"{composite.name!r} names no backend; write 'backend.{composite.name}'")
    return composite


class _Partitioner:
    def __init__(
        self, mod: tvm.IRModule, composites: list[_Composite], binds: bool, annotates: bool
    ) -> None:
        self.functions: dict[relax.GlobalVar, relax.Function] = {}
        self._composites, self._binds_constants, self._annotates = composites, binds, annotates
        self._builder, self._count = relax.BlockBuilder(mod), 0

    def partitioned(self, name: str, function: relax.Function) -> relax.Function:
        for composite in self._composites:
            edit, count = functools.partial(self._edit, composite), self._count
            if DESCRIBED.isdisjoint(operators_in(composite.pattern.node)):
                changed = edit_function(function, everywhere(edit))
            else:
                changed = edit_descriptions(name, function, edit)
            function = changed if self._count > count else function
        return function

    def _edit(self, composite: _Composite, graph: Graph) -> None:
        # Users go first, so that an optional last call is taken along with its operand.
        for value in reversed(schedule(graph)):
            if value.is_live and is_candidate(composite.pattern, value):
                self._take_first_match(graph, composite, value)

    def _take_first_match(self, graph: Graph, composite: _Composite, root: Value) -> None:
        for match in matches_at(composite.pattern, root, is_strict=True):
            if not all(each.is_live for each in match.calls):
                return  # A match that was refused late has been written out.
            try:
                _require_movable(match)
                require(composite.accepts(match), "the check refused it")
                changes = self._calls_for(composite.name, _in_plain_relax(graph, match))
            except (Declined, Inexpressible):
                continue
            replacing.apply(graph, changes, replacing.fresh_values(changes))
            self._count += 1
            return

    def _calls_for(self, name: str, match: Match) -> dict[Value, Value]:
        attrs = {"Composite": name} if self._annotates else {"Composite": name, "Primitive": True}
        function, arguments = outline(set(match.calls), match.roots, attrs, self._binds_constants)
        if self._annotates:
            function = _wrapped(function, name.partition(".")[0])
        # The builder gives equal functions one name, and any other a name that is still free.
        callee = self._builder.add_func(function, "fused_" + re.sub(r"\W", "_", name))
        call = apply(lambda *args: relax.Call(callee, args), *arguments)
        count = len(match.roots)
        results = [build.tuple_item(call, at) for at in range(count)] if count > 1 else [call]
        fits = all(map(replacing.can_stand_for, results, match.roots))
        require(fits, "its type cannot be told from its inputs")
        if self._annotates:
            function = function.with_attr("global_symbol", callee.name_hint)
        self.functions.setdefault(callee, function)
        return dict(zip(match.roots, results, strict=True))


def _in_plain_relax(graph: Graph, match: Match) -> Match:
    """Writes out the gathers and scatters of a match, and gives the match of what they become."""
    if not any(isinstance(each, Indexed) for each in match.calls):
        return match
    roots, calls = list(match.roots), list(match.calls)
    for old in [each for each in schedule(graph) if each in calls and isinstance(each, Indexed)]:
        changes: replacing.Changes = {old: (new := in_plain_relax(old))}
        fresh = replacing.fresh_values(changes)
        require(new in fresh and is_computed(new), "it computes nothing")
        replacing.apply(graph, changes, fresh)
        roots = [new if each is old else each for each in roots]
        calls = [*(x for x in calls if x is not old), *filter(is_computed, fresh)]
    return Match(tuple(roots), tuple(calls))


def _require_movable(match: Match) -> None:
    are_calls = all(root in match.calls and root.op != TUPLE for root in match.roots)
    require(are_calls, "a root is not a call that the pattern names")
    is_plain = not any(call.has_effects or call.op == MATCH_CAST for call in match.calls)
    require(is_plain, "it has side effects or defines sizes")
    require(_is_convex(match), "a value outside it both uses it and is used by it")


def _is_convex(match: Match) -> bool:
    """Whether no path leaves the match and comes back. Such a path stays within its levels."""
    inside, floor = set(match.calls), min(call.level for call in match.calls)
    paths = nx.DiGraph()
    reached = list(match.calls)
    for value in reached:
        for source in bound_sources(value):
            if source.level >= floor and not {source, value} <= inside:
                reached += [] if source in inside or source in paths else [source]
                paths.add_edge(
                    *(match.root if each in inside else each for each in (source, value))
                )
    return bool(nx.is_directed_acyclic_graph(paths))


def _wrapped(composite: relax.Function, backend: str) -> relax.Function:
    """A function for `backend` that holds `composite` and calls it, which `RunCodegen` expects."""
    params = [relax.Var(param.name, param.ty) for param in composite.params]
    builder = relax.BlockBuilder()
    builder._begin_binding_block()
    local = builder.emit(composite, "local_func")
    output = builder.emit(relax.Call(local, params), "output")
    body = builder.normalize(relax.SeqExpr([builder._end_block()], output))
    return relax.Function(params, body, composite.ret_ty).with_attr("Codegen", backend)
