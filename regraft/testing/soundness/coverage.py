"""Which parts of a pattern took part in a rewrite."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from regraft.graph.value import Value
from regraft.matcher import Match, Pattern
from regraft.matcher.engine.attributes import AttributePattern, OneOf, Reading, read_attribute
from regraft.matcher.engine.calls import Call
from regraft.matcher.engine.captures import Capture
from regraft.matcher.engine.logic import Either
from regraft.matcher.engine.node import Constrained, Node, walk
from regraft.matcher.engine.sequences import Rest
from regraft.matcher.engine.state import State
from regraft.matcher.engine.structure import Chain

_LONGEST = 100


@dataclass(frozen=True)
class _Part:
    label: str
    is_in: Callable[[Match], bool]


class Coverage:
    """Tracks which alternatives of a pattern, in `a | b` and in `one_of`, have not yet matched."""

    def __init__(self, pattern: Node) -> None:
        self._repeated = {each for node in walk(pattern) for each in _repeated_in(node)}
        self._idle = [part for node in walk(pattern) for part in self._parts_of(node)]

    @property
    def unexercised(self) -> tuple[str, ...]:
        labels = dict.fromkeys(part.label for part in self._idle)
        return tuple(each if len(each) <= _LONGEST else f"{each[:_LONGEST]}..." for each in labels)

    def add(self, match: Match) -> None:
        self._idle = [part for part in self._idle if not part.is_in(match)]

    def _values(self, node: Node, match: Match) -> list[Value]:
        """What `node` matched. A match keeps no repeated nodes, so those are matched again."""
        if Pattern(node) in match:
            return [match[Pattern(node)]]
        near = (each for call in match.calls for each in (call, *call.operands))
        return (
            [each for each in near if any(node.ways(each, State({})))]
            if node in self._repeated
            else []
        )

    def _parts_of(self, node: Node) -> Iterator[_Part]:
        if isinstance(node, Either):
            for choice in (each for each in node.choices if not isinstance(each, Either)):
                yield _Part(str(choice), partial(self._has_matched, choice))
        elif isinstance(node, Constrained):
            yield from self._options(
                node, f"{node.subject} of {node.inner}", node.wanted, node.read
            )
        elif isinstance(node, Call):
            for name, wanted in node.attrs:
                subject = f"{name} of {node.operator.name}"
                yield from self._options(node, subject, wanted, partial(read_attribute, name))

    def _has_matched(self, node: Node, match: Match) -> bool:
        return bool(self._values(node, match))

    def _options(
        self, node: Node, subject: str, wanted: object, read: Callable[[Value], Reading | None]
    ) -> Iterator[_Part]:
        def is_in(choice: AttributePattern, match: Match) -> bool:
            readings = filter(None, map(read, self._values(node, match)))
            return any(any(choice.match_attribute(each, State({}))) for each in readings)

        wanted = wanted.inner if isinstance(wanted, Capture) else wanted
        for choice in wanted.choices if isinstance(wanted, OneOf) else ():
            yield _Part(f"{choice} as the {subject}", partial(is_in, choice))


def _repeated_in(node: Node) -> Iterator[Node]:
    if isinstance(node, Chain):
        yield from walk(node.link)
    for operand in node.operands or () if isinstance(node, Call) else ():
        if isinstance(operand, Rest) and operand.each is not None:
            yield from walk(operand.each)
