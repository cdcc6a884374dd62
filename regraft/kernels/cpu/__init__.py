"""Kernels for LLVM targets. `schedules/` chooses how a nest runs, and `emit/` writes that."""

from collections.abc import Mapping

from tvm.target import Target

from regraft.indexing.access import Tensor
from regraft.indexing.fusion.processor import Processor, costing_for
from regraft.indexing.integers.algebra import Symbol
from regraft.indexing.operations import Operation
from regraft.indexing.ordering import Ordering
from regraft.indexing.reference import Array
from regraft.kernels.backend import Backend, NewConstant
from regraft.kernels.cpu.machine import Machine
from regraft.kernels.cpu.nests import build_nest
from regraft.kernels.cpu.ordering import build_ordering
from regraft.kernels.cpu.packing import Packer
from regraft.kernels.cpu.schedules.tiling import Tile
from regraft.kernels.settings import Kernel, Settings

_WIDE = 1024


class CpuBackend(Backend):
    has_dense_kernels = True
    is_in_host_memory = True
    maps_weights = True

    @staticmethod
    def accepts(target: Target) -> bool:
        return bool(target.kind.name == "llvm")

    @property
    def processor(self) -> Processor:
        return _processor_of(Machine.of(self.target))

    def kernel(self, operation: Operation, settings: Settings) -> Kernel:
        return build(operation, self.target, settings)

    @property
    def runs_orderings(self) -> bool:
        return True

    def ordering_kernel(self, ordering: Ordering, settings: Settings) -> Kernel:
        return build(ordering, self.target, settings)

    def with_weights_packed(
        self, operation: Operation, weights: Mapping[Tensor, Array], constant: NewConstant
    ) -> Operation:
        if isinstance(operation, Ordering) or operation.is_move or not weights:
            return operation
        return Packer(weights, constant, Machine.of(self.target)).packed(operation)


def build(
    operation: Operation, target: Target, settings: Settings, machine: Machine | None = None
) -> Kernel:
    machine = machine or Machine.of(target)
    with costing_for(_processor_of(machine)):
        if isinstance(operation, Ordering):
            return build_ordering(operation, settings, machine)
        return build_nest(operation, settings, machine)


def _processor_of(machine: Machine) -> Processor:
    tile = Tile.of(machine, "float32", rows := Symbol("rows"), _WIDE)
    return Processor(machine.lanes, (tile.rows, tile.columns), Tile.of_dots(machine, rows).rows)
