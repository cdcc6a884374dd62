"""Named idioms, by family. They recognise what a graph does, and never change it."""
