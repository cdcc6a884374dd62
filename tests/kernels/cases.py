"""A catalogue of descriptions with inputs, for every back end to run against the reference."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import ml_dtypes
import numpy as np

from regraft.indexing.access import Access, Coordinate, Load, Operand, Outside, Result, loops_over
from regraft.indexing.integers.algebra import Index, Symbol
from regraft.indexing.integers.nonlinear import divide
from regraft.indexing.nests import canonical
from regraft.indexing.operations import Gather, Operation, Scatter
from regraft.indexing.reference import Nest, evaluate
from regraft.indexing.scalars import apply
from regraft.indexing.tensors import describe
from regraft.indexing.tensors.keys import select

ALL = slice(None)
DTYPES = (
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64"),
)
REDUCTIONS = ("update", "add", "mul", "min", "max")


def numpy_dtype(dtype: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, dtype, dtype))


@dataclass(frozen=True)
class Case:
    """An abstract, canonical operation, with the values of its tensors and symbols."""

    operation: Operation
    arrays: tuple[np.ndarray, ...]
    sizes: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return Nest((), {}, self._sizes).shape(self.operation.shape)

    @property
    def can_be_in_place(self) -> bool:
        return isinstance(self.operation, Scatter) and self.operation.copies_base

    @property
    def _sizes(self) -> dict[Symbol, int]:
        return dict(zip(self.operation.symbols, self.sizes, strict=True))

    def expected(self, bounds: str = "error") -> np.ndarray:
        """The result. Under "error", a case in `FAULTY` raises its `IndexError` instead."""
        arrays = dict(zip(self.operation.tensors, self.arrays, strict=True))
        return evaluate(self.operation, arrays, self._sizes, bounds)


def assert_same_bits(actual: np.ndarray, expected: np.ndarray) -> None:
    """Equal, down to the sign of zero. Any NaN is as good as another."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    with np.errstate(invalid="ignore"):
        compared = ~((actual != actual) & (expected != expected))
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits)[compared], expected.view(bits)[compared])


class Inputs:
    """Makes tensors, and remembers a random array for each."""

    def __init__(self, seed: int = 0) -> None:
        self.random = np.random.default_rng(seed)
        self._arrays: dict[Operand, np.ndarray] = {}
        self._sizes: dict[Symbol, int] = {}

    def size(self, value: int) -> Symbol:
        symbol = Symbol(f"n{len(self._sizes)}")
        self._sizes[symbol] = value
        return symbol

    def given(self, array, shape=None) -> Operand:
        array = np.asarray(array)
        tensor = Operand(len(self._arrays), tuple(shape or array.shape), array.dtype.name)
        self._arrays[tensor] = array
        return tensor

    def values(self, *shape, dtype="float32", special=False) -> Operand:
        """Random elements; with `special`, a third of the floats are NaN, infinite or zero."""
        sizes, kind = self._shape(shape), numpy_dtype(dtype)
        if "float" not in dtype:
            array = self.random.integers(0, 2 if dtype == "bool" else 2**64, sizes, np.uint64)
        else:
            array = self.random.standard_normal(sizes)
            if special:
                odd = self.random.choice([np.nan, np.inf, -np.inf, *[0.0, -0.0] * 6], sizes)
                array = np.where(self.random.random(sizes) < 1 / 3, odd, array)
        return self.given(np.asarray(array).astype(kind), shape)

    def indices(self, *shape, below: Index, low: int | None = None, dtype="int64") -> Operand:
        """Random indices, by default negative ones too."""
        [below] = self._shape([below])
        array = self.random.integers(-below if low is None else low, below, self._shape(shape))
        return self.given(np.asarray(array).astype(dtype), shape)

    def case(self, operation: Operation) -> Case:
        operation = canonical(operation)
        arrays = tuple(self._arrays[tensor] for tensor in operation.tensors)
        return Case(operation.abstract, arrays, tuple(map(self._sizes.get, operation.symbols)))

    def _shape(self, shape) -> tuple[int, ...]:
        return Nest((), {}, self._sizes).shape(shape)


Recipe = Callable[[Inputs], Operation]


def make(recipe: Recipe, name: str = "") -> Case:
    inputs = Inputs(zlib.crc32(name.encode()))
    return inputs.case(recipe(inputs))


def read(data, *key) -> Gather:
    return select(data, key).read()


def write(new: Inputs, data, *key, reduction="update", special=False) -> Scatter:
    selection = select(data, key)
    values = new.values(*selection.shape, dtype=data.dtype, special=special)
    return selection.write(values, reduction)


def filled(new: Inputs, scatter: Scatter) -> Scatter:
    return replace(scatter, base=new.values(dtype=scatter.dtype))


