"""Models in and out: Relax JSON, TVMScript, ONNX, torch.export and compiled libraries."""

from regraft._versions import require_supported_tvm

require_supported_tvm()

from regraft.formats.loading import from_onnx, from_torch, load  # noqa: E402
from regraft.formats.saving import save  # noqa: E402
from regraft.frontends.errors import ModelError  # noqa: E402
from regraft.frontends.interface.state import initial_state  # noqa: E402

__all__ = ["ModelError", "from_onnx", "from_torch", "initial_state", "load", "save"]
