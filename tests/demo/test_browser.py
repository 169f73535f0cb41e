"""End-to-end tests of the web app in Chromium, against a real server."""

import ast
import csv
import errno
import io
import os
import re
import shutil
import threading
import time
import zipfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urljoin

import datasets
import pytest
import samples
from browsers import CHROMIUM_PATH, needs_chromium
from fork_server import run_forked
from hub.environments import parse_requirements
from PIL import Image, ImageOps

import latentlang
from latentlang.demo import server

playwright_api = pytest.importorskip("playwright.sync_api")
pytestmark = needs_chromium
expect = playwright_api.expect

DESKTOP_WIDTH = 1280
PHONE_WIDTH = 360
PAGE_SIZE = 60
IMAGE_COUNT = 64  # the readable images in the `image_directory` fixture
CREATE_DATA_TRANSFER_SCRIPT = """bytes => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], "a.png"));
    return dataTransfer;
}"""


class AppPage:
    """The page object of the web app."""

    def __init__(self, page):
        self.page = page
        self.locator = page.locator
        self.tile_names = page.locator("#grid .name")
        self.recent_annotations = page.locator("#recent-annotations button")
        self.pressed_buttons = page.locator("#grid [aria-pressed=true]")
        self.notifications = page.locator("#notifications")
        self.change_notice = page.locator("#status-line .change-notice")
        self.class_names = page.locator("#classes .class-name")

    def get_button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def wait_until_saved(self):
        expect(self.locator("#grid")).to_have_attribute("aria-busy", "false")
        expect(self.locator("#save-status")).to_contain_text("Saved.")

    def click_buttons(self, *names):
        for name in names:
            if self.page.viewport_size["width"] == PHONE_WIDTH:
                self.get_button(name).tap()
            else:
                self.get_button(name).click()
        self.wait_until_saved()

    def submit_description(self, description):
        self.locator("#description-input").fill(description)
        self.locator("#description-input").press("Enter")

    def upload_files(self, button_name, files):
        with self.page.expect_file_chooser() as chooser:
            self.get_button(button_name).click()
        chooser.value.set_files(files)

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)
        self.wait_until_saved()

    def get_class_counts(self, selector):
        return list(map(int, self.locator(f"#classes {selector}").all_inner_texts()))

    def download_file(self, button_name):
        """Leave the export dialog open."""
        if not self.locator("#export-dialog").is_visible():
            self.get_button("Export…").click()
        with self.page.expect_download() as download:
            self.get_button(button_name).click()
        return download.value.path()

    def submit_name(self, button_name, concept_name):
        self.get_button(button_name).click()
        self.locator("#prompt input").fill(concept_name)
        self.page.keyboard.press("Enter")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with playwright_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM_PATH)


@contextmanager
def open_app(browser, login_url, width=DESKTOP_WIDTH, fragment=""):
    """Yield an `AppPage`. Fail on a request to another origin, a script error or an injected alert."""
    page = browser.new_page(viewport={"width": width, "height": 850}, has_touch=width == PHONE_WIDTH)
    unexpected_events = []

    def check_request(request):
        if not request.url.startswith((urljoin(login_url, "/"), "blob:")):
            unexpected_events.append(request)

    def dismiss_dialog(dialog):
        unexpected_events.append(dialog)
        dialog.dismiss()

    page.on("request", check_request)
    page.on("pageerror", lambda error: unexpected_events.append(error))
    page.on("dialog", dismiss_dialog)
    try:
        page.goto(login_url + fragment)
        app = AppPage(page)
        app.wait_until_saved()
        yield app
    finally:
        page.close()
    assert not unexpected_events


@pytest.fixture
def app(browser, app_server):
    app_server.workspaces["folder"].indexing_job.wait_until_done()  # Otherwise the page would wait for its next poll.
    with open_app(browser, app_server.login_url) as app:
        expect(app.tile_names).to_have_count(PAGE_SIZE)
        yield app


