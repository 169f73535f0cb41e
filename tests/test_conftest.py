"""The garbage collection settings of the test suite."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.mark.skipif(not find_spec("triton"), reason="needs triton, whose nanobind reports frozen objects as leaked")
def test_worker_reports_no_leaks_at_exit(tmp_path):
    """Like a worker of pytest-xdist, the subprocess loads both startup/sitecustomize.py and conftest.py."""
    (tmp_path / "test_import.py").write_text("def test_import(): import triton\n")
    import_paths = os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parent)])
    environment = os.environ | {"PYTHONPATH": import_paths, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "conftest"]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert "leaked" not in process.stderr
