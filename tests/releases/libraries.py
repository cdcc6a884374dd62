"""The libraries that each release leaves behind. At a release, run this and keep the files:

python -m tests.releases.libraries tests/releases/COMMIT
"""

import gzip
import sys
from pathlib import Path

import regraft
from tests.releases.graphs import graphs

if __name__ == "__main__":
    mods = graphs()
    for name in ("in_place", "kernels"):
        regraft.save(mods[name], path := Path(sys.argv[1], f"{name}.so"), target="llvm")
        Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
        path.unlink()
