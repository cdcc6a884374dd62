"""A program as a Relax module."""

import ast
import itertools

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from regraft import ops
from tests.fuzz.program import assigned, called, names_read

NOTED = []
"""Copies of the tensors that `note` has been called with."""

tvm.register_global_func("fuzz.note", lambda x: NOTED.append(x.numpy()), override=True)
tvm.register_global_func("fuzz.opaque", lambda x: x, override=True)

_NOTE = relax.ExternFunc("fuzz.note")
_EFFECTS = ("note", "check")


def _const(values, dtype, shape=None):
    array = np.array(values, dtype)
    return relax.const(array if shape is None else array.reshape(shape), dtype)


def _reshape(x, shape):
    """`relax.op.reshape` would take a size of zero to mean "as before"."""
    return relax.Call(tvm.ir.Op.get("relax.reshape"), [x, relax.ShapeExpr(shape)])


def _size(size):
    if isinstance(size, int):
        return _const(size, "int64")
    return relax.op.reshape(relax.op.arange(size, size + 1, 1, "int64"), ())


def _declared(shape, dtype, *_, **__):
    return relax.TensorType(shape, dtype)


def _ends_block(statement):
    return isinstance(statement, ast.If | ast.Expr)


class _Translator:
    def __init__(self, uses_dataflow):
        self.builder, self.uses_dataflow = relax.BlockBuilder(), uses_dataflow
        self.parameters = []
        special = {
            "const": _const,
            "size": _size,
            "shape_tensor": lambda x: relax.op.shape_to_tensor(relax.op.shape_of(x)),
            "pack": lambda *fields: relax.Tuple(fields),
            "recast": lambda x, like=None: self.builder.match_cast(
                x, (x if like is None else like).ty
            ),
            "renamed": self._renamed,
            "outlined": self._outlined,
            "opaque": lambda x: relax.call_pure_packed("fuzz.opaque", x, ty_args=x.ty),
            "note": lambda x: relax.Call(_NOTE, [x], ty_args=[relax.TupleType([])]),
            "reshape": _reshape,
            "write_at_nonzero": self._write_at_nonzero,
            "check": lambda: relax.op.assert_op(_const(True, "bool")),
        }
        self.names = vars(relax.op) | special
        self.names |= {"data": _declared, "given": _declared, "ops": ops, "at": np.s_}
        self.names |= {"n": tirx.Var("n", "int64"), "nan": np.nan, "inf": np.inf}
        self.names["scalar"] = lambda value, dtype: relax.prim_value(tirx.const(value, dtype))

    def _renamed(self, x, forgets=False):
        if forgets:
            x = self.builder.match_cast(x, relax.TensorType(None, x.ty.dtype, ndim=x.ty.ndim))
        sizes = [tirx.Var(f"m{axis}", "int64") for axis in range(x.ty.ndim)]
        return self.builder.match_cast(x, relax.TensorType(sizes, x.ty.dtype))

    def _outlined(self, expr):
        """A call of a function of its own that computes `expr`."""
        operands = [v for v in relax.analysis.free_vars(expr) if not tvm.ir.is_prim_expr(v)]
        parameters = [relax.Var(each.name, each.ty) for each in operands]
        renamed = dict(zip(operands, parameters, strict=True))
        body = tvm_ffi.structural_map(expr, (relax.Var, lambda var: renamed.get(var, var)))
        outer = [relax.analysis.tir_vars_in_type(each.ty) for each in self.parameters]
        sizes = {size: None for each in outer for size in each}
        sizes |= {v: None for v in relax.analysis.free_vars(expr) if tvm.ir.is_prim_expr(v)}
        if sizes:
            operands.insert(0, relax.ShapeExpr(list(sizes)))
            parameters.insert(0, relax.Var("sizes", relax.ShapeType(list(sizes))))
        builder = relax.BlockBuilder()
        with builder.function("outlined", parameters, private=True):
            with builder.dataflow():
                result = builder.emit_output(body)
            builder.emit_func_output(result)
        function = relax.utils.copy_with_new_vars(builder.get()["outlined"])
        return self.builder.add_func(function, "outlined")(*operands)

    def _write_at_nonzero(self, x, mask, values):
        """`x[mask] = values`, as TVM's own ONNX importer spells it. There may be spare rows."""
        count, op = tirx.Var("count", "int64"), relax.op
        columns = self.builder.match_cast(op.nonzero(mask), relax.TensorType((1, count), "int64"))
        if values.ty.ndim == x.ty.ndim:
            rows = op.strided_slice(values, [0], [0], [count], [1], assume_inbound=True)
        else:
            rows = op.broadcast_to(values, (count, *values.ty.shape))
        return op.scatter_nd(x, op.permute_dims(columns), rows)

    def evaluate(self, node):
        if isinstance(node, ast.Tuple):
            return relax.Tuple([self.evaluate(each) for each in node.elts])
        return eval(compile(ast.Expression(node), "<program>", "eval"), self.names)

    def declare(self, statement):
        name = assigned(statement)
        self.names[name] = relax.Var(name, self.evaluate(statement.value))
        self.parameters.append(self.names[name])

    def sequence(self, statements):
        """The value of the last of `statements`."""
        self.builder.begin_scope(self.parameters)
        result, blocks, later = assigned(statements[-1]), [], statements
        for is_outside, group in itertools.groupby(statements, _ends_block):
            group = list(group)
            later = later[len(group) :]
            is_dataflow = self.uses_dataflow and not is_outside
            blocks.append(self._block(group, is_dataflow, names_read(*later) | {result}))
        sequence = self.builder.normalize(relax.SeqExpr(blocks, self.names[result]))
        self.builder.end_scope()
        return sequence

    def _block(self, statements, is_dataflow, outputs):
        builder = self.builder
        (builder._begin_dataflow_block if is_dataflow else builder._begin_binding_block)()
        for statement in statements:
            if called(statement) != "cut":
                name = assigned(statement) or "effect"
                emit = builder.emit_output if is_dataflow and name in outputs else builder.emit
                self.names[name] = emit(self._value(statement), name)
        return builder._end_block()

    def _value(self, statement):
        if not isinstance(statement, ast.If):
            return self.evaluate(statement.value)
        arms = map(self.sequence, (statement.body, statement.orelse))
        return relax.If(self.evaluate(statement.test), *arms)


def to_relax(program):
    translator = _Translator(program.settings.dataflow)
    for statement in program.parameters:
        translator.declare(statement)
    parameters, body = translator.parameters, translator.sequence(program.body)
    is_pure = names_read(*program.body).isdisjoint(_EFFECTS)
    main = relax.Function(parameters, body, is_pure=is_pure).with_attr("global_symbol", "main")
    return tvm.IRModule({**dict(translator.builder.get().functions_items()), "main": main})
