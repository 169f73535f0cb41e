"""Keywords in XMP sidecars. test_darktable.py checks them in a photo manager."""

import errno
import os
import resource

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from samples import create_color_image
from sidecar_samples import (
    build_version_030_xmp,
    build_xmp,
    needs_exiftool,
    read_with_exiftool,
    run_exiftool,
    write_image,
)

import latentlang
from latentlang.search import sidecar_merge
from latentlang.search.sidecar_merge import add_keyword, get_added_keywords, remove_keyword
from latentlang.search.xmp import KEYWORD_LISTS, XmpPacket

EDITED_XMP = """<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
 <rdf:Description rdf:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmlns:darktable="http://darktable.sf.net/"
   xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:digiKam="http://www.digikam.org/ns/1.0/" xmp:Rating="5">
  <!-- a note -->
  <darktable:history><rdf:Seq><rdf:li darktable:operation="exposure" darktable:params="00ff"/></rdf:Seq>
  </darktable:history>
  <dc:subject><rdf:Bag><rdf:li>Zürich</rdf:li><rdf:li>Mine</rdf:li></rdf:Bag></dc:subject>
  <digiKam:TagsList><rdf:Seq><rdf:li>Places/Zürich</rdf:li><rdf:li>Mine</rdf:li></rdf:Seq></digiKam:TagsList>
 </rdf:Description>
</rdf:RDF></x:xmpmeta>
<?xpacket end="w"?>"""


def read_packet(path):
    return XmpPacket(path.read_bytes())


def read_keywords(directory):
    """Return the `dc:subject` of each sidecar, by file name."""
    return {path.name: read_packet(path).get_items("dc:subject") for path in directory.glob("*.[xX][mM][pP]")}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "images").mkdir()
    return tmp_path / "images"


@pytest.fixture
def tag_directory(directory, pipeline, get_color_concept):
    """Return a function that writes each name in `colors` as a keyword of the images of its color."""

    def write_keywords(colors=None, images=directory):
        concepts = {name: get_color_concept(color) for name, color in (colors or {"warm": "red"}).items()}
        return latentlang.write_keywords(latentlang.Library(images, pipeline).tag(concepts))

    return write_keywords


@needs_exiftool
def test_command_writes_name_as_text_and_changes_no_image(
    color_directory, save_color_concept, model_directory, run_cli
):
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in color_directory.rglob("*.png")}
    run_cli(
        "tag",
        color_directory,
        "--concept",
        save_color_concept("red", "<R&D>|cafe\u0301"),
        "--xmp",
        "--model",
        model_directory,
    )
    assert {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in before} == before
    added = {path for path in color_directory.rglob("*") if path.is_file()} - before.keys()
    assert added == {color_directory / f"red/{index}.png.xmp" for index in range(6)}
    for properties in read_with_exiftool(*added).values():
        assert (properties["Subject"], properties["HierarchicalSubject"]) == (["<R&D>|café"], ["<R&D>｜café"])
        assert "Warning" not in properties


@needs_exiftool
def test_new_sidecar_has_embedded_metadata_of_each_format(directory, tag_directory):
    suffixes = ["jpg", "tif", "png", "webp", "heic", "avif"]
    paths = [write_image(directory / f"{suffix}.{suffix}") for suffix in suffixes]
    xmp = ["-XMP:Rating=5", "-XMP:Subject=Alice", "-XMP:Title-de=Zürich", "-XMP:TagsList=People/Alice"]
    region = "-XMP:RegionInfo={RegionList=[{Name=Alice,Type=Face}]}"
    run_exiftool(*xmp, region, "-EXIF:Artist=Märy", "-EXIF:XPKeywords=sea;sun", "-IPTC:City=Genève", *paths)
    paths[0] = paths[0].rename(directory / os.fsdecode(b"not utf-8 \xff.jpg"))
    assert not tag_directory().problems
    sidecars = [path.with_name(f"{path.name}.xmp").rename(directory / f"{path.suffix[1:]}.xmp") for path in paths]
    for name, properties in read_with_exiftool(*sidecars).items():
        assert (properties["Rating"], properties["Title-de"], properties["Creator"]) == (5, "Zürich", ["Märy"]), name
        assert properties["Subject"] == properties["HierarchicalSubject"] == ["Alice", "sea", "sun", "warm"]
        assert properties["TagsList"] == ["People/Alice", "warm"] and "Warning" not in properties
        assert properties["RegionInfo"]["RegionList"] == [{"Name": "Alice", "Type": "Face"}]
        assert properties.get("City") == ("Genève" if name[:3] in ("jpg", "tif", "png") else None)


