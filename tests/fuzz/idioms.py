"""The steps of a program. Each takes a tensor and returns a new one.

Writes keep the shape, so they can nest inside a view or a branch.
"""

from tests.fuzz import operands, ragged
from tests.fuzz.draft import is_static, replaced
from tests.fuzz.indices import index, integers, points
from tests.fuzz.oracle import Undefined
from tests.fuzz.places import any_place, any_window
from tests.fuzz.views import any_axis, any_view, in_disguise, rearranged, sliced, spelled_axis


def _shape_at(d, place, x):
    """The shape of a place, without leaving a read of it in the program."""
    count = len(d.lines)
    shape = place.read(x).shape
    del d.lines[count:]
    return shape


def _values_for(d, place, x):
    shape = _shape_at(d, place, x)
    is_narrowed = place.broadcasts and d.one_in(3)
    return operands.values(d, operands.narrowed(d, shape) if is_narrowed else shape)


def _reduction(d, place):
    return "update" if d.dtype == "bool" else d.pick("update", *place.reductions)


def assign(d, x):
    place = any_place(d, x)
    return place.write(x, _values_for(d, place, x), "update")


def reduce(d, x):
    place = any_place(d, x)
    return place.write(x, _values_for(d, place, x), _reduction(d, place))


def read_modify_write(d, x):
    place = any_place(d, x)
    source = operands.values(d, x.shape) if d.one_in(8) else x
    old = d.share(place.read(source))
    pair = d.shuffled([old, operands.values(d, operands.narrowed(d, old.shape))])
    new = d.share(d.let(f"{operands.operator(d)}({pair[0]}, {pair[1]})"))
    return place.write(x, new, _reduction(d, place) if d.one_in(6) else "update")


def put_back(d, x):
    place = any_place(d, x)
    old = d.share(place.read(x))
    if old.rank and d.one_in(4):
        old = d.let(f"flip({old}, {any_axis(d, old)})")
    return place.write(x, old, _reduction(d, place) if d.one_in(4) else "update")


def overwrite(d, x):
    place = any_place(d, x)
    y = d.share(place.write(x, _values_for(d, place, x), _reduction(d, place)))
    y = d.share(assign(d, y)) if d.one_in(4) else y
    place = any_window(d, x) if d.one_in(4) else place
    return place.write(
        y, _values_for(d, place, y), _reduction(d, place) if d.one_in(4) else "update"
    )


def overwrite_all(d, x):
    x = operands.changed(d, x) if d.one_in(2) else x
    v = operands.values(d, x.shape)
    return d.let(f"slice_scatter({x}, {v}, 0, {x.shape[0]}, 1, 0)")


def write_through_part(d, x):
    place = (any_place if d.one_in(4) else any_window)(d, x)
    part = d.share(place.read(x))
    for _ in range(d.pick(1, 1, 2)):
        part = d.share(any_write(d, part))
    return place.write(x, part, "update")


def write_through_rearrangement(d, x):
    view, undo = rearranged(d, x)
    for _ in range(d.pick(1, 1, 2)):
        view = d.share(any_write(d, d.share(view)))
    return undo(view)


def gather_scale_scatter(d, x):
    place = any_place(d, x)
    shape = _shape_at(d, place, x)
    v = operands.gathered(d, shape)
    if d.dtype != "bool" and not d.one_in(3):
        pair = d.shuffled([v, operands.values(d, operands.narrowed(d, shape))])
        v = d.let(f"multiply({pair[0]}, {pair[1]})")
    return place.write(x, v, _reduction(d, place))


def _position_mask(d, x, axis):
    """`arange == pos`, with one position in all, or one for each of the first axis."""
    size, ones = x.shape[axis], (1,) * x.rank
    each = replaced(ones, 0, x.shape[0]) if axis and d.one_in(2) else d.pick((), ones)
    position = integers(d, each, -2, d.size(f"{size} + 2"))
    start, step = d.pick((0, 1), (0, 1), (0, 1), (1, 1), (0, 2)) if is_static(size) else (0, 1)
    ramp = f"arange({start}, {d.size(f'{start} + {step} * {size}')}, {step}, 'int64')"
    ramp = d.let(f"reshape({ramp}, {replaced(ones, axis, size)})")
    left, right = d.shuffled([ramp, position])
    test = f"{d.pick('equal', 'equal', 'equal', 'equal', 'not_equal', 'less')}({left}, {right})"
    if d.one_in(6):
        shift = f"size({d.pick(size, size, 1)})"
        test = f"logical_or({test}, equal({ramp}, add({position}, {shift})))"
    return d.let(f"logical_not({test})" if d.one_in(8) else test)