def messages(new, nodes=23, edges=90, width=19, dtype="float32", sources=None, targets=None):
    """`out[dst] += x[src] * w[:, None]`: a gather and a scale fused into a scatter."""
    x, out = new.values(nodes, width, dtype=dtype), new.values(nodes, width, dtype=dtype)
    src = sources or new.indices(edges, below=nodes)
    dst = targets or new.indices(edges, below=nodes)
    selection = select(out, [dst])
    scatter = Scatter(
        out.shape,
        selection.loops,
        select(x, [src]).access,
        replace(selection.access, tensor=Result(out.shape, dtype)),
        out,
        "add",
    )
    weights = Access(new.values(edges, dtype=dtype), selection.loops[0])
    return replace(scatter, body=apply("multiply", scatter.body, weights))


def rows_with_policy(new: Inputs, outside: Outside, low: int, below: int) -> Scatter:
    base, rows = new.values(9, 21), new.indices(30, low=low, below=below)
    i, j = loops = loops_over([30, 21])
    row = Coordinate(Load(rows, i), 9, wraps=False, outside=outside)
    target = Access.at(Result(base.shape, base.dtype), [row, j])
    return Scatter(base.shape, loops, Access.at(new.values(30, 21), loops), target, base)


def window_at(new: Inputs, start: int, reading: bool = False) -> Operation:
    """`cache[:, start + arange(5)]`, with a start that is read at run time."""
    cache, first = new.values(3, 12, 10), new.given(np.int64(start))
    h, i, j = loops = loops_over([3, 5, 10])
    access = Access.at(cache, [h, Coordinate(Load(first, 0) + i, 12), j])
    selection = describe.Selection(loops, access)
    return selection.read() if reading else selection.write(new.values(3, 5, 10))


def padded_read(new: Inputs) -> Gather:
    """A guard on the innermost loop, with no index tensor."""
    i, j = loops = loops_over([4, 25])
    column = Coordinate(j - 3, 20, wraps=False, outside=Outside.SKIP)
    return Gather((4, 25), loops, Access.at(new.values(4, 20), [i, column]))


def divided_read(new: Inputs) -> Gather:
    """Rows of a transposed matrix seen in another shape, which leaves divisions in the offset."""
    flat = select(new.values(10, 6), [new.indices(7, below=10)])
    row, column = divide(flat.access.offset, 15)
    access = Access(new.values(15, 4), column * 4 + row, flat.access.guards)
    return replace(flat, access=access).read()


def without_base(new: Inputs) -> Scatter:
    return replace(write(new, new.values(6, 35), slice(None, None, -1)), base=None)


def distinct_rows(new: Inputs) -> Scatter:
    rows = new.given(new.random.permutation(40)[:25])
    return replace(write(new, new.values(40, 18), rows, reduction="add"), distinct=True)


def columns(new: Inputs, count=50, cells=70, channels=19, reduction="update") -> Scatter:
    """`canvas[:, cell] = features.T`."""
    selection = select(new.values(channels, cells), [ALL, new.indices(count, below=cells)])
    source = Access.at(new.values(count, channels), selection.loops[::-1])
    return selection.write_from(source, reduction)


def growing_cache(new: Inputs) -> Scatter:
    past, width = new.size(6), new.size(21)
    return write(new, new.values(2, past + 1, width), ALL, new.indices(new.size(4), below=7))


def typed(new: Inputs, dtype: str, reduction: str, width: int = 37) -> Scatter:
    base = new.values(11, width, dtype=dtype, special=True)
    return write(new, base, new.indices(30, below=11), reduction=reduction, special=True)


