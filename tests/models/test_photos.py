"""Descriptions and examples in the shipped model, on synthetic features."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logit
from synthetic_photos import DISTRACTORS
from torch.nn import functional as F

import latentlang
from latentlang.models.photos.descriptions import RankedPhrase, _merge_partial_matches
from latentlang.models.photos.image_features import convert_boxes_to_patch_scores, convert_patch_scores_to_boxes
from latentlang.models.photos.query_parser import parse_query
from latentlang.models.photos.vocabulary import PhraseVocabulary, VocabularyEntry


def compute_logit_drops(synthetic, paths, description, negatives):
    before, after = (synthetic.search(paths, description=description, negatives=value) for value in (None, negatives))
    return {path: logit(before[path]["score"]) - logit(after[path]["score"]) for path in paths}


@pytest.mark.parametrize(
    ("match_count", "distractor_count"), [(5, 100), (30, 30), (90, 10), (300, 150), (64, 0), (0, 100)]
)
def test_description_and_examples_match_at_any_prevalence(synthetic, match_count, distractor_count):
    zebras, distractors = (
        synthetic.create_images("a zebra", match_count),
        synthetic.create_distractors(distractor_count),
    )
    results = synthetic.search(zebras + distractors, support=synthetic.create_images("a zebra", 4))
    matches = {path for path, result in results.items() if result["label"]}
    assert matches <= set(zebras) and len(matches) >= match_count - (
        not distractor_count
    )  # with no distractor, one match may be missed
    assert {result["description"] for result in results.values()} == {"a zebra"}
    assert synthetic.find_matches(zebras + distractors, description="a zebra") == set(zebras)


def test_hypernym_matches_its_hyponyms(synthetic):
    girls, distractors = synthetic.create_images("a girl", 3), synthetic.create_distractors(10)
    narrow, general = (
        synthetic.search(girls + distractors, description=description) for description in ("a girl", "a person")
    )
    assert all(general[girl]["score"] > narrow[girl]["score"] - 0.01 > 0.5 for girl in girls)
    assert not any(general[other]["label"] for other in distractors)


def test_plural_and_foreign_phrases_resolve_to_their_synonyms(synthetic):
    """A foreign phrase is modeled as the English vector plus a component orthogonal to the patch basis."""
    phrase_index, [person, red] = synthetic.model.phrase_index, synthetic.get_vectors(["a person", "something red"])
    noise = torch.randn(768, generator=torch.Generator().manual_seed(0))
    language = 0.3 * F.normalize(noise - phrase_index.basis.T @ (phrase_index.basis @ noise), dim=0)
    assert phrase_index.find_synonym("una persona", person + language) == phrase_index.vocabulary.phrase_ids["a person"]
    assert (
        phrase_index.find_synonym("a person who is red", person + 0.5 * red)
        != phrase_index.vocabulary.phrase_ids["a person"]
    )
    dogs, distractors = synthetic.create_images("a dog", 3), synthetic.create_distractors(10)
    one, several = (synthetic.search(dogs + distractors, description=description) for description in ("a dog", "dogs"))
    assert all(several[dog]["score"] >= one[dog]["score"] > 0.5 for dog in dogs)


def test_near_duplicates_count_once_in_examples_and_background(synthetic):
    [example, match], distractors = synthetic.create_images("a zebra", 2), synthetic.create_distractors(20)
    alone = synthetic.search([match, *distractors], support=[example])[match]["score"]
    assert synthetic.search([match, *distractors], support=[example, *synthetic.create_near_duplicates(example, 3)])[
        match
    ]["score"] == pytest.approx(alone, abs=0.01)
    frames = synthetic.create_near_duplicates(match, 30)
    assert synthetic.find_matches([match, *frames, *distractors], support=[example]) == {match, *frames}


def test_unrelated_examples_match_their_neighbors_with_a_note(synthetic):
    kinds = ("a zebra", "a rocket", "a banana")
    examples = [synthetic.create_images(kind, 1)[0] for kind in kinds]
    similar = [synthetic.create_near_duplicates(example, 1, noise=0.15)[0] for example in examples]
    results = synthetic.search(similar + synthetic.create_distractors(30), support=examples)
    assert {path for path, result in results.items() if result["label"]} == set(similar)
    assert "one or another" in results[similar[0]]["note"] and results[similar[0]]["description"] is None
    assert "share nothing" in latentlang.describe(examples, model=synthetic.pipeline)[0]["reason"]


def test_negative_lowers_similar_images_and_positive_keeps_the_description(synthetic):
    bicycles, motorbikes = (
        synthetic.create_images("a bicycle", 12),
        synthetic.create_images("a motorcycle", 4, small_object="a bicycle"),
    )
    paths = bicycles + motorbikes + (distractors := synthetic.create_distractors(30))
    assert synthetic.find_matches(paths, description="a bicycle") == {*bicycles, *motorbikes}
    [near_copy] = synthetic.create_near_duplicates(motorbikes[0], 1)
    drops = compute_logit_drops(synthetic, [*paths, near_copy], "a bicycle", negatives=motorbikes[:1])
    assert min(drops[path] for path in motorbikes[1:]) > max(drops[path] for path in bicycles)
    matches = synthetic.find_matches([*paths, near_copy], description="a bicycle", negatives=motorbikes[:1])
    assert set(bicycles) <= matches and near_copy not in matches
    widened_by_one = synthetic.search(paths, description="a bicycle", support=distractors[:1])
    assert all(widened_by_one[path]["label"] for path in [*bicycles, distractors[0]])
    saved_concept = latentlang.Library(paths, synthetic.pipeline).teach(support=bicycles[:2])
    assert (
        synthetic.search(paths, concept=saved_concept, support=distractors[:2])[distractors[0]]["description"]
        == saved_concept.description
    )
    assert (
        "true of 2 of the 4"
        in synthetic.search(paths, concept=saved_concept, support=distractors[:2])[distractors[0]]["note"]
    )


def test_examples_extend_a_description_to_similar_unlabeled_images(synthetic):
    horses, zebras, distractors = (
        synthetic.create_images("a horse", 5),
        synthetic.create_images("a zebra", 5),
        synthetic.create_distractors(30),
    )
    assert synthetic.find_matches(horses + zebras + distractors, description="a horse") == set(horses)
    with_examples = synthetic.find_matches(
        horses + zebras + distractors, description="a horse", support=synthetic.create_images("a zebra", 4)
    )
    assert with_examples == {*horses, *zebras}


def test_negative_box_lowers_the_images_that_show_its_content_most(synthetic):
    bicycles, mixed = synthetic.create_images("a bicycle", 12), synthetic.create_images("a bicycle and a motorcycle", 5)
    paths = bicycles + mixed[1:] + synthetic.create_distractors(30)
    assert synthetic.find_matches(paths, description="a bicycle") == {*bicycles, *mixed[1:]}
    negative_box = {"image": mixed[0], "box": [2 / 7, 2 / 7, 5 / 7, 5 / 7]}
    drops = compute_logit_drops(synthetic, paths, "a bicycle", negatives=negative_box)
    assert min(drops[path] for path in mixed[1:]) > max(drops[path] for path in bicycles) + 1
    assert set(bicycles) <= synthetic.find_matches(paths, description="a bicycle", negatives=negative_box)


def test_exclusion_remains_after_the_last_positive_is_relabeled(synthetic):
    [zebra], horses, distractors = (
        synthetic.create_images("a zebra", 1),
        synthetic.create_images("a horse", 3),
        synthetic.create_distractors(10),
    )
    saved_concept = latentlang.Library(horses + distractors, synthetic.pipeline).teach(support=zebra, without="a horse")
    assert saved_concept.description == "a zebra"
    assert synthetic.find_matches([zebra, *horses, *distractors], concept=saved_concept, negatives=zebra) == set(
        distractors
    )


def test_description_contrasts_examples_with_the_among_images(synthetic):
    for common, distinct in [("beach", "horse"), ("horse", "beach")]:
        examples, paths = synthetic.create_images("a beach and a horse", 4), synthetic.create_images(f"a {common}", 60)
        [best, *_] = latentlang.describe(examples, among=paths, model=synthetic.pipeline)
        assert distinct in best["description"] and common not in best["description"]


def test_boxed_examples_find_and_localize_a_small_object(synthetic):
    with_hats = [synthetic.create_images(scene, 1, "a hat", patch_index=40)[0] for scene in DISTRACTORS[:5]]
    examples = [
        {"image": path, "box": [1 / 7, 1 / 7, 2 / 7, 2 / 7]} for path in synthetic.create_images("a pizza", 3, "a hat")
    ]
    results = synthetic.search(with_hats + synthetic.create_distractors(60), support=examples)
    assert set(list(results)[:5]) == set(with_hats) and "hat" in results[with_hats[0]]["description"]
    assert results[next(iter(results))]["box"] == pytest.approx([5 / 7, 5 / 7, 6 / 7, 6 / 7], abs=1e-3)


def test_boolean_queries_combine_the_phrase_probabilities(synthetic):
    dogs, horses, both = (synthetic.create_images(kind, 3) for kind in ("a dog", "a horse", "a dog and a horse"))
    paths = dogs + horses + both + (distractors := synthetic.create_distractors(5))
    dog, horse = (synthetic.search(paths, description=description) for description in ("a dog", "a horse"))
    without = synthetic.search(paths, description="a dog without a horse")
    for path in paths:
        assert without[path]["score"] == pytest.approx(dog[path]["score"] * (1 - horse[path]["score"]), abs=0.01)
    assert without[dogs[0]]["reading"] == "[a dog] and not [a horse]"
    assert synthetic.find_matches(paths, description="a dog and a horse") == set(both)
    assert synthetic.find_matches(paths, description="a dog or a horse") == {*dogs, *horses, *both}
    assert synthetic.find_matches(paths, description="anything but a dog") == {*horses, *distractors}
    assert synthetic.find_matches(paths, support=[*synthetic.create_images("a dog", 3)], without="a horse") == set(dogs)


def test_classes_reject_outliers_and_report_cross_validated_accuracy(synthetic):
    elephants, outliers = synthetic.create_images("an elephant", 40), synthetic.create_distractors(20)
    classes = {"big": synthetic.create_images("an elephant", 4), "yellow": synthetic.create_images("a sunflower", 4)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(synthetic.pipeline.processor, "get_class_description", lambda *_: "")
        results = synthetic.search(elephants + outliers, classes=classes)
        ambiguous_results = synthetic.search(
            elephants, classes={"one": classes["big"], "two": synthetic.create_images("an elephant", 4)}
        )
    assert [results[path]["label"] for path in elephants + outliers] == ["big"] * 40 + [None] * 20
    assert [row["label"] for row in results.values()] == ["big"] * 40 + [None] * 20
    no_class_scores = [row["score"] for row in results.values()][40:]
    assert no_class_scores == sorted(no_class_scores) and results[elephants[0]]["expected_accuracy"] == 1
    assert (
        ambiguous_results[elephants[0]]["expected_accuracy"] < 0.9
        and "most often misclassified" in ambiguous_results[elephants[0]]["note"]
    )
    assert sum(result["score"] for result in ambiguous_results.values()) / 40 < 0.85


def test_class_with_examples_keeps_the_matches_of_its_name(synthetic):
    unlike_the_examples, distractors = (
        synthetic.create_images("a beach", 5, small_object="a dog"),
        synthetic.create_distractors(40),
    )
    paths = unlike_the_examples + synthetic.create_images("a dog", 10) + distractors
    classes = {"a dog": synthetic.create_images("a dog", 4), "a zebra": synthetic.create_images("a zebra", 4)}
    by_name, results = synthetic.find_matches(paths, description="a dog"), synthetic.search(paths, classes=classes)
    assert set(unlike_the_examples) < by_name == {path for path in paths if results[path]["label"]}
    assert sum(results[path]["label"] == "a dog" for path in by_name) >= len(by_name) - 1


def test_partial_match_is_merged_into_a_more_general_phrase():
    names = [
        RankedPhrase("a dog playing", 0.6, [0.9, 0.9, 0.2]),
        RankedPhrase("grass", 0.3, [0.9] * 3),
        RankedPhrase("dogs", 0.1, [0.9] * 3),
    ]
    assert {name.text: name.probability for name in _merge_partial_matches(names)} == pytest.approx(
        {"dogs": 0.7, "grass": 0.3}
    )


def test_description_lists_the_examples_that_it_matches(synthetic):
    [best, *_] = latentlang.describe(
        [*synthetic.create_images("a zebra", 5), *synthetic.create_distractors(1)], model=synthetic.pipeline
    )
    assert best["description"] == "a zebra" and [probability > 0.5 for probability in best["true_of"]] == [True] * 5 + [
        False
    ]
    assert best["note"].endswith("5 of the 6 examples: 1, 2, 3, 4, 5")


def test_differences_exclude_phrases_true_of_both_sets(synthetic, tmp_path):
    with_horse, without_horse = (
        synthetic.create_images("a beach and a horse", 10),
        synthetic.create_images("a beach", 80),
    )
    best, *distractors = latentlang.describe(
        with_horse + without_horse[:20],
        negatives=without_horse[20:],
        model=synthetic.pipeline,
        html=tmp_path / "a.html",
    )
    assert "horse" in best["description"] and (best["share"], best["share_of_negatives"]) == pytest.approx((1 / 3, 0))
    assert set(best["examples"]) < set(with_horse) and not any(
        result["description"] == "a beach" for result in distractors
    )
    assert "True of 33% of these images" in (tmp_path / "a.html").read_text()
    [nothing] = latentlang.describe(without_horse[:30], negatives=without_horse[30:], model=synthetic.pipeline)
    assert nothing["description"] is None and "chance" in nothing["reason"]


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ("a dog without a person", "[a dog] and not [a person]"),
        ("a man with no hat", "[a man] and not [hat]"),
        ("a dog but not a poodle or a pug", "[a dog] and not [a poodle] and not [a pug]"),
        ("a cat, a dog or a horse", "[a cat] or [a dog] or [a horse]"),
        ("a dog and a ball or a stick", "[a dog] and ([a ball] or [a stick])"),
        ("a beach with nobody", "[a beach] and not [person]"),
        ("a car that isn't red", "[a car] and not [a red car]"),
        ("cars but not orange", "[cars] and not [orange cars]"),
        ("a dog with no collar running on grass", "[a dog running on grass] and not [collar]"),
        ("a man without a hat on the beach", "[a man on the beach] and not [a hat]"),
        ("a dog without a ball in its mouth", "[a dog] and not [a ball in its mouth]"),
        ("a man without a dog running on grass", "[a man] and not [a dog running on grass]"),
        ("a street with no snow on the road", "[a street] and not [snow on the road]"),
        ("a dog without water, grass", "[a dog] and not [water] and not [grass]"),
        ("a man without a red, woolly hat", "[a man] and not [a red, woolly hat]"),
        ("a do not enter sign without a car", "[a do not enter sign] and not [a car]"),
        ("a sky without red", "[a sky] and not [red]"),
        *(
            (description, "not [a dog]")
            for description in ("anything but a dog", "w/o a dog", "Not a dog.", "photos without a dog")
        ),
        *((description, "not [dog]") for description in ("dog free", "dog-free", "-dog", "no dog", "zero dog")),
        *(
            (description, f"[{description}]")
            for description in (
                *(
                    "a sleeveless dress",
                    "a no-entry sign",
                    "a no parking sign",
                    "a do not disturb sign",
                    "a minus sign",
                    'a shirt that says "not today"',
                    "a non-stick pan",
                    "a gluten-free cake",
                ),
                *(
                    "a black and white dog",
                    "fish and chips",
                    "horses running free",
                    "a notebook",
                    "a knot",
                    "sans serif",
                ),
                *("cachorro no parque", "en hund och sin ägare", "沉没的船", "无人机"),
            )
        ),
    ],
)
def test_query_parsing(description, expected):
    assert (
        str(
            parse_query(
                description,
                known_phrases={"fish and chips", "something red", "something orange"},
                animate_phrases={"a dog", "a man"},
            )
        )
        == expected
    )


@pytest.mark.parametrize(
    "description",
    ["ohne Hut", "hundefrei", "pas un chien", "köpek yok", "没有帽子", "без шляпы", "perro sin collar", "ei koiraa"],
)
def test_negation_in_another_language_is_rejected(description):
    with pytest.raises(ValueError, match="--without"):
        parse_query(description)


@given(st.integers(0, 6), st.integers(0, 6), st.integers(0, 2), st.integers(0, 2))
def test_patch_aligned_box_round_trips_through_patch_scores(column, row, extra_width, extra_height):
    box = torch.tensor([[column, row, min(7, column + 1 + extra_width), min(7, row + 1 + extra_height)]]) / 7
    torch.testing.assert_close(
        convert_patch_scores_to_boxes(convert_boxes_to_patch_scores(box)), box, atol=1e-4, rtol=0
    )


@given(st.lists(st.text("aé漢 ", min_size=1, max_size=5), max_size=5))
def test_vocabulary_round_trips_within_quantization_error(phrases):
    entries, vectors = (
        [VocabularyEntry(phrase, "thing", 3.0, tuple(phrases[:2])) for phrase in phrases],
        torch.randn(len(phrases), 16),
    )
    vocabulary = PhraseVocabulary.from_entries(entries, vectors, torch.zeros(16))
    assert vocabulary.entries == entries
    torch.testing.assert_close(vocabulary.vectors, vectors, atol=0.03, rtol=0)


def test_shipped_model_meets_size_limits_and_has_no_slurs(synthetic):
    model = synthetic.model
    assert sum(path.stat().st_size for path in Path(latentlang.PHOTOS_MODEL).iterdir()) < 20e6
    assert len(model.vocabulary) > 20_000 and model.world.stand_ins[0].nbytes <= 15_000
    words = {word for entry in model.vocabulary.entries for word in entry.phrase.split()}
    assert not words & {"negro", "gypsy", "slut", "retard", "thug", "ugly", "stupid", "whore"}
