"""How a nest runs on a CPU, as data, and how that is chosen. `emit/` writes the code."""
