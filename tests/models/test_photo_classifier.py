"""The linear classifier of photographs: its equations against scikit-learn, and what users get from labels."""

import html

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import accuracy_score, precision_score, recall_score
from tiny_networks import save_tiny_encoder
from torch.nn import functional as F

import latentlang
from latentlang import Concept, Library
from latentlang.models.common import layers
from latentlang.models.image_classifier.scoring import compute_token_statistics
from latentlang.models.photos.image_features import ImageFeatures
from latentlang.models.photos.quality import estimate_logit_scale, report_binary_quality, report_class_quality
from latentlang.models.photos.solvers import RidgeRegression, solve_logistic_regression
from latentlang.models.photos.training_set import find_near_duplicates

SHAPES = st.sampled_from([(6, 11), (14, 4)])  # the N x N system, and the D x D one


def generate_problem(shape, seed):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(shape, generator=generator)
    return features, torch.randn(shape[0], 2, generator=generator), 0.5 + torch.rand(shape[0], generator=generator)


@given(SHAPES, st.integers(0, 1000))
def test_ridge_and_its_leave_one_out_predictions_equal_scikit_learn(shape, seed):
    features, targets, sample_weights = generate_problem(shape, seed)
    ridge = RidgeRegression(features)
    ridge.factorize(sample_weights)
    solution = ridge.solve(targets)

    def fit_reference(rows):
        return Ridge(alpha=1, fit_intercept=False).fit(features[rows], targets[rows], sample_weights[rows].numpy())

    np.testing.assert_allclose(solution.coefficients.T @ features, fit_reference(slice(None)).coef_, atol=1e-3)
    expected = fit_reference(slice(1, None)).predict(features[:1])[0]
    np.testing.assert_allclose(ridge.predict_held_out(targets, solution)[0], expected, atol=1e-3)


def test_ridge_on_a_subset_of_several_gram_blocks_equals_scikit_learn():
    features, targets, sample_weights = generate_problem((450, 500), seed=0)
    rows = torch.arange(0, 450, 2)
    ridge = RidgeRegression(features).select_rows(rows)
    ridge.factorize(sample_weights[rows])
    expected = Ridge(alpha=1, fit_intercept=False).fit(features[rows], targets[rows], sample_weights[rows].numpy())
    ridge.predict_held_out(targets[rows], ridge.solve(targets[rows]))  # later solutions use its inverse
    np.testing.assert_allclose(ridge.solve(targets[rows]).coefficients.T @ features[rows], expected.coef_, atol=1e-4)


def test_near_duplicates_across_batches_equal_all_pairs():
    group_ids = torch.randint(300, [700], generator=torch.Generator().manual_seed(0))
    groups = find_near_duplicates(F.one_hot(group_ids).float(), min_cosine=0.9)
    id_list = group_ids.tolist()
    assert groups.sizes.tolist() == [id_list.count(group_id) for group_id in id_list]
    assert groups.is_first.tolist() == [id_list.index(group_id) == row for row, group_id in enumerate(id_list)]


@given(SHAPES, st.integers(0, 1000))
def test_logistic_regression_equals_scikit_learn(shape, seed):
    features, _, sample_weights = generate_problem(shape, seed)
    targets, zeros = (torch.arange(len(features)) % 2).float(), torch.zeros(len(features))
    solution = solve_logistic_regression(RidgeRegression(features), zeros, targets, sample_weights, zeros, 20)
    reference = LogisticRegression(alpha=1, fit_intercept=False, tol=1e-7).fit(
        features, targets, sample_weights.numpy()
    )
    np.testing.assert_allclose(solution.logits, reference.decision_function(features), atol=0.01)


def test_logistic_regression_converges_from_a_confident_wrong_offset():
    features, offsets, targets = 10 * torch.eye(2), torch.tensor([15.0, -15.0]), torch.tensor([0.0, 1.0])
    solution = solve_logistic_regression(RidgeRegression(features), offsets, targets, torch.ones(2), offsets, 12)
    torch.testing.assert_close(solution.coefficients, targets - solution.logits.sigmoid(), atol=1e-3, rtol=0)


@given(st.lists(st.integers(0, 2), min_size=12, max_size=12))
def test_reported_metrics_equal_scikit_learn(predictions):
    predictions, targets = torch.tensor(predictions), torch.arange(12) % 3
    for report, expected, predicted, average in [
        (report_class_quality(targets, F.one_hot(predictions, 3), "abc"), targets, predictions, "macro"),
        (report_binary_quality(targets == 0, 0.5 - predictions), targets == 0, predictions == 0, "binary"),
    ]:
        assert report["expected_accuracy"] == pytest.approx(accuracy_score(expected, predicted))
        for key, metric in (("expected_precision", precision_score), ("expected_recall", recall_score)):
            assert report[key] == pytest.approx(metric(expected, predicted, average=average, zero_division=0))


