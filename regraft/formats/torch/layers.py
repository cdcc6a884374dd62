"""Converters for layers: TVM's own, one node at a time, for those that they get right.

The rest of TVM's table is left unused: it ignores arguments such as `alpha`, freezes random
numbers, and gives zeros for the indices of a pooling.
"""

from typing import Any

import torch
from tvm import relax
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

from regraft.formats.builder import Builder, Expr
from regraft.formats.errors import ModelError
from regraft.formats.torch.registry import Node, converts


@converts("convolution", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "leaky_relu")
def layer(b: Builder, node: Node, *arguments: Any) -> Expr:
    importer = ExportedProgramImporter()
    importer.block_builder = b.bb
    pairs = zip(node.args, arguments, strict=False)
    importer.env = {given: value for given, value in pairs if isinstance(given, torch.fx.Node)}
    result = b.emit(importer.convert_map[node.target.__name__](node))
    return b.emit(result[0]) if isinstance(result.ty, relax.TupleType) else result


@converts("max_pool2d_with_indices", "max_pool3d_with_indices")
@converts("native_layer_norm", "native_group_norm")
def first_result(b: Builder, node: Node, *arguments: Any) -> list[Expr]:
    return [layer(b, node, *arguments)]


@converts("avg_pool2d", "avg_pool3d")
def average_pool(b: Builder, node: Node, *arguments: Any) -> Expr:
    if arguments[-1] is not None:
        raise ModelError("divisor_override is not supported")
    return layer(b, node, *arguments)
