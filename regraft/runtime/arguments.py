"""Makes TVM values of a call's inputs, and says what is wrong with one that does not fit."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm.runtime import Device, Tensor
from tvm_ffi import from_dlpack

from regraft.runtime import tensors
from regraft.runtime.tensors import HOST, LIBRARIES, TORCH, TVM, byte_offset, dtype_of, library_of
from regraft.tvm_helpers.manifest import Input, Port

_NUMBERS = (bool, int, float, np.generic)


class Arguments:
    """The converter for one function's inputs."""

    def __init__(self, ports: Sequence[Input], alignment: int, device: Device) -> None:
        self._ports, self._alignment, self._device = ports, alignment, device
        self._alignments = [
            (at, max(alignment, tensors.element_size(x.dtype))) for at, x in enumerate(ports)
        ]
        self._may_be_empty = [
            at for at, x in enumerate(ports) if not x.is_static or 0 in (x.shape or ())
        ]
        self._tries_views = device == HOST and all(x.kind == "tensor" for x in ports)

    def views(self, values: Sequence[Any]) -> list[Tensor] | None:
        """A short cut for the usual call, in which DLPack can pass every value as it is."""
        if not self._tries_views:
            return None
        views = []
        try:
            for at, alignment in self._alignments:
                value = values[at]
                library = LIBRARIES[type(value)]
                if library is TVM:
                    is_fit = value.is_contiguous() and not value.data_ptr() % alignment
                    if not is_fit or byte_offset(value):
                        return None
                    views.append(value)
                    continue
                views.append(from_dlpack(value, require_alignment=alignment, require_contiguous=1))
                if library is TORCH and value.is_neg():  # DLPack drops the sign.
                    return None
        except Exception:
            return None
        for at in self._may_be_empty:
            if not views[at].numel():
                return None
        return views

    def converted(self, values: Sequence[Any]) -> list[Any]:
        try:
            pairs = zip(values, self._ports, strict=True)
            return [converted(x, port, self._alignment, self._device) for x, port in pairs]
        except TypeError:
            require_fitting(values, self._ports)
            raise


def converted(value: Any, port: Input, alignment: int, device: Device) -> Any:
    """`value` in its own memory if kernels can use that, or else a copy."""
    if port.kind == "shape":
        return tvm.runtime.ShapeTuple(value)
    if port.kind != "tensor" and isinstance(value, tuple | list):
        part = Input(port.name, "other", access=port.access)
        return [converted(each, part, alignment, device) for each in value]
    if port.kind == "tensor" and isinstance(value, _NUMBERS):
        value = _scalar(value, port)
    if (library := library_of(value)) is None:
        return value
    try:
        tensor = tensors.shared(value, library, alignment, to_write=port.access != "read")
        tensor = tensors.copied(value, library, device) if tensor is None else tensor
    except (RuntimeError, ValueError, BufferError) as error:
        reason = str(error).strip().splitlines()[0]
        raise TypeError(f"`{port.name}` must be a dense tensor of numbers: {reason}") from error
    if device == HOST and library is not TVM and tensor.device != HOST:
        raise ValueError(f"`{port.name}` is on {tensor.device}, and the model runs on the CPU")
    # A model that drives a device from the host takes TVM's tensors on either side.
    return tensor if device == HOST else tensors.on_device(tensor, device)


def _scalar(number: Any, port: Port) -> Any:
    """A number as a tensor of rank zero. Python's take the input's type, if they fit it."""
    is_python = not isinstance(number, np.generic)
    if is_python and port.dtype and (not isinstance(number, float) or "float" in port.dtype):
        try:
            return np.asarray(number, port.dtype)
        except OverflowError as error:
            raise ValueError(f"`{port.name}` must be {port.type}: {error}") from None
    return np.asarray(number)


def require_fitting(values: Sequence[Any], ports: Sequence[Port]) -> None:
    """Raise an error about the first value of the wrong type or shape."""
    symbols: dict[str, tuple[int, str]] = {}
    for value, port in zip(values, ports, strict=True):
        if port.kind == "tensor":
            _require_tensor(value, port, symbols)
        elif port.kind == "shape" and not isinstance(value, Sequence):
            raise TypeError(f"`{port.name}` must be {port.type}, not {type(value).__name__}")


def _require_tensor(value: Any, port: Port, symbols: dict[str, tuple[int, str]]) -> None:
    value = _scalar(value, port) if isinstance(value, _NUMBERS) else value
    wanted = f"`{port.name}` must be {port.type}"
    if library_of(value) is None:
        raise TypeError(f"{wanted}, as a NumPy, PyTorch or TVM tensor, not {type(value).__name__}")
    shape = tuple(value.shape)
    message = f"{wanted}, not {Port('', 'tensor', dtype_of(value), shape).type}"
    if port.dtype not in (None, dtype_of(value)):
        raise TypeError(message)
    if port.shape is not None and len(port.shape) != len(shape):
        raise ValueError(message)
    for size, found in zip(port.shape or (), shape, strict=False):
        if isinstance(size, int) and size != found:
            raise ValueError(message)
        if isinstance(size, str):
            earlier, holder = symbols.setdefault(size, (found, port.name))
            if earlier != found:
                raise ValueError(f"{message}: {size} is {earlier} in `{holder}`")