def create_png_upload(name, image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return {"name": name, "mimeType": "image/png", "buffer": buffer.getvalue()}


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition is still false after {timeout} seconds"
        time.sleep(0.1)


def get_box_center_colors(app):
    """Return "red", "green", "blue" or None for the pixel on screen at the center of each box in the viewer."""
    screenshot = Image.open(io.BytesIO(app.page.screenshot())).convert("RGB")
    color_names = []
    for box in app.locator("#viewer .box").all():
        bounds = box.evaluate("box => box.getBoundingClientRect().toJSON()")
        pixel = screenshot.getpixel((bounds["x"] + bounds["width"] / 2, bounds["y"] + bounds["height"] / 2))
        is_primary_color = max(pixel) > 200 and sum(pixel) < 300
        color_names.append(("red", "green", "blue")[pixel.index(max(pixel))] if is_primary_color else None)
    return color_names


def get_saved_labels(app_server):
    return [annotation.is_positive for annotation in app_server.load_concept().annotations]


def test_annotations_survive_reload_back_navigation_and_server_restart(app, app_server):
    app.click_buttons("No: 01.png")
    expect(app.locator("#instructions")).to_contain_text("A No alone says too little")
    app.click_buttons("Yes: 02.png", "Your labels")
    app.locator("#description-input").fill("half typed")
    app.page.go_back()
    app.page.reload()
    expect(app.recent_annotations).to_have_count(2)
    expect(app.locator("#description-input")).to_have_value("half typed")
    app.locator("#description-input").fill("")

    app_server.stop()
    unannotated_names = [name for name in app.tile_names.all_inner_texts() if name not in ("01.png", "02.png")]
    for button_name in (f"Yes: {unannotated_names[0]}", f"No: {unannotated_names[1]}"):
        app.get_button(button_name).click()
        expect(app.get_button(button_name)).to_have_attribute("aria-pressed", "true")
    expect(app.locator("#connection-error")).to_contain_text("keeps 2 changes")
    expect(app.locator("#summary")).to_have_css("opacity", "0.4")
    app_server.start()
    expect(app.locator("#connection-error")).to_contain_text(re.compile("token has expired.*keeps 2 changes"))
    app.page.goto(app_server.login_url)
    expect(app.recent_annotations).to_have_count(4)
    assert get_saved_labels(app_server) == [False, True, True, False]
    app.click_buttons("Undo", "Undo", "Undo")
    assert get_saved_labels(app_server) == [False]

    app.locator("#workspace").select_option("samples")
    expect(app.tile_names).to_have_count(12)
    app.page.goto(app_server.login_url)
    expect(app.locator("#workspace")).to_have_value("folder")
    app.click_buttons("Redo")
    expect(app.change_notice).to_have_text("Redone: Labelled 1 image “Yes”.")


def test_order_is_stable_until_sorted_and_exports_match_the_library(app, app_pipelines, image_directory):
    app.submit_description("<b>red</b> circle")
    expect(app.locator("#description")).to_have_text("<b>red</b> circle")
    expect(app.locator("#summary-details")).to_have_text("Read as [<b>red</b> circle].")
    initial_names = app.tile_names.all_inner_texts()
    initial_bounds = app.locator(".tile").nth(1).bounding_box()
    app.click_buttons(f"No: {initial_names[0]}", f"No: {initial_names[1]}", f"Yes: {initial_names[4]}")
    expect(app.locator("#save-status")).to_have_text("Saved. Not yet sorted.")
    assert app.tile_names.all_inner_texts() == initial_names
    assert app.locator(".tile").nth(1).bounding_box() == initial_bounds
    app.click_buttons("Next")
    assert len({*initial_names, *app.tile_names.all_inner_texts()}) == IMAGE_COUNT

    app.click_buttons("Sort again")
    concept = latentlang.Concept.load(app.download_file("Download concept"))
    files = sorted(set(image_directory.iterdir()) - {image_directory / "link.png"})
    predictions = latentlang.find(files, concept=concept, model=app_pipelines[0])
    assert app.tile_names.all_inner_texts() == [Path(result["query"]).name for result in predictions[:PAGE_SIZE]]
    matching_names = [Path(result["query"]).name for result in predictions if result["label"]]
    expect(app.locator("#match-count")).to_contain_text(f"{len(matching_names)} of {IMAGE_COUNT} fit")
    all_names = [Path(result["query"]).name for result in predictions]
    with app.download_file("Download table").open(encoding="utf-8-sig") as file:
        assert [row["query"] for row in csv.DictReader(file)] == [re.sub("^=", "'=", name) for name in all_names]

    app.click_buttons("Write keywords…", "Cancel")
    assert not list(image_directory.glob("*.xmp"))
    app.click_buttons("Write keywords…", "Write keywords")
    expect(app.notifications).to_contain_text(f"Changed {len(matching_names)} keyword file")
    sidecars = list(image_directory.glob("*.xmp"))
    assert len(sidecars) == len(matching_names)
    assert all("My concept" in sidecar.read_text() for sidecar in sidecars)

    app.click_buttons("Close", "Label next")
    suggested_names = app.tile_names.all_inner_texts()
    assert len(suggested_names) == 24
    assert not set(suggested_names) & {*initial_names[:2], initial_names[4]}
    assert str(image_directory) not in app.page.content()
    assert "broken.jpg" in app.locator("#skipped-files").text_content()


def test_keyboard_controls_annotation_viewer_boxes_and_validation(app, app_server):
    keyboard = app.page.keyboard
    mouse = app.page.mouse
    focused_element = app.locator(":focus")
    tab_stops = []
    while "Open 01.png" not in tab_stops and len(tab_stops) < 40:
        keyboard.press("Tab")
        tab_stops.append(focused_element.get_attribute("aria-label"))
    for key in ("y", "ArrowRight", "Enter"):
        keyboard.press(key)
    expect(app.locator("#viewer-name")).to_have_text("02.png")
    frame = app.locator("#viewer .frame").bounding_box()
    assert frame["height"] > 600
    for key in ("b", "ArrowRight", "Shift+ArrowDown", "y"):
        keyboard.press(key)
    for fraction, mouse_action in [(0.1, mouse.down), (0.2, mouse.up)]:
        mouse.move(frame["x"] + fraction * frame["width"], frame["y"] + fraction * frame["height"])
        mouse_action()
    for key in ("n", "Escape"):
        keyboard.press(key)
    expect(focused_element).to_have_attribute("aria-label", "Open 02.png")
    app.wait_until_saved()
    assert [(annotation.is_positive, annotation.box) for annotation in app_server.load_concept().annotations] == [
        (True, None),
        (True, pytest.approx((0.3, 0.25, 0.8, 0.8))),
        (False, pytest.approx((0.1, 0.1, 0.2, 0.2), abs=0.01)),
    ]

    app.click_buttons("Open 01.png")
    app.press_keys("b", "n", "b", "ArrowLeft", "n")
    app.click_buttons("Remove box 1 (No)", "Close")
    assert [(annotation.is_positive, annotation.box) for annotation in app_server.load_concept().annotations[2:]] == [
        (True, None),
        (False, pytest.approx((0.2, 0.25, 0.7, 0.75))),
    ]

    app.click_buttons("Check it")
    assert set(app.locator("#grid .prediction").all_inner_texts()) == {""}
    assert app.locator("#grid .box").count() == 0
    app.locator("#grid .image-container").first.focus()
    sample_size = app.tile_names.count()
    for _ in range(sample_size):
        keyboard.press("y")
        keyboard.press("ArrowRight")
    expect(app.locator("#instructions")).to_contain_text(f"From {sample_size} marks among {IMAGE_COUNT - 2} images")
    app.page.reload()
    expect(app.pressed_buttons).to_have_count(sample_size)
    assert len(app_server.load_concept().annotations) == 4
    card = zipfile.ZipFile(app.download_file("Export model")).read("my-concept-model/README.md").decode()
    assert f"From {sample_size} marks" in card
    app.click_buttons("Close", "Use these answers as labels", "Use as labels")
    expect(app.change_notice).to_have_text(f"Labelled {sample_size} images “Yes”.")
    assert len(app_server.load_concept().annotations) == 4 + sample_size


def test_classes_go_from_names_to_a_model_that_runs_without_the_package(
    browser, start_app_server, tmp_path, monkeypatch
):
    # To the tiny encoder, images of one color are near-duplicates, which cross-validation would not score.
    monkeypatch.setattr("latentlang.models.photos.training_set.MAX_DUPLICATE_DISTANCE", -1)
    image_directory = samples.write_color_images(tmp_path / "colors", range(12))
    app_server = start_app_server(tmp_path / "work", image_directory)
    app_server.workspaces["folder"].indexing_job.wait_until_done()
    colors = ["red", "green", "blue"]
    with open_app(browser, app_server.login_url) as app:
        app.locator("#class-input").fill("red, green, sky, spare")
        app.press_keys("Enter")
        expect(app.class_names).to_have_text(["red", "green", "sky", "spare", "None of these"])
        assert sum(app.get_class_counts(".image-count")) == 36
        app.click_buttons("Rename, merge or remove sky")
        app.locator("#rename-class input").fill("blue")
        app.press_keys("Enter")
        expect(app.change_notice).to_have_text("Renamed the class “sky” to “blue”.")

        app.click_buttons("Label next")
        names = app.tile_names.all_inner_texts()
        color_indices = [colors.index(Path(name).parent.name) for name in names]
        reviewed_classes = app.locator("#grid .label-class option:checked").all_inner_texts()
        app.press_keys(*(str(index + 1) for index in color_indices[:4]))
        assert app.locator("#grid .label-class option:checked").all_inner_texts()[4:] == reviewed_classes[4:]
        for index, color in enumerate(["spare", "green", "blue"]):
            for name in names[4:]:
                if name.startswith(colors[index]):
                    app.page.get_by_label(f"Select {name}", exact=True).check()
            app.locator("#label-selection").select_option(label=color)
        app.click_buttons("Rename, merge or remove spare", "Merge into it")
        expect(app.change_notice).to_have_text("Merged the class “spare” into “red”.")
        app.press_keys("Control+z")
        expect(app.change_notice).to_have_text("Undone: Merged the class “spare” into “red”.")
        expect(app.class_names).to_have_count(5)
        app.page.reload()
        app.wait_until_saved()
        app.press_keys("Control+Shift+Z")
        expect(app.change_notice).to_have_text("Redone: Merged the class “spare” into “red”.")
        expect(app.class_names).to_have_count(4)
        assert app.get_class_counts(".label-count") == [*map(color_indices.count, range(3)), 0]

        for color in ("red", "blue", "green"):
            app.locator(".class-filter", has_text=color).click()
            expect(app.tile_names).to_have_text([re.compile(f"^{color}")] * 12)
            app.click_buttons("Select all", "Confirm")
        assert app.get_class_counts(".label-count") == [12, 12, 12, 0]
        incorrect_name = app.tile_names.last.inner_text()
        app.page.get_by_label(f"Class of {incorrect_name}").select_option(label="red")
        app.click_buttons("Quality")
        expect(app.locator("#learning-curve")).to_be_in_viewport()
        expect(app.locator(".tile").first).to_contain_text(f"Model: green{incorrect_name}")
        label_count = sum(app.get_class_counts(".label-count"))
        expect(app.locator("#learning-curve")).to_have_attribute(
            "aria-label", re.compile(f"% with {label_count} labels$")
        )
        app.click_buttons("1 image labelled red, predicted green")
        expect(app.tile_names).to_have_text([incorrect_name])
        app.click_buttons("Undo")

        zipfile.ZipFile(app.download_file("Download dataset")).extractall(tmp_path / "downloads")
        expect(app.locator("#usage-code")).to_contain_text('load_dataset("my-concept-dataset"')
        assert len(datasets.load_dataset(str(tmp_path / "downloads/my-concept-dataset"))["train"]) == label_count
        zipfile.ZipFile(app.download_file("Export model")).extractall(tmp_path / "downloads")
        expect(app.locator("#usage-instructions")).to_contain_text("save an image there as a.png")
        install_command, code = app.locator("#usage pre").all_inner_texts()

    assert {path.name for path in (tmp_path / "downloads").iterdir()} == {"my-concept-dataset", "my-concept-model"}
    samples.create_color_image("blue", 99).save(tmp_path / "downloads/a.png")
    # tests/hub/test_push.py runs an export in an environment that has only its card's requirements.
    card = (tmp_path / "downloads/my-concept-model/README.md").read_text(encoding="utf-8")
    assert parse_requirements(install_command) == parse_requirements(card)
    process = run_forked("-c", f"import sys\nsys.modules['latentlang'] = None\n{code}", cwd=tmp_path / "downloads")
    assert process.returncode == 0, process.stderr
    assert ast.literal_eval(process.stdout)[0]["label"] == "blue"


def test_viewer_names_the_opened_copy_and_crosses_pages_on_a_phone(
    browser, start_app_server, image_directory, tmp_path
):
    long_path = image_directory / ("0" * 80) / "copy.png"
    long_path.parent.mkdir()
    shutil.copy(image_directory / "02.png", long_path)
    app_server = start_app_server(tmp_path / "work")
    app_server.workspaces["folder"].indexing_job.wait_until_done()
    with open_app(browser, app_server.login_url, PHONE_WIDTH) as app:
        overflowing_script = "elements => elements.filter(element => element.scrollWidth > element.clientWidth).length"
        assert app.locator("nav button, #action-bar, .columns").evaluate_all(overflowing_script) == 0
        long_name = app.locator("#grid .name", has_text="copy.png")
        caption, text = long_name.bounding_box(), long_name.locator("bdi").bounding_box()
        assert text["x"] + text["width"] == pytest.approx(caption["x"] + caption["width"], abs=1)
        for name in ("02.png", long_name.inner_text()):
            app.click_buttons(f"Open {name}")
            expect(app.locator("#viewer-name")).to_have_text(name)
            app.click_buttons("Close")

        last_name = app.tile_names.last.inner_text()
        app.click_buttons(f"Open {last_name}", "Next image")
        expect(app.tile_names).to_have_count(IMAGE_COUNT + 1 - PAGE_SIZE)
        expect(app.locator("#viewer-name")).to_have_text(app.tile_names.first.inner_text())
        app.click_buttons("Previous image")
        expect(app.locator("#viewer-name")).to_have_text(last_name)
        app.page.set_viewport_size({"width": 740, "height": PHONE_WIDTH})
        assert app.locator("#viewer .frame").bounding_box()["height"] > 0.9 * PHONE_WIDTH


def test_concepts_can_be_imported_renamed_and_deleted_and_samples_are_isolated(
    app, app_server, app_pipelines, image_directory, private_image, tmp_path
):
    app.page.clock.install()
    concept_path = tmp_path / "a.safetensors"
    latentlang.Library(image_directory, app_pipelines[0]).teach(private_image).save(concept_path)
    app.upload_files("Add examples", concept_path)
    expect(app.recent_annotations).to_have_attribute(
        "aria-label", "Remove the label “Yes” from An image from elsewhere"
    )
    app.submit_name("Rename", "My concept")
    expect(app.notifications).to_contain_text("already a concept named")
    app.submit_name("Rename", "Dogs & 'cats' #1")
    expect(app.locator("#concept option")).to_have_text(["Dogs & 'cats' #1", "My concept"])
    concept_path.write_bytes(concept_path.read_bytes()[:-9])
    app.upload_files("Open file", concept_path)
    expect(app.notifications).to_contain_text("a.safetensors: This is not a concept file, or it is corrupt")

    expect(app.notifications.locator("p")).to_have_count(1)
    notification = app.notifications.bounding_box()
    assert app.locator(".columns").evaluate("e => e.getBoundingClientRect().bottom") <= notification["y"] + 1
    assert notification["y"] + notification["height"] <= app.locator("#action-bar").bounding_box()["y"] + 1
    app.page.clock.fast_forward(30_000)
    expect(app.notifications).to_be_empty()

    app.locator("#concept").select_option("My concept")
    app.click_buttons("Try it on sample photographs")
    expect(app.recent_annotations).to_have_count(2)
    app.submit_description("a dog")
    app.click_buttons("Start a new concept")
    expect(app.locator("#description")).to_have_text("a dog")
    expect(app.locator("#concept")).to_have_value("a dog")
    expect(app.recent_annotations).to_have_count(0)
    oversized_path = tmp_path / "huge.png"
    with oversized_path.open("wb") as file:
        file.truncate(101 * 10**6)
    app.upload_files("Add examples", [oversized_path, image_directory / "broken.jpg", private_image])
    expected_errors = r"huge.png was left out: it is over 100 MB.*\sbroken.jpg was left out: not a known image format"
    expect(app.notifications).to_contain_text(re.compile(expected_errors))
    expect(app.recent_annotations).to_have_count(1)
    expect(app.locator("#workspace")).to_have_value("folder")
    expect(app.locator("#concept")).to_have_value("My concept 2")
    app.click_buttons("Remove the label “Yes” from private.png")
    assert not app_server.load_concept("My concept 2").annotations
    app.get_button("Delete").click()
    app.click_buttons("Delete")
    expect(app.locator("#concept option")).to_have_count(2)
    assert len(app_server.load_concept("Dogs & 'cats' #1").annotations) == 1


def test_dropped_example_is_retried_after_disk_full_error(app, app_server, private_image, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device", str(app_server.work_directory))

    monkeypatch.setattr(latentlang.Concept, "save", raise_disk_full)
    data_transfer = app.page.evaluate_handle(CREATE_DATA_TRANSFER_SCRIPT, list(private_image.read_bytes()))
    app.locator("#grid").dispatch_event("drop", {"dataTransfer": data_transfer})
    expect(app.locator("#connection-error")).to_contain_text("No space left on device. Check that the disk has free")
    monkeypatch.undo()
    expect(app.recent_annotations).to_have_attribute("aria-label", "Remove the label “Yes” from a.png")
    app.click_buttons("Undo")
    expect(app.get_button("Undo")).to_be_disabled()
    assert not app_server.load_concept().annotations


def test_rejected_description_shows_an_error_and_marks_results_as_stale(app):
    for description, expected_error in [
        ("", "Type what you are looking for"),
        ("ohne Hund", "must not show under “Without”"),
    ]:
        app.submit_description(description)
        expect(app.locator("#description-error")).to_contain_text(expected_error)
    expect(app.locator("#save-status")).to_have_text("Not applied. Press Search.")
    expect(app.locator("#download-table")).to_be_disabled()


def test_indexing_can_be_stopped_and_resumed(isolated_cache, browser, app_server, app_pipelines, monkeypatch):
    model = app_pipelines[0].model
    compute_features = model.frozen_features
    encoding_allowed = threading.Event()

    def compute_features_when_allowed(pixels):
        assert encoding_allowed.wait(30)
        return compute_features(pixels)

    monkeypatch.setattr(model, "frozen_features", compute_features_when_allowed)
    monkeypatch.setattr("latentlang.cache.extraction.split_decode_batches", lambda rows, _: [rows[:8], rows[8:]])
    with open_app(browser, app_server.login_url) as app:
        indexing_status = app.locator("#indexing")
        expect(indexing_status).to_contain_text("Reading the images: 0 of 65")
        app.submit_description("red")
        app.get_button("Stop").click()
        expect(indexing_status).to_contain_text("Stopping")
        encoding_allowed.set()
        expect(indexing_status).to_contain_text("Stopped after 8 of 65")
        app.click_buttons("Go on")
        expect(app.locator("#description")).to_have_text("red")


def test_shapeworld_tab_works_in_a_phone_viewport(browser, app_server):
    with open_app(browser, app_server.login_url, PHONE_WIDTH, "#workspace=shapeworld") as app:
        app.click_buttons("Draw a new puzzle")
        expect(app.recent_annotations).to_have_count(4)
        expect(app.locator("#description")).not_to_be_empty()
        expect(app.locator("#description-input")).to_have_value(app.locator("#description").inner_text().rstrip("."))
        expect(app.get_button("Undo")).to_be_disabled()
        wide_image = ImageOps.pad(samples.draw_scene(20, 44).resize((192, 192)), (600, 240), color="white")
        uploads = [
            create_png_upload("wide.png", wide_image),
            create_png_upload("other.png", samples.draw_scene(44, 20)),
        ]
        app.upload_files("Add images to search", uploads)
        expect(app.tile_names).to_have_count(14)
        app.submit_description("a red cirlce is above a square")
        expect(app.locator("#description-error")).to_contain_text("does not know 'cirlce'")
        app.submit_description("a circle red is above a square")
        expect(app.locator("#description-error")).to_contain_text("no training description contains 'a circle red'")
        app.submit_description("a red circle is to the left of a blue square")
        app.click_buttons(f"No: {app.tile_names.nth(5).inner_text()}", "Yes: other.png")
        expect(app.notifications).to_contain_text("cannot use words and a No together. Delete the words")
        captions = app.locator("#grid .prediction").all_inner_texts()
        assert len(captions) == 14 and all(captions)
        expect(app.locator(".tile", has_text="other.png")).to_contain_text("Sentence is false")
        assert app.page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH
        app.tile_names.last.scroll_into_view_if_needed()
        for sticky_selector in ("#listings", "#select-all", "#undo"):
            expect(app.locator(sticky_selector)).to_be_in_viewport()

        app.click_buttons("Open wide.png")
        expect(app.locator("#viewer .box")).to_have_count(2)
        # The browser paints the image some time after its load event.
        wait_until(lambda: get_box_center_colors(app) == ["red", "blue"])

        app.click_buttons("Remove upload")
        expect(app.locator("#prompt")).to_contain_text("“wide.png”")
        app.click_buttons("Cancel")
        expect(app.tile_names).to_have_count(14)
        app.click_buttons("Remove upload", "Delete")
        expect(app.tile_names).to_have_count(13)


def test_token_is_hidden_from_the_address_bar_and_other_ports(app, app_server, start_app_server, tmp_path):
    token = app_server.login_url.partition("token=")[2]
    assert token not in app.page.url
    assert app.page.evaluate("document.cookie") == ""
    other_server = start_app_server(tmp_path / "other")
    assert app.page.context.cookies(app_server.base_url)
    assert not app.page.context.cookies([other_server.root_url, other_server.base_url])
    assert app.page.request.get(other_server.login_url).ok
    assert app.page.request.get(f"{app_server.base_url}api/config").ok  # The second login kept the first cookie.


def test_delete_moves_the_named_concept_to_the_trash_and_restore_returns_it(app, app_server):
    app.click_buttons("Yes: 01.png")
    app.submit_name("New", "Other")
    expect(app.locator("#concept")).to_have_value("Other")
    app.wait_until_saved()
    with app_server.workspaces["folder"].lock:  # Block the server, so that the concept keeps loading.
        app.locator("#concept").select_option("My concept")
        for selector in (
            "#delete-concept",
            "#rename-concept",
            "#undo",
            "#grid",
            "#description-form",
            "#add-examples",
            "#export-options",
        ):
            expect(app.locator(selector)).to_have_js_property("inert", True)
    app.get_button("Delete").click()
    expect(app.locator("#prompt")).to_contain_text("“My concept”")
    app.page.go_back()  # "Other" loads behind the dialog.
    expect(app.recent_annotations).to_have_count(0)
    app.click_buttons("Delete")
    expect(app.locator("#concept option")).to_have_text(["Other"])

    app.page.reload()
    app.locator("#trash summary").click()
    app.click_buttons("Restore My concept")
    expect(app.locator("#concept")).to_have_value("My concept")
    expect(app.locator("#trash")).to_be_hidden()
    assert len(app_server.load_concept().annotations) == 1
    app.click_buttons("Undo")
    assert not app_server.load_concept().annotations


@pytest.mark.usefixtures("restore_sigterm_handler")
def test_demo_command_serves_a_model_without_text_input(
    browser, get_trained_model, run_cli, free_port, tmp_path, monkeypatch, capsys
):
    create_real_server = server.create_server

    def serve_one_browser_session(asgi_app, listeners):
        uvicorn_server = create_real_server(asgi_app)
        thread = threading.Thread(target=uvicorn_server.run, args=(listeners,))
        thread.start()
        try:
            [login_url] = re.findall(rf"http://127.0.0.1:{free_port}/\?token=\w{{48}}", capsys.readouterr().err)
            with open_app(browser, login_url) as app:
                app.click_buttons("Yes: cat.jpg")
                expect(app.locator("#match-count")).to_contain_text("of 12 fit")
                expect(app.locator("#summary-details")).to_contain_text("it gives no description")
                expect(app.locator("#description-form")).to_be_hidden()
                expect(app.get_button("No: fig.jpg")).to_have_count(0)
        finally:
            uvicorn_server.should_exit = True
            thread.join()

    def create_mock_server(asgi_app):
        return SimpleNamespace(run=partial(serve_one_browser_session, asgi_app))

    monkeypatch.setattr(server, "create_server", create_mock_server)
    work_directory = tmp_path / "work"
    run_cli("demo", get_trained_model("prototype"), "--port", free_port, "--work_dir", work_directory)
    assert os.name == "nt" or work_directory.stat().st_mode & 0o077 == 0
    assert len(latentlang.Concept.load(work_directory / "samples/concepts/My concept.safetensors").annotations) == 1
