"""Assembly of the web app: its workspaces, its security middleware, its static files and its listening socket."""

import ipaddress
import mimetypes
import os
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response, status
from fastapi.responses import JSONResponse, PlainTextResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from xxhash import xxh3_64_hexdigest

from latentlang.image_io.loading import hash_image
from latentlang.pipelines.few_shot_concept import FewShotConceptPipeline
from latentlang.search.concept_repository import ConceptRepository

from .image_directories import ImageDirectory, UploadDirectory, escape_undecodable_bytes
from .routes import MAX_UPLOAD_BYTES, create_router
from .workspace import Workspace

# A cross-origin request with a custom header needs a CORS preflight, which this server never approves.
CSRF_HEADER = "X-Latentlang"
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_TOKEN_BYTES = 24
_BASE_PATH_BYTES = 12
_UNAUTHORIZED_MESSAGE = "The token is missing or has expired. Open the address that latentlang demo printed."

_DEFAULT_PORTS = range(7860, 7960)
_SHUTDOWN_TIMEOUT_SECONDS = 5  # enough to finish a batch of images, without waiting for a model download
_STATIC_DIRECTORY = Path(__file__).with_name("static")
_SAMPLE_DIRECTORY = Path(__file__).with_name("samples")
_SAMPLE_EXAMPLE_NAMES = ("peaks.jpg", "ridge.jpg")

type _RequestHandler = Callable[[Request], Awaitable[Response]]


class SameOriginMiddleware:
    """HTTP middleware that blocks DNS rebinding and cross-site request forgery, and sets security headers.

    Args:
        host: The address that the server listens on. It is accepted in the `Host` header, as are "localhost", this
            machine's name and any IP address.
    """

    def __init__(self, host: str) -> None:
        machine_name = socket.gethostname().lower()
        self._allowed_hostnames = {"localhost", host.lower(), machine_name, f"{machine_name}.local"}

    async def __call__(self, request: Request, call_next: _RequestHandler) -> Response:
        """Validate a request's origin, and pass it on.

        Args:
            request: The incoming request.
            call_next: The next handler in the middleware chain.

        Returns:
            That handler's response, or 400 for an unknown host, or 403 for a write without `CSRF_HEADER`.
        """
        if not self._is_allowed_host(request.url.hostname or ""):
            message = "This host name is not allowed. Open the address that latentlang demo printed."
            return JSONResponse({"detail": message}, status.HTTP_400_BAD_REQUEST)
        if request.method != "GET" and CSRF_HEADER not in request.headers:
            message = f"A {request.method} request requires the header {CSRF_HEADER}."
            return JSONResponse({"detail": message}, status.HTTP_403_FORBIDDEN)
        response = await call_next(request)
        response.headers.update(_SECURITY_HEADERS)
        response.headers.setdefault("Cache-Control", "no-cache")
        return response

    def _is_allowed_host(self, hostname: str) -> bool:
        """Return False for other domain names, since a site could point its own at this machine to be same-origin."""
        if hostname in self._allowed_hostnames:
            return True
        try:
            ipaddress.ip_address(hostname)
        except ValueError:
            return False
        return True


class TokenAuthentication:
    """HTTP middleware that exchanges the token in the printed address for a cookie, and requires that cookie.

    Browsers send a host's cookies to all of its ports, where other users may run servers. So the app is served under
    a random `base_path`, which only a valid token reveals, and the cookie is restricted to that path.

    Attributes:
        token: The secret of this run of the server.
        base_path: The prefix of every route, with a leading slash and no trailing one.
    """

    def __init__(self) -> None:
        self.token = secrets.token_hex(_TOKEN_BYTES)
        run_id = secrets.token_hex(_BASE_PATH_BYTES)
        self.base_path = f"/{run_id}"
        self._cookie_name = f"latentlang-{run_id}"

    def build_login_url(self, server_url: str) -> str:
        """Build the URL that authenticates a browser.

        Args:
            server_url: The result of `get_server_url`.

        Returns:
            That URL with the token as a query parameter.
        """
        return f"{server_url}?token={self.token}"

    async def __call__(self, request: Request, call_next: _RequestHandler) -> Response:
        """Authenticate a request, and pass it on.

        Args:
            request: The incoming request.
            call_next: The next handler in the middleware chain.

        Returns:
            A redirect for the login URL, that handler's response for a valid cookie, and otherwise 401.
        """
        if self._is_valid_token(request.query_params.get("token", "")):
            return self._build_login_response()
        if self._is_valid_token(request.cookies.get(self._cookie_name, "")):
            return await call_next(request)
        return PlainTextResponse(_UNAUTHORIZED_MESSAGE, status.HTTP_401_UNAUTHORIZED)

    def _is_valid_token(self, candidate: str) -> bool:
        return secrets.compare_digest(candidate.encode(), self.token.encode())

    def _build_login_response(self) -> Response:
        """Return a redirect that sets the cookie, and that removes the token from the address bar."""
        response = RedirectResponse(f"{self.base_path}/", status.HTTP_303_SEE_OTHER)
        response.set_cookie(self._cookie_name, self.token, path=f"{self.base_path}/", httponly=True, samesite="lax")
        return response


def _create_workspace(
    pipeline: FewShotConceptPipeline, image_directory: ImageDirectory | UploadDirectory, state_directory: Path
) -> Workspace:
    repository = ConceptRepository(state_directory / "concepts")
    return Workspace(pipeline, image_directory, repository, UploadDirectory(state_directory / "examples"))


