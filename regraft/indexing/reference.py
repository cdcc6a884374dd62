"""What `Gather` and `Scatter` mean, in NumPy.

Kernels agree with this bit for bit, but for the order of a fold and for `exp` and its kin.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and its kin)
import numpy as np
from numpy.typing import NDArray

from regraft.indexing.access import Access, Coordinate, Load, Number, Offsets, Outside, Tensor
from regraft.indexing.computed import Computed
from regraft.indexing.integers.algebra import Atom, Index, Loop, Shape, Symbol, terms
from regraft.indexing.integers.nonlinear import Binary, Maximum, Minimum, Quotient, Remainder
from regraft.indexing.operations import Operation, Scatter
from regraft.indexing.ordering import Group, Sort
from regraft.indexing.scalars import Apply, Fold, Reduce, Scalar
from regraft.indexing.tensors.axes import axis_of

Array = NDArray[Any]
Bounds = Literal["error", "drop"]

OUT_OF_RANGE = "index {index} is out of bounds for axis {axis} with size {size}"
_OUT_OF_ORDER = "offset {index} is not in range({size}): offsets have to rise within their tensor"

_BINARY: dict[type[Binary], np.ufunc] = {
    Quotient: np.floor_divide,
    Remainder: np.remainder,
    Minimum: np.minimum,
    Maximum: np.maximum,
}
_COMBINE: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}

NOT_IN_RELAX = ("log1p", "expm1", "exp2", "log2", "log10")
ELEMENTARY = (
    *("exp", "log", "tanh", "erf", "power", "sin", "cos", "tan", "sinh", "cosh"),
    *("asin", "acos", "atan", "asinh", "acosh", "atanh", "atan2"),
    *NOT_IN_RELAX,
)
"""The functions of floats that are not exactly rounded."""
INTEGER_DIVISIONS = ("floor_divide", "remainder", "divide", "fmod")
"""Two that round down and two that round towards zero. Each gives 0 for a divisor of 0."""
_EXACT = """
    add subtract multiply minimum maximum negative abs sqrt floor ceil rint trunc where
    equal less less_equal isnan bitwise_and bitwise_or bitwise_xor invert left_shift right_shift
    floor_divide remainder fmod
