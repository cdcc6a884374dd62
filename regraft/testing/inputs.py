"""Arguments for a function: those that are given, and random ones whose indices are in range."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and its kin)
import numpy as np
import tvm_ffi
from tvm import relax

from regraft.describing.indexed import as_value
from regraft.graph.graph import in_order
from regraft.graph.operators import unknown_name
from regraft.graph.sizes import SizeContext
from regraft.graph.value import INPUT, Value
from regraft.indexing.access import Coordinate, Load
from regraft.indexing.integers.algebra import Index, Symbol, atoms, loops_in
from regraft.indexing.operations import Operation, Scatter
from regraft.indexing.reference import Array, Nest
from regraft.testing.running import CALL_ERRORS

T = TypeVar("T")

_NO_LIMIT = np.iinfo(np.int64).max
_MOST_SIZES = 8


def accepted_runs(
    run: Callable[[list[Any], set[str]], T],
    function: relax.Function,
    given: Mapping[str, Any],
    operations: Sequence[Operation],
    seed: int,
    size: int = 8,
    integers: Sequence[int] = range(1, 9),
) -> Iterator[T]:
    """Yields what `run` returns for each set of generated arguments that it accepts.

    `run` also gets the names of the generated inputs from which an index is computed. If it
    accepts nothing, its last error is raised.
    """
    faults = []
    count = len(_symbols(SizeContext(each.ty for each in function.params)))
    for sizes in _size_choices(count, size):
        generator, has_any = _Generator(function, given, operations, sizes, integers), False
        for arguments in generator.candidates(seed):
            try:
                result = run(arguments, set(generator.limits))
            except CALL_ERRORS as fault:
                faults.append(fault)
            else:
                has_any = True
                yield result
        if has_any:
            return
    raise faults[-1]


class _Generator:
    """Draws the inputs that are not given. An index stays below the length of its axis.

    `given` holds parameters and symbolic sizes by name. The others are taken from `sizes` in turn.
    Integers that the `operations` do not use as indices are drawn from `integers`, which should
    leave out zero, since they may be divisors.
    """

    def __init__(
        self,
        function: relax.Function,
        given: Mapping[str, Any],
        operations: Iterable[Operation],
        sizes: Sequence[int],
        integers: Sequence[int],
    ) -> None:
        self._types = {str(each.name): each.ty for each in function.params}
        self._given, self._integers = given, integers
        self._context = SizeContext(self._types.values())
        pairs = zip(_symbols(self._context), itertools.cycle(sizes), strict=False)
        self._sizes = {symbol: given.get(symbol.name, size) for symbol, size in pairs}
        names = [*self._types, *(symbol.name for symbol in self._sizes)]
        if strays := given.keys() - names:
            raise ValueError(unknown_name("parameter or size", min(strays), names))
        for name in given.keys() & self._types.keys():
            if isinstance(ty := self._types[name], relax.TensorType):
                axes = zip(self._context.shape(ty) or (), np.shape(given[name]), strict=False)
                self._sizes |= {s: length for s, length in axes if isinstance(s, Symbol)}
        self.limits: dict[str, Array] = {}
        """For each input that holds indices, the length of the axis that each element indexes."""
        self._assigning: set[str] = set()
        for operation in operations:
            is_assignment = isinstance(operation, Scatter) and operation.reduction == "update"
            for guard in operation.guards:
                self._limit_by(guard, is_assignment)

    def candidates(self, seed: int) -> Iterator[list[Any]]:
        """Inputs with ever smaller integers, for a model that adds something to its indices."""
        random = np.random.default_rng(seed)
        limits = (each[each < _NO_LIMIT].max(initial=1) for each in self.limits.values())
        for halvings in range(int(max([len(self._integers), *limits])).bit_length() + 1):
            yield [
                self._make(name, ty, self._given.get(name), random, halvings)
                for name, ty in self._types.items()
            ]

    def _shape(self, ty: relax.Type) -> tuple[int, ...] | None:
        shape = self._context.shape(ty)
        if shape is None or not self._knows(*shape):
            return None
        return Nest((), {}, self._sizes).shape(shape)

    def _limit_by(self, guard: Coordinate, is_assignment: bool) -> None:
        if not self._knows(guard.size):
            return
        size = int(Nest((), {}, self._sizes).value(guard.size))
        for load in (atom for atom in atoms(guard.index) if isinstance(atom, Load)):
            tensor = as_value(load.tensor)
            for source in _integer_inputs_behind(tensor):
                if (name := source.name) in self._types and name not in self._given:
                    unlimited = np.full(self._shape(self._types[name]) or (), _NO_LIMIT)
                    limits = self.limits.setdefault(name, unlimited).reshape(-1)
                    read = self._offsets(load) if source is tensor else slice(None)
                    limits[read] = np.minimum(limits[read], size)
                    self._assigning |= {name} if is_assignment else set()

    def _offsets(self, load: Load) -> Array | slice:
        """The elements that `load` reads. The columns of one tensor may index different axes."""
        loops = tuple(loops_in(load))
        is_known = self._knows(load.offset, *(loop.extent for loop in loops))
        return Nest(loops, {}, self._sizes).each(load.offset) if is_known else slice(None)

    def _knows(self, *indices: Index) -> bool:
        return all(at in self._sizes for at in atoms(*indices) if isinstance(at, Symbol | Load))

    def _make(
        self, name: str, ty: relax.Type, given: Any, random: np.random.Generator, halvings: int
    ) -> Any:
        if isinstance(ty, relax.TupleType):
            parts = zip(ty.fields, given or [None] * len(ty.fields), strict=True)
            return [self._make(name, *part, random, halvings) for part in parts]
        dtype, is_tensor = str(getattr(ty, "dtype", None) or ""), isinstance(ty, relax.TensorType)
        if given is None:
            if (shape := self._shape(ty)) is None or (is_tensor and not dtype):
                raise ValueError(f"cannot make up a {ty}; pass inputs={{{name!r}: ...}}")
            given = self._draw(name, shape, dtype, random, halvings) if is_tensor else shape
        if is_tensor:
            return np.asarray(given, dtype or None)
        return tvm_ffi.Shape(given) if isinstance(ty, relax.ShapeType) else given

    def _draw(
        self,
        name: str,
        shape: Sequence[int],
        dtype: str,
        random: np.random.Generator,
        halvings: int,
    ) -> Any:
        if dtype == "bool":
            return random.random(shape) < 0.5
        if "int" not in dtype:
            return random.standard_normal(shape, "float64" if dtype == "float64" else "float32")
        allowed = [each for each in self._integers if each >= np.iinfo(dtype).min]
        others = random.choice(allowed[: max(len(allowed) >> halvings, 1)], shape)
        stated = np.broadcast_to(self.limits.get(name, _NO_LIMIT), shape)
        limits = np.maximum(np.minimum(stated, min(np.iinfo(dtype).max, _NO_LIMIT)) >> halvings, 1)
        indices = _spread(limits, random) if name in self._assigning else random.integers(0, limits)
        return np.where(stated == _NO_LIMIT, others, indices)


def _size_choices(count: int, size: int) -> Iterator[Sequence[int]]:
    """Lengths for `count` symbolic sizes, in the order in which to try them.

    Sizes that differ show a mix-up of two axes, but a model may need some to be equal. So first
    all differ, then one differs from the rest, and in the end all are `size`.
    """
    if count > 1:
        yield range(size, size + _MOST_SIZES)
        for doubled in reversed(range(min(count, _MOST_SIZES))):
            yield [2 * size if at == doubled else size for at in range(count)]
    yield [size]


def _symbols(context: SizeContext) -> list[Symbol]:
    return [each for each in map(context.index, context.sizes) if isinstance(each, Symbol)]


def _spread(limits: Array, random: np.random.Generator) -> Array:
    """A number below each limit, which repeats only once all others have been drawn."""
    drawn = np.zeros(np.shape(limits), np.int64)
    for limit in np.unique(limits):
        count = int((limits == limit).sum())
        drawn[limits == limit] = np.resize(random.choice(limit, min(limit, count), False), count)
    return drawn


def _integer_inputs_behind(tensor: Value) -> list[Value]:
    def ends(value: Value) -> bool:
        return "float" in value.dtype or value.dtype == "bool"

    return [value for value in in_order([tensor], skip=ends) if value.op == INPUT]
