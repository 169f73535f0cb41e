"""Run the GPU tests and `accelerate launch` with NCCL, and time training steps and encoding beside plain PyTorch.

It needs no network: the encoder has random weights. The exit status is 1 if any check fails or times out.
"""

import argparse
import atexit
import faulthandler
import gc
import json
import multiprocessing
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
from workloads import OUTPUTS_DIRECTORY

ERROR_LINE_COUNT = 60  # the last lines of a failed check's output are its error
TERMINATION_TIMEOUT_SECONDS = 2


def _call_check(check: Callable[[], Any], log_path: Path, result_path: Path) -> None:
    log_descriptor = os.open(log_path, os.O_WRONLY | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(log_descriptor, descriptor)
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM)  # prints the traceback at a timeout
    try:
        result_path.write_text(json.dumps(check()))
    finally:
        sys.stdout.flush()  # so that a traceback comes last


def _kill_process_tree(process: multiprocessing.process.BaseProcess) -> None:
    descendants = psutil.Process(process.pid).children(recursive=True)  # ranks are not in the process group
    process.terminate()
    process.join(TERMINATION_TIMEOUT_SECONDS)
    process.kill()
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.join()


def run_check(name: str, check: Callable[[], Any], timeout: float, log_path: Path, start_method: str) -> dict[str, Any]:
    """Call `check` in a new process, and return its result, or else its `error`. Its output goes to `log_path`."""
    if timeout <= 0:
        return {"error": "Not started: --total_timeout has expired"}
    with log_path.open("a") as log:
        print(f"## {name}", file=log)
    log_offset, start_time = log_path.stat().st_size, time.monotonic()
    result_path = Path("check_result.json").absolute()
    context: Any = multiprocessing.get_context(start_method)
    process = context.Process(target=_call_check, args=(check, log_path, result_path))
    process.start()
    process.join(timeout)
    if timed_out := process.is_alive():
        _kill_process_tree(process)
    if process.exitcode == 0:
        result = json.loads(result_path.read_bytes())
    else:
        output_lines = log_path.read_bytes()[log_offset:].decode(errors="replace").splitlines()
        cause = f"Timed out after {timeout:.3g} s" if timed_out else f"Exit code {process.exitcode}"
        result = {"error": "\n".join([*output_lines[-ERROR_LINE_COUNT:], cause])}
    return result | {"wall_seconds": round(time.monotonic() - start_time, 1)}


def run_checks(args: argparse.Namespace, output_directory: Path) -> dict[str, dict[str, Any]]:
    """Run the selected checks in the working directory, and rewrite results.json after each."""
    deadline = time.monotonic() + args.total_timeout
    # The libraries read these on import. With NVML, asking for a GPU does not initialize CUDA, so forks can use it.
    os.environ.update(HF_HOME=str(Path("hub").absolute()), HF_HUB_OFFLINE="1", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    os.environ["LATENTLANG_CACHE"] = str(Path("cache").absolute())
    from gpu_checks import TINY_SIZES, CheckSizes, create_checks, describe_machine

    gc.freeze()  # otherwise each fork's first collection would copy every page
    atexit.register(gc.unfreeze)  # otherwise triton's bindings report leaked objects
    OUTPUTS_DIRECTORY.mkdir()
    log_path, profile_path = output_directory / "log.txt", output_directory / "profile.txt"
    for path in (log_path, profile_path):
        path.unlink(missing_ok=True)
    results: dict[str, dict[str, Any]] = {}

    def record_result(name: str, result: dict[str, Any]) -> None:
        results[name] = result
        (output_directory / "results.json").write_text(json.dumps(results, indent=1) + "\n")
        print(f"{name}: FAILED\n{result['error']}" if "error" in result else f"{name}: {result}", flush=True)

    # A fork inherits the imports, but cannot use CUDA if one of them has initialized it.
    for start_method in ("fork", "spawn"):
        machine = run_check("machine", describe_machine, deadline - time.monotonic(), log_path, start_method)
        if "error" not in machine:
            break
    if machine.get("gpu_count") == 0 and not args.tiny:
        machine["error"] = "torch can use no CUDA GPU here. With --tiny, the checks run on the CPU"
    record_result("machine", machine | {"tiny": args.tiny, "start_method": start_method})
    if "error" in machine:
        return results

    checks = create_checks(machine, TINY_SIZES if args.tiny else CheckSizes(), profile_path if args.profile else None)
    selected_names = list(filter(args.pattern.search, checks))
    if not selected_names:
        sys.exit(f"pattern={args.pattern.pattern!r} matches none of {list(checks)}")
    for name in selected_names:
        timeout = min(args.timeout, deadline - time.monotonic())
        record_result(name, run_check(name, checks[name], timeout, log_path, start_method))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        "scripts/check_gpu", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("pattern", nargs="?", type=re.compile, default="", help="a regex for the names of the checks")
    parser.add_argument("--output_dir", type=Path, default="runs/check-gpu", help="for results.json and log.txt")
    parser.add_argument("--profile", action="store_true", help="write the slowest operators to profile.txt")
    parser.add_argument("--tiny", action="store_true", help="use tiny sizes, and the CPU if there is no GPU")
    parser.add_argument("--timeout", type=float, default=150, help="seconds for each check")
    parser.add_argument("--total_timeout", type=float, default=540, help="seconds for all checks")
    args = parser.parse_args()
    output_directory = args.output_dir.absolute()
    output_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as working_directory, chdir(working_directory):
        results = run_checks(args, output_directory)
    if failed_names := [name for name, result in results.items() if "error" in result]:
        sys.exit(f"Failed checks: {'; '.join(failed_names)}. Their output is in {output_directory / 'log.txt'}")


if __name__ == "__main__":
    main()
