import json
import os
import signal
import time
from unittest.mock import Mock

import pytest
import torch
import yaml
from fork_server import start_forked
from safetensors.torch import load_file
from samples import DOCUMENT_MODELS, FEW_SHOT_MODELS, write_rows
from transformers import AutoModel
from transformers.models.bert.modeling_bert import BertIntermediate

import latentlang
from latentlang import Trainer, TrainingArguments
from latentlang.evaluation.evaluate import encode_split, evaluate_model
from latentlang.models.auto import load_model
from latentlang.training.checkpoints import find_last_checkpoint
from latentlang.training.recipe_catalog import list_recipe_names
from latentlang.training.recipes import Recipe, read_recipe
from latentlang.training.run import TrainingRun


def load_weights(model_directory):
    return AutoModel.from_pretrained(model_directory).state_dict()


def assert_same_weights(actual_directory, expected_directory):
    torch.testing.assert_close(load_weights(actual_directory), load_weights(expected_directory), rtol=0, atol=0)


@pytest.fixture
def train_recipe(recipes, shapeworld, documents):
    """Train one of the tiny recipes on the sample data of its task, and return the output directory."""

    def train_model(name, output_directory, **overrides):
        data = documents if name in DOCUMENT_MODELS else shapeworld
        latentlang.train(data=data, output_dir=str(output_directory), **recipes[name] | overrides)
        return output_directory

    return train_model


@pytest.mark.parametrize("name", list_recipe_names())
def test_built_in_recipe_is_valid(name):
    recipe = Recipe.from_values(read_recipe(name))
    assert recipe.create_config().task
    assert recipe.create_training_arguments().metric_for_best_model == "score"


def test_num_train_epochs_overrides_max_steps_of_base_recipe(tmp_path):
    (tmp_path / "custom.yaml").write_text("base: relational\nnum_train_epochs: 2\n")
    assert Recipe.from_values(read_recipe(tmp_path / "custom.yaml")).create_training_arguments().max_steps == -1


@pytest.mark.parametrize("name", FEW_SHOT_MODELS + DOCUMENT_MODELS)
def test_reloaded_model_reproduces_reported_metrics(name, get_trained_model, shapeworld, documents):
    model_directory = get_trained_model(name)
    reported_metrics = json.loads((model_directory / "test_results.json").read_text())
    prefix, data = ("test_", documents) if name in DOCUMENT_MODELS else ("test_test_", shapeworld)
    metrics = evaluate_model(model_directory, str(data))["test"]
    metrics = {key: value for key, value in metrics.items() if key not in ("samples_per_second", "classes")}
    assert metrics == pytest.approx({key: reported_metrics[prefix + key] for key in metrics})
    expected_suffixes = {".json", ".md", ".py", ".safetensors"}
    if name == "photos":
        expected_suffixes.add(".wordnet")  # the license of its vocabulary
    assert {path.suffix for path in model_directory.glob("[!.]*")} == expected_suffixes


@pytest.mark.parametrize("name", ["retrieval", "relational", "scratch", "vlbert"])
def test_seed_determines_weights(name, get_trained_model, train_recipe, tmp_path):
    assert_same_weights(train_recipe(name, tmp_path / "same_seed"), get_trained_model(name))
    other_seed_directory = train_recipe(name, tmp_path / "other_seed", seed=1)
    with pytest.raises(AssertionError):
        assert_same_weights(other_seed_directory, get_trained_model(name))


@pytest.mark.parametrize("name", ["l3", "relational", "vlbert"])
def test_bf16_training_updates_weights(name, train_recipe, tmp_path):
    overrides = {"bf16": True, "max_steps": 2}
    updated = load_file(train_recipe(name, tmp_path / "updated", **overrides) / "model.safetensors")
    initial = load_file(train_recipe(name, tmp_path / "initial", **overrides, learning_rate=0.0) / "model.safetensors")
    changed_keys = [key for key in updated if key.endswith("weight") and not torch.equal(updated[key], initial[key])]
    assert len(changed_keys) > 3
    assert all(weight.isfinite().all() for weight in updated.values())


