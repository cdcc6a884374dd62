"""The stages of regraft as TVM passes."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable

import tvm
import tvm_ffi
from tvm import relax
from tvm.ir.transform import Pass
from tvm.target import Target

from regraft.graph.graph import Graph
from regraft.graph.kernels import adding_kernels
from regraft.graph.writing import edit_function
from regraft.indexing.reference import Bounds
from regraft.kernels.recipe import without_unused_kernels
from regraft.kernels.targets import TargetLike, resolve_target
from regraft.matcher import Rule
from regraft.rewrites.driver.built_in import Absorber, descriptions_in, finish, in_plain_relax
from regraft.rewrites.driver.gradients import Gradients
from regraft.rewrites.driver.worklist import rewrite_function
from regraft.rewrites.embedded import embedded_in
from regraft.rewrites.in_place.planner import Context, plan
from regraft.rewrites.in_place.results import separate_results
from regraft.rewrites.journal import recording
from regraft.rewrites.kernel_registry import KernelRegistry
from regraft.rewrites.lowering import Lowering
from regraft.rewrites.options import Options, rule_list
from regraft.rewrites.own.relax_rules import Rewriter
from regraft.rewrites.tvm_repairs.empty_slices import with_empty_slices_repaired
from regraft.rewrites.tvm_repairs.operators import with_arithmetic_repaired
from regraft.rewrites.tvm_repairs.size_aliases import without_size_aliases
from regraft.tvm_helpers import donation
from regraft.tvm_helpers.modules import map_functions, module_pass

# Emitting plain Relax can put views side by side that only the next round merges.
_MOST_ROUNDS = 4


def Rewrite(
    rules: Rule | Iterable[Rule],
    name: str = "regraft.Rewrite",
    *,
    fired: Counter[str] | None = None,
) -> Pass:
    """Apply your own rules until none applies. Where matches overlap, the earlier rule wins.

    Each rewrite is counted in `fired`, under the name of its rule.
    """
    return module_pass(name, adding_kernels(Rewriter(rule_list(rules), fired)))


def Simplify(*, assume_finite: bool = False, skip: Collection[str] = ()) -> Pass:
    """Write each indexed read and write once, in plain Relax that stock TVM computes correctly.

    `assume_finite` allows rules that hold only without infinities and NaN. `skip` names rules
    to leave out.
    """
    absorber = Absorber.chosen(Options(assume_finite=assume_finite, skip=skip), keeps_plain=True)

    def simplify_graph(name: str, graph: Graph) -> None:
        gradients = Gradients(graph)
        absorber.absorb(name, graph, gradients.check)
        for value in descriptions_in(graph):
            finish(name, graph, value, gradients.kept(value, in_plain_relax(value)), None)

    def once(name: str, function: relax.Function) -> relax.Function:
        direct = without_size_aliases(function)
        simpler = rewrite_function(direct, functools.partial(simplify_graph, name))
        return with_arithmetic_repaired(function if simpler.same_as(direct) else simpler)

    def simplify(name: str, function: relax.Function) -> relax.Function:
        function = with_empty_slices_repaired(function)
        simpler = once(name, function)
        for _ in range(_MOST_ROUNDS):
            if tvm_ffi.structural_equal(simpler, function):
                break
            with recording():  # Later rounds only tidy up, so they stay out of the report.
                function, simpler = simpler, once(name, simpler)
        return function

    return module_pass("regraft.Simplify", lambda mod: map_functions(mod, simplify))


def Lower(
    target: TargetLike = None,
    *,
    bounds: Bounds | None = None,
    distinct: bool = False,
    deterministic: bool = False,
    assume_finite: bool = False,
    skip: Collection[str] = (),
    dense: bool = False,
) -> Pass:
    """Turn each indexed read and write, and what fuses with it, into one kernel for `target`.

    With `dense`, on a CPU, so are elementwise operators, reductions, products and convolutions.
    `bounds` is what an index out of range does: "error", the default, or "drop".
    `distinct` promises that no assignment names an element twice. `deterministic` makes
    reductions on a GPU repeat bit for bit. The rest is as for `Simplify`.
    """
    options = Options((), bounds, distinct, deterministic, assume_finite, skip, dense=dense)
    return lowering_pass(None if target is None else resolve_target(target), options)


def lowering_pass(target: Target | None, options: Options) -> Pass:
    absorber = Absorber.chosen(options, keeps_plain=False)

    def lower(mod: tvm.IRModule) -> tvm.IRModule:
        kernels, embedded = KernelRegistry(mod), embedded_in(mod)
        lowering = Lowering(absorber, kernels, resolve_target(target), options, embedded)
        lowered = kernels.added_to(map_functions(mod, lowering.lower))
        return without_unused_kernels(lowered, embedded) if embedded else lowered

    return module_pass("regraft.Lower", adding_kernels(lower))


def UseInPlace(donate: donation.Donation = ()) -> Pass:
    """Let the kernels that `Lower` made write into their bases, where nothing can tell.

    `donate` lists parameters, by name or position, that the function may overwrite. Each result
    gets memory of its own, so that it can be donated to the next call.
    """
    wanted = donation.as_list(donate)

    def use_in_place(mod: tvm.IRModule) -> tvm.IRModule:
        kernels, entries = KernelRegistry(mod), donation.entry_points(mod)
        requested = donation.requested(entries, wanted)

        def plan_function(name: str, function: relax.Function) -> relax.Function:
            asked = requested.get(name, set())
            donated = asked | donation.declared(function) if name in entries else set()
            context = Context(name, kernels, frozenset(donated), _weights(function))
            overwritten: set[relax.Var] = set()
            if kernels.has_any:
                function = edit_function(function, lambda g: overwritten.update(plan(g, context)))
            used = set(overwritten)

            def separate(graph: Graph) -> None:
                state = donation.updates(function).values()
                used.update(separate_results(graph, mod, donated | overwritten, state))

            if name in entries:
                function = donation.declaring(edit_function(function, separate), overwritten)
            donation.warn_of_unused(name, asked - used)
            return function

        return without_unused_kernels(kernels.added_to(map_functions(mod, plan_function)))

    return module_pass("regraft.UseInPlace", use_in_place)


def _weights(function: relax.Function) -> frozenset[relax.Var]:
    """TVM takes the parameters after the first `num_input` for weights."""
    count = (function.attrs or {}).get("num_input", None)
    return frozenset(() if count is None else function.params[int(count) :])
