"""Signatures, and parts of them, for the kinds of call that every operator set has.

A signature draws the attributes of a call into its `Site`, and returns the operands.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from regraft.testing.soundness.graphs.choices import Invalid
from regraft.testing.soundness.graphs.draws import (
    DTYPES,
    INDICES,
    NUMBERS,
    inserted,
    is_among,
    removed,
    resized,
)
from regraft.testing.soundness.graphs.site import Site
from regraft.testing.soundness.graphs.terms import Shape, Term
from regraft.testing.soundness.graphs.wants import Want

Signature = Callable[..., list[Term]]
Axes = tuple[int, ...]

EPSILONS = (1e-5, 0.5, 0.01)


class Signatures(dict[str, Callable[[Site], list[Term]]]):
    """The signature of each operator of a set."""

    def define(self, names: str, *args: Any) -> Callable[[Signature], Signature]:
        """Registers a function of a site and `args` for each of the operators in `names`."""

        def register(function: Signature) -> Signature:
            self.update(dict.fromkeys(names.split(), lambda site: function(site, *args)))
            return function

        return register


def listed(axes: int | Sequence[int] | None, default: Sequence[int] = ()) -> Axes:
    return (axes,) if isinstance(axes, int) else tuple(default if axes is None else axes)


def broadcast(site: Site, among: Sequence[Sequence[str]], **more: bool) -> list[Term]:
    """Operands that broadcast together. Those with the same kinds in `among` have one dtype."""
    made: dict[int, Term] = {}
    dtypes: dict[Sequence[str], str] = {}
    site.count([len(among)])
    for at in site.in_turn(range(len(among))):
        dtype = dtypes.get(among[at]) or site.dtype(among[at], site.want.dtype)
        shape = _next_shape(site, at, made.values()) if made else site.want.shape
        made[at] = site.tensor(
            at, shape, dtype, ranks=site.want.ranks, limit=site.want.limit, **more
        )
        if not is_among(made[at].dtype, among[at]):
            raise Invalid(f"{site.op} takes no {made[at].dtype}")
        dtypes[among[at]] = made[at].dtype
    return [made[at] for at in range(len(among))]


def _next_shape(site: Site, at: int, earlier: Iterable[Term]) -> Shape | None:
    """A shape that broadcasts with the earlier operands. Beside one element, any does."""
    shape, wanted = np.broadcast_shapes(*(each.shape for each in earlier)), site.want.shape
    if math.prod(shape) == 1 and shape != wanted and not site.is_constant(at):
        return wanted
    return site.partner(shape, str(at), 8 if site.is_constant(at) else 1, may_grow=not wanted)


def either_order(site: Site, operands: list[Term]) -> list[Term]:
    return operands[::-1] if site.sometimes("swapped", 3) else operands


def reduced(
    site: Site, among: Sequence[str], keeps: bool, axes_of: Callable[[int], Axes | int | None]
) -> list[Term]:
    """The operand of a reduction. `axes_of` draws its axes, given the operand's rank."""
    shape = site.target
    if shape is not None and (axes := listed(axes_of(len(shape) + (not keeps)))):
        shape = (resized if keeps else inserted)(shape, axes, site.sizes(len(axes)))
    elif shape is not None and not keeps:
        shape = None
    x = site.data(among, shape=shape)
    axes_of(x.rank)
    return [x]


def permuted(site: Site, name: str) -> list[Term]:
    """The operand of a transpose, whose permutation is the attribute `name`."""

    def axes(rank: int) -> Axes:
        drawn = site.attr(name, lambda: site.or_none(lambda: site.permutation(rank)))
        return listed(drawn, range(rank)[::-1])

    shape = site.target
    x = site.data(shape=shape and resized(shape, axes(len(shape)), shape))
    axes(x.rank)
    return [x]


