"""What a pattern found."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from regraft.graph.conditions import for_user
from regraft.graph.value import Value
from regraft.matcher.engine.node import Handle


@dataclass(frozen=True)
class Match:
    """`match["name"]` is a capture, and `match[pattern]` the value that a sub-pattern matched."""

    roots: tuple[Value, ...]
    calls: tuple[Value, ...]
    """The calls that the pattern looked into, each once."""
    function: str = ""
    _bound: Mapping[Any, Any] = field(default_factory=dict, repr=False)

    @property
    def root(self) -> Value:
        return self.roots[0]

    @property
    def captures(self) -> dict[str, Any]:
        return {key: for_user(item) for key, item in self._bound.items() if isinstance(key, str)}

    def __getitem__(self, key: str | Handle) -> Any:
        if key not in self:
            raise KeyError(f"{key} took no part in this match, which has {list(self.captures)}")
        return for_user(self._bound[_key(key)])

    def __contains__(self, key: str | Handle) -> bool:
        """Whether a name or a sub-pattern took part, as that of an alternative may not."""
        return _key(key) in self._bound


def _key(key: str | Handle) -> Hashable:
    return key.node if isinstance(key, Handle) else key
