"""Virtual environments that contain only the packages in a card's `pip install` command."""

import re
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement


def _resolve_dependencies(package_names):
    distributions, queue = {}, [(name, "") for name in package_names]
    for name, extra in queue:
        distributions[name] = distribution(name)
        for requirement in map(Requirement, distributions[name].requires or []):
            if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
                queue += {(requirement.name, extra) for extra in ("", *requirement.extras)} - set(queue)
    return distributions.values()


def create_environment(package_names, directory):
    """Return the interpreter of a new environment that links to these installed packages and their dependencies."""
    venv.create(directory, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
    for package in _resolve_dependencies(package_names):
        for entry in set(re.findall(r"^(\w[^/,]*)", package.read_text("RECORD"), re.M)):
            if not (site_packages / entry).exists():
                (site_packages / entry).symlink_to(package.locate_file(entry))
    return directory / "bin/python"


def parse_requirements(card):
    return tuple(re.search(r"pip install ([\w -]+)", card)[1].split())


def extract_snippet(card):
    return re.search(r"```python\n(.*?)```", card, re.S)[1]
