"""Sorts, the k best, and what is made of them. Keys are exact, or rounding could reorder them."""

from tests.fuzz.pytorch.draft import need


def _keys(d):
    x = d.pick(lambda x: x.rank and x.is_exact)
    form = d.one_of(None, None, "-{}", "{}.abs()", "({} * 4).floor()", "{}.relu()")
    return d.step(form.format(x), is_exact=True) if form else x


def sort(d):
    x = _keys(d)
    axis = d.axis(x)
    ordered = f"{x}.sort(stable=True, dim={axis}, descending={d.chance(0.5)})"
    prefix = d.one_of("", "", f"[{':, ' * axis}:{d.one_of(1, 3, 20)}]")
    if d.chance(0.4):
        d.step(f"{ordered}.values{prefix}", is_exact=True)
        return
    positions = d.step(f"{ordered}.indices{prefix}", is_exact=True)
    if d.chance(0.7):
        d.step(f"{d.given(x.shape)}.gather({axis}, {positions})", is_exact=True)


def select(d):
    """Only values: eager leaves it open which of two equal elements it picks."""
    x = _keys(d)
    axis, k = d.axis(x), d.one_of(1, 2, 5, 20)
    forms = [
        *[f"{x}.topk({k}, {axis}, largest={d.chance(0.6)})"] * 4,
        *(f"{x}.kthvalue({k}, {axis})", f"{x}.median({axis})", f"{x}.nanmedian({axis}, True)"),
    ]
    d.step(f"{d.one_of(*forms)}.values", is_exact=True)


def compact(d):
    """A result whose length depends on the data, reduced to one that does not."""
    x = _keys(d)
    need(not d.has_specials)
    counts = f"({x} * 3).long().unique(return_counts=True)[1]"
    forms = [
        f"({x} > 0.3).nonzero().sum(0)",
        f"({x}[{x} > 0] * 8).long().sum()",
        f"({counts} ** 2).sum()",
    ]
    d.step(d.one_of(*forms), is_exact=True)
