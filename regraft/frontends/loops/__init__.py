"""Operators that Relax lacks, written in the loop IR for `Builder.emit_loops`."""