def test_early_stopping_keeps_best_checkpoint(train_recipe, tmp_path):
    overrides = {"max_steps": 200, "learning_rate": 0.05, "early_stopping_patience": 2, "save_total_limit": 1}
    train_recipe("retrieval", tmp_path, **overrides)
    state = json.loads((tmp_path / "trainer_state.json").read_text())
    assert state["global_step"] == state["best_global_step"] + 5
    final_weights = load_weights(tmp_path)
    best_weights = load_weights(tmp_path / f"checkpoint-{state['best_global_step']}")
    torch.testing.assert_close({key: final_weights[key] for key in best_weights}, best_weights, rtol=0, atol=0)


def test_from_model_converts_l3_to_retrieval_and_builds_its_index(get_trained_model, shapeworld, tmp_path, run_cli):
    l3_directory = get_trained_model("l3")
    run_cli(
        "train", "--from_model", l3_directory, "--method", "retrieval", "--data", shapeworld, "--output_dir", tmp_path
    )
    model, processor = load_model(tmp_path)
    assert torch.equal(model.encoder.weight_hh_l0, AutoModel.from_pretrained(l3_directory).encoder.weight_hh_l0)
    train_dataset = latentlang.load_episodes(shapeworld)["train"]
    episodes = encode_split(train_dataset, model, processor).encoded_data
    torch.testing.assert_close(model.index_prototypes, model.represent(episodes.features)[episodes.support].mean(1))
    assert processor.decode_descriptions(model.index_ids) == list(train_dataset["description"])
    card = (tmp_path / "README.md").read_text()
    assert f"has the weights of the saved model {l3_directory.name}," in card and "Trained on" not in card


def test_train_accepts_path_objects(get_trained_model, shapeworld, tmp_path):
    settings = {"output_dir": tmp_path, "image_folder": shapeworld}
    latentlang.train(data=shapeworld, from_model=get_trained_model("meta"), **settings)
    assert f"saved model {get_trained_model('meta').name}," in (tmp_path / "README.md").read_text()


def test_from_model_rejects_incompatible_settings_and_unknown_words(
    get_trained_model, shapeworld, episode, tmp_path, run_failing_cli
):
    command = ["train", "--output_dir", tmp_path / "model", "--from_model", get_trained_model("relational"), "--data"]
    assert "image_size 64, which cannot become 32" in run_failing_cli(*command, shapeworld, "--image_size", 32)
    assert "pool_regions False, which cannot become True" in run_failing_cli(*command, shapeworld, "--pool_regions")
    row = {"support": ["a.png"], "query": "b.png", "label": 1, "description": "a hexagon"}
    write_rows(episode["directory"] / "train.jsonl", [row])
    assert "row 1: The model does not know 'hexagon'" in run_failing_cli(*command, episode["directory"])


def test_trainer_accepts_plain_datasets(shapeworld, tmp_path):
    splits = latentlang.load_episodes(shapeworld).select_columns(["support", "query", "label", "description"])
    processor = latentlang.ConceptProcessor.from_descriptions(splits["train"]["description"], image_size=16)
    model = latentlang.L3Model(latentlang.L3Config(vocab_size=len(processor.tokenizer), image_size=16, hidden_size=8))
    initial_weight = model.backbone.network[0].weight.clone()
    args = TrainingArguments(str(tmp_path), num_train_epochs=1, gradient_accumulation_steps=2)
    trainer = Trainer(model, args, splits["train"], splits["validation"], processing_class=processor)
    assert trainer.train().global_step == 3
    assert not torch.equal(initial_weight, model.backbone.network[0].weight)
    assert trainer.evaluate()["eval_samples"] == 9
    assert len(trainer.predict(splits["test"]).predictions) == 13
    trainer.save_model()
    with pytest.raises(FileExistsError):
        trainer.train()


