"""The fault record: a few numbers on the device that say which check failed first."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass

from tvm import tirx

from regraft.indexing.access import loops_over
from regraft.kernels.code import Buffer, Expr, int64
from regraft.kernels.cpu.stack import StackCode
from regraft.kernels.cpu.support import raise_error, with_support
from regraft.kernels.gpu.code import GpuCode, load

_REASON, _INDEX, _SIZE = range(3)
_BYTES_PER_FIELD = 8
FIELDS = 3


@dataclass(frozen=True)
class Record:
    """Holds the number of an IndexError's message, and the index and the size to put into it."""

    buffer: Buffer

    @staticmethod
    def parameter() -> "Record":
        return Record(tirx.decl_buffer([int64(FIELDS)], "int64", "fault", layout=None))

    @property
    def is_clear(self) -> Expr:
        return tirx.EQ(load(self.buffer, int64(_REASON)), int64(0))

    def clear(self, code: GpuCode) -> None:
        with code.each(loops_over([1])):
            code.store(self.buffer, _REASON, int64(0))

    def store(self, code: GpuCode, message: str, index: Expr, size: Expr) -> None:
        code.store(self.buffer, _INDEX, index.astype("int64"))
        code.store(self.buffer, _SIZE, size.astype("int64"))
        code.store(self.buffer, _REASON, _number_of(message))

    def report(self, messages: Iterable[str]) -> tirx.Stmt:
        """Host code that waits for the device, and raises if the record holds a fault."""
        code = StackCode()
        fields = code.local("fields", "int64", FIELDS)
        place, size = tirx.buffer_data(fields), int64(FIELDS * _BYTES_PER_FIELD)
        code.run(tirx.call_packed("runtime.TVMTensorCopyToBytes", self.buffer, place, size))
        for message in sorted(set(messages)):
            with code.when(tirx.EQ(fields[_REASON], _number_of(message))):
                raise_error(code, "IndexError", message, fields[_INDEX], fields[_SIZE])
        return with_support(code.finish())


def _number_of(message: str) -> Expr:
    """A number for `message` that is never zero, and is the same in every kernel."""
    return int64(zlib.crc32(message.encode()) // 4 + 1)
