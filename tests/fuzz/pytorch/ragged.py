"""Bags, segments, scatters that can be grouped, products by group, and scans."""

from tests.fuzz.pytorch.draft import need

_SUMS = ("float32", "float64")


def _rows(d):
    """A tensor with rows to reduce, which may be gathered and weighted."""
    x = d.pick(lambda x: 0 < x.rank < 4 and None not in x.shape, [d.length(), d.size()])
    if d.chance(0.5):
        x = d.step(f"{x}[{d.indices([d.length()], x.shape[0])}]", is_exact=True)
    if d.chance(0.4):
        shape = [x.shape[0], *(d.one_of(1, 1, n) for n in x.shape[1:])]
        x = d.step(f"{x} * {d.given(shape, x.dtype, weight=0.3)}")
    return x


def _offsets(d, count, length):
    """`count` offsets that rise, and are below `length`."""
    return d.given([count], "int64", weight=0.25, below=length, is_sorted=True)


def bag(d):
    table = d.pick(lambda x: x.rank == 2 and isinstance(x.shape[0], int), [d.size(), d.size()])
    count, mode = d.length(), d.one_of("sum", "sum", "mean", "max")
    ids, options = d.indices([count], table.shape[0]), [f"mode={mode!r}"]
    if mode == "sum" and d.chance(0.5):
        options.append(f"per_sample_weights={d.given([count], table.dtype, weight=0.2)}")
    if d.chance(0.25):
        options.append(f"padding_idx={d.one_of(0, -1)}")
    offsets = f"F.pad({_offsets(d, d.length(), count)}, (1, 0))"
    d.step(f"F.embedding_bag({ids}, {table}, {offsets}, {', '.join(options)})")


def segments(d):
    x = _rows(d)
    need(x.dtype in _SUMS)
    how = d.one_of("sum", "sum", "mean", "max", "min")
    offsets = f"F.pad({_offsets(d, d.length(), x.shape[0])}, (1, 0))"
    d.step(f"torch.segment_reduce({x}, {how!r}, offsets={offsets}, initial=0.5)")


def aggregate(d):
    """Sums, means, extremes or a softmax over each node's edges. Several may share their index."""
    x, nodes = _rows(d), d.length()
    need(x.dtype in _SUMS)
    index = d.indices([x.shape[0]], nodes)
    zeros = f"torch.zeros_like({d.given([nodes, *x.shape[1:]], x.dtype)})"
    spread = f"{index}.view({[-1] + [1] * (x.rank - 1)}).expand_as({x})"

    def reduced(rows, how):
        base = d.one_of(zeros, zeros, f"({zeros} + 2)")
        own = d.chance(0.4)
        return d.step(f"{base}.scatter_reduce(0, {spread}, {rows}, {how!r}, include_self={own})")

    if d.chance(0.3):
        powers = d.step(f"({x} - {reduced(x, 'amax')}[{index}]).exp()")
        d.step(f"{powers} / ({zeros}.index_add(0, {index}, {powers}) + 0.5)[{index}]")
    elif d.chance(0.5):
        d.step(f"{zeros}.index_add(0, {index}, {x})")
    else:
        reduced(x, d.one_of("sum", "mean", "amax", "amin"))


def by_group(d):
    """Each row times the matrix that it picks."""
    x = d.pick(lambda x: x.rank == 2 and isinstance(x.shape[1], int), [d.length(), d.size()])
    groups, depth, width = d.small(), x.shape[1], d.size()
    is_transposed, scale = d.chance(0.5), depth**-0.5
    shape = [groups, *(depth, width)[:: -1 if is_transposed else 1]]
    weights = (
        f"{d.given(shape, x.dtype, weight=0.6, scale=scale)}{'.transpose(1, 2)' * is_transposed}"
    )
    picks = d.indices([x.shape[0], *[d.one_of(2, 3)] * d.chance(0.3)], groups)
    forms = [
        f"torch.bmm({x}[:, None], {weights}[{picks}])[:, 0]",
        f"torch.einsum('nk,n...kc->n...c', {x}, {weights}[{picks}])",
        f"({x}[..., None] * {weights}[{picks}]).sum(1)",
    ]
    y = d.step(d.one_of(*forms[: 3 if picks.rank == 1 else 2]))
    if d.chance(0.4):
        d.step(f"{y} + {d.given([groups, width], x.dtype, weight=0.6)}[{picks}]")


def neighbours(d):
    """A sparse convolution, in whose table a missing neighbour is -1."""
    x = d.pick(lambda x: x.rank == 2 and isinstance(x.shape[1], int), [d.length(), d.size()])
    count = d.one_of(3, 9)
    table = d.step(
        f"({d.indices([d.length(), count], x.shape[0])} * 2 - {x}.shape[0]).clamp(min=-1)"
    )
    weights = d.given([count, x.shape[1], d.size()], x.dtype, weight=0.8, scale=0.1)
    rows = f"torch.where({table}[..., None] >= 0, {x}[{table}], 0)"
    d.step(f"torch.einsum('nkc,kcd->nd', {rows}, {weights})")


def scan(d):
    x = d.pick(lambda x: x.rank)
    axis = d.axis(x)
    sums = [f"{x}.cumsum({axis})", f"{x}.logcumsumexp({axis})", f"{x}.tanh().cumprod({axis})"]
    if not x.is_exact or d.chance(0.4):
        d.step(d.one_of(*sums))
        return
    x = d.step(f"({x} * 2).floor()", is_exact=True) if d.chance(0.5) else x
    running, how = d.one_of("cummax", "cummin"), d.one_of("max", "min")
    forms = [
        *(f"{x}.{running}({axis}).values", f"{x}.{running}({axis}).indices"),
        *(f"{x}.arg{how}({axis})", f"{x}.arg{how}()", f"{x}.{how}({axis}, True).indices"),
    ]
    d.step(d.one_of(*forms), is_exact=True)
