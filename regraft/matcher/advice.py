"""Error messages for a pattern that is used like one of `tvm.relax.dpl`, or misspelt."""

from typing import TYPE_CHECKING, NoReturn

from regraft.graph.operators import unknown_name

_FIND = "to match a pattern, call regraft.find(pattern, module or function)"
_USED_BY = "make this pattern an operand of its user; for several users, write together(a, b)"
_ONLY_USED_BY = "make pattern.used_once() an operand of its user"

_INSTEAD_OF = {
    "match": _FIND,
    "extract_matched_expr": _FIND,
    "used_by": _USED_BY,
    "fork_to": _USED_BY,
    "only_used_by": _ONLY_USED_BY,
    "same_shape_as": "give both patterns .has_shape(rest('shape'))",
    "dup": "to match another value, build the pattern again",
}


class Advising:
    def __rshift__(self, other: object) -> NoReturn:
        raise TypeError(_ONLY_USED_BY)

    def __xor__(self, other: object) -> NoReturn:
        raise TypeError(_USED_BY)

    if not TYPE_CHECKING:  # Or a type checker would accept any name.

        def __getattr__(self, name: str) -> NoReturn:
            public = [each for each in dir(type(self)) if not each.startswith("_")]
            raise AttributeError(_INSTEAD_OF.get(name) or unknown_name("method", name, public))
