"""The server-side state of the web app: a workspace's images and concepts, and the operations that edit them."""

import io
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock, Thread
from typing import Literal

import numpy as np
from PIL import Image

from latentlang.data.shapeworld.episodes import plan_episodes
from latentlang.data.shapeworld.scenes import render_scenes, sample_scenes
from latentlang.models.few_shot.concept import Annotation, Concept
from latentlang.models.few_shot.modeling_few_shot import ConceptModel
from latentlang.pipelines.few_shot_concept import FewShotConceptPipeline
from latentlang.search.change_summary import summarize_change
from latentlang.search.concept_repository import ConceptRepository
from latentlang.search.drafts import create_draft, is_searchable, replace_draft_annotations, replace_draft_text
from latentlang.search.library import Library
from latentlang.utils.atomic_io import write_if_unmodified
from latentlang.utils.hashing import hash_content

from .error_messages import format_error_message
from .image_directories import ImageDirectory, UploadDirectory, escape_undecodable_bytes

logger = logging.getLogger(__name__)

# How long a request waits for indexing. With cached features, a small directory finishes within it.
INDEXING_TIMEOUT_SECONDS = 0.5

_PUZZLE_EXAMPLE_COUNT = 4
_PUZZLE_MATCH_COUNT = 4
_PUZZLE_DISTRACTOR_COUNT = 8
_PUZZLE_IMAGE_SIZE = 64
_SOLUTION_FILE_NAME = "solution.txt"

type IndexingState = Literal["indexing", "stopping", "stopped", "empty", "failed", "ready"]


class IndexNotReadyError(Exception):
    """An operation needs the workspace's images before indexing has finished. The client retries it."""


class IndexingJob:
    """A background thread that opens a `Library`, and that reports its progress and can be cancelled.

    The thread starts on construction. Features are cached as they are computed, so a later job resumes the work.

    Args:
        image_directory: The images to encode.
        pipeline: The pipeline whose encoder is used.

    Attributes:
        state: The job's current state.
        library: The result, once `state` is "ready".
        encoded_count: The number of images encoded so far.
        total_count: The number of images to encode, or 0 until it is known.
        notes: Messages about skipped files or, if `state` is "failed", the error message.
    """

    def __init__(self, image_directory: ImageDirectory | UploadDirectory, pipeline: FewShotConceptPipeline) -> None:
        self.state: IndexingState = "indexing"
        self.library: Library | None = None
        self.encoded_count = 0
        self.total_count = 0
        self.notes: list[str] = []
        self._thread = Thread(target=self._run, args=(image_directory, pipeline), daemon=True)
        self._thread.start()

    def wait_until_done(self, timeout: float | None = None) -> None:
        """Block until the job ends or the timeout expires.

        Args:
            timeout: The maximum time in seconds, or None for no limit.
        """
        self._thread.join(timeout)

    def stop(self) -> None:
        """Request cancellation, which takes effect after the current batch."""
        if self.state == "indexing":
            self.state = "stopping"

    def _update_progress(self, encoded_count: int, total_count: int) -> None:
        self.encoded_count = encoded_count
        self.total_count = total_count
        if self.state == "stopping":
            raise CancelledError

    def _run(self, image_directory: ImageDirectory | UploadDirectory, pipeline: FewShotConceptPipeline) -> None:
        try:
            listing = image_directory.list_files()
            notes = listing.notes
            if listing.files:
                self.library = Library(listing.files, pipeline, progress=self._update_progress)
                notes = [*notes, *self.library.problems, *self.library.notes]
            self.notes = list(dict.fromkeys(notes))
            self.state = "ready" if self.library else "empty"
        except CancelledError:
            self.state = "stopped"
        except Exception as error:
            logger.exception("Indexing %s failed", image_directory.root)
            self.notes = [format_error_message(error)]
            self.state = "failed"


