"""The equations of L3, LSL and retrieval, each compared with a reference that does not use the model's methods."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from latentlang import L3Config
from latentlang.models.auto import MODEL_REGISTRY
from latentlang.models.common.layers import pad_sequences
from latentlang.models.few_shot.gru import encode_sequences, generate_tokens, run_gru
from latentlang.models.few_shot.inputs import EpisodeTensors
from latentlang.models.l3.modeling_l3 import Fusion, compute_gold_probability

FEATURES = torch.tensor([[1.0, 0], [3, 2], [0, 1], [-1, 4]])
SUPPORT = torch.tensor([[0, 1, -1]])
QUERY = torch.tensor([[2, 3]])
LABELS = torch.tensor([[1, 0]])
PROTOTYPE = torch.tensor([2.0, 1])
INPUT_IDS = torch.tensor([[1, 5, 4, 2, 0]])


def create_model(method="l3", **settings):
    """Create a model whose `represent` is the identity."""
    torch.manual_seed(0)
    settings |= {"hidden_size": 2, "vocab_size": 7, "max_words": 5, "image_size": 16}
    model_class = MODEL_REGISTRY[method]
    model = model_class(model_class.config_class(**settings)).eval()
    model.represent = lambda features: features
    return model


def encode_description(model, input_ids):
    return model.encoder(model.embedding(input_ids[input_ids != 0]))[1][0]


def compute_description_log_likelihood(model):
    states, _ = model.decoder(model.embedding(INPUT_IDS[0, :3]), PROTOTYPE[None])
    return model.next_word(states).log_softmax(1)[[0, 1, 2], [5, 4, 2]].sum().item()


def compute_cross_entropy(positive_logit, negative_logit):
    return -(math.log(1 / (1 + math.exp(-positive_logit))) + math.log(1 - 1 / (1 + math.exp(-negative_logit)))) / 2


def compute_model_loss(model, **inputs):
    return model.train()(SUPPORT, QUERY, features=FEATURES, input_ids=INPUT_IDS, labels=LABELS, **inputs).loss.item()


def compute_oracle_logits(model):
    return model(SUPPORT, QUERY, features=FEATURES, input_ids=INPUT_IDS, oracle=True).logits[0]


def test_l3_logit_is_dot_product_and_loss_adds_language_loss():
    model = create_model()
    expected_logits = FEATURES[2:] @ encode_description(model, INPUT_IDS)
    expected_loss = compute_cross_entropy(*expected_logits.tolist()) - compute_description_log_likelihood(model)
    torch.testing.assert_close(compute_oracle_logits(model), expected_logits)
    assert compute_model_loss(model) == pytest.approx(expected_loss, rel=1e-5)


def test_lsl_and_meta_score_query_against_prototype():
    lsl = create_model(method="lsl", language_weight=20)
    expected_loss = compute_cross_entropy(1, 2) - 20 * compute_description_log_likelihood(lsl)
    assert lsl(SUPPORT, QUERY, features=FEATURES).logits.tolist() == [[1, 2]]
    assert compute_model_loss(lsl) == pytest.approx(expected_loss, rel=1e-5)
    assert compute_model_loss(create_model(method="meta")) == pytest.approx(compute_cross_entropy(1, 2))


def test_bilinear_scorer_projects_query():
    model = create_model(scorer="bilinear")
    model.bilinear.weight.data = torch.tensor([[1.0, 2], [0, -1]])
    expected_logits = torch.tensor([[2.0, -1], [7, -4]]) @ encode_description(model, INPUT_IDS)
    torch.testing.assert_close(compute_oracle_logits(model), expected_logits)


def test_l3_selects_candidate_with_highest_summed_support_score():
    model = create_model()
    candidates = model.propose_descriptions(PROTOTYPE[None])[0]
    scores = torch.stack([(FEATURES[:2] @ encode_description(model, input_ids)).sum() for input_ids in candidates])
    assert len(candidates) == 10 and scores.argmax() != 0
    assert model(SUPPORT, QUERY, features=FEATURES).description_ids.tolist() == [candidates[scores.argmax()].tolist()]


@pytest.mark.parametrize(("distance", "nearest_index"), [("dot", 0), ("cosine", 1), ("l2", 2)])
def test_retrieval_returns_description_of_nearest_training_episode(distance, nearest_index):
    model = create_model(method="retrieval", retrieval_distance=distance)
    features = torch.tensor([[10.0, -3], [8, -3], [0.2, 0.1], [2, 2]])
    support = torch.tensor([[0, 1], [2, -1], [3, 3]])
    input_ids = torch.tensor([[1, 4, 2], [1, 5, 2], [1, 6, 2]])
    model.fit_index(EpisodeTensors(features, support, QUERY.expand(3, 2), input_ids), [])
    assert model.index_prototypes[0].tolist() == [9, -3]
    assert model(SUPPORT, QUERY, features=FEATURES).description_ids[0].tolist() == input_ids[nearest_index].tolist()


def test_fusion_methods_match_their_equations():
    description, prototype = torch.tensor([1.0, -2]), torch.tensor([3.0, 5])
    assert Fusion("sum", 2)(description, prototype).tolist() == [4, 3]
    assert Fusion("product", 2)(description, prototype).tolist() == [3, -10]

    projection, weighted = Fusion("projection", 2), Fusion("weighted", 2)
    for parameter in (*projection.parameters(), *weighted.parameters()):
        nn.init.constant_(parameter, 0.1 if parameter.ndim == 2 else 0)
    # The three layers output 0.7, 0.14 and 0.028.
    assert projection(description, prototype).tolist() == pytest.approx([0.028, 0.028])
    gate = 1 / (1 + math.exp(-0.14))
    torch.testing.assert_close(weighted(description, prototype), gate * description + (1 - gate) * prototype)


def test_sum_fusion_adds_description_logit_and_prototype_logit():
    model = create_model(fusion="sum")
    expected_logits = FEATURES[2:] @ encode_description(model, INPUT_IDS) + torch.tensor([1, 2])
    torch.testing.assert_close(compute_oracle_logits(model), expected_logits)


def test_gold_probability_follows_decay_schedule():
    assert compute_gold_probability(L3Config(scheduled_sampling="linear"), 250, 1000) == 0.75
    config = L3Config(scheduled_sampling="inverse_sigmoid")
    assert compute_gold_probability(config, 0, 1) == 15 / 16
    assert compute_gold_probability(config, 3000, 1) == pytest.approx(15 / (15 + math.e**2))


def test_scheduled_sampling_uses_proposal_when_draw_exceeds_gold_probability():
    model = create_model(scheduled_sampling="linear")
    schedule = {"draws": torch.full((1, 5), 0.5), "steps": 10}
    gold_loss = compute_model_loss(create_model())
    assert compute_model_loss(model, schedule=schedule | {"step": 4}) == gold_loss
    assert compute_model_loss(model, schedule=schedule | {"step": 6}) != gold_loss
    with pytest.raises(ValueError, match="FewShotCallback"):
        compute_model_loss(model)


@given(st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=5), min_size=1, max_size=8))
def test_prefix_sharing_preserves_gru_states_and_gradients(sequences):
    torch.manual_seed(0)
    gru, embedding = nn.GRU(3, 3, batch_first=True), nn.Embedding(4, 3)
    parameters = [*gru.parameters(), embedding.weight]
    input_ids = pad_sequences(sequences, 0)

    expected = torch.stack([gru(embedding(torch.tensor(sequence)))[1][0] for sequence in sequences])
    actual = encode_sequences(gru, embedding, input_ids)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual.sum(), parameters), torch.autograd.grad(expected.sum(), parameters)
    )

    initial_states, mask = torch.randn(len(sequences), 3), input_ids != 0
    expected_states, _ = gru(embedding(input_ids), initial_states[None])
    torch.testing.assert_close(run_gru(gru, embedding, input_ids, initial_states)[mask], expected_states[mask])


def test_generated_tokens_follow_decoder_distribution():
    lm_head = nn.Linear(2, 6)
    lm_head.weight.data.zero_()
    lm_head.bias.data = torch.tensor([9, 9, 0.2, 9, 0.5, 0.3]).log()  # <pad>, <s> and <unk> must be masked
    noise = torch.tensor([[[0.1, 0.9], [0.6, 0.75], [-1, 0.1]]])
    token_ids = generate_tokens(nn.GRU(2, 2), nn.Embedding(6, 2), lm_head, torch.zeros(1, 2), noise)
    assert token_ids.tolist() == [[[1, 2, 0, 0], [1, 4, 5, 2], [1, 4, 2, 0]]]
