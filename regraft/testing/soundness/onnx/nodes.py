"""Draws a node of any of ONNX's operators from its schema.

An operator whose inputs have to fit together also has a signature, in `calls` or `layers`. That
gives the tensors, and draws the attributes that depend on them. `drawn` does the rest.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx.defs import OpSchema

from regraft.graph.onnx.schemas import Formal, OnnxOperator, Version
from regraft.graph.onnx.types import element_type
from regraft.graph.value import ABSENT
from regraft.matcher.engine.omissions import Omissible
from regraft.testing.soundness.graphs.choices import Invalid
from regraft.testing.soundness.graphs.draws import DTYPES, FLOATS
from regraft.testing.soundness.graphs.signatures import EPSILONS, Signatures
from regraft.testing.soundness.graphs.site import Site
from regraft.testing.soundness.graphs.terms import Shape, Term, constant
from regraft.testing.soundness.graphs.wants import Want

LEFT_OUT = Term(ABSENT)

SIGNATURES = Signatures()
signature = SIGNATURES.define

OPTIONS: dict[str, Sequence[Any]] = {
    "epsilon": EPSILONS,
    "approximate": ("none", "tanh"),
    "direction": ("LEFT", "RIGHT"),
    "reduction": ("none", "none", "add", "mul", "min", "max"),
    **dict.fromkeys(("upper", "largest", "detect_negative", "detect_positive"), (1, 0)),
    "p": (2, 1),
    "k": (0, 1, -1),
    "ratio": (0.5, 0.0),
    "size": (1, 3),
    "activation": ("Relu", "Tanh", "Sigmoid"),
}
# These choose a precision, ask for training, or say again what other attributes say.
_LEFT_ALONE = (
    *("stash_type", "saturate", "round_mode", "seed", "training_mode", "storage_order"),
    *("block_size", "output_dtype", "precision", "spatial", "broadcast", "is_test"),
    *(
        "consumed_inputs",
        "num_outputs",
        "antialias",
        "exclude_outside",
        "softmax_precision",
        "transBatchA",
        "transBatchB",
    ),
)


def version_at(site: Site) -> Version:
    operator = site.pattern.operator
    assert isinstance(operator, OnnxOperator)
    if not (version := operator.version(site.version)):
        raise Invalid(f"no schema of {operator.name} is known")
    return version


def drawn(site: Site) -> Term:
    version, operator = version_at(site), site.pattern.operator
    if not operator.parameters and version.schema.max_input == len(version.formals):
        count(site)
    operands = SIGNATURES.get(site.op, _by_schema)(site)
    for name, attribute in version.attributes.items():
        if name not in operator.parameters:
            site.attr(name, partial(_any_attribute, site, name, attribute, operands))
    for name, _ in site.pattern.attrs:
        site.attr(name, OPTIONS.get(name, [None]))
    for at, name in enumerate(operator.parameters, 1):
        if len(operands) == at and site.node(at) is not None:
            operands.append(_parameter(site, at, name, operands[0]))
    if site.want.field and 1 < version.schema.max_output < 8:
        site.attrs.setdefault("outputs", version.schema.max_output)
    return site.call(*operands)


def _parameter(site: Site, at: int, name: str, x: Term) -> Term:
    """An input that was drawn as an attribute, and for which the pattern has an operand."""
    item = site.attr(name, OPTIONS.get(name, [None]))
    node = site.node(at)
    if isinstance(node, Omissible) and (node.inner is None or item is None):
        site.attrs.pop(name, None)
        return LEFT_OUT
    is_element = name in ("min", "max", "constant_value")
    item = 0 if item is None and is_element else item
    if item is None:
        raise Invalid(f"{site.op} has no {name}")
    array = np.asarray(item, x.dtype if is_element else None)
    array = array.astype("float32") if array.dtype == float and not is_element else array
    array = np.atleast_1d(array) if site.op == "TopK" or name == "axes" else array
    want = Want(array.shape, str(array.dtype), elements=array, is_bound=True)
    is_free = is_element and site.sometimes(f"{name} is free", 4)
    site.attrs.pop(name, None)
    return site.operand(at, want if is_free else want.having(fixed=lambda _: constant(array)))


def _any_attribute(
    site: Site, name: str, attribute: OpSchema.Attribute, operands: Sequence[Term]
) -> Any:
    usual = [] if attribute.required else [site.pattern.operator.defaults.get(name)]
    rank = operands[0].rank if operands else 0
    if name in _LEFT_ALONE:
        return None
    if name in OPTIONS:
        return site.pick(name, OPTIONS[name])
    if name in ("axis", "axes") and rank:
        return site.axis(rank) if name == "axis" else site.axes(rank)
    if name in ("to", "dtype"):
        return element_type(site.want.dtype or site.vary(name, [*DTYPES, *site.hints.dtypes]))
    if attribute.type == OpSchema.AttrType.FLOAT:
        return site.pick(name, [*usual * 2, 1.0, 0.5, 2.0, -1.0])
    if attribute.type == OpSchema.AttrType.INT:
        return site.pick(name, (0, 1) if usual == [0] else usual or (1, 2))
    return site.pick(name, usual)


def _formal(site: Site, at: int) -> Formal:
    formals = version_at(site).formals
    return formals[min(at, len(formals) - 1)]


def dtypes(site: Site, at: int = 0) -> tuple[str, ...]:
    return tuple(each for each in DTYPES if each in _formal(site, at).dtypes) or FLOATS


def count(site: Site, least: int | None = None) -> int:
    """How many inputs the node has, with those that are left out before the last."""
    schema = version_at(site).schema
    least = schema.min_input if least is None else least
    is_variadic = schema.max_input > len(schema.inputs)
    return site.count((2, 2, 2, 1, 3) if is_variadic else range(least, schema.max_input + 1))


def optional(site: Site, at: int, shape: Shape, dtype: str, **more: Any) -> Term:
    return site.operand(at, Want(shape, dtype, **more)) if at < count(site) else LEFT_OUT


def _by_schema(site: Site) -> list[Term]:
    """Further inputs are like the first, a row of it, or scalars. What does not fit is dropped."""
    if not version_at(site).formals:
        return []
    total = 1 if site.pattern.operator.parameters else count(site)
    operands = [x := site.data(dtypes(site), shape=site.want.shape)]
    for at in range(1, total):
        shape = site.pick(f"shape {at}", [x.shape[-1:], x.shape, (), x.shape[-1:] + site.sizes(1)])
        is_tied = _formal(site, at).group == _formal(site, 0).group
        operands.append(
            optional(site, at, shape, x.dtype if is_tied else site.dtype(dtypes(site, at), x.dtype))
        )
    return operands
