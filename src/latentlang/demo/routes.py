"""The HTTP API of one workspace, and the thumbnails and downloads that it serves.

The browser queues its edits in localStorage, where they can outlive an upgrade of the package. So the paths and the
request bodies of `undo`, `redo`, `words`, `marks`, `answer` and `classes/*` are a stored format.
"""

import io
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response, status
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field
from starlette.background import BackgroundTask
from torchvision.transforms.v2.functional import to_pil_image

from latentlang.image_io.boxes import BoundingBox, split_image_and_box
from latentlang.models.few_shot.concept import Annotation, Concept
from latentlang.reports.html_report import create_thumbnail
from latentlang.search.library import Library
from latentlang.search.tagging import WriteResult

from .downloads import DownloadFile, create_dataset_archive, create_model_archive, create_table
from .error_messages import format_error_message
from .image_directories import UploadDirectory
from .views import ViewBuilder, ViewQuery, list_unmeasurable_classes
from .workspace import INDEXING_TIMEOUT_SECONDS, IndexNotReadyError, Workspace, create_puzzle, write_validation_label

MAX_UPLOAD_BYTES = 100 * 10**6
_MAX_APPLIED_CHANGE_IDS = 1000
_GRID_THUMBNAIL_SIZE = 400
_VIEWER_THUMBNAIL_SIZE = 1800

_HexDigest = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]


class _DescriptionBody(BaseModel):
    description: str = Field(alias="words")
    without: list[str]


class _AnnotationBody(BaseModel):
    is_positive: bool = Field(alias="fits")
    box: BoundingBox | None = None
    label: Any = None  # a class name, which is a string or a number

    def to_annotation(self, digest: bytes) -> Annotation:
        """Validate the box, and attach the label to an image.

        Args:
            digest: The hash of the image's content.

        Returns:
            The annotation.
        """
        _, box = split_image_and_box({"image": digest.hex(), "box": self.box})
        return Annotation(digest, self.is_positive, box, self.label)


class _AnnotationsBody(BaseModel):
    """The annotations that replace those of each listed image."""

    hex_digests: list[_HexDigest] = Field(alias="images")
    annotations: list[_AnnotationBody] = Field(alias="marks")

    def to_annotations(self) -> dict[bytes, list[Annotation]]:
        """Return the annotations of each image, keyed by its digest."""
        return {
            digest: [body.to_annotation(digest) for body in self.annotations]
            for digest in map(bytes.fromhex, self.hex_digests)
        }


class _NewClassesBody(BaseModel):
    names: list[str]


class _ClassBody(BaseModel):
    name: Any
    target: Any = None  # the new name, or the class to merge into


class _ValidationLabelBody(BaseModel):
    version: _HexDigest
    hex_digest: _HexDigest = Field(alias="image")
    label: bool | None = Field(alias="fits")


async def _read_upload(request: Request) -> bytes:
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_UPLOAD_BYTES:
            message = f"The file exceeds the limit of {MAX_UPLOAD_BYTES // 10**6} MB. Upload a smaller copy."
            raise HTTPException(status.HTTP_413_CONTENT_TOO_LARGE, message)
    return bytes(content)


_UploadContent = Annotated[bytes, Depends(_read_upload)]


@contextmanager
def _convert_errors(workspace: Workspace) -> Iterator[None]:
    """Convert expected exceptions to HTTP errors. The client retries a change after 503 or 507, but not after 400."""
    try:
        yield
    except IndexNotReadyError:
        message = "The images are still being read. Try again when that has finished."
        raise HTTPException(status.HTTP_503_SERVICE_UNAVAILABLE, message) from None
    except (ValueError, OSError) as error:
        is_client_error = isinstance(error, ValueError | FileNotFoundError | FileExistsError)
        status_code = status.HTTP_400_BAD_REQUEST if is_client_error else status.HTTP_507_INSUFFICIENT_STORAGE
        raise HTTPException(status_code, workspace.strip_server_paths(format_error_message(error))) from None


@contextmanager
def _lock_workspace(workspace: Workspace) -> Iterator[None]:
    with workspace.lock, _convert_errors(workspace):
        yield


@contextmanager
def _lock_concept(workspace: Workspace, concept_id: str) -> Iterator[str]:
    """Yield the concept's current name under the lock. Requests carry ids, because another tab may reassign a name."""
    with _lock_workspace(workspace):
        yield workspace.repository.find_name(concept_id)


def _require_upload_directory(workspace: Workspace) -> UploadDirectory:
    if not isinstance(workspace.image_directory, UploadDirectory):
        raise HTTPException(status.HTTP_400_BAD_REQUEST, "Images cannot be added to or deleted from this directory.")
    return workspace.image_directory


def _create_thumbnail_response(workspace: Workspace, file: str, is_large: bool) -> Response:
    """Return a reduced copy of an image, without any of the file's metadata."""
    buffer = io.BytesIO()
    if workspace.supports_localization:
        # Such a model's boxes are relative to its preprocessed input, so that is displayed.
        to_pil_image(workspace.pipeline.processor.framing(file)).save(buffer, "PNG")
        media_type = "image/png"
    else:
        size = _VIEWER_THUMBNAIL_SIZE if is_large else _GRID_THUMBNAIL_SIZE
        create_thumbnail(file, size).save(buffer, "JPEG", quality=85, comment=b"")
        media_type = "image/jpeg"
    return Response(buffer.getvalue(), media_type=media_type, headers={"Cache-Control": "private, max-age=3600"})