def test_replacing_finished_model_requires_overwrite_output_dir(train_recipe, tmp_path):
    weights_path = train_recipe("meta", tmp_path, max_steps=1) / "model.safetensors"
    original_content = weights_path.read_bytes()
    with pytest.raises(FileExistsError, match="--overwrite_output_dir"):
        train_recipe("meta", tmp_path, max_steps=1, seed=1)
    assert weights_path.read_bytes() == original_content
    train_recipe("meta", tmp_path, max_steps=1, seed=1, overwrite_output_dir=True)
    assert weights_path.read_bytes() != original_content


@pytest.mark.parametrize("name", ["retrieval", "vlbert"])
def test_killed_run_resumes_to_weights_of_uninterrupted_run(name, recipes, shapeworld, documents, tmp_path):
    settings = recipes[name] | {"max_steps": 30, "eval_steps": 7, "load_best_model_at_end": False}
    if name == "retrieval":
        settings |= {"scheduled_sampling": "linear", "freeze_backbone": False}
    data = documents if name in DOCUMENT_MODELS else shapeworld
    recipe_path, killed_directory = tmp_path / "recipe.yaml", tmp_path / "killed"
    recipe_path.write_text(yaml.safe_dump({"base": settings.pop("recipe"), **settings}))
    arguments = ["train", str(recipe_path), "--data", str(data), "--output_dir", str(killed_directory)]
    with start_forked("-m", "latentlang", *arguments) as process:
        while process.poll() is None and not (killed_directory / "checkpoint-14").exists():
            time.sleep(0.001)
        process.kill()  # usually while it is writing that checkpoint
        assert process.wait() == -signal.SIGKILL
    assert not (killed_directory / "config.json").exists()

    with pytest.raises(FileExistsError, match="unfinished run with another seed"):
        latentlang.train(recipe_path, data, output_dir=str(killed_directory), seed=5)
    latentlang.train(recipe_path, data, output_dir=str(killed_directory))
    latentlang.train(recipe_path, data, output_dir=str(tmp_path / "uninterrupted"))
    assert_same_weights(killed_directory, tmp_path / "uninterrupted")


@pytest.mark.parametrize("load_best_model", [True, False])
def test_resuming_from_last_checkpoint_takes_no_further_step(load_best_model, train_recipe, tmp_path, monkeypatch):
    expected_directory = train_recipe("l3", tmp_path / "uninterrupted", load_best_model_at_end=load_best_model)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_finalize_training", Mock(side_effect=KeyboardInterrupt))
        train_recipe("l3", tmp_path / "interrupted", load_best_model_at_end=load_best_model)
    resumed_directory = train_recipe("l3", tmp_path / "interrupted", load_best_model_at_end=load_best_model)
    assert_same_weights(resumed_directory, expected_directory)


def test_truncated_checkpoint_is_not_resumed(train_recipe, tmp_path):
    output_directory = train_recipe("meta", tmp_path / "first", save_total_limit=2)
    checkpoint = output_directory / "checkpoint-4"
    os.truncate(checkpoint / "optimizer.pt", 100)
    assert find_last_checkpoint(output_directory).name == "checkpoint-2"
    with pytest.raises(ValueError, match="checkpoint-4: this checkpoint is missing or incomplete"):
        train_recipe("meta", tmp_path / "second", save_total_limit=2, resume_from_checkpoint=str(checkpoint))


def test_evaluation_reports_custom_metrics_and_keeps_weights(shapeworld, tmp_path):
    def compute_metrics(output):
        correct_count = sum(prediction["label"] == label for prediction, label in zip(*output, strict=True))
        return {"custom": correct_count / len(output.label_ids)}

    model, processor = load_model(latentlang.SHAPEWORLD_MODEL)
    initial_weights = {key: value.clone() for key, value in model.state_dict().items()}
    splits = latentlang.load_episodes(shapeworld)
    args = TrainingArguments(str(tmp_path))
    trainer = Trainer(
        model, args, splits["train"], splits["test"], processing_class=processor, compute_metrics=compute_metrics
    )
    eval_metrics = trainer.evaluate()
    predict_metrics = trainer.predict(splits["test"], metric_key_prefix="predict").metrics
    assert eval_metrics["eval_custom"] == eval_metrics["eval_accuracy"] == predict_metrics["predict_custom"] > 0.8
    torch.testing.assert_close(model.state_dict(), initial_weights, rtol=0, atol=0)


