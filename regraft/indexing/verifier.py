"""Checks that a description is well formed: its scopes, its types and its bounds.

With `REGRAFT_VERIFY=1`, as in the tests, every description that a rule makes is checked.
"""

import os
from collections.abc import Iterator

from regraft.indexing.access import (
    Access,
    Coordinate,
    Load,
    Number,
    Tensor,
    extents,
    is_stored,
    loops_over,
)
from regraft.indexing.integers.algebra import (
    Index,
    Loop,
    atoms,
    factors,
    is_fixed,
    linear_form,
    product,
)
from regraft.indexing.operations import Gather, Operation, Scatter
from regraft.indexing.reference import FUNCTIONS
from regraft.indexing.scalars import COMPARISONS, Apply, Fold, Looping, Scalar, accesses_in, nodes

IS_ON = os.environ.get("REGRAFT_VERIFY") == "1"


class IllFormed(AssertionError):
    """A rule has made a description that means nothing."""


def verify(operation: Operation) -> None:
    for problem in _problems(operation):
        raise IllFormed(f"{problem}, in {operation}")


def _problems(operation: Operation) -> Iterator[str]:
    yield from _of_loops(operation.loops, 0)
    used = operation.body.free_loops.union(*(x.free_loops for x in _targets(operation)))
    for loop in used.difference(operation.loops):
        yield f"{loop} < {loop.extent} is used outside its scope"
    counts = operation.iterations, product(operation.shape)
    is_counted = isinstance(operation, Gather) and all(isinstance(x, int) for x in counts)
    if is_counted and counts[0] != counts[1]:
        yield f"{counts[0]} iterations make {counts[1]} elements"
    if isinstance(operation, Scatter) and operation.target.dtype != operation.dtype:
        yield f"{operation.dtype} is written into {operation.target.dtype}"
    for node in (*_targets(operation), *nodes(operation.body)):
        yield from _of_node(node, checks_bounds=operation.steps != 0)


def _targets(operation: Operation) -> list[Access]:
    return [operation.target] if isinstance(operation, Scatter) else []


def _of_loops(loops: tuple[Loop, ...], scope: int | str) -> Iterator[str]:
    if loops != loops_over(extents(loops), scope):
        yield f"the loops {', '.join(map(str, loops))} are not those of scope {scope}, in order"
    if not all(map(is_fixed, extents(loops))):
        yield "the extent of a loop is not known before the nest runs"


def _of_node(node: Scalar, checks_bounds: bool) -> Iterator[str]:
    if isinstance(node, Access):
        yield from _of_access(node) if checks_bounds else ()
    elif isinstance(node, Apply):
        yield from _of_step(node)
    else:
        yield from _of_loops(node.loops, node.loops[0].scope)
        inner = (x for each in node.operands for x in nodes(each) if isinstance(x, Looping))
        if node.scope < 1 or any(each.scope >= node.scope for each in inner):
            yield f"the scope of {node.loops[0]} is not above those inside it"
        yield from _of_fold(node) if isinstance(node, Fold) else ()


def _of_step(node: Apply) -> Iterator[str]:
    dtypes = [each.dtype for each in node.operands]
    if node.function == "tuple":
        return
    if node.function not in FUNCTIONS:
        yield f"there is no function {node.function}"
    if node.function == "where" and dtypes.pop(0) != "bool":
        yield f"the condition of {node} is no bool"
    result = "bool" if node.function in COMPARISONS else dtypes[0]
    if len(set(dtypes)) > 1 or (node.dtype != result and node.function not in _CONVERSIONS):
        yield f"{node.function} of {' and '.join(dtypes)} cannot give {node.dtype}"


_CONVERSIONS = ("astype", "bitcast")


def _of_fold(node: Fold) -> Iterator[str]:
    combiner = node.combiner
    state, items = ([x.dtype for x in each] for each in (node.initial, node.items))
    is_typed = [x.dtype for x in combiner.arguments] == state + items
    if not is_typed or [x.dtype for x in combiner.steps] != state:
        yield f"{combiner.name} does not take {items} into a state of {state}"
    if [x.dtype for x in node.bounds] not in ([], ["int64", "int64"]):
        yield "the bounds of a fold are not two int64s"
    if any(node.loop in each.free_loops for each in (*node.initial, *node.bounds)):
        yield f"{node.loop} is used before its loop starts"
    for step in combiner.steps:
        reads = (x for x in accesses_in(step) if not isinstance(x.tensor, Number))
        if step.height or not set(reads) <= set(combiner.arguments):
            yield f"{combiner.name} reads more than its arguments"
        yield from (x for each in nodes(step) if isinstance(each, Apply) for x in _of_step(each))


def _of_access(access: Access) -> Iterator[str]:
    for atom in factors(access.offset) if is_stored(access.tensor) else ():
        if isinstance(atom, Coordinate) and atom not in access.guards:
            yield f"{atom} is used and not checked"
    reads: list[Access | Load] = [x for x in atoms(*access.indices) if isinstance(x, Load)]
    for read in [access, *reads] if is_stored(access.tensor) else reads:
        if _leaves(read.tensor, read.offset):
            yield f"the offset {read.offset} leaves {read.tensor.name}"


def _leaves(tensor: Tensor, offset: Index) -> bool:
    """Whether `offset` is sure to leave `tensor`. That is known if it is linear in its loops."""
    (strides, start), size = linear_form(offset), product(tensor.shape)
    ends = [x.extent - 1 if isinstance(x, Loop) else None for x in strides]
    reaches = [
        None if end is None else end * x for end, x in zip(ends, strides.values(), strict=True)
    ]
    numbers = [x for x in reaches if isinstance(x, int)]
    if len(numbers) < len(reaches) or not isinstance(start, int) or not isinstance(size, int):
        return False
    low, high = (start + sum(pick(x, 0) for x in numbers) for pick in (min, max))
    return low < 0 or high >= size
