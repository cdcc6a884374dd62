"""Relax as an operator set: how its calls are drawn, built, rewritten and run."""
