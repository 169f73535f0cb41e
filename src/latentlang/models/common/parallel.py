"""Data-parallel inference on CPU cores.

torch's threads synchronize after every operator, so all of them stall when another thread, such as an image decoder,
takes one core. Threads that each run the whole network on their own batch never wait for each other.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from math import ceil
from threading import Thread

import torch


def map_cpu_batches[Output](
    function: Callable[[torch.Tensor], Output], inputs: torch.Tensor, max_batch_size: int
) -> list[Output]:
    """Apply a function to batches of rows, with one batch on each of torch's threads if there are enough rows.

    Args:
        function: A thread-safe function. It must set its own gradient and autocast modes, which are thread-local.
        inputs: A CPU tensor of shape (N, ...).
        max_batch_size: The maximum number of rows in a batch.

    Returns:
        The output for each batch, in order.
    """
    thread_count = torch.get_num_threads()
    if thread_count == 1 or len(inputs) < 2 * thread_count:
        return list(map(function, inputs.split(max_batch_size)))
    batches_per_thread = ceil(len(inputs) / (thread_count * max_batch_size))
    batches = inputs.tensor_split(min(len(inputs), thread_count * batches_per_thread))
    with ThreadPoolExecutor(thread_count, initializer=_disable_operator_threads, initargs=(thread_count,)) as pool:
        return list(pool.map(function, batches))


def _disable_operator_threads(default_thread_count: int) -> None:
    """Make the operators of the calling thread, and of no other, single-threaded."""
    torch.get_num_threads()  # a thread's first call applies the default, which would undo the next line
    torch.set_num_threads(1)
    # That also changed the default of all future threads. A temporary thread can restore it without affecting this one.
    restoring_thread = Thread(target=torch.set_num_threads, args=(default_thread_count,))
    restoring_thread.start()
    restoring_thread.join()
