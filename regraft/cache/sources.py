"""A digest of all that a model's import depends on, and the model's weights."""

import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tvm
from tvm_ffi.serialization import to_json_graph_str

from regraft.cache.digests import digest_of, digest_of_elements
from regraft.cache.weights import Weights, stripped
from regraft.indexing.reference import Array

Part = str | bytes | Callable[[], Array]
"""A piece of a description, or a function that reads a weight."""

_TYPED_DATA = {"float_data": "float32", "int64_data": "int64"}


@dataclass(frozen=True)
class Source:
    digest: str
    weights: Weights


def of_module(mod: tvm.IRModule) -> Source | None:
    if "external_mods" in (mod.attrs or {}):  # Compiled code, which has no text.
        return None
    light = stripped(mod)
    return Source(
        digest_of("relax", to_json_graph_str(light.module)),
        {digest: x.view for digest, x in light.taken.items()},
    )


def of_model(model: Any) -> Source | None:
    """None unless `model` is an ONNX proto or an exported program that says all about itself."""
    if isinstance(model, getattr(sys.modules.get("onnx"), "ModelProto", ())):
        return _of_onnx(model)
    if isinstance(model, getattr(sys.modules.get("torch.export"), "ExportedProgram", ())):
        from regraft.cache.programs import described

        return _of_parts(described(model))
    return None


def _of_parts(parts: Iterator[Part]) -> Source | None:
    """`parts` raises a LookupError at anything that it cannot describe."""
    texts, weights = list[str | bytes](), {}
    try:
        for part in parts:
            if callable(part):
                weights[digest := digest_of_elements(part())] = part
            texts.append(digest if callable(part) else part)
    except LookupError:
        return None
    return Source(digest_of(*texts), weights)


def _of_onnx(model: Any) -> Source | None:
    import onnx

    def parts(message: Any) -> Iterator[Part]:
        """Field by field down to each weight, since protobuf cannot write a model of 2 GB."""
        if isinstance(message, onnx.TensorProto) and message.external_data:
            raise LookupError("the weights are in another file")
        for field, content in message.ListFields():
            yield field.full_name
            if field.name == "raw_data":
                yield lambda: np.frombuffer(message.raw_data, np.uint8)
            elif field.name in _TYPED_DATA:
                yield partial(np.array, content, _TYPED_DATA[field.name])
            elif field.message_type is None:
                yield repr(list(content) if hasattr(content, "extend") else content)
            else:
                for each in [content] if hasattr(content, "ListFields") else content:
                    is_light = field.message_type.name == "ValueInfoProto"
                    yield from [each.SerializeToString()] if is_light else parts(each)
        yield "end"

    return _of_parts(itertools.chain([onnx.__version__], parts(model)))
