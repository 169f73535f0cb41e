"""Runs Python programs in new processes without importing the libraries again for each, which takes ten seconds.

A base server imports torch and the scientific libraries. The Hugging Face libraries read their `HF_*` variables on
import, so the base server forks one server for each set of values, which imports them and then forks for each program.
No server imports latentlang, so a program that does not import it runs without its Auto classes.
"""

import atexit
import functools
import gc
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from tempfile import TemporaryFile

BASE_MODULES = ("torch", "torchvision.transforms.v2", "scipy.stats", "pandas", "pyarrow.parquet", "sklearn.svm")
HUGGING_FACE_MODULES = (
    "datasets",
    "timm",
    "transformers.models.auto.image_processing_auto",
    "transformers.pipelines",
    "transformers.trainer",
)
# These select no server. The token is read for each request, and the others only hide progress bars.
PER_PROGRAM_VARIABLES = ("HF_TOKEN", "HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS")
TIMEOUT_SECONDS = 500
CALL_PROGRAM = """
import pickle, pkgutil, sys
sys.path.insert(0, sys.argv[1])
pkgutil.resolve_name(sys.argv[2])(*pickle.loads(bytes.fromhex(sys.argv[3])))
"""


class ForkedProcess:
    """A running program, with the methods of `subprocess.Popen`. As a context manager, it kills the program on exit."""

    def __init__(self, server, arguments, env, cwd, streams):
        self.arguments, self.returncode = list(map(str, arguments)), None
        self._connection, server_connection = Pipe()
        with server_connection:
            socket.send_fds(server, [b"\0"], [server_connection.fileno(), *streams])
        self._connection.send((self.arguments, env, cwd))
        self.pid = self._connection.recv()

    def poll(self, timeout=0):
        if self.returncode is None and self._connection.poll(timeout):
            self.returncode = self._connection.recv()
            self._connection.close()
        return self.returncode

    def wait(self):
        if self.poll(TIMEOUT_SECONDS) is None:
            raise subprocess.TimeoutExpired(self.arguments, TIMEOUT_SECONDS)
        return self.returncode

    def kill(self):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()


def start_forked(*arguments, env=None, cwd=None, streams=(0, 1, 2)):
    """Start `python *arguments`, which begin with a script, `-c` or `-m`. `streams` are three file descriptors."""
    env = dict(env or os.environ)
    server = _start_hugging_face_server(frozenset(item for item in env.items() if _is_read_on_import(item[0])))
    return ForkedProcess(server, arguments, env, cwd or Path.cwd(), streams)


def run_forked(*arguments, env=None, cwd=None):
    """Run `python *arguments` as `start_forked` does, and return a `CompletedProcess` with the output as text."""
    [result] = _run_concurrently(arguments, [env], cwd)
    return result


def run_on_two_ranks(*arguments, port, **variables):
    """Run `python *arguments` with the variables that torchrun sets. Assert success, and return each rank's result."""
    variables |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    environments = [os.environ | variables | {"RANK": rank, "LOCAL_RANK": rank} for rank in ("0", "1")]
    results = _run_concurrently(arguments, environments)
    assert [result.returncode for result in results] == [0, 0], "\n".join(result.stderr for result in results)
    return results


def create_call_arguments(qualified_name, *arguments):
    """Return the arguments of a program that imports and calls a function, such as "training.rank_worker.main"."""
    return "-c", CALL_PROGRAM, Path(__file__).parent, qualified_name, pickle.dumps(arguments).hex()


def _run_concurrently(arguments, environments, cwd=None):
    def collect_result(process, output_files):
        return_code = process.wait()
        for file in output_files:
            file.seek(0)
        return subprocess.CompletedProcess(arguments, return_code, *(file.read() for file in output_files))

    with ExitStack() as stack:
        runs = []
        for env in environments:
            files = [stack.enter_context(TemporaryFile("w+", encoding="utf-8")) for _ in range(3)]
            process = start_forked(*arguments, env=env, cwd=cwd, streams=[file.fileno() for file in files])
            runs.append((stack.enter_context(process), files[1:]))
        return [collect_result(*run) for run in runs]


def _is_read_on_import(variable_name):
    return variable_name.startswith("HF_") and variable_name not in PER_PROGRAM_VARIABLES


@functools.cache
def _start_base_server():
    client_socket, server_socket = socket.socketpair()
    with server_socket:
        process = subprocess.Popen([sys.executable, __file__, *BASE_MODULES], stdin=server_socket)
    atexit.register(process.wait)
    atexit.register(client_socket.close)
    return client_socket


@functools.cache
def _start_hugging_face_server(variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | dict(variables)
    client_socket, server_socket = socket.socketpair()
    with server_socket:
        arguments = [__file__, *HUGGING_FACE_MODULES]
        ForkedProcess(_start_base_server(), arguments, env, Path(__file__).parent, [server_socket.fileno(), 1, 2])
    atexit.register(client_socket.close)
    return client_socket


def _wait_for_request():
    """Return the file descriptors of a request, in a new child process. Exit when the client closes standard input."""
    with socket.socket(fileno=os.dup(0)) as server_socket:
        while descriptors := socket.recv_fds(server_socket, 1, 4)[1]:
            if os.fork() == 0:
                return descriptors
            for descriptor in descriptors:
                os.close(descriptor)
            with suppress(ChildProcessError):
                os.waitpid(-1, os.WNOHANG)
    os._exit(0)


def _fork_and_report(connection):
    """Return in a new child process. The parent sends the child's id and then its return code, and exits."""
    if process_id := os.fork():
        with suppress(ConnectionError):
            connection.send(process_id)
            connection.send(os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]))
        os._exit(0)


def _run_program(arguments, env, cwd, streams):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    for standard_descriptor, descriptor in enumerate(streams):
        os.dup2(descriptor, standard_descriptor)
        os.close(descriptor)
    # The server's file objects have cached whether their descriptors are seekable.
    sys.stdin = open(0, encoding="utf-8", closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", buffering=1, encoding="utf-8", closefd=False)  # noqa: SIM115
    sys.path[0] = str(cwd)
    match arguments:
        case ["-c", code, *program_arguments]:
            sys.argv = ["-c", *program_arguments]
            exec(code, {"__name__": "__main__"})
        case ["-m", *module_arguments]:
            sys.argv = module_arguments
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        case [script, *_]:
            sys.argv, sys.path[0] = arguments, str(Path(script).absolute().parent)
            runpy.run_path(script, run_name="__main__")


def _serve(module_names):
    assert "huggingface_hub.constants" not in sys.modules
    for name in module_names:
        import_module(name)
    gc.freeze()  # otherwise a child's first collection would copy every page
    connection_descriptor, *streams = _wait_for_request()
    with Connection(connection_descriptor) as connection:
        request = connection.recv()
        _fork_and_report(connection)
    _run_program(*request, streams)


if __name__ == "__main__":
    _serve(sys.argv[1:])
