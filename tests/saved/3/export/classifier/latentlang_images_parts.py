"""Names for parts of a file, as media fragments: `scan.tif#page=2`, `fade.gif#frame=2&xywh=percent:10,20,30,40`."""

import os
import re
from dataclasses import dataclass

_FIELD = r"(?:page|frame|xywh)=[^#&/\\]*"
_FRAGMENT = re.compile(rf"{_FIELD}(?:&{_FIELD})*")


@dataclass(frozen=True)
class Part:
    file: str
    number: int = 1  # of the page or frame, from 1
    unit: str = "page"  # or "frame"
    xywh: str | None = None  # as it was typed. `split_box` reads it

    @property
    def name(self) -> str:
        """Without the box. A first page has its file's plain name."""
        return self.file if self.number == 1 else f"{self.file}#{self.unit}={self.number}"


def parse_part(source: str | os.PathLike[str]) -> Part:
    """A file whose name really holds `#` is that file."""
    name = os.fspath(source)
    file, _, fragment = name.rpartition("#")
    if not (file and _FRAGMENT.fullmatch(fragment)) or os.path.lexists(name):
        return Part(name)
    pairs = [field.split("=", 1) for field in fragment.split("&")]
    is_repeated = len(fields := dict(pairs)) < len(pairs)
    xywh = fields.pop("xywh", None)
    if is_repeated or len(fields) > 1:
        raise ValueError(f"cannot read {name}: give at most one page or frame, and one box")
    unit, number = next(iter(fields.items()), ("page", "1"))
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", number):
        raise ValueError(f"cannot read {name}: a {unit} is a whole number, and the first is 1")
    return Part(file, int(number), unit, xywh)