"""


def _divide(x: Array, y: Array) -> Array:
    return np.asarray((x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y)


FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in (*_EXACT.split(), *ELEMENTARY) if name != "erf"},
    "erf": np.vectorize(math.erf, otypes=[float]),
    "divide": _divide,
    "astype": np.asarray,
    "bitcast": np.asarray,
}
"""What `Apply` can apply. The result is then cast to its dtype, or by "bitcast" viewed as that."""


def _applied(node: Apply, operands: Iterable[Array]) -> Array:
    result = FUNCTIONS[node.function](*operands)
    return result.view(node.dtype) if node.function == "bitcast" else result.astype(node.dtype)


def identity(reduction: str, dtype: str) -> float:
    """What a reduction of no elements gives."""
    if reduction in ("add", "mul"):
        return int(reduction == "mul")
    if "float" in dtype:
        return math.inf if reduction == "min" else -math.inf
    return int(np.iinfo(dtype).max if reduction == "min" else np.iinfo(dtype).min)


def fault_message(guard: Coordinate, access: Access, index: object, size: object) -> str:
    """What the IndexError for `guard` says."""
    if guard.outside is Outside.DISORDER:
        return _OUT_OF_ORDER.format(index=index, size=size)
    return OUT_OF_RANGE.format(index=index, axis=axis_of(guard, access), size=size)


def evaluate(
    operation: Operation,
    arrays: Mapping[Tensor, Array],
    sizes: Mapping[Symbol, int] | None = None,
    bounds: Bounds = "error",
) -> Array:
    """The result of `operation`, given an array for each tensor and a value for each symbol."""
    nest = Nest(operation.loops, arrays, sizes or {}, bounds)
    if isinstance(operation, Scatter):
        nest.check(operation.target)
    shape = nest.shape(operation.shape)
    with np.errstate(all="ignore"):
        if isinstance(operation, Group):
            return _grouped(nest.scalar(operation.bucket), int(nest.value(operation.count)))
        values = nest.scalar(operation.body)
    if isinstance(operation, Sort):
        keys = values.reshape(*shape[:-1], int(nest.value(operation.axis.extent)))
        return stable_order(keys, operation.descending)[..., : shape[-1]]
    if not isinstance(operation, Scatter):
        return values.reshape(shape)
    result = np.zeros(shape, values.dtype)
    if operation.base is not None:
        base = arrays[operation.base]
        result[...] = base if operation.copies_base else base.reshape(())
    kept = nest.is_valid(operation.target)
    offsets = nest.each(operation.target.offset)[kept]
    with np.errstate(all="ignore"):
        if operation.reduction == "update":
            result.reshape(-1)[offsets] = values[kept]
        else:
            _COMBINE[operation.reduction].at(result.reshape(-1), offsets, values[kept])
    return result


def stable_order(keys: Array, descending: bool) -> Array:
    """The positions along the last axis in sorted order. NaN is above infinity."""
    is_float = "float" in keys.dtype.name
    columns = [keys.astype("float64"), np.isnan(keys)] if is_float else [keys]
    if descending:
        columns = [-each if each.dtype.kind == "f" else ~each for each in columns]
    return np.lexsort(columns).astype(np.int64)


def _grouped(buckets: Array, count: int) -> Array:
    ends = np.bincount(buckets, minlength=count)[:count].cumsum()
    return np.concatenate([[0], ends, np.argsort(buckets, kind="stable")], dtype=np.int64)


class Nest:
    """Evaluates indices and bodies for all the iterations of a loop nest at once."""

    def __init__(
        self,
        loops: tuple[Loop, ...],
        arrays: Mapping[Tensor, Array],
        sizes: Mapping[Symbol, int],
        bounds: Bounds = "drop",
    ) -> None:
        self._loops, self._bounds = loops, bounds
        self._arrays = arrays
        self._sizes = sizes
        self._extents = self.shape(tuple(loop.extent for loop in loops))
        counters = np.indices(self._extents, np.int64, sparse=True)
        self._counters = dict(zip(loops, counters, strict=True))

    def shape(self, shape: Shape) -> tuple[int, ...]:
        return tuple(int(self.value(size)) for size in shape)

    def value(self, index: Index) -> Array:
        """`index`, with an axis of length one for each loop that it does not depend on."""
        result: Array = np.zeros((), np.int64)
        for monomial, coefficient in terms(index):
            term: Array = np.asarray(coefficient, np.int64)
            for atom in monomial:
                term = np.multiply(term, self._atom(atom))
            result = np.add(result, term)
        return result

    def each(self, index: Index) -> Array:
        """`index` in each iteration, in order."""
        if 0 in self._extents:
            return np.zeros(0, np.int64)
        return np.broadcast_to(self.value(index), self._extents).reshape(-1)

    def is_valid(self, access: Access) -> Array:
        valid = self.each(0) == 0
        for guard in access.guards:
            valid &= self._is_inside(guard)
        return np.asarray(valid)

    def scalar(self, node: Scalar) -> Array:
        """`node` in each iteration, in order."""
        if isinstance(node, Access):
            return self.read(node)
        if isinstance(node, Reduce):
            return self._reduced(node)
        if isinstance(node, Fold):
            return self._folded(node)[node.field]
        return _applied(node, map(self.scalar, node.operands))

    def _reduced(self, node: Reduce) -> Array:
        inner = Nest((*self._loops, *node.loops), self._arrays, self._sizes, self._bounds)
        count = math.prod(self.shape(tuple(loop.extent for loop in node.loops)))
        values = inner.scalar(node.body).reshape(math.prod(self._extents), count)
        start = identity(node.reduction, node.dtype)
        return np.asarray(_COMBINE[node.reduction].reduce(values, 1, node.dtype, initial=start))

    def _folded(self, node: Fold) -> list[Array]:
        inner = Nest((*self._loops, node.loop), self._arrays, self._sizes, self._bounds)
        shape = math.prod(self._extents), int(self.value(node.loop.extent))
        items = [inner.scalar(each).reshape(shape) for each in node.items]
        state = [self.scalar(each) for each in node.initial]
        begin, end = map(self.scalar, node.bounds) if node.bounds else (0, shape[1])
        for at in range(shape[1]):
            given = zip(node.combiner.arguments, [*state, *(x[:, at] for x in items)], strict=True)
            arguments, is_taken = dict(given), (begin <= at) & (at < end)
            after = [self._step(each, arguments) for each in node.combiner.steps]
            state = [np.where(is_taken, new, old) for new, old in zip(after, state, strict=True)]
        return state

    def _step(self, node: Scalar, arguments: Mapping[Access, Array]) -> Array:
        if isinstance(node, Access):
            return arguments[node] if node in arguments else self.read(node)
        assert isinstance(node, Apply)
        return _applied(node, (self._step(each, arguments) for each in node.operands))

    def read(self, access: Access) -> Array:
        self.check(access)
        tensor, valid = access.tensor, self.is_valid(access)
        values, offsets = np.zeros(valid.shape, tensor.dtype), self.each(access.offset)[valid]
        if isinstance(tensor, Number | Offsets):
            values[valid] = tensor.value if isinstance(tensor, Number) else offsets
        else:
            values[valid] = self._arrays[tensor].reshape(-1)[offsets]
        return values

    def check(self, access: Access) -> None:
        for guard in access.guards if self._bounds == "error" else ():
            index, faults = self.each(guard.index), ~self._is_inside(guard)
            if guard.outside is Outside.PADDING:
                faults &= index >= 0
            if guard.outside is not Outside.SKIP and faults.any():
                size = self.each(guard.size)[faults][0]
                raise IndexError(fault_message(guard, access, index[faults][0], size))

    def _is_inside(self, guard: Coordinate) -> Array:
        position = self.each(guard)
        return (position >= 0) & (position < self.each(guard.size))

    def _atom(self, atom: Atom) -> Array:
        if isinstance(atom, Loop):
            return np.asarray(self._counters[atom])
        if isinstance(atom, Symbol):
            return np.asarray(self._sizes[atom], np.int64)
        if isinstance(atom, Load):
            elements = self._arrays[atom.tensor].reshape(-1)
            return np.asarray(elements[self.value(atom.offset)]).astype(np.int64)
        if isinstance(atom, Computed):
            return self.scalar(atom.body).astype(np.int64).reshape(self._extents)
        if isinstance(atom, Coordinate):
            index = self.value(atom.index)
            return np.where((index < 0) & atom.wraps, index + self.value(atom.size), index)
        assert isinstance(atom, Binary)
        with np.errstate(divide="ignore"):
            return np.asarray(_BINARY[type(atom)](self.value(atom.left), self.value(atom.right)))
