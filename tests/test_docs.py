"""Runs the manual's `python` and `bash` examples on tiny data, parses its `sh` and `yaml` examples, and checks links.

test_readme.py and models/test_real_encoder.py run the README's examples.
"""

import csv
import gzip
import json
import os
import re
import runpy
import shutil
import sys
from collections import Counter
from itertools import cycle, takewhile
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import pytest
import yaml
from doc_examples import assert_documented_output, extract_commands, extract_examples
from fork_server import run_forked
from markdown_it import MarkdownIt
from samples import TOPICS, create_color_image, write_color_images, write_rows

import latentlang
from latentlang.cli.main import _parse_arguments
from latentlang.data.episode_sampling import EPISODE_COUNTS
from latentlang.data.shapeworld.episodes import SPLIT_SIZES
from latentlang.models.auto import _SHIPPED_MODELS, MODEL_REGISTRY
from latentlang.models.common.saving import is_latentlang_class
from latentlang.models.image_classifier.modeling_image_classifier import ConceptClassifier
from latentlang.reports.html_report import ReportSection
from latentlang.studies.run import load_study
from latentlang.training.recipe_catalog import list_recipe_names
from latentlang.training.recipes import DEFAULT_RECIPE, Recipe, read_recipe

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# These pages show how measurements were made, or are generated. Their commands are only parsed.
REFERENCE_PAGES = {"results.md", "speed.md", "recipes.md", "architecture.md", "python-reference.md", "cli-reference.md"}
MANUAL_PAGES = {name: text for name, text in PAGES.items() if name not in REFERENCE_PAGES}
EXAMPLES = {name: extract_examples(text) for name, text in MANUAL_PAGES.items() if name != "README.md"}

# Every `sh` block of the manual, by a string that it contains, and the reason that this module does not run it.
UNEXECUTED_BLOCKS = {
    "scripts/run": "It installs the package and runs this suite. scripts/check_wheel runs scripts/run",
    "pip install transformers": "It installs packages. tests/hub/test_publish.py loads a model without latentlang",
    "multi_gpu.yaml": "It needs four GPUs. tests/training/test_ranks.py runs `accelerate launch` with CPU ranks",
}
SHINRA_MARKER = "# needs the SHINRA2020-ML files"
# The first line of each block that another test runs.
EXTERNALLY_TESTED_MARKERS = (
    "# needs an export",  # tests/search/test_export.py
    "# needs the Hub",  # tests/hub/test_push.py
    SHINRA_MARKER,  # a separate test below, which is skipped without libzim
)
SINGLE_STEP_SETTINGS = {"max_steps": 1, "eval_strategy": "no", "save_strategy": "no"}
# The fewest systems and samples with which each study runs. tests/studies checks their results.
TINY_STUDY_OVERRIDES = {
    "do-images-help": {"folds": 2, "shares": []},
    "few-shot-paper": {
        "systems": {"L3, sum": {"recipe": "l3-vgg16", "settings": SINGLE_STEP_SETTINGS | {"fusion": "sum"}}},
        "tables": [],
        "claims": [],
        "examples_from": "L3, sum",
    },
    "few-shot-ablations": {
        "systems": {"LSL": {"recipe": "lsl-vgg16", "settings": SINGLE_STEP_SETTINGS}},
        "episodes": [],
        "shots": [],
        "language": [],
    },
    "few-shot-benchmark": {"seeds": [0], "shots": [1], "label_counts": [8], "suggested_count": 0, "binary_concepts": 1},
    "find-photos": {"shots": 2, "classes": 2, "searches": 2, "sortings": 0},
    "language-on-photos": {
        "recipe": "meta-vgg16",
        "systems": [{"name": "Meta"}],
        "settings": {"meta-vgg16": SINGLE_STEP_SETTINGS},
        "tuning": [{}],
        "seeds": [1],
        "shots": 1,
        **dict.fromkeys(("train_pairs", "validation_pairs", "test_pairs"), 2),
    },
}
CAPTION_WORDS = ("ball", "beach", "boat", "dog", "hat", "rock", "snow", "tree", "wall")
HUB_CLIENT_PROGRAM = """
import json, pathlib, sys
from latentlang.cli.main import main
from latentlang.models import auto
from latentlang.training import recipes

auto._SHIPPED_MODELS["photos"], recipes.BUILT_IN_RECIPE_DIRECTORY = sys.argv[1], pathlib.Path(sys.argv[2])
for arguments in json.loads(sys.argv[3]):
    main(arguments)
"""


