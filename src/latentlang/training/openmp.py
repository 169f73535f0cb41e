"""Limiting OpenMP spin-waiting while other processes compete for the CPU.

Between operations, torch's threads spin-wait. That is fastest on an idle machine, but under contention they starve each
other. GNU OpenMP almost stops spinning while it has more threads than there are cores, so under contention this module
keeps extra threads asleep.
"""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

BUSY_WAIT_FRACTION = 0.1  # of the time spent in the run queue, above which the CPU counts as contended
_SCHEDSTAT_PATH = Path("/proc/self/schedstat")  # Linux only
_SAMPLING_SECONDS = 0.25
_RECHECK_INTERVAL_SECONDS = 5


@contextmanager
def limit_spin_waiting() -> Iterator[None]:
    """Monitor CPU contention in a background thread, and suppress spin-waiting while it lasts.

    Yields:
        Nothing. Monitoring stops on exit.
    """
    stop_event = threading.Event()
    if _SCHEDSTAT_PATH.exists() and torch.get_num_threads() > 1:
        threading.Thread(target=_monitor_contention, args=[stop_event], daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()


def _monitor_contention(stop_event: threading.Event) -> None:
    extra_team_count = len(os.sched_getaffinity(0)) // (torch.get_num_threads() - 1)
    while not stop_event.is_set():
        if not _detect_contention(stop_event):
            continue
        with ExitStack() as executors:
            for _ in range(extra_team_count):
                executors.enter_context(ThreadPoolExecutor(1)).submit(_start_thread_team)
            while not stop_event.wait(_RECHECK_INTERVAL_SECONDS) and _detect_contention(stop_event):
                pass


def _detect_contention(stop_event: threading.Event) -> bool:
    """Return whether the main thread waits for a core for over `BUSY_WAIT_FRACTION` of one sampling interval."""
    initial_wait_seconds = _read_run_queue_seconds()
    if stop_event.wait(_SAMPLING_SECONDS):
        return False
    return _read_run_queue_seconds() - initial_wait_seconds > BUSY_WAIT_FRACTION * _SAMPLING_SECONDS


def _read_run_queue_seconds() -> float:
    """Return the total time that the main thread has waited for a core."""
    _run_nanoseconds, wait_nanoseconds, _timeslice_count = _SCHEDSTAT_PATH.read_text().split()
    return int(wait_nanoseconds) / 1e9


def _start_thread_team() -> None:
    """Run a parallel operation, for which OpenMP creates a thread team that lives as long as the calling thread."""
    torch.zeros(2**20, device="cpu")
