"""Records how a model names and nests its inputs and outputs, which the import flattens."""

import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tvm import IRModule

from regraft.tvm_helpers.manifest import NESTING, SPARSE_COMPONENTS, Nesting, Tree

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram


def with_nesting(mod: IRModule, nesting: Nesting) -> IRModule:
    mod["main"] = mod["main"].with_attr(NESTING, nesting.to_json())
    return mod


def onnx_nesting(model: "ModelProto") -> Nesting:
    weights = {tensor.name for tensor in model.graph.initializer}
    names = [each.name for each in model.graph.input if each.name not in weights]
    outputs = [each.name for each in model.graph.output]
    return Nesting(
        {name: at for at, name in enumerate(names)},
        0 if len(outputs) == 1 else _keyed("record", outputs, list(range(len(outputs)))),
    )


def torch_nesting(program: "ExportedProgram") -> Nesting:
    call, graph = program.module_call_graph[0].signature, program.graph_signature
    inputs = [each.arg for each in graph.input_specs if each.kind.name == "USER_INPUT"]
    outputs = [each.arg for each in graph.output_specs if each.kind.name == "USER_OUTPUT"]
    positional, keywords = call.in_spec.children()
    names = (call.forward_arg_names or [])[: positional.num_children]
    names += [f"args_{at}" for at in range(len(names), positional.num_children)]
    examples = {x.name: x.meta.get("val") for x in program.graph.find_nodes(op="placeholder")}
    leaves = _leaves(inputs, examples, fixed=(object,))
    specs = zip(names + keywords.context, positional.children() + keywords.children(), strict=True)
    return Nesting(
        {name: _tree(spec, leaves) for name, spec in specs},
        _tree(call.out_spec, _leaves(outputs, {}, fixed=(str, type(None)))),
    )


def _leaves(
    arguments: list[Any], examples: Mapping[str, Any], fixed: tuple[type, ...]
) -> Iterator[Tree]:
    """Numbers the arguments. A constant of a `fixed` type is stored, and gets no number."""
    positions = itertools.count()
    for each in arguments:
        kind, example = type(each).__name__, examples.get(each.name)
        layout = str(getattr(example, "layout", "")).removeprefix("torch.")
        if kind == "ConstantArgument" and isinstance(each.value, fixed):
            yield {"constant": each.value}
        elif example is not None and layout in SPARSE_COMPONENTS:
            parts = [next(positions) for _ in SPARSE_COMPONENTS[layout]]
            yield {"sparse": parts, "layout": layout, "shape": list(example.shape)}
        else:
            yield next(positions) if kind == "TensorArgument" else {"number": next(positions)}


def _tree(spec: Any, leaves: Iterator[Tree]) -> Tree:
    if spec.is_leaf():
        return next(leaves)
    parts = [_tree(child, leaves) for child in spec.children()]
    if spec.type in (tuple, list):
        return {spec.type.__name__: parts}
    is_dict = isinstance(spec.type, type) and spec.type.__module__ in ("builtins", "collections")
    return _keyed("dict" if is_dict else "record", _keys(spec), parts)


def _keys(spec: Any) -> list[Any]:
    """The keys or field names of a container, which each kind keeps in its own way."""
    context = getattr(spec.context, "_fields", None) or getattr(spec.type, "_fields", spec.context)
    match context:
        case [list(fields), list()] | [_, list(fields)]:  # A dataclass, or a defaultdict.
            return fields
        case [*keys] if all(isinstance(key, str | int) for key in keys):
            return keys
    return []


def _keyed(kind: str, keys: list[Any], parts: list[Tree]) -> Tree:
    """A container with keys. JSON's keys are strings, so any others are also listed apart."""
    if len(set(map(str, keys))) != len(parts):
        return {"tuple": parts}
    tree: dict[str, Any] = {kind: dict(zip(map(str, keys), parts, strict=True))}
    return tree if all(isinstance(key, str) for key in keys) else tree | {"keys": keys}
