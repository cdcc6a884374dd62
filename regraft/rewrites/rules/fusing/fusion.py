"""Computing a tensor inside the kernels that read it, where the cost model says that this pays."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from regraft.describing.dense import DENSE, computation_of
from regraft.describing.dense.elements import NUMBERS
from regraft.describing.dense.products import PRODUCTS
from regraft.describing.indexed import (
    GATHER,
    Indexed,
    as_value,
    described,
    gather,
    is_indexed,
)
from regraft.describing.indices import MOST_ATOMS
from regraft.describing.views import VIEW, is_view
from regraft.describing.writes import follows_write_into
from regraft.graph.value import Value
from regraft.indexing.access import Operand, Tensor, extents, operands_for
from regraft.indexing.analysis.composition import is_in_order, nests_coordinates
from regraft.indexing.analysis.folds import scan_in
from regraft.indexing.caching import cached_on_first, shared
from regraft.indexing.fusion.cost import bytes_of, cost
from regraft.indexing.fusion.indices import can_be_an_index, with_index_inlined
from regraft.indexing.fusion.inlining import inlined
from regraft.indexing.fusion.processor import Processor, processor
from regraft.indexing.fusion.products import products_in
from regraft.indexing.fusion.repeatable import repeatable
from regraft.indexing.integers.algebra import atom_count, product
from regraft.indexing.nests import estimate
from regraft.indexing.operations import Gather, Operation
from regraft.indexing.ordering import Group, Sort
from regraft.indexing.reference import ELEMENTARY
from regraft.indexing.scalars import folds_in, nodes
from regraft.matcher import Declined, is_op, require, rule
from regraft.rewrites.rules.common import all_at_once
from regraft.tvm_helpers.expressions import CONSTANT, TUPLE

# Beyond this many steps, a kernel takes long to compile and runs out of registers.
_LARGEST_BODY = 256
# A longer reduction has to be shared among the threads of a GPU.
_LONGEST_SERIAL = 2048

Changes = dict[Value, Value]

COMPUTED = is_op(*DENSE, GATHER).ignoring() | VIEW
"""An operator whose elements a body may be able to compute."""


@dataclass(frozen=True)
class _Fusion:
    """What a user of a tensor becomes once it computes the elements itself.

    That is worked out on `Operand`s, and so only once for all the layers of a model.
    """

    abstract: Operation
    tensors: dict[Tensor, Tensor]
    """What each `Operand` stands for."""
    extra_cost: float

    @property
    def after(self) -> Operation:
        return self.abstract.on([self.tensors[each] for each in self.abstract.tensors])


def _is_weight(tensor: Tensor) -> bool:
    return as_value(tensor).op == CONSTANT


@cached_on_first
def _cost_of(operation: Operation) -> float:
    pairs = operands_for(operation.tensors).items()
    weights = frozenset(x for real, x in pairs if _is_weight(real))
    return _cost(operation.abstract, weights, processor())


@shared
def _cost(operation: Operation, weights: frozenset[Tensor], _: Processor) -> float:
    is_reshape = isinstance(operation, Gather) and operation.is_view and is_in_order(operation)
    return 0 if is_reshape else cost(operation, weights)


def _readers(value: Value) -> list[Value]:
    """The users of `value`, seen through the tuple of a concat."""
    return [x for user in value.users for x in (user.users if user.op == TUPLE else [user])]


def _fusion(root: Value, producer: Gather, user: Value) -> _Fusion:
    before = user.operation if isinstance(user, Indexed) else computation_of(user)
    if before is None:
        raise Declined(f"{user} has no description")
    fusion = _worked_out(before, user.name, root, producer)
    if is_view(user) and producer.tensors and not producer.is_view:
        after = fusion.abstract
        require(after.body.free_loops.issuperset(after.loops), f"`{user.name}` repeats it")
    for tensor in map(as_value, producer.tensors):
        if follows_write_into(tensor, user):
            reason = "is written first, and reading it later would force a copy"
            raise Declined(f"`{tensor.name}` {reason}")
    return fusion


@cached_on_first
def _worked_out(before: Operation, name: str, root: Value, producer: Gather) -> _Fusion:
    """What the rest of the graph has no say in. All users are asked again when one changes.

    It keeps only the user's `name`, since a cycle would leave the whole graph to the collector.
    """
    is_index = root in before.index_tensors
    require(not is_index or can_be_an_index(producer), f"`{name}` takes indices from it")
    require(root is not getattr(before, "base", None), f"`{name}` writes into it")
    require(before.dtype in NUMBERS or producer.is_move, f"no kernel computes in {before.dtype}")
    # A guard that misses gives a zero in the producer, but no key at all in a grouping.
    require(not (producer.guards and isinstance(before, Group)), f"`{name}` groups by it")
    operands = operands_for([*before.tensors, root, *producer.tensors])
    places = tuple(operands[tensor] for tensor in producer.tensors)
    after = _joined(before.abstract, operands[root], producer.abstract, places)
    require(operands[root] not in after.tensors, f"`{name}` takes an index from it by another")
    require(after.body.size <= _LARGEST_BODY, "the kernel would be too large")
    longest = max(map(atom_count, after.indices))
    require(longest <= 2 * MOST_ATOMS, "an address would be too long")  # Only saves time.
    require(not nests_coordinates(after), "one checked index would pick another")
    weights = frozenset(operand for x, operand in operands.items() if _is_weight(x))
    extra_cost = _cost(after, weights, processor()) - _cost_of(before)
    return _Fusion(after, {operand: x for x, operand in operands.items()}, extra_cost)


@shared
def _joined(
    user: Operation, root: Tensor, producer: Gather, places: tuple[Tensor, ...]
) -> Operation:
    """`user` computing `root` itself. `places` are the producer's tensors, as the user has them."""
    # Renaming tensors can reorder the terms of an index, and with them `producer.tensors`.
    operands = (each for each in producer.tensors if isinstance(each, Operand))
    producer = producer.with_tensors({each: places[each.position] for each in operands})
    if root in user.index_tensors:
        user = with_index_inlined(user, root, producer)
    return inlined(user, root, producer)


