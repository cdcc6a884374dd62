"""Scans, with a thread for each row."""

from regraft.indexing.folds import Scan
from regraft.indexing.operations import Scatter
from regraft.kernels.bodies import Evaluator, State
from regraft.kernels.gpu.bodies import DeviceArithmetic
from regraft.kernels.gpu.code import GpuCode


def scan_rows(code: GpuCode, scatter: Scatter, scan: Scan) -> str:
    others = [loop for loop in scatter.loops if loop != scan.loop]
    with code.each(others) as piece:
        row = Evaluator(DeviceArithmetic(code, code.device), piece.scope)
        states = [State.of(row, fold) for fold in scan.folds]
        with code.steps("step", code.scope.value(scan.loop.extent)) as counter:
            at, target = row.given({scan.loop: counter}), scatter.target
            at.advance(scan, states)
            value = at.stored(scatter.body)
            code.store(at.scope.buffers[target.tensor], at.scope.value(target.offset), value)
    return "scan, with a thread for each row"
