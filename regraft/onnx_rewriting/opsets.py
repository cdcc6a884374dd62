"""Raises a model's opset node by node, since onnx's converter would rebuild the whole model."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import onnx_ir as ir
from onnx import helper

from regraft.frontends.errors import ModelError, blaming
from regraft.graph.onnx.inference import graphs_in
from regraft.graph.onnx.writing import NameMaker
from regraft.onnx_rewriting.editing import Editor
from regraft.onnx_rewriting.upgrades import UPGRADES, Upgrade

_STANDARD = ("", "ai.onnx")


def opset_of(model: onnx.ModelProto | onnx.FunctionProto) -> int:
    """The version of the standard operators, or zero if none are imported."""
    return max((each.version for each in model.opset_import if each.domain in _STANDARD), default=0)


def raise_opset(model: onnx.ModelProto, opset: int) -> None:
    old, newest = opset_of(model), onnx.defs.onnx_opset_version()
    if not old <= opset <= newest:
        raise ModelError(
            f"the opset can only be raised: the model's is {old}, and the newest is {newest}, "
            f"so it cannot be {opset}"
        )
    if opset == old:
        return
    editor = Editor(model)
    converter = _Converter(opset, editor.fresh_name)
    for graph, proto in reversed(editor.protos.items()) if old else ():
        # One name may stand for different values in different branches.
        used = (value for node in graph for value in (*node.inputs, *node.outputs) if value)
        converter.convert(proto.node, old, {value.name or "": value for value in used})
    for function in filter(opset_of, model.functions):
        for body in reversed(list(graphs_in(function))):
            converter.convert(body.node, opset_of(function), {})
    for owner in (model, *model.functions):
        for each in owner.opset_import:
            each.version = opset if each.domain in _STANDARD else each.version
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    model.ir_version = max(model.ir_version, needed)


class _Converter:
    def __init__(self, opset: int, fresh_name: NameMaker) -> None:
        self._opset, self._fresh_name = opset, fresh_name

    def convert(self, nodes: Any, old: int, values: Mapping[str, ir.Value]) -> None:
        for place in reversed(range(len(nodes))):
            node = nodes[place]
            subject = f"{node.op_type} node {node.name or node.output[0]!r}"
            with blaming(f"{subject} cannot go to opset {self._opset}"):
                converted = self._converted(node, old, values)
            if list(map(_definition, converted)) != [_definition(node)]:
                for new in converted:
                    _copy_metadata(new, node)
                del nodes[place]
                for new in reversed(converted):
                    nodes.insert(place, new)

    def _converted(
        self, node: onnx.NodeProto, old: int, values: Mapping[str, ir.Value]
    ) -> list[onnx.NodeProto]:
        if node.domain not in _STANDARD or not onnx.defs.has(node.op_type, old):
            return [node]
        since, upgrade = UPGRADES.get(node.op_type, (0, None))
        if upgrade and old < since <= self._opset:
            _require_no_reference(node)
            upgrade(made := Upgrade(node, self._opset, values, self._fresh_name))
            made.nodes[-1].output[:] = node.output
            converted = made.nodes
        elif self._is_redefined(node, old):
            converted = list(self._by_onnx(node, old, values))
            if list(map(_definition, converted)) != [_definition(node)]:
                _require_no_reference(node)
        else:
            converted = [node]
        for new in converted:
            if not onnx.defs.has(new.op_type, self._opset):
                raise ModelError("the type of its input is not known")
            if onnx.defs.get_schema(new.op_type, self._opset).deprecated:
                raise ModelError(f"{new.op_type} is deprecated there; choose a later one")
        return converted

    def _is_redefined(self, node: onnx.NodeProto, old: int) -> bool:
        # These have only gained types, and hold weights or graphs that are not to be copied.
        if node.op_type in ("Constant", "If", "Loop", "Scan"):
            return False
        return onnx.defs.get_schema(node.op_type, self._opset).since_version > old

    def _by_onnx(
        self, node: onnx.NodeProto, old: int, values: Mapping[str, ir.Value]
    ) -> Iterator[onnx.NodeProto]:
        inputs, outputs = (
            [_info(name, values.get(name)) for name in dict.fromkeys(names) if name]
            for names in (node.input, node.output)
        )
        graph = helper.make_graph([node], "node", inputs, outputs)
        alone = helper.make_model(graph, opset_imports=[helper.make_opsetid("", old)])
        graph = onnx.version_converter.convert_version(alone, self._opset).graph
        constants = [helper.make_node("Constant", [], [t.name], value=t) for t in graph.initializer]
        renamed = {name: name for name in ("", *node.input, *node.output)}
        for new in itertools.chain(constants, graph.node):
            renamed |= {x: self._fresh_name("opset") for x in new.output if x not in renamed}
            new.input[:] = [renamed[name] for name in new.input]
            new.output[:] = [renamed[name] for name in new.output]
            yield new


def _require_no_reference(node: onnx.NodeProto) -> None:
    if any(attribute.ref_attr_name for attribute in node.attribute):
        raise ModelError("it takes an attribute from its function; inline that with onnx.inliner")


def _copy_metadata(new: onnx.NodeProto, old: onnx.NodeProto) -> None:
    """Gives `new` the metadata of `old`, and its name too if it has its outputs."""
    new.ClearField("name")
    del new.metadata_props[:]
    new.metadata_props.extend(old.metadata_props)
    if new.output == old.output:
        new.name, new.doc_string = old.name, old.doc_string


def _info(name: str, value: ir.Value | None) -> onnx.ValueInfoProto:
    if value is None or value.type is None:
        return helper.make_tensor_value_info(name, onnx.TensorProto.UNDEFINED, None)
    return ir.serde.serialize_value(value)


def _definition(node: onnx.NodeProto) -> tuple[object, ...]:
    attributes = {
        each.name: None if each.ref_attr_name else helper.get_attribute_value(each)
        for each in node.attribute
    }
    return node.op_type, list(node.input), list(node.output), attributes
