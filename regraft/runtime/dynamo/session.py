"""What the back end remembers until `torch.compiler.reset()`."""

from typing import TYPE_CHECKING

from torch._dynamo.eval_frame import cached_backends
from torch.utils.weak import WeakIdKeyDictionary

if TYPE_CHECKING:
    from regraft.runtime.dynamo.report import GraphReport


class Session:
    def __init__(self) -> None:
        self.snapshots = WeakIdKeyDictionary()
        """The copy of each frozen parameter."""
        self.graphs: list[GraphReport] = []


def session() -> Session:
    """It lies in a table of Dynamo's own, which a reset empties."""
    return cached_backends.setdefault(id(Session), Session())  # type: ignore[no-any-return]
