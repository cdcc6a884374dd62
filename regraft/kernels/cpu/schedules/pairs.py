"""Products of 8-bit and 16-bit integers, two terms at a time, as x86's `pmaddwd` takes them."""

from dataclasses import replace

from regraft.indexing.fusion.products import Product
from regraft.indexing.integers.algebra import Loop
from regraft.indexing.integers.nonlinear import exact_quotient
from regraft.indexing.scalars import Apply, Scalar, apply, at_iteration, number

_FITS_IN_HALF = ("int8", "uint8", "int16")


def in_pairs(each: Product) -> Product | None:
    """The product with half as many steps, if its operands are narrow and its terms pair up."""
    *outer, last = each.total.loops
    half = exact_quotient(last.extent, 2)
    if (
        half is None
        or each.total.dtype != "int32"
        or not all(map(_is_narrow, (each.left, each.right)))
    ):
        return None
    pair = Loop(last.position, half, last.scope)

    def paired(operand: Scalar) -> Scalar:
        low, high = (at_iteration(operand, {last: 2 * pair + side}) for side in (0, 1))
        low = apply("bitwise_and", low, number(0xFFFF, "int32"))
        return apply("bitwise_or", low, apply("left_shift", high, number(16, "int32")))

    total = replace(each.total, loops=(*outer, pair))
    return replace(each, total=total, left=paired(each.left), right=paired(each.right))


def _is_narrow(operand: Scalar) -> bool:
    is_cast = isinstance(operand, Apply) and operand.function == "astype"
    return is_cast and operand.operands[0].dtype in _FITS_IN_HALF
