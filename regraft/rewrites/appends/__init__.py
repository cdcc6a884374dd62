"""Turns a concatenation onto a donated input into a write into a buffer with room to spare.

`growth` finds the inputs that grow, `buffers` rewrites the function to take their buffers, and
`callers` adds the functions through which it is called.
"""

from regraft.rewrites.appends.buffers import UseBuffers
from regraft.rewrites.appends.callers import AddCallers
from regraft.rewrites.appends.growth import growing_inputs

__all__ = ["AddCallers", "UseBuffers", "growing_inputs"]