@pytest.mark.parametrize(
    ("comment", "expected"),
    [(b"ASCII\0\0\0Caf\xe9", "Café"), (b"ASCII\0\0\0    ", "camera"), (bytes(8) + b"\x01\x02\xff", "camera")],
    ids=["latin-1", "blank", "binary"],
)
def test_exif_comment_becomes_description_if_it_is_text(comment, expected, directory, tag_directory):
    exif = Image.Exif()
    exif[0x010E], exif[0x8769] = "camera", {0x9286: comment}
    write_image(directory / "a.jpg", exif=exif.tobytes())
    tag_directory()
    assert read_packet(directory / "a.jpg.xmp").get_properties()["dc:description"] == (expected,)


def test_edit_history_of_exported_image_is_not_copied(directory, tag_directory):
    properties = {"darktable:xmp_version": 5, "darktable:history": ["exposure"], "crs:Exposure2012": 1, "xmp:Rating": 3}
    write_image(directory / "a.jpg", properties=properties)
    tag_directory()
    content = (directory / "a.jpg.xmp").read_text()
    assert ">3<" in content and "darktable" not in content and "Exposure" not in content


def test_generated_sidecar_follows_embedded_edits_until_another_program_saves_it(directory, tag_directory):
    sidecar_path = directory / "a.jpg.xmp"
    for rating in (2, 5):
        write_image(directory / "a.jpg", properties={"xmp:Rating": rating})
        assert tag_directory().changed == 1 and read_packet(sidecar_path).get_text("xmp:Rating") == str(rating)
    assert tag_directory().unchanged == 1
    sidecar_path.write_text(sidecar_path.read_text().replace(">5<", ">3<"))
    tag_directory({"warm": "blue"})
    assert read_packet(sidecar_path).get_text("xmp:Rating") == "3" and read_keywords(directory) == {"a.jpg.xmp": []}


def test_image_with_corrupt_embedded_xmp_is_skipped(directory, tag_directory):
    write_image(directory / "a.webp", xmp=EDITED_XMP[:400].encode())
    [problem] = tag_directory().problems
    assert "embedded in a.webp" in problem and not read_keywords(directory)


@pytest.mark.parametrize(
    ("properties", "list_name", "expected"),
    [
        ({"MicrosoftPhoto:LastKeywordXMP": ["Pets/Rex"]}, "MicrosoftPhoto:LastKeywordXMP", ["Pets/Rex", "warm"]),
        ({"mediapro:CatalogSets": ["Pets|Rex"]}, "lr:hierarchicalSubject", ["Pets|Rex", "warm"]),
        (
            {
                "acdsee:categories": "&lt;Categories>&lt;Category Assigned='0'>Pets"
                "&lt;Category Assigned='1'>Rex&lt;/Category>&lt;/Category>&lt;/Categories>"
            },
            "lr:hierarchicalSubject",
            ["Pets|Rex", "warm"],
        ),
        ({"digiKam:TagsList": [], "dc:subject": ["Rex"]}, "digiKam:TagsList", []),
        ({"xmp:Rating": 2}, "lr:hierarchicalSubject", ["embedded", "warm"]),
        ({"darktable:xmp_version": 5}, "lr:hierarchicalSubject", ["warm"]),
    ],
    ids=["windows", "mediapro", "acdsee", "empty", "immich", "darktable"],
)
def test_list_that_takes_precedence_has_all_visible_keywords(properties, list_name, expected, directory, tag_directory):
    write_image(directory / "a.jpg", properties={"dc:subject": ["embedded"]})
    (directory / "a.jpg.xmp").write_text(build_xmp(properties))
    tag_directory()
    assert read_packet(directory / "a.jpg.xmp").get_items(list_name) == expected


