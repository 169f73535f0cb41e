import threading
import time
from pathlib import Path

import pytest
import torch

from latentlang.training import openmp


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's scheduler statistics")
def test_extra_threads_start_under_contention_and_stop_on_exit(monkeypatch):
    monkeypatch.setattr(openmp, "BUSY_WAIT_FRACTION", -1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    initial_threads = set(threading.enumerate())
    with openmp.limit_spin_waiting():
        wait_until(lambda: len(set(threading.enumerate()) - initial_threads) > 1)
    wait_until(lambda: set(threading.enumerate()) <= initial_threads)
