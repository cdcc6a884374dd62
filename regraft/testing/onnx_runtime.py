"""Runs a model under ONNX Runtime."""

import importlib.util
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from regraft.graph.onnx.inference import graphs_in
from regraft.indexing.reference import Array

_RANDOM = ("Bernoulli", "Multinomial", "Random")


def require_onnx_runtime() -> None:
    if importlib.util.find_spec("onnxruntime") is None:
        raise ImportError("running an ONNX model needs ONNX Runtime; run: pip install onnxruntime")


def run(model: onnx.ModelProto, inputs: Mapping[str, Array]) -> list[Array]:
    """The outputs of `model`, with its nodes run as they are."""
    return runner(model, list(inputs))(list(inputs.values()))


def runner(model: onnx.ModelProto, names: Sequence[str]) -> Callable[[Sequence[Any]], list[Array]]:
    """A function of the inputs with these names. It raises a RuntimeError if the model does."""
    require_onnx_runtime()
    session = session_for(model, Path(), is_exact=True)

    def call(arrays: Sequence[Any]) -> list[Array]:
        try:
            return arrays_in(session.run(None, dict(zip(names, arrays, strict=True))))
        except Exception as error:  # ONNX Runtime has classes of its own.
            raise RuntimeError(str(error)) from error

    return call


def session_for(model: onnx.ModelProto, folder: Path, is_exact: bool = False) -> Any:
    """A session for `model`, whose external weights are in `folder`.

    An exact one runs the nodes as they are, and on one thread, so that no scatter races.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    weights = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(weights, str(folder.absolute()))
    # Threads that spin after a call would slow whatever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if is_exact:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
    content = (_seeded(model) if is_exact else model).SerializeToString()
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def _seeded(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy whose random operators draw the same numbers before and after the rewrite."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    graphs = (x for body in (copy.graph, *copy.functions) for x in graphs_in(body))
    for node in (node for graph in graphs for node in graph.node):
        is_random = not node.domain and node.op_type.startswith(_RANDOM)
        if is_random and all(each.name != "seed" for each in node.attribute):
            seed = float(zlib.crc32(node.output[0].encode()) % 2**20)
            node.attribute.append(onnx.helper.make_attribute("seed", seed))
    return copy


def arrays_in(results: Any) -> list[Array]:
    """The tensors among the outputs, with those in sequences and maps."""
    if isinstance(results, list | dict):
        parts = results.values() if isinstance(results, dict) else results
        return [array for part in parts for array in arrays_in(part)]
    return [] if results is None else [np.asarray(results)]
