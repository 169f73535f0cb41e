"""The linear document classifier: feature weights, the SVM, and the inputs of its encoders."""

import json
import shutil

import pytest
import torch
import transformers
from samples import write_documents, write_rows
from sklearn.kernel_ridge import KernelRidge
from torch.nn import functional as F
from transformers import AutoConfig, AutoModel, AutoTokenizer

import latentlang
from latentlang.models.auto import load_model
from latentlang.models.linear_document import modeling_linear_document, text_encoders
from latentlang.models.linear_document.svm import predict_leave_one_out


def train_bow_pipeline(examples, directory, **settings):
    write_rows(directory / "train.jsonl", [{"text": text, "label": label} for text, label in examples])
    latentlang.train("bow", directory, output_dir=str(directory / "model"), overwrite_output_dir=True, **settings)
    return transformers.pipeline("document-classification", model=directory / "model")


def test_leave_one_out_prediction_matches_refitted_kernel_ridge():
    torch.manual_seed(0)
    features, targets = torch.randn(6, 3), torch.randn(6, 2)
    expected = KernelRidge(alpha=1).fit(features[1:], targets[1:]).predict(features[:1])
    assert predict_leave_one_out(features @ features.T, targets)[:1].numpy() == pytest.approx(expected, abs=1e-5)


def test_leave_one_out_gradient_matches_finite_differences():
    torch.manual_seed(0)
    features, targets = torch.randn(6, 3).double().requires_grad_(), torch.randn(6, 2).double()
    assert torch.autograd.gradcheck(lambda rows: predict_leave_one_out(rows @ rows.T, targets), features)


@pytest.mark.parametrize("informative_input", ["text", "images"])
def test_uninformative_features_get_lower_weight(informative_input, recipes, tmp_path):
    data = write_documents(
        tmp_path / "data",
        sizes=(("train", 90), ("test", 30)),
        is_text_informative=informative_input == "text",
        are_images_informative=informative_input == "images",
    )
    results = latentlang.train(data=data, output_dir=str(tmp_path / "model"), **recipes["documents"])
    assert results["test"]["micro_f1"] == 1
    weights = AutoConfig.from_pretrained(tmp_path / "model").specs["feature_weights"]
    if informative_input == "text":
        assert weights["colors"] == weights["backbone"] == 0
    else:
        assert max(weights, key=weights.get) in ("colors", "backbone")


def test_every_shard_contributes_to_the_svm(tmp_path, monkeypatch):
    monkeypatch.setattr(modeling_linear_document, "MAX_SHARD_NONZEROS", 12)
    texts, labels = [f"own{index}" for index in range(36)], list("abc" * 12)
    classifier = train_bow_pipeline(zip(texts, labels, strict=True), tmp_path)
    assert [prediction["label"] for prediction in classifier(texts)] == labels


def test_duplicate_documents_do_not_inflate_confidence(tmp_path):
    # 70% of the texts with `pear` have the label `a`, and each text occurs four times.
    word_labels = [("pear", "a")] * 7 + [("pear", "b")] * 3 + [("saw", "b")] * 7 + [("saw", "a")] * 3
    examples = [(f"{word} own{index}", label) for index, (word, label) in enumerate(word_labels * 5)]
    assert 0.6 < train_bow_pipeline(examples * 4, tmp_path)("pear")["score"] < 0.9


def test_balance_raises_score_of_rare_class(tmp_path):
    examples = [("pear", "common")] * 6 + [("pear", "rare")] * 4 + [("saw", "other")] * 20
    _, unbalanced = train_bow_pipeline(examples, tmp_path, balance=0)("pear", top_k=2)
    _, balanced = train_bow_pipeline(examples, tmp_path, balance=1)("pear", top_k=2)
    assert unbalanced["label"] == balanced["label"] == "rare"
    assert balanced["score"] > unbalanced["score"] + 0.1


