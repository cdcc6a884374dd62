"""Elementwise steps, views, reductions, and indexed reads and writes."""

from tests.fuzz.pytorch.draft import need

_UNARY = (
    *("{}.tanh()", "{}.erf()", "{}.sigmoid()", "{}.clamp(max=3).exp()", "({}.abs() + 1).log()"),
    *("({}.abs() + 0.5).rsqrt()", "({}.abs() + 0.5).sqrt()", "{}.clamp(-3, 3).sin()"),
    *("F.gelu({})", "F.gelu({}, approximate='tanh')", "F.silu({})", "F.leaky_relu({}, 0.2)"),
    *("{}.relu()", "-{}", "{} * 0.3", "1 - {}", "{} / 3", "{}.square()", "F.hardswish({})"),
    *("({}.abs() + 0.5) ** 0.7", "F.softplus({})", "F.elu({})"),
)
_BINARY = (
    *("{} + {}", "{} - {}", "{} * {}", "{} * {}", "{} / ({}.abs() + 1)"),
    *("torch.maximum({}, {})", "torch.minimum({}, {})"),
)
_OF_INTEGERS = (
    *("{0} * {1}", "{0} * {1} * 77777 + {0}", "{0} - {1}", "({0} ^ {1}) >> 2", "({0} & {1}) << 3"),
    *("{0} // 7", "{0} % 5", "{0}.abs()", "torch.maximum({0}, -{1})", "{0}.clamp(3, 50)"),
    *("{0}.sum(-1)", "{0}.amax(0)", "{0} > {1}", "({0} == {1}).any(-1)", "{0} @ {0}.mT"),
)


def unary(d):
    d.step(d.one_of(*_UNARY).format(d.pick()))


def binary(d):
    x = d.pick()
    d.step(d.one_of(*_BINARY).format(*d.rng.sample([x, d.beside(x)], 2)))


def select(d):
    x = d.pick()
    mask, y = d.beside(x, "bool"), d.beside(x)
    forms = [f"torch.where({mask}, {x}, {y})", f"{x}.masked_fill({mask}, -2.0)", f"{x} * {mask}"]
    if x.is_exact and y.is_exact:
        forms += [f"torch.where({x} > {y}, {x}.floor(), {y}.round())"] * 2
    d.step(d.one_of(*forms), is_exact=True)


def cast(d):
    x = d.pick()
    y = d.step(f"{x}.to({d.one_of('float16', 'bfloat16', 'float32', 'float32', 'float64')})")
    if d.chance(0.5):
        d.step(f"{y}.to({x.dtype})")


def integers(d):
    x, dtype = d.pick(), d.one_of("int8", "uint8", "int32", "int64")
    if x.is_exact and not d.has_specials:
        a = d.step(f"({x} * 16).clamp(0, 100).to({dtype})", is_exact=True)
    else:
        a = d.given(x.shape, dtype)
    if d.chance(0.2):  # The divisor becomes zero where an index is spoilt.
        division = d.one_of("{} // ({} + 1)", "{} % ({} + 1)")
        a = d.step(division.format(a, d.indices(a.shape[-1:], 9)), is_exact=True)
    y = d.step(d.one_of(*_OF_INTEGERS).format(a, d.beside(a)), is_exact=True)
    if d.chance(0.6):
        d.step(f"({y}.to(int64) % 16).to({x.dtype})", is_exact=True)


def view(d):
    x = d.pick(lambda x: x.rank)
    axis, other = d.axis(x), d.axis(x)
    before, n = ":, " * axis, x.shape[axis]
    part = d.one_of("1:", ":-1", "::2", "1::3", "-3:", ":17", "2:40", "0", "-1", "None")
    forms = [
        *[f"{x}[{before}{part}]"] * 3,
        *[f"{x}.transpose({axis}, {other})", f"{x}.movedim({axis}, -1)"] * 2,
        *(f"{x}.flatten({min(axis, other)}, {max(axis, other)})", f"{x}.flip({axis})"),
        f"{x}.unsqueeze({axis}).expand({[-1] * axis + [3] + [-1] * (x.rank - axis)})",
        *(f"{x}.repeat_interleave(2, {axis})", f"{x}.roll({d.small()}, {axis})"),
        f"{x}.repeat({[1 + (at == axis) for at in range(x.rank)]})",
        f"{x}.{d.one_of('tril', 'triu')}({d.one_of(0, 1, -2)})",
    ]
    if isinstance(n, int):
        forms += [f"{x}.unflatten({axis}, ({k}, {n // k}))" for k in (2, 3, 16) if n % k == 0]
        forms += [f"{x}.unfold({axis}, 3, 2)"]
    d.step(d.one_of(*forms), is_exact=True)


