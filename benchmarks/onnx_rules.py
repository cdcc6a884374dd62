"""Times rules on ONNX's operators beside onnxscript.rewriter, and writes the table into the docs.

Both get a ModelProto and give one back, and have to leave the same operators.
"""

import argparse
import functools
import gc
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from importlib.metadata import version

import numpy as np
import onnx
from onnxscript import ir, rewriter
from onnxscript.rewriter import pattern
from onnxscript.rewriter.rules import common
from tvm.target import codegen

import regraft
from benchmarks import pages
from benchmarks.markdown import duration, table, times
from examples import onnx_rules as ours
from regraft.matcher import Rule, Value, build, capture, op, rule
from regraft.testing import onnx_model

NODES = 10_000
_NODES_PER_BLOCK = 55
_WIDTH = 8

Rewrite = Callable[[onnx.ModelProto], onnx.ModelProto]

EVERYDAY = [each for each in vars(ours).values() if isinstance(each, Rule)]


def _has_axes(x: ir.Value, axes: ir.Value, rank: int, wanted: set[int]) -> bool:
    known = ir.convenience.get_const_tensor(axes)
    has_rank = x.shape is not None and len(x.shape) == rank
    return has_rank and known is not None and {axis % rank for axis in known.numpy()} == wanted


def _layer_norm(op, x, axes, other_axes, eps, scale, shift):
    centred = op.Sub(x, op.ReduceMean(x, axes))
    spread = op.Sqrt(op.Add(op.ReduceMean(op.Mul(centred, centred), other_axes), eps))
    return op.Add(op.Mul(op.Div(centred, spread), scale), shift)


def _bias_gelu(op, x, b):
    biased = op.Add(x, b)
    return op.Mul(op.Mul(biased, op.Add(op.Erf(op.Div(biased, math.sqrt(2))), 1.0)), 0.5)


THEIRS = [
    common.fuse_batchnorm_into_conv_rule,
    common.fuse_pad_into_conv_rule,
    common.max_min_rule,
    common.successive_clip_relu_rule,
    pattern.RewriteRule(
        lambda op, x: op.Mul(op.Mul(x, op.Clip(op.Add(x, 3.0), 0.0, 6.0)), 1 / 6),
        lambda op, x: op.HardSwish(x),
    ),
    common.matmul_add_to_gemm_rule,
    pattern.RewriteRule(
        lambda op, x, w, b: op.Gemm(x, op.Transpose(w, perm=[1, 0]), b),
        lambda op, x, w, b: op.Gemm(x, w, b, transB=1),
    ),
    common.transpose_transpose_rule,
    pattern.RewriteRule(
        lambda op, x, to: op.Cast(x, to=to),
        lambda op, x, to: x,
        lambda _, x, to: x.dtype == to.value,
    ),
    common.slice_split_rule,
    pattern.RewriteRule(
        lambda op, x, axes: op.ReduceMean(x, axes),
        lambda op, x, axes: op.GlobalAveragePool(x),
        lambda _, x, axes: _has_axes(x, axes, 4, {2, 3}),
    ),
    pattern.RewriteRule(
        _layer_norm,
        lambda op, x, eps, scale, shift, **_: op.LayerNormalization(
            x, scale, shift, epsilon=eps.const_value.numpy().item()
        ),
        lambda _, x, axes, other_axes, **rest: all(
            _has_axes(x, a, 2, {1}) for a in (axes, other_axes)
        ),
    ),
    pattern.RewriteRule(_bias_gelu, lambda op, x, b: op.BiasGelu(x, b, _domain="com.microsoft")),
]
"""The same rules for onnxscript: its own, where it has one that leaves the same nodes."""


@rule(op.onnx.Add(capture("x"), op.onnx.Neg(capture("y"))))
def subtract_instead(x: Value, y: Value) -> Value:
    return build.onnx.Sub(x, y)


THEIR_SUBTRACTION = pattern.RewriteRule(
    lambda op, x, y: op.Add(x, op.Neg(y)), lambda op, x, y: op.Sub(x, y)
)