@needs_exiftool
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_existing_sidecar_keeps_user_edits_and_loses_only_added_keywords(encoding, directory, tag_directory, tmp_path):
    write_image(directory / "a.png")
    (original_path := tmp_path / "original.xmp").write_text(EDITED_XMP, encoding="utf-8")
    (sidecar_path := directory / "a.png.xmp").write_text(EDITED_XMP, encoding=encoding)
    assert tag_directory({"warm": "red", "mine": "red", "kept": "red"}).changed == 1
    assert "<!-- a note -->" in sidecar_path.read_text(encoding="utf-8")
    before, after = read_with_exiftool(original_path, sidecar_path).values()
    assert after["Subject"] == after["HierarchicalSubject"] == ["Zürich", "Mine", "warm", "kept"]
    assert after["TagsList"] == ["Places/Zürich", "Mine", "warm", "kept"]
    assert (after["Rating"], after["History"]) == (5, before["History"])

    run_exiftool("-Subject+=later", sidecar_path)
    modification_time = sidecar_path.stat().st_mtime_ns
    assert tag_directory().unchanged == 1 and sidecar_path.stat().st_mtime_ns == modification_time
    tag_directory({"warm": "blue", "mine": "blue", "later": "blue"})
    assert read_keywords(directory) == {"a.png.xmp": ["Zürich", "Mine", "kept", "later"]}
    assert read_packet(sidecar_path).get_items("digiKam:TagsList") == ["Places/Zürich", "Mine", "kept"]


@pytest.mark.parametrize("sidecar_name", ["a.png.xmp", "a.xmp"])
@pytest.mark.parametrize(
    "content",
    [
        "",
        EDITED_XMP[:300],
        "<notes/>",
        EDITED_XMP.replace("<x:xmpmeta", '<!DOCTYPE x [<!ENTITY e "text">]><x:xmpmeta'),
        EDITED_XMP.replace("<rdf:Bag><rdf:li>Zürich</rdf:li><rdf:li>Mine</rdf:li></rdf:Bag>", "Zürich, Mine"),
    ],
    ids=["empty", "truncated", "other", "entities", "text"],
)
def test_invalid_sidecar_is_reported_and_not_shadowed(content, sidecar_name, directory, tag_directory):
    write_image(directory / "a.png"), write_image(directory / "b.png")
    (directory / sidecar_name).write_text(content, encoding="utf-8")
    [problem] = tag_directory().problems
    assert f"{sidecar_name} is skipped" in problem and (directory / sidecar_name).read_text("utf-8") == content
    assert {path.name for path in directory.glob("*.xmp")} == {sidecar_name, "b.png.xmp"}


@pytest.mark.parametrize(
    ("image_name", "content"),
    [
        ("a.nef", build_xmp({"xmp:Rating": 5})),
        ("a.jpg", build_xmp({"xmp:Rating": 5}) + "\0"),
        ("a.jpg", build_xmp({"xmp:Rating": 5}, extra_xml='<subject xmlns="http://purl.org/dc/elements/1.1/"/>')),
    ],
    ids=["raw", "trailing NUL", "empty subject"],
)
def test_short_sidecar_is_updated_and_not_shadowed(image_name, content, directory, tag_directory):
    write_image(directory / image_name)
    (directory / "a.xmp").write_text(content)
    assert not tag_directory().problems and read_keywords(directory) == {"a.xmp": ["warm"]}
    assert read_packet(directory / "a.xmp").get_text("xmp:Rating") == "5"


def test_keywords_move_to_short_sidecar_that_is_created_later(directory, tag_directory):
    write_image(directory / "a.jpg")
    tag_directory({"earlier": "red"})
    (directory / "a.xmp").write_text(build_xmp({"dc:subject": ["Bob"]}))
    tag_directory()
    assert read_keywords(directory) == {"a.xmp": ["Bob", "earlier", "warm"]}


def test_keywords_that_darktable_copies_from_short_sidecar_stay_recorded(directory, tag_directory):
    def build_darktable_xmp(keywords):
        return build_xmp({"darktable:xmp_version": 5, "dc:subject": keywords, "lr:hierarchicalSubject": keywords})

    write_image(directory / "imported.nef"), write_image(directory / "earlier.nef")
    (directory / "earlier.nef.xmp").write_text(build_darktable_xmp(["kept"]))
    colors = {"kept": "red", "deleted": "red"}
    tag_directory(colors)
    (directory / "imported.nef.xmp").write_text(build_darktable_xmp(["kept"]))
    tag_directory(colors)
    assert read_keywords(directory)["imported.nef.xmp"] == ["kept"]
    latentlang.remove_tags(directory, colors)
    assert read_keywords(directory) == {"imported.nef.xmp": [], "earlier.nef.xmp": ["kept"]}


