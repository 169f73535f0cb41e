"""Timing and profiling of work that may run asynchronously on an accelerator."""

import cProfile
import pstats
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

PROFILED_STEP_COUNT = 10
PROFILE_ROW_COUNT = 30

type Profiler = Callable[[], AbstractContextManager[None]]


def read_synchronized_clock() -> float:
    """Return `time.perf_counter()`, once the accelerator has finished its queued work."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def create_profilers(path: Path | None, title: str) -> list[Profiler]:
    """Return profilers of torch's operators and of Python's functions, which append to `path`, or none without it."""
    if path is None:
        return []

    @contextmanager
    def profile_operators() -> Iterator[None]:
        with torch.profiler.profile(acc_events=True) as profiler:
            yield
            read_synchronized_clock()
        averages = profiler.key_averages()
        with path.open("a") as file:
            for sort_key in ("self_device_time_total", "self_cpu_time_total"):
                table = averages.table(sort_by=sort_key, row_limit=PROFILE_ROW_COUNT)
                print(f"## {title}: operators by {sort_key}", table, sep="\n", file=file)

    @contextmanager
    def profile_functions() -> Iterator[None]:
        with cProfile.Profile() as profiler:
            yield
        with path.open("a") as file:
            print(f"## {title}: Python functions", file=file)
            pstats.Stats(profiler, stream=file).strip_dirs().sort_stats("cumulative").print_stats(2 * PROFILE_ROW_COUNT)

    return [profile_operators, profile_functions]


class StepTimer(TrainerCallback):
    """Measures the mean time of `step_count` steps, of which the first third are a warm-up.

    It synchronizes only before and after the timed steps. Each profiler then runs for `PROFILED_STEP_COUNT` more steps.

    Attributes:
        total_step_count: The number of steps that the loop must run, calling `on_step_end` after each.
        mean_seconds: The result.
    """

    mean_seconds: float

    def __init__(self, step_count: int, profilers: list[Profiler] | None = None) -> None:
        self.total_step_count = step_count + PROFILED_STEP_COUNT * len(profilers or [])
        self._steps = self._measure_steps(step_count, profilers or [])
        next(self._steps)

    def on_step_end(self, *_args: Any, **_kwargs: Any) -> None:
        next(self._steps, None)

    def _measure_steps(self, step_count: int, profilers: list[Profiler]) -> Iterator[int]:
        """Suspend once for each step of the loop."""
        timed_step_count = 2 * step_count // 3
        yield from range(step_count - timed_step_count)
        start_time = read_synchronized_clock()
        yield from range(timed_step_count)
        self.mean_seconds = (read_synchronized_clock() - start_time) / timed_step_count
        for profiler in profilers:
            with profiler():
                yield from range(PROFILED_STEP_COUNT)
