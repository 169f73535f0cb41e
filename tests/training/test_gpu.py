import pytest
import torch
from samples import DOCUMENT_MODELS, write_color_images

import latentlang
from latentlang.evaluation.evaluate import encode_split, get_task, predict_split
from latentlang.models.auto import load_model, load_pipeline
from latentlang.training.sampling import BatchSpec, create_batch_builder

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_bf16_is_default_if_gpu_supports_it():
    assert latentlang.TrainingArguments().bf16 == torch.cuda.is_bf16_supported(including_emulation=False)


@pytest.mark.parametrize("name", ["l3", "retrieval", "relational", "photos", "vlbert", "documents"])
def test_gpu_scores_match_cpu(name, get_trained_model, shapeworld, documents):
    model, processor = load_model(get_trained_model(name))
    data = documents if name in DOCUMENT_MODELS else shapeworld
    dataset = get_task(model.config).load_splits(str(data), model.config)["test"]

    def compute_scores(device):
        split = encode_split(dataset, model.to(device), processor)
        return [prediction["score"] for prediction in predict_split(split)]

    expected = compute_scores("cpu")
    assert compute_scores("cuda") == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("name", ["l3", "lsl", "relational"])
def test_features_stay_on_cpu_and_training_step_does_not_synchronize(name, get_trained_model, shapeworld):
    model, processor = load_model(get_trained_model(name))
    split = encode_split(latentlang.load_episodes(shapeworld)["train"], model.cuda().train(), processor, training=True)
    build_batch = create_batch_builder(split)
    assert split.encoded_data.features.is_cpu

    def run_training_step():
        batch = build_batch(BatchSpec(torch.arange(8), slice(None), torch.Generator().manual_seed(0), 0, 1))
        with torch.autocast("cuda", torch.bfloat16):
            model(**batch).loss.backward()

    run_training_step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_training_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("kind", ["binary", "words", "classes"])
def test_photo_classifier_fitted_on_the_gpu_scores_as_on_the_cpu(kind, get_trained_model, tmp_path):
    image_directory = write_color_images(tmp_path / "images", range(20))
    red, green, blue = (sorted(image_directory.glob(f"{color}/*")) for color in ("red", "green", "blue"))
    boxed_red, boxed_blue = ({"image": files[9], "box": [0, 0, 0.5, 1]} for files in (red, blue))
    arguments = {
        "binary": {"support": [*red[:4], boxed_red], "negatives": [*green[:4], boxed_blue], "without": "a circle"},
        "words": {"description": "red or green", "negatives": green[:1]},
        "classes": {"classes": {"red": [*red[:3], boxed_red], "green": green[:3], "a man": []}, "negatives": blue[:2]},
    }[kind]

    def compute_scores(device):
        library = latentlang.Library(
            image_directory, load_pipeline(get_trained_model("photos"), device, precision="float32")
        )
        concept = library.teach(**arguments)
        assert len(library.suggest_images(concept, 3)) == 3
        return {result["query"]: result["score"] for result in library.search(concept)}

    assert compute_scores("cuda") == pytest.approx(compute_scores("cpu"), abs=0.02)
