"""How an access moves from one lane of a vector to the next."""

from regraft.indexing.access import Access, Coordinate, Number, Offsets
from regraft.indexing.caching import shared
from regraft.indexing.integers.algebra import Atom, Index, Loop, linear_form, loops_in, substitute


@shared
def lane_stride(index: Index, loop: Loop, lanes: int) -> Index | None:
    """The step of `index` between neighbouring lanes along `loop`, or None if it varies.

    Vectors start at multiples of `lanes`, so `i % 64` steps by one and `i // 64` not at all.
    """
    stride = _stride(index, loop)
    if stride is not None:
        return stride
    vector, lane = Loop.named("vector", loop.extent), Loop.named("lane", lanes)

    def in_lanes(atom: Atom) -> Index | None:
        if isinstance(atom, Coordinate) and not atom.wraps:
            return substitute(atom.index, in_lanes)
        return lanes * vector + lane if atom == loop else None

    return _stride(substitute(index, in_lanes), lane)


def _stride(index: Index, loop: Loop) -> Index | None:
    strides = linear_form(index)[0]
    is_linear = all(part == loop or loop not in loops_in(part) for part in strides)
    return strides.get(loop, 0) if is_linear else None


def is_regular(access: Access, loop: Loop, lanes: int) -> bool:
    """Whether one instruction, perhaps with a mask, reads `access` for a vector along `loop`."""
    if loop not in access.free_loops:
        return True

    def stride_in(index: Index) -> Index | None:
        return lane_stride(index, loop, lanes)

    for guard in access.guards:
        if stride_in(guard.index) not in ((0,) if guard.wraps else (0, 1)):
            return False
    stride = stride_in(access.offset)
    if isinstance(access.tensor, Number | Offsets):
        return stride is not None
    return stride == 1 or (stride == 0 and all(stride_in(g.index) == 0 for g in access.guards))
