"""Turns the journal of a rewrite into a report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Unpack

import tvm
from tvm import relax
from tvm.relax.analysis import bound_vars, remove_all_unused

from regraft.describing.views import is_reshape, origin, viewed
from regraft.graph.value import Value
from regraft.indexing.access import Outside, Tensor
from regraft.indexing.analysis.folds import segment_loops
from regraft.indexing.integers.algebra import Index, Shape
from regraft.indexing.operations import Operation, Scatter
from regraft.indexing.ordering import Group, Ordering
from regraft.inspection.report.facts import Bytes, IndexedOperation, NearMiss, Report
from regraft.inspection.report.notation import notation
from regraft.inspection.report.traffic import bytes_moved
from regraft.inspection.rewriting import Rewriting, rewrite
from regraft.kernels import backend_for
from regraft.kernels.targets import TargetLike, resolve_target
from regraft.matcher.search import graphs_of
from regraft.rewrites import masked_keys
from regraft.rewrites.appends import growing_inputs
from regraft.rewrites.journal import Journal, Placement, Site
from regraft.rewrites.kernel_registry import KernelRegistry
from regraft.rewrites.options import Keywords, Options, rule_list
from regraft.rewrites.own.relax_rules import why_not
from regraft.rewrites.pipeline import appends_in_place
from regraft.rewrites.plain_loops import plain_loops_in
from regraft.rewrites.rules import NEED_FINITE_VALUES, RULES, SKIP_MASKED_KEYS
from regraft.rewrites.rules.views import hoist_view
from regraft.tvm_helpers.caches import caches_of

_LONGEST_LITERAL = 6
_SKIPS = {
    Outside.SKIP: "  # an index out of range is skipped",
    Outside.PADDING: "  # a negative index is skipped",
}


def explain(mod: tvm.IRModule, target: TargetLike = "cpu", **options: Unpack[Keywords]) -> Report:
    """What `regraft.compile` does to each indexed read and write of `mod`, and what it leaves."""
    return report_of(rewrite(mod, resolve_target(target), Options(**options)))


def report_of(rewriting: Rewriting) -> Report:
    placements = rewriting.journal.placements
    operations = operations_of(rewriting)
    written_before = _written_in_place(rewriting.before)
    written_after = _written_in_place(rewriting.lowered) | {
        site.variable: site.operation for site, each in operations if each.in_place
    }
    before = bytes_moved(rewriting.before, written_before)
    after = bytes_moved(rewriting.lowered, written_after)
    copied = (name for each in placements for name in each.would_donate)
    return Report(
        operations=[each for _, each in operations],
        near_misses=list(_near_misses(rewriting)),
        rules_fired=dict(rewriting.journal.fired.most_common()),
        bytes_before=_as_bytes(before),
        bytes_after=_as_bytes(after),
        bytes_saved=_as_bytes(before - after),
        plain_loops=dict(
            Counter(plain_loops_in(rewriting.lowered) if _is_dense(rewriting) else ())
        ),
        suggested_donations=list(dict.fromkeys([*copied, *_undonated_caches(rewriting)])),
    )


def _is_dense(rewriting: Rewriting) -> bool:
    target = rewriting.target
    return bool(target and rewriting.options.dense and backend_for(target).has_dense_kernels)


def _undonated_caches(rewriting: Rewriting) -> list[str]:
    """The inputs that are still concatenated onto, and that could be appended to in place."""
    target, options = rewriting.target, rewriting.options
    if not target or not appends_in_place(target, options):
        return []
    if not (growing := growing_inputs(rewriting.before)):
        return []
    main = rewriting.lowered["main"]
    grown = {str(main.params[each.input].name) for each in caches_of(main)}
    return [name for name in growing if name not in grown]


def operations_of(
    rewriting: Rewriting, names: "Names | None" = None
) -> list[tuple[Site, IndexedOperation]]:
    """Each indexed operation, whether it was found in this run or lowered in an earlier one."""
    placements = {each.variable: each for each in rewriting.journal.placements}
    calls = list(_kernel_calls(rewriting.lowered))
    for site, is_in_place in calls:
        if is_in_place:
            placements[site.variable] = Placement(
                site.function, site.variable, 0, site.strategy or ""
            )
    sites = _with_variables_of(rewriting.journal.sites, [site for site, _ in calls])
    for site in sites:
        if site.variable in placements and (reason := _hidden_copies(site, rewriting.journal)):
            placement = placements[site.variable]
            placements[site.variable] = replace(placement, obstacle=reason, size=2 * placement.size)
    names = names or Names()
    abandoned = _reachable_functions(rewriting.before) - _reachable_functions(rewriting.lowered)
    unused = _unused_variables(rewriting.lowered)
    sites = [x for x in sites if x.function not in abandoned and x.variable not in unused]
    described = [(site, _describe(site, placements.get(site.variable), names)) for site in sites]
    return [(site, replace(each, shared_by=_sharers(site, described))) for site, each in described]


def _sharers(site: Site, described: Sequence[tuple[Site, IndexedOperation]]) -> list[str]:
    """The names of the loops over the groups that `site` makes, if it is a grouping."""

    def reads_it(tensor: Tensor) -> bool:
        value = tensor.value if isinstance(tensor, Argument) else tensor
        return (
            isinstance(value, Value) and value.var is not None and value.var.same_as(site.variable)
        )

    others = described if isinstance(site.operation, Group) else ()
    loops = ((x.operation, each) for x, each in others if segment_loops(x.operation.body))
    return [each.name for operation, each in loops if any(map(reads_it, operation.tensors))]


def _reachable_functions(mod: tvm.IRModule) -> set[str]:
    return {each.name_hint for each in relax.transform.DeadCodeElimination()(mod).get_global_vars()}


def _unused_variables(mod: tvm.IRModule) -> set[relax.Var]:
    """The variables that no result depends on, which TVM does not compute."""
    functions = (each for each in mod.functions.values() if isinstance(each, relax.Function))
    return {
        variable
        for function in functions
        for variable in set(bound_vars(function)) - set(bound_vars(remove_all_unused(function)))
    }


def _with_variables_of(sites: Sequence[Site], calls: Sequence[Site]) -> list[Site]:
    """Gives each of the journal's `sites` the variable of its call, and adds the other `calls`.

    A value that comes to be read outside its dataflow block gets a new variable of the same name.
    """
    bound, recorded = ({each.variable for each in group} for group in (calls, sites))
    others = [call for call in calls if call.variable not in recorded]

    def renewed(site: Site) -> Site:
        key = site.function, site.variable.name, site.strategy
        for at, call in enumerate(others):
            if (call.function, call.variable.name, call.strategy) == key:
                return replace(site, variable=others.pop(at).variable)
        return site

    return [site if site.variable in bound else renewed(site) for site in sites] + others


def _hidden_copies(site: Site, journal: Journal) -> str | None:
    """Why a write copies its base twice although its kernel works in place, if it does."""
    base = getattr(site.operation, "base", None)
    if not isinstance(base, Value) or viewed(base) is None or is_reshape(base):
        return None
    refused = ((each.function, each.value, each.rule) for each in journal.refusals)
    if (site.function, site.variable.name, hoist_view.name) not in refused:
        return None
    return f"it writes into a rearranged copy of `{origin(base).name}`, which is rearranged again"


class Names:
    """Gives each tensor a unique name, since Relax lets variables share one."""

    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._counts: dict[str, int] = {}

    def of_variable(self, variable: relax.Var) -> str:
        return self._unique(variable, str(variable.name))

    def of_tensor(self, tensor: Tensor) -> str:
        value = tensor.value if isinstance(tensor, Argument) else tensor
        assert isinstance(value, Value)
        if (array := value.array) is None or array.size > _LONGEST_LITERAL:
            return self._unique(value.leaf, value.name)
        return str(array.item()) if array.ndim == 0 else f"np.array({array.tolist()})"

    def _unique(self, key: object, name: str) -> str:
        if key not in self._names:
            self._counts[name] = count = self._counts.get(name, 0) + 1
            self._names[key] = name if count == 1 else f"{name}_{count}"
        return self._names[key]


@dataclass(frozen=True)
class Argument:
    """A value that is passed to a kernel, with its shape in the kernel's own symbols."""

    value: Value
    shape: Shape
    dtype: str
    name: str