def test_raw_and_jpeg_of_one_capture_share_keywords(directory, tag_directory):
    for name in ("new.JPG", "new.NEF", "edited.JPG", "edited.NEF"):
        write_image(directory / name)
    (directory / "edited.XMP").write_text(EDITED_XMP, encoding="utf-8")
    tag_directory()
    expected = {"new.xmp": ["warm"], "new.JPG.xmp": ["warm"], "edited.XMP": ["Zürich", "Mine", "warm"]}
    assert read_keywords(directory) == expected and tag_directory().changed == 0
    tag_directory({"warm": "blue"})
    assert read_keywords(directory) == {"edited.XMP": ["Zürich", "Mine"]}


def test_equal_capture_time_identifies_pair_whose_pixels_differ(directory, pipeline):
    for name, color, second in [("a.jpg", "red", 1), ("a.nef", "blue", 1), ("b.jpg", "red", 2), ("b.nef", "blue", 3)]:
        exif = Image.Exif()
        exif[0x8769] = {0x9003: f"2020:01:01 00:00:0{second}"}
        write_image(directory / name, color, exif=exif.tobytes())
    assert latentlang.Library(directory, pipeline).queries == [
        str(directory / name) for name in ("a.jpg", "b.jpg", "b.nef")
    ]


@pytest.mark.parametrize("raw_properties", [None, {"xmp:Rating": 2}, {"photoshop:SidecarForExtension": "CR2"}])
def test_different_images_with_one_stem_keep_own_metadata(raw_properties, directory, tag_directory):
    write_image(directory / "IMG.JPG", "red"), write_image(directory / "IMG.CR2", "blue")
    if raw_properties:
        (directory / "IMG.xmp").write_text(build_xmp(raw_properties))
    before = read_files(directory)
    tag_directory({"cold": "blue"})
    assert read_keywords(directory) == {"IMG.xmp": ["cold"], "IMG.JPG.xmp": []}
    tag_directory()
    assert read_keywords(directory) == {"IMG.xmp": ["cold"], "IMG.JPG.xmp": ["warm"]}
    assert "xmp:Rating" not in read_packet(directory / "IMG.JPG.xmp")
    if not raw_properties:
        latentlang.remove_tags(directory, ["warm", "cold"])
        assert read_files(directory) == before


def test_short_sidecar_with_unknown_owner_is_reported(directory, tag_directory):
    write_image(directory / "a.jpg", "red"), write_image(directory / "a.png", "blue")
    (directory / "a.xmp").write_text(build_xmp({"xmp:Rating": 2}))
    [problem] = tag_directory().problems
    assert "a.xmp could describe any of a.jpg, a.png" in problem and read_keywords(directory) == {"a.xmp": []}


def test_every_version_gets_keyword_and_none_is_added(directory, tag_directory):
    write_image(directory / "shot.cr2")
    for name in ("shot_01.cr2.xmp", "shot_02.cr2.xmp"):
        (directory / name).write_text(build_xmp({"darktable:history_end": 7}))
    tag_directory()
    assert read_keywords(directory) == {name: ["warm"] for name in ("shot_01.cr2.xmp", "shot_02.cr2.xmp", "shot.xmp")}


def test_file_has_keywords_of_all_pages(directory, tag_directory):
    create_color_image("red", 1).save(
        directory / "scan.tif", save_all=True, append_images=[create_color_image("blue", 1)]
    )
    tag_directory({"warm": "red", "cold": "blue"})
    tag_directory({"warm": "red", "cold": "blue"}, f"{directory}/scan.tif#page=2")
    assert read_keywords(directory) == {"scan.tif.xmp": ["warm", "cold"]}


