"""A value in a graph: the operator that computes it, its operands, its users and its type."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from numpy.typing import NDArray
from tvm import relax, tirx

from regraft.graph.conditions import Inexpressible, Size, for_user
from regraft.graph.sizes import SizeContext, is_integer
from regraft.indexing.integers.algebra import Shape
from regraft.tvm_helpers.expressions import ALIAS, CONSTANT, TUPLE, TUPLE_ITEM

# What `Value.op` holds besides an operator's name and the kinds in `tvm_helpers.expressions`.
INPUT = "input"
MATCH_CAST = "match_cast"
FENCE = "fence"  # Its operand, as seen after a call that may have changed it.
RETURN = "return"
ABSENT = "absent"  # An optional input that a node leaves out.

serials = itertools.count()


@dataclass(frozen=True)
class History:
    """The rules that made a value, the latest first."""

    rule: str
    earlier: History | None
    length: int

    def __iter__(self) -> Iterator[str]:
        step: History | None = self
        while step:
            yield step.rule
            step = step.earlier


class Value:
    """A tensor, tuple or other value. Rules read values and build new ones; they change none.

    Public: `op`, `operands`, `users`, `attrs`, `name`, `ty`, `shape`, `rank`, `dtype`, `array`.
    """

    is_onnx = False
    binding: relax.Binding | None = None
    """The binding that it was read from."""
    slot: int | None = None
    """Its position among the bindings. Without one, it is bound just before its first use."""
    level = 0
    """A depth that is at least that of all it depends on. It bounds the search for a cycle."""
    block: int | None = None
    epoch = 0
    """How many calls with side effects come before it."""
    needs: Sequence[Value] = ()
    """Values that must be bound first although they are no operands, as those defining sizes."""
    hidden: Sequence[tirx.Expr] = ()
    """Symbolic expressions in the attributes of an operator that has no Relax form."""
    feeds_write = False
    """False if no write can be reached by going from first operands to their users."""
    is_live = False
    """Whether it is part of a graph."""
    is_kept = False
    """Whether it stays even if nothing reads it."""
    has_effects = False
    history: History | None = None

    def __init__(
        self,
        op: str,
        inputs: Sequence[Value],
        expr: relax.Expr | None,
        var: relax.Var | None,
        scope: SizeContext,
    ) -> None:
        self.op = op
        self.inputs = list(inputs)
        self.expr = expr
        self.var = var
        """None for a constant, a literal or a tuple that is written where it is used."""
        self.scope = scope
        self.mentions = [value.leaf for value in inputs]
        """The leaves by which `expr` names its inputs, to tell whether it is out of date."""
        self.readers: dict[Value, list[int]] = {}
        """The live values that read or need this one, and where among their inputs it is."""
        self.serial = next(serials)

    @property
    def leaf(self) -> relax.Expr:
        """What stands for this value among the arguments of a call."""
        return self.expr if self.var is None else self.var

    @property
    def resolved(self) -> Value:
        """The value behind any `a = b` bindings."""
        value = self
        while value.op == ALIAS:
            value = value.inputs[0]
        return value

    @property
    def operands(self) -> list[Value]:
        return [value.resolved if value.op == ALIAS else value for value in self.inputs]

    @property
    def users(self) -> list[Value]:
        """Each value that has this one as an operand, once. The function's result counts."""
        users = [reader for reader, places in self.readers.items() if places]
        return list(dict.fromkeys(self._uses())) if any(x.op == ALIAS for x in users) else users

    @property
    def only_user(self) -> Value | None:
        """The user, if there is just one. Unlike `users`, it is quick however many there are."""
        uses = self._uses()
        first = next(uses, None)
        return first if all(user is first for user in uses) else None

    def _uses(self) -> Iterator[Value]:
        pending = [self]
        while pending:
            for reader, places in pending.pop().readers.items():
                if places and reader.op == ALIAS:
                    pending.append(reader)
                elif places:
                    yield reader

    @property
    def name(self) -> str:
        if self.var is not None:
            return str(self.var.name)
        span = self.leaf.span if self.op == CONSTANT else None
        return (str(span.source_name.name) if span else "") or self.op

    @cached_property
    def ty(self) -> relax.Type:
        return self.leaf.ty

    @cached_property
    def known_shape(self) -> Shape | None:
        return self.scope.shape(self.ty) if isinstance(self.ty, relax.TensorType) else None

    @property
    def shape(self) -> Shape:
        """The length of each axis: an int, or a symbolic size."""
        if self.known_shape is None:
            raise UnknownShape(f"the shape of `{self.name}` is not known")
        shape: Shape = for_user(self.known_shape)
        return shape

    @property
    def rank(self) -> int | None:
        rank = self.ty.ndim if isinstance(self.ty, relax.TensorType) else -1
        return rank if rank >= 0 else None

    @cached_property
    def dtype(self) -> str:
        """The element type, or "" if it is not known."""
        return str(getattr(self.ty, "dtype", None) or "")

    @property
    def is_tuple(self) -> bool:
        return isinstance(self.ty, relax.TupleType)

    def is_same_constant(self, other: Value) -> bool:
        """For two constants or two literals: whether they are equal, bit for bit."""
        return bool(tvm_ffi.structural_equal(self.leaf, other.leaf))

    @property
    def unusual_attrs(self) -> Collection[str]:
        """The attributes that may not have their defaults."""
        return self.attrs.keys()

    @property
    def array(self) -> NDArray[Any] | None:
        """A constant's elements, read-only."""
        if self.op != CONSTANT:
            return None
        tensor = self.leaf.value
        try:
            array = np.from_dlpack(tensor).view()  # Weights are too large to copy for a look.
        except (BufferError, RuntimeError):
            array = np.asarray(tensor.numpy())
        array.flags.writeable = False
        return array

    @cached_property
    def attrs(self) -> Mapping[str, Any]:
        """The attributes as they are written, in plain Python types."""
        if self.op == TUPLE_ITEM:
            return {"index": int(self.expr.index)}  # type: ignore[union-attr]
        attrs = getattr(self.expr, "attrs", None) if isinstance(self.expr, relax.Call) else None
        fields = type(attrs).__tvm_ffi_type_info__.fields if attrs is not None else ()
        written = {
            str(field.name): plain(getattr(attrs, field.name), self.scope) for field in fields
        }
        count, names = OPERANDS_READ_AS_ATTRIBUTES.get(self.op, (0, ()))
        extra = [_literal(operand) for operand in self.operands[count:]] if names else []
        return written | dict(itertools.zip_longest(names, extra))

    def __repr__(self) -> str:
        return f"{self.op} `{self.name}`" if self.var is not None else self.op


