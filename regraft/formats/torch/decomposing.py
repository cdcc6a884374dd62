"""Has PyTorch rewrite a program without mutation, in the operators that have converters."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch._decomp import decomposition_table

from regraft.formats.errors import ModelError, blaming
from regraft.formats.torch.registry import Node, converter_of, name_of

# A definition may itself use operators that need one.
_ROUNDS = 3


def decomposed(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    table = _core_table()
    for _ in range(_ROUNDS):
        with (
            blaming("PyTorch cannot decompose the program"),
            warnings.catch_warnings(action="ignore"),
        ):
            program = program.run_decompositions(dict(table))
        missing = {node.target for node in _calls(program) if not converter_of(node.target)}
        table = {op: decomposition_table[op] for op in missing if op in decomposition_table}
        if not table:
            break
        table = _core_table() | table
    if missing:
        raise ModelError(
            f"unsupported PyTorch operators: {', '.join(sorted(map(name_of, missing)))}"
        )
    return program


@functools.cache
def _core_table() -> dict[Any, Any]:
    """PyTorch's decompositions into its core operators, but for those converted directly."""
    table = torch.export.default_decompositions().materialize()
    return {op: rule for op, rule in table.items() if not converter_of(op) or _is_composite(op)}


def _is_composite(op: Any) -> bool:
    return bool(op._can_decompose())


def _calls(program: torch.export.ExportedProgram) -> Iterator[Node]:
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from (node for node in module.graph.nodes if node.op == "call_function")
