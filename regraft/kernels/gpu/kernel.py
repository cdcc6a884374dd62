"""The host function that launches one operation on a device."""

from regraft.indexing.operations import Operation
from regraft.kernels.addressing import Signature
from regraft.kernels.gpu.checks import checking, checks_of
from regraft.kernels.gpu.code import GpuCode
from regraft.kernels.gpu.device import Device
from regraft.kernels.gpu.record import FIELDS, Record
from regraft.kernels.gpu.strategies.choice import emit
from regraft.kernels.settings import Kernel, Settings


def build_for(operation: Operation, device: Device, settings: Settings) -> Kernel:
    """The kernel of `operation`, which is right under any pipeline.

    If it checks indices, it waits for the device and raises. regraft's pipeline replaces it by
    that of `build_recording`, so that a whole function waits only once.
    """
    signature, code = _start(operation, device, settings)
    if not (checks := checks_of(operation, settings)):
        strategy = emit(code, operation, settings)
        return Kernel(signature.function(code.finish()), strategy)
    device.require_waiting()
    record = Record(code.array("fault", "int64", FIELDS))
    record.clear(code)
    with checking(code, operation, settings, record):
        strategy = emit(code, operation, settings)
    code.add(record.report(each.message for each in checks))
    return Kernel(signature.function(code.finish()), strategy)


def build_recording(operation: Operation, device: Device, settings: Settings) -> Kernel:
    """A kernel that takes a fault record as its last parameter, and never waits."""
    signature, code = _start(operation, device, settings)
    record = Record.parameter()
    signature.parameters.append(record.buffer)
    with checking(code, operation, settings, record):
        strategy = emit(code, operation, settings)
    return Kernel(signature.function(code.finish()), strategy)


def _start(operation: Operation, device: Device, settings: Settings) -> tuple[Signature, GpuCode]:
    device.check(operation)
    signature = Signature(operation, settings)
    return signature, GpuCode(device, signature.scope, operation.dtype)
