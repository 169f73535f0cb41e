"""What the user has said of single images."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from .latentlang_images_boxes import Box

from .latentlang_concepts_limits import MOST_LOG_ODDS, Answers


class Mark(NamedTuple):
    digest: bytes | None  # of the image's content. Format 1 of a concept's file kept none
    fits: bool
    box: Box | None = None
    label: str | None = None  # the class that it is an example of


def verdicts(marks: Iterable[Mark], label: str | None = None) -> dict[bytes, bool]:
    """Whether each marked image fits, or is of the class `label`. A No on a box is not about the whole image."""
    marks = [mark for mark in marks if mark.fits or not mark.box]
    if label is None:
        return {mark.digest: mark.fits for mark in marks if mark.digest}
    of_others = {mark.digest: False for mark in marks if mark.digest and not mark.box}
    return of_others | {mark.digest: True for mark in marks if mark.digest and mark.label == label}


def obeying(answers: Answers, said: Sequence[dict[bytes, bool]], digests: Sequence[Sequence[bytes]]) -> Answers:
    """With the user's word in place of the model's. Each row of the answers has its verdicts and its images."""
    marked = [
        (row, column, MOST_LOG_ODDS if known[digest] else -MOST_LOG_ODDS)
        for row, (known, images) in enumerate(zip(said, digests, strict=True))
        if known
        for column, digest in enumerate(images)
        if digest in known
    ]
    if not marked:
        return answers
    rows, columns, log_odds = map(torch.tensor, zip(*marked, strict=True))
    logits = answers.logits.index_put((rows, columns), log_odds)
    return answers._replace(logits=logits.where(answers.reasons == 0, answers.logits))
