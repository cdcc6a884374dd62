"""The cost model: about how many cycles a nest takes. It decides what is fused, and how.

A nest costs one call, the bytes that it reads and writes, and each step of its body as often as
that runs. A step runs once for a vector of the innermost loop, and outside any loop that it does
not depend on. Fusing saves a call and the bytes of a tensor, and may repeat steps.
"""

import enum
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from regraft.indexing.access import Access, Load, Number, Tensor, is_stored
from regraft.indexing.analysis.dependence import index_loops
from regraft.indexing.analysis.folds import likely_steps, scan_in
from regraft.indexing.caching import cached_on_first
from regraft.indexing.computed import Computed
from regraft.indexing.fusion.lanes import is_regular
from regraft.indexing.fusion.processor import Processor, processor
from regraft.indexing.fusion.products import Product, Weights, products_in
from regraft.indexing.grouping import Grouping
from regraft.indexing.integers.algebra import Loop, atoms, loops_in, product, stride_of
from regraft.indexing.integers.nonlinear import divisions
from regraft.indexing.nests import estimate, likely_length
from regraft.indexing.operations import Operation, Scatter, as_scatter, stores_of
from regraft.indexing.reference import ELEMENTARY
from regraft.indexing.scalars import Fold, Reduce, Scalar, accesses_in, nodes

_CALL = 2000
_BYTES_PER_CYCLE = 6
_STEPS = {
    **dict.fromkeys((*ELEMENTARY, "floor_divide", "remainder", "fmod"), 48),
    "power": 120,
    "exp": 16,
    "log": 24,
    "tanh": 40,
    "erf": 28,
    "divide": 8,
    "sqrt": 10,
    "astype": 0.5,
}
_INDEX_LOAD, _DIVISION = 2, 3
_MASK = 4
"""Masking a vector's load by a guard that differs between its lanes."""
_ACROSS_LANES = 7
"""Combining the lanes of a vector into one number."""
_UPDATE_IN_MEMORY = 6
"""What adding a vector to a row in memory costs more than adding it to a register."""
_SEGMENT, _GROUPING, _ORDERING = 16, 16, 4
"""Starting a segment; and for each index, grouping it, and reading by that order."""
_TYPICAL_SEGMENT = 16
"""How many items a segment is taken to have, if their number is symbolic."""
_DOTS = 4
"""How many dot products share a read."""


class Form(enum.Enum):
    """How a product reads its right operand."""

    DIRECT = enum.auto()
    """Where it lies, in vectors of columns."""
    PACKED = enum.auto()
    """From a copy of each panel of columns."""
    DOT = enum.auto()
    """Where it lies, in vectors along the sum."""


class Plan(NamedTuple):
    product: Product
    form: Form
    work: float


@dataclass
class _Level:
    """Some loops of a nest, one of which may run in vectors."""

    loops: Sequence[Loop]
    vector: Loop | None = None
    steps: float | None = None
    """How many iterations they take, if bounds say so."""

    @cached_property
    def trips(self) -> float:
        if self.steps is not None:
            return self.steps
        return math.prod(_vectors(x) if x == self.vector else _length(x) for x in self.loops)


def cost(operation: Operation, weights: Weights = ()) -> float:
    plan = best_product(operation, weights)
    work = _work(operation, weights) if plan is None else plan.work
    return _CALL + _bytes(operation) / _BYTES_PER_CYCLE + work


def best_product(operation: Operation, weights: Weights = ()) -> Plan | None:
    """The fastest way to run `operation` as a product, if that beats running it row by row."""
    products = list(products_in(operation))
    packed = [each for each in products if each.multiplies_by(weights)]
    ways = [(each, Form.DIRECT) for each in packed[:1]]
    # Weights that take several steps to widen can be widened once for all rows, a panel at a time.
    ways += [(each, Form.PACKED) for each in packed[:1] if each.right.size > 2]
    ways = ways or [(each, form) for each in products for form in _forms(each)]
    plans = (Plan(*way, _work_of_product(*way, weights)) for way in ways)
    best = min(plans, key=lambda plan: plan.work, default=None)
    return best if best and (packed or best.work <= _work(operation, weights)) else None


