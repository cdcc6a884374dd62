"""Which aclnn operator does what, on which types and chips. The first row that fits is used."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from regraft.indexing.access import Access
from regraft.indexing.integers.algebra import product
from regraft.indexing.operations import Operation, Scatter
from regraft.indexing.tensors.layouts import used
from regraft.kernels.ascend.layouts import (
    Layout,
    Loops,
    distinct_strided,
    elements,
    points,
    rows,
    sequences,
    slices,
    slots,
    strided,
)
from regraft.kernels.settings import Settings
from regraft.kernels.targets import NPU_CHIPS

MOST_AXES = 8

_FLOATS = frozenset(["float16", "bfloat16", "float32"])
_COMMON = _FLOATS | {"float64", "bool", "int8", "uint8", "int16", "int32", "int64"}
_ANY = _COMMON | {"uint16", "uint32", "uint64"}
_GATHER_ND = _FLOATS | {"bool", "int8", "uint8", "int32", "int64"}
_SCATTER_ND = _FLOATS | {"bool"}
_UPDATE_ND = _FLOATS | {"bool", "int8", "int64"}  # CANN 9.1 has more; 8.5 does not.
_INDEX_ADD = _FLOATS | {"int16", "int32"}  # On an A2 it leaves the others to the AI CPU.
# Of the types that each takes, those in which aclnnScatterNdUpdate can stand in for it.
_CACHES = _FLOATS | {"int8"}
_KV_CACHE = _CACHES - {"float32"}

_A2_A3 = ("a2", "a3")
_RECENT = (*_A2_A3, "950")
_TRAINING = (*_RECENT, "910")


@dataclass(frozen=True)
class Operator:
    name: str
    function: str
    """The shim's function that calls it."""
    form: Callable[[Access, Loops], Layout | None]
    """Gives the layout in which the operator can do an access, if there is one."""
    dtypes: frozenset[str]
    chips: tuple[str, ...]
    suits: Callable[[Scatter, Settings], bool] = lambda scatter, settings: True


def _whole_rows(access: Access, loops: Loops) -> Layout | None:
    layout = rows(access, loops)
    return layout if product(layout.view.shape) == product(access.tensor.shape) else None


def _on_a_copy(scatter: Scatter, settings: Settings) -> bool:
    """Whether the base is copied anyway. aclnnScatterNd may overwrite its `data`."""
    return scatter.copies_base and not settings.in_place


def _in_place(scatter: Scatter, settings: Settings) -> bool:
    return settings.in_place


def _in_any_order(scatter: Scatter, settings: Settings) -> bool:
    return not settings.deterministic or "float" not in scatter.dtype


TABLE: dict[str, tuple[Operator, ...]] = {
    "read": (
        Operator("aclnnInplaceCopy", "copy", strided, _ANY, NPU_CHIPS),
        Operator("aclnnGather", "gather", elements, _ANY, _A2_A3),
        Operator("aclnnGatherNd", "gather_nd", points, _GATHER_ND, _RECENT),
        Operator("aclnnIndexSelect", "index_select", slices, _ANY, NPU_CHIPS),
    ),
    "update": (
        Operator("aclnnInplaceCopy", "copy", distinct_strided, _ANY, NPU_CHIPS),
        Operator("aclnnScatterNd", "scatter_nd", _whole_rows, _SCATTER_ND, _RECENT, _on_a_copy),
        Operator(
            "aclnnScatterPaKvCache", "write_paged_kv_cache", slots, _KV_CACHE, _A2_A3, _in_place
        ),
        Operator("aclnnScatterPaCache", "write_paged_cache", slots, _CACHES, ("950",), _in_place),
        Operator(
            "aclnnInplaceScatterUpdate", "append_to_cache", sequences, _CACHES, _RECENT, _in_place
        ),
        Operator("aclnnScatterNdUpdate", "scatter_nd_update", rows, _UPDATE_ND, _RECENT),
        Operator("aclnnIndexPutImpl", "index_put", rows, _COMMON, _TRAINING),
    ),
    "add": (
        Operator("aclnnIndexAdd", "add_rows", rows, _INDEX_ADD, _RECENT, _in_any_order),
        Operator("aclnnIndexPutImpl", "index_add", rows, _COMMON, _TRAINING),
    ),
    "mul": (Operator("aclnnInplaceScatter", "multiply_rows", rows, _COMMON, _RECENT),),
}


@dataclass(frozen=True)
class Step:
    """The operator chosen for one access, and how it sees that access."""

    operator: Operator
    access: Access
    layout: Layout


@dataclass(frozen=True)
class Plan:
    read: Step
    write: Step | None = None

    def __str__(self) -> str:
        if self.write is None:
            return self.read.operator.name
        feeder = f", fed by {self.read.operator.name}" if self.read.layout.coordinates else ""
        return self.write.operator.name + feeder


class Unsupported(Exception):
    """Why an operation has to stay on the CPU."""


def choose(operation: Operation, settings: Settings, chip: str) -> Plan:
    """The operators for `operation`. Raises `Unsupported` if the table has none."""
    if not operation.is_move:
        raise Unsupported("no aclnn operator computes the values that it moves")
    if len(operation.loops) > MOST_AXES:
        raise Unsupported(f"aclnn operators take at most {MOST_AXES} axes")
    if reason := _chip_limit(chip, operation, settings):
        raise Unsupported(reason)
    write = _write(operation, settings, chip) if isinstance(operation, Scatter) else None
    # Along the other loops, a copy broadcasts.
    loops = tuple(used(operation.loops, *operation.source.indices))
    return Plan(_first_fit(TABLE["read"], operation.source, loops, chip), write)


def can_run(chip: str, plan: Plan, operation: Operation, settings: Settings) -> bool:
    """Whether `chip` can follow a plan that may have been made for another."""
    has_operators = all(chip in step.operator.chips for step in (plan.read, plan.write) if step)
    return has_operators and not _chip_limit(chip, operation, settings)


def _chip_limit(chip: str, operation: Operation, settings: Settings) -> str | None:
    if operation.dtype == "bfloat16" and chip not in _RECENT:
        return f"the {chip} chip has no bfloat16"
    is_product = isinstance(operation, Scatter) and operation.reduction == "mul"
    if chip == "950" and is_product and settings.deterministic and "float" in operation.dtype:
        return "the 950 chip has no deterministic product"
    return None


def _write(scatter: Scatter, settings: Settings, chip: str) -> Step:
    if settings.in_place and scatter.base in scatter.read_tensors:
        raise Unsupported("an aclnn operator cannot read the tensor that it writes")
    if scatter.reduction not in TABLE:
        raise Unsupported(f"no aclnn scatter in the table reduces by {scatter.reduction}")
    operators = [each for each in TABLE[scatter.reduction] if each.suits(scatter, settings)]
    return _first_fit(operators, scatter.target, scatter.loops, chip)


def _first_fit(operators: Sequence[Operator], access: Access, loops: Loops, chip: str) -> Step:
    """The first operator that fits. A refusal names the most general one of the right form."""
    reason = ""
    for operator in operators:
        if (layout := operator.form(access, loops)) is None:
            continue
        if chip not in operator.chips:
            reason = f"the {chip} chip has no {operator.name}"
        elif access.tensor.dtype not in operator.dtypes:
            reason = f"{operator.name} does not take {access.tensor.dtype}"
        elif max(len(layout.view.shape), len(layout.shape)) > MOST_AXES:
            reason = f"{operator.name} takes at most {MOST_AXES} axes"
        else:
            return Step(operator, access, layout)
    raise Unsupported(reason)
