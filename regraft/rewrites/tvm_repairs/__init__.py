"""Workarounds for the faults of TVM 0.27, with one file for each fault."""