def reshaped(site: Site, stated: Callable[[Callable[[], Shape]], Shape], is_stated: bool) -> Term:
    """The operand of a reshape. `stated` gives the new shape, given a way to draw one."""
    shape = site.target
    if is_stated and not site.is_made(0):
        shape = stated(lambda: site.shape() if site.want.shape is None else site.want.shape)
    x = site.data(shape=None if shape is None else site.regrouped(shape, "operand"))
    fits = site.want.shape is not None and math.prod(site.want.shape) == x.size
    stated(lambda: site.want.shape or () if fits else site.regrouped(x.shape))
    return x


def joined(site: Site, axis_of: Callable[[int], int | None]) -> Want:
    """What is wanted of a list of tensors that differ at most on the axis that is drawn."""
    dtype = site.dtype(DTYPES, site.want.dtype)

    def field(at: int, earlier: Sequence[Term]) -> Want:
        if not earlier:
            return Want(site.want.shape or None, dtype, (1, 5), site.want.limit)
        first, axis = earlier[0], axis_of(earlier[0].rank)
        shape = first.shape if axis is None else resized(first.shape, [axis], [site.size(str(at))])
        return Want(shape, first.dtype, limit=site.want.limit)

    return Want(field=field)


def multiplied(site: Site) -> list[Term]:
    """The operands of a matrix product, either of which may be a vector or a batch."""
    at, other = site.in_turn((0, 1))
    target = site.want.shape if len(site.want.shape or ()) > 1 else None
    shape = target and resized(target, [-1 - at], [site.size("inner")])
    least = 2 if site.style("vectors", ["none", "none", "any"]) == "none" else 1
    first = site.data(NUMBERS, least, shape=shape, at=at)
    inner = first.shape[-1 - at] if first.rank > 1 else first.shape[0]
    outer = target[-1 - at] if target else site.size("outer")
    shape = (inner, outer) if at == 0 else (outer, inner)
    shape = site.partner(first.shape[:-2], "batch", 4, not target) + shape
    if site.pick("vector", [False] * 7 + [not target]):
        shape = (inner,)
    second = site.tensor(other, shape, first.dtype)
    return [first, second] if at == 0 else [second, first]


def sliced(site: Site, *names: str) -> list[Term]:
    """The operand of a slice. `names` are the attributes for its axes, steps, starts and ends."""
    x = site.data(least=1, shape=site.want.shape)
    axes = listed(site.attr(names[0], lambda: site.axes(x.rank)), range(x.rank))
    steps = site.attr(names[1], lambda: tuple(site.step(f"step {at}") for at in range(len(axes))))
    cuts = list(enumerate(zip(axes, listed(steps, [1] * len(axes)), strict=False)))
    for name, draw in zip(names[2:], (site.start, site.stop), strict=True):
        bounds = [(x.shape[axis], step, f"{name} {at}") for at, (axis, step) in cuts]
        site.attr(name, lambda: tuple(draw(*each) for each in bounds))  # noqa: B023
    return [x]


def pad_widths(site: Site, x: Term) -> list[tuple[int, int]]:
    """How much to pad each axis at either end. Often only the axes of an image are padded."""
    first = site.vary("padded from", (0, 2))

    def width(axis: int, side: int) -> int:
        return site.pick(f"width {axis} {side}", (0, 1, 1, 2)) if axis >= first else 0

    return [(width(axis, 0), width(axis, 1)) for axis in range(x.rank)]


def per_axis(site: Site, label: str, count: int, options: Sequence[int]) -> Axes:
    """`count` numbers, often all the same."""
    is_even = site.style(label, ["even", "any"]) == "even"
    return tuple(site.pick(f"{label} {0 if is_even else at}", options) for at in range(count))


def image(site: Site, spatial: int, groups: int = 1) -> Shape:
    """A batch, channels that `groups` divides, and axes that are long enough for a window."""
    lengths = (site.pick(f"length {at}", (1, 2, 3, 4, 4, 5, 5, 6, 7)) for at in range(spatial))
    return min(site.size("batch"), 2), groups * min(site.size("channels", 1), 4), *lengths


