"""Remove each component of the interpreter in turn, refit the others, and write results/photos-parts.json."""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from build import encode_datasets
from interpreter_fitting import EncodedImageSet, fit_interpreter

from latentlang.models.auto import load_pipeline
from latentlang.models.photos.image_features import get_record_size
from latentlang.models.photos.modeling_photos import PhotosModel
from latentlang.models.photos.vocabulary import PhraseVocabulary
from latentlang.studies.search_simulation import compute_average_precision, compute_binary_f1

RESULTS_PATH = Path(__file__).parents[2] / "results/photos-parts.json"
ABLATION_TITLES = {
    "none": "Whole",
    "patches": "Without cells",
    "hyponyms": "Without narrower phrases",
    "landmarks": "Without an offset for each phrase",
}


def evaluate_text_search(model: PhotosModel, datasets: list[EncodedImageSet]) -> dict[str, float]:
    """Return the metrics of searching by each concept's name, averaged over concepts and then over datasets."""
    dataset_means = []
    for data in datasets:
        scores = []
        for concept in data.image_set.concepts:
            scorer = model.phrase_index.build_disjunction([concept.name], model.encode_query_phrases([concept.name]))
            logits = scorer.compute_logits(data.features).logsumexp(0).numpy()
            average_precision = compute_average_precision(logits, concept.labels)
            scores.append([average_precision, compute_binary_f1(logits > 0, concept.labels)])
        dataset_means.append(np.mean(scores, 0))
    average_precision, f1 = np.mean(dataset_means, 0).round(4).tolist()
    return {"Average precision": average_precision, "F1": f1}


def run_ablation(
    component: str, train_directories: list[Path], test_directories: list[Path], seed: int
) -> dict[str, float]:
    pipeline = load_pipeline("photos", "cpu")
    model = pipeline.model
    train_datasets = encode_datasets(train_directories, pipeline, seed)
    test_datasets = encode_datasets(test_directories, pipeline, seed)
    if component == "patches":
        for data in train_datasets + test_datasets:
            data.features.records[:, get_record_size(model.world.width) :] = 0
    elif component == "hyponyms":
        vocabulary = model.vocabulary
        entries = [entry._replace(hyponyms=()) for entry in vocabulary.entries]
        model.set_vocabulary(PhraseVocabulary.from_entries(entries, vocabulary.vectors, vocabulary.mean))
    elif component == "landmarks":
        model.interpreter.landmarks.zero_()
    fit_interpreter(model, train_datasets)
    return evaluate_text_search(model, test_datasets)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", type=Path, metavar="FOLDER", help="training data, as for build.py")
    parser.add_argument("--judged_on", nargs="+", type=Path, required=True, metavar="FOLDER", help="test data")
    parser.add_argument("--seed", type=int, default=0, help="for sampling the images of each dataset")
    args = parser.parse_args()
    results = {
        title: run_ablation(component, args.datasets, args.judged_on, args.seed)
        for component, title in ABLATION_TITLES.items()
    }
    RESULTS_PATH.write_text(json.dumps({"words": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