@dataclass(eq=False)
class Workspace:
    """A directory of images to search, with the pipeline and the saved concepts that apply to it.

    Attributes:
        pipeline: The pipeline that fits and scores concepts.
        image_directory: The images to search.
        repository: The saved concepts.
        example_directory: Uploaded examples, which teach concepts but are not searched.
        lock: The lock that serializes requests. Workspaces that share a repository must share it too.
        allows_keywords: Whether XMP sidecars may be written in `image_directory`.
    """

    pipeline: FewShotConceptPipeline
    image_directory: ImageDirectory | UploadDirectory
    repository: ConceptRepository
    example_directory: UploadDirectory
    lock: Lock = field(default_factory=Lock)
    allows_keywords: bool = False

    def __post_init__(self) -> None:
        self._indexing_job: IndexingJob | None = None
        self._indexing_job_lock = Lock()

    @property
    def indexing_job(self) -> IndexingJob:
        """The current indexing job, which starts on first access."""
        with self._indexing_job_lock:
            if self._indexing_job is None:
                self._indexing_job = IndexingJob(self.image_directory, self.pipeline)
            return self._indexing_job

    @property
    def library(self) -> Library:
        """The indexed images. Access raises `IndexNotReadyError` if there are none after a short wait."""
        self.indexing_job.wait_until_done(INDEXING_TIMEOUT_SECONDS)
        if self.indexing_job.library is None:
            raise IndexNotReadyError
        return self.indexing_job.library

    @property
    def supports_localization(self) -> bool:
        """Whether the model predicts boxes for the two objects that a description names."""
        return type(self.pipeline.model).locate is not ConceptModel.locate

    def reset_index(self, timeout: float | None = None) -> None:
        """Stop and discard the indexing job, so that the next access scans `image_directory` again.

        Args:
            timeout: The maximum time in seconds to wait for the job to stop, or None for no limit.
        """
        if self._indexing_job:
            self._indexing_job.stop()
            self._indexing_job.wait_until_done(timeout)
            self._indexing_job = None

    def find_file(self, digest: bytes) -> str | None:
        """Look up an image among the indexed images, and then among the uploaded examples.

        Args:
            digest: The hash of the image's content.

        Returns:
            The image's path, or None if this workspace does not have it.
        """
        library = self.indexing_job.library
        query = library.find_query(digest) if library else None
        return self.example_directory.find_file(digest) if query is None else str(query)

    def strip_server_paths(self, text: str) -> str:
        """Remove this workspace's directories from a text that is sent to the browser.

        Args:
            text: An image's path, or a message that contains one.

        Returns:
            The text with relative names, as valid Unicode.
        """
        text = self.image_directory.strip_root(text)
        text = self.example_directory.strip_root(text)
        return escape_undecodable_bytes(text)

    def add_concept(self, name: str, content: bytes = b"") -> str:
        """Save a new concept in the repository.

        Args:
            name: The requested name.
            content: The content of a concept file. Without it, the concept is empty.

        Returns:
            The concept's name, which ends in a number if `name` is taken.
        """
        concept = Concept.from_bytes(content, name) if content else self.pipeline.create_empty_concept()
        if is_searchable(concept):
            self.pipeline.validate_request(concept=concept)
        return self.repository.add(concept, name)

    def set_description(self, name: str, description: str, without: Sequence[str]) -> str:
        """Replace a concept's text, then refit and save it.

        Args:
            name: The concept's name.
            description: What the images must show. An empty string removes the description.
            without: What the images must not show.

        Returns:
            A summary of the change, or "" if nothing changed.
        """
        concept = self.repository.load(name)
        draft = replace_draft_text(create_draft(self.pipeline, concept), description, without)
        return self._fit_and_save(concept, draft)

    def set_annotations(self, name: str, annotations_by_digest: Mapping[bytes, Sequence[Annotation]]) -> str:
        """Replace the annotations of some images, then refit and save the concept.

        Args:
            name: The concept's name.
            annotations_by_digest: The new annotations of each image. An empty sequence removes them all.

        Returns:
            A summary of the change, or "" if nothing changed.
        """
        concept = self.repository.load(name)
        draft = create_draft(self.pipeline, concept)
        draft = replace_draft_annotations(self.pipeline, draft, annotations_by_digest, self._require_file)
        return self._fit_and_save(concept, draft)

    def edit_classes(self, name: str, edit: Callable[[Library, Concept], Concept]) -> str:
        """Change a concept's classes, and save it.

        Args:
            name: The concept's name.
            edit: Calls a method of the library, such as `rename_class`, on the concept.

        Returns:
            A summary of the change, or "" if nothing changed.
        """
        self._require_index()
        if not self.indexing_job.library:
            raise ValueError("There are no images to sort into classes yet. Add some first")
        concept = self.repository.load(name)
        edited_concept = edit(self.library, concept)
        return self.repository.save(edited_concept) if summarize_change(concept, edited_concept) else ""

    def _require_file(self, digest: bytes) -> str:
        self._require_index()
        file = self.find_file(digest)
        if not file:
            raise ValueError("That image is not among the current images, so it cannot be labelled")
        return file

    def _require_index(self) -> None:
        self.indexing_job.wait_until_done(INDEXING_TIMEOUT_SECONDS)
        if self.indexing_job.state not in ("ready", "empty"):
            raise IndexNotReadyError

    def _fit_and_save(self, concept: Concept, draft: Concept) -> str:
        if not summarize_change(concept, draft):
            return ""  # Saving would add an undo step that changes nothing.
        self._require_index()
        library = self.indexing_job.library
        if library:
            draft = library.fit_draft(draft)
        elif is_searchable(draft):
            draft = self.pipeline.induce(concept=draft)
        return self.repository.save(draft)


