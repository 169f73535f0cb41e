"""The generated references are current, and cover the public interface."""

import runpy
from pathlib import Path

import pytest

import latentlang
from latentlang.cli.main import _COMMANDS

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def pages():
    return runpy.run_path(str(ROOT / "scripts/write_references.py"))["render_pages"]()


def test_references_match_the_source(pages):
    stale_pages = [path.name for path, text in pages.items() if path.read_text(encoding="utf-8") != text]
    assert stale_pages == [], "Run scripts/write_references.py"


def test_python_reference_documents_every_public_name(pages):
    reference = pages[ROOT / "docs/python-reference.md"]
    assert {"Library", "PHOTOS_MODEL"} < set(latentlang.__all__) < set(dir(latentlang))
    names = [*latentlang.__all__, "Library.search", "ConceptRepository.undo", "ConceptModel.fit_index"]
    assert [name for name in names if f"# `{name}`" not in reference and f"`latentlang.{name}`" not in reference] == []


def test_cli_reference_documents_every_command(pages):
    reference = pages[ROOT / "docs/cli-reference.md"]
    names = [*(command.name for command in _COMMANDS), "data shapeworld"]
    assert [name for name in names if f"## `latentlang {name}`" not in reference] == []
