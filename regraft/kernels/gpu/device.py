"""What the kernels need to know of a GPU. The defaults hold on any that TVM supports."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import ClassVar

from tvm import tirx

from regraft.indexing.operations import Operation, Reduction
from regraft.kernels.addressing import Products, plain_sum
from regraft.kernels.arithmetic import OPERATORS
from regraft.kernels.code import Expr
from regraft.kernels.elements import Element


@dataclass(frozen=True)
class Limits:
    """The sizes at which one strategy gives way to another. They affect only speed."""

    threads: int = 256
    """The threads in one block."""
    resident_threads: int = 2**18
    """How many run at once. With less work than this, each thread takes one piece."""
    bytes_per_launch: int = 2**23
    """The memory traffic that takes as long as a launch."""
    comparisons_per_launch: int = 2**23
    """Likewise for comparing two indices."""
    serial_steps: int = 32
    """The longest loop that every thread may run while the chip is far from full."""
    shared_elements: int = 2048
    """The largest result that is worth a copy in each block's shared memory."""


@dataclass(frozen=True)
class Device:
    """A GPU without vector accesses or atomics."""

    limits: Limits = Limits()

    vector_bytes: ClassVar[int] = 0
    has_atomics: ClassVar[bool] = False
    """Whether `peek`, `compare_and_swap` and `fetch_max` exist."""

    def check(self, operation: Operation) -> None:
        """Raise if the device's language cannot express `operation`."""

    def require_waiting(self) -> None:
        """Raise if the host cannot wait for the device, as it must to report a bad index."""

    def element(self, dtype: str) -> Element:
        return Element(dtype)

    def exactly(self, function: str, left: Expr, right: Expr) -> Expr:
        return OPERATORS[function](left, right)

    def wrapping_sum(self, products: Products) -> Expr:
        """A sum of products that wraps on overflow: in C and its kin, an unsigned one does."""
        unsigned = [[tirx.reinterpret("uint64", each) for each in factors] for factors in products]
        return tirx.reinterpret("int64", plain_sum(unsigned))

    def finish(self, kernel: tirx.Stmt, dtype: str) -> tirx.Stmt:
        """The body of a launch on elements of `dtype`, with the declarations that it needs."""
        return kernel

    def native_lanes(self, reduction: Reduction, dtype: str) -> int:
        """How many elements `reduce` takes at once, or zero if there is no such instruction."""
        return 0

    def reduce(
        self, reduction: Reduction, dtype: str, address: Expr, values: Sequence[Expr]
    ) -> Expr:
        """Combine each of `values` atomically into its element, the first being at `address`."""
        raise NotImplementedError

    def peek(self, address: Expr, dtype: str) -> Expr:
        """Reads an unsigned word that other threads are changing."""
        zero = tirx.const(0, dtype)
        return self.compare_and_swap(address, zero, zero)

    def is_first_in_warp(self, key: Expr) -> Expr:
        """False only if a thread of lower rank in this block has the same `key`."""
        return tirx.const(True)

    def compare_and_swap(self, address: Expr, expected: Expr, desired: Expr) -> Expr:
        """Atomic compare-and-swap on an unsigned word of 32 or 64 bits. Returns the old value."""
        raise NotImplementedError

    def fetch_max(self, address: Expr, value: Expr) -> Expr:
        """An atomic maximum on a uint32. Returns the old value."""
        raise NotImplementedError


class Rocm(Device):
    def wrapping_sum(self, products: Products) -> Expr:
        """In halves of 32 bits, since TVM tells LLVM that not even an unsigned sum wraps."""
        unsigned = [[tirx.reinterpret("uint64", each) for each in factors] for factors in products]
        terms = (reduce(partial(_by_halves, _product), factors) for factors in unsigned)
        return tirx.reinterpret("int64", reduce(partial(_by_halves, _sum), terms))


def _by_halves(operation: Callable[..., tuple[Expr, Expr]], left: Expr, right: Expr) -> Expr:
    """Applies `operation` to the halves of two words, and joins its halves, with their carry."""
    x, y = tirx.Var("x", "uint64"), tirx.Var("y", "uint64")
    high, low = operation(_high(x), _low(x), _high(y), _low(y))
    joined = (high + _high(low)) << tirx.const(32, "uint64") | _low(low)
    return tirx.Let(x, left, tirx.Let(y, right, joined))


def _sum(x_high: Expr, x_low: Expr, y_high: Expr, y_low: Expr) -> tuple[Expr, Expr]:
    return x_high + y_high, x_low + y_low


def _product(x_high: Expr, x_low: Expr, y_high: Expr, y_low: Expr) -> tuple[Expr, Expr]:
    return _low(x_high * y_low) + _low(x_low * y_high), x_low * y_low


def _high(word: Expr) -> Expr:
    return word >> tirx.const(32, "uint64")


def _low(word: Expr) -> Expr:
    return word & tirx.const(2**32 - 1, "uint64")


class WebGpu(Device):
    def require_waiting(self) -> None:
        raise ValueError(
            "a call on WebGPU cannot wait for the device, and so cannot report a bad index; "
            'pass bounds="drop" to skip such a write and read zero instead'
        )

    def check(self, operation: Operation) -> None:
        for tensor in operation.tensors:
            if tensor.dtype not in ("float32", "int32", "uint32"):
                raise ValueError(
                    f"regraft's WebGPU kernels take only 32-bit types, not {tensor.dtype}; "
                    "cast the tensor in the model"
                )
        if operation.symbols:
            raise ValueError(
                "regraft's WebGPU kernels need static shapes: WebGPU has no 64-bit integers"
            )