def _get_validation_path(repository: ConceptRepository, name: str, version: str) -> Path:
    return repository.get_state_directory(name) / f"check-{version}.json"


def read_validation_labels(repository: ConceptRepository, name: str, version: str) -> dict[str, bool]:
    """Read the user's labels for the sample that estimates a concept's precision. They are never used for fitting.

    Args:
        repository: The repository that holds the concept.
        name: The concept's name.
        version: The concept version for which the sample was drawn.

    Returns:
        The label of each image, keyed by its hexadecimal digest.
    """
    path = _get_validation_path(repository, name, version)
    return json.loads(path.read_bytes()) if path.exists() else {}


def write_validation_label(
    repository: ConceptRepository, name: str, version: str, hex_digest: str, label: bool | None
) -> None:
    """Set or clear one of the labels that `read_validation_labels` returns.

    Args:
        repository: The repository that holds the concept.
        name: The concept's name.
        version: The concept version for which the sample was drawn.
        hex_digest: The image's digest, in hexadecimal.
        label: Whether the image matches the concept, or None to clear its label.
    """
    repository.require_concept(name)
    labels = read_validation_labels(repository, name, version)
    if label is None:
        labels.pop(hex_digest, None)
    else:
        labels[hex_digest] = label
    path = _get_validation_path(repository, name, version)
    write_if_unmodified(path, json.dumps(labels).encode(), hash_content(path))


def _upload_scenes(scenes: np.ndarray, name_prefix: str, directory: UploadDirectory) -> list[bytes]:
    """Return the digests of `scenes`, after rendering them into `directory` as PNG files."""
    digests = []
    for number, pixels in enumerate(render_scenes(scenes, _PUZZLE_IMAGE_SIZE), start=1):
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "PNG")
        digests.append(directory.add_file(f"{name_prefix} {number}.png", buffer.getvalue()))
    return digests


def create_puzzle(workspace: Workspace) -> str:
    """Generate a ShapeWorld episode, and add it to a workspace.

    The support images become the examples of a new concept. Further matching scenes, shuffled with random ones, are
    added to the images to search. The gold description is saved for `read_puzzle_solution`.

    Args:
        workspace: A workspace whose `image_directory` is an `UploadDirectory`.

    Returns:
        The new concept's name.
    """
    assert isinstance(workspace.image_directory, UploadDirectory)
    seed = 1 + len(workspace.example_directory.list_files().files)
    shot_count = _PUZZLE_EXAMPLE_COUNT + _PUZZLE_MATCH_COUNT
    episode = plan_episodes("test", 1, seed, shots=shot_count, checked_negatives=True)
    matching_scenes = episode.scenes[episode.scene_ids[0, :-1]]  # The last id is the query's.
    rng = np.random.default_rng(seed)
    distractors = sample_scenes(_PUZZLE_DISTRACTOR_COUNT, rng)
    query_scenes = np.concatenate([matching_scenes[_PUZZLE_EXAMPLE_COUNT:], distractors])

    name = workspace.add_concept("Puzzle")
    _upload_scenes(query_scenes[rng.permutation(len(query_scenes))], f"{name}, scene", workspace.image_directory)
    workspace.reset_index()
    workspace.indexing_job.wait_until_done()

    digests = _upload_scenes(matching_scenes[:_PUZZLE_EXAMPLE_COUNT], "example", workspace.example_directory)
    workspace.set_annotations(name, {digest: [Annotation(digest, is_positive=True)] for digest in digests})
    workspace.repository.clear_history(name)  # The examples are part of the puzzle, and not an edit to undo.
    solution_path = workspace.repository.get_state_directory(name) / _SOLUTION_FILE_NAME
    solution_path.write_text(str(episode.concepts[0]), encoding="utf-8")
    return name


def read_puzzle_solution(repository: ConceptRepository, name: str) -> str | None:
    """Read the gold description of a concept that `create_puzzle` made.

    Args:
        repository: The repository that holds the concept.
        name: The concept's name.

    Returns:
        The description, or None if the concept is not a puzzle.
    """
    path = repository.get_state_directory(name) / _SOLUTION_FILE_NAME
    return path.read_text(encoding="utf-8") if path.exists() else None
