"""darktable shows after `tag --xmp` what it showed before, plus latentlang's keywords. The tests share one import."""

import shutil

import pytest
from sidecar_samples import (
    build_version_030_xmp,
    build_xmp,
    import_into_darktable,
    needs_darktable,
    needs_exiftool,
    run_exiftool,
    write_image,
)

import latentlang

pytestmark = [needs_darktable, needs_exiftool]

TAG_NAME, ESCAPED_KEYWORD = "warm, not|cold", "warm， not｜cold"
LIGHTROOM_PROPERTIES = {
    "xmp:Rating": 5,
    "xmp:Label": "Green",
    "dc:subject": ["Alice"],
    "lr:hierarchicalSubject": ["People|Alice"],
}
FORMAT_FILE_NAMES = ["format.jpg", "format1.tif", "format2.png", "format3.webp", "format4.avif", "format5.nef"]
# The rating that darktable shows for each matching image, before and after.
EXPECTED_RATINGS = dict.fromkeys(FORMAT_FILE_NAMES, 4) | {
    "lightroom.jpg": 5,
    "iptc.jpg": 1,
    "exif.jpg": 3,
    "rejected.jpg": 8,
    "edited.jpg": 2,
    "short.jpg": 5,
    "versions.jpg": 4,
    "series_01.jpg": 3,
    "stem.cr2": 2,
    "twin.jpg": 1,
    "old.jpg": 5,
    "old_versions.jpg": 4,
    "old_short.jpg": 5,
}


def write_originals(directory):
    texts = ["-XMP:Title=Zürich", "-XMP:Description=By the lake", "-XMP:Creator=Ann", "-XMP:Rights=CC0"]
    capture = ["-EXIF:DateTimeOriginal=2011:01:02 03:04:05", "-EXIF:GPSLatitude=10.5", "-EXIF:GPSLatitudeRef=N"]
    capture += ["-EXIF:GPSLongitude=20.25", "-EXIF:GPSLongitudeRef=W", "-EXIF:Orientation#=6"]
    paths = [write_image(directory / name.replace(".nef", ".tiff")) for name in FORMAT_FILE_NAMES]
    run_exiftool("-XMP:Rating=4", "-XMP:Subject=Holiday", *texts, *capture, *paths)
    paths[-1].rename(directory / FORMAT_FILE_NAMES[-1])
    run_exiftool("-IPTC:Keywords=Alice", write_image(directory / "lightroom.jpg", properties=LIGHTROOM_PROPERTIES))
    iptc = ["-IPTC:Keywords=Café", "-IPTC:Caption-Abstract=News", "-IPTC:By-line=Bo", "-IPTC:CopyrightNotice=AP"]
    run_exiftool(*iptc, "-EXIF:Artist=Bo", write_image(directory / "iptc.jpg"))
    run_exiftool("-IPTC:By-line=Bo", "-EXIF:Artist=Ann", write_image(directory / "creators.jpg"))
    exif = ["-EXIF:Rating=3", "-EXIF:Artist=Märy", "-EXIF:Copyright=Mine", "-EXIF:ImageDescription=Camera"]
    run_exiftool(*exif, "-EXIF:UserComment=Über", write_image(directory / "exif.jpg"))
    write_image(directory / "rejected.jpg", properties={"xmp:Rating": -1})
    write_image(directory / "series.jpg", "blue", properties={"xmp:Rating": 2})
    write_image(directory / "series_01.jpg", properties={"xmp:Rating": 3})
    write_image(directory / "stem.jpg", "blue", properties={"xmp:Rating": 4})
    write_image(directory / "stem.cr2", properties={"xmp:Rating": 2})
    write_image(directory / "twin.cr2", "blue")
    write_image(directory / "old.jpg", properties=LIGHTROOM_PROPERTIES)
    for stem in ("edited", "short", "versions", "twin", "old_versions", "old_short"):
        write_image(directory / f"{stem}.jpg")
    sidecars = {
        "edited.jpg.xmp": {"darktable:xmp_version": 5, "xmp:Rating": 2, "dc:subject": ["Bob"]},
        "short.xmp": LIGHTROOM_PROPERTIES,
        "old_short.xmp": {"xmp:Rating": 5},
        "versions_01.jpg.xmp": {"darktable:xmp_version": 5, "xmp:Rating": 4},
        "old_versions_01.jpg.xmp": {"darktable:xmp_version": 5, "xmp:Rating": 4},
    }
    for name, properties in sidecars.items():
        (directory / name).write_text(build_xmp(properties))


@pytest.fixture(scope="module")
def darktable_metadata(tmp_path_factory, pipeline, get_color_concept):
    root = tmp_path_factory.mktemp("darktable")
    write_originals(root / "before")
    shutil.copytree(root / "before", tagged_directory := root / "after")
    for name, properties in {"old": {}, "old_versions": {}, "old_short": {"xmp:Rating": 2}}.items():
        (tagged_directory / f"{name}.jpg.xmp").write_text(build_version_030_xmp([TAG_NAME], properties))
    tags = latentlang.Library(tagged_directory, pipeline).tag({TAG_NAME: get_color_concept("red")})
    assert not latentlang.write_keywords(tags).problems
    return import_into_darktable([root / "before", tagged_directory], root / "work")


def test_same_images_and_versions_are_listed(darktable_metadata):
    assert darktable_metadata["after"].keys() == darktable_metadata["before"].keys()
    assert ("versions.jpg", 1) in darktable_metadata["after"]


@pytest.mark.parametrize("file_name", EXPECTED_RATINGS)
def test_matching_image_gains_only_the_keyword(darktable_metadata, file_name):
    key = file_name, int("versions" in file_name)
    before, after = darktable_metadata["before"][key], darktable_metadata["after"][key]
    assert before["rating"] == EXPECTED_RATINGS[file_name]
    assert after == before | {"keywords": before["keywords"] | {ESCAPED_KEYWORD}}


def test_iptc_fields_are_kept(darktable_metadata):
    metadata = darktable_metadata["after"]["iptc.jpg", 0]
    assert set(metadata["texts"].values()) == {"News", "Bo", "AP"} and metadata["keywords"] == {"Café", ESCAPED_KEYWORD}
    assert list(darktable_metadata["after"]["creators.jpg", 0]["texts"].values()) == ["Bo, Ann"]


@pytest.mark.parametrize("file_name", ["series.jpg", "stem.jpg", "twin.cr2"])
def test_other_image_with_similar_name_is_unchanged(darktable_metadata, file_name):
    assert darktable_metadata["after"][file_name, 0] == darktable_metadata["before"][file_name, 0]
