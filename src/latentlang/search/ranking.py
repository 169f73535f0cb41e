"""`Ranking`: the scores of a library's images as tensors, from which only the requested results are formatted."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import torch

from latentlang.models.few_shot.abstention import ABSTENTION_MESSAGES, AbstentionReason, ScoreOutput
from latentlang.models.few_shot.concept import Concept, get_label_overrides
from latentlang.models.few_shot.inputs import EmbeddingSet
from latentlang.pipelines.base import Prediction
from latentlang.pipelines.few_shot_concept import FewShotConceptPipeline

from .drafts import Label, list_labels


@dataclass(eq=False)
class Ranking:
    """The result of `Library.rank_images`.

    Attributes:
        pipeline: The pipeline that scored the images.
        concept: The fitted concept.
        queries: The path or row index of each image, by descending score.
        output: The scores, of shape (rows, image_count), in the order of `queries`.
        embedding_set: The library's distinct images.
        embedding_rows: The row in `embedding_set` of each query, of shape (image_count,).
    """

    pipeline: FewShotConceptPipeline = field(repr=False)
    concept: Concept
    queries: list[str | int] = field(repr=False)
    output: ScoreOutput = field(repr=False)
    embedding_set: EmbeddingSet = field(repr=False)
    embedding_rows: torch.Tensor = field(repr=False)

    @cached_property
    def _reasons(self) -> torch.Tensor:
        """The `AbstentionReason` of each image, of shape (image_count,)."""
        return self.output.reasons.gather(0, self.output.logits.max(0, keepdim=True).indices)[0]

    @cached_property
    def _label_indices(self) -> torch.Tensor:
        """The index in `list_labels` of each image's predicted label, of shape (image_count,)."""
        max_logits, label_indices = self.output.logits.max(0)
        is_negative = self._reasons > 0
        if not self.concept.class_names:
            is_negative |= max_logits <= 0
        elif self.pipeline.model.is_open_set:
            is_negative |= max_logits < 0
        return label_indices.masked_fill(is_negative, len(self.output.logits))

    def count_labels(self) -> dict[Label, int]:
        """Count the images of each predicted label. A labelled image has the user's label.

        Returns:
            The count for each class name and for None, or for True and False. An abstention counts for the last key.
        """
        labels = list_labels(self.concept)
        return dict(zip(labels, self._label_indices.bincount(minlength=len(labels)).tolist(), strict=True))

    def count_abstentions(self) -> dict[str, int]:
        """Count the images on which the model abstains.

        Returns:
            The count for each `reason` that occurs.
        """
        counts = enumerate(self._reasons.bincount().tolist())
        return {ABSTENTION_MESSAGES[AbstentionReason(reason)]: count for reason, count in counts if reason and count}

    def select_queries(self, label: Label) -> list[str | int]:
        """List the images of one predicted label.

        Args:
            label: A key of `count_labels`.

        Returns:
            Their queries, in rank order.
        """
        ranks = (self._label_indices == list_labels(self.concept).index(label)).nonzero()[:, 0]
        return [self.queries[rank] for rank in ranks.tolist()]

    def get_results(self, queries: Iterable[str | int] | None = None) -> list[Prediction]:
        """Format results as `Library.search` does.

        Args:
            queries: Elements of `queries`. By default, all of them.

        Returns:
            One result for each, in the given order.
        """
        ranks = list(range(len(self.queries))) if queries is None else self._find_ranks(list(queries))
        if not ranks:
            return []
        output = self.output.select_queries(torch.tensor(ranks))
        if output.boxes is None and self.concept.classifiers:  # `PriorScoreCache` does not localize
            rows = self.embedding_rows[ranks]
            output = output._replace(boxes=self.pipeline.score_images(self.concept, self.embedding_set, rows).boxes)
        results = self.pipeline.format_predictions(self.concept, output)
        for rank, result in zip(ranks, results, strict=True):
            result["query"] = self.queries[rank]
        return results

    def _find_ranks(self, queries: list[str | int]) -> list[int]:
        requested_queries = set(queries)
        rank_by_query = {query: rank for rank, query in enumerate(self.queries) if query in requested_queries}
        return [rank_by_query[query] for query in queries]

    def get_table_rows(self) -> list[Prediction]:
        """Format the result of every image for `write_hits`, with the origin of its label.

        Returns:
            The results in rank order, each with a `source` of "user" or "model".
        """
        labeled_digests = get_label_overrides(self.concept.annotations)
        results = self.get_results()
        for row, result in zip(self.embedding_rows.tolist(), results, strict=True):
            result["source"] = "user" if self.embedding_set.digests[row] in labeled_digests else "model"
        return results
