"""What a program means, in NumPy. Nothing here comes from regraft or from TVM.

Each indexed operator is applied to a tensor of element numbers, which says where it reads or
writes. The elements are then moved one at a time.
"""

import ast
import math
import random
from types import SimpleNamespace

import numpy as np

OUTSIDE = -1
_REDUCTIONS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
_SPECIAL = (np.nan, np.inf, -np.inf, -0.0, 0.0, -0.0)
_AS_IN_NUMPY = """
    negative abs minimum maximum equal not_equal less greater greater_equal less_equal where
    logical_and logical_or logical_not logical_xor floor_divide reshape broadcast_to expand_dims
    squeeze flip tile repeat stack split zeros ones zeros_like ones_like clip floor
"""


class Undefined(Exception):
    """The program has no one right result."""


def is_float(x):
    return x.dtype.kind == "f"


def _numbers(x):
    return np.arange(x.size).reshape(x.shape)


def _is_index_array(item):
    return isinstance(item, np.ndarray | np.generic) and item.dtype != bool


def _sample(shape, dtype, seed, special, inexact):
    """Small whole numbers, so that sums and products are exact unless asked not to be."""
    draw = random.Random(seed).random
    is_real = dtype.startswith("float")
    values = [int(draw() * 41) - 20 for _ in range(math.prod(shape))]
    if is_real and inexact:
        values = [value + draw() for value in values]
    if is_real and special:
        values = [_SPECIAL[int(draw() * 6)] if draw() < 0.3 else value for value in values]
    array = np.array(values).reshape(shape)
    return np.asarray(array > 0) if dtype == "bool" else array.astype(dtype)


def _const(values, dtype, shape=None):
    array = np.array(values, dtype)
    if array.size == 0:
        raise Undefined("TVM cannot load an empty constant that it has saved")
    return array if shape is None else array.reshape(shape)


def _astype(x, dtype):
    if is_float(x) and "int" in dtype and not np.array_equal(np.trunc(x), x.astype(dtype)):
        raise Undefined("the integer type cannot hold the number")
    return x.astype(dtype)


def _strided_slice(x, axes, begin, end, strides, assume_inbound=False):
    key = [slice(None)] * x.ndim
    for axis, start, stop, step in zip(axes, begin, end, strides, strict=True):
        if assume_inbound and not 0 <= start <= stop <= x.shape[axis]:
            raise Undefined("the slice is not in bounds")
        key[axis] = slice(start, stop, step)
    return x[tuple(key)]


def _one_hot(indices, on, off, depth):
    return np.where(indices[..., None] == np.arange(depth), on, off)


def _argsort(x, axis, descending, dtype):
    """Python's sort is stable, also in reverse."""

    def order(row):
        keys = [(1, 0) if math.isnan(each) else (0, each) for each in row.tolist()]
        return sorted(range(len(keys)), key=keys.__getitem__, reverse=descending)

    rows = np.moveaxis(x, axis, -1)
    orders = [order(rows[at]) for at in np.ndindex(rows.shape[:-1])]
    return np.moveaxis(np.array(orders, dtype).reshape(rows.shape), -1, axis)


def _sort(x, axis, descending):
    return np.take_along_axis(x, _argsort(x, axis, descending, "int64"), axis)


def _topk(x, k, axis, ret_type, largest, dtype):
    if k > x.shape[axis]:
        raise Undefined("there are fewer than k")
    positions = _argsort(x, axis, largest, dtype).take(range(k), axis)
    values = np.take_along_axis(x, positions, axis)
    return {"values": values, "indices": positions, "both": (values, positions)}[ret_type]


def _position(find, x, axis, keepdims):
    if not x.shape[axis] or x.dtype == bool:
        raise Undefined("there is no extreme")
    return find(x, axis, keepdims=keepdims)


def _elements_key(indices, axis):
    key = list(np.indices(indices.shape))
    key[axis] = indices
    return tuple(key)


