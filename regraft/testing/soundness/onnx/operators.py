"""ONNX's operators, in any domain that has schemas, as an operator set."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from regraft.graph.onnx.inference import why_invalid
from regraft.graph.onnx.schemas import OnnxOperator, find_onnx_operator
from regraft.matcher import Rule
from regraft.matcher.engine.calls import Call
from regraft.matcher.engine.node import Node, walk
from regraft.rewrites.own.onnx_rules import apply_rules
from regraft.testing.onnx_runtime import require_onnx_runtime
from regraft.testing.soundness.graphs.draws import Draws
from regraft.testing.soundness.graphs.site import Site
from regraft.testing.soundness.graphs.terms import Program, Term, constant
from regraft.testing.soundness.onnx import calls, layers, nodes, programs  # noqa: F401
from regraft.testing.soundness.onnx.running import OnnxModel
from regraft.testing.soundness.operator_set import OperatorSet, Runnable

# Between these, axes became inputs and Softmax changed its meaning.
_OPSETS = (21, 21, 18, 17, 13, 11, 23)
_PRODUCERS = ("Transpose", "Reshape", "Expand", "Cast", "Add", "Mul", "Neg", "Abs", "Identity")


class Onnx(OperatorSet):
    cost_of_a_term = 500

    def __init__(self) -> None:
        require_onnx_runtime()

    def version(self, pattern: Node, draws: Draws) -> int:
        operators = [each.operator for each in walk(pattern) if isinstance(each, Call)]
        known = [
            x for x in operators if isinstance(x, OnnxOperator) and x.versions and not x.domain
        ]
        first = max((each.versions[-1].schema.since_version for each in known), default=1)
        return draws.vary("opset", [each for each in _OPSETS if each >= first] or [first])

    def meant(self, call: Call) -> Call:
        return call.as_onnx

    def draw(self, site: Site) -> Term:
        return nodes.drawn(site)

    def call(
        self, op: str, operands: Sequence[Term], attrs: Mapping[str, Any], version: int
    ) -> Term:
        return programs.typed_call(op, operands, attrs, version)

    def any_call(self, draws: Draws, is_root: bool) -> Call:
        operator = find_onnx_operator(draws.pick("operator", _PRODUCERS))
        return Call(operator, ignored=frozenset(operator.attributes))

    def user(self, term: Term, version: int) -> Term:
        return programs.typed_call("Identity", [term], {}, version)

    def computed(self, term: Term, version: int) -> Term:
        if not term.is_uniform:
            return self.call("Transpose", [constant(term.value.T.copy())], {}, version)
        shape = constant(np.array(term.shape, "int64"))
        return self.call("ConstantOfShape", [shape], {"value": term.value.flat[:1]}, version)

    def built(self, program: Program) -> onnx.ModelProto:
        return programs.as_model(program)

    def source(self, program: Program) -> tuple[list[str], list[str]]:
        return programs.as_source(program)

    def read(self, graph: Any) -> Program:
        return programs.as_program(_as_model(graph))

    def runnable(self, graph: Any) -> Runnable:
        return OnnxModel(_as_model(graph))

    def rewritten(self, rule: Rule, graph: Any) -> tuple[Runnable, Runnable] | None:
        outcome = apply_rules(_as_model(graph), rule)
        if not outcome.applied:
            return None
        invalidity = why_invalid(outcome.model)
        is_new = invalidity and not why_invalid(graph)
        return OnnxModel(graph), OnnxModel(outcome.model, invalidity if is_new else None)


def _as_model(graph: Any) -> onnx.ModelProto:
    if not isinstance(graph, onnx.ModelProto):
        raise TypeError(
            f"a rule on ONNX's operators needs a ModelProto, not {type(graph).__name__}"
        )
    return graph
