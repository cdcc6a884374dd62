"""Evaluating an ONNX model node by node, under ONNX Runtime and under onnx's NumPy reference.

Each has faults in its corners. So a plain run takes the first and a wide run the second, and
`judging` believes a difference only if both show it.
"""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from regraft.graph.formulas import Formula
from regraft.graph.onnx.inference import graphs_in, subgraphs
from regraft.graph.onnx.types import element_type
from regraft.testing.onnx_runtime import RANDOM, Session
from regraft.testing.parameters import Parameter
from regraft.testing.reference import elementwise
from regraft.testing.reference.table import Array, Undefined, is_float
from regraft.testing.soundness.operator_set import Arithmetic, Inputs, Run, Unrunnable

_INDEXED = frozenset(["Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"])
_CHECKED = _INDEXED | {"NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "ReverseSequence"}
_MOVES = _INDEXED.union(
    ("Concat", "Constant", "ConstantOfShape", "DepthToSpace", "Expand", "Flatten", "Identity"),
    ("Pad", "Reshape", "Shape", "Size", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile"),
    ("Transpose", "Trilu", "Unsqueeze", "Where"),
)
_NEED_AN_ELEMENT = ("ArgMax", "ArgMin", "ReduceMean", "GlobalAveragePool", "GlobalMaxPool")
# On an empty tensor, several other operators end the process.
_ACCEPT_EMPTY = _MOVES.union(
    ("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Sum", "Where", "Cast", "Clip"),
    ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor", "Not"),
    ("Abs", "Neg", "Relu", "Sigmoid", "Tanh", "Exp", "Log", "Sqrt", "Erf", "Reciprocal"),
    ("MatMul", "Gemm", "Softmax", "LogSoftmax", "CumSum", "NonZero", "Range", "Dropout"),
)
_NO_KERNEL = re.compile(
    "NOT_IMPLEMENTED|is not a registered function|of input parameter .* is invalid"
)

_STEP = 120  # Microseconds.

Evaluate = Callable[[Sequence[Array]], list[Array]]


class OnnxModel:
    """`invalidity` says why the model may not be run, if onnx's checker has an objection."""

    def __init__(self, model: onnx.ModelProto, invalidity: str | None = None) -> None:
        self._model, self._invalidity = model, invalidity
        graph = model.graph
        self._weights = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        self._nodes = [_Node(each, model) for each in graph.node]
        self.parameters = [_parameter(x) for x in graph.input if x.name not in self._weights]
        self.constants = [each for each in self._weights.values() if each.dtype != object]
        self.operators = [each.op_type for each in graph.node]
        self.has_indices = not _CHECKED.isdisjoint(self.operators)
        self.cost = _STEP * len(self._nodes)

    @property
    def only_moves(self) -> bool:
        graph = self._model.graph
        reductions = (x.s for node in graph.node for x in node.attribute if x.name == "reduction")
        kinds = (helper.tensor_dtype_to_string(x.type.tensor_type.elem_type) for x in graph.output)
        are_floats = all(re.search("FLOAT|DOUBLE", each) for each in kinds)
        return are_floats and _MOVES.issuperset(self.operators) and set(reductions) <= {b"none"}

    def run(self, inputs: Inputs, arithmetic: Arithmetic = Arithmetic()) -> Run:  # noqa: B008
        if self._invalidity:
            raise ValueError(f"it is not valid ONNX: {self._invalidity}")
        known: dict[str, Array] = {}
        run = Run(
            [], lambda value: value.array if value.array is not None else known.get(value.name)
        )

        def keep(name: str, array: Array, is_exact: bool) -> None:
            run.tensors += [array] * (array.dtype != object)
            if is_float(array):
                array = array.astype(np.float64) if arithmetic.is_wide else array
                array = array if is_exact else arithmetic.disturbed(array, len(known))
            known[name] = array

        for name, array in {**self._weights, **inputs}.items():
            keep(name, np.asarray(array), is_exact=name in inputs)
        for node in self._nodes:
            operands = [known[name] for name in node.reads]
            with run.watching_range(is_cast=node.proto.op_type.startswith("Cast")) as results:
                results += node.run(operands, arithmetic.is_wide)
            if node.proto.op_type == "ScatterND":
                run.writes.append(("scatter_nd", operands, {}))
            elif node.proto.op_type == "ScatterElements":
                axis = next((each.i for each in node.proto.attribute if each.name == "axis"), 0)
                run.writes.append(("scatter_elements", operands, {"axis": axis}))
            for name, array in zip(filter(None, node.proto.output), results, strict=False):
                keep(name, np.asarray(array), is_exact=False)
        run.outputs = [known[each.name] for each in self._model.graph.output]
        return run


def _parameter(info: onnx.ValueInfoProto) -> Parameter:
    ty = info.type.tensor_type
    if not ty.HasField("shape"):
        raise ValueError(f"`{info.name}` has to be a tensor with a shape")
    sizes = (
        dim.dim_value
        if dim.HasField("dim_value")
        else _symbol(dim.dim_param or f"{info.name}_{at}")
        for at, dim in enumerate(ty.shape.dim)
    )
    return Parameter(info.name, tuple(sizes), str(helper.tensor_dtype_to_np_dtype(ty.elem_type)))


def _symbol(name: str) -> str:
    with contextlib.suppress(ValueError):
        return str(Formula(name))
    return re.sub(r"\W|^", "_", name)


class _Node:
    """One node, as a model of its own that equal nodes share."""

    def __init__(self, proto: onnx.NodeProto, model: onnx.ModelProto) -> None:
        self.proto = proto
        alone = onnx.ModelProto(
            ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
        )
        (node := alone.graph.node.add()).CopyFrom(proto)
        if subgraphs(proto):
            self.reads = names = list(
                dict.fromkeys([*filter(None, proto.input), *_captured(proto)])
            )
        else:
            self.reads, node.name = list(filter(None, proto.input)), ""
            node.input[:] = [name and f"in{at}" for at, name in enumerate(proto.input)]
            node.output[:] = [name and f"out{at}" for at, name in enumerate(proto.output)]
            names = list(filter(None, node.input))
        alone.graph.name = "node"
        alone.graph.input.extend(onnx.ValueInfoProto(name=name) for name in names)
        alone.graph.output.extend(onnx.ValueInfoProto(name=x) for x in filter(None, node.output))
        self._alone = alone.SerializeToString()

    def run(self, operands: Sequence[Array], is_wide: bool) -> list[Array]:
        _require_meaning(self.proto, operands)
        op, is_empty = self.proto.op_type, not all(each.size for each in operands)
        if op.startswith(RANDOM):
            raise Unrunnable(f"{op} is random")
        if is_empty and op not in _ACCEPT_EMPTY and not op.startswith("Reduce"):
            raise Unrunnable(f"ONNX Runtime is not trusted with {op} of an empty tensor")
        types = tuple((str(each.dtype), each.ndim) for each in operands)
        for way in (_in_numpy, _in_runtime) if is_wide else (_in_runtime,):
            with contextlib.suppress(NotImplementedError):
                return way(self._alone, types)(operands)
        if is_wide:
            return self.run([x.astype(np.float32) if is_float(x) else x for x in operands], False)
        tensors = "an empty tensor" if is_empty else " and ".join(sorted({x for x, _ in types}))
        raise Unrunnable(f"ONNX Runtime cannot run {op} on {tensors}")


def _captured(node: onnx.NodeProto) -> list[str]:
    """What the branches or the body of `node` read from outside."""
    graphs = [graph for inner in subgraphs(node) for graph in graphs_in(inner)]
    own = {x.name for graph in graphs for x in (*graph.input, *graph.initializer)}
    own |= {name for graph in graphs for each in graph.node for name in each.output}
    return [x for graph in graphs for each in graph.node for x in each.input if x and x not in own]


def _require_meaning(node: onnx.NodeProto, operands: Sequence[Array]) -> None:
    """Raises where ONNX leaves the result open, and where ONNX Runtime would end the process."""
    if node.op_type in ("Div", "Mod"):
        elementwise.divide(*operands)
    elif node.op_type == "Pow" and not is_float(operands[0]):
        elementwise.cast(
            elementwise.power(operands[0].astype(float), operands[1]), str(operands[0].dtype)
        )
    elif node.op_type == "BitShift":
        elementwise.OPERATORS["left_shift"](*operands)
    elif node.op_type == "CastLike":
        elementwise.cast(operands[0], str(operands[1].dtype))
    elif node.op_type == "Cast":
        to = helper.tensor_dtype_to_np_dtype(helper.get_node_attr_value(node, "to"))
        elementwise.cast(operands[0], str(to))
    elif node.op_type in _NEED_AN_ELEMENT and not operands[0].size:
        raise Undefined(f"{node.op_type} is given no elements")
    elif node.op_type in ("TopK", "QuantizeLinear") and np.isnan(operands[0]).any():
        raise Undefined(f"{node.op_type} is given NaN")


def _typed(content: bytes, types: Sequence[tuple[str, int]]) -> onnx.ModelProto:
    model: onnx.ModelProto = onnx.ModelProto.FromString(content)
    for info, (dtype, rank) in zip(model.graph.input, types, strict=True):
        info.type.CopyFrom(helper.make_tensor_type_proto(element_type(dtype), [None] * rank))
    return model


def _unsupported(*_: object) -> list[Array]:
    raise NotImplementedError


@functools.lru_cache(maxsize=256)
def _in_runtime(content: bytes, types: Sequence[tuple[str, int]]) -> Evaluate:
    model = _typed(content, types)
    try:
        session = Session(model)
    except RuntimeError as error:
        if _NO_KERNEL.search(str(error)):
            return _unsupported
        raise ValueError(_short(error)) from None

    def evaluate(operands: Sequence[Array]) -> list[Array]:
        arrays = (np.array(each, order="C") for each in operands)
        try:
            return session.run(dict(zip(session.required, arrays, strict=True)))
        except RuntimeError as error:
            is_lacking = re.search("NOT_IMPLEMENTED|not (yet )?supported", str(error))
            if is_lacking or not all(each.size for each in operands):
                raise NotImplementedError from None
            is_index = model.graph.node[0].op_type in _CHECKED and re.search(
                "ind(ex|ice)|range", str(error)
            )
            raise (IndexError if is_index else ValueError)(_short(error)) from None

    return evaluate


def _short(error: Exception) -> str:
    return re.split(r"Status Message: |failed\. ", str(error))[-1].strip()


@functools.lru_cache(maxsize=256)
def _in_numpy(content: bytes, types: Sequence[tuple[str, int]]) -> Evaluate:
    model = _typed(content, types)
    names = [each.name for each in model.graph.input]
    try:
        evaluator: Any = ReferenceEvaluator(model)
    except (NotImplementedError, RuntimeError, TypeError, ValueError):
        return _unsupported

    def evaluate(operands: Sequence[Array]) -> list[Array]:
        try:
            with warnings.catch_warnings(action="ignore"):
                return list(evaluator.run(None, dict(zip(names, operands, strict=True))))
        except Exception as error:  # Only a bad index tells a bad input from a fault of its own.
            if isinstance(error, IndexError) and model.graph.node[0].op_type in _CHECKED:
                raise
            raise NotImplementedError from error

    return evaluate
