"""Drawing the elements of constants."""

import math
from typing import Any

import numpy as np

from regraft.matcher.engine.constants import Constant
from regraft.testing.reference.table import Array
from regraft.testing.soundness.graphs.choices import Invalid
from regraft.testing.soundness.graphs.draws import Draws
from regraft.testing.soundness.graphs.terms import Shape
from regraft.testing.soundness.graphs.wants import Want

_WHOLE = (1, 2, 0, -1, 1, 2, 0, -1, 3, -2, 4, 6, -3, 8)
_FRACTIONS = (0.5, -0.5, 0.25, 1.5, 0.1, -0.0)
_FAR_FROM_ONE = (1e-5, 1e-9, 1000.0)

# A relative tolerance below this only allows for the digits that an author left out of a constant.
_DIGITS = 1e-3


def number(draws: Draws, label: str, want: Want) -> Any:
    """One number of the wanted dtype. Only a bound can be infinite, and none is NaN."""
    dtype, mentioned = want.dtype or "float32", draws.hints.numbers
    options: list[Any]
    if dtype == "bool":
        options = [False, True]
    elif "int" in dtype:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        near = (int(each) + step for each in mentioned for step in (-1, 0, 1))
        options = [each for each in (*_WHOLE, *near, 100, high, low) if low <= each <= high]
    else:
        # In half precision, a product of two of the far ones is out of range.
        far = [*_FAR_FROM_ONE, *mentioned] if np.dtype(dtype).itemsize > 2 else []
        infinite = [math.inf, -math.inf] if want.is_bound else []
        options = [*map(float, _WHOLE), *_FRACTIONS, *map(float, far), *infinite]
    return draws.pick(label, [each for each in options if each > 0 or not want.is_positive])


def elements(draws: Draws, shape: Shape, dtype: str, want: Want) -> Array:
    if want.limit is not None and "int" in dtype:
        return _indices(draws, np.broadcast_to(want.limit, shape)).astype(dtype)
    count, want = math.prod(shape), want.having(dtype=dtype)
    if draws.choices.bound:
        return _enumerated(draws, shape, dtype)
    styles = ["uniform", "ascending", "random", "random", "random", "identity"]
    style = draws.pick("elements", styles) if count > 1 else "uniform"
    if style == "uniform":
        return np.full(shape, number(draws, "value", want), dtype)
    if style == "ascending":
        return (np.arange(count).reshape(shape) % 100 + want.is_positive).astype(dtype)
    if style == "identity" and len(shape) > 1:
        return np.broadcast_to(np.eye(shape[-2], shape[-1]), shape).astype(dtype)
    random = np.random.default_rng(draws.pick("seed", range(1000)))
    is_signed = not (want.is_positive or dtype.startswith(("u", "bool")))
    whole = random.integers(
        -8 if is_signed else want.is_positive, 2 if dtype == "bool" else 9, shape
    )
    return (whole / 4 if "float" in dtype else whole).astype(dtype)


def _enumerated(draws: Draws, shape: Shape, dtype: str) -> Array:
    """For a proof: floats that differ from all other elements, or else every small value."""
    count = math.prod(shape)
    if "float" in dtype:
        return -np.arange(1, count + 1, dtype=dtype).reshape(shape) - 100 * len(draws.choices.taken)
    options = (0, 1) if dtype == "bool" else (0, 1, -1, 2, -2)
    picked = [draws.pick(f"element {at}", options) for at in range(count)]
    return np.reshape(picked, shape).astype(dtype)


def _indices(draws: Draws, limits: Array) -> Array:
    """An index below each limit, which may count from the end."""
    style = draws.style("indices", ["ascending", "any", "any", "from the front"])
    if style == "ascending":
        start, step = draws.pick("start", (0, 0, 1, -1)), draws.pick("step", (1, 1, 2, -1))
        ramp = start + step * np.arange(limits.size).reshape(limits.shape)
        return np.asarray(np.fmod(ramp, limits.clip(1)))
    picked = [
        draws.pick(f"index {at}", [*range(limit), *range(-limit, 0 if style == "any" else -limit)])
        for at, limit in enumerate(limits.ravel().tolist())
    ]
    return np.reshape(picked, limits.shape)


def stated(draws: Draws, node: Constant, shape: Shape, dtype: str) -> Array:
    """A constant that `node` matches, which may lie at the edge of its tolerance."""
    assert node.wanted is not None
    wanted = node.wanted
    if slack := node.atol + node.rtol * (node.rtol > _DIGITS) * np.abs(wanted).max(initial=0):
        wanted = wanted + draws.vary("slack", (0, 0.9, -0.9)) * slack
    with np.errstate(all="ignore"):
        array = np.broadcast_to(wanted, wanted.shape or shape).astype(dtype)
    if "float" not in dtype and (array != wanted).any():
        raise Invalid(f"{dtype} cannot hold {wanted}")
    return array
