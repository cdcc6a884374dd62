"""Makes a model by calling a Python function that uses `build.onnx`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from regraft.graph.onnx.model import graphs_of_model
from regraft.graph.onnx.types import element_type
from regraft.graph.onnx.value import OnnxValue
from regraft.graph.onnx.writing import write_back
from regraft.graph.tracing import shape_and_dtype
from regraft.graph.value import RETURN, matched_root


def trace(body: Callable[..., Any], params: Mapping[str, Any], opset: int) -> onnx.ModelProto:
    """A model that returns `body(*params)`. Parameters are as for `testing.onnx_model`."""
    model = _returning_its_parameters(params, opset)
    ((_, graph),) = graphs_of_model(model)
    placeholder = graph.result
    token = matched_root.set(placeholder)
    try:
        result = body(*placeholder.inputs)
    finally:
        matched_root.reset(token)
    results = list(result) if isinstance(result, list | tuple) else [result]
    graph.result, graph.is_changed = OnnxValue(RETURN, results, graph.scope), True
    graph.attach(graph.result, beside=placeholder)
    del model.graph.output[:]
    for at, value in enumerate(results):
        name = "output" if len(results) == 1 else f"output{at}"
        model.graph.output.add(name=name, type=value.type.proto)
    write_back(model, [graph])
    return model


def _returning_its_parameters(params: Mapping[str, Any], opset: int) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", opset)]
    version = max(helper.find_min_ir_version_for(opsets), onnx.IR_VERSION_2019_1_22)
    model = onnx.ModelProto(ir_version=version, opset_import=opsets, graph={"name": "main"})
    for name, spec in params.items():
        if isinstance(spec, np.ndarray | np.generic):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(spec), name))
        else:
            shape, dtype = shape_and_dtype(spec)
            model.graph.input.add(
                name=name, type=helper.make_tensor_type_proto(element_type(dtype), shape)
            )
        model.graph.output.add(name=name)
    return model
