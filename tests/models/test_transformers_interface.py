"""The few-shot models as ordinary transformers models: the collator, `forward`, `generate` and the stock Trainer."""

import json
from functools import cache

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from training.stock_worker import create_stock_trainer
from transformers import AutoModel

import latentlang
from latentlang import ConceptProcessor, EpisodeCollator, L3Config, L3Model, LSLConfig, RetrievalModel
from latentlang.evaluation.evaluate import evaluate_model
from latentlang.models.auto import load_model

PAPER_MODELS = ["l3", "retrieval", "lsl", "meta"]
TRAINABLE_MODELS = [*PAPER_MODELS, "relational"]


@pytest.fixture(scope="module")
def splits(shapeworld):
    return latentlang.load_episodes(shapeworld)


@pytest.fixture(scope="module")
def load_with_batch(get_trained_model, splits):
    """Return a function from a model's name to a fresh copy of it, its processor and a batch of three episodes."""

    @cache
    def collate_batch(name):
        processor = load_model(get_trained_model(name))[1]
        return processor, EpisodeCollator(processor)(splits["test"].select(range(3)))

    def load(name):
        processor, batch = collate_batch(name)
        return AutoModel.from_pretrained(get_trained_model(name)), processor, dict(batch)

    return load


def drop_keys(batch, *names):
    return {name: tensor for name, tensor in batch.items() if name not in names}


@pytest.mark.parametrize("name", TRAINABLE_MODELS)
def test_targets_add_losses_and_change_no_logit(name, load_with_batch, splits):
    model, processor, batch = load_with_batch(name)
    assert type(model).__name__.lower() == f"{name}model"
    output = model(**batch)
    assert isinstance(output, latentlang.ConceptOutput)
    assert torch.equal(output.logits, model(**drop_keys(batch, "labels")).logits)
    assert torch.equal(output.logits, model(**drop_keys(batch, "labels", "input_ids")).logits)
    rows = splits["test"].select(range(3))
    single_logits = [model(**processor(row["support"], row["query"])).logits for row in rows]
    torch.testing.assert_close(output.logits, torch.cat(single_logits), atol=1e-4, rtol=1e-4)

    expected_loss = nn.functional.binary_cross_entropy_with_logits(output.logits, batch["labels"].float())
    assert output.classification_loss == expected_loss
    assert (output.language_loss is not None) == (name in ("l3", "retrieval", "lsl"))
    if output.language_loss is not None:
        expected_loss = expected_loss + model.config.language_weight * output.language_loss
    torch.testing.assert_close(output.loss, expected_loss)
    output.loss.backward()

    loss, logits, *_, hidden_states = model(
        **batch | {"labels": batch["labels"][:, 0]},
        attention_mask=batch["input_ids"] != 0,
        output_hidden_states=True,
        return_dict=False,
    )
    assert loss == output.loss and torch.equal(logits, output.logits) and output.hidden_states is None
    torch.testing.assert_close(hidden_states, (model.embed(batch["pixel_values"]),))


def test_oracle_applies_gold_descriptions_with_any_padding(load_with_batch):
    model, _, batch = load_with_batch("l3")
    output = model(**batch, oracle=True)
    assert torch.equal(output.description_ids, batch["input_ids"])
    assert not torch.equal(output.logits, model(**batch).logits)
    left_padded_ids = nn.functional.pad(batch["input_ids"], (2, 0), value=5)
    mask = nn.functional.pad(batch["input_ids"] != 0, (2, 0))
    masked_output = model(**batch | {"input_ids": left_padded_ids}, attention_mask=mask, oracle=True)
    torch.testing.assert_close(masked_output.logits, output.logits)
    with pytest.raises(ValueError, match="oracle=True needs"):
        model(**drop_keys(batch, "input_ids"), oracle=True)


