"""TVM's own expressions and modules: taking them apart, and passes over their functions."""

from regraft._versions import require_supported_tvm

require_supported_tvm()
