"""A `Group` as one counting sort."""

from dataclasses import replace

from tvm import tirx

from regraft.indexing.access import Result, extents
from regraft.indexing.operations import Gather
from regraft.indexing.ordering import Group
from regraft.indexing.scalars import cast
from regraft.kernels.code import int64
from regraft.kernels.cpu.counting import Counters, Team
from regraft.kernels.cpu.emit.emitter import emit
from regraft.kernels.cpu.evaluation.vectors import Vectors
from regraft.kernels.cpu.loops import quotient
from regraft.kernels.cpu.ordering.keys import is_monotonic
from regraft.kernels.cpu.schedules.choice import Scheduler
from regraft.kernels.cpu.scratch import Array, Scratch, type_to_count

_BYTES_PER_ITEM = 8


def emit_group(group: Group, start: Vectors, result: Array) -> str:
    code, scope = start.code, start.scope
    items = code.let("items", scope.value(group.iterations))
    buckets = code.let("buckets", scope.value(group.count + 1))
    order, least_share = result.after(buckets), start.machine.worth_threads // _BYTES_PER_ITEM
    # A thread has to have more items than counters.
    team = Team.of_at_most(code, quotient(items, tirx.max(buckets, int64(least_share))))
    with Scratch(code) as scratch:
        keys = scratch.array("keys", type_to_count(group.count), items)
        counters = Counters.new(team, scratch, buckets, type_to_count(group.iterations))
        for _ in code.provided(items > 0):
            _store_buckets(group, start, keys, not team.is_alone)
        counters.count(items, buckets, lambda item: keys[item])
        counters.accumulate(buckets, starts=result)
        with code.when(is_monotonic(keys, items, tirx.LE)), team.each(items) as item:
            order[item] = item
        with code.otherwise():
            counters.deal(items, lambda item: (keys[item], item), into=order)
    return f"a counting sort, {'on one thread' if team.is_alone else 'threads take ranges'}"


def _store_buckets(group: Group, start: Vectors, keys: Array, is_threaded: bool) -> None:
    gather = Gather(extents(group.loops), group.loops, cast(group.bucket, keys.dtype))
    buffers = {**start.scope.buffers, Result(gather.shape, gather.dtype): keys.buffer}
    schedule = Scheduler(gather, start.machine, is_threaded).row_by_row()
    emit(gather, schedule, start.at(replace(start.scope, buffers=buffers)))
