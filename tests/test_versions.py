import subprocess
import sys

import pytest


@pytest.mark.parametrize("name", ["load", "compile", "find"])
def test_an_ffi_that_would_crash_is_refused_with_the_fix(name, tmp_path):
    """Metadata that comes first on the path stands in for an installation of that release."""
    record = tmp_path / "apache_tvm_ffi-0.1.16.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: apache-tvm-ffi\nVersion: 0.1.16\n")
    code = f"import sys, regraft; sys.path.insert(0, {str(tmp_path)!r}); regraft.{name}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 1
    assert "but 0.1.16 is installed" in done.stderr
    assert "pip install" in done.stderr.splitlines()[-1]
