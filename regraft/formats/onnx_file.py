"""Reads an ONNX file, binary or text, and its external weights."""

import itertools
import re
import warnings
from pathlib import Path

import onnx

from regraft.formats import limits
from regraft.formats.sniffing import onnx_text_format, read_text
from regraft.frontends.errors import ModelError, blaming
from regraft.frontends.onnx.weights import load_weights


def read_model(path: Path) -> onnx.ModelProto:
    form = onnx_text_format(path)
    model = _from_text(read_text(path), form) if form else read_binary(path)
    load_weights(model, path)
    return model


def read_binary(path: Path) -> onnx.ModelProto:
    """Reads a binary file, and leaves its external weights where they are."""
    limits.check_size("the file", path.stat().st_size, limits.ONNX_BYTES)
    content = path.read_bytes()
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(content)
    except Exception as error:
        raise ModelError("the ONNX file is truncated, damaged or nested too deeply") from error
    return model


def _from_text(text: str, form: str) -> onnx.ModelProto:
    if form == "onnxtxt":
        _check_nesting(text)
    # onnx warns that one of the formats is experimental.
    with blaming("the ONNX text is truncated or damaged"), warnings.catch_warnings(action="ignore"):
        return onnx.load_model_from_string(text, form)


def _check_nesting(text: str) -> None:
    """Refuses deep nesting, which would overflow the stack of onnx's C++ parser."""
    brackets = re.findall(r"[(){}]", re.sub(r'"(?:[^"\\]|\\.)*"|#.*', "", text))
    depths = itertools.accumulate(1 if each in "({" else -1 for each in brackets)
    if max(depths, default=0) > limits.ONNX_NESTING:
        raise ModelError(f"the text nests deeper than the limit of {limits.ONNX_NESTING}")
