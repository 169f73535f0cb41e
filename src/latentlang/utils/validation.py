"""Input validation, error formatting, and the names that files, pipeline inputs and outputs share."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

MAX_LISTED_ERRORS = 50
NO_CLASS_NAME = "none of these"  # reserved for the images of no class
DOCUMENT_FIELDS = ("title", "text", "images")
FIELD_ALIASES = {"images": ("image", "file_name"), "image": ("file_name",), "label": ("labels",)}

# A leading sign starts a formula unless the whole cell is a number.
_FORMULA_PATTERN = re.compile(r"\s*([=@]|[+-](?![\d.]*(e[+-]?\d+)?$))", re.IGNORECASE)


def format_errors(messages: Sequence[str]) -> str:
    """Join error messages, one per line, so that the user can fix all of them before the next run.

    Args:
        messages: The messages. Those after the first `MAX_LISTED_ERRORS` are only counted.

    Returns:
        A single message unchanged, or several under a line that gives their count.
    """
    if len(messages) == 1:
        return messages[0]
    lines = [f"{len(messages)} problems:", *messages[:MAX_LISTED_ERRORS]]
    if len(messages) > MAX_LISTED_ERRORS:
        lines.append(f"and {len(messages) - MAX_LISTED_ERRORS} more")
    return "\n  ".join(lines)


@contextmanager
def add_error_context(context: str) -> Iterator[None]:
    """Prefix the message of any `ValueError` that the block raises.

    Args:
        context: The location of the invalid input, such as a file name or a row number.
    """
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{context}: {error}") from None


def validate_choices(values: Iterable[Any], choices: Iterable[str], value_type: str) -> None:
    """Check that every value is one of the allowed choices.

    Args:
        values: The values to check.
        choices: The allowed values.
        value_type: The noun for a value in the error message, such as "config key".

    Raises:
        ValueError: A value is not in `choices`. The message suggests the most similar choice.
    """
    choices = list(choices)
    for value in values:
        if value not in choices:
            similar_choices = get_close_matches(str(value), choices, n=1)
            suggestion = f" Did you mean {similar_choices[0]!r}?" if similar_choices else ""
            raise ValueError(f"Unknown {value_type} {value!r}.{suggestion} Choose from: {', '.join(choices)}")


def normalize_field_name(name: Any) -> str:
    """Normalize a field name for comparison.

    Args:
        name: A column name or a dictionary key.

    Returns:
        The name as a case-folded string without surrounding whitespace.
    """
    return str(name).strip().casefold()


def match_field_names(field: str, names: Iterable[Any]) -> list[Any]:
    """Find the column names or keys that refer to a field.

    Args:
        field: The canonical field name.
        names: The candidate names.

    Returns:
        The names that normalize to `field`, or else to the first of its `FIELD_ALIASES` that has a match.
    """
    names = list(names)
    for alias in (normalize_field_name(field), *FIELD_ALIASES.get(field, ())):
        matches = [name for name in names if normalize_field_name(name) == alias]
        if matches:
            return matches
    return []


def is_missing(value: Any) -> bool:
    """Check whether a field has no value.

    Args:
        value: A table cell or a dictionary value.

    Returns:
        True for `None`, NaN, `pandas.NA` and a blank string.
    """
    if isinstance(value, str):
        return not value.strip()
    is_pandas_na = type(value).__name__ == "NAType"
    return value is None or is_pandas_na or (isinstance(value, float) and math.isnan(value))


def escape_spreadsheet_formula(cell: str) -> str:
    """Prevent a spreadsheet application from evaluating user-supplied text.

    Args:
        cell: The text of a CSV cell.

    Returns:
        `cell`, prefixed with an apostrophe if it would be parsed as a formula.
    """
    return f"'{cell}" if _FORMULA_PATTERN.match(cell) else cell
