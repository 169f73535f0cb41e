"""The entry point of the `latentlang` command: argument parsing, process setup and error reporting."""

import argparse
import gc
import io
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

import latentlang
from latentlang.utils.disk_space import DISK_FULL_ERRNOS

from .arguments import Command, StrictArgumentParser
from .model_commands import EvaluateCommand, PredictCommand, StudyCommand, TrainCommand, split_recipe_overrides
from .search_commands import DescribeCommand, ExportCommand, FindCommand, TagCommand, TrustCommand
from .utility_commands import CacheCommand, DataCommand, DemoCommand, PushCommand

_COMMANDS: tuple[type[Command], ...] = (
    FindCommand,
    DescribeCommand,
    TagCommand,
    TrustCommand,
    ExportCommand,
    TrainCommand,
    EvaluateCommand,
    PredictCommand,
    DataCommand,
    StudyCommand,
    PushCommand,
    DemoCommand,
    CacheCommand,
)
_GC_ALLOCATION_THRESHOLD = 100_000
_INTERRUPTED_EXIT_STATUS = 130  # 128 + SIGINT


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. An expected error exits with a short message, unless `LATENTLANG_DEBUG` is set.

    Args:
        argv: The arguments after the program's name. Defaults to `sys.argv[1:]`.
    """
    args = _parse_arguments(list(sys.argv[1:] if argv is None else argv))
    _configure_process()
    stdout = sys.stdout
    try:
        # Libraries print progress to standard output, which is reserved for results.
        with redirect_stdout(sys.stderr):
            if getattr(args, "code", None):
                _import_python_file(args.code)
            args.command_class(args, stdout).run()
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Redirect it, or the flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stdout.fileno())
    except Exception as error:
        message = _format_expected_error(error)
        if message is None or os.environ.get("LATENTLANG_DEBUG"):
            raise
        sys.exit(f"latentlang: error: {message}")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_EXIT_STATUS)


def _build_parser() -> StrictArgumentParser:
    parser = StrictArgumentParser("latentlang", description="Learning with language and images.")
    parser.add_argument("--version", action="version", version=latentlang.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command in _COMMANDS:
        description = command.__doc__ or ""
        subparser = subparsers.add_parser(
            command.name,
            help=description.partition("\n")[0],
            description=description,
            allow_abbrev=False,
            add_help=not command.has_custom_help,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        subparser.set_defaults(command_class=command, command_parser=subparser)
        command.add_arguments(subparser)
        if command.loads_model:
            subparser.add_argument("--device", help="such as cpu, cuda, cuda:1 or mps (default: the GPU, if available)")
            subparser.add_argument(
                "--code", type=Path, metavar="FILE", help="a Python file that registers a custom model"
            )
    return parser


def _parse_arguments(argv: list[str]) -> argparse.Namespace:
    """Return the parsed arguments, with the recipe settings of `train` as the dict `overrides`."""
    overrides: list[tuple[str, str]] = []
    if argv[:1] == [TrainCommand.name]:
        # argparse does not know these flags, and would take the value of one for the positional RECIPE.
        argv, overrides = split_recipe_overrides(argv)
    args = _build_parser().parse_args(argv)

    flag_counts = Counter(f"--{name}" for name, _ in overrides)
    flag_counts.update(_iter_key_value_flags(args))
    for flag, count in flag_counts.items():
        if count > 1:
            args.command_parser.reject_duplicate_flag(flag)
    args.overrides = dict(overrides)
    return args


def _iter_key_value_flags(args: argparse.Namespace) -> Iterator[str]:
    """Yield "--flag KEY" for each value of the flags that take `KEY=VALUE`."""
    for name, values in vars(args).items():
        if isinstance(values, list):
            yield from (f"--{name} {value[0]}" for value in values if isinstance(value, tuple))


def _configure_process() -> None:
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)  # torch and transformers create enough objects to slow each collection.
    if not sys.stderr.isatty():  # Keep progress bars out of log files.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")  # Windows defaults to its ANSI code page for files and pipes.


def _import_python_file(path: Path) -> None:
    if not (path.is_file() and path.suffix == ".py"):
        raise FileNotFoundError(f"--code {path}: there is no such Python file")
    sys.path.insert(0, str(path.absolute().parent))
    module = import_module(path.stem)
    if not path.samefile(str(module.__file__)):
        raise ImportError(f"--code {path}: another module is already named {path.stem}. Rename the file")


def _format_expected_error(error: Exception) -> str | None:
    """Return a short message for an error in the input or the environment, or None if `error` needs a traceback."""
    if isinstance(error, ValueError | OSError | ImportError):
        return str(error)
    cause = error.__cause__
    if isinstance(cause, OSError) and cause.errno in DISK_FULL_ERRNOS:  # datasets wraps these in its own exception.
        return f"{error}: {cause}"
    if _is_out_of_memory(error):
        return "out of memory. Use a smaller batch size, image_size or model"
    return None


def _is_out_of_memory(error: Exception) -> bool:
    if not isinstance(error, RuntimeError):
        return isinstance(error, MemoryError)
    # On the CPU and MPS, torch reports a failed allocation as a plain `RuntimeError`, which accelerate recognizes.
    from accelerate.utils.memory import should_reduce_batch_size

    return should_reduce_batch_size(error)
