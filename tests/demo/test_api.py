"""Tests of the web app's HTTP API, without a browser."""

import os
import socket
from unittest.mock import Mock
from urllib.parse import urljoin

import httpx2
import pytest
from samples import write_color_images

import latentlang
from latentlang.demo.downloads import create_table
from latentlang.demo.server import create_listener
from latentlang.demo.views import ConceptResults

CSRF_HEADERS = {"X-Latentlang": "page"}


@pytest.fixture
def client(app_server):
    """An HTTP client that has exchanged the token for its cookie."""
    with httpx2.Client(base_url=app_server.base_url, trust_env=False, timeout=30) as client:
        client.get(app_server.login_url)
        yield client


def test_every_route_requires_the_token(app_server, client):
    schema_paths = app_server.app.openapi()["paths"]
    routes = [(method, path.replace("{digest}", "0" * 32)) for path in schema_paths for method in schema_paths[path]]
    assert len(routes) > 50
    base_url = app_server.base_url
    truncated_login_url = app_server.login_url[:-1]
    for path in ("/", base_url, f"{base_url}main.js", "/?token=", "/?token=é", truncated_login_url):
        routes.append(("get", path))
    [cookie_name] = client.cookies
    for cookie in ("", f"{cookie_name}=incorrect"):
        with httpx2.Client(trust_env=False, headers=CSRF_HEADERS | {"Cookie": cookie}) as anonymous_client:
            for method, path in routes:
                response = anonymous_client.request(method, urljoin(app_server.root_url, path))
                assert response.status_code == 401, (method, path)
                assert not {"location", "set-cookie"} & response.headers.keys()
    assert client.get("api/config").is_success
    assert client.get(app_server.login_url).headers["Referrer-Policy"] == "no-referrer"