def _points_key(indices, batch_dims=0, layout="rows"):
    columns = np.moveaxis(indices, -1, 0) if layout == "rows" else indices
    return (*np.indices(columns.shape[1:])[:batch_dims], *columns)


class Call:
    """One call of a program: its names, and what its impure calls saw.

    An index that is out of range is dropped, or if the call `clamps` taken for the last one.
    """

    def __init__(self, settings, number, clamps=False):
        self.settings, self.number, self.clamps = settings, number, clamps
        self.noted = []
        self.has_strayed = False
        self._has_rounded_product = False
        self.names = {"n": settings.sizes[number], **self._plain(), **self._indexed()}

    def run(self, source):
        with np.errstate(all="ignore"):
            exec(source, self.names)

    def _plain(self):
        return {name: getattr(np, name) for name in _AS_IN_NUMPY.split()} | {
            "data": self.data,
            "given": lambda shape, dtype, *calls: np.reshape(
                np.array(calls[self.number], dtype), shape
            ),
            "const": _const,
            "size": np.int64,
            "scalar": lambda value, dtype: np.array(value, dtype),
            "add": lambda x, y: self._sum(np.add, x, y),
            "subtract": lambda x, y: self._sum(np.subtract, x, y),
            "multiply": self.multiply,
            "sum": self.total,
            "max": lambda x, axes, keepdims: self._extreme(np.max, x, axes, keepdims),
            "min": lambda x, axes, keepdims: self._extreme(np.min, x, axes, keepdims),
            "matmul": self.matmul,
            "cumsum": self.running_sum,
            "argmax": lambda x, axis, keepdims: _position(np.argmax, x, axis, keepdims),
            "argmin": lambda x, axis, keepdims: _position(np.argmin, x, axis, keepdims),
            "divide": lambda x, y: (x - np.fmod(x, y)) // y,
            "mod": np.fmod,
            "floor_mod": np.mod,
            "astype": _astype,
            "arange": lambda start, stop, step, dtype: np.arange(start, stop, step, dtype),
            "full": lambda shape, value: np.full(shape, value, value.dtype),
            "flatten": np.ravel,
            "permute_dims": np.transpose,
            "concat": np.concatenate,
            "strided_slice": _strided_slice,
            "one_hot": _one_hot,
            "argsort": _argsort,
            "sort": _sort,
            "topk": _topk,
            "shape_tensor": lambda x: np.array(x.shape, "int64"),
            "pack": lambda *fields: fields,
            "recast": lambda x, like=None: x,
            "renamed": lambda x, forgets=False: x,
            "outlined": lambda x: x,
            "opaque": lambda x: x,
            "note": lambda x: self.noted.append(np.array(x)),
            "check": lambda: None,
            "cut": lambda: None,
            "at": np.s_,
            "nan": np.nan,
            "inf": np.inf,
        }

    def _indexed(self):
        shared = {
            "take": self.take,
            "gather_nd": lambda x, i, **how: self.read(x, _points_key(i, **how)),
            "gather_elements": lambda x, i, axis: self.read(x, _elements_key(i, axis)),
            "scatter_elements": lambda x, i, v, axis, reduction="update": self.write(
                x, _elements_key(i, axis), v[tuple(map(slice, i.shape))], reduction
            ),
            "scatter_nd": lambda x, i, v, reduction="update", layout="rows", **how: self.write(
                x, _points_key(i, 0, layout), v, reduction, **how
            ),
            "index_put": lambda x, i, v, accumulate=False, **how: self.write(
                x,
                tuple(slice(None) if each is None else each for each in i),
                v,
                "add" if accumulate else "update",
                **how,
            ),
        }
        builders = SimpleNamespace(
            **shared,
            getitem=self.read,
            setitem=self.write,
            masked_scatter=self.masked_scatter,
            strided_set=lambda x, v, begin, end, strides, axes: self._move_in(
                x, _strided_slice(_numbers(x), axes, begin, end, strides), v, "update"
            ),
        )
        return shared | {
            "ops": builders,
            "write_at_nonzero": lambda x, mask, v: self._move_in(
                x, _numbers(x)[mask], v[: mask.sum()] if v.ndim == x.ndim else v, "update"
            ),
            "index_tensor": lambda x, i: self.read(x, tuple(i)),
            "slice_scatter": lambda x, v, start, end, step, axis: self._move_in(
                x, _strided_slice(_numbers(x), [axis], [start], [end], [step]), v, "update"
            ),
        }

    def data(self, shape, dtype, seed, special=False, inexact=False):
        return _sample(shape, dtype, 3 * seed + self.number, special, inexact)

    def multiply(self, x, y):
        product = np.multiply(x, y)
        if is_float(product):
            wide = np.multiply(x, y, dtype=np.longdouble)
            self._has_rounded_product |= not np.array_equal(product, wide, equal_nan=True)
        return self._finite(product)

    def _sum(self, operator, x, y):
        if is_float(x) and self._has_rounded_product:
            raise Undefined("LLVM may contract a * b + c in one of TVM's own kernels")
        return self._finite(operator(x, y))

    def total(self, x, axes, keepdims):
        self._require_any_order(x, np.abs(x.astype("float64")).sum(tuple(axes)), x.size)
        return np.sum(x, tuple(axes), x.dtype, keepdims=keepdims, initial=0)

    def running_sum(self, x, axis):
        self._require_any_order(x, np.abs(x.astype("float64")).sum(axis), x.size)
        return np.cumsum(x, axis, x.dtype)

    def matmul(self, x, y):
        reach = np.matmul(*(np.abs(each.astype("float64")) for each in (x, y)))
        for each in (x, y):
            self._require_any_order(each, reach, x.size)
        result = np.matmul(x, y) + np.zeros((), x.dtype)
        is_negative = [np.signbit(each).astype("int64") for each in (x, y)]
        negative_terms = (
            is_negative[0] @ (1 - is_negative[1]) + (1 - is_negative[0]) @ is_negative[1]
        )
        if (
            self.settings.on_gpu
            and is_float(x)
            and (negative_terms == x.shape[-1])[result == 0].any()
        ):
            raise Undefined("a sum of nothing but -0.0 may be either zero")
        return result

    def _require_any_order(self, x, reach, count):
        """Sums may be reordered, so they have to be exact."""
        if x.dtype == bool or not count or not x.ndim:
            raise Undefined("TVM has no sum of these")
        most = 2 ** np.finfo(x.dtype).nmant if is_float(x) else np.iinfo(x.dtype).max
        finite = x[np.isfinite(x)]
        if (
            not np.array_equal(finite, np.trunc(finite))
            or (np.nan_to_num(reach, posinf=0) > most).any()
        ):
            raise Undefined("the sum would round or overflow")
        if is_float(x) and np.signbit(x[x == 0]).any():
            raise Undefined("the sign of a sum of zeros depends on where it starts")

    def _extreme(self, reduce, x, axes, keepdims):
        is_ordered = np.isfinite(x).all() and not np.signbit(x[x == 0]).any()
        if x.dtype == bool or not x.size or not x.ndim or not is_ordered:
            raise Undefined("TVM's own kernels lose NaN and infinities, and zeros have no order")
        return reduce(x, tuple(axes), keepdims=keepdims)

    def _finite(self, x):
        if self.settings.finite and not np.isfinite(x).all():
            raise Undefined("the values were promised to be finite")
        return x

    def take(self, x, indices, axis=None, mode="fast"):
        x, axis = (x.ravel(), 0) if axis is None else (x, axis % x.ndim)
        size, indices = x.shape[axis], np.asarray(indices).astype("int64")
        if size == 0 and indices.size:
            raise Undefined("there is nothing to take")
        if mode == "fast":
            return self.read(x, (*[slice(None)] * axis, indices))
        taken = np.take(x, indices % size if mode == "wrap" else indices.clip(0, size - 1), axis)
        if mode != "nan":
            return taken
        inside = (indices >= 0) & (indices < size)
        inside = np.reshape(inside, indices.shape + (1,) * (x.ndim - axis - 1))
        return self._finite(np.where(inside, taken, x.dtype.type(np.nan)))

    def masked_scatter(self, x, mask, source):
        chosen = _numbers(x)[np.broadcast_to(mask, x.shape)]
        return self._move_in(x, chosen, source.ravel()[: chosen.size], "update")

    def _locate(self, x, key, skip_negative=False):
        """The number of each element of `x[key]`. A stray index goes to a spare slice."""
        numbers, items, axis = _numbers(x), [], 0
        for item in key if isinstance(key, tuple) else (key,):
            if _is_index_array(item):
                size, item = x.shape[axis], np.asarray(item).astype("int64")
                is_padding = (item < 0) & skip_negative
                is_stray = ((item < -size) | (item >= size)) & ~is_padding
                self.has_strayed |= bool(is_stray.any())
                if is_stray.any() and not (size and (self.settings.drop or self.settings.strays)):
                    raise Undefined("an index is out of range")
                if self.clamps:
                    item, is_stray = np.where(is_stray, -1, item), False
                numbers = np.insert(numbers, size, OUTSIDE, axis)
                item = np.where(is_stray | is_padding, size, item % max(size, 1))
            items.append(item)
            axis += 0 if item is None else 1
        return np.asarray(numbers[tuple(items)])

    def read(self, x, key):
        return np.append(x.ravel(), np.zeros(1, x.dtype))[self._locate(x, key)]

    def write(self, x, key, values, reduction="update", skip_negative=False):
        return self._move_in(x, self._locate(x, key, skip_negative), values, reduction)

    def _move_in(self, x, places, values, reduction):
        values = np.broadcast_to(values, places.shape)[places != OUTSIDE]
        places = places[places != OUTSIDE]
        if self.settings.distinct and reduction == "update" and len(set(places)) < len(places):
            raise Undefined("the indices were promised to be distinct")
        result = _combined(x, places, values, reduction)
        path = self.settings.path
        has_atomics = self.settings.on_gpu and not self.settings.deterministic
        if path == "npu" or (has_atomics and reduction != "update"):
            order = np.random.default_rng(0).permutation(len(places))
            for each in (order, slice(None, None, -1)):
                if not has_same_bits(result, _combined(x, places[each], values[each], reduction)):
                    raise Undefined("this device combines duplicates in any order")
        return self._finite(result)


