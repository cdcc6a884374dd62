"""What the pipeline needs to know about a kind of target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import tvm
from tvm.ir.transform import Pass
from tvm.relax import pipeline as stock
from tvm.target import Target

from regraft.indexing.access import Tensor
from regraft.indexing.fusion.processor import Processor
from regraft.indexing.operations import Operation
from regraft.indexing.ordering import Ordering
from regraft.indexing.reference import Array
from regraft.kernels.settings import Kernel, Settings
from regraft.tvm_helpers.donation import Donation

NewConstant = Callable[[tvm.runtime.Tensor], Tensor]
"""Makes a constant of the graph that holds these elements."""


@dataclass(frozen=True)
class Backend(ABC):
    """The kernels, passes and device of one target. The passes are listed in running order."""

    target: Target

    kernels_run_on_host: ClassVar[bool] = True
    """Whether TVM can fold a kernel whose operands are constants, by running it while compiling."""
    has_dense_kernels: ClassVar[bool] = False
    """Whether it beats TVM's own code for operators that use no index."""
    is_in_host_memory: ClassVar[bool] = False
    """Whether every tensor lies in the host's memory, where it can be sliced and shared."""
    maps_weights: ClassVar[bool] = False
    """Whether its kernels can read a weight where it lies in the file of a library."""

    @staticmethod
    @abstractmethod
    def accepts(target: Target) -> bool: ...

    @property
    def processor(self) -> Processor:
        """What the cost model assumes when it decides what to fuse."""
        return Processor()

    @property
    def runs_bodies(self) -> bool:
        """Whether its gathers and scatters should compute, or only move."""
        return True

    @abstractmethod
    def kernel(self, operation: Operation, settings: Settings) -> Kernel | None:
        """The kernel for an abstract, canonical `operation`.

        None declines it. The next back end that accepts the target is then asked.
        """

    @property
    def runs_orderings(self) -> bool:
        """Whether it has an `ordering_kernel`. If not, the next back end or TVM sorts."""
        return False

    def ordering_kernel(self, ordering: Ordering, settings: Settings) -> Kernel | None:
        """Like `kernel`, for a `Sort` or a `Group`."""
        return None

    def with_weights_packed(
        self, operation: Operation, weights: Mapping[Tensor, Array], constant: NewConstant
    ) -> Operation:
        """`operation`, reading any of its constant `weights` in a layout that suits its kernel."""
        return operation

    def legalize_passes(self) -> list[Pass]:
        """Turn Relax's operators into TIR functions, and fold, fuse and schedule those."""
        return [*stock.library_dispatch_passes(self.target), *stock.legalize_passes(self.target)]

    def placement_passes(self, donate: Donation) -> list[Pass]:
        """Put the fused functions on threads or on a device."""
        return []

    def finalize_passes(self) -> list[Pass]:
        """Plan memory, and lower to the virtual machine."""
        return list(stock.finalize_passes(self.target))

    def device(self) -> tvm.runtime.Device:
        """The device to give the virtual machine. A ValueError says what this machine lacks."""
        device = tvm.device(self.target.get_target_device_type())
        if not device.exist:
            kind = self.target.kind.name
            raise ValueError(f"this machine has no {kind} device to run the model on")
        return device
