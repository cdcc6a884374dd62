"""Which operators exist, which attributes they have, and the defaults of those."""

import difflib
import functools
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from regraft.graph.value import MATCH_CAST, OPERANDS_READ_AS_ATTRIBUTES, Value
from regraft.tvm_helpers.expressions import CALL, TUPLE, TUPLE_ITEM

COMMUTATIVE = frozenset(
    [
        *("add", "multiply", "maximum", "minimum", "equal", "not_equal", "log_add_exp"),
        *("logical_and", "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor"),
    ]
)

# These have attributes, but TVM's registry does not say which.
_UNREGISTERED_ATTRIBUTES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(
        ("max", "mean", "median", "min", "prod", "std", "sum", "variance"), ("axis", "keepdims")
    ),
    **dict.fromkeys(("argmax", "argmin"), ("axis", "keepdims")),
    **dict.fromkeys(("dist.annotate_sharding", "dist.redistribute"), ("device_mesh", "placement")),
    "bucketize": ("out_int32", "right"),
    "ccl.allgather": ("num_workers", "in_group"),
    "matmul": ("out_dtype",),
}

SHAPE_OPERANDS = {
    **dict.fromkeys(("full", "ones", "zeros"), 0),
    **dict.fromkeys(("broadcast_to", "collapse_sum_to", "reshape"), 1),
    **dict.fromkeys(("image.resize2d", "image.resize3d"), 1),
}
"""For each operator that takes a shape, which operand that is."""

TAKE_A_TUPLE = ("call_tir", "call_tir_inplace", "call_dps_packed")
TAKE_OPERANDS = (CALL, "call_pure_packed", "call_inplace_packed")
"""These call their first operand: on the fields of the second, or on all the others."""

DESCRIBED = frozenset(["gather", "scatter"])
"""regraft's own operators. A graph has them only while the built-in rules work on it."""


@dataclass(frozen=True)
class Operator:
    name: str
    attributes: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    tensor_count: int | None = None
    """How many operands come before the `parameters`, if there are any."""
    parameters: tuple[str, ...] = ()
    """The names of the later operands, which can also be read as attributes."""
    is_commutative: bool = False
    is_open: bool = False
    """Whether no schema says which attributes it has."""

    is_onnx = False
    # A rule need not mention a promise about the operands, or a description, which its root has.
    _insignificant = frozenset(["assume_inbound", "operation"])

    @property
    def significant(self) -> tuple[str, ...]:
        """The attributes that change what a call computes."""
        return tuple(name for name in self.attributes if name not in self._insignificant)


_NOT_IN_TVM = {
    TUPLE: Operator(TUPLE),
    TUPLE_ITEM: Operator(TUPLE_ITEM, ("index",)),
    MATCH_CAST: Operator(MATCH_CAST),
    CALL: Operator(CALL),
    **{name: Operator(name, ("operation",)) for name in sorted(DESCRIBED)},
}


def operator_names() -> list[str]:
    registered = map(str, tvm.ir.Op.list_op_names())
    in_relax = [name.removeprefix("relax.") for name in registered if name.startswith("relax.")]
    return [*in_relax, *_NOT_IN_TVM]


def find_operator(name: str) -> Operator:
    """The operator of this name, with or without `relax.` in front."""
    name = name.removeprefix("relax.")
    return _NOT_IN_TVM.get(name) or _read_operator(name)


@functools.cache
def _read_operator(name: str) -> Operator:
    if f"relax.{name}" not in tvm.ir.Op.list_op_names():
        raise ValueError(unknown_name("operator", name, operator_names()))
    attributes = _UNREGISTERED_ATTRIBUTES.get(name, ())
    if key := str(tvm.ir.Op.get(f"relax.{name}").attrs_type_key):
        info = tvm_ffi.core._lookup_or_register_type_info_from_type_key(key)
        attributes = tuple(str(each.name) for each in info.fields)
    count, parameters = OPERANDS_READ_AS_ATTRIBUTES.get(name, (None, ()))
    attributes += parameters
    defaults = {key: value for key, value in _python_defaults(name).items() if key in attributes}
    return Operator(name, attributes, defaults, count, parameters, name in COMMUTATIVE)


def _python_defaults(name: str) -> dict[str, Any]:
    function = functools.reduce(
        lambda home, part: getattr(home, part, None), name.split("."), relax.op
    )
    parameters = inspect.signature(function).parameters if callable(function) else {}
    return {key: each.default for key, each in parameters.items() if each.default is not each.empty}


def attribute_names() -> set[str]:
    """The attributes of all Relax's operators."""
    return {each for operator in operator_names() for each in find_operator(operator).attributes}


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    """A message for a misspelt name, with the likely one."""
    known = list(known)
    in_namespace = [each for each in known if each.endswith(f".{name}")]
    close = in_namespace or difflib.get_close_matches(name, known, n=2)
    hint = f"; did you mean {' or '.join(map(repr, close))}?" if close else ""
    return f"no {kind} is named {name!r}{hint}"


def callee_name(callee: Value) -> str | None:
    """The name of a packed function, or of a function of the module."""
    if isinstance(callee.leaf, relax.ExternFunc):
        return str(callee.leaf.global_symbol)
    return str(callee.leaf.name_hint) if isinstance(callee.leaf, relax.GlobalVar) else None


@functools.cache
def has_attribute(name: str, attribute: str) -> bool:
    """Whether this is a Relax operator for which TVM has registered `attribute`."""
    full = f"relax.{name}"
    return full in tvm.ir.Op.list_op_names() and bool(tvm.ir.Op.get(full).get_attr(attribute))
