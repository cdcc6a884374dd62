"""How to draw convolutions, pools, norms and the other layers."""

from typing import Any

from regraft.graph.formulas import Formula
from regraft.testing.soundness.graphs import signatures
from regraft.testing.soundness.graphs.draws import FLOATS
from regraft.testing.soundness.graphs.signatures import listed, per_axis
from regraft.testing.soundness.graphs.site import Site
from regraft.testing.soundness.graphs.terms import Shape, Term
from regraft.testing.soundness.onnx.nodes import count, dtypes, optional, signature, version_at

_RECURRENT = {"hidden_size": "h", "direction": [None], "clip": [None], "layout": [0]}


def _image(site: Site, groups: int = 1) -> Term:
    shape = signatures.image(site, site.pick("spatial axes", (1, 2, 2, 2, 2, 3)), groups)
    if (wanted := site.want.shape) and len(wanted) > 2:
        shape = (wanted[0], shape[1] if "Conv" in site.op else wanted[1], *wanted[2:])
    return site.data(FLOATS, 3, 5, shape)


def _window(site: Site, rank: int, widest: int, is_dilated: bool = True) -> None:
    site.attr("strides", lambda: per_axis(site, "strides", rank, (1, 1, 2, 3)))
    gaps = site.attr(
        "dilations", lambda: per_axis(site, "dilations", rank, (1, 1, 1, 1 + is_dilated))
    )
    # With these, runtimes do not agree on what an automatic padding is.
    is_plain = max(listed(gaps, [1])) == 1 and site.op != "ConvTranspose"
    modes = ["NOTSET"] * 5 + ["SAME_UPPER", "SAME_LOWER", "VALID"] * is_plain
    if not site.is_free("auto_pad") and "pads" not in dict(site.pattern.attrs):
        modes = ["NOTSET"]
    widths = [each for each in (0, 0, 1, 1, 2) if each <= widest]
    is_explicit = site.attr("auto_pad", modes) in (None, "NOTSET")
    site.attr("pads", lambda: per_axis(site, "pads", 2 * rank, widths) if is_explicit else None)


def _kernel(site: Site, rank: int) -> Shape:
    def draw() -> Shape:
        return per_axis(site, "kernel", rank, (1, 2, 2, 3))

    sizes = listed(site.attr("kernel_shape", draw)) or draw()
    return sizes * rank if len(sizes) == 1 else sizes