def _fused(root: Value, is_candidate: Callable[[Value], bool]) -> Changes | None:
    """All users take in `root` if that beats storing it. Otherwise those do that lose nothing."""
    readers = list(dict.fromkeys(_readers(root)))
    candidates = list(filter(is_candidate, readers))
    if not candidates or (producer := computation_of(root)) is None:  # Only saves time.
        return None
    if (len(readers) > 1 or root.is_kept) and any(map(_sorts, readers)):
        if (exact := repeatable(producer)) is None:
            raise Declined("it is sorted, and a second sum might round in another way")
        if exact != producer:
            return {root: Indexed(exact)}
    fusions, reason = {}, "recomputing it would cost more than storing it"
    for user in candidates:
        try:
            fusions[user] = _fusion(root, producer, user)
        except Declined as obstacle:
            reason = str(obstacle)
    # Or each step of a recurrence on small tensors would come to repeat all the steps before it.
    is_bulky = (producer.body.size - 1) * (len(readers) - 1) > _LARGEST_BODY
    is_dearer = sum(each.extra_cost for each in fusions.values()) > _cost_of(producer)
    is_dearer = is_dearer and not _keeps_weights_narrow(producer, fusions.values())
    if len(fusions) < len(readers) or root.is_kept or is_bulky or is_dearer:
        fusions = {user: each for user, each in fusions.items() if each.extra_cost <= 0}
    require(fusions, reason)
    return all_at_once({user: each.after for user, each in fusions.items()})


def _keeps_weights_narrow(producer: Gather, fusions: Iterable[_Fusion]) -> bool:
    """Whether `producer` widens the weights of products. Stored, it would become a larger constant.

    The cost model cannot see that: it counts cycles, and takes a symbolic number of rows for many.
    """
    if not producer.tensors or not all(map(_is_weight, producer.tensors)):
        return False
    is_cheap = not any(getattr(x, "function", "") in ELEMENTARY for x in nodes(producer.body))
    grows = bytes_of(producer) > sum(map(bytes_of, producer.tensors))
    are_products = all(any(products_in(each.abstract)) for each in fusions)
    return is_cheap and grows and are_products


def _sorts(user: Value) -> bool:
    return bool(described(user, Sort)) or (is_view(user) and any(map(_sorts, user.users)))


def _computes(user: Value) -> bool:
    return user.op in DENSE or isinstance(user, Indexed) or is_view(user)


def _is_light(value: Value) -> bool:
    """Whether any target can compute `value` with one thread for each element."""
    if value.op in PRODUCTS or not _computes(value):
        return False
    if isinstance(value, Indexed) or (computation := computation_of(value)) is None:
        return True
    if scan_in(computation):
        return False
    lengths = (product(extents(each.loops)) for each in folds_in(computation.body))
    return max(map(estimate, lengths), default=0) <= _LONGEST_SERIAL


def _takes_in(user: Value, root: Value) -> bool:
    if not is_indexed(user):
        return False
    assert isinstance(user, Indexed)
    return root in user.operation.read_tensors


@rule(gather("read").where(is_indexed, "being indexed"))
def fuse_into_users(root: Value) -> Changes | None:
    """f(x[i]), sum(x[i], axis), x[i][j] -> one kernel, which never builds the gathered rows"""
    return _fused(root, _is_light)


@rule(COMPUTED.where(lambda value: not is_indexed(value), "being dense"))
def fuse_operand(root: Value) -> Changes | None:
    """f(x)[i], x[f(i)], y[i] += f(v) -> one kernel, which computes f where it needs an element"""
    if not any(_takes_in(user, root) for user in root.users):  # Only saves time.
        return None
    return _fused(root, lambda user: _takes_in(user, root)) if _is_light(root) else None


@rule(VIEW)
def fuse_view(root: Value) -> Changes | None:
    """f(view(x)) -> f, reading x through the view"""
    return _fused(root, _computes)


@rule(COMPUTED)
def fuse_dense(root: Value) -> Changes | None:
    """g(f(x)) -> one kernel, for elementwise operators, reductions, products and convolutions

    The rules above have had their say on what lies next to a gather or a scatter.
    """
    readers = _readers(root)
    is_settled = all(map(_is_light if is_indexed(root) else is_indexed, readers))
    if is_settled and _is_light(root):  # Only saves time.
        return None
    return _fused(root, _computes)
