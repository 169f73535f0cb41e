"""Draft edits, and the history, keywords and trash of `ConceptRepository`."""

from pathlib import Path

import pytest
import samples
from hypothesis import given, settings
from hypothesis import strategies as st

import latentlang
from latentlang.search.concept_repository import MAX_UNDO_STEPS, ConceptRepository
from latentlang.search.drafts import (
    create_draft,
    get_annotation_digests,
    is_searchable,
    replace_draft_annotations,
    replace_draft_text,
)

FORMAT_2_DIRECTORY = Path(__file__).parents[1] / "saved/2/photos"


@pytest.fixture(scope="module")
def library(tmp_path_factory, model_directory):
    directory = tmp_path_factory.mktemp("images")
    for index in range(8):
        samples.draw_scene(8 + 6 * index, 56 - 5 * index, 10 + 5 * index).save(directory / f"{index}.png")
    (directory / "copy.png").write_bytes((directory / "1.png").read_bytes())
    return latentlang.Library(directory, model_directory)


def compute_scores(library, concept):
    return {result["query"]: result["score"] for result in library.search(concept)}


@settings(max_examples=5)
@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from([True, False, None])), max_size=6))
def test_edited_draft_fits_like_its_remaining_annotations(library, steps):
    pipeline, labels = library.pipeline, {}
    concept = library.teach(description="red", without=["green"])
    for index, is_positive in steps:
        image = library.queries[index]
        if is_positive is None:
            concept = library.remove_labels(concept, [image])
        else:
            concept = library.label_images(concept, {image: is_positive})
        labels.pop(image, None)
        labels[image] = is_positive
    concept = library.fit_draft(replace_draft_text(create_draft(pipeline, concept), " blue ", [" "]))
    positives, negatives = (
        [image for image, is_positive in labels.items() if is_positive is label] for label in (True, False)
    )
    assert compute_scores(library, concept) == pytest.approx(
        compute_scores(library, library.teach(positives, negatives, "blue")), abs=1e-4
    )


def test_negative_only_concept_is_saved_as_draft(library, tmp_path):
    pipeline, repository, negative_query = library.pipeline, ConceptRepository(tmp_path), library.queries[2]
    name = repository.add(library.label_images(pipeline.create_empty_concept(), {negative_query: False}), "draft")
    draft = create_draft(pipeline, repository.load(name))
    assert not is_searchable(draft)
    assert compute_scores(library, library.fit_draft(replace_draft_text(draft, "red", [])))[negative_query] < 1e-6


def test_format_1_annotation_can_be_removed(library):
    concept = latentlang.Concept.load(FORMAT_2_DIRECTORY / "pets.safetensors")
    edited_concept = replace_draft_annotations(
        library.pipeline, concept, {get_annotation_digests(concept)[0]: []}, None
    )
    assert edited_concept.annotations == concept.annotations[1:]
    assert edited_concept.embeddings.equal(concept.embeddings[1:])


def test_undo_history_survives_rename_and_is_bounded(library, tmp_path):
    repository = ConceptRepository(tmp_path)
    concept = repository.load(repository.add(library.pipeline.create_empty_concept(), "old"))
    for step in range(MAX_UNDO_STEPS + 2):
        repository.save(concept := replace_draft_text(concept, str(step), []))
    repository.rename("old", "new")
    for step in range(MAX_UNDO_STEPS, 0, -1):
        ConceptRepository(tmp_path).undo("new")
        assert repository.load("new").user_description == str(step)
    with pytest.raises(ValueError, match="nothing to undo"):
        repository.undo("new")


@settings(max_examples=15)
@given(st.lists(st.sampled_from(["save", "undo", "redo"]), max_size=12))
def test_undo_and_redo_follow_a_list_of_versions(library, tmp_path_factory, actions):
    directory = tmp_path_factory.mktemp("concepts")
    name = ConceptRepository(directory).add(library.pipeline.create_empty_concept(), "dogs")
    versions, position = [None], 0
    for step, action in enumerate(actions):
        repository = ConceptRepository(directory)
        if action == "save":
            versions, position = [*versions[: position + 1], str(step)], position + 1
            summary = repository.save(replace_draft_text(repository.load(name), str(step), []))
        elif position == (0 if action == "undo" else len(versions) - 1):
            with pytest.raises(ValueError, match=f"nothing to {action}"):
                getattr(repository, action)(name)
            continue
        else:
            summary = getattr(repository, action)(name)
            position += 1 if action == "redo" else -1
        assert summary == f"Set the words to “{versions[position + (action == 'undo')]}”"
        assert repository.load(name).user_description == versions[position]


