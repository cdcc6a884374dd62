"""Inputs for one graph: ordinary ones, and those at the edges."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from regraft.graph.formulas import Formula
from regraft.testing.parameters import Parameter
from regraft.testing.reference.table import Array
from regraft.testing.soundness.graphs.terms import Shape
from regraft.testing.soundness.operator_set import ERRORS, Inputs, Runnable, Unrunnable
from regraft.testing.soundness.standard import Standard

Random = np.random.Generator

_STYLES = (
    *("normal", "grid", "special", "near", "normal", "special"),
    *("positive", "large", "tiny", "uniform", "out of range", "grid"),
)
_LENGTHS = (0, 1, 1, 2, 3, 4, 5, 7)
_SPECIAL = (math.nan, math.inf, -math.inf, 0.0, -0.0)
_FAR = 2**30

_formula = functools.lru_cache(maxsize=256)(Formula)


def symbols_of(parameters: Sequence[Parameter]) -> list[str]:
    sizes = (size for each in parameters for size in each.shape if isinstance(size, str))
    return sorted({name for size in sizes for name in _formula(size).names})


class Domain:
    """The inputs of `graph` at some lengths of its symbols.

    Which of them are indices, and of what range, is found by running the graph. So that works
    for any operator, and through any arithmetic.
    """

    def __init__(self, graph: Runnable, sizes: Mapping[str, int]) -> None:
        self._graph = graph
        self.runs = 0
        self._types: dict[str, tuple[Shape, str]] = {
            each.name: (tuple(_length(size, sizes) for size in each.shape), each.dtype)
            for each in graph.parameters
        }

    @functools.cached_property
    def ranges(self) -> dict[str, tuple[Array, Array]]:
        """For each index: the least value of each element, and one more than the greatest."""
        integers = [name for name, (_, dtype) in self._types.items() if "int" in dtype]
        for fill in (0, 1) if integers and self._graph.has_indices else ():
            base = self._filled(fill)
            if self._outcome(base) is None:
                found = {name: self._range(name, base) for name in integers}
                return {name: each for name, each in found.items() if each}
        return {}

    @property
    def fails_for_its_shapes(self) -> bool:
        return self._outcome(self._filled(0)) is ValueError

    def _filled(self, fill: int) -> Inputs:
        return {name: np.full(shape, fill, dtype) for name, (shape, dtype) in self._types.items()}

    def _outcome(self, inputs: Inputs) -> type[Exception] | None:
        self.runs += 1
        try:
            self._graph.run(inputs)
        except (*ERRORS, Unrunnable) as error:
            return next((kind for kind in ERRORS if isinstance(error, kind)), Unrunnable)
        return None

    def _range(self, name: str, base: Inputs) -> tuple[Array, Array] | None:
        shape, dtype = self._types[name]
        limits = np.iinfo(dtype)

        def accepts(key: object, index: int) -> bool:
            changed = base[name].copy()
            changed[key] = min(max(index, limits.min), limits.max)  # type: ignore[call-overload]
            return self._outcome({**base, name: changed}) is not IndexError

        if accepts(..., _FAR):
            return None
        low, high = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        has_columns = bool(shape) and 1 < shape[-1] <= 5
        for key in [(..., at) for at in range(shape[-1])] if has_columns else [...]:
            high[key] = end = _first_refused(functools.partial(accepts, key))
            low[key] = -end if limits.min < 0 and accepts(key, -end) else 0
        return low, high

    def drawn(
        self, random: Random, style: str, numbers: Sequence[float], standard: Standard
    ) -> Inputs:
        inputs = {}
        for name, (shape, dtype) in self._types.items():
            own = style if random.random() < 0.8 else "normal"
            if name in self.ranges:
                array = _indices(random, *self.ranges[name], own, standard)
            elif "float" in dtype:
                array = _floats(random, shape, own, numbers, np.dtype(dtype).itemsize)
                array = (
                    np.where(np.isfinite(array), array, 0)
                    if "finite" in standard.assumed
                    else array
                )
            elif "int" in dtype:
                own = "grid" if "no_overflow" in standard.assumed and own != "positive" else own
                array = _integers(random, shape, own, numbers, np.iinfo(dtype))
            else:
                array = random.random(shape) < random.choice((0.5, 0.5, 0.5, 0, 1))
            if "non_negative" in standard.assumed and "int" in dtype:
                array = np.where(array < 0, ~array, array)
            with np.errstate(over="ignore"):
                inputs[name] = np.asarray(array).astype(dtype)
        return inputs

    def repaired(self, inputs: Inputs, to_the_end: bool) -> Inputs:
        """`inputs` with each index that is out of range moved to one end of its axis."""
        mended = dict(inputs)
        for name, (low, high) in self.ranges.items():
            is_inside = (low <= inputs[name]) & (inputs[name] < high)
            mended[name] = np.where(is_inside, inputs[name], (high - 1) * to_the_end).astype(
                inputs[name].dtype
            )
        return mended

    def options(self, reach: int) -> dict[str, list[range]]:
        """The values to try for each integer or boolean element: its axis, or up to `reach`."""
        options, filled = {}, self._filled(0)
        if not all(x.size for x in filled.values()) and self._outcome(filled) is IndexError:
            reach = 1  # No index is in range of an empty axis.
        for name, (shape, dtype) in self._types.items():
            if "float" not in dtype:
                ends = (0, 2) if dtype == "bool" else (-reach * dtype.startswith("i"), reach)
                low, high = (np.broadcast_to(each, shape) for each in self.ranges.get(name, ends))
                options[name] = list(map(range, low.flat, high.flat))
        return options

    def every(self, reach: int) -> Iterator[Inputs]:
        """Floats that all differ, with each combination of the other elements."""
        numbers, options = itertools.count(2), self.options(reach)
        floats = {
            name: np.fromiter(numbers, dtype, math.prod(shape)).reshape(shape)
            for name, (shape, dtype) in self._types.items()
            if name not in options
        }
        for picks in itertools.product(*(itertools.product(*each) for each in options.values())):
            yield floats | {
                name: np.array(elements, self._types[name][1]).reshape(self._types[name][0])
                for name, elements in zip(options, picks, strict=True)
            }


def styles(random: Random) -> Iterator[str]:
    """Each style in turn, in a random order."""
    while True:
        yield from map(str, random.permutation(_STYLES))


def lengths(random: Random, usual: Mapping[str, int]) -> Mapping[str, int]:
    """Lengths for symbols: those for which the graph was made, or others."""
    if random.random() < 0.3:
        return usual
    return {name: int(random.choice(_LENGTHS)) for name in usual}


def numbers_in(arrays: Sequence[Array]) -> list[float]:
    """A few finite elements of each array."""
    found = (each for array in arrays for each in array.astype(np.float64).flat[:4])
    return [float(each) for each in found if math.isfinite(each)]


def _length(size: int | str, sizes: Mapping[str, int]) -> int:
    length = size if isinstance(size, int) else _formula(size).evaluate(sizes)
    assert isinstance(length, int)
    return max(length, 0)


def _first_refused(accepts: "functools.partial[bool]") -> int:
    low, high = 0, 1
    while high < _FAR and accepts(high):
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if accepts(middle) else (low, middle)
    return high


def _indices(random: Random, low: Array, high: Array, style: str, standard: Standard) -> Array:
    if "distinct" in standard.assumed:
        return _distinct(random, low, high)
    indices = np.array(random.integers(low * (style != "positive"), high))
    if style == "out of range" and indices.size and "in_range" not in standard.assumed:
        at = random.integers(indices.size)
        # An index that a graph wraps itself is not wrapped again, though the reference would.
        indices.flat[at] = random.choice([high.flat[at], -2 * high.flat[at] - 1])
    return indices


def _distinct(random: Random, low: Array, high: Array) -> Array:
    """Positions that repeat only when all have been used. Some count from the end."""
    order = np.resize(random.permutation(int(high.max(initial=1))), high.shape) % high
    return np.asarray(order + low * (random.random(high.shape) < 0.3))


def _floats(
    random: Random, shape: Shape, style: str, numbers: Sequence[float], width: int
) -> Array:
    normal = np.asarray(random.standard_normal(shape))
    match style:
        case "grid":
            return np.asarray(random.integers(-6, 7, shape) / 2)
        case "special":
            share = random.choice((0.5, 1.5 / max(normal.size, 1)))
            return np.where(random.random(shape) < share, random.choice(_SPECIAL, shape), normal)
        case "near":
            return np.asarray(
                random.choice([0, 1, -1, *numbers], shape) * random.choice((1, 1, -1), shape)
            )
        case "positive":
            return np.asarray(np.exp(normal / 2))
        case "large":
            scales = (10, 30) if width == 2 else (10, 100, 1000, 1e5, 1e10)
            return np.asarray((normal + random.choice((0, 0, 4, -4))) * random.choice(scales))
        case "tiny":
            return np.asarray(
                normal * random.choice((0.1, 0.01) if width == 2 else (1e-2, 1e-4, 1e-9))
            )
        case "uniform":
            return np.full(shape, random.choice((0, 0, 1, -1, 2.5)), float)
    return normal * 2


def _integers(
    random: Random,
    shape: Shape,
    style: str,
    numbers: Sequence[float],
    limits: "np.iinfo[np.integer]",
) -> Array:
    low, high, dtype = limits.min, limits.max, limits.dtype
    small = np.asarray(random.integers(max(-9, low), 10, shape), dtype)
    match style:
        case "special":
            ends = np.array([low, high, low + 1, high - 1, high // 2 + 1, max(-1, low), 0], dtype)
            return np.where(random.random(shape) < 0.5, random.choice(ends, shape), small)
        case "near":
            near = [int(each) + step for each in (0, *numbers) for step in (-1, 0, 0, 1)]
            return np.asarray(
                random.choice(np.array([n for n in near if low <= n <= high], dtype), shape)
            )
        case "positive":
            return np.asarray(random.integers(1, 10, shape))
        case "large":
            return np.asarray(random.integers(low, high, shape, dtype))
        case "normal":
            return np.where(small == 0, 1, small).astype(dtype)
    return np.asarray(random.integers(max(-3, low), 4, shape))