@pytest.mark.parametrize("true_scale", [0.4, 1.0, 2.0])
def test_logit_scale_recovers_the_scale_that_generated_the_labels(true_scale):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(4000, 3, generator=generator)
    targets = torch.multinomial((true_scale * logits).softmax(1), 1, generator=generator)[:, 0]
    assert estimate_logit_scale(logits, targets, 0.8, 0.3) == pytest.approx(true_scale, rel=0.1)
    assert estimate_logit_scale(logits[:0], targets[:0], 0.8, 0.3) == pytest.approx(0.8, rel=0.01)


def test_token_statistics_are_of_blocks_4_8_and_6_of_12():
    hidden_states = torch.randn(13, 2, 5, 8, generator=torch.Generator().manual_seed(0))
    tokens = hidden_states.numpy()
    tokens = (tokens - tokens.mean(3, keepdims=True)) / tokens.std(3, keepdims=True)
    expected = np.stack([tokens[4].mean(1), tokens[8].mean(1), tokens[6].std(1)], 1)
    np.testing.assert_allclose(compute_token_statistics(hidden_states), expected, atol=1e-3)


@pytest.fixture
def defect(synthetic):
    """Teapots that differ only in texture: 60 with a defect, and 100 without."""
    return synthetic.create_images("a teapot", 60, texture=0.06, noise=0.13), synthetic.create_images(
        "a teapot", 100, noise=0.13
    )


@pytest.mark.parametrize("description", [None, "a teapot"])
def test_classifier_learns_a_texture_from_token_statistics(synthetic, defect, description):
    damaged, intact = defect
    library = Library(damaged + intact, synthetic.pipeline)
    concept = library.teach(support=damaged[:20], negatives=intact[:30], description=description)
    matches = {result["query"] for result in library.search(concept) if result["label"]}
    assert len(matches ^ set(damaged)) <= 5
    assert concept.remarks["expected_accuracy"] > 0.9
    assert "on 50 labels" in concept.remarks["note"] and "majority" not in concept.remarks["note"]


def test_description_that_is_true_of_every_image_does_not_override_examples_in_a_narrow_domain(synthetic, defect):
    damaged, intact = defect
    paths = damaged[4:24] + intact
    for description in (None, "a teapot"):
        results = synthetic.search(paths, support=damaged[:4], description=description)
        assert len(set(list(results)[:20]) & set(damaged)) >= 17
        assert sum(results[path]["label"] for path in intact) <= 10


@pytest.mark.parametrize("has_classes", [False, True])
def test_expected_accuracy_is_corrected_for_labels_that_are_harder_than_the_other_images(synthetic, has_classes):
    zebras, horses = synthetic.create_images("a zebra", 40), synthetic.create_images("a horse", 40)
    ambiguous = synthetic.create_images("a horse and a zebra", 24)
    positives, negatives = zebras[:4] + ambiguous[:12], horses[:4] + ambiguous[12:]
    arguments = {"support": positives, "negatives": negatives}
    if has_classes:
        arguments = {"classes": {"a zebra": positives, "a horse": negatives}}
    remarks = Library(zebras + horses, synthetic.pipeline).teach(**arguments).remarks
    uncorrected_remarks = synthetic.pipeline.induce(
        **{"support": arguments["classes"]} if has_classes else arguments
    ).remarks
    assert uncorrected_remarks["expected_accuracy"] < 0.8 and "harder" not in uncorrected_remarks["note"]
    assert remarks["expected_accuracy"] > uncorrected_remarks["expected_accuracy"] + 0.1
    assert "labels are harder" in remarks["note"]


def test_random_labels_are_reported_as_no_better_than_the_majority_class(synthetic, defect):
    _, intact = defect
    concept = Library(intact, synthetic.pipeline).teach(support=intact[:15], negatives=intact[15:60])
    assert "no better than predicting the majority class" in concept.remarks["note"]


def test_near_duplicates_of_a_label_do_not_inflate_cross_validation(synthetic, defect):
    _, intact = defect
    frames = [frame for image in intact[:5] for frame in synthetic.create_near_duplicates(image, 3, noise=0.02)]
    concept = Library(intact, synthetic.pipeline).teach(support=frames + intact[5:9], negatives=intact[9:25])
    assert "on 20 labels" in concept.remarks["note"] and concept.remarks["expected_recall"] <= 0.5


@pytest.fixture
def animals(synthetic):
    return {name: synthetic.create_images(name, 14) for name in ("a zebra", "a horse", "an elephant")}