def test_renamed_concept_or_class_replaces_its_keywords(color_directory, get_color_concept, pipeline, tmp_path):
    library, repository = latentlang.Library(color_directory, pipeline), ConceptRepository(tmp_path / "concepts")

    def write_and_list_keywords(name, write=repository.write_keywords):
        assert not write(name, library, color_directory).problems
        text = "".join(path.read_text() for path in color_directory.rglob("*.xmp"))
        return {keyword for keyword in ("warm", "hot", "cold", "icy") if f">{keyword}<" in text}

    repository.add(latentlang.Concept.from_bytes(get_color_concept("red").to_bytes(), "red"), "warm")
    repository.add(library.teach(classes={"cold": color_directory / "blue", "hot": color_directory / "red"}), "classes")
    assert write_and_list_keywords("warm") == {"warm"}
    repository.rename("warm", "hot")
    assert write_and_list_keywords("hot") == {"hot"}
    assert write_and_list_keywords("classes") == {"hot", "cold"}
    repository.save(library.rename_class(repository.load("classes"), "cold", "icy"))
    assert write_and_list_keywords("classes") == {"hot", "icy"}
    assert write_and_list_keywords("classes", repository.remove_keywords) == {"hot"}  # the other concept's keyword


def test_trash_restores_history_and_id_without_replacing_a_newer_concept(library, tmp_path):
    repository = ConceptRepository(tmp_path)
    concept_ids = []
    for description in ("first", "second", "third"):
        name = repository.add(library.pipeline.create_empty_concept(), "dogs")
        repository.save(replace_draft_text(repository.load(name), description, []))
        concept_ids.append(repository.get_concept_id(name))
        if description != "third":
            repository.move_to_trash(name)
    assert repository.list_names() == ["dogs"]
    with pytest.raises(FileNotFoundError, match="Restore it from the trash"):
        repository.find_name(concept_ids[0])

    second_entry, first_entry = ConceptRepository(tmp_path).list_trash()
    assert repository.restore_from_trash(first_entry.entry_id) == "dogs 2"
    assert repository.list_trash() == [second_entry]
    assert (repository.load("dogs").user_description, repository.load("dogs 2").user_description) == ("third", "first")
    repository.rename("dogs 2", "restored")
    assert repository.find_name(concept_ids[0]) == "restored"
    repository.undo("restored")
    assert repository.load("restored").user_description is None
    for entry_id in (first_entry.entry_id, "..", ""):
        with pytest.raises(FileNotFoundError, match="no longer in the trash"):
            repository.restore_from_trash(entry_id)


def test_duplicate_concept_id_is_rejected(library, tmp_path):
    repository = ConceptRepository(tmp_path)
    concept_id = repository.get_concept_id(repository.add(library.pipeline.create_empty_concept(), "dogs"))
    repository.get_state_directory("dogs").copy(
        repository.get_state_directory(repository.add(library.pipeline.create_empty_concept(), "cats"))
    )
    with pytest.raises(ValueError, match="copies with one id"):
        repository.find_name(concept_id)


def test_existing_concept_is_never_overwritten(library, tmp_path):
    repository, create_empty_concept = ConceptRepository(tmp_path), library.pipeline.create_empty_concept
    assert [repository.add(create_empty_concept(), "dogs") for _ in range(2)] == ["dogs", "dogs 2"]
    with pytest.raises(FileExistsError, match="already a concept named 'dogs'"):
        repository.rename("dogs 2", "dogs")
    for name in ("", "../dogs", "a\\b", ".hidden", "CON", "x" * 300):
        with pytest.raises(ValueError, match="cannot name a file"):
            repository.rename("dogs", name)
    first, second = repository.load("dogs"), repository.load("dogs")
    repository.save(replace_draft_text(first, "first", []))
    with pytest.raises(FileExistsError):
        repository.save(replace_draft_text(second, "second", []))
    assert repository.load("dogs").user_description == "first" and sorted(repository.list_names()) == ["dogs", "dogs 2"]
