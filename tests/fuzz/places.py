"""A place is a part of a tensor, with one way to read it and one way to write it."""

from collections.abc import Callable
from dataclasses import dataclass

from tests.fuzz.draft import Code, is_static, replaced
from tests.fuzz.indices import index, points, slot
from tests.fuzz.views import any_axis, inverse, sliced, spelled_axis, window

_ALL = ("add", "add", "add", "mul", "min", "max", "mean")


@dataclass(frozen=True)
class Place:
    read: Callable
    """Takes the tensor."""
    write: Callable
    """Takes the tensor, the values and the reduction."""
    reductions: tuple = ()
    broadcasts: bool = False


def _prefix(d):
    return "ops." if d.one_in(4) else ""


def _padding(d, prefix="ops."):
    return ", skip_negative=True" if prefix and d.one_in(2) else ""


def _count(d):
    return tuple(d.length() for _ in range(d.pick(1, 1, 1, 1, 2, 0)))


def rows(d, x):
    prefix = _prefix(d)
    layout = "columns" if prefix and d.one_in(2) else "rows"
    i = points(d, _count(d), x.shape[: d.number(1, x.rank)], layout)
    how, padding = ", layout='columns'" * (layout == "columns"), _padding(d, prefix)
    return Place(
        lambda x: d.let(f"{prefix}gather_nd({x}, {i}{how})"),
        lambda x, v, r: d.let(f"{prefix}scatter_nd({x}, {i}, {v}, {r!r}{how}{padding})"),
        _ALL,
    )


def elements(d, x):
    axis, prefix = any_axis(d, x), _prefix(d)
    shape = [size - 1 if is_static(size) and size > 1 and d.one_in(5) else size for size in x.shape]
    shape = replaced(shape, axis, d.length())
    if x.rank > 1 and d.one_in(2):
        line = index(d, (shape[axis],), x.shape[axis], any_dtype=True)
        along = replaced((1,) * x.rank, axis, shape[axis])
        i = d.let(f"broadcast_to(reshape({line}, {along}), {shape})")
    else:
        i = index(d, shape, x.shape[axis], any_dtype=True)
    axis = spelled_axis(d, x, axis)
    return Place(
        lambda x: d.let(f"{prefix}gather_elements({x}, {i}, {axis})"),
        lambda x, v, r: d.let(f"{prefix}scatter_elements({x}, {i}, {v}, {axis}, {r!r})"),
        _ALL,
    )


def separate_tensors(d, x):
    """PyTorch's layout. Its importer gives each whole axis an `arange`."""
    if x.rank > 1 and d.one_in(2):
        axis, key = any_axis(d, x), []
        for at, size in enumerate(x.shape):
            line = index(d, (d.length(),), size) if at == axis else None
            line = line or d.let(f"arange(0, {size}, 1, 'int64')")
            key.append(d.let(f"reshape({line}, {replaced((1,) * x.rank, at, line.shape[0])})"))
    else:
        shape = _count(d) or (1,)
        key = slot(d, shape, x.shape) or [index(d, shape, n, any_dtype=True) for n in x.shape]
    prefix = _prefix(d)
    padding = _padding(d, prefix)
    return Place(
        lambda x: d.let(f"index_tensor({x}, {key})"),
        lambda x, v, r: d.let(f"{prefix}index_put({x}, {tuple(key)}, {v}, {r == 'add'}{padding})"),
        ("add",),
        broadcasts=True,
    )


def along_axis(d, x):
    """ONNX can only write leading axes, so its exporters transpose around the write."""
    axis = any_axis(d, x)
    i = index(d, (d.length(),), x.shape[axis], any_dtype=True)
    order = [axis, *replaced(range(x.rank), axis)]

    def write(x, v, reduction):
        if axis:
            x, v = (d.let(f"permute_dims({each}, {order})") for each in (x, v))
        written = d.let(f"scatter_nd({x}, expand_dims({i}, -1), {v}, {reduction!r})")
        return d.let(f"permute_dims({written}, {inverse(order)})") if axis else written

    return Place(lambda x: d.let(f"take({x}, {i}, axis={axis})"), write, _ALL)