def test_unsupported_arguments_are_rejected(tmp_path):
    model, processor = load_model(latentlang.SHAPEWORLD_MODEL)
    with pytest.raises(ValueError, match="data_collator is not supported"):
        Trainer(model, TrainingArguments(str(tmp_path)), processing_class=processor, data_collator=list)
    for name in ("label_smoothing_factor", "dataloader_num_workers"):
        with pytest.raises(ValueError, match=f"{name} is not supported"):
            TrainingArguments(str(tmp_path), **{name: 1})


def test_auto_find_batch_size_recovers_from_out_of_memory_error(train_recipe, tmp_path, monkeypatch):
    original_loss = latentlang.MetaModel.loss
    batch_sizes = []

    def compute_loss_with_memory_limit(model, episodes, schedule):
        if len(episodes.query) > 5:
            raise RuntimeError("CUDA out of memory.")
        batch_sizes.append(len(episodes.query))
        return original_loss(model, episodes, schedule)

    monkeypatch.setattr(latentlang.MetaModel, "loss", compute_loss_with_memory_limit)
    train_recipe("meta", tmp_path, auto_find_batch_size=True)
    assert len(batch_sizes) == 4 and len(set(batch_sizes)) == 1


def test_activation_checkpointing_recomputes_layers_and_gives_same_weights(
    get_trained_model, train_recipe, recipes, tmp_path, monkeypatch
):
    expected_directory = get_trained_model("vlbert")
    original_forward = BertIntermediate.forward
    training_flags = []

    def record_forward(layer, *args, **kwargs):
        training_flags.append(layer.training)
        return original_forward(layer, *args, **kwargs)

    monkeypatch.setattr(BertIntermediate, "forward", record_forward)
    model_directory = train_recipe("vlbert", tmp_path / "vlbert", activation_checkpointing=True)
    assert sum(training_flags) == 2 * recipes["vlbert"]["max_steps"]
    assert_same_weights(model_directory, expected_directory)
    with pytest.raises(ValueError, match="activation_checkpointing would do nothing"):
        train_recipe("meta", tmp_path / "meta", activation_checkpointing=True)


@pytest.mark.parametrize(("name", "expected_count"), [("relational", 9), ("prototype", 5), ("relational-photos", 5)])
def test_calibration_rows_are_not_scored(name, expected_count, get_trained_model):
    assert json.loads((get_trained_model(name) / "eval_results.json").read_text())["eval_samples"] == expected_count


def test_scored_labels_do_not_affect_the_model(recipes, shapeworld, tmp_path):
    settings = recipes["prototype"] | {"output_dir": str(tmp_path)}
    values = read_recipe(settings.pop("recipe")) | settings
    splits = dict(latentlang.load_episodes(shapeworld))

    def train_and_evaluate(flipped_rows):
        labels = [label ^ (row in flipped_rows) for row, label in enumerate(splits["validation"]["label"])]
        validation = splits["validation"].remove_columns("label").add_column("label", labels)
        trainer = TrainingRun(values, shapeworld, splits=splits | {"validation": validation}).trainer
        trainer.train()
        return trainer.evaluate()["eval_accuracy"], trainer.predictions["validation"]

    accuracy, predictions = train_and_evaluate(flipped_rows=())
    flipped_accuracy, flipped_predictions = train_and_evaluate(flipped_rows=range(4, 9))
    assert flipped_predictions == predictions
    assert accuracy + flipped_accuracy == pytest.approx(1)
