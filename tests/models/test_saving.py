"""The modules that are saved as a model's remote code."""

import ast
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from fork_server import run_forked
from PIL import Image, ImageOps

import latentlang
from latentlang.models.auto import load_pipeline
from latentlang.models.common import standalone
from latentlang.models.common.saving import format_class_reference


def test_flat_module_names_are_unique_identifiers():
    package_directory = Path(latentlang.__file__).parent
    flat_names = []
    for path in package_directory.rglob("*.py"):
        module_name = ".".join(path.relative_to(package_directory.parent).with_suffix("").parts)
        reference = format_class_reference(type("Model", (), {"__module__": module_name}))
        if path.name != "__init__.py":
            flat_names.append(reference.removesuffix(".Model"))
    assert len(set(flat_names)) == len(flat_names)
    assert all(name.isidentifier() for name in flat_names)


def test_names_in_generator_tables_are_defined():
    defined_names = set()
    for path in Path(latentlang.__file__).parent.rglob("*.py"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            defined_names.update(standalone._list_defined_names(node))
            for member in node.body if isinstance(node, ast.ClassDef) else ():
                for name in standalone._list_defined_names(member):
                    defined_names |= {name, f"{node.name.lstrip('_')}.{name}"}
    listed_names = {
        *standalone._OMITTED_NAMES,
        *standalone._PACKAGE_FUNCTIONS,
        *standalone._REPLACEMENT_IMPORTS,
        *standalone._INDEX_MEMBERS,
        *standalone._PUBLIC_METHODS,
        *standalone._MODEL_CONFIG_PROPERTIES,
        *map(".".join, standalone._FIRST_UNSAVED_FIELD.items()),
    }
    assert listed_names - defined_names == set()


def test_training_images_are_not_cropped(shapeworld):
    """The saved processor never crops. These images are larger than `image_size`, and one has only small objects."""
    train_dataset = latentlang.load_episodes(shapeworld)["train"]
    _, processor = latentlang.create_model(latentlang.MetaConfig(image_size=16, hidden_size=4), train_dataset)
    image = Image.new("RGB", (64, 64))
    image.paste("red", (30, 30, 36, 36))
    assert torch.equal(processor.framing(image), processor.framing.base_transform(image))
    screenshot = ImageOps.expand(image, 8)
    assert not torch.equal(processor.framing(screenshot), processor.framing.base_transform(screenshot))


@pytest.mark.parametrize("name", ["l3", "retrieval", "lsl", "meta", "relational"])
def test_saved_code_is_small_and_imports_only_model_libraries(name, get_trained_model):
    sources = [path.read_text(encoding="utf-8") for path in get_trained_model(name).glob("*.py")]
    libraries = set(re.findall(r"^ *(?:from|import) (\w+)[\w.]*(?: import | as |$)", "".join(sources), re.M))
    # Each of these is installed with transformers or timm.
    dependencies = {"huggingface_hub", "numpy", "safetensors", "tokenizers", "torchvision"}
    expected = {"torch", "transformers", "timm", "PIL", *dependencies, *(["scipy"] if name == "relational" else [])}
    assert libraries - sys.stdlib_module_names <= expected
    assert len(sources) == 4
    if name == "l3":
        assert sum(source.count("\n") for source in sources) <= 1500


def test_saved_code_predicts_as_the_package_does(get_trained_model, episode, tmp_path):
    """Each class then trains, and saves a directory whose pipeline loads."""
    support, queries = episode["support"], [episode["yes"], episode["no"]]
    episodes = [
        {"support": support, "query": queries[0]},
        {"support": {"a": support[:2], "b": support[2:]}, "query": queries},
    ]
    calls = [(str(get_trained_model(name)), episodes) for name in ("l3", "retrieval", "lsl", "meta", "relational")]
    episodes = [{"support": support, "negatives": queries[1:], "query": queries[0]}]
    calls += [(calls[-1][0], episodes), (calls[0][0], [{"description": "a red circle", "query": queries[0]}])]
    program = f"""
import json, sys
sys.modules.update(dict.fromkeys(["latentlang", "xxhash"]))
from datasets import Dataset
from transformers import pipeline
classifiers = {{}}
for directory, episodes in {calls!r}:
    classifiers[directory] = pipeline("few-shot-concept", model=directory, trust_remote_code=True)
    print(json.dumps(classifiers[directory](episodes)))

row = {{"support": {support!r}, "query": {queries[0]!r}, "label": 1, "description": "a circle", "concept": "circle"}}
rows = Dataset.from_list([row, row | {{"label": 0, "description": "a square", "concept": "square"}}])
for index, classifier in enumerate(classifiers.values()):
    model, processor = classifier.model, classifier.processor
    batch = processor(rows)
    if type(model).__name__ != "MetaModel":
        assert len(processor.batch_decode(model.generate(**batch, do_sample=True))) == 2
    model.train()(**batch).loss.backward()
    if model.index_buffer_names:
        model.build_index(rows, processor)
    output_directory = f"{tmp_path}/copy{{index}}"
    classifier.save_pretrained(output_directory)
    assert len(pipeline("few-shot-concept", model=output_directory, trust_remote_code=True)(rows)) == 2
"""
    process = run_forked("-c", program)
    assert process.returncode == 0, process.stderr
    for (directory, episodes), line in zip(calls, process.stdout.splitlines(), strict=True):
        expected_line = json.dumps(load_pipeline(directory)(episodes))
        assert json.loads(line, parse_float=lambda text: pytest.approx(float(text), abs=1e-4)) == json.loads(
            expected_line
        )
