"""The commands that train and run models: `train`, `evaluate`, `predict` and `study`."""

import argparse
import json
import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, override

from latentlang.training.recipe_catalog import list_recipe_summaries

from .arguments import (
    MODEL_HELP,
    Command,
    add_concept_arguments,
    add_data_arguments,
    add_image_list_argument,
    add_list_argument,
    get_concept_arguments,
    get_table_arguments,
)
from .output import print_metrics, print_notes, print_prediction

# The flags that the parser of `train` declares. Any other flag overrides a recipe setting.
_DECLARED_TRAIN_FLAGS = frozenset(
    {"data", "columns", "output_dir", "from_model", "image_folder", "encoding", "device", "code", "help"}
)
_PIPELINE_ARGUMENT_NAMES = ("top_k", "threshold", "explain")


def split_recipe_overrides(argv: Sequence[str]) -> tuple[list[str], list[tuple[str, str]]]:
    """Separate the recipe overrides from the other arguments of `train`.

    An override is `--name value`, `--name=value`, or a bare `--name`, whose value is "true". Hyphens in any flag's
    name are converted to underscores.

    Args:
        argv: The command line, without the program's name.

    Returns:
        The arguments for argparse, and the overrides as (name, value) pairs in their original order.
    """
    parser_arguments: list[str] = []
    overrides: list[tuple[str, str]] = []
    tokens = deque(argv)
    while tokens:
        token = tokens.popleft()
        flag, separator, value = token.partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        if not token.startswith("--"):
            parser_arguments.append(token)
        elif name in _DECLARED_TRAIN_FLAGS:
            parser_arguments.append(f"--{name}{separator}{value}")
        elif separator:
            overrides.append((name, value))
        elif tokens and not tokens[0].startswith("--"):
            overrides.append((name, tokens.popleft()))
        else:
            overrides.append((name, "true"))
    return parser_arguments, overrides


def _configure_training_device(device: str | None) -> bool:
    """Return whether `--device` selects the CPU. For "cuda:N", also make GPU N the only visible one.

    The Trainer always uses the first visible GPU, so this must run before torch initializes CUDA.
    """
    device_type, _, device_index = (device or "").partition(":")
    if device_type == "cuda" and device_index.isdigit():
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible_devices:  # N is then an index into this list.
            device_ids = visible_devices.split(",")
            device_index = device_ids[int(device_index)] if int(device_index) < len(device_ids) else ""
        os.environ["CUDA_VISIBLE_DEVICES"] = device_index
    from latentlang.models.auto import choose_device

    return bool(device) and choose_device(device_type).type == "cpu"


class _TrainHelpAction(argparse.Action):
    """The `--help` of `train`, which lists the recipes or, after a recipe's name, that recipe's settings."""

    @override
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, option_string: Any = None
    ) -> None:
        if namespace.recipe is None:
            heading = "recipes (`latentlang train RECIPE --help` lists its settings):"
            parser.epilog = "\n  ".join([heading, *list_recipe_summaries()])
            parser.print_help()
            parser.exit()
        # Deferred to `run`: loading a recipe imports the models, and `--code` may register one.
        setattr(namespace, self.dest, True)


class TrainCommand(Command):
    """Train a model from a recipe, evaluate it and save it.

    Every recipe setting and TrainingArguments field is also a flag, such as --max_steps 500 or --scorer bilinear.
    Repeating the command of an interrupted run resumes it.
    Checkpoints are deleted at the end, unless --save_total_limit is set.
    --from_model requires --data, unless the model's card shows that it was trained on the built-in ShapeWorld.
    """

    name = "train"
    has_custom_help = True

    @staticmethod
    @override
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "-h", "--help", action=_TrainHelpAction, nargs=0, help="list the recipes, or the settings of RECIPE"
        )
        parser.add_argument(
            "recipe", nargs="?", metavar="RECIPE", help="a recipe's name or YAML file (default: relational)"
        )
        add_data_arguments(parser)
        parser.add_argument("--output_dir", metavar="DIR", help="default: runs/RECIPE")
        parser.add_argument(
            "--from_model", metavar="MODEL", help="start from this model; without RECIPE, only re-index it"
        )

    @override
    def run(self) -> None:
        args = self.args
        if args.help:
            from latentlang.training.recipes import format_recipe_help

            print(format_recipe_help(args.recipe), file=self.stdout)
            return

        settings = args.overrides | get_table_arguments(args)
        if args.output_dir:
            settings["output_dir"] = args.output_dir
        if _configure_training_device(args.device):
            settings["use_cpu"] = True
        from latentlang.training.run import train

        metrics_by_split = train(args.recipe, args.data, args.from_model, **settings)
        if os.environ.get("RANK", "0") == "0":
            print_metrics(metrics_by_split, self.stdout)


