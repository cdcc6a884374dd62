"""The fault record: a few numbers on the device that say which check failed first."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from regraft.indexing.access import loops_over
from regraft.kernels.code import Buffer, Expr, int64
from regraft.kernels.cpu.stack import StackCode
from regraft.kernels.cpu.support import raise_error, with_support
from regraft.kernels.gpu.code import GpuCode, load

_REASON, _FIRST, _SECOND = range(3)
_BYTES_PER_FIELD = 8
FIELDS = 3


class Message(NamedTuple):
    """The name of an exception, and its text with a `%lld` for each of two numbers."""

    kind: str
    form: str

    @property
    def number(self) -> int:
        """Never zero, and the same in every kernel."""
        return zlib.crc32(f"{self.kind}: {self.form}".encode()) // 4 + 1


@dataclass(frozen=True)
class Record:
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

    def store(self, code: GpuCode, message: Message, first: Expr, second: Expr) -> None:
        code.store(self.buffer, _FIRST, first.astype("int64"))
        code.store(self.buffer, _SECOND, second.astype("int64"))
        code.store(self.buffer, _REASON, int64(message.number))

    def report(self, messages: Iterable[Message]) -> tirx.Stmt:
        """Host code that waits for the device, and raises if the record holds a fault."""
        code = StackCode()
        fields = code.local("fields", "int64", FIELDS)
        place, size = tirx.buffer_data(fields), int64(FIELDS * _BYTES_PER_FIELD)
        code.run(tirx.call_packed("runtime.TVMTensorCopyToBytes", self.buffer, place, size))
        for message in sorted(set(messages)):
            with code.when(tirx.EQ(fields[_REASON], int64(message.number))):
                raise_error(code, *message, fields[_FIRST], fields[_SECOND])
        return with_support(code.finish())