def _kernel_calls(mod: tvm.IRModule) -> Iterator[tuple[Site, bool]]:
    """The calls of regraft's kernels, and whether each is in place."""
    kernels = KernelRegistry(mod)
    for function, graph in graphs_of(mod) if kernels.has_any else ():
        for call in graph.values:
            if (recipe := kernels.recipe_of(call)) and recipe.operation.is_indexed:
                pairs = zip(call.operands[1].operands, recipe.operation.tensors, strict=False)
                arguments = [Argument(v, like.shape, like.dtype, v.name) for v, like in pairs]
                operation, strategy = recipe.operation.on(arguments), kernels.strategy(recipe)
                yield Site(function, call.var, operation, (), strategy), recipe.settings.in_place


def _written_in_place(mod: tvm.IRModule) -> dict[relax.Var, Operation]:
    return {site.variable: site.operation for site, in_place in _kernel_calls(mod) if in_place}


def _describe(site: Site, placement: Placement | None, names: Names) -> IndexedOperation:
    operation, name = site.operation, names.of_variable(site.variable)
    skips = [_SKIPS[guard.outside] for guard in operation.guards if guard.outside in _SKIPS]
    return IndexedOperation(
        function=site.function,
        name=name,
        kind=_kind_of(operation),
        notation=notation(operation, name, names.of_tensor) + "".join(skips[:1]),
        rules=list(site.rules),
        kernel=placement.strategy if placement else site.strategy,
        in_place=None if placement is None else placement.obstacle is None,
        copy_reason=placement.obstacle if placement else None,
        bytes_copied=_as_bytes(placement.size) if placement and placement.obstacle else 0,
    )


def _kind_of(operation: Operation) -> Literal["read", "write", "ordering"]:
    if isinstance(operation, Ordering):
        return "ordering"
    return "write" if isinstance(operation, Scatter) else "read"


def _near_misses(rewriting: Rewriting) -> Iterator[NearMiss]:
    options, journal = rewriting.options, rewriting.journal
    for each in dict.fromkeys(journal.refusals):
        yield NearMiss(each.function, each.value, each.rule, each.reason)
    for name in () if options.assume_finite else sorted(NEED_FINITE_VALUES):
        if name not in options.skip and why_not(RULES[name], rewriting.before) is None:
            reason = "it applies, but holds only for finite numbers; allow it with --assume-finite"
            yield NearMiss(None, None, name, reason)
    if _is_dense(rewriting) and not options.assume_finite:
        yield from _masked_attention(rewriting.before)
    for rule in (own := rule_list(options.rules)):
        if not journal.fired[rule.name] and (miss := why_not(rule, rewriting.before, among=own)):
            yield NearMiss(None, None, rule.name, miss)


def _masked_attention(mod: tvm.IRModule) -> Iterator[NearMiss]:
    if any(any(masked_keys.attentions_in(graph)) for _, graph in graphs_of(mod)):
        reason = "attention could skip the keys that its mask hides; allow it with --assume-finite"
        yield NearMiss(None, None, SKIP_MASKED_KEYS, reason)


def _as_bytes(amount: Index) -> Bytes:
    return amount if isinstance(amount, int) else str(amount)
