"""`find` and `describe`, as functions and as commands."""

import json
import os
import shutil
from pathlib import Path

import pillow_heif
import pytest
from fork_server import run_on_two_ranks
from samples import create_color_image, get_result_colors
from scipy.special import logit

import latentlang
from latentlang.cli.main import main
from latentlang.models.common.dual_encoder import DualEncoder
from latentlang.search import report


@pytest.mark.parametrize("name", ["photos", "prototype"])
def test_command_prints_prefix_of_function_results(name, get_trained_model, color_directory, red_image_paths, run_cli):
    results = latentlang.find(color_directory, support=red_image_paths, model=get_trained_model(name))
    assert len(results) == 18 and [row["score"] for row in results] == sorted(row["score"] for row in results)[::-1]
    assert name == "prototype" or get_result_colors(results[:6]) == ["red"] * 6
    command = ("find", color_directory, "--support", *red_image_paths, "--model", get_trained_model(name), "--json")
    assert list(map(json.loads, run_cli(*command).splitlines())) == [row for row in results if row["label"]]
    assert list(map(json.loads, run_cli(*command, "--top", 7).splitlines())) == results[:7]


def test_nested_directory_with_links_and_invalid_files_is_searched(
    model_directory, color_directory, red_image_paths, tmp_path, caplog
):
    red_image, nested_directory = create_color_image("red", 20), color_directory / "deep/er"
    nested_directory.mkdir(parents=True)
    pillow_heif.from_pillow(red_image).save(nested_directory / "phone.HEIC")
    red_image.save(nested_directory / "web.avif")
    red_image.save(nested_directory / "stereo.mpo", save_all=True, append_images=[create_color_image("blue", 0)])
    red_image.save(nested_directory / "no extension", "JPEG")
    (tmp_path / "elsewhere").mkdir()
    red_image.save(tmp_path / "elsewhere/linked.png")
    (nested_directory / "link").symlink_to(tmp_path / "elsewhere")
    (nested_directory / "loop").symlink_to(color_directory)
    (nested_directory / "gone.jpg").symlink_to(tmp_path / "nothing")
    (nested_directory / "cut.png").write_bytes(red_image_paths[0].read_bytes()[:99])
    for file_name in ("notes.txt", "clip.mp4", "README", ".hidden.png"):
        (nested_directory / file_name).write_text("not an image")
    os.mkfifo(nested_directory / "pipe.jpg")
    results = latentlang.find(color_directory, support=red_image_paths, model=model_directory)
    expected = {"phone.HEIC", "web.avif", "stereo.mpo", "no extension", "linked.png"}
    assert len(results) == 23 and expected < {Path(row["query"]).name for row in results[:11]}
    assert caplog.text.count("Not searched") == 2 and "gone.jpg" in caplog.text and "cut.png" in caplog.text


def test_multipage_example_warns_once(model_directory, color_directory, tmp_path, caplog):
    create_color_image("red", 1).save(scan_path := tmp_path / "scan.tif", append_images=[create_color_image("blue", 1)])
    latentlang.find(color_directory, support=scan_path, model=model_directory)
    assert caplog.text.count("Only the first page") == 1


def test_queries_are_row_indices_in_find_and_library(model_directory, color_directory, red_image_paths):
    cells = [{"bytes": None, "path": str(path)} for path in sorted(color_directory.glob("*/0.png"))]
    results = latentlang.find(cells, support=red_image_paths, model=model_directory)
    assert sorted(row["query"] for row in results) == latentlang.Library(cells, model_directory).queries == [0, 1, 2]


def test_second_search_reflects_file_changes(model_directory, color_directory, red_image_paths):
    latentlang.find(color_directory, support=red_image_paths, model=model_directory)
    create_color_image("red", 30).save(color_directory / "blue/0.png")
    (color_directory / "red/0.png").unlink()
    top_results = latentlang.find(color_directory, support=red_image_paths, model=model_directory, top=6)
    assert sorted(get_result_colors(top_results)) == ["blue"] + ["red"] * 5


def test_search_by_examples_does_not_load_text_encoder(model_directory, color_directory, red_image_paths, monkeypatch):
    load_tower, omitted_modules = DualEncoder._load_tower, set()

    def record_omitted_module(self, without):
        omitted_modules.add(without)
        return load_tower(self, without)

    monkeypatch.setattr(DualEncoder, "_load_tower", record_omitted_module)
    latentlang.find(color_directory, support=[create_color_image("red", 40)], model=model_directory)
    assert omitted_modules == {"text_model"}
    latentlang.find(color_directory, description="something that only this test says", model=model_directory)
    assert "vision_model" in omitted_modules


