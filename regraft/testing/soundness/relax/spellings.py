"""Draws the Relax from which the built-in rules make a `gather` or a `scatter`."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from regraft.graph.operators import find_operator
from regraft.matcher.engine.calls import Call
from regraft.matcher.engine.captures import Wildcard
from regraft.testing.soundness.graphs.draws import resized
from regraft.testing.soundness.graphs.site import Site
from regraft.testing.soundness.graphs.terms import Term, constant, tuple_of
from regraft.tvm_helpers.expressions import LITERAL

READS = ("take", "take", "gather_nd", "gather_elements", "index_tensor")
WRITES = ("scatter_nd", "scatter_nd", "scatter_elements", "index_put", "slice_scatter")


def any_call_of(name: str) -> Call:
    """A pattern for an operator, whatever its operands and attributes are."""
    operator = find_operator(name)
    return Call(operator, ignored=frozenset(operator.attributes))


def described(site: Site) -> Term:
    """One of the operators or idioms that become the `gather` or the `scatter` at `site`."""
    names, count = (READS, 2) if site.op == "gather" else (WRITES, 3)
    spellings: list[str | Callable[[Site, Term], Term]] = [*names, *_IDIOMS[site.op]]
    spelling = site.pick("spelling", spellings)
    site.count([2 if spelling == "slice_scatter" else count])
    if callable(spelling):
        return spelling(site, site.data(least=1, shape=site.want.shape))
    operands = tuple(site.node(at) or Wildcard() for at in range(site.count(())))
    return site.instead(replace(any_call_of(spelling), operands=operands))


def _part(site: Site, size: int, label: str) -> range:
    start = site.pick(f"{label} start", range(size))
    stop = site.pick(f"{label} stop", range(size, start, -1))
    return range(start, stop, site.pick(f"{label} step", (1, 1, 2)))


def _keyed(site: Site, x: Term) -> Term:
    """`x[a:b, positions]`, with a range of indices for each slice."""
    axis, coordinates = site.pick("axis", range(x.rank)), []
    for at, size in enumerate(x.shape):
        part = range(site.size("positions")) if at == axis else _part(site, size, str(at))
        shape = resized((1,) * x.rank, [at], [len(part)])
        ranged = constant(np.reshape(part, shape).astype("int64"))
        coordinates.append(site.tensor(1, shape, "int64", limit=size) if at == axis else ranged)
    return site.other("index_tensor", x, tuple_of(coordinates))


def _written(site: Site, x: Term, count: int) -> tuple[int, Term, Term]:
    """An axis, `count` positions on it, and as many rows."""
    axis = site.pick("axis", range(x.rank))
    positions = site.tensor(1, (count,), "int64", limit=x.shape[axis])
    return axis, positions, site.tensor(2, resized(x.shape, [axis], [count]), x.dtype)


def _rows(site: Site, x: Term) -> Term:
    """`x[:, :, positions] = values`, as ONNX's exporters write it."""
    axis, positions, values = _written(site, x, site.size("positions"))
    front = (axis, *(at for at in range(x.rank) if at != axis))

    def permuted(term: Term, axes: tuple[int, ...]) -> Term:
        return site.other("permute_dims", term, axes=axes) if axis else term

    rows = site.other("expand_dims", positions, axis=1)
    written = site.other("scatter_nd", permuted(x, front), rows, permuted(values, front))
    return permuted(written, tuple(map(front.index, range(x.rank))))


def _masked(site: Site, x: Term) -> Term:
    """`where(arange(n) == position, values, x)`"""
    axis, position, values = _written(site, x, 1)
    bounds = (Term(LITERAL, value=each) for each in (0, x.shape[axis], 1))
    mask = site.other("equal", site.other("arange", *bounds), position)
    along = Term(LITERAL, value=resized((1,) * x.rank, [axis], [x.shape[axis]]))
    return site.other("where", site.other("reshape", mask, along), values, x)


def _through_a_slice(site: Site, x: Term) -> Term:
    """`x[a:b][:, positions] = values`"""
    axis = site.pick("sliced", range(x.rank))
    part = _part(site, x.shape[axis], "slice")
    bounds = {"begin": part.start, "end": part.stop, "strides": part.step}
    written = _rows(site, site.other("strided_slice", x, axes=axis, **bounds))
    return site.other(
        "slice_scatter", x, written, start=part.start, end=part.stop, step=part.step, axis=axis
    )


_IDIOMS = {"gather": [_keyed] * 2, "scatter": [_rows, _rows, _rows, _masked, _through_a_slice]}
