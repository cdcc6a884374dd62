"""Relax's dense operators, each as a `Gather` whose body says how one element is computed."""

from regraft.describing.dense import einsum, elementwise, layers, layout, products, reductions
from regraft.describing.dense.elements import NUMBERS, Describer, Undescribed
from regraft.describing.indexed import Indexed, described
from regraft.describing.views import view_of
from regraft.graph.value import Value
from regraft.indexing.access import loops_over
from regraft.indexing.caching import cached_on_first
from regraft.indexing.nests import canonical
from regraft.indexing.operations import Gather
from regraft.tvm_helpers.expressions import TUPLE

_DESCRIBERS: dict[str, Describer] = {
    **elementwise.DESCRIBERS,
    **einsum.DESCRIBERS,
    **layers.DESCRIBERS,
    **layout.DESCRIBERS,
    **products.DESCRIBERS,
    **reductions.DESCRIBERS,
}
DENSE = tuple(_DESCRIBERS)


def computation_of(value: Value) -> Gather | None:
    """How each element of `value` is computed from its operands, if that is understood."""
    if isinstance(value, Indexed):
        return described(value, Gather)
    if not _is_plain_tensor(value):
        return None
    if (view := view_of(value)) is not None or value.op not in _DESCRIBERS:
        return view
    operands = (
        x for each in value.operands for x in (each.operands if each.op == TUPLE else [each])
    )
    return _computation_from(value, *operands)


@cached_on_first
def _computation_from(value: Value, *operands: Value) -> Gather | None:
    """The `operands` are there so that a change to them calls for a new description."""
    loops = loops_over(value.shape)
    try:
        body = _DESCRIBERS[value.op](value, loops)
    except Undescribed:
        return None
    return canonical(Gather(value.shape, loops, body)) if body.dtype == value.dtype else None


def _is_plain_tensor(value: Value) -> bool:
    shape = value.known_shape
    return shape is not None and 0 not in shape and value.dtype in NUMBERS and not value.ty.vdevice
