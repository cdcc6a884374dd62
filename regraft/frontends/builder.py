"""Builds an imported function, and keeps what is known about its symbolic sizes."""

import contextlib
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import tvm
import tvm_ffi
from tvm import IRModule, relax, tirx

from regraft.frontends.errors import ModelError
from regraft.graph.sizes import SizeContext
from regraft.indexing.operations import Gather
from regraft.rewrites.embedded import embedded
from regraft.tvm_helpers.expressions import parts_of, take_apart
from regraft.tvm_helpers.tensors import tensor_of

Expr: TypeAlias = relax.Expr
PrimExpr: TypeAlias = tvm.ir.Expr
Size: TypeAlias = int | PrimExpr

# No tensor is longer. Telling the prover so keeps its arithmetic from overflowing.
LONGEST = 2**48
_MOST_SYMBOLS = 3
_MOVES = {
    *("broadcast_to", "call_tir", "concat", "expand_dims", "flip", "gather_nd", "permute_dims"),
    *("reshape", "squeeze", "strided_slice", "take", "tile", "zeros"),
}


def dims(x: Expr) -> list[Size]:
    if not isinstance(getattr(x.ty, "shape", None), relax.ShapeExpr):
        raise ModelError(f"a tensor of known shape is needed, not {x.ty}")
    return [int(size) if isinstance(size, tirx.IntImm) else size for size in x.ty.shape.values]


def dtype_of(x: Expr) -> str:
    return str(x.ty.dtype.dtype)


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_float8(dtype: str) -> bool:
    return dtype.startswith("float8")


def same(a: Size, b: Size) -> bool:
    """Whether TVM's type inference will see that two sizes are equal."""
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return bool(tvm.sym.Analyzer().can_prove_equal(prim(a), prim(b)))


def equal(a: Size, b: Size) -> bool | PrimExpr:
    """The condition that two sizes are equal, which `==` on symbols does not build."""
    return a == b if isinstance(a, int) and isinstance(b, int) else tirx.EQ(prim(a), prim(b))


def prim(size: Size) -> PrimExpr:
    if isinstance(size, bool):
        return tirx.const(size, "bool")
    return tirx.IntImm("int64", size) if isinstance(size, int) else size


def shape_expr(shape: Sequence[Size]) -> Expr:
    return relax.ShapeExpr([prim(size) for size in shape])


def constant(value: Any, dtype: str) -> Expr:
    return relax.const(tensor_of(np.asarray(value).astype(dtype, order="C", copy=False)))


def with_name(weights: Expr, name: str) -> Expr:
    """A constant with the name that its model gave it, which reports show."""
    return tvm.ir.GenericConst(
        weights.value, weights.ty, tvm.ir.Span(tvm.ir.SourceName(name), 0, 0, 0, 0)
    )


def _symbols_in(size: Size) -> list[PrimExpr]:
    """The symbols in a size, each as often as it occurs."""
    symbols: list[PrimExpr] = []
    if not isinstance(size, int):
        tvm_ffi.structural_walk(size, (tvm.ir.Var, symbols.append))
    return symbols


def _uses(binding: relax.Binding) -> list[relax.Var]:
    return list(relax.analysis.free_vars(binding.value))


def _refuse_arithmetic_on_float8(function: relax.Function) -> None:
    """Refuses arithmetic on 8-bit floats, which TVM would wrap in its faulty casts."""
    for call in parts_of(function, relax.Call):
        name, operands = take_apart(call)
        if name in _MOVES or (name == "scatter_nd" and call.attrs.reduction == "update"):
            continue
        for x in (call, *operands):
            if isinstance(x.ty, relax.TensorType) and is_float8(dtype_of(x)):
                raise ModelError(
                    f"{dtype_of(x)} can be cast, read and written, but not used in {name}"
                )


