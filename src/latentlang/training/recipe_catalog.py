"""The index of built-in recipes and studies. It does not import torch, so that `--help` can list them quickly."""

from importlib.resources import files

BUILT_IN_RECIPE_DIRECTORY = files("latentlang.hub_configs")


def list_recipe_names(studies: bool = False) -> list[str]:
    """List the built-in recipes.

    Args:
        studies: Whether to list the studies instead of the training recipes.

    Returns:
        The names, sorted.
    """
    return sorted(_read_built_in_recipes(studies))


def list_recipe_summaries(studies: bool = False) -> list[str]:
    """Describe the built-in recipes for `--help`.

    Args:
        studies: Whether to describe the studies instead of the training recipes.

    Returns:
        One line per recipe, sorted: its name, and the first sentence of the comment that opens its file.
    """
    summaries = []
    for name, text in sorted(_read_built_in_recipes(studies).items()):
        comment = text.partition("\n")[0].removeprefix("# ")
        first_sentence = comment.replace("et al. ", "et al ").partition(". ")[0].rstrip(".")
        summaries.append(f"{name:<20}{first_sentence}")
    return summaries


def _read_built_in_recipes(studies: bool) -> dict[str, str]:
    """Return the YAML text of each study, or of each training recipe, by name."""
    texts = {}
    for file in BUILT_IN_RECIPE_DIRECTORY.iterdir():
        if not file.name.endswith(".yaml"):
            continue
        text = file.read_text("utf-8")
        is_study = "\nstudy:" in text
        if is_study == studies:
            texts[file.name.removesuffix(".yaml")] = text
    return texts
