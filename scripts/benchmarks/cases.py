"""The list of all benchmark cases, and the cases for data, training, evaluation and studies.

Each `_prepare_` function builds its inputs for a size, and returns the workload to time.
"""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import inputs
import torch
import yaml
from photo_cases import generate_photo_cases
from runtime_cases import generate_runtime_cases
from tagging_cases import generate_tagging_cases
from timing import StepTimer
from training_steps import measure_baseline_step, prepare_trainer_step
from web_app_cases import generate_web_app_cases
from workloads import (
    BenchmarkCase,
    Workload,
    create_median_time_workload,
    create_output_directory,
    prepare_command,
    use_empty_cache,
)

import latentlang
from latentlang.data.deduplication import compute_signatures
from latentlang.data.documents import load_documents
from latentlang.data.episodes import load_episodes
from latentlang.data.shinra import build_shinra
from latentlang.data.tables import TableOptions
from latentlang.evaluation.evaluate import evaluate_model
from latentlang.evaluation.table_prediction import TableSource, predict_rows
from latentlang.hub.datasets import save_shapeworld
from latentlang.models.auto import load_pipeline
from latentlang.models.documents.image_encoders import ImageEmbeddingEncoder
from latentlang.models.linear_document.text_encoders import TransformerTextEncoder
from latentlang.studies.run import run_study
from latentlang.training import openmp
from latentlang.training.recipes import read_recipe
from latentlang.training.run import TrainingRun

FEW_SHOT_RECIPES = (
    "relational",
    "l3-vgg16",
    "lsl-vgg16",
    "meta-vgg16",
    "retrieval-vgg16",
    "l3-resnet18",
    "l3-conv4",
    "relational-photos",
)
AUTHORS_FLAGS_BY_METHOD = {
    "l3": ("--infer_hyp", "--hypo_lambda", "1"),
    "lsl": ("--predict_concept_hyp", "--hypo_lambda", "20"),
}
BASE_SIZE_BY_TEXT_FEATURE = {"bow": 2000, "ngrams": 2000, "sent2vec": 200, "bert": 40, "encoder": 40}
BASE_SIZE_BY_IMAGE_FEATURE = {"colors": 40, "sift": 40, "backbone": 10, "detector": 10}

type DataBuilder = Callable[[int], Path]  # takes the size


def _build_parquet_episodes(size: int) -> Path:
    return inputs.build_episodes("parquet", size)


def _build_image_documents(size: int) -> Path:
    return inputs.build_documents("jsonl", size, True)


def _build_text_documents(size: int, file_format: str = "jsonl") -> Path:
    return inputs.build_documents(file_format, size, False)


def _prepare_training_step(
    recipe: str, build_data: DataBuilder, data_size: int, step_count: int, batch_size: int, **overrides: Any
) -> Workload:
    return prepare_trainer_step(recipe, build_data(data_size), batch_size, StepTimer(step_count), **overrides)


def _prepare_baseline_step(method: str, batch_size: int) -> Workload:
    return partial(measure_baseline_step, method, batch_size, StepTimer(24))


def _prepare_authors_code(checkout: Path, method: str, phase: str, size: int) -> Workload:
    """Time a step on a batch of `size` episodes, or the evaluation of `size` episodes after 100 steps."""
    batch_size, episode_count = (size, 2000) if phase == "step" else (100, size)
    data = inputs.build_episodes("features", episode_count)
    command: list[Any] = [sys.executable, Path(__file__).with_name("time_authors_code.py"), phase]
    command += [checkout / "shapeworld/lsl/train.py", create_output_directory(), "--data_dir", data]
    command += ["--batch_size", batch_size, *AUTHORS_FLAGS_BY_METHOD[method]]
    return lambda: float(subprocess.check_output(list(map(str, command))))


