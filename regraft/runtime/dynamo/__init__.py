"""The back end for `torch.compile(model, backend="regraft")`.

In `tracing`, AOTAutograd makes Dynamo's graph functional, and with `saving` derives the backward
graph. `partition` shares each graph out between regraft and PyTorch, `parts` imports regraft's
share, and `assembly` compiles it and joins the pieces. With `freezing`, that is done for each set
of weights.
"""

from regraft.runtime.dynamo.report import backend_report
from regraft.runtime.dynamo.tracing import backend

__all__ = ["backend", "backend_report"]