@pytest.fixture(scope="module")
def tiny_recipe_directory(recipes, tmp_path_factory):
    """The built-in recipes and studies that the examples name, with tiny networks and few steps."""
    directory = tmp_path_factory.mktemp("recipes")
    overrides_by_name = {
        **{overrides.pop("recipe"): overrides for overrides in map(dict, recipes.values())},
        "bow": {},
        DEFAULT_RECIPE: {"per_device_train_batch_size": 8},  # no model settings, as `--model` replaces its model
        **TINY_STUDY_OVERRIDES,
    }
    for name, overrides in overrides_by_name.items():
        settings = read_recipe(name, studies=name in TINY_STUDY_OVERRIDES) | overrides
        if "second_encoder" in settings:
            settings["second_encoder"] = {key: recipes["prototype"][key] for key in settings["second_encoder"]}
        (directory / f"{name}.yaml").write_text(yaml.safe_dump(settings), encoding="utf-8")
    return directory


@pytest.fixture
def example_directory(episode, documents, get_trained_model, tiny_recipe_directory, isolated_cache, monkeypatch):
    """The working directory, with the input files that the examples name. Pretrained networks are replaced."""
    monkeypatch.setitem(_SHIPPED_MODELS, "photos", str(get_trained_model("photos")))
    monkeypatch.setattr("latentlang.training.recipes.BUILT_IN_RECIPE_DIRECTORY", tiny_recipe_directory)
    for split in SPLIT_SIZES:
        monkeypatch.setitem(SPLIT_SIZES, split, 4)
    for split in EPISODE_COUNTS:
        monkeypatch.setitem(EPISODE_COUNTS, split, 24)
    monkeypatch.setattr("latentlang.evaluation.n_way.EPISODE_COUNT", 4)
    # Plotting and the conversion to ONNX take seconds. tests/studies, tests/evaluation and tests/search cover them.
    monkeypatch.setattr(ReportSection, "render_chart", lambda _: None)
    monkeypatch.setattr(ConceptClassifier, "save_onnx", lambda _, path: Path(path).touch())
    monkeypatch.setattr("latentlang.search.export.import_optional_module", mock.Mock())  # imports onnxscript
    monkeypatch.chdir(episode["directory"])

    for directory, image in (("queries", "e.png"), ("classes/left", "a.png"), ("classes/right", "no.png")):
        Path(directory).mkdir(parents=True)
        shutil.copy(image, directory)
    shutil.copytree(ROOT / "docs/photos", "photos")
    for index, directory in enumerate(("album", "labelled", "more", "returned", "kept")):
        write_color_images(Path(directory), seeds=range(4 * index, 4 * index + 4))
    for index, split in enumerate(("train", "validation", "test")):
        for copy_index in range(2):  # N-way evaluation needs five classes
            first_seed = 100 + 10 * (2 * index + copy_index)
            source = write_color_images(Path("colors"), seeds=range(first_seed, first_seed + 3))
            for class_directory in list(source.iterdir()):
                Path("birds", split).mkdir(parents=True, exist_ok=True)
                class_directory.move(Path("birds", split, f"{class_directory.name} {copy_index}"))
    create_color_image("red", 200).save("robin.jpg")

    shutil.copytree(documents, "my_documents")
    shutil.copytree(documents / "images", "images")
    lines = [line for path in sorted(documents.glob("*.jsonl")) for line in path.read_bytes().splitlines()]
    rows = [row | {"images": "|".join(row["images"])} for row in map(json.loads, lines)]
    write_csv("labelled.csv", rows, ["title", "text", "images", "label"])
    write_csv("unlabelled.csv", rows[:3], ["title", "text", "images"])
    return episode["directory"]


