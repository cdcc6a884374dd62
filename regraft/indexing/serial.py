"""An abstract operation as JSON, so that a kernel can carry its own description.

Saved graphs hold this text. Class and field names are therefore part of the format.
"""

import dataclasses
import functools
import json
from typing import Any

from regraft.indexing.access import (
    Access,
    Coordinate,
    Load,
    Number,
    Offsets,
    Operand,
    Outside,
    Result,
)
from regraft.indexing.computed import Computed
from regraft.indexing.integers.algebra import Loop, Polynomial, Symbol, product, total
from regraft.indexing.integers.arithmetic import Maximum, Minimum, Quotient, Remainder
from regraft.indexing.operations import Gather, Operation, Scatter
from regraft.indexing.ordering import Group, Sort
from regraft.indexing.scalars import Apply, Reduce, apply

FORMAT = 2

_RECORDS = {
    record.__name__: record
    for record in (
        *(Gather, Scatter, Apply, Reduce, Access, Operand, Result, Number, Offsets),
        *(Sort, Group),
        *(Symbol, Loop, Load, Computed, Coordinate, Quotient, Remainder, Minimum, Maximum),
    )
}


def to_json(operation: Operation) -> str:
    """`operation`, with its symbols renamed s0, s1, ... in the order of `operation.symbols`."""
    names = {symbol: f"s{at}" for at, symbol in enumerate(operation.symbols)}

    def encode(item: Any) -> Any:
        if isinstance(item, Outside):
            return {"Outside": item.value}
        if isinstance(item, Symbol):
            return {"Symbol": {"name": names[item], "is_size": item.is_size}}
        return {
            type(item).__name__: {f.name: getattr(item, f.name) for f in dataclasses.fields(item)}
        }

    document = {"format": FORMAT, "operation": operation}
    return json.dumps(document, default=encode, separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def from_json(text: str) -> Operation:
    document = json.loads(text)
    if document["format"] not in (1, FORMAT):
        raise ValueError(
            f"a kernel's description has format {document['format']}, and this release of "
            f"regraft reads formats up to {FORMAT}; upgrade regraft"
        )
    operation = _decode(document["operation"])
    assert isinstance(operation, Operation)
    return operation


def _decode(item: Any) -> Any:
    if isinstance(item, list):
        return tuple(map(_decode, item))
    if not isinstance(item, dict):
        return item
    [(kind, content)] = item.items()
    if kind == Outside.__name__:
        return Outside(content)
    if kind == Polynomial.__name__:  # Summed again, since renaming changes the order of terms.
        return total(product(atoms) * number for atoms, number in _decode(content["terms"]))
    fields = {name: _decode(value) for name, value in content.items()}
    if "source" in fields:  # Format 1 had a source and perhaps a scale, in place of a body.
        source, scale = fields.pop("source"), fields.pop("scale", None)
        fields["body"] = source if scale is None else apply("multiply", source, scale)
    return _RECORDS[kind](**fields)
