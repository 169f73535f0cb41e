"""The commands that apply concepts to a collection of images: `find`, `describe`, `tag`, `trust` and `export`."""

import argparse
import logging
import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, override

from latentlang.utils.hub_ids import parse_path

from .arguments import (
    Command,
    add_concept_arguments,
    add_directories_argument,
    add_image_list_argument,
    add_list_argument,
    add_model_argument,
    add_saved_concept_arguments,
    get_concept_arguments,
)
from .output import ABSTENTION_LABEL, escape_cell, format_row, print_line, print_notes, print_prediction

if TYPE_CHECKING:
    from accelerate.state import PartialState

    from latentlang.data.tables import Table
    from latentlang.models.few_shot.concept import Concept
    from latentlang.search.annotation_sheet import AnnotationSheet
    from latentlang.search.library import Library, Query
    from latentlang.search.precision_estimation import PrecisionRecallEstimate
    from latentlang.search.scoring import Tags
    from latentlang.search.tagging import WriteResult

logger = logging.getLogger(__name__)

_DEFAULT_SAMPLE_SIZE = 40
_DEFAULT_SAMPLE_SEED = 0


class FindCommand(Command):
    """Search directories for the images that match examples, a description, or both.

    Matches are printed in descending order of score. An unreadable file is reported and skipped.
    --output has every image, or only those of --top or --suggest. --html is one file with the matches and the images
    nearest the threshold. Under `accelerate launch -m latentlang find`, the processes share the encoding.
    """

    name = "find"

    @staticmethod
    @override
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        add_directories_argument(parser)
        add_concept_arguments(parser)
        selection = parser.add_mutually_exclusive_group()
        selection.add_argument(
            "--suggest", type=int, metavar="N", help="print the N images whose labels would help most"
        )
        selection.add_argument("--top", type=int, metavar="N", help="print the N highest scores, matching or not")
        parser.add_argument("--save_concept", type=Path, metavar="FILE", help="save the concept, for --concept")
        parser.add_argument(
            "--output", type=Path, metavar="FILE", help="write the predictions: .csv, .jsonl or .parquet"
        )
        parser.add_argument("--html", type=Path, metavar="FILE", help="write a report with thumbnails")
        add_model_argument(parser)
        parser.add_argument("--json", action="store_true", help="print one JSON object for each image")

    @override
    def run(self) -> None:
        from latentlang.search.find import find

        args = self.args
        distributed_state = self._init_distributed_state()
        predictions = find(
            args.directories,
            **get_concept_arguments(args),
            model=args.model,
            top=args.top,
            suggest=args.suggest,
            save_concept=args.save_concept,
            output=args.output,
            html=args.html,
            device=distributed_state.device if distributed_state else args.device,
            shared=distributed_state is not None,
        )
        if predictions:
            self._print_predictions(predictions)
        if distributed_state:
            distributed_state.destroy_process_group()

    def _init_distributed_state(self) -> PartialState | None:
        """Return the state of the process group that a distributed launcher configured, or None for one process."""
        if int(os.environ.get("WORLD_SIZE", 1)) <= 1:
            return None
        from accelerate.state import PartialState

        from latentlang.training.arguments import should_use_cpu

        return PartialState(cpu=self.args.device == "cpu" or should_use_cpu())

    def _print_predictions(self, predictions: Sequence[Mapping[str, Any]]) -> None:
        is_multiclass = "scores" in predictions[0]
        should_print_all = self.args.top or self.args.suggest or is_multiclass
        selected = [prediction for prediction in predictions if should_print_all or prediction["label"]]
        print_notes(predictions[0], set())
        for prediction in selected:
            query = prediction["query"]
            print_prediction(str(query), {"query": query, **prediction}, self.args.json, self.stdout)
        if not should_print_all:
            print(_format_match_summary(predictions, len(selected)), file=sys.stderr)


def _format_match_summary(predictions: Sequence[Mapping[str, Any]], match_count: int) -> str:
    sentences = [f"{match_count:,} of {len(predictions):,} images fit."]
    if not match_count:
        sentences.append("Pass --top N to see the nearest.")
    abstention_counts = Counter(prediction["reason"] for prediction in predictions if "reason" in prediction)
    sentences += [f"It cannot tell for {count:,}: {reason}." for reason, count in abstention_counts.items()]
    return " ".join(sentences)


