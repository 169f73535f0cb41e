"""Benchmark cases for the web app's server, which they call over HTTP on the loopback interface."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path
from threading import Thread
from typing import Any, override
from urllib.request import HTTPCookieProcessor, ProxyHandler, Request, build_opener

from synthetic_library import SUBJECT_COUNT, build_cached_library, list_subject_ids
from workloads import BenchmarkCase, Workload, create_median_time_workload, create_output_directory

from latentlang.demo import server
from latentlang.demo.image_directories import ImageDirectory, ImageDirectoryListing, UploadDirectory
from latentlang.demo.server import CSRF_HEADER, TokenAuthentication
from latentlang.demo.workspace import Workspace
from latentlang.image_io.discovery import list_images
from latentlang.search.concept_repository import ConceptRepository
from latentlang.search.concept_spec import resolve_pipeline

INITIAL_POSITIVE_COUNT = 4
CLASS_COUNT = 10
INITIAL_LABELS_PER_CLASS = 5


class CachedImageDirectory(ImageDirectory):
    def __init__(self, size: int) -> None:
        super().__init__(Path())
        self.files = list_images(build_cached_library(size)).files

    @override
    def list_files(self) -> ImageDirectoryListing:
        return ImageDirectoryListing(self.files, [])


class WebAppClient:
    """Starts a server, logs in, and creates an empty concept."""

    def __init__(self, size: int) -> None:
        images = CachedImageDirectory(size)
        work_directory = create_output_directory()
        uploads = UploadDirectory(work_directory / "examples")
        workspace = Workspace(resolve_pipeline(None), images, ConceptRepository(work_directory), uploads)
        workspace.indexing_job.wait_until_done()

        listener = server.create_listener("127.0.0.1", 0)
        authentication = TokenAuthentication()
        app = server.build_app({"folder": workspace}, authentication)
        Thread(target=server.create_server(app).run, args=([listener],), daemon=True).start()
        self._opener = build_opener(ProxyHandler({}), HTTPCookieProcessor())
        with self._opener.open(authentication.build_login_url(server.get_server_url(listener))) as response:
            self._base_url = response.url

        self._change_ids = count()
        self._concept_id = workspace.repository.get_concept_id(workspace.add_concept("timed"))
        self._library = workspace.library
        self._unlabeled_files = [iter(images.files[index::SUBJECT_COUNT]) for index in range(CLASS_COUNT)]

    def send_request(self, path: str, query: str = "", body: Any = None) -> Any:
        url = f"{self._base_url}api/folder/{path}?concept_id={self._concept_id}&{query}"
        content = json.dumps(body).encode() if body else None
        request = Request(url, content, {CSRF_HEADER: "", "Content-Type": "application/json"})
        with self._opener.open(request) as response:
            return json.load(response)

    def send_change(self, path: str, body: Any) -> None:
        self.send_request(path, f"change_id={next(self._change_ids)}", body)

    def label_images(self, subject_index: int, image_count: int, annotation: dict[str, Any]) -> None:
        files = islice(self._unlabeled_files[subject_index], image_count)
        digests = [self._library.get_digest(file).hex() for file in files]
        self.send_change("marks", {"images": digests, "marks": [annotation]})

    def time_labeling(self, annotation: dict[str, Any]) -> Workload:
        """Time refitting the concept, saving it, scoring every image, and fetching the new ranking's first page."""

        def label_and_fetch_ranking() -> None:
            self.label_images(0, 1, annotation)
            self.send_request("view")

        return create_median_time_workload(label_and_fetch_ranking, 5)


def _create_binary_client(size: int) -> WebAppClient:
    client = WebAppClient(size)
    client.label_images(0, INITIAL_POSITIVE_COUNT, {"fits": True})
    return client


def _prepare_labeling(is_positive: bool, size: int) -> Workload:
    return _create_binary_client(size).time_labeling({"fits": is_positive})


def _prepare_class_labeling(size: int) -> Workload:
    """Use the first subjects as the classes."""
    client = WebAppClient(size)
    vocabulary = resolve_pipeline(None).model.vocabulary
    names = [vocabulary.entries[phrase_id].phrase for phrase_id in list_subject_ids(vocabulary)[:CLASS_COUNT]]
    client.send_change("classes/add", {"names": names})
    for index, name in enumerate(names):
        client.label_images(index, INITIAL_LABELS_PER_CLASS, {"fits": True, "label": name})
    return client.time_labeling({"fits": True, "label": names[0]})


def _prepare_pagination(size: int) -> Workload:
    client = _create_binary_client(size)
    page_numbers = count(1)
    return create_median_time_workload(lambda: client.send_request("view", f"page={next(page_numbers)}"))


def generate_web_app_cases() -> Iterator[BenchmarkCase]:
    preparers: dict[str, Callable[[int], Workload]] = {
        "a Yes, and the new ranking": partial(_prepare_labeling, True),
        "a No, and the new ranking": partial(_prepare_labeling, False),
        "a label among ten classes, and the new ranking": _prepare_class_labeling,
        "the next 60 images, without their pictures": _prepare_pagination,
    }
    for name, prepare in preparers.items():
        yield BenchmarkCase(f"page: {name}", "HTTP", "images", 10_000, prepare, include_mapped_memory=False)
