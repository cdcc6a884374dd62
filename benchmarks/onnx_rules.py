"""Times rules on ONNX's operators beside onnxscript.rewriter, and writes the table into the docs.

Both get a ModelProto and give one back, and have to leave the same operators.
"""

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable
from importlib.metadata import version

import numpy as np
import onnx
from onnxscript import ir, rewriter
from onnxscript.rewriter import pattern
from onnxscript.rewriter.rules import common

import regraft
from benchmarks import pages
from benchmarks.markdown import duration, table, times
from examples import onnx_rules as ours
from regraft.matcher import build
from regraft.testing.modules import onnx_model

NODES = 10_000
_NODES_PER_BLOCK = 20
_CHANNELS = 8

OURS = [
    ours.batch_norm_into_conv,
    ours.pad_into_conv,
    ours.min_and_max_to_clip,
    ours.matmul_and_add_to_gemm,
    ours.merge_transposes,
    ours.mean_to_pool,
]


def _is_spatial_mean(context: object, x: ir.Value, axes: ir.Value) -> bool:
    known = ir.convenience.get_const_tensor(axes)
    is_image = x.shape is not None and len(x.shape) == 4
    return is_image and known is not None and {axis % 4 for axis in known.numpy()} == {2, 3}


THEIRS = [
    common.fuse_batchnorm_into_conv_rule,
    common.fuse_pad_into_conv_rule,
    common.max_min_rule,
    common.matmul_add_to_gemm_rule,
    common.transpose_transpose_rule,
    pattern.RewriteRule(
        lambda op, x, axes: op.ReduceMean(x, axes),
        lambda op, x, axes: op.GlobalAveragePool(x),
        _is_spatial_mean,
    ),
]
"""onnxscript's own rules, where it has one."""


def network(nodes: int) -> onnx.ModelProto:
    """Blocks of twenty nodes, in each of which every rule fires once."""
    o, random = build.onnx, np.random.default_rng(0)

    def weights(*shape: int) -> np.ndarray:
        return random.uniform(0.5, 1.5, shape).astype("float32")

    def block(x: regraft.matcher.Value) -> regraft.matcher.Value:
        y = o.Conv(x, weights(_CHANNELS, _CHANNELS, 1, 1), weights(_CHANNELS))
        y = o.Min(o.Max(o.BatchNormalization(y, *weights(4, _CHANNELS)), 0), 6)
        y = o.Conv(o.Pad(y, [0, 0, 1, 1] * 2), weights(_CHANNELS, _CHANNELS, 3, 3))
        y = o.Transpose(o.Transpose(o.Relu(y), perm=[0, 2, 3, 1]), perm=[0, 3, 2, 1])
        gate = o.MatMul(o.Flatten(o.ReduceMean(y, axes=[2, 3])), weights(_CHANNELS, _CHANNELS))
        gate = o.Unsqueeze(o.Sigmoid(o.Add(gate, weights(_CHANNELS))), axes=[2, 3])
        return o.Tanh(o.Add(o.Mul(o.Neg(y), gate), x))

    def blocks(x: regraft.matcher.Value) -> regraft.matcher.Value:
        for _ in range(nodes // _NODES_PER_BLOCK):
            x = block(x)
        return x

    # onnxscript infers no shapes, and its rules need them.
    return onnx.shape_inference.infer_shapes(onnx_model(blocks, x=(1, _CHANNELS, 8, 8)))


def timed(run: Callable[[onnx.ModelProto], onnx.ModelProto], model: onnx.ModelProto) -> tuple:
    start = time.process_time()
    result = run(model)
    return time.process_time() - start, Counter(node.op_type for node in result.graph.node)


def row(nodes: int, rounds: int) -> tuple[float, float]:
    model = network(nodes)
    contenders = (
        lambda model: regraft.rewrite_onnx(model, rules=OURS),
        lambda model: rewriter.rewrite(model, THEIRS),
    )
    runs = [[timed(each, model) for each in contenders] for _ in range(rounds)]
    (_, left), (_, theirs) = runs[0]
    assert left == theirs and left.total() < nodes, (left, theirs)
    first, second = (statistics.median(each[at][0] for each in runs) for at in range(2))
    return first, second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=NODES)
    nodes = parser.parse_args().nodes
    row(_NODES_PER_BLOCK, 1)  # Both load their schemas at first use.
    results = {size: row(size, 3) for size in (nodes // 10, nodes, 3 * nodes)}
    rows = (
        [f"{size:,}", duration(own), duration(own / size), duration(other), times(other / own)]
        for size, (own, other) in results.items()
    )
    header = ["Nodes", "regraft", "For each node", f"onnxscript {version('onnxscript')}", "Ratio"]
    print(text := table(header, rows))
    if nodes == NODES:
        pages.rewrite({"speed": text}, pages.PAGE.with_name("onnx-rules.md"))


if __name__ == "__main__":
    main()
