"""Estimate the false positive rate of `do-images-help`: run it on samples of real documents with shuffled images."""

import argparse
import json
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path

from latentlang.data.documents import load_documents
from latentlang.data.tables import TableOptions
from latentlang.metrics.classification import compute_paired_difference
from latentlang.studies.base import StudyRunner
from latentlang.studies.document_folds import load_folds_by_language, shuffle_images
from latentlang.studies.image_gain import ImageGainStudy, InputMode, ModalityComparison
from latentlang.studies.image_gain_report import classify_image_effect
from latentlang.studies.run import load_study


def evaluate_image_effect(study: ImageGainStudy, system_name: str, data_file: Path) -> str:
    """Return the study's conclusion for one system, skipping the runs that only its report needs."""
    [system] = (system for system in study.systems if system.name == system_name)
    folds_by_language = load_folds_by_language(data_file, TableOptions(), study.folds, study.least_test)
    [(language, folds)] = folds_by_language.items()
    runner = StudyRunner(data_file.parent / "runs", data_file, TableOptions())
    comparison = ModalityComparison(study, folds_by_language, runner, measure_latency=False)

    def compute_gain_over(baseline_mode: InputMode) -> dict[str, float]:
        baseline_counts = comparison.cross_validate(language, system, baseline_mode)["counts"]
        joint_counts = comparison.cross_validate(language, system, "joint")["counts"]
        return compute_paired_difference(baseline_counts, joint_counts, folds.groups)

    gain = compute_gain_over("text")
    # The control affects the conclusion only if the gain is positive.
    gain_over_shuffled = compute_gain_over("shuffled") if gain["difference"] > 0 else gain
    return classify_image_effect(gain, gain_over_shuffled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="documents with images")
    parser.add_argument("--documents", type=int, default=200, help="number of documents per sample")
    parser.add_argument("--system", default="terms", help="a system's name in hub_configs/do-images-help.yaml")
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 100), metavar=("FIRST", "END"))
    args = parser.parse_args()
    train_split = load_documents(args.data)["train"]
    study = load_study("do-images-help")
    assert isinstance(study, ImageGainStudy)
    conclusion_counts = Counter[str]()
    for seed in range(*args.seeds):
        with tempfile.TemporaryDirectory() as temp_directory, redirect_stdout(sys.stderr):
            sample = shuffle_images({"all": train_split.shuffle(seed).take(args.documents)})["all"]
            data_file = Path(temp_directory, "all.json")
            data_file.write_text(json.dumps(sample.with_format("arrow")[:].to_pylist()))
            conclusion_counts[evaluate_image_effect(study, args.system, data_file)] += 1
        print(dict(conclusion_counts), flush=True)


if __name__ == "__main__":
    main()
