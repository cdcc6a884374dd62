"""The arguments of a torch.export program: its inputs, and the tensors stored with it."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from regraft.frontends.errors import ModelError
from regraft.frontends.torch.registry import Node

_MUTATIONS = (
    OutputKind.USER_INPUT_MUTATION,
    OutputKind.BUFFER_MUTATION,
    OutputKind.PARAMETER_MUTATION,
)


@dataclass(eq=False)
class Argument:
    """`stored` is the value of a parameter, a buffer or a constant, and None for an input."""

    name: str
    example: Any
    stored: torch.Tensor | None


def flattened(program: torch.export.ExportedProgram) -> tuple[torch.fx.GraphModule, list[Argument]]:
    """A copy of the graph that mutates what the program does and returns only its outputs.

    A tensor that is stored under several names becomes one argument. Tied weights are such, and
    so is a cache that is registered as a buffer but reached through another object.
    """
    graph = copy.deepcopy(program.graph)
    nodes = graph.find_nodes(op="placeholder")
    specs = list(zip(program.graph_signature.input_specs, nodes, strict=True))
    # A copied node loses a name such as `input`, which shadows one of Python's.
    _mutate_in_place(program, graph, {spec.target or spec.arg.name: node for spec, node in specs})
    arguments: dict[Node, Argument] = {}
    holders: dict[Any, Node] = {}
    for spec, node in specs:
        stored = None if spec.kind is InputKind.USER_INPUT else _stored(program, spec)
        holder = node if stored is None else holders.setdefault(_identity(stored), node)
        if holder is node:
            name = spec.arg.name if stored is None else spec.target
            arguments[node] = Argument(name, node.meta.get("val"), stored)
        else:
            node.replace_all_uses_with(holder)
            graph.erase_node(node)
    for node in [node for node, each in arguments.items() if each.stored is not None]:
        if not node.users:
            graph.erase_node(node)
            del arguments[node]
    return torch.fx.GraphModule(program.graph_module, graph), list(arguments.values())


def _mutate_in_place(
    program: torch.export.ExportedProgram, graph: torch.fx.Graph, targets: dict[str, Node]
) -> None:
    """Turns the new values that a decomposed program returns back into writes."""
    output = graph.output_node()
    pairs = list(zip(program.graph_signature.output_specs, output.args[0], strict=True))
    # All are read before any is written, since one may be the old value of another.
    with graph.inserting_before(output):
        call, aten = graph.call_function, torch.ops.aten
        writes = [(spec, x) for spec, x in pairs if spec.kind in _MUTATIONS]
        copies = {
            x: call(aten.clone.default, (x,)) for _, x in pairs if isinstance(x, torch.fx.Node)
        }
        written = {x: call(aten.copy_.default, (targets[s.target], copies[x])) for s, x in writes}
    results = [x for spec, x in pairs if spec.kind is OutputKind.USER_OUTPUT]
    renamed = copies | written if writes else {}
    output.args = (tuple(renamed.get(x, x) for x in results),)


def _stored(program: torch.export.ExportedProgram, spec: Any) -> torch.Tensor:
    tensor = program.state_dict.get(spec.target, program.constants.get(spec.target))
    if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
        raise ModelError(f"the {spec.kind.name.lower()} {spec.arg.name!r} holds no tensor")
    if type(tensor.data) is not torch.Tensor:
        raise ModelError(f"{spec.target!r} is not a plain tensor")
    return tensor


def _identity(tensor: torch.Tensor) -> Any:
    if tensor.layout != torch.strided:
        return id(tensor)
    return tensor.data_ptr() or id(tensor), tensor.dtype, tensor.shape, tensor.stride()


def names_of_sizes(arguments: list[Argument]) -> dict[str, str]:
    """For each of PyTorch's symbols, the name of its `Dim`, or else that of its input and axis."""
    names: dict[str, str] = {}
    for each in arguments:
        for axis, size in enumerate(getattr(each.example, "shape", ())):
            if isinstance(size, torch.SymInt) and str(size.node.expr) not in names:
                candidates = [*_dim_names(size), f"{each.name}_{axis}", str(size.node.expr)]
                taken = {*names.values(), *(other.name for other in arguments)}
                names[str(size.node.expr)] = next(n for n in candidates if n not in taken)
    return names


def _dim_names(size: torch.SymInt) -> list[str]:
    """The names of a size's `Dim`s, without derived ones like `2*n`. An archive keeps none."""
    shapes = size.node.shape_env
    sources = shapes.var_to_sources.get(size.node.expr, ())
    names = (shapes.source_name_to_debug_name.get(source.name, "") for source in sources)
    return [name for name in names if name.isidentifier()]


def refuse_overlaps(mutated: list[Argument], arguments: list[Argument]) -> None:
    """Refuses a mutated tensor that overlaps another, since Relax's arguments cannot alias."""
    spans = {each: _span(each.stored) for each in arguments if each.stored is not None}
    for argument in filter(spans.__contains__, mutated):
        start, stop = spans[argument]
        for other, (low, high) in spans.items():
            if other is not argument and max(start, low) < min(stop, high):
                raise ModelError(f"{argument.name!r} is mutated, and overlaps {other.name!r}")


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    span = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    length = (span + 1) * tensor.element_size() if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + length
