import pytest

from regraft.kernels.cpu.threads import pool


@pytest.fixture(autouse=True)
def _restore_threads():
    """Later tests run kernels on this thread too, and must not be left with one worker."""
    yield
    pool.resize(0)
