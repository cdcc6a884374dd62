"""Imports an ONNX model after the rules on its own operators have run."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
from tvm import IRModule

from regraft.formats.loading import from_onnx
from regraft.formats.onnx_file import read_model
from regraft.formats.sniffing import sniff
from regraft.frontends.errors import ModelError, blaming
from regraft.frontends.interface.sizes import Sizes
from regraft.matcher import Rule
from regraft.onnx_rewriting.own_rules import OwnRewrite, fix_sizes, with_own_rules


def import_with_rules(
    source: Any, rules: Sequence[Rule], sizes: Sizes | None
) -> tuple[IRModule, OwnRewrite]:
    """`source` is a file or a ModelProto. The rules see the `sizes` that are fixed."""
    is_file = isinstance(source, str | os.PathLike)
    with blaming(source if is_file else "the model"):
        if is_file and sniff(Path(source)) == "onnx":
            model = read_model(Path(source))
        elif isinstance(source, onnx.ModelProto):
            (model := onnx.ModelProto()).CopyFrom(source)
        else:
            name = next(rule.name for rule in rules if rule.is_onnx)
            raise ModelError(f"it is not an ONNX model, and rule {name} is on ONNX's operators")
        fix_sizes(model, sizes or {})
    rewrite = with_own_rules(model, rules)
    with blaming(source if is_file else "the model"):
        return from_onnx(rewrite.after), rewrite
