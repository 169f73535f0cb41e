"""The cross-validated prediction of each of the user's labels, and the reports that are derived from them."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from latentlang.models.few_shot.concept import Concept
from latentlang.models.photos.quality import compute_confusion_matrix

from .drafts import Label, get_annotation_digests, get_annotation_label, list_labels


class HeldOutPrediction(NamedTuple):
    """The prediction for a labelled image by a classifier that was fitted without that label.

    Attributes:
        digest: The hash of the image's content, for `Library.find_query`.
        label: The user's label.
        predicted_label: The classifier's label.
        margin: The output for `predicted_label` minus that for `label`, which is 0 if they agree.
    """

    digest: bytes
    label: Label
    predicted_label: Label
    margin: float


class LearningCurvePoint(NamedTuple):
    """An element of the result of `Library.compute_learning_curve`.

    Attributes:
        label_count: The number of labels, counted from the oldest.
        accuracy: The `expected_accuracy` of a concept with those labels, which is estimated by cross-validation.
    """

    label_count: int
    accuracy: float


@dataclass
class CrossValidationReport:
    """The result of `Library.cross_validate`.

    Attributes:
        labels: The class names and None, or True and False for a binary concept.
        predictions: One for each label that has no near-duplicate with the same label, which would reveal it.
        accuracy: The concept's `expected_accuracy`, or None if there are too few labels to measure it.
    """

    labels: list[Label]
    predictions: list[HeldOutPrediction]
    accuracy: float | None

    @classmethod
    def from_fitted_draft(cls, concept: Concept) -> Self:
        """Read the held-out outputs that fitting left in a concept's `state`.

        Args:
            concept: A result of `Library.fit_draft`.

        Returns:
            The result, which has no predictions if the model does not cross-validate.
        """
        labels = list_labels(concept)
        if "held_out_rows" not in concept.state:
            return cls(labels, [], None)
        outputs = concept.state["held_out_outputs"].cpu()
        if not concept.class_names:
            outputs = torch.stack([outputs, torch.zeros_like(outputs)], 1)
        # The rows of a draft's `Clues.embeddings` are its annotations, and then a copy of each one that has a box.
        images = list(zip(get_annotation_digests(concept), concept.annotations, strict=True))
        images += [(digest, annotation) for digest, annotation in images if annotation.box]

        predictions = []
        for row, row_outputs in zip(concept.state["held_out_rows"].tolist(), outputs, strict=True):
            digest, annotation = images[row]
            label = get_annotation_label(concept, annotation)
            margin = float(row_outputs.max() - row_outputs[labels.index(label)])
            predictions.append(HeldOutPrediction(digest, label, labels[int(row_outputs.argmax())], margin))
        return cls(labels, predictions, concept.remarks.get("expected_accuracy"))

    def compute_confusion_matrix(self) -> list[list[int]]:
        """Count the predictions.

        Returns:
            A row for each of the user's labels and a column for each predicted label, in the order of `labels`.
        """
        pairs = [(self.labels.index(item.label), self.labels.index(item.predicted_label)) for item in self.predictions]
        targets, predictions = torch.tensor(pairs, dtype=torch.long).view(-1, 2).T
        return compute_confusion_matrix(targets, predictions, len(self.labels)).tolist()

    def select_predictions(self, label: Label, predicted_label: Label) -> list[HeldOutPrediction]:
        """List the images of one cell of the confusion matrix.

        Args:
            label: The user's label.
            predicted_label: The classifier's label.

        Returns:
            The predictions that have both.
        """
        cell = (label, predicted_label)
        return [prediction for prediction in self.predictions if (prediction.label, prediction.predicted_label) == cell]

    def find_suspect_labels(self) -> list[HeldOutPrediction]:
        """List the labels that the other labels contradict. Each is a mistake, or a difficult image.

        Returns:
            The predictions that differ from the user's label, by descending margin.
        """
        errors = [prediction for prediction in self.predictions if prediction.predicted_label != prediction.label]
        return sorted(errors, key=lambda prediction: -prediction.margin)
