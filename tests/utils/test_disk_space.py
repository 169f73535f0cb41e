"""Errors from a full disk. tests/cli/test_resource_limits.py has real failed writes."""

import errno
import shutil
from types import SimpleNamespace

import pytest

from latentlang.utils.manifest import stage_files


def raise_while_staging(directory, error):
    with stage_files(directory):
        raise error


@pytest.mark.parametrize("error", [RuntimeError("any text"), Exception("any text")])
def test_library_error_is_converted_only_if_the_disk_is_full(error, tmp_path, monkeypatch):
    with pytest.raises(type(error), match=r"^any text$"):
        raise_while_staging(tmp_path, error)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=4096))
    with pytest.raises(OSError, match="the disk is full") as error_info:
        raise_while_staging(tmp_path, error)
    assert str(tmp_path) in str(error_info.value)
    with pytest.raises(NotImplementedError):
        raise_while_staging(tmp_path, NotImplementedError())


def test_os_error_without_a_path_gets_the_output_directory(tmp_path):
    with pytest.raises(OSError, match=f"No space left on device: .*{tmp_path.name}"):
        raise_while_staging(tmp_path, OSError(errno.ENOSPC, "No space left on device"))
