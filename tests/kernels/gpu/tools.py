"""The programs that stand in for a GPU, and what to do where one is missing."""

import os
import shutil

import pytest


def missing(tool: str, install: str):
    """Skip the test, or fail it where every tool is expected."""
    message = f"{tool} is missing: {install}"
    if os.environ.get("REGRAFT_REQUIRE_TOOLS") == "1":
        pytest.fail(message, pytrace=False)
    pytest.skip(message)


def program(name: str, install: str) -> str:
    return shutil.which(name) or missing(name, install)
