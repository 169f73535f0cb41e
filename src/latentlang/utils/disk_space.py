"""Conversion of the exceptions with which libraries report a full disk."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MIN_FREE_BYTES = 2**20  # a write can fail while a few blocks are still free


@contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    """Convert a failed write to an `OSError` that names `directory` and the cause.

    torch reports a failed write as a plain `RuntimeError`, and tokenizers as a plain `Exception`. Both have other
    causes too, so they are converted only if the file system confirms it. Delete partial files outside this context.

    Args:
        directory: The directory in or below which the block writes.
    """
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL_ERRNOS and error.filename is None:
            error.filename = str(directory)
        raise
    except SafetensorError as error:
        # safetensors deletes its partial file, so the disk may no longer be full. Its message has the cause.
        reason = _find_write_failure_cause(directory) or f"{error}. {_format_free_space(directory)}"
        raise OSError(f"cannot write to {directory}: {reason}") from error
    except Exception as error:
        if type(error) in (RuntimeError, Exception) and (cause := _find_write_failure_cause(directory)):
            raise OSError(f"cannot write to {directory}: {cause}") from error
        raise


def _find_write_failure_cause(directory: Path) -> str | None:
    if not directory.is_dir():
        return None
    if shutil.disk_usage(directory).free < _MIN_FREE_BYTES:
        return "the disk is full. Free some space, or choose another output directory"
    size_limit = _get_file_size_limit()
    if size_limit and any(path.is_file() and path.stat().st_size == size_limit for path in directory.rglob("*")):
        return f"a file exceeds the process's file size limit of {size_limit:,} bytes (ulimit -f)"
    return None


def _format_free_space(directory: Path) -> str:
    return f"The disk has {shutil.disk_usage(directory).free / 1e6:,.0f} MB free"


def _get_file_size_limit() -> int | None:
    try:
        import resource
    except ImportError:  # Windows
        return None
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return None if soft_limit == resource.RLIM_INFINITY else soft_limit
