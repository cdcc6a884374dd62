"""Tracks sizes during the import: those that the importer computes, and those onnx infers."""

from collections.abc import Callable, Mapping, Sequence

import onnx
import onnx_ir as ir
from tvm import relax

from regraft.frontends.builder import Builder, Expr, PrimExpr, Size, prim, shape_expr
from regraft.frontends.errors import ModelError
from regraft.frontends.onnx.values import Value
from regraft.graph.onnx.inference import output_types
from regraft.graph.onnx.types import element_type

_MOST_SHOWN = 64
_FLOATS = ("bfloat16", "float16", "float32", "float64")


class SizeRecorder(Builder):
    """Remembers how each symbol is defined, and refuses to rely on a check where it must not.

    The importer checks at run time what it assumes, such as that two symbolic sizes are equal and
    neither broadcasts. No such check goes into the ONNX model, so it may assume only what the
    node itself insists on.
    """

    def __init__(self) -> None:
        super().__init__()
        self.may_assume = False
        self.aliases: dict[PrimExpr, Size] = {}
        self.reads: list[tuple[Expr, list[Size]]] = []
        """Tensors of integers, with each of their elements as a difference of two symbols."""

    def body(self, emit: Callable[[], list[Expr]]) -> relax.SeqExpr:
        """All that `emit` emits, and its results. Unlike `build`, this keeps every variable."""
        self.bb._begin_binding_block()
        with self._assumptions:
            results = self.bb.emit(relax.Tuple(self._abandoned_on_error(emit)))
        return relax.SeqExpr([self.bb._end_block()], results)

    def check(self, condition: PrimExpr, always: bool = False) -> None:
        self._assume()

    def recast(self, x: Expr, shape: Sequence[Size]) -> Expr:
        if list(map(str, shape)) != list(map(str, x.ty.shape)):
            self._assume()
        if len(shape) == 1:  # It may be a range of indices, which the rules have to see.
            return self.emit(relax.op.reshape(x, shape_expr(shape)))
        return super().recast(x, shape)

    def _assume(self) -> None:
        if not self.may_assume:
            raise ModelError("its shape depends on which of two sizes is one")

    def named(self, size: Size) -> Size:
        if (symbol := super().named(size)) is not size:
            self.aliases[symbol] = size
        return symbol

    def follows_shapes(self, sizes: Sequence[Size]) -> bool:
        """Whether these sizes are free of integers that are read from tensors."""
        read = _symbols([size for _, elements in self.reads for size in elements])
        return _symbols(sizes).isdisjoint([*read, *self.aliases])

    def read_integers(self, x: Expr) -> list[Size]:
        self.reads.append((x, elements := super().read_integers(x)))
        return elements


def _symbols(sizes: Sequence[Size]) -> set[PrimExpr]:
    return set(relax.analysis.tir_vars_in_type(relax.ShapeType(list(map(prim, sizes)))))


class ShapeTracker:
    """ONNX's names for sizes, and the shapes of the nodes that are not imported."""

    def __init__(self, b: Builder, opsets: Mapping[str, int]) -> None:
        self._b, self._opsets = b, opsets
        self._named: dict[str, Size] = {}

    def learn(self, value: ir.Value, shape: Sequence[Size]) -> None:
        """Note the sizes behind the names in the stated shape of an imported value."""
        for name, size in zip(_stated(value) or (), shape, strict=False):
            if isinstance(name, str):
                self._named.setdefault(name, size)

    def parameter(self, value: ir.Value, inferred: onnx.TypeProto | None = None) -> Value | None:
        """A stand-in for a value that is not imported, if its type and rank are known."""
        candidates = [value] if inferred is None else [_typed(inferred), value]
        dtype = next(filter(None, map(dtype_of, candidates)), None)
        shapes = [shape for each in candidates if (shape := _stated(each)) is not None]
        if dtype is None or not shapes:
            return None
        shapes = [shape for shape in shapes if len(shape) == len(shapes[0])]
        sizes = [self._size(options) for options in zip(*shapes, strict=True)]
        param = self._b.parameter(value.name or "value", sizes, dtype)
        self._b.bb.begin_scope([param])  # So that TVM knows its sizes not to be negative.
        self.learn(value, sizes)
        return Value.of(param)

    def _size(self, options: Sequence[int | str | None]) -> Size:
        size = next((each for each in options if each is not None), None)
        if isinstance(size, int):
            return size
        if size is None:
            return self._b.symbol("size")
        if size not in self._named:
            self._named[size] = self._b.symbol(size)
        return self._named[size]

    def inferred(
        self, proto: onnx.NodeProto, inputs: Sequence[Value | None]
    ) -> dict[str, onnx.TypeProto]:
        """The types of a node's outputs, in terms of the sizes of its inputs."""
        known = {name: x for name, x in zip(proto.input, inputs, strict=True) if x is not None}
        data = {
            name: onnx.numpy_helper.from_array(x.constant, name)
            for name, x in known.items()
            if x.constant is not None and x.constant.size <= _MOST_SHOWN
        }
        try:
            schema = onnx.defs.get_schema(proto.op_type, self._opsets[proto.domain], proto.domain)
            types = {name: self._type(x) for name, x in known.items()}
            return output_types(schema, proto, types, data, self._opsets)
        except Exception:  # No schema, or an input of unknown type. What the model states remains.
            return {}

    def _type(self, value: Value) -> onnx.TypeProto:
        shape = [size if isinstance(size, int) else f"regraft:{size}" for size in value.shape]
        self._named |= {
            n: size for n, size in zip(shape, value.shape, strict=True) if isinstance(n, str)
        }
        return onnx.helper.make_tensor_type_proto(element_type(value.dtype), shape)


def _typed(ty: onnx.TypeProto) -> ir.Value:
    return ir.serde.deserialize_value_info_proto(onnx.ValueInfoProto(type=ty), None)


def dtype_of(value: ir.Value) -> str | None:
    """The element type of a tensor, if the rules can work with it."""
    if not isinstance(value.type, ir.TensorType) or not value.dtype or value.dtype.is_string():
        return None
    dtype = value.dtype.numpy()
    return str(dtype) if str(dtype) in _FLOATS or dtype.kind in "biu" else None


def _stated(value: ir.Value) -> list[int | str | None] | None:
    if value.shape is None:
        return None
    return [
        (size if size >= 0 else None)
        if isinstance(size, int)
        else (size.value or "").strip("?") or None
        for size in value.shape
    ]
