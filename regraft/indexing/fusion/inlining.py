"""Computing a tensor's elements where they are read."""

from dataclasses import replace

from regraft.indexing.access import Access, Number, Tensor, coordinates_among, extents, unflatten
from regraft.indexing.caching import cached_on_first
from regraft.indexing.nests import AnyOperation, canonical
from regraft.indexing.operations import Gather
from regraft.indexing.scalars import Scalar, apply, is_inside, map_accesses, map_folds, number


@cached_on_first
def inlined(user: AnyOperation, tensor: Tensor, producer: Gather) -> AnyOperation:
    """`user`, with the body of `producer` in place of each read of its result, `tensor`."""

    def computed(access: Access) -> Scalar:
        return _element(producer, access) if access.tensor == tensor else access

    # The producer's folds come to lie inside the user's, and must not share their loops.
    body = user.body
    if producer.body.height:
        unused = body.height + producer.body.height
        body = map_folds(body, lambda each: each.in_scope(each.scope + unused))
    return canonical(replace(user, body=map_accesses(body, computed)))


def _element(producer: Gather, access: Access) -> Scalar:
    """What `access` reads of the result of `producer`: zero, if one of its guards misses."""
    positions = unflatten(access.offset, extents(producer.loops))
    counters = dict(zip(producer.loops, positions, strict=True))

    def moved(read: Access) -> Access:
        read = read.at_iteration(counters)
        if isinstance(read.tensor, Number) or not access.guards:
            return read
        return replace(read, guards=coordinates_among([*access.guards, *read.guards]))

    value = map_accesses(producer.body, moved)
    if not access.guards or producer.is_move:
        return value
    return apply("where", is_inside(access.guards), value, number(0, value.dtype))
