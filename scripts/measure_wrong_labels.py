"""Flip 5% of the labels, and count the flips among the top 50 label issues of our report and of cleanlab.

Both rank the same out-of-fold probabilities. Requires `pip install cleanlab`, and writes results/wrong-labels.json.
"""

import argparse
import json
import tempfile
from pathlib import Path

import cleanlab
import datasets
import numpy as np

from latentlang.data.columns import concatenate_datasets, get_column_values, replace_columns
from latentlang.data.documents import DOCUMENT_FEATURES, load_documents
from latentlang.evaluation.document_task import DocumentSplit
from latentlang.evaluation.error_analysis import ErrorAnalyzer
from latentlang.evaluation.error_report import MAX_LISTED_LABEL_ISSUES
from latentlang.evaluation.evaluate import encode_split
from latentlang.metrics.classification import find_label_issues
from latentlang.training.recipes import read_recipe
from latentlang.training.run import TrainingRun

RESULTS_PATH = Path(__file__).parents[1] / "results/wrong-labels.json"
NOISE_RATE = 0.05
TRIAL_COUNT = 3


def add_label_noise(documents: datasets.Dataset, seed: int) -> tuple[datasets.Dataset, np.ndarray]:
    """Return the documents with some labels flipped to a uniformly random other class, and the mask of those rows."""
    rng = np.random.default_rng(seed)
    document_count = len(documents)
    class_names, class_ids = np.unique([row[0] for row in get_column_values(documents, "label")], return_inverse=True)
    is_flipped = rng.permutation(document_count) < NOISE_RATE * document_count
    noisy_ids = (class_ids + is_flipped * rng.integers(1, len(class_names), document_count)) % len(class_names)
    return replace_columns(documents, {"label": class_names[noisy_ids, None].tolist()}, DOCUMENT_FEATURES), is_flipped


def count_detected_flips(directory: str, seed: int) -> dict[str, int]:
    splits = load_documents(directory)
    documents, is_flipped = add_label_noise(concatenate_datasets(list(splits.values())), seed)
    with tempfile.TemporaryDirectory() as output_directory:
        recipe_values = read_recipe("documents") | {"output_dir": output_directory}
        trainer = TrainingRun(recipe_values, directory, splits={"train": documents.take(len(splits["train"]))}).trainer
        trainer.train()
    encoded_documents = encode_split(documents, trainer.model, trainer.processing_class)
    assert isinstance(encoded_documents, DocumentSplit)
    analyzer = ErrorAnalyzer(encoded_documents, {"all": len(encoded_documents)})
    probabilities = analyzer.create_cross_validator().predict_out_of_fold()

    rankings = {"ours": find_label_issues(probabilities, analyzer.targets)}
    for method in ("self_confidence", "normalized_margin"):
        rankings[method] = cleanlab.filter.find_label_issues(
            analyzer.targets.argmax(1), probabilities, return_indices_ranked_by=method, n_jobs=1
        )
    detected_counts = {name: int(is_flipped[rows[:MAX_LISTED_LABEL_ISSUES]].sum()) for name, rows in rankings.items()}
    return {"documents": len(documents), "flipped": int(is_flipped.sum()), **detected_counts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", metavar="NAME=FOLDER", help="single-label documents")
    args = parser.parse_args()
    trials = {}
    for argument in args.datasets:
        name, directory = argument.split("=", 1)
        trials[name] = [count_detected_flips(directory, seed) for seed in range(TRIAL_COUNT)]
    RESULTS_PATH.write_text(json.dumps({"cleanlab": cleanlab.__version__, "sets": trials}, indent=1) + "\n")


if __name__ == "__main__":
    main()