def test_classes_grow_by_examples_classes_and_negatives(synthetic, animals, tmp_path):
    zebras, horses, elephants = animals.values()
    library = Library(zebras + horses + elephants, synthetic.pipeline)
    library.teach(classes={"a zebra": zebras[:2], "a horse": [*horses[:2], zebras[2]]}).save(
        path := tmp_path / "animals"
    )
    grown = library.teach(concept=path, classes={"a zebra": zebras[2:3], "an elephant": elephants[:2]})
    assert grown.class_names == list(animals) and len(grown.annotations) == 7
    labels = {result["query"]: result["label"] for result in library.search(grown)}
    assert labels == {path: name for name, paths in animals.items() for path in paths}
    assert library.teach(concept=path, classes=["an elephant"]).class_names == list(animals)

    striped = synthetic.create_images("a horse and a zebra", 8)
    corrected = library.teach(concept=grown, negatives=striped[:4])

    def get_no_class_probabilities(paths, concept):
        return [1 - sum(result["scores"].values()) for result in Library(paths, synthetic.pipeline).search(concept)]

    unchanged = get_no_class_probabilities(striped[4:], grown) + get_no_class_probabilities(zebras, corrected)
    assert min(get_no_class_probabilities(striped[4:], corrected)) > 3 * max(unchanged)
    with pytest.raises(ValueError, match="is spelled 'a zebra'"):
        library.teach(concept=grown, classes={"A Zebra": zebras[3:4]})
    with pytest.raises(ValueError, match="takes no classes"):
        library.teach(concept=library.teach(support=zebras[:2]), classes={"a zebra": zebras[3:4]})


def test_classes_without_labels_are_still_found_by_name(synthetic):
    names = ["a zebra", "a horse", "an elephant", "a rocket"]
    images = {name: synthetic.create_images(name, 12) for name in names}
    # These labels contradict the names, which would otherwise lose all their weight.
    labels = {"a zebra": images["a horse"][:4], "a horse": images["a zebra"][:4], "an elephant": [], "a rocket": []}
    results = synthetic.search([path for paths in images.values() for path in paths], classes=labels)
    assert all(results[path]["label"] == name for name in names[2:] for path in images[name])
    result = next(iter(results.values()))
    assert "expected_accuracy" not in result and "examples of 'an elephant', 'a rocket'" in result["note"]


@pytest.mark.parametrize("has_classes", [False, True])
def test_suggestions_are_the_ambiguous_unlabeled_images(synthetic, animals, has_classes):
    zebras, horses, _ = animals.values()
    ambiguous = synthetic.create_images("a horse and a zebra", 3)
    library = Library(zebras + horses + ambiguous + ambiguous[:1], synthetic.pipeline)
    if has_classes:
        concept = library.teach(classes={"a zebra": zebras[:5], "a horse": horses[:5]})
    else:
        concept = library.teach(support=zebras[:5], negatives=horses[:5])
    assert sorted(library.suggest_images(concept, 3)) == sorted(ambiguous)
    assert sorted(library.suggest_images(concept, 99)) == sorted(zebras[5:] + horses[5:] + ambiguous)


def test_embeddings_are_unit_vectors_in_the_order_of_the_queries(synthetic):
    library = Library(synthetic.create_distractors(5)[::-1], synthetic.pipeline)
    torch.testing.assert_close(
        library.get_embeddings(), F.normalize(synthetic.get_features(library.queries).global_embeddings)
    )


@pytest.fixture(scope="module")
def exportable_encoder(shared_synthetic_photos, tmp_path_factory):
    """Replace the encoder that an export copies by a small one of the same width."""
    directory = save_tiny_encoder(tmp_path_factory.mktemp("encoder"), width=768)
    shared_synthetic_photos.model.dual_encoder._directory = directory


@pytest.mark.usefixtures("exportable_encoder")
@pytest.mark.parametrize("unlabeled_count", [1, 40])
@pytest.mark.parametrize("has_classes", [False, True])
def test_no_vector_of_a_saved_concept_or_an_export_is_an_image(
    synthetic, animals, tmp_path, has_classes, unlabeled_count
):
    zebras, horses, _ = animals.values()
    unlabeled = synthetic.create_distractors(unlabeled_count // 2) + synthetic.create_images(
        "a zebra", (unlabeled_count + 1) // 2
    )
    arguments = {"classes": {"a zebra": zebras[:4], "a horse": horses[:4]}} if has_classes else {"support": zebras[:4]}
    Library(unlabeled + zebras[:4], synthetic.pipeline).teach(**arguments).save(tmp_path / "concept")
    latentlang.export(tmp_path / "concept", tmp_path / "export", synthetic.pipeline)
    assert len(Concept.load(tmp_path / "concept").embeddings) == (8 if has_classes else 4)

    images = synthetic.get_features(unlabeled + zebras[:4] + horses[:4]).global_embeddings
    center = synthetic.model.world.mean_embedding
    for path in (tmp_path / "concept", tmp_path / "export/model.safetensors"):
        tensors = [tensor for tensor in load_file(path).values() if tensor.is_floating_point() and tensor.ndim]
        vectors = F.normalize(torch.cat([t.reshape(-1, t.shape[-1])[:, :768] for t in tensors if t.shape[-1] >= 768]))
        assert (vectors @ F.normalize(images - center).T).max() < 0.9
        assert (F.normalize(vectors - center) @ F.normalize(images - center).T).max() < 0.9