@pytest.mark.parametrize(("pooling", "prompt"), [("mean_tokens", ""), ("cls_token", "the note ")])
def test_encoder_uses_sentence_transformers_pooling_prompt_and_window(pooling, prompt, recipes, documents, tmp_path):
    encoder = shutil.copytree(recipes["documents"]["encoder"], tmp_path / "encoder")
    (encoder / "1_Pooling").mkdir()
    pooling_settings = {f"pooling_mode_{pooling}": True, "pooling_mode_max_tokens": False, "include_prompt": True}
    settings_by_file = {
        "1_Pooling/config.json": pooling_settings,
        "sentence_bert_config.json": {"max_seq_length": 5 + len(prompt.split())},
        "config_sentence_transformers.json": {"prompts": {"classification": prompt}},
    }
    for file_name, settings in settings_by_file.items():
        (encoder / file_name).write_text(json.dumps(settings))
    model_directory = str(tmp_path / "model")
    latentlang.train("bow", documents, output_dir=model_directory, text_features="encoder", encoder=str(encoder))
    model, processor = load_model(model_directory)
    actual = model.compute_features(**processor({"text": "apple saw lake pear sea plum"}))["encoder"][0]

    tokenizer = AutoTokenizer.from_pretrained(encoder)
    windows = tokenizer([f"{prompt}apple saw lake", f"{prompt}pear sea plum"], return_tensors="pt")
    hidden_states = AutoModel.from_pretrained(encoder)(**windows).last_hidden_state
    window_embeddings = hidden_states[:, 0] if pooling == "cls_token" else hidden_states.mean(1)
    assert F.mse_loss(actual, window_embeddings.mean(0)) < 1e-9


def test_e5_gets_query_prefix_and_t5_is_rejected(recipes, documents, tmp_path, run_cli, run_failing_cli):
    encoder = shutil.copytree(recipes["documents"]["encoder"], tmp_path / "e5-tiny")
    command = ("train", "bow", "--data", documents, "--text_features", "encoder", "--encoder", encoder, "--output_dir")
    run_cli(*command, tmp_path / "model")
    _, processor = load_model(tmp_path / "model")
    assert processor.prefix == "query: "
    transformers.T5Config().save_pretrained(encoder)
    assert "is a t5 model" in run_failing_cli(*command, tmp_path / "other")


def test_detector_input_is_resized_to_detector_size(get_trained_model):
    model, _ = load_model(get_trained_model("scratch"))
    detector, network_inputs = model.frozen["detector"], {}
    detector.network.register_forward_pre_hook(lambda _, __, inputs: network_inputs.update(inputs), with_kwargs=True)
    detector(torch.zeros(1, 3, 32, 32, dtype=torch.uint8))
    assert network_inputs["pixel_values"].shape[2:] == (48, 48)


def test_fit_computes_features_of_each_document_once(tmp_path, monkeypatch):
    compute_features = latentlang.LinearDocumentModel.compute_features
    batch_sizes = []

    def record_batch_size(model, images, **inputs):
        batch_sizes.append(len(images))
        return compute_features(model, images, **inputs)

    monkeypatch.setattr(latentlang.LinearDocumentModel, "compute_features", record_batch_size)
    data = write_documents(tmp_path / "data", [("train", 30)])
    latentlang.train("bow", data, output_dir=str(tmp_path / "model"), label_names=True)
    assert sum(batch_sizes) == 30 + 3  # the documents and the class names


def test_text_embedding_is_batch_invariant_and_close_in_bf16(get_trained_model, monkeypatch):
    model, processor = load_model(get_trained_model("documents"))
    input_ids = processor([{"text": "apple saw lake " * count} for count in (9, 1, 4, 1)])["input_ids"]
    embeddings_by_fingerprint = {}
    for uses_bf16 in (True, False):
        monkeypatch.setattr(text_encoders, "has_fast_bf16", lambda _, result=uses_bf16: result)
        batched = model.run_frozen_encoder("encoder", input_ids)
        unbatched = torch.cat([model.run_frozen_encoder("encoder", row[None]) for row in input_ids])
        torch.testing.assert_close(batched, unbatched)
        embeddings_by_fingerprint[model.get_frozen_encoder("encoder").fingerprint] = batched
    bf16_embeddings, float32_embeddings = embeddings_by_fingerprint.values()
    assert not bf16_embeddings.equal(float32_embeddings)
    assert F.cosine_similarity(bf16_embeddings, float32_embeddings).min() > 0.999


def test_saved_processor_truncates_ngrams_at_ngram_characters(documents, tmp_path):
    latentlang.train("bow", documents, output_dir=str(tmp_path), text_features="ngrams", ngram_characters=2100)
    _, processor = load_model(tmp_path)
    inputs = processor([{"text": "a" * length} for length in (2099, 2100, 2101)])
    below_limit, at_limit, above_limit = inputs["ngrams_lengths"]
    assert below_limit < at_limit == above_limit
