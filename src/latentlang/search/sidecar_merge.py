"""Merging latentlang's keywords into one XMP sidecar without losing the user's metadata.

A sidecar lists the keywords that latentlang added in the property `latentlang:written`, called the record. The record
decides who owns a keyword:

| In the record | In the keyword lists | Meaning             | `add_keyword`           | `remove_keyword` |
|---------------|----------------------|---------------------|-------------------------|------------------|
| no            | no                   | absent              | adds and records it     | no change        |
| no            | yes                  | the user's          | does not record it      | no change        |
| yes           | yes                  | latentlang's        | no change               | removes it       |
| yes           | no                   | deleted by the user | no change               | keeps the record |

`Sidecar.merge_keywords` applies these two functions in one of two ways:

- A generated sidecar is new, or has not been saved by any other program, which its checksum shows. It is rebuilt from
  the image's embedded metadata and the recorded keywords, and is deleted with its last keyword.
- Any other sidecar is edited in place, and keeps everything else that it contains.

A long sidecar is named `photo.jpg.xmp` and a short one `photo.xmp`. `sidecar_writer` chooses which files to merge into.
"""

import os
import stat
from collections.abc import Collection, Iterable
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from latentlang.utils.atomic_io import AtomicFileWriter, check_unmodified
from latentlang.utils.hashing import hash_content

from .sidecar_migration import is_shadowing_copy, migrate_packet, needs_migration
from .xmp import (
    ADDED_KEYWORDS_RECORD,
    FORMAT_VERSION,
    HIERARCHY,
    KEYWORD_LISTS,
    KEYWORD_PROPERTIES,
    PREFERRED_KEYWORD_LISTS,
    SUBJECT,
    XmpPacket,
    convert_embedded_metadata,
    create_hierarchy,
    escape_keyword,
    find_keyword_items,
    get_leaf_keywords,
    is_latentlang_property,
    normalize_keyword,
)

MAX_SIDECAR_BYTES = 2**26
MAX_FILE_NAME_BYTES = 255
# In a short sidecar, the file extension of the image that it describes.
OWNER_EXTENSION = "photoshop:SidecarForExtension"
# In a short sidecar, the suffixes of the images that had no other sidecar in the last run.
_DEPENDENT_SUFFIXES = "latentlang:onlySidecarOf"
# The hash of the file with this property empty. Any save by another program invalidates it.
_CHECKSUM = "latentlang:checksum"
_CURRENT_FORMAT_VERSION = "2"


