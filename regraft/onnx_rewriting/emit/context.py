"""The context in which a value is written, and the choice of the cheapest way to write it."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from regraft.graph.value import Value
from regraft.onnx_rewriting.emit.costs import Costs
from regraft.onnx_rewriting.emit.lowering import Lowering
from regraft.onnx_rewriting.emit.terms import Term, Unwritable, subterms

Way = Callable[[], Term | None]
"""One way to write something. It gives None if it does not apply."""


class Avoided(Unwritable):
    """An operator is avoided. Any other reason is reported first, as the user knows this one."""


@dataclass(frozen=True)
class Permissions:
    """What a new ScatterND may do, going by the nodes that it replaces and by the options."""

    may_race: bool = False
    """Whether an assignment to duplicate indices may leave any of the values, not the last."""
    may_reduce: bool = False
    """Whether it may have a reduction, which TensorRT lacks."""


@dataclass(frozen=True)
class Context:
    operand: Callable[[Value], Term]
    lower: Lowering
    costs: Costs
    opset: int
    avoid: Collection[str]
    permissions: Permissions

    def cheapest(self, ways: Iterable[Way]) -> Term:
        found: dict[Term, float] = {}
        refusals: list[Unwritable] = []
        for way in ways:
            try:
                if (written := way()) is not None:
                    found.setdefault(written, self.cost(written))
            except Unwritable as refusal:
                refusals.append(refusal)
        if found:
            return min(found, key=found.__getitem__)
        if all(isinstance(each, Avoided) for each in refusals):
            raise Avoided("every operator that can do this is avoided")
        reasons = (each.args for each in refusals if not isinstance(each, Avoided))
        raise Unwritable(*dict.fromkeys(reason for some in reasons for reason in some))

    def cost(self, written: Term) -> float:
        lowered = self.checked(written)
        return self.costs.of([lowered], returned=[lowered])

    def checked(self, written: Term) -> Term:
        """The lowered term, if it holds no operator that is avoided."""
        for each in subterms(written):
            self.require(each.op)
        return self.lower(written)

    def require(self, op: str) -> None:
        if op in self.avoid:
            raise Avoided(f"{op} is avoided")
