"""The files that the web app creates on request: a table, a dataset and a model, the last two as ZIP archives."""

import re
import zipfile
from pathlib import Path
from typing import NamedTuple

from latentlang.models.few_shot.concept import Concept
from latentlang.search.export import export
from latentlang.search.precision_estimation import PrecisionRecallEstimate
from latentlang.search.ranking import Ranking
from latentlang.search.tables import write_hits
from latentlang.utils.model_directory import CARD_NAME

from .workspace import Workspace

_CODE_BLOCK_PATTERN = re.compile(r"^```(\w+)\n(.*?)\n```$", re.MULTILINE | re.DOTALL)


class DownloadFile(NamedTuple):
    """A file in a temporary directory.

    Attributes:
        path: The file, whose name is the name of the download.
        install_command: The shell command that installs what `code` needs.
        code: Python code that uses the file's content, when it is run where the archive was extracted.
    """

    path: Path
    install_command: str = ""
    code: str = ""


def create_table(workspace: Workspace, ranking: Ranking, output_directory: Path) -> DownloadFile:
    """Write a CSV file with one row for each image.

    Args:
        workspace: The workspace whose directories are removed from the images' paths.
        ranking: The scores of its images.
        output_directory: An empty directory.

    Returns:
        The file.
    """
    rows = [row | {"query": workspace.strip_server_paths(row["query"])} for row in ranking.get_table_rows()]
    path = output_directory / f"{ranking.concept.name}.csv"
    write_hits(rows, path)
    return DownloadFile(path)


def create_dataset_archive(
    workspace: Workspace, concept: Concept, include_predictions: bool, output_directory: Path
) -> DownloadFile:
    """Archive the result of `Library.save_dataset`.

    Args:
        workspace: The workspace whose images are written.
        concept: The concept that labels them.
        include_predictions: Whether to include the images that the user has not labelled.
        output_directory: An empty directory.

    Returns:
        A ZIP file that contains one directory.
    """
    directory = output_directory / _get_directory_name(concept, "dataset")
    workspace.library.save_dataset(concept, directory, include_predictions)
    code = (
        "from datasets import load_dataset\n\n"
        f'dataset = load_dataset("{directory.name}", split="train")\n'
        'print(dataset, dataset.features["label"].names)'
    )
    return DownloadFile(_archive_directory(directory), "pip install datasets pillow", code)


def create_model_archive(
    workspace: Workspace, concept: Concept, estimate: PrecisionRecallEstimate | None, output_directory: Path
) -> DownloadFile:
    """Archive the result of `export`.

    Args:
        workspace: The workspace whose pipeline fitted the concept.
        concept: The concept to export.
        estimate: Its precision and recall, for the model card.
        output_directory: An empty directory.

    Returns:
        A ZIP file that contains one directory, with the first shell and Python blocks of its model card.
    """
    directory = output_directory / _get_directory_name(concept, "model")
    export(concept, directory, model=workspace.pipeline, estimates=[estimate] if estimate else [])
    card = (directory / CARD_NAME).read_text(encoding="utf-8")
    first_blocks = dict(reversed(_CODE_BLOCK_PATTERN.findall(card)))
    return DownloadFile(_archive_directory(directory), first_blocks["sh"], first_blocks["python"])


def _get_directory_name(concept: Concept, suffix: str) -> str:
    """Return an ASCII name, which needs no escaping in code, and which transformers can use as a module name."""
    return "-".join([*re.findall("[a-z0-9]+", (concept.name or "").lower()), suffix])


def _archive_directory(directory: Path) -> Path:
    """Return a ZIP file beside `directory`. It is not compressed, since weights and images do not shrink."""
    archive_path = directory.with_suffix(".zip")
    with zipfile.ZipFile(archive_path, "w") as archive:
        for path in sorted(directory.rglob("[!.]*")):
            archive.write(path, path.relative_to(directory.parent))
    return archive_path
