"""Chains of writes, each of which starts from the result of the one before."""

from collections.abc import Iterator

from regraft.graph.value import Value
from regraft.indexing.access import Access
from regraft.indexing.operations import Scatter
from regraft.patterns.indexed import as_value, described
from regraft.patterns.views import is_reshape, viewed

Write = tuple[Value, Scatter]


def writes_behind(value: Value) -> Iterator[Write]:
    """`value`, if it is a write, then the write that made its base, and so on."""
    while write := described(value, Scatter):
        yield value, write
        if not write.copies_base:
            return
        value = as_value(write.base)


def writes_into(value: Value) -> list[Value]:
    """The writes that start from `value`."""
    writes = ((user, described(user, Scatter)) for user in value.users)
    return [user for user, write in writes if write and write.copies_base and write.base is value]


def is_written(value: Value) -> bool:
    """Whether a write may come to change the memory of `value` in place."""
    while is_reshape(value):
        value = viewed(value) or value
    shapes = [value]
    for each in shapes:
        shapes += [user for user in each.users if viewed(user) is each and is_reshape(user)]
    return any(map(writes_into, shapes))


def is_used_once(value: Value) -> bool:
    return len(value.users) == 1


def old_element(write: Scatter) -> Access:
    """The element of the base that each iteration overwrites."""
    assert write.base is not None and write.copies_base
    return Access(write.base, write.target.offset, write.target.guards)
