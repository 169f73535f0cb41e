"""Scoring every image of a library: ranking for one concept, with top-k pruning, and tags for several."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple, Self

import torch
from torch.nn import functional as F

from latentlang.image_io.loading import hash_image, hash_image_file_metadata
from latentlang.image_io.sources import parse_media_fragment
from latentlang.models.few_shot.abstention import ABSTENTION_MESSAGES, AbstentionReason, ScoreOutput
from latentlang.models.few_shot.concept import Concept
from latentlang.models.few_shot.inputs import SCORING_BATCH_SIZE, EmbeddingSet
from latentlang.models.few_shot.processing_few_shot import compute_class_probabilities
from latentlang.pipelines.base import Prediction
from latentlang.pipelines.few_shot_concept import FewShotConceptPipeline

from .sources import PathList
from .tagging import TaggedFile, get_absolute_path

FIRST_BATCH_SIZE = 512  # of a pruned search. Each later batch is at most twice the previous one
MIN_PRUNING_IMAGE_COUNT = 4096


def validate_top(top: int | None) -> None:
    """Raise `ValueError` unless `top` is None or positive.

    Args:
        top: The maximum number of results.
    """
    if top is not None and top < 1:
        raise ValueError(f"top must be 1 or more, not {top}")


def score_top_candidates(
    pipeline: FewShotConceptPipeline, concept: Concept, embedding_set: EmbeddingSet, top: int | None
) -> tuple[torch.Tensor, ScoreOutput]:
    """Score a subset of the images that is guaranteed to contain the `top` highest logits.

    Images are scored in descending order of an upper bound on their logit, until no remaining bound reaches the
    `top`-th highest logit so far. If the set is small or the model has no bounds, every image is scored.

    Args:
        pipeline: The pipeline that scores.
        concept: A fitted concept.
        embedding_set: The images.
        top: The number of results needed, or None for all.

    Returns:
        The scored rows of `embedding_set`, of shape `(candidate_count,)`, and their scores in the same order.
    """
    can_prune = top is not None and len(embedding_set) > max(MIN_PRUNING_IMAGE_COUNT, 4 * top)
    upper_bounds = pipeline.model.compute_upper_bounds(concept, embedding_set) if can_prune else None
    if upper_bounds is None or top is None:
        rows = torch.arange(len(embedding_set))
        return rows, pipeline.score_images(concept, embedding_set, rows)

    # A positive annotation overrides the model's logit, so the bound does not hold for its image.
    positive_digests = [annotation.digest for annotation in concept.annotations if annotation.is_positive]
    present_digests = [digest for digest in positive_digests if digest in embedding_set.row_by_digest]
    upper_bounds[embedding_set.get_rows(present_digests)] = torch.inf

    row_batches, outputs = [], []
    rows = upper_bounds.topk(max(FIRST_BATCH_SIZE, top)).indices
    while len(rows):
        rows = rows.sort().values  # for sequential disk reads
        row_batches.append(rows)
        outputs.append(pipeline.score_images(concept, embedding_set, rows))
        upper_bounds[rows] = -torch.inf
        min_top_logit = ScoreOutput.concatenate(outputs).logits[0].topk(top).values[-1]
        remaining_count = int((upper_bounds >= min_top_logit).sum())
        rows = upper_bounds.topk(min(2 * len(rows), remaining_count)).indices
    return torch.cat(row_batches), ScoreOutput.concatenate(outputs)


def compute_sort_keys(output: ScoreOutput, is_multiclass: bool, is_open_set: bool) -> torch.Tensor:
    """Compute the confidence by which images are ranked. Those on which the model abstains come last.

    Images that are assigned to no class follow those that have one, in ascending probability of "no class".

    Args:
        output: The scores, with logits of shape `(class_count, image_count)`. A binary concept has one row.
        is_multiclass: Whether the rows are mutually exclusive classes.
        is_open_set: Whether the model has an implicit "no class" logit of 0.

    Returns:
        Keys of shape `(image_count,)`, which are highest for the first rank.
    """
    logits = output.logits.double()
    max_logits, best_classes = logits.max(0)
    sort_keys = max_logits
    if is_multiclass:
        no_class_logit = logits.new_tensor(0 if is_open_set else -torch.inf)
        log_normalizers = torch.logaddexp(logits.logsumexp(0), no_class_logit)
        sort_keys = (max_logits - log_normalizers).exp()
        if is_open_set:
            no_class_probabilities = (-log_normalizers).exp()
            sort_keys = sort_keys.where(max_logits >= 0, -no_class_probabilities)
    is_abstention = output.reasons.gather(0, best_classes[None])[0] > 0
    return sort_keys.masked_fill(is_abstention, -torch.inf)


class TagScores(NamedTuple):
    """The predictions of several concepts. Each tensor has the shape `(image_count, name_count)`.

    Attributes:
        scores: The probabilities, which are 0.5 where the model abstains.
        matches: Whether each name is predicted for each image.
        reasons: The `AbstentionReason`, or 0 where the model does not abstain.
    """

    scores: torch.Tensor
    matches: torch.Tensor
    reasons: torch.Tensor


def score_concepts(pipeline: FewShotConceptPipeline, concepts: list[Concept], embedding_set: EmbeddingSet) -> TagScores:
    """Score every image against several concepts in one pass over the embeddings.

    Args:
        pipeline: The pipeline that scores.
        concepts: Fitted concepts.
        embedding_set: The images.

    Returns:
        One row per row of `embedding_set`, and one column per binary concept or class.
    """
    outputs_by_concept: list[list[ScoreOutput]] = [[] for _ in concepts]
    # Every concept scores a batch before the next is read, so the disk is read once.
    for rows in torch.arange(len(embedding_set)).split(SCORING_BATCH_SIZE):
        for concept, outputs in zip(concepts, outputs_by_concept, strict=True):
            outputs.append(pipeline.score_images(concept, embedding_set, rows)._replace(boxes=None))
    concept_scores = [
        _compute_tag_scores(ScoreOutput.concatenate(outputs), bool(concept.class_names), pipeline.model.is_open_set)
        for concept, outputs in zip(concepts, outputs_by_concept, strict=True)
    ]
    return TagScores(*(torch.cat(tensors, dim=1) for tensors in zip(*concept_scores, strict=True)))


def _compute_tag_scores(output: ScoreOutput, is_multiclass: bool, is_open_set: bool) -> TagScores:
    logits, reasons = output.logits.double(), output.reasons.T
    if is_multiclass:
        probabilities = compute_class_probabilities(logits, is_open_set)
        scores = probabilities[:, :-1]  # the last column is "no class"
        matches = probabilities.argmax(1, keepdim=True) == torch.arange(len(logits))
    else:
        scores = logits.T.sigmoid()
        matches = scores > 0.5
    return TagScores(scores.masked_fill(reasons > 0, 0.5), matches & (reasons == 0), reasons)


@dataclass
class Tags:
    """The result of `Library.tag`: the names that match each image.

    Attributes:
        names: The name of each binary concept or class.
        queries: The path or row index of each image.
        predictions: The scores, with one row per query and one column per name.
        searched_paths: The searched directories and files, or None if the queries are row indices.
        digests: The content digest of each image when it was searched.
        metadata_hashes: The hash of each file's path, size and times when it was searched, or None for row indices.
    """

    names: list[str]
    queries: Sequence[str | int]
    predictions: TagScores = field(repr=False)
    searched_paths: PathList | None
    digests: list[bytes] = field(repr=False)
    metadata_hashes: list[bytes | None] | None = field(repr=False)

    def count_matches(self) -> dict[str, int]:
        """Count the matching images.

        Returns:
            The count for each name.
        """
        return dict(zip(self.names, self.predictions.matches.sum(0).tolist(), strict=True))

    def add_unmatched_names(self, names: Sequence[str]) -> Self:
        """Append names that match no image, so that `write_keywords` and `write_links` remove them.

        Args:
            names: Names that are not in `self.names`.

        Returns:
            The extended copy.
        """
        predictions = TagScores(*(F.pad(tensor, (0, len(names))) for tensor in self.predictions))
        return replace(self, names=[*self.names, *names], predictions=predictions)

    def iter_labels(self) -> Iterator[list[str]]:
        """Iterate over the images in the order of `queries`.

        Yields:
            The names that match the image.
        """
        for image_matches in self.predictions.matches.tolist():
            yield list(compress(self.names, image_matches))

    def to_results(self) -> list[Prediction]:
        """Convert the tags to JSON-serializable rows.

        Returns:
            `{"query", "labels"}` for each image, with a `reason` if the model abstains for any name.
        """
        results: list[Prediction] = [
            {"query": query, "labels": labels} for query, labels in zip(self.queries, self.iter_labels(), strict=True)
        ]
        reasons = self.predictions.reasons.amax(1)
        for index in reasons.nonzero()[:, 0].tolist():
            results[index]["reason"] = ABSTENTION_MESSAGES[AbstentionReason(int(reasons[index]))]
        return results

    def group_by_file(self) -> tuple[dict[str, TaggedFile], list[str]]:
        """Combine the matches of each file's pages, and exclude files that have changed since the search.

        Returns:
            The matches of each unchanged file by absolute path, and a message for each changed file.
        """
        require_file_source(self.searched_paths)
        tagged_files: dict[str, TaggedFile] = {}
        problems: dict[str, str] = {}
        for index, labels in enumerate(self.iter_labels()):
            query = str(self.queries[index])
            file_name = parse_media_fragment(query).path
            path = get_absolute_path(file_name)
            if change := self._detect_file_change(index):
                problems[path] = f"{path} is skipped: {change} since it was searched"
            tagged_file = tagged_files.setdefault(path, TaggedFile())
            tagged_file.matching_names.update(labels)
            tagged_file.is_complete |= file_name == query
        unchanged_files = {path: file for path, file in tagged_files.items() if path not in problems}
        return unchanged_files, list(problems.values())

    def _detect_file_change(self, index: int) -> str | None:
        """Return how the file of query `index` has changed, or None if its content is the same."""
        query = str(self.queries[index])
        metadata_hash = hash_image_file_metadata(query)
        if metadata_hash is None:
            return "it was renamed or deleted"
        if self.metadata_hashes and metadata_hash == self.metadata_hashes[index]:
            return None
        try:
            return None if hash_image(query) == self.digests[index] else "its content has changed"
        except ValueError:
            return "it has become unreadable"


def require_file_source(source: object) -> None:
    """Raise `ValueError` unless a library's images are files, which keywords and links require.

    Args:
        source: The library's source, or `Tags.searched_paths`.
    """
    if not isinstance(source, PathList):
        raise ValueError("Keywords and links require image files. For a dataset or in-memory images, write a table")
