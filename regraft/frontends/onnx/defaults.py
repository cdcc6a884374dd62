"""An initialiser that is also an input is that input's default, which a call may override."""

import re
from collections.abc import Set

import onnx

# Before this version every initialiser had to be an input, so ONNX Runtime takes all for constants.
_FIRST_IR_VERSION = 4

_MOST_SCALES = 8
_MOST_SETTINGS = 8


def overridable(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    """The default of each such input, in the order of the inputs."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    inputs = model.graph.input if model.ir_version >= _FIRST_IR_VERSION else ()
    return {info.name: stored[info.name] for info in inputs if info.name in stored}


def worth_feeding(model: onnx.ModelProto) -> set[str]:
    """The names of the defaults that a call should be able to override.

    Shapes and axes are left out if there are many, as when an exporter lists all initialisers. As
    inputs they would make every size in the model depend on data.
    """
    defaults = {name: x for name, x in overridable(model).items() if not _is_packed(x)}
    settings = {name for name, tensor in defaults.items() if _is_integer_list(tensor)}
    return set(defaults) - settings if len(settings) > _MOST_SETTINGS else set(defaults)


def suspects(model: onnx.ModelProto, fed: Set[str], op_type: str) -> Set[str]:
    """Guesses which of `fed` have to stay constants, after an `op_type` node failed to import."""
    settings = {name for name, x in overridable(model).items() if name in fed and _is_setting(x)}
    read = {name for node in model.graph.node if node.op_type == op_type for name in node.input[1:]}
    return (settings & read) or settings or (fed & read) or fed


def _is_packed(tensor: onnx.TensorProto) -> bool:
    """Whether it has fewer bits than a byte. onnx-ir knows, but is slow to import."""
    return bool(re.match(r"(U?INT|FLOAT)[246](?!\d)", tensor.DataType.Name(tensor.data_type)))


def _is_integer_list(tensor: onnx.TensorProto) -> bool:
    return len(tensor.dims) <= 1 and tensor.data_type in (tensor.INT32, tensor.INT64)


def _is_setting(tensor: onnx.TensorProto) -> bool:
    """Whether it could be a shape, axes, scales or the like."""
    return _is_integer_list(tensor) or (len(tensor.dims) <= 1 and sum(tensor.dims) <= _MOST_SCALES)