def select_position(d, x):
    axis = any_axis(d, x)
    mask = _position_mask(d, x, axis)
    v = operands.values(d, d.pick(replaced(x.shape, axis, 1), x.shape, ()))
    return d.let(f"where({mask}, {x}, {v})" if d.one_in(5) else f"where({mask}, {v}, {x})")


def blend_position(d, x):
    if d.dtype == "bool":
        return select_position(d, x)
    axis = any_axis(d, x)
    size = x.shape[axis]
    if is_static(size) and size and d.one_in(3):
        levels = f"scalar(1, {d.dtype!r}), scalar(0, {d.dtype!r})"
        hot = f"one_hot({integers(d, (1,), -1, size + 1)}, {levels}, {size})"
        hot = d.let(f"reshape({hot}, {replaced((1,) * x.rank, axis, size)})")
    else:
        hot = d.let(f"astype({_position_mask(d, x, axis)}, {d.dtype!r})")
    v = operands.values(d, replaced(x.shape, axis, 1))
    cold = f"subtract(const(1, {d.dtype!r}), {hot})"
    return d.let(f"add(multiply({x}, {cold}), multiply({v}, {hot}))")


def shift(d, x):
    """A roll, a sliding window, or a splice whose parts have moved."""
    axis = any_axis(d, x)
    size = x.shape[axis]
    k = d.pick(*range(1, min(d.in_each_call(size))))
    kind = d.pick("roll", "slide", "push", "indexed roll")
    if kind == "indexed roll":
        ramp = f"add(arange(0, {size}, 1, 'int64'), const({d.pick(k, -k)}, 'int64'))"
        return d.let(f"take({x}, floor_mod({ramp}, size({size})), axis={axis})")
    if kind == "push":
        kept = sliced(d, x, axis, 0, d.size(f"{size} - {k}"))
        return d.let(f"concat({[operands.values(d, replaced(x.shape, axis, k)), kept]}, {axis})")
    new = sliced(d, x, axis, 0, k) if kind == "roll" else None
    new = new or operands.values(d, replaced(x.shape, axis, k))
    return d.let(f"concat({[sliced(d, x, axis, k, size), new]}, {axis})")


def write_masked(d, x):
    if d.one_in(2):
        mask = d.parameter(f"data({x.shape}, 'bool', seed=0)")
        return d.let(f"ops.masked_scatter({x}, {mask}, {operands.values(d, x.shape)})")
    mask = d.parameter(f"data({x.shape[:1]}, 'bool', seed=0)")
    if d.settings.path not in ("opencl", "cuda", "npu") and d.one_in(2):
        values = operands.fresh(d, x.shape[d.pick(0, 1) :])
        return d.let(f"write_at_nonzero({x}, {mask}, {values})")
    return d.let(f"ops.setitem({x}, {mask}, {operands.values(d, x.shape[1:])})")


def branch(d, x):
    flags = d.pick((True, False, True), (False, True, False))
    condition = d.parameter(f"given((), 'bool', {', '.join(map(str, flags))})")
    name = d.name()
    for header, steps in ((f"if {condition}:", [any_write]), ("else:", _OTHER_ARMS)):
        with d.indented(header):
            d.say(f"{name} = {d.pick(*steps)(d, x)}")
    return d.tensor(name)


def read(d, x):
    result = any_place(d, x).read(x)
    return any_view(d, d.share(result)) if result.rank and d.one_in(2) else result


def take_with_mode(d, x):
    axis = None if x.rank == 1 and d.one_in(2) else any_axis(d, x)
    size = x.shape[axis or 0]
    mode = d.pick("fast", "clip", "wrap", "nan" if "float" in d.dtype else "clip")
    if mode == "fast":
        i = index(d, d.shape(0, 2), size, any_dtype=True)
    else:
        i = integers(d, d.shape(0, 2), -7, 9, d.pick("int64", "int32"))
    axis = None if axis is None else spelled_axis(d, x, axis)
    if mode == "fast" and d.one_in(2):
        return d.let(f"ops.take({x}, {i}, axis={axis})")
    return d.let(f"take({x}, {i}, axis={axis}, mode={mode!r})")


def gather_batches(d, x):
    batch = d.pick(*range(1, x.rank))
    sizes = x.shape[batch : d.number(batch + 1, x.rank)]
    i = points(d, x.shape[:batch] + d.shape(0, 1), sizes)
    return d.let(f"{d.pick('', 'ops.')}gather_nd({x}, {i}, batch_dims={batch})")


def update_constant_rows(d, x):
    """Rows that form no ramp, so that only their values show whether one occurs twice."""
    x = operands.fresh(d, (6, *x.shape[1:2]))
    rows = d.let(f"const({d.shuffled([0, 1, 5, d.pick(3, 2, -3, 2, -1)])}, 'int64', (4, 1))")
    old = d.let(f"gather_nd({x}, {rows})")
    new = d.let(f"{operands.operator(d)}({old}, {operands.values(d, old.shape)})")
    return d.let(f"scatter_nd({x}, {rows}, {new}, 'update')")


