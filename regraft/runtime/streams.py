"""Orders a call on a CUDA device with PyTorch's streams.

TVM copies on the default stream, so a model runs there too. PyTorch's other streams do not wait for
that one unless they are told to.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# These may still be reading a result whose memory TVM's pool is about to hand out again.
_readers: set[Any] = set()


def wait_for_pytorch(device: int) -> Any | None:
    """Makes the default stream wait for each stream under which a model has been called.

    Returns PyTorch's current stream, or None if that is the default one.
    """
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    current = None
    if torch._C._cuda_getCurrentRawStream(device):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("PyTorch cannot capture a regraft.Model in a CUDA graph")
        _readers.add(current := torch.cuda.current_stream(device))
    for stream in tuple(_readers):
        torch.cuda.default_stream(device).wait_stream(stream)
    return current


@contextmanager
def in_place_of(stream: Any) -> Iterator[None]:
    """Runs the body on the default stream, and makes `stream` wait for it."""
    cuda = sys.modules["torch"].cuda
    default = cuda.default_stream(stream.device)
    try:
        with cuda.stream(default):
            yield
    finally:
        stream.wait_stream(default)