class Sidecar:
    """A sidecar file, which may not exist yet.

    Args:
        path: The path of the file.
        exists: Whether to read the file.

    Attributes:
        content: The bytes of the file when it was read, or None if it does not exist.
        packet: The parsed content, with any pending changes.
        is_generated: Whether it contains only latentlang's keywords and a copy of the embedded metadata.
        dependent_suffixes: For a short sidecar, the suffixes of the images that have no other. It is saved with the
            next merge.

    Raises:
        ValueError: The file cannot be read or parsed.
    """

    def __init__(self, path: Path, exists: bool) -> None:
        self.path = path
        self.content = _read_sidecar_file(path) if exists else None
        self.packet = XmpPacket() if self.content is None else XmpPacket(self.content)
        self.is_generated = self.content is None or _is_generated(self.content, self.packet)
        self.dependent_suffixes = self.packet.get_items(_DEPENDENT_SUFFIXES)
        self._inherited_names: list[str] = []

    def merge_keywords(
        self,
        image_path: Path,
        added_names: Iterable[str],
        removed_names: Collection[str],
        *,
        forget_deletions: bool,
        is_required: bool,
    ) -> bytes | None:
        """Apply keyword changes to `packet`. The file is not modified until `write_content`.

        Args:
            image_path: The image that the sidecar describes.
            added_names: The keywords to add.
            removed_names: The keywords to remove, if latentlang added them.
            forget_deletions: Whether to also drop the record of those `removed_names` that the user has deleted.
            is_required: Whether the file must exist even without keywords.

        Returns:
            The content that the file should have, or None if it should not exist.
        """
        if self.is_generated:
            kept_names = [name for name in self.packet.get_items(ADDED_KEYWORDS_RECORD) if name not in removed_names]
            return self._regenerate_content(image_path, [*kept_names, *added_names], is_required)

        original_content = self.packet.to_bytes()
        is_legacy = needs_migration(self.packet)
        if is_legacy:
            migrate_packet(self.packet, convert_embedded_metadata(image_path), get_user_properties(self.packet))
        self.packet.append_items(ADDED_KEYWORDS_RECORD, self._inherited_names)
        for name in removed_names:
            remove_keyword(self.packet, name, forget_deletions)
        for name in added_names:
            self._import_embedded_keywords(image_path)
            add_keyword(self.packet, name, is_short_sidecar=self._is_short_sidecar(image_path))
        self._write_dependent_suffixes()
        if not is_legacy and self.packet.to_bytes() == original_content:
            return self.content  # keeps the file's own encoding and formatting
        return self._serialize_edited_packet(is_required)

    def write_content(self, content: bytes | None, image_path: Path, writer: AtomicFileWriter) -> None:
        """Replace or delete the file, unless another program has modified it since it was read.

        Args:
            content: The result of `merge_keywords`. None deletes the file.
            image_path: The image that the sidecar describes, which limits the permissions of a new file.
            writer: Performs the atomic write.

        Raises:
            ValueError: The file is read-only, has been modified, or has too long a name.
        """
        if len(os.fsencode(self.path.name)) > MAX_FILE_NAME_BYTES:
            raise ValueError(f"its name would be longer than {MAX_FILE_NAME_BYTES} bytes")
        if self.content is not None and not _is_writable(self.path):
            raise ValueError("it is read-only")
        expected_digest = hash_content(self.content)
        try:
            if content is None:
                check_unmodified(self.path, expected_digest)
                self.path.unlink()
            else:
                mode_mask = _get_mode_mask(image_path) if self.content is None else 0o777
                writer.write_if_unmodified(
                    self.path, content, expected_digest, keep_attributes=True, mode_mask=mode_mask
                )
        except FileExistsError:
            raise ValueError("another program modified it concurrently. Run the command again") from None

    def inherit_record(self, short_sidecar: Sidecar) -> None:
        """Make the next merge treat the keywords that latentlang added to a short sidecar as recorded in this one.

        darktable imports a short sidecar into a new long one, with the keywords and without the record.

        Args:
            short_sidecar: The sidecar from which this one was imported.
        """
        recorded_names = self.packet.get_items(ADDED_KEYWORDS_RECORD)
        self._inherited_names = [
            name for name in short_sidecar.packet.get_items(ADDED_KEYWORDS_RECORD) if name not in recorded_names
        ]

    def is_legacy_copy(self, short_sidecar: Sidecar) -> bool:
        """Check whether release 0.3.0 created this long sidecar as a copy of a short one, which it now shadows.

        Args:
            short_sidecar: The short sidecar of the same image.

        Returns:
            Whether this sidecar should be removed.
        """
        if not needs_migration(self.packet):
            return False
        properties = get_user_properties(self.packet)
        short_properties = get_user_properties(short_sidecar.packet)
        return is_shadowing_copy(self.packet, properties, short_sidecar.packet, short_properties)

    def _regenerate_content(self, image_path: Path, names: list[str], is_required: bool) -> bytes | None:
        """Return the image's embedded metadata with the keywords `names`, or None if they add nothing to it."""
        if not names and not is_required:
            self.packet = XmpPacket()
            return None
        self.packet = convert_embedded_metadata(image_path)
        embedded_content = self.packet.to_bytes()
        is_short_sidecar = self._is_short_sidecar(image_path)
        for name in names:
            add_keyword(self.packet, name, is_short_sidecar=is_short_sidecar)
        if self.packet.to_bytes() == embedded_content and not is_required:  # the image embeds these keywords
            return None
        if is_short_sidecar:
            self.packet.set_text(OWNER_EXTENSION, image_path.suffix.removeprefix("."))
        self._write_dependent_suffixes()
        self.packet.set_text(FORMAT_VERSION, _CURRENT_FORMAT_VERSION)
        self.packet.set_text(_CHECKSUM, "")
        self.packet.set_text(_CHECKSUM, xxh3_128_hexdigest(self.packet.to_bytes()))
        return self.packet.to_bytes()

    def _serialize_edited_packet(self, is_required: bool) -> bytes | None:
        """Return the packet without unused latentlang properties, or None if it has no metadata left."""
        self.packet.remove_property(_CHECKSUM)
        if self.packet.get_items(ADDED_KEYWORDS_RECORD):
            self.packet.set_text(FORMAT_VERSION, _CURRENT_FORMAT_VERSION)
            return self.packet.to_bytes()
        self.packet.remove_property(ADDED_KEYWORDS_RECORD)
        self.packet.remove_property(FORMAT_VERSION)
        has_user_content = bool(get_user_properties(self.packet).keys() - {OWNER_EXTENSION})
        return self.packet.to_bytes() if is_required or has_user_content else None

    def _import_embedded_keywords(self, image_path: Path) -> None:
        """Copy the image's embedded keywords into a sidecar that has no keywords.

        Immich shows the embedded keywords while a sidecar has none, so the first keyword would hide them. darktable
        imports them into its own sidecars, so if one of those has none, the user has deleted them.
        """
        if "darktable:xmp_version" in self.packet:
            return
        properties = self.packet.get_properties()
        if any(properties.get(name) for name in KEYWORD_PROPERTIES):
            return
        embedded_packet = convert_embedded_metadata(image_path)
        for list_name in KEYWORD_LISTS:
            self.packet.remove_property(list_name)
        self.packet.copy_properties(embedded_packet, [name for name in KEYWORD_PROPERTIES if name not in self.packet])

    def _write_dependent_suffixes(self) -> None:
        suffixes = self.dependent_suffixes if self.packet.get_items(ADDED_KEYWORDS_RECORD) else []
        if self.packet.get_items(_DEPENDENT_SUFFIXES) != suffixes:
            self.packet.remove_property(_DEPENDENT_SUFFIXES)
            self.packet.append_items(_DEPENDENT_SUFFIXES, suffixes)

    def _is_short_sidecar(self, image_path: Path) -> bool:
        return not self.path.stem.casefold().endswith(image_path.suffix.casefold())