def _prepare_evaluation(recipe: str, build_data: DataBuilder, train_size: int, step_count: int, size: int) -> Workload:
    """Time evaluation from loaded data to predictions, with no cached features."""
    model = inputs.build_model(recipe, build_data(train_size), step_count)
    source = str(build_data(size))
    return use_empty_cache(lambda: size / evaluate_model(model, source, ["train"])["train"]["samples_per_second"])


def _prepare_evaluate_command(size: int) -> Workload:
    data = _build_parquet_episodes(size)
    return prepare_command("evaluate", latentlang.SHAPEWORLD_MODEL, "--split", "train", "--data", data)


def _prepare_episode_prediction(interface: str, query_count: int) -> Workload:
    images = sorted(inputs.build_episodes("jsonl", 100).glob("*.png"))
    episode = {"support": images[:4], "query": images[4 : 4 + query_count]}
    if interface == "command":
        return prepare_command("predict", "shapeworld", "--support", *episode["support"], "--query", *episode["query"])
    pipeline = load_pipeline(latentlang.SHAPEWORLD_MODEL)
    if interface == "pipeline":
        return create_median_time_workload(partial(pipeline, episode))
    return create_median_time_workload(partial(pipeline.model, **pipeline.processor(**episode)))


def _prepare_episode_file_prediction(size: int) -> Workload:
    pipeline = load_pipeline(latentlang.SHAPEWORLD_MODEL)
    path = inputs.build_episodes("jsonl", size) / "train.jsonl"
    return lambda: list(predict_rows(pipeline, TableSource(path, TableOptions())))


def _prepare_document_prediction(interface: str, size: int) -> Workload:
    model = inputs.build_model("documents", _build_image_documents(40), 0)
    path = _build_image_documents(10 * size) / "test.jsonl"
    if interface == "command":
        return prepare_command("predict", model, "--data", path)
    pipeline = load_pipeline(model)
    rows = load_documents(path, split=False)["test"].with_format("arrow")[:].to_pylist()
    if interface == "pipeline":
        predict = partial(pipeline, rows)
    else:
        predict = partial(pipeline.model, **pipeline.processor(rows))
    return use_empty_cache(torch.no_grad()(predict))


def _prepare_document_output(output_type: str, size: int) -> Workload:
    """Time one kind of output with a bag-of-words model, so that no encoder dominates the time."""
    model = inputs.build_model("bow", _build_text_documents(2000), 0)
    path = _build_text_documents(10 * size) / "test.jsonl"
    if output_type == "html":
        return partial(evaluate_model, model, path, html=create_output_directory() / "report.html")
    pipeline = load_pipeline(model)
    options: dict[str, Any]
    if output_type == "explain":
        options = {"explain": True}
    else:
        options = {"output": create_output_directory() / f"out.{output_type}"}
    return lambda: list(predict_rows(pipeline, TableSource(path, TableOptions()), **options))


def _prepare_fit_without_encoding(size: int) -> Workload:
    """Time the default document recipe as if its features were cached: both encoders return random features."""
    TransformerTextEncoder.forward = lambda self, ids: torch.randn(len(ids), self.width)  # type: ignore[method-assign, assignment]
    ImageEmbeddingEncoder.forward = lambda self, pixels: torch.randn(len(pixels), self.width).half()  # type: ignore[method-assign, assignment]
    data = inputs.build_documents_with_shared_images(size)

    def measure_train_runtime() -> float:
        run = TrainingRun(read_recipe("documents") | {"output_dir": str(create_output_directory())}, data)
        return run.trainer.train().metrics["train_runtime"]

    return use_empty_cache(measure_train_runtime)


def _prepare_deduplication(size: int) -> Workload:
    documents = load_documents(_build_text_documents(size) / "train.jsonl", split=False)["train"]
    return lambda: compute_signatures(documents).groups


