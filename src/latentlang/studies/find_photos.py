"""The `find-photos` study: the quality of `find` and `describe` on labeled images, against similarity search."""

import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, override

import numpy as np
import torch
from pydantic import Field
from torch.nn import functional as F
from tqdm.auto import tqdm

from latentlang.cache.extraction import extract_table_features
from latentlang.data.labeled_images import LabeledConcept, LabeledImageSet, load_labeled_images
from latentlang.data.splits import parse_source_paths
from latentlang.image_io.color import WHITE
from latentlang.image_io.sources import ImageTable
from latentlang.metrics.intervals import compute_mean_interval
from latentlang.models.auto import choose_device, load_pipeline
from latentlang.models.common.modeling_base import strip_local_path
from latentlang.models.photos.configuration_photos import PhotosConfig
from latentlang.models.photos.image_features import unpack_global_embeddings
from latentlang.models.photos.modeling_photos import PhotosModel
from latentlang.models.photos.processing_photos import PhotosProcessor
from latentlang.pipelines.few_shot_concept import FewShotConceptPipeline
from latentlang.reports.html_report import ReportCell, ReportSection, create_thumbnail, format_percent, render_report

from .base import ResultDict, Study, StudyRunner
from .search_simulation import THRESHOLD_SEPARATOR, SearchMetrics, SearchSimulation

_MAX_DESCRIBED_CONCEPTS = 40
_BOX_SEARCH_INTERVAL = 2  # in trials
_EXPENSIVE_SCENARIO_INTERVAL = 6  # in trials, for the scenarios that run several searches
_FIVE_WAY_METRIC_TITLES = {
    "accuracy": "accuracy (no class is an error)",
    "confidence": "mean confidence",
    "expected": "cross-validated accuracy",
    "cosine": "accuracy, nearest mean",
    "second_cosine": "accuracy, second-encoder nearest mean",
    "strangers": "false positive rate on other classes",
}
SEARCH_METRIC_TITLES_BY_TABLE = {
    "Search by description": {
        "ap_word_alone": "AP",
        "ap_word_cosine": "AP, cosine",
        "f1_words": "F1",
        "f1_words_cosine": "F1, cosine with oracle threshold",
        "recall_words": "Recall, concepts with 20 or more positives",
        "ap_without": 'AP of "A without B"',
        "ap_without_cosine": 'AP of "A without B", cosine',
    },
    "Ranking from examples": {
        "ap": "4-shot AP",
        "ap_cosine": "4-shot AP, cosine",
        "ap_second_cosine": "4-shot AP, second-encoder cosine",
        "ap_word": "4-shot AP with a description",
        "ap_boxes": "4-shot AP with boxes",
        "box_on_it": "Localization accuracy (box centre on the object)",
        "ap_one": "1-shot AP",
        "ap_one_cosine": "1-shot AP, cosine",
        "ap_one_second_cosine": "1-shot AP, second-encoder cosine",
    },
    "Binary decisions from four examples": {
        "f1": "F1",
        "f1_cosine": "F1, cosine with oracle threshold",
        "f1_word": "F1 with a description",
        **{f"f1_share_{percent}": f"F1 at {percent}% prevalence" for percent in (5, 50, 90)},
        **{f"f1_size_{size}": f"F1 at 10% prevalence, up to {size} images" for size in (20, 100)},
        "false_hits": "False positive rate, concept absent",
    },
    "Effect of one negative label": {
        "kept_words": "Description: true positives kept",
        "removed_words": "Description: other false positives removed",
        "kept_examples": "Examples: true positives kept",
        "removed_examples": "Examples: other false positives removed",
    },
    "Generated descriptions": {
        "named": "Description names the concept",
        "theme_40": "Set difference named, 40% prevalence",
        "theme_40_cosine": "Mean-difference baseline, 40% prevalence",
        "theme_20": "Set difference named, 20% prevalence",
        "theme_20_cosine": "Mean-difference baseline, 20% prevalence",
        "no_theme": "No difference, correctly reported",
    },
    "5-way classification": {
        f"sorting_{shots}_{metric}": f"{shots}-shot {title}"
        for shots in (5, 1)
        for metric, title in _FIVE_WAY_METRIC_TITLES.items()
    },
}
LOWER_IS_BETTER_METRICS = {"false_hits", "sorting_1_strangers", "sorting_5_strangers"}


