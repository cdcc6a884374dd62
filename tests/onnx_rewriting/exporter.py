"""The random programs as ONNX, operator by operator, the long way round as exporters take it."""

import itertools

import numpy as np
import onnx
from onnx import helper
from tvm import relax, tirx

from regraft.graph.attributes import normalised
from regraft.graph.sizes import to_expr
from regraft.graph.value import INPUT, RETURN
from regraft.matcher.search import graphs_of

_SAME = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "minimum": "Min",
    "maximum": "Max",
    "abs": "Abs",
    "floor_mod": "Mod",
    "where": "Where",
    "equal": "Equal",
    "less": "Less",
    "greater": "Greater",
    "isnan": "IsNaN",
    "greater_equal": "GreaterOrEqual",
    "less_equal": "LessOrEqual",
    "logical_not": "Not",
    "logical_and": "And",
    "logical_or": "Or",
    "logical_xor": "Xor",
    "alias": "Identity",
    "match_cast": "Identity",
}
_ON_SIZES = {tirx.Add: "Add", tirx.Sub: "Sub", tirx.Mul: "Mul", tirx.Min: "Min", tirx.Max: "Max"}


class Inexpressible(Exception):
    """ONNX has nothing like it."""


def _element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _info(name, value, is_input):
    shape = [n if isinstance(n, int) else str(n) if is_input else None for n in value.shape]
    return helper.make_tensor_value_info(name, _element_type(value.dtype), shape)


def _fields(value):
    value = value.resolved
    return [x for each in value.operands for x in _fields(each)] if value.op == "tuple" else [value]


def to_onnx(mod, opset):
    """The model, whose inputs are the parameters that the program uses."""
    (_, graph), *others = graphs_of(mod)
    if others:
        raise Inexpressible("a branch or a function")
    inputs = [x for x in graph.values if x.op == INPUT and x.rank is not None]
    exporter = _Exporter(inputs)
    results = _fields(next(value for value in graph.values if value.op == RETURN).operands[0])
    outputs = [_info(exporter.node("Identity", x), x, False) for x in results]
    infos = [_info(x.name, x, True) for x in inputs]
    body = helper.make_graph(exporter.nodes, "main", infos, outputs)
    return helper.make_model(body, opset_imports=[helper.make_opsetid("", opset)], ir_version=11)


