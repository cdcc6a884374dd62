"""Moving the making of the base and of the values into a description, and views of its result."""

from collections.abc import Callable
from dataclasses import replace

from regraft.describing.dense.products import PRODUCTS
from regraft.describing.indexed import Indexed, described, gather, indexed, scatter, tensor_of
from regraft.describing.uniform import FILLED, only_element
from regraft.describing.views import ANY_VIEW, VIEW, view_of, viewed
from regraft.describing.writes import holds_old_element, is_used_once, is_written, writes_behind
from regraft.graph.value import Value
from regraft.indexing.access import Access, Result, extents, flatten
from regraft.indexing.analysis.composition import Inverse, operand_access, through
from regraft.indexing.analysis.dependence import colliding_loops, is_injective
from regraft.indexing.integers.algebra import stride_of
from regraft.indexing.operations import Gather, Operation, Reduction, Scatter
from regraft.matcher import capture, is_op, require, rule
from regraft.rewrites.rules.common import call, no_slower

_WRITTEN = "is written too, and reading it in the same kernel would force a copy"
_REDUCTIONS: dict[str, Reduction] = {"add": "add", "multiply": "mul"}


def _reading(operation: Operation, old: Value, new: Callable[[Access], Access]) -> Operation:
    return operation.map_accesses(lambda access: new(access) if access.tensor is old else access)


def _reads(operation: Operation, value: Value) -> bool:
    return any(access.tensor is value for access in operation.accesses)


@rule(indexed("operation", ..., FILLED.named("filled"), ...))
def absorb_fill(operation: Operation, filled: Value) -> Value | None:
    """zeros(...)[i] = v -> one kernel that fills and writes; x[i] = ones(...) -> x[i] = 1"""
    element = only_element(filled)
    assert element is not None
    new = _reading(operation, filled, lambda access: Access(element, 0, access.guards))
    if isinstance(new, Scatter) and new.base is filled:
        new = replace(new, base=element)
    return None if new == operation else call(new)


@rule(indexed("operation", ..., ANY_VIEW.named("operand"), ...))
def absorb_value_view(operation: Operation, operand: Value) -> Value | None:
    """permute(x)[i] -> x read in that order; y[i] = view(v) -> v read through the view"""
    if not _reads(operation, operand) or (view := view_of(operand)) is None:
        return None
    x = tensor_of(view.source)
    require(isinstance(operation, Gather) or not is_written(x), f"`{x.name}` {_WRITTEN}")
    return no_slower(_reading(operation, operand, lambda access: through(access, view)), operation)


@rule(VIEW.where(lambda view: described(viewed(view), Gather), "viewing a gather"))
def absorb_result_view(root: Value) -> Value | None:
    """permute(x[i]) -> one gather that writes in that order; x[i][a:b] -> x[i[a:b]]"""
    view = view_of(root)
    if view is None or not is_injective(view.source, view.loops):
        return None
    result = tensor_of(view.source)
    read = described(result, Gather)
    if read is None or result.users != [root]:
        return None
    return no_slower(replace(view, body=through(view.source, read)), read)


@rule(VIEW.where(lambda view: described(viewed(view), Scatter), "viewing a scatter"))
def sink_view(root: Value) -> Value | None:
    """permute(zeros(...)[i] = v) -> the same write into zeros of the permuted shape"""
    view = view_of(root)
    inverse = None if view is None else Inverse.of(view.source, view.loops)
    if view is None or inverse is None:
        return None
    chain = list(writes_behind(tensor_of(view.source)))
    result = chain[-1][1].base
    if chain[-1][1].copies_base or not all(is_used_once(value) for value, _ in chain):
        return None
    if any(value in write.read_tensors for value, _ in chain for _, write in chain):
        return None
    in_order = Access(Result(root.shape, root.dtype), flatten(view.loops, extents(view.loops)))
    for _, write in reversed(chain):
        target = inverse.carry(write.target, in_order)
        result = no_slower(replace(write, shape=root.shape, base=result, target=target), write)
    assert isinstance(result, Indexed)
    loses_rows = _writes_rows(chain[0][1]) and not _writes_rows(result.operation)
    require(not (loses_rows and _feeds_a_product(root)), "a product can read through the view")
    return result


def _writes_rows(write: Operation) -> bool:
    return any(stride_of(write.accesses[0].offset, loop) == 1 for loop in write.loops)


def _feeds_a_product(view: Value) -> bool:
    return all(x.op in PRODUCTS or (viewed(x) is view and _feeds_a_product(x)) for x in view.users)


_x, _y = capture("x"), capture("y")


@rule(scatter("write", ..., is_op(*_REDUCTIONS)(_x, _y).used_once().named("new"), ...))
def reduce_in_place(write: Scatter, new: Value, x: Value, y: Value) -> Value | None:
    """x[i] = x[i] + d -> a scatter that adds d, if no index occurs twice"""
    is_assigned = write.reduction == "update" and write.source.tensor is new
    if not is_assigned or not write.copies_base or write.dtype == "bool":
        return None
    old, change = operand_access(write.source, x), operand_access(write.source, y)
    if old is None or change is None or write.source.guards or not holds_old_element(old, write):
        return None
    require(
        not colliding_loops(write),
        "an index may occur twice; the assignment counts it once, and a reduction would not",
    )
    require(not is_written(y), f"`{y.name}` {_WRITTEN}")
    return no_slower(replace(write, body=change, reduction=_REDUCTIONS[new.op]), write)


@rule(scatter("write", ..., gather("read").named("rows"), ...))
def fuse_gather(write: Scatter, rows: Indexed, read: Gather) -> Value | None:
    """y[i] = x[j] -> one kernel, which never builds the rows in between"""
    if not _reads(write, rows):
        return None
    require(is_used_once(rows), f"`{rows.name}` has other users")
    for tensor in rows.operands:
        require(not is_written(tensor), f"`{tensor.name}` {_WRITTEN}")
    return no_slower(_reading(write, rows, lambda access: through(access, read)), write)


RULES = (
    absorb_fill,
    absorb_value_view,
    absorb_result_view,
    sink_view,
    reduce_in_place,
    fuse_gather,
)
