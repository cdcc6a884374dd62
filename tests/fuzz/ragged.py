"""Steps that become loops over groups, and folds with a state: argmax and scans."""

from tests.fuzz import operands
from tests.fuzz.draft import replaced
from tests.fuzz.indices import index
from tests.fuzz.oracle import Undefined
from tests.fuzz.views import any_axis


def aggregate(d, x):
    """Rows reduced into a new tensor. A second scatter may read the first at the same index."""
    axis, nodes = d.pick(0, 0, any_axis(d, x)), d.length()
    at = index(d, (x.shape[axis],), nodes)
    key, shape = f"at[{':, ' * axis}{at},]", replaced(x.shape, axis, nodes)
    for _ in range(d.pick(1, 1, 2)):
        rows = d.pick(x, operands.gathered(d, x.shape)) if d.one_in(2) else x
        if d.one_in(2):
            rows = d.let(f"{operands.operator(d)}({rows}, {operands.values(d, x.shape)})")
        how = "update" if d.dtype == "bool" else d.pick("add", "add", "max", "min", "mul", "update")
        rows = operands.element(d) if how == "update" or d.one_in(8) else rows
        base = d.pick(operands.filled, operands.filled, _computed)(d, shape)
        total = d.share(d.let(f"ops.setitem({base}, {key}, {rows}, {how!r})"))
        x = d.let(f"{operands.operator(d)}({x}, ops.take({total}, {at}, axis={axis}))")
    return d.pick(total, total, x)


def _computed(d, shape):
    return operands.changed(d, operands.parameter(d, shape))


def multiply_by_group(d, x):
    """Each row times the matrix that it picks."""
    x = x if x.rank == 2 else operands.fresh(d, (d.length(), d.length()))
    (count, depth), groups, width = x.shape, d.pick(1, 2, 3), d.pick(2, 9, 17)
    if d.one_in(2):
        weights = operands.fresh(d, (groups, depth, width))
    else:
        weights = d.let(f"permute_dims({operands.fresh(d, (groups, width, depth))}, [0, 2, 1])")
    picked = f"take({weights}, {index(d, (count,), groups)}, axis=0)"
    return d.let(f"squeeze(matmul(expand_dims({x}, 1), {picked}), 1)")


def read_at_extreme(d, x):
    if d.settings.path == "simplify":
        raise Undefined("stock TVM loses a NaN")
    axis = any_axis(d, x)
    at = d.let(f"{d.pick('argmax', 'argmin')}({x}, {axis}, True)")
    if d.one_in(2):
        d.results.append(at)
    return d.let(f"gather_elements({d.pick(x, operands.values(d, x.shape))}, {at}, {axis})")


def running_sum(d, x):
    x = operands.gathered(d, x.shape) if d.one_in(3) else x
    return d.let(f"cumsum({x}, {any_axis(d, x)})")


STEPS = (aggregate, aggregate, aggregate, multiply_by_group, read_at_extreme, running_sum)