@given(
    st.lists(st.tuples(st.lists(st.integers(0, 5), min_size=1, max_size=4), st.integers(0, 5)), min_size=1, max_size=4)
)
def test_batch_indices_select_each_episodes_own_images(episodes):
    images = [Image.new("L", (2, 2), value) for value in range(6)]
    rows = [{"support": [images[value] for value in support], "query": images[query]} for support, query in episodes]
    processor = ConceptProcessor.from_descriptions([], image_size=2)
    batch = processor({name: [row[name] for row in rows] for name in rows[0]})
    values = batch["pixel_values"][:, 0, 0, 0]
    assert [values[row[row >= 0]].tolist() for row in batch["support"]] == [support for support, _ in episodes]
    assert values[batch["query"][:, 0]].tolist() == [query for _, query in episodes]


def test_invalid_batch_is_rejected(load_with_batch, splits):
    model, processor, batch = load_with_batch("l3")
    rows = list(splits["test"].select(range(2)))
    outputs = [processor(row["support"], row["query"]) for row in rows]
    with pytest.raises(ValueError, match="EpisodeCollator"):
        model(**{name: torch.cat([output[name] for output in outputs]) for name in outputs[0]})
    with pytest.raises(ValueError, match="input_ids has shape"):
        model(**batch | {"input_ids": batch["input_ids"][:1]})
    for change, message in [({"label": 2}, "Episode 1 .* label=2"), ({"query": []}, "number of queries")]:
        with pytest.raises(ValueError, match=message):
            processor([rows[0], rows[1] | change])


@pytest.mark.parametrize("name", ["l3", "retrieval", "lsl", "relational"])
def test_generate_returns_predicted_and_sampled_descriptions(name, load_with_batch):
    model, processor, batch = load_with_batch(name)
    texts = processor.batch_decode(model.generate(**batch))
    assert texts == processor.batch_decode(model.generate(**drop_keys(batch, "labels", "input_ids", "query")))
    if name == "lsl":
        with pytest.raises(ValueError, match="needs do_sample=True"):
            model.generate(**batch, num_return_sequences=2)
    else:
        assert texts == processor.batch_decode(model(**batch).description_ids)
        assert texts == processor.batch_decode(model.generate(**batch, num_return_sequences=2))[::2]

    torch.manual_seed(0)
    samples = model.generate(**batch, do_sample=True, num_return_sequences=8, temperature=100.0)
    assert len(samples) == 24 and len(samples[:8].unique(dim=0)) > 1
    if name != "l3":  # L3's default reranks its samples
        assert processor.batch_decode(model.generate(**batch, do_sample=True, temperature=1e-7)) == texts
    assert model.generate(**batch, max_new_tokens=1).shape == (3, 2)


@pytest.mark.parametrize("name", TRAINABLE_MODELS)
def test_stock_trainer_accuracy_equals_that_of_evaluate(name, recipes, shapeworld, tmp_path):
    trainer, splits = create_stock_trainer(name, recipes["l3"]["backbone"], shapeworld, tmp_path)
    initial_weights = [parameter.clone() for parameter in trainer.model.parameters()]
    trainer.train()
    assert not all(map(torch.equal, initial_weights, trainer.model.parameters(), strict=True))
    assert trainer.model.standardizer.mean.any()
    trainer.save_model()
    output = trainer.predict(splits["test"])
    expected = evaluate_model(tmp_path, str(shapeworld), ["test"])["test"]
    assert output.metrics["test_accuracy"] == pytest.approx(expected["accuracy"])
    predictions = transformers.pipeline("few-shot-concept", model=tmp_path)(splits["test"])
    scores = torch.from_numpy(output.predictions).sigmoid()[:, 0].tolist()
    assert scores == pytest.approx([prediction["score"] for prediction in predictions], abs=1e-4)


@pytest.mark.parametrize("name", ["retrieval", "relational"])
def test_training_step_discards_index_until_it_is_rebuilt(name, load_with_batch, splits, tmp_path):
    model, processor, batch = load_with_batch(name)
    index_ids = model.index_ids
    model.train()(**batch).loss.backward()
    model.save_pretrained(tmp_path)
    model = AutoModel.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="build_index"):
        model(**batch)
    model.build_index(splits["train"], processor)
    assert torch.equal(model.index_ids, index_ids)
    assert model(**batch).logits.all()


