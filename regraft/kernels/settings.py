"""What a kernel is asked to be, beyond its description, and what a back end hands back."""

from dataclasses import dataclass

from tvm import tirx

from regraft.indexing.reference import Bounds


@dataclass(frozen=True)
class Settings:
    bounds: Bounds = "error"
    deterministic: bool = False
    in_place: bool = False
    """The base is the result, so the kernel has no parameter for one. No other operand shares
    memory with the base."""


@dataclass(frozen=True)
class Kernel:
    """A scheduled function, and a few words on how it works, for `explain`.

    Its parameters are the operation's `tensors`, then its `symbols` as int64 scalars, then the
    result unless it is written in place.
    """

    function: tirx.PrimFunc
    strategy: str