class DescribeCommand(Command):
    """Describe what a set of images has in common, or what distinguishes it from another set.

    With --negatives, it prints up to 8 phrases. Their JSON keys are `share` and `share_of_negatives` (the fraction of
    each set that the phrase matches), `score` (their difference), `examples` (the best images of the first set) and
    `synonyms` (phrases that select the same images).
    """

    name = "describe"

    @staticmethod
    @override
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("images", nargs="+", type=parse_path, metavar="IMAGE", help="images or directories")
        add_image_list_argument(parser, "--negatives", "a second set: describe what is more often true of the first")
        parser.add_argument(
            "--among", type=parse_path, metavar="FOLDER", help="contrast the images with the others in this directory"
        )
        parser.add_argument("--html", type=Path, metavar="FILE", help="write each phrase with its best examples")
        add_model_argument(parser)
        parser.add_argument("--json", action="store_true", help="print one JSON object for each description")

    @override
    def run(self) -> None:
        from latentlang.search.find import describe

        args = self.args
        results = describe(
            args.images,
            negatives=args.negatives,
            among=args.among,
            model=args.model,
            html=args.html,
            device=args.device,
        )
        for result in results:
            print_line(result if args.json else _format_description(result), self.stdout)


def _format_description(result: Mapping[str, Any]) -> str:
    if "reason" in result:
        return result["reason"]
    cells = [result["description"], f"{result['score']:.3f}"]
    if "share" in result:
        cells.append(f"true of {result['share']:.0%}, and of {result['share_of_negatives']:.0%} of the negatives")
    if result.get("note"):
        cells.append(result["note"])
    return format_row(cells)


class TagCommand(Command):
    """Apply saved concepts or classes to directories, and write the matching names as keywords, links or a table.

    Without --xmp, --links or --output, the results are only printed. Image files are never modified. --remove deletes
    the keywords and links of a name. The exit status is 1 if any file was skipped.

    A file is skipped if it is not writable, or has changed since the search. --json prints `query` and `labels`.
    --links must be outside the searched directories. --remove needs no model, is case-sensitive, and warns about a
    name that was never written. It finds the link directories that were used with this cache: pass others as --links.
    """

    name = "tag"

    @staticmethod
    @override
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        add_directories_argument(parser)
        concept_group = add_saved_concept_arguments(parser)
        add_list_argument(concept_group, "--remove", metavar="NAME", help="delete the keywords and links of each NAME")
        parser.add_argument("--xmp", action="store_true", help="write keywords to sidecars, such as photo.jpg.xmp")
        parser.add_argument("--links", type=Path, metavar="DIR", help="create a directory of links for each name")
        parser.add_argument("--output", type=Path, metavar="FILE", help="write a table: .csv, .jsonl or .parquet")
        add_model_argument(parser)
        parser.add_argument("--json", action="store_true", help="print one JSON object for each image")

    @override
    def run(self) -> None:
        if self.args.remove:
            error_messages = self._remove_tags()
        else:
            tags = self._compute_tags()
            error_messages = self._write_tags(tags)
            self._print_tags(tags)

        unique_messages = list(dict.fromkeys(error_messages))
        for message in unique_messages:
            print_line(escape_cell(message), sys.stderr)
        if unique_messages:
            raise OSError(f"Skipped files: {len(unique_messages):,}. They are listed above. All others were processed")

    def _remove_tags(self) -> list[str]:
        """Return an error message for each skipped file, after deleting the tags that `--remove` names."""
        from latentlang.search.tagging import remove_tags

        for name in ("output", "json", "model"):
            if getattr(self.args, name):
                raise ValueError(f"--{name} cannot be combined with --remove, which scores no images")
        result = remove_tags(self.args.directories, self.args.remove, self.args.links)
        _print_write_result("Sidecars and links", result, self.stdout)
        return result.problems

    def _compute_tags(self) -> Tags:
        """Return the tags of every image. All arguments are validated before the slow encoding starts."""
        from latentlang.search.concept_spec import (
            ConceptSpec,
            load_named_concepts,
            normalize_tag_names,
            resolve_pipeline,
        )
        from latentlang.search.library import Library
        from latentlang.search.links import validate_link_directory
        from latentlang.search.scoring import require_file_source
        from latentlang.search.sources import resolve_library_source

        args = self.args
        if args.output:
            from latentlang.data.table_writing import validate_table_path

            validate_table_path(args.output)
        named_concepts = load_named_concepts(args.concept) if args.concept else []
        concepts = [named_concept.concept for named_concept in named_concepts]
        class_examples = ConceptSpec(classes=args.classes).to_pipeline_kwargs()["support"] if args.classes else {}
        concept_tag_names = [name for named_concept in named_concepts for name in named_concept.names]
        tag_names = concept_tag_names or normalize_tag_names(class_examples)

        source = resolve_library_source(args.directories)
        if args.xmp or args.links:
            require_file_source(source)
        if args.links:
            validate_link_directory(args.links, tag_names, source)

        pipeline = resolve_pipeline(args.model, concepts, args.device)
        for concept in concepts:
            pipeline.validate_request(concept=concept)
        if not concepts:
            pipeline.validate_request(support=class_examples)

        library = Library(source, pipeline)
        return library.tag(concepts or library.teach(classes=class_examples))

    def _write_tags(self, tags: Tags) -> list[str]:
        """Return an error message for each skipped file, after writing `--output`, `--links` and `--xmp`."""
        from latentlang.search.tagging import write_keywords, write_links

        error_messages: list[str] = []
        if self.args.output:
            from latentlang.search.tables import write_tags

            write_tags(tags, self.args.output)
        if self.args.links:
            result = write_links(tags, self.args.links)
            _print_write_result("Links", result, sys.stderr)
            error_messages += result.problems
        if self.args.xmp:
            result = write_keywords(tags)
            _print_write_result("Sidecars", result, sys.stderr)
            error_messages += result.problems
        return error_messages

    def _print_tags(self, tags: Tags) -> None:
        for result in tags.to_results():
            labels = [*result["labels"], ABSTENTION_LABEL] if "reason" in result else result["labels"]
            if self.args.json:
                print_line(result, self.stdout)
            elif labels:
                print_line(format_row([str(result["query"]), *labels]), self.stdout)
        for name, match_count in tags.count_matches().items():
            print(f"{escape_cell(name)}: {match_count:,} of {len(tags.queries):,} images fit", file=sys.stderr)


