"""Repairing sidecars of latentlang 0.3.0, which omitted embedded metadata and could shadow another sidecar."""

from .xmp import (
    ADDED_KEYWORDS_RECORD,
    FORMAT_VERSION,
    HIERARCHY,
    KEYWORD_LISTS,
    SUBJECT,
    XmpPacket,
    create_hierarchy,
    escape_keyword,
    find_keyword_items,
)

type XmpProperties = dict[str, tuple[str, ...]]

_DESCRIPTIVE_PROPERTIES = (SUBJECT, HIERARCHY, "dc:title", "dc:description", "dc:creator", "dc:rights")
_DARKTABLE_DEFAULT_RATING = "1"
# An XMP library that saves the file moves this declaration to `rdf:Description`.
_UNEDITED_RECORD = b"<latentlang:written xmlns:latentlang="


def needs_migration(packet: XmpPacket) -> bool:
    """Detect a sidecar of release 0.3.0.

    Args:
        packet: The sidecar's packet.

    Returns:
        Whether it has a keyword record and no format version.
    """
    return ADDED_KEYWORDS_RECORD in packet and FORMAT_VERSION not in packet


def is_shadowing_copy(
    packet: XmpPacket, user_properties: XmpProperties, short_packet: XmpPacket, short_user_properties: XmpProperties
) -> bool:
    """Detect a long sidecar (`photo.jpg.xmp`) that release 0.3.0 copied from a short one (`photo.xmp`).

    The short sidecar may have been edited since, so values can differ. Then `packet` counts as a copy only if it has
    no property of its own, and shows no sign of darktable, digiKam or Immich, which create long sidecars.

    Args:
        packet: The long sidecar, which `needs_migration`.
        user_properties: Its properties, without those that latentlang added.
        short_packet: The short sidecar.
        short_user_properties: Its properties, without those that latentlang added.

    Returns:
        Whether `packet` is such a copy.
    """
    properties = dict(user_properties)
    if HIERARCHY not in short_user_properties and properties.get(HIERARCHY) == properties.get(SUBJECT):
        properties.pop(HIERARCHY, None)
    if properties.items() <= short_user_properties.items():
        return True
    is_from_immich = "ExifTool" in packet.toolkit and packet.toolkit != short_packet.toolkit
    is_from_photo_manager = is_from_immich or "Exiv2" in packet.toolkit or "darktable:xmp_version" in packet
    is_unedited = _UNEDITED_RECORD in packet.to_bytes()
    return is_unedited and not is_from_photo_manager and properties.keys() <= short_user_properties.keys()


def migrate_packet(packet: XmpPacket, embedded_packet: XmpPacket, user_properties: XmpProperties) -> None:
    """Restore the embedded metadata that a sidecar hides, and escape the commas in latentlang's keywords.

    Args:
        packet: The sidecar to edit, which `needs_migration`.
        embedded_packet: The image's embedded metadata.
        user_properties: The properties of `packet`, without those that latentlang added.
    """
    # If a photo manager has saved embedded values in the sidecar, the user has deleted the missing ones.
    shared_values = _get_descriptive_values(user_properties) & _get_descriptive_values(embedded_packet.get_properties())
    if not (packet.toolkit and shared_values):
        _restore_embedded_metadata(packet, embedded_packet)
    for name in packet.get_items(ADDED_KEYWORDS_RECORD):
        for list_name in KEYWORD_LISTS:
            for item in find_keyword_items(packet, list_name, name):
                if "," in item:
                    packet.append_items(list_name, [escape_keyword(name, list_name)])
                    packet.remove_item(list_name, item)


def _get_descriptive_values(properties: XmpProperties) -> set[str]:
    return {text for name in _DESCRIPTIVE_PROPERTIES for text in properties.get(name, ())}


def _restore_embedded_metadata(packet: XmpPacket, embedded_packet: XmpPacket) -> None:
    # darktable saves its default rating when it imports a sidecar that has none. The lost keywords or caption show
    # that this happened here.
    has_default_rating = (
        "darktable:xmp_version" in packet and packet.get_text("xmp:Rating") == _DARKTABLE_DEFAULT_RATING
    )
    embedded_rating = embedded_packet.get_text("xmp:Rating")
    embedded_properties = embedded_packet.get_properties()
    if has_default_rating and embedded_rating not in ("", "0") and _get_descriptive_values(embedded_properties):
        packet.remove_property("xmp:Rating")

    create_hierarchy(packet)
    keywords = packet.get_items(HIERARCHY)
    for list_name in KEYWORD_LISTS:
        existing_items = packet.get_items(list_name)
        missing_items = [item for item in embedded_packet.get_items(list_name) if item not in existing_items]
        if missing_items and not existing_items and list_name not in (SUBJECT, HIERARCHY):
            # The restored list takes precedence over HIERARCHY, so it needs those keywords too.
            missing_items += [keyword.replace("/", "／").replace("|", "/") for keyword in keywords]
        packet.append_items(list_name, dict.fromkeys(missing_items))
    packet.copy_properties(embedded_packet, embedded_properties.keys() - packet.get_properties().keys())
