"""Process isolation for the benchmark's cases, and measurement of their peak memory."""

import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from threading import Thread
from typing import Any

POLL_INTERVAL_SECONDS = 0.05

_submitted_functions: list[Callable[[], Any]] = []  # inherited by the fork, as closures cannot be pickled


def _call_last_function() -> Any:
    os.dup2(2, 1)  # libraries print progress to stdout, which is reserved for the results
    return _submitted_functions[-1]()


def run_in_fork(function: Callable[[], Any]) -> Any:
    """Call `function` in a forked process. It inherits the imports, which take longer than most workloads."""
    _submitted_functions.append(function)
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        return pool.submit(_call_last_function).result()


def get_peak_rss_gigabytes(of_children: bool) -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN if of_children else resource.RUSAGE_SELF)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return usage.ru_maxrss * bytes_per_unit / 1e9


def start_private_memory_monitor() -> Callable[[], float]:
    """Return a function that gives the peak memory since this call, in gigabytes, without file-backed pages.

    Only Linux reports those pages separately, and it records no peak, so a thread polls them.
    """
    if sys.platform != "linux":
        return lambda: get_peak_rss_gigabytes(of_children=False)
    peak_page_count = 0

    def poll_memory() -> None:
        nonlocal peak_page_count
        while True:
            _, resident_pages, shared_pages, *_ = map(int, Path("/proc/self/statm").read_text().split())
            peak_page_count = max(peak_page_count, resident_pages - shared_pages)
            time.sleep(POLL_INTERVAL_SECONDS)

    Thread(target=poll_memory, daemon=True).start()
    return lambda: peak_page_count * resource.getpagesize() / 1e9