class EvaluateCommand(Command):
    """Evaluate a model on held-out data.

    --ways samples 600 seeded episodes with 15 queries per class, or fewer if the smallest class requires it. Their
    images are the positives of the split's binary episodes (for class directories at most 9,000, or more if K is above
    4). Classes with K or fewer images, and images in two classes, are excluded with a warning. In an episode file, a
    class is a value of `concept`, or else of `description`.

    With class directories, a training class that has moved to a held-out split is not scored. It is scored, with a
    warning, if it is also still in `train` or if the split has no other class.
    """

    name = "evaluate"

    @staticmethod
    @override
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("model", nargs="?", metavar="MODEL", help=f"{MODEL_HELP}, or shapeworld without --data")
        add_data_arguments(parser)
        add_list_argument(parser, "--split", metavar="NAME", help="default: the test splits")
        parser.add_argument("--ways", type=int, metavar="N", help="report N-way accuracy: a choice among N classes")
        parser.add_argument(
            "--shots", type=int, metavar="K", help="support images per class, if episodes are sampled (default: 4)"
        )
        parser.add_argument("--oracle", action="store_true", help="give the model each episode's gold description")
        parser.add_argument("--html", type=Path, metavar="FILE", help="write an error analysis of a document model")
        parser.add_argument("--json", action="store_true", help="print every metric as JSON")

    @override
    def run(self) -> None:
        from latentlang.evaluation.evaluate import evaluate_model

        args = self.args
        data_settings = get_table_arguments(args)
        if args.shots is not None:
            data_settings["shots"] = args.shots
        metrics_by_split = evaluate_model(
            args.model, args.data, args.split, args.oracle, data_settings, args.html, args.device, args.ways
        )
        if args.json:
            print(json.dumps(metrics_by_split), file=self.stdout)
            return
        if args.oracle:
            print("With each episode's true description given (--oracle):", file=self.stdout)
        if args.ways:
            shots = next(iter(metrics_by_split.values()))["shots"]
            print(f"{args.ways}-way {shots}-shot, where chance is {1 / args.ways:.1%}:", file=self.stdout)
        print_metrics(metrics_by_split, self.stdout)


