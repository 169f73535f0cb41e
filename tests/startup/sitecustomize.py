"""Reduces garbage collection in each subprocess of a test, which saves a second at startup and one at exit.

If the process has imported triton, freezing makes nanobind list "leaked" objects on standard error.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