def view_of_write(d, x):
    x = d.share(d.let(f"zeros({x.shape}, {d.dtype!r})")) if d.one_in(2) else x
    written = d.share(reduce(d, x))
    return rearranged(d, written)[0] if d.one_in(2) else any_view(d, written)


def combine(d, x):
    return d.let(f"{operands.operator(d)}({x}, {operands.values(d, x.shape)})")


def combine_with_trivial_read(d, x):
    """The rules leave a number or `x` itself, and TVM then tries to simplify the operator."""
    fill = f"broadcast_to({operands.element(d)}, (3,))"
    reads = (f"take({fill}, const(1, 'int64'), axis=0)", f"take({x}, {_all_rows(x)}, axis=0)")
    pair = d.shuffled([x, d.let(d.pick(*reads))])
    return operands.changed(d, d.let(f"{operands.operator(d)}({pair[0]}, {pair[1]})"))


def _all_rows(x):
    return f"arange(0, {x.shape[0]}, 1, 'int64')"


def old_and_new(d, x):
    """A reader of the old value, bound before or after the write, that meets the new one."""
    reader = d.pick(operands.changed, in_disguise, lambda d, x: x)
    if d.one_in(2):
        old, new = reader(d, x), any_write(d, x)
    else:
        new, old = any_write(d, x), reader(d, x)
    return d.let(f"{operands.operator(d)}({d.share(old)}, {d.share(new)})")


def equal_producers(d, x):
    first, second = operands.changed(d, x), operands.changed(d, x)
    written, kept = d.shuffled([first, second])
    d.results.append(kept)
    return any_write(d, written)


def through_tuple(d, x):
    fields, name = d.shuffled([x, d.pick(*d.pool)]), d.name("t")
    d.say(f"{name} = pack({fields[0]}, {fields[1]})")
    written = any_write(d, d.share(d.let(f"{name}[{fields.index(x)}]")))
    if d.one_in(2):
        d.results.append(d.share(d.let(f"{name}[{d.number(0, 1)}]")))
    return written


def write_under_new_sizes(d, x):
    """As importers do: a cast names the sizes anew, and another checks them against the old."""
    axis = any_axis(d, x)
    i = index(d, (d.length(),), x.shape[axis])
    v = operands.values(d, d.pick(replaced(x.shape, axis, *i.shape), ()))
    key = f"at[{':, ' * axis}{i},]"
    name, reduction = d.name(), "update" if d.dtype == "bool" else d.pick("update", "add")
    # TVM cannot compile a cast that forgets the sizes of a constant.
    base = f"renamed({x}, forgets={x.name.startswith('x') and d.one_in(2)})"
    d.say(f"{name} = recast(ops.setitem({base}, {key}, {v}, {reduction!r}), like={x})")
    return d.tensor(name)


def arithmetic(d, x):
    """A few elementwise steps, which fuse with whatever is next to them."""
    for _ in range(d.pick(1, 1, 2, 3)):
        y = operands.values(d, operands.narrowed(d, x.shape))
        pair = "{}, {}".format(*d.shuffled([x, y]))
        if d.dtype == "bool":
            # Stock TVM cannot compare bools.
            differs = (
                "not_equal" if d.settings.path in ("pipeline", "opencl", "cuda") else "logical_xor"
            )
            steps = [f"logical_and({pair})", f"{differs}({pair})", f"where({y}, {x}, {y})"]
        else:
            wide = d.pick(
                *("float32", "int32") if "float" in d.dtype else ("int32", "int64", "int8")
            )
            wide = "float32" if "special" in d.flavour and "float" in d.dtype else wide
            steps = [
                *[f"{operands.operator(d)}({pair})"] * 3,
                f"where({d.pick('less', 'greater_equal', 'equal')}({pair}), {x}, {y})",
                f"astype(astype({x}, {wide!r}), {d.dtype!r})",
                f"{d.pick('negative', 'abs')}({x})" if d.dtype[0] != "u" else f"maximum({pair})",
            ]
        x = d.let(d.pick(*steps))
        x = d.share(x) if d.one_in(3) else x
    return x


def pool(d, x):
    """A reduction of a read, or of arithmetic on one."""
    x = read(d, x) if not d.one_in(4) else x
    x = arithmetic(d, x) if d.one_in(2) else x
    axes = d.shuffled(range(x.rank))[: d.pick(1, 1, 2)]
    pooled = d.let(f"{d.pick('sum', 'sum', 'max', 'min')}({x}, {list(axes)}, {d.one_in(2)})")
    return arithmetic(d, pooled) if d.one_in(3) else pooled


