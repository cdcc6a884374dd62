"""The tensors that are read and written, and the values that are written into them."""

import math

from tests.fuzz.draft import is_static, replaced
from tests.fuzz.indices import index
from tests.fuzz.views import any_view, in_disguise, sliced, view_shaped


def parameter(d, shape):
    seed = len(d.parameters)
    return d.share(d.parameter(f"data({shape}, {d.dtype!r}, seed={seed}{d.flavour})"))


def element(d):
    special = ("-0.0", "nan", "-inf") if "special" in d.flavour and "float" in d.dtype else ()
    return f"const({d.pick(0, 1, 7, *special)}, {d.dtype!r})"


def filled(d, shape):
    spell = d.pick(
        lambda: f"zeros({shape}, {d.dtype!r})",
        lambda: f"ones({shape}, {d.dtype!r})",
        # TVM cannot compile `full` of a constant that is not finite.
        lambda: f"full({shape}, const(7, {d.dtype!r}))",
        lambda: f"full({shape}, {parameter(d, ())})",
        lambda: f"broadcast_to({element(d)}, {shape})",
        lambda: f"zeros_like({parameter(d, shape)})",
    )
    return d.share(d.let(spell()))


def _constant(d, shape):
    if not is_static(*shape):
        return filled(d, shape)
    count = math.prod(shape)
    values = d.pick(range(30, 30 + count), [5] * count, [0.0, -0.0] * count)
    return d.share(d.let(f"const({[v and v % 100 for v in values][:count]}, {d.dtype!r}, {shape})"))


def changed(d, x):
    is_mask = x.dtype == "bool"
    return d.share(d.let(f"logical_not({x})" if is_mask else f"add({x}, const(1, {x.dtype!r}))"))


def operator(d):
    if d.dtype == "bool":
        return d.pick("logical_or", "logical_xor")
    return d.pick("add", "add", "multiply", "subtract")


def fresh(d, shape):
    return d.pick(
        *[lambda: parameter(d, shape)] * 6,
        lambda: filled(d, shape),
        lambda: filled(d, shape),
        lambda: _constant(d, shape),
        lambda: changed(d, fresh(d, shape)),
        lambda: d.share(view_shaped(d, shape, lambda inner: fresh(d, inner))),
        lambda: d.share(in_disguise(d, fresh(d, shape))),
    )()


def base(d):
    """Most often the latest result, so that writes form chains."""
    usable = [x for x in d.pool if 0 < x.rank < 5]
    if not usable or d.one_in(6):
        return fresh(d, d.shape())
    latest = [x for x in d.results[-1:] or d.pool[-1:] if x in usable]
    x = d.pick(*latest * len(usable), *usable)
    return d.share(any_view(d, x)) if d.one_in(6) else x


def _fits_in(x, shape):
    if x.rank != len(shape) or x.shape == shape:
        return False
    pairs = zip(shape, x.shape, strict=True)
    return all(want == have or (is_static(want, have) and want < have) for want, have in pairs)


def _cut_from(d, x, shape):
    for axis, (want, have) in enumerate(zip(shape, x.shape, strict=True)):
        if want != have:
            start = d.number(0, have - want)
            x = sliced(d, x, axis, start, start + want)
    return x


def gathered(d, shape):
    axis = d.pick(*range(len(shape)))
    others = replaced(shape, axis)
    tables = [x for x in d.pool if x.rank == len(shape) and replaced(x.shape, axis) == others]
    table = d.pick(*tables) if tables and d.one_in(3) else parameter(d, replaced(shape, axis, 3))
    picks = index(d, (shape[axis],), table.shape[axis], any_dtype=True)
    return d.share(d.let(f"take({table}, {picks}, axis={axis})"))


def values(d, shape):
    """A tensor of this shape. It often shares memory with one that is written."""
    same = [x for x in d.pool if x.shape == shape]
    larger = [x for x in d.pool if _fits_in(x, shape)]
    kind = d.pick("fresh", "fresh", "fresh", "same", "cut", "gathered", "view")
    if kind == "same" and same:
        return d.pick(*same)
    if kind == "cut" and larger:
        return _cut_from(d, d.pick(*larger), shape)
    if kind == "gathered" and shape:
        return gathered(d, shape)
    if kind == "view":
        return view_shaped(d, shape, lambda inner: values(d, inner))
    return fresh(d, shape)


def narrowed(d, shape):
    """A shape that broadcasts to `shape`."""
    return tuple(1 if d.one_in(3) else size for size in shape)[d.pick(0, 0, 1, len(shape)) :]
