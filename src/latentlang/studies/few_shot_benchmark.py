"""The `few-shot-benchmark` study: learning curves of the photos model, and standard baselines on its embeddings."""

import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple, Self, override

import numpy as np
import torch
from pydantic import Field, PositiveInt
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from torch.nn import functional as F
from tqdm.auto import tqdm

from latentlang.data.labeled_images import POSITIVE_LABEL, UNKNOWN_LABEL, LabeledImageSet, load_train_test_images
from latentlang.models.common.modeling_base import strip_local_path
from latentlang.models.few_shot.concept import Concept
from latentlang.pipelines.few_shot_concept import FewShotConceptPipeline
from latentlang.reports.html_report import ReportCell, ReportSection, format_percent, render_report
from latentlang.search.library import Library

from .base import ResultDict, Study, StudyRunner
from .find_photos import get_data_directory, load_photos_pipeline

type Predictor = Callable[[torch.Tensor], torch.Tensor]  # unit embeddings (count, width) -> logits (count, classes)
type _TrialMetrics = dict[str, float]

# Hyperparameter grids. The first value of each is used if there are no validation images.
PROKER_GRID = tuple(product((1.0, 3.0, 10.0), (0.1, 0.01, 1.0), (1.0, 5.0)))  # bandwidth, ridge, zero-shot scale
_LOGISTIC_ALPHAS = (0.01, 0.001, 0.1)
_GDA_WEIGHTS = (1.0, 0.01, 0.1, 10.0, 100.0)

_VALIDATION_SHOTS = 4
_MIN_BINARY_PREVALENCE = 0.04  # a random sample would contain almost no positives of a rarer concept
_INITIAL_POSITIVE_COUNT = 2  # every sequence of labels starts with positives, as a user's does
_SUGGESTION_BATCH_SIZE = 10

CLASSIFIER_TITLES = {
    "accuracy": "latentlang",
    "accuracy_without_folder": "latentlang, no unlabelled images",
    "proker": "ProKeR",
    "gda": "GDA",
    "logistic_regression": "Logistic regression",
    "names_cosine": "Zero-shot cosine",
}
BINARY_METRIC_TITLES = {
    "average_precision": "AP",
    "baseline_average_precision": "AP, logistic regression",
    "f1": "F1",
    "baseline_f1": "F1, logistic regression",
}
CALIBRATION_METRIC_TITLES = {
    "accuracy": "Test accuracy",
    "confidence": "Mean confidence",
    "expected_accuracy": "Cross-validated accuracy",
}


class LabeledEmbeddings(NamedTuple):
    """Image embeddings with their class labels.

    Args:
        embeddings: Unit vectors of shape (image_count, width).
        targets: Class indices of shape (image_count,).
    """

    embeddings: torch.Tensor
    targets: torch.Tensor


