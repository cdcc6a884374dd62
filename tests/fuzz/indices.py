"""Index tensors of a given shape, for an axis of a given size, in their many spellings."""

import math
import random

from tests.fuzz.draft import is_static, replaced
from tests.fuzz.oracle import Undefined
from tests.fuzz.views import view_shaped

_FAR = (1000, -1000, 2**31, 2**32, -(2**32), 2**62, -(2**62))


def integers(d, shape, low, high, dtype="int64", strays=()):
    """A parameter with elements in [low, high), but for a few from `strays`."""
    rng = random.Random(d.number(0, 999))
    calls = []
    for sizes, start, stop, others in d.in_each_call((shape, low, high, list(strays))):
        count = math.prod(sizes)
        if count and start >= stop:
            raise Undefined("no index is in range")
        values = [rng.randrange(start, stop) for _ in range(count)]
        if (d.settings.path == "npu" or d.settings.distinct) and count <= stop - max(start, 0):
            values = [v + rng.choice([0, start]) for v in rng.sample(range(stop), count)]
        calls.append([rng.choice(others) if others and rng.random() < 0.3 else v for v in values])
    return d.parameter(f"given({shape}, {dtype!r}, {', '.join(map(str, calls))})")


def _given(d, shape, size, dtype="int64", is_direct=False):
    """Just below -size is left to direct indices: behind a wrap, its meaning is the rule's."""
    strays = []
    if (d.settings.drop or d.settings.strays) and dtype in ("int64", "int32") and d.one_in(2):
        strays = [size, size, *(_FAR if dtype == "int64" else _FAR[:2])]
        strays += [d.size(f"-{size} - 1")] * 3 if is_direct else []
    low = 0 if dtype.startswith("u") else d.size(f"-{size}")
    return integers(d, shape, low, size, dtype, strays)


def _number(size):
    return f"const({size}, 'int64')" if is_static(size) else f"size({size})"


def _constant(d, shape, size):
    limit = min(d.in_each_call(size))
    if not is_static(*shape) or not limit:
        return _given(d, shape, size)
    rng, count = random.Random(d.number(0, 999)), math.prod(shape)
    values = [rng.randrange(-limit, limit) for _ in range(count)]
    if count <= limit and not d.one_in(3):
        values = rng.sample(range(limit), count)
    return d.let(f"const({values}, 'int64', {shape})")


def _ramp(d, shape, size):
    if not shape:
        return _constant(d, shape, size)
    axis = d.pick(*range(len(shape)))
    count, step = shape[axis], d.pick(1, 1, 1, 2, -1)
    if not is_static(count):
        ramp = d.let(f"arange(0, {count}, 1, 'int64')")
    else:
        start = d.pick(0, 0, 1, -1, -count) if step > 0 else d.pick(count - 1, -1)
        values = list(range(start, start + step * count, step))
        counted = f"arange({start}, {start + step * count}, {step}, 'int64')"
        # TVM gives a falling `arange` the wrong length.
        ramp = d.let(counted if step > 0 and d.one_in(2) else f"const({values}, 'int64')")
    if d.one_in(3):
        ramp = d.let(f"add({ramp}, {integers(d, (), 0, d.size(f'{size} - {count} + 1'))})")
    if not all(d.in_each_call(f"((-{size} <= {ramp}) & ({ramp} < {size})).all()")):
        ramp = d.let(f"floor_mod({ramp}, {_divisor(d, size)})")
    if len(shape) == 1:
        return ramp
    along = replaced((1,) * len(shape), axis, count)
    return d.let(f"broadcast_to(reshape({ramp}, {along}), {shape})")


def _divisor(d, size):
    if min(d.in_each_call(size)) < 1:
        raise Undefined("a division by zero")
    return _number(size)


