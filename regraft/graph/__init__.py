"""Reads a Relax function as a graph of values that rules can edit, and writes it back."""

from regraft._versions import require_supported_tvm

require_supported_tvm()