class FindPhotosStudy(Study):
    """Runs simulated searches for each concept, and compares the photos model with cosine similarity on two encoders.

    Args:
        model: Name or path of the photos model.
        precision: Numeric precision of its encoder.
        second_encoder: `PhotosConfig` fields that define the encoder of the second cosine baseline.
        seeds: A single seed, for sampling the images and the examples.
        shots: Number of support images in a search by examples.
        classes: Maximum number of classes, for class directories.
        images: Approximate number of searched images, for class directories.
        captioned_images: Maximum number of images, for data with captions or boxes.
        searches: Total number of searches by examples, divided among the concepts.
        sortings: Number of multiclass episodes, for class directories.
    """

    model: str = "photos"
    precision: str = "auto"
    second_encoder: dict[str, Any]
    seeds: list[int] = Field([0], min_length=1, max_length=1)
    shots: int = Field(4, ge=1)
    classes: int = Field(40, ge=2)
    images: int = Field(100, ge=1)
    captioned_images: int = Field(700, ge=1)
    searches: int = Field(200, ge=1)
    sortings: int = Field(12, ge=0)

    @override
    @torch.no_grad()
    def run(self, runner: StudyRunner) -> tuple[ResultDict, str]:
        directory = get_data_directory(runner, "class directories, captions or boxes")
        [seed] = self.seeds
        image_set = load_labeled_images(
            directory, self.classes, self.images, self.captioned_images, self.shots, seed, runner.table_options
        )
        pipeline = load_photos_pipeline(self.model, runner, self.precision)
        second_config = PhotosConfig.from_dict(self.second_encoder | {"prototype_only": True})
        baseline_embeddings = _compute_baseline_embeddings(image_set, pipeline, second_config, runner.device)
        simulation = SearchSimulation(pipeline, image_set, baseline_embeddings, self.shots, np.random.default_rng(seed))

        metrics = self._measure_dataset(simulation)
        gain = metrics["gain"]
        summary = (
            f"Average precision {format_percent(metrics['ap']['value'])}: {100 * gain['value']:+.1f} points against "
            f"the better cosine (95% interval {100 * gain['low']:+.1f} to {100 * gain['high']:+.1f})."
        )
        resolved_settings = {
            "model": strip_local_path(self.model),
            "second_encoder": self.second_encoder | {"backbone": strip_local_path(second_config.backbone)},
            "precision": pipeline.model.dual_encoder.precision,
        }
        results = {
            "summary": summary,
            "data": strip_local_path(str(directory)),
            "settings": self.model_dump() | resolved_settings,
            "images": int(image_set.is_searched.sum()),
            "concepts": len(image_set.concepts),
            "measures": metrics,
        }
        return results, _render_search_report(results, _build_description_section(simulation))

    def _measure_dataset(self, simulation: SearchSimulation) -> dict[str, ResultDict]:
        """Return the statistics of each metric, over the concepts or over the multiclass episodes."""
        metrics_by_unit = {}
        for concept in tqdm(simulation.image_set.concepts, "Searching", disable=None):
            metrics_by_unit[concept.name] = self._measure_concept(simulation, concept)
        if simulation.image_set.has_classes:
            for episode_number in range(1, self.sortings + 1):
                one_shot_metrics = simulation.measure_multiclass_episode(shots=1)
                five_shot_metrics = simulation.measure_multiclass_episode(shots=5)
                metrics_by_unit[f"draw {episode_number}"] = one_shot_metrics | five_shot_metrics

        values_by_metric = _select_best_thresholds(_group_by_metric(metrics_by_unit))
        baseline_values = [values_by_metric[f"ap_{name}"] for name in simulation.baseline_embeddings]
        best_baseline = max(baseline_values, key=_sum_values)
        values_by_metric["gain"] = {name: value - best_baseline[name] for name, value in values_by_metric["ap"].items()}
        return {name: _summarize_metric(name, values) for name, values in values_by_metric.items()}

    def _measure_concept(self, simulation: SearchSimulation, concept: LabeledConcept) -> SearchMetrics:
        """Return the mean of each metric over the concept's trials."""
        trials = [simulation.measure_text_search(concept), simulation.measure_exclusion_search(concept)]
        for trial_index in range(math.ceil(self.searches / len(simulation.image_set.concepts))):
            trials.append(simulation.measure_example_search(concept))
            if trial_index % _BOX_SEARCH_INTERVAL == 0:
                trials.append(simulation.measure_box_search(concept))
            if trial_index % _EXPENSIVE_SCENARIO_INTERVAL == 0:
                trials.append(simulation.measure_request_variants(concept))
                trials.append(simulation.measure_library_variants(concept))
                if not simulation.image_set.has_classes:
                    trials.append(simulation.measure_theme_detection(concept))
        values_by_metric = _group_by_metric(dict(enumerate(trials)))
        return {name: float(np.mean(list(values.values()))) for name, values in values_by_metric.items()}


def get_data_directory(runner: StudyRunner, expected_contents: str) -> Path:
    """Get the single local path that a study of photographs takes as `--data`.

    Args:
        runner: Provides the data source.
        expected_contents: What the directory must contain, for the error message.

    Returns:
        An existing path.

    Raises:
        ValueError: If there is no data source, or it has several paths.
        FileNotFoundError: If the path does not exist.
    """
    if runner.data is None or len(parse_source_paths(runner.data)) > 1:
        raise ValueError(f"This study requires --data: one directory with {expected_contents}")
    directory = parse_source_paths(runner.data)[0]
    if not directory.exists():
        raise FileNotFoundError(f"{directory}: no such file or directory")
    return directory


