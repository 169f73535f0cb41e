"""The XMP format as photo managers read it: packets, keyword lists, and conversion from embedded metadata."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, Literal

from lxml import etree

from latentlang.image_io.metadata import read_embedded_metadata

NAMESPACES = {
    "acdsee": "http://ns.acdsee.com/iptc/1.0/",
    "crs": "http://ns.adobe.com/camera-raw-settings/1.0/",
    "darktable": "http://darktable.sf.net/",
    "dc": "http://purl.org/dc/elements/1.1/",
    "digiKam": "http://www.digikam.org/ns/1.0/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "latentlang": "urn:latentlang:xmp:1.0/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "mediapro": "http://ns.iview-multimedia.com/mediapro/1.0/",
    "MicrosoftPhoto": "http://ns.microsoft.com/photo/1.0/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
}
# Windows writes some namespaces without their final slash.
_PREFIXES = {uri.rstrip("/"): prefix for prefix, uri in NAMESPACES.items()}
_RDF = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"
_XML = "{http://www.w3.org/XML/1998/namespace}"
_INVALID_XML_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_EMPTY_PACKET = b"""<x:xmpmeta xmlns:x="adobe:ns:meta/">
 <rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
  <rdf:Description rdf:about=""/>
 </rdf:RDF>
</x:xmpmeta>
"""

type ArrayType = Literal["Bag", "Seq", "Alt"]

# The keywords that latentlang added. One that is listed here and is not in the keyword lists was deleted by the user.
ADDED_KEYWORDS_RECORD = "latentlang:written"
FORMAT_VERSION = "latentlang:version"

SUBJECT = "dc:subject"
HIERARCHY = "lr:hierarchicalSubject"
# Lists that digiKam or Immich read in preference to HIERARCHY. Creating one would hide the other lists.
PREFERRED_KEYWORD_LISTS = ("digiKam:TagsList", "MicrosoftPhoto:LastKeywordXMP")
KEYWORD_LISTS = (SUBJECT, HIERARCHY, *PREFERRED_KEYWORD_LISTS)
# Lists that digiKam reads only if there is no HIERARCHY.
_CATALOG_SETS = "mediapro:CatalogSets"
_ACDSEE_CATEGORIES = "acdsee:categories"
KEYWORD_PROPERTIES = (*KEYWORD_LISTS, _CATALOG_SETS, _ACDSEE_CATEGORIES)
_LEVEL_SEPARATORS = {HIERARCHY: "|"} | dict.fromkeys(PREFERRED_KEYWORD_LISTS, "/")
_FULLWIDTH_FORMS = {",": "，", "|": "｜", "/": "／"}

_IPTC = "Iptc.Application2."
# Each XMP property, with its array type and its source fields in order of precedence. Exposure, orientation, time and
# GPS position are not listed: photo managers read those from the image even if it has a sidecar.
_CONVERSIONS: dict[str, tuple[ArrayType | None, list[str]]] = {
    "dc:title": ("Alt", [f"{_IPTC}ObjectName"]),
    "dc:description": ("Alt", [f"{_IPTC}Caption", "Exif.Photo.UserComment", "Exif.Image.ImageDescription"]),
    "dc:rights": ("Alt", [f"{_IPTC}Copyright", "Exif.Image.Copyright"]),
    "dc:creator": ("Seq", [f"{_IPTC}Writer", f"{_IPTC}Contact", "Exif.Image.Artist", "Exif.Canon.OwnerName"]),
    "exif:UserComment": ("Alt", ["Exif.Photo.UserComment"]),
    "tiff:ImageDescription": ("Alt", ["Exif.Image.ImageDescription"]),
    "xmp:Rating": (None, ["Exif.Image.Rating"]),
    "Iptc4xmpCore:CountryCode": (None, [f"{_IPTC}CountryCode"]),
    "Iptc4xmpCore:IntellectualGenre": (None, [f"{_IPTC}ObjectAttribute"]),
    "Iptc4xmpCore:Location": (None, [f"{_IPTC}SubLocation"]),
    "Iptc4xmpCore:SubjectCode": ("Bag", [f"{_IPTC}Subject"]),
    "photoshop:AuthorsPosition": (None, [f"{_IPTC}BylineTitle"]),
    "photoshop:CaptionWriter": (None, [f"{_IPTC}Writer"]),
    "photoshop:Category": (None, [f"{_IPTC}Category"]),
    "photoshop:City": (None, [f"{_IPTC}City"]),
    "photoshop:Country": (None, [f"{_IPTC}CountryName"]),
    "photoshop:Credit": (None, [f"{_IPTC}Credit"]),
    "photoshop:Headline": (None, [f"{_IPTC}Headline"]),
    "photoshop:Instructions": (None, [f"{_IPTC}SpecialInstructions"]),
    "photoshop:Source": (None, [f"{_IPTC}Source"]),
    "photoshop:State": (None, [f"{_IPTC}ProvinceState"]),
    "photoshop:SupplementalCategories": ("Bag", [f"{_IPTC}SuppCategory"]),
    "photoshop:TransmissionReference": (None, [f"{_IPTC}TransmissionReference"]),
    "photoshop:Urgency": (None, [f"{_IPTC}Urgency"]),
}
_IPTC_KEYWORDS = f"{_IPTC}Keywords"
_IPTC_BYLINE = f"{_IPTC}Byline"
_WINDOWS_KEYWORDS = "Exif.Image.XPKeywords"
_RATING_PERCENT = "Exif.Image.RatingPercent"
_CONVERTED_KEYS = {key for _, keys in _CONVERSIONS.values() for key in keys}
_SOURCE_KEYS = {*_CONVERTED_KEYS, _IPTC_KEYWORDS, _IPTC_BYLINE, _WINDOWS_KEYWORDS, _RATING_PERCENT}
_DARKTABLE_METADATA = {"darktable:colorlabels", "darktable:version_name", "darktable:image_id"}


class XmpPacket:
    """An XMP document whose top-level properties can be edited. Everything else in it is preserved.

    A property's `name` is `prefix:localName`, with a prefix from `NAMESPACES`.

    Args:
        content: The serialized packet. By default it is empty.

    Raises:
        ValueError: `content` is not XMP.
    """

    def __init__(self, content: bytes = _EMPTY_PACKET) -> None:
        if b"\0" not in content[:4]:  # UTF-8, which some programs terminate with NUL
            content = content.rstrip(b"\0 \t\r\n")
        try:
            root = etree.fromstring(content, etree.XMLParser(resolve_entities=False, strip_cdata=False))
        except etree.XMLSyntaxError as error:
            raise ValueError(f"it is not valid XML ({error.msg})") from None
        self._tree = root.getroottree()
        graph = next(root.iter(f"{_RDF}RDF"), None)
        if graph is None or self._tree.docinfo.doctype:
            raise ValueError("it is XML, but not XMP")
        self._graph = graph

    def __contains__(self, name: str) -> bool:
        return bool(self._find_nodes(name))

    @property
    def toolkit(self) -> str:
        """The name of the library that serialized the packet, or an empty string."""
        return self._tree.getroot().get("{adobe:ns:meta/}xmptk", "")

    def to_bytes(self) -> bytes:
        """Serialize the packet.

        Returns:
            UTF-8 XML, with a declaration only if the parsed content had one.
        """
        has_declaration = self._tree.docinfo.standalone is not None
        return etree.tostring(self._tree, encoding="UTF-8", xml_declaration=has_declaration) + b"\n"

    def get_properties(self) -> dict[str, tuple[str, ...]]:
        """Read every property in a form that does not depend on its serialization.

        Returns:
            The texts of each property, by name. One of an unknown namespace is named `{uri}localName`.
        """
        return {
            _get_property_name(tag): _get_property_value(parent, tag, element)
            for parent, tag, element in self._iter_nodes()
        }

    def get_text(self, name: str) -> str:
        """Read a simple property.

        Args:
            name: The property's name.

        Returns:
            Its stripped value, or an empty string if it is absent.
        """
        for parent, tag, element in self._find_nodes(name):
            return (parent.get(tag) if element is None else element.text or "").strip()
        return ""

    def set_text(self, name: str, text: str) -> None:
        """Create or replace a simple property.

        Args:
            name: The property's name.
            text: Its value. Characters that XML forbids become spaces.
        """
        self.remove_property(name)
        self._create_element(name).text = _INVALID_XML_CHARACTERS.sub(" ", text)

    def get_items(self, name: str) -> list[str]:
        """Read an `rdf:Bag` or `rdf:Seq` property.

        Args:
            name: The property's name.

        Returns:
            Its items, or an empty list if it is absent or blank.
        """
        array = self._find_array(name)
        return [] if array is None else [item.text or "" for item in array.iterchildren(f"{_RDF}li")]

    def append_items(self, name: str, items: Iterable[str], array_type: ArrayType = "Bag") -> None:
        """Append to an array property.

        Args:
            name: The property's name.
            items: The texts to append. If there are none, the packet is unchanged.
            array_type: The type of the array, if it must be created.
        """
        array = self._find_array(name)
        for text in items:
            if array is None:
                self.remove_property(name)
                array = etree.SubElement(self._create_element(name), f"{_RDF}{array_type}")
            attributes = {f"{_XML}lang": "x-default"} if array_type == "Alt" else {}
            item = etree.SubElement(array, f"{_RDF}li", attributes)
            item.text, item.tail = _INVALID_XML_CHARACTERS.sub(" ", text), "\n"
            _pad_array(array)

    def remove_item(self, name: str, text: str) -> None:
        """Remove matching items from an array property, and the property if it is then empty.

        Args:
            name: The property's name.
            text: The exact text of the items to remove.
        """
        array = self._find_array(name)
        if array is None:
            return
        for item in array.findall(f"{_RDF}li"):
            if item.text == text:
                array.remove(item)
        if not self.get_items(name):
            self.remove_property(name)

    def remove_property(self, name: str) -> None:
        """Remove every occurrence of a property.

        Args:
            name: The property's name.
        """
        for parent, tag, element in self._find_nodes(name):
            if element is None:
                del parent.attrib[tag]
            else:
                parent.remove(element)

    def copy_properties(self, source: XmpPacket, names: Iterable[str]) -> None:
        """Copy properties from another packet.

        Args:
            source: The packet to copy from.
            names: The properties to copy, which this packet must not have.
        """
        selected_names = set(names)
        for parent, tag, element in source._iter_nodes():
            if _get_property_name(tag) not in selected_names:
                continue
            if element is None:
                namespace = etree.QName(tag).namespace
                nsmap = {prefix: uri for prefix, uri in parent.nsmap.items() if uri == namespace}
                copied_element = etree.Element(tag, nsmap=nsmap)
                copied_element.text = parent.get(tag)
            else:
                copied_element = deepcopy(element)
                for array in copied_element.iterchildren(f"{_RDF}Bag", f"{_RDF}Seq", f"{_RDF}Alt"):
                    _pad_array(array)
            copied_element.tail = "\n"
            self._get_description().append(copied_element)

    def _iter_nodes(self) -> Iterator[tuple[Any, str, Any]]:
        """Yield the `rdf:Description`, tag and element of each property. The element is None for an attribute."""
        for description in self._graph.iterchildren(f"{_RDF}Description"):
            for tag in description.attrib:
                if tag.startswith("{") and not tag.startswith((_RDF, _XML)):
                    yield description, tag, None
            for element in description.iterchildren(etree.Element):
                yield description, element.tag, element

    def _find_nodes(self, name: str) -> list[tuple[Any, str, Any]]:
        suffix = "}" + name.rpartition(":")[2]
        return [
            (parent, tag, element)
            for parent, tag, element in self._iter_nodes()
            if tag.endswith(suffix) and _get_property_name(tag) == name
        ]

    def _find_array(self, name: str) -> Any:
        nodes = self._find_nodes(name)
        elements = [element for _, _, element in nodes if element is not None]
        children = [child for element in elements for child in element.iterchildren(etree.Element)]
        is_array = len(children) <= 1 and all(child.tag in (f"{_RDF}Bag", f"{_RDF}Seq") for child in children)
        if len(nodes) > 1 or not is_array or self.get_text(name):
            raise ValueError(f"its {name} is not one list of keywords")
        return children[0] if children else None

    def _get_description(self) -> Any:
        description = self._graph.find(f"{_RDF}Description")
        if description is None:
            description = etree.SubElement(self._graph, f"{_RDF}Description", {f"{_RDF}about": ""})
        return description

    def _create_element(self, name: str) -> Any:
        prefix, _, local_name = name.partition(":")
        uri = NAMESPACES[prefix]
        element = etree.SubElement(self._get_description(), f"{{{uri}}}{local_name}", nsmap={prefix: uri})
        element.tail = "\n"
        return element


def _pad_array(array: Any) -> None:
    """Start an array and its property with whitespace. In a short sidecar, darktable skips their first child node."""
    for element in (array.getparent(), array):
        element.text = element.text or "\n"


def _get_property_name(tag: str) -> str:
    uri, _, local_name = tag.removeprefix("{").partition("}")
    prefix = _PREFIXES.get(uri.rstrip("/"))
    return f"{prefix}:{local_name}" if prefix else tag


def _get_property_value(parent: Any, tag: str, element: Any) -> tuple[str, ...]:
    """Return the texts and attribute values under a property, which do not depend on its formatting."""
    if element is None:
        texts = [parent.get(tag)]
    else:
        texts = []
        for node in element.iter(etree.Element):
            texts += [value for key, value in node.attrib.items() if not key.startswith(_XML)]
            texts.append(node.text or "")
    return tuple(filter(None, map(str.strip, texts)))


def is_latentlang_property(name: str) -> bool:
    """Check a property's namespace.

    Args:
        name: The property's name.

    Returns:
        Whether it is latentlang's own bookkeeping, such as `ADDED_KEYWORDS_RECORD`.
    """
    return name.startswith("latentlang:")


def escape_keyword(name: str, list_name: str) -> str:
    """Prevent photo managers from splitting a keyword.

    Args:
        name: The keyword.
        list_name: The keyword list to which it is written.

    Returns:
        The keyword with fullwidth forms in place of commas and the list's level separator.
    """
    for separator in filter(None, (",", _LEVEL_SEPARATORS.get(list_name))):
        name = name.replace(separator, _FULLWIDTH_FORMS[separator])
    return name


def normalize_keyword(keyword: str) -> str:
    """Compute a key for comparing keywords.

    Args:
        keyword: A keyword, escaped or not.

    Returns:
        The stripped NFC form, with every separator escaped. Letter case is preserved.
    """
    return unicodedata.normalize("NFC", keyword).strip().translate(str.maketrans(_FULLWIDTH_FORMS))


def get_leaf_keywords(packet: XmpPacket, list_name: str) -> list[str]:
    """Read the last level of each keyword in a list: `dog` for `Animals|dog`.

    Args:
        packet: The packet to read.
        list_name: One of `KEYWORD_LISTS`.

    Returns:
        The normalized keywords.
    """
    keywords = packet.get_items(list_name)
    if separator := _LEVEL_SEPARATORS.get(list_name):
        keywords = [keyword.rpartition(separator)[2] for keyword in keywords]
    return list(map(normalize_keyword, keywords))


def find_keyword_items(packet: XmpPacket, list_name: str, name: str) -> list[str]:
    """Find a keyword among the top-level items of a list.

    Args:
        packet: The packet to read.
        list_name: One of `KEYWORD_LISTS`.
        name: The keyword.

    Returns:
        The matching items as they are stored, escaped or not.
    """
    separator = _LEVEL_SEPARATORS.get(list_name)
    top_level_items = [item for item in packet.get_items(list_name) if not separator or separator not in item]
    return [item for item in top_level_items if normalize_keyword(item) == normalize_keyword(name)]


def create_hierarchy(packet: XmpPacket) -> None:
    """If `HIERARCHY` is empty, fill it from the lists that photo managers stop reading once it exists.

    Args:
        packet: The packet to edit.
    """
    if not packet.get_items(HIERARCHY):
        keywords = [*packet.get_items(SUBJECT), *packet.get_items(_CATALOG_SETS), *_parse_acdsee_categories(packet)]
        packet.append_items(HIERARCHY, dict.fromkeys(keywords))


def _parse_acdsee_categories(packet: XmpPacket) -> list[str]:
    """Return the assigned categories as `Parent|Child`. ACDSee stores them as an XML document in a text property."""
    keywords = []
    with suppress(etree.XMLSyntaxError):  # the property is absent, or no program can parse it
        parser = etree.XMLParser(resolve_entities=False)
        root = etree.fromstring(packet.get_text(_ACDSEE_CATEGORIES).encode(), parser)
        for category in root.iterfind(".//Category[@Assigned='1']"):
            levels = [category, *category.iterancestors("Category")]
            keywords.append("|".join((level.text or "").strip() for level in reversed(levels)))
    return keywords


def convert_embedded_metadata(image_path: Path) -> XmpPacket:
    """Convert an image's embedded metadata to XMP. Photo managers stop showing it once a sidecar exists.

    Args:
        image_path: The image file.

    Returns:
        A packet with the embedded XMP, completed from the IPTC and EXIF fields.

    Raises:
        ValueError: The embedded metadata cannot be read.
    """
    metadata = read_embedded_metadata(image_path, _SOURCE_KEYS)
    packet = XmpPacket()
    try:
        if metadata.xmp.strip(b"\0 \t\r\n"):
            embedded_packet = XmpPacket(metadata.xmp)
            properties = embedded_packet.get_properties()
            names = [name for name, value in properties.items() if value and _should_copy_property(name)]
            packet.copy_properties(embedded_packet, names)
        _convert_keywords(packet, metadata.fields)
    except ValueError as error:
        raise ValueError(f"cannot read the XMP embedded in {image_path.name}: {error}") from None
    _convert_fields(packet, metadata.fields)
    return packet


def _should_copy_property(name: str) -> bool:
    """Return False for latentlang's properties, and for edit history, which a sidecar would apply a second time."""
    is_edit = name.startswith(("crs:", "darktable:")) and name not in _DARKTABLE_METADATA
    return not is_edit and not is_latentlang_property(name)


