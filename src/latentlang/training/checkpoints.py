"""Validation of a training output directory, and tracking of which checkpoints in it are complete."""

import shutil
from pathlib import Path

from latentlang.utils.manifest import check_overwrite, is_tracked, register_files
from latentlang.utils.model_directory import (
    CONFIG_NAME,
    FINGERPRINTS_NAME,
    MODEL_METADATA_NAMES,
    WEIGHTS_NAME,
    FileTree,
    has_latentlang_pipeline,
    list_model_files,
    list_processor_files,
)

CHECKPOINT_PREFIX = "checkpoint-"
TRAINER_STATE_NAME = "trainer_state.json"
RUN_RECORD_NAME = "unfinished_run.json"  # the settings of a run that has not saved its final model
RESULT_FILE_NAMES = ("all_results.json", "train_results.json", "eval_results.json", "test_results.json")
_COMPLETION_MARKER_NAME = "complete"  # lists the size and name of each file of a checkpoint
_CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".json")


def mark_complete(checkpoint: Path) -> None:
    """Record the size of each file of a checkpoint. Call this after every rank has saved its part.

    Args:
        checkpoint: The checkpoint's directory.
    """
    (checkpoint / _COMPLETION_MARKER_NAME).write_text(_format_file_sizes(checkpoint))


def is_complete(checkpoint: Path) -> bool:
    """Check that a checkpoint was fully written, and that none of its files has been truncated or deleted.

    Args:
        checkpoint: The checkpoint's directory.

    Returns:
        False after an interrupted save, a power failure or a partial copy.
    """
    marker = checkpoint / _COMPLETION_MARKER_NAME
    if not marker.is_file():
        return False
    return set(marker.read_text().splitlines()) <= set(_format_file_sizes(checkpoint).splitlines())


def find_last_checkpoint(output_directory: Path) -> Path | None:
    """Find the checkpoint to resume from.

    Args:
        output_directory: The run's output directory.

    Returns:
        The complete checkpoint with the highest step, if there is one.
    """
    return next(filter(is_complete, reversed(_list_checkpoints(output_directory))), None)


def prune_checkpoints(output_directory: Path, keep_count: int, best_checkpoint: str | None = None) -> None:
    """Delete old and incomplete checkpoints. Only those that latentlang wrote are deleted.

    Args:
        output_directory: The run's output directory.
        keep_count: How many of the latest complete checkpoints to keep.
        best_checkpoint: The path of a further checkpoint to keep.
    """
    all_checkpoints = _list_checkpoints(output_directory)
    complete_names = [path.name for path in reversed(all_checkpoints) if is_complete(path)]
    kept_names = set(complete_names[:keep_count])
    if best_checkpoint:
        kept_names.add(Path(best_checkpoint).name)
    for checkpoint in filter(is_tracked, all_checkpoints):
        if checkpoint.name not in kept_names:
            (checkpoint / _COMPLETION_MARKER_NAME).unlink(missing_ok=True)
            shutil.rmtree(checkpoint)


def list_tracked_model_files(output_directory: Path) -> list[Path]:
    """List the files of a saved model that latentlang wrote and that are unmodified.

    Args:
        output_directory: A directory that may contain a model.

    Returns:
        The paths of the model's and its processor's files.
    """
    return list(filter(is_tracked, _list_saved_files(output_directory)))


def check_no_untracked_files(output_directory: Path) -> None:
    """Check that training would replace only files that latentlang wrote, regardless of `overwrite_output_dir`.

    In a directory without a manifest, the files that a saved model or an unfinished run needs are registered first. A
    model card or a results file is not, as `save_pretrained` writes neither and so it may be the user's.

    Args:
        output_directory: The run's output directory.

    Raises:
        FileExistsError: If an untracked or modified file would be replaced.
    """
    code_files = list(output_directory.glob("latentlang_*.py"))
    checkpoints = _list_checkpoints(output_directory)
    run_record = output_directory / RUN_RECORD_NAME
    if has_latentlang_pipeline(output_directory) or run_record.exists():
        run_files = [run_record, *filter(is_complete, checkpoints)]
        register_files(output_directory, [*_list_saved_files(output_directory), *code_files, *run_files])
    output_names = [
        *MODEL_METADATA_NAMES,
        WEIGHTS_NAME,
        FINGERPRINTS_NAME,
        *RESULT_FILE_NAMES,
        RUN_RECORD_NAME,
        TRAINER_STATE_NAME,
    ]
    check_overwrite([*(output_directory / name for name in output_names), *code_files, *checkpoints])


def check_no_finished_model(output_directory: Path) -> None:
    """Check that a directory does not contain a saved model.

    Args:
        output_directory: The run's output directory.

    Raises:
        FileExistsError: If it contains `config.json`.
    """
    if (output_directory / CONFIG_NAME).exists():
        raise FileExistsError(
            f"output_dir={output_directory} already contains a finished model ({CONFIG_NAME}). "
            "Choose another --output_dir, or pass --overwrite_output_dir"
        )


def _list_checkpoints(output_directory: Path) -> list[Path]:
    """Return the checkpoint directories, complete or not, sorted by step."""
    steps = {}
    for path in output_directory.glob(f"{CHECKPOINT_PREFIX}*"):
        suffix = path.name.removeprefix(CHECKPOINT_PREFIX)
        if suffix.isdigit():
            steps[path] = int(suffix)
    return sorted(steps, key=lambda path: steps[path])


def _format_file_sizes(checkpoint: Path) -> str:
    files = sorted(path for path in checkpoint.iterdir() if path.suffix in _CHECKPOINT_SUFFIXES)
    return "".join(f"{path.stat().st_size} {path.name}\n" for path in files)


def _list_saved_files(directory: Path) -> list[Path]:
    """Return the paths that `save_pretrained` wrote for the model in `directory` and for its processor."""
    if not has_latentlang_pipeline(directory):
        return []
    tree = FileTree.from_directory(directory)
    return [directory / name for name in (*list_model_files(tree), *list_processor_files(tree), FINGERPRINTS_NAME)]
