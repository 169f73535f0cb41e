"""Entry point of `latentlang study`: load a study's YAML file, run it, and write `results.json` and `report.html`."""

import json
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from latentlang.data.splits import DataSource
from latentlang.data.tables import TableOptions
from latentlang.training.recipes import read_recipe
from latentlang.utils.manifest import check_overwrite, register_files, stage_files

from .ablations import AblationStudy
from .base import RUN_ID_LENGTH, ResultDict, Study, StudyRunner
from .few_shot_benchmark import FewShotBenchmark
from .find_photos import FindPhotosStudy
from .image_gain import ImageGainStudy
from .language_on_photos import LanguageOnPhotosStudy
from .paper import PaperStudy

_RESULTS_NAME = "results.json"
_REPORT_NAME = "report.html"
_CACHED_RESULT_PATTERN = "[0-9a-f]" * RUN_ID_LENGTH + ".json"
_STUDY_CLASSES: dict[str, type[Study]] = {
    "images": ImageGainStudy,
    "paper": PaperStudy,
    "ablations": AblationStudy,
    "photos": FindPhotosStudy,
    "benchmark": FewShotBenchmark,
    "language": LanguageOnPhotosStudy,
}


def load_study(name_or_path: str | Path, seeds: Sequence[int] | None = None) -> Study:
    """Read and validate a study's YAML file.

    Args:
        name_or_path: Name of a built-in study, or path of a YAML file.
        seeds: Overrides the file's `seeds`.

    Returns:
        An instance of the class that the file's `study` key selects.

    Raises:
        ValueError: If a setting is invalid. The message includes the path of its key.
    """
    settings = read_recipe(name_or_path, studies=True)
    if seeds:
        settings = settings | {"seeds": seeds}
    study_type = settings.pop("study", None)
    if study_type not in _STUDY_CLASSES:
        raise ValueError(f"{name_or_path}: `study` must be one of {', '.join(_STUDY_CLASSES)}, not {study_type!r}")
    try:
        return _STUDY_CLASSES[study_type].model_validate(settings)
    except ValidationError as error:
        first_error = error.errors()[0]
        key_path = "".join(f"{key}: " for key in first_error["loc"])
        message = first_error["msg"].removeprefix("Value error, ")
        raise ValueError(f"{name_or_path}: {key_path}{message}") from None


def run_study(
    name_or_path: str | Path,
    data: DataSource | None,
    output_directory: Path,
    table_options: TableOptions | None = None,
    seeds: Sequence[int] | None = None,
    use_cpu: bool = False,
) -> ResultDict:
    """Run a study and write its results and its report. Runs that finished in an earlier call are reused.

    Args:
        name_or_path: Name of a built-in study, or path of a YAML file.
        data: The study's data source, or None for the built-in ShapeWorld.
        output_directory: Receives `results.json`, `report.html` and the `runs` directory.
        table_options: Options for reading `data`.
        seeds: Overrides the study's `seeds`.
        use_cpu: Whether to use the CPU even if an accelerator is available.

    Returns:
        The contents of `results.json`.
    """
    study = load_study(name_or_path, seeds)
    runs_directory = output_directory / "runs"
    output_paths = [output_directory / _RESULTS_NAME, output_directory / _REPORT_NAME]
    # Cached results identify a study's output directory, even one that has no manifest.
    if any(runs_directory.glob(_CACHED_RESULT_PATTERN)):
        register_files(output_directory, output_paths)
    check_overwrite(output_paths)

    runner = StudyRunner(runs_directory, data, table_options or TableOptions(), use_cpu)
    results, report_html = study.run(runner)
    results_json = json.dumps(results, indent=1, ensure_ascii=False)
    with stage_files(output_directory, marker_name=_RESULTS_NAME) as staging_directory:
        (staging_directory / _RESULTS_NAME).write_text(results_json, encoding="utf-8")
        (staging_directory / _REPORT_NAME).write_text(report_html, encoding="utf-8")
    return results