def _combined(x, places, values, reduction):
    flat = x.flatten()
    for place, value in zip(places, values, strict=True):
        old = flat[place]
        if reduction in ("min", "max") and old == value and np.signbit(old) != np.signbit(value):
            raise Undefined("NumPy's choice between 0.0 and -0.0 depends on the processor")
        combine = _REDUCTIONS.get("add" if reduction == "mean" else reduction)
        flat[place] = combine(old, value) if combine else value
    if reduction == "mean":
        counts = 1 + np.bincount(places, minlength=flat.size)
        flat = (flat / counts if is_float(x) else flat // counts).astype(x.dtype)
    return flat.reshape(x.shape)


def has_same_bits(got, expected, signed_zeros=True):
    """Any NaN is as good as another."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    if not is_float(got):
        return np.array_equal(got, expected)
    signs = (np.signbit(got) == np.signbit(expected)) | np.isnan(expected)
    return np.array_equal(got, expected, equal_nan=True) and (signs.all() or not signed_zeros)


def evaluate(program, clamps=False):
    """Each call of `program`, after it has run."""
    code = compile(ast.Module(program.parameters + program.body, []), "<program>", "exec")
    settings = program.settings
    calls = [Call(settings, number, clamps) for number in range(len(settings.sizes))]
    for call in calls:
        call.run(code)
    return calls


def is_defined(program):
    try:
        evaluate(program)
        evaluate(program, clamps=program.settings.strays)
    except Undefined:
        return False
    return True
