"""A program while it is being written. Each step is tried in eager at two sets of sizes."""

from dataclasses import dataclass

from tests.fuzz.pytorch.program import FLOATS, Tensor, names_in, vocabulary

_SMALL = (1, 2, 3, 4, 5, 7, 8, 9, 12)
_AWKWARD = (15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 70, 96, 100, 129)
_LARGE = (200, 257, 384, 515, 1030)
_MOST_ELEMENTS = 400_000


class Unfit(Exception):
    """A step does not suit the tensors at hand."""


def need(condition):
    if not condition:
        raise Unfit


@dataclass(frozen=True)
class Value:
    name: str
    shape: tuple
    """A size that is neither a number nor a symbol is None."""
    dtype: str
    is_exact: bool
    """Whether rounding cannot have changed it. Only then may a step compare or truncate it."""

    def __str__(self):
        return self.name

    @property
    def rank(self):
        return len(self.shape)


class Draft:
    def __init__(self, rng, settings, dtype, may_mutate):
        self.rng, self.dtype, self.may_mutate = rng, dtype, may_mutate
        self.is_symbolic = settings.symbols is not None
        self.has_specials = rng.random() < 0.15 and not settings.assume_finite
        self.has_specials &= settings.route != "gradients"
        self.tensors, self.steps, self.values = [], [], []
        first = settings.calls[0]
        self._sizes = [first, {"n": first["n"] + 3, "m": first["m"] + 7}][: 1 + self.is_symbolic]
        self._scopes = [vocabulary() for _ in self._sizes]

    def one_of(self, *choices):
        return self.rng.choice(choices)

    def chance(self, probability):
        return self.rng.random() < probability

    def small(self):
        return self.one_of(*_SMALL)

    def size(self):
        return self.rng.choice(self.rng.choices((_SMALL, _AWKWARD, _LARGE), (8, 10, 2))[0])

    def length(self):
        """A size, which may be a symbol."""
        return self.one_of("n", "n", "m") if self.is_symbolic and self.chance(0.5) else self.size()

    def axis(self, x):
        need(x.rank)
        return self.rng.randrange(x.rank)

    def given(self, shape, dtype=None, *, weight=0.0, is_exact=True, **others):
        """A new tensor. `weight` is the chance that it is a constant."""
        need(None not in shape and others.get("below", 1) is not None)
        dtype, count = dtype or self.dtype, 1
        for n in shape:
            count *= self._sizes[-1].get(n, n)
        need(count <= _MOST_ELEMENTS)
        is_static = not any(isinstance(n, str) for n in (*shape, others.get("below")))
        is_weight = is_static and self.chance(weight)
        name = f"{'w' if is_weight else 'x'}{len(self.tensors)}"
        tensor = Tensor(name, tuple(shape), dtype, is_weight, **others)
        self.tensors.append(tensor)
        for scope, sizes in zip(self._scopes, self._sizes, strict=True):
            scope[name] = tensor.made(sizes)
        return Value(name, tensor.shape, dtype, is_exact)

    def fresh(self, shape=None):
        shape = shape or [self.length() for _ in range(self.one_of(1, 2, 2, 2, 3, 3, 4))]
        return self.given(shape, has_specials=self.has_specials)

    def indices(self, shape, below):
        return self.given(shape, "int64", weight=0.15, below=below)

    def pick(self, fits=lambda x: True, shape=None):
        """A float tensor that `fits`: mostly a recent one, or else a new one of this `shape`."""
        found = [x for x in self.values if x.dtype in FLOATS and fits(x)]
        if found and self.chance(0.85):
            return found[-1] if self.chance(0.6) else self.rng.choice(found)
        x = self.fresh(shape)
        need(fits(x))
        self.values.append(x)
        return x

    def beside(self, x, dtype=None):
        """A tensor that broadcasts to `x`."""
        dtype = dtype or x.dtype
        found = [y for y in self.values if (y.shape, y.dtype) == (x.shape, dtype) and y != x]
        if found and None not in x.shape and self.chance(0.6):
            return self.rng.choice(found)
        shape = [1 if n is None or self.chance(0.25) else n for n in x.shape]
        return self.given(shape[self.one_of(0, 0, 1, 2) :], dtype, weight=0.4)

    def step(self, expression, is_exact=False):
        """`is_exact` says that the step itself does not round."""
        try:
            results = [eval(expression, scope) for scope in self._scopes]
        except (RuntimeError, IndexError, ValueError) as error:
            raise Unfit from error
        need(all(0 < x.numel() <= _MOST_ELEMENTS and x.ndim <= 5 for x in results))
        name, dtype = f"v{len(self.steps)}", str(results[0].dtype).removeprefix("torch.")
        for scope, result in zip(self._scopes, results, strict=True):
            scope[name] = result
        shape = tuple(map(self._size_from, zip(*(x.shape for x in results), strict=True)))
        inexact = {x.name for x in self.values if not x.is_exact}
        is_exact = is_exact and inexact.isdisjoint(names_in(expression))
        self.steps.append((name, expression))
        self.values.append(Value(name, shape, dtype, is_exact))
        return self.values[-1]

    def _size_from(self, lengths):
        if len(set(lengths)) == 1:
            return lengths[0]
        return next((s for s in "nm" if lengths == tuple(at[s] for at in self._sizes)), None)
