"""ONNX's operators, each with the attributes and defaults of all its versions."""

import functools
import importlib.util
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import helper, numpy_helper
from onnx.defs import OpSchema

from regraft.graph.operators import Operator, unknown_name

_COMMUTATIVE = frozenset(
    [
        *("Add", "Mul", "Max", "Min", "Sum", "Mean", "Equal"),
        *("And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
    ]
)
_HAVE_PARAMETERS = (
    *("Clip", "CumSum", "DFT", "Dropout", "Expand", "Pad", "Reduce", "Reshape", "Resize"),
    *("Slice", "Split", "Squeeze", "Tile", "TopK", "Trilu", "Unsqueeze", "Upsample"),
)
"""Their inputs after the first can be read as attributes, as most were in earlier opsets."""

_PARAMETER_DEFAULTS = {
    "constant_value": 0,
    "k": 0,
    "ratio": 0.5,
    "training_mode": False,
    "axis": -2,
}
_RENAMED = {("Pad", "value"): "constant_value", ("Pad", "paddings"): "pads"}
_UNSTATED = {
    ("Clip", "min"): None,
    ("Clip", "max"): None,
    ("Resize", "coordinate_transformation_mode"): "asymmetric",
    ("Resize", "nearest_mode"): "simple",
    ("RoiAlign", "coordinate_transformation_mode"): "output_half_pixel",
}
"""What an operator did in its first versions, where no schema's default says so."""

_OPTIONAL = OpSchema.FormalParameterOption.Optional
_VARIADIC = OpSchema.FormalParameterOption.Variadic


@dataclass(frozen=True)
class Formal:
    """An input of an operator. Those of one `group` have one dtype, if they are homogeneous."""

    name: str
    group: str
    dtypes: tuple[str, ...]
    is_optional: bool
    is_homogeneous: bool


@dataclass(frozen=True, eq=False)
class Version:
    """One definition of an operator. The schema's own fields are slow to read."""

    schema: OpSchema
    formals: Sequence[Formal]
    positions: Mapping[str, int]
    """Where each input is, by its name in lower case."""
    attributes: Mapping[str, OpSchema.Attribute]
    """By their newest names."""
    implied: Mapping[str, Any]
    """What each attribute of any version is, for a node that does not state it."""
    unusual: frozenset[str]
    """The attributes for which that is not the operator's default."""
    gives_tuple: bool


@dataclass(frozen=True, eq=False)
class OnnxOperator(Operator):
    domain: str = ""
    op_type: str = ""
    versions: tuple[Version, ...] = ()
    """The newest first. Empty if no schema is known."""

    is_onnx = True
    _insignificant = frozenset(["consumed_inputs", "is_test", "num_outputs"])

    def __hash__(self) -> int:
        return hash(self.name)

    @functools.cached_property
    def may_have_graphs(self) -> bool:
        kinds = {x.type for each in self.versions for x in each.attributes.values()}
        return self.is_open or bool(kinds & {OpSchema.AttrType.GRAPH, OpSchema.AttrType.GRAPHS})

    def version(self, opset: int) -> Version | None:
        return next((each for each in self.versions if each.schema.since_version <= opset), None)


def standard(domain: str) -> str:
    """The usual name of a domain: "" for the standard one, which is also called "ai.onnx"."""
    return "" if domain == "ai.onnx" else domain


def find_onnx_operator(op_type: str, domain: str = "") -> OnnxOperator:
    """The operator that a user names. In a domain that onnx defines, it has to exist."""
    operator = operator_of(op_type, domain)
    if operator.is_open and (
        known := [x for home, x in _onnx_schemas() if home == operator.domain]
    ):
        raise ValueError(unknown_name("ONNX operator", op_type, known))
    return operator


@functools.cache
def operator_of(op_type: str, domain: str) -> OnnxOperator:
    key = standard(domain), op_type
    name = ".".join(key).removeprefix(".")
    schemas = _onnx_schemas().get(key) or list(map(_converted, _contrib_schemas().get(key, ())))
    schemas = sorted(schemas, key=lambda each: -each.since_version)
    if not schemas:
        return OnnxOperator(name, is_open=True, domain=key[0], op_type=op_type)
    has_parameters = name in _HAVE_PARAMETERS or name.startswith("Reduce")
    parameters = {x.name.lower(): x for x in schemas[0].inputs[1:] if has_parameters}
    attributes, defaults = _attributes_of(schemas)
    for key_name, formal in parameters.items():
        defaults.pop(key_name, None)
        if formal.option == _OPTIONAL:
            defaults[key_name] = _PARAMETER_DEFAULTS.get(key_name)
    names = tuple(dict.fromkeys([*parameters, *attributes]))
    return OnnxOperator(
        name,
        names,
        defaults,
        tensor_count=1 if parameters else None,
        parameters=tuple(parameters),
        is_commutative=name in _COMMUTATIVE,
        domain=key[0],
        op_type=op_type,
        versions=tuple(_version(schema, names, defaults) for schema in schemas),
    )


def _own_attributes(schema: OpSchema) -> dict[str, OpSchema.Attribute]:
    return {_RENAMED.get((schema.name, name), name): x for name, x in schema.attributes.items()}


def _attributes_of(schemas: Sequence[OpSchema]) -> tuple[list[str], dict[str, Any]]:
    """The attributes of all versions, each with its default in the newest version that has it."""
    newest = {name: x for each in reversed(schemas) for name, x in _own_attributes(each).items()}
    defaults = {name: _default(x) for name, x in newest.items() if not x.required}
    return sorted(newest), defaults


def _version(schema: OpSchema, names: Sequence[str], defaults: Mapping[str, Any]) -> Version:
    own, inputs = _own_attributes(schema), list(map(_formal, schema.inputs))
    implied = {name: defaults.get(name) for name in names}
    implied |= {name: _default(x) for name, x in own.items() if x.default_value.name}
    for (op_type, name), value in _UNSTATED.items():
        if op_type == schema.name and (value is None or name not in own):
            implied[name] = value
    positions = {each.name.lower(): at for at, each in enumerate(inputs)}
    gives_tuple = schema.min_output > 1 or any(x.option == _VARIADIC for x in schema.outputs)
    unusual = frozenset(name for name in names if implied[name] != defaults.get(name))
    return Version(schema, inputs, positions, own, implied, unusual, gives_tuple)


def _formal(each: OpSchema.FormalParameter) -> Formal:
    names = (re.fullmatch(r"tensor\((\w+)\)", spelling) for spelling in each.types)
    numbers = sorted(onnx.TensorProto.DataType.Value(name[1].upper()) for name in names if name)
    dtypes = tuple(str(helper.tensor_dtype_to_np_dtype(number)) for number in numbers)
    return Formal(each.name, each.type_str, dtypes, each.option == _OPTIONAL, each.is_homogeneous)


def _default(attribute: OpSchema.Attribute) -> Any:
    return plain_attribute(attribute.default_value) if attribute.default_value.type else None


def stated_attributes(node: onnx.NodeProto) -> dict[str, Any]:
    """The attributes that a node states, by their newest names."""
    op = node.op_type
    return {_RENAMED.get((op, x.name), x.name): plain_attribute(x) for x in node.attribute}


def plain_attribute(attribute: onnx.AttributeProto) -> Any:
    """An attribute as numbers, strings and tuples. A tensor of one element is a NumPy scalar."""
    if attribute.ref_attr_name:
        return attribute
    if attribute.type == attribute.INTS:  # Only saves time.
        return tuple(attribute.ints[:])
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto) and value.dims == [1] and not value.external_data:
        return numpy_helper.to_array(value)[0]
    return tuple(map(_decoded, value)) if isinstance(value, list) else _decoded(value)