def test_files_changed_since_search_are_reported_and_skipped(directory, pipeline, get_color_concept, tmp_path):
    for seed, name in enumerate(["swapped", "renamed", "deleted", "touched"]):
        write_image(directory / f"{name}.png", seed=seed)
    library = latentlang.Library(directory, pipeline)
    write_image(directory / "swapped.png", "blue")
    (directory / "renamed.png").rename(directory / "other.png")
    (directory / "deleted.png").unlink()
    os.utime(directory / "touched.png", (1, 1))
    tags = library.tag({"warm": get_color_concept("red")})
    for result in (latentlang.write_keywords(tags), latentlang.write_links(tags, tmp_path / "links")):
        skipped_paths = [problem.partition(" is skipped")[0] for problem in result.problems]
        assert skipped_paths == [str(directory / f"{name}.png") for name in ("deleted", "renamed", "swapped")]
    assert read_keywords(directory) == {"touched.png.xmp": ["warm"]}
    assert [path.name for path in (tmp_path / "links/warm").glob("*.png")] == ["touched.png"]


def test_nothing_is_written_in_managed_library(directory, pipeline, get_color_concept, tag_directory):
    library_path = directory / "Photos Library.photoslibrary"
    write_image(library_path / "originals/A/AB12.jpeg")
    (symlink_path := directory.with_name("shortcut")).symlink_to(library_path / "originals")
    before = read_files(directory)
    for images in (directory, symlink_path):
        [problem] = tag_directory(images=images).problems
        assert problem.startswith(f"{library_path} is skipped") and problem.endswith(": 1")
    with pytest.raises(ValueError, match="only its application"):
        latentlang.write_links(
            latentlang.Library(symlink_path, pipeline).tag({"warm": get_color_concept("red")}), library_path / "links"
        )
    assert read_files(directory) == before


@needs_exiftool
def test_deleted_keyword_stays_deleted_until_name_is_removed(directory, tag_directory):
    write_image(directory / "a.png")
    tag_directory()
    run_exiftool("-Subject-=warm", "-HierarchicalSubject-=warm", directory / "a.png.xmp")
    for color in ("red", "blue", "red"):
        assert tag_directory({"warm": color}).changed == 0
    assert read_keywords(directory) == {"a.png.xmp": []}
    latentlang.remove_tags(directory, "warm")
    assert not read_keywords(directory)


def test_names_that_differ_in_case_are_independent(directory, tag_directory):
    write_image(directory / "a.png", "red"), write_image(directory / "b.png", "blue")
    for colors in ({"skirts": "red"}, {"Skirts": "blue"}, {"skirts": "red"}, {"SKIRTS": "red"}):
        tag_directory(colors)
    assert read_keywords(directory) == {"a.png.xmp": ["skirts", "SKIRTS"], "b.png.xmp": ["Skirts"]}


def test_keyword_moved_under_parent_is_kept(directory, tag_directory):
    write_image(directory / "a.png")
    tag_directory()
    head, _, tail = (sidecar_path := directory / "a.png.xmp").read_text().partition("<lr:")
    sidecar_path.write_text(head + "<lr:" + tail.replace(">warm<", ">Moods|warm<", 1))
    tag_directory({"warm": "blue"})
    assert read_keywords(directory) == {"a.png.xmp": ["warm"]}


def test_remove_deletes_only_added_keywords_and_links(
    directory, pipeline, get_color_concept, run_cli, run_failing_cli, tmp_path, isolated_cache
):
    write_image(directory / "generated.jpg", properties={"xmp:Rating": 5})
    write_image(directory / "edited.png"), write_image(other_path := tmp_path / "other/a.png")
    (directory / "edited.png.xmp").write_text(EDITED_XMP, encoding="utf-8")
    concepts = dict.fromkeys(["old, name", "Mine", "new"], get_color_concept("red"))
    tags = latentlang.Library([directory, other_path], pipeline).tag(concepts)
    latentlang.write_keywords(tags), latentlang.write_links(tags, link_directory := tmp_path / "links")

    run_cli("tag", directory, "--remove", "old, name", "Mine")
    assert read_keywords(directory) == {"generated.jpg.xmp": ["new"], "edited.png.xmp": ["Zürich", "Mine", "new"]}
    assert [path.name for path in link_directory.glob("old, name/[!.]*")] == ["a.png"]
    run_cli("tag", tmp_path / "other", directory, "--remove", *concepts, "--links", link_directory)
    assert read_keywords(directory) == {"edited.png.xmp": ["Zürich", "Mine"]} and not list(link_directory.iterdir())
    assert "latentlang" not in (directory / "edited.png.xmp").read_text(encoding="utf-8")
    assert "no such file or directory" in run_failing_cli("tag", directory / "mistyped", "--remove", "new")
    assert "--json cannot" in run_failing_cli("tag", directory, "--remove", "new", "--json")