def create_workspaces(
    photo_pipeline: FewShotConceptPipeline,
    shapeworld_pipeline: FewShotConceptPipeline,
    image_root: Path | None,
    work_directory: Path,
) -> dict[str, Workspace]:
    """Create the app's workspaces, without writing or indexing anything.

    "folder" and "uploads" share the user's concepts. "samples" and "shapeworld" have separate repositories, so that
    trying them never modifies those.

    Args:
        photo_pipeline: The pipeline of every workspace except "shapeworld".
        shapeworld_pipeline: The pipeline of the "shapeworld" workspace.
        image_root: The directory of the "folder" workspace, or None to omit that workspace.
        work_directory: The directory that stores concepts and uploads.

    Returns:
        The workspaces by name, in display order.

    Raises:
        FileNotFoundError: If `image_root` is not a directory.
        ValueError: If `image_root` contains no images.
    """
    shapeworld_directory = work_directory / "shapeworld"
    shapeworld_uploads = UploadDirectory(shapeworld_directory / "uploads")
    workspaces = {
        "uploads": _create_workspace(photo_pipeline, UploadDirectory(work_directory / "uploads"), work_directory),
        "samples": _create_workspace(photo_pipeline, ImageDirectory(_SAMPLE_DIRECTORY), work_directory / "samples"),
        "shapeworld": _create_workspace(shapeworld_pipeline, shapeworld_uploads, shapeworld_directory),
    }
    if image_root is None:
        return workspaces

    if not image_root.is_dir():
        raise FileNotFoundError(f"--images {image_root}: there is no such directory")
    image_directory = ImageDirectory(image_root)
    listing = image_directory.list_files()
    if not listing.files:
        raise ValueError(" ".join([f"--images {image_root}: found no images.", *listing.notes]))
    # `replace` shares the repository and its lock with "uploads".
    user_workspace = replace(workspaces["uploads"], image_directory=image_directory, allows_keywords=True)
    return {"folder": user_workspace, **workspaces}


def _read_sample_credits() -> list[str]:
    """Return the first line of the samples' CREDITS.md and each row of its table, as plain text."""
    markdown = (_SAMPLE_DIRECTORY / "CREDITS.md").read_text(encoding="utf-8")
    introduction, _blank_line, _header, _separator, *rows = markdown.replace("`", "").splitlines()
    lines = [introduction]
    for row in rows:
        cells = row.strip("| ").replace(" | ", " · ")
        lines.append(cells.replace("[", "").replace("](", " ("))  # "[text](url)" becomes "text (url)".
    return lines


def _build_client_config(workspaces: dict[str, Workspace]) -> dict[str, Any]:
    directory_name = None
    if "folder" in workspaces:
        directory_name = escape_undecodable_bytes(workspaces["folder"].image_directory.root.name)
    return {
        "workspaces": list(workspaces),
        "repositoryIds": {
            name: xxh3_64_hexdigest(os.fsencode(workspace.repository.directory.resolve()))
            for name, workspace in workspaces.items()
        },
        "directoryName": directory_name,
        "sampleDigests": [hash_image(_SAMPLE_DIRECTORY / name).hex() for name in _SAMPLE_EXAMPLE_NAMES],
        "credits": _read_sample_credits(),
        "maxUploadBytes": MAX_UPLOAD_BYTES,
    }


def build_app(
    workspaces: dict[str, Workspace], authentication: TokenAuthentication, host: str = "127.0.0.1"
) -> FastAPI:
    """Build the ASGI application.

    Args:
        workspaces: The workspaces by name. Each is served under `api/NAME`.
        authentication: The middleware that holds this run's token and base path.
        host: The address that the server will listen on.

    Returns:
        An application that stops the workspaces' indexing jobs on shutdown.
    """

    @asynccontextmanager
    async def stop_indexing_on_shutdown(_: FastAPI) -> AsyncIterator[None]:
        yield
        for workspace in workspaces.values():
            workspace.reset_index(_SHUTDOWN_TIMEOUT_SECONDS)

    app = FastAPI(lifespan=stop_indexing_on_shutdown, openapi_url=None)
    app.middleware("http")(authentication)
    app.middleware("http")(SameOriginMiddleware(host))  # Outermost, so that the login redirect gets its headers too.
    base_path = authentication.base_path

    @app.get(f"{base_path}/api/config")
    def get_client_config() -> dict[str, Any]:
        return _build_client_config(workspaces)

    for name, workspace in workspaces.items():
        app.include_router(create_router(workspace), prefix=f"{base_path}/api/{name}")
    # The Windows registry may map .js to another type, and browsers then refuse to load the modules.
    mimetypes.add_type("text/javascript", ".js")
    app.mount(base_path, StaticFiles(directory=_STATIC_DIRECTORY, html=True))
    return app


def create_listener(host: str, port: int | None) -> socket.socket:
    """Open a listening TCP socket.

    Args:
        host: A host name, or an IPv4 or IPv6 address.
        port: The port, or None for the first free one from 7860.

    Returns:
        The socket.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET

    def open_port(port_number: int) -> socket.socket:
        listener = socket.create_server((host, port_number), family=family)
        # Connections inherit this. asyncio skips it for such a socket, and each response would wait 40 ms for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener

    *candidate_ports, last_port = _DEFAULT_PORTS if port is None else [port]
    for candidate_port in candidate_ports:
        with suppress(OSError):
            return open_port(candidate_port)
    return open_port(last_port)


def get_server_url(listener: socket.socket) -> str:
    """Format the root URL of a server.

    Args:
        listener: The server's listening socket.

    Returns:
        The URL, with a trailing slash.
    """
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def create_server(app: FastAPI) -> uvicorn.Server:
    """Wrap an application in a server that has no access log and no WebSocket support.

    Args:
        app: The result of `build_app`.

    Returns:
        A server whose `run([listener])` blocks until it is interrupted.
    """
    return uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, ws="none"))
