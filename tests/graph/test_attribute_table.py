"""The table of attributes, held against TVM's own registry."""

import functools
import inspect

import pytest
import tvm
import tvm.relax.op.vm
import tvm_ffi
from tvm import relax
from tvm.relax import op as R

from regraft.graph.attributes import Axis, Meaning, meaning_of
from regraft.graph.operators import find_operator, operator_names
from regraft.matcher import capture, is_op, rule, why_not
from regraft.testing import assert_matches, module

X = (2, 3, 4, 4)


def spatial(name, rank, *weights, **attrs):
    """A call of a pool or a convolution of this rank."""
    shapes = [(2, 2, *[4] * rank), *[(2, 2, *[1] * rank) for _ in weights]]
    return name, (shapes, attrs)


def index(*shape):
    return shape, "int64"


# Operands, and the attributes that have no default.
CALLS = dict(
    [
        *(
            (name, ([X], {}))
            for name in (
                *("max", "mean", "median", "min", "prod", "std", "sum", "variance", "argmax"),
                *("argmin", "argsort", "sort", "topk", "cumsum", "cumprod", "nn.softmax"),
                *("nn.log_softmax", "permute_dims", "squeeze", "unique"),
            )
        ),
        *(spatial(f"nn.{kind}_pool{n}d", n) for kind in ("avg", "max") for n in (1, 2, 3)),
        *(spatial(f"nn.adaptive_avg_pool{n}d", n) for n in (1, 2, 3)),
        *(spatial(f"nn.conv{n}d{end}", n, "w") for n in (1, 2, 3) for end in ("", "_transpose")),
        *((f"grad.{kind}_pool2d_backward", ([X, X], {})) for kind in ("avg", "max")),
        *((name, ([[X, X]], {})) for name in ("concat", "stack")),
        ("dequantize", ([(X, "int8"), (4,), ((4,), "int8")], {})),
        ("quantize", ([X, (4,), ((4,), "int8")], {})),
        ("expand_dims", ([X], {"axis": -1})),
        ("flip", ([X], {"axis": -1})),
        ("gather_elements", ([X, index(*X)], {})),
        ("scatter_elements", ([X, index(*X), X], {})),
        ("take", ([(4,), index(2)], {})),
        ("grad.take_backward", ([(2, 3, 4, 2), X, index(2)], {"axis": -1})),
        ("image.resize2d", ([X], {"size": (8, 8)})),
        ("image.resize3d", ([(1, *X)], {"size": (8, 8, 8)})),
        ("nn.batch_norm", ([X, *[(4,)] * 4], {"axis": -1})),
        ("nn.group_norm", ([X, (3,), (3,)], {"num_groups": 1, "channel_axis": 1, "axes": [-1]})),
        ("nn.instance_norm", ([X, (3,), (3,)], {"channel_axis": 1, "axes": [2, -1]})),
        ("nn.layer_norm", ([X, (4,), (4,)], {"axes": -1})),
        ("nn.rms_norm", ([X, (4,)], {})),
        ("nn.pad", ([(4,)], {"pad_width": (1, 1)})),
        ("nn.prelu", ([X, (3,)], {})),
        ("one_hot", ([index(2)], {"on_value": 1.0, "off_value": 0.0, "depth": 3})),
        ("repeat", ([X], {"repeats": 2, "axis": -1})),
        ("tile", ([X], {"repeats": 2})),
        ("reverse_sequence", ([X, index(2)], {})),
        ("slice_scatter", ([X, X], {"start": 0, "end": 2, "step": 1})),
        ("split", ([X], {"indices_or_sections": 2})),
        ("strided_slice", ([X], {"axes": [-1], "begin": [0], "end": [2]})),
        ("vision.multibox_transform_loc", ([(1, 3, 5), (1, 20), (1, 5, 4)], {})),
        *(
            (f"vision.roi_{kind}", ([X, (1, 5)], {"pooled_size": 2, "spatial_scale": 1.0}))
            for kind in ("align", "pool")
        ),
        ("ccl.scatter_from_worker0", ([X], {"num_workers": 2})),
        ("dist.redistribute_replica_to_shard", ([X], {"num_workers": 2, "axis": 0})),
    ]
)
# Their one array lists operands, and is compared as it is written.
IN_PLACE = {"call_tir_inplace", "call_inplace_packed"}
# Their builders have a parameter that shares its name with an attribute of another operator.
NAMESAKES = {
    *("arange", "dynamic_strided_slice", "eye", "eye_like", "hamming_window", "hint_on_device"),
    *("quantize", "dequantize", "nn.prelu", "vision.all_class_non_max_suppression"),
    *("nn.batch_norm", "nn.group_norm", "nn.instance_norm", "nn.layer_norm"),
    *("builtin.alloc_tensor", "memory.alloc_storage", "memory.alloc_tensor", "memory.view"),
    *("vm.alloc_storage", "vm.alloc_tensor"),
}


