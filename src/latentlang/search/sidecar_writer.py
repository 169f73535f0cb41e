"""Choosing which XMP sidecars belong to each image, and updating them. `sidecar_merge` edits each file.

`photo.jpg` can have a long sidecar, `photo.jpg.xmp`, and darktable's versions, such as `photo_01.jpg.xmp`. Photo
managers read the short sidecar, `photo.xmp`, only if it has neither, and then for every file with that stem.
"""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from latentlang.image_io.discovery import find_managed_library, get_image_suffixes
from latentlang.image_io.formats import RAW_SUFFIXES, get_suffix
from latentlang.image_io.raw_pairs import find_raw_pairs, get_capture_name, is_same_capture
from latentlang.utils.atomic_io import AtomicFileWriter
from latentlang.utils.validation import format_errors

from .sidecar_merge import OWNER_EXTENSION, Sidecar, get_added_keywords, get_user_properties
from .sidecar_migration import needs_migration
from .xmp import ADDED_KEYWORDS_RECORD, FORMAT_VERSION

if TYPE_CHECKING:
    from .tagging import TaggedFile, WriteResult

_VERSION_NAME = re.compile(r"(.+)_[0-9]{2,}(\.[^.]+)", re.DOTALL)


def update_sidecars(
    tagged_files: dict[str, TaggedFile], names: list[str], result: WriteResult, forget_deletions: bool = False
) -> None:
    """Add each name to the sidecars of the files that it matches, and remove it from those of the others.

    Args:
        tagged_files: The matches of each file, by absolute path.
        names: The keywords to add or remove.
        result: Accumulates the counts, and a message for each skipped file.
        forget_deletions: Whether to also drop the record of removed keywords that the user has deleted.

    Raises:
        OSError: A directory is not writable. The other directories are processed first.
    """
    files_by_directory: dict[str, dict[str, TaggedFile]] = defaultdict(dict)
    for path, tagged_file in tagged_files.items():
        directory_name, file_name = os.path.split(path)
        files_by_directory[directory_name][file_name] = tagged_file

    directory_errors = []
    skipped_counts: Counter[Path] = Counter()
    for directory_name, files in files_by_directory.items():
        directory = Path(directory_name)
        if library_path := find_managed_library(directory):
            skipped_counts[library_path] += sum(bool(file.matching_names) for file in files.values())
            continue
        try:
            with AtomicFileWriter() as writer:
                index = _SidecarIndex(directory, files)
                files |= _get_paired_raw_files(index, files)
                update = _DirectoryUpdate(index, files, names, forget_deletions, writer, result)
                stems = dict.fromkeys(_get_stem(name) for name in files if name in index.file_names)
                for stem in stems:
                    _SidecarGroup(stem, update).update_sidecars()
        except OSError as error:
            message = f"{directory}: cannot write sidecars here ({error.strerror})" if error.strerror else str(error)
            directory_errors.append(message)

    for library_path, image_count in skipped_counts.items():
        if image_count:
            result.problems.append(
                f"{library_path} is skipped: only its own application may write there. Matching images: {image_count:,}"
            )
    if directory_errors:
        raise OSError(format_errors([*directory_errors, *result.problems]))


def _get_paired_raw_files(index: _SidecarIndex, tagged_files: dict[str, TaggedFile]) -> dict[str, TaggedFile]:
    """Return each raw file that was not searched, with the matches of the JPEG or HEIC of the same capture."""
    capture_names = set(map(get_capture_name, tagged_files))
    candidate_names = (name for name in index.file_names if get_capture_name(name) in capture_names)
    return {
        raw_name: tagged_files[paired_name]
        for raw_name, paired_name in find_raw_pairs(index.directory, candidate_names).items()
        if paired_name in tagged_files and raw_name not in tagged_files
    }


def _get_stem(file_name: str) -> str:
    return file_name.rpartition(".")[0] or file_name


def normalize_file_name(file_name: str) -> str:
    """Compute a key for comparing file names.

    Args:
        file_name: A name without a directory.

    Returns:
        A key that is equal for names that a case-insensitive file system does not distinguish.
    """
    return unicodedata.normalize("NFC", file_name).casefold()


