"""The CPU kernel that prepares an operator's indices: wrapped, checked, one row for each point."""

from dataclasses import dataclass, replace

from tvm import tirx

from regraft.indexing.access import Outside, Tensor, extents, flatten
from regraft.indexing.integers.algebra import Symbol, product
from regraft.indexing.operations import Gather, Operation
from regraft.indexing.reference import Bounds, fault_message
from regraft.indexing.tensors.layouts import used
from regraft.kernels.addressing import Scope, Signature
from regraft.kernels.ascend.table import Step
from regraft.kernels.code import Code, int64
from regraft.kernels.cpu.loops import nest
from regraft.kernels.cpu.stack import StackCode
from regraft.kernels.cpu.support import raise_error, with_support, wrapping_sum
from regraft.kernels.settings import Settings

NOWHERE = -(2**63)
"""The first coordinate of a point that misses its tensor. The shim sends no such point."""


@dataclass(frozen=True)
class Locate(Gather):
    """Finds where the points of `source`, an access of `whole`, lie. It reads only indices."""

    whole: Operation
    step: Step

    @staticmethod
    def of(step: Step, whole: Operation) -> "Locate":
        points, coordinates = step.layout.points, step.layout.coordinates
        shape = (product(extents(points)), len(coordinates))
        return Locate(shape, points, step.access, whole, step)

    @property
    def dtype(self) -> str:
        return "int64"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.index_tensors

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return self.whole.symbols

    def kernel(self, bounds: Bounds) -> tirx.PrimFunc:
        signature, code = Signature(self, Settings(bounds)), StackCode()
        outer = replace(signature.scope, wrapping_sum=wrapping_sum)
        # In an empty nest no index is wrong, and none may even be read.
        for has_work in code.either(outer.value(self.whole.iterations) > 0):
            if has_work and bounds == "error":
                self._check(code, outer)
            with nest(code, outer, self.loops) as scope:
                row = scope.value(flatten(self.loops, extents(self.loops)) * self.shape[1])
                for is_inside in code.either(scope.is_valid(self.source)) if has_work else [False]:
                    for at, index in enumerate(self.step.layout.coordinates):
                        value = scope.value(index) if is_inside else int64(NOWHERE)
                        code.store(signature.result, row + int64(at), value)
        return signature.function(with_support(code.finish()))

    def _check(self, code: Code, outer: Scope) -> None:
        for guard in (each for each in self.source.guards if each.outside is not Outside.SKIP):
            form = fault_message(guard, self.source, "%lld", "%lld")
            loops = used(self.whole.loops, guard)
            with nest(code, outer, loops) as scope, code.when(scope.is_fault(guard)):
                raise_error(code, "IndexError", form, *map(scope.value, guard.parts))
