"""Compiles regraft's stages, and joins them and PyTorch's in one function."""

import contextlib
import operator
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import _BoxedCodeGen

from regraft.frontends.errors import ModelError
from regraft.frontends.torch.registry import name_of
from regraft.kernels.cpu.threads import thread_count
from regraft.runtime.dynamo.layouts import axis_order, laid_out, memory_order
from regraft.runtime.dynamo.partition import Partition, aten, log, producer
from regraft.runtime.dynamo.parts import Part
from regraft.runtime.dynamo.report import Fallback, GraphReport
from regraft.runtime.dynamo.session import session
from regraft.runtime.dynamo.speed import may_be_slow, why_slow
from regraft.runtime.dynamo.threads import on_pytorchs_threads
from regraft.runtime.model import Model
from regraft.tvm_helpers.donation import UnusedDonationWarning

Function = Callable[..., Any]


@dataclass(frozen=True)
class Assembler:
    module: GraphModule
    options: Mapping[str, Any]
    kept_whole: Mapping[str, str]
    """Why tracing did not decompose an operator, by its name."""
    name: str
    kind: str

    def assembled(self, frozen: Mapping[int, torch.Tensor]) -> Function:
        """The module as a function of one list. `frozen` has the inputs that are constants."""
        module, refused = self.module, dict[Node, str]()
        inputs = module.graph.find_nodes(op="placeholder")
        constants = {inputs[at]: tensor for at, tensor in frozen.items()}
        while True:
            partition = Partition(module.graph, refused)
            stages = {at: nodes for at, nodes in partition.members().items() if at % 2 and nodes}
            parts = {at: Part(module, partition, nodes, constants) for at, nodes in stages.items()}
            parts = {at: part for at, part in parts.items() if part.results or part.updates}
            if (models := _compiled(parts, self.options, refused)) is not None:
                self._report(partition, parts.values())
                threads = thread_count(self.options["threads"])
                functions = {at: on_pytorchs_threads(x, threads) for at, x in models.items()}
                return _Joiner(partition).joined(module, parts, functions)

    def _report(self, partition: Partition, parts: Collection[Part]) -> None:
        fallbacks = []
        for node, reason in partition.reasons.items():
            reason = self.kept_whole.get(name := name_of(node.target), reason)
            log.debug("%s (%s) runs in PyTorch: %s", name, node.name, reason)
            fallbacks.append(Fallback.of(node, reason))
        log.debug("A graph has %d compiled parts", len(parts))
        compiled = sum(producer(node) is node for part in parts for node in part.operators)
        counts = compiled + len(fallbacks), compiled, len(parts)
        session().graphs.append(GraphReport(self.name, self.kind, *counts, fallbacks))


def _compiled(
    parts: Mapping[int, Part], options: Mapping[str, Any], refused: dict[Node, str]
) -> dict[int, Model] | None:
    """A model for each part, or None after adding to `refused` what stands in the way."""
    modules, models = {}, {}
    for at, part in parts.items():
        try:
            modules[at] = part.imported()
        except ModelError as error:
            refused |= dict.fromkeys(_culprits(part, error, refused), str(error))
    if len(modules) < len(parts):
        return None
    suspects = [parts[at] for at, mod in modules.items() if may_be_slow(mod)]
    if slow := {node: why for part in suspects for node, why in _slow_operators(part)}:
        refused |= slow
        return None
    for at, mod in modules.items():
        try:
            with warnings.catch_warnings(action="ignore", category=UnusedDonationWarning):
                models[at] = Model(mod, **options)
        except Exception as error:
            reason = f"regraft failed to compile them: {str(error).strip().splitlines()[0]}"
            log.warning("%d operators run in PyTorch: %s", len(parts[at].operators), reason)
            refused |= dict.fromkeys(parts[at].operators, reason)
            return None
    return models


def _slow_operators(part: Part) -> Iterator[tuple[Node, str]]:
    for node in (each for each in part.operators if producer(each) is each):
        alone = part.alone(node)
        with contextlib.suppress(ModelError):  # It may need what only its neighbours know.
            if alone.results and (reason := why_slow(alone.imported())):
                yield node, reason


def _culprits(part: Part, error: ModelError, refused: Mapping[Node, str]) -> list[Node]:
    """The node that the importer blames, or else all of them."""
    node = part.original(error.culprit)
    return part.operators if node is None or producer(node) in refused else [producer(node)]


class _Joiner:
    def __init__(self, partition: Partition) -> None:
        self._partition, self._graph = partition, Graph()
        self._values: dict[Node, Node] = {}

    def joined(
        self, root: GraphModule, parts: Mapping[int, Part], functions: Mapping[int, Function]
    ) -> Function:
        for at, nodes in self._partition.members().items():
            if at in parts:
                self._call(parts[at], functions[at])
            elif at % 2 == 0:
                for node in nodes:
                    self._value(node)
        self._graph.set_codegen(_BoxedCodeGen())  # It empties the list of arguments.
        return GraphModule(root, self._graph).forward  # type: ignore[no-any-return]

    def _value(self, node: Node) -> Node:
        if node not in self._values:
            self._values[node] = self._graph.node_copy(node, self._value)
        return self._values[node]

    def _call(self, part: Part, function: Function) -> None:
        call = self._graph.call_function
        inputs = [self._argument(each) for each in part.inputs] or [call(_nothing)]
        results = call(function, tuple(inputs))
        for at, node in enumerate(part.results):
            result, order = call(operator.getitem, (results, at)), axis_order(node.meta["val"])
            if order != sorted(order):
                result = call(laid_out, (result, order, bool(memory_order(node))))
            self._values[node] = result
        for old, new in part.updates.items():
            self._values[new] = self._values[old]

    def _argument(self, node: Node) -> Node:
        if isinstance(node.meta["val"], torch.Tensor):
            return self._permuted(self._value(node), memory_order(node))
        return self._graph.call_function(_as_tensor, (self._value(node),))

    def _permuted(self, tensor: Node, order: list[int] | None) -> Node:
        return self._graph.call_function(aten.permute.default, (tensor, order)) if order else tensor


def _nothing() -> torch.Tensor:
    """Stands for the inputs of a part that has none, whatever PyTorch's defaults are."""
    return torch.zeros(1, dtype=torch.float32, device="cpu")


def _as_tensor(size: int) -> torch.Tensor:
    return torch.tensor(size, dtype=torch.int64, device="cpu")
