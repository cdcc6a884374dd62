"""Descriptions in the JSON of earlier releases, as the JSON of this one.

Formats 1 and 2 wrote a record as `{class name: {field name: value}}`, with the fields in order.
"""

from typing import Any

_LOOPS_PER_SCOPE = 100
"""Format 2 numbered the loops of a reduction from a multiple of this."""


def upgraded(item: Any) -> Any:
    if isinstance(item, list):
        return list(map(upgraded, item))
    if not isinstance(item, dict):
        return item
    [(kind, fields)] = item.items()
    if kind == "Outside":
        return {"outside": [fields]}
    if kind == "Symbol":
        return {"symbol": [fields["name"], None, fields["is_size"]]}
    if kind == "Loop":
        scope, position = divmod(fields["position"], _LOOPS_PER_SCOPE)
        return {"loop": [position, upgraded(fields["extent"]), scope]}
    if "source" in fields:
        fields = _with_body(**fields)
    return {kind.lower(): upgraded(list(fields.values()))}


def _with_body(shape: Any, loops: Any, source: Any, scale: Any = None, **rest: Any) -> Any:
    """Format 1 had a source and perhaps a scale, in place of a body."""
    body = source
    if scale is not None:
        [tensor] = scale["Access"]["tensor"].values()
        product = {"function": "multiply", "operands": [source, scale], "dtype": tensor["dtype"]}
        body = {"Apply": product}
    return {"shape": shape, "loops": loops, "body": body, **rest}