def _prepare_contended_step(
    busy_process_count: int, step_count: int, batch_size: int, detect_contention: bool = True
) -> Workload:
    """Time a step of the default recipe, while other processes use the CPU."""
    if not detect_contention:
        openmp.BUSY_WAIT_FRACTION = float("inf")  # affects only this case, which runs in its own process
    measure_step = _prepare_training_step("relational", _build_parquet_episodes, 1000, step_count, batch_size)

    def measure_contended_step() -> float:
        with ExitStack() as stack:
            for _ in range(busy_process_count):
                process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
                stack.callback(process.kill)
            return measure_step()

    return measure_contended_step


def _prepare_fit(recipe: str, build_data: DataBuilder, size: int, **overrides: Any) -> Workload:
    output_directory = str(create_output_directory())
    return use_empty_cache(
        partial(latentlang.train, recipe, build_data(size), output_dir=output_directory, **overrides)
    )


def _prepare_train_command(build_data: DataBuilder, arguments: list[str], size: int) -> Workload:
    return prepare_command("train", *arguments, "--data", build_data(size), "--output_dir", create_output_directory())


def _prepare_study(name: str, build_data: DataBuilder, size: int, **overrides: Any) -> Workload:
    study_path = create_output_directory() / "study.yaml"
    study_path.write_text(yaml.safe_dump({"base": name, **overrides}))
    return use_empty_cache(partial(run_study, study_path, str(build_data(size)), create_output_directory()))


def _prepare_loading(load: Callable[[Path], Any], build_data: DataBuilder, size: int) -> Workload:
    return partial(load, build_data(size))


def _prepare_shapeworld_generation(interface: str, size: int) -> Workload:
    sizes = dict.fromkeys(("validation", "validation_same", "test", "test_same"), 0) | {"train": size}
    output_directory = create_output_directory()
    if interface == "Python":
        return use_empty_cache(partial(save_shapeworld, output_directory, sizes=sizes))
    flags = ["--output_dir", output_directory, "--sizes", *(f"{name}={count}" for name, count in sizes.items())]
    return use_empty_cache(prepare_command("data", "shapeworld", *flags))


def _prepare_shinra_conversion(size: int) -> Workload:
    directory = inputs.build_shinra_dump(size)
    labels_path, pages_path = directory / "labels.json", directory / "pages.json.gz"
    return partial(build_shinra, labels_path, pages_path, create_output_directory(), None, None, 0)


def _generate_data_cases() -> Iterator[BenchmarkCase]:
    yield BenchmarkCase("help", "command", "", 0, lambda _size: prepare_command("--help"))
    for interface in ("Python", "command"):
        prepare = partial(_prepare_shapeworld_generation, interface)
        yield BenchmarkCase("generate ShapeWorld", interface, "episodes", 1000, prepare)
    format_titles = {"parquet": "Parquet", "jsonl": "JSON Lines", "csv": "CSV"}
    for file_format, title in (format_titles | {"arrays": "authors' float64 arrays"}).items():
        prepare = partial(_prepare_loading, load_episodes, partial(inputs.build_episodes, file_format))
        yield BenchmarkCase(f"read episodes, {title}", "Python", "episodes", 100, prepare)
    prepare = partial(_prepare_loading, load_episodes, inputs.build_class_directories)
    yield BenchmarkCase("read class folders", "Python", "images", 200, prepare)
    for file_format, title in format_titles.items():
        prepare = partial(_prepare_loading, load_documents, partial(_build_text_documents, file_format=file_format))
        yield BenchmarkCase(f"read documents, {title}", "Python", "documents", 2000, prepare)
    yield BenchmarkCase("read SHINRA", "Python", "pages", 2000, _prepare_shinra_conversion)


