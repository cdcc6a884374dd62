"""The forms that ONNX defines but ONNX Runtime has no CPU kernel for."""

_SHORT = ("int16", "uint16")
_DOUBLE = ("float64",)
_UNSIGNED = ("uint32", "uint64")

_LACKING = {
    **dict.fromkeys(("Clip", "Max", "Min"), _SHORT),
    **dict.fromkeys(("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh"), _DOUBLE),
    **dict.fromkeys(("Erf", "Gelu", "LeakyRelu", "Selu", "Sinh", "Softplus", "Tan"), _DOUBLE),
    **dict.fromkeys(("AveragePool", "Conv", "ConvTranspose", "GlobalAveragePool"), _DOUBLE),
    **dict.fromkeys(("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"), _UNSIGNED),
    **dict.fromkeys(("ArgMax", "ArgMin"), (*_SHORT, *_UNSIGNED)),
    "CumSum": _UNSIGNED,
    "Relu": ("int16", "int64"),
    "Where": ("bool", "int8", *_SHORT, *_UNSIGNED),
}
_MOVES = frozenset(
    [
        *("Cast", "Concat", "ConstantOfShape", "Gather", "GatherElements", "GatherND", "Identity"),
        *("Reshape", "ScatterElements", "ScatterND", "Shape", "Slice", "Squeeze", "TensorScatter"),
        *("Transpose", "Unsqueeze"),
    ]
)
_SCATTER_REDUCES_NO = ("bfloat16", "float16")

_WIDER = {
    **dict.fromkeys(("bool", "int8", *_SHORT), "int32"),
    "uint32": "int64",
    "bfloat16": "float32",
}
_SELECTIONS = ("Clip", "Expand", "Max", "Min", "Relu", "Where")


def has_kernel(op: str, dtype: str, reduction: str | None = None) -> bool:
    if reduction:
        return dtype not in _SCATTER_REDUCES_NO and (dtype != "bool" or reduction in ("add", "mul"))
    return op in _MOVES if dtype == "bfloat16" else dtype not in _LACKING.get(op, ())


def stand_in_dtype(op: str, dtype: str) -> str | None:
    """A dtype in which `op` gives the same elements, between two casts."""
    if (op, dtype) == ("Where", "uint64"):
        return "int64"  # Casts between the two keep every bit.
    return _WIDER.get(dtype) if op in _SELECTIONS else None
