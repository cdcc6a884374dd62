"""Benchmarks. Run one as a module from the repository's root: `python -m benchmarks.cpu`."""

import os

# A build is timed from nothing, unless a benchmark brings a cache of its own.
os.environ["REGRAFT_CACHE"] = "0"
