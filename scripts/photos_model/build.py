"""Build the shipped photos model: embed its vocabulary, and fit its interpreter on labeled photographs.

Requires WordNet 3.0 (Debian's wordnet-base) and, for a new vocabulary, `pip install wordfreq`. Embeddings are cached,
so an interrupted run resumes. Never fit on a dataset whose results are reported.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from hyponyms import add_hyponyms
from interpreter_fitting import EncodedImageSet, compute_landmarks, fit_interpreter
from safetensors.torch import load_file
from torch.nn import functional as F

from latentlang import PHOTOS_MODEL
from latentlang.data.labeled_images import find_caption_file, load_labeled_images
from latentlang.image_io.color import WHITE
from latentlang.models.photos.configuration_photos import PhotosConfig
from latentlang.models.photos.image_features import MAX_PATCH_WIDTH, ImageFeatures
from latentlang.models.photos.interpreter import PhraseInterpreter
from latentlang.models.photos.modeling_photos import PROMPTS, PhotosModel
from latentlang.models.photos.processing_photos import PhotosProcessor
from latentlang.models.photos.vocabulary import PhraseVocabulary
from latentlang.pipelines.few_shot_concept import FewShotConceptPipeline

SHIPPED_FILES = ("config.json", "model.safetensors", "processor_config.json")
MIN_ENSEMBLE_ZIPF_FREQUENCY = 4.0
GIBBERISH_PHRASES = ["kkkkkkk", "xqzvbn", "sdkfj lskdj", "hgfdjhg"]
MAX_ANNOTATED_IMAGES = 900  # per dataset


def build_vocabulary(model: PhotosModel, wordnet_directory: Path) -> PhraseVocabulary:
    """Select and embed the phrases. Only frequent words get the costly prompt ensemble, as they gain most from it."""
    from phrases import select_phrases

    entries = select_phrases(wordnet_directory)
    vectors = model.encode_phrases([entry.phrase for entry in entries])
    frequent_rows = [
        row
        for row, entry in enumerate(entries)
        if entry.category != "phrase" and entry.frequency >= MIN_ENSEMBLE_ZIPF_FREQUENCY
    ]
    ensemble_vectors = model.encode_phrases([entries[row].phrase for row in frequent_rows], PROMPTS)
    prompt_correction = (vectors[frequent_rows] - ensemble_vectors).mean(0)  # cancels the prompts' mean contribution
    vectors[frequent_rows] = ensemble_vectors + prompt_correction
    return PhraseVocabulary.from_entries(entries, vectors - vectors.mean(0), vectors.mean(0))


def create_unfitted_pipeline(wordnet_directory: Path, rebuild_vocabulary: bool) -> FewShotConceptPipeline:
    """Return a pipeline whose model has its vocabulary and patch basis, and no fitted parameters."""
    config = PhotosConfig(cell_width=MAX_PATCH_WIDTH)
    processor = PhotosProcessor.create_for_model(config, [], WHITE)
    model = PhotosModel(config).eval()
    shipped_weights = load_file(Path(PHOTOS_MODEL, "model.safetensors"))
    if rebuild_vocabulary:
        vocabulary = build_vocabulary(model, wordnet_directory)
    else:
        vocabulary = PhraseVocabulary.from_model_weights(shipped_weights)
    entries = add_hyponyms(vocabulary, wordnet_directory)
    model.set_vocabulary(PhraseVocabulary.from_entries(entries, vocabulary.vectors, vocabulary.mean))
    model.basis.copy_(shipped_weights["basis"])  # a different basis would invalidate every user's feature cache
    gibberish_vectors = F.normalize(model.encode_query_phrases(GIBBERISH_PHRASES))
    model.gibberish_direction.copy_(F.normalize(gibberish_vectors.mean(0), dim=0))
    return transformers.pipeline("few-shot-concept", model=model, processor=processor, device="cpu")


def encode_datasets(directories: list[Path], pipeline: FewShotConceptPipeline, seed: int = 0) -> list[EncodedImageSet]:
    extractor = pipeline.create_feature_extractor()
    datasets = []
    for directory in directories:
        image_set = load_labeled_images(
            directory, searched_image_count=250, max_annotated_count=MAX_ANNOTATED_IMAGES, seed=seed
        )
        digests = list(extractor.cache_images(list(map(str, image_set.files))).digests.values())
        embedding_set = pipeline.create_embedding_set(extractor, digests)
        records = embedding_set.load_embeddings(embedding_set.get_rows(digests))
        features = ImageFeatures(records, pipeline.model.world.width)
        datasets.append(EncodedImageSet(image_set, features, has_captions=bool(find_caption_file(directory))))
    return datasets


def fit_model(model: PhotosModel, datasets: list[EncodedImageSet]) -> None:
    landmarks = compute_landmarks(model, datasets)
    model.config.landmarks = len(landmarks)
    model.interpreter = PhraseInterpreter(model.world.width, len(model.basis), len(landmarks))
    model.interpreter.landmarks.copy_(landmarks)
    # Class directories are subsampled, so that scenes dominate the background distribution.
    records = [data.features.records[:: 2 if data.image_set.has_classes else 1] for data in datasets]
    model.fit_background(ImageFeatures(torch.cat(records).unique(dim=0), model.world.width))
    fit_interpreter(model, datasets)


def save_without_remote_code(pipeline: FewShotConceptPipeline, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temp_directory:
        pipeline.save_pretrained(temp_directory)
        for name in SHIPPED_FILES:
            shutil.copyfile(Path(temp_directory, name), output_directory / name)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="+", type=Path, metavar="FOLDER", help="in a format of `study find-photos`")
    parser.add_argument("--wordnet", type=Path, default=Path("/usr/share/wordnet"))
    parser.add_argument("--new_vocabulary", action="store_true", help="select and embed the phrases again")
    parser.add_argument("--output_dir", type=Path, default=Path(PHOTOS_MODEL))
    args = parser.parse_args()

    pipeline = create_unfitted_pipeline(args.wordnet, args.new_vocabulary)
    fit_model(pipeline.model, encode_datasets(args.datasets, pipeline))
    save_without_remote_code(pipeline, args.output_dir)


if __name__ == "__main__":
    main()
