"""The power of integers, which Relax lacks, written in the loop IR."""

from regraft.indexing.access import Access, Load, Tensor, loops_over
from regraft.indexing.integers.algebra import Loop
from regraft.indexing.integers.nonlinear import maximum
from regraft.indexing.operations import Gather
from regraft.indexing.scalars import Combiner, Scalar, apply, cast, folded, integer, number


def power_by_squaring(bases: Tensor, exponents: Tensor, bits: Tensor) -> Gather:
    """Raises integers to powers, using the lowest `bits` bits of each exponent.

    An overflow wraps round. A negative exponent gives 0 unless the base is 1 or -1.
    """
    loops, dtype = loops_over(bases.shape), bases.dtype
    base, exponent, one = Access.at(bases, loops), Access.at(exponents, loops), number(1, dtype)

    def step(power: Scalar, square: Scalar, bit: Scalar) -> list[Scalar]:
        factor = apply("where", cast(bit, "bool"), square, one)
        return [apply("multiply", power, factor), apply("multiply", square, square)]

    def bit_at(place: Loop) -> list[Scalar]:
        shifted = apply("right_shift", exponent, integer(place))
        return [apply("bitwise_and", shifted, number(1, "int64"))]

    squaring = Combiner.of("squaring", [dtype, dtype, "int64"], step, may_reorder=False)
    power, _ = folded(squaring, [one, base], 63, bit_at, [0, maximum(Load(bits, 0), 1)])
    is_whole = apply("less_equal", number(0, "int64"), exponent)
    survives = apply("bitwise_or", is_whole, apply("equal", apply("abs", base), one))
    return Gather(bases.shape, loops, apply("where", survives, power, number(0, dtype)))