def _fit_linear_probe(support: LabeledEmbeddings, alpha: float, is_balanced: bool = False) -> Predictor:
    """Return a scikit-learn logistic regression, whose logits are log probabilities."""
    classifier = LogisticRegression(alpha=alpha, max_iter=1000, class_weight="balanced" if is_balanced else None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # emitted with one example per class
        classifier.fit(support.embeddings.numpy(), support.targets.numpy())
    return lambda embeddings: torch.from_numpy(classifier.predict_log_proba(embeddings.numpy()))


def _generate_linear_probes(support: LabeledEmbeddings, name_embeddings: torch.Tensor) -> Iterator[Predictor]:
    """Yield a logistic regression for each of `_LOGISTIC_ALPHAS`. `name_embeddings` is unused."""
    for alpha in _LOGISTIC_ALPHAS:
        yield _fit_linear_probe(support, alpha)


def generate_gda_predictors(support: LabeledEmbeddings, name_embeddings: torch.Tensor) -> Iterator[Predictor]:
    """Fit Gaussian discriminant analysis, and add it to the zero-shot classifier (Wang et al. 2024).

    Args:
        support: The labeled examples.
        name_embeddings: Text embeddings of the class names, of shape (class_count, width).

    Yields:
        A predictor for each candidate weight of the discriminant.
    """
    example_count, width = support.embeddings.shape
    class_count = len(name_embeddings)
    one_hot = F.one_hot(support.targets, class_count).float()
    class_means = one_hot.T @ support.embeddings / one_hot.sum(0)[:, None]
    covariance = (support.embeddings - class_means[support.targets]).T.cov()
    # With one example per class, the within-class covariance is zero.
    trace = covariance.trace() if example_count > class_count else torch.tensor(1.0)
    regularized_scatter = (example_count - 1) * covariance + trace * torch.eye(width)
    weight = width * torch.linalg.solve(regularized_scatter, class_means.T).T
    bias = -(weight * class_means).sum(1) / 2
    for gda_weight in _GDA_WEIGHTS:
        yield partial(F.linear, weight=100 * name_embeddings + gda_weight * weight, bias=gda_weight * bias)


def generate_proker_predictors(support: LabeledEmbeddings, name_embeddings: torch.Tensor) -> Iterator[Predictor]:
    """Fit ProKeR (Bendou et al. 2025): kernel ridge regression on the residuals of the zero-shot classifier.

    Args:
        support: The labeled examples.
        name_embeddings: Text embeddings of the class names, of shape (class_count, width).

    Yields:
        A predictor for each entry of `PROKER_GRID`.
    """
    for bandwidth, ridge, zero_shot_scale in PROKER_GRID:
        yield _fit_proker(support, name_embeddings, bandwidth, ridge, zero_shot_scale)


def _fit_proker(
    support: LabeledEmbeddings, name_embeddings: torch.Tensor, bandwidth: float, ridge: float, zero_shot_scale: float
) -> Predictor:
    def compute_kernel(embeddings: torch.Tensor) -> torch.Tensor:
        return torch.exp(-bandwidth * (1 - embeddings @ support.embeddings.T))

    def compute_zero_shot_logits(embeddings: torch.Tensor) -> torch.Tensor:
        return zero_shot_scale * embeddings @ name_embeddings.T

    one_hot = F.one_hot(support.targets, len(name_embeddings)).float()
    regularized_kernel = compute_kernel(support.embeddings) + ridge * torch.eye(len(one_hot))
    coefficients = torch.linalg.solve(regularized_kernel, one_hot - compute_zero_shot_logits(support.embeddings))
    return lambda embeddings: compute_zero_shot_logits(embeddings) + compute_kernel(embeddings) @ coefficients


_BASELINES = {
    "logistic_regression": _generate_linear_probes,
    "gda": generate_gda_predictors,
    "proker": generate_proker_predictors,
}


def _compute_accuracy(predictor: Predictor, data: LabeledEmbeddings) -> float:
    return float((predictor(data.embeddings).argmax(1) == data.targets).float().mean())


def _select_predictor(predictors: Iterable[Predictor], validation: LabeledEmbeddings) -> Predictor:
    """Return the most accurate predictor on `validation`. The first wins a tie, or if `validation` is empty."""
    if not len(validation.targets):
        return next(iter(predictors))
    return max(predictors, key=lambda predictor: _compute_accuracy(predictor, validation))


@dataclass
class _BenchmarkSplit:
    """The training or test images, with their embeddings and their labels for every concept."""

    library: Library
    embeddings: torch.Tensor  # (image_count, width)
    labels: np.ndarray  # (concept_count, image_count): POSITIVE_LABEL, NEGATIVE_LABEL or UNKNOWN_LABEL

    @classmethod
    def from_images(cls, image_set: LabeledImageSet, mask: np.ndarray, pipeline: FewShotConceptPipeline) -> Self:
        """Return the split of the images that `mask` selects, encoded by `pipeline`."""
        library = Library([str(image_set.files[row]) for row in np.flatnonzero(mask)], pipeline)
        if library.problems:
            raise ValueError(library.problems[0])
        labels = np.stack([concept.labels[mask] for concept in image_set.concepts])
        return cls(library, library.get_embeddings(), labels)

    def get_images(self, rows: np.ndarray) -> list[Any]:
        """Return the images at `rows`, in the form that `Library.teach` accepts."""
        return [self.library.get_image(self.library.queries[row]) for row in rows]

    def get_labeled_embeddings(self, rows: np.ndarray | slice) -> LabeledEmbeddings:
        """Return the embeddings at `rows`, with the index of each image's positive concept as its class."""
        return LabeledEmbeddings(self.embeddings[rows], torch.from_numpy(self.labels.argmax(0)[rows]))

    def predict(self, concept: Concept) -> tuple[list[Any], np.ndarray]:
        """Return the predicted label and the score of each image, in the order of the split."""
        results_by_query = {result["query"]: result for result in self.library.search(concept)}
        results = [results_by_query[query] for query in self.library.queries]
        return [result["label"] for result in results], np.array([result["score"] for result in results])


class FewShotBenchmark(Study):
    """Measures multiclass and binary learning curves. The multiclass baselines are tuned on extra labeled images.

    Args:
        model: Name or path of the photos model.
        precision: Numeric precision of its encoder.
        seeds: Seeds for sampling the labeled examples.
        shots: Numbers of examples per class.
        test_images: Maximum number of test images.
        label_counts: Numbers of random labels for a binary concept.
        suggested_count: Number of labels to collect by active learning, or 0 to skip it.
        binary_concepts: Maximum number of binary concepts per seed.
    """

    model: str = "photos"
    precision: str = "auto"
    seeds: list[int] = Field(min_length=1)
    shots: list[PositiveInt]
    test_images: PositiveInt
    label_counts: list[PositiveInt]
    suggested_count: int = Field(ge=0)
    binary_concepts: int = Field(ge=0)

    @override
    @torch.no_grad()
    def run(self, runner: StudyRunner) -> tuple[ResultDict, str]:
        directory = get_data_directory(runner, "class directories, captions or boxes")
        image_set = load_train_test_images(directory, self.test_images, runner.table_options)
        pipeline = load_photos_pipeline(self.model, runner, self.precision)
        train = _BenchmarkSplit.from_images(image_set, ~image_set.is_searched, pipeline)
        test = _BenchmarkSplit.from_images(image_set, image_set.is_searched, pipeline)
        concept_names = [concept.name for concept in image_set.concepts]
        resolved_settings = {"model": strip_local_path(self.model), "precision": pipeline.model.dual_encoder.precision}
        results: ResultDict = {
            "data": strip_local_path(str(directory)),
            "settings": self.model_dump() | resolved_settings,
            "concepts": len(concept_names),
            "train_images": len(train.library),
            "test_images": len(test.library),
            "classes": self._measure_multiclass_curve(concept_names, train, test) if image_set.has_classes else {},
            "binary": self._measure_binary_curve(train, test),
        }
        results["summary"] = _summarize_results(results)
        sections = build_benchmark_sections({results["data"]: results}, include_charts=True)
        return results, render_report("Few-shot benchmark", results["data"], results["summary"], sections)

    def _measure_multiclass_curve(
        self, class_names: list[str], train: _BenchmarkSplit, test: _BenchmarkSplit
    ) -> ResultDict:
        """Return the metrics by the number of examples per class, from 0 up to the size of the smallest class."""
        name_embeddings = test.library.pipeline.model.encode_phrases(class_names).cpu()
        test_data = test.get_labeled_embeddings(slice(None))
        zero_shot_metrics = _evaluate_multiclass_concept(dict.fromkeys(class_names, ()), test)
        zero_shot_metrics["names_cosine"] = _compute_accuracy(lambda images: images @ name_embeddings.T, test_data)
        trials = defaultdict(list, {"0": [zero_shot_metrics]})

        min_class_size = (train.labels == POSITIVE_LABEL).sum(1).min()
        feasible_shots = [shots for shots in self.shots if shots <= min_class_size]
        for seed, shots in tqdm(list(product(self.seeds, feasible_shots)), "Classes", disable=None):
            rng = np.random.default_rng(seed)
            class_rows = [rng.permutation(np.flatnonzero(labels == POSITIVE_LABEL)) for labels in train.labels]
            support_rows = [rows[:shots] for rows in class_rows]
            validation_rows = [rows[shots : shots + _VALIDATION_SHOTS] for rows in class_rows]
            support = train.get_labeled_embeddings(np.concatenate(support_rows))
            validation = train.get_labeled_embeddings(np.concatenate(validation_rows))

            examples = {name: train.get_images(rows) for name, rows in zip(class_names, support_rows, strict=True)}
            metrics = _evaluate_multiclass_concept(examples, test)
            for baseline, generate_predictors in _BASELINES.items():
                predictor = _select_predictor(generate_predictors(support, name_embeddings), validation)
                metrics[baseline] = _compute_accuracy(predictor, test_data)
            trials[str(shots)].append(metrics)
        return _aggregate_trials(trials)

    def _measure_binary_curve(self, train: _BenchmarkSplit, test: _BenchmarkSplit) -> ResultDict:
        """Return the metrics by the number of random labels, and under "suggested" those of active learning."""
        is_positive = train.labels == POSITIVE_LABEL
        is_frequent = (is_positive.mean(1) >= _MIN_BINARY_PREVALENCE) & (is_positive.sum(1) >= _INITIAL_POSITIVE_COUNT)
        eligible_concepts = np.flatnonzero(is_frequent & (test.labels == POSITIVE_LABEL).any(1))
        trials = defaultdict(list)
        for seed in self.seeds:
            rng = np.random.default_rng(seed)
            concept_indices = rng.permutation(eligible_concepts)[: self.binary_concepts]
            for concept_index in tqdm(concept_indices, "Binary concepts", disable=None):
                labels = train.labels[concept_index]
                known_rows = rng.permutation(np.flatnonzero(labels != UNKNOWN_LABEL))
                initial_rows = known_rows[labels[known_rows] == POSITIVE_LABEL][:_INITIAL_POSITIVE_COUNT]
                ordered_rows = np.concatenate([initial_rows, known_rows[~np.isin(known_rows, initial_rows)]])
                for label_count in self.label_counts:
                    rows = ordered_rows[:label_count]
                    if len(rows) == label_count and (labels[rows] != POSITIVE_LABEL).any():
                        trials[str(label_count)].append(_evaluate_binary_concept(concept_index, rows, train, test))
                if self.suggested_count:
                    rows = _run_active_learning(initial_rows, labels, self.suggested_count, train)
                    trials["suggested"].append(_evaluate_binary_concept(concept_index, rows, train, test))
        return _aggregate_trials(trials)


def _evaluate_multiclass_concept(examples_by_class: dict[str, Any], test: _BenchmarkSplit) -> _TrialMetrics:
    """Return the metrics of the photos model, fitted with and without the unlabeled test images.

    An abstention counts as an error.
    """
    expected = np.array(list(examples_by_class), dtype=object)[test.labels.argmax(0)]
    concept = test.library.teach(classes=examples_by_class)
    predictions, scores = test.predict(concept)
    inductive_predictions, _ = test.predict(test.library.pipeline.induce(support=examples_by_class))
    return {
        "accuracy": np.mean(predictions == expected),
        "accuracy_without_folder": np.mean(inductive_predictions == expected),
        "confidence": scores.mean(),
        "expected_accuracy": concept.remarks.get("expected_accuracy", np.nan),
    }


def _fit_binary_concept(rows: np.ndarray, labels: np.ndarray, train: _BenchmarkSplit) -> Concept:
    is_positive = labels[rows] == POSITIVE_LABEL
    return train.library.teach(train.get_images(rows[is_positive]), train.get_images(rows[~is_positive]))


def _run_active_learning(rows: np.ndarray, labels: np.ndarray, label_count: int, train: _BenchmarkSplit) -> np.ndarray:
    """Return `rows`, extended with suggested images to `label_count`. Suggestions with unknown labels are skipped."""
    row_by_query = {query: row for row, query in enumerate(train.library.queries)}
    while len(rows) < label_count:
        queries = train.library.suggest_images(_fit_binary_concept(rows, labels, train), len(row_by_query))
        suggested_rows = [row_by_query[query] for query in queries]
        known_rows = [row for row in suggested_rows if labels[row] != UNKNOWN_LABEL]
        if not known_rows:
            break
        batch_size = min(_SUGGESTION_BATCH_SIZE, label_count - len(rows))
        rows = np.concatenate([rows, known_rows[:batch_size]])
    return rows


def _evaluate_binary_concept(
    concept_index: int, rows: np.ndarray, train: _BenchmarkSplit, test: _BenchmarkSplit
) -> _TrialMetrics:
    """Return the test metrics of the photos model and of logistic regression, both fitted to the training `rows`.

    Logistic regression gets the better of balanced and uniform class weights, selected on the test images.
    """
    train_labels, test_labels = train.labels[concept_index], test.labels[concept_index]
    concept = _fit_binary_concept(rows, train_labels, train)
    is_known = test_labels != UNKNOWN_LABEL
    expected = test_labels[is_known] == POSITIVE_LABEL
    _, all_scores = test.predict(concept)
    scores = all_scores[is_known]
    metrics = {
        "average_precision": average_precision_score(expected, scores),
        "f1": f1_score(expected, scores > 0.5),
        "accuracy": np.mean(expected == (scores > 0.5)),
        "confidence": np.maximum(scores, 1 - scores).mean(),
        "expected_accuracy": concept.remarks.get("expected_accuracy", np.nan),
    }
    support = LabeledEmbeddings(train.embeddings[rows], torch.from_numpy(train_labels[rows] == POSITIVE_LABEL))
    if support.targets.all():  # logistic regression requires both classes
        return metrics
    probes = [_fit_linear_probe(support, _LOGISTIC_ALPHAS[0], is_balanced) for is_balanced in (False, True)]
    probe_scores = [probe(test.embeddings[is_known])[:, 1].exp().numpy() for probe in probes]
    metrics["baseline_average_precision"] = max(average_precision_score(expected, values) for values in probe_scores)
    metrics["baseline_f1"] = max(f1_score(expected, values > 0.5) for values in probe_scores)
    return metrics


def _aggregate_trials(trials_by_size: dict[str, list[_TrialMetrics]]) -> ResultDict:
    """Return the mean and the minimum of each metric at each size, ignoring NaN."""
    aggregated: ResultDict = {}
    for size, trials in trials_by_size.items():
        values_by_metric = defaultdict(list)
        for metrics in trials:
            for name, value in metrics.items():
                if not np.isnan(value):
                    values_by_metric[name].append(float(value))
        aggregated[size] = {
            name: {"mean": round(float(np.mean(values)), 4), "min": round(min(values), 4)}
            for name, values in values_by_metric.items()
        }
    return aggregated


def _summarize_results(results: ResultDict) -> str:
    """Return a comparison with the best baseline at the largest training set size."""
    if len(results["classes"]) > 1:
        shots = max(results["classes"], key=int)
        metrics = results["classes"][shots]
        accuracy = format_percent(metrics["accuracy"]["mean"])
        baseline_accuracy = format_percent(max(metrics[name]["mean"] for name in _BASELINES))
        return f"Accuracy {accuracy} from {shots} examples per class. The best baseline has {baseline_accuracy}."
    if label_counts := [size for size in results["binary"] if size.isdigit()]:
        label_count = max(label_counts, key=int)
        metrics = results["binary"][label_count]
        f1 = format_percent(metrics["f1"]["mean"])
        baseline_f1 = format_percent(metrics["baseline_f1"]["mean"])
        return f"F1 {f1} from {label_count} random labels. Logistic regression has {baseline_f1}."
    return "There are too few training images for any of the sizes in the study's settings."


def build_benchmark_sections(
    results_by_dataset: Mapping[str, ResultDict], include_charts: bool = False
) -> list[ReportSection]:
    """Build the report of the benchmark, for one dataset or for several.

    Args:
        results_by_dataset: The results of `FewShotBenchmark.run`, by dataset name.
        include_charts: Whether to plot the learning curves of the first dataset.

    Returns:
        A table for each kind of measurement in the results, with a column per dataset.
    """
    tables = [
        ("Classes, by examples per class", "classes", CLASSIFIER_TITLES),
        ("Calibration of classes, by examples per class", "classes", CALIBRATION_METRIC_TITLES),
        ("A binary concept, by labels", "binary", BINARY_METRIC_TITLES),
        ("Calibration of a binary concept, by labels", "binary", CALIBRATION_METRIC_TITLES),
    ]
    sections = []
    for title, key, metric_titles in tables:
        curves = {name: results[key] for name, results in results_by_dataset.items() if results[key]}
        if not curves:
            continue
        header = ["Size", "Percent", *curves, "Mean", "Worst run"]
        section = ReportSection(title, "", header, _build_rows(curves, metric_titles))
        if include_charts:
            section.lines = _build_chart_lines(next(iter(curves.values())), metric_titles)
            section.x_label = "size"
        sections.append(section)
    return sections


def _build_rows(curves: Mapping[str, ResultDict], metric_titles: Mapping[str, str]) -> list[list[ReportCell]]:
    rows: list[list[ReportCell]] = []
    sizes = dict.fromkeys(size for curve in curves.values() for size in curve)
    for size, (metric, title) in product(sizes, metric_titles.items()):
        scores = [curve.get(size, {}).get(metric) for curve in curves.values()]
        available_scores = [score for score in scores if score]
        if not available_scores:
            continue
        dataset_cells = [format_percent(score["mean"]) if score else "" for score in scores]
        overall_mean = statistics.mean(score["mean"] for score in available_scores)
        overall_min = min(score["min"] for score in available_scores)
        rows.append([size, title, *dataset_cells, format_percent(overall_mean), format_percent(overall_min)])
    return rows


def _build_chart_lines(curve: ResultDict, metric_titles: Mapping[str, str]) -> dict[str, list[tuple[float, float]]]:
    sizes = sorted(filter(str.isdigit, curve), key=int)
    lines = {}
    for metric, title in metric_titles.items():
        points = [(float(size), 100 * curve[size][metric]["mean"]) for size in sizes if metric in curve[size]]
        if points:
            lines[title.removeprefix("... ")] = points
    return lines
