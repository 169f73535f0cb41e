import signal
import threading
from urllib.parse import urljoin

import pytest
import samples

import latentlang
from latentlang.demo import server
from latentlang.models.auto import load_pipeline

IMAGE_COUNT = 64
INJECTION_FILE_NAME = "=<img src=x onerror=alert(1)>${1+1}{{a}}.png"


class AppServer:
    """The web app on a loopback port, in a thread. A restart keeps the port and the work directory."""

    def __init__(self, pipelines, image_directory, work_directory):
        self.pipelines = pipelines
        self.image_directory = image_directory
        self.work_directory = work_directory
        self.port = 0

    def start(self):
        listener = server.create_listener("127.0.0.1", self.port)
        authentication = server.TokenAuthentication()
        self.port = listener.getsockname()[1]
        self.root_url = server.get_server_url(listener)
        self.login_url = authentication.build_login_url(self.root_url)
        self.base_url = urljoin(self.root_url, f"{authentication.base_path}/")
        self.workspaces = server.create_workspaces(*self.pipelines, self.image_directory, self.work_directory)
        self.app = server.build_app(self.workspaces, authentication)
        self._uvicorn_server = server.create_server(self.app)
        self._thread = threading.Thread(target=self._uvicorn_server.run, args=([listener],))
        self._thread.start()

    def stop(self):
        self._uvicorn_server.should_exit = True
        self._thread.join()

    def load_concept(self, name="My concept"):
        return latentlang.Concept.load(self.work_directory / "concepts" / f"{name}.safetensors")


@pytest.fixture(scope="session")
def app_pipelines(get_trained_model):
    return load_pipeline(get_trained_model("photos")), load_pipeline(latentlang.SHAPEWORLD_MODEL)


@pytest.fixture
def private_image(tmp_path):
    """An image outside `image_directory`."""
    path = tmp_path / "private.png"
    samples.draw_scene(20, 40).save(path)
    return path


@pytest.fixture
def image_directory(tmp_path, private_image):
    """64 images, one corrupt file, and a symbolic link to `private_image`."""
    directory = tmp_path / "album"
    directory.mkdir()
    for index in range(IMAGE_COUNT):
        name = f"{index:02}.png" if index else INJECTION_FILE_NAME
        samples.draw_scene(8 + index % 8 * 6, 56 - index % 7 * 6, 10 + index // 8 * 6).save(directory / name)
    (directory / "broken.jpg").write_text("no image")
    (directory / "link.png").symlink_to(private_image)
    return directory


@pytest.fixture
def start_app_server(app_pipelines, image_directory):
    started_servers = []

    def start(work_directory, image_root=image_directory):
        app_server = AppServer(app_pipelines, image_root, work_directory)
        app_server.start()
        started_servers.append(app_server)
        return app_server

    yield start
    for app_server in started_servers:
        app_server.stop()


@pytest.fixture
def app_server(start_app_server, tmp_path):
    return start_app_server(tmp_path / "work")


@pytest.fixture
def restore_sigterm_handler():
    original_handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, original_handler)
