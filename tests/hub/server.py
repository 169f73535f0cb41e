"""An in-memory mock, on a loopback port, of the Hub endpoints that the real client calls."""

import base64
import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import yaml
from fork_server import run_forked

TOKEN = "hf_not_a_real_token"
REPO_PATH = re.compile(r"(?:/api/models|/api/datasets|/datasets)?/((?:user|your-name)/[^/]+)/?([^/]*)/?([^/]*)/?(.*)")
# Without this, datasets would query a second host for Parquet exports.
DISABLE_PARQUET_EXPORT = "import datasets; datasets.config.USE_PARQUET_EXPORT = False\n"


@functools.cache
def hash_bytes(content):
    """Memoized, since every request hashes all the files of its repository."""
    return hashlib.sha1(content).hexdigest()


def list_card_errors(card):
    """Apply the Hub's validation rule for the dataset id of an evaluation result."""
    metadata = yaml.safe_load(card.split("---")[1]) if card.startswith("---") else {}
    dataset_types = [
        result["dataset"]["type"] for model in metadata.get("model-index", []) for result in model["results"]
    ]
    return [
        f"dataset.type {dataset_type!r} fails the pattern"
        for dataset_type in dataset_types
        if not re.fullmatch(r"(?a)([\w-]+/)?[\w.-]+", dataset_type)
    ]


class HubRequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # keep-alive
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def send_reply(self, body, status=200, headers=()):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def handle_request(self):
        hub, path = self.server, urlparse(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path.startswith("/blobs/"):
            if hub.failing_upload_count:
                hub.failing_upload_count -= 1
                return self.send_reply({"error": "the upload broke"}, 400)
            hub.blobs[path.removeprefix("/blobs/")] = body
            return self.send_reply({})
        if self.command == "POST" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.send_reply({"error": "Invalid credentials"}, 401)
        if path == "/api/validate-yaml":
            errors = list_card_errors(json.loads(body)["content"])
            return self.send_reply({"errors": [{"message": error} for error in errors]}, 400 if errors else 200)
        if path == "/api/repos/create" and hub.creation_error:
            return self.send_reply({"error": hub.creation_error[1]}, hub.creation_error[0])
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request['organization']}/{request['name']}"
            hub.repos.setdefault(
                name, {"private": bool(request.get("private") or request.get("visibility") == "private"), "files": {}}
            )
            return self.send_reply({"url": f"{hub.url}/{'datasets/' * (request.get('type') == 'dataset')}{name}"})
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            return self.send_reply(
                {
                    "objects": [
                        blob | {"actions": {"upload": {"href": f"{hub.url}/blobs/{blob['oid']}"}}} for blob in objects
                    ]
                }
            )
        match = REPO_PATH.fullmatch(path)
        if not match or match[1] not in hub.repos:
            return self.send_reply({"error": "not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        return self.serve_repo(*map(unquote, match.groups()), body)

    def apply_commit(self, name, revision, body):
        """Apply a commit to a branch or, if the query asks for a pull request, to a copy of that branch."""
        hub, response = self.server, {}
        files = hub.repos[name]["files"] if revision == "main" else hub.branches[name, revision]
        url = f"{hub.url}/{'datasets/' * self.path.startswith('/api/datasets')}{name}"
        if "create_pr" in urlparse(self.path).query:
            number = 1 + sum(repo_id == name and ref.startswith("refs/pr/") for repo_id, ref in hub.branches)
            files = hub.branches[name, f"refs/pr/{number}"] = dict(files)
            response["pullRequestUrl"] = f"{url}/discussions/{number}"
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "lfsFile":
                files[line["value"]["path"]] = hub.blobs[line["value"]["oid"]]
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        return self.send_reply(
            response | {"commitUrl": f"{url}/commit/{hash_bytes(body)}", "commitOid": hash_bytes(body)}
        )

    def serve_repo(self, name, action, revision, file, body):
        repo = self.server.repos[name]
        files = self.server.branches.get((name, revision), repo["files"])
        listing = [
            {"type": "file", "path": file_path, "size": len(content), "oid": hash_bytes(content)}
            for file_path, content in files.items()
        ]
        commit = hash_bytes(repr(listing).encode())
        if action == "preupload":
            modes = {
                entry["path"]: "lfs" if entry["path"].endswith(("safetensors", "parquet")) else "regular"
                for entry in json.loads(body)["files"]
            }
            patterns = json.loads(body).get("gitIgnore", "").splitlines()
            ignored = {path for path in modes for pattern in patterns if fnmatch(path, pattern)}
            return self.send_reply(
                {
                    "files": [
                        {"path": file_path, "uploadMode": mode, "shouldIgnore": file_path in ignored}
                        for file_path, mode in modes.items()
                    ]
                }
            )
        if action == "branch":
            if revision != "main":
                self.server.branches.setdefault((name, revision), dict(files))
            return self.send_reply({})
        if action == "commit":
            return self.apply_commit(name, revision, body)
        if action == "paths-info":
            return self.send_reply([entry for entry in listing if entry["path"] in unquote(body.decode())])
        if action == "tree" and (not file or any(path.startswith(file + "/") for path in files)):
            directories = {path.split("/")[0] for path in files if "/" in path and not file}
            return self.send_reply(
                [entry for entry in listing if entry["path"].startswith(file)]
                + [{"type": "directory", "path": name, "oid": name} for name in directories]
            )
        if action == "resolve" and file in files:
            return self.send_reply(files[file], headers={"ETag": hash_bytes(files[file]), "X-Repo-Commit": commit})
        if action in ("", "revision"):
            tag = re.search(rb"^pipeline_tag: (.*)", files.get("README.md", b""), re.M)
            return self.send_reply(
                {
                    "id": name,
                    "sha": commit,
                    "pipeline_tag": tag and tag[1].decode(),
                    "library_name": "transformers",
                    "private": repo["private"],
                    "siblings": [{"rfilename": file_path} for file_path in files],
                }
            )
        return self.send_reply({"error": "not found"}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})

    do_GET = do_HEAD = do_POST = do_PUT = handle_request


class MockHubServer(ThreadingHTTPServer):
    """The client reads HF_ENDPOINT and HF_HOME on import, so it must run in a subprocess.

    Both are constant for a session, so that all tests use one fork server. `reset` prepares each test.
    """

    def __init__(self, home_directory):
        super().__init__(("127.0.0.1", 0), HubRequestHandler)
        self.url, self.home_directory = f"http://127.0.0.1:{self.server_port}", home_directory

    def reset(self, working_directory):
        """Delete all repositories and the client's caches. Later subprocesses start in `working_directory`."""
        shutil.rmtree(self.home_directory, ignore_errors=True)
        self.working_directory = working_directory
        self.repos, self.blobs = {}, {}
        self.failing_upload_count = 0
        self.creation_error = None  # the status and message with which creating a repository fails
        self.branches = {}  # the files of each (repo_id, revision) other than main
        self.env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        self.env |= {"HF_ENDPOINT": self.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(self.home_directory)}
        self.env |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}

    def run(self, *command, token=TOKEN, check=True, cwd=None):
        """Run a command. A console script of this environment starts from the fork server."""
        options = {"env": self.env | {"HF_TOKEN": token}, "cwd": cwd or self.working_directory}
        program = Path(command[0])
        if program.parent == Path(sys.executable).parent and not program.samefile(sys.executable):
            result = run_forked(*command, **options)
        else:
            result = subprocess.run(command, capture_output=True, text=True, **options)
        assert not (check and result.returncode), result.stderr
        return result

    def run_python(self, *arguments, token=TOKEN):
        result = run_forked(*arguments, env=self.env | {"HF_TOKEN": token}, cwd=self.working_directory)
        assert result.returncode == 0, result.stderr
        return result

    def run_push_command(self, *arguments, **options):
        """Run `latentlang push` in a new interpreter, which is fast because it does not import torch."""
        return self.run(sys.executable, "-m", "latentlang", "push", *arguments, **options)

    def get_card(self, name):
        return self.repos[name]["files"]["README.md"].decode()

    def add_repository(self, name, directory):
        files = {
            path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
        }
        self.repos[name] = {"private": False, "files": files}
