"""A Relax function as values with users, types and normalised attributes, and the way back."""

from regraft._versions import require_supported_tvm

require_supported_tvm()
