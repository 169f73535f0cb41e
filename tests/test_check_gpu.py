import json
from pathlib import Path

import pytest
import torch
from fork_server import run_forked

SCRIPT_DIRECTORY = Path(__file__).parents[1] / "scripts/benchmarks"
PROGRAM = f"import sys; sys.path.insert(0, {str(SCRIPT_DIRECTORY)!r}); import check_gpu; check_gpu.main()"


@pytest.mark.skipif(torch.accelerator.is_available(), reason="on a GPU, run scripts/check_gpu itself")
def test_every_check_passes_on_cpu_at_tiny_size(tmp_path):
    process = run_forked("-c", PROGRAM, "--tiny", "--output_dir", tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["machine"]["device"] == "cpu"
    assert results["launch, mixed_precision=no"]["backend"] == "gloo"
    timed_names = [name for name, result in results.items() if result.get("speedup", 0) > 0]
    assert timed_names == ["step l3", "step lsl", "step resnet18, 16 px", "encode small JPEGs"]
    assert " skipped" in (tmp_path / "log.txt").read_text()  # pytest collected the GPU tests
