"""Large image libraries that need no encoding: one-pixel files, with synthetic features in the feature cache."""

from pathlib import Path

import torch
from inputs import SEED, cache_directory
from processes import run_in_fork
from torch.nn import functional as F

import latentlang
from latentlang.cache.feature_cache import FeatureIndex
from latentlang.image_io.discovery import list_images
from latentlang.image_io.loading import hash_image
from latentlang.models.auto import load_pipeline
from latentlang.models.photos.image_features import PATCH_COUNT, STATISTIC_COUNT, pack_features
from latentlang.models.photos.modeling_photos import PhotosModel
from latentlang.models.photos.vocabulary import PhraseVocabulary

IMAGES_PER_DIRECTORY = 500
SHARD_SIZE = 10 * IMAGES_PER_DIRECTORY
SUBJECT_COUNT = 250  # the subject of an image is its index modulo this
# These weights give image-image and image-text cosines that are typical of real photographs.
SUBJECT_WEIGHT = 0.3
BACKGROUND_WEIGHT = 0.7
NOISE_WEIGHT = 0.35


def list_subject_ids(vocabulary: PhraseVocabulary) -> list[int]:
    """Return the phrase id of each subject: the most frequent nouns."""
    noun_ids = [index for index, entry in enumerate(vocabulary.entries) if entry.category in ("thing", "animal")]
    return sorted(noun_ids, key=lambda index: -vocabulary.entries[index].frequency)[:SUBJECT_COUNT]


def generate_features(model: PhotosModel, start_index: int, image_count: int) -> torch.Tensor:
    """Return packed features: a subject's phrase vector, added to a background sample and to a fifth of its patches."""
    torch.manual_seed(SEED + start_index)
    background, vocabulary = model.world.images, model.vocabulary
    subject_ids = list_subject_ids(vocabulary)
    subject_indices = torch.arange(start_index, start_index + image_count) % SUBJECT_COUNT
    subjects = SUBJECT_WEIGHT * F.normalize(vocabulary.get_vectors(subject_ids))[subject_indices]

    mean = background.global_embeddings.mean(0)
    mixing_weights = torch.randn(image_count, len(background))
    deviations = mixing_weights @ (background.global_embeddings - mean) / len(background) ** 0.5
    noise = F.normalize(torch.randn_like(subjects))
    global_embeddings = F.normalize(mean + subjects + BACKGROUND_WEIGHT * deviations + NOISE_WEIGHT * noise)

    # Images with the same subject share their patches, which would otherwise take most of the time to generate.
    patch_embeddings = background.patch_embeddings[torch.randint(len(background), [SUBJECT_COUNT])]
    subject_mask = (torch.rand(SUBJECT_COUNT, PATCH_COUNT, 1) < 0.2).float()
    patch_embeddings.addcmul_(subject_mask, (subjects[:SUBJECT_COUNT] @ model.basis.T)[:, None])
    statistics = 0.7 + 0.1 * torch.randn(SUBJECT_COUNT, STATISTIC_COUNT, background.width)
    records = pack_features(global_embeddings[:SUBJECT_COUNT], patch_embeddings, statistics)
    records = records.repeat(image_count // SUBJECT_COUNT, 1)
    records[:, : 2 * background.width] = global_embeddings.half().view(torch.int8)
    return records


def _encode_pixel(index: int) -> bytes:
    """Return a one-pixel PPM file that is unique to `index`."""
    return b"P6 1 1 255 " + index.to_bytes(3)


@cache_directory
def build_image_shard(directory: Path, start_index: int) -> None:
    for first_index in range(start_index, start_index + SHARD_SIZE, IMAGES_PER_DIRECTORY):
        subdirectory = directory / f"{first_index:07}"
        subdirectory.mkdir()
        for index in range(first_index, first_index + IMAGES_PER_DIRECTORY):
            (subdirectory / f"{index:07}.ppm").write_bytes(_encode_pixel(index))


@cache_directory
def build_feature_shard(_marker_directory: Path, start_index: int, cache_name: str) -> None:
    """Add a shard's features to the feature cache. The directory stays empty, and marks completion for `cache_name`."""
    pipeline = load_pipeline(latentlang.PHOTOS_MODEL)
    listing = list_images(build_image_shard(start_index))
    digests = [hash_image(_encode_pixel(start_index + offset)) for offset in range(len(listing.files))]
    features = generate_features(pipeline.model, start_index, len(digests))
    pipeline.create_feature_extractor().caches[0].add_features(digests, features)
    hash_pairs = zip(listing.metadata_hashes, digests, strict=True)
    FeatureIndex().set_many({metadata_hash: digest for metadata_hash, digest in hash_pairs if metadata_hash})


def _get_cache_name() -> str:
    pipeline = load_pipeline(latentlang.PHOTOS_MODEL)
    return pipeline.encoder.get_cache_name(pipeline.processor.framing.fingerprint)


def build_cached_library(size: int) -> list[Path]:
    """Return directories with `size` images in total, all of whose features are cached."""
    cache_name = run_in_fork(_get_cache_name)
    directories = []
    for start_index in range(0, size, SHARD_SIZE):
        build_feature_shard(start_index, cache_name)
        directories += sorted(build_image_shard(start_index).iterdir())
    return directories[: size // IMAGES_PER_DIRECTORY]