class _SidecarIndex:
    """A snapshot of the file names in `directory`. `image_names` count as images whatever their suffix."""

    def __init__(self, directory: Path, image_names: Iterable[str]) -> None:
        self.directory = directory
        self.file_names = {entry.name for entry in os.scandir(directory) if not entry.is_dir()}
        self._image_names = set(image_names)
        self._names_by_stem: dict[str, list[str]] = defaultdict(list)
        self._sidecar_names: dict[str, list[str]] = defaultdict(list)
        self._version_names: dict[str, list[str]] = defaultdict(list)
        for name in sorted(self.file_names):
            stem = _get_stem(name)
            if get_suffix(name) != ".xmp":
                self._names_by_stem[stem].append(name)
                continue
            self._sidecar_names[normalize_file_name(stem)].append(name)
            if stem not in self.file_names and (original_name := self.find_original_of_version(stem)):
                self._version_names[original_name].append(name)

    def get_file_names(self, stem: str) -> list[str]:
        """Return the files with this stem, other than sidecars."""
        return self._names_by_stem[stem]

    def get_image_names(self, stem: str) -> list[str]:
        names = self._names_by_stem[stem]
        return [name for name in names if name in self._image_names or get_suffix(name) in get_image_suffixes()]

    def find_sidecar_name(self, base_name: str) -> str | None:
        """Return the existing file that is `base_name` plus `.xmp` or `.XMP`, as this file system compares names."""
        candidates = self._sidecar_names.get(normalize_file_name(base_name), [])
        if exact_matches := [name for name in candidates if _get_stem(name) == base_name]:
            return exact_matches[-1]  # `.xmp` sorts last
        return candidates[0] if candidates and os.path.lexists(self.directory / f"{base_name}.xmp") else None

    def get_version_names(self, image_name: str) -> list[str]:
        return self._version_names.get(image_name, [])

    def find_original_of_version(self, image_name: str) -> str | None:
        """Return `photo.jpg` for `photo_01.jpg` if it exists. darktable gives it the long sidecars of both."""
        match = _VERSION_NAME.fullmatch(image_name)
        return match[1] + match[2] if match and match[1] + match[2] in self.file_names else None


@dataclass
class _DirectoryUpdate:
    """The changes to make in one directory.

    Attributes:
        index: The files in the directory.
        tagged_files: The matches of each searched image, by file name.
        names: The keywords to add or remove.
        forget_deletions: Whether to also drop the record of removed keywords that the user has deleted.
        writer: Writes the files.
        result: Accumulates the outcome.
    """

    index: _SidecarIndex
    tagged_files: dict[str, TaggedFile]
    names: list[str]
    forget_deletions: bool
    writer: AtomicFileWriter
    result: WriteResult


