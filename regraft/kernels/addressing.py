"""The one address computation: a description's indices, guards and reads as TIR expressions."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeVar

from tvm import s_tir, tirx

from regraft.indexing.access import Access, Coordinate, Load, Outside, Result, Tensor
from regraft.indexing.computed import Computed
from regraft.indexing.integers.algebra import Atom, Index, Term, loops_in, product, terms
from regraft.indexing.integers.nonlinear import Binary, Maximum, Minimum, Quotient, Remainder
from regraft.indexing.integers.overflow import may_overflow
from regraft.indexing.operations import Gathers, Operation, stores_of
from regraft.indexing.scalars import Scalar
from regraft.kernels.code import Buffer, Expr, constant
from regraft.kernels.elements import Element
from regraft.kernels.settings import Settings

AnyAtom = TypeVar("AnyAtom", bound=Atom)
Products = Sequence[Sequence[Expr]]

_OPAQUE_TO_FUSION = 8
_DEFAULT_ALIGNMENT = -1

# A symbolic divisor is zero only when the nest is empty, but may be computed outside it.
_BINARY: dict[type[Binary], Callable[[Expr, Expr], Expr]] = {
    Quotient: lambda left, right: tirx.floordiv(left, tirx.max(right, 1)),
    Remainder: lambda left, right: tirx.floormod(left, tirx.max(right, 1)),
    Minimum: tirx.min,
    Maximum: tirx.max,
}


def plain_sum(products: Products) -> Expr:
    return reduce(operator.add, (reduce(operator.mul, factors) for factors in products))


def opaque(index: Expr) -> Expr:
    """`index`, in a form that TVM cannot look into and that the target's compiler folds away.

    TVM gets the division of an index that counts down wrong: `(11 - i) // 3` becomes `i // -3 + 3`.
    """
    return tirx.bitwise_or(index, tirx.IntImm(index.ty, 0))


def all_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(tirx.all, conditions, tirx.const(True))


def any_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(tirx.any, conditions, tirx.const(False))


@dataclass(frozen=True)
class Scope:
    """What is known at one point of a kernel: a flat buffer for each tensor, and some atoms.

    Symbols are known from the start, and a back end adds loop counters with `given`. It may add
    any other atom too, such as a `Load` that it has read once for a whole row.
    """

    buffers: Mapping[Tensor, Buffer]
    known: Mapping[Atom, Expr]
    wrapping_sum: Callable[[Products], Expr] = plain_sum
    """For an index that may overflow. Compilers assume that a plain sum never does."""
    evaluate: "Callable[[Scope, Scalar], Expr] | None" = None
    """Emits the steps of a `Computed` index."""

    def given(self, values: Mapping[AnyAtom, Expr] | Iterable[tuple[Atom, Expr]]) -> "Scope":
        known = dict(self.known)
        known.update(values.items() if isinstance(values, Mapping) else values)
        return replace(self, known=known)

    def with_buffer(self, tensor: Tensor, buffer: Buffer) -> "Scope":
        """This scope with one more tensor, which the kernel has made for itself."""
        return replace(self, buffers={**self.buffers, tensor: buffer})

    def width(self, index: Index) -> str:
        """The type that `index` is computed in. A back end may narrow it where that is exact."""
        return "int64"

    def value(self, index: Index) -> Expr:
        """`index`, as an integer of its `width`."""
        dtype = self.width(index)
        products = [self._factors(term, dtype) for term in terms(index)]
        wraps = dtype == "int64" and may_overflow(index)
        return (self.wrapping_sum if wraps else plain_sum)(products or [[constant(0, dtype)]])

    def position(self, guard: Coordinate) -> Expr:
        """Where `guard` points, at a width that holds even if it misses its axis."""
        return self._atom(guard)

    def is_inside(self, guard: Coordinate) -> Expr:
        position = self.position(guard)
        return tirx.all(position >= 0, position < self.value(guard.size))

    def is_valid(self, access: Access) -> Expr:
        return all_of(map(self.is_inside, access.guards))

    def is_fault(self, guard: Coordinate) -> Expr:
        """Whether `guard` misses its axis in a way that `bounds="error"` reports."""
        if guard.outside is Outside.SKIP:
            return tirx.const(False)
        if guard.outside is Outside.PADDING:
            return self.value(guard.index) >= self.value(guard.size)
        return tirx.Not(self.is_inside(guard))

    def load(self, access: Access) -> Expr:
        """The element of `access`, whose guards must hold, as `Element.storage`."""
        return tirx.BufferLoad(self.buffers[access.tensor], [self.value(access.offset)])

    def read(self, access: Access) -> Expr:
        """The element of `access`, or zero if a guard misses."""
        if not access.guards:
            return self.load(access)
        zero = Element(access.tensor.dtype).zero()
        return tirx.if_then_else(self.is_valid(access), self.load(access), zero)

    def _factors(self, term: Term, dtype: str) -> list[Expr]:
        monomial, number = term
        if may_overflow(number):
            raise ValueError(f"a tensor is too large: a size or stride of {number} exceeds int64")
        factors = [self._atom(atom).astype(dtype) for atom in monomial]
        return factors if factors and number == 1 else [*factors, constant(number, dtype)]

    def _atom(self, atom: Atom) -> Expr:
        if atom in self.known:
            return self.known[atom]
        if isinstance(atom, Load):
            element = tirx.BufferLoad(self.buffers[atom.tensor], [self.value(atom.offset)])
            return _signed_if_uint64(element)
        if isinstance(atom, Computed):
            assert self.evaluate is not None
            return self.evaluate(self, atom.body)
        if isinstance(atom, Coordinate):
            index = self.value(atom.index)
            if not atom.wraps:
                return index
            wrapped = index + self.value(atom.size)
            return tirx.Select(index < 0, wrapped, index.astype(wrapped.ty))
        assert isinstance(atom, Binary), f"{atom} has no value here"
        left, right = self.value(atom.left), self.value(atom.right)
        return _BINARY[type(atom)](opaque(left) if _divides_backwards(atom) else left, right)


def _divides_backwards(atom: Binary) -> bool:
    counts_down = any(number < 0 and loops_in(*monomial) for monomial, number in terms(atom.left))
    return counts_down and isinstance(atom, Quotient | Remainder)


def _signed_if_uint64(element: Expr) -> Expr:
    # TVM takes the cast of a uint64 for non-negative, and would drop that half of a guard.
    if str(element.ty.dtype) == "uint64":
        return tirx.reinterpret("int64", element)
    return element


class Signature:
    """A kernel's parameters, and the flat view of each tensor that its body works on.

    `scope.buffers` also holds the result, under `Result(shape, dtype)`, which is the tensor of a
    scatter's target. In place, that is the base's buffer. With `any_alignment`, the compiler may
    not take a tensor's address for a multiple of 64 bytes.
    """

    def __init__(
        self, operation: Operation, settings: Settings, any_alignment: bool = False
    ) -> None:
        symbols: dict[Atom, Expr] = {at: tirx.Var(at.name, "int64") for at in operation.symbols}
        sizes = Scope({}, symbols)
        result = Result(operation.shape, operation.dtype)
        results = (
            [target.tensor for target, _ in stores_of(operation)]
            if isinstance(operation, Gathers)
            else [result]
        )
        outputs = [] if settings.in_place else results
        tensors: list[Tensor] = [*operation.tensors, *outputs]
        self._declared = {each: _declared_buffer(each, sizes, any_alignment) for each in tensors}
        buffers = {tensor: _flat_buffer(tensor, sizes) for tensor in tensors}
        self.result: Buffer = buffers[tensors[0] if settings.in_place else result]
        self.scope = Scope({**buffers, result: self.result}, symbols)
        self.parameters = [
            *(self._declared[tensor] for tensor in operation.tensors),
            *symbols.values(),
            *(self._declared[tensor] for tensor in outputs),
        ]

    def function(self, body: tirx.Stmt) -> tirx.PrimFunc:
        """A private function that TVM will neither schedule, fuse, nor take for a reshape."""
        return self.unscheduled(self.with_views(body)).with_attr("tirx.is_scheduled", True)

    def with_views(self, body: tirx.Stmt) -> tirx.Stmt:
        """`body`, after the declarations of the flat buffers."""
        views = [
            tirx.DeclBuffer(self.scope.buffers[tensor], data=tirx.buffer_data(declared))
            for tensor, declared in self._declared.items()
        ]
        return tirx.SeqStmt([*views, body])

    def unscheduled(self, body: tirx.Stmt) -> tirx.PrimFunc:
        root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))
        attributes = {"s_tir": True, "tirx.noalias": True, "op_pattern": _OPAQUE_TO_FUSION}
        return tirx.PrimFunc(self.parameters, root).with_attr(attributes)


def _declared_buffer(tensor: Tensor, sizes: Scope, any_alignment: bool) -> Buffer:
    shape = [sizes.value(size) for size in tensor.shape]
    alignment = Element(tensor.dtype).size if any_alignment else _DEFAULT_ALIGNMENT
    return tirx.decl_buffer(shape, tensor.dtype, tensor.name, data_alignment=alignment, layout=None)


def _flat_buffer(tensor: Tensor, sizes: Scope) -> Buffer:
    count = sizes.value(product(tensor.shape))
    storage = Element(tensor.dtype).storage
    return tirx.decl_buffer([count], storage, f"{tensor.name}_flat", layout=None)
