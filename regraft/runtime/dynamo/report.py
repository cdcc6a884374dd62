"""Says what share of each graph regraft compiled, what stays in PyTorch, and why."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from torch._dynamo.utils import graph_break_reasons
from torch.fx import Node

from regraft.frontends.torch.registry import name_of
from regraft.runtime.dynamo.session import session


class Fallback(NamedTuple):
    """Work that runs in PyTorch, the user's line that asks for it, and the reason."""

    what: str
    where: str
    why: str

    @staticmethod
    def of(node: Node, why: str) -> "Fallback":
        places = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
        own = [each for each in places if "/torch/" not in each[0]] or places
        return Fallback(name_of(node.target), ":".join(own[-1]) if own else "", why)

    def __str__(self) -> str:
        return f"{self.what}{f' at {self.where}' if self.where else ''}: {self.why}"


@dataclass
class GraphReport:
    name: str
    """The function that Dynamo traced, and its place."""
    kind: str
    """Either "inference", "forward" or "backward"."""
    operators: int = 0
    """How many the graph has, not counting views and sizes."""
    compiled: int = 0
    parts: int = 0
    """The compiled functions, between which PyTorch runs the rest."""
    fallbacks: list[Fallback] = field(default_factory=list)

    @property
    def share(self) -> float:
        return self.compiled / self.operators if self.operators else 1.0

    def __str__(self) -> str:
        parts = f"{self.parts} part{'s' * (self.parts != 1)}"
        head = f"{self.compiled} of {self.operators} operators ({self.share:.0%}) in {parts}"
        return "\n".join([f"{self.name}, {self.kind}: compiled {head}", *_lines(self.fallbacks)])


@dataclass(frozen=True)
class Report:
    graphs: list[GraphReport]
    breaks: list[Fallback]
    """What Dynamo did not trace, and so never gave to regraft."""

    def __str__(self) -> str:
        lines = [str(each) for each in self.graphs] or ["regraft has compiled no graph"]
        if self.breaks:
            lines += ["Between graphs, since Dynamo does not trace it:", *_lines(self.breaks)]
        return "\n".join(lines)

    __repr__ = __str__


def _lines(fallbacks: list[Fallback]) -> list[str]:
    counts = Counter(fallbacks).items()
    return [f"  in PyTorch: {f'{n} x ' if n > 1 else ''}{each}" for each, n in counts]


def backend_report() -> Report:
    """What the torch.compile back end has done with each graph that has run. Print it.

    It covers the process since the last `torch.compiler.reset()`.
    """
    breaks = []
    for each in graph_break_reasons:
        if each.reason == "step_unsupported":  # It only follows the break that has the reason.
            continue
        place = each.user_stack[-1] if each.user_stack else None
        what = re.search(r"Developer debug context: (.{1,80})", each.reason)
        why = re.search(r"Explanation: (.+)", each.reason) or re.search(r"(.*)", each.reason)
        where = f"{place.filename}:{place.lineno}" if place else ""
        breaks.append(Fallback(what[1] if what else "Python", where, why[1] if why else ""))
    return Report(list(session().graphs), list(dict.fromkeys(breaks)))