def one_slice(d, x):
    axis = any_axis(d, x)
    start, stop, step = window(d, x.shape[axis], steps=(1, 1, 1, 2, 3))
    low, high, size = start, stop, x.shape[axis]
    if is_static(size):
        # TVM checks the values against `stop - start`, without wrapping or clamping either.
        low, high, _ = slice(start, stop).indices(size)
        low, high = (low - size, high - size) if high < size and d.one_in(3) else (low, high)
    return Place(
        lambda x: sliced(d, x, axis, start, stop, step),
        lambda x, v, r: d.let(f"slice_scatter({x}, {v}, {low}, {high}, {step}, {axis})"),
    )


def strided(d, x):
    axis = any_axis(d, x)
    if not is_static(x.shape[axis]):
        return one_slice(d, x)
    start, stop, step = window(d, x.shape[axis])
    bounds = f"[{start}], [{stop}], [{step}], [{axis}]"
    return Place(
        lambda x: sliced(d, x, axis, start, stop, step),
        lambda x, v, r: d.let(f"ops.strided_set({x}, {v}, {bounds})"),
        broadcasts=True,
    )


def selected(d, x):
    """`x[:, k]`, as PyTorch's `select` and `select_scatter` are decomposed."""
    axis = any_axis(d, x)
    k = d.pick(*range(min(d.in_each_call(x.shape[axis]))))
    return Place(
        lambda x: d.let(f"take({x}, const({k}, 'int64'), axis={axis})"),
        lambda x, v, r: d.let(
            f"slice_scatter({x}, expand_dims({v}, {axis}), {k}, {k + 1}, 1, {axis})"
        ),
    )


def spliced(d, x):
    axis = any_axis(d, x)
    size = x.shape[axis]
    start = d.pick(*range(min(d.in_each_call(size))))
    stop = d.number(start + 1, min(d.in_each_call(size)))

    def write(x, v, reduction):
        before = [sliced(d, x, axis, 0, start)] if start or d.one_in(8) else []
        after = [sliced(d, x, axis, stop, size)] if stop != size else []
        return d.let(f"concat({[*before, v, *after]}, {spelled_axis(d, x, axis)})")

    return Place(lambda x: sliced(d, x, axis, start, stop), write)


def _key_item(d, size, shape):
    kind = d.pick("tensor", "tensor", "whole", "slice", "number")
    if kind == "tensor":
        return index(d, shape, size, any_dtype=True).name
    if kind == "slice" and is_static(size):
        return ":".join(map(str, window(d, size)))
    limit = min(d.in_each_call(size))
    return str(d.number(-limit, limit - 1)) if kind == "number" and limit else ":"


def numpy_key(d, x):
    shape = _count(d)
    items = [_key_item(d, size, shape) for size in x.shape[: d.number(1, x.rank)]]
    if d.one_in(8):
        items.insert(d.number(0, len(items)), "None")
    key, padding = Code(f"at[{', '.join(items)},]"), _padding(d)
    return Place(
        lambda x: d.let(f"ops.getitem({x}, {key})"),
        lambda x, v, r: d.let(f"ops.setitem({x}, {key}, {v}, {r!r}{padding})"),
        _ALL,
        broadcasts=True,
    )


_KINDS = (
    *[rows, along_axis, numpy_key] * 3,
    *[elements, separate_tensors, one_slice] * 2,
    *(strided, selected, spliced),
)
_WINDOWS = (one_slice, one_slice, one_slice, strided, selected, selected, spliced)


def any_place(d, x):
    return d.pick(*_KINDS)(d, x)


def any_window(d, x):
    return d.pick(*_WINDOWS)(d, x)
