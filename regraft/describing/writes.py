"""Chains of writes, each of which starts from the result of the one before."""

from collections.abc import Iterator

import tvm_ffi

from regraft.describing.indexed import as_value, described
from regraft.describing.views import is_reshape, trace, traced, viewed
from regraft.graph.value import Value
from regraft.indexing.access import Access, Load
from regraft.indexing.integers.algebra import Atom, Index
from regraft.indexing.operations import Scatter
from regraft.indexing.tensors.layouts import unchecked
from regraft.tvm_helpers.expressions import CONSTANT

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


def _writes_over(value: Value) -> list[Value]:
    """The writes that may come to change the memory of `value` in place."""
    while is_reshape(value):
        value = viewed(value) or value
    shapes = [value] if value.feeds_write else []  # Thousands of layers may only read it.
    for each in shapes:
        users = (user for user in each.users if user.feeds_write)
        shapes += [user for user in users if viewed(user) is each and is_reshape(user)]
    return [write for each in shapes for write in writes_into(each)]


def is_written(value: Value) -> bool:
    return bool(_writes_over(value))


def follows_write_into(value: Value, reader: Value) -> bool:
    """Whether `reader` is a write over the memory of `value`, or needs the result of one."""
    reached = dict.fromkeys(_writes_over(value))
    pending = list(reached)
    while pending:
        for user in pending.pop().readers:
            if user not in reached and user.level <= reader.level:
                reached[user] = None
                pending.append(user)
    return reader in reached


def is_used_once(value: Value) -> bool:
    return value.only_user is not None


def old_element(write: Scatter) -> Access:
    """The element of the base that each iteration overwrites."""
    assert write.base is not None and write.copies_base
    return Access(write.base, write.target.offset, write.target.guards)


def holds_old_element(access: Access, write: Scatter) -> bool:
    """Whether `access` reads, in each iteration, the element that `write` overwrites."""
    old = traced(old_element(write))
    reads = (each for each in trace(access, into_gathers=True) if each.tensor is old.tensor)
    for read in reads:
        one, other = _with_equal_constants_shared(read, old)
        if unchecked(one.offset) == unchecked(other.offset) and {*one.guards} <= {*other.guards}:
            return True
    return False


def _with_equal_constants_shared(*accesses: Access) -> list[Access]:
    first: dict[tvm_ffi.StructuralKey, Value] = {}

    def shared(atom: Atom) -> Index | None:
        if not isinstance(atom, Load):
            return None
        if (table := as_value(atom.tensor)).op != CONSTANT:  # Only saves time.
            return None
        return Load(first.setdefault(tvm_ffi.StructuralKey(table.leaf), table), atom.offset)

    return [access.substituted(shared) for access in accesses]
