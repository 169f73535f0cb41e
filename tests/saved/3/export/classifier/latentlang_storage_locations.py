"""Where caches live, and whether a name could be on the Hub."""

import os
import re
from pathlib import Path

from huggingface_hub.constants import HF_HOME


def cache_folder(name: str, create: bool = True) -> Path:
    folder = Path(os.environ.get("LATENTLANG_CACHE") or Path(HF_HOME) / "latentlang").expanduser() / name
    if create:
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def is_hub_id(name: str | Path) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", Path(name).as_posix()))