_VALID: dict[str, Recipe] = {
    "take_rows": lambda new: read(new.values(17, 45), new.indices(4, 9, below=17)),
    "take_middle": lambda new: read(new.values(3, 11, 8), ALL, new.indices(14, below=11)),
    "take_last": lambda new: read(new.values(5, 31), ALL, new.indices(43, below=31, dtype="int32")),
    "take_one": lambda new: read(new.values(9), new.indices(below=9)),
    "take_clip": lambda new: describe.take(
        new.values(7, 9), new.indices(20, below=30), 0, "clip"
    ).read(),
    "take_wrap": lambda new: describe.take(
        new.values(new.size(7), 9), new.indices(20, below=30, dtype="int8"), 0, "wrap"
    ).read(),
    "take_uint8": lambda new: read(
        new.values(250, 3), new.indices(40, low=0, below=250, dtype="uint8")
    ),
    "take_nothing": lambda new: read(new.values(5, 8), new.indices(0, below=5)),
    "take_symbolic": lambda new: read(
        new.values(new.size(13), new.size(27)), new.indices(new.size(10), below=13)
    ),
    "take_symbolic_empty": lambda new: read(
        new.values(4, new.size(0)), new.indices(new.size(3), below=4)
    ),
    "gather_points": lambda new: describe.nd(new.values(9, 9), new.indices(77, 2, below=9)).read(),
    "gather_columns": lambda new: describe.nd(
        new.values(6, 6, 17), new.indices(2, 21, below=6), layout="columns"
    ).read(),
    "gather_batched": lambda new: describe.nd(
        new.values(3, 10, 16), new.indices(3, 13, 1, below=10), batch_dims=1
    ).read(),
    "gather_elements": lambda new: describe.elements(
        new.values(6, 15), new.indices(5, 22, below=15), 1
    ).read(),
    "gather_elements_symbolic": lambda new: describe.elements(
        new.values(4, new.size(40)), new.indices(3, 37, below=4), 0
    ).read(),
    "gather_reversed": lambda new: read(
        new.values(8, 33), new.indices(12, below=8), slice(None, None, -2)
    ),
    "gather_padded": padded_read,
    "gather_divided": divided_read,
    "gather_window": partial(window_at, start=-2, reading=True),
    "set_rows": lambda new: write(new, new.values(13, 41), new.indices(30, below=13)),
    "set_cache": lambda new: write(new, new.values(4, 20, 32), ALL, new.indices(1, below=20)),
    "set_one": lambda new: write(new, new.values(9), new.indices(below=9)),
    "set_points": lambda new: write(
        new, new.values(5, 6), new.indices(70, below=5), new.indices(70, below=6, dtype="int32")
    ),
    "set_broadcast": lambda new: select(new.values(12, 27), [new.indices(5, below=12)]).write(
        new.values()
    ),
    "set_slice": lambda new: write(new, new.values(21, 50), slice(2, 19, 3), slice(5, 44)),
    "set_strided": lambda new: write(new, new.values(7, 50), ALL, slice(47, 2, -3)),
    "set_unit_axis": lambda new: write(new, new.values(1, 19), new.indices(4, below=1)),
    "set_nothing": lambda new: write(new, new.values(5, 8), new.indices(0, below=5)),
    "set_window": partial(window_at, start=6),
    "set_columns": columns,
    "set_symbolic": growing_cache,
    "set_without_base": without_base,
    "set_skipping": partial(rows_with_policy, outside=Outside.SKIP, low=-5, below=14),
    "set_padding": partial(rows_with_policy, outside=Outside.PADDING, low=-5, below=9),
    "fill_rows": lambda new: filled(new, write(new, new.values(30, 70), new.indices(9, below=30))),
    "fill_columns": lambda new: filled(new, columns(new)),
    "add_columns": partial(columns, reduction="add"),
    "add_histogram": lambda new: filled(
        new, write(new, new.values(17), new.indices(500, below=17), reduction="add")
    ),
    "add_elements": lambda new: describe.write_elements(
        new.values(6, 20), new.indices(15, 18, below=6), new.values(16, 20), 0, "add"
    ),
    "add_distinct": distinct_rows,
    "add_messages": messages,
    "add_messages_symbolic": lambda new: filled(
        new, messages(new, new.size(23), new.size(90), new.size(19))
    ),
    "add_messages_float16": partial(messages, dtype="float16"),
    "add_messages_bfloat16": partial(messages, dtype="bfloat16"),
}

_FAULTY: dict[str, Recipe] = {
    "take_past_end": lambda new: read(new.values(6, 20), new.given([1, 6, 2, 9])),
    "take_below_start": lambda new: read(new.values(3, 6), ALL, new.given([-6, -7, 5])),
    "take_extremes": lambda new: read(new.values(6), new.given([0, 2**63 - 1, -(2**63), 2**32])),
    "take_from_empty": lambda new: read(new.values(new.size(0), 4), new.given([0])),
    "gather_more_than_there_is": lambda new: describe.elements(
        new.values(4, new.size(30)), new.indices(3, 37, below=4), 0
    ).read(),
    "gather_second_axis": lambda new: read(
        new.values(4, 5), new.given([0, 1, 3]), new.given([4, 5, 0])
    ),
    "set_past_end": lambda new: write(new, new.values(2, 6, 20), ALL, new.given([1, 2, 6, 3])),
    "set_unit_axis_missed": lambda new: write(new, new.values(1, 19), new.given([0, 1])),
    "set_window_past_end": partial(window_at, start=9),
    "set_padding_past_end": partial(rows_with_policy, outside=Outside.PADDING, low=-5, below=14),
    "add_many_bad": lambda new: filled(
        new, write(new, new.values(17), new.indices(500, below=25), reduction="add")
    ),
    "add_bad_source": lambda new: messages(new, sources=new.indices(90, below=30)),
    "add_bad_target": lambda new: messages(new, targets=new.indices(90, below=30)),
}

VALID = {name: make(recipe, name) for name, recipe in _VALID.items()}
"""Cases whose result is the same under either `bounds`."""

FAULTY = {name: make(recipe, name) for name, recipe in _FAULTY.items()}
"""Cases with an index out of range."""

TYPED = {
    f"{reduction}_{dtype}": make(partial(typed, dtype=dtype, reduction=reduction), dtype)
    for dtype in DTYPES
    for reduction in REDUCTIONS
}
"""Rows with duplicates, NaN, infinities and signed zeros, for each type and reduction."""
