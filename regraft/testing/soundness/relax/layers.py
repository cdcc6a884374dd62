"""How to draw convolutions, pools, norms and the other layers."""

import re
from collections.abc import Sequence

from regraft.testing.soundness.graphs import signatures
from regraft.testing.soundness.graphs.draws import FLOATS, resized
from regraft.testing.soundness.graphs.signatures import EPSILONS, listed, per_axis
from regraft.testing.soundness.graphs.site import Site
from regraft.testing.soundness.graphs.terms import Shape, Term
from regraft.testing.soundness.relax.calls import shape_operand, signature


def _in_each_rank(*names: str) -> str:
    return " ".join(name.format(rank) for name in names for rank in (1, 2, 3))


def _spatial(site: Site) -> str:
    return "DHW"[-int(re.findall(r"(\d)d", site.op)[0]) :]


def _laid_out(shape: Shape, layout: str, new: str) -> Shape:
    return tuple(shape[layout.index(axis)] for axis in new)


def _image(site: Site, name: str, groups: int = 1) -> tuple[Term, Shape]:
    """The first operand in the layout that `name` holds, and its shape with the channels first."""
    axes = _spatial(site)
    layout = site.attr(name, [f"NC{axes}"] * 3 + [f"N{axes}C"])
    shape = _laid_out(signatures.image(site, len(axes), groups), f"NC{axes}", layout)
    if site.want.shape and len(site.want.shape) == len(shape):
        kept = [at for at, axis in enumerate(layout) if axis != "C" or "conv" not in site.op]
        shape = resized(shape, kept, [site.want.shape[at] for at in kept])
    x = site.data(FLOATS, len(layout), len(layout), shape)
    return x, _laid_out(x.shape, layout, f"NC{axes}")


def _window(site: Site, count: int, widest: int = 2) -> None:
    site.attr("strides", lambda: per_axis(site, "strides", count, (1, 1, 2, 3)))
    site.attr("dilation", lambda: per_axis(site, "dilation", count, (1, 1, 1, 2)))
    widths = [each for each in (0, 0, 1, 1, 2) if each <= widest]
    site.attr("padding", lambda: per_axis(site, "padding", 2 * count, widths))


