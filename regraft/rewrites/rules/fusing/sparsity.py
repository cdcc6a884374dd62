"""Products that skip the rows which are known to be zero."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from regraft.describing.dense import computation_of
from regraft.describing.indexed import Indexed, as_value, described, is_indexed
from regraft.graph.value import Value
from regraft.indexing.access import Access, extents, is_stored
from regraft.indexing.analysis.composition import nests_coordinates
from regraft.indexing.fusion.inlining import inlined
from regraft.indexing.fusion.products import Product, products_in
from regraft.indexing.integers.algebra import Index, Loop, product
from regraft.indexing.nests import canonical, estimate
from regraft.indexing.operations import Gather
from regraft.indexing.scalars import (
    Apply,
    Scalar,
    accesses_in,
    apply,
    at_iteration,
    map_folds,
    number,
    reduced,
)
from regraft.matcher import require, rule
from regraft.rewrites.rules.fusing.fusion import COMPUTED
from regraft.tvm_helpers.expressions import TUPLE

# A branch that is mispredicted costs as much as this many multiplications.
_FEWEST_SKIPPED = 256


@rule(COMPUTED)
def skip_missing_rows(root: Value) -> Value | None:
    """where(i >= 0, x[i], 0) @ w -> the sum over those i that are there

    This is a sparse convolution. `w` has to be a finite constant, since 0 * inf is NaN.
    """
    sources = [x for x in _own_operands(root) if is_indexed(x)]
    user = computation_of(root) if sources else None  # Only saves time.
    if user is None or user.body.height != 1:
        return None
    for source in sources:
        producer = described(source, Gather)
        if producer is None or not _is_zero_if_missing(producer) or source in user.index_tensors:
            continue
        fused = inlined(user, source, producer)
        for each in () if nests_coordinates(fused) else products_in(fused):
            if each.selector is None and (total := _skipping(each)):
                return Indexed(_with_total(fused, total))
    return None


def _own_operands(user: Value) -> Iterator[Value]:
    """The operands that nothing else uses, seen through the tuple of an einsum."""
    for each in (x for x in user.operands if x.only_user is user and not x.is_kept):
        yield from _own_operands(each) if each.op == TUPLE else [each]


def _with_total(gather: Gather, total: Scalar) -> Gather:
    return canonical(replace(gather, body=map_folds(gather.body, lambda _: total)))


def _choice_in(body: Scalar) -> tuple[Scalar, Scalar, Scalar] | None:
    """The operands of a `where`, one of whose arms is zero."""
    if not isinstance(body, Apply) or body.function != "where":
        return None
    condition, then, otherwise = body.operands
    return (condition, then, otherwise) if number(0, body.dtype) in (then, otherwise) else None


def _is_zero_if_missing(producer: Gather) -> bool:
    """Whether its indices themselves say where it is zero."""
    if producer.body.height or (choice := _choice_in(producer.body)) is None:
        return False
    return any(x.tensor in producer.index_tensors for x in accesses_in(choice[0]))


def _is_finite(access: Access) -> bool:
    array = as_value(access.tensor).array if is_stored(access.tensor) else None
    return array is not None and bool(np.isfinite(array).all())


def _skipping(each: Product) -> Scalar | None:
    """The sum of `each` in two levels, the inner one under the condition."""
    if (choice := _choice_in(each.left)) is None:
        return None
    (condition, then, otherwise), zero = choice, number(0, each.total.dtype)
    outer = [loop for loop in each.total.loops if loop in condition.free_loops]
    inner = [loop for loop in each.total.loops if loop not in outer]
    skipped = estimate(product(extents([*inner, each.column])))
    if not outer or not inner or skipped < _FEWEST_SKIPPED or not isinstance(each.right, Access):
        return None
    require(_is_finite(each.right), "its weights are not finite constants")
    if then == zero:
        condition, then = apply("invert", condition), otherwise

    def part(rows: Sequence[Loop]) -> Scalar:
        at: dict[Loop, Index] = dict(zip(outer, rows, strict=True))

        def term(steps: Sequence[Loop]) -> Scalar:
            counters = at | dict(zip(inner, steps, strict=True))
            return at_iteration(apply("multiply", then, each.right), counters)

        return apply(
            "where", at_iteration(condition, at), reduced("add", extents(inner), term), zero
        )

    return reduced("add", extents(outer), part)
