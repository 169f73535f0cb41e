"""Measure the time and peak memory of each feature through each interface, at a base size and at ten times that."""

import argparse
import json
import os
import re
import shutil
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import torch
from cases import CASES, generate_authors_cases
from processes import get_peak_rss_gigabytes, run_in_fork, start_private_memory_monitor
from workloads import OUTPUTS_DIRECTORY, BenchmarkCase

import latentlang


def measure_case(case: BenchmarkCase, size: int) -> dict[str, Any]:
    def time_workload() -> dict[str, Any]:
        get_peak_gigabytes: Callable[[], float]
        if case.include_mapped_memory:
            get_peak_gigabytes = partial(get_peak_rss_gigabytes, of_children=case.interface == "command")
        else:
            get_peak_gigabytes = start_private_memory_monitor()
        workload = case.prepare(size)
        start_time = time.perf_counter()
        returned_value = workload()
        seconds = returned_value if isinstance(returned_value, float) else time.perf_counter() - start_time
        has_figures = isinstance(returned_value, dict) and "seconds" in returned_value
        figures = returned_value if has_figures else {"seconds": seconds}
        return {"size": size, **figures, "gigabytes": get_peak_gigabytes()}

    OUTPUTS_DIRECTORY.mkdir(exist_ok=True)
    if case.interface == "command":
        # Build the inputs first, so that the process that builds them is not counted in the children's peak memory.
        run_in_fork(lambda: bool(case.prepare(size)))
    result = run_in_fork(time_workload)
    shutil.rmtree(OUTPUTS_DIRECTORY)
    return result


def describe_processor() -> str:
    """Return the CPU's name, with the instruction sets on which the speed depends."""
    capabilities = torch.cpu.get_capabilities()
    extensions = [name for name in ("avx512_vnni", "avx512_bf16", "amx_tile") if capabilities.get(name)]
    instruction_sets = ", ".join([torch.backends.cpu.get_cpu_capability(), *extensions])
    return f"{capabilities['cpu_name']} ({instruction_sets})"


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the cases whose name matches this regex")
    parser.add_argument(
        "--output_dir", type=Path, default=Path("runs/benchmark"), help="for the cached inputs and results.json"
    )
    parser.add_argument("--authors_code", type=Path, help="a checkout of jayelm/lsl, to time beside the paper cases")
    args = parser.parse_args()
    cases = [*generate_authors_cases(args.authors_code.resolve()), *CASES] if args.authors_code else CASES
    args.output_dir.mkdir(parents=True, exist_ok=True)
    with chdir(args.output_dir):
        os.environ["LATENTLANG_CACHE"] = str(Path("cache").absolute())
        results_path = Path("results.json")
        results = json.loads(results_path.read_bytes()) if results_path.exists() else {}
        environment = {"processor": describe_processor(), "version": latentlang.__version__}
        for case in cases:
            if not re.search(args.pattern, case.name):
                continue
            sizes = sorted({round(case.base_size), round(10 * case.base_size)})
            runs = [measure_case(case, size) for size in sizes]
            results[f"{case.name} ({case.interface})"] = {"unit": case.unit, "runs": runs, **environment}
            results_path.write_text(json.dumps(results, indent=1))
            columns = [f"{run['size']:>7} {run['seconds']:8.3f} s {run['gigabytes']:4.1f} GB" for run in runs]
            print(f"{case.name:<62}{case.interface:<9}{case.unit:<10}", *columns, flush=True)


if __name__ == "__main__":
    main()
