"""A description and a target in, a scheduled TIR function out.

`addressing` and `elements` say what one iteration does, once for all targets. Each `Backend` adds
its mapping of loops to hardware, and the passes that only its targets need.
"""

from inspect import isabstract

from tvm.target import Target

from regraft.indexing.operations import Operation
from regraft.indexing.ordering import Ordering
from regraft.kernels import gpu
from regraft.kernels.ascend import AscendBackend
from regraft.kernels.backend import Backend
from regraft.kernels.cpu import CpuBackend
from regraft.kernels.settings import Kernel, Settings

__all__ = ["Backend", "Kernel", "Settings", "build_kernel", "register_backend"]

_BACKENDS: list[type[Backend]] = [AscendBackend, CpuBackend, gpu.GpuBackend]


def register_backend(backend: type[Backend]) -> type[Backend]:
    """Use `backend` for the targets that it accepts, ahead of earlier ones. Also a decorator."""
    if not (isinstance(backend, type) and issubclass(backend, Backend)) or isabstract(backend):
        raise TypeError(f"{backend!r} is not a subclass of Backend with `accepts` and `kernel`")
    _BACKENDS.insert(0, backend)
    return backend


def backend_for(target: Target) -> Backend:
    for backend in _BACKENDS:
        if backend.accepts(target):
            return backend(target)
    kinds = ", ".join(["llvm", *gpu.KINDS])
    raise ValueError(f"regraft has no kernels for {target.kind.name!r} targets, only for {kinds}")


def runs_orderings(target: Target) -> bool:
    """Whether some back end has kernels for a `Sort` and a `Group`."""
    return any(each(target).runs_orderings for each in _BACKENDS if each.accepts(target))


def build_kernel(operation: Operation, target: Target, settings: Settings) -> Kernel:
    """The kernel for an abstract, canonical `operation`, from the first back end that has one."""
    for backend in (each(target) for each in _BACKENDS if each.accepts(target)):
        if isinstance(operation, Ordering):
            kernel = backend.ordering_kernel(operation, settings)
        else:
            kernel = backend.kernel(operation, settings)
        if isinstance(kernel, Kernel):
            return kernel
        if kernel is not None:
            raise TypeError(
                f"{type(backend).__name__}.kernel gave a {type(kernel).__name__}; "
                'return Kernel(function, "how it works"), or None to decline'
            )
    backend_for(target)  # Raises if none accepts it.
    raise ValueError(f"every back end for {target.kind.name!r} targets declined an operation")