def write_csv(path, rows, columns):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)


def write_captioned_images(directory):
    directory.mkdir()
    rows = [{"image": f"{index}.png", "caption": f"A {word}"} for index, word in enumerate(CAPTION_WORDS * 16)]
    for index, row in enumerate(rows):
        create_color_image("red", index).save(directory / row["image"])
    write_csv(directory / "captions.csv", rows, ["image", "caption"])


def write_shinra_files(page_count):
    """Write a label list and a dump to the working directory."""
    label_rows, dump_rows = [], []
    for page_id, topic in zip(range(page_count), cycle(TOPICS)):
        label_rows.append({"pageid": page_id, "title": f"Page {page_id}", "ENEs": [{"ENE_id": topic}]})
        dump_rows += [{"index": {"_id": str(page_id)}}, {"title": f"Page {page_id}", "text": f"{topic} {page_id}"}]
    write_rows(Path("en_ENEW_LIST.json"), label_rows)
    dump = "\n".join(map(json.dumps, dump_rows))
    Path("enwiki-cirrussearch-content.json.gz").write_bytes(gzip.compress(dump.encode()))


def prepare_web_app(get_trained_model, monkeypatch):
    """Use a temporary home directory and a free port, and make the server shut down as soon as it has started."""
    home_directory = Path("home").absolute()
    shutil.copytree("photos", home_directory / "Pictures")
    monkeypatch.setenv("HOME", str(home_directory))
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.setattr("latentlang.cli.utility_commands.PHOTOS_MODEL", str(get_trained_model("photos")))
    monkeypatch.setattr("latentlang.demo.server._DEFAULT_PORTS", [0])
    monkeypatch.setattr("uvicorn.Server.main_loop", mock.AsyncMock())
    monkeypatch.setattr("signal.signal", mock.Mock())  # keeps this process's SIGTERM handler


def create_prerequisites(page, shapeworld, get_trained_model, monkeypatch):
    """Create the datasets, models and concepts that the examples of `page` read without creating them first."""
    code = "".join(code for _, code in EXAMPLES[page])
    if "latentlang data shapeworld" not in code:
        shutil.copytree(shapeworld, "shapeworld")
    for directory, model_name in (("runs/l3-vgg16", "l3"), ("runs/relational", "relational")):
        if directory in code and f"--output_dir {directory}" not in code:
            shutil.copytree(get_trained_model(model_name), directory)
    for path, color in (("mountains.safetensors", "red"), ("dogs.safetensors", "blue")):
        if path in code and f"--save_concept {path}" not in code:
            latentlang.find("album", support=f"labelled/{color}", save_concept=path)
    if "--data captioned" in code:
        write_captioned_images(Path("captioned"))
    if "latentlang demo" in code:
        prepare_web_app(get_trained_model, monkeypatch)


