"""A program being written. Each line runs in NumPy at once, which gives its shape."""

from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from tests.fuzz.oracle import Call, Undefined

_MOST_ELEMENTS = 400


class Code(str):
    """Source text, which stays unquoted inside a tuple or a list."""

    __repr__ = str.__str__


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple
    """Each size is a number, or `Code` in terms of `n`."""
    dtype: str

    def __repr__(self):
        return self.name

    @property
    def rank(self):
        return len(self.shape)


def is_static(*sizes):
    return all(isinstance(size, int) for size in sizes)


def replaced(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


class Draft:
    def __init__(self, draw, settings):
        self._draw, self.settings = draw, settings
        self._calls = [Call(settings, number) for number in range(len(settings.sizes))]
        self._count = 0
        self.parameters, self.lines = [], []
        self.pool = []
        """The tensors that later lines may use as data."""
        self.results = []
        self.indices = []
        """Index tensors that later lines may share, each with the size that it fits."""
        self.dtype, self.is_symbolic, self.flavour = "float32", False, ""
        self.calls_functions = False

    def number(self, low, high):
        return self._draw(st.integers(low, high))

    def pick(self, *choices):
        if not choices:
            raise Undefined("there is nothing to choose from")
        return choices[self.number(0, len(choices) - 1)]

    def one_in(self, count):
        return self.number(1, count) == count

    def shuffled(self, items):
        return self._draw(st.permutations(list(items)))

    def length(self):
        if self.is_symbolic and self.one_in(3):
            return Code("n")
        return self.pick(*[2, 3, 4, 2, 3, 1] * 5, 5, 6, 9, 17, 0)

    def shape(self, lowest=1, highest=3):
        return tuple(self.length() for _ in range(self.number(lowest, highest)))

    def in_each_call(self, expression):
        return [eval(str(expression), call.names) for call in self._calls]

    def size(self, expression):
        return self._fitted(self.in_each_call(expression))

    def _fitted(self, lengths):
        """The `a * n + b` that gives these lengths."""
        sizes = self.settings.sizes
        slope = (lengths[1] - lengths[0]) // (sizes[1] - sizes[0])
        rest = lengths[0] - slope * sizes[0]
        if lengths != [slope * size + rest for size in sizes]:
            raise Undefined("the size is not linear in n")
        if slope == 0:
            return rest
        return Code("n" if (slope, rest) == (1, 0) else f"({slope} * n + {rest})")

    def name(self, prefix="v"):
        self._count += 1
        return f"{prefix}{self._count}"

    def run(self, line):
        for call in self._calls:
            call.run(line)

    def say(self, line):
        self.run(line)
        self.lines.append(line)

    def tensor(self, name):
        arrays = [np.asarray(call.names[name]) for call in self._calls]
        if max(array.size for array in arrays) > _MOST_ELEMENTS:
            raise Undefined("the tensor is too large")
        lengths = zip(*(array.shape for array in arrays), strict=True)
        return Tensor(
            name, tuple(self._fitted(list(each)) for each in lengths), arrays[0].dtype.name
        )

    def let(self, expression):
        name = self.name()
        if self.calls_functions and self.one_in(4):
            expression = f"outlined({expression})"
        self.say(f"{name} = {expression}")
        return self.tensor(name)

    def parameter(self, expression):
        name = self.name("x")
        self.run(line := f"{name} = {expression}")
        self.parameters.append(line)
        return self.tensor(name)

    def share(self, tensor):
        self.pool.append(tensor)
        return tensor

    def attempt(self, write, *arguments):
        """What `write` returns; or None, and no trace of it, if its result is undefined."""
        lists = (self.parameters, self.lines, self.pool, self.results, self.indices)
        before = [list(each) for each in lists]
        try:
            return write(self, *arguments)
        except Undefined:
            for each, old in zip(lists, before, strict=True):
                each[:] = old
            return None

    @contextmanager
    def indented(self, header):
        """The lines written inside form one arm of an `if`, and their names end with it."""
        start, lists = len(self.lines), (self.pool, self.results, self.indices)
        before = [list(each) for each in lists]
        yield
        self.lines[start:] = [header, *(f"    {line}" for line in self.lines[start:])]
        for each, old in zip(lists, before, strict=True):
            each[:] = old
