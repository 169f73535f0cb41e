"""Measure the coverage of the intervals of `latentlang trust`, with dataset labels in place of a user's annotations."""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import binomtest

import latentlang
from latentlang.data.labeled_images import POSITIVE_LABEL, UNKNOWN_LABEL, load_labeled_images
from latentlang.metrics.precision_estimation import CREDIBLE_LEVEL
from latentlang.search.precision_estimation import AnnotationSample

ANNOTATION_COUNT = 40
SHOTS = 4
MAX_CONCEPT_COUNT = 24


class LabeledScores(NamedTuple):
    logits: np.ndarray
    is_positive: np.ndarray


class IntervalTrial(NamedTuple):
    covers_true_value: bool
    width: float


def generate_searches(directory: Path) -> Iterator[LabeledScores]:
    """Yield a search by name and one by examples for each concept, without the examples and the unlabeled images."""
    image_set = load_labeled_images(directory, searched_image_count=250, max_annotated_count=900)
    rng = np.random.default_rng(0)
    library = latentlang.Library(image_set.files)
    row_by_query = {query: row for row, query in enumerate(library.queries)}
    rows = [row_by_query[str(file)] for file in image_set.files]
    for concept_index in rng.permutation(len(image_set.concepts))[:MAX_CONCEPT_COUNT]:
        concept = image_set.concepts[concept_index]
        support_indices = rng.permutation(concept.example_indices)[:SHOTS]
        is_evaluated = image_set.is_searched & (concept.labels != UNKNOWN_LABEL)
        is_evaluated[support_indices] = False
        fitted_concepts = {
            "words": library.teach(description=concept.name),
            "examples": library.teach([image_set.files[index] for index in support_indices]),
        }
        for scores in library.tag(fitted_concepts).predictions.scores[rows].T:
            yield LabeledScores(scores.logit().numpy()[is_evaluated], concept.labels[is_evaluated] == POSITIVE_LABEL)


def run_trials(search: LabeledScores, seed: int) -> Iterator[tuple[str, IntervalTrial]]:
    """Annotate one sample, and yield the name and the outcome of each estimated interval."""
    is_predicted = search.logits > 0
    true_positive_count = int(search.is_positive[is_predicted].sum())
    false_negative_count = int(search.is_positive[~is_predicted].sum())
    sample = AnnotationSample.draw(range(len(is_predicted)), search.logits, ANNOTATION_COUNT, seed)
    estimate = sample.estimate({row: bool(search.is_positive[int(row)]) for row in sample.queries})

    true_values: dict[str, float] = {"missed": false_negative_count}
    # If every predicted positive is annotated, the precision is exact and its interval trivially covers it.
    if is_predicted[sample.sampled_indices].sum() < is_predicted.sum():
        true_values["precision"] = true_positive_count / is_predicted.sum()
    if estimate.recall and search.is_positive.any():
        true_values["recall"] = true_positive_count / (true_positive_count + false_negative_count)
    for name, true_value in true_values.items():
        _, low, high = getattr(estimate, name)
        yield name, IntervalTrial(low <= true_value <= high, high - low)

    # Baseline: spend half of the annotations on a uniform sample of the predicted negatives, with a Wilson interval.
    negative_labels = search.is_positive[~is_predicted]
    if len(negative_labels):
        annotations = np.random.default_rng(seed).permutation(negative_labels)[: ANNOTATION_COUNT // 2]
        rate_interval = binomtest(int(annotations.sum()), len(annotations)).proportion_ci(CREDIBLE_LEVEL, "wilson")
        low, high = np.multiply(rate_interval, len(negative_labels))
        yield "missed_at_random", IntervalTrial(low <= false_negative_count <= high, high - low)


def measure_coverage(directory: Path, repeat_count: int) -> dict[str, Any]:
    searches = list(generate_searches(directory))
    trials_by_name: dict[str, list[IntervalTrial]] = defaultdict(list)
    for search_index, search in enumerate(searches):
        for repeat_index in range(repeat_count):
            for name, trial in run_trials(search, seed=search_index * repeat_count + repeat_index):
                trials_by_name[name].append(trial)
    results: dict[str, Any] = {"searches": len(searches)}
    for name, trials in trials_by_name.items():
        results[name] = {
            "trials": len(trials),
            "coverage": mean(float(trial.covers_true_value) for trial in trials),
            "median_width": float(median(trial.width for trial in trials)),
        }
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", metavar="NAME=FOLDER", help="in a format of `study find-photos`")
    parser.add_argument("--repeats", type=int, default=10, help="number of annotation samples per search")
    parser.add_argument("--output", type=Path, default=Path("results/trust.json"), help="updated for these datasets")
    args = parser.parse_args()
    results = json.loads(args.output.read_bytes()) if args.output.exists() else {}
    for argument in args.datasets:
        name, _, directory = argument.partition("=")
        results[name] = measure_coverage(Path(directory), args.repeats)
        args.output.write_text(json.dumps(results, indent=1) + "\n")
        print(name, json.dumps(results[name]), flush=True)


if __name__ == "__main__":
    main()
