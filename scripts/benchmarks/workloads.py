"""The definition of a benchmark case, and helpers that build workloads."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

OUTPUTS_DIRECTORY = Path("outputs")  # deleted after each measurement

# A float return value replaces the measured time, in seconds. A dict with "seconds" also adds its other figures.
type Workload = Callable[[], Any]


@dataclass
class BenchmarkCase:
    name: str
    interface: str
    unit: str
    base_size: float
    prepare: Callable[[int], Workload]  # takes the size, and is not timed
    include_mapped_memory: bool = True  # whether peak memory includes file-backed pages, which the kernel can evict


def create_output_directory() -> Path:
    return Path(tempfile.mkdtemp(dir=OUTPUTS_DIRECTORY))


def use_empty_cache(workload: Workload) -> Workload:
    """Switch this process to an empty feature cache, and return `workload`."""
    os.environ["LATENTLANG_CACHE"] = str(create_output_directory())
    return workload


def create_median_time_workload(workload: Workload, repeat_count: int = 20) -> Workload:
    """Return a workload that reports the median time of `repeat_count` calls, after one warm-up call."""

    def measure_median_time() -> float:
        workload()
        durations = []
        for _ in range(repeat_count):
            start_time = time.perf_counter()
            workload()
            durations.append(time.perf_counter() - start_time)
        return statistics.median(durations)

    return measure_median_time


def prepare_command(*arguments: Any) -> Workload:
    """Return a workload that runs `latentlang` in a subprocess."""
    return partial(subprocess.run, [sys.executable, "-m", "latentlang", *map(str, arguments)], check=True)
