"""Walks an ONNX graph.

Each node is folded if it can be, else converted here, else by TVM, else through its definition
as a function of simpler operators.
"""

import functools
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence, Set
from typing import Any

import numpy as np
import onnx
from tvm import IRModule

from regraft.frontends.builder import Builder, Size
from regraft.frontends.errors import ModelError, blaming
from regraft.frontends.interface.nesting import onnx_nesting, with_nesting
from regraft.frontends.interface.sizes import Sizes, chosen_sizes
from regraft.frontends.onnx.converters import stock
from regraft.frontends.onnx.converters.control_flow import CONTROL_FLOW
from regraft.frontends.onnx.converters.preconditions import PRECONDITIONS
from regraft.frontends.onnx.defaults import overridable, suspects, worth_feeding
from regraft.frontends.onnx.folding import fold
from regraft.frontends.onnx.values import (
    CONVERTERS,
    Node,
    Value,
    all_nodes,
    dtype_named,
    emitted,
    refuse_packed,
    require_whole,
)
from regraft.tvm_helpers.defaults import DEFAULTS, FIXED, with_overriding
from regraft.tvm_helpers.manifest import Nesting

Environment = MutableMapping[str, Value]


def import_model(model: onnx.ModelProto, sizes: Sizes) -> IRModule:
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"from_onnx takes an onnx.ModelProto, not {type(model).__name__}")
    require_whole(model)
    importer = _Importer(model, {})
    if unsupported := sorted(set(filter(None, map(importer.unsupported, all_nodes(model))))):
        raise ModelError(f"unsupported ONNX operators: {', '.join(unsupported)}")
    mod = with_nesting(importer.module(sizes), onnx_nesting(model))
    return _with_defaults(mod, model, sizes, importer.weights) if overridable(model) else mod


def _with_defaults(
    mod: IRModule, model: onnx.ModelProto, sizes: Sizes, weights: dict[str, Value]
) -> IRModule:
    """`mod` with a second function, which takes as many of the initialisers as can be inputs."""
    fed = worth_feeding(model)
    while fed:
        importer = _Importer(model, weights)
        try:
            mod = with_overriding(mod, importer.overriding(sizes, fed))
            break
        except Exception:  # Whatever the cause, the model still runs with its defaults.
            fed -= suspects(model, fed, importer.op_type)
    if fixed := [name for name in overridable(model) if name not in fed]:
        mod["main"] = mod["main"].with_attr(FIXED, fixed)
    return mod


def _parameters(b: Builder, inputs: Sequence[onnx.ValueInfoProto], sizes: Sizes) -> Environment:
    signature = {info.name: _declared_shape(info, sizes) for info in inputs}
    symbols: dict[str, Size] = dict(chosen_sizes(signature, sizes))
    for shape in signature.values():
        for size in shape:
            if isinstance(size, str) and size not in symbols:
                symbols[size] = b.symbol(size)
    scope = {}
    for info in inputs:
        known = [symbols[n] if isinstance(n, str) else n for n in signature[info.name]]
        with blaming(f"the input {info.name!r}"):
            refuse_packed(dtype := dtype_named(info.type.tensor_type.elem_type))
        scope[info.name] = Value.of(b.parameter(info.name, known, dtype))
    return scope


def _declared_shape(info: onnx.ValueInfoProto, sizes: Sizes) -> list[int | str]:
    if not info.type.HasField("tensor_type"):
        raise ModelError(f"the input {info.name!r} is not a tensor")
    tensor = info.type.tensor_type
    if not tensor.HasField("shape"):
        if not isinstance(given := sizes.get(info.name), Sequence):
            raise ModelError(f"the input {info.name!r} has no declared rank; give its shape")
        return list(given)
    return declared_sizes(info)


def declared_sizes(info: onnx.ValueInfoProto) -> list[int | str]:
    """Sizes that have no name are called after their tensor and axis."""
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else dim.dim_param.strip("?") or f"{info.name}_{axis}"
        for axis, dim in enumerate(info.type.tensor_type.shape.dim)
    ]


