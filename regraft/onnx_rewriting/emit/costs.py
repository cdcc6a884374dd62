"""About how many nanoseconds an operator takes, going by ONNX Runtime's kernels for the CPU.

An operator pays for being called, for each byte that it writes, and for each run of adjacent
elements. What follows from constants is nearly free, since runtimes fold it as they load the model.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from regraft.graph.sizes import static
from regraft.indexing.integers.algebra import Atom, Index, Symbol, atoms, loops_in, substitute
from regraft.indexing.nests import estimate
from regraft.indexing.operations import Operation, Scatter
from regraft.onnx_rewriting.emit.terms import Term, subterms

_CALL, _FOLDED = 500.0, 100.0
_BYTE = 0.08
_SHARE_ASSIGNED = 8
"""A symbolic number of positions that are assigned is taken for this fraction of the axis."""
_ALIASES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_PER_ELEMENT = {"CumSum": 1.5, "Div": 2.0, "Mod": 3.0, "Where": 6.0}


class Costs:
    """Estimates the time that terms take, with a plausible number for each symbolic size."""

    def __init__(self, operations: Iterable[Operation]) -> None:
        self._guesses: dict[Atom, Index] = {
            loop.extent: max(estimate(guard.size) // _SHARE_ASSIGNED, 1)
            for each in operations
            if isinstance(each, Scatter) and each.reduction == "update"
            for guard in each.target.guards
            for loop in loops_in(guard.index)
            if isinstance(loop.extent, Symbol) and loop.extent not in atoms(*each.shape)
        }
        self.of_node = functools.cache(self._of_node)

    def of(self, roots: Sequence[Term], returned: Sequence[Term]) -> float:
        """The cost of all `roots`. Those that the model returns need memory of their own."""
        return sum(self.of_node(each, each in returned) for each in subterms(*roots))

    def _of_node(self, node: Term, is_returned: bool) -> float:
        if node.is_constant or not node.inputs:
            return _FOLDED if node.inputs else 0.0
        if node.op in ("Shape", "Size"):
            return _CALL
        node = replace(self._sized(node), inputs=tuple(map(self._sized, node.inputs)))
        if node.op in _ALIASES:
            return _CALL / 2 + is_returned * _bytes(node) * _BYTE
        return _CALL + _bytes(node) * _BYTE + _OVERHEADS.get(node.op, _elementwise)(node)

    def of_result(self, root: Term) -> float:
        """The cost of storing the result, which every form of it pays."""
        while root.op in _ALIASES:
            root = root.inputs[0]
        return _bytes(self._sized(root)) * _BYTE if root.inputs and not root.is_constant else 0.0

    def _sized(self, x: Term) -> Term:
        sizes = (max(estimate(substitute(size, self._guesses.get)), 1) for size in x.shape)
        return x if static(x.shape) is not None else replace(x, shape=tuple(sizes))


def _count(shape: Sequence[Index]) -> int:
    return math.prod(map(estimate, shape))


def _bytes(x: Term) -> int:
    return _count(x.shape) * np.dtype(x.dtype).itemsize


def _common_tail(one: Sequence[Index], other: Sequence[Index]) -> int:
    """How many of their last axes two shapes share."""
    pairs = list(zip(reversed(one), reversed(other), strict=False))
    return next((at for at, (a, b) in enumerate(pairs) if a != b), len(pairs))


def _runs(x: Term, tail: int) -> int:
    """Into how many runs `x` falls, if its last `tail` axes are one."""
    return _count(x.shape[: max(len(x.shape) - tail, 0)])


def _slice(node: Term) -> float:
    return 7.0 * _runs(node, _common_tail(node.shape, node.inputs[0].shape) + 1)


def _broadcast_runs(node: Term, x: Term) -> int:
    repeated = _common_tail(x.shape, [1] * len(x.shape))
    if repeated == len(x.shape):
        return 1
    return _runs(node, max(_common_tail(node.shape, x.shape), repeated))


def _expand(node: Term) -> float:
    x = node.inputs[0]
    return 20.0 * _runs(x, _common_tail(node.shape, x.shape))


def _concat(node: Term) -> float:
    axis = node["axis"]
    return sum(
        _count(x.shape[:axis]) * (0.6 if _count(x.shape[axis:]) == 1 else 4.0) for x in node.inputs
    )


def _transpose(node: Term) -> float:
    shape = node.inputs[0].shape
    order = dict(node.attrs).get("perm", range(len(shape))[::-1])
    moved = [axis for axis in order if axis < len(shape) and shape[axis] != 1]
    tail = _common_tail(moved, sorted(moved))
    runs = _count([shape[axis] for axis in moved[: len(moved) - tail]])
    # There is a fast path for one axis that moves past the others.
    rests = ([other for other in moved if other != axis] for axis in moved)
    is_fast = not tail and any(rest == sorted(rest) for rest in rests)
    return _CALL + runs * (1.5 if is_fast else 8.0)


def _gather(node: Term) -> float:
    data, indices = node.inputs
    return 9.0 * _count(data.shape[: dict(node.attrs).get("axis", 0)]) * _count(indices.shape)


def _points(node: Term) -> float:
    indices = node.inputs[1].shape
    return 8.0 * _count(indices[:-1]) + 1.5 * _count(indices)


def _elementwise(node: Term) -> float:
    runs = max(_broadcast_runs(node, x) for x in node.inputs)
    return _PER_ELEMENT.get(node.op, 0.0) * _count(node.shape) + 15.0 * runs


_OVERHEADS: dict[str, Callable[[Term], float]] = {
    "ArgMax": lambda node: 1.0 * _count(node.inputs[0].shape),
    "Concat": _concat,
    "Expand": _expand,
    "Gather": _gather,
    "GatherElements": lambda node: 1.0 * _count(node.shape),
    "GatherND": _points,
    "NonZero": lambda node: 9.0 * _count(node.inputs[0].shape),
    "ScatterElements": lambda node: 10.0 * _count(node.inputs[2].shape),
    "ScatterND": lambda node: _points(node) + _bytes(node.inputs[2]) * _BYTE,
    "Slice": _slice,
    "Transpose": _transpose,
    **dict.fromkeys(["ConstantOfShape", "Range", "Tile"], lambda node: 0.0),
}