def saving_by_groups(scatters: Sequence[Grouping], is_grouped: bool) -> float:
    """The cycles that scatters by one index save as gathers, less those of grouping it."""
    saved = 0.0
    for each in scatters:
        points, rows = likely_length(each.point_count), _length(each.row)
        points = points if isinstance(each.point_count, int) else _TYPICAL_SEGMENT * rows
        vectors = -(-likely_length(each.width) // processor().lanes)
        saved += points * vectors * _saving_per_vector(each, is_grouped) - rows * _SEGMENT
        saved -= 0 if is_grouped else points * _ORDERING * len(_read_by_point(each))
    return saved if is_grouped else saved - 2 * _CALL - points * _GROUPING


def _saving_per_vector(each: Grouping, is_grouped: bool) -> float:
    if each.has_bands:  # Each band would go through the segment again.
        return -1
    # A scatter's row arrives while a slow function of the last one is being computed.
    steps = (x for x in nodes(each.scatter.body) if not x.free_loops <= set(each.points))
    is_hidden = any(getattr(x, "function", "") in ELEMENTARY for x in steps)
    return 1 if is_hidden and not is_grouped else _UPDATE_IN_MEMORY


def _read_by_point(each: Grouping) -> set[Tensor]:
    """The vectors that a scatter reads in order, and its gather would read by the grouping."""
    reads = each.scatter.reads
    loads = {x for x in atoms(*(read.offset for read in reads)) if isinstance(x, Load)}
    numbers = (x for x in reads if x.free_loops and x.free_loops <= set(each.points))
    return {x.tensor for x in numbers} | {x.tensor for x in loads.difference(atoms(each.key))}


def lanes_of_reduction(node: Reduce | Fold, current: Loop | None) -> Loop | None:
    """The loop to run in vectors: the `current` one around `node`, one of its own, or none."""
    return _lanes_of_reduction(node, current, processor())


@cached_on_first
def _lanes_of_reduction(node: Reduce | Fold, current: Loop | None, _: Processor) -> Loop | None:
    def per_element(loop: Loop | None) -> float:
        outer = _Level([] if current is None else [current], current if loop == current else None)
        return _Tally().reduction(node, [outer], loop)

    own: list[Loop | None] = [*reversed(node.loops)]
    if isinstance(node, Fold):
        own = own if node.combiner.may_reorder and not node.bounds else [None]
        current = current if all(current not in x.free_loops for x in node.bounds) else None
    return min([*([] if current is None else [current]), *own], key=per_element)


def _length(loop: Loop) -> int:
    return likely_length(loop.extent)


def _vectors(loop: Loop) -> int:
    return -(-_length(loop) // processor().lanes)


def _count(loops: Iterable[Loop]) -> int:
    return math.prod(map(_length, loops))


def bytes_of(tensor: Tensor | Operation) -> int:
    return estimate(product(tensor.shape)) * np.dtype(tensor.dtype).itemsize


def _bytes(operation: Operation) -> int:
    touched: dict[Tensor, int] = {}
    for access in (*(target for target, _ in stores_of(operation)), *operation.reads):
        if is_stored(access.tensor):
            touched[access.tensor] = touched.get(access.tensor, 0) + _count(access.free_loops)
    for load in {atom for atom in atoms(*operation.indices) if isinstance(atom, Load)}:
        touched[load.tensor] = touched.get(load.tensor, 0) + _count(loops_in(load))
    return sum(min(n * np.dtype(x.dtype).itemsize, bytes_of(x)) for x, n in touched.items())


def _work(operation: Operation, weights: Weights) -> float:
    *outer, last = operation.loops or [Loop(0, 1)]
    is_stepwise = isinstance(operation, Scatter) and last in index_loops(operation)
    nest = [_Level(outer), _Level([last], None if is_stepwise else last)]
    tally = _Tally(weights)
    scanning = 0.0
    if scan := scan_in(operation):
        # Along a vector, each doubling of the distance is one more step.
        rounds = processor().lanes.bit_length() if scan.loop == last else 1
        for fold in scan.folds:
            scanning += sum(tally.of(item, nest) for item in scan.items_of(fold))
            scanning += rounds * _combining(fold) * math.prod(level.trips for level in nest)
            tally.known.update(fold.fields)
    writing = tally.of(operation.target, nest) if isinstance(operation, Scatter) else 0
    return (
        tally.of(operation.body, nest)
        + scanning
        + writing
        + math.prod(level.trips for level in nest)
    )


class _Tally:
    """Adds up the cycles of each distinct step."""

    def __init__(self, weights: Weights = (), known: Iterable[Scalar] = ()) -> None:
        self._weights, self.known = weights, set(known)

    def of(self, node: Scalar, nest: Sequence[_Level]) -> float:
        if node in self.known:
            return 0
        self.known.add(node)
        while nest and node.free_loops.isdisjoint(nest[-1].loops):
            nest = nest[:-1]
        vector = next((each.vector for each in nest if each.vector in node.free_loops), None)
        if isinstance(node, Reduce | Fold):
            return self.reduction(node, nest, lanes_of_reduction(node, vector))
        if isinstance(node, Access):
            is_packed = node.tensor in self._weights and not node.guards
            own = _read(node, None if is_packed else vector, processor().lanes)
        else:
            own = _STEPS.get(node.function, 1)
        times = math.prod(level.trips for level in nest)
        return own * times + sum(self.of(operand, nest) for operand in node.operands)

    def reduction(self, node: Reduce | Fold, nest: Sequence[_Level], vector: Loop | None) -> float:
        if vector is None or vector in node.loops:
            nest = [replace(x, vector=None) if x.vector in node.free_loops else x for x in nest]
        times, combining = math.prod(level.trips for level in nest), _combining(node)
        work = _ACROSS_LANES * combining * times if vector in node.loops else 0
        steps = likely_steps(node) if isinstance(node, Fold) and node.bounds else None
        if steps is not None and not isinstance(node.loops[0].extent, int):
            # All symbols count alike, so a segment would seem to have one item, and to be cheap
            # to repeat. Its items still count once each, like those of the tensor that they read.
            work += _TYPICAL_SEGMENT * _UPDATE_IN_MEMORY * times
        inside = _Level(node.loops, vector if vector in node.loops else None, steps)
        outside = self.known | set(node.fields if isinstance(node, Fold) else ())
        work += sum(self.of(each, [*nest, inside]) for each in node.operands)
        self.known = outside | {x for x in self.known if x.free_loops.isdisjoint(node.loops)}
        return work + combining * times * inside.trips


def _combining(node: Reduce | Fold) -> float:
    if isinstance(node, Reduce):
        return 1
    tally = _Tally(known=node.combiner.arguments)
    return sum(tally.of(step, []) for step in node.combiner.steps)


@cached_on_first
def _read(access: Access, vector: Loop | None, lanes: int) -> float:
    if isinstance(access.tensor, Number) and not access.guards:
        return 0
    loads = {atom for atom in atoms(*access.indices) if isinstance(atom, Load)}
    computed = {atom for atom in atoms(*access.indices) if isinstance(atom, Computed)}
    steps = sum(_Tally().of(index.body, []) for index in computed)
    one = 1 + len(access.guards) + _INDEX_LOAD * len(loads) + steps
    if vector is None or is_regular(access, vector, lanes):
        return one + _MASK * sum(vector in loops_in(guard) for guard in access.guards)
    divided = set(divisions(*access.indices))
    return (one + 1 + _DIVISION * len(divided)) * min(_length(vector), lanes)


def _forms(each: Product) -> list[Form]:
    forms = [Form.DIRECT, Form.PACKED]
    reads, last = accesses_in(each.total), each.total.loops[-1]
    return (
        [*forms, Form.DOT] if all(is_regular(x, last, processor().lanes) for x in reads) else forms
    )


def _work_of_product(each: Product, form: Form, weights: Weights) -> float:
    """A tile shares its reads, so only what its operands compute adds to the multiplications."""
    nest, depth, column = each.nest, each.total.loops, each.column
    tile_rows, tile_columns = processor().tile
    rows = -(-_count(each.rows) // each.matrices)
    others = _count([*each.batches, *each.panels]) * each.matrices
    results = _Level([loop for loop in nest.loops if loop != column]), _Level([column], column)
    finishing = _Tally(weights, [each.total]).of(nest.body, results)
    finishing += _Tally().of(as_scatter(nest).target, results)
    if form is Form.DOT:
        along = _Level(depth, depth[-1])
        shares = ((each.left, _DOTS), (each.right, min(rows, processor().rows_of_dots)))
        operands = sum((_Tally().of(x, [along]) - along.trips / 2) / n for x, n in shares)
        return finishing + _count(nest.loops) * (along.trips + operands + _ACROSS_LANES / 2)
    # A load of the left element shares a cycle with the multiplications.
    left = max(_Tally().of(each.left, [_Level(depth)]) - _count(depth) / 2, 0)
    # Packing cuts the columns into panels as narrow as the target's tile, at no extra cost.
    panels = _count(each.panels) if _lies_in_panels(each) else 1
    left *= -(-_length(column) * panels // tile_columns) / max(panels, 1)
    right = _Tally(weights).of(each.right, [_Level([*depth, column], column)])
    steps = _count(depth) * _vectors(column)
    right = max(right - steps / 2, 0)
    if each.panels and _vectors(column) == 1:
        left += steps / 2  # A tile that is one vector wide waits for its loads.
    if form is Form.PACKED:
        right += steps * (2 + rows / tile_rows / 2)
    else:
        right *= -(-rows // tile_rows) * (
            0.5 if each.multiplies_by(weights) or _lies_in_panels(each) else 1.5
        )
    return finishing + others * (rows * (steps + left) + right)


def _lies_in_panels(each: Product) -> bool:
    """Whether a panel of the right operand is one run of memory, which the cache holds well."""
    last = each.total.loops[-1]
    strides = (stride_of(access.offset, last) for access in accesses_in(each.right))
    return all(abs(estimate(stride)) <= processor().tile[1] for stride in strides)
