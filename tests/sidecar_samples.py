"""Images with metadata, XMP packets, and readers that are independent of latentlang: exiftool and darktable."""

import json
import shutil
import sqlite3
import subprocess
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import pillow_heif
import pytest
from samples import create_color_image

needs_exiftool = pytest.mark.skipif(not shutil.which("exiftool"), reason="exiftool is not installed")
needs_darktable = pytest.mark.skipif(not shutil.which("darktable-cli"), reason="darktable is not installed")

NAMESPACES = {
    "acdsee": "http://ns.acdsee.com/iptc/1.0/",
    "crs": "http://ns.adobe.com/camera-raw-settings/1.0/",
    "darktable": "http://darktable.sf.net/",
    "dc": "http://purl.org/dc/elements/1.1/",
    "digiKam": "http://www.digikam.org/ns/1.0/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "mediapro": "http://ns.iview-multimedia.com/mediapro/1.0/",
    "MicrosoftPhoto": "http://ns.microsoft.com/photo/1.0",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
}


def build_xmp(properties=None, toolkit=None, extra_xml=""):
    """Serialize `properties`. A list becomes an `rdf:Bag`, and any other value an attribute."""
    attributes, elements = "", ""
    for name, value in (properties or {}).items():
        if isinstance(value, list):
            elements += f"<{name}>\n{_build_bag(value)}</{name}>\n"
        else:
            attributes += f' {name}="{value}"'
    used_namespaces = {prefix: uri for prefix, uri in NAMESPACES.items() if f"{prefix}:" in attributes + elements}
    declarations = "".join(f' xmlns:{prefix}="{uri}"' for prefix, uri in used_namespaces.items())
    toolkit_attribute = f' x:xmptk="{toolkit}"' if toolkit else ""
    return (
        f'<x:xmpmeta xmlns:x="adobe:ns:meta/"{toolkit_attribute}>\n'
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">\n'
        f'<rdf:Description rdf:about=""{declarations}{attributes}>\n{elements}{extra_xml}</rdf:Description>\n'
        "</rdf:RDF>\n</x:xmpmeta>\n"
    )


def build_version_030_xmp(names, properties=None, toolkit=None):
    """Return what latentlang 0.3.0 wrote when it added `names` to a sidecar with `properties`."""
    properties = properties or {}
    keywords = [*properties.get("dc:subject", []), *names]
    record = f'<latentlang:written xmlns:latentlang="urn:latentlang:xmp:1.0/">{_build_bag(names)}</latentlang:written>'
    hierarchy = [keyword.replace("|", "｜") for keyword in keywords]
    return build_xmp(properties | {"dc:subject": keywords, "lr:hierarchicalSubject": hierarchy}, toolkit, record)


def _build_bag(items):
    return "<rdf:Bag>\n" + "".join(f"<rdf:li>{item}</rdf:li>" for item in items) + "</rdf:Bag>"


def write_image(path, color="red", seed=0, properties=None, **options):
    """Write an image, with `properties` as embedded XMP. A raw suffix gets a TIFF, which is read as its preview."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image, xmp = create_color_image(color, seed), build_xmp(properties).encode() if properties else None
    if path.suffix == ".heic":
        pillow_heif.from_pillow(image).save(path, xmp=xmp)
    elif path.suffix.lower() in (".nef", ".cr2", ".dng"):
        image.save(path, "TIFF", **options, **({"tiffinfo": {700: xmp}} if xmp else {}))
    else:
        image.save(path, quality=98, **options, **({"xmp": xmp} if xmp else {}))
    return path


def run_exiftool(*arguments):
    subprocess.run(["exiftool", "-q", "-m", "-overwrite_original", *map(str, arguments)], check=True)


def read_with_exiftool(*paths):
    """Return the XMP properties of each file, by file name."""
    rows = json.loads(subprocess.check_output(["exiftool", "-json", "-struct", "-XMP:all", "-Warning", *paths]))
    return {Path(row.pop("SourceFile")).name: row for row in rows}


def import_into_darktable(image_directories, work_directory):
    """Return what darktable shows, by directory name and then by (file name, version). It writes no sidecar."""
    (work_directory / "exports").mkdir(parents=True)
    command = ["darktable-cli", *(part for directory in image_directories for part in ("--import", directory))]
    command += [work_directory / "exports", "--out-ext", "none", "--core", "--disable-opencl"]
    command += ["--library", work_directory / "library.db", "--conf", "write_sidecar_files=never"]
    command += ["--configdir", work_directory, "--cachedir", work_directory]
    command += ["--conf", "ui_last/import_last_tags_imported=TRUE"]
    # darktable-cli has no import-only mode. With an unknown --out-ext it exits after the import, before rendering.
    subprocess.run(command, capture_output=True, timeout=300)

    metadata_by_directory = defaultdict(dict)
    with closing(sqlite3.connect(work_directory / "library.db")) as database:
        database.text_factory = lambda content: content.decode(errors="replace")
        database.execute("ATTACH ? AS data", [str(work_directory / "data.db")])

        def select_rows(query, image_id):
            return database.execute(query, [image_id]).fetchall()

        for image_id, directory, file_name, version, rating, *capture in database.execute(
            "SELECT images.id, folder, filename, version, flags & 15, datetime_taken, orientation, latitude, longitude "
            "FROM images JOIN film_rolls ON film_rolls.id = film_id"
        ).fetchall():
            tags = select_rows("SELECT name FROM tagged_images JOIN data.tags ON id = tagid WHERE imgid = ?", image_id)
            metadata_by_directory[Path(directory).name][file_name, version] = {
                "rating": rating,
                "capture": capture,
                "keywords": {name for (name,) in tags if not name.startswith("darktable|")},
                "labels": select_rows("SELECT color FROM color_labels WHERE imgid = ?", image_id),
                "texts": dict(select_rows("SELECT key, value FROM meta_data WHERE id = ?", image_id)),
            }
    return metadata_by_directory
