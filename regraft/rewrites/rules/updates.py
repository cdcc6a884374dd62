"""Writes that go through a view, that change nothing, or that another write undoes."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from regraft.describing.indexed import Indexed, as_value, scatter, tensor_of
from regraft.describing.views import origin, trace
from regraft.describing.writes import Write, holds_old_element, is_used_once, writes_behind
from regraft.graph.value import INPUT, Value
from regraft.indexing.access import Access
from regraft.indexing.analysis.composition import Inverse, whole
from regraft.indexing.analysis.dependence import colliding_loops, is_bijective, shows_base
from regraft.indexing.analysis.tables import is_countable, offsets_touched
from regraft.indexing.nests import canonical, estimate
from regraft.indexing.operations import Gather, Scatter
from regraft.matcher import require, rule
from regraft.ops.emit import starting_value
from regraft.rewrites.rules.common import call, no_slower

_FURTHEST_OVERWRITTEN = 8
_MOST_COMPARED = 2**20


def _is_plain_assignment(write: Scatter) -> bool:
    return write.reduction == "update" and write.copies_base


@rule(scatter("write"))
def drop_idle_write(write: Scatter) -> Value | None:
    """x[i] = x[i], or a write of no elements -> x"""
    is_idle = write.iterations == 0
    if is_idle or (_is_plain_assignment(write) and holds_old_element(write.source, write)):
        return starting_value(write)
    return None


@rule(scatter("outer"))
def write_through_view(root: Value, outer: Scatter) -> dict[Value, Value] | None:
    """y = x[a]; y[i] = v; x[a] = y -> x[a, i] = v

    This is how `cache[layer][:, :, pos] = k` and every slice of several axes are exported.
    Whoever else reads y reads that part of the new x.
    """
    if not _is_plain_assignment(outer):
        return None
    path = list(trace(outer.source))
    source = path[-1]
    chain = _writes_since_read(source, outer)
    if not chain:
        return None
    inverse = Inverse.of(source, outer.loops)
    require(inverse, "only a part of what was written is put back")
    require(not colliding_loops(outer), "the part that is put back may overlap itself")
    assert inverse is not None
    readers = [*map(tensor_of, path), *(value for value, _ in chain)]
    require(
        not outer.target.guards or all(map(is_used_once, readers)),
        "the part has other readers, and its place in the tensor may be out of range",
    )
    changes, result = {}, as_value(outer.base)
    for value, inner in reversed(chain):
        target = inverse.carry(inner.target, outer.target)
        result = no_slower(replace(inner, shape=outer.shape, base=result, target=target), inner)
        everything = whole(value)
        part = inverse.carry(everything.source, replace(outer.target, tensor=result))
        changes[value] = Indexed(canonical(Gather(value.shape, everything.loops, part)))
    return changes | {root: result}


def _writes_since_read(source: Access, outer: Scatter) -> list[Write]:
    """The writes, latest first, that made `source` from the part that `outer` overwrites."""
    chain = []
    for value, inner in writes_behind(tensor_of(source)):
        chain.append((value, inner))
        start = replace(source, tensor=as_value(inner.base))
        if inner.copies_base and holds_old_element(start, outer):
            return chain
    return []


@rule(scatter("last"))
def drop_overwritten_write(root: Value, last: Scatter) -> dict[Value, Value] | None:
    """x[i] = a; x[i] = b -> x[i] = b"""
    if last.reduction != "update":
        return None
    chain = itertools.islice(writes_behind(root), _FURTHEST_OVERWRITTEN)
    for (_, later), (value, earlier) in itertools.pairwise(chain):
        if not is_used_once(value) or value in later.read_tensors:
            break
        if _covers(last, earlier):
            return {value: starting_value(earlier)}
    return None


def _covers(later: Scatter, earlier: Scatter) -> bool:
    is_same = (later.loops, later.target) == (earlier.loops, earlier.target)
    if is_same or is_bijective(later.target, later.loops):
        return True
    writes: Sequence[Scatter] = (earlier, later)
    if not all(_has_known_targets(write) for write in writes):
        return False
    small, large = (offsets_touched(write.target, write.loops, {}) for write in writes)
    return bool(np.isin(small, large).all())


def _has_known_targets(write: Scatter) -> bool:
    is_listed = not write.index_tensors and is_countable(write.target.indices, write.loops)
    return is_listed and estimate(write.iterations) <= _MOST_COMPARED  # Only saves time.


@rule(scatter("write"))
def drop_overwritten_base(write: Scatter) -> Value | None:
    """f(y)[:] = v -> a new tensor that holds v

    A parameter stays the base, so that it is still the result if it is donated.
    """
    is_computed = write.base is not None and origin(as_value(write.base)).op != INPUT
    return None if not is_computed or shows_base(write) else call(replace(write, base=None))


RULES = (drop_idle_write, write_through_view, drop_overwritten_write, drop_overwritten_base)
