"""`ConceptRepository`: a directory of named concepts, with undo and redo, a trash, and a record of written keywords.

The web app displays this module's error messages verbatim, so they name no parameters.
"""

import json
import os
import shutil
import time
import uuid
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

from pathvalidate import is_valid_filename

from latentlang.models.few_shot.concept import Concept
from latentlang.utils.atomic_io import write_if_unmodified
from latentlang.utils.hashing import hash_content, hash_file

from .change_summary import summarize_change
from .library import Library
from .tagging import WriteResult, write_keywords

CONCEPT_SUFFIX = ".safetensors"
MAX_UNDO_STEPS = 50
MAX_CONCEPT_NAME_BYTES = 200
ID_FILE_NAME = "id"
KEYWORDS_FILE_NAME = "keywords.json"
REDO_DIRECTORY_NAME = "redo"
TRASH_DIRECTORY_NAME = ".trash"
UNKNOWN_CHANGE_SUMMARY = "Replaced the concept's file"


class TrashEntry(NamedTuple):
    """A deleted concept.

    Attributes:
        entry_id: The time of deletion in nanoseconds since the epoch, which names the entry's directory.
        name: The name that the concept had.
    """

    entry_id: str
    name: str


class ConceptRepository:
    """A directory of named concepts, with undo and redo history and a trash.

    `NAME.safetensors` is an ordinary concept file. Its state directory, `.NAME.kept`, has its id and other versions.

    Args:
        directory: The root directory. It is created on the first write.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)

    def list_names(self) -> list[str]:
        """List the concepts.

        Returns:
            Their names, the most recently modified first.
        """
        paths = sorted(self.directory.glob(f"*{CONCEPT_SUFFIX}"), key=lambda path: -path.stat().st_mtime_ns)
        return [path.stem for path in paths if _is_valid_name(path.stem)]

    def get_path(self, name: str) -> Path:
        """Map a concept's name to its file.

        Args:
            name: The concept's name.

        Returns:
            The path, which may not exist.

        Raises:
            ValueError: `name` is not a portable file name.
        """
        if not _is_valid_name(name):
            raise ValueError(
                f'{name!r:.80} cannot name a file. Choose a short name with none of \\ / : * ? " < > |, '
                "and no full stop at either end"
            )
        return self.directory / f"{name}{CONCEPT_SUFFIX}"

    def get_state_directory(self, name: str) -> Path:
        """Map a concept's name to the directory that moves with it when it is renamed or deleted.

        Args:
            name: The concept's name.

        Returns:
            The path, which may not exist.
        """
        return self.get_path(name).with_name(f".{name}.kept")

    def get_concept_id(self, name: str) -> str:
        """Read a concept's unique id, and create it on first use.

        Args:
            name: The concept's name.

        Returns:
            An id that survives renaming and restoring. A later concept with the same name has another.
        """
        id_path = self.get_state_directory(name) / ID_FILE_NAME
        if not id_path.exists():
            write_if_unmodified(id_path, uuid.uuid4().hex.encode(), expected_digest=None)
        return id_path.read_text(encoding="utf-8")

    def find_name(self, concept_id: str) -> str:
        """Look up a concept by its id.

        Args:
            concept_id: A result of `get_concept_id`.

        Returns:
            The concept's current name.
        """
        names = [name for name in self.list_names() if self.get_concept_id(name) == concept_id]
        if not names:
            raise FileNotFoundError("This concept has been deleted, so nothing was changed. Restore it from the trash")
        if len(names) > 1:
            id_path = f"{self.get_state_directory(names[0]).name}/{ID_FILE_NAME}"
            raise ValueError(f"The concepts {names} are copies with one id. Delete {id_path} in the work directory")
        return names[0]

    def compute_version(self, name: str) -> str:
        """Hash a concept's file.

        Args:
            name: The concept's name.

        Returns:
            The hexadecimal digest. `undo` restores the previous one.
        """
        self.require_concept(name)
        return hash_file(self.get_path(name)).hex()

    def require_concept(self, name: str) -> None:
        """Raise `FileNotFoundError` unless the concept exists.

        Args:
            name: The concept's name.
        """
        if not self.get_path(name).is_file():
            raise FileNotFoundError(f"There is no concept named {name!r}. It may have been renamed or deleted")

    def load(self, name: str) -> Concept:
        """Load the current version of a concept.

        Args:
            name: The concept's name.

        Returns:
            The concept.
        """
        self.require_concept(name)
        return Concept.load(self.get_path(name))

    def add(self, concept: Concept, name: str) -> str:
        """Save a new concept without replacing an existing one.

        Args:
            concept: The concept to save.
            name: The preferred name.

        Returns:
            The assigned name: `name`, with a number appended if it is in use.
        """
        free_name = self._find_free_name(name)
        concept.save(self.get_path(free_name))
        return free_name

    def save(self, concept: Concept) -> str:
        """Replace a concept, keep its previous version for `undo`, and discard the versions for `redo`.

        Args:
            concept: An edited version of a result of `load`.

        Returns:
            A sentence that summarizes the change.
        """
        name = concept.name or ""
        backup_path = self._copy_current_version(name, self.get_state_directory(name))
        try:
            concept.save(self.get_path(name))
        except OSError:
            backup_path.unlink()  # a failed save must not add an undo step
            raise
        for expired_path in [*self._list_undo_versions(name)[:-MAX_UNDO_STEPS], *self._list_redo_versions(name)]:
            expired_path.unlink()
        return _summarize_files(backup_path, self.get_path(name))

    def can_undo(self, name: str) -> bool:
        """Check a concept's undo history.

        Args:
            name: The concept's name.

        Returns:
            Whether an earlier version exists.
        """
        return bool(self._list_undo_versions(name))

    def summarize_undo(self, name: str) -> str | None:
        """Describe the change that `undo` would revert.

        Args:
            name: The concept's name.

        Returns:
            A sentence, or None if there is nothing to undo.
        """
        paths = self._list_undo_versions(name)
        return _summarize_files(paths[-1], self.get_path(name)) if paths else None

    def summarize_redo(self, name: str) -> str | None:
        """Describe the change that `redo` would apply.

        Args:
            name: The concept's name.

        Returns:
            A sentence, or None if there is nothing to redo.
        """
        paths = self._list_redo_versions(name)
        return _summarize_files(self.get_path(name), paths[-1]) if paths else None

    def undo(self, name: str) -> str:
        """Restore the previous version of a concept, and keep the current one for `redo`.

        Args:
            name: The concept's name.

        Returns:
            A sentence that summarizes the reverted change.
        """
        summary = self.summarize_undo(name)
        if summary is None:
            raise ValueError("There is nothing to undo")
        self._copy_current_version(name, self.get_state_directory(name) / REDO_DIRECTORY_NAME)
        self._list_undo_versions(name)[-1].replace(self.get_path(name))
        return summary

    def redo(self, name: str) -> str:
        """Restore the version that the last `undo` replaced.

        Args:
            name: The concept's name.

        Returns:
            A sentence that summarizes the applied change.
        """
        summary = self.summarize_redo(name)
        if summary is None:
            raise ValueError("There is nothing to redo")
        self._copy_current_version(name, self.get_state_directory(name))
        self._list_redo_versions(name)[-1].replace(self.get_path(name))
        return summary

    def clear_history(self, name: str) -> None:
        """Delete every version of a concept except the current one.

        Args:
            name: The concept's name.
        """
        for path in [*self._list_undo_versions(name), *self._list_redo_versions(name)]:
            path.unlink()

    def list_keywords(self, name: str, image_root: str | os.PathLike[str]) -> list[str]:
        """List the keywords that `write_keywords` has written for a concept.

        Args:
            name: The concept's name.
            image_root: The directory of the images.

        Returns:
            The keywords, which differ from the current names after the concept or a class has been renamed.
        """
        return self._read_keyword_records(name).get(os.path.realpath(image_root), [])

    def write_keywords(self, name: str, library: Library, image_root: str | os.PathLike[str]) -> WriteResult:
        """Write a concept's keywords to XMP sidecars, and remove those that it had under earlier names.

        Args:
            name: The concept's name.
            library: The images to tag.
            image_root: Their directory, for which the written keywords are recorded.

        Returns:
            The result of `latentlang.write_keywords`.
        """
        tags = library.tag(self.load(name))
        stale_keywords = self._find_stale_keywords(name, image_root, tags.names)
        self._record_keywords(name, image_root, [*tags.names, *stale_keywords])  # in case the write is interrupted
        result = write_keywords(tags.add_unmatched_names(stale_keywords))
        if not result.problems:
            self._record_keywords(name, image_root, tags.names)
        return result

    def remove_keywords(self, name: str, library: Library, image_root: str | os.PathLike[str]) -> WriteResult:
        """Remove the keywords that `write_keywords` wrote for a concept.

        Args:
            name: The concept's name.
            library: The tagged images.
            image_root: Their directory.

        Returns:
            The result of `latentlang.write_keywords`.
        """
        result = write_keywords(library.create_empty_tags(self._find_stale_keywords(name, image_root, [])))
        if not result.problems:
            self._record_keywords(name, image_root, [])
        return result

    def rename(self, name: str, new_name: str) -> None:
        """Rename a concept, keeping its id and undo history.

        Args:
            name: The current name.
            new_name: A name that no other concept has.
        """
        self.require_concept(name)
        new_path = self.get_path(new_name)
        if not new_path.exists():
            # A concept file that was deleted outside the repository leaves its state directory behind.
            shutil.rmtree(self.get_state_directory(new_name), ignore_errors=True)
        elif not new_path.samefile(self.get_path(name)):  # the same file, if only the letter case changes on macOS
            raise FileExistsError(f"There is already a concept named {new_name!r}. Choose another name")
        self._move_concept(name, self, new_name)

    def move_to_trash(self, name: str) -> None:
        """Remove a concept and its state directory, until `restore_from_trash` is called.

        Args:
            name: The concept's name.
        """
        self.require_concept(name)
        entry_directory = self.directory / TRASH_DIRECTORY_NAME / str(time.time_ns())
        entry_directory.mkdir(parents=True)
        self._move_concept(name, ConceptRepository(entry_directory), name)

    def list_trash(self) -> list[TrashEntry]:
        """List the deleted concepts.

        Returns:
            The entries, the most recently deleted first.
        """
        paths = (self.directory / TRASH_DIRECTORY_NAME).glob(f"*/*{CONCEPT_SUFFIX}")
        return sorted((TrashEntry(path.parent.name, path.stem) for path in paths), reverse=True)

    def restore_from_trash(self, entry_id: str) -> str:
        """Restore a deleted concept.

        Args:
            entry_id: The id of an entry of `list_trash`.

        Returns:
            The concept's name, with a number appended if the original is in use.
        """
        name = dict(self.list_trash()).get(entry_id)
        if name is None:
            raise FileNotFoundError("This concept is no longer in the trash. It may have been restored already")
        entry_directory = self.directory / TRASH_DIRECTORY_NAME / entry_id
        free_name = self._find_free_name(name)
        ConceptRepository(entry_directory)._move_concept(name, self, free_name)
        shutil.rmtree(entry_directory)
        return free_name

    def _move_concept(self, name: str, destination: ConceptRepository, new_name: str) -> None:
        self.get_path(name).rename(destination.get_path(new_name))
        if self.get_state_directory(name).exists():
            self.get_state_directory(name).rename(destination.get_state_directory(new_name))

    def _find_free_name(self, name: str) -> str:
        candidates = (f"{name} {number}" if number > 1 else name for number in count(1))
        return next(candidate for candidate in candidates if not self._is_name_in_use(candidate))

    def _is_name_in_use(self, name: str) -> bool:
        return self.get_path(name).exists() or self.get_state_directory(name).exists()

    def _list_undo_versions(self, name: str) -> list[Path]:
        return _list_versions(self.get_state_directory(name))

    def _list_redo_versions(self, name: str) -> list[Path]:
        return _list_versions(self.get_state_directory(name) / REDO_DIRECTORY_NAME)

    def _copy_current_version(self, name: str, stack_directory: Path) -> Path:
        """Return the path of a new copy of the concept's file, which is the last of `_list_versions`."""
        paths = _list_versions(stack_directory)
        index = int(paths[-1].stem) + 1 if paths else 0
        copy_path = stack_directory / f"{index:09}{CONCEPT_SUFFIX}"
        write_if_unmodified(copy_path, self.get_path(name).read_bytes(), expected_digest=None)
        return copy_path

    def _read_keyword_records(self, name: str) -> dict[str, list[str]]:
        path = self.get_state_directory(name) / KEYWORDS_FILE_NAME
        return json.loads(path.read_bytes()) if path.exists() else {}

    def _record_keywords(self, name: str, image_root: str | os.PathLike[str], keywords: list[str]) -> None:
        path = self.get_state_directory(name) / KEYWORDS_FILE_NAME
        records = self._read_keyword_records(name) | {os.path.realpath(image_root): keywords}
        write_if_unmodified(path, json.dumps(records).encode(), hash_content(path))

    def _find_stale_keywords(self, name: str, image_root: str | os.PathLike[str], current: list[str]) -> list[str]:
        """Return the concept's recorded keywords that are not in `current`, and that no other concept has written."""
        other_names = set(self.list_names()) - {name}
        keywords_in_use = set(current).union(*(self.list_keywords(other, image_root) for other in other_names))
        return [keyword for keyword in self.list_keywords(name, image_root) if keyword not in keywords_in_use]


def _list_versions(stack_directory: Path) -> list[Path]:
    """Return the concept files of an undo or redo stack. The last is the next to be restored."""
    return sorted(stack_directory.glob(f"*{CONCEPT_SUFFIX}"))


def _summarize_files(old_path: Path, new_path: Path) -> str:
    return _summarize_contents(old_path.read_bytes(), new_path.read_bytes())


@lru_cache(maxsize=2)  # the web app shows the summaries of undo and redo in every view
def _summarize_contents(old_content: bytes, new_content: bytes) -> str:
    try:
        old_concept, new_concept = (Concept.from_bytes(content, origin="") for content in (old_content, new_content))
        return summarize_change(old_concept, new_concept) or UNKNOWN_CHANGE_SUMMARY
    except ValueError:  # undo must still replace a corrupt file
        return UNKNOWN_CHANGE_SUMMARY


def _is_valid_name(name: str) -> bool:
    """Return whether `name` is a visible file name on every platform, so that the repository is portable."""
    return is_valid_filename(name, platform="universal", max_len=MAX_CONCEPT_NAME_BYTES) and not name.startswith(".")
