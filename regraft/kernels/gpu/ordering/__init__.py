"""Sorting, selecting the k best and grouping on a GPU, all by one merge sort."""

from tvm import tirx

from regraft.indexing.access import Result, loops_over
from regraft.indexing.ordering import Group, Ordering, Sort
from regraft.kernels.addressing import Scope
from regraft.kernels.code import Buffer, Expr, int64
from regraft.kernels.gpu.code import GpuCode, count_of
from regraft.kernels.gpu.ordering.merging import merge_sort
from regraft.kernels.sort_keys import key_type, sort_key


def emit_ordering(code: GpuCode, ordering: Ordering) -> str:
    result = code.scope.buffers[Result(ordering.shape, ordering.dtype)]
    if isinstance(ordering, Sort):
        return _sort(code, ordering, result)
    assert isinstance(ordering, Group)
    return _group(code, ordering, result)


def _sort(code: GpuCode, sort: Sort, result: Buffer) -> str:
    dtype = sort.body.dtype

    def key(scope: Scope) -> Expr:
        value = code.evaluator(scope).value(sort.body)
        return sort_key(code.arithmetic, value, dtype, sort.descending)

    row, place = loops = loops_over([count_of(sort.rows), sort.kept])
    with code.unless_empty(count_of(loops)):
        order = merge_sort(code, sort.rows, [sort.axis], key, key_type(dtype), sort.kept)
        with code.each(loops) as piece:
            at = piece.scope.value(place).astype(order.count.ty)
            number = order.row(piece.scope.value(row)).number(at)
            code.store(result, piece.number, number.astype("int64"))
    is_whole = sort.kept == sort.axis.extent
    return "a merge sort" if is_whole else f"a merge sort that keeps {sort.kept} of each run"


def _group(code: GpuCode, group: Group, result: Buffer) -> str:
    for has_items in code.either(code.at_most(1, group.iterations)):
        if has_items:
            _sort_and_search(code, group, result)
        else:
            with code.each(loops_over(group.shape)) as piece:
                code.store(result, piece.number, int64(0))
    return "a merge sort, then a binary search for each offset"


def _sort_and_search(code: GpuCode, group: Group, result: Buffer) -> None:
    dtype = code.scope.width(group.count + 1)

    def key(scope: Scope) -> Expr:
        return code.evaluator(scope).value(group.bucket).astype(dtype)

    order = merge_sort(code, [], group.loops, key, dtype)
    with code.each(loops_over([group.count + 1])) as piece:
        bucket, first = piece.number.astype(dtype), tirx.IntImm(order.count.ty, 0)
        start = order.first_not(code, lambda key: key < bucket, first, order.count)
        code.store(result, piece.number, start.astype("int64"))
    [item] = loops_over([group.iterations])
    with code.each([item]) as piece:
        number = order.number(piece.number.astype(order.count.ty))
        code.store(result, piece.scope.value(group.count + 1 + item), number.astype("int64"))