def _convert_fields(packet: XmpPacket, fields: dict[str, list[str]]) -> None:
    for name, (array_type, keys) in _CONVERSIONS.items():
        values = next((fields[key] for key in keys if key in fields), [])
        if name == "dc:creator":  # darktable 4.2 ignores the byline, and later versions prefer it
            values = list(dict.fromkeys([*fields.get(_IPTC_BYLINE, []), *values]))
        if not values or name in packet:
            continue
        if array_type is None:
            packet.set_text(name, values[0])
        else:
            packet.append_items(name, values[:1] if array_type == "Alt" else values, array_type)
    [rating_percent, *_] = fields.get(_RATING_PERCENT, [""])
    if "xmp:Rating" not in packet and rating_percent.isdecimal():
        packet.set_text("xmp:Rating", str(int(rating_percent) * 5 // 100))  # as darktable converts it


def _convert_keywords(packet: XmpPacket, fields: dict[str, list[str]]) -> None:
    """Append the IPTC and Windows keywords. darktable shows XMP and IPTC keywords, and splits only the former."""
    create_hierarchy(packet)
    keywords = list(fields.get(_IPTC_KEYWORDS, []))
    for text in fields.get(_WINDOWS_KEYWORDS, []):
        keywords += map(str.strip, text.split(";"))
    keywords = list(dict.fromkeys(filter(None, keywords)))
    escaped_keywords = [escape_keyword(keyword, SUBJECT) for keyword in keywords]
    for list_name, items in {SUBJECT: keywords, HIERARCHY: escaped_keywords}.items():
        existing_items = set(packet.get_items(list_name))
        packet.append_items(list_name, [item for item in items if item not in existing_items])