class Builder:
    """Emits the bindings of `main`. Whatever the result does not need is dropped at the end."""

    def __init__(self) -> None:
        self.bb = relax.BlockBuilder()
        self.params: list[relax.Var] = []
        self._prover = tvm.sym.Analyzer()
        self._assumptions = contextlib.ExitStack()
        self._memo: dict[Hashable, Any] = {}
        self._names: set[str] = set()
        self._checks: dict[relax.Var, list[PrimExpr]] = {}
        self._sinks: dict[relax.Var, Expr] = {}
        self._symbols_defined_by: dict[relax.Var, list[PrimExpr]] = {}

    def symbol(self, name: str) -> PrimExpr:
        """A new size, which like every symbol in a Relax shape is never negative."""
        symbol = tirx.Var(self._unique(name), "int64")
        self._prover.update(symbol, tvm.sym.ConstIntBound(0, LONGEST))
        return symbol

    def parameter(self, name: str, shape: Sequence[Size], dtype: str) -> relax.Var:
        param = relax.Var(self._unique(name), relax.TensorType(shape_expr(shape), dtype))
        self.params.append(param)
        return param

    def build(self, body: Callable[[], Sequence[Expr]]) -> IRModule:
        """The module whose `main` returns what `body` emits: one tensor, or a tuple of several."""
        # A dataflow block cannot hold an `if`, so the blocks are formed afterwards.
        with self.bb.function("main", self.params), self._assumptions:
            results = self._abandoned_on_error(body)
            single = len(results) == 1
            self.bb.emit_func_output(self.bb.emit(results[0] if single else relax.Tuple(results)))
        mod = self.bb.get()
        mod["main"] = self._pruned(mod["main"])
        _refuse_arithmetic_on_float8(mod["main"])
        mod = relax.transform.ConvertToDataflow(min_size=1)(mod)
        return relax.transform.DeadCodeElimination()(mod)

    def emit(self, expr: Expr) -> Expr:
        expr = self.bb.normalize(expr)
        is_leaf = isinstance(expr, tvm.ir.Var | tvm.ir.GenericConst | relax.Tuple)
        return expr if is_leaf else self.bb.emit(expr)

    def emit_loops(self, name: str, describe: Callable[..., Gather], *tensors: Expr) -> Expr:
        """Emits an operator that Relax lacks. `describe` writes it in the loop IR."""
        return self.emit(embedded(self.bb, name, describe, *tensors))

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """The result of `make`, shared with earlier calls that are still in scope."""
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def simplify(self, size: Size) -> Size:
        """The simplest form of a size or a condition: an int or a bool when it is constant."""
        if isinstance(size, int):
            return size
        size = self._prover.simplify(size)
        if not isinstance(size, tirx.IntImm):
            return size
        return bool(size.value) if str(size.ty.dtype) == "bool" else int(size)

    def proves(self, condition: bool | PrimExpr) -> bool:
        if isinstance(condition, bool):
            return condition
        return bool(self._prover.can_prove(condition))

    def refutes(self, condition: bool | PrimExpr) -> bool:
        return self.proves(not condition if isinstance(condition, bool) else tirx.Not(condition))

    def choose(self, condition: bool | PrimExpr, yes: Size, no: Size) -> Size:
        if self.proves(condition):
            return self.simplify(yes)
        if self.refutes(condition):
            return self.simplify(no)
        return self.simplify(tirx.Select(condition, prim(yes), prim(no)))

    def least(self, a: Size, b: Size) -> Size:
        if self.proves(a <= b):
            return self.simplify(a)
        return self.simplify(b if self.proves(b <= a) else tirx.min(prim(a), prim(b)))

    def most(self, a: Size, b: Size) -> Size:
        if self.proves(a >= b):
            return self.simplify(a)
        return self.simplify(b if self.proves(b >= a) else tirx.max(prim(a), prim(b)))

    def require(self, condition: bool | PrimExpr, always: bool = False) -> None:
        """Check a condition on sizes when the function runs, and rely on it from here on.

        Without `always`, the check is dropped if the result needs none of its symbols.
        """
        if self.refutes(condition):
            shown = "" if isinstance(condition, bool) else f": {condition}"
            raise ModelError(f"the model's own check on its sizes fails{shown}")
        if not self.proves(condition):
            self.check(condition, always)
            self._assumptions.enter_context(self._prover.constraint_scope(condition))

    def check(self, condition: PrimExpr, always: bool = False) -> None:
        """Emits a check as a `match_cast`, which unlike `assert_op` works in a saved library."""
        verdict = self.bb.emit(shape_expr([tirx.Select(condition, prim(1), prim(0))]))
        checked = self.bb.match_cast(verdict, relax.ShapeType([prim(1)]), "required")
        self._checks[checked] = [] if always else _symbols_in(condition)

    def keep(self, x: Expr) -> None:
        """Has `x` computed even if no result needs it, since computing it may raise an error."""
        if isinstance(x, relax.Var):
            vague = relax.TensorType(dtype=dtype_of(x))
            self._sinks[self.bb.match_cast(x, vague, "unused")] = x

    def conform(self, x: Expr, shape: Sequence[Size]) -> Expr:
        """`x`, with a shape that is checked when the function runs unless it is evident now."""
        found = dims(x)
        pairs = list(zip(found, shape, strict=False))
        if len(found) != len(shape) or any(self.refutes(equal(a, b)) for a, b in pairs):
            raise ModelError(f"the shapes {found} and {list(shape)} do not match")
        if all(same(a, b) for a, b in pairs):
            return x
        # Rules see through a reshape, but not through a check.
        if all(self.always_equal(a, b) for a, b in pairs):
            return self.emit(relax.op.reshape(x, shape_expr(shape)))
        return self.recast(x, shape)

    def follows_inputs(self, size: Size) -> bool:
        """Whether a size depends only on the shapes of the parameters, not on their elements."""
        if isinstance(size, int):  # Only saves time.
            return True
        stated = {each for param in self.params for each in dims(param)}
        return stated.issuperset(_symbols_in(size))

    def always_equal(self, a: Size, b: Size) -> bool:
        """Whether two sizes are provably equal. TVM's prover alone misses `n * m == m * n`."""
        if isinstance(a, int) and isinstance(b, int):
            return a == b
        scope = SizeContext([relax.ShapeType(_symbols_in(a) + _symbols_in(b))])
        return scope.index(prim(a)) == scope.index(prim(b)) or self.proves(equal(a, b))

    def recast(self, x: Expr, shape: Sequence[Size]) -> Expr:
        """`x` behind a check of its shape that TVM neither removes nor fuses across."""
        # TVM reads a direct cast from `m` to `n` as a definition of `n`, and drops the check.
        erased = self.bb.match_cast(x, relax.TensorType(ndim=len(shape), dtype=dtype_of(x)))
        return self.bb.match_cast(erased, relax.TensorType(shape_expr(shape), dtype_of(x)))

    def shaped(self, x: Expr) -> Expr:
        """`x`, with new symbols for its sizes if they are known only when the function runs."""
        if not isinstance(x.ty, relax.TensorType) or isinstance(x.ty.shape, relax.ShapeExpr):
            return x
        if x.ty.ndim < 0:
            raise ModelError("the rank of the result depends on the data")
        shape = [self.symbol("size") for _ in range(x.ty.ndim)]
        return self._defining(shape, x, relax.TensorType(shape, dtype_of(x)))

    def shortened(self, size: Size) -> Size:
        """The size, or a new symbol for it if proofs about it would take minutes."""
        return self.named(size) if len(_symbols_in(size)) > _MOST_SYMBOLS else size

    def named(self, size: Size) -> Size:
        """A symbol for a non-negative size, so that later shapes do not repeat its expression."""
        if isinstance(size, int | tvm.ir.Var):
            return size
        named: Size = self.once((str(size), *_symbols_in(size)), lambda: self._name(size))
        return named

    def _name(self, size: Size) -> Size:
        symbol = self.symbol("size")
        if self.proves(size <= 1):  # It may have to broadcast.
            self._assumptions.enter_context(self._prover.constraint_scope(symbol <= 1))
        # TVM's passes move a shape into the cast that reads it, where its VM does not compute it.
        opaque = relax.op.call_pure_packed(
            "vm.builtin.copy", shape_expr([size]), ty_args=relax.ShapeType(ndim=1)
        )
        self._defining([symbol], self.bb.emit(opaque), relax.ShapeType([symbol]))
        return symbol

    def read_sizes(self, x: Expr, name: str = "size") -> list[Size]:
        """A symbol for each element of a small tensor of integers that are not negative."""
        sizes = [self.symbol(name) for _ in range(np.prod(dims(x), dtype=int))]
        if dtype_of(x) != "int64":
            x = relax.op.astype(x, "int64")
        flat = self.emit(relax.op.reshape(x, shape_expr([len(sizes)])))
        self._defining(sizes, relax.op.tensor_to_shape(flat), relax.ShapeType(sizes))
        return sizes

    def read_integers(self, x: Expr) -> list[Size]:
        """Like `read_sizes` for integers of either sign, each the difference of two symbols."""
        x = self.emit(relax.op.astype(x, "int64"))
        # Exporters write "to the end" as the largest int64, on which arithmetic would overflow.
        zero, longest = constant(0, "int64"), constant(LONGEST, "int64")
        above = relax.op.minimum(relax.op.maximum(x, zero), longest)
        below = relax.op.negative(
            relax.op.maximum(relax.op.minimum(x, zero), constant(-LONGEST, "int64"))
        )
        parts = (
            self.read_sizes(self.emit(above), "plus"),
            self.read_sizes(self.emit(below), "minus"),
        )
        return [plus - minus for plus, minus in zip(*parts, strict=True)]

    def branch(
        self, condition: Expr, yes: Callable[[], list[Expr]], no: Callable[[], list[Expr]]
    ) -> list[Expr]:
        """The results of one of two bodies, chosen by a tensor that holds one bool."""
        flag = self.emit(relax.op.reshape(relax.op.astype(condition, "bool"), shape_expr([])))
        results = self.bb.emit(relax.If(flag, self._arm(yes), self._arm(no)))
        return [self.shaped(self.emit(results[i])) for i in range(len(results.ty.fields))]

    def _arm(self, body: Callable[[], list[Expr]]) -> Expr:
        self.bb._begin_binding_block()
        with self._inner_scope():
            results = self.bb.emit(relax.Tuple(self._abandoned_on_error(body)))
            bindings = list(self.bb._end_block().bindings)
            used = {x for each in bindings if each.var not in self._sinks for x in _uses(each)}
            kept = [each for each in bindings if self._sinks.get(each.var) not in used]
        return relax.SeqExpr([relax.BindingBlock(kept)], results)

    def _abandoned_on_error(self, body: Callable[[], Sequence[Expr]]) -> Sequence[Expr]:
        """Runs `body`, and closes the block if it raises, since TVM warns of an open one."""
        try:
            return body()
        except Exception:
            self.bb._end_block()
            raise

    @contextlib.contextmanager
    def _inner_scope(self) -> Iterator[None]:
        outer = self._memo, self._assumptions, self._sinks
        self._memo, self._sinks = dict(self._memo), {}
        with contextlib.ExitStack() as self._assumptions:
            yield
        self._memo, self._assumptions, self._sinks = outer

    def _defining(self, symbols: list[PrimExpr], value: Expr, ty: tvm.ir.Type) -> Expr:
        var = self.bb.match_cast(value, ty)
        self._symbols_defined_by[var] = symbols
        return var

    def _unique(self, name: str) -> str:
        stem = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
        unique, count = stem, 0
        while unique in self._names:
            count += 1
            unique = f"{stem}_{count}"
        self._names.add(unique)
        return unique

    def _pruned(self, function: relax.Function) -> relax.Function:
        """Removes the bindings that nothing uses. TVM's own pass keeps every `match_cast`."""
        bindings = [binding for block in function.body.blocks for binding in block.bindings]
        live = {function.body.body}
        tvm_ffi.structural_walk([param.ty for param in self.params], (tvm.ir.Var, live.add))
        kept = self._needed(bindings, live)
        while checks := (self._checks_on(live) - live) or self._unused(live):
            live |= checks
            kept = self._needed(bindings, live)
        body = relax.SeqExpr([relax.BindingBlock(kept)], function.body.body)
        return relax.Function(
            function.params, self.bb.normalize(body), function.ret_ty, attrs=function.attrs
        )

    def _checks_on(self, live: set[Expr]) -> set[Expr]:
        return {var for var, on in self._checks.items() if not on or live.intersection(on)}

    def _unused(self, live: set[Expr]) -> set[Expr]:
        """The casts that `keep` added, for tensors that nothing else uses."""
        return {sink for sink, x in self._sinks.items() if x not in live}

    def _needed(self, bindings: list[relax.Binding], live: set[Expr]) -> list[relax.Binding]:
        """The bindings that `live` depends on. It grows by all the variables that they use."""
        kept = []
        for binding in reversed(bindings):
            defined = self._symbols_defined_by.get(binding.var, ())
            if binding.var in live or live.intersection(defined):
                kept.append(binding)
                tvm_ffi.structural_walk([binding.value, binding.var.ty], (tvm.ir.Var, live.add))
        return kept[::-1]
