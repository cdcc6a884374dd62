"""Operator in, loops out: what each element of a Relax operator's result is, in the loop IR."""
