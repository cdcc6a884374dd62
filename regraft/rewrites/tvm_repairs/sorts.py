"""TVM sorts only a few types, and one NaN makes it misorder the other floats too.

So the sorts that are left to it get integer keys.
"""

import numpy as np
from tvm import te, tirx

from regraft.graph.build import build
from regraft.graph.value import Value
from regraft.kernels.sort_keys import key_type


def with_integer_keys(call: Value) -> Value | None:
    if call.op not in ("argsort", "sort", "topk"):
        return None
    x = call.operands[0]
    is_affected = x.known_shape is not None and x.dtype not in ("", "int32", "int64")
    return _by_keys(call, x, _keys(x)) if is_affected else None


def _by_keys(call: Value, x: Value, keys: Value) -> Value:
    attrs, axis = call.attrs, call.attrs["axis"]
    if call.op == "argsort":
        return build.argsort(keys, axis, bool(attrs["descending"]), call.dtype)
    if call.op == "sort":
        order = build.argsort(keys, axis, bool(attrs["descending"]), "int64")
        return build.gather_elements(x, order, axis)
    order = build.topk(keys, attrs["k"], axis, "indices", bool(attrs["largest"]), attrs["dtype"])
    values = build.gather_elements(x, order, axis)
    results = {"indices": order, "values": values, "both": build.tuple([values, order])}
    return results[attrs["ret_type"]]


def _keys(x: Value) -> Value:
    """Integers in the order of `x`. A NaN comes after infinity."""
    integer = "int64" if x.dtype == "uint32" else key_type(x.dtype)
    if x.dtype == "uint64":
        return build.astype(build.bitwise_xor(x, 2**63), integer)
    if "float" not in x.dtype:
        return build.astype(x, integer)

    def bitcast(x: te.Tensor) -> te.Tensor:
        return te.compute(x.shape, lambda *at: tirx.reinterpret(integer, x[at]))

    x = build.astype(x, integer.replace("int", "float"))
    bits, highest = build.call_te(bitcast, x), int(np.iinfo(integer).max)
    signed = build.where(
        build.less(bits, 0), build.negative(build.bitwise_and(bits, highest)), bits
    )
    return build.where(build.isnan(x), highest, signed)
