"""Runs a model under ONNX Runtime."""

import importlib.util
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from regraft.graph.onnx.inference import graphs_in
from regraft.indexing.reference import Array

RANDOM = ("Bernoulli", "Multinomial", "Random")
"""How the names of ONNX's random operators start."""


def require_onnx_runtime() -> None:
    if importlib.util.find_spec("onnxruntime") is None:
        raise ImportError("running an ONNX model needs ONNX Runtime; run: pip install onnxruntime")


class Session:
    """A loaded model, whose external weights are in `folder`. Any failure is a RuntimeError.

    Unless it `is_optimised`, it runs the nodes as they are, with fixed seeds, and on one thread so
    that no scatter races.
    """

    def __init__(
        self, model: onnx.ModelProto, folder: Path = Path(), is_optimised: bool = False
    ) -> None:
        require_onnx_runtime()
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        weights = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(weights, str(folder.absolute()))
        # Threads that spin after a call would slow whatever is timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not is_optimised:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.intra_op_num_threads = 1
        content = (model if is_optimised else _seeded(model)).SerializeToString()
        try:
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime has classes of its own.
            raise RuntimeError(str(error)) from error
        self.required = [each.name for each in self._session.get_inputs()]
        self.optional = [each.name for each in self._session.get_overridable_initializers()]

    def call(self, inputs: Mapping[str, Array]) -> Any:
        """The outputs as ONNX Runtime returns them: arrays, sequences and maps."""
        try:
            return self._session.run(None, inputs)
        except Exception as error:
            raise RuntimeError(str(error)) from error

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        return arrays_in(self.call(inputs))


def run(model: onnx.ModelProto, inputs: Mapping[str, Array]) -> list[Array]:
    """The outputs of `model`, with its nodes run as they are."""
    return Session(model).run(dict(inputs))


def _seeded(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy whose random operators draw the same numbers before and after the rewrite."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    graphs = (x for body in (copy.graph, *copy.functions) for x in graphs_in(body))
    for node in (node for graph in graphs for node in graph.node):
        is_random = not node.domain and node.op_type.startswith(RANDOM)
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