def load_photos_pipeline(model_name: str, runner: StudyRunner, precision: str = "auto") -> FewShotConceptPipeline:
    """Load the pretrained photos model that a study evaluates.

    Args:
        model_name: Name or path of the model.
        runner: Provides the device.
        precision: Numeric precision of the encoder.

    Returns:
        The model's pipeline.

    Raises:
        ValueError: If the model is not a `PhotosModel` with a text encoder.
    """
    pipeline = load_pipeline(model_name, runner.device, precision=precision)
    if not (isinstance(pipeline.model, PhotosModel) and pipeline.model.config.speaks):
        raise ValueError(f"model={model_name}: this study requires a photos model with an image-text encoder")
    return pipeline


def _compute_baseline_embeddings(
    image_set: LabeledImageSet, pipeline: FewShotConceptPipeline, second_config: PhotosConfig, device: str | None
) -> dict[str, torch.Tensor]:
    """Return unit embeddings of shape (image_count, width), from the pipeline's encoder and from the second encoder."""
    features = _extract_features(image_set, pipeline.model, pipeline.processor)
    second_processor = PhotosProcessor.create_for_model(second_config, [], WHITE)
    second_model = PhotosModel(second_config).eval().to(choose_device(device))
    second_features = _extract_features(image_set, second_model, second_processor)
    return {
        "cosine": unpack_global_embeddings(features, pipeline.model.world.width),
        "second_cosine": F.normalize(second_features.float()),
    }


def _extract_features(image_set: LabeledImageSet, model: PhotosModel, processor: PhotosProcessor) -> torch.Tensor:
    table = ImageTable()
    table_indices = table.add_images(image_set.files)
    [features] = extract_table_features(table, processor.framing, [model.get_frozen_encoder()])
    return features[table_indices]


def _group_by_metric[Key](metrics_by_key: Mapping[Key, SearchMetrics]) -> dict[str, dict[Key, float]]:
    """Return the transposed mapping, from metric name to key to value, without NaN values."""
    values_by_metric: dict[str, dict[Key, float]] = defaultdict(dict)
    for key, metrics in metrics_by_key.items():
        for name, value in metrics.items():
            if not np.isnan(value):
                values_by_metric[name][key] = float(value)
    return dict(values_by_metric)


def _select_best_thresholds(values_by_metric: Mapping[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    """Return the metrics, keeping only the threshold with the highest total for those measured at several."""
    best_values: dict[str, dict[str, float]] = {}
    for name_with_threshold, values in values_by_metric.items():
        name = name_with_threshold.partition(THRESHOLD_SEPARATOR)[0]
        if name not in best_values or _sum_values(values) >= _sum_values(best_values[name]):
            best_values[name] = values
    return best_values


def _sum_values(values: Mapping[str, float]) -> float:
    return sum(values.values())


def _summarize_metric(name: str, values_by_concept: Mapping[str, float]) -> ResultDict:
    """Return the mean of a metric, its 95% interval, and its worst value with that value's concept."""
    values = np.array(list(values_by_concept.values()))
    low, high = compute_mean_interval(values) if len(values) > 1 else (0.0, 1.0)
    select_worst = max if name in LOWER_IS_BETTER_METRICS else min
    worst_concept = select_worst(values_by_concept, key=values_by_concept.__getitem__)
    statistics = {"value": float(values.mean()), "low": low, "high": high, "worst": values_by_concept[worst_concept]}
    return {key: round(value, 4) for key, value in statistics.items()} | {"worst_concept": worst_concept}


def _build_description_section(simulation: SearchSimulation) -> ReportSection:
    """Return a table of random examples of each concept, with the description that the model generates for them."""
    rows: list[list[ReportCell]] = []
    for concept in simulation.image_set.concepts[:_MAX_DESCRIBED_CONCEPTS]:
        support_indices, _ = simulation.sample_support(concept, simulation.shots)
        files = simulation.get_files(support_indices)
        result = simulation.library.describe(files)[0]
        thumbnails = [create_thumbnail(file) for file in files]
        note = result.get("note") or result.get("reason", "")
        rows.append([thumbnails, concept.name, result["description"] or "", note])
    return ReportSection("Descriptions", "", ["Examples", "Concept", "Description", "Note"], rows)


def _render_search_report(results: ResultDict, description_section: ReportSection) -> str:
    metrics = results["measures"]
    sections = []
    for table_title, metric_titles in SEARCH_METRIC_TITLES_BY_TABLE.items():
        rows = [_format_metric_row(title, metrics[name]) for name, title in metric_titles.items() if name in metrics]
        if rows:
            sections.append(ReportSection(table_title, "", ["", "Percent", "95% interval", "Worst"], rows))
    summary = (
        f"{results['summary']} There are {results['concepts']} concepts in {results['images']} images. "
        "The intervals are over concepts, and for sorting over draws of classes. "
        f"The second encoder is {results['settings']['second_encoder']['backbone']}."
    )
    return render_report("Finding photographs", results["data"], summary, [*sections, description_section])


def _format_metric_row(title: str, statistics: ResultDict) -> list[ReportCell]:
    return [
        title,
        format_percent(statistics["value"]),
        f"{format_percent(statistics['low'])} to {format_percent(statistics['high'])}",
        f"{format_percent(statistics['worst'])}, {statistics['worst_concept']}",
    ]
