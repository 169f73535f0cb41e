"""Runs the README's examples as subprocesses in an empty directory. `scripts/check_wheel` runs this on a wheel.

Finding photographs needs the real encoder, so models/test_real_encoder.py runs that section.
"""

import sys
from pathlib import Path

from doc_examples import README, README_PHOTO_SECTION, assert_documented_output, extract_commands, extract_examples


def test_readme_examples_load_train_and_push(hub, tmp_path):
    hub.env["LATENTLANG_CACHE"] = str(tmp_path / "cache")
    for language, code in extract_examples(README.replace(README_PHOTO_SECTION, "")):
        if language == "python":
            assert_documented_output(code, hub.run_python("-c", code).stdout)
            continue
        for (program, *arguments), comments in extract_commands(code):
            assert_documented_output(comments, hub.run(Path(sys.executable).with_name(program), *arguments).stdout)
    model, dataset = hub.repos["your-name/l3"], hub.repos["your-name/shapeworld"]
    assert model["private"] and dataset["private"] and "It is L3" in hub.get_card("your-name/l3")
    assert model["files"]["model.safetensors"] == (tmp_path / "runs/l3/model.safetensors").read_bytes()
    assert dataset["files"]["test.parquet"] == (tmp_path / "shapeworld/test.parquet").read_bytes()
