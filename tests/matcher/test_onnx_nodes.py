"""Each node of ONNX's own tests is matched, and built again from its attributes in normal form."""

import warnings

import numpy as np
import onnx
import pytest

from regraft.graph.attributes import meaning_of
from regraft.graph.onnx.building import build
from regraft.graph.onnx.schemas import operator_of
from regraft.matcher import Pattern, rule
from regraft.matcher.engine.calls import Call
from regraft.rewrites.own.onnx_rules import apply_rules
from regraft.testing.onnx_runtime import run

pytestmark = pytest.mark.slow


def rebuilding(node):
    """A rule that builds a node anew."""
    operator = operator_of(node.op_type, node.domain)

    @rule(Pattern(Call(operator)).ignoring().where(lambda value: value.original_names))
    def rebuild(root):
        known = {name: meaning_of(root, name) for name in root.attrs}
        attrs = {
            name: each.whole(root.attrs[name]) if each.is_known else root.attrs[name]
            for name, each in known.items()
        }
        tensors = root.operands[: operator.tensor_count]
        return build.node(
            operator, *tensors, outputs=len(root.fields) if root.is_tuple else None, **attrs
        )

    return rebuild


def with_constant_parameters(case, opset):
    """The case's model with all inputs but the first as initialisers, in `opset` if it is valid."""
    (model := onnx.ModelProto()).CopyFrom(case.model)
    inputs, _ = case.data_sets[0]
    for info, array in list(zip(model.graph.input, inputs, strict=True))[1:]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), info.name))
    del model.graph.input[1:]
    for each in model.opset_import:
        each.version = min(each.version, opset)
    model.ir_version = 10
    return model, {info.name: np.asarray(inputs[0]) for info in model.graph.input}


@pytest.mark.parametrize("opset", [9, 11, 13, 17, 23])
def test_a_node_that_is_built_again_gives_the_same(opset):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = [each for each in collect_testcases(None) if len(each.model.graph.node) == 1]
    faults, count = {}, 0
    for case in cases:
        (node,) = case.model.graph.node
        if node.op_type == "Constant" or node.op_type.startswith(("Random", "Bernoulli")):
            continue
        try:
            model, inputs = with_constant_parameters(case, opset)
            expected = run(model, inputs)
            onnx.checker.check_model(model)
        except Exception:  # It is not valid in this opset, or ONNX Runtime lacks it.
            continue
        try:
            outcome = apply_rules(model, rebuilding(node))
            assert outcome.applied or "with a graph" in outcome.refusals[0].reason, outcome.refusals
            for got, wanted in zip(run(outcome.model, inputs), expected, strict=True):
                np.testing.assert_array_equal(got, wanted, strict=True)
            count += 1
        except Exception as error:
            faults[case.name] = " ".join(str(error).split())[:200]
    assert not faults, "\n".join(f"{name}: {text}" for name, text in faults.items())
    assert count > 100