def is_bound(value: Value) -> bool:
    """Whether `value` has a binding of its own."""
    return value.var is not None and value.op not in (FENCE, INPUT)


def is_computed(value: Value) -> bool:
    """Whether `value` is the result of a binding, other than `a = b`."""
    return is_bound(value) and value.op != ALIAS


class UnknownShape(Inexpressible):
    """A rule asked for a shape that the graph does not state."""


matched_root: ContextVar[Value | None] = ContextVar("matched_root", default=None)
"""The root of the match whose rule is running. It says in which graph new values are built."""


def in_dtype(item: Any, dtype: str) -> NDArray[Any]:
    """A number or an array as `dtype`. A float may be rounded, and all else has to fit."""
    if (given := np.asarray(item)).dtype == dtype or dtype == "object":
        return given.astype(dtype)
    with np.errstate(all="ignore"):
        converted = given.astype(dtype)
    is_rounded = "float" in dtype and (np.isfinite(converted) == np.isfinite(given)).all()
    if not is_rounded and not np.array_equal(converted, item):
        raise ValueError(f"{item} does not fit {dtype}, the dtype of the other operand")
    return converted


OPERANDS_READ_AS_ATTRIBUTES: dict[str, tuple[int, tuple[str, ...]]] = {
    "strided_slice": (1, ("axes", "begin", "end", "strides")),
    "slice_scatter": (2, ("start", "end", "step")),
    "tril": (1, ("k",)),
    "triu": (1, ("k",)),
    "unique": (1, ("sorted", "return_index", "return_inverse", "return_counts", "axis")),
}
"""For each operator: how many operands are tensors, and the names of those that follow."""


def _literal(value: Value) -> Any:
    if value.op == TUPLE:
        return tuple(map(_literal, value.operands))
    return plain(value.leaf, value.scope)


def plain(item: Any, scope: SizeContext) -> Any:
    """A TVM, NumPy or Python attribute as ints, floats, strings and tuples."""
    if item is None or type(item) in (int, bool, float):
        return item
    if isinstance(item, Size):
        return item.index
    if isinstance(item, tirx.IntImm | tirx.FloatImm):
        return item.value
    if isinstance(item, type) and issubclass(item, np.generic):
        return np.dtype(item).name
    if isinstance(item, str | tvm.DataType | np.dtype):
        return str(item)
    if isinstance(item, set | frozenset):
        return plain(sorted(item), scope)
    if isinstance(item, tvm.ir.PrimType):
        return str(item.dtype)
    if isinstance(item, np.ndarray | np.generic):
        return plain(item.tolist(), scope)
    if isinstance(item, list | tuple | range | tvm.ir.Array | relax.ShapeExpr):
        return tuple(plain(part, scope) for part in item)
    return scope.index(item) if is_integer(item) else item
