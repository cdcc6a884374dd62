"""Keeps the rules from losing a bounds check, or from delaying one past a visible write.

A rule that fuses a gather into a user, or drops a write, removes a kernel and its checks. That is
allowed only if another kernel still checks the same indices, before the next write into an input.
"""

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from regraft.describing.indexed import Indexed, arrays_of, as_value, described
from regraft.describing.views import RESHAPES, origin
from regraft.graph.graph import Graph
from regraft.graph.value import INPUT, Value
from regraft.indexing.access import Coordinate, Load, Outside, Tensor, extents
from regraft.indexing.analysis.tables import is_countable
from regraft.indexing.integers.algebra import Index, atoms, loops_in, product
from regraft.indexing.operations import Scatter
from regraft.indexing.ordering import Sort
from regraft.indexing.reference import Nest
from regraft.indexing.scalars import is_inside
from regraft.matcher import require
from regraft.rewrites.driver.replacing import Changes, fresh_values
from regraft.tvm_helpers.expressions import NESTED


class _Check(NamedTuple):
    """What a guard checks, whatever the loops around it are.

    A rule composes a guard with its user's addresses, which can only pick among the same indices.
    So if their number is the same, none is left out.
    """

    tensors: frozenset[Tensor]
    points: Index


class BoundsChecks:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    @functools.cached_property
    def _writes(self) -> list[int]:
        """The places of the visible writes. They are found once the operators have been lifted."""
        return sorted(map(_place_of, _visible_writes(self._graph)))

    def require_kept(self, changes: Changes) -> None:
        """Declines a rewrite that would lose or delay a check."""
        fresh = fresh_values(changes)
        for value in _removed(changes, fresh):
            is_rewritten = isinstance(new := changes.get(value), Indexed) and new in fresh
            for guard in () if is_rewritten else _guards(value):
                checkers = _other_checkers(guard, value, changes, fresh)
                is_kept = any(self._is_in_time(value, x) for x in checkers) or _always_holds(guard)
                require(is_kept, f"an index of `{value.name}` would not be checked in time")

    def _is_in_time(self, owner: Value, checker: Value) -> bool:
        """Whether no visible write lies after `owner` and before `checker`."""
        start, end = _place_of(owner), _place_of(checker)
        return bisect.bisect_left(self._writes, end) <= bisect.bisect_right(self._writes, start)


def _other_checkers(
    guard: Coordinate, owner: Value, changes: Changes, fresh: Sequence[Value]
) -> Iterator[Value]:
    """The values in whose places the check of `guard` is still made, once `owner` is gone."""
    wanted = _check_of(guard)
    for value in filter(_guards, fresh):
        old = _replaced_by(value, changes)
        # A reshape may restate the number of indices, in sizes that are checked to be equal.
        is_restated = old.operands[:1] == [owner] and old.op in RESHAPES
        if is_restated or wanted in map(_check_of, _guards(value)):
            yield old
    for tensor in itertools.islice(wanted.tensors, 1):
        for user in as_value(tensor).readers:
            if user is not owner and user not in changes and guard in _guards(user):
                yield user


def _guards(value: Value) -> list[Coordinate]:
    """The guards of `value` that can raise an error."""
    if not isinstance(value, Indexed) or value.operation.iterations == 0:
        return []
    return [guard for guard in value.operation.guards if guard.outside is not Outside.SKIP]


def _check_of(guard: Coordinate) -> _Check:
    tensors = frozenset(atom.tensor for atom in atoms(guard) if isinstance(atom, Load))
    return _Check(tensors, product(extents(loops_in(guard))))


def _always_holds(guard: Coordinate) -> bool:
    """Whether `guard` reads only constants that are in range, or a position from a sort."""
    if isinstance(guard.index, Load) and _sorted_length(guard.index.tensor) == guard.size:
        return True
    loops, arrays = tuple(loops_in(guard)), arrays_of(_check_of(guard).tensors)
    if arrays is None or not is_countable([guard], loops):
        return False
    return bool(Nest(loops, arrays, {}).is_valid(is_inside([guard])).all())


def _sorted_length(positions: Tensor) -> Index | None:
    value = origin(as_value(positions))
    if value.op == "argsort" and value.dtype == "int64" and value.known_shape:
        return value.shape[int(value.attrs["axis"])]
    return sort.axis.extent if (sort := described(value, Sort)) else None


def _removed(changes: Changes, fresh: Iterable[Value]) -> list[Value]:
    """The replaced values, and those that only they need."""
    used = {*changes.values(), *(source for value in fresh for source in value.inputs)}
    removed = dict.fromkeys(old for old in changes if old not in used)
    pending = list(removed)
    while pending:
        for source in pending.pop().inputs:
            stays = source in used or source.is_kept or len(source.readers) > len(removed)
            if not stays and source not in removed and removed.keys() >= source.readers.keys():
                removed[source] = None
                pending.append(source)
    return list(removed)


def _replaced_by(value: Value, changes: Changes) -> Value:
    """The old value in whose place a fresh one will be computed."""
    return next((old for old, new in changes.items() if new is value), max(changes, key=_place_of))


def _place_of(value: Value) -> int:
    """The slot of `value`. One without a slot is computed just before its first reader."""
    if value.slot is not None:
        return value.slot
    return min(map(_place_of, value.readers), default=2**62)


def _visible_writes(graph: Graph) -> Iterator[Value]:
    """The values that may come to overwrite an input, which the caller sees even after an error."""
    on_inputs: dict[Value, bool] = {}
    for value in graph.values:
        chain = []
        while value not in on_inputs and (write := described(value, Scatter)) and write.copies_base:
            chain.append(value)
            value = origin(as_value(write.base))
        is_visible = on_inputs.get(value, value.op in (INPUT, NESTED))
        on_inputs |= dict.fromkeys(chain, is_visible)
        yield from chain if is_visible else ()
    yield from (value for value in graph.values if value.op == NESTED)