def _create_download_response(create_file: Callable[[Path], DownloadFile]) -> FileResponse:
    """Return a response that streams a temporary file, with its name and usage in the header `X-Download`."""
    temp_directory = Path(mkdtemp())
    try:
        download = create_file(temp_directory)
    except BaseException:
        shutil.rmtree(temp_directory)
        raise
    details = {"name": download.path.name, "install": download.install_command, "code": download.code}
    cleanup = BackgroundTask(shutil.rmtree, temp_directory)
    return FileResponse(download.path, headers={"X-Download": json.dumps(details)}, background=cleanup)


def create_router(workspace: Workspace) -> APIRouter:
    """Create the endpoints of a workspace.

    Args:
        workspace: The state that the endpoints read and modify.

    Returns:
        A router, whose paths have no prefix.
    """
    router = APIRouter()
    view_builder = ViewBuilder(workspace)

    @router.get("/view")
    def get_view(query: Annotated[ViewQuery, Depends()]) -> dict[str, Any]:
        with _lock_workspace(workspace):
            return view_builder.build_view(query)

    @router.get("/learning-curve")
    def get_learning_curve(concept_id: str) -> list[dict[str, float]]:
        with _lock_concept(workspace, concept_id) as name:
            library, concept = workspace.library, workspace.repository.load(name)
        with _convert_errors(workspace):  # It takes several fits, during which the lock would block edits.
            points = library.compute_learning_curve(concept)
        return [
            {"labelCount": point.label_count, "accuracy": point.accuracy}
            for point in points
            if not list_unmeasurable_classes(concept, point.label_count)
        ]

    _add_image_routes(router, workspace)
    _add_concept_routes(router, workspace)
    _add_edit_routes(router, workspace)
    _add_export_routes(router, workspace, view_builder)
    return router


def _add_image_routes(router: APIRouter, workspace: Workspace) -> None:
    @router.get("/thumbnails/{digest}")
    def get_thumbnail(digest: _HexDigest, large: bool = False) -> Response:
        workspace.indexing_job.wait_until_done(INDEXING_TIMEOUT_SECONDS)
        file = workspace.find_file(bytes.fromhex(digest))
        if not file:
            raise HTTPException(status.HTTP_404_NOT_FOUND, "This workspace has no image with that digest.")
        with _convert_errors(workspace):
            return _create_thumbnail_response(workspace, file, large)

    @router.post("/indexing/stop")
    def stop_indexing() -> None:
        workspace.indexing_job.stop()

    @router.post("/indexing/restart")
    def restart_indexing() -> None:
        with _lock_workspace(workspace):
            workspace.reset_index()

    @router.post("/images")
    def upload_image(name: str, content: _UploadContent) -> None:
        with _convert_errors(workspace):
            _require_upload_directory(workspace).add_file(name, content)

    @router.delete("/images/{digest}")
    def delete_image(digest: _HexDigest) -> None:
        with _lock_workspace(workspace):
            query = workspace.library.find_query(bytes.fromhex(digest))
            if query:
                _require_upload_directory(workspace).remove_file(str(query))
                workspace.reset_index()

    @router.post("/examples")
    def upload_example(name: str, content: _UploadContent) -> str:
        with _convert_errors(workspace):
            return workspace.example_directory.add_file(name, content).hex()


def _add_concept_routes(router: APIRouter, workspace: Workspace) -> None:
    repository = workspace.repository

    @router.post("/concepts")
    def add_concept(name: str, content: _UploadContent) -> dict[str, str]:
        with _lock_workspace(workspace):
            unique_name = workspace.add_concept(name, content)
            return {"id": repository.get_concept_id(unique_name), "name": unique_name}

    @router.post("/puzzle")
    def add_puzzle() -> str:
        _require_upload_directory(workspace)
        with _lock_workspace(workspace):
            return create_puzzle(workspace)

    @router.post("/rename")
    def rename_concept(concept_id: str, name: str) -> None:
        with _lock_concept(workspace, concept_id) as old_name:
            repository.rename(old_name, name)

    @router.delete("/concepts")
    def delete_concept(concept_id: str) -> None:
        with _lock_concept(workspace, concept_id) as name:
            repository.move_to_trash(name)

    @router.post("/restore")
    def restore_concept(entry_id: str) -> str:
        with _lock_workspace(workspace):
            return repository.restore_from_trash(entry_id)


