"""Refuses, by name, the parts of an operator that its converter does not read."""

from collections.abc import Collection
from typing import Any

from regraft.frontends.errors import ModelError
from regraft.frontends.onnx.values import Node


def require_attributes(node: Node, known: Collection[str], **defaults: Any) -> None:
    """Each attribute has to be `known`, or to have its value in `defaults`."""
    for name, value in node.attrs.items():
        if name not in known and (name not in defaults or value != defaults[name]):
            raise ModelError(f"the attribute {name} = {value!r} is not supported")


def refuse_inputs(node: Node, **positions: int) -> None:
    for name, position in positions.items():
        if node.has(position):
            raise ModelError(f"the input {name} is not supported")