class PredictCommand(Command):
    """Classify images with a concept, or predict each row of a table.

    An unreadable row is reported and sets the exit status to 1. The other rows are still predicted.
    With --json, it is printed as {"error": ...}, and a query from a directory has the additional key `query`.

    --data never reads a row's `description`. --output adds columns such as `predicted_label`, and replaces only an
    earlier output, as recorded in .latentlang.json. --explain runs the model about 12 times per document.
    """

    name = "predict"

    @staticmethod
    @override
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("model", nargs="?", metavar="MODEL", help=MODEL_HELP)
        parser.add_argument("--json", action="store_true", help="print one JSON object for each query or row")

        image_group = parser.add_argument_group("to classify images")
        add_image_list_argument(image_group, "--query", "images or directories to classify")
        add_concept_arguments(image_group)
        image_group.add_argument("--draw", type=Path, metavar="PNG", help="save a visualization, for a single query")

        row_group = parser.add_argument_group("to predict rows")
        add_data_arguments(row_group, "episodes or documents")
        row_group.add_argument("--split", metavar="NAME", help="the split of a directory or a Hub id (default: test)")
        row_group.add_argument(
            "--output",
            type=Path,
            metavar="FILE",
            help="write the input columns and the predictions: .csv, .jsonl or .parquet",
        )
        row_group.add_argument("--top_k", type=int, metavar="N", help="output each document's N most probable labels")
        row_group.add_argument("--threshold", type=float, metavar="P", help="omit labels whose probability is below P")
        row_group.add_argument(
            "--explain", action="store_true", default=None, help="attribute each label to words and to the images"
        )
        row_group.add_argument("--shinra", metavar="LANG", help="print documents' labels in the SHINRA2020-ML format")

    @override
    def run(self) -> None:
        args = self.args
        if bool(args.data) == bool(args.query):
            raise ValueError("Pass either --data, or --query with --support, --description or --classes")
        # The user did not list a directory's files, so each JSON object must name its query.
        has_query_directory = any(path.is_dir() for path in args.query)
        named_predictions = self._predict_rows() if args.data else self._predict_queries()

        has_failures = False
        printed_notes: set[str] = set()
        for name, prediction in named_predictions:
            print_notes(prediction, printed_notes)
            is_failure = "error" in prediction
            if is_failure:
                has_failures = True
                print(f"latentlang: error: {prediction['error']}", file=sys.stderr)
            if args.json or not (is_failure or args.output):
                record = {"query": name, **prediction} if has_query_directory else prediction
                print_prediction(name, record, bool(args.json or args.shinra), self.stdout)
        if args.output and not args.json:
            print(args.output, file=self.stdout)
        if has_failures:
            sys.exit(1)

    def _get_specified_arguments(self, names: Sequence[str]) -> dict[str, Any]:
        values = {name: getattr(self.args, name) for name in names}
        return {name: value for name, value in values.items() if value is not None}

    def _predict_rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        args = self.args
        if any(get_concept_arguments(args).values()) or args.draw:
            raise ValueError(
                "--support, --negatives, --description, --without, --concept, --classes and --draw require --query"
            )
        from latentlang.data.tables import TableOptions
        from latentlang.evaluation.table_prediction import TableSource, predict_rows
        from latentlang.models.auto import load_pipeline

        source = TableSource(args.data, TableOptions(**get_table_arguments(args)), args.split)
        pipeline_options = self._get_specified_arguments(_PIPELINE_ARGUMENT_NAMES)
        pipeline = load_pipeline(args.model or "photos", args.device)
        return predict_rows(pipeline, source, args.output, args.shinra, **pipeline_options)

    def _predict_queries(self) -> Iterator[tuple[str, dict[str, Any]]]:
        args = self.args
        row_arguments = self._get_specified_arguments(["split", "output", "shinra", *_PIPELINE_ARGUMENT_NAMES])
        invalid_names = [*row_arguments, *get_table_arguments(args)]
        if invalid_names:
            raise ValueError(f"--{invalid_names[0]} requires --data")
        from latentlang.evaluation.predict import predict_queries
        from latentlang.search.concept_spec import ConceptSpec

        concept_spec = ConceptSpec(**get_concept_arguments(args))
        return predict_queries(args.model, args.query, concept_spec, args.draw, args.device)


class StudyCommand(Command):
    """Run a grid of recipes, and write results.json and report.html. Repeating the command resumes it."""

    name = "study"

    @staticmethod
    @override
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.epilog = "\n  ".join(["studies:", *list_recipe_summaries(studies=True)])
        parser.add_argument("study", metavar="STUDY", help="a study's name, such as few-shot-paper, or its YAML file")
        add_data_arguments(
            parser, "episodes (default: the built-in ShapeWorld), documents, or one subdirectory of them per language"
        )
        parser.add_argument("--output_dir", type=Path, required=True, metavar="DIR", help="the output directory")
        add_list_argument(parser, "--seeds", type=int, metavar="N", help="train each few-shot model once per seed")

    @override
    def run(self) -> None:
        args = self.args
        use_cpu = _configure_training_device(args.device)
        from latentlang.data.tables import TableOptions
        from latentlang.studies.run import run_study

        table_options = TableOptions(**get_table_arguments(args))
        results = run_study(args.study, args.data, args.output_dir, table_options, args.seeds, use_cpu)
        print(results["summary"], file=self.stdout)
        if "advice" in results:
            print(f"To train the recommended model: {results['advice']['command']}", file=self.stdout)
        print(f"Report: {args.output_dir / 'report.html'}", file=self.stdout)
