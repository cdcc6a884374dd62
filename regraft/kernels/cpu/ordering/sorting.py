"""A `Sort`: which algorithm its rows get, and how threads share the work."""

from collections.abc import Callable

from tvm import tirx

from regraft.indexing.ordering import Sort
from regraft.kernels.code import Expr
from regraft.kernels.cpu.counting import Team
from regraft.kernels.cpu.evaluation.vectors import Vectors
from regraft.kernels.cpu.loops import at_iteration, count_of, quotient
from regraft.kernels.cpu.ordering.bits import WORD
from regraft.kernels.cpu.ordering.keys import Row, is_monotonic, key_array
from regraft.kernels.cpu.ordering.partition import Partition
from regraft.kernels.cpu.ordering.radix import order_by_radix
from regraft.kernels.cpu.ordering.ranking import order_by_ranks
from regraft.kernels.cpu.ordering.selection import Selection
from regraft.kernels.cpu.scratch import Array, Scratch

# Threads work together on each row if there are fewer than this.
_FEW_ROWS = 4
# Comparing all pairs beats a radix sort up to this many keys for each byte of a vector.
_RANKED_PER_BYTE = 3
# Selecting candidates pays in a row of this many keys, of which at most this share is kept.
_LEAST_SELECTED, _KEPT_ONE_IN = 48, 4
# Sorting one key takes as long as copying this many bytes.
_BYTES_PER_KEY = 32

RowSorter = Callable[[Row], None]
Algorithm = Callable[[Row, Team, Scratch], RowSorter]
"""Allocates the memory for sorting one row, and returns the function that emits the sort."""


def emit_sort(sort: Sort, start: Vectors, result: Array) -> str:
    code, scope = start.code, start.scope
    job, (name, algorithm) = Row(sort, start, result), _algorithm_for(sort)
    rows, least_share = count_of(scope, sort.rows), start.machine.worth_threads // _BYTES_PER_KEY
    is_long = quotient(job.length, 2 * least_share) > 0
    sharing = []
    for _ in code.provided(rows * job.kept > 0):
        for are_few in code.either(tirx.any(rows < 2, tirx.all(rows < _FEW_ROWS, is_long))):
            share = _share_each_row if are_few else _share_out_rows
            sharing.append(share(job, algorithm, least_share))
    return f"{name}, {'; if there are few rows, '.join(reversed(sharing))}"


def _share_each_row(job: Row, algorithm: Algorithm, least_share: int) -> str:
    code = job.code
    team = Team.of_at_most(code, quotient(job.length, least_share))
    with Scratch(code) as scratch:
        sort_row = algorithm(job, team, scratch)
        with code.loop("row", count_of(job.at.scope, job.sort.rows)) as number:
            sort_row(_row(job, number))
    return "on one thread" if team.is_alone else "threads share each row"


def _share_out_rows(job: Row, algorithm: Algorithm, least_share: int) -> str:
    code, rows = job.code, count_of(job.at.scope, job.sort.rows)
    team = Team.of_at_most(code, tirx.min(rows, quotient(rows * job.length, least_share)))
    with team.phase() as worker, Scratch(code) as scratch:
        sort_row = algorithm(job, Team.alone(code), scratch)
        with team.share(worker, rows) as number:
            sort_row(_row(job, number))
    return "on one thread" if team.is_alone else "threads take rows"


def _row(job: Row, number: Expr) -> Row:
    scope = at_iteration(job.code, job.at.scope, job.sort.rows, number)
    return Row(job.sort, job.at.at(scope), job.result.after(number * job.kept))


def _algorithm_for(sort: Sort) -> tuple[str, Algorithm]:
    length, kept = sort.axis.extent, sort.kept
    if sort.body.dtype == "bool":
        return "a partition by masks of bits", _by_partition
    is_short = isinstance(length, int) and length < _LEAST_SELECTED
    is_most = isinstance(length, int) and isinstance(kept, int) and _KEPT_ONE_IN * kept > length
    if kept == length or is_short or is_most:
        return "all keys ranked or sorted by radix", _by_all_keys
    return "candidates selected by a threshold, then sorted", _by_candidates


def _by_partition(job: Row, team: Team, scratch: Scratch) -> RowSorter:
    return Partition.new(job, team, scratch).emit


def _by_all_keys(job: Row, team: Team, scratch: Scratch) -> RowSorter:
    keys = key_array(scratch, job.sort, job.length)

    def sort_row(row: Row) -> None:
        with team.phase() as worker:
            share = worker.share(row.length, WORD).named(row.code, "share")
            row.store_keys(row.evaluator(), share, keys.after(share.begin))
        _write_order(row, team, keys, row.length, lambda index: index)

    return sort_row


def _by_candidates(job: Row, team: Team, scratch: Scratch) -> RowSorter:
    selection = Selection.new(job, team, scratch)

    def sort_row(row: Row) -> None:
        count, alone = selection.find(row), Team.alone(row.code)
        _write_order(row, alone, selection.keys, count, lambda index: selection.positions[index])

    return sort_row


def _write_order(
    row: Row, team: Team, keys: Array, count: Expr, position_of: Callable[[Expr], Expr]
) -> None:
    """Sorts `count` keys, and writes the positions of those that are kept."""
    code, most = row.code, _RANKED_PER_BYTE * row.machine.vector_bytes

    def write(writers: Team, index_at: Callable[[Expr], Expr]) -> None:
        with writers.each(row.kept) as place:
            row.result[place] = position_of(index_at(place))

    for _ in code.provided(count <= most):
        write(Team.alone(code), order_by_ranks(keys, count, most, row.machine))
    for _ in code.provided(count > most):
        with code.when(is_monotonic(keys, count, tirx.LE)):
            write(team, lambda place: place)
        with code.otherwise():
            with code.when(is_monotonic(keys, count, tirx.GT)):
                write(team, lambda place: count - 1 - place)
            with code.otherwise(), order_by_radix(team, keys, count, row.sort.axis.extent) as index:
                write(team, index)
