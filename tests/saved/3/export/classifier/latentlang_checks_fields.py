"""How a field's name and an empty value are read, the same way in a file and in a pipeline's dict."""

import math
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

CONTENT = ("title", "text", "images")  # of a document
OTHER_NAMES = {"images": ("image", "file_name"), "image": ("file_name",), "label": ("labels",)}


def folded(name: Any) -> str:
    return str(name).strip().casefold()


def names_for(field: str, names: Iterable[Any]) -> list[Any]:
    """Those of `names` that spell the field, or else one of its other names."""
    names = list(names)
    spellings = (folded(field), *OTHER_NAMES.get(field, ()))
    return next(filter(None, ([name for name in names if folded(name) == spelling] for spelling in spellings)), [])


def is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    is_pandas_gap = type(value).__name__ == "NAType"
    return value is None or is_pandas_gap or (isinstance(value, float) and math.isnan(value))


def refuse_unknown(given: Iterable[Any], known: Iterable[str], kind: str) -> None:
    known = list(known)
    if unknown := [name for name in given if name not in known]:
        close = "".join(f" Did you mean {name!r}?" for name in get_close_matches(str(unknown[0]), known, 1))
        raise ValueError(f"Unknown {kind} {unknown[0]!r}.{close} Choose from: {', '.join(known)}")