def multiply_matrices(d, x):
    x = d.pick(read, arithmetic, any_view, lambda d, x: x)(d, x)
    if not x.rank:
        raise Undefined("a number is no matrix")
    batch = operands.narrowed(d, x.shape[:-2])
    y = operands.values(d, (*batch, x.shape[-1], d.pick(d.length(), 9, 17, 33)))
    product = d.let(f"matmul({x}, {y})")
    return d.pick(arithmetic, any_view, lambda d, x: x)(d, product)


def write_computed(d, x):
    place = any_place(d, x)
    values = arithmetic(d, d.pick(operands.gathered, operands.values)(d, _shape_at(d, place, x)))
    return place.write(x, values, _reduction(d, place))


def read_at_computed(d, x):
    """The index comes from floats, by `floor`, a clamp and perhaps a choice."""
    axis = any_axis(d, x)
    f = d.parameter(f"data({d.shape(0, 2)}, 'float32', seed=7, inexact=True)")
    last = f"astype(size({d.size(f'{x.shape[axis]} - 1')}), 'float32')"
    at = d.let(f"floor(multiply({f}, const(0.25, 'float32')))")
    at = d.let(f"minimum(maximum({at}, const(0, 'float32')), {last})")
    at = d.let(f"where(less({f}, const(9, 'float32')), {at}, {last})") if d.one_in(2) else at
    at = d.let(f"astype({at}, {d.pick('int64', 'int32')!r})")
    if d.one_in(2):
        return d.let(f"ops.take({x}, {at}, axis={axis})")
    reduction = "update" if d.dtype == "bool" else d.pick("update", "add")
    return d.let(f"ops.setitem({x}, at[{':, ' * axis}{at},], {operands.element(d)}, {reduction!r})")


def put_in_order(d, x):
    """Sorted values, or a read or a write at sorted positions. Perhaps only a part is used."""
    if d.settings.path == "simplify":
        raise Undefined("stock TVM misorders a NaN, and sorts only some types")
    keys = d.pick(read, arithmetic, arithmetic, any_view, pool, lambda d, x: x)(d, x)
    axis, descending, dtype = any_axis(d, keys), d.one_in(2), d.pick("int64", "int64", "int32")
    best = f"topk({keys}, {d.pick(1, 2, 3)}, {axis}, {{!r}}, {descending}, {dtype!r})".format

    def part(whole):
        bounds = f"[{d.pick(0, 0, 1)}], [{d.pick(1, 2, 3, 99)}], [{d.pick(1, 1, 2)}]"
        return d.let(f"strided_slice({whole}, [{axis}], {bounds})") if d.one_in(2) else whole

    def restated(y):
        """To Relax, `n` cut to 99 is `min(99, n)`, though no call here tells the two apart."""
        if is_static(keys.shape[axis]):
            return y
        return d.let(f"recast({y}, {operands.values(d, y.shape)})")

    if d.one_in(3):
        values = d.pick(f"sort({keys}, {axis}, {descending})", best("values"))
        return restated(part(d.let(values)))
    at = part(d.let(d.pick(f"argsort({keys}, {axis}, {descending}, {dtype!r})", best("indices"))))
    if d.one_in(3):
        d.results.append(at)
    if d.one_in(3):
        return d.let(f"scatter_elements({keys}, {at}, {operands.values(d, at.shape)}, {axis})")
    source = d.pick(keys, operands.values(d, keys.shape))
    return restated(d.let(f"gather_elements({source}, {at}, {axis})"))


def compute_on_a_read(d, x):
    return arithmetic(d, read(d, x)) if d.one_in(2) else read(d, arithmetic(d, x))


def any_write(d, x):
    if not 0 < x.rank < 5:
        raise Undefined("the tensor has no axes to index, or too many")
    return d.pick(*[assign, reduce] * len(WRITES), *WRITES)(d, x)


_OTHER_ARMS = (any_write, operands.changed, in_disguise, lambda d, x: x)
WRITES = (
    *(assign, reduce, reduce, read_modify_write, read_modify_write, put_back),
    *(overwrite, overwrite_all, write_through_part, write_through_part),
    *(write_through_rearrangement, gather_scale_scatter, gather_scale_scatter),
    *(select_position, blend_position, shift, shift, write_masked, branch),
    *(write_under_new_sizes, write_computed, write_computed),
)
STEPS = (
    *WRITES,
    *(reduce, read, read, read, take_with_mode, gather_batches, view_of_write, combine),
    *(old_and_new, equal_producers, through_tuple, branch, update_constant_rows),
    *(combine_with_trivial_read, compute_on_a_read, compute_on_a_read, read_at_computed),
    *(pool, pool, pool, multiply_matrices, multiply_matrices),
    *(put_in_order, put_in_order, put_in_order),
    *ragged.STEPS,
)
