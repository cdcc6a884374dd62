"""Descriptions inside a Relax module, for operators that Relax lacks, such as a sum of segments.

Each is a call of a TIR function in plain loops, so the module still runs on stock TVM. The function
carries its description, which `Lower` takes up in its place.
"""

from collections.abc import Callable, Mapping

import tvm
from tvm import relax, tirx

from regraft.describing.indexed import Indexed
from regraft.graph.build import apply, nested_expr, stand_ins
from regraft.graph.graph import Graph
from regraft.graph.sizes import tensor_type
from regraft.indexing.access import Operand, Tensor
from regraft.indexing.nests import canonical
from regraft.indexing.operations import Gather
from regraft.indexing.storage.serial import from_json, to_json, with_sizes
from regraft.kernels.portable import portable_function
from regraft.rewrites.driver import replacing
from regraft.rewrites.kernel_registry import arguments_for

_DESCRIPTION = "regraft.loops"


def embedded(
    builder: relax.BlockBuilder, name: str, describe: Callable[..., Gather], *tensors: relax.Expr
) -> relax.Expr:
    """A call that computes what `describe` makes of `tensors`. `builder` gets its function."""
    gather = canonical(describe(*stand_ins(tensors)))
    stored = from_json(text := to_json(abstract := gather.abstract))
    assert isinstance(stored, Gather)
    function = builder.add_func(portable_function(stored).with_attr(_DESCRIPTION, text), name)
    arguments = arguments_for(gather.tensors, abstract.symbols, stored)
    ty = tensor_type(gather.shape, gather.dtype)
    return nested_expr(apply(relax.call_tir, function, arguments, ty))


def embedded_in(mod: tvm.IRModule) -> dict[relax.GlobalVar, str]:
    """The functions of `mod` that carry a description, and its text."""
    functions = ((name, x) for name, x in mod.functions_items() if isinstance(x, tirx.PrimFunc))
    return {name: str(x.attrs[_DESCRIPTION]) for name, x in functions if _DESCRIPTION in x.attrs}


def lift_embedded(graph: Graph, descriptions: Mapping[relax.GlobalVar, str]) -> None:
    """Replace each call of one of these functions by its description."""
    for call in graph.values if descriptions else ():
        text = descriptions.get(call.operands[0].leaf) if call.op == "call_tir" else None
        if text is None or not call.is_live:
            continue
        stored, given = from_json(text), call.operands[1].operands
        tensors, numbers = given[: len(stored.tensors)], given[len(stored.tensors) :]
        pairs = zip(stored.symbols, numbers, strict=True)
        sized = with_sizes(text, {x.name: call.scope.index(n.leaf) for x, n in pairs})
        places = [each.position for each in stored.tensors if isinstance(each, Operand)]
        by_place = dict(zip(places, tensors, strict=True))
        new: dict[Tensor, Tensor] = {
            x: by_place[x.position] for x in sized.tensors if isinstance(x, Operand)
        }
        changes = {call: Indexed(canonical(sized.with_tensors(new)))}
        replacing.apply(graph, changes, replacing.fresh_values(changes))
