"""An abstract operation as JSON, so that a kernel can carry its own description.

Saved graphs hold this text. A record is `{tag: [its fields, in order]}`, so the tags and that order
are the format, and the names of classes and fields are not.
"""

import dataclasses
import functools
import json
from collections.abc import Mapping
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
from regraft.indexing.caching import cached_on_first
from regraft.indexing.computed import Computed
from regraft.indexing.integers.algebra import Index, Loop, Polynomial, Symbol, product, total
from regraft.indexing.integers.nonlinear import Binary, Maximum, Minimum, Quotient, Remainder
from regraft.indexing.operations import Gather, Gathers, Operation, Scatter
from regraft.indexing.ordering import Group, Sort
from regraft.indexing.scalars import Apply, Combiner, Fold, Reduce
from regraft.indexing.storage import migrations

FORMAT = 3

_RECORDS: dict[str, Any] = {
    "gather": Gather,
    "gathers": Gathers,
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


@cached_on_first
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
    return with_sizes(text, {})


def with_sizes(text: str, sizes: Mapping[str, Index]) -> Operation:
    """The operation in `text`, with `sizes` in place of the symbols of those names."""
    document = json.loads(text)
    if document["format"] not in range(1, FORMAT + 1):
        raise ValueError(
            f"a kernel's description has format {document['format']}, and this release of "
            f"regraft reads formats up to {FORMAT}; upgrade regraft"
        )
    stored = document["operation"]
    operation = _decode(
        stored if document["format"] == FORMAT else migrations.upgraded(stored), sizes
    )
    assert isinstance(operation, Operation)
    return operation


def _decode(item: Any, sizes: Mapping[str, Index]) -> Any:
    if isinstance(item, list):
        return tuple(_decode(each, sizes) for each in item)
    if not isinstance(item, dict):
        return item
    [(tag, fields)] = item.items()
    record = _RECORDS[tag](*_decode(fields, sizes))
    if isinstance(record, Polynomial):  # Summed again, since renaming changes the order of terms.
        return total(product(atoms) * number for atoms, number in record.terms)
    if isinstance(record, Symbol):
        return sizes.get(record.name, record)
    return record.rebuilt(*record.parts) if sizes and isinstance(record, Binary) else record
