"""Relax, with regraft's `gather` and `scatter`, as an operator set."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import tvm
from tvm import relax

from regraft.graph.graph import Graph
from regraft.graph.kernels import adding_kernels
from regraft.graph.operators import DESCRIBED
from regraft.graph.sizes import SizeContext
from regraft.matcher import Rule
from regraft.matcher.engine.calls import Call
from regraft.matcher.engine.node import Node
from regraft.matcher.search import as_module
from regraft.rewrites.driver.built_in import Absorber
from regraft.rewrites.driver.worklist import Driver, RuleSet
from regraft.rewrites.journal import recording
from regraft.rewrites.options import Options
from regraft.rewrites.rules import LIFTS, RULES, SPELLINGS
from regraft.testing.soundness.graphs.choices import Invalid
from regraft.testing.soundness.graphs.draws import Draws
from regraft.testing.soundness.graphs.site import Site
from regraft.testing.soundness.graphs.terms import Program, Term, constant
from regraft.testing.soundness.operator_set import OperatorSet, Runnable
from regraft.testing.soundness.relax import layers, programs, spellings  # noqa: F401
from regraft.testing.soundness.relax.calls import SIGNATURES
from regraft.testing.soundness.relax.running import RelaxGraph
from regraft.tvm_helpers.donation import entry_name
from regraft.tvm_helpers.expressions import LITERAL, within

T = TypeVar("T")

# What an operand is most often computed by, of the operators that can give any type.
_PRODUCERS = (
    *("permute_dims", "reshape", "broadcast_to", "flip", "astype", "zeros", "ones", "full"),
    *("add", "multiply", "negative", "abs", "where", "take", "expand_dims", "arange", "stack"),
    *("strided_slice", "concat", "scatter", "gather"),
)


class Relax(OperatorSet):
    cost_of_a_term = 250

    def version(self, pattern: Node, draws: Draws) -> int:
        return 0

    def draw(self, site: Site) -> Term:
        if site.op in DESCRIBED:
            return spellings.described(site)
        if site.op not in SIGNATURES:
            raise Invalid(f"no call of {site.op} can be generated")
        return site.call(*SIGNATURES[site.op](site))

    def call(
        self, op: str, operands: Sequence[Term], attrs: Mapping[str, Any], version: int
    ) -> Term:
        return programs.typed_call(op, operands, attrs)

    def any_call(self, draws: Draws, is_root: bool) -> Call:
        names = [*_PRODUCERS * 4, *SIGNATURES, *sorted(DESCRIBED)] if is_root else _PRODUCERS
        return spellings.any_call_of(draws.pick("operator", names))

    def user(self, term: Term, version: int) -> Term:
        return programs.typed_call(
            "logical_not" if term.dtype == "bool" else "negative", [term], {}
        )

    def computed(self, term: Term, version: int) -> Term:
        array, shape = term.value, Term(LITERAL, value=term.shape)
        if term.is_uniform:
            first = constant(np.asarray(array.flat[0]))
            return programs.typed_call("full", [shape, first], {})
        return programs.typed_call("permute_dims", [constant(array.T.copy())], {})

    def built(self, program: Program) -> tvm.IRModule:
        return programs.as_module(program)

    def source(self, program: Program) -> tuple[list[str], list[str]]:
        return programs.as_source(program)

    def read(self, graph: Any) -> Program:
        mod = as_module(graph)
        return programs.as_program(mod[entry_name(mod)])

    def runnable(self, graph: Any) -> Runnable:
        return _within_pass(graph, lambda function, read: RelaxGraph(function, read, True))

    def rewritten(self, rule: Rule, graph: Any) -> tuple[Runnable, Runnable] | None:
        def rewrite(function: relax.Function, read: Graph) -> tuple[Runnable, Runnable] | None:
            before = RelaxGraph(function, read, is_original=True)
            if lifter := _lifter(rule):
                lifter.lift(read)
                before.lifted = RelaxGraph(function, read, is_original=False)
            has_fired = Driver(read).run(_alone(rule))
            return (before, RelaxGraph(function, read, is_original=False)) if has_fired else None

        return _within_pass(graph, rewrite)


def _within_pass(graph: Any, work: Callable[[relax.Function, Graph], T]) -> T:
    """What `work` makes of the entry point, where rules can declare kernels as in `Rewrite`."""
    results = []

    def run(mod: tvm.IRModule) -> tvm.IRModule:
        function = mod[entry_name(mod)]
        results.append(
            work(function, Graph(function.body, SizeContext(x.ty for x in function.params)))
        )
        return mod

    with within(mod := as_module(graph)), recording():
        adding_kernels(run)(mod)
    return results[0]


@functools.lru_cache(maxsize=1)
def _alone(rule: Rule) -> RuleSet:
    return RuleSet([rule])


@functools.lru_cache(maxsize=1)
def _lifter(rule: Rule) -> Absorber | None:
    """The built-in rules that make gathers and scatters, without `rule` if it is one of them."""
    own = [name for name, each in RULES.items() if each.function is rule.function]
    is_later = own and RULES[own[0]] not in (*SPELLINGS.rules, *LIFTS.rules)
    is_needed = rule.needs_descriptions or is_later
    return Absorber.chosen(Options(skip=own), keeps_plain=False) if is_needed else None
