"""Views: any view of a given tensor, and a view that has a given shape."""

from tests.fuzz.draft import is_static, replaced
from tests.fuzz.oracle import Undefined


def any_axis(d, x):
    return d.pick(*range(x.rank))


def spelled_axis(d, x, axis):
    return axis - x.rank if d.one_in(4) else axis


def inverse(order):
    return [order.index(axis) for axis in range(len(order))]


def window(d, size, steps=(1, 1, 1, 2, 3, -1, -2)):
    """A start, a stop and a step. Bounds may count from the end, or lie beyond it."""
    if not is_static(size):
        return *d.pick((0, 1), (1, size), (0, d.size(f"{size} - 1")), (0, size), (1, 2)), 1
    step, low = d.pick(*steps), d.number(0, max(size - 1, 0))
    high = low if d.one_in(25) else d.number(min(low + 1, size), size)
    start, stop = (low, high) if step > 0 else (high - 1, low - 1 if low else -size - 1)
    if 0 <= start < size and d.one_in(4):
        start -= size
    if stop >= 0 and d.one_in(4):
        stop = stop - size if stop < size else d.pick(size + 2, 2**63 - 1)
    return start, stop, step


def sliced(d, x, axis, start, stop, step=1):
    promise = "" if is_static(x.shape[axis]) else ", assume_inbound=True"
    return d.let(f"strided_slice({x}, [{axis}], [{start}], [{stop}], [{step}]{promise})")


def regrouped(d, shape):
    """Another shape with as many elements."""
    axis = d.pick(*range(len(shape)))
    size, options = shape[axis], [replaced(shape, axis, 1, shape[axis])]
    if axis + 1 < len(shape):
        merged = d.size(f"{size} * {shape[axis + 1]}")
        options += [(*shape[:axis], merged, *shape[axis + 2 :])] * 2
        options += [(*shape[:axis], shape[axis + 1], size, *shape[axis + 2 :])]
    if is_static(size) and size % 2 == 0:
        options += [replaced(shape, axis, 2, size // 2)] * 2
    return d.pick(*options)


def rearranged(d, x):
    """A view that holds each element once, and the function that undoes it."""
    kind = d.pick("permute", "permute", "reshape", "reshape", "flip")
    if kind == "permute" and x.rank > 1:
        order = d.shuffled(range(x.rank))
        return d.let(f"permute_dims({x}, {order})"), lambda y: d.let(
            f"permute_dims({y}, {inverse(order)})"
        )
    if kind == "flip":
        axis = any_axis(d, x)
        return d.let(f"flip({x}, {axis})"), lambda y: d.let(f"flip({y}, {axis})")
    view = d.let(f"reshape({x}, {regrouped(d, x.shape)})")
    return view, lambda y: d.let(f"reshape({y}, {x.shape})")


def _split_off(d, x, axis):
    size = x.shape[axis]
    if not is_static(size) or size < 2:
        raise Undefined("there is nothing to split")
    cuts = 2 if size % 2 == 0 and d.one_in(2) else [d.number(1, size - 1)]
    return d.let(f"split({x}, {cuts}, {axis})[{d.number(0, 1)}]")


def _repeated(d, x, axis):
    return d.let(
        d.pick(
            f"tile({x}, {replaced((1,) * x.rank, axis, 2)})",
            f"repeat({x}, 2, {axis})",
            f"broadcast_to({x}, {(2, *x.shape)})",
        )
    )


def in_disguise(d, x):
    """`x` again, by an operator that TVM may turn into a view."""
    spellings = [f"reshape({x}, {x.shape})", f"astype({x}, {x.dtype!r})", f"recast({x})", f"{x}"]
    if x.rank:
        spellings += [f"concat([{x}], 0)", f"squeeze(expand_dims({x}, 0), 0)"]
        spellings += [f"permute_dims({x}, {list(range(x.rank))})"]
    if x.dtype != "bool":
        spellings += [f"multiply({x}, const(1, {x.dtype!r}))"]
    if x.name.startswith("x"):
        # TVM's memory planner does not expect a packed call to return an intermediate.
        spellings += [f"opaque({x})"]
    return d.let(d.pick(*spellings))


def any_view(d, x):
    axis = any_axis(d, x)
    return d.pick(
        lambda: rearranged(d, x)[0],
        lambda: rearranged(d, x)[0],
        lambda: sliced(d, x, axis, *window(d, x.shape[axis])),
        lambda: sliced(d, x, axis, *window(d, x.shape[axis])),
        lambda: _split_off(d, x, axis),
        lambda: _repeated(d, x, axis),
        lambda: d.let(f"flatten({x})"),
        lambda: in_disguise(d, x),
    )()


def view_shaped(d, shape, make):
    """A view of this shape, of the tensor that `make` gives for a shape."""
    if not shape:
        return d.let(f"reshape({make((1,))}, ())")
    axis = d.pick(*range(len(shape)))
    size = shape[axis]
    kind = d.pick("broadcast", "permute", "reshape", "slice", "flip", "tile", "unstack")
    if kind == "permute" and len(shape) > 1:
        order = d.shuffled(range(len(shape)))
        return d.let(f"permute_dims({make(tuple(shape[a] for a in order))}, {inverse(order)})")
    if kind == "reshape":
        return d.let(f"reshape({make(regrouped(d, shape))}, {shape})")
    if kind == "slice":
        longer = d.size(f"{size} + 1")
        start, stop = d.pick((0, size), (1, longer))
        return sliced(d, make(replaced(shape, axis, longer)), axis, start, stop)
    if kind == "flip":
        return d.let(f"flip({make(shape)}, {axis})")
    if kind == "tile" and is_static(size) and size:
        part = 2 if size % 2 == 0 else 1
        counts = replaced((1,) * len(shape), axis, size // part)
        return d.let(f"tile({make(replaced(shape, axis, part))}, {counts})")
    if kind == "unstack":
        return d.let(f"take({make((*shape, 2))}, const({d.number(-1, 1)}, 'int64'), axis=-1)")
    return d.let(f"broadcast_to({make(replaced(shape, axis, 1))}, {shape})")
