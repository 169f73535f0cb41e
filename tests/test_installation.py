"""Installation on each supported Python. `scripts/check_wheel` runs this file on the latest one."""

import importlib
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from samples import write_rows

SETUP_SCRIPT = Path(__file__).parents[1] / "scripts/setup"
# Prints its version, creates an environment by copying itself, and ignores pip.
MOCK_PYTHON = """#!/bin/sh
case "$*" in
  --version) echo "Python {version}.1" ;;
  "-m venv"*) mkdir -p .venv/bin && cp "$0" .venv/bin/python ;;
esac
"""


def test_all_extra_installs_its_libraries():
    for module in (
        "cv2",
        "fastapi",
        "onnxscript",
        "pillow_heif",
        "platformdirs",
        "rawpy",
        "rjieba",
        "sklearn",
        "uvicorn",
    ):
        importlib.import_module(module)


@pytest.mark.skipif(bool(find_spec("libzim")), reason="libzim is installed")
def test_zim_archive_without_libzim_names_the_supported_python(run_failing_cli, tmp_path):
    inputs = ("--labels", write_rows(tmp_path / "labels.json", []), "--pages", "pages.gz", "--zim", "wiki.zim")
    message = run_failing_cli("data", "shinra", *inputs, "--output_dir", tmp_path / "output")
    assert "wiki.zim: ZIM archives need libzim, which has no build for Python 3.15" in message


@pytest.mark.skipif(sys.platform == "win32" or not SETUP_SCRIPT.exists(), reason="needs bash and the checkout")
@pytest.mark.parametrize(
    ("installed", "environment", "expected"),
    [
        ({"bin/python3.14": "3.14", "bin/python3.15": "3.15"}, {}, "3.14"),
        ({"bin/python3.15": "3.15", "bin/python3": "3.9"}, {}, "3.15"),
        ({"bin/python3": "3.15", ".venv/bin/python": "3.13"}, {}, "3.15"),
        ({"bin/python3.14": "3.14", ".venv/bin/python": "3.15"}, {}, "3.15"),
        ({"bin/python3.15": "3.15", ".venv/bin/python": "3.14"}, {"PYTHON": "python3.15"}, "3.15"),
        ({"bin/python3": "3.9"}, {}, None),
        ({"bin/python3.14": "3.14"}, {"PYTHON": "missing"}, None),
    ],
)
def test_setup_selects_a_supported_python(installed, environment, expected, tmp_path):
    for path, version in installed.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(MOCK_PYTHON.format(version=version))
        (tmp_path / path).chmod(0o755)
    for program in ("bash", "cat", "cmp", "cp", "dirname", "mkdir", "sed", "sort"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    (tmp_path / ".python-version").write_text("3.14\n")
    (tmp_path / "setup.cfg").touch()
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(SETUP_SCRIPT, tmp_path / "scripts")

    result = subprocess.run([script], env=environment | {"PATH": str(tmp_path / "bin")}, capture_output=True, text=True)
    if expected is None:
        assert result.returncode == 1 and "needs Python 3.14 or later" in result.stderr
    else:
        assert result.returncode == 0, result.stderr
        assert f"Python {expected}.1" in (tmp_path / ".venv/bin/python").read_text()
