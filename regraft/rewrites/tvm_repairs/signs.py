"""TVM's `sign` holds the number -1, and so does not compile for an unsigned type."""

from regraft.graph.build import build
from regraft.graph.value import Value


def with_unsigned_sign_clamped(call: Value) -> Value | None:
    is_affected = call.op == "sign" and call.dtype.startswith("uint")
    return build.minimum(call.operands[0], 1) if is_affected else None
