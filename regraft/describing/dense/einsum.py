"""Einstein's summation, and the outer product."""

import functools
from collections.abc import Sequence

from regraft.describing.dense.elements import Describer, element, expect, shape_of, widened
from regraft.graph.value import Value
from regraft.indexing.integers.algebra import Index, Loop
from regraft.indexing.scalars import Scalar, apply, cast, reduced
from regraft.tvm_helpers.expressions import TUPLE

Labels = list[str | int]
"""A letter for each axis. Those of an ellipsis are numbered from its end."""


def labels_in(term: str, rank: int) -> Labels:
    """There are `rank` of them, unless `term` does not suit that rank."""
    before, dots, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank if dots else 0, 0), *after]


def _labels(term: str, rank: int) -> Labels:
    expect(len(labels := labels_in(term, rank)) == rank)
    return labels


def _summed(call: Value, loops: Sequence[Loop], equation: str, operands: Sequence[Value]) -> Scalar:
    expect(call.dtype != "bool" and all(x.dtype == call.dtype for x in operands))
    terms, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(x for x in sorted(terms) if x.isalpha() and terms.count(x) == 1)
    expect(len(terms.split(",")) == len(operands))
    labels = [
        _labels(term, len(shape_of(x))) for term, x in zip(terms.split(","), operands, strict=True)
    ]
    kept = dict(zip(_labels(result, len(loops)), loops, strict=True))
    sizes: dict[str | int, Index] = {label: loop.extent for label, loop in kept.items()}
    for own, x in zip(labels, operands, strict=True):
        for label, size in zip(own, x.shape, strict=True):
            expect(size == 1 or sizes.setdefault(label, size) == size)
    summed = [label for label in sizes if label not in kept]

    def term(inner: Sequence[Loop]) -> Scalar:
        counters = kept | dict(zip(summed, inner, strict=True))
        factors = (
            widened(element(x, [counters.get(label, 0) for label in own]))
            for own, x in zip(labels, operands, strict=True)
        )
        return functools.reduce(functools.partial(apply, "multiply"), factors)

    return cast(reduced("add", [sizes[label] for label in summed], term), call.dtype)


def _einsum(call: Value, loops: Sequence[Loop]) -> Scalar:
    expect(call.operands[0].op == TUPLE)
    return _summed(call, loops, call.attrs["subscripts"], call.operands[0].operands)


DESCRIBERS: dict[str, Describer] = {
    "einsum": _einsum,
    "outer": lambda call, loops: _summed(call, loops, "i,j->ij", call.operands),
}