def _generate_paper_cases() -> Iterator[BenchmarkCase]:
    """Yield the cases that use the model sizes of the authors' code."""
    build_features = partial(inputs.build_episodes, "features")
    prepare: Callable[[int], Workload]
    for method in ("l3", "lsl"):
        prepare = partial(_prepare_baseline_step, method)
        yield BenchmarkCase(f"paper: {method} step, plain PyTorch", "model", "episodes", 10, prepare)
        for suffix, step_count, overrides in (("", 210, {}), (", no bf16", 45, {"bf16": False})):
            prepare = partial(_prepare_training_step, f"{method}-vgg16", build_features, 2000, step_count, **overrides)
            yield BenchmarkCase(f"paper: {method} step{suffix}", "Trainer", "episodes", 10, prepare)
    prepare = partial(_prepare_evaluation, "l3-vgg16", build_features, 2000, 100)
    yield BenchmarkCase("paper: l3 evaluation", "Python", "episodes", 200, prepare)
    for image_size, step_count in ((64, 18), (224, 4)):
        prepare = partial(
            _prepare_training_step, "l3-resnet18", _build_parquet_episodes, 200, step_count, image_size=image_size
        )
        yield BenchmarkCase(f"paper: resnet18 step, {image_size} px", "Trainer", "episodes", 3.2, prepare)


def generate_authors_cases(checkout: Path) -> Iterator[BenchmarkCase]:
    """Yield the paper cases' baselines, for a checkout of the authors' code."""
    for method, phase, base_size in (("l3", "step", 10), ("lsl", "step", 10), ("l3", "evaluation", 200)):
        prepare = partial(_prepare_authors_code, checkout, method, phase)
        yield BenchmarkCase(f"paper: {method} {phase}, authors' code", "command", "episodes", base_size, prepare)


def _generate_few_shot_cases() -> Iterator[BenchmarkCase]:
    for recipe in FEW_SHOT_RECIPES:
        trains_backbone = recipe in ("l3-resnet18", "l3-conv4")
        # Retrieval has the same training step as L3, and the ResNet's step is among the paper cases.
        if recipe not in ("retrieval-vgg16", "l3-resnet18"):
            step_count, batch_size = (6, 3) if trains_backbone else (30, 10)
            prepare = partial(_prepare_training_step, recipe, _build_parquet_episodes, 100, step_count)
            yield BenchmarkCase(f"step {recipe}", "Trainer", "episodes", batch_size, prepare)
        prepare = partial(_prepare_evaluation, recipe, _build_parquet_episodes, 100, 3 if trains_backbone else 60)
        base_size = 10 if recipe == "relational-photos" else 20
        yield BenchmarkCase(f"evaluate {recipe}", "Python", "episodes", base_size, prepare)
    yield BenchmarkCase("evaluate the shipped model", "command", "episodes", 200, _prepare_evaluate_command)
    for interface in ("command", "pipeline", "model"):
        prepare = partial(_prepare_episode_prediction, interface)
        yield BenchmarkCase("predict an episode", interface, "queries", 1, prepare)
    yield BenchmarkCase("predict a file of episodes", "Python", "episodes", 100, _prepare_episode_file_prediction)


def _generate_document_cases() -> Iterator[BenchmarkCase]:
    overrides: dict[str, Any]
    for name, base_size in BASE_SIZE_BY_TEXT_FEATURE.items():
        overrides = {"text_features": [name], "image_features": [], "max_tokens": 128, "pretraining_steps": 20}
        prepare = partial(_prepare_fit, "documents", _build_text_documents, **overrides)
        yield BenchmarkCase(f"fit documents on {name}", "Python", "documents", base_size, prepare)
    for name, base_size in BASE_SIZE_BY_IMAGE_FEATURE.items():
        overrides = {"text_features": [], "image_features": [name], "label_names": False}
        prepare = partial(_prepare_fit, "documents", _build_image_documents, **overrides)
        yield BenchmarkCase(f"fit documents on {name}", "Python", "documents", base_size, prepare)
    prepare = partial(_prepare_training_step, "vlbert-small", _build_image_documents, 40, 9)
    yield BenchmarkCase("step vlbert-small", "Trainer", "documents", 3, prepare)
    for recipe in ("documents", "vlbert-small"):
        prepare = partial(_prepare_evaluation, recipe, _build_image_documents, 40, 0)
        yield BenchmarkCase(f"evaluate {recipe}", "Python", "documents", 10, prepare)
    for interface in ("command", "pipeline", "model"):
        prepare = partial(_prepare_document_prediction, interface)
        yield BenchmarkCase("predict documents", interface, "documents", 4, prepare)
    for name, output_type, base_size in (
        ("predict --output, CSV", "csv", 200),
        ("predict --output, Parquet", "parquet", 200),
        ("predict --explain", "explain", 20),
        ("evaluate --html", "html", 200),
    ):
        prepare = partial(_prepare_document_output, output_type)
        yield BenchmarkCase(f"bow: {name}", "Python", "documents", base_size, prepare)
    yield BenchmarkCase("fit documents, stored features", "Trainer", "documents", 100, _prepare_fit_without_encoding)


