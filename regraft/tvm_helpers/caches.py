"""How a module says which inputs grow in place, and which functions do that."""

import json
from dataclasses import asdict, dataclass

from tvm import relax

APPEND = "regraft_append"
"""A function like `main` that takes and returns whole buffers in place of the caches.

Its last argument holds the sizes: the shape of each input as `main` would get it, and then where
each cache starts in its buffer. It also returns the new start and length of each cache.
"""

ROOM = "regraft_room"
"""A function from those sizes to the room that each buffer needs after its cache."""

_CACHES = "regraft.caches"


@dataclass(frozen=True)
class Cache:
    """An input that grows along `axis` to become an output. Both are given by their positions."""

    input: int
    output: int
    axis: int


def caches_of(function: relax.Function) -> tuple[Cache, ...]:
    text = (function.attrs or {}).get(_CACHES, "[]")
    return tuple(Cache(**fields) for fields in json.loads(str(text)))


def with_caches(function: relax.Function, caches: list[Cache]) -> relax.Function:
    return function.with_attr(_CACHES, json.dumps(list(map(asdict, caches))))
