"""The base class of commands, the argument parser, and the flags that several commands share."""

import argparse
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NoReturn, TextIO, override

from latentlang.utils.hub_ids import parse_path

type ArgumentContainer = argparse._ActionsContainer  # a parser or an argument group

MODEL_HELP = "a directory, a Hub id, photos or shapeworld. Default: photos"
_CONCEPT_ARGUMENT_NAMES = ("support", "negatives", "description", "without", "concept", "classes")


class Command(ABC):
    """Base class of the subcommands. A subclass's docstring is its `--help` text, and the first line is its summary.

    Args:
        args: The parsed arguments.
        stdout: The stream for results. While `run` executes, `sys.stdout` is redirected to standard error.

    Attributes:
        name: The subcommand's name on the command line.
        loads_model: Whether the command accepts `--device` and `--code`.
        has_custom_help: Whether `add_arguments` defines `--help` itself.
    """

    name: ClassVar[str]
    loads_model: ClassVar[bool] = True
    has_custom_help: ClassVar[bool] = False

    def __init__(self, args: argparse.Namespace, stdout: TextIO) -> None:
        self.args = args
        self.stdout = stdout

    @staticmethod
    @abstractmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        """Declare the command's arguments, without importing torch or transformers.

        Args:
            parser: The command's subparser.
        """

    @abstractmethod
    def run(self) -> None:
        """Execute the command, and write its results to `self.stdout`."""


class StrictArgumentParser(argparse.ArgumentParser):
    """An argument parser that rejects a repeated flag, where argparse would silently keep the last value.

    Subparsers inherit this class. A flag with `action="extend"` may be repeated, and accumulates its values.

    Args:
        *args: Positional arguments of `argparse.ArgumentParser`.
        **kwargs: Keyword arguments of `argparse.ArgumentParser`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for action_name in (None, "store"):
            self.register("action", action_name, _StoreOnceAction)

    def reject_duplicate_flag(self, flag: str) -> NoReturn:
        """Print a usage error for a repeated flag, and exit with status 2.

        Args:
            flag: The flag, such as "--top" or "--columns text".
        """
        self.error(f"{flag} is given twice. Pass it only once")


class _StoreOnceAction(argparse.Action):
    _is_set = False

    @override
    def __call__(
        self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: str | None = None
    ) -> None:
        if self._is_set:
            parser.reject_duplicate_flag(self.option_strings[-1])
        self._is_set = True
        setattr(namespace, self.dest, values)


def _parse_key_value(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return key, value


def add_list_argument(parser: ArgumentContainer, flag: str, **options: Any) -> None:
    """Add a flag that takes one or more values, and accumulates them if it is repeated.

    Args:
        parser: The parser or argument group.
        flag: The flag, such as "--split".
        **options: Further keyword arguments of `add_argument`.
    """
    parser.add_argument(flag, nargs="+", action="extend", **options)


def add_key_value_argument(parser: ArgumentContainer, flag: str, metavar: str, help: str) -> None:
    """Add a flag whose `KEY=VALUE` values are parsed into a list of tuples.

    Args:
        parser: The parser or argument group.
        flag: The flag, such as "--columns".
        metavar: The placeholder for one value in the help text.
        help: The flag's help text.
    """
    add_list_argument(parser, flag, type=_parse_key_value, default=[], metavar=metavar, help=help)


def add_image_list_argument(parser: ArgumentContainer, flag: str, help: str) -> None:
    """Add a flag whose values are parsed into a list of image paths.

    Args:
        parser: The parser or argument group.
        flag: The flag, such as "--support".
        help: The flag's help text.
    """
    add_list_argument(parser, flag, type=parse_path, default=[], metavar="IMAGE", help=help)


def add_data_arguments(
    parser: ArgumentContainer, help: str = "the dataset (default for few-shot models: ShapeWorld)"
) -> None:
    """Add `--data`, and the flags that `get_table_arguments` reads.

    Args:
        parser: The parser or argument group.
        help: The command-specific part of the help text of `--data`.
    """
    add_list_argument(parser, "--data", metavar="PATH|HUB_ID", help=f"files, a directory or a Hub id: {help}")
    add_key_value_argument(parser, "--columns", "NAME=COLUMN", "read the input NAME from the data's COLUMN")
    parser.add_argument(
        "--image_folder", metavar="DIR", help="the base of relative image paths (default: the table's directory)"
    )
    parser.add_argument("--encoding", metavar="NAME", help="the text encoding, such as cp1252 (default: detected)")


def get_table_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """Collect the values of `--columns`, `--image_folder` and `--encoding`.

    Args:
        args: The parsed arguments.

    Returns:
        Keyword arguments of `TableOptions`, for only the flags that were given.
    """
    values = {"columns": dict(args.columns), "image_folder": args.image_folder, "encoding": args.encoding}
    return {name: value for name, value in values.items() if value}


def add_model_argument(parser: ArgumentContainer) -> None:
    """Add `--model`, for the commands that search images.

    Args:
        parser: The parser or argument group.
    """
    parser.add_argument("--model", metavar="MODEL", help=f"{MODEL_HELP}, or the bundled model that fitted the concept")


def add_directories_argument(parser: ArgumentContainer) -> None:
    """Add the positional argument `directories`: the images to search.

    Args:
        parser: The parser or argument group.
    """
    help = "directories to search recursively, or the path or Hub id of a dataset"
    parser.add_argument("directories", nargs="+", type=parse_path, metavar="FOLDER", help=help)


def _add_classes_argument(parser: ArgumentContainer) -> None:
    help = "classify into the subdirectories of DIR, or the labels of a dataset"
    parser.add_argument("--classes", type=parse_path, metavar="DIR|HUB_ID", help=help)


def add_saved_concept_arguments(parser: argparse.ArgumentParser) -> ArgumentContainer:
    """Add `--concept`, for one or more saved concepts, and `--classes`. Exactly one of the two is required.

    Args:
        parser: The command's subparser.

    Returns:
        Their mutually exclusive group.
    """
    group = parser.add_mutually_exclusive_group(required=True)
    add_list_argument(group, "--concept", metavar="FILE|HUB_ID", help="saved concepts, each named after its file")
    _add_classes_argument(group)
    return group


def add_concept_arguments(parser: ArgumentContainer) -> None:
    """Add the flags that define one concept, which `get_concept_arguments` reads.

    Args:
        parser: The parser or argument group.
    """
    add_image_list_argument(
        parser, "--support", "positive examples: images, directories, or boxes such as a.jpg#xywh=percent:10,20,30,40"
    )
    add_image_list_argument(parser, "--negatives", "negative examples: images or directories")
    parser.add_argument("--description", metavar="TEXT", help="a text description of the concept")
    add_list_argument(parser, "--without", metavar="TEXT", help="what the images must not show")
    parser.add_argument("--concept", metavar="FILE|HUB_ID", help="a saved concept, which the flags above extend")
    _add_classes_argument(parser)


def get_concept_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """Collect the values of the flags that `add_concept_arguments` adds.

    Args:
        args: The parsed arguments.

    Returns:
        Keyword arguments of `ConceptSpec` and `find`.
    """
    return {name: getattr(args, name) for name in _CONCEPT_ARGUMENT_NAMES}
