"""Emits the code for a nest and its schedule. `emitter` is the way in."""
