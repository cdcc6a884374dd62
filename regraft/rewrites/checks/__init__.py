"""Keeps the checks of indices and of sizes right while a graph is rewritten."""