def test_annotations_override_scores_and_examples_combine_with_description(
    model_directory, color_directory, red_image_paths
):
    def compute_scores(**find_kwargs):
        return {
            row["query"]: row["score"] for row in latentlang.find(color_directory, model=model_directory, **find_kwargs)
        }

    negative_path, positive_path = str(color_directory / "red/0.png"), str(color_directory / "blue/0.png")
    annotated_scores = compute_scores(support=[*red_image_paths, positive_path], negatives=[negative_path])
    # These scores are beyond the range of the model's own.
    assert annotated_scores[negative_path] < 1e-12 and annotated_scores[positive_path] > 1 - 1e-12
    assert compute_scores(
        support=[*red_image_paths, positive_path, negative_path, shutil.copy(positive_path, color_directory.parent)],
        negatives=[negative_path],
    ) == pytest.approx(annotated_scores, abs=1e-4)
    description_scores = compute_scores(description="green")
    combined_scores = compute_scores(support=red_image_paths, description="green")
    gains = {path: logit(combined_scores[path]) - logit(score) for path, score in description_scores.items()}
    most_improved_paths = sorted(gains, key=gains.get)[-6:]
    assert {Path(path).parent.name for path in most_improved_paths} == {"red"}


@pytest.mark.parametrize("description", ["ohne Hut", "没有帽子", "без шляпы"])
def test_unsupported_negation_is_rejected(description, model_directory, color_directory, run_failing_cli):
    message = run_failing_cli("find", color_directory, "--description", description, "--model", model_directory)
    assert "negation" in message and "--without" in message


@pytest.mark.parametrize(
    "text_flags", [["--description", "a man with no hat"], ["--description=a man", "--without=hat"]]
)
def test_command_prints_parsed_description(text_flags, model_directory, color_directory, capsys):
    main(["find", str(color_directory), *text_flags, "--model", str(model_directory)])
    assert "Read as: [a man] and not [hat]" in capsys.readouterr().err


