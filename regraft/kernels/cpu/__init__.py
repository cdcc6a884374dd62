"""Kernels for LLVM targets."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tvm import tirx
from tvm.target import Target

from regraft.indexing.access import extents, flatten
from regraft.indexing.algebra import product
from regraft.indexing.axes import axis_of
from regraft.indexing.operations import Operation, Scatter
from regraft.indexing.reference import OUT_OF_RANGE
from regraft.kernels.addressing import Scope, Signature
from regraft.kernels.code import Code, Expr, int64
from regraft.kernels.elements import Element
from regraft.kernels.settings import Kernel, Settings


def build(operation: Operation, target: Target, settings: Settings) -> Kernel:
    signature, code = Signature(operation, settings), Code()
    outer, result = signature.scope, signature.result
    if settings.bounds == "error":
        _check(code, outer, operation)
    if not isinstance(operation, Scatter):
        with _nest(code, outer, operation) as scope:
            offset = flatten(operation.loops, extents(operation.loops))
            code.store(result, scope.value(offset), scope.read(operation.source))
        return Kernel(signature.function(code.finish()), "serial")
    if operation.base is not None and not settings.in_place:
        with code.loop("i", outer.value(product(operation.shape))) as i:
            at = i if operation.copies_base else int64(0)
            code.store(result, i, tirx.BufferLoad(outer.buffers[operation.base], [at]))
    with _nest(code, outer, operation) as scope, code.when(scope.is_valid(operation.target)):
        old, new = scope.load(operation.target), scope.update(operation, _multiply)
        combined = Element(operation.dtype).combine(operation.reduction, old, new)
        code.store(result, scope.value(operation.target.offset), combined)
    return Kernel(signature.function(code.finish()), "serial")


@contextmanager
def _nest(code: Code, scope: Scope, operation: Operation) -> Iterator[Scope]:
    with ExitStack() as stack:
        yield scope.given(
            (loop, stack.enter_context(code.loop(str(loop), scope.value(loop.extent))))
            for loop in operation.loops
        )


def _multiply(left: Expr, right: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(left.ty, "llvm.arithmetic.fence", tirx.Mul(left, right))


def _check(code: Code, outer: Scope, operation: Operation) -> None:
    for access in operation.accesses:
        for guard in access.guards:
            with _nest(code, outer, operation) as scope, code.when(scope.is_fault(guard)):
                text = tirx.address_of(tirx.BufferLoad(code.local("message", "uint8", 128), [0]))
                form = OUT_OF_RANGE.format(index="%lld", axis=axis_of(guard, access), size="%lld")
                values = scope.value(guard.index), scope.value(guard.size)
                code.run(tirx.call_extern("int32", "snprintf", text, int64(128), form, *values))
                raised = "TVMFFIErrorSetRaisedFromCStr"
                code.run(tirx.call_extern("void", raised, "IndexError", text))
                code.run(tirx.tvm_throw_last_error())
