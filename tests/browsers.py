"""The browser that the tests drive."""

import shutil

import pytest

# The headless shell has the same engine, and does not draw a window's toolbars for each page.
CHROMIUM_PATH = shutil.which("chromium-headless-shell") or shutil.which("chromium")
needs_chromium = pytest.mark.skipif(not CHROMIUM_PATH, reason="needs chromium-headless-shell or chromium on PATH")