class _SidecarGroup:
    """The images with one `stem`, and their sidecars.

    Existing sidecars are updated. A long sidecar is created only for an image that has none, and that does not own
    the short sidecar, so that no sidecar is shadowed and no image shows the keywords of another image.
    """

    def __init__(self, stem: str, update: _DirectoryUpdate) -> None:
        self._stem = stem
        self._update = update
        self._index = update.index
        self._image_names = self._index.get_image_names(stem)
        # If a file is named like the stem, `STEM.xmp` is its long sidecar.
        self._allows_short_sidecar = stem not in self._index.file_names
        self._short_name = self._index.find_sidecar_name(stem) if self._allows_short_sidecar else None
        self._long_names = {name: self._index.find_sidecar_name(name) for name in self._image_names}
        self._sidecars: dict[str, Sidecar | None] = {}
        # By image, the keywords in a long sidecar that was removed. They move to its other sidecars.
        self._moved_keywords: dict[str, list[str]] = defaultdict(list)
        self._changed_names: set[str] = set()

    def update_sidecars(self) -> None:
        """Update the short sidecar, and then each image's versions and long sidecar."""
        if self._short_name:
            self._remove_legacy_copies(self._short_name)
            owner_names = self._find_short_owners(self._short_name)
        else:
            owner_names = self._choose_short_owner()
        for image_name in self._image_names:
            self._remove_redundant_long_sidecar(image_name, owner_names or [])

        short_sidecar = self._update_short_sidecar(owner_names) if owner_names else None
        short_has_keywords = short_sidecar is not None and FORMAT_VERSION in short_sidecar.packet

        for image_name in self._image_names:
            version_names = self._index.get_version_names(image_name)
            for version_name in version_names:
                self._update_sidecar(version_name, [image_name])
            has_other_sidecar = bool(version_names) or image_name in (owner_names or [])
            # Without a long sidecar, this image would show the keywords that the short one has for another image.
            is_required = short_has_keywords and not has_other_sidecar
            if long_name := self._long_names[image_name]:
                self._update_sidecar(long_name, [image_name], is_required=is_required)
            elif not has_other_sidecar and (is_required or self._get_added_names([image_name])):
                self._create_long_sidecar(image_name, is_required, is_short_ambiguous=owner_names is None)
        self._update.result.changed += len(self._changed_names)

    def _update_short_sidecar(self, owner_names: list[str]) -> Sidecar | None:
        """Return the updated short sidecar, or None if it is invalid.

        It records which images depend on it. A later long sidecar of such an image was imported from it, and inherits
        its keyword record.
        """
        short_name = self._short_name or self._add_new_sidecar(f"{self._stem}.xmp")
        short_sidecar = self._load_sidecar(short_name)
        if short_sidecar is None:
            return None
        dependent_suffixes = []
        for image_name in owner_names:
            suffix = get_suffix(image_name)
            other_names = list(filter(None, [self._long_names[image_name], *self._index.get_version_names(image_name)]))
            was_dependent = suffix in short_sidecar.dependent_suffixes
            if not other_names or (was_dependent and image_name not in self._update.tagged_files):
                dependent_suffixes.append(suffix)
            elif was_dependent:
                for sidecar in filter(None, map(self._load_sidecar, other_names)):
                    sidecar.inherit_record(short_sidecar)
        short_sidecar.dependent_suffixes = dependent_suffixes
        self._update_sidecar(short_name, owner_names)
        return short_sidecar

    def _find_short_owners(self, short_name: str) -> list[str] | None:
        """Return the images that the existing short sidecar describes, the main one first, or None if unknown."""
        sidecar = self._load_sidecar(short_name)
        declared_suffix = f".{sidecar.packet.get_text(OWNER_EXTENSION).lower()}" if sidecar else None
        declared_names = [
            name for name in self._index.get_file_names(self._stem) if get_suffix(name) == declared_suffix
        ]
        if declared_names and declared_names[0] not in self._image_names:  # a video, for example
            return []
        if sidecar and sidecar.is_generated and OWNER_EXTENSION in sidecar.packet:
            return declared_names[:1]
        candidates = (
            declared_names
            or self._get_raw_names()
            or [name for name in self._image_names if not self._has_user_sidecar(name)]
            or self._image_names
        )
        main_name = candidates[0]
        if sidecar and sidecar.is_generated:  # it will have the embedded metadata of one file only
            return [main_name]
        paired_names = [
            name for name in self._image_names if name != main_name and self._is_same_capture(name, main_name)
        ]
        owner_names = [main_name, *paired_names]
        if set(candidates) <= set(owner_names):
            return owner_names
        # With equal changes for every candidate, it does not matter which one is the owner.
        tagged_files = [self._update.tagged_files.get(name) for name in candidates]
        return candidates if all(tagged_file == tagged_files[0] for tagged_file in tagged_files) else None

    def _choose_short_owner(self) -> list[str]:
        """Return the image that should get a new short sidecar, in a list that may be empty."""
        if not self._allows_short_sidecar:
            return []
        # Lightroom reads only short sidecars, and only for raw files.
        version_like_names = [name for name in self._image_names if self._index.find_original_of_version(name)]
        candidates = [
            *self._get_raw_names(),
            *(name for name in version_like_names if not self._has_user_sidecar(name)),
        ]
        return candidates[:1]

    def _remove_legacy_copies(self, short_name: str) -> None:
        """Remove the long sidecars that release 0.3.0 created as copies of the short one."""
        for image_name in self._image_names:
            sidecar = self._load_long_sidecar_if_searched(image_name)
            if sidecar is None or sidecar.is_generated:
                continue
            if short_sidecar := self._load_sidecar(short_name):
                with self._report_errors(sidecar.path):
                    if sidecar.is_legacy_copy(short_sidecar):
                        self._remove_long_sidecar(image_name, sidecar, short_sidecar)

    def _remove_redundant_long_sidecar(self, image_name: str, owner_names: list[str]) -> None:
        """Remove a generated long sidecar that shadows the short one, or that 0.3.0 added beside a version."""
        sidecar = self._load_long_sidecar_if_searched(image_name)
        if sidecar is None or not sidecar.is_generated:
            return
        if image_name in owner_names or (needs_migration(sidecar.packet) and self._index.get_version_names(image_name)):
            with self._report_errors(sidecar.path):
                self._remove_long_sidecar(image_name, sidecar)

    def _remove_long_sidecar(self, image_name: str, sidecar: Sidecar, short_sidecar: Sidecar | None = None) -> None:
        """Delete `sidecar`. If it has values that `short_sidecar` lacks, rename it to a backup instead."""
        short_values = get_user_properties(short_sidecar.packet).values() if short_sidecar else None
        if short_values is None or set(get_user_properties(sidecar.packet).values()) <= set(short_values):
            sidecar.write_content(None, self._index.directory / image_name, self._update.writer)
        else:
            backup_paths = (Path(f"{sidecar.path}.bak{number or ''}") for number in count())
            sidecar.path.rename(next(path for path in backup_paths if not os.path.lexists(path)))
        self._moved_keywords[image_name] = get_added_keywords(sidecar.packet)
        self._update.result.existing_names.update(self._moved_keywords[image_name])
        self._long_names[image_name] = None
        self._changed_names.add(sidecar.path.name)

    def _create_long_sidecar(self, image_name: str, is_required: bool, is_short_ambiguous: bool) -> None:
        with self._report_errors(self._index.directory / image_name):
            if is_short_ambiguous:
                raise ValueError(
                    f"{self._short_name} could describe any of {', '.join(self._image_names)}. "
                    f"Rename it after its image, as in {image_name}.xmp"
                )
            if original_name := self._index.find_original_of_version(image_name):
                raise ValueError(f"darktable would apply {image_name}.xmp to {original_name}. Rename either image")
            self._update_sidecar(self._add_new_sidecar(f"{image_name}.xmp"), [image_name], is_required)

    def _update_sidecar(self, sidecar_name: str, image_names: list[str], is_required: bool = False) -> None:
        tagged_files = [self._update.tagged_files[name] for name in image_names if name in self._update.tagged_files]
        sidecar = self._load_sidecar(sidecar_name) if tagged_files or is_required else None
        if sidecar is None:
            return
        image_path = self._index.directory / image_names[0]
        with self._report_errors(sidecar.path):
            self._update.result.existing_names.update(sidecar.packet.get_items(ADDED_KEYWORDS_RECORD))
            content = sidecar.merge_keywords(
                image_path,
                self._get_added_names(image_names),
                self._get_removed_names(tagged_files),
                forget_deletions=self._update.forget_deletions,
                is_required=is_required,
            )
            if content != sidecar.content:
                sidecar.write_content(content, image_path, self._update.writer)
                self._changed_names.add(sidecar_name)
            elif content is not None:
                self._update.result.unchanged += 1

    def _get_added_names(self, image_names: list[str]) -> list[str]:
        added_names = []
        for image_name in image_names:
            if tagged_file := self._update.tagged_files.get(image_name):
                removed_names = self._get_removed_names([tagged_file])
                added_names += [name for name in self._moved_keywords[image_name] if name not in removed_names]
                added_names += [name for name in self._update.names if name in tagged_file.matching_names]
        return added_names

    def _get_removed_names(self, tagged_files: list[TaggedFile]) -> list[str]:
        if not tagged_files:
            return []
        return [name for name in self._update.names if all(file.is_known_mismatch(name) for file in tagged_files)]

    def _get_raw_names(self) -> list[str]:
        """Return the raw files, without DNG if there is another: Lightroom saves its metadata inside a DNG."""
        raw_names = [name for name in self._image_names if get_suffix(name) in RAW_SUFFIXES]
        return [name for name in raw_names if get_suffix(name) != ".dng"] or raw_names

    def _has_user_sidecar(self, image_name: str) -> bool:
        """Return whether the image has a version, or a long sidecar that is not generated."""
        if self._index.get_version_names(image_name):
            return True
        long_name = self._long_names[image_name]
        if long_name is None:
            return False
        sidecar = self._load_sidecar(long_name)
        return sidecar is None or not sidecar.is_generated

    def _is_same_capture(self, image_name: str, main_name: str) -> bool:
        return is_same_capture(self._index.directory / main_name, self._index.directory / image_name)

    def _add_new_sidecar(self, sidecar_name: str) -> str:
        """Return `sidecar_name`, after registering it as a sidecar that has no file yet."""
        self._sidecars[sidecar_name] = Sidecar(self._index.directory / sidecar_name, exists=False)
        return sidecar_name

    def _load_long_sidecar_if_searched(self, image_name: str) -> Sidecar | None:
        long_name = self._long_names[image_name]
        return self._load_sidecar(long_name) if long_name and image_name in self._update.tagged_files else None

    def _load_sidecar(self, sidecar_name: str) -> Sidecar | None:
        """Return the parsed file. If it is invalid, report it once and return None."""
        if sidecar_name not in self._sidecars:
            self._sidecars[sidecar_name] = None
            path = self._index.directory / sidecar_name
            with self._report_errors(path):
                self._sidecars[sidecar_name] = Sidecar(path, exists=True)
        return self._sidecars[sidecar_name]

    @contextmanager
    def _report_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self._update.result.problems.append(f"{path} is skipped: {error}")