def label_sample(path):
    """Fill in the table that `latentlang trust` wrote, as the user would."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    write_csv(path, [row | {"fits": ("yes", "no")[index % 2]} for index, row in enumerate(rows)], list(rows[0]))


def run_python_example(code, capsys):
    if file_name_match := re.match(r"# (\w+\.py)\n", code):
        Path(file_name_match[1]).write_text(code, encoding="utf-8")
        return
    capsys.readouterr()
    exec(code, {})
    assert_documented_output(code, capsys.readouterr().out)


def run_shell_example(code, run_cli):
    for (program, *words), comments in extract_commands(code):
        assert program == "latentlang"
        arguments = list(takewhile(lambda word: word != ">", words))
        output = run_cli(*map(os.path.expanduser, arguments))
        if ">" in words:
            Path(words[-1]).write_text(output, encoding="utf-8")
        # The tiny encoder may find no match, and the web app prints to standard error.
        assert output or arguments[0] in ("find", "demo")
        assert_documented_output(comments, output)
        if "--onnx" in arguments:
            assert Path(arguments[arguments.index("--output_dir") + 1], "model.onnx").exists()
        if "--marks" in arguments:
            label_sample(Path(arguments[arguments.index("--marks") + 1]))


def run_hub_example(code, hub, recipe_directory):
    """Run the commands in one forked process, because the Hub client reads the server's address on import."""
    commands = [arguments for (_, *arguments), _ in extract_commands(code)]
    hub.working_directory = Path.cwd()
    hub.run_python("-c", HUB_CLIENT_PROGRAM, _SHIPPED_MODELS["photos"], recipe_directory, json.dumps(commands))
    assert set(re.findall(r"your-name/[\w-]+", code)) == set(hub.repos)


@pytest.mark.parametrize("page", [page for page, examples in EXAMPLES.items() if examples])
@pytest.mark.usefixtures("example_directory")
def test_examples_run_and_print_documented_output(
    page, shapeworld, recipes, get_trained_model, tiny_recipe_directory, run_cli, capsys, request, monkeypatch
):
    create_prerequisites(page, shapeworld, get_trained_model, monkeypatch)
    for language, code in EXAMPLES[page]:
        if code.startswith(EXTERNALLY_TESTED_MARKERS):
            continue
        if "# >" not in code:  # no documented output depends on the duration of training
            code = re.sub(r"(max_steps[ =])\d{2,}", r"\g<1>2", code)
        code = re.sub(r"sentence-transformers/\S+", lambda _: recipes["documents"]["encoder"], code)
        if language == "python":
            run_python_example(code, capsys)
        elif "your-name/" in code:
            run_hub_example(code, request.getfixturevalue("hub"), tiny_recipe_directory)
        else:
            run_shell_example(code, run_cli)


@pytest.mark.usefixtures("example_directory")
def test_shinra_example_writes_a_submission(run_cli):
    with pytest.importorskip("libzim.writer").Creator(Path("wikipedia_en_all_maxi.zim")):
        write_shinra_files(page_count=20)  # tests/data/test_shinra.py covers an archive that has images
    [code] = [code for _, code in EXAMPLES["documents.md"] if code.startswith(SHINRA_MARKER)]
    run_shell_example(code, run_cli)
    submission = map(json.loads, Path("submission.jsonl").read_bytes().splitlines())
    assert [row["lang"] for row in submission] == ["en", "en"]


