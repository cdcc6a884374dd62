import os

from tests import needs

# Tests change how regraft compiles, and must neither read nor fill the user's cache.
os.environ["REGRAFT_CACHE"] = "0"
os.environ["REGRAFT_VERIFY"] = "1"


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        needs.require(mark)
