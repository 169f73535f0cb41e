"""Compare the `documents` recipe with TF-IDF baselines and with shuffled images. Updates results/documents.json."""

import argparse
import json
from pathlib import Path
from statistics import mean
from typing import Any

import datasets
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from latentlang.data.columns import get_column_values
from latentlang.data.documents import has_images, load_documents, remove_train_overlap
from latentlang.data.tables import TableOptions
from latentlang.studies.base import DatasetSplits, ResultDict, StudyRunner, subsample_train_split
from latentlang.studies.document_folds import shuffle_images
from latentlang.training.recipes import read_recipe

RESULTS_PATH = Path(__file__).parents[1] / "results/documents.json"
TFIDF_OPTIONS: dict[str, dict[str, Any]] = {"words": {}, "characters": {"analyzer": "char_wb", "ngram_range": (2, 5)}}
SAMPLE_COUNT_BY_TRAIN_SIZE = {100: 2, 300: 1, 1000: 1}


def get_texts_and_labels(split: datasets.Dataset) -> tuple[list[str], list[str]]:
    texts = [f"{title} {text}" for title, text in zip(split["title"], split["text"], strict=True)]
    return texts, [labels[0] for labels in get_column_values(split, "label")]


def evaluate_tfidf_baseline(splits: DatasetSplits, vectorizer_options: dict[str, Any]) -> float:
    model = make_pipeline(TfidfVectorizer(sublinear_tf=True, **vectorizer_options), LinearSVC(class_weight="balanced"))
    model.fit(*get_texts_and_labels(splits["train"]))
    return model.score(*get_texts_and_labels(splits["test"]))


def measure_dataset(directory: Path, runs_directory: Path, splits: DatasetSplits, run_controls: bool) -> ResultDict:
    runner = StudyRunner(runs_directory, directory, TableOptions())

    def evaluate_recipe(splits: DatasetSplits, **overrides: Any) -> float:
        run = runner.train_recipe(directory.name, read_recipe("documents") | overrides, splits)
        return run["metrics"]["test"]["micro_f1"]

    def evaluate_text_only(splits: DatasetSplits) -> float:
        return evaluate_recipe(splits, inputs=["title", "text"])

    result: ResultDict = {name: evaluate_tfidf_baseline(splits, options) for name, options in TFIDF_OPTIONS.items()}
    result |= {"text": evaluate_text_only(splits), "documents": evaluate_recipe(splits), "controls": {}}
    if not (run_controls and has_images(splits["train"])):
        return result
    for train_size, sample_count in SAMPLE_COUNT_BY_TRAIN_SIZE.items():
        samples = [
            subsample_train_split(splits | {"train": splits["train"].shuffle(seed)}, train_size)
            for seed in range(sample_count)
        ]
        result["controls"][train_size] = {
            "text": mean(evaluate_text_only(sample) for sample in samples),
            "real": mean(evaluate_recipe(sample) for sample in samples),
            "shuffled": mean(evaluate_recipe(shuffle_images(sample)) for sample in samples),
        }
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", metavar="NAME=FOLDER", help="single-label documents")
    parser.add_argument("--controls", nargs="*", default=[], metavar="NAME", help="datasets for the shuffled control")
    parser.add_argument("--split", default="test", help="results for any other split are printed but not saved")
    parser.add_argument("--runs", type=Path, default=Path("runs/documents-measured"))
    args = parser.parse_args()
    for argument in args.datasets:
        name, directory = argument.split("=", 1)
        all_splits = load_documents(directory)
        splits = remove_train_overlap({"train": all_splits["train"], "test": all_splits[args.split]})
        result: ResultDict = {split_name: len(split) for split_name, split in splits.items()}
        result["left_out"] = len(all_splits[args.split]) - len(splits["test"])
        result |= measure_dataset(Path(directory), args.runs, splits, run_controls=name in args.controls)
        print(name, result, flush=True)
        if args.split == "test":
            results = json.loads(RESULTS_PATH.read_bytes())
            RESULTS_PATH.write_text(json.dumps(results | {name: result}, indent=1) + "\n")


if __name__ == "__main__":
    main()
