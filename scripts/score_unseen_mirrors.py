"""Print the accuracy on the built-in test episodes whose concept is absent from training, even in mirrored form."""

import argparse

import datasets

from latentlang.data.shapeworld.builder import load_shapeworld
from latentlang.data.shapeworld.concepts import SpatialConcept
from latentlang.evaluation.evaluate import encode_split, evaluate_split
from latentlang.models.auto import load_model


def get_canonical_forms(split: datasets.Dataset) -> list[object]:
    """Return each episode's concept, in a form that is equal for "A is above B" and "B is below A"."""
    concepts = filter(None, map(SpatialConcept.parse, split["description"]))
    return [concept.canonical_form for concept in concepts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    args = parser.parse_args()
    splits = load_shapeworld()
    train_forms = set(get_canonical_forms(splits["train"]))
    test_forms = get_canonical_forms(splits["test"])
    episodes = splits["test"].select([row for row, form in enumerate(test_forms) if form not in train_forms])
    for path in args.models:
        metrics, _ = evaluate_split(encode_split(episodes, *load_model(path)))
        print(f"{path}: {metrics['accuracy']:.2%} of {len(episodes)} episodes")


if __name__ == "__main__":
    main()