def test_every_unexecuted_block_has_a_reason():
    blocks = [code for text in MANUAL_PAGES.values() for _, code in extract_examples(text, ["sh"])]
    assert [code for code in blocks if not any(key in code for key in UNEXECUTED_BLOCKS)] == []
    assert [key for key in UNEXECUTED_BLOCKS if not any(key in code for code in blocks)] == []


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```sh\n" in text])
def test_unexecuted_commands_have_valid_arguments(page):
    for _, code in extract_examples(PAGES[page], ["sh"]):
        for command, _ in extract_commands(code):
            assert [path for path in command if path.startswith("scripts/") and not (ROOT / path).exists()] == []
            if "latentlang" not in command:
                continue
            arguments = command[command.index("latentlang") + 1 :]  # after any launcher's arguments
            args = _parse_arguments(list(takewhile(lambda argument: argument not in (">", "|"), arguments)))
            if args.command == "study":
                load_study(args.study, args.seeds)
            elif args.command == "train":
                Recipe.from_values(read_recipe(args.recipe or DEFAULT_RECIPE) | args.overrides)


def test_yaml_examples_are_valid_recipes_or_studies(tmp_path):
    examples = [code for text in MANUAL_PAGES.values() for _, code in extract_examples(text, ["yaml"])]
    assert examples
    path = tmp_path / "example.yaml"
    for code in examples:
        path.write_text(code, encoding="utf-8")
        if yaml.safe_load(code)["base"] in list_recipe_names(studies=True):
            load_study(path)
        else:
            Recipe.from_values(read_recipe(path)).create_config()


def test_custom_model_reloads_without_its_source_file(episode, shapeworld, tmp_path, run_cli, monkeypatch):
    (tmp_path / "mine.py").write_text(EXAMPLES["own-model.md"][0][1], encoding="utf-8")
    command = (
        f"train --code mine.py --model protonet --data {shapeworld} --image_size 16 --max_steps 2 --output_dir model"
    )
    monkeypatch.chdir(tmp_path)
    run_cli(*command.split())
    program = f"""
from transformers import pipeline
classifier = pipeline("few-shot-concept", model={str(tmp_path / "model")!r}, trust_remote_code=True)
print(type(classifier.model).__name__, *classifier({{"support": ["a.png"], "query": "e.png"}}))
"""
    process = run_forked("-c", program, cwd=episode["directory"])
    assert process.returncode == 0, process.stderr
    assert process.stdout.split() == ["ProtoNet", "label", "score", "description"]
    assert "also needs latentlang" in (tmp_path / "model/README.md").read_text(encoding="utf-8")


def test_reference_lists_every_recipe_and_setting():
    reference = (ROOT / "docs/recipes.md").read_text(encoding="utf-8")
    names = [*list_recipe_names(), *list_recipe_names(studies=True)]
    for model_class in filter(is_latentlang_class, MODEL_REGISTRY.values()):
        names += model_class.config_class.get_setting_names()
    assert not [name for name in names if f"`{name}`" not in reference]


def parse_markdown(path):
    """Return the link and image targets of a Markdown file, and the anchors that GitHub gives its headings."""
    tokens = MarkdownIt().enable("table").parse(path.read_text(encoding="utf-8"))
    targets, anchors, slug_counts = [], set(), Counter()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = "".join(child.content for child in tokens[index + 1].children if child.type != "html_inline")
            slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            anchors.add(f"{slug}-{slug_counts[slug]}" if slug_counts[slug] else slug)
            slug_counts[slug] += 1
        for node in (token, *(token.children or ())):
            targets += [node.attrs[name] for name in ("href", "src") if name in node.attrs]
            if node.type.startswith("html_"):
                targets += re.findall(r'(?:href|src)="([^"]*)"', node.content)
    return targets, anchors


def test_relative_links_and_anchors_resolve():
    patterns = ("*.md", "docs/**/*.md", "model_cards/*.md", "src/latentlang/**/*.md")
    parsed_pages = {path.resolve(): parse_markdown(path) for pattern in patterns for path in ROOT.glob(pattern)}
    links = [(page, urlsplit(target)) for page, (targets, _) in parsed_pages.items() for target in targets]
    relative_links = [(page, url) for page, url in links if not url.scheme]
    assert any(url.fragment for _, url in relative_links)

    broken_links = []
    for page, url in relative_links:
        target = (page.parent / unquote(url.path)).resolve() if url.path else page
        _, anchors = parsed_pages.get(target, ([], set()))
        if not target.exists() or (url.fragment and unquote(url.fragment) not in anchors):
            broken_links.append(f"{page.name}: {url.geturl()}")
    assert not broken_links, "\n".join(broken_links)


def test_source_files_name_existing_pages():
    paths = [path for pattern in ("src/**/*.py", "src/**/*.jinja", "scripts/**/*.py") for path in ROOT.glob(pattern)]
    pages = {page for path in paths for page in re.findall(r"docs/[\w-]+\.md", path.read_text(encoding="utf-8"))}
    assert pages and [page for page in pages if not (ROOT / page).exists()] == []


def test_tables_match_committed_results(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["write_tables", "--check"])
    runpy.run_path(str(ROOT / "scripts/write_tables.py"), run_name="__main__")