def test_description_does_not_fit_the_negatives_better_than_the_positives(synthetic):
    positives = synthetic.create_images("a zebra and a piano", 4)
    library = Library(synthetic.create_distractors(300), synthetic.pipeline)
    description = library.teach(support=positives).description
    negatives = synthetic.create_images(description, 1)
    assert library.teach(support=positives, negatives=negatives).description not in (description, None, "")


def test_upper_bounds_are_never_below_the_logits(synthetic):
    paths = synthetic.create_images("a zebra", 10) + synthetic.create_distractors(40)
    concept = Library(paths, synthetic.pipeline).teach(support=paths[:3], negatives=paths[3:5], without="a horse")
    images, [classifier] = ImageFeatures(torch.stack(synthetic.records[-50:]), 768), concept.classifiers
    assert (classifier.compute_logits(images)[0] <= classifier.compute_upper_bounds(images) + 1e-4).all()


@pytest.mark.parametrize("description", ["...", "???", "jjjjjjjj", "a dog without !!"])
def test_description_without_a_word_is_rejected(synthetic, description):
    with pytest.raises(ValueError, match="contains no word"):
        synthetic.pipeline.induce(description=description)


def test_description_that_the_encoder_reads_as_random_letters_is_rejected(synthetic, monkeypatch):
    model = synthetic.model
    monkeypatch.setattr(
        model, "encode_phrases", lambda phrases, *_: (model.vocabulary.mean + model.gibberish_direction)[None]
    )
    with pytest.raises(ValueError, match="'zxcvbnm' from random letters"):
        synthetic.pipeline.induce(description="zxcvbnm")


def test_find_grows_saved_classes_and_suggests_images(
    get_trained_model, color_directory, tmp_path, run_cli, run_failing_cli, caplog
):
    for directory, colors in (("first", ["red", "green"]), ("second", ["blue"])):
        for color in colors:
            (tmp_path / directory / color).mkdir(parents=True)
            (color_directory / color / "0.png").copy_into(tmp_path / directory / color)
    path = tmp_path / "colors.safetensors"
    find = ("find", color_directory, "--model", get_trained_model("photos"), "--save_concept", path)
    run_cli(*find, "--classes", tmp_path / "first")
    lines = run_cli(*find, "--concept", path, "--classes", tmp_path / "second", "--suggest", 4).splitlines()
    assert Concept.load(path).class_names == ["green", "red", "blue"]
    assert caplog.messages.count("New classes: 'blue'") == 1
    expected = Library(color_directory, get_trained_model("photos")).suggest_images(path, 4)
    assert [line.split("\t")[0] for line in lines] == expected and not any("0.png" in line for line in lines)
    assert "1 or more" in run_failing_cli("find", color_directory, "--concept", path, "--suggest", 0)


@pytest.mark.usefixtures("exportable_encoder")
@pytest.mark.parametrize("has_classes", [False, True])
def test_card_of_an_export_gives_the_cross_validated_metrics(synthetic, animals, tmp_path, has_classes):
    zebras, horses = animals["a zebra"][:5], [*animals["a horse"][:4], animals["a zebra"][5]]
    arguments = (
        {"support": {"a zebra": zebras, "a horse": horses}} if has_classes else {"support": zebras, "negatives": horses}
    )
    concept = synthetic.pipeline.induce(**arguments)
    latentlang.export({"zebra": concept}, tmp_path / "export", synthetic.pipeline)
    assert 0.5 < concept.remarks["expected_accuracy"] < 1
    card = html.unescape((tmp_path / "export/README.md").read_text())
    assert f"on 10 labels: accuracy {concept.remarks['expected_accuracy']:.0%}, precision" in card


def test_image_has_the_same_class_logits_alone_and_in_a_large_batch(synthetic, animals, monkeypatch):
    """A large batch takes another matrix kernel."""
    monkeypatch.setattr(layers, "PREFERS_ONEDNN", torch.backends.mkldnn.is_available())
    [classifier] = synthetic.pipeline.induce(support={name: paths[:4] for name, paths in animals.items()}).classifiers
    images = ImageFeatures(torch.stack(synthetic.records[-32:]).repeat(32, 1), 768)
    expected = classifier.compute_logits(images[:32])
    torch.testing.assert_close(classifier.compute_logits(images)[:, :32], expected, atol=1e-2, rtol=0)
