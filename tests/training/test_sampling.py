import torch
from hypothesis import given
from hypothesis import strategies as st

import latentlang
from latentlang import TrainingArguments
from latentlang.evaluation.evaluate import encode_split
from latentlang.models.auto import load_model
from latentlang.models.common.layers import pad_sequences
from latentlang.models.few_shot.inputs import EpisodeTensors
from latentlang.training.sampling import BatchDataset, BatchSpec, EpisodeBatchBuilder, QuerySampler

# The support size, the label and the concept id of one episode.
EPISODE_SPECS = st.tuples(st.integers(1, 4), st.integers(0, 1), st.integers(0, 2))


@given(st.lists(EPISODE_SPECS, min_size=1, max_size=8), st.integers(0, 99))
def test_resampled_query_has_correct_label_and_is_not_in_support_set(episode_specs, seed):
    """Episode e has the images 10e to 10e + 9, and its original query is the last of them."""
    rows = torch.arange(len(episode_specs))
    support = pad_sequences([range(10 * row, 10 * row + size) for row, (size, _, _) in enumerate(episode_specs)], -1)
    _, labels, concept_ids = torch.tensor(episode_specs).T
    episodes = EpisodeTensors(torch.zeros(80), support.clone(), 10 * rows[:, None] + 9, labels=labels[:, None])
    resampled = QuerySampler(episodes, concept_ids).resample_episodes(rows, torch.Generator().manual_seed(seed))
    assert torch.equal(episodes.support, support)
    for row in rows.tolist():
        original_query, query = 10 * row + 9, int(resampled.query[row, 0])
        positive_images = set(support[row].tolist()) - {-1}
        if labels[row]:
            positive_images.add(original_query)
        resampled_support = set(resampled.support[row].tolist()) - {-1}
        assert query not in resampled_support
        assert set() < resampled_support <= positive_images
        if resampled.labels[row, 0]:
            assert query in positive_images
        else:
            assert concept_ids[query // 10] != concept_ids[row] or query == original_query


def test_one_shot_episodes_keep_their_label_balance():
    rows = torch.arange(400)
    episodes = EpisodeTensors(torch.zeros(800), rows[:, None], 400 + rows[:, None], labels=rows[:, None] % 2)
    resampled = QuerySampler(episodes, rows).resample_episodes(rows, torch.Generator().manual_seed(0))
    assert resampled.labels.float().mean() == 0.5


def test_each_epoch_is_a_new_permutation_of_the_rows(tmp_path):
    def list_epoch_rows(step):
        batches = BatchDataset(12, lambda batch: batch.rows, 4, TrainingArguments(str(tmp_path)), lambda: (step, 6))
        return torch.cat(list(batches.create_dataloader())).tolist()

    first_epoch, second_epoch = list_epoch_rows(step=0), list_epoch_rows(step=3)
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(12))
    assert first_epoch != second_epoch


def test_description_is_contrasted_only_with_other_concepts(shapeworld):
    descriptions = ["a red shape is above a circle .", "a cross is below a circle .", "A red shape is above a  circle"]
    dataset = latentlang.load_episodes(shapeworld)["train"].select(range(3))
    dataset = dataset.remove_columns("description").add_column("description", descriptions)
    build_batch = EpisodeBatchBuilder(encode_split(dataset, *load_model(latentlang.SHAPEWORLD_MODEL), training=True))
    batch = build_batch(BatchSpec(torch.arange(3), slice(None), torch.Generator(), step=0, max_steps=1))
    assert batch["schedule"]["others"].int().tolist() == [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
