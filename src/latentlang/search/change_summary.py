"""A sentence that summarizes the difference between two versions of a concept, for undo and redo."""

from collections import Counter

from latentlang.models.few_shot.concept import Annotation, Concept
from latentlang.utils.validation import NO_CLASS_NAME

from .drafts import get_annotation_digests


def summarize_change(old: Concept, new: Concept) -> str:
    """Describe an edit to the user's input. Fitted tensors are not compared.

    Args:
        old: A concept or draft before the edit.
        new: The same concept after it.

    Returns:
        A sentence in the past tense, without a full stop, or "" if the text, classes and annotations are equal.
    """
    if old.class_names != new.class_names:
        return _summarize_class_change(old, new)
    if old.user_description != new.user_description:
        return f"Set the words to “{new.user_description}”" if new.user_description else "Deleted the words"
    if old.without != new.without:
        return f"Excluded {_quote_names(new.without)}" if new.without else "Deleted the excluded words"
    return _summarize_annotation_change(old, new)


def _summarize_class_change(old: Concept, new: Concept) -> str:
    old_names, new_names = old.class_names or [], new.class_names or []
    removed_names = [name for name in old_names if name not in new_names]
    added_names = [name for name in new_names if name not in old_names]
    if removed_names and added_names:
        return f"Renamed the class {_quote_names(removed_names)} to {_quote_names(added_names)}"
    if not removed_names:
        return f"Added {_format_count(len(added_names), 'class', 'classes')}: {_quote_names(added_names)}"
    old_counts, new_counts = (Counter(annotation.label for annotation in version.annotations) for version in (old, new))
    if target_names := list(new_counts - old_counts):
        return f"Merged the class {_quote_names(removed_names)} into {_quote_names(target_names)}"
    label_count = _format_count(sum(old_counts[name] for name in removed_names), "label", "labels")
    return f"Removed the class {_quote_names(removed_names)} and its {label_count}"


def _summarize_annotation_change(old: Concept, new: Concept) -> str:
    old_annotations, new_annotations = _collect_annotations(old), _collect_annotations(new)
    added, removed = new_annotations - old_annotations, old_annotations - new_annotations
    if not added:
        return f"Removed the label of {_count_regions(removed)}" if removed else ""
    names = {_get_label_name(new, annotation) for annotation in added}
    if len(names) > 1:
        return f"Labelled {_count_regions(added)}"
    return f"Labelled {_count_regions(added)} “{names.pop()}”"


def _collect_annotations(concept: Concept) -> set[Annotation]:
    pairs = zip(concept.annotations, get_annotation_digests(concept), strict=True)
    return {annotation._replace(digest=digest) for annotation, digest in pairs}


def _get_label_name(concept: Concept, annotation: Annotation) -> str:
    if concept.class_names:
        return str(annotation.label) if annotation.is_positive else NO_CLASS_NAME
    return "Yes" if annotation.is_positive else "No"


def _count_regions(annotations: set[Annotation]) -> str:
    if all(annotation.box for annotation in annotations):
        return _format_count(len(annotations), "box", "boxes")
    return _format_count(len({annotation.digest for annotation in annotations}), "image", "images")


def _format_count(count: int, singular: str, plural: str) -> str:
    return f"{count:,} {singular if count == 1 else plural}"


def _quote_names(names: list[str] | list[str | None]) -> str:
    return ", ".join(f"“{name}”" for name in names)