def wrapped(d, i, size):
    zero, n = "const(0, 'int64')", _number(size)
    holders = [(x, x.shape.index(size)) for x in d.pool if size in x.shape]
    if holders and d.one_in(4):
        x, axis = d.pick(*holders)
        n = f"take(shape_tensor({x}), const({axis}, 'int64'), axis=0)"
    i = f"reshape({i}, {i.shape})" if d.one_in(8) else i  # Computed anew for each use.
    return d.let(
        d.pick(
            f"where(less({i}, {zero}), add({i}, {n}), {i})",
            f"where(greater_equal({i}, {zero}), {i}, add({i}, {n}))",
            f"add({i}, multiply(astype(less({i}, {zero}), 'int64'), {n}))",
        )
    )


def _wrap(d, shape, size):
    if d.one_in(5):
        shorter = d.size(f"{size} - 1")
        return wrapped(d, integers(d, shape, d.size(f"-{size}"), shorter), shorter)
    return wrapped(d, index(d, shape, size, is_direct=False), size)


def _cast(d, shape, size):
    if d.one_in(4):
        narrow, period = d.pick(("int8", 256), ("int32", 2**32))
        wide = integers(d, shape, 0, size, strays=[period, -period, period - 1])
        return d.let(f"astype(astype({wide}, {narrow!r}), 'int64')")
    dtype = d.pick("int32", "int32", "int16", "int8", "uint8", "uint32")
    return d.let(f"astype({_given(d, shape, size, dtype)}, 'int64')")


def _view(d, shape, size):
    return view_shaped(d, shape, lambda inner: index(d, inner, size, is_direct=False))


def _joined(d, shape, size):
    axis = d.pick(*range(len(shape)))
    if not is_static(shape[axis]) or shape[axis] < 2:
        return _given(d, shape, size)
    parts = [_given(d, replaced(shape, axis, part), size) for part in (1, shape[axis] - 1)]
    return d.let(f"concat({parts}, {axis})")


def _looked_up(d, shape, size):
    return d.let(f"take({_given(d, (3,), size)}, {_given(d, shape, 3)}, axis=0)")


def floor_divided(d, a, divisor):
    """`a // divisor`, also as the ONNX exporters write it."""
    b, zero = f"const({divisor}, 'int64')", "const(0, 'int64')"
    if d.one_in(2):
        return d.let(f"floor_divide({a}, {b})")
    quotient = d.let(f"divide({a}, {b})")
    negative = d.pick(
        f"less({a}, {zero})",
        f"logical_xor(less({a}, {zero}), const(False, 'bool'))",
        f"logical_not(greater_equal({a}, {zero}))",
    )
    rest = f"{d.pick('mod', 'floor_mod')}({a}, {b})"
    inexact = d.pick(f"not_equal({rest}, {zero})", f"logical_not(equal({rest}, {zero}))")
    if d.one_in(6):
        inexact = f"equal({rest}, const(1, 'int64'))"
    is_high = d.let(f"logical_and({negative}, {inexact})")
    return d.let(
        d.pick(
            f"subtract({quotient}, astype({is_high}, 'int64'))",
            f"where({is_high}, subtract({quotient}, const(1, 'int64')), {quotient})",
        )
    )


def _arithmetic(d, shape, size):
    def between(low, high, dtype="int64"):
        return integers(d, shape, d.size(low), d.size(high), dtype)

    last = d.size(f"{size} - 1")
    spell = d.pick(
        lambda: f"add({between(f'-{size} - 2', f'{size} - 2')}, const(2, 'int64'))",
        lambda: f"subtract({_number(last)}, {between(0, f'2 * {size}')})",
        lambda: f"negative({between(f'1 - {size}', f'{size} + 1')})",
        lambda: f"{d.pick('floor_mod', 'mod')}({between(-20, 20)}, {_divisor(d, size)})",
        lambda: f"divide({between(f'-2 * {size}', f'2 * {size}')}, const(2, 'int64'))",
        lambda: floor_divided(d, between(f"-3 * {size}", f"3 * {size}"), 3),
        lambda: f"clip({between(-9, 9)}, {d.pick(0, -1)}, {last})",
        lambda: f"minimum(maximum({between(-9, 9)}, const(-1, 'int64')), {_number(last)})",
        lambda: f"add(multiply({between(-1, 1)}, {_number(size)}), {between(0, size)})",
        # These sums overflow, back into range.
        lambda: f"astype(add({between(-128, -127, 'int8')}, const(-128, 'int8')), 'int64')",
    )
    return d.let(spell())


