"""Learning with language and images. Importing the package registers its Auto classes and pipelines."""

from importlib import import_module
from pathlib import Path

import lazy_loader
from wrapt import register_post_import_hook

__version__ = "0.4.0"

SHAPEWORLD_MODEL = str(Path(__file__).parent / "shapeworld_model")
PHOTOS_MODEL = str(Path(__file__).parent / "photos_model")

# transformers takes seconds to import, and neither `--help` nor the data generator needs it.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ += ["PHOTOS_MODEL", "SHAPEWORLD_MODEL"]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


register_post_import_hook(lambda _: import_module("latentlang.models.auto"), "transformers")