def points(site: Site, x: Term, batch: int = 0, dtype: str = "int64") -> Term:
    """Indices whose rows are coordinates on the axes of `x` after the batch."""
    depth = site.pick("depth", range(1, x.rank - batch + 1))
    shape = (*x.shape[:batch], *site.shape(0, 2, "points "), depth)
    if site.choices.bound and len(shape) > max(site.choices.bound.rank, 2):
        raise Invalid("the indices are beyond the bound")
    return site.tensor(1, shape, dtype, limit=x.shape[batch : batch + depth])


def elements(site: Site) -> list[Term]:
    """A tensor, and indices along one of its axes, which may be shorter than it on the others."""
    x = site.data(least=1, shape=site.want.shape)
    axis, dtype = site.axis_attr(x.rank), site.vary("indices", INDICES)
    is_whole = site.style("extent", ["whole", "any"]) == "whole"
    shape = tuple(
        size if is_whole or not size else site.pick(f"extent {each}", range(1, size + 1))
        for each, size in enumerate(x.shape)
    )
    shape = resized(shape, [axis], [site.size("picks")])
    return [x, site.tensor(1, shape, dtype, limit=x.shape[axis])]


def picks(site: Site, x: Term, axis: int) -> Term:
    """Indices of whole slices of `x`. If `x` has the wanted shape, so has what they pick."""
    shape = (x.shape[axis],) if x.shape == site.want.shape else None
    return site.tensor(1, shape, site.vary("indices", INDICES), limit=x.shape[axis], ranks=(0, 2))


def cast(site: Site) -> Term:
    """The operand of a cast."""
    want = site.want
    dtype = site.dtype() if site.sometimes("usual", 2) else site.vary("from", DTYPES)
    return site.tensor(0, want.shape, dtype, ranks=want.ranks, limit=want.limit)


def expanded(site: Site, name: str) -> list[Term]:
    """The operand that gets new axes of length one, which the attribute `name` holds."""
    if shape := site.target:
        units = tuple(at for at, size in enumerate(shape) if size == 1) or (site.axis(len(shape)),)
        shape = removed(shape, listed(site.attr(name, lambda: units)))
    x, count = site.data(most=4, shape=shape), site.pick("count", (1, 1, 1, 2))
    site.attr(name, lambda: site.axes(x.rank + count, count=count))
    return [x]


def squeezed(site: Site, name: str) -> list[Term]:
    """The operand that loses axes of length one, which the attribute `name` holds."""
    shape = None
    if not site.is_made(0) and not site.is_computed(0):
        shape = site.shape(0, 3) if site.want.shape is None else site.want.shape
        count = site.pick("count", (1, 1, 1, 2))
        draw = partial(site.axes, len(shape) + count, count=count)
        axes = listed(site.attr(name, lambda: site.or_none(draw))) or draw()
        shape = inserted(shape, axes, [1] * len(axes))
    x = site.data(shape=shape)
    site.attr(name, lambda: site.or_none(lambda: _unit_axes(site, x)))
    return [x]


def _unit_axes(site: Site, x: Term) -> Axes:
    """Some of the axes of length one."""
    units = [at for at, size in enumerate(x.shape) if size == 1]
    return tuple(units[at] - x.rank * (at < 0) for at in site.axes(len(units), "units"))


def grown(site: Site, shape: Shape) -> Shape:
    """A shape that `shape` broadcasts to."""
    sizes = (1,) * site.pick("new axes", (0, 0, 1)) + shape
    return tuple(site.size(f"grown {at}") if size == 1 else size for at, size in enumerate(sizes))


FORMULAS = (
    *("ij->ji", "ij->i", "ii->i", "i,j->ij", "ij,ij->ij", "ij,jk->ik", "ij,kj->ik", "ji,jk->ik"),
    *("ij,jk->ki", "bij,bjk->bik", "bij,bkj->bik", "bij,jk->bik"),
)


def einsum_shapes(site: Site, formula: str) -> list[Shape]:
    inputs = formula.replace(" ", "").replace("...", "_").split("->")[0].split(",")
    return [tuple(site.size(letter) for letter in each) for each in inputs]
