"""Makes a graph that a pattern probably matches. Whether it does is left to the matcher."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from regraft.graph.operators import find_operator
from regraft.graph.value import ABSENT, INPUT
from regraft.matcher.engine.association import ASSOCIATIVE, Regrouped
from regraft.matcher.engine.attributes import Array, AttributePattern
from regraft.matcher.engine.calls import Call
from regraft.matcher.engine.captures import Capture
from regraft.matcher.engine.constants import Constant
from regraft.matcher.engine.logic import Both, Either
from regraft.matcher.engine.node import USE_COUNT, Constrained, Narrowed, Node, Variant, walk
from regraft.matcher.engine.omissions import Omissible
from regraft.matcher.engine.sequences import Rest
from regraft.matcher.engine.structure import Chain, Together
from regraft.testing.soundness.graphs import constants
from regraft.testing.soundness.graphs.attributes import Draw, fitted
from regraft.testing.soundness.graphs.choices import Invalid
from regraft.testing.soundness.graphs.draws import Draws
from regraft.testing.soundness.graphs.site import Site
from regraft.testing.soundness.graphs.terms import (
    Program,
    Shape,
    Term,
    constant,
)
from regraft.testing.soundness.graphs.vocabulary import Vocabulary, surrounded
from regraft.testing.soundness.graphs.wants import Want
from regraft.tvm_helpers.expressions import CONSTANT, LITERAL, TUPLE, TUPLE_ITEM

_MOST_ELEMENTS = 2000
"""In a tensor whose sizes the pattern does not state."""


class Generator:
    """Makes one graph."""

    def __init__(self, pattern: Node, vocabulary: Vocabulary, draws: Draws) -> None:
        self.version = vocabulary.version(pattern, draws)
        self.vocabulary = vocabulary
        self.names: dict[str, Any] = {}
        """What each name of the pattern stands for: a term, an attribute or a size."""
        self.earlier: dict[str, list[Any]] = defaultdict(list)
        """The values that each attribute has had."""
        self._pattern, self._draws = pattern, draws
        self._made: dict[Node, Term] = {}
        self._leaves: list[Term] = []
        self._outputs: list[Term] = []
        self._regroups = False

    def program(self) -> Program:
        draws = self._draws

        def computed(want: Want) -> Term:
            return self.term(self.vocabulary.any_call(draws, is_root=True), want, draws)

        root = self.term(self._pattern, Want(fixed=computed), draws)
        return surrounded([root, *self._outputs], self.vocabulary, draws, self.version)

    def term(self, node: Node | None, want: Want, draws: Draws) -> Term:
        """A term for `node`, which is the same wherever that appears. None matches anything."""
        if node is None:
            return self._free(want, draws)
        if node not in self._made:
            self._made[node] = self._new(node, want, draws)
        return self._made[node]

    def afresh(
        self, node: Node | None, want: Want, draws: Draws, given: Mapping[Node, Term] | None = None
    ) -> Term:
        """As `term`, for one link of a chain or item of a list: only names have to agree."""
        before = self._made
        self._made = {**before, **(given or {})}
        term = self.term(node, want, draws)
        self._made = before
        return term

    def is_made(self, node: Node | None) -> bool:
        while isinstance(node, Narrowed) and node not in self._made:
            node = node.inner
        return node in self._made or (isinstance(node, Capture) and node.name in self.names)

    def _new(self, node: Node, want: Want, draws: Draws) -> Term:
        match node:
            case Call():
                return self._call(node, want, draws)
            case Capture(name, inner):
                if name not in self.names:
                    self.names[name] = self.term(inner, want.having(name=name), draws)
                return _as_term(self.names[name])
            case Constant():
                return self._constant(node, want, draws)
            case Either(choices):
                at = draws.pick("choice", range(len(choices)))
                return self.term(choices[at], want, draws.within(f"|{at}"))
            case Both(first, second):
                loose, tight = sorted(
                    (first, second), key=lambda each: each.root_operators() is not None
                )

                def make(refined: Want) -> Term:
                    return self.term(tight, refined.having(fixed=want.fixed), draws)

                return self.term(loose, want.having(fixed=make), draws.within("&"))
            case Omissible(inner):
                is_absent = inner is None or (
                    not want.fixed and draws.pick("absent", (True, False))
                )
                return Term(ABSENT) if is_absent else self.term(inner, want, draws)
            case Constrained():
                return self._constrained(node, want, draws)
            case Variant(inner, originals):
                made = [self._made[each] for each in originals if each in self._made]
                term = made[0] if made else self.term(inner, want, draws)
                self._made |= dict.fromkeys(originals, term)
                return term
            case Narrowed(inner):
                self._regroups |= isinstance(node, Regrouped)
                return self.term(inner, want, draws)
            case Chain(link, below, end, at_least, at_most):
                term = self.term(end, want, draws.within("end"))
                for at in range(
                    draws.pick("links", range(at_least, min(at_least + 3, at_most) + 1))
                ):
                    term = self.afresh(link, want, draws.within(at), {below: term})
                return term
            case Together(roots):
                first_root, *others = (
                    self.term(root, want, draws.within(at)) for at, root in enumerate(roots)
                )
                self._outputs += others
                return first_root
        return self._free(want, draws)

    def _call(self, node: Call, want: Want, draws: Draws) -> Term:
        if self._regroups and node.operator.name in ASSOCIATIVE:
            node = _regrouped(node, draws)
        node = self.vocabulary.meant(node)
        # A proof has to try every way to make an operand, not only those that a hint leads to.
        want = want.having(name="", fixed=None, shape=None if draws.choices.bound else want.shape)
        site = Site(self, node, want, draws)
        try:
            if node.operator.name == TUPLE:
                return site.fields()
            if node.operator.name == TUPLE_ITEM:
                of = site.operand(0, want.having(field=lambda at, earlier: want))
                return of.item(site.attr("index", range(len(of.fields))))
            return self.vocabulary.draw(site)
        except (IndexError, ValueError, ZeroDivisionError) as error:
            # The pattern states an axis or a size that the operands do not have.
            raise Invalid(f"{node.operator.name} does not fit its operands") from error

    def _constrained(self, node: Constrained, want: Want, draws: Draws) -> Term:
        own = draws.within(node.subject)

        def fit(draw: Draw) -> Any:
            return fitted(node.wanted, draw, own, self.names)

        known = dict(self.names)
        if node.subject == "dtype":
            want = want.having(dtype=fit(lambda: own.dtype(wanted=want.dtype)))
        elif node.subject == "rank":
            rank = fit(lambda: own.rank(*want.ranks) if want.shape is None else len(want.shape))
            want = want.having(shape=_of_rank(want.shape, rank, own), ranks=(rank, rank))
        elif node.subject == "shape":
            ranks = _stated_rank(node.wanted) or want.ranks
            shape = fit(lambda: own.shape(*ranks) if want.shape is None else want.shape)
            want = want.having(shape=tuple(shape))
        elif node.subject == "value":
            return Term(LITERAL, value=fit(lambda: self._free(want, draws).value))
        term = self.term(node.inner, want, draws)
        if node.subject == "shape" and term.dtype and term.shape != want.shape:
            for name in node.wanted.names() - known.keys():
                self.names.pop(name, None)
            fit(lambda: term.shape)
        if node.subject == USE_COUNT:
            others = range(fit(lambda: own.vary("users", (1, 2, 3))) - 1)
            self._outputs += [self.vocabulary.user(term, self.version) for _ in others]
        return term

    def _free(self, want: Want, draws: Draws) -> Term:
        """A term for a wildcard: mostly an input, else a constant, a shared value or a call."""
        if want.fixed:
            return want.fixed(want.having(fixed=None))
        if want.field:
            return self._call(Call(find_operator(TUPLE)), want, draws)
        shape, dtype = self._type(want, draws)
        kinds = ["input"] * 20 + ["constant"] * 2 + ["shared", "computed"]
        if draws.place.count("computed") < 2 and draws.choices.sometimes("deep", 10):
            kinds += ["computed"] * 12 + ["shared"] * 12
        has_weights = bool(self._leaves) and draws.choices.sometimes("weights", 8)
        match "constant" if has_weights else draws.vary("leaf", kinds):
            case "constant":
                return self._constant(Constant(None), want, draws)
            case "computed":
                call = self.vocabulary.any_call(draws, is_root=False)
                term = self.term(call, want.having(shape=shape), draws.within("computed"))
                if want.shape in (None, term.shape) and want.dtype in (None, term.dtype):
                    return term
            case "shared" if alike := self._alike(shape, dtype):
                return alike[-1]
        return self._leaf(Term(INPUT, shape=shape, dtype=dtype), want)

    def _alike(self, shape: Shape, dtype: str) -> list[Term]:
        return [each for each in self._leaves if (each.shape, each.dtype) == (shape, dtype)]

    def _type(self, want: Want, draws: Draws) -> tuple[Shape, str]:
        shape = draws.shape(*want.ranks) if want.shape is None else want.shape
        is_large = math.prod(shape) > _MOST_ELEMENTS and not _states_sizes(self._pattern)
        if is_large or min(shape, default=0) < 0:
            raise Invalid(f"the shape {shape} will not do")
        return shape, want.dtype or draws.dtype()

    def _constant(self, node: Constant, want: Want, draws: Draws) -> Term:
        if want.fixed and (fixed := want.fixed(want.having(fixed=None))).op in (LITERAL, CONSTANT):
            if node.wanted is None:
                return fixed
            if fixed.op == LITERAL:
                return Term(LITERAL, value=node.wanted.item())
            want = want.having(shape=fixed.shape, dtype=fixed.dtype)
        shape, dtype = self._type(want, draws)
        if node.wanted is not None:
            array = constants.stated(draws, node, shape, dtype)
        elif (alike := [each for each in self._alike(shape, dtype) if each.op == CONSTANT]) and (
            draws.sometimes("again", 6)
        ):
            array = alike[-1].value
        else:
            array = constants.elements(draws, shape, dtype, want)
        term = self._leaf(constant(array), want)
        if node.may_be_computed and draws.sometimes("computed", 2):
            return self.vocabulary.computed(term, self.version)
        return term

    def _leaf(self, term: Term, want: Want) -> Term:
        taken = {each.name for each in self._leaves} | self._pattern.names()
        spare = (f"{'x' if term.op == INPUT else 'c'}{at}" for at in range(len(taken) + 1))
        is_usable = want.name.isidentifier() and all(
            each.name != want.name for each in self._leaves
        )
        name = want.name if is_usable else next(each for each in spare if each not in taken)
        self._leaves.append(replace(term, name=name))
        return self._leaves[-1]


def _as_term(item: Any) -> Term:
    if not isinstance(item, Term):
        raise Invalid("one name stands for a value and for an attribute")
    return item


def _of_rank(shape: Shape | None, rank: int, draws: Draws) -> Shape | None:
    """`shape` with leading axes added or dropped."""
    if shape is None:
        return None
    return draws.sizes(rank - len(shape)) + shape[max(len(shape) - rank, 0) :]


def _stated_rank(shape: AttributePattern) -> tuple[int, int] | None:
    if isinstance(shape, Array) and not any(isinstance(each, Rest) for each in shape.items):
        return len(shape.items), len(shape.items)
    return None


@functools.lru_cache(maxsize=16)
def _states_sizes(pattern: Node) -> bool:
    shapes = (each for each in walk(pattern) if isinstance(each, Constrained))
    return any(
        each.subject == "shape" and any(map(str.isdigit, str(each.wanted))) for each in shapes
    )


def _regrouped(call: Call, draws: Draws) -> Call:
    """A sum or a product with its terms grouped in another way."""

    def terms_of(node: Node | Rest) -> list[Node | Rest]:
        if isinstance(node, Call) and node.operator == call.operator and node.operands:
            return [term for each in node.operands for term in terms_of(each)]
        return [node]

    terms = terms_of(call)
    if len(terms) < 3 or any(isinstance(each, Rest) for each in terms):
        return call
    if not draws.sometimes("regrouped", 2):
        return call
    while len(terms) > 2:
        pair = [
            terms.pop(draws.pick(f"term {len(terms)} {at}", range(len(terms)))) for at in (0, 1)
        ]
        terms.append(replace(call, operands=tuple(pair)))
    return replace(call, operands=tuple(terms))