class _Exporter:
    def __init__(self, inputs):
        self.inputs, self.nodes = inputs, []
        self.names = {x: x.name for x in inputs}
        self.serials = itertools.count()

    def node(self, op, *operands, **attrs):
        inputs, name = list(map(self.name, operands)), f"t{next(self.serials)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attrs))
        return name

    def name(self, x):
        if isinstance(x, str):
            return x
        if isinstance(x, np.ndarray | np.generic):
            return self.node("Constant", value=onnx.numpy_helper.from_array(np.asarray(x)))
        if isinstance(x, list | tuple):
            if all(isinstance(n, int) for n in x):
                return self.name(np.array(x, "int64"))
            return self.node("Concat", *(self.size(to_expr(n)) for n in x), axis=0)
        if x not in self.names:
            self.names[x] = self.name(x.array) if x.array is not None else self.convert(x)
        return self.names[x]

    def size(self, size):
        if isinstance(size, tirx.IntImm):
            return self.name([int(size)])
        if type(size) in _ON_SIZES:
            return self.node(_ON_SIZES[type(size)], self.size(size.a), self.size(size.b))
        if isinstance(size, tirx.FloorDiv):
            return self.floor_divide(self.size(size.a), self.size(size.b))
        for x in self.inputs:
            for axis, own in enumerate(x.ty.shape):
                if own.same_as(size):
                    return self.node("Gather", self.node("Shape", x), [axis])
        raise Inexpressible(f"the size {size}")

    def floor_divide(self, a, b):
        return self.node("Div", self.node("Sub", a, self.node("Mod", a, b)), b)

    def reshape(self, x, shape):
        return self.node("Reshape", x, shape, allowzero=1)

    def scalar(self, size):
        return self.reshape([size], [])

    def int64(self, x):
        return x if x.dtype == "int64" else self.node("Cast", x, to=onnx.TensorProto.INT64)

    def rows(self, indices):
        shape = self.node("Shape", self.sum(list(map(self.int64, indices))))
        columns = (self.node("Expand", self.int64(i), shape) for i in indices)
        return self.node("Concat", *(self.node("Unsqueeze", c, [-1]) for c in columns), axis=-1)

    def sum(self, parts):
        return parts[0] if len(parts) == 1 else self.node("Add", parts[0], self.sum(parts[1:]))

    def convert(self, v):
        x, *rest = v.operands
        reduction = v.attrs.get("reduction", "add" if v.attrs.get("accumulate") else "update")
        how = {} if reduction == "update" else {"reduction": reduction}
        match v.op:
            case _ if v.known_shape is None or reduction == "mean":
                pass
            case op if op in _SAME:
                return self.node(_SAME[op], *v.operands)
            case "tuple_item" if x.op == "tuple":
                return self.name(x.operands[v.attrs["index"]])
            case "reshape" | "flatten" | "squeeze" | "expand_dims":
                return self.reshape(x, v.shape)
            case "astype":
                return self.node("Cast", x, to=_element_type(v.dtype))
            case "not_equal":
                return self.node("Not", self.node("Equal", x, *rest))
            case "floor_divide":
                return self.floor_divide(x, *rest)
            case "permute_dims" if v.shape:
                return self.node("Transpose", x, perm=normalised(v, "axes"))
            case "broadcast_to":
                return self.node("Expand", x, v.shape)
            case "zeros" | "ones" | "zeros_like" | "ones_like":
                return self.node("Expand", np.array("ones" in v.op, v.dtype), v.shape)
            case "full" | "full_like":
                fill = self.node("Cast", rest[0], to=_element_type(v.dtype))
                return self.node("Expand", fill, v.shape)
            case "tile" if len(v.attrs["repeats"]) == len(x.shape):
                return self.node("Tile", x, v.attrs["repeats"])
            case "arange":
                bounds = (self.scalar(v.scope.index(each.leaf)) for each in v.operands)
                return self.node("Cast", self.node("Range", *bounds), to=_element_type(v.dtype))
            case "concat":
                return self.node("Concat", *x.operands, axis=normalised(v, "axis"))
            case "stack":
                axis = normalised(v, "axis")
                parts = (self.node("Unsqueeze", each, [axis]) for each in x.operands)
                return self.node("Concat", *parts, axis=axis)
            case "cumsum":
                return self.node("CumSum", x, np.int64(normalised(v, "axis")))
            case "flip":
                return self.node("Slice", x, [-1], [-(2**62)], [normalised(v, "axis")], [-1])
            case "strided_slice":
                bounds = (normalised(v, name) for name in ("begin", "end", "axes", "strides"))
                return self.node("Slice", x, *bounds)
            case "take" if v.attrs["mode"] == "fast" and isinstance(rest[0].ty, relax.TensorType):
                return self.node("Gather", x, self.int64(rest[0]), axis=v.attrs["axis"] or 0)
            case "gather_nd":
                return self.node("GatherND", x, *rest, batch_dims=v.attrs["batch_dims"])
            case "gather_elements":
                return self.node("GatherElements", x, self.int64(rest[0]), axis=v.attrs["axis"])
            case "index_tensor":
                return self.node("GatherND", x, self.rows(rest[0].operands))
            case "scatter_nd":
                return self.node("ScatterND", x, self.int64(rest[0]), rest[1], **how)
            case "scatter_elements":
                indices, axis = self.int64(rest[0]), v.attrs["axis"]
                return self.node("ScatterElements", x, indices, rest[1], axis=axis, **how)
            case "index_put":
                rows = self.rows(rest[0].operands)
                shape = self.node("Shape", self.node("GatherND", x, rows))
                return self.node("ScatterND", x, rows, self.node("Expand", rest[1], shape), **how)
            case "slice_scatter":
                return self.slice_scatter(v, x, rest[0])
        raise Inexpressible(v.op)

    def slice_scatter(self, v, x, values):
        axis = normalised(v, "axis")
        order = list(range(len(x.shape)))
        order[0], order[axis] = axis, 0
        everything = self.node("Range", *map(self.scalar, (0, x.shape[axis], 1)))
        start, end, step = ([v.attrs[name]] for name in ("start", "end", "step"))
        rows = self.node("Unsqueeze", self.node("Slice", everything, start, end, [0], step), [-1])
        x, values = (self.node("Transpose", each, perm=order) for each in (x, values))
        return self.node("Transpose", self.node("ScatterND", x, rows, values), perm=order)