def _print_write_result(title: str, result: WriteResult, file: TextIO) -> None:
    summary = f"{title}: {result.changed:,} changed, {result.unchanged:,} unchanged"
    if result.problems:
        summary += f", {len(result.problems):,} skipped"
    print(summary, file=file)


class TrustCommand(Command):
    """Estimate a concept's precision and the number of images that it misses, from a sample that you label.

    The first run writes the sample to --marks. Enter yes or no in each row of that table, and run the command again.

    --size is from 10 to 2,000. Duplicates count once, and the concept's labelled images are excluded. Edit only the
    column `fits`. The table may be sorted, and the directory moved or changed: the estimate describes the directory
    at the time of sampling. The table is rejected if a row is missing, if over half of its images are absent, or if
    the concept differs.
    """

    name = "trust"

    @staticmethod
    @override
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        add_directories_argument(parser)
        parser.add_argument("--concept", required=True, metavar="FILE|HUB_ID", help="a saved concept")
        parser.add_argument("--marks", type=Path, required=True, metavar="FILE", help="the table, such as marks.csv")
        parser.add_argument("--html", type=Path, metavar="FILE", help="write numbered thumbnails of the sample")
        parser.add_argument("--size", type=int, metavar="N", help=f"the sample size (default: {_DEFAULT_SAMPLE_SIZE})")
        parser.add_argument("--seed", type=int, metavar="N", help=f"the random seed (default: {_DEFAULT_SAMPLE_SEED})")
        add_model_argument(parser)
        parser.add_argument("--json", action="store_true", help="print the estimate, or the new sample, as JSON")

    @property
    def _sample_size(self) -> int:
        return _DEFAULT_SAMPLE_SIZE if self.args.size is None else self.args.size

    @property
    def _seed(self) -> int:
        return _DEFAULT_SAMPLE_SEED if self.args.seed is None else self.args.seed

    @override
    def run(self) -> None:
        from latentlang.data.table_writing import validate_table_path
        from latentlang.models.few_shot.concept import Concept
        from latentlang.search.annotation_sheet import parse_sheet, read_sheet_table
        from latentlang.search.concept_spec import resolve_pipeline
        from latentlang.search.library import Library
        from latentlang.search.precision_estimation import validate_sample_arguments
        from latentlang.utils.manifest import FileKind, check_overwrite

        # Validate every argument before `Library` starts the slow encoding.
        args = self.args
        concept = Concept.load(args.concept)
        validate_sample_arguments(concept, self._sample_size)
        table = read_sheet_table(args.marks) if args.marks.exists() else None
        sheet = parse_sheet(table) if table and table.find_column("sample") else None
        if table is None:
            validate_table_path(args.marks)
        if args.html:
            check_overwrite([args.html], FileKind.SEARCH_REPORT)
        pipeline = resolve_pipeline(args.model, concept, args.device)
        pipeline.validate_request(concept=concept)
        if sheet:
            self._validate_sheet(sheet, concept)

        library = Library(args.directories, pipeline)
        if table is None:
            self._create_sheet(library, concept)
            return
        if sheet:
            estimate = self._estimate_from_sheet(library, concept, sheet)
        else:
            estimate = self._estimate_from_legacy_sheet(library, concept, table)
        print_line(estimate.to_dict() if args.json else "\n".join(estimate.format_sentences()), self.stdout)

    def _validate_sheet(self, sheet: AnnotationSheet, concept: Concept) -> None:
        """Raise `ValueError` if `sheet` was drawn for another concept, or with another `--size` or `--seed`."""
        from latentlang.search.precision_estimation import compute_concept_checksum

        args = self.args
        hint = "Pass a new file as --marks to draw another sample"
        if sheet.record.concept_checksum != compute_concept_checksum(concept):
            raise ValueError(
                f"{args.marks}: this sample is of another concept, or {args.concept} has changed since. {hint}"
            )
        for name, requested, recorded in (
            ("size", args.size, sheet.record.size),
            ("seed", args.seed, sheet.record.seed),
        ):
            if requested not in (None, recorded):
                raise ValueError(
                    f"{args.marks}: this sample was drawn with --{name} {recorded}, not {requested}. {hint}"
                )

    def _write_report(self, library: Library, concept: Concept, queries: list[Query]) -> None:
        from latentlang.search.report import write_sample_report

        if self.args.html:
            write_sample_report(self.args.html, str(concept.name), queries, library.get_image)

    def _create_sheet(self, library: Library, concept: Concept) -> None:
        from latentlang.search.annotation_sheet import save_sample
        from latentlang.search.precision_estimation import draw_sample

        sheet_path = self.args.marks
        sample = draw_sample(library, concept, self._sample_size, self._seed)
        self._write_report(library, concept, sample.queries)
        save_sample(sheet_path, library, sample, self._sample_size, self._seed)
        message = f"Write yes or no under fits in the {len(sample.queries)} rows of {sheet_path}, and run this again"
        print_line({"queries": sample.queries} if self.args.json else message, self.stdout)

    def _estimate_from_sheet(
        self, library: Library, concept: Concept, sheet: AnnotationSheet
    ) -> PrecisionRecallEstimate:
        from latentlang.search.annotation_sheet import locate_sampled_images, read_sheet_labels, restore_sample

        queries = [query for query in locate_sampled_images(sheet, library) if query is not None]
        if len(queries) == len(sheet.images):
            self._write_report(library, concept, queries)
        elif self.args.html:
            logger.warning("--html %s is not written, because sampled images are missing", self.args.html)
        positions = [image.position for image in sheet.images]
        sample = restore_sample(sheet)
        labels = read_sheet_labels(sheet.table)
        return sample.estimate(dict(zip(positions, labels, strict=True)))

    def _estimate_from_legacy_sheet(self, library: Library, concept: Concept, table: Table) -> PrecisionRecallEstimate:
        """Return the estimate for a table without the `sample` column, whose sample must be drawn again."""
        from latentlang.search.annotation_sheet import match_legacy_rows, read_sheet_labels
        from latentlang.search.precision_estimation import draw_sample

        sample = draw_sample(library, concept, self._sample_size, self._seed)
        queries = match_legacy_rows(table, library, sample)
        self._write_report(library, concept, sample.queries)
        labels = read_sheet_labels(table)
        return sample.estimate(dict(zip(queries, labels, strict=True)))


class ExportCommand(Command):
    """Export saved concepts or classes as a model that pipeline("image-classification") runs without this package.

    --classes fits without unlabelled images, so to reproduce the predictions of `find`, export the concept that it
    saved. A second export deletes the files that only the first one used, such as model.onnx.
    """

    name = "export"

    @staticmethod
    @override
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        add_saved_concept_arguments(parser)
        parser.add_argument("--output_dir", type=Path, required=True, metavar="DIR", help="the output directory")
        trust_help = "the output of `latentlang trust --json`, for the model card"
        add_list_argument(parser, "--trust", type=Path, default=[], metavar="FILE", help=trust_help)
        parser.add_argument("--onnx", action="store_true", help="also write model.onnx, for ONNX Runtime")
        add_model_argument(parser)

    @override
    def run(self) -> None:
        from latentlang.search.export import export
        from latentlang.search.precision_estimation import PrecisionRecallEstimate

        args = self.args
        estimates = [PrecisionRecallEstimate.load(path) for path in args.trust]
        export(
            args.concept,
            args.output_dir,
            args.model,
            classes=args.classes,
            estimates=estimates,
            device=args.device,
            onnx=args.onnx,
        )
        print_line(str(args.output_dir), self.stdout)