def _domain(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def _full_name(proto: onnx.NodeProto) -> str:
    return f"{_domain(proto)}.{proto.op_type}".removeprefix(".")


class _Importer:
    def __init__(self, model: onnx.ModelProto, weights: dict[str, Value]) -> None:
        self.model, self.b = model, Builder()
        self.weights = weights
        """The main graph's initialisers. Two imports of a model share their memory."""
        self.op_type = ""
        """The operator of the node that was converted last."""
        self.opsets = {_domain(opset): opset.version for opset in model.opset_import}
        self.functions = {(_domain(f), f.name, f.overload): f for f in model.functions}

    def unsupported(self, proto: onnx.NodeProto) -> str | None:
        """The operator's name, if there is no way to import it."""
        domain, op = _domain(proto), proto.op_type
        if (domain, op, proto.overload) in self.functions or stock.knows(domain, op):
            return None
        if (name := _full_name(proto)) in (*CONVERTERS, *CONTROL_FLOW):
            return None
        return name if domain or not self._schema(op) else None

    def module(self, sizes: Sizes, fed: Sequence[onnx.ValueInfoProto] = ()) -> IRModule:
        """Its `main` takes the inputs that have no initialiser, and then those that are `fed`."""
        graph, b = self.model.graph, self.b
        self.weights = self.weights or _stored(graph)
        required = [info for info in graph.input if info.name not in self.weights]
        scope = ChainMap({}, _parameters(b, [*required, *fed], sizes), self.weights)
        return b.build(lambda: [x.tensor(b) for x in self._graph(graph, scope)])

    def overriding(self, sizes: Sizes, fed: Set[str]) -> IRModule:
        """The module for calls that feed initialisers, with their defaults."""
        for value in self.weights.values():
            value.source = None
        inputs = [_typed(x, self.weights[x.name]) for x in self.model.graph.input if x.name in fed]
        mod = self.module(sizes, inputs)
        pairs = zip(mod["main"].params[-len(inputs) :], inputs, strict=True)
        defaults = {str(x.name): self.weights[info.name].literal(self.b) for x, info in pairs}
        plain = onnx_nesting(self.model)
        names = [*plain.arguments, *(info.name for info in inputs)]
        mod["main"] = mod["main"].with_attr(DEFAULTS, defaults)
        return with_nesting(mod, Nesting({name: at for at, name in enumerate(names)}, plain.result))

    def _graph(self, graph: onnx.GraphProto, scope: Environment) -> list[Value]:
        self._nodes(graph.node, scope, self.opsets)
        return [_defined(scope, info.name) for info in graph.output]

    def _subgraph(
        self, scope: Environment, graph: onnx.GraphProto, arguments: list[Value]
    ) -> list[Value]:
        local = {info.name: x for info, x in zip(graph.input, arguments, strict=True)}
        return self._graph(graph, ChainMap({}, local, _stored(graph), scope))

    def _nodes(
        self, protos: Iterable[onnx.NodeProto], scope: Environment, opsets: dict[str, int]
    ) -> None:
        for proto in protos:
            self.op_type = proto.op_type
            with blaming(f"{proto.op_type} node {proto.name or ', '.join(proto.output)!r}"):
                inputs = [_defined(scope, name) if name else None for name in proto.input]
                node = Node(proto, inputs, opsets.get(_domain(proto), 1), self.b)
                outputs = self._outputs(node, scope)
                if any(proto.output[len(outputs) :]):
                    raise ModelError(f"its output {len(outputs)} is not supported")
                for name, value in zip(proto.output, outputs, strict=False):
                    value.source = value.source or node
                    scope[name] = value

    def _outputs(self, node: Node, scope: Environment) -> list[Value]:
        domain = _domain(node.proto)
        if function := self.functions.get((domain, node.op, node.proto.overload)):
            return self._call(function, node)
        if control := CONTROL_FLOW.get(_full_name(node.proto)):
            return emitted(self.b, control(node, functools.partial(self._subgraph, scope)))
        if not domain and (folded := fold(node, node.inputs)):
            return folded
        if check := PRECONDITIONS.get(_full_name(node.proto)):
            check(self.b, node)
        if converter := CONVERTERS.get(_full_name(node.proto)):
            return emitted(self.b, converter(self.b, node))
        try:
            if not stock.knows(domain, node.op):
                raise ModelError("the operator is not supported")
            return emitted(self.b, stock.convert(self.b, node))
        except Exception:
            if domain or (definition := self._definition(node)) is None:
                raise
        return self._call(definition, node)

    def _schema(self, op: str) -> onnx.defs.OpSchema | None:
        """The operator's schema, if that defines it as a function."""
        opset = self.opsets.get("", 1)
        if not onnx.defs.has(op, opset):
            return None
        schema: Any = onnx.defs.get_schema(op, opset)
        return schema if schema.has_function or schema.has_context_dependent_function else None

    def _definition(self, node: Node) -> onnx.FunctionProto | None:
        schema: Any = self._schema(node.op)
        if schema is None:
            return None
        if schema.has_context_dependent_function:
            types = [_type_of(value).SerializeToString() for value in node.inputs]
            encoded = schema.get_context_dependent_function(node.proto.SerializeToString(), types)
            function = onnx.FunctionProto.FromString(encoded)
        else:
            function = schema.function_body
        defaults = (attribute.default_value for attribute in schema.attributes.values())
        function.attribute_proto.extend(default for default in defaults if default.name)
        return function if function.node else None

    def _call(self, function: onnx.FunctionProto, node: Node) -> list[Value]:
        given = {a.name: a for a in (*function.attribute_proto, *node.proto.attribute)}
        scope = {n: x for n, x in zip(function.input, node.inputs, strict=False) if x is not None}
        omitted = set(function.input) - set(scope)
        opsets = self.opsets | {_domain(opset): opset.version for opset in function.opset_import}
        self._nodes((_bound(proto, given, omitted) for proto in function.node), scope, opsets)
        wanted = zip(function.output, node.proto.output, strict=False)
        return [_defined(scope, name) if outer else Value("omitted") for name, outer in wanted]


def _stored(graph: onnx.GraphProto) -> dict[str, Value]:
    weights = {}
    for tensor in graph.initializer:
        with blaming(f"the weights {tensor.name!r}"):
            weights[tensor.name] = Value.stored(tensor)
    return weights


def _typed(info: onnx.ValueInfoProto, default: Value) -> onnx.ValueInfoProto:
    """An input that declares no shape has that of its default."""
    has_shape = info.type.tensor_type.HasField("shape")
    return info if has_shape else onnx.helper.make_value_info(info.name, _type_of(default))


def _defined(scope: Environment, name: str) -> Value:
    if name not in scope:
        raise ModelError(f"nothing before it defines {name!r}")
    return scope[name]


def _type_of(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.shape]
    element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
    return onnx.helper.make_tensor_type_proto(element_type, shape)


def _bound(
    proto: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto], omitted: set[str]
) -> onnx.NodeProto:
    """A node of a function's body, with the caller's attributes and omitted inputs put in."""
    inputs = ["" if name in omitted else name for name in proto.input]
    bound = onnx.helper.make_node(
        proto.op_type, inputs, proto.output, proto.name, None, proto.domain, proto.overload
    )
    for attribute in proto.attribute:
        if attribute.ref_attr_name and attribute.ref_attr_name not in given:
            continue
        copy = bound.attribute.add()
        copy.CopyFrom(given[attribute.ref_attr_name] if attribute.ref_attr_name else attribute)
        copy.name = attribute.name
        for inner in copy.g.node:
            inner.CopyFrom(_bound(inner, given, omitted))
    return bound