def test_retrieval_takes_weights_of_l3(load_with_batch, get_trained_model, splits):
    l3_model, processor, batch = load_with_batch("l3")
    for model in (RetrievalModel.from_l3(l3_model), RetrievalModel.from_pretrained(get_trained_model("l3"))):
        assert model.config.model_type == "latentlang-retrieval"
        assert torch.equal(model(**batch, oracle=True).logits, l3_model(**batch, oracle=True).logits)
        model.build_index(splits["train"].select([5]), processor)
        assert set(processor.batch_decode(model.generate(**batch))) == {splits["train"][5]["description"]}


@pytest.mark.parametrize("name", ["l3", "lsl", "relational"])
def test_resized_vocabulary_trains_and_reloads(name, load_with_batch, tmp_path):
    model, _, batch = load_with_batch(name)
    old_weight = model.get_input_embeddings().weight.clone()
    model.resize_token_embeddings(len(old_weight) + 2)
    model.save_pretrained(tmp_path)
    model = AutoModel.from_pretrained(tmp_path)
    assert torch.equal(model.get_input_embeddings().weight[:-2], old_weight)
    batch["input_ids"] = batch["input_ids"].index_fill(1, torch.tensor(1), len(old_weight) + 1)
    model.train()(**batch).loss.backward()
    assert model.get_input_embeddings().weight.grad[-1].any()


def test_ignore_mismatched_sizes_initializes_only_mismatched_weights(load_with_batch, get_trained_model):
    original_model, _, batch = load_with_batch("l3")
    model = L3Model.from_pretrained(get_trained_model("l3"), hidden_size=64, ignore_mismatched_sizes=True)
    assert torch.equal(model.standardizer.mean, original_model.standardizer.mean)
    assert model.embedding.weight.std().item() == pytest.approx(0.2, abs=0.02)
    assert model(**batch).loss.isfinite()


def test_replaced_backbone_is_not_saved(tmp_path):
    for name in ("backbone", "backbone.network"):
        model = L3Model(L3Config(hidden_size=4, image_size=16))
        model.set_submodule(name, nn.Conv2d(3, 64, 3))
        with pytest.raises(ValueError, match="backbone was replaced"):
            model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("network", ["encoder", "backbone"], ids=["text", "image-text"])
def test_word_embeddings_start_from_text_encoder(network, recipes, tmp_path):
    directory, words = recipes["documents"][network], ["the", "a", "note", "apple", "red", "blue"]
    processor = ConceptProcessor.from_descriptions([" ".join(words)], image_size=16)
    config = LSLConfig(text_encoder=directory, vocab_size=len(processor.tokenizer), hidden_size=8, image_size=16)
    model = latentlang.LSLModel(config)
    image = Image.new("RGB", (16, 16))
    batch = processor([{"support": [image], "query": image, "label": 1, "description": "a note"}])
    with pytest.raises(ValueError, match="initialize_vocabulary"):
        model(**batch)
    model.initialize_vocabulary(processor)

    encoder, tokenizer = AutoModel.from_pretrained(directory), transformers.AutoTokenizer.from_pretrained(directory)
    input_ids = torch.tensor(tokenizer(words)["input_ids"])
    expected = torch.pdist(getattr(encoder, "text_model", encoder)(input_ids).last_hidden_state.mean(1))
    actual = torch.pdist(model.embedding.weight[processor.tokenizer.convert_tokens_to_ids(words)])
    torch.testing.assert_close(actual / actual.max(), expected / expected.max(), atol=1e-3, rtol=0)
    model.save_pretrained(tmp_path)
    assert "/" not in json.loads((tmp_path / "config.json").read_text())["text_encoder"]
    assert AutoModel.from_pretrained(tmp_path)(**batch).loss.isfinite()