def _decoded(item: Any) -> Any:
    try:
        return item.decode() if isinstance(item, bytes) else item
    except UnicodeDecodeError:
        return item


def attribute_names() -> set[str]:
    """The attributes of all the operators that onnx defines."""
    return {name for key in _onnx_schemas() for name in operator_of(key[1], key[0]).attributes}


def _by_name(schemas: Sequence[Any]) -> dict[tuple[str, str], list[Any]]:
    found = defaultdict(list)
    for each in schemas:
        found[each.domain, each.name].append(each)
    return dict(found)


@functools.cache
def _onnx_schemas() -> dict[tuple[str, str], list[OpSchema]]:
    return _by_name(onnx.defs.get_all_schemas_with_history())


@functools.cache
def _contrib_schemas() -> dict[tuple[str, str], list[Any]]:
    """The schemas of domains such as `com.microsoft`, which only ONNX Runtime publishes."""
    if importlib.util.find_spec("onnxruntime") is None:
        return {}
    from onnxruntime.capi import _pybind_state

    return _by_name(_pybind_state.get_all_operator_schema())


def _converted(schema: Any) -> OpSchema:
    """A schema of ONNX Runtime's as one of onnx's."""

    def formal(each: Any) -> OpSchema.FormalParameter:
        option = getattr(OpSchema.FormalParameterOption, each.option.name)
        return OpSchema.FormalParameter(
            each.name, each.typeStr, param_option=option, is_homogeneous=each.isHomogeneous
        )

    def attribute(each: Any) -> OpSchema.Attribute:
        if (default := onnx.AttributeProto.FromString(each._default_value)).type:
            return OpSchema.Attribute(each.name, default)
        kind = getattr(OpSchema.AttrType, each.type.name)
        return OpSchema.Attribute(each.name, kind, required=each.required)

    return OpSchema(
        schema.name,
        schema.domain,
        schema.since_version,
        inputs=list(map(formal, schema.inputs)),
        outputs=list(map(formal, schema.outputs)),
        type_constraints=[
            (each.type_param_str, each.allowed_type_strs, "") for each in schema.type_constraints
        ],
        attributes=list(map(attribute, schema.attributes.values())),
    )
