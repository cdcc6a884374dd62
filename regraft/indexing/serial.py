"""An abstract operation as JSON, so that a kernel can carry its own description.

Saved graphs hold this text. A record is `{tag: [its fields, in order]}`, so the tags and that order
are the format, and the names of classes and fields are not.
"""

import dataclasses
import functools
import json
from typing import Any

from regraft.indexing import migrations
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
from regraft.indexing.scalars import Apply, Combiner, Fold, Reduce

FORMAT = 3

_RECORDS: dict[str, Any] = {
    "gather": Gather,
    "scatter": Scatter,
    "sort": Sort,
    "group": Group,
    "apply": Apply,
    "reduce": Reduce,
    "fold": Fold,
    "combiner": Combiner,
    "access": Access,
    "operand": Operand,
    "result": Result,
    "number": Number,
    "offsets": Offsets,
    "outside": Outside,
    "symbol": Symbol,
    "loop": Loop,
    "load": Load,
    "computed": Computed,
    "coordinate": Coordinate,
    "polynomial": Polynomial,
    "quotient": Quotient,
    "remainder": Remainder,
    "minimum": Minimum,
    "maximum": Maximum,
}
_TAGS = {record: tag for tag, record in _RECORDS.items()}


def to_json(operation: Operation) -> str:
    """`operation`, with its symbols renamed s0, s1, ... in the order of `operation.symbols`."""
    names = {symbol: f"s{at}" for at, symbol in enumerate(operation.symbols)}

    def fields_of(item: Any) -> list[Any]:
        if isinstance(item, Outside):
            return [item.value]
        if isinstance(item, Symbol):
            return [names[item], None, item.is_size]
        return [getattr(item, field.name) for field in dataclasses.fields(item)]

    document = {"format": FORMAT, "operation": operation}
    return json.dumps(
        document, default=lambda item: {_TAGS[type(item)]: fields_of(item)}, separators=(",", ":")
    )


@functools.lru_cache(maxsize=1024)
def from_json(text: str) -> Operation:
    document = json.loads(text)
    if document["format"] not in range(1, FORMAT + 1):
        raise ValueError(
            f"a kernel's description has format {document['format']}, and this release of "
            f"regraft reads formats up to {FORMAT}; upgrade regraft"
        )
    stored = document["operation"]
    operation = _decode(stored if document["format"] == FORMAT else migrations.upgraded(stored))
    assert isinstance(operation, Operation)
    return operation


def _decode(item: Any) -> Any:
    if isinstance(item, list):
        return tuple(map(_decode, item))
    if not isinstance(item, dict):
        return item
    [(tag, fields)] = item.items()
    record = _RECORDS[tag](*_decode(fields))
    if isinstance(record, Polynomial):  # Summed again, since renaming changes the order of terms.
        return total(product(atoms) * number for atoms, number in record.terms)
    return record
