"""TVM's `sign` and `negative` hold the number -1, and so do not compile for an unsigned type."""

from regraft.graph.build import build
from regraft.graph.value import Value


def with_unsigned_signs_respelt(call: Value) -> Value | None:
    if call.op not in ("sign", "negative") or not call.dtype.startswith("uint"):
        return None
    [x] = call.operands
    return build.minimum(x, 1) if call.op == "sign" else build.add(build.bitwise_not(x), 1)