def network(nodes: int) -> onnx.ModelProto:
    """Blocks in each of which every everyday rule fires once."""
    o, random = build.onnx, np.random.default_rng(0)

    def weights(*shape: int) -> np.ndarray:
        return random.uniform(0.5, 1.5, shape).astype("float32")

    def convolutions(x: Value) -> Value:
        y = o.Conv(x, weights(_WIDTH, _WIDTH, 1, 1), weights(_WIDTH))
        y = o.Min(o.Max(o.BatchNormalization(y, *weights(4, _WIDTH)), 0), 6)
        y = o.Conv(o.Pad(y, [0, 0, 1, 1] * 2), weights(_WIDTH, _WIDTH, 3, 3))
        y = o.Mul(o.Mul(y, o.Clip(o.Add(y, 3), 0, 6)), 1 / 6)
        y = o.Transpose(o.Transpose(y, perm=[0, 2, 3, 1]), perm=[0, 3, 2, 1])
        left, right = o.Slice(y, [0], [4], [3]), o.Slice(y, [4], [8], [3])
        return o.Concat(o.Tanh(right), o.Clip(o.Relu(left), -1, 1), axis=3)

    def dense(x: Value) -> Value:
        y = o.Add(o.MatMul(x, weights(_WIDTH, _WIDTH)), weights(_WIDTH))
        y = o.Sub(y := o.Cast(o.Abs(y), to="float32"), o.ReduceMean(y, axes=-1))
        y = o.Div(y, o.Sqrt(o.Add(o.ReduceMean(o.Mul(y, y), axes=-1), 1e-5)))
        y = o.Softmax(o.Add(o.Mul(y, weights(_WIDTH)), weights(_WIDTH)))
        y = o.Gemm(y, o.Transpose(weights(_WIDTH, _WIDTH), perm=[1, 0]), weights(_WIDTH))
        y = o.Add(y, weights(_WIDTH))
        return o.Mul(o.Mul(y, o.Add(o.Erf(o.Div(y, math.sqrt(2))), 1)), 0.5)

    def block(x: Value) -> Value:
        y = convolutions(x)
        gate = o.Sigmoid(dense(o.Flatten(o.ReduceMean(y, axes=[2, 3]))))
        y = o.Mul(y, o.Unsqueeze(gate, axes=[2, 3]))
        y = o.MaxPool(o.LeakyRelu(o.Conv(y, weights(_WIDTH, _WIDTH, 1, 1))), kernel_shape=1)
        return o.Tanh(o.Add(o.Softplus(o.Neg(y)), x))

    return _repeated(block, math.ceil(nodes / _NODES_PER_BLOCK))


def chain(nodes: int) -> onnx.ModelProto:
    """A third of the nodes are the root of a match."""
    o = build.onnx
    return _repeated(lambda x: o.Tanh(o.Add(x, o.Neg(x))), math.ceil(nodes / 3))


def _repeated(block: Callable[[Value], Value], count: int) -> onnx.ModelProto:
    def blocks(x: Value) -> Value:
        return functools.reduce(lambda y, _: block(y), range(count), x)

    # onnxscript infers no shapes, and its rules need them.
    return onnx.shape_inference.infer_shapes(onnx_model(blocks, x=(1, _WIDTH, 8, 8)))


def timed(run: Rewrite, model: onnx.ModelProto) -> tuple[float, Counter[str]]:
    """CPU time, up to where the garbage is gone, and the operators that are left."""
    gc.collect()
    gc.freeze()  # So that no collection walks what the imports made.
    start = time.process_time()
    result = run(model)
    gc.collect()
    return time.process_time() - start, Counter(node.op_type for node in result.graph.node)


def race(model: onnx.ModelProto, own: list[Rule], theirs: list, rounds: int) -> list[float]:
    contenders: list[Rewrite] = [
        lambda model: regraft.rewrite_onnx(model, rules=own),
        lambda model: rewriter.rewrite(model, theirs),
    ]
    runs = [[timed(each, model) for each in contenders] for _ in range(rounds)]
    (_, left), (_, their_left) = runs[0]
    assert left == their_left and left.total() < len(model.graph.node), (left, their_left)
    return [statistics.median(each[at][0] for each in runs) for at in range(2)]


def rows(nodes: int) -> Iterator[list[str]]:
    workloads = {
        f"The {len(EVERYDAY)} everyday rules": (network, EVERYDAY, THEIRS),
        "Those with one root": (
            network,
            [x for x in EVERYDAY if x is not ours.slices_to_split],
            [x for x in THEIRS if x is not common.slice_split_rule],
        ),
        "`x + -y -> x - y`": (chain, [subtract_instead], [THEIR_SUBTRACTION]),
    }
    for name, (make, *rules) in workloads.items():
        race(make(1), *rules, rounds=1)  # Both load their schemas at first use.
        for size in nodes // 10, nodes:
            own, theirs = race(model := make(size), *rules, rounds=3)
            yield [*_own_columns(name, model, own), duration(theirs), times(theirs / own)]
        own, _ = timed(
            functools.partial(regraft.rewrite_onnx, rules=rules[0]), model := make(10 * nodes)
        )
        yield [*_own_columns(name, model, own), "not run", ""]


def _own_columns(name: str, model: onnx.ModelProto, seconds: float) -> list[str]:
    count = len(model.graph.node)
    return [name, f"{count:,}", duration(seconds), duration(seconds / count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=NODES)
    nodes = parser.parse_args().nodes
    peer = f"onnxscript {version('onnxscript')}"
    print(text := table(["Rules", "Nodes", "regraft", "For each node", peer, "Ratio"], rows(nodes)))
    if nodes == NODES:
        measured = f"{text}\n\nMeasured on one core ({codegen.llvm_get_system_cpu()})."
        pages.rewrite({"speed": measured}, pages.PAGE.with_name("onnx-rules.md"))


if __name__ == "__main__":
    main()