def builder_of(name):
    path = name.replace("dist.", "distributed.").split(".")
    return functools.reduce(lambda home, part: getattr(home, part, None), path, R)


def program(name):
    operands, attrs = CALLS[name]
    is_listed = isinstance(operands[0], list)
    params = {f"p{at}": each for at, each in enumerate(operands[0] if is_listed else operands)}
    return module(lambda *x: builder_of(name)(*([x] if is_listed else x), **attrs), **params)


def axes_and_arrays(name):
    """The attributes of this kind, by their names and by the types that TVM registers."""
    found = {each for each in find_operator(name).attributes if "axis" in each or "axes" in each}
    is_registered = f"relax.{name}" in REGISTERED
    if key := is_registered and str(tvm.ir.Op.get(f"relax.{name}").attrs_type_key):
        fields = tvm_ffi.core._lookup_or_register_type_info_from_type_key(key).fields
        found |= {str(field.name) for field in fields if "Array" in repr(field.ty)}
    return found


REGISTERED = set(map(str, tvm.ir.Op.list_op_names()))


def test_every_operator_with_an_axis_or_an_array_is_tried_here():
    assert {name for name in operator_names() if axes_and_arrays(name)} == {*CALLS, *IN_PLACE}


def test_an_operator_has_the_attributes_that_its_builder_takes():
    """TVM's registry leaves some out, and a rule would then ignore them unasked."""
    known = {each for name in operator_names() for each in find_operator(name).attributes}
    builders = {name: builder_of(name) for name in operator_names()}
    missing = {
        (name, parameter)
        for name, builder in builders.items()
        for parameter in (inspect.signature(builder).parameters if callable(builder) else ())
        if parameter in known and parameter not in find_operator(name).attributes
    }
    assert {name for name, _ in missing} == NAMESAKES


@pytest.mark.parametrize("name", CALLS)
def test_axes_and_arrays_are_read_by_meaning(name):
    mod = program(name)
    (match,) = assert_matches(is_op(name), mod)
    call = match.root
    assert set(call.attrs) == set(find_operator(name).attributes)
    for attribute in axes_and_arrays(name):
        meaning = meaning_of(call, attribute)
        assert type(meaning) is not Meaning, attribute
        normal = meaning.whole(call.attrs[attribute])
        spellings = [call.attrs[attribute], normal]
        if isinstance(meaning, Axis) and normal is not None:
            axes = normal if isinstance(normal, tuple) else (normal,)
            assert all(0 <= axis < meaning.rank for axis in axes)
            spellings.append([axis - meaning.rank for axis in axes])
        for spelling in spellings:
            assert_matches(is_op(name).has_attr({attribute: spelling}), mod)


@pytest.mark.parametrize("name", CALLS)
def test_a_rule_that_says_nothing_matches_a_call_made_with_the_defaults(name):
    operator = find_operator(name)
    stated = [each for each in operator.attributes if each not in operator.defaults]
    stated += [each for each in CALLS[name][1] if each in operator.attributes]
    pattern = is_op(name).has_attr({each: capture(each) for each in stated})
    assert why_not(rule(pattern)(lambda: None), program(name)).endswith("the rule returned None")


@pytest.mark.parametrize(
    ("call", "attribute", "axis"),
    [
        (lambda x: R.expand_dims(x, -1), "axis", (4,)),
        (lambda x: R.stack([x, x], -1), "axis", 4),
        (lambda x: R.concat([x, x], -1), "axis", 3),
        (lambda x: R.sum(x, -1), "axis", (3,)),
        (lambda x: R.argmax(x, -1), "axis", 3),
        (lambda x: R.one_hot(R.argmax(x, 0), 1.0, 0.0, 5), "axis", 3),
        (lambda x: R.cumsum(R.flatten(x)), "axis", 0),
        (lambda x: R.cumsum(x), "axis", None),
    ],
)
def test_a_negative_axis_counts_from_the_end_of_the_right_tensor(call, attribute, axis):
    pattern = capture("call").has_attr({attribute: capture("axis")})
    assert assert_matches(pattern, module(call, x=X))[-1]["axis"] == axis


def test_an_unknown_rank_is_not_guessed():
    mod = module(lambda x: R.sum(x, -1), x=relax.TensorType(dtype="float32"))
    assert_matches(is_op("sum").has_attr(axis=-1), mod)
    assert_matches(is_op("sum").has_attr(axis=0), mod, count=0)
