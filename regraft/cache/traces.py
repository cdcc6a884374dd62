"""Keeps the graph that AOTAutograd traces from one of Dynamo's, where every size is static.

With symbolic sizes, tracing adds to Dynamo's guards, and so it cannot be skipped.
"""

import io
import operator
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.types import py_sym_types

from regraft.cache.digests import digest_of, toolchain
from regraft.cache.programs import described_call
from regraft.cache.store import Store, log

_FILE = "trace.pickle"
_META = ("val", "original_aten", "stack_trace")
_MOST_CONSTANT_BYTES = 1023


class Trace(NamedTuple):
    module: GraphModule
    notes: Any
    """What else tracing found out, in any form that can be pickled."""


@dataclass(frozen=True)
class Slot:
    """The place in the cache for the trace of one graph."""

    store: Store
    key: str

    @staticmethod
    def of(module: GraphModule, examples: Sequence[Any], *context: str) -> "Slot | None":
        """None if the cache is off, or if `module` does not say all about itself."""
        if (store := Store.open()) is None:
            return None
        try:
            parts = list(described_call(module, examples))
        except LookupError as reason:
            log.info("A traced graph is not kept: %s", reason)
            return None
        return Slot(store, digest_of("trace", toolchain(), *context, *parts))

    def read(self) -> Trace | None:
        if (entry := self.store.read(self.key)) is None:
            return None
        log.info("Found the traced graph in the cache")
        return _Reader(io.BytesIO(entry[_FILE])).trace()

    def write(self, trace: Trace) -> None:
        try:
            _Writer(file := io.BytesIO()).trace(trace)
        except (pickle.PicklingError, TypeError, AttributeError) as reason:
            log.info("A traced graph is not kept: %s", reason)
        else:
            self.store.write(self.key, {_FILE: file.getvalue()})


class _Writer(pickle.Pickler):
    """FX's own pickling drops the example values, from which the importer takes every type."""

    def trace(self, trace: Trace) -> None:
        nodes, held = trace.module.graph.nodes, trace.module.graph.find_nodes(op="get_attr")
        constants = {x.target: operator.attrgetter(x.target)(trace.module) for x in held}
        self.dump((len(nodes), constants, trace.notes))
        for node in nodes:
            meta = {key: node.meta[key] for key in _META if key in node.meta}
            self.dump(((node.op, node.target, node.args, node.kwargs, node.name), meta))

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, Node):
            return "node", value.name
        if isinstance(value, torch._ops.OpOverload):
            return "operator", str(value)
        if isinstance(value, FakeTensor) and _is_strided(value):
            place = tuple(value.shape), value.stride(), value.storage_offset()
            return "example", value.dtype, value.device, value.untyped_storage().nbytes(), place
        if isinstance(value, (FakeTensor, GraphModule, *py_sym_types)):
            raise pickle.PicklingError(f"it has a {type(value).__name__} that is not plain")
        if isinstance(value, torch.Tensor) and value.nbytes > _MOST_CONSTANT_BYTES:
            raise pickle.PicklingError("it has a large constant")
        return None


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_neg() or tensor.is_conj())


class _Reader(pickle.Unpickler):
    def trace(self) -> Trace:
        self._nodes, self._mode, graph = dict[str, Node](), FakeTensorMode(), Graph()
        count, constants, notes = self.load()
        for _ in range(count):
            fields, meta = self.load()
            self._nodes[fields[-1]] = node = graph.create_node(*fields)
            node.meta = meta
        return Trace(GraphModule(constants, graph), notes)

    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        match reference:
            case "node", name:
                return self._nodes[name]
            case "operator", name:
                return operator.attrgetter(name)(torch.ops)
            case _, dtype, device, stored_bytes, place:
                storage = torch.empty(stored_bytes // dtype.itemsize, dtype=dtype, device="meta")
                return FakeTensor(self._mode, storage.as_strided(*place), device)