def test_report_embeds_thumbnails_and_escapes_user_text(
    model_directory, color_directory, red_image_paths, tmp_path, run_cli
):
    html_named_path = shutil.move(color_directory / "red/0.png", color_directory / "red/'\"><script>alert(1)<$(x).png")
    command = (
        "find",
        color_directory,
        "--support",
        *red_image_paths,
        html_named_path,
        "--description=red <b>",
        "--model",
        model_directory,
    )
    run_cli(*command, "--html", tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "red &lt;b&gt;" in html and "&lt;script&gt;alert" in html and "<script" not in html
    assert html.count("<img") == html.count('src="data:image') > 6


def test_saved_concept_reproduces_results_and_accepts_more_examples(
    model_directory, color_directory, red_image_paths, tmp_path, run_cli
):
    command = ("find", color_directory, "--model", model_directory, "--top", 18, "--json")
    path = tmp_path / "red.safetensors"
    one_example_output = run_cli(
        *command, "--support", red_image_paths[0], "--negatives", color_directory / "blue/1.png", "--save_concept", path
    )
    two_example_output = run_cli(*command, "--support", *red_image_paths, "--negatives", color_directory / "blue/1.png")
    red_image_paths[0].unlink()
    assert run_cli(*command, "--concept", path) == one_example_output != two_example_output
    assert (
        run_cli(*command, "--concept", path, "--support", red_image_paths[1], "--save_concept", path)
        == two_example_output
    )
    assert run_cli(*command, "--concept", path) == two_example_output
    relabeled_results = map(
        json.loads, run_cli(*command, "--concept", path, "--support", color_directory / "blue/1.png").splitlines()
    )
    assert [row["score"] > 0.99 for row in relabeled_results if row["query"].endswith("blue/1.png")] == [True]


@pytest.mark.parametrize("flag", ["--save_concept", "--html"])
def test_output_does_not_overwrite_user_file(flag, model_directory, color_directory, red_image_paths, run_failing_cli):
    before = red_image_paths[1].read_bytes()
    assert "Move it" in run_failing_cli(
        "find", color_directory, "--support", red_image_paths[0], "--model", model_directory, flag, red_image_paths[1]
    )
    assert red_image_paths[1].read_bytes() == before


def test_classes_are_predicted_and_negation_in_class_name_is_not_parsed(
    model_directory, color_directory, tmp_path, run_cli
):
    for name, color in {"not_blue": "red", "class 2": "blue", "green": "green"}.items():
        (tmp_path / "classes" / name).mkdir(parents=True)
        create_color_image(color, 50).save(tmp_path / "classes" / name / "one.png")
    stdout = run_cli("find", color_directory, "--classes", tmp_path / "classes", "--model", model_directory, "--json")
    results = list(map(json.loads, stdout.splitlines()))
    names = {"red": "not_blue", "blue": "class 2", "green": "green"}
    assert [row["label"] for row in results] == [names[color] for color in get_result_colors(results)]
    assert len(results) == 18
    assert [row["score"] for row in results] == sorted((max(row["scores"].values()) for row in results), reverse=True)


def test_two_ranks_split_encoding_and_print_once(
    model_directory, color_directory, red_image_paths, tmp_path, free_port
):
    (tmp_path / "counting.py").write_text(f"""
import os
from latentlang import PhotosModel
extract = PhotosModel.frozen_features
def count_images(self, pixels):
    with open({str(tmp_path)!r} + "/rank" + os.environ["RANK"], "a") as log:
        log.write("x" * len(pixels))
    return extract(self, pixels)
PhotosModel.frozen_features = count_images
""")
    command = ["find", color_directory, "--description", "red", "--model", model_directory, "--top", "99", "--json"]
    command += ["--code", tmp_path / "counting.py"]
    processes = run_on_two_ranks("-m", "latentlang", *command, port=free_port, LATENTLANG_CACHE=str(tmp_path / "cache"))
    stdout = "".join(process.stdout for process in processes)
    single_process_results = latentlang.find(color_directory, description="red", model=model_directory)
    results = [json.loads(line) for line in stdout.splitlines() if line.startswith("{")]
    assert {row["query"]: row["score"] for row in results} == pytest.approx(
        {row["query"]: row["score"] for row in single_process_results}, abs=0.02
    )
    assert len(results) == 18 and [(tmp_path / f"rank{rank}").read_text() for rank in (0, 1)] == ["x" * 9] * 2


def test_default_model_is_photos_unless_shapeworld_fitted_the_concept(episode, tmp_path, run_failing_cli):
    """The tests are offline, so the model for photographs fails when it downloads its encoder."""
    support, directory = episode["support"], episode["directory"]
    for command in (["find", directory, "--support"], ["describe"], ["predict", "--query", directory, "--support"]):
        assert "hf download google/siglip2" in run_failing_cli(*command, *support)
    results = latentlang.find(directory, support=support, model="shapeworld", save_concept=tmp_path / "left")
    assert [Path(row["query"]).name for row in results if not row["label"]] == ["no.png"]
    assert latentlang.find(directory, concept=tmp_path / "left") == results
    first, second, *_ = latentlang.describe(support, model="shapeworld")
    assert first["description"] == results[0]["description"]
    assert first["score"] >= second["score"] > 0


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["IMAGES"], "Nothing to search for"),
        (["nowhere", "--description", "red"], "nowhere: no such file or directory"),
        (["IMAGES", "--support", "gone.png"], "cannot read gone.png"),
        (["IMAGES", "--description", " "], "empty"),
        (["IMAGES", "--description", "red " * 99], "past the encoder's limit"),
        (["IMAGES", "--description", "red", "--top", "0"], "1 or more"),
        (["IMAGES", "--description", "red", "--classes", "IMAGES"], "classes cannot be combined"),
        (["IMAGES", "--concept", __file__], "not a concept file"),
    ],
)
def test_invalid_arguments_are_reported(arguments, expected_message, model_directory, color_directory, run_failing_cli):
    assert expected_message in run_failing_cli(
        "find",
        *[color_directory if argument == "IMAGES" else argument for argument in arguments],
        "--model",
        model_directory,
    )


def test_report_names_every_match(color_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_MATCH_TILES", 1)
    monkeypatch.setattr(report, "MAX_CLASS_TILES", 1)
    paths = sorted(map(str, color_directory.rglob("*.png")))
    for label, class_names in [(True, None), ("red", ["red"])]:
        results = [{"query": path, "label": label, "score": 0.9, "description": "red"} for path in paths]
        report.write_search_report(tmp_path / "report.html", results, str, [], class_names)
        html = (tmp_path / "report.html").read_text(encoding="utf-8")
        assert html.count("<img") < len(paths)
        assert all(path in html for path in paths)