def _add_edit_routes(router: APIRouter, workspace: Workspace) -> None:
    """Add the endpoints for queued changes. Each takes `change_id` as an idempotency key."""
    repository = workspace.repository
    summary_by_change_id: dict[str, str | None] = {}  # oldest first

    def apply_once(change_id: str, concept_id: str, apply_change: Callable[[str], str | None]) -> str | None:
        """Return the summary from `apply_change(name)`, which is not called again for a retry of this change."""
        with _lock_workspace(workspace):
            if change_id not in summary_by_change_id:
                summary_by_change_id[change_id] = apply_change(repository.find_name(concept_id))
            if len(summary_by_change_id) > _MAX_APPLIED_CHANGE_IDS:
                del summary_by_change_id[next(iter(summary_by_change_id))]
            return summary_by_change_id[change_id]

    def edit_classes(change_id: str, concept_id: str, edit: Callable[[Library, Concept], Concept]) -> str | None:
        return apply_once(change_id, concept_id, lambda name: workspace.edit_classes(name, edit))

    @router.post("/undo")
    def undo_change(concept_id: str, change_id: str) -> str | None:
        return apply_once(change_id, concept_id, repository.undo)

    @router.post("/redo")
    def redo_change(concept_id: str, change_id: str) -> str | None:
        return apply_once(change_id, concept_id, repository.redo)

    @router.post("/words")
    def set_description(concept_id: str, change_id: str, body: _DescriptionBody) -> str | None:
        return apply_once(
            change_id, concept_id, lambda name: workspace.set_description(name, body.description, body.without)
        )

    @router.post("/marks")
    def set_annotations(concept_id: str, change_id: str, body: _AnnotationsBody | list[_AnnotationsBody]) -> str | None:
        def apply_groups(name: str) -> str:
            annotations_by_digest: dict[bytes, list[Annotation]] = {}
            for group in body if isinstance(body, list) else [body]:
                annotations_by_digest |= group.to_annotations()
            return workspace.set_annotations(name, annotations_by_digest)

        return apply_once(change_id, concept_id, apply_groups)

    @router.post("/classes/add")
    def add_classes(concept_id: str, change_id: str, body: _NewClassesBody) -> str | None:
        return edit_classes(change_id, concept_id, lambda library, concept: library.add_classes(concept, body.names))

    @router.post("/classes/rename")
    def rename_class(concept_id: str, change_id: str, body: _ClassBody) -> str | None:
        return edit_classes(
            change_id, concept_id, lambda library, concept: library.rename_class(concept, body.name, body.target)
        )

    @router.post("/classes/merge")
    def merge_classes(concept_id: str, change_id: str, body: _ClassBody) -> str | None:
        return edit_classes(
            change_id, concept_id, lambda library, concept: library.merge_classes(concept, body.name, body.target)
        )

    @router.post("/classes/remove")
    def remove_class(concept_id: str, change_id: str, body: _ClassBody) -> str | None:
        return edit_classes(change_id, concept_id, lambda library, concept: library.remove_class(concept, body.name))

    @router.post("/answer")
    def set_validation_label(concept_id: str, change_id: str, body: _ValidationLabelBody) -> None:
        apply_once(
            change_id,
            concept_id,
            lambda name: write_validation_label(repository, name, body.version, body.hex_digest, body.label),
        )


def _add_export_routes(router: APIRouter, workspace: Workspace, view_builder: ViewBuilder) -> None:
    @router.get("/file")
    def download_concept(concept_id: str) -> Response:
        with _lock_concept(workspace, concept_id) as name:
            return Response(workspace.repository.get_path(name).read_bytes(), media_type="application/octet-stream")

    @router.get("/table")
    def download_table(concept_id: str) -> Response:
        with _lock_concept(workspace, concept_id) as name:
            ranking = view_builder.get_results(name).require_ranking()
            return _create_download_response(partial(create_table, workspace, ranking))

    @router.post("/dataset")
    def download_dataset(concept_id: str, include_predictions: bool) -> Response:
        with _lock_concept(workspace, concept_id) as name:
            concept = view_builder.get_results(name).require_ranking().concept
            return _create_download_response(partial(create_dataset_archive, workspace, concept, include_predictions))

    @router.post("/model")
    def download_model(concept_id: str) -> Response:
        with _lock_concept(workspace, concept_id) as name:
            concept = view_builder.get_results(name).require_ranking().concept
            estimate = view_builder.estimate_precision(name)
            return _create_download_response(partial(create_model_archive, workspace, concept, estimate))

    def update_keywords(concept_id: str, update: Callable[[str, Library, Path], WriteResult]) -> dict[str, Any]:
        if not workspace.allows_keywords:
            message = "Keywords can be written only in the directory that latentlang demo received as --images."
            raise HTTPException(status.HTTP_400_BAD_REQUEST, message)
        with _lock_concept(workspace, concept_id) as name:
            result = update(name, workspace.library, workspace.image_directory.root)
        problems = [workspace.strip_server_paths(problem) for problem in result.problems]
        return {"changed": result.changed, "unchanged": result.unchanged, "problems": problems}

    @router.post("/keywords")
    def write_sidecars(concept_id: str) -> dict[str, Any]:
        return update_keywords(concept_id, workspace.repository.write_keywords)

    @router.delete("/keywords")
    def remove_sidecar_keywords(concept_id: str) -> dict[str, Any]:
        return update_keywords(concept_id, workspace.repository.remove_keywords)
