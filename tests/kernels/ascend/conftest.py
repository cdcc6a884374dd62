import pytest

from tests.kernels.ascend.support import audited, cann


@pytest.fixture(autouse=True)
def _audit():
    with audited():
        yield


@pytest.fixture
def stand_in():
    return cann() or pytest.skip("needs the controls of the stand-in")
