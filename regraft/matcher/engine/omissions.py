"""Optional inputs, which a node of an ONNX graph may leave out."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from regraft.graph.value import ABSENT, Value
from regraft.matcher.engine.node import Node
from regraft.matcher.engine.state import State, States


@dataclass(frozen=True, eq=False)
class Omissible(Node):
    """Matches an absent input, which no other node does, or one that matches `inner`."""

    inner: Node | None = None

    def ways(self, value: Value, state: State) -> States:
        return self._match(value, state)

    def _match(self, value: Value, state: State) -> States:
        if value.op == ABSENT:
            yield state
        elif self.inner is None:
            state.miss(value, "", "given", "no such input")
        else:
            yield from self.inner.ways(value, state)

    def children(self) -> Sequence[Node]:
        return () if self.inner is None else [self.inner]

    def always_binds(self) -> set[Hashable]:
        return set()

    def __str__(self) -> str:
        return "None" if self.inner is None else f"({self.inner} | None)"
