"""How a gather with a body runs on a CPU, as data. `fused/` emits the code for it."""