def add_keyword(packet: XmpPacket, name: str, is_short_sidecar: bool = False) -> None:
    """Add a keyword to every list in use, unless it is already in the record.

    A keyword that the user has in any list, in any letter case, is not recorded, so it is never removed.

    Args:
        packet: The packet to edit.
        name: The keyword.
        is_short_sidecar: Whether to escape `SUBJECT` like `HIERARCHY`. darktable parses levels in both lists of a
            short sidecar.
    """
    if name in packet.get_items(ADDED_KEYWORDS_RECORD):
        return
    lists_with_name = [list_name for list_name in KEYWORD_LISTS if _has_user_keyword(packet, list_name, name)]
    if not lists_with_name:
        packet.append_items(ADDED_KEYWORDS_RECORD, [name])
    create_hierarchy(packet)
    for list_name in KEYWORD_LISTS:
        is_in_use = list_name not in PREFERRED_KEYWORD_LISTS or packet.get_items(list_name)
        if is_in_use and not _has_user_keyword(packet, list_name, name):
            is_parsed_as_hierarchy = is_short_sidecar and list_name == SUBJECT
            packet.append_items(list_name, [escape_keyword(name, HIERARCHY if is_parsed_as_hierarchy else list_name)])


def remove_keyword(packet: XmpPacket, name: str, forget_deletion: bool = False) -> None:
    """Remove a keyword if it is in the record. One that the user has moved under a parent keyword is kept.

    Args:
        packet: The packet to edit.
        name: The keyword as it was added. It is case-sensitive.
        forget_deletion: If the user has deleted the keyword, remove its record too, so that it can be added again.
    """
    if name not in packet.get_items(ADDED_KEYWORDS_RECORD):
        return
    if forget_deletion or name in get_added_keywords(packet):
        packet.remove_item(ADDED_KEYWORDS_RECORD, name)
    items_by_list = {list_name: find_keyword_items(packet, list_name, name) for list_name in KEYWORD_LISTS}
    for list_name, top_level_items in items_by_list.items():
        is_nested = not top_level_items and normalize_keyword(name) in get_leaf_keywords(packet, list_name)
        if is_nested:
            return
    for list_name, top_level_items in items_by_list.items():
        for item in top_level_items:
            packet.remove_item(list_name, item)


