"""Extraction of the code examples from the README and the docs."""

import re
import shlex
from pathlib import Path

README = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
README_PHOTO_SECTION = re.search(r"^## Find photographs\n.*?(?=^## )", README, re.S | re.M)[0]


def extract_examples(page, languages=("python", "bash")):
    """Return the language and the code of each fenced block in `languages`. By default, those that the tests run."""
    return re.findall(rf"```({'|'.join(languages)})\n(.*?)```", page, re.S)


def extract_commands(code):
    """Return the arguments of each command of a shell example, with the `# >` comments below it."""
    lines = re.findall(r"^([^#\n].*)\n((?:# > .*\n)*)", code.replace("\\\n", ""), re.M)
    return [(shlex.split(line, comments=True), comments) for line, comments in lines]


def assert_documented_output(code, output):
    """Assert that each `# >` comment in `code` occurs in `output`. In a comment, `...` matches any text."""
    for line in re.findall(r"^# > (.*)", code, re.M):
        pattern = ".*".join(map(re.escape, " ".join(line.split()).split("...")))
        assert re.search(pattern, " ".join(output.split())), output