def test_remove_explains_name_that_was_never_written(directory, tag_directory, run_cli, caplog, isolated_cache):
    write_image(directory / "a.png")
    (directory / "a.png.xmp").write_text(EDITED_XMP, encoding="utf-8")
    tag_directory()
    assert "0 changed" in run_cli("tag", directory, "--remove", "Warm", "Mine")
    for name in ("Warm", "Mine"):
        assert f"Nothing to remove for {name!r}" in caplog.text
    assert "case-sensitive" in caplog.text and "other keywords there are: 'warm'" in caplog.text
    caplog.clear()
    assert latentlang.remove_tags(directory, "warm").changed == 1
    assert "Nothing to remove" not in caplog.text


def test_remove_does_not_warn_about_name_with_only_links(directory, pipeline, get_color_concept, tmp_path, caplog):
    write_image(directory / "a.png")
    tags = latentlang.Library(directory, pipeline).tag({"warm": get_color_concept("red")})
    latentlang.write_links(tags, tmp_path / "links")
    assert latentlang.remove_tags(directory, "warm", tmp_path / "links").changed == 1
    assert "Nothing to remove" not in caplog.text


def test_sidecars_are_not_reported_as_skipped_files(directory, pipeline, tag_directory):
    write_image(directory / "a.png")
    assert tag_directory().changed == 1
    assert latentlang.Library(directory, pipeline).notes == []


@pytest.mark.parametrize(
    ("properties", "toolkit", "expected_rating", "expected_keywords"),
    [
        ({}, None, "5", {"Alice", "Bob"}),
        ({"darktable:xmp_version": 5, "xmp:Rating": 1, "dc:subject": ["Cy"]}, "Exiv2", "5", {"Alice", "Bob", "Cy"}),
        ({"darktable:xmp_version": 5, "xmp:Rating": 3}, "Exiv2", "3", {"Alice", "Bob"}),
        ({"darktable:xmp_version": 5, "xmp:Rating": 1, "dc:subject": ["Alice"]}, "Exiv2", "1", {"Alice"}),
    ],
    ids=["unedited", "imported by darktable", "rated since", "edited before"],
)
def test_version_030_sidecar_regains_embedded_metadata(
    properties, toolkit, expected_rating, expected_keywords, directory, tag_directory
):
    write_image(directory / "a.jpg", properties={"xmp:Rating": 5, "dc:subject": ["Alice", "Bob"]})
    (sidecar_path := directory / "a.jpg.xmp").write_text(build_version_030_xmp(["x, y"], properties, toolkit))
    assert [tag_directory({"cold": "blue"}).changed for _ in range(2)] == [1, 0]
    packet = read_packet(sidecar_path)
    assert packet.get_text("xmp:Rating") == expected_rating
    assert set(packet.get_items("lr:hierarchicalSubject")) == {*expected_keywords, "x， y"}


def test_version_030_copies_of_short_sidecar_are_removed(directory, tag_directory):
    for name in ("edited.nef", "managed.nef", "stem.png"):
        write_image(directory / name)
    write_image(directory / "stem.cr2", "blue")
    files = {
        "edited.xmp": build_version_030_xmp(["old"], {"xmp:Rating": 5}, "Adobe XMP Core"),
        "edited.nef.xmp": build_version_030_xmp(["old"], {"xmp:Rating": 2}, "Adobe XMP Core"),
        "managed.xmp": build_version_030_xmp(["old"], {"xmp:Rating": 5}, "Adobe XMP Core"),
        "managed.nef.xmp": build_version_030_xmp(["old"], {"xmp:Rating": 2}, "XMP Core 4.4.0-Exiv2"),
        "stem.xmp": build_xmp({"xmp:Rating": -1, "dc:subject": ["Bob"]}),
        "stem.png.xmp": build_version_030_xmp(["old"], {"xmp:Rating": -1, "dc:subject": ["Bob"]}),
    }
    for name, content in files.items():
        (directory / name).write_text(content)
    tag_directory()
    tagged_names = ["edited.xmp", "managed.xmp", "managed.nef.xmp", "stem.png.xmp"]
    assert read_keywords(directory) == {name: ["old", "warm"] for name in tagged_names} | {"stem.xmp": ["Bob"]}
    assert "xmp:Rating" not in read_packet(directory / "stem.png.xmp")
    assert {path.name: path.read_text() for path in directory.glob("*.bak")} == {
        "edited.nef.xmp.bak": files["edited.nef.xmp"]
    }


