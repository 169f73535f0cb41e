"""Print the seconds that the L3 and LSL authors' unmodified `train.py` takes for a step, or for an evaluation.

Usage: time_authors_code.py {step,evaluation} PATH/train.py [its arguments]
"""

import os
import runpy
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

from timing import StepTimer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

STEP_COUNT = 45  # their first epoch has 100 steps, and then evaluates the training split


class MeasurementFinished(BaseException):
    """Stops their script. Its argument is the measured time in seconds."""


def install_step_timer() -> None:
    timer = StepTimer(STEP_COUNT)

    def count_step(*_args: Any) -> None:
        timer.on_step_end()
        if hasattr(timer, "mean_seconds"):
            raise MeasurementFinished(timer.mean_seconds)

    register_optimizer_step_post_hook(count_step)


def install_evaluation_timer() -> None:
    """Time the first pass over a `DataLoader`. Their training loop uses none."""
    iterate_batches = DataLoader.__iter__

    def time_batches(loader: DataLoader[Any]) -> Iterator[Any]:
        start_time = time.perf_counter()
        yield from iterate_batches(loader)
        raise MeasurementFinished(time.perf_counter() - start_time)

    DataLoader.__iter__ = time_batches  # type: ignore[method-assign, assignment]


def run_script(script: Path, arguments: list[str]) -> NoReturn:
    sys.argv = [os.fspath(script), *arguments]
    sys.path.insert(0, os.fspath(script.parent))
    with redirect_stdout(sys.stderr):
        runpy.run_path(os.fspath(script), run_name="__main__")
    raise RuntimeError(f"{script} ended before the measurement did")


def main() -> None:
    phase, script, *arguments = sys.argv[1:]
    {"step": install_step_timer, "evaluation": install_evaluation_timer}[phase]()
    try:
        run_script(Path(script), arguments)
    except MeasurementFinished as result:
        print(*result.args)


if __name__ == "__main__":
    main()
