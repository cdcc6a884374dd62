"""Assertions for your own patterns and rules. A failure says why, or shows what differs."""

from regraft.testing.assertions import (
    assert_keeps_values,
    assert_matches,
    assert_no_match,
    assert_rewrites,
)
from regraft.testing.modules import module

__all__ = [
    "assert_keeps_values",
    "assert_matches",
    "assert_no_match",
    "assert_rewrites",
    "module",
]