@signature(_in_each_rank("nn.conv{}d", "nn.conv{}d_transpose"))
def _convolution(site: Site) -> list[Term]:
    axes, is_transposed = _spatial(site), site.op.endswith("transpose")
    groups = site.attr("groups", (1, 1, 1, 2, 3))
    x, (_, channels, *_) = _image(site, "data_layout", groups)
    _window(site, len(axes))
    usual = f"IO{axes}" if is_transposed else f"OI{axes}"
    layout = site.attr("kernel_layout", [usual] * 3 + [f"{axes}IO"])
    outputs = min(site.size("outputs", 1), 4)
    if site.want.shape and len(site.want.shape) == x.rank:
        outputs = site.want.shape[site.attr("data_layout", ()).index("C")] // groups or 1
    counts = (channels, outputs) if is_transposed else (outputs * groups, channels // groups)
    shape = (*counts, *per_axis(site, "kernel", len(axes), (1, 1, 2, 3)))
    if is_transposed:
        site.attr("output_padding", lambda: per_axis(site, "output", len(axes), (0, 0, 1)))
    site.attr("out_dtype", (None, None, "float32"))
    return [x, site.tensor(1, _laid_out(shape, usual, layout), x.dtype)]


@signature(_in_each_rank("nn.avg_pool{}d", "nn.max_pool{}d"))
def _pool(site: Site) -> list[Term]:
    x, _ = _image(site, "layout")
    size = site.attr("pool_size", lambda: per_axis(site, "window", x.rank - 2, (1, 2, 2, 3)))
    _window(site, x.rank - 2, min(listed(size)) // 2)
    site.flags("ceil_mode", "count_include_pad")
    return [x]


@signature(_in_each_rank("nn.adaptive_avg_pool{}d"))
def _adaptive_pool(site: Site) -> list[Term]:
    x, _ = _image(site, "layout")
    site.attr("output_size", lambda: per_axis(site, "output", x.rank - 2, (1, 1, 2, 3)))
    return [x]


@signature("image.resize2d image.resize3d")
def _resize(site: Site) -> list[Term]:
    x, (_, _, *sizes) = _image(site, "layout")
    site.attr("method", ("nearest_neighbor", "linear"))
    site.attr("coordinate_transformation_mode", ("half_pixel", "asymmetric", "align_corners"))
    site.attr("rounding_method", ("floor", "round_prefer_floor", "ceil"))
    new = tuple(site.pick(f"new {at}", (size, 2 * size, 2, 3)) for at, size in enumerate(sizes))
    return [x, shape_operand(site, 1, lambda: new)]


@signature("nn.pixel_shuffle")
def _pixel_shuffle(site: Site) -> list[Term]:
    by = site.attr("upscale_factor", (1, 2))
    return [site.data(least=4, most=4, shape=signatures.image(site, 2, by**2))]


@signature("nn.leakyrelu", {"alpha": (0.01, 0.5, 0.0, 1.0, 2.0, -1.0)})
@signature("nn.softplus", {"beta": (1.0, 2.0, 0.5), "threshold": (20.0, 1.0)})
@signature("nn.dropout", {"rate": (0.5, 0.0)})
def _activation(site: Site, options: dict[str, Sequence[float]]) -> list[Term]:
    for name, each in options.items():
        site.attr(name, each)
    return [site.data(FLOATS, shape=site.want.shape)]


@signature("nn.prelu")
def _prelu(site: Site) -> list[Term]:
    x = site.data(FLOATS, 1, shape=site.want.shape)
    return [x, site.tensor(1, (x.shape[site.attr("axis", range(x.rank))],), x.dtype)]


def _norm(site: Site, x: Term, shape: Shape, count: int) -> list[Term]:
    """`x` and `count` weights of this shape. A fourth is a variance."""
    site.attr("epsilon", EPSILONS)
    weights = (site.tensor(at, shape, x.dtype, is_positive=at == 4) for at in range(1, count + 1))
    return [x, *weights]


@signature("nn.layer_norm", 2)
@signature("nn.rms_norm", 1)
def _row_norm(site: Site, count: int) -> list[Term]:
    x = site.data(FLOATS, 1, shape=site.want.shape)
    last = tuple(range(-site.pick("last", [1, 1, *range(1, x.rank + 1)]), 0))
    axes = site.attr("axes", lambda: (site.axis(x.rank),) if site.sometimes("inner", 4) else last)
    return _norm(site, x, tuple(x.shape[at] for at in listed(axes)), count)


@signature("nn.batch_norm")
def _batch_norm(site: Site) -> list[Term]:
    x = site.data(FLOATS, 2, shape=site.want.shape)
    axis = site.attr("axis", [1, 1, *range(x.rank)])
    site.attr("momentum", (0.1, 0.5))
    site.flags("training", "center", "scale")
    return _norm(site, x, (x.shape[axis],), 4)


@signature("nn.group_norm nn.instance_norm")
def _channel_norm(site: Site) -> list[Term]:
    x = site.data(FLOATS, 3, shape=site.want.shape)
    channels = x.shape[site.attr("channel_axis", [1])]
    site.attr("axes", [tuple(range(2, x.rank))])
    if site.op == "nn.group_norm":
        site.attr("num_groups", [n for n in range(1, channels + 1) if channels % n == 0])
    return _norm(site, x, (channels,), 2)


@signature("nn.attention nn.attention_bias")
def _attention(site: Site) -> list[Term]:
    query = site.data(FLOATS, 4, 4, site.want.shape)
    (batch, length, heads, width), keys = query.shape, site.size("keys")
    operands = [
        site.tensor(1, (batch, keys, heads, width), query.dtype),
        site.tensor(2, (batch, keys, heads, site.size("width")), query.dtype),
    ]
    if site.op == "nn.attention_bias":
        operands.append(site.tensor(3, (batch, heads, length, keys), query.dtype))
    site.attr("scale", (None, 1.0, 0.5))
    site.attr("causal_mask", (None, None, "TopLeft", "BottomRight"))
    return [query, *operands]


@signature("nn.cross_entropy_with_logits")
def _cross_entropy(site: Site) -> list[Term]:
    x = site.data(FLOATS, 1, 2)
    return [x, site.tensor(1, x.shape, x.dtype)]


@signature("nn.nll_loss")
def _nll_loss(site: Site) -> list[Term]:
    x = site.data(FLOATS, 2, 3)
    site.attr("reduction", ("mean", "sum", "none"))
    site.attr("ignore_index", (-100, 0))
    targets = site.tensor(1, x.shape[:1] + x.shape[2:], "int64", limit=x.shape[1])
    weights = [site.tensor(2, x.shape[1:2], x.dtype)] if site.count((2, 3)) > 2 else []
    return [x, targets, *weights]
