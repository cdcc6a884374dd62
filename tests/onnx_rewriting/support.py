"""ONNX models for tests, and what every rewrite of one has to keep."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime

from regraft.frontends.onnx.values import all_nodes, graphs_within
from regraft.onnx_rewriting import rewrite_onnx

SCATTERS = ["ScatterND", "ScatterElements"]


def model(text, opset=18, **weights):
    """From ONNX's own syntax, after the graph's name."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "mine": 1]>'
    parsed = onnx.parser.parse_model(f"{header} main {text}")
    tensors = (onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    parsed.graph.initializer.extend(tensors)
    return parsed


def operators(proto):
    return Counter(node.op_type for node in all_nodes(proto) if node.op_type != "Constant")


def runner(proto, threads=1):
    """Takes the inputs in order. The nodes run as they are."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    source = proto.SerializeToString() if isinstance(proto, onnx.ModelProto) else proto
    session = onnxruntime.InferenceSession(source, options)
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))


def unused(proto):
    graphs = [proto.graph, *graphs_within(list(proto.graph.node))]
    used = {name for node in all_nodes(proto) for name in node.input}
    used |= {each.name for graph in graphs for each in graph.output}
    nodes = {node.output[0] for node in all_nodes(proto) if used.isdisjoint(node.output)}
    return nodes | {each.name for graph in graphs for each in graph.initializer} - used


def rewritten(before, *calls, **options):
    """The result, once it is known to be valid, final, and the same on each call's inputs."""
    original = before.SerializeToString()
    after = rewrite_onnx(before, **options)
    assert before.SerializeToString() == original
    onnx.checker.check_model(after, full_check=True)
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)
    assert not operators(after).keys() & set(options.get("avoid", ()))
    assert unused(after) <= unused(before)
    assert rewrite_onnx(after, **options) == after
    if calls:
        old, new = runner(before), runner(after)
    for inputs in calls:
        for got, expected in zip(new(*inputs), old(*inputs), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)
    return after