def test_skipped_sidecar_fails_command_after_others_are_written(
    directory, save_color_concept, model_directory, run_failing_cli, capsys
):
    write_image(directory / "a.png"), write_image(directory / "b.png")
    (directory / "a.png.xmp").write_text(build_xmp())
    (directory / "a.png.xmp").chmod(0o444)
    message = run_failing_cli(
        "tag", directory, "--concept", save_color_concept("red"), "--xmp", "--model", model_directory
    )
    assert "Skipped files: 1" in message and "a.png.xmp is skipped: it is read-only" in capsys.readouterr().err
    assert read_keywords(directory) == {"a.png.xmp": [], "b.png.xmp": ["red"]}


@pytest.mark.parametrize("may_change_owner", [True, False])
def test_sidecar_keeps_owner_group_and_attributes(may_change_owner, directory, tag_directory, monkeypatch):
    def deny_chown(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    write_image(directory / "a.png")
    (sidecar_path := directory / "a.png.xmp").write_text(build_xmp({"xmp:Rating": 5}))
    sidecar_path.chmod(0o660)
    try:
        os.chown(sidecar_path, 1234, 5678)
        os.setxattr(sidecar_path, "user.xdg.tags", b"holiday")
    except OSError, AttributeError:
        pytest.skip("needs root, and a Linux file system with extended attributes")
    if not may_change_owner:
        monkeypatch.setattr(os, "chown", deny_chown)
    for color, expected_keywords in {"red": ["warm"], "blue": []}.items():
        tag_directory({"warm": color})
        status = sidecar_path.stat()
        assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (1234, 5678, 0o660)
        assert os.getxattr(sidecar_path, "user.xdg.tags") == b"holiday"
        assert read_keywords(directory) == {"a.png.xmp": expected_keywords}


def test_new_sidecar_of_private_image_is_private(directory, tag_directory):
    write_image(directory / "a.png").chmod(0o400)
    tag_directory()
    assert (directory / "a.png.xmp").stat().st_mode & 0o777 == 0o600


def test_concurrent_edit_is_kept(directory, tag_directory, monkeypatch):
    def add_keyword_during_edit(packet, name, **_):
        sidecar_path.write_text(EDITED_XMP, encoding="utf-8")
        add_keyword(packet, name)

    write_image(directory / "a.png")
    (sidecar_path := directory / "a.png.xmp").write_text(build_xmp())
    monkeypatch.setattr(sidecar_merge, "add_keyword", add_keyword_during_edit)
    [problem] = tag_directory().problems
    assert "concurrently" in problem and sidecar_path.read_text(encoding="utf-8") == EDITED_XMP


def test_full_disk_leaves_sidecar_intact(directory, pipeline, get_color_concept):
    write_image(directory / "a.png")
    (sidecar_path := directory / "a.png.xmp").write_text(EDITED_XMP, encoding="utf-8")
    tags = latentlang.Library(directory, pipeline).tag({"warm": get_color_concept("red")})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        with pytest.raises(OSError, match=f"cannot write sidecars here.*{os.strerror(errno.EFBIG)}"):
            latentlang.write_keywords(tags)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sidecar_path.read_text(encoding="utf-8") == EDITED_XMP and len(list(directory.iterdir())) == 2


@given(
    st.sampled_from([build_xmp(), EDITED_XMP]),
    st.lists(st.text("aA<&|/,ü]>", min_size=1, max_size=3), max_size=5, unique=True),
)
def test_removing_added_keywords_restores_each_list(content, names):
    original_packet, packet = XmpPacket(content.encode()), XmpPacket(content.encode())
    for name in names:
        add_keyword(packet, name)
    packet = XmpPacket(packet.to_bytes())
    assert get_added_keywords(packet) == names
    assert not any("," in item or "|" in item for item in packet.get_items("lr:hierarchicalSubject"))
    for name in names:
        remove_keyword(packet, name)
    for list_name in set(KEYWORD_LISTS) - {"lr:hierarchicalSubject"}:
        assert packet.get_items(list_name) == original_packet.get_items(list_name)
