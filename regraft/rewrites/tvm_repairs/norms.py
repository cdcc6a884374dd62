"""TVM's layer norm takes only float32 and float16."""

from regraft.graph.build import build
from regraft.graph.value import Value


def with_layer_norm_of_any_float(call: Value) -> Value | None:
    if call.op != "nn.layer_norm" or call.dtype in ("float32", "float16"):
        return None
    x, gain, bias = (build.astype(each, "float64") for each in call.operands)
    axes = [axis % len(call.shape) for axis in call.attrs["axes"]]
    others = [axis for axis in range(len(call.shape)) if axis not in axes]
    centred = build.subtract(x, build.mean(x, axis=axes, keepdims=True))
    variance = build.mean(build.multiply(centred, centred), axis=axes, keepdims=True)
    result = build.divide(centred, build.sqrt(build.add(variance, call.attrs["epsilon"])))
    if call.attrs["scale"]:
        result = build.multiply(result, build.expand_dims(gain, axis=others))
    if call.attrs["center"]:
        result = build.add(result, build.expand_dims(bias, axis=others))
    return build.astype(result, call.dtype)