def join(d):
    x = d.pick(lambda x: x.rank)
    axis = d.axis(x)
    if d.chance(0.4):
        widths = [d.one_of(0, 0, 1, 2, 5, 17, -1) for _ in range(2 * (x.rank - axis))]
        d.step(f"F.pad({x}, {widths}, value={d.one_of(0.0, 0.0, 1.5)})", is_exact=True)
    elif d.chance(0.25):
        d.step(f"torch.stack([{x}, -{x}], {d.one_of(axis, -1)})", is_exact=True)
    else:
        y = d.given([*x.shape[:axis], d.length(), *x.shape[axis + 1 :]], x.dtype, weight=0.2)
        parts = d.one_of(f"{x}, {y}", f"{y}, {x}", f"{x}, {y}.abs(), -{x}")
        d.step(f"torch.cat([{parts}], {axis})", is_exact=True)


def reduce(d):
    x = d.pick(lambda x: x.rank)
    axes = sorted({d.axis(x) for _ in range(d.one_of(1, 1, 2, 3))})
    how = d.one_of("sum", "sum", "mean", "mean", "amax", "amin", "logsumexp", "var")
    more = ", correction=0" * (how == "var")
    y = d.step(f"{x}.{how}({axes}, keepdim={d.chance(0.6)}{more})")
    if y.rank == x.rank and d.chance(0.6):
        d.step(f"{x} {d.one_of('-', '*')} {y}")


def normalise(d):
    x = d.pick(lambda x: x.rank)
    if d.chance(0.5):
        d.step(f"{x}.{d.one_of('softmax', 'softmax', 'log_softmax')}({d.axis(x)})")
        return
    shape = x.shape[-d.one_of(1, 1, 1, 2) :]
    need(all(isinstance(n, int) for n in shape))
    gain, bias = (d.given(shape, x.dtype, weight=0.8) for _ in range(2))
    layer = f"F.layer_norm({x}, {shape}, {d.one_of(f'{gain}, {bias}', gain, None)}, eps=0.01)"
    d.step(d.one_of(layer, layer, f"F.rms_norm({x}, {shape}, {gain}, 0.01)"))


def read(d):
    x = d.pick(lambda x: x.rank)
    axis = d.one_of(0, d.axis(x))
    n, before = x.shape[axis], ":, " * axis
    if d.chance(0.2):
        i = d.indices([*x.shape[:axis], d.length(), *x.shape[axis + 1 :]], n)
        d.step(f"{x}.gather({axis}, {i})", is_exact=True)
        return
    i = d.indices([d.length(), *[d.small()] * d.chance(0.4)], n)
    index = d.one_of(i, i, i, f"-1 - {i}", f"{i} // 2", f"{i}[1:]")
    d.step(f"{x}[{before}{index}]", is_exact=True)


def lookup(d):
    """Rows of a table, which may be quantised."""
    rows, dtype = d.size(), d.one_of(d.dtype, d.dtype, "int8")
    table = d.given([rows, d.size()], dtype, weight=0.7)
    i = d.indices([d.length(), *[d.length()] * d.chance(0.4)], rows)
    if dtype == "int8":
        scales = d.given([rows, 1], weight=0.8, scale=0.02)
        d.step(f"{table}[{i}].to({d.dtype}) * {scales}[{i}]")
    else:
        d.step(f"F.embedding({i}, {table})", is_exact=True)


def _base(d, shape, dtype):
    """A tensor that a step may overwrite, and perhaps an earlier reader of it."""
    base = d.given(shape, dtype, is_exact=False)
    if d.chance(0.3):
        d.step(f"{base} * 2")
    if d.may_mutate and d.chance(0.6):
        return base
    return d.one_of(f"{base}.clone()", f"{base}.tanh()", f"torch.zeros_like({base})")


def write(d):
    x = d.pick(lambda x: x.rank)
    axis, n = d.one_of(0, d.axis(x)), d.length()
    # Eager rounds a narrow sum at each step, so its error would hide ours.
    need(x.dtype in ("float32", "float64"))
    base = _base(d, [*x.shape[:axis], n, *x.shape[axis + 1 :]], x.dtype)
    if d.chance(0.6):
        d.step(f"{base}.index_add_({axis}, {d.indices([x.shape[axis]], n)}, {x})")
    else:
        how = d.one_of("sum", "amax", "amin", "mean")
        d.step(f"{base}.scatter_reduce_({axis}, {d.indices(x.shape, n)}, {x}, {how!r})")


def update(d):
    """A write whose values are computed from the tensor that it overwrites."""
    shape = [d.length(), d.size()]
    base = d.step(f"{_base(d, shape, d.dtype)}.add_(1)")
    i = d.indices([d.length()], shape[0])
    forms = [
        f"{base}.index_put_(({i},), {base}[{i}].tanh())",
        f"{base}.index_put_(({i},), {base}[{i} // 2] - {base}.mean(0))",
        f"{base}.index_put_(({i},), {base}[{i}].softmax(-1))",
        f"{base}[1:].copy_({base}[:-1] * 0.5)",
        f"{base}[:, ::2].mul_({base}.amax(1, keepdim=True))",
        f"{base}.sub_({base}.mean(0))",
        f"{base}.copy_({base}.flip(0) + {base})",
        f"{base}.copy_({base} @ {d.given([shape[1]] * 2, weight=0.5, scale=0.1)})",
    ]
    d.step(d.one_of(*forms))
    d.step(f"{base} + 1")
