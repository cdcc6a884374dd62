"""The interface through which a signature draws the operands and attributes of one call."""

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from regraft.matcher.engine.calls import Call
from regraft.matcher.engine.constants import Constant
from regraft.matcher.engine.node import Constrained, Node, walk
from regraft.matcher.engine.sequences import Rest
from regraft.testing.soundness.graphs.attributes import Draw, fitted
from regraft.testing.soundness.graphs.choices import Invalid
from regraft.testing.soundness.graphs.draws import DTYPES, Draws, is_among
from regraft.testing.soundness.graphs.terms import (
    Shape,
    Term,
    tuple_of,
)
from regraft.testing.soundness.graphs.wants import Want
from regraft.tvm_helpers.expressions import CONSTANT

if TYPE_CHECKING:
    from regraft.testing.soundness.graphs.generator import Generator


class Site(Draws):
    """One call in a pattern, whose operands and attributes are being drawn."""

    def __init__(self, generator: "Generator", call: Call, want: Want, draws: Draws) -> None:
        super().__init__(draws.choices, draws.hints, draws.place)
        self.op, self.pattern, self.want = call.operator.name, call, want
        self.version = generator.version
        self.attrs: dict[str, Any] = {}
        self._generator = generator
        self._nodes: list[tuple[Node | None, bool]] | None = None

    def count(self, options: Sequence[int]) -> int:
        """The number of operands. If the pattern leaves it open, it is one of `options`."""
        if self._nodes is None:
            patterns = self.pattern.operands or (Rest(),)
            stated = sum(isinstance(each, Node) for each in patterns)
            rests = len(patterns) - stated
            counts = [each for each in options if each >= stated] or [stated]
            spare = self.pick("operands", counts) - stated if rests else 0
            self._nodes = []
            for at, each in enumerate(patterns):
                if isinstance(each, Node):
                    self._nodes.append((each, False))
                else:
                    rests -= 1
                    taken = self.pick(f"rest {at}", range(spare + 1)) if rests else spare
                    spare -= taken
                    self._nodes += [(each.each, True)] * taken
        return len(self._nodes)

    def node(self, at: int) -> Node | None:
        count = self.count([at + 1])
        return self._nodes[at][0] if self._nodes and at < count else None

    def operand(self, at: int, want: Want) -> Term:
        node = self.node(at)
        is_repeated = bool(self._nodes and node and self._nodes[at][1])
        make = self._generator.afresh if is_repeated else self._generator.term
        return make(node, want, self.within(at))

    def tensor(self, at: int, shape: Shape | None, dtype: str | None, **more: Any) -> Term:
        term = self.operand(at, Want(shape, dtype, **more))
        if not term.dtype:
            raise Invalid(f"operand {at} of {self.op} is no tensor")
        return term

    def data(
        self,
        among: Sequence[str] = DTYPES,
        least: int = 0,
        most: int = 5,
        shape: Shape | None = None,
        at: int = 0,
    ) -> Term:
        """The operand that the result takes its dtype from, with a rank from `least` to `most`."""
        shape = shape if shape is not None and least <= len(shape) <= most else None
        ranks = max(least, min(self.want.ranks[0], most)), min(most, max(self.want.ranks[1], least))
        more = {"limit": self.want.limit, "is_positive": self.want.is_positive, "ranks": ranks}
        term = self.tensor(at, shape, self.dtype(among, self.want.dtype), **more)
        if not is_among(term.dtype, among) or term.rank < least:
            raise Invalid(f"{self.op} takes no {term.dtype} of rank {term.rank}")
        return term

    def fields(self) -> Term:
        terms: list[Term] = []
        for at in range(self.count(self.want.counts)):
            terms.append(
                self.operand(at, self.want.field(at, terms) if self.want.field else Want())
            )
        return tuple_of(terms)

    @property
    def target(self) -> Shape | None:
        """The shape that is wanted of the result, if the first operand can still be chosen."""
        return None if self.is_made(0) else self.want.shape

    def is_made(self, at: int) -> bool:
        return self._generator.is_made(self.node(at))

    def in_turn(self, positions: Iterable[int]) -> list[int]:
        """Sorts operands so that those that cannot adapt to the others are made first."""
        return sorted(
            positions, key=lambda at: (self.is_made(at), _specificity(self.node(at))), reverse=True
        )

    def is_computed(self, at: int) -> bool:
        node = self.node(at)
        return node is not None and node.depth() > 0

    def is_constant(self, at: int) -> bool:
        node = self.node(at)
        return node is not None and node.root_operators() == frozenset([CONSTANT])

    def is_free(self, name: str) -> bool:
        """Whether an attribute can have another value than its default."""
        return name not in self.pattern.unmentioned

    def attr(self, name: str, draw: Draw | Sequence[Any]) -> Any:
        """An attribute: as the pattern states it, or drawn, or the default if it is not named."""
        if not self.is_free(name) or name not in self.pattern.operator.attributes:
            return self.pattern.operator.defaults.get(name)
        if name not in self.attrs:
            earlier, own = self._generator.earlier[name], self.within(name)

            def drawn() -> Any:
                new = draw() if callable(draw) else self.pick(name, draw)
                is_alike = earlier and type(earlier[-1]) is type(new)
                return earlier[-1] if is_alike and own.sometimes("again", 5) else new

            stated = dict(self.pattern.attrs).get(name)
            self.attrs[name] = fitted(stated, drawn, own, self._generator.names)
            earlier.append(self.attrs[name])
        return self.attrs[name]

    def axis_attr(self, rank: int) -> Any:
        """The attribute `axis`, of a tensor with this rank."""
        return self.attr("axis", lambda: self.axis(rank))

    def flags(self, *names: str) -> None:
        for name in names:
            self.attr(name, (False, True))

    def call(self, *operands: Term) -> Term:
        return self.other(self.op, *operands, **self.attrs)

    def other(self, op: str, /, *operands: Term, **attrs: Any) -> Term:
        """A call of another operator."""
        return self._generator.vocabulary.call(op, operands, attrs, self.version)

    def instead(self, call: Call) -> Term:
        """A term for another pattern, to stand in the place of this one."""
        return self._generator.term(call, self.want, self.within("as"))


@functools.lru_cache(maxsize=1024)
def _specificity(node: Node | None) -> int:
    """How much a pattern says about its value. A constant adapts best, unless it is an array."""
    nodes = list(walk(node)) if node else []
    if node and node.root_operators() == frozenset([CONSTANT]):
        arrays = (each.wanted for each in nodes if isinstance(each, Constant))
        return 1 if any(each is not None and each.ndim for each in arrays) else -1
    return sum(isinstance(each, Call | Constrained) for each in nodes)
