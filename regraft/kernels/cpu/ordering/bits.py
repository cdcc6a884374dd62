"""The bits of a uint64: as a set of up to 64 positions, and as the size of a number."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from regraft.kernels.code import Code, Expr, int64
from regraft.kernels.cpu.scratch import Variable
from regraft.kernels.elements import cast

WORD = 64


def unsigned(value: Expr | int) -> Expr:
    """`value`, which is not negative, as a uint64."""
    return int64(value).astype("uint64")


def mask_of(conditions: Expr) -> Expr:
    """Packs a vector of `WORD` booleans into one bit for each lane."""
    return tirx.call_pure_extern("uint64", "regraft_mask", cast("uint8", conditions))


def first_bits(count: Expr) -> Expr:
    """A mask of the positions below `count`, which is at least 1."""
    return tirx.bitwise_not(unsigned(0)) >> unsigned(tirx.max(WORD - count, int64(0)))


def count_bits(mask: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin("uint64", "llvm.ctpop", mask).astype("int64")


def bit_length(number: Expr) -> Expr:
    if isinstance(number, tirx.IntImm):
        return int64(int(number.value).bit_length())
    return WORD - _zeros("llvm.ctlz", number)


@contextmanager
def each_bit(code: Code, mask: Expr) -> Iterator[Expr]:
    """A loop over the positions in `mask`, in order."""
    rest = Variable(code, "rest", mask)
    with code.repeat_while(tirx.NE(rest.value, unsigned(0))):
        yield code.let("bit", _zeros("llvm.cttz", rest.value))
        rest.value &= rest.value - unsigned(1)


def _zeros(intrinsic: str, number: Expr) -> Expr:
    may_assume_non_zero = tirx.const(False)
    count = tirx.call_llvm_pure_intrin("uint64", intrinsic, number, may_assume_non_zero)
    return count.astype("int64")
