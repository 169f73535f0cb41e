"""Atomic file writes that tolerate a killed process, a full disk and concurrent writers.

A file is written in a staging directory inside its destination directory, and then renamed under that directory's
lock. Each writer also locks its own staging directory. The operating system releases the locks of a killed process, so
an unlocked staging directory is an orphan, and the next writer removes it.
"""

import errno
import os
import shutil
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from .hashing import hash_file

_STAGING_PREFIX = ".latentlang-staging-"
_STAGING_LOCK_NAME = "in-use.lock"
_DIRECTORY_LOCK_NAME = ".latentlang-turn.lock"
_DIRECTORY_LOCK_TIMEOUT_SECONDS = 120  # the longest critical section copies one model


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold the lock that serializes changes to a directory across processes and threads.

    Args:
        directory: An existing directory.
    """
    lock_path = directory / _DIRECTORY_LOCK_NAME
    with FileLock(lock_path, timeout=_DIRECTORY_LOCK_TIMEOUT_SECONDS, mode=0o666):
        try:
            yield
        finally:
            with suppress(OSError):  # filelock detects the unlinked file, and a waiting process creates another
                lock_path.unlink()


@contextmanager
def create_staging_directory(destination_directory: Path) -> Iterator[Path]:
    """Create a temporary directory from which files can be renamed atomically to their destination.

    Args:
        destination_directory: The directory that will receive the files. It is created if necessary.

    Yields:
        An empty directory, which is deleted on exit.
    """
    destination_directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        # Without this lock, another writer could remove the new directory as an orphan before it is locked.
        with lock_directory(destination_directory):
            _remove_orphaned_staging_directories(destination_directory)
            staging_root = destination_directory / f"{_STAGING_PREFIX}{uuid.uuid4().hex[:12]}"
            # On Windows, mode 0o700 sets an owner-only ACL, which a file inherits and keeps after it is moved out.
            staging_root.mkdir(mode=0o777 if sys.platform == "win32" else 0o700)
            cleanup.callback(shutil.rmtree, staging_root, ignore_errors=True)
            cleanup.enter_context(FileLock(staging_root / _STAGING_LOCK_NAME))
        staging_directory = staging_root / "new"
        staging_directory.mkdir()
        yield staging_directory


def _remove_orphaned_staging_directories(directory: Path) -> None:
    for staging_root in directory.glob(f"{_STAGING_PREFIX}*"):
        with suppress(OSError):  # its writer is still running, or is another user
            with FileLock(staging_root / _STAGING_LOCK_NAME, timeout=0):
                pass
            shutil.rmtree(staging_root)


def check_unmodified(path: Path, expected_digest: bytes | None) -> None:
    """Check that a file either does not exist or has the content that the caller read.

    Args:
        path: The file that is about to be overwritten.
        expected_digest: The `hash_content` of what the caller read, or `None` if it did not read the file.

    Raises:
        FileExistsError: The file exists and does not match `expected_digest`.
    """
    if not os.path.lexists(path):
        return
    if expected_digest is None:
        raise FileExistsError(f"{path} exists, and this command did not open it. Move it, or choose another path")
    if hash_file(path) != expected_digest:
        raise FileExistsError(
            f"{path} is not the file that was opened, or has changed since. Open it again, or choose another path"
        )


def write_if_unmodified(path: Path, content: bytes, expected_digest: bytes | None) -> None:
    """Atomically write a file that contains user data, such as a concept, with compare-and-swap semantics.

    The file is not added to the directory's manifest, so a generated output can never overwrite it.

    Args:
        path: The file to write.
        content: The new content.
        expected_digest: The `hash_content` of the existing file, or `None` if the file must not exist.
    """
    with AtomicFileWriter() as writer:
        writer.write_if_unmodified(path, content, expected_digest)


class AtomicFileWriter(ExitStack):
    """A context manager that runs `write_if_unmodified` on many files.

    Creating a staging directory scans the destination directory, so one is reused for each destination directory.
    """

    def __init__(self) -> None:
        super().__init__()
        self._staging_directories: dict[Path, Path] = {}

    def write_if_unmodified(
        self,
        path: Path,
        content: bytes,
        expected_digest: bytes | None,
        *,
        keep_attributes: bool = False,
        mode_mask: int = 0o777,
    ) -> None:
        """Replace a file atomically, copying its mode, owner, group and extended attributes if possible.

        Args:
            path: The file to write. A symbolic link is preserved, and its target is replaced.
            content: The new content.
            expected_digest: The `hash_content` of the existing file, or `None` if the file must not exist.
            keep_attributes: If the attributes cannot be copied, overwrite the file in place, which is not atomic.
            mode_mask: The permission bits that a new file may have.
        """
        target_path = path.resolve()
        staged_path = self._get_staging_directory(target_path.parent) / target_path.name
        with staged_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # Otherwise a power failure could lose both versions.
        with lock_directory(target_path.parent):
            check_unmodified(path, expected_digest)
            if not target_path.exists():
                _restrict_mode(staged_path, mode_mask)
            elif not _copy_attributes(target_path, staged_path) and keep_attributes:
                _overwrite_in_place(target_path, content)
                staged_path.unlink()
                return
            staged_path.replace(target_path)

    def _get_staging_directory(self, directory: Path) -> Path:
        if directory not in self._staging_directories:
            self._staging_directories[directory] = self.enter_context(create_staging_directory(directory))
        return self._staging_directories[directory]


def _restrict_mode(path: Path, mode_mask: int) -> None:
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & ~mode_mask:
        with suppress(PermissionError):  # a file system without permissions, such as FAT
            path.chmod(mode & mode_mask)


def _copy_attributes(source: Path, destination: Path) -> bool:
    """Copy the mode, owner, group and extended attributes, which include the ACL.

    Returns:
        Whether all of them were copied.
    """
    shutil.copymode(source, destination)
    if sys.platform != "linux":  # Python exposes extended attributes and ACLs only on Linux.
        return False
    source_stat = source.stat()
    try:
        # This precedes the change of owner, since only the owner may set an ACL.
        for name in _list_extended_attributes(source):
            os.setxattr(destination, name, os.getxattr(source, name))
        os.chown(destination, -1, source_stat.st_gid)
        os.chown(destination, source_stat.st_uid, -1)
    except OSError:
        return False
    return True


def _list_extended_attributes(path: Path) -> list[str]:
    try:
        return os.listxattr(path)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return []


def _overwrite_in_place(path: Path, content: bytes) -> None:
    """Extend the file before changing any existing byte, so that a full disk leaves the old content."""
    old_size = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(content[old_size:])
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        os.truncate(path, old_size)
        raise
    with path.open("r+b") as file:
        file.write(content)
        file.truncate()
        os.fsync(file.fileno())
