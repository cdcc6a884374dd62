"""Repairs around TVM's own passes. Those of single operators are in the folder above."""
