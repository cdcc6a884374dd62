"""Has PyTorch trace a graph again, without mutation and in the operators that have converters."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._functorch.aot_autograd import aot_export_module
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensorMode
from torch.export._trace import _ignore_backend_decomps
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from regraft.frontends.errors import ModelError, blaming
from regraft.frontends.torch.corrections import correct
from regraft.frontends.torch.registry import MAY_RAISE, Node, converter_of, name_of
from regraft.frontends.torch.repeats import Functional, traced_by_layers


def decomposed(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Functional:
    correct(module)
    values = [node.meta.get("val") for node in module.graph.nodes]
    mode = detect_fake_mode(values) or FakeTensorMode(shape_env=ShapeEnv())
    with (
        blaming("PyTorch cannot trace the program"),
        warnings.catch_warnings(action="ignore"),
        _ignore_backend_decomps(),
        torch.no_grad(),
        keeping_what_may_raise(),
        mode,
    ):
        whole = traced_by_layers(module, examples, _traced)
        missing = {_origin(node) for node in _calls(whole.module) if not converter_of(node.target)}
    if missing:
        raise ModelError(f"unsupported PyTorch operators: {', '.join(sorted(missing))}")
    return whole


def _traced(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Functional:
    traced, signature = aot_export_module(
        module, list(map(_unshared, examples)), decompositions=decompositions(), trace_joint=False
    )
    names = [node.name for node in traced.graph.find_nodes(op="placeholder")]
    return Functional(
        traced, [names.index(name) for name in signature.user_inputs_to_mutate.values()]
    )


@contextlib.contextmanager
def keeping_what_may_raise() -> Iterator[None]:
    """Stops PyTorch from removing an unused operator whose indices may be out of range."""
    packets = (getattr(torch.ops.aten, name) for name in MAY_RAISE)
    added = {getattr(each, name) for each in packets for name in each.overloads()}
    added -= torch.fx.node._side_effectful_functions
    torch.fx.node._side_effectful_functions.update(added)
    try:
        yield
    finally:
        torch.fx.node._side_effectful_functions.difference_update(added)


def _unshared(example: Any) -> Any:
    """An example with storage of its own, since no two arguments share memory in Relax."""
    if not isinstance(example, torch.Tensor):
        return example
    if example.storage_offset() != 0:
        return example.detach()
    return example.new_empty_strided(example.shape, example.stride())


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Every definition that PyTorch has of an operator without a converter.

    Some definitions end in its primitives, which in turn are defined by ATen's operators.
    """
    prims = (getattr(torch.ops.prims, name).default for name in torch.ops.prims if name != "name")
    rules = {op: op.impl_aten for op in prims if hasattr(op, "impl_aten")}
    rules |= decomposition_table | dict(core_aten_decompositions().items())
    return {op: _without_recursion(rule) for op, rule in rules.items() if not converter_of(op)}


def _without_recursion(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps a decomposition from re-entering itself, as two may be defined by each other."""
    active = False

    def guarded(*args: Any, **kwargs: Any) -> Any:
        nonlocal active
        if active:
            return NotImplemented
        active = True
        try:
            return rule(*args, **kwargs)
        finally:
            active = False

    return guarded


def _calls(root: torch.fx.GraphModule) -> Iterator[Node]:
    for module in root.modules():
        if isinstance(module, torch.fx.GraphModule):
            module.graph.eliminate_dead_code()
            yield from (node for node in module.graph.nodes if node.op == "call_function")


def _origin(node: Node) -> str:
    """The operator as the program has it, not the piece of its definition that is missing."""
    return name_of(node.meta.get("original_aten", node.target))