def _generate_contention_cases() -> Iterator[BenchmarkCase]:
    for name, busy_process_count in (("idle", 0), ("beside two busy processes", 2)):
        prepare = partial(_prepare_contended_step, busy_process_count, 150)
        yield BenchmarkCase(f"sharing: a step, {name}", "Trainer", "episodes", 10, prepare)
        step_count = 9 if busy_process_count else 150  # under undetected contention, a step takes seconds
        prepare = partial(_prepare_contended_step, busy_process_count, step_count, detect_contention=False)
        yield BenchmarkCase(f"sharing: a step, {name}, without our watch", "Trainer", "episodes", 10, prepare)


def _generate_study_cases() -> Iterator[BenchmarkCase]:
    prepare = partial(_prepare_study, "do-images-help", _build_image_documents)
    yield BenchmarkCase("study do-images-help", "Python", "documents", 20, prepare)
    # With one step on a small network, the time is the overhead of the study itself.
    overrides = {"max_steps": 1, "backbone": "conv4", "backbone_stage": None, "pretrained": False, "image_size": 16}
    settings = dict.fromkeys(("l3-vgg16", "lsl-vgg16", "meta-vgg16", "l3-resnet18"), overrides)
    settings["relational"] = {"max_steps": 1}
    prepare = partial(_prepare_study, "few-shot-paper", _build_parquet_episodes, settings=settings)
    yield BenchmarkCase("study few-shot-paper, 1 step", "Python", "episodes", 20, prepare)
    systems = {recipe: {"recipe": recipe} for recipe in ("l3-vgg16", "lsl-vgg16", "relational")}
    prepare = partial(_prepare_study, "few-shot-ablations", _build_parquet_episodes, settings=settings, systems=systems)
    yield BenchmarkCase("study few-shot-ablations, 1 step", "Python", "episodes", 20, prepare)


def _generate_scale_cases() -> Iterator[BenchmarkCase]:
    """Yield the cases whose base size is that of a typical dataset."""
    prepare = partial(_prepare_train_command, _build_parquet_episodes, ["--max_steps", "10"])
    yield BenchmarkCase("scale: train relational, 10 steps", "command", "episodes", 9000, prepare)
    yield BenchmarkCase("scale: group documents", "Python", "documents", 30_000, _prepare_deduplication)
    prepare = partial(_prepare_train_command, _build_text_documents, ["bow"])
    yield BenchmarkCase("scale: train bow", "command", "documents", 30_000, prepare)
    yield BenchmarkCase(
        "scale: fit documents, stored features", "Trainer", "documents", 30_000, _prepare_fit_without_encoding
    )


CASES = [
    *_generate_data_cases(),
    *generate_runtime_cases(),
    *generate_photo_cases(),
    *generate_tagging_cases(),
    *generate_web_app_cases(),
    *_generate_paper_cases(),
    *_generate_few_shot_cases(),
    *_generate_document_cases(),
    *_generate_contention_cases(),
    *_generate_study_cases(),
    *_generate_scale_cases(),
]
