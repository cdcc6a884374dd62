"""A rule of your own: two sums in a row become one. Run this file to see it work."""

from tvm import relax

import regraft
from regraft.matcher import Value, build, capture, op, require
from regraft.testing import module

Axes = tuple[int, ...]

inner_sum = op.sum(capture("x"), axis=capture("inner")).used_once()


@regraft.rule(op.sum(inner_sum, axis=capture("outer")))
def merge_sums(x: Value, inner: Axes, outer: Axes) -> Value:
    """sum(sum(x, inner), outer) -> one sum

    The pattern does not mention `keepdims`, so it matches only sums that drop their axes.
    """
    require("int" in x.dtype, "adding floats in another order rounds differently")
    left = [axis for axis in range(len(x.shape)) if axis not in inner]
    return build.sum(x, axis=sorted([*inner, *(left[axis] for axis in outer)]))


if __name__ == "__main__":
    counts = module(lambda x: relax.op.sum(relax.op.sum(x, 1), -1), x=((2, 3, 4, 5), "int32"))
    print(regraft.Rewrite(merge_sums)(counts))