@signature("Conv ConvTranspose com.microsoft.FusedConv")
def _convolution(site: Site) -> list[Term]:
    groups = site.attr("group", (1, 1, 1, 2, 3))
    x = _image(site, groups)
    rank, channels = x.rank - 2, x.shape[1]
    _window(site, rank, 2)
    outputs = (site.want.shape or ())[1:2]
    each = outputs[0] // groups or 1 if outputs else min(site.size("outputs", 1), 4)
    is_transposed = site.op == "ConvTranspose"
    counts = (channels, each) if is_transposed else (each * groups, channels // groups)
    weight = site.tensor(1, (*counts, *_kernel(site, rank)), x.dtype)
    site.attrs["kernel_shape"] = (
        weight.shape[2:] if site.sometimes("states its kernel", 2) else None
    )
    if is_transposed:
        site.attr("output_padding", lambda: per_axis(site, "output", rank, (0, 0, 0, 1)))
    width = weight.shape[1] * groups if is_transposed else weight.shape[0]
    return [x, weight, optional(site, 2, (width,), x.dtype)]


@signature("MaxPool AveragePool LpPool")
def _pool(site: Site) -> list[Term]:
    x = _image(site)
    kernel = site.attrs["kernel_shape"] = _kernel(site, x.rank - 2)
    _window(site, x.rank - 2, min(kernel) - 1, "dilations" in version_at(site).attributes)
    return [x]


@signature("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def _global_pool(site: Site) -> list[Term]:
    return [site.data(FLOATS, 3)]


@signature("DepthToSpace SpaceToDepth")
def _blocks(site: Site) -> list[Term]:
    by = site.attr("blocksize", (2, 2, 1))
    batch, channels, height, width = signatures.image(site, 2)
    if site.op == "SpaceToDepth":
        return [site.data(shape=(batch, channels, height * by, width * by))]
    site.attr("mode", ("DCR", "CRD"))
    return [site.data(shape=(batch, channels * by**2, height, width))]


@signature("Resize")
def _resize(site: Site) -> list[Term]:
    x = site.data(FLOATS, 4, 4, signatures.image(site, 2))
    scales = (1.0, 1.0, *per_axis(site, "scales", 2, (1, 2, 2, 3)))
    has_scales = site.is_free("scales") and (not site.is_free("sizes") or site.sometimes("by", 2))
    site.attr("scales", [tuple(map(float, scales)) if has_scales else None])
    site.attr(
        "sizes",
        [None if has_scales else tuple(int(n * by) for n, by in zip(x.shape, scales, strict=True))],
    )
    site.attr("mode", ("nearest", "linear"))
    site.attr("coordinate_transformation_mode", ("half_pixel", "asymmetric", "align_corners"))
    site.attr("nearest_mode", ("round_prefer_floor", "floor", "ceil"))
    site.attr("axes", [None])
    return [x]


@signature("BatchNormalization InstanceNormalization GroupNormalization")
def _channel_norm(site: Site) -> list[Term]:
    x = site.data(FLOATS, 2 if site.op == "BatchNormalization" else 3, shape=site.want.shape)
    channels = x.shape[1]
    if site.op == "GroupNormalization":
        groups = site.attr("num_groups", [n for n in range(1, channels + 1) if channels % n == 0])
        channels = groups if site.version < 21 else channels
    return [
        x,
        *(
            site.tensor(at, (channels,), x.dtype, is_positive=at == 4)
            for at in range(1, count(site))
        ),
    ]


@signature("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _row_norm(site: Site) -> list[Term]:
    x = site.data(FLOATS, 1, shape=site.want.shape)
    axis = site.attr("axis", [-1, -1, *range(-x.rank, x.rank)])
    return [x, *(optional(site, at, x.shape[axis:], x.dtype) for at in range(1, count(site)))]


@signature("com.microsoft.BiasGelu com.microsoft.FastGelu")
def _biased(site: Site) -> list[Term]:
    x = site.data(FLOATS, 1, shape=site.want.shape)
    return [x, optional(site, 1, x.shape[-1:], x.dtype)]


@signature("com.microsoft.SkipLayerNormalization com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_norm(site: Site) -> list[Term]:
    x = site.data(FLOATS, 3, 3, site.want.shape)
    rows = (optional(site, at, x.shape[-1:], x.dtype) for at in range(2, count(site)))
    return [x, site.tensor(1, x.shape, x.dtype), *rows]


@signature("Det EyeLike", "n n")
@signature("LRN MeanVarianceNormalization", "n c h w")
@signature("GridSample", "n c h w, n y x 2", {"padding_mode": ("zeros", "border")})
@signature("MatMulInteger", "n k, k m, , ")
@signature("QLinearMatMul", "n k, , , k m, , , , ")
@signature("ConvInteger", "n c h+1 w+1, o c 2 2, , ")
@signature("QLinearConv", "n c h+1 w+1, , , o c 2 2, , , , , o")
@signature("ReverseSequence", "t n c, n", {"batch_axis": [1], "time_axis": [0]})
@signature("NegativeLogLikelihoodLoss", "n c, n, c", {"reduction": ("mean", "sum", "none")})
@signature("SoftmaxCrossEntropyLoss", "n c, n, c", {"reduction": ("mean", "sum", "none")})
@signature("RNN", "t n c, 1 h c, 1 h h, 1 2*h", _RECURRENT)
@signature("GRU", "t n c, 1 3*h c, 1 3*h h, 1 6*h", _RECURRENT)
@signature("LSTM", "t n c, 1 4*h c, 1 4*h h, 1 8*h", _RECURRENT)
@signature("RotaryEmbedding", "n h t 2*d, n t d, n t d", {"num_heads": [None]})
@signature("Attention", "n h t d, n h s d, n h s e, t s")
@signature("com.microsoft.MultiHeadAttention", "n t h*d, n s h*d, n s h*d", {"num_heads": "h"})
def _by_shapes(site: Site, shapes: str, options: dict[str, Any] | None = None) -> list[Term]:
    """`shapes` has formulas for the sizes of each input, and `options` those of some attributes."""
    inputs = [[Formula(size) for size in each.split()] for each in shapes.split(",")]
    names = sorted({name for shape in inputs for size in shape for name in size.names})
    sizes = {name: site.size(name, 1) for name in names}
    for name, each in (options or {}).items():
        site.attr(name, [sizes[each]] if isinstance(each, str) else each)
    operands: list[Term] = []
    for at, formulas in enumerate(inputs):
        shape: Any = tuple(each.evaluate(sizes) for each in formulas)
        usual = site.dtype(dtypes(site, at))
        dtype = usual if usual in dtypes(site, at) else dtypes(site, at)[0]
        operands.append(optional(site, at, shape, dtype, is_positive=not shape))
    return operands
