"""An index as the steps of a body, so that a back end can compute it for a whole vector."""

import functools
from collections.abc import Sequence

from regraft.indexing.access import Access, Coordinate, Load, Offsets
from regraft.indexing.computed import Computed
from regraft.indexing.integers.algebra import Atom, Index, Loop, atoms, linear_form, loops_in, total
from regraft.indexing.integers.algebra import factors as factors_of
from regraft.indexing.integers.nonlinear import Binary, Maximum, Minimum, Quotient, Remainder
from regraft.indexing.scalars import Scalar, apply, cast, integer, number

_STEPS: dict[type[Binary], str] = {
    Quotient: "floor_divide",
    Remainder: "remainder",
    Minimum: "minimum",
    Maximum: "maximum",
}


def can_be_unpacked(access: Access) -> bool:
    """Whether the indices that `access` loads lie in their tensors even where its guards miss."""
    loads = (atom.offset for atom in atoms(*access.indices) if isinstance(atom, Load))
    return not any(isinstance(atom, Coordinate) for atom in atoms(*loads))


def split_along(index: Index, loop: Loop) -> tuple[Index, Index]:
    """The part of `index` that is the same all along `loop`, and the rest."""
    strides = linear_form(index)[0].items()
    varying = total(part * stride for part, stride in strides if loop in loops_in(part))
    return index - varying, varying


def unpacked(index: Index, loop: Loop, dtype: str = "int64") -> Scalar:
    """`index`, cast to `dtype`. Only what changes along `loop` becomes steps."""
    shared, varying = split_along(index, loop)
    addends = [cast(integer(shared), dtype)] if shared != 0 or varying == 0 else []
    for part, stride in linear_form(varying)[0].items():
        factors = [_atom(atom, loop) for atom in factors_of(part)]
        factors += [] if stride == 1 else [integer(stride)]
        addends.append(_combined("multiply", [cast(each, dtype) for each in factors]))
    return _combined("add", addends)


def all_hold(guards: Sequence[Coordinate], loop: Loop) -> Scalar:
    conditions = [_holds(guard, loop) for guard in guards]
    return _combined("bitwise_and", conditions or [number(True, "bool")])


def made_up(access: Access, loop: Loop) -> Scalar:
    """What `access` reads of a tensor that needs no memory."""
    tensor = access.tensor
    value = unpacked(access.offset, loop) if isinstance(tensor, Offsets) else Access(tensor, 0)
    if not access.guards:
        return value
    return apply("where", all_hold(access.guards, loop), value, number(0, tensor.dtype))


def _holds(guard: Coordinate, loop: Loop) -> Scalar:
    position = _atom(guard, loop)
    is_positive = apply("less_equal", number(0, "int64"), position)
    return apply("bitwise_and", is_positive, apply("less", position, unpacked(guard.size, loop)))


def _combined(function: str, operands: list[Scalar]) -> Scalar:
    return functools.reduce(functools.partial(apply, function), operands)


def _atom(atom: Atom, loop: Loop) -> Scalar:
    if atom == loop or loop not in loops_in(atom):
        return integer(atom)
    if isinstance(atom, Load):
        return cast(Access(atom.tensor, atom.offset), "int64")
    if isinstance(atom, Computed):
        return cast(atom.body, "int64")
    if isinstance(atom, Coordinate):
        index = unpacked(atom.index, loop)
        if not atom.wraps:
            return index
        wrapped = apply("add", index, unpacked(atom.size, loop))
        return apply("where", apply("less", index, number(0, "int64")), wrapped, index)
    assert isinstance(atom, Binary)
    return apply(_STEPS[type(atom)], unpacked(atom.left, loop), unpacked(atom.right, loop))
