"""What can be learnt from indices whose every value is known."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from regraft.indexing.access import Access, Load, Tensor, extents, flatten, loops_over, unflatten
from regraft.indexing.analysis.composition import at_counters
from regraft.indexing.integers.algebra import (
    Index,
    Loop,
    Symbol,
    atoms,
    loops_in,
    outermost_first,
    substitute,
    total,
)
from regraft.indexing.integers.nonlinear import BEYOND_ANY_SIZE, divide
from regraft.indexing.reference import Array, Nest

_MOST_ENTRIES = 2**24


def is_countable(indices: Sequence[Index], loops: Sequence[Loop]) -> bool:
    """Whether `indices` can be listed for all iterations now, given the tensors that they load."""
    sizes = [size for size in extents(loops) if isinstance(size, int)]
    is_static = len(sizes) == len(loops) and not any(isinstance(a, Symbol) for a in atoms(*indices))
    return is_static and 0 < math.prod(sizes) <= _MOST_ENTRIES


def offsets_touched(access: Access, loops: Sequence[Loop], arrays: Mapping[Tensor, Array]) -> Array:
    """The offsets of `access` along `loops`, in order, while its other loops stay at zero."""
    counters: dict[Loop, Index] = dict.fromkeys(loops_in(*access.indices), 0)
    along = loops_over(extents(loops))
    access = at_counters(access, counters | dict(zip(loops, along, strict=True)))
    nest = Nest(along, arrays, {})
    return np.asarray(nest.each(access.offset)[nest.is_valid(access)])


def formula_for(load: Load, array: Array) -> Index | None:
    """A load from a constant as arithmetic on loop counters, or failing that, along fewer loops."""
    loops = outermost_first(loops_in(load))
    reads_others = any(isinstance(atom, Load) for atom in atoms(load.offset))
    if reads_others or not is_countable([load], loops):
        return None
    table = Nest(tuple(loops), {load.tensor: array}, {}).value(load)
    if table.min() < -BEYOND_ANY_SIZE // 2 or table.max() > BEYOND_ANY_SIZE // 2:
        return None  # Their differences could overflow.
    varying = [loop for axis, loop in enumerate(loops) if np.diff(table, axis=axis).any()]
    entries = table[tuple(slice(None) if loop in varying else 0 for loop in loops)].reshape(-1)
    place = flatten(varying, extents(varying))
    for fit in (_as_ramps, _as_rotation):
        if (formula := fit(entries, place)) is not None:
            return formula
    idle = set(loops) - set(varying)
    return substitute(load, lambda atom: 0 if atom in idle else None)


def _as_ramps(entries: Array, place: Index) -> Index | None:
    """`entries[place]` as a start plus a stride for each digit of `place`, in some mixed radix."""
    start = int(entries[0])
    lengths: list[int] = []
    steps: list[int] = []
    while len(entries) > 1:
        differences = np.diff(entries)
        breaks = np.flatnonzero(differences != differences[0]) + 1
        length = int(np.gcd.reduce(np.append(breaks, len(entries))))
        if length == 1:
            return None
        lengths.insert(0, length)
        steps.insert(0, int(differences[0]))
        entries = entries[::length]
    digits = unflatten(place, tuple(lengths))
    return start + total(digit * step for digit, step in zip(digits, steps, strict=True))


def _as_rotation(entries: Array, place: Index) -> Index | None:
    """`entries[place]` as `(place + shift) % length`, which is how a roll is exported."""
    length, shift = len(entries), int(entries[0])
    if not np.array_equal(entries, (np.arange(length) + shift) % length):
        return None
    return divide(place + shift, length)[1]
