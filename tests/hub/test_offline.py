"""Cached models are used without any request, so a blocking or slow proxy has no effect."""

from pathlib import Path
from socketserver import BaseRequestHandler, TCPServer
from threading import Thread

PREAMBLE = """
import shutil, latentlang
from huggingface_hub.constants import HF_HUB_CACHE

def train_on_documents(name):
    settings = {"text_features": ["encoder"], "image_features": ["backbone", "detector"], "detector_size": 48}
    networks = {"encoder": "user/bert", "backbone": "user/siglip2", "detector": "user/detector"}
    latentlang.train("documents", documents, output_dir=name, **settings, **networks)
"""
ONLINE_PROGRAM = """
latentlang.train("photos", shapeworld, output_dir="model", backbone="user/siglip", max_phrases=9)
shutil.rmtree(HF_HUB_CACHE)
latentlang.find("album", support="album/red/0.png", model="model")
train_on_documents("first")
"""
PROXIED_PROGRAM = """
assert len(latentlang.find("album", description="a man left of a square", model="model")) == 18
assert latentlang.describe("album/red", model="model")
train_on_documents("second")
"""


def test_no_request_is_made_once_models_are_cached(hub, recipes, shapeworld, documents, color_directory, tmp_path):
    def run_program(program, **environment):
        hub.env |= environment
        paths = f"shapeworld, documents = {str(shapeworld)!r}, {str(documents)!r}"
        hub.run_python("-c", paths + PREAMBLE + program, token="")

    class RecordingHandler(BaseRequestHandler):
        def handle(self):
            requests.append(self.request.recv(200))

    requests, networks_directory = [], Path(recipes["photos"]["backbone"]).parent
    for name in ("siglip", "siglip2", "bert", "detector"):
        hub.add_repository(f"user/{name}", networks_directory / name.rstrip("2"))
    run_program(ONLINE_PROGRAM, LATENTLANG_CACHE=str(tmp_path / "cache"))
    with TCPServer(("127.0.0.1", 0), RecordingHandler) as proxy:
        Thread(target=proxy.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{proxy.server_address[1]}"
        run_program(PROXIED_PROGRAM, LATENTLANG_CACHE=str(tmp_path / "empty"), http_proxy=address, https_proxy=address)
        proxy.shutdown()
    assert not requests