def get_added_keywords(packet: XmpPacket) -> list[str]:
    """List the keywords that latentlang added and the user has not deleted.

    Args:
        packet: The packet to read.

    Returns:
        The names in the record that are still in both `SUBJECT` and `HIERARCHY`.
    """
    present_keywords = set(get_leaf_keywords(packet, SUBJECT)) & set(get_leaf_keywords(packet, HIERARCHY))
    return [name for name in packet.get_items(ADDED_KEYWORDS_RECORD) if normalize_keyword(name) in present_keywords]


def get_user_properties(packet: XmpPacket) -> dict[str, tuple[str, ...]]:
    """Read the metadata that latentlang did not add.

    Args:
        packet: The packet to read.

    Returns:
        Its non-empty properties, without latentlang's keywords and properties.
    """
    packet_copy = XmpPacket(packet.to_bytes())
    for name in packet_copy.get_items(ADDED_KEYWORDS_RECORD):
        remove_keyword(packet_copy, name)
    properties = packet_copy.get_properties()
    return {name: value for name, value in properties.items() if value and not is_latentlang_property(name)}


def _has_user_keyword(packet: XmpPacket, list_name: str, name: str) -> bool:
    recorded_keywords = set(map(normalize_keyword, packet.get_items(ADDED_KEYWORDS_RECORD)))
    user_keywords = set(get_leaf_keywords(packet, list_name)) - recorded_keywords
    return normalize_keyword(name).casefold() in map(str.casefold, user_keywords)


def _is_generated(content: bytes, packet: XmpPacket) -> bool:
    if needs_migration(packet):  # release 0.3.0 wrote no checksum
        return not get_user_properties(packet) and get_added_keywords(packet) == packet.get_items(ADDED_KEYWORDS_RECORD)
    checksum = packet.get_text(_CHECKSUM)
    return bool(checksum) and xxh3_128_hexdigest(content.replace(checksum.encode(), b"")) == checksum


def _read_sidecar_file(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_SIDECAR_BYTES:
            raise ValueError(f"it is not a file of at most {MAX_SIDECAR_BYTES // 2**20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"it cannot be read ({error.strerror})") from None


def _is_writable(path: Path) -> bool:
    """Return whether the file may be written. `os.access` alone ignores the read-only bit for root."""
    return bool(path.stat().st_mode & stat.S_IWUSR) and os.access(path, os.W_OK)


def _get_mode_mask(image_path: Path) -> int:
    """Return the permission bits for a new sidecar. It has the image's metadata, so it must be as private."""
    image_mode = image_path.stat().st_mode
    group_bits = stat.S_IRWXG if image_mode & stat.S_IRGRP else 0
    other_bits = stat.S_IRWXO if image_mode & stat.S_IROTH else 0
    return stat.S_IRWXU | group_bits | other_bits