def _combined(d, shape, size):
    """A product or a sum of index tensors, of which one is broadcast along some axes."""
    flags = integers(d, tuple(d.pick(1, length) for length in shape), 0, 2)
    wide = integers(d, shape, d.size(f"1 - {size}"), size)
    first, second = d.shuffled([flags, wide])
    spellings = f"multiply({first}, {second})", f"subtract({wide}, {flags})"
    return d.let(d.pick(*spellings))


def _overflowing(d, shape, size):
    """Arithmetic that wraps round, and is then brought into range."""
    if d.settings.path == "simplify":
        raise Undefined("TVM's own kernels take it that nothing overflows")
    raw = integers(d, shape, -9, 9, strays=[*_FAR, 2**63 - 1, 1 - 2**63, 3**39, -(5**27)])
    x = d.pick(raw, f"maximum({raw}, const(0, 'int64'))", f"floor_mod({raw}, const(7, 'int64'))")
    for _ in range(d.pick(1, 1, 2)):
        number = d.pick(1, 2, 6, 1000000005, 2**40 + 1, 6364136223846793005)
        x = d.let(f"{d.pick('add', 'multiply', 'multiply')}({x}, const({number}, 'int64'))")
    last = _number(d.size(f"{size} - 1"))
    clamped = f"minimum(maximum({x}, const(0, 'int64')), {last})"
    return d.let(d.pick(f"floor_mod({x}, {_divisor(d, size)})", clamped))


def _filled(d, shape, size):
    return d.let(d.pick(f"zeros({shape}, 'int64')", f"full({shape}, const(-1, 'int64'))"))


_SPELLINGS = (
    *[_given] * 3,
    *[_constant, _ramp, _wrap, _view] * 2,
    *(_cast, _cast, _arithmetic, _arithmetic, _overflowing, _joined, _looked_up, _filled),
    _combined,
)


def index(d, shape, size, is_direct=True, any_dtype=False):
    """Indices in [-size, size), some of them out of range if the program drops those."""
    earlier = [i for i, fits in d.indices if (i.shape, fits) == (shape, size)]
    if earlier and d.one_in(2):
        return d.pick(*earlier)
    if d.one_in(3):
        dtype = d.pick("int64", "int32", "int32") if any_dtype else "int64"
        return _given(d, shape, size, dtype, is_direct)
    made = d.pick(*_SPELLINGS)(d, shape, size)
    d.indices.append((made, size))
    return made


def points(d, shape, sizes, layout="rows"):
    """One coordinate for each of `sizes`, side by side in the layout of `gather_nd`."""
    count, axis = len(sizes), -1 if layout == "rows" else 0
    whole = (*shape, count) if layout == "rows" else (count, *shape)
    if len(set(sizes)) == 1 and not d.one_in(4):
        return index(d, whole, sizes[0])
    if is_static(*sizes) and d.one_in(2):
        stored = integers(d, whole, -min(sizes), min(sizes))
        if layout == "columns" or d.one_in(2):
            return stored
        lengths = f"const({list(sizes)}, 'int64')"
        return d.let(
            f"where(less({stored}, const(0, 'int64')), add({stored}, {lengths}), {stored})"
        )
    columns = slot(d, shape, sizes) or [index(d, shape, size) for size in sizes]
    if d.one_in(2):
        return d.let(f"stack({columns}, {len(shape) if axis else 0})")
    expanded = ", ".join(f"expand_dims({column}, {axis})" for column in columns)
    return d.let(f"concat([{expanded}], {axis})")


def slot(d, shape, sizes):
    """Now and then, two coordinates that are `slot // b` and `slot % b`."""
    if len(sizes) != 2 or not is_static(sizes[1]) or not sizes[1] or d.one_in(2):
        return None
    length = sizes[1] - 1 if sizes[1] > 1 and d.one_in(5) else sizes[1]
    slots = _given(d, shape, d.size(f"{sizes[0]} * {length}"), is_direct=True)
    return [floor_divided(d, slots, length), d.let(f"floor_mod({slots}, {_number(length)})")]
