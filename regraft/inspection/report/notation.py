"""A gather or a scatter as a line of NumPy, such as `cache[:, :, pos] = k`.

A description counts with loops, and NumPy with axes. So each piece of text carries the loop that
runs along each of its axes, and is transposed or given new axes where its neighbours need that.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from regraft.indexing.access import (
    Access,
    Coordinate,
    Load,
    Offsets,
    Outside,
    Tensor,
    extents,
    flatten,
    is_stored,
    unflatten,
)
from regraft.indexing.computed import Computed
from regraft.indexing.integers.algebra import (
    Index,
    Loop,
    Polynomial,
    Shape,
    atoms,
    format_terms,
    loops_in,
    outermost_first,
)
from regraft.indexing.integers.nonlinear import Binary, Maximum, Minimum, Quotient, Remainder
from regraft.indexing.nests import canonical, split_divided_loops
from regraft.indexing.operations import Gather, Operation, Scatter
from regraft.indexing.ordering import Group, Ordering, Sort
from regraft.indexing.scalars import Reduce, accesses_in
from regraft.indexing.tensors.axes import Axis, axes_of
from regraft.indexing.tensors.describe import format_shape
from regraft.indexing.tensors.layouts import Layout, Run, place_of_indices
from regraft.inspection.report.formulas import Axes, Formulas, literal, unbracketed

_UFUNCS = {"add": "add", "mul": "multiply", "min": "minimum", "max": "maximum"}
_BINARY: dict[type[Binary], str] = {
    Quotient: "{} // {}",
    Remainder: "{} % {}",
    Minimum: "np.minimum({}, {})",
    Maximum: "np.maximum({}, {})",
}


class Array(NamedTuple):
    text: str
    axes: Axes


class Subscript(NamedTuple):
    """`tensor[key]`, whose result has `axes`."""

    tensor: str
    key: tuple[str, ...]
    axes: Axes

    @property
    def array(self) -> Array:
        return Array(self.tensor + _brackets(self.key), self.axes)


def notation(operation: Operation, result: str, name: Callable[[Tensor], str]) -> str:
    """A statement that computes `result`, or that writes into the base where there is one.

    The result may differ by axes of length one. What is out of range is left to NumPy's rules.
    """
    if isinstance(operation, Ordering):
        return _ordering(operation, result, name)
    operation, writer = split_divided_loops(operation, _positions), _Writer(name)
    if isinstance(operation, Scatter):
        last = writer.scatter(operation, result)
    else:
        last = f"{result} = {writer.gather(operation)}"
    return "; ".join([*writer.formulas.definitions, last])


def _ordering(ordering: Ordering, result: str, name: Callable[[Tensor], str]) -> str:
    """NumPy has no grouping, and sorts only upwards, so these two are functions of our own."""
    shape = (ordering.iterations,) if isinstance(ordering, Group) else extents(ordering.loops)
    keys, writer = canonical(Gather(shape, ordering.loops, ordering.body)), _Writer(name)
    text = writer.gather(split_divided_loops(keys, _positions))
    if isinstance(ordering, Group):
        text = f"group({text}, {ordering.count})"
    elif isinstance(ordering, Sort):
        prefix = "" if ordering.kept == ordering.axis.extent else f"[..., :{ordering.kept}]"
        text = f"argsort({text}{', descending=True' * ordering.descending}){prefix}"
    return "; ".join([*writer.formulas.definitions, f"{result} = {text}"])


def _positions(operation: Operation | Reduce) -> list[Index]:
    """Where each tensor is touched, axis by axis. A loop that spans two axes is divided here."""
    accesses = accesses_in(operation) if isinstance(operation, Reduce) else operation.accesses
    loads = [atom for atom in atoms(*operation.indices) if isinstance(atom, Load)]
    places = [(each.offset, each.tensor.shape) for each in accesses]
    places += [(load.offset, load.tensor.shape) for load in loads]
    if isinstance(operation, Gather):
        places.append((flatten(operation.loops, extents(operation.loops)), operation.shape))
    return [position for place in places for position in unflatten(*place)]


class _Writer:
    def __init__(self, name: Callable[[Tensor], str]) -> None:
        self._name = name
        self.formulas = Formulas(self._leaf, lambda each: split_divided_loops(each, _positions))

    def gather(self, operation: Operation) -> str:
        lengths, is_whole = (
            extents(operation.loops),
            operation.body.free_loops >= {*operation.loops},
        )
        if operation.is_move and is_whole:
            text = _in_order(self._read(operation.source), operation.loops).text
        else:
            text = self.formulas.of(operation.body, operation.loops)
            text = text if is_whole else f"np.broadcast_to({text}, {format_shape(lengths)})"
        has_shape = lengths == tuple(size for size in operation.shape if size != 1)
        return unbracketed(text) if has_shape else text + _reshape(lengths, operation.shape)

    def scatter(self, operation: Scatter, result: str) -> str:
        base = operation.base
        written = self._name(base) if base is not None and operation.copies_base else result
        target = self._subscript(operation.target, written, operation.loops)
        values = unbracketed(self.formulas.of(operation.body, target.axes))
        if operation.reduction == "update":
            write = f"{target.tensor}{_brackets(target.key) or '[...]'} = {values}"
        else:
            ufunc = _UFUNCS[operation.reduction]
            write = f"np.{ufunc}.at({target.tensor}, {_key_object(target.key)}, {values})"
        if operation.copies_base:
            return write
        shape = format_shape(operation.shape)
        start = f"np.empty({shape})" if base is None else f"np.full({shape}, {self._name(base)})"
        return f"{result} = {start}; {write}"

    def _leaf(self, access: Access, axes: Axes) -> str:
        if is_stored(access.tensor):
            return self._read_as(access, axes)
        if isinstance(access.tensor, Offsets):
            return self._operand(access.offset, axes)
        skipping = [guard for guard in access.guards if guard.outside is not Outside.FAULT]
        tests = (f"np.isin({self._index(x, axes)}, range({x.size}))" for x in skipping)
        factors = [
            *([] if skipping and access.dtype == "bool" else [literal(access.tensor)]),
            *tests,
        ]
        return factors[0] if len(factors) == 1 else f"({' * '.join(factors)})"

    def _read(self, access: Access) -> Array:
        return self._subscript(access, self._name(access.tensor)).array

    def _read_as(self, access: Access, wanted: Axes) -> str:
        """`access` as text that broadcasts to `wanted`, by one reshape where that is enough."""
        name = self._name(access.tensor)
        read = self._subscript(access, name)
        is_whole = not _trimmed(read.key) and _in_order(read.array, wanted) == read.array
        if not is_whole or read.tensor == name:
            return _aligned(read.array, wanted)
        lengths = tuple(_length(axis if axis in read.axes else None) for axis in wanted)
        return name + _reshape(access.tensor.shape, lengths)

    def _subscript(self, access: Access, tensor: str, needed: Sequence[Loop] = ()) -> Subscript:
        """`access` as a subscript, with an axis for each loop that it uses or that is `needed`."""
        axes = axes_of(access)
        tensor += _reshape(access.tensor.shape, tuple(size for size, _ in axes))
        idle = [loop for loop in needed if loop not in loops_in(access.offset)]
        if idle:  # Only an array of indices can name one element several times.
            axes, tensor = [(1, 0), *axes], f"{tensor}[None]"
        layout = Layout((size, _unchecked(position)) for size, position in axes)
        slices = [_as_slice(axis, layout.run(at)) for at, axis in enumerate(axes)]
        slices = [None, *slices[1:]] if idle else slices
        picks = [position for (_, position), cut in zip(axes, slices, strict=True) if not cut]
        shared = self._shared_axes(picks, idle)
        key = [
            cut.text if cut else self._index(position, shared)
            for (_, position), cut in zip(axes, slices, strict=True)
        ]
        if idle:
            key[0] = f"np.zeros({format_shape(tuple(map(_length, shared)))}, int)"
        return Subscript(tensor, tuple(key), _result_axes(slices, shared))

    def _shared_axes(self, picks: Sequence[Index], idle: Sequence[Loop]) -> Axes:
        """The axes to which the index arrays broadcast: those of one of them, if it has all."""
        loops = loops_in(*picks) | set(idle)
        outermost = (at for pick in picks for at in _loads(pick))
        candidates = [self._load(load).axes for load in outermost]
        whole = [axes for axes in candidates if loops <= set(axes)]
        by_position: Axes = tuple(outermost_first(loops))
        axes = max(whole, key=len, default=by_position)
        while loops and not axes[-1]:  # As in `scatter_nd`, where that axis lists the coordinates.
            axes = axes[:-1]
        return axes

    def _load(self, load: Load) -> Array:
        return self._read(Access(load.tensor, load.offset))

    def _index(self, index: Index, axes: Axes) -> str:
        if isinstance(index, Load):
            return self._read_as(Access(index.tensor, index.offset), axes)
        if isinstance(index, Computed):
            return self.formulas.of(index.body, axes)
        if isinstance(index, Loop):
            return _aligned(Array(f"np.arange({index.extent})", (index,)), axes)
        if isinstance(index, Coordinate):
            return self._index(index.index, axes)
        if isinstance(index, Binary):
            return _BINARY[type(index)].format(*(self._operand(part, axes) for part in index.parts))
        if isinstance(index, Polynomial):
            return format_terms(index.terms, lambda atom: self._operand(atom, axes))
        return str(index)

    def _operand(self, index: Index, axes: Axes) -> str:
        is_compound = isinstance(_unchecked(index), Polynomial | Quotient | Remainder)
        return f"({self._index(index, axes)})" if is_compound else self._index(index, axes)


def _unchecked(position: Index) -> Index:
    return position.index if isinstance(position, Coordinate) else position


def _loads(index: Index) -> list[Load]:
    """The loads that `index` computes with, without those that only say where to load."""
    found = [atom for atom in atoms(index) if isinstance(atom, Load)]
    inner = set(atoms(*(load.offset for load in found)))
    return [load for load in found if load not in inner]


def _as_slice(axis: Axis, run: Run | None) -> Array | None:
    """The text of the slice of an axis, if a loop of its own steps through it."""
    if axis == (1, 0):
        return Array(":", (None,))
    if run is None or run.loop is None:
        return None
    first, last = (0, axis[0]) if run.step > 0 else (axis[0] - 1, -1)
    text = f"{'' if run.start == first else run.start}:{'' if run.stop == last else run.stop}"
    return Array(text if run.step == 1 else f"{text}:{run.step}", (run.loop,))


def _result_axes(slices: Sequence[Array | None], shared: Axes) -> Axes:
    """The axes of the slices, with those of the index arrays among them."""
    sliced = tuple(cut.axes[0] for cut in slices if cut)
    at = place_of_indices([at for at, cut in enumerate(slices) if not cut])
    return (*sliced[:at], *shared, *sliced[at:])


def _in_order(array: Array, wanted: Sequence[Loop | None]) -> Array:
    """`array`, transposed to have its loops in the order of `wanted`."""
    places = [at for at, loop in enumerate(array.axes) if loop]
    ordered = iter(sorted(places, key=lambda at: wanted.index(array.axes[at])))
    order = [next(ordered) if loop else at for at, loop in enumerate(array.axes)]
    if order == sorted(order):
        return array
    transposed = "T" if order == [1, 0] else f"transpose{tuple(order)}"
    return Array(f"{array.text}.{transposed}", tuple(array.axes[at] for at in order))


def _aligned(array: Array, wanted: Axes) -> str:
    """`array` in a form that broadcasts to the axes `wanted`."""
    array = _in_order(array, wanted)
    pending, key = list(array.axes), []
    for axis in reversed(wanted):
        while axis and axis in pending and not pending[-1]:
            key.append("0")
            pending.pop()
        if pending and pending[-1] in (axis, None):
            key.append(":")
            pending.pop()
        elif pending:
            key.append("None")
    key += ["0"] * len(pending)
    return array.text + _brackets(key[::-1])


def _length(axis: Loop | None) -> Index:
    return axis.extent if axis else 1


def _reshape(shape: Shape, seen_as: Shape) -> str:
    return "" if seen_as == shape else f".reshape({', '.join(map(str, seen_as)) or '()'})"


def _trimmed(key: Sequence[str]) -> list[str]:
    kept = list(key)
    while kept and kept[-1] == ":":
        kept.pop()
    return kept


def _brackets(key: Sequence[str]) -> str:
    return f"[{', '.join(kept)}]" if (kept := _trimmed(key)) else ""


def _key_object(key: Sequence[str]) -> str:
    kept = _trimmed(key)
    return (
        kept[0] if len(kept) == 1 and ":" not in kept[0] else f"np.s_{_brackets(kept) or '[...]'}"
    )
