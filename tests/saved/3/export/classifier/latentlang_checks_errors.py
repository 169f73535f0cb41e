"""Saying where errors came from."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

MOST_LISTED = 50


def listed(problems: Sequence[str]) -> str:
    """One on each line, so that all can be mended before the next run."""
    if len(problems) == 1:
        return problems[0]
    more = [f"and {len(problems) - MOST_LISTED} more"] if len(problems) > MOST_LISTED else []
    return "\n  ".join([f"{len(problems)} problems:", *problems[:MOST_LISTED], *more])


@contextmanager
def blaming(origin: str) -> Iterator[None]:
    """Put a file or a row before the message of any ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from None
