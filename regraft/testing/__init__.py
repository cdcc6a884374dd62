"""Assertions for your own patterns and rules. A failure says why, or shows what differs."""

from regraft.testing.assertions import (
    assert_keeps_values,
    assert_matches,
    assert_no_match,
    assert_rewrites,
)
from regraft.testing.modules import module, onnx_model
from regraft.testing.soundness import Verdict, assert_sound, assert_sound_on, verify

__all__ = [
    "Verdict",
    "assert_keeps_values",
    "assert_matches",
    "assert_no_match",
    "assert_rewrites",
    "assert_sound",
    "assert_sound_on",
    "module",
    "onnx_model",
    "verify",
]
