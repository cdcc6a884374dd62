"""Writes that are spelled as a choice between two whole tensors."""

from regraft.describing.selections import pick_of
from regraft.describing.uniform import only_number
from regraft.graph.value import Value
from regraft.indexing.access import (
    Access,
    Outside,
    Result,
    broadcast_positions,
    checked,
    loops_over,
)
from regraft.indexing.analysis.composition import at_counters, broadcasts_to
from regraft.indexing.integers.algebra import Index
from regraft.indexing.operations import Scatter
from regraft.matcher import capture, op, require, rule, wildcard
from regraft.rewrites.rules.common import call

_mask, _chosen, _other = map(capture, ("mask", "chosen", "other"))
_one = wildcard().where(lambda value: only_number(value) == 1, "being one")


@rule(op.where(_mask, _chosen, _other))
def write_where_equal(root: Value, mask: Value, chosen: Value, other: Value) -> Value | None:
    """where(arange(n) == pos, v, x) -> x[pos] = v, which writes nothing if pos is not in [0, n)"""
    return _write_where(mask, root, chosen, other)


@rule(op.add(op.multiply(_other, op.subtract(_one, _mask)), op.multiply(_chosen, _mask)))
def blend_one_hot(root: Value, mask: Value, chosen: Value, other: Value) -> Value | None:
    """x * (1 - one_hot(pos)) + v * one_hot(pos) -> x[pos] = v, with `assume_finite`

    An infinity times zero is NaN, which the blend spreads and the write does not. The write also
    keeps a -0.0 that the sum would make 0.0.
    """
    return _write_where(mask, root, chosen, other)


def _write_where(mask: Value, root: Value, chosen: Value, other: Value) -> Value | None:
    if (pick := pick_of(mask, root.shape)) is None:
        return None
    values, base = (other, chosen) if pick.is_inverted else (chosen, other)
    require(base.shape == root.shape, f"`{base.name}` is broadcast, so there is nothing to save")
    require(broadcasts_to(values.shape, root.shape), f"`{values.name}` may not broadcast")
    axis, everywhere = pick.loop.position, loops_over(root.shape)
    loops = loops_over(1 if loop == pick.loop else loop.extent for loop in everywhere)
    counters: list[Index] = list(loops)
    renamed = dict(zip(everywhere, counters, strict=True))
    position = at_counters(Access(base, pick.position), renamed).offset
    counters[axis] = checked(position, root.shape[axis], pick.wraps, Outside.SKIP)
    source = Access.at(values, broadcast_positions(counters, values.shape))
    target = Access.at(Result(root.shape, root.dtype), counters)
    return call(Scatter(root.shape, loops, source, target, base))


RULES = (write_where_equal, blend_one_hot)