def test_accepted_connections_disable_nagles_algorithm():
    with create_listener("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        connection, _ = listener.accept()
        with connection:
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_class_named_zero_is_counted_and_exported(get_trained_model, color_directory, red_image_paths, tmp_path):
    library = latentlang.Library(color_directory, get_trained_model("photos"))
    results = ConceptResults(library, library.teach(classes={0: red_image_paths, 1: [color_directory / "blue"]}))
    labels = [prediction["label"] for prediction in results.ranking.get_results() if prediction["label"] is not None]
    assert 0 in labels
    assert results.summary["matchCount"] == len(labels)
    table = create_table(Mock(strip_server_paths=str), results.ranking, tmp_path)
    assert len(table.path.read_bytes().splitlines()) == 1 + len(library)


def test_learning_curve_omits_points_with_an_unmeasurable_class(start_app_server, tmp_path):
    """The model reports an accuracy once four of the five classes have two labels. Class e has two from label 11."""
    app_server = start_app_server(tmp_path / "work", write_color_images(tmp_path / "colors", range(4)))
    app_server.workspaces["folder"].indexing_job.wait_until_done()
    library = app_server.workspaces["folder"].library
    # The images of a class differ in color, because cross-validation does not count near-duplicates.
    labels = list(zip(sorted(library.queries, key=os.path.basename), "aabbccddaeed", strict=True))
    with httpx2.Client(base_url=app_server.base_url, headers=CSRF_HEADERS, trust_env=False, timeout=30) as client:
        client.get(app_server.login_url)
        for label_count, unmeasurable_classes, expected_counts in [(10, ["e"], []), (12, [], [12])]:
            concept = library.label_images(library.teach(classes=list("abcde")), dict(labels[:label_count]))
            assert "expected_accuracy" in concept.remarks
            saved = client.post(f"api/folder/concepts?name={label_count}", content=concept.to_bytes()).json()
            points = client.get("api/folder/learning-curve", params={"concept_id": saved["id"]}).json()
            assert [point["labelCount"] for point in points] == expected_counts
            view = client.get("api/folder/view", params={"concept": saved["name"]}).json()
            assert view["summary"]["unmeasurableClasses"] == unmeasurable_classes


def test_stale_request_does_not_modify_a_new_concept_with_the_same_name(app_server, client):
    client.headers.update(CSRF_HEADERS)
    app_server.workspaces["folder"].indexing_job.wait_until_done()
    params = {"concept_id": client.post("api/folder/concepts?name=a").json()["id"], "change_id": "1"}
    body = {"words": "red", "without": []}
    client.post("api/folder/rename", params=params | {"name": "b"})
    client.post("api/folder/concepts?name=a")
    assert client.post("api/folder/words", params=params, json=body).is_success
    assert app_server.load_concept("a").user_description is None
    assert app_server.load_concept("b").user_description == "red"

    assert client.delete("api/folder/concepts", params=params).is_success
    client.post("api/folder/concepts?name=b")
    for method, path in [("DELETE", "concepts"), ("POST", "words"), ("POST", "keywords"), ("GET", "file")]:
        response = client.request(method, f"api/folder/{path}", params=params | {"change_id": "2"}, json=body)
        assert "has been deleted" in response.json()["detail"]
    assert app_server.load_concept("b").user_description is None


def test_only_indexed_images_are_served_and_cross_origin_requests_are_rejected(
    app_server, app_pipelines, image_directory, private_image, client
):
    private_library = latentlang.Library(private_image, app_pipelines[0])
    private_digest = private_library.get_digest(private_library.queries[0]).hex()
    (image_directory / os.fsdecode(b"caf\xe9.jpg")).write_text("no image")
    (image_directory / "01.png").rename(image_directory / os.fsdecode(b"0\xe9.png"))
    app_server.workspaces["folder"].indexing_job.wait_until_done()

    view = client.get("api/folder/view").json()
    [digest] = [tile["digest"] for tile in view["tiles"] if tile["name"] == r"0\xe9.png"]
    assert r"cannot read caf\xe9.jpg: not a known image format" in view["library"]["notes"]
    assert client.get(f"api/folder/thumbnails/{digest}").headers["Cross-Origin-Resource-Policy"] == "same-origin"
    assert client.get(f"api/folder/thumbnails/{private_digest}").status_code == 404
    assert client.get("api/folder/file", params={"concept_id": "../../private"}).status_code == 400
    assert client.delete(f"api/folder/images/{digest}", headers=CSRF_HEADERS).status_code == 400
    assert client.get("", headers={"Host": "other.invalid"}).status_code == 400
    assert client.post("api/folder/concepts?name=theirs").status_code == 403
    assert "access-control-allow-origin" not in client.options("api/folder/concepts").headers
    assert not app_server.work_directory.exists()


def test_retried_change_is_applied_once(app_server, client):
    client.headers.update(CSRF_HEADERS)
    app_server.workspaces["folder"].indexing_job.wait_until_done()
    concept_id = client.post("api/folder/concepts?name=a").json()["id"]
    for description in ("red", "blue"):
        params = {"concept_id": concept_id, "change_id": description}
        client.post("api/folder/words", params=params, json={"words": description, "without": []})
    for _ in range(2):
        response = client.post("api/folder/undo", params={"concept_id": concept_id, "change_id": "1"})
        assert response.json() == "Set the words to “blue”"
    assert app_server.load_concept("a").user_description == "red"


def test_library_errors_are_reworded_by_type(app_server, image_directory, private_image, client):
    client.headers.update(CSRF_HEADERS)
    app_server.workspaces["folder"].indexing_job.wait_until_done()

    def set_description(concept_id, description, without=()):
        params = {"concept_id": concept_id, "change_id": "1"}
        response = client.post("api/folder/words", params=params, json={"words": description, "without": without})
        assert response.status_code == 400
        return response.json()["detail"]

    concept_id = client.post("api/folder/concepts?name=a").json()["id"]
    assert "would misread 'ohne'" in set_description(concept_id, "ohne Hund")
    assert "'no hat' is a double negation" in set_description(concept_id, "a man", ["no hat"])

    concept_path = private_image.with_name("classes.safetensors")
    classes = {"first": [private_image], "second": [image_directory / "01.png"]}
    app_server.workspaces["folder"].library.teach(classes=classes).save(concept_path)
    concept_id = client.post("api/folder/concepts?name=classes", content=concept_path.read_bytes()).json()["id"]
    assert "takes no words. To search by words, press New" in set_description(concept_id, "red")
    response = client.post("api/shapeworld/concepts?name=classes", content=concept_path.read_bytes())
    assert "Another model made this concept" in response.json()["detail"]


@pytest.mark.usefixtures("restore_sigterm_handler")
def test_invalid_directory_or_occupied_port_fails_at_startup(run_failing_cli, tmp_path):
    assert "found no images" in run_failing_cli("demo", "--images", tmp_path)
    assert "no such directory" in run_failing_cli("demo", "--images", tmp_path / "missing")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "in use" in run_failing_cli("demo", "--port", listener.getsockname()[1])
