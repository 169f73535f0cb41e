import logging
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from unicodedata import normalize
from unittest.mock import Mock

import pytest
from PIL import Image

from latentlang.data.class_directories import find_class_directories
from latentlang.data.labeled_images import read_captions
from latentlang.data.tables import TableOptions
from latentlang.image_io import formats, raw_pairs
from latentlang.image_io.discovery import expand_directories, list_distinct_images, list_images
from latentlang.image_io.loading import hash_image_file_metadata, load_image


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_empty_files(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(b"")


def list_files(*paths):
    return [Path(file).as_posix() for file in list_images(paths).files]


def write_multipage_image(path, count, **options):
    """Write an image whose page or frame N has the gray level 5 * N."""
    first_page, *additional_pages = (
        Image.new("L", (16, 16), 5 * number).convert("RGB") for number in range(1, count + 1)
    )
    first_page.save(path, save_all=True, append_images=additional_pages, **options)


@pytest.mark.parametrize(
    ("directory", "description"),
    [
        *((name, "trash directory") for name in ("#recycle", "@Recycle", "$Recycle.Bin", "RECYCLER", ".Trash-1000")),
        *((name, "snapshot directory") for name in ("#snapshot", "@Recently-Snapshot", "~snapshot", ".zfs")),
        *((name, "directory of thumbnails") for name in ("@eaDir", "__MACOSX", "Catalog Previews.lrdata")),
        (".private", "hidden file or directory"),
    ],
)
def test_system_directory_is_skipped_and_reported_unless_passed_explicitly(directory, description):
    create_empty_files("nas/keep.jpg", f"nas/{directory}/old/gone.jpg", f"nas/{directory}/top.jpg")
    (message,) = list_images("nas").format_skip_messages()
    assert list_files("nas") == ["nas/keep.jpg"]
    assert message.startswith(f"Skipped 1 {description}")
    assert directory in message
    assert list_files("nas", f"nas/{directory}") == [
        "nas/keep.jpg",
        f"nas/{directory}/old/gone.jpg",
        f"nas/{directory}/top.jpg",
    ]
    assert not find_class_directories(Path("nas"))


def test_user_directories_with_similar_names_are_listed():
    names = [f"waste/{name}/a.jpg" for name in ("#1", "Recycled", "recycler", "snapshots", "thumbnails", "trash")]
    create_empty_files(*names)
    assert list_files("waste") == names
    assert not list_images("waste").format_skip_messages()


@pytest.mark.parametrize(
    ("library", "originals", "previews"),
    [("P.photoslibrary", "originals", "resources/derivatives"), ("iPhoto Library.photolibrary", "Masters", "Previews")],
)
def test_only_originals_of_photo_library_are_listed(library, originals, previews):
    original, preview = f"mac/{library}/{originals}/A/1.jpeg", f"mac/{library}/{previews}/A/1_105_c.jpeg"
    create_empty_files(original, preview)
    assert list_files("mac") == list_files(f"mac/{library}/") == [original]
    assert "1 directory of thumbnails" in list_images("mac").format_skip_messages()[0]
    assert list_files(f"mac/{library}/{previews}") == [preview]


def test_deleted_photos_are_skipped_and_counted():
    library = "d/P.photoslibrary"
    expected_files = ["d/Google Photos/Trip/a.jpg", f"{library}/originals/A/A1.jpeg"]
    deleted_files = [
        *("d/Google Photos/Trash/a.jpg", "d/Google Fotos/Papierkorb/a.jpg", "d/iCloud/Recently Deleted/2020/a.heic"),
        *(f"{library}/originals/B/B2.jpeg", f"{library}/originals/B/B2_4.raf"),
    ]
    database_path = f"{library}/database/Photos.sqlite"
    create_empty_files(*expected_files, *deleted_files, "d/Google Photos/Trash/a.jpg.json", database_path)
    with closing(sqlite3.connect(database_path)) as database:
        database.executescript(
            "PRAGMA journal_mode = WAL; CREATE TABLE ZASSET (ZUUID, ZTRASHEDSTATE);"
            "INSERT INTO ZASSET VALUES ('A1', 0), ('B2', 1)"
        )
    assert list_files("d") == expected_files
    assert list_images("d").format_skip_messages()[0].startswith("Skipped 5 deleted photographs")
    assert [path.name for path in Path(database_path).parent.iterdir()] == ["Photos.sqlite"]


def test_paired_raw_file_is_skipped():
    asset_id = "0A1B2C3D-0000-4000-8000-0123456789AB"
    paired_raw_names = ["DSC_1.NEF", "img_2.cr3", f"{asset_id}_4.raf", "PXL_3.RAW-02.ORIGINAL.dng"]
    expected_files = [
        "DSC_1.JPG",
        "IMG_2.HEIC",
        f"{asset_id}.jpeg",
        "PXL_3.RAW-01.COVER.jpg",
        "DSC_1_4.NEF",
        "DSC_5.ARW",
    ]
    create_empty_files(*(f"card/{name}" for name in paired_raw_names + expected_files), "card/other/DSC_5.jpg")
    assert set(list_files("card")) == {f"card/{name}" for name in [*expected_files, "other/DSC_5.jpg"]}
    assert {path.name for path in list_distinct_images(Path("card"))} == set(expected_files)
    assert list_images("card").format_skip_messages()[0].startswith("Skipped 4 raw files whose JPEGs")


def test_raw_pairs_are_compared_again_only_after_a_change(isolated_cache, monkeypatch, run_cli):
    def write_image(name, color):
        Image.new("RGB", (32, 32), color).save(f"card/{name}", "JPEG")

    Path("card").mkdir()
    for name, color in {"1.jpg": "red", "1.nef": "red", "2.jpg": "red", "2.nef": "blue"}.items():
        write_image(name, color)
    compare_files = Mock(wraps=raw_pairs._compare_files)
    monkeypatch.setattr(raw_pairs, "_compare_files", compare_files)
    for _ in range(2):
        assert list_files("card") == ["card/1.jpg", "card/2.jpg", "card/2.nef"]
        assert compare_files.call_count == 2
    assert [path.name for path in list_distinct_images(Path("card"))] == ["1.jpg", "2.jpg", "2.nef"]
    write_image("2.jpg", "blue")
    assert list_files("card") == ["card/1.jpg", "card/2.jpg"]
    assert compare_files.call_count == 3
    run_cli("cache", "--clear")
    assert list_files("card") == ["card/1.jpg", "card/2.jpg"]
    assert compare_files.call_count == 5


def test_non_image_files_are_reported_and_sidecars_are_not(caplog):
    create_empty_files("d/a.jpg", "d/a.MOV", "d/b.mov", "d/c.mp4", "d/a.jpg.xmp", "d/._a.jpg", "d/README", "d/d.pdf")
    expected_messages = [
        f"Skipped 1 hidden file or directory: {str(Path('d/._a.jpg'))!r}.",
        "Skipped 3 videos: '.mov' (2), '.mp4'.",
        "Skipped 2 files that are not images: 'no suffix', '.pdf'.",
    ]
    assert list_images("d").format_skip_messages() == expected_messages
    with caplog.at_level(logging.WARNING):
        assert expand_directories([Path("d")]) == [str(Path("d/a.jpg"))]
    assert caplog.messages == expected_messages


@pytest.mark.parametrize(
    ("suffix", "unit"), [("tif", "page"), ("gif", "frame"), ("png", "frame"), ("webp", "frame"), ("avif", "frame")]
)
def test_additional_pages_and_frames_are_separate_entries(suffix, unit, caplog):
    name = f"a.{suffix}"
    write_multipage_image(name, 3, lossless=True)
    write_multipage_image(f"b.{suffix}", 1)
    listing = list_images([name, f"b.{suffix}"])
    assert listing.files == [name, f"{name}#{unit}=2", f"{name}#{unit}=3", f"b.{suffix}"]
    assert [load_image(file).getpixel((8, 8))[0] for file in listing.files] == pytest.approx([5, 10, 15, 5], abs=1)
    assert listing.metadata_hashes == list(map(hash_image_file_metadata, listing.files))
    assert len(set(listing.metadata_hashes)) == 4
    assert list_files(".") == listing.files
    assert list_files(listing.files[1]) == [listing.files[1]]
    assert expand_directories([name]) == [name]
    assert f"Only the first {unit}" in caplog.text
    with pytest.raises(ValueError, match=rf"{name}#{unit}=4: the file has no {unit} 4"):
        load_image(f"{name}#{unit}=4")


def test_pages_and_frames_over_limit_are_counted(monkeypatch):
    monkeypatch.setattr(formats, "MAX_PAGES", 3)
    write_multipage_image("a.gif", 36)
    write_multipage_image("b.tif", 5)
    listing = list_images(["a.gif", "b.tif"])
    frames = [f"a.gif#frame={number}" for number in (6, 11, 16, 21, 26, 31, 36)]
    assert listing.files == ["a.gif", *frames, "b.tif", "b.tif#page=2", "b.tif#page=3"]
    assert listing.format_skip_messages() == [
        "Skipped 30 frames or pages over the limit for one file: 'a.gif' (28), 'b.tif' (2)."
    ]


def test_tiff_thumbnail_is_not_listed_as_page():
    page, thumbnail = Image.new("RGB", (16, 16)), Image.new("RGB", (4, 4))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    page.save("a.tif", append_images=[thumbnail, page.copy()])
    assert list_files("a.tif") == ["a.tif", "a.tif#page=3"]


@pytest.mark.filterwarnings("ignore:.*(EXIF|Truncated)")
def test_truncated_tiff_lists_complete_pages_and_reports_next():
    write_multipage_image("a.tif", 4)
    content = Path("a.tif").read_bytes()
    Path("a.tif").write_bytes(content[: len(content) // 2])
    assert list_files("a.tif") == ["a.tif", "a.tif#page=2", "a.tif#page=3"]
    assert load_image("a.tif#page=2").getpixel((0, 0)) == (10, 10, 10)
    with pytest.raises(ValueError, match=r"cannot read a\.tif#page=3"):
        load_image("a.tif#page=3")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such path")
def test_directories_can_nest_deeper_than_recursion_limit():
    directory = "deep"
    for _ in range(1200):
        directory += "d/"
        os.mkdir(directory)  # noqa: PTH102
    try:
        create_empty_files(f"{directory}a.jpg")
        assert list_files("deepd") == [f"{directory}a.jpg"]
    finally:
        subprocess.run(["rm", "-rf", "deepd"], check=True)


def test_symlinked_directory_is_listed_once():
    create_empty_files("d/real/a.jpg")
    Path("d/alias").symlink_to("real")
    Path("d/real/up").symlink_to("..")
    Path("d/gone").symlink_to("nowhere")
    assert list_files("d") == ["d/real/a.jpg"]
    assert list(list_images("d").errors) == [str(Path("d/gone"))]


def test_captions_match_nfd_file_names_and_report_missing_images(caplog):
    image_paths = [f"images/{normalize('NFD', 'été.jpg')}", f"images/año/{normalize('NFD', 'が.jpg')}", "images/ü.jpg"]
    create_empty_files(*image_paths)
    rows = ["été.jpg,a", "año\\が.jpg,b", "lost.jpg,c", f"{normalize('NFD', 'ü.jpg')},d"]
    Path("captions.txt").write_text("\n".join(["image,caption", *rows]), encoding="utf-8")
    captions = read_captions(Path("captions.txt"), TableOptions())
    assert sorted(captions.values()) == [["a"], ["b"], ["d"]]
    assert all(map(Path.is_file, captions))
    assert "captions.txt, row" in caplog.text
    assert "no image file 'lost.jpg'" in caplog.text


def test_docs_samples_need_no_symbolic_links():
    docs = Path(__file__).parents[2] / "docs"
    assert (docs / "photos/ridge.jpg").is_file()
    assert not [path for path in docs.rglob("*") if path.is_symlink()]
